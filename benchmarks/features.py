"""One job for each feature beyond a dense einsum, at any size, with its form in plain JAX.

A feature takes a semiring's name, a rough number of terms, and a *width*: the entries of a window,
the diagonals of a band, the states of a chain, or the like. The suites choose all three.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import contract
from benchmarks import broadcast, graphs
from benchmarks.broadcast import Function
from benchmarks.suites import chains, lattices, windows
from benchmarks.suites.graphs import by_segments
from benchmarks.timing import Case
from semiring import tempered


class Job(NamedTuple):
    """Two functions of the same float32 arrays."""

    ours: Function
    plain: Function
    shapes: list[tuple[int, ...]]
    is_checked: bool = True
    prepare: Function = lambda *arrays: arrays
    """What is done beforehand to the arrays, whose entries are uniform from 0 to 1."""

    def operands(self) -> list[jax.Array]:
        return list(self.prepare(*uniform(self.shapes)))


def uniform(shapes: list[tuple[int, ...]]) -> list[jax.Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.random(shape, np.float32)) for shape in shapes]


def _total(name: str, terms: list[Any]) -> Any:
    """The sum of a few arrays, in a form that XLA fuses with the slices that they come from."""
    peak = functools.reduce(jnp.maximum, terms)
    if name == "max_plus":
        return peak
    peak = lax.stop_gradient(peak)
    return peak + jnp.log(sum(jnp.exp(x - peak) for x in terms))


def _windows(name: str, terms: int, width: int) -> Job:
    size = max(2, math.isqrt(width))

    def ours(x: Any, w: Any) -> Any:
        patches = contract.windows(x, w.shape, padding="same")
        return contract.einsum("hwpq,pq->hw", patches, w, semiring=name)

    def plain(x: Any, w: Any) -> Any:
        return _total(name, [y + w[at] for at, y in windows.shifts(x, size, -np.inf)])

    return Job(ours, plain, [(math.isqrt(terms) // size,) * 2, (size, size)])


def _banded(name: str, terms: int, width: int) -> Job:
    n, offsets = max(width, terms // width // 4), range(-(width // 2), width - width // 2)

    def ours(x: Any, diagonals: Any) -> Any:
        return contract.matmul(x, contract.banded(diagonals, offsets), semiring=name)

    def plain(x: Any, diagonals: Any) -> Any:
        padded = jnp.pad(x, ((0, 0), (width, width)), constant_values=-np.inf)
        return _total(name, [padded[:, width - k :][:, :n] + y for k, y in zip(offsets, diagonals)])

    return Job(ours, plain, [(4, n), (width, n)])


def _graph(edges: int) -> Any:
    return jax.device_put(contract.sparse(graphs.grid(max(9, edges // 4))))


def _sparse(name: str, terms: int, width: int) -> Job:
    a = _graph(terms // width)

    def ours(values: Any, x: Any) -> Any:
        return contract.matmul(a.with_values(values), x, semiring=name)

    return Job(ours, partial(by_segments, name, a=a), [a.values.shape, (a.shape[1], width)])


def _chain_shapes(terms: int, states: int) -> list[tuple[int, ...]]:
    batch = max(1, min(16, terms // states**2 // 100))
    return [(states,), (states, states), (batch, max(2, terms // states**2 // batch), states)]


def _whole(steps: Any) -> Any:
    return jnp.full(len(steps), steps.shape[1])


def _chain(name: str, terms: int, width: int) -> Job:
    def weights(start: Any, transition: Any, steps: Any) -> Any:
        """In plus-times the value stays near 1, so that the scan needs no scaling."""
        if name != "plus_times":
            return start, transition, steps
        return start, transition / transition.sum(1, keepdims=True), 0.995 + steps / 100

    def plain(start: Any, transition: Any, steps: Any) -> Any:
        if name == "log":
            return chains.scanned((start, transition, steps), _whole(steps))
        total, multiply = broadcast.FORMS.get(name, (jnp.sum, jnp.multiply))

        def advance(state: Any, step: Any) -> Any:
            if name == "plus_times":
                return (state @ transition) * step, None
            return (state[..., None] + transition).max(1) + step, None

        first, rest = multiply(start, steps[:, 0]), steps.swapaxes(0, 1)[1:]
        return total(lax.scan(advance, first, rest)[0], -1)

    ours = partial(contract.chain, semiring=name)
    return Job(ours, plain, _chain_shapes(terms, width), prepare=weights)


def _sample_chain(name: str, terms: int, width: int) -> Job:
    key = jax.random.key(0)
    return Job(
        partial(contract.sample_chain, key, semiring=name, shape=4),
        lambda *xs: chains.scanned_samples(key, xs, _whole(xs[-1]), 4),
        _chain_shapes(terms, width),
        is_checked=False,
    )


def _lattice(name: str, terms: int, width: int) -> Job:
    ring, least = "min_plus", lambda a, b, c: jnp.minimum(jnp.minimum(a, b), c)
    if name == "tempered":
        ring, least = tempered("min_plus", 1.0), lattices.soft_least
    side = max(2, math.isqrt(terms // 3 // width))
    return Job(
        lambda x: contract.lattice({(1, 1): x, (1, 0): x, (0, 1): x}, semiring=ring),
        lambda x: lattices.dtw_scan(x, least) - x[:, 0, 0],
        [(width, side, side)],
    )


def _sources(name: str, terms: int, width: int) -> Job:
    a = _graph(terms // width // 10)
    sources = np.arange(width) * 37 % a.shape[0]

    def ours(values: Any) -> Any:
        return contract.closure(a.with_values(values), semiring=name, sources=sources)

    def bellman_ford(values: Any) -> Any:
        def relaxed(pair: Any) -> Any:
            terms = pair[0][a.rows] + values[:, None]
            return pair[0].at[a.columns].min(terms), pair[0]

        start = jnp.where(jnp.arange(a.shape[0])[:, None] == sources, np.float32(0), np.inf)
        return lax.while_loop(lambda x: (x[0] < x[1]).any(), relaxed, relaxed((start,)))[0].T

    return Job(ours, bellman_ford, [a.values.shape])


def _eigen(name: str, terms: int, width: int) -> Job:
    n = max(2, math.isqrt(terms // 10))

    def karp(a: Any) -> Any:
        last, walks = lax.scan(lambda x, _: ((x[:, None] + a).max(0), x), jnp.zeros(n), length=n)
        return ((last - walks) / jnp.arange(n, 0, -1)[:, None]).min(0).max()

    return Job(lambda a: contract.eigen(a, semiring=name)[0], karp, [(n, n)])


def _tempered(name: str, terms: int, width: int) -> Job:
    n = max(2, math.isqrt(terms // width))
    return Job(
        partial(contract.matmul, semiring=tempered(name, 0.3)),
        lambda a, b: 0.3 * jax.nn.logsumexp((a[..., None] + b) / 0.3, 1),
        [(n, width), (width, n)],
    )


def _nearest(name: str, terms: int, width: int) -> Job:
    """For each of some points in 3-D, the nearest of some others."""

    def squared(p: Any, q: Any) -> Any:
        return sum((x - y) ** 2 for x, y in zip(p, q))

    def ours(*xs: Any) -> Any:
        operators = {"map": squared, "reduce": jnp.minimum, "identity": np.inf}
        return contract.map_reduce("i,j->i", xs[:3], xs[3:], **operators, return_index=True)

    def plain(*xs: Any) -> Any:
        index = squared([x[:, None] for x in xs[:3]], xs[3:]).argmin(1)
        return squared(xs[:3], [y[index] for y in xs[3:]]), index

    return Job(ours, plain, [(max(1, terms // width**2),)] * 3 + [(width**2,)] * 3)


def _given(name: str, terms: int, width: int) -> Job:
    """A path of three tables, with evidence on a label that two of them share."""
    n, total = max(2, math.isqrt(terms // width)), broadcast.FORMS[name][0]
    return Job(
        partial(contract.einsum, "ij,jk,kl->il", semiring=name, given={"k": 1}),
        lambda a, b, c: total(a + b[:, 1], 1)[:, None] + c[1],
        [(n, width), (width, width), (width, n)],
    )


class Feature(NamedTuple):
    job: Callable[[str, int, int], Job]
    semirings: tuple[str, ...]
    ways: tuple[str, ...] = ("eager", "jitted", "gradient")


FEATURES = {
    "windows": Feature(_windows, ("max_plus", "log")),
    "banded": Feature(_banded, ("max_plus", "log")),
    "sparse": Feature(_sparse, ("min_plus", "log")),
    "chain": Feature(_chain, ("max_plus", "log", "plus_times")),
    "sample_chain": Feature(_sample_chain, ("log",), ("eager", "jitted")),
    "lattice": Feature(_lattice, ("min_plus", "tempered")),
    "sources": Feature(_sources, ("min_plus",), ("eager", "jitted")),
    "eigen": Feature(_eigen, ("max_plus",)),
    "tempered": Feature(_tempered, ("max_plus",)),
    "nearest": Feature(_nearest, ("minimum",)),
    "given": Feature(_given, ("max_plus", "log")),
}


def every() -> Iterator[tuple[str, str, str]]:
    """Each feature, in each of its semirings and ways."""
    for feature, (_, semirings, ways) in FEATURES.items():
        yield from ((feature, name, way) for name in semirings for way in ways)


def case(feature: str, name: str, way: str, terms: int, width: int) -> Case:
    """The peer is jitted even where our call is eager."""
    job = FEATURES[feature].job(name, terms, width)
    title, arrays = f"{feature} {job.shapes}, {name}", job.operands()
    found = broadcast.case(title, job.ours, {"plain JAX": job.plain}, arrays, way == "gradient")
    if way == "eager":
        found = replace(found, name=f"{title} eager", ours=partial(job.ours, *arrays))
    return found if job.is_checked else replace(found, check=None)
