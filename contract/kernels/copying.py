"""Copies a matrix of any layout into rows, transposing in registers where that saves gathers."""

from __future__ import annotations

import functools

import numpy as np

from contract.kernels.builder import BOOL, I64, Function, Value
from contract.kernels.memory import CONTIGUOUS, Lanes, Pointer, stack

SQUARE = 8
"""Both extents of a copy are multiples of this."""
MOST_COLUMNS = 2048
_BAND = 16


def copy(
    source: Pointer,
    rows: tuple[Pointer, Value],
    columns: tuple[Pointer, Value],
    target: Pointer,
    pitch: Value | int,
    width: Value | int,
) -> None:
    """Copy into consecutive panels of `width` columns, whose rows are `pitch` apart.

    `rows` and `columns` are each a table of offsets into `source`, and its length.
    """
    routine = _routine(source.dtype.itemsize)
    source.function.routines[routine.name] = routine
    arguments = [source.address, target.address, rows[0].address, columns[0].address]
    source.function.call(routine.name, [*arguments, rows[1], columns[1], pitch, width])


@functools.cache
def _routine(itemsize: int) -> Function:
    function = Function(f"semiring_copy{itemsize}", 8)
    dtype = np.dtype(f"f{itemsize}" if itemsize >= 4 else f"u{itemsize}")
    source, target = (Pointer.to(address, dtype) for address in function.args[:2])
    row_at, column_at = map(Pointer.to, function.args[2:4])
    rows, columns, pitch, width = function.args[4:]
    places = stack(function, I64, MOST_COLUMNS // SQUARE)
    in_runs = function.variable(function.constant(True, BOOL))
    with function.loop(0, columns, SQUARE) as c:
        places[c // SQUARE] = c // width * (rows * pitch) + c % width
        in_runs.set(in_runs.get() & Lanes.at(column_at + c, SQUARE).mode.equals(CONTIGUOUS))

    with function.when(in_runs.get()):
        with function.loop(0, rows) as r:
            start, row = source + row_at[r], target + r * pitch
            with function.loop(0, columns // SQUARE) as c:
                (row + places[c]).store((start + column_at[c * SQUARE]).load(SQUARE))
        function.leave(0)

    with function.loop(0, columns, _BAND) as left, function.loop(0, rows, SQUARE) as r:
        is_transposed = Lanes.at(row_at + r, SQUARE).mode.equals(CONTIGUOUS)
        with function.loop(left, columns.min(left + _BAND), SQUARE) as c:
            corner = target + (r * pitch + places[c // SQUARE])
            with function.either(is_transposed) as otherwise:
                start = source + row_at[r]
                vectors = [(start + column_at[c + i]).load(SQUARE) for i in range(SQUARE)]
                for i, vector in enumerate(_transposed(vectors)):
                    (corner + pitch * i).store(vector)
                otherwise()
                with function.loop(0, SQUARE) as y, function.loop(0, SQUARE) as x:
                    corner[y * pitch + x] = source[row_at[r + y] + column_at[c + x]]
    return function


def _transposed(vectors: list[Value]) -> list[Value]:
    """Swap the off-diagonal blocks of 1, 2 and 4 lanes in turn."""
    vectors = list(vectors)
    for size in (1, 2, 4):
        low = [lane if not lane & size else SQUARE + lane - size for lane in range(SQUARE)]
        for i in range(SQUARE):
            if not i & size:
                a, b = vectors[i], vectors[i + size]
                vectors[i] = a.shuffle(low, b)
                vectors[i + size] = a.shuffle([lane + size for lane in low], b)
    return vectors
