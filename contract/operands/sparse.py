"""`sparse`: a matrix that is given by a list of its entries, as a graph is by its edges."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.ir.indices import Index
from contract.ir.layout import Layout, Structure
from contract.operands.adjacency import Pattern, pattern_of
from contract.operands.base import Structured, as_integers, as_stored

_MOST = np.iinfo(np.int32).max - 1
"""The most rows, columns or edges. An int32 must also hold the index of padding, and one more."""


@dataclass(frozen=True, eq=False, repr=False)
class Sparse(Structured):
    """A matrix of which only the listed entries are present. Make one with `sparse`."""

    values: Any
    """`values[..., e]` is an entry at `[..., rows[e], columns[e]]`."""
    pattern: Pattern

    def __repr__(self) -> str:
        # JAX also builds trees whose leaves are not arrays.
        if not all(hasattr(x, "shape") for x in (self._first, self.rows)):
            return f"Sparse({self.values!r})"
        return f"Sparse({self.dtype}{list(self.shape)}, {self.stored_shape[-1]} edges)"

    @property
    def stored(self) -> Any:
        return self.values

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored_shape[:-1], *self.pattern.shape)

    @property
    def structure(self) -> Structure:
        """A hidden label counts the edges."""
        *batch, edges = self.stored_shape
        indices = *map(Index.of, range(len(batch))), Index.of(self.ndim)
        return Structure(self.shape, Layout(indices, self.stored_shape), (edges,), is_sparse=True)

    @property
    def rows(self) -> Any:
        return self.pattern.rows

    @property
    def columns(self) -> Any:
        return self.pattern.columns

    @property
    def T(self) -> Sparse:
        """Each matrix transposed. Nothing is sorted again."""
        return Sparse(self.values, self.pattern.transposed)

    def with_values(self, values: Any) -> Sparse:
        """The same edges with other values. Nothing is sorted again."""
        return Sparse(_as_values(values, self.rows.shape[-1]), self.pattern)

    def _expanded(self, part: Any, fill: Any) -> jax.Array:
        if self.pattern.is_concrete:
            rows, columns = np.asarray(self.rows, np.int64), np.asarray(self.columns)
            keys = (rows << 32 | columns)[rows < self.shape[-2]]
            if len(np.unique(keys)) < len(keys):
                raise ValueError(
                    "todense: an entry is stored twice, and only a semiring can add the two. "
                    'Use einsum("...ij->...ij", a, semiring=...).'
                )
        dense = jnp.full(self.shape, fill, jnp.result_type(part, fill))
        return dense.at[..., self.rows, self.columns].set(part.astype(dense.dtype), mode="drop")


jax.tree_util.register_dataclass(Sparse, data_fields=["values", "pattern"], meta_fields=[])


def sparse(values: Any, rows: Any = None, columns: Any = None, shape: Any = None) -> Sparse:
    """A matrix that holds `values[..., e]` at `[rows[e], columns[e]]`, and no other entry.

    The edges are sorted here, once. To change only the values, call `.with_values` on the result.

    Args:
        values: One for each edge, after any batch axes, or one for all edges. It may instead be a
            scipy sparse matrix, a BCOO or a BCSR, with no other argument.
        rows: The row of each edge, in any order. Repeated entries combine by the semiring's `add`.
        columns: The column of each edge. An index equal to the size of its axis marks padding. Any
            other out of range raises, or drops its edge if it is traced.
        shape: The numbers of rows and of columns.

    >>> sparse([5, 7], [1, 0], [0, 2], (2, 3)).todense(0)
    Array([[0, 0, 7],
           [5, 0, 0]], dtype=int32)
    """
    given = [x is not None for x in (rows, columns, shape)]
    if is_sparse(values) and not any(given):
        if is_scipy(values) and values.format == "bsr":
            raise ValueError(
                "sparse: a BSR matrix pads its blocks with 0, which would be taken for edges. Pass "
                "b = a.tocsr(), after b.eliminate_zeros() if no edge weighs 0."
            )
        return as_sparse(values)
    if not all(given) or is_sparse(values):
        raise TypeError("sparse: pass values, rows, columns and shape, or a sparse matrix alone.")
    sizes = as_integers(shape, "sparse: shape")
    if len(sizes) != 2 or not all(0 <= size <= _MOST for size in sizes):
        raise ValueError(
            f"sparse: shape must be the numbers of rows and of columns, from 0 to {_MOST}, not "
            f"{sizes}. Batch axes go on values alone."
        )
    rows, columns = _as_indices(rows, "rows", sizes[0]), _as_indices(columns, "columns", sizes[1])
    if rows.shape != columns.shape:
        raise ValueError(
            f"sparse: rows has {rows.shape[0]} entries, but columns has {columns.shape[0]}."
        )
    return Sparse(_as_values(values, rows.shape[0]), pattern_of(rows, columns, sizes))


def _as_values(values: Any, edges: int) -> Any:
    stored = as_stored(values, "sparse: values")
    shape = (stored[0] if isinstance(stored, tuple) else stored).shape
    if not shape:
        return (np if isinstance(stored, np.ndarray) else jnp).full(edges, stored)
    if shape[-1] != edges:
        raise ValueError(
            f"sparse: values has shape {shape}, but there are {edges} edges, so it must have the "
            f"shape (..., {edges})."
        )
    return stored


def _as_indices(x: Any, name: str, size: int) -> Any:
    """A vector of integers. Concrete ones come back in NumPy, and are in range."""
    x = as_stored(list(x) if isinstance(x, tuple) else x, f"sparse: {name}")
    if len(x.shape) != 1 or x.shape[0] > _MOST:
        raise ValueError(
            f"sparse: {name} must be a vector of at most {_MOST} indices, not of shape {x.shape}. "
            "For a batch of graphs with different edges, use jax.vmap."
        )
    if not x.shape[0]:
        return np.zeros(0, np.int32)
    if x.dtype.kind not in "iu":
        raise TypeError(f"sparse: {name} must hold integers, not {x.dtype}.")
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return x
    x = jax.device_get(x)
    if int(x.min()) < 0 or int(x.max()) > size:
        at = int(x.argmin() if x.min() < 0 else x.argmax())
        raise ValueError(
            f"sparse: {name}[{at}] is {x[at]}, but there are {size} {name}. An index is from 0 up, "
            f"and {size} itself marks padding."
        )
    return x


def is_scipy(x: Any) -> bool:
    """True for a scipy sparse matrix. scipy is never imported here: the caller has done that."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(x)


