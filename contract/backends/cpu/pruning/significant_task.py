"""The share of one task of the significant nest: its addresses, its copies and its results.

The *near* operand is the one with rows, and the *far* one has columns. A task takes some rows, and
meets the columns a *block* at a time and the terms a *chunk* at a time. All that it reads is first
copied, so that terms lie side by side whatever the layout.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from contract.backends.cpu.packing.copying import SQUARE, Extent, copy
from contract.backends.cpu.packing.lanes import LanePattern
from contract.backends.cpu.pruning import gap_filter
from contract.backends.cpu.pruning.gap_filter import BYTE, GROUP, GROUPS, LINE
from contract.backends.cpu.pruning.top_entries import WORD_BITS
from contract.backends.cpu.runtime import cursor
from contract.backends.cpu.runtime.cursor import Cursor
from contract.backends.cpu.runtime.heap import Heap
from contract.backends.llvm.arithmetic import Arithmetic
from contract.backends.llvm.builder import I64, Function, Value
from contract.backends.llvm.memory import Pointer
from contract.backends.llvm.operations import convert
from contract.backends.llvm.roles import Role, hoisted
from contract.ir.reducers.base import trace_method
from contract.ir.reducers.hard_outputs import SignificantSum
from contract.ir.tracing import reads, traced

BLOCK, CHUNK = WORD_BITS, WORD_BITS * GROUP
"""A row's columns in a block, and an output's groups in a chunk, are the bits of one mask. Neither
is more than a run, so a sum over one of them is accurate."""
WIDE = np.dtype("float64")
"""The runs are added up in this dtype."""
_BAND = 16
"""How many rows are written together: a cache line of float32, if they lie side by side."""
_FRESH_SCALE, _STALE_SCALE = 0.85, 0.6
"""A scale starts at the first share of a block's best one, and serves down to the second."""


