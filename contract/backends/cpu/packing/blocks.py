"""Cuts a batch of matrix products into blocks, and gives a kernel the addresses in its block.

A task is some batch items, rows and columns, through the whole depth, so tasks never wait for
each other. Rows, columns and terms are found through tables of offsets, so any layout is packed
with no transpose. The last vector of columns moves back from the edge, and a table repeats its last
entry to fill a register tile, so no edge needs a mask or padding.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from contract.backends.cpu.packing.lanes import LanePattern
from contract.backends.cpu.runtime import cursor
from contract.backends.cpu.runtime.cursor import Cursor
from contract.backends.cpu.runtime.heap import Heap
from contract.backends.cpu.runtime.launch import DECLINED
from contract.backends.llvm import axes
from contract.backends.llvm.arithmetic import Arithmetic
from contract.backends.llvm.axes import Axes
from contract.backends.llvm.builder import I64, Function, Value
from contract.backends.llvm.memory import Pointer, store
from contract.backends.llvm.roles import Role, hoisted
from contract.ir.tracing import TracedReducer

Patterns = dict[int, LanePattern]
Span = tuple[Value, Value]
"""The first of some columns, and their number."""


class ProductAxes(NamedTuple):
    batch: Axes
    rows: Axes
    columns: Axes
    summed: Axes


def cut(
    shape: ProductAxes, grain: tuple[int, int], most: tuple[int, int], tasks: int, threads: int
) -> tuple[int, list[int]]:
    """The number of tasks and the words, for blocks of whole grains, no larger than `most`."""
    batch, rows, columns, depth = map(axes.visits, shape)
    row_grains, column_grains = -(-rows // grain[0]), -(-columns // grain[1])
    row_cuts, column_cuts = -(-rows // most[0]), -(-columns // most[1])
    while batch * row_cuts * column_cuts < tasks:
        if column_cuts < column_grains and columns * row_cuts > 2 * rows * column_cuts:
            column_cuts *= 2
        elif row_cuts < row_grains:
            row_cuts *= 2
        else:
            break
    # More cuts of the rows give a block to each thread that would idle while the last ones run.
    turns = -(-batch * row_cuts * column_cuts // threads)
    row_cuts = turns * threads // (batch * column_cuts)
    height = -(-row_grains // row_cuts) * grain[0]
    width = -(-column_grains // column_cuts) * grain[1]
    blocks = -(-rows // height) * -(-columns // width)
    share = max(1, batch * blocks // tasks) if blocks < max(tasks, 2) else 1
    fields = (batch, rows, columns, depth, share, height, width)
    return -(-batch // share) * blocks, cursor.encode(fields, shape)


class SavedStates(NamedTuple):
    """A block's states in memory, in panels of `width` columns."""

    arithmetic: Arithmetic
    parts: list[Pointer]
    width: int
    row_pitch: Value | int
    panel_pitch: Value | int

    def at(self, row: Value, column: Value) -> Value:
        return row * self.row_pitch + column // self.width * self.panel_pitch + column % self.width

    def merge(self, at: Value, state: list[Value]) -> None:
        old = [(part + at).reload(state[0].lanes) for part in self.parts]
        store(self.parts, at, self.arithmetic.merge(old, state, {}))


