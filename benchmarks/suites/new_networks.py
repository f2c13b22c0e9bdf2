"""First calls on real graphical models, each in a new process, beside sesum's planning and run.

A model first runs with an empty kernel cache, and then with the kernels that the other models left.
Each figure is one run, timed after the imports and until the result is in hand.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
from sesum import sr

import contract
from benchmarks.suites.networks import MODELS, as_letters, interleaved, load, once, spin_glass
from benchmarks.timing import Case, duration

_LARGE_OPERANDS = 30_000


def _first_calls(path: Path) -> dict[str, float]:
    """This runs in the new process."""
    jax.config.update("jax_enable_x64", True)
    tables, scopes = load(path)
    equation, arguments = as_letters(scopes), interleaved(tables, scopes)

    def theirs() -> float:
        order = sr.compute_path(equation, *tables)[0]
        return sr.sesum(equation, *tables, path=order, semiring=sr.max_plus, dtype=np.float64)

    def in_log(tables: list[np.ndarray]) -> jax.Array:
        return contract.einsum(*interleaved(tables, scopes), semiring="log")

    # With its operands reversed the network is new again, and shares only the kernels.
    other = interleaved(tables[::-1], scopes[::-1])
    calls = {
        "sesum": theirs,
        "value": partial(contract.einsum, *arguments, semiring="max_plus"),
        "second network": partial(contract.einsum, *other, semiring="max_plus"),
        "decode": partial(contract.decode, *arguments, semiring="max_plus"),
        "log value": partial(in_log, tables),
        "marginals": partial(contract.marginals, *arguments, semiring="log"),
        "gradient": partial(jax.grad(in_log), tables),
    }
    return {name: once(call) for name, call in calls.items()}


def _in_new_process(path: Path, cache: Path) -> dict[str, float]:
    environment = os.environ | {"SEMIRING_CACHE_DIR": str(cache)}
    return json.loads(
        subprocess.check_output([sys.executable, "-m", __name__, path], env=environment)
    )


def _models(folder: Path) -> None:
    paths, ratios = sorted(MODELS.glob("*.npz")), []
    empty = {path: _in_new_process(path, folder / path.stem) for path in paths}
    for path in paths:
        cache = folder / f"all but {path.stem}"
        for other in set(paths) - {path}:
            shutil.copytree(folder / other.stem, cache, dirs_exist_ok=True)
        times = _in_new_process(path, cache)
        theirs, ours, second = (times.pop(x) for x in ("sesum", "value", "second network"))
        ratios.append((theirs / ours, theirs / second))
        later = "; ".join(f"{name} {duration(seconds)}" for name, seconds in times.items())
        print(
            f"| {path.stem} | {duration(ours)} | sesum {theirs / ours:.2f}x, and for a second "
            f"network {theirs / second:.2f}x; then {later}; "
            f"with an empty cache {duration(empty[path]['value'])} |",
            flush=True,
        )
    for name, each in zip(("first", "second"), zip(*ratios)):
        mean = statistics.geometric_mean(each)
        print(
            f"| A process's {name} network | | sesum {mean:.2f}x, and {min(each):.2f}x at worst |"
        )


def _refused(arguments: list[object]) -> None:
    try:
        contract.einsum(*arguments, semiring="max_plus")
    except contract.PlanError:
        return
    raise AssertionError("a hopeless network was not refused")


def _large_plans() -> None:
    strip, square = spin_glass(6, _LARGE_OPERANDS // 11), spin_glass(123, 123)
    pairs = np.random.default_rng(0).permutation(np.arange(2 * _LARGE_OPERANDS) // 3).reshape(-1, 2)
    tangled = interleaved([np.zeros((2, 2))] * len(pairs), pairs.tolist())
    for name, call in {
        "A plan for a strip": partial(contract.plan, *strip, semiring="max_plus"),
        "A refusal of a square grid": partial(_refused, square),
        "A refusal of a random graph": partial(_refused, tangled),
    }.items():
        print(f"| {name}, {_LARGE_OPERANDS} operands | {duration(once(call))} | |", flush=True)


def cases() -> Iterator[Case]:
    """Each call can be timed only once, so this prints its own rows."""
    with tempfile.TemporaryDirectory() as folder:
        _models(Path(folder))
    _large_plans()
    yield from ()


if __name__ == "__main__":
    print(json.dumps(_first_calls(Path(sys.argv[1]))))
