"""The tile, the cost and the launch of a fold on the stencil nest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from contract.backends.cpu.packing.lanes import lanes_within
from contract.backends.cpu.products import stencil
from contract.backends.cpu.products.costs import STORE, Option, traits
from contract.backends.cpu.products.stencil_tile import Column, Shape
from contract.backends.cpu.runtime import cursor
from contract.backends.cpu.runtime.launch import Launch, Recipe
from contract.backends.llvm import axes
from contract.backends.llvm.axes import Axes, Axis
from contract.backends.target import VectorUnit
from contract.ir.indices import Index
from contract.ir.program import Fold, Labels, Program, row_major
from contract.ir.tracing import is_light, reads, traced
from semiring.expression import inputs_of, walk

_CHUNK = 256
"""The most terms in a chunk. Longer ones are masked more often, and shorter ones tested more."""
_STRIP = 64
"""The most tiles in a strip, whose entries then stay in cache after a scan."""
_MOST_CELLS, _SPARE_REGISTERS = 12, 4
"""More vectors in a tile gain nothing, and the entries of a term need a few registers."""
_GROUPS, _GROUPED_ROWS, _STREAMED_ROWS = (3, 4, 2), 4, 2
"""The sizes of a group of terms, and the most rows that take one, of a small result and of a large
one. More rows of a wide image would compete for the ways of the first-level cache."""
_STREAMED = 1 << 18
"""An array of more entries than this is taken to come from beyond the second-level cache."""
_SHUFFLED = 4
"""Lanes up to this many entries apart are loaded as whole vectors, and shuffled."""
_LATENCY, _TILE_CYCLES = 4, 20
"""The cycles that a term takes however few its vectors, and those that a tile takes to set up."""
_SHORTCUT_TERMS, _TERMS_PER_SCANNED = 1 << 20, 4
"""With fewer terms, in all or for each entry that is scanned, a shortcut does not pay."""


class _Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    lane: tuple[int, ...]
    """Each column's stride from lane to lane."""
    row: tuple[int, ...]
    outer: Axes
    """The kept axes, in steps of a tile."""
    sliding: int = 0
    group: int = 1
    """The position in a chunk of the axis along which terms are grouped, and how many are."""


def option(program: Program, fold: Fold, unit: VectorUnit) -> Option:
    return _Problem(program, fold, unit).option()


