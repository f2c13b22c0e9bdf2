"""A fold over the edges of a sparse matrix and the columns of dense ones, as a back end gets it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from contract.ir.reducers.base import Reducer


class Side(enum.Enum):
    """Which entry of an array a term takes. Each array also has a leading axis of items."""

    ROW = "row"
    """The array is [item, row of the sparse matrix, width]."""
    COLUMN = "column"
    """The array is [item, column of the sparse matrix, width]."""
    EDGE = "edge"
    """The array is [item, edge], in the user's order of edges."""
    ITEM = "item"
    """The array is [item]. Only an input has this side."""
    INDEX = "index"
    """As `ITEM`, but the array is not read, and the term takes its own index."""

    @property
    def transposed(self) -> Side:
        return {Side.ROW: Side.COLUMN, Side.COLUMN: Side.ROW}.get(self, self)


class EdgeFold(NamedTuple):
    """There is a term for each edge and each position along the width.

    An output of a row or a column sums over its edges, in the order of that side's `Adjacency`. An
    output of an edge sums along the width. A term's index is its edge's place in the user's order.
    """

    reducer: Reducer
    inputs: tuple[Side, ...]
    outputs: tuple[Side, ...]
    """The side of each result. Only ordinary sums may differ, and never as rows and columns."""
    shape: tuple[int, int]
    width: int

    @staticmethod
    def onto(
        side: Side, reducer: Reducer, inputs: Sequence[Side], shape: tuple[int, int], width: int
    ) -> EdgeFold:
        """A fold whose results all have one side."""
        return EdgeFold(reducer, tuple(inputs), (side,) * len(reducer.results), shape, width)

    @property
    def transposed(self) -> EdgeFold:
        """The same fold, for the pattern with rows and columns exchanged."""
        inputs, outputs = (tuple(x.transposed for x in xs) for xs in (self.inputs, self.outputs))
        return EdgeFold(self.reducer, inputs, outputs, self.shape[::-1], self.width)
