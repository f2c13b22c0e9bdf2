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
    gaps: list[tuple[int, int]] = []  # These are the size and start of each free range below `top`.
    stop_of: dict[int, int] = {}
    start_of: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []
    top = peak = 0

    def add(start: int, stop: int) -> None:
        stop_of[start], start_of[stop] = stop, start
        bisect.insort(gaps, (stop - start, start))

    def take(start: int) -> int:
        """Remove the gap at `start`, and return its end."""
        stop = stop_of.pop(start)
        del start_of[stop], gaps[bisect.bisect_left(gaps, (stop - start, start))]
        return stop

    for buffer, size, first, last in lives:
        while live and live[0][0] < first:  # A range that is set free joins its neighbours.
            _, start, stop = heapq.heappop(live)
            if stop in stop_of:
                stop = take(stop)
            if start in start_of:
                take(start := start_of[start])
            if stop == top:
                top = start
            else:
                add(start, stop)
        if (tightest := bisect.bisect_left(gaps, (size, 0))) < len(gaps):
            if (stop := take(start := gaps[tightest][1])) > start + size:
                add(start + size, stop)
        else:
            start, top = top, top + size
            peak = max(peak, top)
        offsets[buffer] = start
        heapq.heappush(live, (last, start, start + size))
    return offsets, peak
