"""Lays the lanes of a vector over strided axes, and loads and stores them wherever they lie."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from contract.backends.llvm.axes import Axes, Axis
from contract.backends.llvm.builder import I64, Value
from contract.backends.llvm.memory import Pointer, stack
from contract.backends.target import VectorUnit
from contract.ir.tracing import TracedReducer, weight
from semiring.expression import Expression, walk

Offsets = tuple[int, ...]
CONTIGUOUS, UNIFORM, SCATTERED = range(3)
"""The *modes* of a vector: its lanes lie side by side, all at one address, or anywhere."""
QUAD = 4
"""How many vectors are transposed together, within each 16 bytes of float32."""
_SHORT = 16
"""A core overlaps successive vectors by itself if each takes at most this many instructions."""


def lanes_for(reducer: TracedReducer, unit: VectorUnit) -> int:
    """As many lanes as keep the widest value of a term within one register."""
    nodes = walk(reducer.absorb + reducer.identity)
    return unit.vector_bytes // max(n.dtype.itemsize for n in nodes)


def abreast_for(expression: Expression, count: int) -> int:
    """How many of `count` vectors to compute at once. Over `QUAD` would spill registers."""
    if weight(walk(expression)) <= _SHORT:
        return 1
    return -(-count // -(-count // QUAD))


def lanes_within(size: int, most: int) -> int:
    """The most lanes that fit in `size`, so that a last vector can move back from the edge."""
    return min(most, 1 << size.bit_length() - 1)


def split_off(axes: Axes, most: int, views: int, *, evenly: bool) -> tuple[list[Offsets], Axes]:
    """Each view's offsets at up to `most` of the innermost visits, and the axes that are left.

    If `evenly`, it takes as few visits as leave the same number of repeats.
    """
    taken, columns, rest = [], [], axes
    while rest and most > 1:
        (extent, strides, step), rest = rest[0], rest[1:]
        visits = -(-extent // step)
        count = -(-visits // -(-visits // most)) if evenly else min(visits, most)
        taken.append((count, step, extent - step))
        columns.append(strides)
        most //= count
        if count < visits:
            rest = (Axis(extent, strides, count * step), *rest)
            break
    grid = tuple(taken)
    return [_offsets(grid, own) for own in (zip(*columns) if grid else [()] * views)], rest


# These two are cached since the views of a network's many folds are of few kinds.
@functools.lru_cache(maxsize=4096)
def _offsets(grid: tuple[tuple[int, int, int], ...], strides: tuple[int, ...]) -> Offsets:
    """One view's offsets, given each axis's count of visits, its step and its last position."""
    offsets = [0]
    for (count, step, last), stride in zip(grid, strides):
        offsets = [min(i * step, last) * stride + x for i in range(count) for x in offsets]
    return tuple(offsets)


@functools.lru_cache(maxsize=4096)
def _filled(offsets: Offsets, lanes: int) -> tuple[int, Offsets]:
    offsets += offsets[-1:] * (lanes - len(offsets))
    if offsets == tuple(range(lanes)):
        return CONTIGUOUS, offsets
    return SCATTERED if any(offsets) else UNIFORM, offsets


def lay_lanes(axes: Axes, lanes: int, views: int) -> tuple[Sequence[int], Sequence[Offsets], Axes]:
    """Each view's mode and lane offsets, and the axes left over. Spare lanes repeat the last."""
    offsets, rest = split_off(axes, lanes, views, evenly=False)
    modes, filled = zip(*[_filled(row, lanes) for row in offsets])
    return modes, filled, rest


@dataclass(frozen=True)
class LanePattern:
    """A vector's `count` lanes lie at `offsets` from a pointer. The mode is known at run time."""

    offsets: Pointer
    mode: Value
    count: int

    @staticmethod
    def at(offsets: Pointer, count: int) -> LanePattern:
        """The pattern of these offsets, with the code that finds its mode."""
        function = offsets.function
        apart = offsets.load(count) - offsets[0]
        ramp = function.constant(list(range(count)), I64, count)
        mode = apart.differs(0).any().select(function.constant(SCATTERED), UNIFORM)
        return LanePattern(offsets, apart.differs(ramp).any().select(mode, CONTIGUOUS), count)

    def load(self, pointers: Sequence[Pointer], adjacent: Value | None = None) -> list[Value]:
        """One vector from each pointer, behind a single branch on the mode.

        Where `adjacent` is true, the pointers are `QUAD` neighbours, and need no gather.
        """
        function, first = self.offsets.function, self.offsets[0]
        empty = function.constant(0, pointers[0].loaded_dtype, self.count)
        results = [function.variable(empty) for _ in pointers]
        with function.either(self.mode.equals(CONTIGUOUS)) as otherwise:
            for result, pointer in zip(results, pointers):
                result.set((pointer + first).load(self.count))
            otherwise()
            with function.either(self.mode.equals(UNIFORM)) as otherwise:
                for result, pointer in zip(results, pointers):
                    result.set(pointer[first])
                otherwise()
                offsets = [self.offsets[lane] for lane in range(self.count)]

                def gather() -> None:
                    for result, pointer in zip(results, pointers):
                        result.set(function.vector([pointer[at] for at in offsets], self.count))

                if adjacent is None or self.count % QUAD:
                    gather()
                else:
                    with function.either(adjacent) as otherwise:
                        quads = [(pointers[0] + at).load(QUAD) for at in offsets]
                        for result, vector in zip(results, transposed(quads)):
                            result.set(vector)
                        otherwise()
                        gather()
        return [result.get() for result in results]

    def store(self, pointer: Pointer, value: Value) -> None:
        """Lanes that share an offset must hold the same value."""
        self.store_each([pointer], [value])

    def store_each(self, pointers: Sequence[Pointer], values: Sequence[Value]) -> None:
        """Store one vector at each pointer, behind a single branch on the mode."""
        function, first = self.offsets.function, self.offsets[0]
        with function.either(self.mode.equals(CONTIGUOUS)) as otherwise:
            for pointer, value in zip(pointers, values):
                (pointer + first).store(value)
            otherwise()
            spilled = [stack(function, value.dtype, self.count) for value in values]
            for slot, value in zip(spilled, values):
                slot.store(value)
            with function.loop(0, self.count) as lane:
                for pointer, slot in zip(pointers, spilled):
                    pointer[self.offsets[lane]] = slot[lane]


def transposed(quads: list[Value]) -> list[Value]:
    """For each lane of these short vectors, one long vector with that lane of them all."""
    while len(quads) > QUAD:
        both = range(2 * quads[0].lanes)
        groups = [quads[at : at + 2 * QUAD] for at in range(0, len(quads), 2 * QUAD)]
        quads = [x.shuffle(both, y) for group in groups for x, y in zip(group, group[QUAD:])]
    lanes = quads[0].lanes

    def mixed(x: Value, y: Value, *picks: int) -> Value:
        """In each quad, these of its lanes, where those of `y` follow those of `x`."""
        places = [pick % QUAD + pick // QUAD * lanes for pick in picks]
        return x.shuffle([at + place for at in range(0, lanes, QUAD) for place in places], y)

    low, high = (
        [mixed(x, y, *picks) for x, y in (quads[:2], quads[2:])]
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    )
    return [mixed(x, y, *picks) for x, y in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
