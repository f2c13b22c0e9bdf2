"""The axes of a fold as loops: an extent and a stride for each view, merged where possible."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple


class Axis(NamedTuple):
    """An extent, visited `step` positions at a time, with a stride for each view of a fold.

    Where the step does not divide the extent, the last visit moves back and overlaps the one
    before. So a kernel needs no masks, and never touches what lies beyond an edge.
    """

    extent: int
    strides: tuple[int, ...]
    step: int = 1

    @property
    def visits(self) -> int:
        return -(-self.extent // self.step)


Axes = tuple[Axis, ...]
"""Nested loops, the innermost first."""


def merged(axes: Iterable[Axis]) -> Axes:
    """The same positions in the same order, in as few axes as the strides allow."""
    result: list[Axis] = []
    onward = None
    for axis in axes:
        if axis.extent == 1:
            continue
        if axis.strides == onward:
            result[-1] = Axis(result[-1].extent * axis.extent, result[-1].strides)
        else:
            result.append(axis)
        onward = tuple([stride * axis.extent for stride in axis.strides])
    return tuple(result)


def visits(axes: Axes) -> int:
    return math.prod([-(-extent // step) for extent, _, step in axes])
