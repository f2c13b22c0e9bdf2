"""Rows of the closure of an acyclic graph, in any semiring, by sums in topological order.

Weights are [edge, item], and the rows `x` are [vertex, item, source].
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.closure.stages import Stages
from contract.execution.operations import Operations
from contract.execution.segments import running_sums
from contract.ir.edge_fold import EdgeFold, Side
from contract.operands.adjacency import Adjacency, Pattern
from contract.primitives.edge_fold import run_edge_fold
from contract.primitives.rules import standard_promotion
from semiring.elements import Parts


class Acyclic(NamedTuple):
    """A graph with no cycle."""

    stages: Stages
    pattern: Pattern

    @property
    def by_row(self) -> Adjacency:
        return self.pattern.by_row

    def rows(self, operations: Operations, weights: Parts, x: Parts) -> Parts:
        """`x` times the closure, where `x` holds one at each source and zero elsewhere."""
        if not self.stages.order.size:
            return x
        return _sums(replace(operations, captured=()), *self, x, weights, operations.captured)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sums(
    operations: Operations, stages: Stages, _: Pattern, x: Parts, weights: Parts, captured: Parts
) -> Parts:
    operations, n = replace(operations, captured=captured), len(x[0])

    def stage(x: Parts, own: Any) -> tuple[Parts, None]:
        weights, sources, targets, ranks = own
        before = tuple(part.at[sources].get(mode="clip") for part in x)
        terms = operations.contract([(before, (0, 1, 2)), (weights, (0, 1))], (0, 1, 2))
        sums = running_sums(operations, terms, ranks, stages.shifts)
        new = operations.add(tuple(part.at[targets].get(mode="clip") for part in x), sums)
        # Only the last edge of a segment writes. The others are dropped at distinct places.
        is_last = (jnp.roll(ranks, -1) == 0) & (targets < n)
        at = jnp.where(is_last, targets, n + jnp.arange(len(targets), dtype=np.int32))
        news = (y.at[at].set(z, mode="drop", unique_indices=True) for y, z in zip(x, new))
        return tuple(news), None

    staged = tuple(part[stages.order] for part in weights)
    return lax.scan(stage, x, (staged, stages.sources, stages.targets, stages.ranks))[0]


@_sums.defjvp
@standard_promotion()
def _sums_jvp(operations: Operations, primals: Any, tangents: Any) -> tuple[Parts, Parts]:
    """Each vertex is a sum over the edges into it, so the tangents solve a linear system.

    The derivative of the loop itself would take time for every vertex in every stage.
    """
    (stages, pattern, _, *inputs), x = primals, _sums(operations, *primals)
    floats = [i for i, part in enumerate(x) if jnp.issubdtype(part.dtype, jnp.inexact)]
    before = [part.at[pattern.rows].get(mode="clip") for part in x]

    def into_vertices(moving: list[Any], weights: Parts, captured: Parts) -> list[Any]:
        parts = (dict(enumerate(before)) | dict(zip(floats, moving))).values()
        found = _over_edges(operations, pattern, [*parts, *weights], captured)
        return [found[i].reshape(-1, len(x[0])).T.reshape(x[0].shape) for i in floats]

    moving = [before[i] for i in floats]
    direct = jax.jvp(functools.partial(into_vertices, moving), inputs, list(tangents[3:]))[1]
    sums, pullback = jax.vjp(lambda moving: into_vertices(moving, *inputs), moving)
    units = ([jnp.full_like(y, i == j) for j, y in enumerate(sums)] for i in range(len(sums)))
    slopes = [[slope[stages.order] for slope in pullback(unit)[0]] for unit in units]
    solved = dict(zip(floats, _linear_sums(stages, slopes, direct)))
    still = np.zeros(x[0].shape, jax.dtypes.float0)
    return x, tuple(solved.get(i, still) for i in range(len(x)))


def _over_edges(
    operations: Operations, pattern: Pattern, factors: Sequence[Any], captured: Parts
) -> Parts:
    """The sums over the edges into each vertex, of factors whose first axis is the edge."""
    inputs = [(x.reshape(len(x), -1).T, Side.EDGE) for x in factors]
    shared = captured[: len(operations.algebra.captured)]
    arrays, sides = zip(*inputs, *((jnp.asarray(x)[None], Side.ITEM) for x in shared))
    fold = EdgeFold.onto(Side.ROW, operations.reducer(2, True), sides, pattern.shape, 1)
    return run_edge_fold(fold, pattern.transposed, arrays, operations.target)


def _linear_sums(stages: Stages, slopes: list[list[Any]], terms: list[Any]) -> list[Any]:
    """The y in which a vertex is its term, plus each edge into it as a slope times its source.

    `slopes[i][j]` leads from part j to part i, and is laid out in stages.
    """

    def add(into: list[Any], y: list[Any], slopes: Any, sources: Any, targets: Any) -> list[Any]:
        before = [part.at[sources].get(mode="clip") for part in y]
        moved = (functools.reduce(jnp.add, map(jnp.multiply, row, before)) for row in slopes)
        return [x.at[targets].add(z.astype(x.dtype), mode="drop") for x, z in zip(into, moved)]

    def solve(each: Any, reverse: bool, _: Any, y: list[Any]) -> list[Any]:
        return lax.scan(lambda y, own: (add(y, y, *own), None), y, each, reverse=reverse)[0]

    forward = slopes, stages.sources, stages.targets
    backward = list(zip(*slopes)), stages.targets, stages.sources
    return lax.custom_linear_solve(
        lambda y: add(y, [-part for part in y], *forward),
        terms,
        functools.partial(solve, forward, False),
        functools.partial(solve, backward, True),
    )
