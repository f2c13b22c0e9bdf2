"""The pruned loop nest, for `A @ B` where `add` selects: it skips the terms that cannot win.

A winning term usually has a *top entry* in it: one of the few best of its row of A, or of its
column of B. The depth is taken a chunk at a time, and a chunk is absorbed in three stages.

1. Each column's top entries are multiplied into bands of A's rows.
2. Each row's top entries are multiplied into panels of B's columns.
3. The worst result in a row of a panel is now its *threshold*. Another term k can matter there only
   if `a[k]` times the panel's bound on `b[k]` beats that. The few such terms are absorbed last.
   Mostly they are in the row's *reserve*, which lists its next best entries. Else it is scanned.

Rounding is monotone, so skipping changes no bit. The stages run on one corner of the block first,
and in each panel stages 2 and 3 begin with a sample of the rows. If either needs too many terms,
the remaining panels are left to the dense nest. The `pruning` benchmark suite measures the effect
of the constants here.
"""

from collections.abc import Callable, Sequence

import numpy as np

from contract.backends.cpu.packing.blocks import BlockTask, SavedStates
from contract.backends.cpu.packing.copying import transpose
from contract.backends.cpu.pruning.summary import LEFT, RIGHT, Summary
from contract.backends.cpu.pruning.top_entries import AHEAD
from contract.backends.llvm.arithmetic import State
from contract.backends.llvm.builder import I64, Value
from contract.backends.llvm.memory import CACHE_LINE, Pointer, load, store
from contract.backends.llvm.roles import Role, hoisted
from contract.backends.target import VectorUnit
from contract.ir.tracing import TracedReducer

_LEAST_OUTPUTS = 24_000
"""In a block with fewer outputs, even the corner takes a tenth of the dense nest's time."""
_CORNER_ROWS, _ROWS_PER_SAMPLE = 8, 32
"""The corner is this many rows of one panel, and the sample has one row in this many."""
_ROWS_AHEAD = 4
"""How many rows ahead stages 2 and 3 prefetch."""
_BREAK_EVEN = {False: 46, True: 36}
"""The percentage of the terms at which pruning is as slow as the dense nest, by `indexed`."""
_SUMMARY_COST = {False: 1600, True: 1000}
"""Summarising one side costs this percentage of the terms, divided by the other side's length."""
_PANEL_BYTES = 256
"""The most bytes in a row of a panel. Its results may take half of the vector registers."""

Sink = Callable[[Value, list[Value]], None]
"""Takes a position in a panel's row, and the vector of states that starts there."""


def can_prune(reducer: TracedReducer, roles: tuple[Role, ...]) -> bool:
    """True if the reducer has a pruning rule, and a term needs just one value from each side."""
    counts = [len(hoisted(reducer, roles)[role]) for role in (Role.LEFT, Role.RIGHT, Role.OWN)]
    return reducer.pruning_rule is not None and counts == [1, 1, 0]


