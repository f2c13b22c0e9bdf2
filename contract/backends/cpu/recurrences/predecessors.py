"""The terms that a trace-back chooses among: those into one state, or those that end a sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from contract.backends.cpu.recurrences.incoming import Packed, Term
from contract.backends.cpu.recurrences.sequences import Sequences
from contract.backends.cpu.recurrences.vectors import Element, SizeClass, Vectors
from contract.backends.llvm.builder import Value
from contract.backends.llvm.memory import Pointer, load


class Weights(NamedTuple):
    """The row's arguments, as elements of the arithmetic."""

    transition: list[Pointer]
    steps: list[Pointer]
    final: list[Pointer]


class Column:
    """A term for each state. `vectors` covers the terms."""

    def __init__(self, vectors: Vectors, parts: list[Pointer], stride: Value | None = None) -> None:
        self.vectors, self._parts, self._stride = vectors, parts, stride
        self.is_contiguous = stride is None

    def factors(self, state: list[Pointer], k: Value, lanes: int = 1) -> tuple[Element, Element]:
        """The state's entries and the weights, for the terms from `k` on."""
        if self._stride is None:
            return load(state, k, lanes), load(self._parts, k, lanes)
        each = zip(*(load(self._parts, (k + lane) * self._stride) for lane in range(lanes)))
        return load(state, k, lanes), [k.function.vector(part, lanes) for part in each]

    def source(self, k: Value) -> Value:
        """The state that a term leaves."""
        return k

    def entry(self, k: Value) -> Value:
        """Where a banded or sparse matrix stores a term's weight."""
        return k.like(0)


class _PackedColumn(Column):
    """The terms into state `j` are one lane of those into its vector."""

    def __init__(self, packed: Packed, j: Value) -> None:
        slot, self._packed = j & -packed.lanes, packed
        self._column, self._first = packed.vectors.column(slot), packed.first(slot)
        self._lane, count = j - self._column, packed.first(slot + packed.lanes) - self._first
        self.vectors, self.is_contiguous = Vectors(SizeClass.any_size(1), count), False

    def _term(self, k: Value) -> Term:
        return Term(self._first + k, k, self._column)

    def factors(self, state: list[Pointer], k: Value, lanes: int = 1) -> tuple[Element, Element]:
        at = (self._first + k) * self._packed.lanes + self._lane
        return load(state, self.source(k)), load(self._packed.weights, at)

    def source(self, k: Value) -> Value:
        return self._packed.source(self._term(k), self._lane)

    def entry(self, k: Value) -> Value:
        return self._packed.entry(self._term(k), self._lane)[0]


class Predecessors:
    """Reads a dense matrix in place."""

    paths_merge = True
    """True if the best paths into different states usually share all but their last few steps."""

    def __init__(self, data: Sequences) -> None:
        self.data, self.function, self.widest = data, data.function, data.size

    def prepare(self, transition: list[Pointer]) -> None:
        """Take note of a bundle's transitions."""

    def read(self, weights: Weights, t: Value) -> None:
        """Start on the row's moves out of time `t`."""
        data = self.data
        with self.function.when(data.matrix_stride.differs(0) & (t < data.length - 1)):
            self._read([part + t * data.matrix_stride for part in weights.transition])

    def _read(self, matrix: list[Pointer]) -> None:
        """Take note of the transitions of one step."""

    def visit(self, weights: Weights, t: Value, j: Value, body: Callable[[Column], None]) -> None:
        """Emit `body` for the terms from time `t` into state `j`, or into the end."""
        data, is_last = self.data, t.equals(self.data.length - 1)
        parts = (part + (t * data.matrix_stride + j) for part in weights.transition)
        parts = (part.unless(is_last, end) for part, end in zip(parts, weights.final))
        body(Column(data.vectors, list(parts), is_last.select(1, data.size)))


class Transposed(Predecessors):
    """Copies a dense matrix so that its columns lie together, for many visits to each."""

    def __init__(self, data: Sequences) -> None:
        super().__init__(data)
        self._columns = data.allocate(data.frame.dtypes, data.matrix_size)

    def prepare(self, transition: list[Pointer]) -> None:
        with self.function.when(self.data.matrix_stride.equals(0)):
            self._read(transition)

    def _read(self, matrix: list[Pointer]) -> None:
        self.data.transpose(matrix, self._columns)

    def visit(self, weights: Weights, t: Value, j: Value, body: Callable[[Column], None]) -> None:
        data, is_last = self.data, t.equals(self.data.length - 1)
        pairs = zip(self._columns, weights.final)
        body(Column(data.vectors, [(x + j * data.size).unless(is_last, end) for x, end in pairs]))


class PackedPredecessors(Predecessors):
    paths_merge = False

    def __init__(self, packed: Packed) -> None:
        super().__init__(packed.data)
        self._packed, self.widest = packed, packed.widest.max(packed.size)

    def _read(self, matrix: list[Pointer]) -> None:
        self._packed.read(matrix)

    def visit(self, weights: Weights, t: Value, j: Value, body: Callable[[Column], None]) -> None:
        with self.function.either(t.equals(self.data.length - 1)) as otherwise:
            body(Column(self.data.vectors, weights.final))
            otherwise()
            body(_PackedColumn(self._packed, j))
