"""One step of a recurrence: the state vector times a square matrix.

The sums stay in registers if they fit. If not, they lie in memory, and the matrix streams past them
a few rows at a time. The `paths` benchmark times both forms.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from contract.backends.cpu.recurrences.sequences import Sequences
from contract.backends.cpu.recurrences.vectors import ACCUMULATORS, FIXED_SIZE, Element
from contract.backends.llvm.arithmetic import Arithmetic, Bindings, State
from contract.backends.llvm.builder import Value, splat
from contract.backends.llvm.memory import Pointer, load, store
from contract.ir.tracing import TracedReducer, is_light
from semiring.expression import Expression, inputs_of, walk

Emit = Callable[[Value, Value, Element], None]
"""Takes a slot, its column, and the vector of results that starts there."""

RUN_LENGTH = 32
"""How many terms, or groups of rows, are summed apart, so that a long sum keeps its small terms."""
_ROWS_AT_ONCE = 8
"""How many rows share one load and one store of the sums, where terms are cheap."""
_LATENCY = 4
"""About how many cycles a float addition takes. As many partial sums of a column hide them."""


class StepArithmetic(Arithmetic):
    """A reducer of two factors, which finds its captured values in the current sequence."""

    def __init__(self, data: Sequences, reducer: TracedReducer) -> None:
        super().__init__(data.function, reducer)
        self._data = data

    def absorbed(self, total: Element, a: Element, b: Element, index: Value | int = 0) -> Element:
        """`total` with the term `a * b`."""
        return self.absorb(total, self.ending_in([*a, *b], total), self.function.as_value(index))

    def on_term(self, expression: Expression, a: Element, b: Element) -> Element:
        """A method of the reducer that reads only the term `a * b`."""
        return self.evaluate(expression, self.ending_in([*a, *b], a), a[0].lanes)

    def product(self, a: Element, b: Element) -> Element:
        return self.finished(self.absorbed(self.identity(a[0].lanes), a, b))

    def zero(self, lanes: int = 1) -> Element:
        return self.finished(self.identity(lanes))

    def merged(self, a: Element, b: Element) -> Element:
        return self.merge(a, b, self.ending_in([], a))

    def finished(self, total: Element) -> Element:
        return self.finish(total, self.ending_in([], total))

    def ending_in(self, factors: Element, total: Element) -> Bindings:
        """Bind the last inputs to `factors` and the captured values, in the lanes of `total`."""
        values = splat([*factors, *self._data.captured], total[0].lanes)
        return self.given(dict(enumerate(values, self.arity - len(values))))


def registers_for(reducer: TracedReducer, vectors: int) -> int:
    """The registers that this many vectors of sums take. A costly term needs as many again."""
    return vectors * len(reducer.identity) * (1 if is_light(reducer) else 2)


class Transition:
    """Holds the state of the current row, and emits its product with a matrix."""

    def __init__(self, data: Sequences, reducer: TracedReducer) -> None:
        self.function, self.vectors = data.function, (vectors := data.vectors)
        self.size, self.lanes = vectors.size, vectors.lanes
        self.arithmetic, self._is_light = StepArithmetic(data, reducer), is_light(reducer)
        self._registers = registers_for(reducer, vectors.count)
        dtypes = self.arithmetic.state_dtypes
        self.streams = self._registers > ACCUMULATORS
        self._rounds = reducer.pruning_rule is None and any(dtype.kind == "f" for dtype in dtypes)
        self.data, self._dtypes = data, tuple(dtypes)
        self._elements = tuple(part.dtype for part in reducer.finish)
        self._allocate()

    def _allocate(self) -> None:
        self.sums = self.data.allocate(self._dtypes, self.vectors.padded * (1 + self._rounds))
        self._states = self.data.allocate(self._elements, self.size)

    @property
    def state(self) -> list[Pointer]:
        return self._states

    def analyse(self, matrix: Sequence[Pointer]) -> None:
        """Prepare for a matrix that all the steps of a sequence share."""

    def begin(self, rows: Value) -> None:
        """Start a step of the group's first rows. Each of them calls `multiply` next."""

    def multiply(self, matrix: Sequence[Pointer], emit: Emit) -> None:
        """Pass each vector of the product to `emit`, which may overwrite the state."""
        state = self.state
        if not self.streams:
            self._in_registers(state, matrix, emit)
            return
        function, size, lanes, sums = self.function, self.size, self.lanes, self.sums
        group, arithmetic = _ROWS_AT_ONCE if self._is_light else 1, self.arithmetic
        earlier = [part + self.vectors.padded for part in sums]
        run = function.as_value(RUN_LENGTH * group if self._rounds else size)

        def add_earlier_runs(first: Value, slot: Value) -> None:
            total = load(sums, slot, lanes)
            with function.when(first > 0):
                store(sums, slot, arithmetic.merged(load(earlier, slot, lanes), total))
            store(earlier, slot, load(sums, slot, lanes))

        with function.loop(0, size, run) as first:
            self.vectors.each(lambda slot, _: store(sums, slot, arithmetic.identity(lanes)))
            stop = size.min(first + run)
            with function.loop(first, stop - (group - 1), group) as k:
                self._absorb_rows([k + i for i in range(group)], state, matrix)
            if group > 1:
                with function.loop(stop & -group, stop) as k:
                    self._absorb_rows([k], state, matrix)
            if self._rounds:
                with function.when(size > run):
                    self.vectors.each(lambda slot, _: add_earlier_runs(first, slot))
        self._emit_sums(sums, emit)

    def _absorb_rows(
        self, rows: Sequence[Value], state: Sequence[Pointer], matrix: Sequence[Pointer]
    ) -> None:
        arithmetic, lanes = self.arithmetic, self.lanes
        factors = [self._hoisted(splat(load(state, k), lanes)) for k in rows]
        starts = [[part + k * self.size for part in matrix] for k in rows]

        def absorb(slot: Value, column: Value) -> None:
            before, is_apart = load(self.sums, slot, lanes), self._rounds and len(rows) > 1
            total = arithmetic.identity(lanes) if is_apart else before
            for factor, row in zip(factors, starts):
                bindings = factor | arithmetic.ending_in(load(row, column, lanes), total)
                total = arithmetic.absorb(total, bindings, self.function.constant(0))
            store(self.sums, slot, arithmetic.merged(before, total) if is_apart else total)

        self.vectors.each(absorb)

    def _hoisted(self, factor: Element) -> Bindings:
        """Compute what depends on a term's first factor alone, which LLVM would not hoist."""
        bindings, own = self.arithmetic.given(dict(enumerate(factor))), set(range(len(factor)))
        nodes = tuple(n for n in walk(self.arithmetic.reducer.absorb) if set(inputs_of([n])) <= own)
        self.arithmetic.evaluate(nodes, bindings, self.lanes)
        return bindings

    def _emit_sums(self, sums: Sequence[Pointer], emit: Emit) -> None:
        finished = self.arithmetic.finished
        self.vectors.each(lambda slot, j: emit(slot, j, finished(load(sums, slot, self.lanes))))

    def _in_registers(
        self, state: Sequence[Pointer], matrix: Sequence[Pointer], emit: Emit
    ) -> None:
        function, arithmetic, size, lanes = self.function, self.arithmetic, self.size, self.lanes
        columns = [self.vectors.column(i * lanes) for i in range(self.vectors.count)]
        fixed = self.vectors.fixed_size
        ways = min(_LATENCY, (fixed or FIXED_SIZE) // _LATENCY, ACCUMULATORS // self._registers)
        ways = max(1, ways) if self._is_light else 1
        sums = [[State(arithmetic.identity(lanes)) for _ in columns] for _ in range(ways)]

        def absorb(k: Value | int, totals: list[State]) -> None:
            factor = splat(load(state, k), lanes)
            for column, total in zip(columns, totals):
                entries = load(matrix, column + size * k, lanes)
                total.set(arithmetic.absorbed(total.get(), factor, entries))

        if self._is_light and fixed and fixed <= _LATENCY:
            for row in range(fixed):
                absorb(row, sums[0])
        else:
            looped = size - size % ways
            by_fma = self.data.frame.adds_by_fma and not fixed
            adding = arithmetic.adding_by_fma(by_fma and not arithmetic.reducer.sums_products)
            with adding, function.loop(0, looped, ways) as k:
                for way in range(ways):
                    absorb(k + way, sums[way])
            for way in range(ways - 1):
                with function.when(looped + way < size):
                    absorb(looped + way, sums[way])
        for i, (column, (first, *others)) in enumerate(zip(columns, zip(*sums))):
            total = first.get()
            for other in others:
                total = arithmetic.merged(total, other.get())
            emit(function.constant(i * lanes), column, arithmetic.finished(total))
