"""The dense loop nest for matrix products: BLIS's loops round a register-tiled micro-kernel.

A task takes its block's depth a *chunk* at a time, and first offers each chunk to the pruned nest,
if it has one. What that leaves is taken a *slab* of columns at a time, and a slab in *passes* over
its terms. A pass packs the slab's panels. Then, for each strip of rows, it packs the strip and runs
the micro-kernel across the panels.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from contract.backends.cpu.packing.blocks import BlockTask, SavedStates, Span
from contract.backends.cpu.packing.panels import Panels
from contract.backends.cpu.packing.results import write_strip
from contract.backends.cpu.products.register_tile import RegisterTile, tile_for
from contract.backends.cpu.products.rescan import STRETCH, Rescan, without_index
from contract.backends.cpu.pruning import pruned
from contract.backends.cpu.pruning.top_entries import CHUNK, WORD_BITS
from contract.backends.cpu.runtime.launch import DONE
from contract.backends.llvm.arithmetic import Bindings, State
from contract.backends.llvm.builder import BOOL, Function, Value
from contract.backends.llvm.cascade import Cascade, levels_for
from contract.backends.llvm.memory import load, store
from contract.backends.llvm.roles import Role, packed_dtype
from contract.backends.target import VectorUnit
from contract.ir.tracing import TracedReducer, reads

_PANEL_DEPTH = 256
"""The most terms in a pass, which is BLIS's KC. A strip of rows stays in the first-level cache."""
_ROW_PITCH = _PANEL_DEPTH + 16  # Rows a power of two apart would share cache sets.
_SLAB_BYTES = 2048
"""The most bytes in a row of a slab, so that its packed panels stay in the second-level cache."""
_BAND, PACKED_TERMS = 16, 8
"""How many terms are packed at once: across all the columns, and along one row."""
_GATED_SHARE = 8
"""Pruning ignores a gate, so it is tried only if the gate lets in one output in this many."""

Cell = tuple[int, int]
"""A row and a vector of a register tile."""


class _Operands(NamedTuple):
    """What the micro-kernel needs for one register tile in one pass."""

    own: dict[Cell, Bindings]
    places: dict[Cell, Value]
    """Where each cell's state is saved."""
    first_term: Value
    panel: Value


