"""The chain nest: the loop over time, for any semiring. A task is some whole sequences.

The views are the parts of the start, of the transitions and of the steps, the lengths, the
captured values, the parts of the value, and the path or the messages if those are wanted.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from contract.kernels.arithmetic import Arithmetic, State
from contract.kernels.builder import BOOL, I32, I64, Function, Value, fold_lanes
from contract.kernels.formulas import apply, views
from contract.kernels.memory import Heap, Pointer, load, store
from contract.kernels.runtime import DONE, OUT_OF_MEMORY
from contract.kernels.shortlist import Shortlist
from contract.kernels.transitions import Transition, Vectors, absorbed, finished
from contract.reducers.base import Traced
from semiring.algebra import Dtypes
from semiring.expression import Expression

F64 = np.dtype("float64")


class Wanted(enum.Enum):
    """What a chain gives beside its value."""

    VALUE = "value"
    PATH = "path"
    MESSAGES = "messages"
    """At each time the state before that time's step, up to a common factor; 0 past the end."""


class Rules(NamedTuple):
    """A semiring's arithmetic. None of it tracks NaN, for which the inputs are searched."""

    total: Traced
    times: Traced
    pick: Traced | None
    """The best term with its index, where a path is wanted."""
    one: Expression
    is_outside: Expression
    captured: Dtypes
    rescales: int
    """1 to keep the state's greatest entry near 0, -1 to keep its least there, or 0."""


def describe(shapes: Sequence[tuple[int, ...]], parts: int, items: int, share: int) -> list[int]:
    """The words, from the shapes of the arguments."""
    strides = [math.prod(shape[1:]) * (shape[0] > 1) for shape in shapes]
    (_, moves, size, _), (_, time, _) = shapes[parts], shapes[2 * parts]
    return [items, share, time, size * size * (moves > 1), *strides]


class Sequences:
    """A task's arguments and results, in generated code."""

    def __init__(self, dtypes: Dtypes, captured: Dtypes, size: int, wanted: Wanted) -> None:
        self.function = Function("kernel", 3)
        addresses, words, task = self.function.args
        extra = {Wanted.VALUE: (), Wanted.PATH: (I32,), Wanted.MESSAGES: dtypes}[wanted]
        groups = views(addresses, dtypes, dtypes, dtypes, (I32,), captured, dtypes, extra)
        self._arguments, (self.value, self._extra) = groups[:5], groups[5:]
        items, share, self.time, self.move = (Pointer.to(words)[i] for i in range(4))
        self._strides = Pointer.to(words) + 4
        self.first, self.last = task * share, items.min(task * share + share)
        self._dtypes, self._width = dtypes, size if wanted is Wanted.MESSAGES else 1

    def select(self, item: Value) -> None:
        strides = (self._strides[i] for i in range(sum(map(len, self._arguments))))
        self.start, self.transition, self.steps, (length,), captured = (
            [part + item * next(strides) for part in group] for group in self._arguments
        )
        self.length, self.captured = length[0].resize(I64), load(captured, 0)
        self.extra = [part + item * self.time * self._width for part in self._extra]
        self.is_new = item.equals(self.first) | self._strides[len(self._dtypes)].differs(0)
        """Whether the transitions differ from those of the item before."""

    def fill_extra(self, time: Value, number: int) -> None:
        """Write `number` into the path or the messages from this time on."""
        for part in self.extra:
            with self.function.loop(time * self._width, self.time * self._width) as i:
                part[i] = number


def build(rules: Rules, size: int, lanes: int, wanted: Wanted, prunes: bool) -> Function:
    return _Chain(rules, size, lanes, wanted, prunes).function


