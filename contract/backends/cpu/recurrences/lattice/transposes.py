"""Subroutines that move entries between rows in memory and the lanes of successive vectors.

Lane l of the vector for time t is the entry `offsets[l] + t` of an array. Both directions go by
square blocks that are transposed within 128 bits, where shuffles are cheapest.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from contract.backends.llvm.builder import I32, I64, Function, Value
from contract.backends.llvm.memory import CACHE_LINE, Pointer, stack

_BLOCK_BYTES = 16
TILE = 64
"""The most times in one call. A tile of a few weights then stays in the first level of cache."""


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Transpose each square block of these vectors, by perfect shuffles."""
    side, lanes, result = len(vectors), vectors[0].lanes, list(vectors)
    half = side // 2
    low = [i - i % side + i % side // 2 + i % 2 * lanes for i in range(lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(result[:half], result[half:])
        result = [a.shuffle([i + by for i in low], b) for a, b in pairs for by in (0, half)]
    return result


def _joined(parts: Sequence[Value]) -> Value:
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


@functools.cache
def packing(itemsize: int, lanes: int, stride: int) -> Function:
    """`(array, its size, offsets, first time, count, target, how far ahead to prefetch)`.

    Vectors lie `stride` entries apart in the target, which has room for a last whole block. An
    entry outside the array is replaced by one inside it.
    """
    function = Function(f"semiring_pack_{itemsize}_{lanes}_{stride}", 7)
    address, size, table, first, count, destination, ahead = function.args
    dtype, side = np.dtype(f"uint{8 * itemsize}"), min(_BLOCK_BYTES // itemsize, lanes)
    array, target = (Pointer.to(x, dtype) for x in (address, destination))
    offsets = Pointer.to(table)
    rows = [array + (offsets[lane] + first) for lane in range(lanes)]
    least, most = (offsets.load(lanes).fold(pick).lane(0) for pick in (Value.min, Value.max))
    with function.loop(ahead, count + ahead, CACHE_LINE // itemsize) as t:
        for row in rows:
            (row + t).prefetch()
    # The blocks from `begin` until `end` lie inside the array.
    begin = ((least + first) * -1).max(0).round_up(side).min(count)
    end = ((size - most - first) & -side).min(count).max(begin)
    with function.loop(begin, end, side) as t:
        parts = [(row + t).load(side) for row in rows]
        for k, vector in enumerate(_transposed([_joined(parts[k::side]) for k in range(side)])):
            (target + t * stride + k * stride).store(vector)
    for edge in (0, begin), (end, count):
        with function.loop(*edge) as t, function.loop(0, lanes) as lane:
            target[t * stride + lane] = array[(offsets[lane] + first + t).max(0).min(size - 1)]
    return function


@functools.cache
def unpacking(itemsize: int, lanes: int, stride: int) -> Function:
    """`(array, offsets, begins, ends, first time, count, source)` undoes `packing`.

    A lane is written only from its time in `begins` until that in `ends`, which are int32.
    """
    function = Function(f"semiring_unpack_{itemsize}_{lanes}_{stride}", 7)
    address, table, begins_at, ends_at, first, count, origin = function.args
    dtype, side = np.dtype(f"uint{8 * itemsize}"), min(_BLOCK_BYTES // itemsize, lanes)
    array, source = (Pointer.to(x, dtype) for x in (address, origin))
    begins, ends = Pointer.to(begins_at, I32), Pointer.to(ends_at, I32)
    # The rows are put together on the stack, as each starts and ends at a time of its own.
    rows = stack(function, dtype, lanes * TILE)
    with function.loop(0, count, side) as t:
        vectors = _transposed([(source + (t + k) * stride).load(lanes) for k in range(side)])
        for k in range(lanes):
            block = range(k - k % side, k - k % side + side)
            (rows + (t + k * TILE)).store(vectors[k % side].shuffle(block))
    with function.loop(0, lanes) as lane:
        row, target = rows + lane * TILE, array + (Pointer.to(table)[lane] + first)
        since, until = (
            (begins[lane].resize(I64) - first).max(0),
            (ends[lane].resize(I64) - first).min(count),
        )
        with function.either(until - since >= lanes) as otherwise:
            with function.loop(since, until, lanes) as slot:
                t = slot.min(until - lanes)
                (target + t).store((row + t).load(lanes))
            otherwise()
            with function.loop(since, until) as t:
                target[t] = row[t]
    return function


@functools.cache
def clearing() -> Function:
    """`(first address, the address past the last)` sets bytes to 0."""
    function, byte = Function("semiring_clear", 2), np.dtype("uint8")
    first, end = function.args
    with function.either(end - first >= CACHE_LINE) as otherwise:
        with function.loop(first, end, CACHE_LINE) as at:
            Pointer.to(at.min(end - CACHE_LINE), byte).store(function.constant(0, byte, CACHE_LINE))
        otherwise()
        with function.loop(first, end) as at:
            Pointer.to(at, byte)[0] = 0
    return function
