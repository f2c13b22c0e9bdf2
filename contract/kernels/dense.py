"""The dense nest: pack panels, then run a register-tiled micro-kernel over them."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from contract.kernels import operations
from contract.kernels.arithmetic import State, lanes_for, load_state, reads, store_state
from contract.kernels.blocks import Block, Role
from contract.kernels.builder import BOOL, Function, Value
from contract.kernels.host import Unit
from contract.kernels.memory import Pointer, stack
from contract.kernels.packing import Panels, hoisted, packed_dtype
from contract.kernels.runtime import DONE
from contract.reducers.base import Traced
from semiring.expression import Node, walk

_PANEL_DEPTH = 256


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    unroll: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.vectors * self.lanes


@functools.lru_cache(maxsize=512)
def tile_for(reducer: Traced, roles: tuple[Role, ...], unit: Unit) -> Tile:
    """The most states that the registers hold, or a few where a term's own work hides the loads."""
    sides = hoisted(reducer, roles)
    frontier = {node for nodes in sides.values() for node in nodes}
    work = operations.weight(
        [n for n in walk(reducer.absorb, frontier.__contains__) if n not in frontier]
    )
    lanes = lanes_for(reducer, unit)
    if work > 6:
        return Tile(4, 1, lanes, 1)
    held = len(reducer.identity) + len(sides[Role.OWN])
    spare = unit.registers - len(sides[Role.LEFT]) - (1 if work <= 3 else 2) - unit.adds_by_fma

    def rows(vectors: int) -> int:
        return max(1, min(8, (spare - vectors * len(sides[Role.RIGHT])) // (vectors * held)))

    vectors = max((1, 2, 4), key=lambda v: (rows(v) * v, -rows(v) - v))
    return Tile(rows(vectors), vectors, lanes, 2 if work <= 3 else 1)


def build(reducer: Traced, roles: tuple[Role, ...], unit: Unit) -> Function:
    return _Dense(reducer, roles, unit).block.function


class _Dense:
    def __init__(self, reducer: Traced, roles: tuple[Role, ...], unit: Unit) -> None:
        self.reducer, self.unit = reducer, unit
        self.tile = tile = tile_for(reducer, roles, unit)
        self.block = block = Block(reducer, roles, tile.shape)
        self.function, self.arithmetic = block.function, block.arithmetic
        self.sides = sides = hoisted(reducer, roles)
        passes = (block.depth + (_PANEL_DEPTH - 1)) // _PANEL_DEPTH
        self.panel_depth = depth = (block.depth + passes - 1) // passes
        # With one pass, a strip of rows is written out at once, and all strips share their room.
        self.keeps_state = passes > 1
        states = self.keeps_state.select(block.padded_rows, tile.rows) * block.padded_columns
        groups = (
            [(packed_dtype(n, reducer), depth * tile.rows) for n in sides[Role.LEFT]],
            [(packed_dtype(n, reducer), depth * block.padded_columns) for n in sides[Role.RIGHT]],
            [(dtype, states) for dtype in self.arithmetic.state_dtypes],
            [(BOOL, block.padded_columns)],
        )
        pointers = iter(block.allocate(depth, [array for group in groups for array in group]))
        left, right, self.saved, (self.column_alive,) = (
            [next(pointers) for _ in g] for g in groups
        )
        self.left = Panels(block, Role.LEFT, tile.rows, left)
        self.right = Panels(block, Role.RIGHT, tile.shape[1], right)
        self.has_own_gate = reducer.gate is not None and roles[reducer.gate] is Role.OWN
        with self.function.loop(block.first_item, block.last_item) as item:
            self._item(block.next_item(), item.equals(block.first_item))
        block.heap.leave(DONE)

    def _item(self, starts: list[Pointer], is_first: Value) -> None:
        block, function, (height, width) = self.block, self.function, self.tile.shape
        zero = function.constant(0)
        alive = self._gate(starts, zero, block.rows, zero, block.columns)
        depth = alive.select(block.depth, 0)
        with function.loop(0, depth.max(1), self.panel_depth) as first:
            terms = (depth - first).min(self.panel_depth)
            with function.when(self.keeps_state | is_first):
                block.terms.fill(block.term_at, self.keeps_state.select(terms, block.depth))
            with function.loop(0, block.padded_columns, self.tile.lanes) as column:
                to = (column - column % width) * terms + column % width
                self.column_alive[column] = self.right.pack(
                    starts, column, self.tile.lanes, terms, to
                )
            with function.loop(0, block.padded_rows, height) as row:
                row_alive = self.left.pack(starts, row, height, terms, 0)
                strip = self.keeps_state.select(row * block.padded_columns, 0)
                with function.loop(0, block.padded_columns, width) as column:
                    count = function.variable(terms)
                    if self.reducer.gate is not None:
                        lanes = range(0, width, self.tile.lanes)
                        flags = [self.column_alive[column + lane] for lane in lanes]
                        with function.when(terms > 0):
                            needed = row_alive & functools.reduce(operator.or_, flags)
                            needed &= self._gate(starts, row, row + height, column, column + width)
                            count.set(needed.select(terms, 0))
                    self._tile(
                        starts, row, column, first, terms, count.get(), strip + column * height
                    )
                with function.when(first + terms >= depth):
                    self._write(starts, row, strip)

    def _gate(
        self, starts: list[Pointer], top: Value, bottom: Value, left: Value, right: Value
    ) -> Value:
        """Whether these outputs may be needed."""
        block, function, lanes, gate = self.block, self.function, self.tile.lanes, self.reducer.gate
        if gate is None or not self.has_own_gate:
            return function.constant(True, BOOL)
        alive = function.variable(function.constant(False, BOOL, lanes))
        with function.loop(left, right, lanes) as column:
            pattern = block.column_lanes([gate], column, lanes)
            with function.loop(top, bottom) as row:
                alive.set(alive.get() | block.entries(starts, [gate], row, pattern, lanes)[gate])
        return alive.get().any()

    def _tile(
        self,
        starts: list[Pointer],
        row: Value,
        column: Value,
        first: Value,
        terms: Value,
        count: Value,
        at: Value,
    ) -> None:
        """The micro-kernel: `count` of the panels' `terms` terms into the states saved `at`."""
        function, arithmetic, tile = self.function, self.arithmetic, self.tile
        lanes, width = tile.lanes, tile.shape[1]
        cells = [(r, v) for r in range(tile.rows) for v in range(tile.vectors)]
        states = {cell: State(arithmetic.identity(lanes)) for cell in cells}
        with function.when(first > 0):
            for (r, v), state in states.items():
                state.set(load_state(self.saved, at + (r * width + v * lanes), lanes))

        own: dict[tuple[int, int], dict[Node, Value]] = {}
        views = reads(self.reducer, self.sides[Role.OWN])
        for v in range(tile.vectors):
            pattern = self.block.column_lanes(views, column + v * lanes, lanes)
            for r in range(tile.rows):
                own[r, v] = arithmetic.given(
                    self.block.entries(starts, views, row + r, pattern, lanes)
                )
                arithmetic.evaluate(self.sides[Role.OWN], own[r, v], lanes)

        table = arithmetic.table
        if self.unit.adds_by_fma and not self.reducer.sums_products:
            arithmetic.table = table | {"add": _add_by_fma(function)}
        panel = column * terms

        def step(k: Value) -> None:
            at = panel + k * width
            right = [self.right.read(at + v * lanes, lanes, lanes) for v in range(tile.vectors)]
            for r in range(tile.rows):
                left = self.left.read(k * tile.rows + r, 1, lanes)
                for v in range(tile.vectors):
                    known = left | right[v] | own[r, v]
                    states[r, v].set(arithmetic.absorb(states[r, v].get(), known, first + k))

        whole = count & -tile.unroll
        with function.loop(0, whole, tile.unroll) as k:
            for u in range(tile.unroll):
                step(k + u)
        if tile.unroll > 1:
            with function.loop(whole, count) as k:
                step(k)
        arithmetic.table = table
        for (r, v), state in states.items():
            store_state(self.saved, at + (r * width + v * lanes), state.get())

    def _write(self, starts: list[Pointer], row: Value, strip: Value) -> None:
        block, function, lanes = self.block, self.function, self.tile.lanes
        height, width = self.tile.shape
        with function.loop(0, block.columns, lanes) as column:
            pattern = block.finishing_lanes(column, lanes)
            at = strip + (column - column % width) * height + column % width
            with function.loop(0, (block.rows - row).min(height)) as r:
                block.finish(
                    starts, row + r, pattern, load_state(self.saved, at + r * width, lanes)
                )


def _add_by_fma(function: Function) -> operations.Rule:
    """`a * 1 + b` has the bits of `a + b`. The 1 is read as volatile, or LLVM would undo this."""
    ones = {}
    for dtype in operations.FLOATS:
        slot = stack(function, dtype, 1)
        slot[0] = 1
        ones[dtype] = slot.load(qualifier="volatile")

    def add(_: Node, a: Value, b: Value) -> Value:
        return a.intrinsic("fmuladd", a.like(ones[a.dtype]), b) if a.dtype in ones else a + b

    return add