def is_sparse(x: Any) -> bool:
    """True for what `as_sparse` takes."""
    module = sys.modules.get("jax.experimental.sparse")
    kinds = (Sparse,) if module is None else (Sparse, module.BCOO, module.BCSR)
    return isinstance(x, kinds) or is_scipy(x)


def as_sparse(x: Any) -> Sparse:
    """A `Sparse`, a scipy sparse matrix, a BCOO or a BCSR, as a `Sparse` with the same edges."""
    if isinstance(x, Sparse):
        if len(x.rows.shape) != 1:
            raise ValueError(
                "the indices of a sparse operand have batch axes. For a batch of graphs with "
                "different edges, use jax.vmap."
            )
        return x
    if is_scipy(x):
        if x.ndim != 2:
            raise ValueError(f"a sparse operand must be a matrix, not of shape {x.shape}.")
        entries = x.tocoo()  # This keeps repeated entries, and drops the zeros that pad DIA.
        return sparse(entries.data, entries.row, entries.col, x.shape)
    if x.n_batch or x.n_dense or x.ndim != 2:
        raise ValueError(
            f"a {type(x).__name__} operand must be one matrix with two sparse axes, but it has "
            f"shape {x.shape}, n_batch={x.n_batch} and n_dense={x.n_dense}. For a batch, use "
            "jax.vmap."
        )
    with jax.ensure_compile_time_eval():
        if not hasattr(x, "indptr"):
            return sparse(x.data, x.indices[:, 0], x.indices[:, 1], x.shape)
        positions = jnp.arange(len(x.indices), dtype=x.indptr.dtype)
        return sparse(
            x.data, jnp.searchsorted(x.indptr, positions, "right") - 1, x.indices, x.shape
        )
