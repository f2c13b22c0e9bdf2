"""Places a program's temporary buffers in one *arena*, and reuses the room of those that died."""

from __future__ import annotations

import bisect
import functools
import heapq
from typing import NamedTuple

from contract.ir.program import Program

ALIGNMENT = 64  # This is a cache line, in bytes.
_LARGE = 128
"""How many of the largest buffers may be placed by size, which takes quadratic time."""


class _Life(NamedTuple):
    """A buffer, from the first fold that writes it to the last that touches it."""

    buffer: int
    size: int
    first: int
    last: int


@functools.lru_cache(maxsize=4)
def lay_out(program: Program) -> tuple[dict[int, int], int]:
    """Each intermediate buffer's byte offset, and the size of the arena."""
    seen = {*range(program.arity), *program.results}
    lives = []
    for position, fold in enumerate(program.folds):
        for buffer, *_ in fold.outputs:
            if buffer not in seen:
                seen.add(buffer)
                size = -(-program.buffers[buffer].nbytes // ALIGNMENT) * ALIGNMENT
                lives.append(_Life(buffer, size, position, program.last_use[buffer]))
    # Placed in order of time, small buffers may split the gaps that large ones need later. So a
    # second layout places the largest first, and the smaller of the two layouts is kept.
    largest = heapq.nlargest(_LARGE, lives, key=lambda life: life.size)
    offsets, size = _by_size(largest)
    rest, more = _by_time([life for life in lives if life.buffer not in offsets])
    offsets |= {buffer: size + offset for buffer, offset in rest.items()}
    return min((offsets, size + more), _by_time(lives), key=lambda layout: layout[1])


def _by_size(lives: list[_Life]) -> tuple[dict[int, int], int]:
    """Put each buffer in turn at the lowest offset that is free for all its life."""
    placed: list[tuple[int, _Life]] = []
    for life in lives:
        offset = 0
        for start, other in placed:
            if other.first <= life.last and life.first <= other.last:
                if offset + life.size <= start:
                    break
                offset = max(offset, start + other.size)
        bisect.insort(placed, (offset, life))
    size = max((offset + life.size for offset, life in placed), default=0)
    return {life.buffer: offset for offset, life in placed}, size


def _by_time(lives: list[_Life]) -> tuple[dict[int, int], int]:
    """Put each buffer in the tightest gap that there is when it is first written."""
    offsets: dict[int, int] = {}
    gaps: list[tuple[int, int]] = []  # These are the free ranges below `top`, in order.
    live: list[tuple[int, int, int]] = []
    top = peak = 0
    for buffer, size, first, last in lives:
        while live and live[0][0] < first:
            top = _release(gaps, *heapq.heappop(live)[1:], top)
        fits = [(stop - start, i) for i, (start, stop) in enumerate(gaps) if stop - start >= size]
        if fits:
            spare, i = min(fits)
            offsets[buffer], stop = gaps[i]
            gaps[i : i + 1] = [(offsets[buffer] + size, stop)] * (spare > size)
        else:
            offsets[buffer], top = top, top + size
            peak = max(peak, top)
        heapq.heappush(live, (last, offsets[buffer], offsets[buffer] + size))
    return offsets, peak


def _release(gaps: list[tuple[int, int]], start: int, stop: int, top: int) -> int:
    """Add a range to the gaps, joined with its neighbours, and return the new top."""
    i = bisect.bisect(gaps, (start, stop))
    if i < len(gaps) and gaps[i][0] == stop:
        stop = gaps.pop(i)[1]
    if i > 0 and gaps[i - 1][1] == start:
        i -= 1
        start = gaps.pop(i)[0]
    if stop == top:
        return start
    gaps.insert(i, (start, stop))
    return top
