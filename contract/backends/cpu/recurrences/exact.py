"""The forward pass in any semiring, by that semiring's own operations."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from contract.backends.cpu.recurrences.bands import packed_for
from contract.backends.cpu.recurrences.draws import Draws
from contract.backends.cpu.recurrences.forward import Forward
from contract.backends.cpu.recurrences.packed_transition import PackedTransition
from contract.backends.cpu.recurrences.predecessors import (
    PackedPredecessors,
    Predecessors,
    Transposed,
    Weights,
)
from contract.backends.cpu.recurrences.pruned_transition import PrunedTransition
from contract.backends.cpu.recurrences.ranking import RunnersUp
from contract.backends.cpu.recurrences.rescaling import RESCALINGS
from contract.backends.cpu.recurrences.rows import transition_for
from contract.backends.cpu.recurrences.sequences import Frame, Sequences
from contract.backends.cpu.recurrences.trace_back import Best, Row
from contract.backends.cpu.recurrences.transition import RUN_LENGTH, Emit, StepArithmetic
from contract.backends.cpu.recurrences.vectors import Element
from contract.backends.llvm.arithmetic import State
from contract.backends.llvm.builder import BOOL, Function, Value
from contract.backends.llvm.memory import Pointer, load, store
from contract.backends.llvm.operations import apply
from contract.ir.recurrence import TracedRecurrence, Wanted
from semiring.expression import Expression


@dataclass(frozen=True)
class _Converting(Pointer):
    """A pointer whose loads apply a function to what they read."""

    conversion: Expression = ()

    def load(self, lanes: int = 1, qualifier: str = "") -> Value:
        return apply(self.function, self.conversion, [Pointer.load(self, lanes)], lanes)[0]


def build(frame: Frame, wanted: Wanted, traced: TracedRecurrence, prunes: bool) -> Function:
    return _Exact(Sequences(frame), wanted, traced, prunes).build()


class _Exact(Forward):
    def __init__(
        self, data: Sequences, wanted: Wanted, traced: TracedRecurrence, prunes: bool
    ) -> None:
        super().__init__(data, wanted, tuple(part.dtype for part in traced.one))
        self.traced, self.times = traced, StepArithmetic(data, traced.times)
        self.rescaling = RESCALINGS[traced.rescaling](traced, data)
        self.packed = packed_for(data, self.times.zero())
        predecessors: Predecessors
        if self.packed:
            self.transition = PackedTransition(self.packed, traced)
            predecessors = PackedPredecessors(self.packed)
        else:
            self.transition = (PrunedTransition if prunes else transition_for)(data, traced.total)
            transposes = data.frame.transposes and not traced.is_wide
            predecessors = (Transposed if transposes else Predecessors)(data)
        self.predecessors = predecessors
        self.draws = self.best = self.runners_up = None
        if self.wanted is Wanted.SAMPLES:
            self.draws = Draws(predecessors, self.times.product, in_logs=True)
        elif traced.beats:
            self.runners_up = RunnersUp(predecessors, traced)
        elif self.wanted is Wanted.PATHS:
            self.best = Best(predecessors, traced)
        self.bad_matrix = self.function.variable(self.function.constant(False, BOOL))

    def prepare(self) -> None:
        if self.packed:
            self.packed.lay_out()
        with self.function.when(self.data.matrix_stride.equals(0)):
            self.bad_matrix.set(self._check_matrix(self._elements(self.data.transition)))
            self.transition.analyse(self.data.transition)
        self.predecessors.prepare(self.data.transition)

    def begin(self) -> None:
        data, size = self.data, self.size
        is_bad = self.bad_matrix.get() & (data.length > 1)
        for view in data.start, data.final:
            is_bad |= self._has_outside(self._elements(view), size)
        self.is_bad = data.variable(is_bad.splat(self.lanes))
        self.rescaling.begin()
        start, emit = self._elements(data.start), self._emitter(self.function.constant(0))
        self.vectors.each(lambda slot, j: emit(slot, j, load(start, j, self.lanes)))

    def advance(self, t: Value) -> tuple[list[Pointer], Emit]:
        matrix = [x + (t - 1) * self.data.matrix_stride for x in self._weights().transition]
        if self.data.frame.rows == 1:
            with self.function.when(self.data.matrix_stride.differs(0)):
                self.is_bad.set(self.is_bad.get() | self._check_matrix(matrix))
        self.rescaling.advance()
        self._decline_if_wrong()
        return matrix, self._emitter(t)

    def _emitter(self, t: Value) -> Emit:
        rescaling, lanes, steps = self.rescaling, self.lanes, self._weights().steps
        if self.runners_up:
            one = apply(self.function, self.traced.one, [], lanes)
            self.runners_up.note_scale(t, [part.lane(0) for part in rescaling.rescaled(one)])

        def emit(_: Value, column: Value, message: Element) -> None:
            message, at = rescaling.rescaled(message), t * self.size + column
            if self.wanted is Wanted.MESSAGES:
                store(self.extra, at, rescaling.exported(message))
            elif self.wanted is Wanted.RESIDUALS:
                store(self.extra[len(message) : -1], at, [part.like(0) for part in message])
            step = load(steps, at, lanes)
            self.is_bad.set(self._or_outside(self.is_bad.get(), step))
            state = self.times.product(message, step)
            self.keep(t, column, state)
            rescaling.stepped(message, step, state)

        return emit

    def finish(self) -> None:
        data, weights, is_bad = self.data, self._weights(), self.is_bad.get().any()
        total, row = self._total(weights.final), Row(weights, self.history, self.extra, ~is_bad)

        def restored(total: Element) -> Element:
            value = self.rescaling.restored(total, weights.final)
            return [is_bad.select(math.nan, x) if x.dtype.kind == "f" else x for x in value]

        value = restored(total)
        self._decline_if_wrong()
        self._store_value(0, value)
        if self.wanted is Wanted.RESIDUALS:
            self.extra[-1][0] = False
        elif self.draws:
            self.draws.run(row._replace(is_possible=abs(value[0]) < math.inf))
        elif self.runners_up:
            self.runners_up.rank(row, total)
            with self.function.loop(1, data.paths) as rank:
                self._store_value(rank, restored(self.runners_up.score(rank)))
        elif self.best:
            self.best.run(row)

    def _total(self, final: list[Pointer]) -> Element:
        """The sum of the last state times `final`."""
        function, size, arithmetic = self.function, self.size, self.transition.arithmetic
        total, state = State(arithmetic.identity(1)), self.transition.state
        with function.loop(0, size, RUN_LENGTH) as first:
            run = State(arithmetic.identity(1))
            with function.loop(first, size.min(first + RUN_LENGTH)) as k:
                run.set(arithmetic.absorbed(run.get(), load(state, k), load(final, k)))
            total.set(arithmetic.merged(total.get(), run.get()))
        return arithmetic.finished(total.get())

    def finish_empty(self) -> None:
        self._store_value(0, apply(self.function, self.traced.one, [], 1))
        if self.wanted is Wanted.RESIDUALS:
            self.extra[-1][0] = False
        elif self.runners_up:
            with self.function.loop(1, self.data.paths) as rank:
                self._store_value(rank, self.transition.arithmetic.zero())

    def _decline_if_wrong(self) -> None:
        if self.rescaling.declines:
            self.data.decline_if(self.is_bad.get().any() | self.rescaling.is_wrong.get())

    def _weights(self) -> Weights:
        data, elements = self.data, self._elements
        return Weights(elements(data.transition), elements(data.steps), elements(data.final))

    def _elements(self, view: list[Pointer]) -> list[Pointer]:
        """The parts of an argument, which are split as they load if the arithmetic is wide."""
        if not self.traced.is_wide:
            return view
        (x,) = view
        return [_Converting(x.function, x.name, x.dtype, "", (part,)) for part in self.traced.split]

    def _store_value(self, rank: Value | int, value: Element) -> None:
        value = apply(self.function, self.traced.join, value, 1) if self.traced.is_wide else value
        store(self.value, rank, value)

    def _check_matrix(self, matrix: list[Pointer]) -> Value:
        """Take note of new transitions. True if any is outside the semiring, as NaN is."""
        count = self.data.matrix_size
        if self.packed:
            self.packed.read(matrix)
            matrix, count = self.packed.weights, self.packed.count
        self.rescaling.analyse(matrix, count)
        return self._has_outside(matrix, count)

    def _has_outside(self, parts: list[Pointer], count: Value) -> Value:
        function, lanes = self.function, self.lanes
        found = function.variable(function.constant(False, BOOL, lanes))
        with self.vectors.over(count) as i:
            found.set(self._or_outside(found.get(), load(parts, i, lanes)))
        return found.get().any()

    def _or_outside(self, found: Value, element: Element) -> Value:
        flags = apply(self.function, self.traced.is_outside, element, self.lanes)
        return functools.reduce(operator.or_, flags, found)
