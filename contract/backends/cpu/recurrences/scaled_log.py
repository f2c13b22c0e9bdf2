"""The scaled forward algorithm: a log chain with one matrix, as ordinary sums of exponentials.

No exp or log then lies between one state and the next. As in a log product, each finite entry is
raised to a floor. So a sum of 0 proves that no term was finite, and a sum far enough above the
floor proves that raising did not show. Any other sum declines the task, for the exact kernel.

A chain of expectations takes the same steps on dual numbers.
"""

from __future__ import annotations

import math

import numpy as np

from contract.backends.cpu.recurrences import dual
from contract.backends.cpu.recurrences.bands import Diagonals
from contract.backends.cpu.recurrences.draws import Draws
from contract.backends.cpu.recurrences.forward import Forward
from contract.backends.cpu.recurrences.predecessors import Transposed, Weights
from contract.backends.cpu.recurrences.rescaling import F64, biased_exponent, inverse_power
from contract.backends.cpu.recurrences.rows import transition_for
from contract.backends.cpu.recurrences.sequences import Frame, Search, Sequences
from contract.backends.cpu.recurrences.trace_back import Row
from contract.backends.cpu.recurrences.transition import Emit
from contract.backends.cpu.recurrences.vectors import Element
from contract.backends.llvm.arithmetic import State
from contract.backends.llvm.builder import BOOL, I64, Function, Value
from contract.backends.llvm.memory import Pointer, load, store
from contract.ir.recurrence import Wanted, traced_sum

_SUM_BITS = 26
"""The doublings that are left between the largest product and overflow, for the sum over states."""


def build(frame: Frame, wanted: Wanted, narrow: Search | None) -> Function:
    """The kernel leaves a matrix to the next one if it finds the band `narrow`."""
    return _ScaledLog(Sequences(frame), wanted, narrow).build()


class Exponentials:
    """Entries lie between `floor` and 2**`top`, so products neither underflow nor overflow."""

    def __init__(self, data: Sequences) -> None:
        self.data, info = data, np.finfo(data.frame.dtypes[0])
        self.top, self.floor = (info.maxexp - _SUM_BITS) // 2, 2.0 ** (info.minexp // 2 + 1)
        self.matrix = data.allocate(data.frame.dtypes, data.size * data.size)
        self.peaks = data.allocate(data.frame.dtypes, data.size)
        """The log of the factor that each column of the matrix lacks."""
        self._is_right = data.function.variable(data.function.constant(True, BOOL, data.lanes))

    def require(self, condition: Value) -> None:
        self._is_right.set(self._is_right.get() & condition)

    def decline_if_wrong(self) -> None:
        self.data.decline_if((~self._is_right.get()).any())

    def raised(self, factor: Element, x: Element, peak: Value) -> Element:
        """`factor * exp(x - peak)`, raised to the floor unless it is 0 in exact arithmetic."""
        self.require(x[0] < math.inf)
        value, *tangent = dual.times(dual.exp(x, peak), factor)
        is_alive = (x[0] > -math.inf) & (factor[0] > 0.0)
        return dual.where(is_alive, [value.max(self.floor), *tangent])

    def unraised(self, x: Element) -> Element:
        """`x`, or 0 where it was raised, since such an entry stands for any smaller one."""
        return dual.where(x[0] > self.floor, x)

    def exponentiate(self, *, raises: bool) -> None:
        """Fill the matrix from the bundle's transitions."""
        data, (peaks, *tangents) = self.data, self.peaks
        function, size, lanes, source = data.function, data.size, data.lanes, data.transition
        with function.loop(0, size) as j:
            peaks[j] = -math.inf
            for tangent in tangents:
                tangent[j] = 0
        with function.loop(0, size) as k, data.vectors.over(size) as j:
            x, peak = load(source[:1], k * size + j, lanes), (peaks + j).load(lanes)
            (peaks + j).store(x[0].max(peak))
        with function.loop(0, size) as k, data.vectors.over(size) as j:
            x, peak = load(source, k * size + j, lanes), (peaks + j).load(lanes)
            entry = self.raised(dual.constant(peak.like(2.0**self.top), len(x)), x, peak)
            store(self.matrix, k * size + j, entry if raises else self.unraised(entry))


