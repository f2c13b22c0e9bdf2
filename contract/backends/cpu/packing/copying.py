"""Copies a matrix of any layout into rows, transposing in registers where that saves gathers."""

from __future__ import annotations

import functools

import numpy as np

from contract.backends.cpu.packing.lanes import CONTIGUOUS, QUAD, LanePattern, transposed
from contract.backends.llvm.builder import Function, Value
from contract.backends.llvm.memory import CACHE_LINE, Pointer

SQUARE = 8
"""The side of the squares that are transposed in registers. Both extents are multiples of it."""
_BAND = 16
"""How many strided columns are copied down all the rows together: a cache line of float32."""
_AHEAD = 1024
"""How many entries ahead to prefetch, in whole rows."""

Extent = Value | int
Table = tuple[Pointer, Value]
"""The offset of each row or column in the source, and how many there are."""


def copy(source: Pointer, rows: Table, columns: Table, to: Pointer, pitch: Extent) -> None:
    """Copy into rows that are `pitch` apart."""
    arguments = [source.address, to.address, rows[0].address, columns[0].address]
    subroutine = _copying(source.dtype.itemsize)
    source.function.call_subroutine(subroutine, [*arguments, rows[1], columns[1], pitch])


def transpose(
    source: Pointer, pitch: Extent, target: Pointer, rows: Extent, columns: Extent
) -> None:
    """Write a matrix whose rows are `pitch` apart to `target`, column after column."""
    arguments = [source.address, target.address, pitch, rows, columns]
    source.function.call_subroutine(_transposing(source.dtype.itemsize), arguments)


def _source_and_target(function: Function, itemsize: int) -> list[Pointer]:
    dtype = np.dtype(f"f{itemsize}" if itemsize >= 4 else f"u{itemsize}")
    return [Pointer.to(address, dtype) for address in function.args[:2]]


@functools.cache
def _transposing(itemsize: int) -> Function:
    function = Function(f"semiring_transpose{itemsize}", 5)
    source, target = _source_and_target(function, itemsize)
    pitch, rows, columns = function.args[2:]
    with function.loop(0, columns, SQUARE) as c, function.loop(0, rows, SQUARE) as r:
        start, corner = source + (r * pitch + c), target + (c * rows + r)
        _transpose_square([start + pitch * i for i in range(SQUARE)], corner, rows)
    return function


@functools.cache
def _copying(itemsize: int) -> Function:
    function = Function(f"semiring_copy{itemsize}", 7)
    source, target = _source_and_target(function, itemsize)
    row_at, column_at = map(Pointer.to, function.args[2:4])
    rows, columns, pitch = function.args[4:]
    leading, run = function.variable(0), CACHE_LINE // itemsize
    with function.loop(0, columns, SQUARE) as c:
        is_next = LanePattern.at(column_at + c, SQUARE).mode.equals(CONTIGUOUS)
        is_next &= (column_at[c] - column_at[0]).equals(c) & leading.get().equals(c)
        leading.set(is_next.select(c + SQUARE, leading.get()))
    leading.set(leading.get() & -run)

    # The leading columns that are contiguous go a row at a time, and the others in squares.
    ahead = (columns + (_AHEAD - 1)) // columns.max(1)
    with function.loop(0, rows) as r:
        start, later = (source + (row_at[x] + column_at[0]) for x in (r, (r + ahead).min(rows - 1)))
        line = target + r * pitch
        with function.loop(0, leading.get(), run) as c:
            (later + c).prefetch()
            (line + c).store((start + c).load(run))
    with function.loop(leading.get(), columns, _BAND) as left, function.loop(0, rows, SQUARE) as r:
        is_transposed = LanePattern.at(row_at + r, SQUARE).mode.equals(CONTIGUOUS)
        with function.loop(left, columns.min(left + _BAND), SQUARE) as c:
            corner = target + (r * pitch + c)
            with function.either(is_transposed) as otherwise:
                start = source + row_at[r]
                _transpose_square([start + column_at[c + i] for i in range(SQUARE)], corner, pitch)
                otherwise()
                pattern = LanePattern.at(column_at + c, SQUARE)
                with function.loop(0, SQUARE) as y:
                    (corner + y * pitch).store(*pattern.load([source + row_at[r + y]]))
    return function


def _transpose_square(rows: list[Pointer], target: Pointer, pitch: Value) -> None:
    """Write the columns of the square that has these rows to `target`, `pitch` apart."""
    for first in range(0, SQUARE, QUAD):
        quads = [(row + first).load(QUAD) for row in rows]
        for i, vector in enumerate(transposed(quads), first):
            (target + pitch * i).store(vector)
