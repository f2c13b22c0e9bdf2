"""A lattice's inputs and gradients, as the vectors of a stripe read and write them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from contract.backends.cpu.recurrences.lattice.stripes import Stripes
from contract.backends.cpu.recurrences.lattice.transposes import clearing, packing, unpacking
from contract.backends.llvm.builder import I64, Value
from contract.backends.llvm.memory import Pointer, stack
from contract.backends.llvm.operations import convert

_TOTAL = np.dtype("float64")
"""A gradient along a row is summed a tile at a time, and the tiles are summed in this dtype."""


class Array:
    """An array with an entry for each cell, which passes through `tile`, or else for each row."""

    def __init__(self, stripes: Stripes, view: int, start: Pointer, tile: Pointer | None) -> None:
        self.stripes, self.function, self.lanes = stripes, stripes.function, stripes.lanes
        self.view, self.start, self.tile = view, start, tile
        self.stride = stripes.tiling.vectors * self.lanes
        self.items, self.offsets = stack(self.function, I64, self.lanes), stripes.table(I64)

    def enter_group(self) -> None:
        layout = self.stripes.layout(self.view)
        with self.function.loop(0, self.lanes) as lane:
            self.items[lane] = self.stripes.item[lane] // layout.sharers * layout.item_stride

    def enter_stripe(self) -> None:
        """Find where each row has its entry for time 0."""
        stripes, layout = self.stripes, self.stripes.layout(self.view)
        with stripes.vectors() as at:
            row = (stripes.row + at).load(self.lanes).resize(I64).min(stripes.sizes.rows - 1)
            offsets = self.items.load(self.lanes) + row * layout.row_stride + layout.origin
            skew = stripes.skew(at).resize(I64) if self.tile else 0
            (self.offsets + at).store(offsets - skew)

    def in_tile(self, step: Value, vector: int) -> Pointer:
        assert self.tile is not None
        return self.tile + (step * self.stride + vector * self.lanes)


class Input(Array):
    def enter_stripe(self) -> None:
        super().enter_stripe()
        if self.tile is None:
            self._rows = self.stripes.table(self.start.dtype)
            with self.function.loop(0, self.stride) as at:
                self._rows[at] = self.start[self.offsets[at]]

    def of_rows(self, vector: int) -> Value:
        return (self._rows + vector * self.lanes).load(self.lanes)

    def pack(self, first: Value, count: Value) -> None:
        if self.tile is None:
            return
        layout, subroutine = (
            self.stripes.layout(self.view),
            packing(self.start.dtype.itemsize, self.lanes, self.stride),
        )
        with self.stripes.vectors() as at:
            source = self.start.address, layout.size, (self.offsets + at).address, first, count
            target = (self.tile + at).address, layout.ahead
            self.function.call_subroutine(subroutine, [*source, *target])


class _Row(NamedTuple):
    number: Value
    at: Value
    """Its position in the stripe's tables."""
    item: Value
    """Where its item starts in the array."""


class Gradient(Array):
    """Every entry is written once: with 0 outside its item's cells."""

    def enter_stripe(self) -> None:
        super().enter_stripe()
        stripes, function = self.stripes, self.function
        if self.tile is None:
            nothing = function.constant(0, self.start.dtype, self.lanes)
            self._sums = [function.variable(nothing) for _ in range(stripes.tiling.vectors)]
            self._totals = stripes.table(_TOTAL)
            with stripes.vectors() as at:
                (self._totals + at).store(function.constant(0, _TOTAL, self.lanes))
            return
        width = stripes.layout(self.view).item_stride // stripes.sizes.rows
        with self._rows() as row:
            first, offset = row.item + row.number * width, self.offsets[row.at]
            begin, end = (x[row.at].resize(I64) for x in (stripes.begin, stripes.end))
            begin, end = ((end > 0).select(offset + x, first) for x in (begin, end))
            for since, until in (first, begin), (end, first + width):
                with function.when(since < until):
                    edges = [(self.start + x).address for x in (since, until)]
                    function.call_subroutine(clearing(), edges)

    def take(self, step: Value, vector: int, value: Value) -> None:
        if self.tile is None:
            self._sums[vector].set(self._sums[vector].get() + value)
        else:
            self.in_tile(step, vector).store(value)

    def unpack(self, first: Value, count: Value) -> None:
        if self.tile is None:
            for vector, each in enumerate(self._sums):
                total = self._totals + vector * self.lanes
                total.store(total.load(self.lanes) + convert(each.get(), _TOTAL))
                each.set(0)
            return
        stripes, subroutine = (
            self.stripes,
            unpacking(self.start.dtype.itemsize, self.lanes, self.stride),
        )
        with stripes.vectors() as at:
            tables = ((x + at).address for x in (self.offsets, stripes.begin, stripes.end))
            source = first, count, (self.tile + at).address
            self.function.call_subroutine(subroutine, [self.start.address, *tables, *source])

    def leave_stripe(self) -> None:
        if self.tile is not None:
            return
        with self._rows() as row:
            self.start[self.offsets[row.at]] = convert(self._totals[row.at], self.start.dtype)

    @contextlib.contextmanager
    def _rows(self) -> Iterator[_Row]:
        """A loop over the stripe's rows that the array has."""
        with self.function.loop(0, self.stride) as at:
            number = self.stripes.row[at].resize(I64)
            with self.function.when(number < self.stripes.sizes.rows):
                yield _Row(number, at, self.items[at % self.lanes])
