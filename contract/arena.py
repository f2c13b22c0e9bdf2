"""Places a program's intermediate buffers in one block of memory, reusing what has died."""

from __future__ import annotations

import bisect

from contract.program import Program

ALIGNMENT = 64


def lay_out(program: Program) -> tuple[dict[int, int], int]:
    """Each intermediate buffer's byte offset, and the size of the block."""
    external = {*range(program.arity), *program.results}
    offsets: dict[int, int] = {}
    gaps: list[tuple[int, int]] = []  # free ranges below `top`, in order
    top = peak = 0

    def size_of(buffer: int) -> int:
        return -(-program.buffers[buffer].nbytes // ALIGNMENT) * ALIGNMENT

    for position, fold in enumerate(program.folds):
        for view in fold.outputs:
            if view.buffer in external or view.buffer in offsets:
                continue
            size = size_of(view.buffer)
            fits = [
                (stop - start, i) for i, (start, stop) in enumerate(gaps) if stop - start >= size
            ]
            if fits:
                spare, i = min(fits)
                offsets[view.buffer], stop = gaps[i]
                gaps[i : i + 1] = [(offsets[view.buffer] + size, stop)] * (spare > size)
            else:
                offsets[view.buffer], top = top, top + size
                peak = max(peak, top)
        for buffer in {view.buffer for view in (*fold.inputs, *fold.outputs)} - external:
            if program.last_use[buffer] == position:
                top = _release(gaps, offsets[buffer], offsets[buffer] + size_of(buffer), top)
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
