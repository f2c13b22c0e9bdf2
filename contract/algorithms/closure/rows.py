"""Some rows of a closure, by each of its three methods.

Each takes the weights with one batch axis, and a vector of sources. It returns the parts of the
rows, [item, source, vertex], and if asked the predecessors. A source out of range has no route.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.closure.acyclic import Stages
from contract.algorithms.closure.elimination import Elimination
from contract.algorithms.closure.kleene import Kleene
from contract.algorithms.closure.predecessors import along, is_lost, predecessors
from contract.algorithms.closure.search import Search
from contract.execution.operations import Operations
from contract.ir.reducers.selection import INDEX
from contract.operands.adjacency import Adjacency
from contract.primitives import data_parallel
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
    x, indices = (
        (x.reshape(items, -1), []) if rows is None else _indexed(x, rows, zero, len(sources))
    )
    best = jnp.full(items, algebra.one[0])
    if is_float(x.dtype) or not algebra.is_lattice:
        best = best_weights(kleene.operations(captured, routine.target), x, *indices)
    (limit,) = kleene.star((best,), lax.stop_gradient(captured))
    own = (jnp.asarray(value)[None] for value in captured[: len(algebra.captured)])
    search = Search(algebra, n, len(indices), routes, routine.target)
    found = search(x, limit, jnp.tile(sources, items), *own, *(each[None] for each in indices))
    distances, *parents = (y.reshape(items, len(sources), n) for y in found[: 1 + routes])
    (distances,) = _spoilt(kleene, (best[:, None],), (distances,))
    if routes:
        before = jnp.where(distances == zero, -1, parents[0])
        return distances, jnp.where(is_lost(algebra, distances), jnp.arange(n, dtype=INDEX), before)
    return (distances,)


def _indexed(values: Any, rows: Adjacency, zero: Any, sources: int) -> tuple[Any, list[Any]]:
    """The weights and the indices of a search."""
    starts, others, order = rows
    if not len(others):
        return jnp.full((len(values), 1), zero), [starts, jnp.zeros(1, INDEX)]
    if order is None:
        return values, [starts, others]
    if sources < _SORTED_FOR or values.dtype == bool:
        return values, [starts, others, order]
    return along(values, order[None], mode="clip"), [starts, others]


def best_weights(operations: Operations, x: Any, *indices: Any) -> Any:
    """The best weight of each item, or NaN if it has one. Padding does not count."""

    def best(x: Any) -> Any:
        return operations.contract([((x,), (0, 1))], (0,))[0]

    def without_padding(x: Any) -> Any:
        x = along(x, indices[2][None], mode="clip") if indices[2:] else x
        is_edge = jnp.arange(x.shape[1], dtype=INDEX) < indices[0][-1]
        return best(jnp.where(is_edge, x, operations.algebra.zero[0]))

    x, operations = (
        lax.stop_gradient(x),
        replace(operations, captured=lax.stop_gradient(operations.captured)),
    )
    return lax.cond(indices[0][-1] < x.shape[1], without_padding, best, x) if indices else best(x)


def in_topological_order(
    routine: Elimination, x: Parts, captured: Parts, stages: Stages, sources: Any, n: int
) -> Parts:
    kleene, algebra, x = routine.kleene, routine.kleene.algebra, routine.kleene.admit(x)
    is_source = jnp.arange(n, dtype=INDEX)[:, None, None] == sources
    is_source = jnp.broadcast_to(is_source, (n, len(x[0]), len(sources)))
    start = tuple(jnp.where(is_source, *pair) for pair in zip(algebra.one, algebra.zero))
    operations = kleene.operations(captured, routine.target)
    axes = (1, 1) if len(x[0]) > 1 else (None, 2)
    rows = functools.partial(stages.rows, operations)
    found = data_parallel.map_pieces(rows, (tuple(part.T for part in x), start), axes)
    used = tuple(part[:, stages.order.ravel()] for part in x)
    return _spoilt(kleene, used, tuple(jnp.moveaxis(part, 0, -1) for part in found))


def _spoilt(kleene: Kleene, weights: Parts, rows: Parts) -> Parts:
    """The rows, as NaN in each matrix that has a NaN among its weights."""
    flags = [kleene.algebra.outside(x).any(1) for x in weights if is_float(x.dtype)]
    if not flags:
        return rows
    is_spoilt = jnp.stack(flags).any(0)[:, None, None]
    return tuple(
        jnp.where(is_spoilt, np.nan if is_float(x.dtype) else zero, x)
        for x, zero in zip(rows, kleene.algebra.zero)
    )
