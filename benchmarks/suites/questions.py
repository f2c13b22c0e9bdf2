"""Questions to real networks in float64: posteriors, marginal MAP, the k best states, counts."""

import functools
import itertools
import json
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyagrum

import contract
import semiring
from benchmarks.bayesian import BayesianNetwork
from benchmarks.timing import Case, duration

_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
_QUERIES = 8
"""How many sets of evidence take turns, so that no call repeats the last."""


def _with_first_call(function: Callable[[], Any]) -> tuple[Callable[[], Any], Callable[[], str]]:
    """The function, and a note of the time that its first call took."""

    @functools.cache
    def first() -> str:
        start = time.perf_counter()
        jax.block_until_ready(function())
        return f"first call {duration(time.perf_counter() - start)}"

    return lambda: first() and function(), first


def _posteriors(name: str, ring: str) -> Case:
    network = BayesianNetwork(name)
    arguments = network.arguments(ring == "log")
    queries = list(map(network.evidence, range(_QUERIES)))
    own, *others = (itertools.cycle(queries) for _ in range(3))

    def ours() -> dict[int, np.ndarray]:
        ask = {"semiring": ring, "given": next(own), "of": network.nodes, "normalize": True}
        return {node: np.asarray(x) for node, x in contract.marginals(*arguments, **ask).items()}

    def peer(kind: Any, turns: Iterator[Any]) -> Callable[[], Any]:
        engine = kind(network.model)
        return lambda: network.posteriors(engine, next(turns))

    def check(found: Any, expected: Any) -> None:
        for node, x in found.items():
            np.testing.assert_allclose(
                np.exp(x) if ring == "log" else x, expected[node], atol=1e-12
            )

    kinds = {"Shafer-Shenoy": pyagrum.ShaferShenoyInference, "lazy": pyagrum.LazyPropagation}
    peers = {f"pyAgrum {key}": peer(kinds[key], turns) for key, turns in zip(kinds, others)}
    return Case(f"all posteriors of {name}, {ring}", ours, peers, check)


def _model(path: Path) -> list[Any]:
    file = np.load(path)
    scopes = json.loads(str(file["scopes"]))
    with np.errstate(divide="ignore"):
        return [*(x for i, own in enumerate(scopes) for x in (np.log(file[f"t{i}"]), own)), []]


def _marginal_map(path: Path) -> Case:
    arguments, known = _model(path), np.load(path)
    outer, expected = ("max_plus", known["query"].tolist()), known["ln_value"]
    ours, first = _with_first_call(
        partial(contract.decode, *arguments, semiring="log", outer=outer)
    )

    def check(found: Any, _: Any) -> None:
        np.testing.assert_allclose(found[0], expected, rtol=1e-10)

    in_log = partial(contract.einsum, *arguments, semiring="log", outer=("log", outer[1]))
    peers = {"the same steps in log": in_log}
    return Case(f"marginal MAP of {path.stem}", ours, peers, check, note=first)


def _best_states(path: Path, k: int) -> Case:
    arguments, ring = _model(path), semiring.top_k("max_plus", k)
    ours, first = _with_first_call(partial(contract.decode, *arguments, semiring=ring))
    peers = {"their values alone": partial(contract.einsum, *arguments, semiring=ring)}

    def check(found: Any, values: Any) -> None:
        np.testing.assert_allclose(found[0], values, rtol=1e-12)

    return Case(f"the {k} best states of {path.stem}", ours, peers, check, note=first)


def _independent_sets(side: int) -> Case:
    sites, apart = np.arange(side * side).reshape(side, side), np.int32([[1, 1], [1, 0]])
    pairs = (zip(x[:-1].ravel().tolist(), x[1:].ravel().tolist()) for x in (sites, sites.T))
    arguments = [*(x for pair in itertools.chain(*pairs) for x in (apart, pair)), []]
    ours, first = _with_first_call(partial(contract.count, *arguments))
    candidates = range(2**31 - 1, 2**31 - 1000, -2)
    primes = [p for p in candidates if (p % np.arange(3, math.isqrt(p) + 1, 2)).all()]

    def in_turn(bits: int) -> list[int]:
        rings = map(semiring.modular, primes[: bits // 31 + 1])
        return [int(contract.einsum(*arguments, semiring=ring)) for ring in rings]

    def check(found: int, residues: list[int]) -> None:
        assert all(found % p == residue for p, residue in zip(primes, residues))

    # `count` bounds the answer by one bit for each site. The second peer knows its true size.
    size = functools.cache(lambda: ours().bit_length())
    peers = {
        "as many primes in turn": partial(in_turn, side * side),
        "the fewest primes that would do": lambda: in_turn(size()),
    }
    return Case(f"count of independent sets, {side} x {side}", ours, peers, check, note=first)


def cases() -> Iterator[Case]:
    with jax.enable_x64():
        yield from map(_marginal_map, sorted(_DATA.glob("marginal_map/*.npz")))
        for path in _DATA.glob("models/chimera128_001.npz"):
            yield from (_best_states(path, k) for k in (4, 16))
        yield from map(_independent_sets, (10, 15, 20))
        for name, ring in itertools.product(("alarm", "pigs", "munin"), ("plus_times", "log")):
            yield _posteriors(name, ring)
