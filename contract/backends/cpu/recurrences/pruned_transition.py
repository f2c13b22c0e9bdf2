"""A chain's step that skips the states which are too far behind to win in any column.

The few *top entries* of each column, such as a large diagonal, are multiplied in first. A state's
*promise* is its entry times a bound on the rest of its row of the matrix. The most promising rows
go next. After them only a row whose promise beats the worst result can change anything, so skipping
the others keeps every bit.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from contract.backends.cpu.pruning.bounds import Preference
from contract.backends.cpu.pruning.top_entries import WORD_BITS, bit_masks, set_bits
from contract.backends.cpu.recurrences.sequences import Sequences
from contract.backends.cpu.recurrences.transition import Emit, Transition, registers_for
from contract.backends.cpu.recurrences.vectors import ACCUMULATORS, SizeClass
from contract.backends.llvm.arithmetic import State
from contract.backends.llvm.builder import BOOL, I64, Value
from contract.backends.llvm.memory import Pointer, load, store
from contract.ir.tracing import TracedReducer

_FEWEST_STEPS = 16
"""With fewer steps in a sequence, finding the bounds takes longer than they save."""
_UNCACHED_STATES = 120
"""The matrix of so many states leaves the first-level cache, even if the sums fit in registers."""
_TOPS = 3
"""How many top entries a column has. Gathering one for each column costs as much as eight rows."""
_GROUP = 4
"""How many rows share one load and one store of the sums."""
_REDUCED_VECTORS = 8
"""How many vectors of results share one reduction across lanes, which is slow."""


def pays(reducer: TracedReducer, sizes: SizeClass, size: int, time: int) -> bool:
    streams = registers_for(reducer, sizes.vectors) > ACCUMULATORS
    is_large = streams or size >= _UNCACHED_STATES
    return is_large and reducer.pruning_rule is not None and time >= _FEWEST_STEPS


class PrunedTransition(Transition):
    def __init__(self, data: Sequences, reducer: TracedReducer) -> None:
        super().__init__(data, reducer)
        rule = reducer.pruning_rule
        assert rule is not None
        dtype = rule.term.dtype
        self.order = Preference(rule.minimises, rule.additive, dtype)
        self._integer = np.dtype(f"int{max(32, 8 * dtype.itemsize)}")
        self.offsets, self.bounds, *self.tops = data.allocate((dtype,) * (2 + _TOPS), self.size)
        self.top_rows = data.allocate((self._integer,) * _TOPS, self.size)
        self._words = self.size.round_up(WORD_BITS) // WORD_BITS
        (self.promises,) = data.allocate((dtype,), self._words * WORD_BITS)
        (self._masks,) = data.allocate((I64,), self._words)
        (self.rows,) = data.allocate((I64,), self.size)

    def analyse(self, matrix: Sequence[Pointer]) -> None:
        """Find each column's top entries and offset, then each row's bound."""
        function, order, size, lanes = self.function, self.order, self.size, self.lanes
        with function.loop(0, size) as j:
            for values in *self.tops, self.offsets:
                values[j] = order.worst
            for rows in self.top_rows:
                rows[j] = 0
        with function.loop(0, size) as k, function.loop(0, size, lanes) as slot:
            j = self.vectors.column(slot)
            (entry,) = load(matrix, k * size + j, lanes)
            self._insert(self.vectors.is_new(slot, j).select(entry, order.worst), k, j)
        with function.loop(0, size) as j:
            self.offsets[j] = order.offset(self.offsets[j])
        with function.loop(0, size) as k:
            best = function.variable(function.constant(order.worst, order.dtype, lanes))
            with self.vectors.over(size) as j:
                (entry,) = load(matrix, k * size + j, lanes)
                for row in load(self.top_rows, j, lanes):
                    entry = row.equals(k.resize(self._integer)).select(order.worst, entry)
                shifted = order.shift(entry, (self.offsets + j).load(lanes))
                best.set(order.better(shifted, best.get()))
            self.bounds[k] = order.bound(order.best_lane(best.get()))
        with function.loop(size, self._words * WORD_BITS) as k:
            self.promises[k] = order.worst

    def _insert(self, entry: Value, k: Value, j: Value) -> None:
        """Sort a vector of row `k` into the top entries. `offsets` keeps the best of the others."""
        order, lanes = self.order, self.lanes
        others, row = self.offsets + j, k.resize(self._integer).splat(lanes)
        for values, rows in zip(self.tops, self.top_rows):
            old, old_row = (values + j).reload(lanes), (rows + j).reload(lanes)
            wins = order.beats(entry, old)
            store([values, rows], j, [wins.select(entry, old), wins.select(row, old_row)])
            entry, row = wins.select(old, entry), wins.select(old_row, row)
        others.store(order.better(entry, others.reload(lanes)))

    def multiply(self, matrix: Sequence[Pointer], emit: Emit) -> None:
        """Take each lane's leading row, then the rows as good as a leader, and then the rest.

        Each round raises the threshold, which leaves fewer rows for the next.
        """
        function, order, state = self.function, self.order, self.state
        level, count = function.variable(self._begin(state)), function.variable(self.lanes)
        is_unfinished = function.variable(function.constant(True, BOOL))
        with function.repeat(lambda: is_unfinished.get() | (count.get() > 0)):
            with function.loop(0, count.get(), _GROUP) as first:
                # The last group is filled up with its last row. Taking it twice changes nothing.
                rows = [self.rows[(first + i).min(count.get() - 1)] for i in range(_GROUP)]
                self._absorb_rows(rows, state, matrix)
                for k in rows:
                    self.promises[k] = order.worst
            count.set(0)
            with function.when(is_unfinished.get()):
                threshold = self._threshold()
                count.set(self._list_rows(order.better(level.get(), threshold)))
                is_unfinished.set(order.beats(level.get(), threshold))
                level.set(order.worst)
        self._emit_sums(self.sums, emit)

    def _begin(self, state: Sequence[Pointer]) -> Value:
        """Start the sums with the top entries, and list the leaders. Give their worst promise."""
        function, order, lanes = self.function, self.order, self.lanes
        absorbed, zero = self.arithmetic.absorbed, self.arithmetic.identity(lanes)
        leader = State([*zero, function.constant(0, self._integer, lanes)])

        def begin(slot: Value, j: Value) -> None:
            total = zero
            for values, rows in zip(self.tops, self.top_rows):
                sources = [state[0][(rows + j)[lane].resize(I64)] for lane in range(lanes)]
                total = absorbed(total, [function.vector(sources, lanes)], load([values], j, lanes))
            store(self.sums, slot, total)
            (promise,) = absorbed(zero, load(state, j, lanes), load([self.bounds], j, lanes))
            (self.promises + j).store(promise)
            best, where = leader.get()
            where = order.beats(promise, best).select(j.resize(self._integer), where)
            leader.set([order.better(promise, best), where])

        self.vectors.each(begin)
        promises, starts = leader.get()
        self.rows.store(starts.resize(I64) + self.vectors.ramp.resize(I64))
        return promises.fold(order.worse).lane(0)

    def _list_rows(self, limit: Value) -> Value:
        """List the rows whose promises beat `limit`, and count them."""
        function, lanes, count = self.function, self.lanes, self.function.variable(0)
        with function.loop(0, self._words) as i:
            word = self.promises + i * WORD_BITS
            promises = [(word + k).load(lanes) for k in range(0, WORD_BITS, lanes)]
            (self._masks[i],) = bit_masks([self.order.beats(x, limit) for x in promises])
        with set_bits(self._masks, self._words) as k:
            self.rows[count.get()] = k
            count.set(count.get() + 1)
        return count.get()

    def _threshold(self) -> Value:
        """What a row's promise must beat for the row to better any of the sums."""
        function, vectors, order, lanes = self.function, self.vectors, self.order, self.lanes
        (sums,), last = self.sums, vectors.padded - lanes

        def of_group(first: Value) -> Value:
            slots = [(first + i * lanes).min(last) for i in range(_REDUCED_VECTORS)]
            offsets = [(self.offsets + vectors.column(slot)).load(lanes) for slot in slots]
            return order.threshold([(sums + slot).load(lanes) for slot in slots], offsets)

        worst = function.variable(of_group(function.constant(0)))
        with function.loop(_REDUCED_VECTORS * lanes, self.size, _REDUCED_VECTORS * lanes) as first:
            worst.set(order.worse(of_group(first), worst.get()))
        return worst.get()