class Design(NamedTuple):
    """What a dense kernel is built from, beside its reducer."""

    roles: tuple[Role, ...]
    unit: VectorUnit
    prunes: bool = False
    rescans: bool = False
    """True if the micro-kernel leaves the index out, and `rescan` finds it."""

    def tile(self, reducer: TracedReducer) -> RegisterTile:
        return tile_for(without_index(reducer) if self.rescans else reducer, self.roles, self.unit)

    def grain(self, reducer: TracedReducer) -> tuple[int, int]:
        """What a block's rows and columns are padded to."""
        rows, columns = self.tile(reducer).shape
        if not self.prunes:
            return rows, columns
        width = pruned.panel_width(self.unit, reducer.identity[0].dtype)
        return math.lcm(rows, width), math.lcm(columns, width)

    def slab(self, reducer: TracedReducer) -> int:
        """The most columns in a slab, which is BLIS's NC. A rescan keeps the panels twice."""
        columns = self.columns_in(reducer, _SLAB_BYTES // (2 if self.rescans else 1))
        grain = self.grain(reducer)[1]
        return max(grain, columns - columns % grain)

    def columns_in(self, reducer: TracedReducer, row_bytes: int) -> int:
        return row_bytes * self.tile(reducer).lanes // self.unit.vector_bytes


def build(reducer: TracedReducer, design: Design) -> Function:
    return _Dense(reducer, design).function


class _Dense:
    def __init__(self, reducer: TracedReducer, design: Design) -> None:
        roles, unit, prunes, rescans = design
        self.reducer, self.tile, padding = reducer, design.tile(reducer), design.grain(reducer)
        self.task = task = BlockTask(reducer, roles, padding, self.tile.lanes)
        self.function, self.arithmetic = task.function, task.arithmetic
        self.has_own_gate = reducer.gate is not None and roles[reducer.gate] is Role.OWN
        self.stretch = STRETCH if rescans else 1
        """A pass is filled up to a multiple of this many terms."""
        self.slab = task.padded_columns.min(design.slab(reducer))
        self.chunk = _even_share(task.depth, CHUNK)
        room = self.chunk.round_up(WORD_BITS)
        grain = max(self.stretch, self.tile.unroll)
        self.panel_depth = _even_share(self.chunk, _PANEL_DEPTH).round_up(grain)
        self.pruner = pruned.Pruner(task, unit, room) if prunes else None
        self.panel_entries = entries = self.panel_depth * self.slab
        self.rescan = Rescan(task, self.tile, entries, _PANEL_DEPTH) if rescans else None
        self.runs_ended = self.function.variable(0)
        self._allocate(room + PACKED_TERMS)
        with self.function.loop(task.first_item, task.last_item) as item:
            task.next_item()
            self._item(item.equals(task.first_item))
        task.heap.leave(DONE)

    def _allocate(self, room: Value) -> None:
        """Allocate the panels and the saved states, and tables with `room` for a chunk's terms."""
        task, reducer, (height, width) = self.task, self.reducer, self.tile.shape
        depth, columns = self.panel_depth, task.padded_columns
        # With one pass, a strip of rows is written out at once, and all strips share their room.
        self.keeps_state = (task.depth > depth) | (self.pruner is not None)
        pitch = columns + 2 * self.tile.lanes
        states = self.keeps_state.select(task.padded_rows + 1, height) * pitch
        levels: Value | int = 1
        if reducer.run_length:
            passes = _shares(task.depth, self.chunk) * _shares(self.chunk, depth)
            levels = levels_for(passes * _shares(depth, reducer.run_length))
        strip = self.function.constant(_ROW_PITCH * height)
        left, right, saved, (self.column_alive,), by_column, rest = task.allocate(
            room,
            [(packed_dtype(node, reducer), strip) for node in task.hoisted[Role.LEFT]],
            [
                (packed_dtype(node, reducer), self.panel_entries)
                for node in task.hoisted[Role.RIGHT]
            ],
            [(dtype, states * levels) for dtype in self.arithmetic.state_dtypes],
            [(BOOL, self.slab)],
            self.rescan.arrays if self.rescan else [],
            self.pruner.arrays if self.pruner else [],
        )
        self.left = Panels(task, Role.LEFT, _ROW_PITCH, left)
        self.right, self.right_buffers = Panels(task, Role.RIGHT, width, right), right
        self.saved = SavedStates(self.arithmetic, saved, width, pitch, width)
        self.cascade = Cascade(self.arithmetic, saved, states)
        if self.pruner:
            width, rows = self.pruner.width, task.padded_rows + 1
            self.saved = SavedStates(self.arithmetic, saved, width, width, rows * width)
            self.pruner.use(rest, self.saved)
        if self.rescan:
            self.rescan.use(by_column, self.left, self.saved)

    def _item(self, is_first: Value) -> None:
        """Compute the block of one batch item. If the gate shuts out all of it, the depth is 0."""
        task, function = self.task, self.function
        zero = function.constant(0)
        needed = self._gate(zero, task.rows, zero, task.columns)
        self.runs_ended.set(0)
        depth = (needed > 0).select(task.depth, 0)
        with function.loop(0, depth.max(1), self.chunk) as first:
            terms = (task.depth - first).min(self.chunk)
            with function.when(is_first | ((task.depth > self.chunk) & (depth > 0))):
                padded = terms.round_up(WORD_BITS) if self.pruner else terms.round_up(self.stretch)
                task.tabulate_terms(first, terms, padded + PACKED_TERMS)
            terms, pruned_columns = terms.min(depth), zero
            if self.pruner:
                is_worth = needed * (_GATED_SHARE * self.tile.lanes) >= task.rows * task.columns
                pruned_columns = self.pruner.attempt(first, terms, is_worth)
            # The last chunk has one pass at least, even of no terms, which writes the results.
            is_last = first + terms >= depth
            # A later chunk may be pruned, which reads the states of all the padded columns.
            width = self.tile.shape[1]
            tiled = (task.columns + (width - 1)) // width * width
            columns = is_last.select(tiled, task.padded_columns)
            runs_before = self.runs_ended.get()
            with function.loop(0, columns, self.slab) as left:
                slab = left, (columns - left).min(self.slab)
                start = (pruned_columns >= left + slab[1]).select(terms, 0)
                stop = is_last.select(terms.max(start + 1), terms)
                self.runs_ended.set(runs_before)
                with function.loop(start, stop, self.panel_depth) as k:
                    length = (terms - k).min(self.panel_depth)
                    writes = is_last & (k + length >= terms)
                    self._pass(first, k, length.round_up(self.stretch), slab, writes)

    def _pass(self, chunk: Value, k: Value, terms: Value, slab: Span, writes: Value) -> None:
        """Absorb `terms` terms from term `k` of the chunk on, and store the results if `writes`."""
        task, function, lanes = self.task, self.function, self.tile.lanes
        height, width = self.tile.shape
        is_busy = (terms > 0) | (chunk + k).equals(0)
        left, columns = slab[0], is_busy.select(slab[1], 0)
        # A band of terms is packed across all columns, so that the source is read in long streams.
        with function.loop(0, terms, _BAND) as band, function.loop(0, columns, lanes) as column:
            to = (column - column % width) * terms + column % width + band * width
            alive = self.right.pack(left + column, lanes, k + band, (terms - band).min(_BAND), to)
            if self.reducer.gate is not None:
                was_alive = (band > 0).select(self.column_alive[column], False)
                self.column_alive[column] = alive | was_alive
        if self.rescan:
            self.rescan.transpose(self.right_buffers, terms, columns)
        with function.loop(0, task.rows, height) as row:
            many = min(lanes, PACKED_TERMS)
            row_alive = function.variable(function.constant(False, BOOL))
            with function.loop(0, terms, many) as slot:
                at = slot.min(terms - many).max(0)
                row_alive.set(self.left.pack(k + at, many, row, height, at) | row_alive.get())
            strip = self.keeps_state.select(row, 0)
            with function.loop(0, columns, width) as place:
                column, count = left + place, function.variable(terms)
                if self.reducer.gate is not None:
                    with function.when(terms > 0):
                        flags = [self.column_alive[place + j] for j in range(0, width, lanes)]
                        needed = row_alive.get() & functools.reduce(operator.or_, flags)
                        needed &= self._gate(row, row + height, column, column + width) > 0
                        count.set(needed.select(terms, 0))
                own = self._own_values(row, column)
                at = self.saved.at(strip, column)
                places = {(r, v): at + self.saved.row_pitch * r + v * lanes for r, v in own}
                tile = _Operands(own, places, chunk + k, place * terms)
                if self.reducer.run_length:
                    self._in_runs(tile, count.get(), terms, writes)
                elif self.rescan:
                    micro_kernel = functools.partial(self._micro_kernel, tile)
                    self.rescan.absorb(micro_kernel, at, tile.panel, tile.first_term, terms)
                else:
                    self._at_once(tile, count.get(), chunk + k > 0)
            with function.when(writes):
                write_strip(task, self.saved, lanes, height, row, strip, slab)
        if self.reducer.run_length:
            self.runs_ended.set(self.runs_ended.get() + _shares(terms, self.reducer.run_length))

    def _at_once(self, tile: _Operands, count: Value, resumes: Value) -> None:
        """Absorb `count` terms, and save the states. If `resumes`, go on from the saved ones."""
        arithmetic, lanes, places = self.arithmetic, self.tile.lanes, tile.places
        states = {cell: State(arithmetic.identity(lanes)) for cell in places}

        def resume(join: Callable[[list[Value], list[Value]], list[Value]]) -> None:
            with self.function.when(resumes):
                for cell, state in states.items():
                    state.set(join(load(self.saved.parts, places[cell], lanes), state.get()))

        if not self.pruner:
            resume(lambda old, _: old)
        else:
            for part, place in itertools.product(self.saved.parts, places.values()):
                (part + place).prefetch()
        self._micro_kernel(tile, states, self.function.constant(0), count)
        if self.pruner:  # It may have saved later terms. Only a merge gives ties to the earlier.
            resume(lambda old, new: arithmetic.merge(old, new, {}))
        for cell, state in states.items():
            store(self.saved.parts, places[cell], state.get())

    def _in_runs(self, tile: _Operands, count: Value, terms: Value, is_last: Value) -> None:
        """Absorb `count` terms through the cascade, which counts the runs of all `terms`."""
        length = self.reducer.run_length
        assert length is not None
        with self.function.loop(0, terms.max(1), length) as start:
            states = {cell: State(self.arithmetic.identity(self.tile.lanes)) for cell in tile.own}
            self._micro_kernel(tile, states, start, count.min(start + length).max(start))
            self.cascade.add(
                self.runs_ended.get() + start // length,
                is_last & (start + length >= terms),
                [(states[cell], tile.places[cell], own) for cell, own in tile.own.items()],
            )

    def _gate(self, top: Value, bottom: Value, left: Value, right: Value) -> Value:
        """How many vectors of these outputs the gate lets in. Without one, it counts outputs."""
        task, function, lanes, gate = self.task, self.function, self.tile.lanes, self.reducer.gate
        if gate is None or not self.has_own_gate:
            return (bottom - top) * (right - left)
        count = function.variable(0)
        with function.loop(left, right, lanes) as column:
            pattern = task.column_patterns([gate], column)
            with function.loop(top, bottom) as row:
                (flags,) = task.entries([gate], row, pattern).values()
                count.set(count.get() + flags.any().bits())
        return count.get()

    def _own_values(self, row: Value, column: Value) -> dict[Cell, Bindings]:
        """For each cell, the inputs of `merge`, and what terms need of those in the role OWN."""
        own, lanes, nodes = {}, self.tile.lanes, self.task.hoisted[Role.OWN]
        views = reads(self.reducer, nodes + self.reducer.merge * bool(self.reducer.run_length))
        for v in range(self.tile.vectors):
            pattern = self.task.column_patterns(views, column + v * lanes)
            for r in range(self.tile.rows):
                entries = self.task.entries(views, row + r, pattern)
                own[r, v] = self.arithmetic.given(entries)
                self.arithmetic.evaluate(nodes, own[r, v], lanes)
        return own

    def _micro_kernel(
        self, operands: _Operands, states: dict[Cell, State], start: Value, stop: Value
    ) -> None:
        """Absorb the packed terms from `start` to `stop` into the states."""
        function, tile = self.function, self.tile
        arithmetic = self.rescan.values if self.rescan else self.arithmetic
        lanes, (own, _, first, panel) = tile.lanes, operands
        panels = self.right.shifted(panel)

        def step(k: Value) -> None:
            line = k * tile.shape[1]
            right = [panels.read(line + v * lanes, lanes, lanes) for v in range(tile.vectors)]
            cells: Iterable[tuple[State, Bindings]] = (
                (states[r, v], left | right[v] | own[r, v])
                for r in range(tile.rows)
                for left in [self.left.read(k + r * _ROW_PITCH, 1, lanes)]
                for v in range(tile.vectors)
            )
            guard: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
            if may_matter := self.reducer.may_matter:
                cells = list(cells)
                flags = [arithmetic.evaluate(may_matter, known, lanes)[0] for _, known in cells]
                guard = function.when(functools.reduce(operator.or_, flags).any())
            with guard:
                arithmetic.absorb_each((state, known, first + k) for state, known in cells)

        whole = stop & -tile.unroll
        adding = arithmetic.adding_by_fma(tile.adds_by_fma)
        with adding, function.loop(start, whole, tile.unroll) as k:
            for u in range(tile.unroll):
                step(k + u)
        if tile.unroll > 1 and not self.rescan:
            with function.loop(whole, stop) as k:
                step(k)


def _shares(total: Value, size: Value | int) -> Value:
    return (total + size - 1) // size


def _even_share(total: Value, most: int) -> Value:
    """The size of the fewest equal shares of `total` that are at most `most`."""
    return _shares(total, _shares(total, most))