class _ScaledLog(Forward):
    """A row's true state is the stored one, times the exponential of `offset` and 2**`exponent`."""

    def __init__(self, data: Sequences, wanted: Wanted, narrow: Search | None) -> None:
        super().__init__(data, wanted, data.frame.dtypes)
        function, dtypes, size = self.function, data.frame.dtypes, self.size
        self.dtype, self.parts, self.scaled = dtypes[0], len(dtypes), Exponentials(data)
        self.size_bits = size.like(64) - size.intrinsic("ctlz", function.constant(False, BOOL))
        most_terms = (size.like(1) << self.size_bits).cast("sitofp", self.dtype)
        self.accurate = most_terms * (self.scaled.floor * 2.0 ** (np.finfo(self.dtype).nmant + 1))
        """The least sum of a state's entries in which the floors do not show."""
        self.nothing = function.constant(0, self.dtype, self.lanes)
        self.transition = transition_for(data, traced_sum(dtypes))
        self.draws = None
        if self.wanted is Wanted.SAMPLES:
            self.draws = Draws(Transposed(data), self._term, in_logs=False)
        self.diagonals = Diagonals(data, narrow) if narrow else None
        self.ones, self.logs = data.allocate(dtypes, size), data.allocate(dtypes, size)

    def prepare(self) -> None:
        if self.diagonals:
            self.data.decline_if(self.diagonals.are_few())
        self.scaled.exponentiate(raises=True)
        self.transition.analyse(self.scaled.matrix)
        self.vectors.each(lambda _, j: store(self.ones, j, [self.nothing] * self.parts))
        if self.draws:
            self.draws.predecessors.prepare(self.scaled.matrix)

    def begin(self) -> None:
        variable, top = self.data.variable, self.scaled.top
        self.offset = [variable(self.function.constant(0, F64)) for _ in range(self.parts)]
        self.exponent, self.peak = variable(-top), variable(self.nothing)
        self.moments = [variable(self.nothing) for _ in range(2 * (self.parts - 1))]
        """The sums of a dual state's two parts, in each lane."""
        emit = self._emitter(self.function.constant(0), self.data.start, None)
        first = dual.constant(self.nothing.like(2.0**top), self.parts)
        self.vectors.each(lambda slot, column: emit(slot, column, first))

    def advance(self, t: Value) -> tuple[list[Pointer], Emit]:
        scaled = self.scaled
        scaled.decline_if_wrong()
        greatest = self.peak.get().max(scaled.floor).fold(Value.max)
        factor, power = _reciprocal(greatest, self.size_bits + 1)
        self.exponent.set(self.exponent.get() + power - scaled.top)
        scale = [factor]
        if self.moments:
            # The state's own mean is taken out, so that the tangents stay small.
            mass, moment = (x.get().fold(Value.__add__) for x in self.moments)
            mean = moment / mass.max(scaled.floor)
            self.offset[1].set(self.offset[1].get() + mean.lane(0).cast("fpext", F64))
            scale.append(factor * mean * -1.0)
        return scaled.matrix, self._emitter(t, scaled.peaks, scale)

    def _emitter(self, t: Value, levels: list[Pointer], scale: Element | None) -> Emit:
        """What makes the state at time `t`, from sums that lack a factor of exp(`levels`)."""
        function, data, scaled, lanes = self.function, self.data, self.scaled, self.lanes
        is_last = t.equals(data.length - 1)
        ending = [one.unless(is_last, end) for one, end in zip(self.ones, data.final)]
        best = function.variable(self.nothing.like(-math.inf))

        def add_logs(_: Value, column: Value) -> None:
            x = dual.plus(
                load(data.steps, t * self.size + column, lanes), load(levels, column, lanes)
            )
            x = dual.plus(x, load(ending, column, lanes))
            store(self.logs, column, x)
            best.set(x[0].max(best.get()))

        self.vectors.each(add_logs)
        shift = best.get().fold(Value.max)
        self.offset[0].set(self.offset[0].get() + shift.lane(0).cast("fpext", F64))
        peak, moments = function.variable(self.nothing), State([self.nothing] * len(self.moments))

        def emit(_: Value, column: Value, sums: Element) -> None:
            if self.wanted is Wanted.RESIDUALS:
                store(self.extra[self.parts : -1], t * self.size + column, sums)
            if scale is not None:
                is_accurate = sums[0] >= self.accurate * 2.0 ** (scaled.top + 1)
                scaled.require(is_accurate | sums[0].equals(0.0))
                sums = dual.times(sums, scale)
            state = scaled.raised(sums, load(self.logs, column, lanes), shift)
            self.keep(t, column, state)
            peak.set(state[0].max(peak.get()))
            moments.set(dual.plus(moments.get(), state))
            for variable, value in zip([self.peak, *self.moments], [peak.get(), *moments.get()]):
                variable.set(value)

        return emit

    def finish(self) -> None:
        function, data, scaled = self.function, self.data, self.scaled
        sums = State([function.constant(0, F64)] * self.parts)
        with function.loop(0, self.size) as k:
            entry = dual.converted(load(self.transition.state, k), F64)
            sums.set(dual.plus(sums.get(), entry))
        total = sums.get()
        scaled.require((total[0] >= self.accurate.cast("fpext", F64)) | total[0].equals(0.0))
        # The total's own exponent goes with the others, so that nothing large cancels in float.
        scale, power = _reciprocal(total[0].max(scaled.floor), 0)
        doublings = (self.exponent.get() + power).cast("sitofp", F64)
        value, *mean = dual.log(dual.scaled(total, scale))
        value = value + doublings * math.log(2) + self.offset[0].get()
        mean = dual.plus(mean, [x.get() for x in self.offset[1:]])
        for x in mean:
            scaled.require(abs(x) < math.inf)
        scaled.decline_if_wrong()
        value = value.cast("fptrunc", self.dtype)
        is_finite = abs(value) < math.inf
        mean = dual.where(is_finite, dual.converted(mean, self.dtype))
        store(self.value, 0, [value, *mean])
        if self.wanted is Wanted.RESIDUALS:
            self.extra[-1][0] = True
        elif self.draws:
            # The last state has `final` in it already.
            self.vectors.each(lambda _, j: store(self.logs, j, [self.nothing.like(1)]))
            weights = Weights(scaled.matrix, data.steps, self.logs)
            self.draws.run(Row(weights, self.history, self.extra, is_finite))

    def finish_empty(self) -> None:
        store(self.value, 0, [self.nothing.lane(0)] * self.parts)
        if self.wanted is Wanted.RESIDUALS:
            self.extra[-1][0] = True

    def _term(self, state: Element, weight: Element) -> Element:
        return dual.times(self.scaled.unraised(state), self.scaled.unraised(weight))


def _reciprocal(x: Value, margin: Value | int) -> tuple[Value, Value]:
    """2**-n and n, where 2**(n - margin) is the greatest power of two within `x`."""
    bias, biased = int(np.finfo(x.dtype).maxexp) - 1, biased_exponent(x)
    n = biased + (x.function.as_value(margin) - bias).resize(biased.dtype)
    return inverse_power(n, x.dtype), n.lane(0).resize(I64)
