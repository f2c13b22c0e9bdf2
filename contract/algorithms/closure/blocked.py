"""Closure by blocked Floyd-Warshall in JAX, for any platform and for a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from contract.algorithms.closure.kleene import KleeneOperations
from contract.execution.operations import Operations, filled
from semiring.elements import Parts

_BLOCKS = 8
"""The number of blocks. A derivative keeps the matrix once for each, so memory stays quadratic."""
ROWS, COLUMNS = -2, -1
_slice = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
_update = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)


class LocalMatrix:
    """The part of a matrix that this device holds. A subclass holds less than all of it."""

    def origin(self, axis: int) -> Any:
        """The position of its first row or column in the whole matrix."""
        return 0

    def share(self, panel: Any, is_held: Any, axis: int) -> Any:
        """Broadcast `panel` along `axis`, from the one device for which `is_held` is true."""
        return panel

    def panel(self, x: Any, first: Any, width: int, axis: int) -> Any:
        """The `width` rows or columns from `first` on, as far as they cross this device's part."""
        at = first - self.origin(axis)
        return self.share(_slice(x, at, width, axis), (at >= 0) & (at < x.shape[axis]), axis)


def eliminate(
    operations: Operations,
    x: Parts,
    local: LocalMatrix,
    width: int,
    count: int,
    close: Callable[[Parts], Parts],
    checkpoints: bool = False,
) -> Parts:
    """The local part of the closure, by `count` blocks of `width` pivots, which `close` closes.

    No block may straddle two devices. With `checkpoints`, a gradient keeps only the local matrix
    for each block, and computes the rest again.
    """

    def step(x: Parts, first: Any) -> tuple[Parts, None]:
        at = {axis: first - local.origin(axis) for axis in (ROWS, COLUMNS)}
        held = {axis: (at[axis] >= 0) & (at[axis] < x[0].shape[axis]) for axis in at}

        def cut(part: Any, axis: int) -> Any:
            return _slice(part, at[axis], width, axis)

        def take(parts: Parts, axis: int) -> Parts:
            return tuple(local.panel(part, first, width, axis) for part in parts)

        def put(parts: Parts, panel: Parts, axis: int) -> Parts:
            news = (jnp.where(held[axis], new, cut(part, axis)) for part, new in zip(parts, panel))
            return tuple(_update(x, new, at[axis], x.ndim + axis) for x, new in zip(parts, news))

        row, column = take(x, ROWS), take(x, COLUMNS)
        pivot = close(take(row, COLUMNS))
        row = put(operations.matmul(pivot, row), pivot, COLUMNS)
        x = put(x, filled(operations.algebra.zero, column), COLUMNS)
        return put(operations.add(x, operations.matmul(column, row)), row, ROWS), None

    body = jax.checkpoint(step, prevent_cse=False) if checkpoints else step
    return lax.scan(body, x, jnp.arange(count, dtype=jnp.int32) * width)[0]


def padded(x: Parts, zero: Parts, size: int) -> Parts:
    """The graph with lone vertices added, up to `size`."""
    extra = [(0, 0, 0)] * (x[0].ndim - 2) + [(0, size - n, 0) for n in x[0].shape[-2:]]
    return tuple(lax.pad(part, lax.full_like(part, z, shape=()), extra) for part, z in zip(x, zero))


def close_plainly(
    operations: KleeneOperations, x: Parts, *, singly: int = _BLOCKS, checkpoints: bool = False
) -> Parts:
    """The closure of a matrix. One of up to `singly` vertices takes one pivot at a time."""
    n = x[0].shape[-1]
    if n == 1:
        return operations.star(x)
    width = 1 if n <= singly else -(-n // _BLOCKS)
    count = -(-n // width)
    close = functools.partial(close_plainly, operations, singly=singly, checkpoints=checkpoints)
    whole = padded(x, operations.algebra.zero, width * count)
    result = eliminate(operations, whole, LocalMatrix(), width, count, close, checkpoints)
    return tuple(part[..., :n, :n] for part in result)
