"""The indices of a sparse matrix, sorted so that the edges of any row or column can be walked."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec


class Adjacency(NamedTuple):
    """Edges grouped by one of their ends, as CSR groups them by row. All arrays are int32.

    A group is sorted by the other end, and repeated entries keep the user's order. Padding comes
    after the last group, and each of its ends is the size of its axis.
    """

    starts: Any
    """Group `i` holds the edges from `starts[i]` up to `starts[i + 1]`."""
    others: Any
    """The other end of each edge."""
    order: Any
    """The position of each edge in the user's list, and so in the stored values."""


class Pattern(NamedTuple):
    """Where a sparse matrix has entries."""

    rows: Any
    columns: Any
    """The ends of each edge in the user's order. Those of padding are the sizes of their axes."""
    by_row: Adjacency
    by_column: Adjacency

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_row.starts.shape[-1] - 1, self.by_column.starts.shape[-1] - 1

    @property
    def transposed(self) -> Pattern:
        return Pattern(self.columns, self.rows, self.by_column, self.by_row)

    @property
    def is_concrete(self) -> bool:
        abstract = jax.core.Tracer | jax.ShapeDtypeStruct
        return not any(isinstance(x, abstract) for x in jax.tree.leaves(self))


def pattern_of(rows: Any, columns: Any, shape: tuple[int, int]) -> Pattern:
    """Sort the edges. One with an index out of range becomes padding."""
    if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
        with jax.ensure_compile_time_eval():
            return jax.device_put(_sorted_on_host(rows, columns, shape))
    if isinstance(rows, jax.ShapeDtypeStruct) or isinstance(columns, jax.ShapeDtypeStruct):
        return _sorted_in_jax.eval_shape(rows, columns, shape=shape)
    return _sorted_in_jax(rows, columns, shape=shape)


def _sorted_on_host(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Pattern:
    is_edge = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    rows, columns = rows.astype(np.int32), columns.astype(np.int32)
    if not is_edge.all():
        rows[~is_edge], columns[~is_edge] = shape
    keys = rows.astype(np.int64) << 32 | columns
    if (keys[1:] >= keys[:-1]).all():
        row_order = np.arange(len(rows), dtype=np.int32)
    else:
        row_order = _stable_order(columns)
        row_order = row_order[_stable_order(rows[row_order])]
    column_order = row_order[_stable_order(columns[row_order])]

    def grouped(own: np.ndarray, others: np.ndarray, order: np.ndarray, size: int) -> Adjacency:
        starts = np.zeros(size + 1, np.int32)
        np.cumsum(np.bincount(own, minlength=size)[:size], out=starts[1:])
        return Adjacency(starts, others[order], order)

    by_row = grouped(rows, columns, row_order, shape[0])
    return Pattern(rows, columns, by_row, grouped(columns, rows, column_order, shape[1]))


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable `argsort`. NumPy sorts keys that carry their positions several times faster."""
    tagged = keys.astype(np.int64) << 32 | np.arange(len(keys))
    tagged.sort()
    return tagged.astype(np.int32)


@functools.partial(jax.jit, static_argnames="shape")
def _sorted_in_jax(rows: Any, columns: Any, shape: tuple[int, int]) -> Pattern:
    rows, columns = (x.astype(np.int32) if x.dtype.itemsize < 4 else x for x in (rows, columns))
    is_edge = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    rows, columns = (
        jnp.where(is_edge, x, size).astype(np.int32) for x, size in zip((rows, columns), shape)
    )

    def grouped(own: Any, others: Any, size: int) -> Adjacency:
        if (sharding := jax.typeof(own).sharding).mesh.explicit_axes:  # A sort needs all the edges.
            own, others = jax.reshard((own, others), sharding.update(spec=PartitionSpec()))
        positions = lax.full_like(own, 0) + lax.iota(np.int32, len(own))
        _, others, order = lax.sort((own, others, positions), num_keys=2)
        counts = jnp.zeros(size + 1, np.int32).at[own + 1].add(1, mode="drop")
        return Adjacency(jnp.cumsum(counts, dtype=np.int32), others, order)

    by_row, by_column = grouped(rows, columns, shape[0]), grouped(columns, rows, shape[1])
    return Pattern(rows, columns, by_row, by_column)
