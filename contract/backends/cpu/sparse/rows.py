"""The rows of a matrix in generated code. No index that is read here can lead outside a buffer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from contract.backends.llvm.builder import I64, Value
from contract.backends.llvm.memory import Pointer

UNSIGNED = np.dtype("uint32")
PREDICTABLE = 4
"""Up to this mean degree, that of a grid, a branch on each edge is quicker than none."""


def at_most(index: Value, last: Value) -> Value:
    """An int32 as an int64 from 0 to `last`. A negative one counts as too large."""
    return index.cast("bitcast", UNSIGNED).resize(I64).min(last)


class Rows(NamedTuple):
    """An `Adjacency`, or without `starts` a dense matrix, each of whose entries is an edge."""

    columns: Value
    edges: Value
    starts: Pointer | None = None
    others: Pointer | None = None
    order: Pointer | None = None
    """None if the values are in the order of the rows."""

    def span(self, row: Value) -> tuple[Value, Value]:
        """The position of the row's first edge, and the one after its last."""
        if self.starts is None:
            return row * self.columns, row * self.columns + self.columns
        stop = at_most(self.starts[row + 1], self.edges)
        return at_most(self.starts[row], stop), stop

    def end(self, row: Value, edge: Value) -> Value:
        """The column of an edge of this row."""
        if self.others is None:
            return edge - row * self.columns
        return at_most(self.others[edge], self.columns - 1)

    def place(self, edge: Value) -> Value:
        """The position of an edge's value."""
        return edge if self.order is None else at_most(self.order[edge], self.edges - 1)


def entry_of(view: Pointer, item: Value, run: Value, size: Value | int) -> Pointer:
    """An item's entry in an argument of a routine, of which `run` items share each entry."""
    return view + (item // run) * size
