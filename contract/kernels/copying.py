"""Copies a matrix of any layout into rows, transposing in registers where that saves gathers."""

from __future__ import annotations

import functools

import numpy as np

from contract.kernels.builder import Function, Value
from contract.kernels.memory import CONTIGUOUS, Lanes, Pointer

SQUARE = 8
"""Both extents of a copy are multiples of this."""
_BAND = 64


def copy(
    source: Pointer,
    rows: tuple[Pointer, Value],
    columns: tuple[Pointer, Value | int],
    target: Pointer,
    pitch: Value | int,
) -> None:
    """`target[r * pitch + c] = source[row offset r + column offset c]`, given tables and counts."""
    routine = _routine(source.dtype.itemsize)
    source.function.routines[routine.name] = routine
    arguments = [source.address, rows[0].address, rows[1], columns[0].address, columns[1]]
    source.function.call(routine.name, [*arguments, target.address, pitch])


@functools.cache
def _routine(itemsize: int) -> Function:
    function = Function(f"semiring_copy{itemsize}", 7)
    dtype = np.dtype(f"f{itemsize}" if itemsize >= 4 else f"u{itemsize}")
    source, target = (Pointer.to(function.args[i], dtype) for i in (0, 5))
    row_at, column_at = (Pointer.to(function.args[i]) for i in (1, 3))
    rows, columns, pitch = (function.args[i] for i in (2, 4, 6))

    def is_run(table: Pointer) -> Value:
        return Lanes.at(table, SQUARE).mode.equals(CONTIGUOUS)

    with function.loop(0, rows, _BAND) as top:
        bottom = rows.min(top + _BAND)
        with function.loop(0, columns, _BAND) as left, function.loop(top, bottom, SQUARE) as r:
            is_transposed = is_run(row_at + r)
            with function.loop(left, columns.min(left + _BAND), SQUARE) as c:
                corner = target + (r * pitch + c)
                with function.either(is_run(column_at + c)) as otherwise:
                    start = source + column_at[c]
                    for i in range(SQUARE):
                        (corner + pitch * i).store((start + row_at[r + i]).load(SQUARE))
                    otherwise()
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
