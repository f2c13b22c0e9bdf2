"""Transitions that lie on some diagonals: given so, or found so in a dense matrix.

A term is a piece of one diagonal, so its sources lie side by side. Diagonals are taken from the
highest down, which puts the sources of a state in order.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence

from contract.backends.cpu.recurrences.incoming import DenseMatrix, EdgeList, Packed, Term, add_to
from contract.backends.cpu.recurrences.sequences import Frame, Search, Sequences
from contract.backends.cpu.recurrences.vectors import Element
from contract.backends.cpu.runtime.launch import SKIPS_NEXT
from contract.backends.llvm.builder import BOOL, I32, I64, Function, Value
from contract.backends.llvm.memory import Pointer, load
from contract.ir.recurrence import Storage


def packed_for(data: Sequences, zero: Element) -> Packed | None:
    """The form in which this kernel packs its transitions, or None if it reads them in place."""
    if data.frame.search:
        return _FoundBand(data, zero, data.frame.search)
    kinds = {Storage.BANDED: _GivenBand, Storage.SPARSE: EdgeList}
    return kinds[data.frame.storage](data, zero) if data.frame.storage in kinds else None


def incoming_for(data: Sequences, zero: Element) -> Packed | DenseMatrix:
    return packed_for(data, zero) or DenseMatrix(data)


def build_probe(frame: Frame) -> Function:
    """A kernel that computes nothing, and skips the band's kernel where that would decline."""
    assert frame.search is not None
    data = Sequences(frame)
    diagonals = Diagonals(data, frame.search)
    with data.bundles():
        data.decline_if(diagonals.are_few(at_a_glance=True))
        data.leave(SKIPS_NEXT)
    return data.function


class Diagonals:
    """Finds the diagonals on which a dense matrix has entries other than zero."""

    def __init__(self, data: Sequences, search: Search) -> None:
        self.data, self.function, self._search = data, data.function, search
        (self._is_used,) = data.allocate((BOOL,), data.size * 2)
        (self.offsets,) = data.allocate((I32,), data.size * 2)
        self.count = self.function.variable(0)
        self.most_entries = data.size * data.size * search.percent // 100

    def are_few(self, *, at_a_glance: bool = False) -> Value:
        """Fill `offsets` from the bundle's matrix. True if they hold few enough entries.

        `at_a_glance` reads only the first and the last row, so it may be true of a full matrix.
        """
        function, size = self.function, self.data.size
        with function.loop(0, size * 2) as at:
            self._is_used[at] = False
        # The first and the last row meet every diagonal, so they soon dismiss a full matrix.
        are_few = function.variable(function.constant(True, BOOL))
        with function.loop(0, 1 if at_a_glance else 2) as stage, function.when(are_few.get()):
            with function.loop(0, size, stage.equals(0).select(size - 1, 1)) as k:
                self._mark(k)
            are_few.set(self._list() <= self.most_entries)
        return are_few.get()

    def _mark(self, k: Value) -> None:
        data, size, lanes = self.data, self.data.size, self.data.lanes
        with data.vectors.over(size) as j:
            is_entry = (data.transition[0] + (k * size + j)).load(lanes).differs(self._search.zero)
            with self.function.when(is_entry.any()):
                flags = self._is_used + (size - 1 - k + j)
                flags.store(flags.load(lanes) | is_entry)

    def _list(self) -> Value:
        """List the marked diagonals, and count their entries."""
        function, size, entries = self.function, self.data.size, self.function.variable(0)
        self.count.set(0)
        with function.loop(0, size * 2 - 1) as done:
            offset = size - 1 - done
            with function.when(self._is_used[size - 1 + offset]):
                self.offsets[self.count.get()] = offset.resize(I32)
                self.count.set(self.count.get() + 1)
                entries.set(entries.get() + size - offset.max(offset * -1))
        return entries.get()


class _Band(Packed):
    def __init__(self, data: Sequences, zero: Element, capacity: Value, widest: Value) -> None:
        super().__init__(data, zero, capacity, widest)
        self._sources, self._diagonals = data.allocate((I32, I32), capacity)

    @abc.abstractmethod
    def _offsets(self) -> tuple[Pointer, Value]:
        """The offsets in falling order, and their count."""

    def _find_terms(self, column: Value, first: Value) -> Value:
        (offsets, diagonals), count = self._offsets(), self.function.variable(0)
        with self.function.loop(0, diagonals) as d:
            source, at = column - offsets[d].resize(I64), first + count.get()
            with self.function.when((source > -self.lanes) & (source < self.size)):
                self._sources[at], self._diagonals[at] = source.resize(I32), d.resize(I32)
                count.set(count.get() + 1)
        return count.get()

    def _first_source(self, term: Term) -> Value:
        """The source of lane 0. Some lanes may lie past either end of the state."""
        return self._sources[term.position].resize(I64)

    def source(self, term: Term, lane: Value | int) -> Value:
        return (self._first_source(term) + lane).min(self.size - 1).max(0)

    def _is_inside(self, term: Term, lane: Value | int) -> Value:
        return self.source(term, lane).equals(self._first_source(term) + lane)

    def at_sources(self, state: Sequence[Pointer], term: Term) -> Element:
        return load(state, self._first_source(term), self.lanes)

    def add_at_sources(self, state: Sequence[Pointer], term: Term, x: Element) -> None:
        add_to(state, self._first_source(term), x)


class _GivenBand(_Band):
    def __init__(self, data: Sequences, zero: Element) -> None:
        diagonals = data.matrix_size // data.size
        super().__init__(data, zero, diagonals * (data.vectors.padded // data.lanes), diagonals)

    def _offsets(self) -> tuple[Pointer, Value]:
        return self.data.pattern, self.widest

    def entry(self, term: Term, lane: Value | int) -> tuple[Value, Value]:
        row = self.data.pattern[self.widest + self._diagonals[term.position].resize(I64)]
        return row.resize(I64) * self.size + term.column + lane, self._is_inside(term, lane)

    def _stored(self, matrix: list[Pointer], term: Term) -> tuple[Element, Value]:
        sources = self.vectors.ramp + self._sources[term.position]
        is_inside = (sources >= 0) & (sources < self.size.resize(I32))
        return load(matrix, self.entry(term, 0)[0], self.lanes), is_inside

    def add_at_entries(self, matrix: Sequence[Pointer], term: Term, x: Element) -> None:
        add_to(matrix, self.entry(term, 0)[0], x)


class _FoundBand(_Band):
    def __init__(self, data: Sequences, zero: Element, search: Search) -> None:
        self._found = found = Diagonals(data, search)
        # Each diagonal may have a partial term at either end, and one in a repeated vector.
        capacity = found.most_entries // data.lanes + data.size * 6
        super().__init__(data, zero, capacity, data.size * 2)

    def lay_out(self) -> None:
        self.data.decline_if(~self._found.are_few())
        super().lay_out()

    def _offsets(self) -> tuple[Pointer, Value]:
        return self._found.offsets, self._found.count.get()

    def entry(self, term: Term, lane: Value | int) -> tuple[Value, Value]:
        at = self.source(term, lane) * self.size + term.column + lane
        return at, self._is_inside(term, lane)