def panel_width(unit: VectorUnit, dtype: np.dtype) -> int:
    return min(_PANEL_BYTES, unit.vector_bytes * unit.registers // 2) // dtype.itemsize


class Pruner:
    """Emits the nest into a task's function. Allocate its `arrays`, and pass them to `use`."""

    def __init__(self, task: BlockTask, unit: VectorUnit, depth: Value) -> None:
        self.task, self.unit, self.function = task, unit, task.function
        self.arithmetic, dtypes = task.arithmetic, task.arithmetic.state_dtypes
        self.lanes = unit.vector_bytes // dtypes[0].itemsize
        self.width, self.indexed = panel_width(unit, dtypes[0]), len(dtypes) > 1
        self.summary = Summary(task, self.lanes, self.width, depth)
        self.line = CACHE_LINE // self.summary.dtype.itemsize
        squares = [(dtype, self.function.constant(self.width**2)) for dtype in dtypes]
        unsettled = [(dtype, task.padded_rows) for dtype in (I64, self.summary.dtype)]
        self.arrays = [*self.summary.arrays, *unsettled, *squares, *squares]

    def use(self, pointers: Sequence[Pointer], saved: SavedStates) -> None:
        count, parts = len(self.summary.arrays), len(saved.parts)
        self.summary.use(pointers[:count])
        self.unsettled, squares = pointers[count : count + 2], pointers[count + 2 :]
        self.saved, self.by_column, self.by_row = saved, squares[:parts], squares[parts:]

    def attempt(self, first: Value, terms: Value, is_allowed: Value) -> Value:
        """Absorb a chunk into the saved states while pruning pays, and count the columns done.

        The other columns may hold some of the chunk's terms. Absorbing those again is harmless.
        """
        task, function, summary, width = self.task, self.function, self.summary, self.width
        self.first = first
        summary.begin(first, terms)
        self.share = (summary.depth * width // task.rows).round_up(self.line)
        done = function.variable((is_allowed & (task.rows * task.columns >= _LEAST_OUTPUTS)).bits())
        # The corner is the one further from the diagonal. Near the diagonal even a matrix of
        # distances can be pruned, which would say nothing about the rest.
        is_above = task.first_row < task.first_column + task.columns // 2
        corner = is_above.select((task.columns - width).max(0) & -width, 0)
        with function.loop(0, 2) as turn, function.when(done.get() > 0):
            is_corner = turn.equals(0)
            rows = is_corner.select(task.rows.min(_CORNER_ROWS), task.rows)
            left = is_corner.select(corner, 0)
            right = is_corner.select(left + width, task.columns.round_up(width))
            summary.add_columns(left, right)
            with function.loop(0, rows, width) as top:
                summary.add_rows(top, (rows - top).min(width))
                with function.loop(left, right, width) as column:
                    self._absorb_columns(top, column)
            done.set(self._absorb_rows(rows, left, right, is_corner))
        return done.get()

    def _absorb_columns(self, top: Value, column: Value) -> None:
        """Run stage 1 on a square of outputs. It is made column by column, and then transposed."""
        function, width, lanes = self.function, self.width, self.lanes
        starts = self.summary.lists[RIGHT].starts + column
        at, is_first = self.saved.at(top, column), self.first.equals(0)
        with function.loop(0, width) as j:
            self._prefetch_row(at + j * width)

            def keep(row: Value, state: list[Value]) -> None:
                store(self.by_column, j * width + row, state)

            self._absorb(RIGHT, starts[j], starts[j + 1], self.summary.transposed_band, keep)
        # The first chunk writes the saved states, and a later one is merged into them.
        for source, saved, by_row in zip(self.by_column, self.saved.parts, self.by_row):
            target = is_first.select((saved + at).address, by_row.address)
            transpose(source, width, Pointer.to(target, source.dtype), width, width)
        with function.loop(0, is_first.select(function.constant(0), width**2), lanes) as i:
            self.saved.merge(at + i, load(self.by_row, i, lanes))

    def _absorb_rows(self, rows: Value, left: Value, right: Value, is_corner: Value) -> Value:
        """Run stages 2 and 3 until a panel's sample overruns the budget. Count the columns done."""
        function, summary, starts = self.function, self.summary, self.summary.lists[LEFT].starts
        samples = is_corner.select(rows, (rows + (_ROWS_PER_SAMPLE - 1)) // _ROWS_PER_SAMPLE)
        allowance = samples * self._budget_per_row(left, is_corner)
        budget, extra_terms, done = (function.variable(0) for _ in range(3))
        with function.loop(left, right, self.width) as column, function.when(budget.get() >= 0):
            budget.set(budget.get() + allowance)
            with function.loop(0, 2) as phase, function.when(budget.get() >= 0):
                is_sampling, count = phase.equals(0), function.variable(0)
                with function.loop(0, rows) as row:
                    is_sample = (row + row // _ROWS_PER_SAMPLE) % _ROWS_PER_SAMPLE
                    with function.when((is_corner | is_sample.equals(0)).equals(is_sampling)):
                        limit = self._absorb_top_entries(row, column)
                        # The rows that need stage 3 are noted, since a branch would mispredict.
                        store(self.unsettled, count.get(), [row, limit])
                        is_unsettled = summary.prefer.beats(summary.row_bounds[row], limit)
                        count.set(count.get() + is_unsettled.bits())
                        listed = starts[row + 1] - starts[row]
                        budget.set(budget.get() - is_sampling.select(listed, 0))
                with function.loop(0, count.get()) as i, function.when(budget.get() >= 0):
                    later = (i + _ROWS_AHEAD).min(count.get() - 1)
                    summary.prefetch_reserve(self.unsettled[0][later])
                    row, limit = load(self.unsettled, i)
                    spent = is_sampling.select(self._settle(row, column, limit, starts[rows]), 0)
                    extra_terms.set(extra_terms.get() + spent)
                    budget.set(budget.get() - spent)
            done.set(done.get() + (budget.get() >= 0).bits() * self.width)
        summary.lengthen_lists(extra_terms.get() // samples)
        return done.get()

    def _budget_per_row(self, column: Value, is_corner: Value) -> Value:
        """How many terms a row of a panel may absorb before the dense nest would be quicker."""
        task, summary = self.task, self.summary
        # After the corner, the block's summary and stage 1 are still to be paid for.
        cost = self.function.constant(_SUMMARY_COST[self.indexed])
        percentage = cost // task.rows + cost // task.columns
        listed = summary.lists[RIGHT].starts[column + self.width] // self.width
        to_come = is_corner.select(summary.terms * percentage // 100 + listed, 0)
        return summary.terms * _BREAK_EVEN[self.indexed] // 100 - to_come

    def _absorb_top_entries(self, row: Value, column: Value) -> Value:
        """Run stage 2 on one row of one panel, and return what another term's bound must beat."""
        summary, lanes = self.summary, self.lanes
        at, starts, prefer = self.saved.at(row, column), summary.lists[LEFT].starts, summary.prefer
        self._prefetch_row(at + self.width * _ROWS_AHEAD)
        # Each row fetches its share of the next panel, which may have left the caches.
        following = summary.panel(column + self.width) + row * self.share
        with self.function.loop(0, self.share, self.line) as entry:
            (following + entry).prefetch(is_distant=True)
        self._absorb_into(row, column, starts[row], starts[row + 1])
        results, offsets = (
            [(x + j).load(lanes) for j in range(0, self.width, lanes)]
            for x in (self.saved.parts[0] + at, summary.offsets + column)
        )
        limit = prefer.threshold(results, offsets, ties=self.indexed)
        # A term that only ties may still win by its lower index.
        return prefer.just_worse(limit, self.arithmetic.identity(1)[0]) if self.indexed else limit

    def _settle(self, row: Value, column: Value, limit: Value, spare: Value) -> Value:
        """Run stage 3 on one row of one panel, and return its cost in terms.

        It lists its terms in the free room after the rows' lists, which starts at `spare`.
        """
        end, cost = self.summary.list_missing(row, column, limit, spare)
        self._absorb_into(row, column, spare, end)
        return end - spare + cost

    def _absorb_into(self, row: Value, column: Value, start: Value, stop: Value) -> None:
        """Absorb a stretch of the rows' lists into the saved states of one row of one panel."""
        at, panel = self.saved.at(row, column), self.summary.panel(column)
        self._absorb(LEFT, start, stop, panel, lambda j, state: self.saved.merge(at + j, state))

    def _prefetch_row(self, at: Value) -> None:
        """Prefetch the saved states of one row of a panel."""
        for part in self.saved.parts:
            for j in range(0, self.width, CACHE_LINE // part.dtype.itemsize):
                (part + (at + j)).prefetch()

    def _absorb(self, side: int, start: Value, stop: Value, panel: Pointer, sink: Sink) -> None:
        """Multiply a stretch of one side's lists into `panel`, and pass the states to `sink`."""
        function, arithmetic, lanes, width = self.function, self.arithmetic, self.lanes, self.width
        lists = self.summary.lists[side]
        # With an index beside each value, the registers may hold only a part of a row.
        step = min(width, lanes * self.unit.registers // 4) if self.indexed else width
        # Where a vector is a whole cache line, a prefetch would only double the loads.
        is_narrow = self.unit.vector_bytes < CACHE_LINE
        prefetched = range(0, step * is_narrow, self.line)
        with function.loop(0, width, step) as part:
            states = {j: State(arithmetic.identity(lanes)) for j in range(0, step, lanes)}
            with arithmetic.adding_by_fma(self.unit.adds_by_fma), function.loop(start, stop) as i:
                k, later = (lists.terms[i + ahead].resize(I64) for ahead in (0, AHEAD))
                for line in prefetched:
                    (panel + (later * width + part + line)).prefetch()
                entry, row = lists.values[i].splat(lanes), panel + (k * width + part)
                for j, state in states.items():
                    pair = entry, (row + j).load(lanes)
                    known = self.summary.bind(*(pair if side == LEFT else pair[::-1]))
                    state.set(arithmetic.absorb(state.get(), known, self.first + k))
            for j, state in states.items():
                sink(part + j, state.get())
