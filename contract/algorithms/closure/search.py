"""Rows of the closure where `add` selects, by a search from each source."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.closure.forests import tangent_along_routes
from contract.algorithms.closure.predecessors import along, is_lost
from contract.backends.cpu.runtime.launch import Call
from contract.backends.cpu.sparse.entry import search_call
from contract.backends.target import Target
from contract.ir.program import Buffer
from contract.ir.reducers.selection import INDEX, Selection
from contract.ir.search import TracedSearch
from contract.primitives.routine import Routine, Shapes, count_items
from semiring.algebra import Algebra
from semiring.elements import is_float
from semiring.expression import trace
from semiring.recognition import Known

_TERMS_AT_ONCE = 1 << 22
"""The plain lowering takes as many sources at a time as have this many edges together."""


@dataclass(frozen=True)
class Search(Routine):
    """The routine that a `TracedSearch` describes. There is at least one weight."""

    algebra: Algebra
    n: int
    indices: int
    routes: bool
    target: Target

    shares_under_vmap = True
    loops_over_batch = True

    def results(self, shapes: Shapes) -> list[Buffer]:
        dtypes = self.algebra.dtypes + (INDEX,) * _traced(self).tables
        return [Buffer((count_items(shapes), self.n), dtype) for dtype in dtypes]

    def cpu_call(self, shapes: Shapes) -> Call | None:
        return search_call(_traced(self), shapes, self.results(shapes), self.target)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        algebra, count = self.algebra, 1 + _traced(self).tables
        if not is_float(algebra.dtypes[0]):
            return self(*primals), [None] * count
        results = distances, parents, *edges = replace(self, routes=True)(*primals)
        (items, n), stop = distances.shape, 3 + len(algebra.captured)
        parents = jnp.where(is_lost(algebra, distances), -1, parents)

        def last_edges(x: Any) -> Any:
            if not self.indices:
                at = jnp.maximum(parents, 0).reshape(len(x), -1, n)
                return along(x.reshape(-1, n, n), at, axis=1).reshape(items, n)
            return along(x, jnp.maximum(edges[0], 0).reshape(len(x), -1)).reshape(items, n)

        last, slopes = (
            (last_edges(xs[0]), *(jnp.repeat(x, items // len(x))[:, None] for x in xs[3:stop]))
            for xs in (primals, tangents)
        )
        slope = tangent_along_routes(algebra, distances, parents, last, slopes, self.target)
        return results[:count], [slope, *[None] * (count - 1)]

    def plain_batch(self, *arrays: Any) -> list[Any]:
        items = max(map(len, arrays))

        def one_item(item: Any) -> Any:
            own = (x[0] if len(x) == 1 else x[item // (items // len(x))] for x in arrays)
            return self._bellman_ford(*own)[: 1 + _traced(self).tables]

        at_once = min(items, max(1, _TERMS_AT_ONCE // (arrays[0].shape[1] + self.n)))
        return list(lax.map(one_item, jnp.arange(items, dtype=INDEX), batch_size=at_once))

    def _bellman_ford(self, weights: Any, limit: Any, source: Any, *rest: Any) -> Any:
        """Relax all edges until nothing changes. Rounds 1, 2, 4... look for improving cycles."""
        algebra, n, reducer = self.algebra, self.n, Selection(self.algebra, 2)
        (zero,), (one,), captured = algebra.zero, algebra.one, rest[: len(algebra.captured)]
        vertices, positions = jnp.arange(n, dtype=INDEX), jnp.arange(len(weights), dtype=INDEX)
        if not self.indices:
            rows, columns = positions // n, positions % n
        else:
            starts, columns, *order = rest[-self.indices :]
            rows = jnp.searchsorted(starts, positions, "right") - 1
            columns = jnp.where(rows < n, columns, n)
        places = order[0] if self.indices == 3 else positions
        weights = weights.at[places].get(mode="clip")

        def relax(state: Any) -> Any:
            old, edges, _, count = state
            (offers,) = reducer.product((old.at[rows].get(mode="clip"), weights, *captured))
            offers = jnp.where(reducer.beats(offers, zero), offers, zero)
            at = old.at[columns]
            new = (at.min if reducer.minimises else at.max)(offers, mode="drop")
            wins = offers == new.at[columns].get(mode="clip")
            firsts = jnp.full(n, len(weights), INDEX)
            firsts = firsts.at[columns].min(jnp.where(wins, positions, len(weights)), mode="drop")
            return new, jnp.where(new != old, firsts, edges), (new != old).any(), count + 1

        def parents_of(edges: Any) -> Any:
            return jnp.where(edges < 0, -1, rows.at[edges].get(mode="clip")).astype(INDEX)

        def epoch(state: Any) -> Any:
            stop = 2 * state[3] + 1
            distances, edges, goes_on, count = lax.while_loop(
                lambda state: state[2] & (state[3] < stop), relax, state
            )
            ends = jnp.where(edges < 0, vertices, parents_of(edges))
            ends = lax.fori_loop(0, n.bit_length(), lambda _, p: along(p, p), ends)
            loops = along(edges, ends) >= 0
            goes_on |= (loops & (distances != limit)).any()
            return jnp.where(loops, limit, distances), jnp.where(loops, -1, edges), goes_on, count

        start = jnp.where(vertices == source, one, zero), jnp.full(n, -1, INDEX), True, np.int32(0)
        distances, edges, *_ = lax.while_loop(
            lambda state: state[2] & (state[3] // 4 <= n), epoch, start
        )
        return (
            distances,
            parents_of(edges),
            jnp.where(edges < 0, -1, places.at[edges].get(mode="clip")),
        )


@functools.lru_cache(maxsize=256)
def _traced(search: Search) -> TracedSearch:
    algebra, reducer = search.algebra, Selection(search.algebra, 2)
    times = trace(lambda *inputs: reducer.product(inputs), reducer.dtypes)
    adds = algebra.known_mul is Known.PLUS and is_float(algebra.dtypes[0])
    identities = algebra.zero[0], algebra.one[0]
    return TracedSearch(
        times, *identities, reducer.minimises, adds, algebra.captured, search.indices, search.routes
    )
