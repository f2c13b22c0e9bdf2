"""The cycle of greatest mean weight, by Howard's policy iteration.

A *policy* takes one edge from each vertex. A vertex's *potential* is the most that it gains by
following the policy and stopping anywhere, with the best mean so far taken off each edge. Each
round moves vertices to edges that gain more. Any cycle which that closes has a greater mean, and
once no vertex moves the potentials prove that none has. As a walk may stop, potentials stay small
and depend only on what is near, which keeps them accurate and the rounds few.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.closure.predecessors import along
from contract.algorithms.eigen.matrices import Matrix, flat
from contract.ir.reducers.selection import INDEX

_ROUNDINGS = 4
"""A vertex moves only if it gains more than this many roundings of the numbers involved."""
_SPARE_ROUNDS = 1000
"""With twice as many rounds as vertices and these, only rounding could keep the policy moving."""
_COARSE = 64
"""Potentials this many times the best cycle's weights may round away the gain of a better one."""


class Cycle(NamedTuple):
    mean: Any
    """-inf if there is no cycle."""
    edges: Any
    """The edge from each of its vertices, and -1 for the other vertices."""
    potentials: Any


def best_cycle(matrix: Matrix, policy: Any, is_skipped: Any) -> tuple[Any, Any, Matrix]:
    """The mean and the edges of a `Cycle`, and the reduced matrix, in which no edge gains.

    The search starts from `policy`. If it `is_skipped`, it finds no cycle. A huge edge on no good
    cycle makes huge potentials. A second search then runs on the reduced matrix, which lacks it.
    """
    mean, edges, potentials = _iterated(matrix, policy, is_skipped)
    has_cycle = mean > -np.inf
    heaviest = jnp.where(edges >= 0, abs(matrix.follow(edges)[1]), 0).max()
    is_coarse = has_cycle & (potentials.max() > _COARSE * heaviest)
    shift = jnp.where(has_cycle, mean, 0)

    def refined() -> Cycle:
        found = _iterated(matrix.reduced(shift, potentials), policy, ~is_coarse)
        roots, weights = jnp.zeros_like(edges), matrix.follow(found.edges)[1]
        own = _means(roots, found.edges >= 0, weights)[0]
        is_better = own > mean
        own_edges = jnp.where(is_better, found.edges, edges)
        return Cycle(jnp.where(is_better, own, mean), own_edges, found.potentials)

    best = lax.cond(is_coarse, refined, lambda: Cycle(mean, edges, jnp.zeros_like(potentials)))
    reduced = matrix.reduced(jnp.where(has_cycle, best.mean, 0), potentials)
    return best.mean, best.edges, reduced.reduced(0, best.potentials)


def _iterated(matrix: Matrix, policy: Any, is_skipped: Any) -> Cycle:
    n, eps = matrix.size, np.finfo(matrix.weights.dtype).eps

    def round_(state: Any) -> Any:
        best, policy, _, count = state
        ends, weights = matrix.follow(policy)
        roots, is_on_cycle = _cycles(ends)
        means = _means(roots, is_on_cycle, weights)
        top = lax.argmax(means, 0, INDEX)
        own = jnp.where(is_on_cycle & (roots == top), policy, -1)
        mean, edges = (
            jnp.maximum(best.mean, means[top]),
            jnp.where(means[top] > best.mean, own, best.edges),
        )
        # Until there is a cycle each edge gains 1, so that any cycle gains.
        has_cycle = mean > -np.inf
        shift = jnp.where(has_cycle, mean, -1)
        potentials = _potentials(ends, roots, jnp.where(has_cycle, weights, flat(weights)) - shift)
        offers, choices = matrix.times(potentials, is_flat=~has_cycle)
        slack = _ROUNDINGS * eps * (abs(offers) + abs(shift) + potentials)
        moves = (offers - shift > potentials + slack) & (choices != policy)
        return (
            Cycle(mean, edges, potentials),
            jnp.where(moves, choices, policy),
            moves.any(),
            count + 1,
        )

    def goes_on(state: Any) -> Any:
        return state[2] & (state[3] // 2 < n + _SPARE_ROUNDS // 2)

    zeros = lax.full_like(policy, 0, matrix.weights.dtype)
    start = Cycle(zeros[0] - np.inf, lax.full_like(policy, -1), zeros)
    return lax.while_loop(goes_on, round_, (start, policy, ~is_skipped, np.int32(0)))[0]


def _cycles(ends: Any) -> tuple[Any, Any]:
    """The least vertex of the cycle to which each vertex leads, and which vertices are on one."""

    def double(_: Any, state: Any) -> Any:
        ends, least = state
        return along(ends, ends), jnp.minimum(least, along(least, ends))

    vertices = lax.full_like(ends, 0) + jnp.arange(len(ends), dtype=INDEX)
    ends, least = lax.fori_loop(0, len(ends).bit_length(), double, (ends, vertices))
    return along(least, ends), jnp.zeros_like(ends, bool).at[ends].set(True, mode="drop")


def _means(roots: Any, is_on_cycle: Any, weights: Any) -> Any:
    """Each cycle's mean at its root, and -inf elsewhere. A second sum mends the rounding."""

    def sums(x: Any) -> Any:
        return jnp.zeros_like(x).at[roots].add(jnp.where(is_on_cycle, x, 0), mode="drop")

    counts = sums(jnp.ones_like(roots))
    shares = 1 / along(counts, roots).astype(weights.dtype)
    rough = sums(weights * shares)
    # XLA would turn an addition into one running sum that starts from `rough`.
    means = rough - sums((along(rough, roots) - weights) * shares)
    return jnp.where((counts > 0) & (rough > -np.inf), means, -np.inf)


def _potentials(ends: Any, roots: Any, gains: Any) -> Any:
    """The best sum of a prefix of each vertex's walk. Walks are cut at roots, and joined once."""
    n = len(ends)

    def double(state: Any) -> Any:
        ends, total, best, reach = state
        farther = along(total, ends), along(best, ends)
        return (
            along(ends, ends),
            total + farther[0],
            jnp.maximum(best, total + farther[1]),
            2 * reach,
        )

    def goes_on(state: Any) -> Any:
        return (state[0] < n).any() & (state[3] <= n)

    # A walk that enters a root goes to an extra vertex, and stays there at no gain.
    ends, gains = (
        jnp.append(jnp.where(ends == roots, n, ends), INDEX.type(n)),
        jnp.pad(gains, (0, 1)),
    )
    _, total, best, _ = lax.while_loop(goes_on, double, (ends, gains, jnp.maximum(gains, 0), 1))
    return jnp.maximum(best[:n], total[:n] + along(best, roots))
