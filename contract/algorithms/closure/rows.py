"""Some rows of a closure, by each of its three methods.

Each takes the weights with one batch axis, and a vector of sources. It returns the parts of the
rows, [item, source, vertex], and if asked the predecessors. A source out of range has no route.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from contract.algorithms.closure.acyclic import Acyclic
from contract.algorithms.closure.elimination import Elimination
from contract.algorithms.closure.predecessors import along, is_lost, predecessors
from contract.algorithms.closure.search import Search
from contract.algorithms.closure.spoiling import (
    in_order_of_rows,
    is_outside,
    spoilt,
    spoilt_along_edges,
    without,
)
from contract.execution.edges import Edges
from contract.execution.operations import Operations
from contract.ir.reducers.selection import INDEX
from contract.operands.adjacency import Adjacency
from contract.primitives import data_parallel
from contract.primitives.rules import in_any_item
from semiring.elements import Parts, is_float

_SORTED_FOR = 4
"""From this many sources on, it pays to put the weights in the order of the rows first."""


def by_elimination(
    routine: Elimination, x: Parts, captured: Parts, sources: Any, routes: bool
) -> Parts:
    """From dense matrices. With no `sources` it gives all the rows."""
    algebra, x = routine.kleene.algebra, routine.kleene.admit(x)
    results = routine.close(x, captured)
    if routes:
        each = tuple(jnp.broadcast_to(c, len(x[0])) for c in captured[: len(algebra.captured)])
        results += (predecessors(algebra, results[0], x[0], each, routine.target),)
    if sources is None:
        return results
    exists = ((sources >= 0) & (sources < x[0].shape[-1]))[:, None]
    rows = (jnp.take(whole, sources, 1, mode="clip") for whole in results)
    return tuple(jnp.where(exists, *pair) for pair in zip(rows, (*algebra.zero, -1)))


def by_search(
    routine: Elimination,
    x: Any,
    captured: Parts,
    rows: Adjacency | None,
    sources: Any,
    routes: bool,
) -> Parts:
    """From dense matrices, or from the values that `rows` indexes. Its `order` may be None."""
    kleene, algebra, items = routine.kleene, routine.kleene.algebra, len(x)
    n, (zero,) = x.shape[-1] if rows is None else len(rows.starts) - 1, algebra.zero
    if rows is None:
        x = x.reshape(items, -1)
    else:
        x, rows = _indexed(x, rows, zero, len(sources))
    best, has_nan = jnp.full(items, algebra.one[0]), None
    if is_float(x.dtype) or not algebra.is_lattice:
        operations = kleene.operations(lax.stop_gradient(captured), routine.target)
        best, has_nan = _best_weights(operations, lax.stop_gradient(x), rows)
    (limit,) = kleene.star((best,), lax.stop_gradient(captured))
    own = (jnp.asarray(value)[None] for value in captured[: len(algebra.captured)])
    indices = [each[None] for each in rows or () if each is not None]
    search = Search(algebra, n, len(indices), routes, routine.target)
    found = search(x, limit, jnp.tile(sources, items), *own, *indices)
    found = [y.reshape(items, len(sources), n) for y in found[: 1 + routes]]
    if routes:
        distances, before = found[0], jnp.where(found[0] == zero, -1, found[1])
        found[1] = jnp.where(is_lost(algebra, distances), jnp.arange(n, dtype=INDEX), before)
    if has_nan is None:
        return tuple(found)
    if rows is None:
        return spoilt(algebra, tuple(found), has_nan[:, None, None])
    # Whatever the search makes of a NaN, it changes only the distances that lie beyond it.
    return spoilt_along_edges(algebra, tuple(found), (x,), rows, sources, has_nan, routine.target)


def _indexed(values: Any, rows: Adjacency, zero: Any, sources: int) -> tuple[Any, Adjacency]:
    """The weights and the indices of a search."""
    starts, others, order = rows
    if not len(others):
        return jnp.full((len(values), 1), zero), Adjacency(starts, jnp.zeros(1, INDEX), None)
    if order is None or sources < _SORTED_FOR or values.dtype == bool:
        return values, rows
    return along(values, order[None], mode="clip"), Adjacency(starts, others, None)


def _best_weights(operations: Operations, x: Any, rows: Adjacency | None) -> tuple[Any, Any]:
    """The best weight of each item, and whether it has a NaN, or None if it has no floats.

    In a sparse graph, neither padding nor NaN counts as the best.
    """
    algebra = operations.algebra

    def best(x: Any) -> Any:
        return operations.contract([((x,), (0, 1))], (0,))[0]

    def carefully() -> tuple[Any, Any]:
        assert rows is not None
        own = in_order_of_rows(x, rows, algebra.zero[0])
        flags = is_outside(algebra, (own,))
        return best(*without(flags, algebra, (own,))), flags if flags is None else flags.any(1)

    found = best(x)
    usual = found, is_outside(algebra, (found,))
    if rows is None:
        return usual
    is_unusual = in_any_item((found != found) | (rows.starts[-1] < x.shape[1]))
    return lax.cond(is_unusual, carefully, lambda: usual)


def by_edges(
    routine: Elimination,
    x: Parts,
    captured: Parts,
    graph: Acyclic | Edges,
    sources: Any,
    routes: bool,
) -> Parts:
    """From a sparse graph's weights, in topological order if it is `Acyclic`, or by elimination."""
    kleene, algebra, x = routine.kleene, routine.kleene.algebra, routine.kleene.admit(x)
    flags, operations = is_outside(algebra, x), kleene.operations(captured, routine.target)
    weights, n = without(flags, algebra, x), len(graph.by_row.starts) - 1
    chosen = jnp.arange(n, dtype=INDEX) if sources is None else sources
    if isinstance(graph, Edges):
        matrices = graph.matrix(weights, operations, (n, n))
        found = by_elimination(routine, matrices, captured, sources, routes)
    else:
        is_source = jnp.arange(n, dtype=INDEX)[:, None, None] == chosen
        is_source = jnp.broadcast_to(is_source, (n, len(x[0]), len(chosen)))
        start = tuple(jnp.where(is_source, *pair) for pair in zip(algebra.one, algebra.zero))
        axes = (1, 1) if len(x[0]) > 1 else (None, 2)
        rows = functools.partial(graph.rows, operations)
        found = data_parallel.map_portions(rows, (tuple(part.T for part in weights), start), axes)
        found = tuple(jnp.moveaxis(part, 0, -1) for part in found)
    return spoilt_along_edges(algebra, found, x, graph.by_row, chosen, flags, routine.target)
