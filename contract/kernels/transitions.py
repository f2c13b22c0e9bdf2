"""One step of a chain: a state vector times a square matrix, whose size the code is made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from contract.kernels.arithmetic import Arithmetic, Known, State, is_light
from contract.kernels.builder import Function, Value
from contract.kernels.formulas import splat
from contract.kernels.memory import Pointer, load, store
from contract.reducers.base import Traced

Emit = Callable[[Value, list[Value]], None]
"""Takes a column, and the vector of results that starts there."""

ROWS_AT_ONCE = 8
_IN_REGISTERS = 9
_UNROLLED = 3


class Vectors:
    """The vectors that cover `size` entries. The last moves back from the edge, and overlaps."""

    def __init__(self, function: Function, size: int, lanes: int) -> None:
        self.function, self.size, self.lanes = function, size, lanes
        self.count = -(-size // lanes)

    def column(self, slot: Value | int) -> Value:
        """Where a vector starts, from where it would if none overlapped."""
        return self.function.value(slot).min(self.size - self.lanes)

    def each(self, body: Callable[[Value, Value], None]) -> None:
        """Emit `body(slot, column)` for every vector."""
        if self.count <= _UNROLLED:
            for slot in range(0, self.size, self.lanes):
                body(self.function.constant(slot), self.column(slot))
            return
        with self.function.loop(0, self.count * self.lanes, self.lanes) as at:
            body(at, at if self.size % self.lanes == 0 else self.column(at))


class Transition:
    """Sums stay in registers if they fit. If not, the matrix streams by a few rows at a time."""

    def __init__(self, vectors: Vectors, reducer: Traced) -> None:
        self.vectors, self.function = vectors, vectors.function
        self.arithmetic, self._is_light = Arithmetic(self.function, reducer), is_light(reducer)
        dtypes = self.arithmetic.state_dtypes
        self._held = vectors.count * len(dtypes) * (1 if self._is_light else 2)
        self.streams = self._held > _IN_REGISTERS
        self.arrays = [(dtype, vectors.count * vectors.lanes) for dtype in dtypes]
        self.sums: Sequence[Pointer] = ()
        """Memory for `arrays`, which the caller provides."""

    def run(
        self, state: Sequence[Pointer], matrix: Sequence[Pointer], captured: list[Value], emit: Emit
    ) -> None:
        """`emit` may overwrite the state."""
        function, size, lanes = self.function, self.vectors.size, self.vectors.lanes
        if not self.streams:
            self._in_registers(state, matrix, captured, emit)
            return
        self.vectors.each(lambda slot, _: store(self.sums, slot, self.arithmetic.identity(lanes)))
        group = ROWS_AT_ONCE if self._is_light else 1
        with function.loop(0, size - size % group, group) as k:
            self.absorb_rows([k + i for i in range(group)], state, matrix, captured)
        if size % group:
            rest = [function.constant(k) for k in range(size - size % group, size)]
            self.absorb_rows(rest, state, matrix, captured)
        self.emit_sums(captured, emit)

    def absorb_rows(
        self,
        rows: Sequence[Value],
        state: Sequence[Pointer],
        matrix: Sequence[Pointer],
        captured: list[Value],
    ) -> None:
        size, lanes = self.vectors.size, self.vectors.lanes
        factors = [splat(load(state, k), lanes) for k in rows]
        starts = [[part + k * size for part in matrix] for k in rows]

        def absorb(slot: Value, column: Value) -> None:
            total = load(self.sums, slot, lanes)
            for factor, row in zip(factors, starts):
                total = absorbed(self.arithmetic, total, factor, load(row, column, lanes), captured)
            store(self.sums, slot, total)

        self.vectors.each(absorb)

    def emit_sums(self, captured: list[Value], emit: Emit) -> None:
        def finish(slot: Value, column: Value) -> None:
            total = load(self.sums, slot, self.vectors.lanes)
            emit(column, finished(self.arithmetic, total, captured))

        self.vectors.each(finish)

    def _in_registers(
        self, state: Sequence[Pointer], matrix: Sequence[Pointer], captured: list[Value], emit: Emit
    ) -> None:
        function, arithmetic = self.function, self.arithmetic
        size, lanes = self.vectors.size, self.vectors.lanes
        columns = [self.vectors.column(slot) for slot in range(0, size, lanes)]
        # Several partial sums of each column hide the latency of adding to one.
        ways = max(1, min(4, size // 4, _IN_REGISTERS // self._held)) if self._is_light else 1
        sums = [[State(arithmetic.identity(lanes)) for _ in columns] for _ in range(ways)]

        def absorb(k: Value | int, totals: list[State]) -> None:
            factor = splat(load(state, k), lanes)
            for column, total in zip(columns, totals):
                entries = load(matrix, column + k * size, lanes)
                total.set(absorbed(arithmetic, total.get(), factor, entries, captured))

        looped = 0 if self._is_light and size <= 4 else size - size % ways
        with function.loop(0, looped, ways) as k:
            for way in range(ways):
                absorb(k + way, sums[way])
        for rest in range(looped, size):
            absorb(rest, sums[rest % ways])
        known = _closed_over(arithmetic, captured, lanes)
        for column, (first, *others) in zip(columns, zip(*sums)):
            total = first.get()
            for other in others:
                total = arithmetic.merge(total, other.get(), known)
            emit(column, arithmetic.finish(total, known))


def absorbed(
    arithmetic: Arithmetic,
    total: list[Value],
    a: list[Value],
    b: list[Value],
    captured: list[Value],
    index: Value | int = 0,
) -> list[Value]:
    """`total` with the term `a * b`."""
    known = arithmetic.given(dict(enumerate(splat([*a, *b, *captured], total[0].lanes))))
    return arithmetic.absorb(total, known, arithmetic.function.value(index))


def finished(arithmetic: Arithmetic, total: list[Value], captured: list[Value]) -> list[Value]:
    return arithmetic.finish(total, _closed_over(arithmetic, captured, total[0].lanes))


def _closed_over(arithmetic: Arithmetic, captured: list[Value], lanes: int) -> Known:
    first = arithmetic.arity - len(captured)
    return arithmetic.given(dict(enumerate(splat(captured, lanes), first)))