class _Chain:
    def __init__(self, rules: Rules, size: int, lanes: int, wanted: Wanted, prunes: bool) -> None:
        self.rules, self.size, self.lanes, self.wanted = rules, size, lanes, wanted
        dtypes = tuple(part.dtype for part in rules.one)
        self.data = data = Sequences(dtypes, rules.captured, size, wanted)
        self.function = function = data.function
        self.vectors = Vectors(function, size, lanes)
        self.transition = Transition(self.vectors, rules.total)
        self.times = Arithmetic(function, rules.times)
        # A path is found afterwards from the states, which costs less than an index for each term.
        self.pitch = size if wanted is Wanted.PATH else 0
        arrays: list[Any] = [(dtype, data.time * self.pitch + size) for dtype in dtypes]
        prunes = prunes and self.transition.streams and rules.total.contest is not None
        self.shortlist = shortlist = Shortlist(self.transition) if prunes else None
        arrays += self.transition.arrays
        heap = Heap(function, arrays + (shortlist.arrays if shortlist else []), OUT_OF_MEMORY)
        self.states = heap.arrays[: len(dtypes)]
        self.transition.sums = heap.arrays[len(dtypes) : len(arrays)]
        if shortlist:
            shortlist.use(heap.arrays[len(arrays) :])
        self.bad_matrix = function.variable(function.constant(False, BOOL))
        with function.loop(data.first, data.last) as item:
            data.select(item)
            with function.when(data.is_new & data.move.equals(0)):
                self.bad_matrix.set(self._has_outside(data.transition, size * size))
                if shortlist:
                    shortlist.survey(data.transition[0])
            with function.either(data.length.equals(0)) as otherwise:
                store(data.value, item, apply(function, rules.one, [], 1))
                otherwise()
                self._sequence(item)
            data.fill_extra(data.length, -1 if wanted is Wanted.PATH else 0)
        heap.leave(DONE)

    def _sequence(self, item: Value) -> None:
        function, data, size, lanes = self.function, self.data, self.size, self.lanes
        rescales, dtype = self.rules.rescales, self.states[0].dtype
        is_bad = function.variable(self.bad_matrix.get() & (data.length > 1))
        is_bad.set(is_bad.get() | self._has_outside(data.start, size))
        is_bad.set(is_bad.get() | self._has_outside(data.steps, data.length * size))
        if rescales:
            better = Value.max if rescales > 0 else Value.min
            nothing = function.constant(-rescales * math.inf, dtype, lanes)
            peak, shift = function.variable(nothing), function.variable(nothing.like(0.0))
            offset = function.variable(function.constant(0, F64))

        def emit(t: Value, column: Value, message: list[Value]) -> None:
            # The shift is the peak of the state before, so the step need not wait for it.
            message = [message[0] - shift.get()] if rescales else message
            if self.wanted is Wanted.MESSAGES:
                store(data.extra, t * size + column, message)
            step = load(data.steps, t * size + column, lanes)
            state = absorbed(self.times, self.times.identity(lanes), message, step, data.captured)
            state = finished(self.times, state, data.captured)
            store(self.states, t * self.pitch + column, state)
            if rescales:
                peak.set(better(state[0], peak.get()))

        zero = function.constant(0)
        self.vectors.each(lambda _, column: emit(zero, column, load(data.start, column, lanes)))
        with function.loop(1, data.length) as t:
            if rescales:
                best = peak.get().fold(better)
                shift.set((best.intrinsic("fabs") < math.inf).select(best, 0.0))
                offset.set(offset.get() + shift.get().lane(0).cast("fpext", F64))
                peak.set(nothing)
            matrix = self._matrix(t)
            with function.when(data.move.differs(0)):
                is_bad.set(is_bad.get() | self._has_outside(matrix, size * size))
            if self.shortlist:
                self.shortlist.run(self._state(t - 1), matrix, functools.partial(emit, t))
            else:
                self.transition.run(
                    self._state(t - 1), matrix, data.captured, functools.partial(emit, t)
                )

        one = apply(function, self.rules.one, [], 1)
        value = self._sum(self.transition.arithmetic, data.length - 1, lambda _: one)
        if rescales:
            value = [(value[0].cast("fpext", F64) + offset.get()).cast("fptrunc", dtype)]
        value = [is_bad.get().select(math.nan, x) if x.dtype.kind == "f" else x for x in value]
        store(data.value, item, value)
        if self.rules.pick is not None:
            self._trace_back(Arithmetic(function, self.rules.pick), one, is_bad.get())

    def _trace_back(self, pick: Arithmetic, one: list[Value], is_bad: Value) -> None:
        function, data, (path,) = self.function, self.data, self.data.extra
        last = self._sum(pick, data.length - 1, lambda _: one)[1].resize(I64)
        current = function.variable(is_bad.select(-1, last))
        with function.loop(0, data.length) as done:
            t, j = data.length - 1 - done, current.get()
            path[t] = j.resize(I32)
            with function.when((t > 0) & (j >= 0)):
                column = [part + j for part in self._matrix(t)]
                current.set(
                    self._sum(pick, t - 1, lambda k: load(column, k * self.size))[1].resize(I64)
                )

    def _sum(
        self, arithmetic: Arithmetic, t: Value, factor: Callable[[Value], list[Value]]
    ) -> list[Value]:
        """The sum over k of entry k of the state at time `t`, times `factor(k)`."""
        function, size, state, captured = (
            self.function,
            self.size,
            self._state(t),
            self.data.captured,
        )
        # Lanes pay only in a long sum, and may overlap only where the sum selects.
        lanes = min(self.lanes, 8) if arithmetic.reducer is self.rules.pick and size >= 32 else 1
        total, ramp = State(arithmetic.identity(lanes)), function.constant(range(lanes), I32, lanes)
        with function.loop(0, size, lanes) as slot:
            k = slot.min(size - lanes)
            parts = zip(*(factor(k + lane) for lane in range(lanes)))
            factors, index = [function.vector(part, lanes) for part in parts], ramp + k.resize(I32)
            total.set(
                absorbed(arithmetic, total.get(), load(state, k, lanes), factors, captured, index)
            )
        result = fold_lanes(total.get(), lambda a, b: arithmetic.merge(a, b, {}))
        return finished(arithmetic, [part.lane(0) for part in result], captured)

    def _state(self, t: Value) -> list[Pointer]:
        return [part + t * self.pitch for part in self.states]

    def _matrix(self, t: Value) -> list[Pointer]:
        """The transitions into time `t`."""
        return [part + (t - 1) * self.data.move for part in self.data.transition]

    def _has_outside(self, parts: list[Pointer], count: Value | int) -> Value:
        function, lanes = self.function, self.lanes
        found = function.variable(function.constant(False, BOOL, lanes))
        with function.loop(0, count, lanes) as i:
            entries = load(parts, i.min(count - lanes), lanes)
            flags = apply(function, self.rules.is_outside, entries, lanes)
            found.set(functools.reduce(operator.or_, flags, found.get()))
        return found.get().any()
