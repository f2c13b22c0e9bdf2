"""Real graphical models in float64 beside sesum, each with its own order."""

import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sesum import sr

import contract
from benchmarks.timing import Case, duration, measure

MODELS = Path(__file__).resolve().parents[3] / "shared" / "data" / "models"


def interleaved(tables: list[np.ndarray], scopes: list[list[int]]) -> list[Any]:
    return [*itertools.chain(*zip(tables, scopes)), []]


def once(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _times(slow: Callable[[], Any], base: Callable[[], Any]) -> str:
    ours, theirs = measure(Case("", slow, {"": base}))
    return f"{ours / theirs:.1f}x"


def load(path: Path) -> tuple[list[np.ndarray], list[list[int]]]:
    """A model's tables of logarithms, and their labels."""
    file = np.load(path)
    scopes = json.loads(str(file["scopes"]))
    with np.errstate(divide="ignore"):
        return [np.log(file[f"t{i}"]) for i in range(len(scopes))], scopes


def as_letters(scopes: list[list[int]]) -> str:
    return ",".join("".join(chr(0x4E00 + label) for label in scope) for scope in scopes) + "->"


def _model(path: Path, ratios: list[float]) -> Case:
    tables, scopes = load(path)
    arguments, equation = interleaved(tables, scopes), as_letters(scopes)
    ours = partial(contract.einsum, *arguments, semiring="max_plus")
    order = functools.cache(partial(sr.compute_path, equation, *tables))

    def theirs() -> Any:
        return sr.sesum(equation, *tables, path=order()[0], semiring=sr.max_plus, dtype=np.float64)

    def note() -> str:
        plan = contract.plan(*arguments, semiring="max_plus")
        own = plan.schedule.contraction
        largest = max(own.extent(step.kept) for step in own.steps)
        ratios.append(largest / 2 ** order()[2])
        limit = plan.peak_bytes // 16
        bounded = partial(ours, max_bytes=limit)
        try:
            tiled = _times(bounded, ours)
        except contract.PlanError:
            tiled = "is refused"
        decode = partial(contract.decode, *arguments, semiring="max_plus")
        in_log = (
            partial(f, *arguments, semiring="log") for f in (contract.marginals, contract.einsum)
        )
        return (
            f"largest intermediate {ratios[-1]:.2g}x sesum's; "
            f"decode {_times(decode, ours)}; marginals {_times(*in_log)}; "
            f"max_bytes={limit} {tiled}"
        )

    same = partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-12)
    return Case(f"{path.stem}, {len(tables)} operands", ours, {"sesum": theirs}, same, note=note)


def spin_glass(rows: int, columns: int) -> list[Any]:
    """Einsum's arguments for a grid of spins, with a table on each edge."""
    sites = np.arange(rows * columns).reshape(rows, columns)
    ends = [(sites[:, :-1], sites[:, 1:]), (sites[:-1], sites[1:])]
    scopes = np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in ends]).tolist()
    tables = list(np.random.default_rng(columns).standard_normal((len(scopes), 2, 2)))
    return interleaved(tables, scopes)


def _strip(columns: int) -> Callable[[], Any]:
    """A grid of six rows, with 11 operands a column."""
    return partial(contract.einsum, *spin_glass(6, columns), semiring="max_plus")


def _first_calls() -> str:
    small, large = once(_strip(92)), once(_strip(910))
    return f"first call {duration(small)}; of 10,000 operands {large / small:.1f}x that"


def cases() -> Iterator[Case]:
    ratios: list[float] = []
    with jax.enable_x64():
        yield Case("grid, 1000 operands", _strip(91), {}, note=_first_calls)
        yield from (_model(path, ratios) for path in sorted(MODELS.glob("*.npz")))
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nLargest intermediate over sesum's: {mean:.2f}x in geometric mean.")
