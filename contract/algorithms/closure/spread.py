"""What surrounds the elimination when a closure is spread over devices: its blocks and routes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.closure.blocked import COLUMNS, ROWS, LocalMatrix
from contract.algorithms.closure.predecessors import Trees, in_cyclic_rows, is_lost, last_edges
from contract.execution.operations import Operations
from contract.ir.reducers.selection import INDEX, Selection

_SLABS = 32
"""A result is put together from this many slabs of rows, of which a device holds a few at once."""


def guessed_predecessors(
    operations: Operations, distances: Any, edges: Any, local: LocalMatrix, width: int, count: int
) -> Any:
    """This device's block of the last edges of best routes, from `count` panels of `width`."""
    algebra, shape = operations.algebra, distances.shape
    distances, edges, captured = lax.stop_gradient((distances, edges, operations.captured))
    distances, edges = (x.reshape(-1, *shape[-2:]) for x in (distances, edges))
    captured = tuple(jnp.broadcast_to(x, len(edges)) for x in captured[: len(algebra.captured)])
    rows, columns = (local.origin(k) + jnp.arange(shape[k], dtype=INDEX) for k in (ROWS, COLUMNS))
    diagonal = rows[:, None] == columns
    edges = jnp.where(diagonal, algebra.zero[0], edges)

    def step(best: Any, first: Any) -> tuple[Any, None]:
        before = local.panel(distances, first, width, COLUMNS)
        last = local.panel(edges, first, width, ROWS)
        offers, at = last_edges(algebra, before, last, captured, operations.target)
        wins = Selection(algebra, 2).beats(offers, best[0])
        return (jnp.where(wins, offers, best[0]), jnp.where(wins, first + at, best[1])), None

    nothing = lax.full_like(distances, algebra.zero[0]), lax.full_like(distances, -1, INDEX)
    (_, guesses), _ = lax.scan(step, nothing, jnp.arange(count, dtype=INDEX) * width)
    guesses = jnp.where(is_lost(algebra, distances), columns, jnp.where(diagonal, -1, guesses))
    return guesses.reshape(shape)


def without_cycles(
    operations: Operations,
    distances: Any,
    edges: Any,
    guesses: Any,
    in_strips: Callable[[Any, int], Any],
) -> Any:
    """The whole table, from the guesses. `in_strips(x, axis)` leaves `x` cut along only that axis.

    Finding a cycle follows a row of the table, and mending it reads rows of the edges. So XLA needs
    to move only vectors if the first is cut by rows, and the second by columns.
    """
    algebra = operations.algebra
    distances, edges, captured = lax.stop_gradient((distances, edges, operations.captured))
    trees, find = Trees(algebra, operations.target), in_cyclic_rows

    def mend(*arrays: Any) -> Any:
        return trees.regrown(*arrays, *captured[: len(algebra.captured)])

    for _ in guesses.shape[:-2]:
        find, mend = jax.vmap(find), jax.vmap(mend)
    is_open = in_strips(find(in_strips(guesses, ROWS)), ROWS)
    arrays = (in_strips(x, COLUMNS) for x in (is_open, distances, edges, guesses))
    return in_strips(mend(*arrays), COLUMNS)


def own_block(x: Any, local: LocalMatrix, extents: Mapping[int, int], zero: Any) -> Any:
    """This device's share of the sides along which `x` is whole, with zero beyond its end.

    Padding `x` first would copy all of it.
    """
    starts = {}
    for axis, extent in extents.items():
        size = min(extent, x.shape[axis])
        starts[axis] = jnp.minimum(local.origin(axis), x.shape[axis] - size)
        x = lax.dynamic_slice_in_dim(x, starts[axis], size, axis)
    for axis, extent in extents.items():
        at = local.origin(axis) - starts[axis] + jnp.arange(extent, dtype=INDEX)
        is_inside = jnp.expand_dims(at < x.shape[axis], range(1, -axis))
        x = jnp.where(is_inside, jnp.take(x, at, axis, mode="clip"), zero)
    return x


def gathered(x: Any, local: LocalMatrix, n: int, sides: Collection[int]) -> Any:
    """This device's block, made whole along these sides, without the padding beyond `n`.

    An all-gather would make the padded matrix first, and then a copy of it.
    """
    if not sides:
        return x
    rows = n if ROWS in sides else x.shape[ROWS]
    height = -(-rows // _SLABS)

    def shared(own: Any, positions: Any, axis: int) -> Any:
        at = positions - local.origin(axis)
        is_held = jnp.expand_dims((at >= 0) & (at < own.shape[axis]), range(1, -axis))
        return local.share(jnp.take(own, at, axis, mode="clip"), is_held, axis)

    def slab(first: Any) -> Any:
        if ROWS in sides:
            own = shared(x, first + jnp.arange(height, dtype=INDEX), ROWS)
        else:
            own = lax.dynamic_slice_in_dim(x, first, height, ROWS)
        return shared(own, jnp.arange(n, dtype=INDEX), COLUMNS) if COLUMNS in sides else own

    def put(whole: Any, first: Any) -> tuple[Any, None]:
        return lax.dynamic_update_slice_in_dim(whole, slab(first), first, x.ndim + ROWS), None

    model = slab(INDEX.type(0))
    empty = lax.full_like(model, 0, shape=(*x.shape[:-2], rows, model.shape[COLUMNS]))
    return lax.scan(put, empty, np.minimum(np.arange(0, rows, height, dtype=INDEX), rows - height))[
        0
    ]