class BlockTask:
    """Emits a kernel that runs one block. Call `allocate` once, and `next_item` for each item."""

    def __init__(
        self, reducer: TracedReducer, roles: tuple[Role, ...], grain: tuple[int, int], lanes: int
    ) -> None:
        self._lanes = lanes
        self.function = function = Function("kernel", 3)
        addresses, words, task = function.args
        self.reducer, self.roles, self.hoisted = reducer, roles, hoisted(reducer, roles)
        self.arithmetic = Arithmetic(function, reducer)
        self._pointers = self.arithmetic.pointers(addresses)
        fields, self._sections = cursor.decode(words, 7, 4)
        batch, rows, columns, self.depth, share, height, width = fields
        across, down = (columns + width - 1) // width, (rows + height - 1) // height
        self.first_row, self.first_column = task // across % down * height, task % across * width
        self.first_item = task // (across * down) * share
        self.last_item = batch.min(self.first_item + share)
        self.rows = height.min(rows - self.first_row)
        self.columns = width.min(columns - self.first_column)
        self.padded_rows = (self.rows + (grain[0] - 1)) // grain[0] * grain[0]
        self.padded_columns = (self.columns + (grain[1] - 1)) // grain[1] * grain[1]

    def inputs_in(self, *roles: Role) -> list[int]:
        return [i for i, role in enumerate(self.roles) if role in roles]

    def allocate(self, terms: Value, *groups: list[tuple[np.dtype, Value]]) -> list[list[Pointer]]:
        """Allocate these groups of arrays, and the tables, which have room for `terms` terms."""
        outputs, lanes = list(self.arithmetic.outputs), self._lanes
        tabled = (
            (self.inputs_in(Role.LEFT, Role.OWN) + outputs, self.padded_rows),
            (self.inputs_in(Role.RIGHT, Role.OWN) + outputs, self.padded_columns),
            (self.inputs_in(Role.LEFT, Role.RIGHT), terms),
            (self.inputs_in(Role.RIGHT, Role.OWN) + outputs, self.padded_columns // lanes),
        )
        tables = [(I64, count) for views, count in tabled for _ in views]
        self.heap = Heap(self.function, sum(groups, tables))
        pointers = iter(self.heap.arrays)
        self.row_at, self.column_at, self.term_at, self._modes = (
            {view: next(pointers) for view in views} for views, _ in tabled
        )
        count, (batch, down, across, _) = len(self._pointers), self._sections
        self._batch = Cursor(batch, count, range(count))
        self._batch.seek(self.first_item)
        cursor.tabulate(down, count, self.row_at, self.first_row, self.rows, self.padded_rows)
        columns = self.first_column, self.columns, self.padded_columns
        cursor.tabulate(across, count, self.column_at, *columns)
        with self.function.when(self.columns > lanes):
            last = (self.columns - 1) & -lanes
            for table in self.column_at.values():
                (table + last).store((table + (self.columns - lanes)).load(lanes))
        with self.function.loop(0, self.padded_columns, lanes) as column:
            for view, table in self.column_at.items():
                self._modes[view][column // lanes] = LanePattern.at(table + column, lanes).mode
        return [[next(pointers) for _ in group] for group in groups]

    def tabulate_terms(self, first: Value, count: Value, padded: Value) -> None:
        cursor.tabulate(self._sections[3], len(self._pointers), self.term_at, first, count, padded)

    def next_item(self) -> None:
        """Set `starts` to where each view starts in the next batch item."""
        self.starts = [pointer + self._batch.offset(i) for i, pointer in enumerate(self._pointers)]
        self._batch.advance()

    def decline_if(self, condition: Value) -> None:
        with self.function.when(condition):
            self.heap.leave(DECLINED)

    def column_patterns(self, views: Iterable[int], column: Value) -> Patterns:
        """Where the vector that starts with `column` lies, in those views that have columns."""
        lanes, tables = self._lanes, self.column_at
        return {
            i: LanePattern(tables[i] + column, self._modes[i][column // lanes], lanes)
            for i in views
            if i in tables
        }

    def entries(self, views: Iterable[int], row: Value, patterns: Patterns) -> dict[int, Value]:
        """A vector of each of these inputs, which have no summed label, in one row."""
        return self.entries_of(views, [row], patterns)[0]

    def entries_of(
        self, views: Iterable[int], rows: Sequence[Value], patterns: Patterns
    ) -> list[dict[int, Value]]:
        """The `entries` of each of these rows."""
        loaded = {}
        for i in views:
            at = [self.starts[i] + (self.row_at[i][r] if i in self.row_at else 0) for r in rows]
            loaded[i] = (
                patterns[i].load(at) if i in patterns else [x[0].splat(self._lanes) for x in at]
            )
        return [{i: values[u] for i, values in loaded.items()} for u in range(len(rows))]
