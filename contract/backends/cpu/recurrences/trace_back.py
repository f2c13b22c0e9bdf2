"""The trace-back: a walk from a sequence's last state to its first, by any rule of choice.

The forward pass keeps the state of every time, and only the sums on a path are taken apart again.
That costs less than an index for each term.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from contract.backends.cpu.recurrences.predecessors import Column, Predecessors, Weights
from contract.backends.cpu.recurrences.transition import StepArithmetic
from contract.backends.llvm.arithmetic import State
from contract.backends.llvm.builder import BOOL, I32, I64, Value, fold_lanes
from contract.backends.llvm.memory import Pointer, store
from contract.ir.recurrence import TracedRecurrence

_LONG_ARGMAX, _ARGMAX_LANES = 32, 8
"""From this many terms on, an argmax takes this many lanes. Each lane is loaded on its own."""
_WALK_BITS, _SHORTEST_CUT = 2, 128
"""The best path of a sequence with this many steps is traced in `2**_WALK_BITS` stretches."""


class Row(NamedTuple):
    """What the forward pass leaves of a sequence."""

    weights: Weights
    history: Callable[[Value], list[Pointer]]
    """Gives the state at a time."""
    paths: list[Pointer]
    """Where the paths' states go, and for a banded or sparse matrix the entries that they take."""
    is_possible: Value


class TraceBack:
    def __init__(self, predecessors: Predecessors) -> None:
        self.predecessors, self.data = predecessors, predecessors.data
        self.function = predecessors.function

    @contextlib.contextmanager
    def times(self, row: Row) -> Iterator[Value]:
        with self.data.backwards(self.data.length) as t:
            self.predecessors.read(row.weights, t)
            yield t

    def step(
        self, row: Row, path: Value | int, t: Value, choose: Callable[[Column], Value]
    ) -> None:
        """Write a path's state at time `t`, given those after it. An impossible path is all -1.

        `choose` gives the number of a term, or -1 for none.
        """
        data, function, at = self.data, self.function, self.data.time * path + t
        is_last, states = t.equals(data.length - 1), row.paths[0]
        following = states[is_last.select(at, at + 1)]
        following = is_last.select(row.is_possible.resize(I32) - 1, following)

        def take(column: Column) -> None:
            k = choose(column).resize(I64)
            with function.when(k >= 0):
                store(row.paths, at, [column.source(k).resize(I32), column.entry(k).resize(I32)])

        store(row.paths, at, [function.constant(-1, I32)] * len(row.paths))
        with function.when(following >= 0):
            self.predecessors.visit(row.weights, t, following.resize(I64), take)


class Best(TraceBack):
    """Chooses the first of the best predecessors."""

    def __init__(self, predecessors: Predecessors, traced: TracedRecurrence) -> None:
        super().__init__(predecessors)
        assert traced.argmax is not None
        self._argmax, self._minimises = StepArithmetic(self.data, traced.argmax), traced.minimises

    def run(self, row: Row) -> None:
        """Walk several stretches of time in turn, so that their steps overlap in the core.

        Each stretch but the last starts from a guess. Best paths soon merge, so it is then mended
        from its true start, only until it meets the path that the guess gave.
        """
        function, length, states = self.function, self.data.length, row.paths[0]
        is_cut = (length >= _SHORTEST_CUT) & self.predecessors.paths_merge
        bits = is_cut.select(function.constant(_WALK_BITS), 0)
        last_walk = (function.constant(1) << bits) - 1
        stretch = (length + last_walk) >> bits
        with function.loop(1, last_walk + 1) as walk:
            states[length - walk * stretch] = 0
        with function.loop(0, (stretch << bits) + last_walk) as visit:
            done, walk = visit >> bits, visit & last_walk
            mends = done.equals(stretch)  # One step past its end, a walk is in the next stretch.
            time = function.variable(length - 1 - walk * stretch - done)
            with function.repeat(lambda: time.get() >= 0):
                t = time.get()
                before = states[t]
                self.predecessors.read(row.weights, t)
                self.step(row, 0, t, lambda column: self.choose(row.history(t), column))
                time.set((mends & states[t].differs(before)).select(t - 1, -1))

    def choose(self, state: list[Pointer], column: Column) -> Value:
        """The number of the best term, or -1 if all are zero."""
        vectors, function, argmax = column.vectors, self.function, self._argmax
        if column.is_contiguous and argmax.reducer.indexed_term is not None:
            return self._first_equal_to_best(state, column)
        is_long = vectors.count * vectors.lanes >= _LONG_ARGMAX
        lanes = min(vectors.lanes, _ARGMAX_LANES) if is_long else 1
        best, ramp = State(argmax.identity(lanes)), function.constant(range(lanes), I32, lanes)
        with function.loop(0, vectors.size, lanes) as slot:
            # The last vector takes some terms again, which changes no argmax.
            k = slot.min(vectors.size - lanes) if lanes > 1 else slot
            factors = column.factors(state, k, lanes)
            best.set(argmax.absorbed(best.get(), *factors, ramp + k.resize(I32)))
        result = fold_lanes(best.get(), lambda a, b: argmax.merge(a, b, {}))
        return argmax.finished([part.lane(0) for part in result])[-1]

    def _first_equal_to_best(self, state: list[Pointer], column: Column) -> Value:
        """Find the best value first, which takes fewer instructions than carrying an index."""
        vectors, function, argmax = column.vectors, self.function, self._argmax
        (zero, no_index), term = argmax.identity(vectors.lanes), argmax.reducer.indexed_term
        assert term is not None
        best, first = function.variable(zero), function.variable(vectors.size)

        def terms(k: Value) -> Value:
            return argmax.on_term((term,), *column.factors(state, k, vectors.lanes))[0]

        def better(a: Value, b: Value) -> Value:
            return (a < b if self._minimises else a > b).select(a, b)

        def compare(_: Value, k: Value) -> None:
            (state[0] + (k - vectors.size)).prefetch()  # This is the state of the time before.
            ties = terms(k).equals(peak).bits()
            found = k + ties.intrinsic("cttz", function.constant(False, BOOL))
            first.set(ties.differs(0).select(found, vectors.size).min(first.get()))

        vectors.each(lambda _, k: best.set(better(terms(k), best.get())))
        peak = best.get().fold(better)
        vectors.each(compare)
        return argmax.finished([peak.lane(0), first.get().resize(no_index.dtype)])[-1]
