"""The edges of an acyclic graph in topological order, laid out for a loop."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from contract.execution.segments import ranks_in_segments, shifts_for
from contract.operands.adjacency import Pattern

_WIDEST = 4096
"""The most edges in a stage. Wider ones would leave the cache."""


class Stages(NamedTuple):
    """The edges in rows of equal width, each of which needs only the sums of those before it.

    The edges into one vertex form a segment of a row. Rows are filled up with segments of one edge
    that has the ends n, where there is no vertex.
    """

    order: Any
    """The position of each edge among the weights."""
    sources: Any
    targets: Any
    ranks: Any
    """Each edge's position in its segment."""
    shifts: Any


_known: dict[int, Stages | None] = {}
"""The stages of each pattern that is still alive, by the identity of its rows."""


def stages_of(pattern: Pattern) -> Stages | None:
    """None if the graph has a cycle, or if its indices are traced."""
    if not pattern.is_concrete:
        return None
    if (key := id(pattern.rows)) not in _known:
        _known[key] = _staged(jax.device_get(pattern))
        weakref.finalize(pattern.rows, _known.pop, key, None)
    return _known[key]


def _staged(pattern: Pattern) -> Stages | None:
    if (levels := _levels(pattern)) is None:
        return None
    (n, _), (starts, sources, order) = pattern.shape, pattern.by_column
    targets = np.repeat(np.arange(n, dtype=np.int32), np.diff(starts))
    by_level = np.argsort(levels[targets], kind="stable")
    counts = np.bincount(levels[targets])[1:]
    # At the mean width of a level, filling up the rows at most doubles the work.
    width = min(max(1, len(targets) // max(1, len(counts))), _WIDEST)
    slots = -(-counts // width) * width
    places = np.arange(len(targets)) + np.repeat(np.cumsum(slots - counts) - slots + counts, counts)

    def laid_out(x: np.ndarray, fill: int) -> np.ndarray:
        rows = np.full(slots.sum(), fill, np.int32)
        rows[places] = x[by_level]
        return rows.reshape(-1, width)

    ends = laid_out(targets, n)
    is_first = (np.diff(ends, prepend=-1) != 0) | (ends == n)
    ranks = ranks_in_segments(is_first)
    return Stages(laid_out(order, 0), laid_out(sources, n), ends, ranks, shifts_for(ranks))


def _levels(pattern: Pattern) -> np.ndarray | None:
    """The most edges on a route into each vertex, by Kahn's method, or None if there is a cycle."""
    waiting = np.diff(pattern.by_column.starts)
    ready, waiting = np.flatnonzero(waiting == 0).tolist(), waiting.tolist()
    starts, ends = memoryview(pattern.by_row.starts), memoryview(pattern.by_row.others)
    levels = [0] * len(waiting)
    for vertex in ready:  # The list grows, in order of level, as it is read.
        for end in ends[starts[vertex] : starts[vertex + 1]]:
            waiting[end] -= 1
            if not waiting[end]:
                levels[end] = levels[vertex] + 1
                ready.append(end)
    return np.array(levels, np.int64) if len(ready) == len(levels) else None