class SignificantTask:
    """Emits the set-up of a kernel. If it `scatters`, it has sums by term and not by column."""

    def __init__(self, reducer: SignificantSum, roles: tuple[Role, ...], scatters: bool) -> None:
        self.function = Function("kernel", 3)
        self.reducer, self.dtype, self.scatters = traced(reducer), reducer.dtype, scatters
        self.arithmetic = Arithmetic(self.function, self.reducer)
        self.budget = trace_method(reducer, lambda inputs, *_: (reducer.gap_budget(inputs),))
        self.own_nodes = hoisted(self.reducer, roles)[Role.OWN]
        self.near, self.far = (0, 1) if roles[0] is Role.LEFT else (1, 0)
        self.view = reducer.named(range(len(roles)))
        self._locate()
        self._allocate(roles)
        self._scale = self.function.variable(self.function.constant(0, self.dtype))

    def _locate(self) -> None:
        """Find the task's batch item and its rows."""
        addresses, words, task = self.function.args
        (rows, self.columns, self.depth, share), self.sections = cursor.decode(words, 4, 4)
        blocks, pointers = (rows + share - 1) // share, self.arithmetic.pointers(addresses)
        self.top = task % blocks * share
        self.rows = share.min(rows - self.top)
        batch = Cursor(self.sections[0], len(pointers), range(len(pointers)))
        batch.seek(task // blocks)
        self.starts = [pointer + batch.offset(i) for i, pointer in enumerate(pointers)]

    def _allocate(self, roles: tuple[Role, ...]) -> None:
        function, dtype, count = self.function, self.dtype, len(self.starts)
        self.height = height = self.rows.round_up(SQUARE)
        width, depth = self.columns.round_up(BLOCK), self.depth.round_up(CHUNK)
        self.pitch = depth + 2 * GROUP  # Rows a power of two apart would share cache sets.
        used = reads(self.reducer, self.reducer.absorb + self.budget)
        used = sorted({*used, self.view.gate})
        sizes: dict[Role, Extent] = {
            Role.LEFT: height * self.pitch,
            Role.RIGHT: (BLOCK + 1) * CHUNK,
            Role.OWN: height * BLOCK + 1,
        }
        arrays: list[tuple[np.dtype, Value | int]] = [
            (WIDE, sizes[Role.LEFT if self.scatters else Role.OWN]),
            (I64, height),  # Each row has a mask of its hard outputs in the block.
            (dtype, sizes[Role.OWN]),  # These are the budgets, and then the same as bytes.
            (BYTE, sizes[Role.OWN]),
            (BYTE, height * depth),  # These are the gaps of the near and of the far operand.
            (BYTE, BLOCK * CHUNK),
            *((node.dtype, sizes[Role.OWN]) for node in self.own_nodes),
            *((self.reducer.dtypes[i], sizes[roles[i]]) for i in used),
            *((I64, length * count) for length in (height, width, depth)),
        ]
        self.heap = Heap(function, arrays)
        pointers = iter(self.heap.arrays)
        self.sums, self.hard, self.budgets, self.byte_budgets, self._near_gaps, self._far_gaps = (
            next(pointers) for _ in range(6)
        )
        self.own = {node: next(pointers) for node in self.own_nodes}
        copies = {i: next(pointers) for i in used}
        self.copies = {role: {i: copies[i] for i in used if roles[i] is role} for role in Role}
        tables, zero = [], function.constant(0)
        extents = (
            (self.top, self.rows, height),
            (zero, self.columns, width),
            (zero, self.depth, depth),
        )
        for section, (first, length, padded) in zip(self.sections[1:], extents):
            table = next(pointers)
            tables.append({i: table + padded * i for i in range(count)})
            cursor.tabulate(section, count, tables[-1], first, length, padded)
        self.row_at, self.column_at, self.term_at = tables
        spare = self.copies[Role.RIGHT][self.far] + BLOCK * CHUNK
        spare.store(function.constant(-np.inf, dtype, GROUP))
        if self.scatters:
            clear(self.sums, self.rows * self.pitch)

    def _copy_outputs(self, views: Iterable[int], left: Value) -> None:
        """Copy the block's part of these inputs, which have no terms."""
        for i in views:
            rows = self.row_at[i], self.height
            columns = self.column_at[i] + left, self.function.constant(BLOCK)
            copy(self.starts[i], rows, columns, self.copies[Role.OWN][i], BLOCK)

    def find_hard(self, left: Value, width: Value) -> Value:
        """Write each row's mask of hard outputs, and return true if the block has any."""
        function, gate = self.function, self.view.gate
        self._copy_outputs([gate], left)
        # A column that repeats the last must get the same value, and add to no gradient.
        counted = low_bits(width if self.scatters else width.round_up(GROUP))
        found = function.variable(0)
        with function.loop(0, self.rows) as row:
            mask = (self.copies[Role.OWN][gate] + row * BLOCK).load(BLOCK).bits() & counted
            self.hard[row] = mask
            found.set(found.get() | mask)
        return found.get().differs(0)

    def pack_near(self) -> None:
        """Copy the rows. Terms beyond the last get -inf, so that they are not significant."""
        function, depth = self.function, self.depth.round_up(CHUNK)
        with function.loop(0, depth, CHUNK) as first:
            for i, to in self.copies[Role.LEFT].items():
                terms = self.term_at[i] + first, function.constant(CHUNK)
                rows = self.row_at[i], self.height
                copy(self.starts[i], rows, terms, to + first, self.pitch)
        with function.loop(0, self.rows) as row:
            spare = self.copies[Role.LEFT][self.near] + (row * self.pitch + self.depth)
            spare.store(function.constant(-np.inf, self.dtype, GROUP))

    def pack_outputs(self, left: Value) -> None:
        """Write what terms need of each output, and its budget. Call `pack_near` first."""
        function, copies = self.function, self.copies[Role.OWN]
        self._copy_outputs([i for i in copies if i != self.view.gate], left)
        search = gap_filter.Scale(function, self.dtype)
        with function.loop(0, self.rows * BLOCK, GROUP) as at:
            inputs = {i: (x + at).load(GROUP) for i, x in copies.items()}
            known = self.arithmetic.given(inputs)
            values = self.arithmetic.evaluate(self.budget + self.own_nodes, known, GROUP)
            for to, value in zip((self.budgets, *self.own.values()), values):
                (to + at).store(value)
            search.note(values[0], inputs[self.view.gate])
        self._fit_scale(search.get())
        scale = self._scale.get()
        with function.loop(0, self.rows * BLOCK, GROUPS) as at:
            budgets = gap_filter.to_bytes((self.budgets + at).load(GROUPS) * scale)
            (self.byte_budgets + at).store(budgets)

    def _fit_scale(self, best: Value) -> None:
        """Keep the scale if it is near the best. Otherwise write the rows' gaps at a new one."""
        function, old = self.function, self._scale.get()
        with function.when((old > best) | (old < best * _STALE_SCALE)):
            self._scale.set(best * _FRESH_SCALE)
            with function.loop(0, self.rows) as row, function.loop(0, self.depth, LINE) as k:
                entries = self.copies[Role.LEFT][self.near] + (row * self.pitch + k)
                peak = self._peaks(self.near)[row * BLOCK]
                gap_filter.write_gaps(entries, peak, self._scale.get(), self.near_gaps(row, k))

    def near_gaps(self, row: Value, k: Value) -> Pointer:
        """A row's line of gaps from term `k` on."""
        return self._near_gaps + (k * self.height + row * LINE)

    def far_gaps(self, column: Value, k: Value) -> Pointer:
        """The same for a column of the block, with `k` counted from the start of the chunk."""
        return self._far_gaps + (k * BLOCK + column * LINE)

    def _peaks(self, operand: int) -> Pointer:
        return self.copies[Role.OWN][self.view.column_peak if operand else self.view.row_peak]

    def pack_far(self, left: Value, width: Value, first: Value) -> None:
        """Copy a chunk of the block's columns, and write their gaps."""
        function, width = self.function, width.round_up(SQUARE)
        length = (self.depth - first).min(CHUNK).round_up(LINE)
        for i, to in self.copies[Role.RIGHT].items():
            tables = (self.column_at[i] + left, width), (self.term_at[i] + first, length)
            copy(self.starts[i], *tables, to, CHUNK)
        with function.loop(0, length, LINE) as k, function.loop(0, width) as j:
            entries = self.copies[Role.RIGHT][self.far] + (j * CHUNK + k)
            peak = self._peaks(self.far)[j]
            gap_filter.write_gaps(entries, peak, self._scale.get(), self.far_gaps(j, k))

    def write(self, tables: dict[int, Pointer], first: Value, count: Value, pitch: Extent) -> None:
        """Finish the sums of `count` columns or terms from `first` on, and store the results."""
        function, arithmetic = self.function, self.arithmetic
        needed = reads(self.reducer, self.reducer.finish)
        views = [*needed, *arithmetic.outputs]
        if self.scatters:  # The terms that repeat the last must get its sum.
            with function.loop(0, self.rows) as row:
                last = self.sums + (row * pitch + (count - 1))
                last.store(last.load().splat(GROUP))
        with function.loop(0, self.rows, _BAND) as top, function.loop(0, count, GROUP) as at:
            pattern = {i: LanePattern.at(tables[i] + (first + at), GROUP) for i in views}
            with function.loop(top, self.rows.min(top + _BAND)) as row:
                starts = {i: self.starts[i] + self.row_at[i][row] for i in views}
                known = arithmetic.given({i: pattern[i].load([starts[i]])[0] for i in needed})
                total = convert((self.sums + (row * pitch + at)).load(GROUP), self.dtype)
                for i, result in zip(arithmetic.outputs, arithmetic.finish([total], known)):
                    pattern[i].store(starts[i], result)


def low_bits(count: Value) -> Value:
    """A mask of the lowest 1 to 64 bits."""
    return ~(count.like(-2) << (count - 1))


def clear(start: Pointer, count: Value | int) -> None:
    with start.function.loop(0, count, GROUP) as at:
        (start + at).store(start.function.constant(0, start.dtype, GROUP))
