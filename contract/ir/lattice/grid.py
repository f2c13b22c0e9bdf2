"""A lattice: a cell, the grid that it runs over, and what is wanted of it.

Its first argument has the *bounds* of each item: the counts of rows and of columns, and the least
and the greatest column minus row in the band. Every row of an item has a cell in the band, and so
does its last column. The cell's inputs follow. Each has the shape [items, rows, columns], where
either of the last two may be 1, or is in *band storage*: [items, rows, width], with the entry of
cell (i, j) at [i, j - i - low]. Band storage is used only where it is narrower than the grid.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from contract.ir.lattice.cell import Cell
from contract.ir.program import Buffer
from contract.ir.reducers.selection import INDEX

Shapes = Sequence[tuple[int, ...]]

PATH_COLUMNS = 3
"""An entry of a path is a row, a column and a state."""


class Grid(NamedTuple):
    """Bounds that hold for all items, and so set the memory."""

    rows: int
    columns: int
    low: int
    high: int

    @property
    def width(self) -> int:
        """The most cells that a row has in the band."""
        return min(self.high - self.low + 1, self.columns)

    @property
    def diagonals(self) -> int:
        """The number of anti-diagonals, which is also the most cells in a walk."""
        return max(self.rows + self.columns - 1, 0)

    def strides(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Where an item of an input has cell (0, 0), and the steps to the next row and column."""
        _, rows, columns = shape
        if columns in (1, self.columns):
            return 0, columns * (rows > 1), int(columns > 1)
        return -self.low, columns - 1, 1


class Seed(NamedTuple):
    """A gradient: that of one part of the value, in some of the inputs."""

    part: int
    inputs: tuple[int, ...]


class Lattice(NamedTuple):
    cell: Cell
    grid: Grid
    traces_back: bool = False
    """True if it wants the best path."""
    seed: Seed | None = None
    """The gradient that it wants, if any."""

    def results(self, shapes: Shapes) -> list[Buffer]:
        """The value's parts, a flag that is true if a weight may be suspect, and what is wanted.

        The gradient in an input has an entry for each item and each row, even if the input has not.
        """
        cell, grid, items = self.cell, self.grid, max(shape[0] for shape in shapes)
        results = [Buffer((items,), dtype) for dtype in cell.value_dtypes]
        results.append(Buffer((items,), np.dtype(bool)))
        if self.traces_back:
            results.append(Buffer((items, grid.diagonals, PATH_COLUMNS), INDEX))
        for i in self.seed.inputs if self.seed else ():
            results.append(Buffer((items, grid.rows, shapes[1 + i][2]), cell.inputs[i]))
        return results
