"""Which results of a closure are NaN. In a sparse graph, NaN spreads only along stored edges."""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.closure.predecessors import along
from contract.algorithms.closure.search import Search
from contract.backends.target import Target
from contract.ir.reducers.selection import INDEX
from contract.operands.adjacency import Adjacency
from contract.primitives.rules import in_any_item
from semiring.algebra import Algebra, specialise
from semiring.builtins import BOOLEAN
from semiring.elements import Parts, is_float


def is_outside(algebra: Algebra, weights: Parts) -> Any:
    """True for a weight that is NaN or acts as it. It is None if there are no floats."""
    flags = [algebra.outside(x) for x in weights if is_float(x.dtype)]
    return functools.reduce(operator.or_, flags) if flags else None


def without(flags: Any, algebra: Algebra, weights: Parts) -> Parts:
    """The weights, with zero for those that `is_outside` has flagged."""
    if flags is None:
        return weights
    return tuple(jnp.where(flags, zero, x) for x, zero in zip(weights, algebra.zero))


def in_order_of_rows(x: Any, rows: Adjacency, fill: Any) -> Any:
    """An array [item, edge] with its edges as `rows` has them, and `fill` for padding."""
    x = x if rows.order is None else along(x, rows.order[None], mode="clip")
    return jnp.where(jnp.arange(x.shape[1], dtype=INDEX) < rows.starts[-1], x, fill)


def spoilt(algebra: Algebra, found: Parts, is_spoilt: Any) -> Parts:
    """Rows of a closure with NaN at these places. Any part beyond the algebra's is predecessors."""
    fills = [np.nan if is_float(x.dtype) else zero for x, zero in zip(found, algebra.zero)]
    vertices = jnp.arange(found[0].shape[-1], dtype=INDEX)
    return tuple(jnp.where(is_spoilt, fill, x) for x, fill in zip(found, (*fills, vertices)))


def spoilt_along_edges(
    algebra: Algebra,
    found: Parts,
    weights: Parts,
    rows: Adjacency,
    sources: Any,
    suspects: Any,
    target: Target,
    columns: Any = None,
) -> Parts:
    """`found`, as NaN wherever a route from the source can pass a weight that `is_outside`.

    There is no such weight unless one of the flags `suspects` is true. `found` is [item, source,
    vertex], and may have only the vertices `columns`.
    """
    if suspects is None or not len(rows.others):
        return found
    weights, nowhere = lax.stop_gradient(weights), lax.full_like(found[0], False, bool)

    def search() -> Any:
        flags = is_outside(algebra, weights).reshape(-1, len(rows.others))
        reached = _reached_through(in_order_of_rows(flags, rows, False), rows, sources, target)
        reached = reached if columns is None else reached.take(columns, 2, mode="clip")
        return nowhere | reached.reshape(nowhere.shape)

    return spoilt(algebra, found, lax.cond(in_any_item(suspects), search, lambda: nowhere))


def _reached_through(flags: Any, rows: Adjacency, sources: Any, target: Target) -> Any:
    """For each item, source and vertex, True if a route between the two has a flagged edge.

    The search is of two copies of the graph, and a flagged edge leads from the first to the second.
    The first copy has one more vertex, which holds the padding and is never reached.
    """
    (starts, others, _), (items, edges), n = rows, flags.shape, len(rows.starts) - 1
    second = jnp.broadcast_to(others + (n + 1), flags.shape)
    ends = jnp.concatenate([jnp.where(flags, second, others), second], 1)
    starts = jnp.concatenate([starts, starts + edges])[None]
    search = Search(specialise(BOOLEAN, (np.dtype(bool),))[0], 2 * n + 1, 2, False, target)
    each = jnp.tile(jnp.where(sources < n, sources, -1), items)
    (reached,) = search(jnp.ones((1, 2 * edges), bool), np.ones(1, bool), each, starts, ends)
    return reached.reshape(items, len(sources), -1)[..., n + 1 :]
