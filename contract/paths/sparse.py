"""scipy's sparse matrices as graphs. scipy is never imported: the caller has done that."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from contract import operands
from semiring.algebra import Algebra
from semiring.elements import Parts


class Edges(NamedTuple):
    """The stored entries of a matrix."""

    starts: Any
    ends: Any
    weights: Any


def edges_of(a: Any) -> Edges | None:
    """The entries of `a` if it is sparse. Those stored twice add up, as they do in scipy."""
    module = sys.modules.get("scipy.sparse")
    if module is None or not module.issparse(a):
        return None
    if a.ndim != 2:
        raise ValueError(f"a sparse operand must be one square matrix, not {a.shape}.")
    entries = a.tocoo(copy=True)
    entries.sum_duplicates()
    return Edges(entries.row.astype(np.int32), entries.col.astype(np.int32), entries.data)


def as_elements(
    given: Any, algebra: Algebra, shape: tuple[int, ...], top: Any = 0, left: Any = 0
) -> Parts:
    """An accepted operand as elements. Of `Edges`, those in a tile of this shape and position."""
    if not isinstance(given, Edges):
        return operands.as_elements(given, algebra)
    at = given.starts - top, given.ends - left
    return tuple(
        jnp.full(shape, zero).at[at].set(part, mode="drop", wrap_negative_indices=False)
        for zero, part in zip(algebra.zero, operands.as_elements(given.weights, algebra))
    )
