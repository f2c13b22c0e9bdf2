"""Closures beside scipy, and chains beside hmmlearn and a jitted `lax.scan`."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from hmmlearn import _hmmc
from jax import lax
from scipy.sparse.csgraph import dijkstra, floyd_warshall

from benchmarks.timing import Case
from contract import chain, closure

_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
_shortest = partial(closure, semiring="min_plus")


def _close(ours: Any, theirs: Any) -> None:
    ours, theirs = (x[0] if isinstance(x, tuple) else x for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def _weights(kind: str, n: int) -> np.ndarray:
    """Uniform weights let most terms be skipped. Distances between points let few."""
    random = np.random.default_rng(n)
    if kind == "uniform":
        return random.uniform(0.001, 1, (n, n))
    points = random.random((n, 2))
    return np.linalg.norm(points[:, None] - points, axis=-1) * random.uniform(1, 1.2, (n, n))


def _complete(kind: str, dtype: str, n: int, routes: bool = False) -> Case:
    a = _weights(kind, n).astype(dtype)
    ours = partial(_shortest, jnp.asarray(a), return_predecessors=routes)
    name = f"closure {kind} {dtype} {n}{' with predecessors' * routes}"
    if n <= 1000:
        peer = partial(floyd_warshall, a, return_predecessors=routes)
        return Case(name, ours, {"floyd_warshall": peer}, _close, n**3)

    def extrapolated() -> str:
        """scipy would take minutes here. Its time per term is least on a small matrix."""
        ratio = _seconds(partial(floyd_warshall, a[:800, :800], return_predecessors=routes))
        return f"floyd_warshall, by its rate at 800, {ratio * (n / 800) ** 3 / _seconds(ours):.0f}x"

    return Case(name, ours, {}, terms=n**3, note=extrapolated)


def _seconds(function: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _grid(dtype: str) -> Iterator[Case]:
    graph = np.load(_DATA / "graphs" / "polish_grid_2383.npz")
    a = scipy.sparse.csr_array((graph["weight"].astype(dtype), (graph["src"], graph["dst"])))
    order = np.random.default_rng(0).permutation(a.shape[0])
    for name, x in (
        (f"Polish grid {dtype}", a),
        (f"Polish grid {dtype}, shuffled", a[order][:, order]),
    ):
        yield Case(
            f"closure {name}", partial(_shortest, x), {"dijkstra": partial(dijkstra, x)}, _close
        )


@jax.jit
def _scanned_viterbi(start: Any, transition: Any, steps: Any) -> Any:
    def advance(state: Any, step: Any) -> Any:
        terms = state[:, None] + transition
        return terms.max(0) + step, terms.argmax(0)

    state, winners = lax.scan(advance, start + steps[0], steps[1:])
    first, rest = lax.scan(lambda j, row: (row[j], j), state.argmax(), winners, reverse=True)
    return state.max(), jnp.concatenate([first[None], rest])


def _chains(dtype: str, size: int, length: int) -> Iterator[Case]:
    """hmmlearn is timed at its compiled core, without its checks and its emission model."""
    random = np.random.default_rng(size)
    start, transition = random.dirichlet(np.ones(size)), random.dirichlet(np.ones(size), size)
    steps = random.dirichlet(np.ones(32), size).T[random.integers(0, 32, length)]
    log_steps = np.log(steps)
    arrays = [jnp.asarray(np.log(x), dtype) for x in (start, transition, steps)]

    def scaled_forward() -> Any:
        return _hmmc.forward_scaling(start, transition, steps)

    name, terms = f"{dtype}, {size} states, {length} steps", length * size**2
    peers = {
        "hmmlearn": partial(_hmmc.viterbi, start, transition, log_steps),
        "lax.scan": partial(_scanned_viterbi, *arrays),
    }
    viterbi = partial(chain, *arrays, semiring="max_plus", return_path=True)
    yield Case(f"Viterbi {name}", viterbi, peers, _close, terms)
    forward = partial(chain, *arrays, semiring="log")
    yield Case(f"forward {name}", forward, {"hmmlearn": scaled_forward}, _close, terms)


def cases() -> Iterator[Case]:
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            for size, length in (
                (2, 48502),
                (17, 10000),
                (23, 10000),
                (128, 2000),
                (200, 2000),
                (1024, 100),
            ):
                yield from _chains(dtype, size, length)
            yield _complete("uniform", dtype, 1000)
            yield _complete("uniform", dtype, 1000, routes=True)
            if _DATA.exists():
                yield from _grid(dtype)
            yield _complete("uniform", dtype, 4000)
    yield _complete("metric", "float32", 1000)
    yield _complete("metric", "float32", 2000)
    yield _complete("uniform", "float32", 2000)
    yield _complete("uniform", "float32", 4000, routes=True)