class _Problem:
    """A fold as the columns of the stencil nest."""

    def __init__(self, program: Program, fold: Fold, unit: VectorUnit) -> None:
        self.program, self.fold, self.unit = program, fold, unit
        self.reducer, self.views = traced(fold.reducer), (*fold.inputs, *fold.outputs)
        self.bounds = program.bounds(fold)
        # A view's pointer is already at its offset.
        indices = [x.position + -x.offset for x in self.views] + [x.index for x in self.bounds]
        keys = dict.fromkeys(label for index in indices for label, _ in index.tables)
        self.keys = {label: column for column, label in enumerate(keys, len(indices))}
        number = Index(0, tuple(zip(fold.summed, row_major(program.shape(fold.summed)))))
        self.indices = [*indices, *map(Index.of, keys), number]
        self.depth, self.summed = program.extent(fold.summed), self._axes(fold.summed)
        self.absorbed = reads(self.reducer, self.reducer.absorb)
        self.single = Axis(1, (0,) * len(self.indices))
        # A chunk is the innermost summed axes whole, and a stretch of the next.
        most = self.reducer.run_length or _CHUNK
        whole = sum(axes.visits(self.summed[:i]) <= most for i in range(1, len(self.summed)))
        self.cut, *self.above = self.summed[whole:] or (self.single,)
        stretch = _even(self.cut.extent, 1, most // axes.visits(self.summed[:whole]))
        self.chunk = (*self.summed[:whole], self.cut._replace(extent=stretch))

    def _axes(self, labels: Labels) -> Axes:
        return axes.merged(
            Axis(self.program.sizes[label], tuple([x.step(label) for x in self.indices]))
            for label in reversed(labels)
        )

    def option(self) -> Option:
        tile = min(dict.fromkeys(self._tiles()), key=self._cycles)
        return Option(self._cycles(tile), lambda tasks: self._launch(tile, tasks))

    def _tiles(self) -> Iterator[_Tile]:
        """Lanes along each axis that has no table, and rows along each other or along none."""
        kept, none = self._axes(self.fold.kept), (0,) * len(self.indices)
        most_lanes, cells = traits(self.fold.reducer, self.unit)[:2]
        if is_light(self.reducer):
            room = (self.unit.registers - _SPARE_REGISTERS) // len(self.reducer.identity)
            cells = max(1, min(_MOST_CELLS, room))
        most_grouped = _STREAMED_ROWS if axes.visits(kept) > _STREAMED else _GROUPED_ROWS
        yield _Tile(1, 1, 1, none, none, kept)
        free = [i for i, x in enumerate(kept) if not any(x.strides[c] for c in self.keys.values())]
        for across, down in itertools.product(free, free):
            lanes = lanes_within(kept[across].extent, most_lanes)
            height = 1 if across == down else kept[down].extent
            for most, room in itertools.product(range(1, cells + 1), (cells, cells * 3 // 4)):
                if room < most:
                    continue
                vectors = _even(kept[across].extent, lanes, most)
                rows = _even(height, 1, room // vectors)
                steps = {down: rows} | {across: vectors * lanes}
                outer = tuple(x._replace(step=steps.get(i, 1)) for i, x in enumerate(kept))
                row = kept[down].strides if rows > 1 else none
                tile = _Tile(rows, vectors, lanes, kept[across].strides, row, outer)
                yield tile
                # A group's other inputs need registers too.
                if rows * vectors <= cells * 3 // 4 and rows <= most_grouped:
                    yield from self._grouped(tile)

    def _grouped(self, tile: _Tile) -> Iterator[_Tile]:
        """The tile with groups of terms, along each axis on which some input slides."""
        if len(self.reducer.dtypes) in inputs_of(self.reducer.absorb) or self.keys:
            return  # Groups take the terms out of order.
        for at, axis in enumerate(self.chunk):
            if any(axis.strides[i] == tile.row[i] != 0 != tile.lane[i] for i in self.absorbed):
                yield from (tile._replace(sliding=at, group=n) for n in _GROUPS if n <= axis.extent)

    def _slides(self, tile: _Tile, column: int) -> bool:
        return tile.group > 1 and self.chunk[tile.sliding].strides[column] == tile.row[column] != 0

    def _cycles(self, tile: _Tile) -> float:
        cells, outputs = tile.rows * tile.vectors, range(len(self.fold.inputs), len(self.views))
        stores = sum(STORE if tile.lane[view] == 1 else 2 * tile.lanes for view in outputs)
        extent = self.chunk[tile.sliding].extent
        groups, leftovers = divmod(extent, tile.group)
        terms = groups * self._of_group(tile, tile.group) + leftovers * self._of_group(tile, 1)
        return axes.visits(tile.outer) * (
            self.depth / extent * terms + stores * cells + _TILE_CYCLES
        )

    def _of_group(self, tile: _Tile, group: int) -> float:
        """The cycles for a group of terms."""
        loads = 0.0
        for view in self.absorbed:
            stride, rows = tile.lane[view], tile.rows if tile.row[view] else 1
            lines = rows + group - 1 if self._slides(tile, view) else rows * group
            each = max(stride, 0.5) if 0 <= stride <= _SHUFFLED else 0.8 * tile.lanes
            loads += 0.5 + lines * (0.5 + each * tile.vectors if stride else each)
        work = group * tile.rows * tile.vectors * traits(self.fold.reducer, self.unit)[2]
        return max(loads, work, _LATENCY * group) + 0.25 * (loads + work)

    def _launch(self, tile: _Tile, tasks: int) -> Launch:
        # A strip is a stretch of the innermost kept axis that has several tiles.
        along, *others = [axis for axis in tile.outer if axis.visits > 1] or [self.single]
        count = _even(along.visits, 1, max(1, min(_STRIP, axes.visits(tile.outer) // tasks)))
        length = min(count * along.step, along.extent)
        strips, above = (along._replace(step=length), *others), tuple(self.above)
        shortcut = self.fold.reducer.shortcut if self._repays_a_scan(tile, tasks) else None
        # A scan covers whole ranges of memory, which only strips in their order share.
        if others and not shortcut and self._rereads(others[0]):
            strips = others[0], strips[0], *others[1:]
        share, (terms, groups, leftovers) = -(-axes.visits(strips) // tasks), self._terms(tile)
        fields = [
            axes.visits(strips),
            share,
            length,
            along.step,
            axes.visits(above),
            self.cut.extent,
        ]
        fields += [self.chunk[-1].extent, axes.visits(self.chunk[:-1]), groups, leftovers]
        for column in range(len(self.indices)):
            fields += self._fields(column, tile, along._replace(extent=length - along.step + 1))
            fields.append(self._ahead(column, tile, others))
        tables = [list(table) for index in self.indices for _, table in index.tables]
        words = cursor.encode(fields, (strips, above, terms, *tables))

        shape = self._shape(tile)
        forms = [(self.reducer, shape)]
        if shortcut:
            forms = [(traced(shortcut), shape), (self.reducer, shape._replace(group=1))]
        recipes = tuple(Recipe(stencil.build, form) for form in forms)
        name = f"stencil {tile.rows}x{tile.vectors * tile.lanes}"
        return Launch(name, recipes, -(-axes.visits(strips) // share), words)

    def _rereads(self, axis: Axis) -> bool:
        """True if every step along the axis reads the same input, which overflows the cache."""
        ranges = (self._range(view) for view in self.absorbed if not axis.strides[view])
        return any(last - first >= _STREAMED for first, last in ranges)

    def _repays_a_scan(self, tile: _Tile, tasks: int) -> bool:
        """True if the terms far outnumber the entries that the tasks would scan for a shortcut."""
        in_tile = Axis(tile.lanes * tile.vectors, tile.lane), Axis(tile.rows, tile.row)
        scanned = 0
        for view in self.absorbed:
            first, last = self._range(view)
            low, high = _span(in_tile + self.summed, view, self.indices[view])
            scanned += last - first + (tasks - 1) * min(high - low, last - first)
        terms = self.depth * self.program.extent(self.fold.kept)
        return terms >= max(_SHORTCUT_TERMS, _TERMS_PER_SCANNED * scanned)

    def _terms(self, tile: _Tile) -> tuple[list[int], int, int]:
        """The table of a chunk's offsets, with its numbers of groups and of terms left over."""
        places = np.indices([axis.extent for axis in reversed(self.chunk)])[::-1]
        places = places.reshape(len(self.chunk), -1).T
        at, extent = places[:, tile.sliding], self.chunk[tile.sliding].extent
        is_left = at >= extent - extent % tile.group
        firsts, leftovers = places[~is_left & (at % tile.group == 0)], places[is_left]
        listed = np.concatenate([places, firsts, leftovers]) if tile.group > 1 else places
        offsets = listed @ np.array([axis.strides for axis in self.chunk])
        return offsets.ravel().tolist(), len(firsts), len(leftovers)

    def _fields(self, c: int, tile: _Tile, along: Axis) -> list[int]:
        """A column's `Fields`. `along` holds the positions of a strip's tiles."""
        index, (first, last) = self.indices[c], self._range(c)
        in_tile = Axis(tile.lanes * tile.vectors, tile.lane), Axis(tile.rows, tile.row)
        fields = [index.start, tile.lane[c], tile.row[c], along.strides[c], self.cut.strides[c]]
        fields += [self.chunk[tile.sliding].strides[c], first, last]
        for over in (Axis(tile.lanes, tile.lane),), in_tile:
            low, high = _span(over, c, Index())
            fields += [low - first, max(last - first + 1 - (high - low), 0)]
        in_strip = (*in_tile, along, *self.summed)
        return [*fields, high, *_span(in_tile + self.chunk, c, index), *_span(in_strip, c, index)]

    def _ahead(self, column: int, tile: _Tile, outer: list[Axis]) -> int:
        """How far from a tile lie the entries that the strip below it will be the first to read.

        It is 0 for a column that is not worth prefetching.
        """
        first, last = self._range(column)
        if column >= len(self.views) or last - first < _STREAMED or tile.lane[column] != 1:
            return 0
        onward = outer[0].step * outer[0].strides[column] if outer else 0
        return onward and onward + _span(self.summed, column, Index())[1]

    def _range(self, column: int) -> tuple[int, int]:
        """The first and the last position of a view's array, or index of a bound."""
        if column >= len(self.views):
            bounds = self.bounds[column - len(self.views) :]
            return 0, bounds[0].size - 1 if bounds else 0
        view = self.views[column]
        span = sum((x.size - 1) * x.pitch for x in view.coordinates_in(self.program.sizes))
        return view.origin - view.offset, view.origin - view.offset + span

    def _shape(self, tile: _Tile) -> Shape:
        sizes, columns = self.program.sizes, []
        for c, index in enumerate(self.indices):
            lane = tile.lane[c] if 0 <= tile.lane[c] <= _SHUFFLED else None
            may_leave = c < len(self.views) and not all(
                x.always_holds(sizes) for x in self.views[c].axes
            )
            tables = tuple(self.keys[label] for label, _ in index.tables)
            columns.append(Column(lane, tile.row[c] != 0, self._slides(tile, c), may_leave, tables))
        reach = max(
            (abs(end) + x.size for x in self.bounds for end in x.index.span(sizes)), default=0
        )
        multiplies = any(node.op == "mul" for node in walk(self.reducer.absorb))
        return Shape(
            *(tile.rows, tile.vectors, tile.lanes, tuple(columns)),
            range(len(self.views), len(self.views) + len(self.bounds)),
            np.dtype("uint32" if reach < 2**31 else "uint64"),
            tile.group,
            axes.visits(self.chunk) == self.depth,
            self.unit.adds_by_fma and is_light(self.reducer) and not multiplies,
        )


def _span(over: Axes, column: int, index: Index) -> tuple[int, int]:
    """A column's least and greatest offset over these axes, and over the tables of `index`."""
    steps = tuple((i, axis.strides[column]) for i, axis in enumerate(over))
    return Index(0, steps, index.tables).span([axis.extent for axis in over])


def _even(extent: int, width: int, most: int) -> int:
    """How many units of `width`, at most `most`, cover `extent` in the fewest equal pieces."""
    units = -(-extent // width)
    return -(-units // -(-units // min(most, extent // width)))
