"""Best routes from best distances.

The last edge of a best route is the argmax of one more product, distances times edges. Where a
cycle costs nothing, the vertices on it can all precede each other. Such a row is grown again from
its source, always by the edge with the least slack, which is zero but for rounding.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.backends.cpu.closure.entry import predecessors_call
from contract.backends.cpu.runtime.launch import Call
from contract.backends.target import Target
from contract.execution.operations import fold
from contract.ir.program import Buffer
from contract.ir.reducers.selection import INDEX, Selection
from contract.primitives.routine import ItemwiseRoutine, Shapes
from semiring.algebra import Algebra
from semiring.elements import Parts, highest, is_float, lowest
from semiring.expression import trace
from semiring.recognition import Known


def predecessors(
    algebra: Algebra, distances: Any, edges: Any, captured: Parts, target: Target
) -> Any:
    """The tables of a batch. A vertex whose distance is unbounded or NaN precedes itself."""
    distances, edges, captured = lax.stop_gradient((distances, edges, captured))
    reducer = Selection(algebra, 2)
    vertices = jnp.arange(edges.shape[-1], dtype=INDEX)
    diagonal = (vertices[:, None] == vertices)[None]
    edges = jnp.where(diagonal, algebra.zero[0], edges)
    # Most edges of a dense graph lose to a detour, and the product skips zeros. Where an edge can
    # better a route, rounding round a cycle may pass for a detour, so all edges are kept.
    has_gains = reducer.beats(edges, algebra.one[0]).any((1, 2), keepdims=True)
    useful = jnp.where(reducer.beats(distances, edges) & ~has_gains, algebra.zero[0], edges)
    guesses = jnp.where(diagonal, -1, last_edges(algebra, distances, useful, captured, target)[1])
    guesses = jnp.where(is_lost(algebra, distances), vertices[None, None], guesses)
    return Trees(algebra, target)(distances, edges, guesses, *captured)[0]


def last_edges(
    algebra: Algebra, distances: Any, edges: Any, captured: Parts, target: Target
) -> Parts:
    """The products of a batch of distances and edges, and where each winning edge starts."""
    inputs = [(distances, (0, 1, 2)), (edges, (0, 2, 3)), *((x, (0,)) for x in captured)]
    # Transposed, the edges are the kernel's left operand, of which it skips single entries.
    found = fold(Selection(algebra, 2, indexed=True), inputs, (0, 3, 1), target)
    return tuple(x.swapaxes(1, 2) for x in found)


def in_cyclic_rows(guesses: Any) -> Any:
    """True for the vertices that have a predecessor, in the rows whose guesses have a cycle."""
    vertices = jnp.arange(len(guesses), dtype=INDEX)
    parents = jnp.where(guesses < 0, vertices, guesses)
    is_open = parents != vertices
    ends = lax.fori_loop(0, len(guesses).bit_length(), lambda _, p: along(p, p), parents)
    return is_open & along(is_open, ends).any(1, keepdims=True)


def is_lost(algebra: Algebra, distances: Any) -> Any:
    """True where no route is best, since the distance is unbounded or NaN."""
    best = (lowest if algebra.known_add is Known.MIN else highest)(distances.dtype)
    return (distances != distances) | ((distances == best) & (best != algebra.one[0]))


@dataclass(frozen=True)
class Trees(ItemwiseRoutine):
    """From distances, edges and guessed predecessors, a table in which no row has a cycle."""

    algebra: Algebra
    target: Target

    def slack(self, start: Any, edge: Any, end: Any, *captured: Any) -> Any:
        """How much worse than the distance `end` a route by this edge is, or infinity if none."""
        reducer = Selection(self.algebra, 2)
        (offered,) = reducer.product((start, edge, *captured))
        gap: Any = np.float32(1)
        if is_float(end.dtype) and not self.algebra.is_lattice:
            gap = jnp.abs(offered - end)
            if self.algebra.known_mul is not Known.PLUS:  # A product's rounding is relative.
                gap /= jnp.abs(end)
            gap = jnp.minimum(gap, np.finfo(end.dtype).max)
        gap = jnp.where(reducer.beats(end, offered), gap, 0)
        return jnp.where(reducer.beats(offered, self.algebra.zero[0]), gap, np.inf)

    def results(self, shapes: Shapes) -> list[Buffer]:
        return [Buffer(shapes[0], INDEX)]

    def plain(self, *arrays: Any) -> list[Any]:
        return [self.regrown(in_cyclic_rows(arrays[2]), *arrays)]

    def regrown(
        self, is_open: Any, distances: Any, edges: Any, guesses: Any, *captured: Any
    ) -> Any:
        """The guesses, with each open vertex attached to its row's tree in turn."""
        vertices = jnp.arange(len(edges), dtype=INDEX)

        def attach(state: Any) -> Any:
            newest, is_open, slacks, parents, _ = state
            new = self.slack(along(distances, newest), edges[newest[:, 0]], distances, *captured)
            wins = is_open & (new < slacks)
            slacks, parents = jnp.where(wins, new, slacks), jnp.where(wins, newest, parents)
            offers = jnp.where(is_open, slacks, np.inf)
            chosen = lax.argmin(offers, 1, INDEX)[:, None]
            found = along(offers, chosen) < np.inf
            newest = jnp.where(found, chosen, newest)
            return newest, is_open & (vertices != newest), slacks, parents, found.any()

        slacks = lax.full_like(guesses, np.inf, self.slack(edges, edges, edges, *captured).dtype)
        sources = lax.full_like(guesses[:, :1], 0) + vertices[:, None]
        state = sources, is_open, slacks, guesses, is_open.any()
        return lax.while_loop(lambda state: state[-1], attach, state)[3]

    def cpu_call(self, shapes: Shapes) -> Call | None:
        slack = trace(self.slack, self.algebra.dtypes * 3 + self.algebra.captured)
        return predecessors_call(self.algebra, slack, self.results(shapes)[0], self.target)


along = functools.partial(
    jnp.take_along_axis, axis=-1, mode="promise_in_bounds", wrap_negative_indices=False
)
"""`along(x, at)[..., j]` is `x[..., at[..., j]]`."""
