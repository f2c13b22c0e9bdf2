"""The frame of every kernel of a recurrence: its arguments, its memory, and its outer loops.

A task takes some *bundles*, each a run of sequences that share their transitions. A bundle goes in
*groups*, whose sequences advance together as the *rows* of one matrix product, longest first.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from contract.backends.cpu.recurrences.vectors import SizeClass, Vectors
from contract.backends.cpu.runtime.heap import Heap
from contract.backends.cpu.runtime.launch import DECLINED, DONE, views
from contract.backends.llvm.builder import I32, I64, Function, Value, Variable
from contract.backends.llvm.memory import Pointer, load, stack, store
from contract.ir.recurrence import Model, Storage
from semiring.algebra import Dtypes

BY_BUNDLE = 0
"""In place of the count of sequences that share an entry, this gives each bundle an entry."""


class Search(NamedTuple):
    """A search of a dense matrix for a band."""

    zero: float
    """The first part of the entries that the band leaves out."""
    percent: int
    """The most of the matrix that the band's diagonals may hold."""


class Frame(NamedTuple):
    """What a kernel is compiled for. Its views are a `Model`'s arrays, `inputs` and `outputs`."""

    dtypes: Dtypes
    captured: Dtypes
    inputs: Dtypes
    outputs: Dtypes
    summed: int
    """How many of the first outputs have an entry for each bundle."""
    sizes: SizeClass
    rows: int
    """The most sequences in a group."""
    storage: Storage
    search: Search | None = None
    """If it is set, the kernel takes only matrices in which it finds a band."""
    adds_by_fma: bool = False
    transposes: bool = False
    """True if the trace-back reads a dense matrix from a transposed copy."""


class Cut(NamedTuple):
    """How a batch is cut into tasks."""

    run: int
    """How many consecutive sequences share their transitions."""
    bundle: int
    """The most sequences in a bundle."""
    bundles: int
    share: int
    """The most bundles in a task."""


def describe(
    model: Model, cut: Cut, paths: int, views: Sequence[tuple[tuple[int, ...], int]]
) -> list[int]:
    """The words. `views` has each view's shape, and how many sequences share an entry of it."""
    (_, moves, *matrix), (_, time, size) = model.transition[0], model.steps[0]
    entries = [word for shape, sharers in views for word in (math.prod(shape[1:]), sharers)]
    return [*cut, paths, time, size, math.prod(matrix), math.prod(matrix) * (moves > 1), *entries]


class Sequences:
    """Inside `bundles`, the views are those of its first sequence. Inside `rows`, of the row."""

    def __init__(self, frame: Frame) -> None:
        function = self.function = Function("kernel", 3)
        self.frame = frame
        addresses, words, self._task = function.args
        groups = [frame.dtypes] * 4 + [(I32,), (I32,), frame.captured, frame.inputs, frame.outputs]
        self._views = views(addresses, *groups)
        fields = [Pointer.to(words)[i] for i in range(9)]
        self._run, self._bundle, self._bundles, self._share = fields[:4]
        self.paths, self.time, size, self.matrix_size, self.matrix_stride = fields[4:]
        self._entries = Pointer.to(words) + len(fields)
        self.size = function.as_value(frame.sizes.size or size)
        self.vectors, self.lanes = Vectors(frame.sizes, self.size), frame.sizes.lanes
        self.most_rows = self._bundle.min(frame.rows)
        self.row = function.constant(0)
        self.captured: list[Value] = []
        self._arrays: dict[Pointer, tuple[Any, int]] = {}

    def allocate(self, dtypes: Dtypes, count: Any, margin: int = 0) -> list[Pointer]:
        """Arrays of `count` entries, and `margin` more at each end. They exist inside `bundles`."""
        arrays = [Pointer(self.function, self.function.fresh(), dtype) for dtype in dtypes]
        self._arrays |= dict.fromkeys(arrays, (count + 2 * margin, margin))
        return arrays

    def variable(self, initial: Value | int) -> Variable:
        """A variable of which each row has its own copy."""
        initial = self.function.as_value(initial)
        return Variable(initial) if self.frame.rows == 1 else _RowVariable(self, initial)

    def decline_if(self, condition: Value) -> None:
        with self.function.when(condition):
            self.leave(DECLINED)

    def leave(self, status: int) -> None:
        self._heap.leave(status)

    @contextlib.contextmanager
    def bundles(self) -> Iterator[None]:
        """The kernel's outermost loop."""
        self._heap = Heap(self.function, [(x.dtype, n) for x, (n, _) in self._arrays.items()])
        for (promised, (_, margin)), array in zip(self._arrays.items(), self._heap.arrays):
            self.function.line(f"{promised.name} = bitcast i8* {(array + margin).name} to i8*")
        first, pieces = self._task * self._share, (self._run + self._bundle - 1) // self._bundle
        with self.function.loop(first, self._bundles.min(first + self._share)) as self._number:
            origin = self._number // pieces * self._run
            self._first = origin + self._number % pieces * self._bundle
            self._last = (origin + self._run).min(self._first + self._bundle)
            located = self._located(self._first)
            self.transition, (self.pattern,) = located[1], located[5]
            self.summed = located[-1][: self.frame.summed]
            self._enter(located)
            yield
        self._heap.leave(DONE)

    @contextlib.contextmanager
    def groups(self) -> Iterator[Value]:
        """A loop over the groups of a bundle. It yields the greatest length in the group."""
        function, most = self.function, self.frame.rows
        with function.loop(self._first, self._last, most) as first:
            if most == 1:
                self._enter(self._located(first))
                yield self.length
                return
            self._count = (self._last - first).min(most)
            order = self._longest_first(first)
            with function.loop(0, self._count) as self.row:
                located = self._located(order[self.row])
                self._addresses = [[self.variable(x.address) for x in group] for group in located]
            yield self._lengths[0].resize(I64)

    def count_longer(self, t: Value | int) -> Value:
        """How many of the group's sequences are longer than `t`. They are its first rows."""
        t = self.function.as_value(t)
        if self.frame.rows == 1:
            return (self.length > t).resize(I64)
        return (self._lengths.load(self.frame.rows) > t.resize(I32)).bits().intrinsic("ctpop")

    @contextlib.contextmanager
    def rows(self, longer_than: Value | int | None = None) -> Iterator[None]:
        """A loop over the group's sequences, or over those that are longer than a time."""
        if self.frame.rows == 1:
            with self.function.when(self.length > (-1 if longer_than is None else longer_than)):
                yield
            return
        count = self._count if longer_than is None else self.count_longer(longer_than)
        with self.function.loop(0, count) as self.row:
            self._enter(
                [
                    [Pointer.to(address.get(), view.dtype) for address, view in zip(*group)]
                    for group in zip(self._addresses, self._views)
                ]
            )
            yield

    @contextlib.contextmanager
    def backwards(self, length: Value) -> Iterator[Value]:
        """A loop over the times before `length`, from the last to the first."""
        with self.function.loop(0, length) as done:
            yield length - 1 - done

    def pad(self, parts: Sequence[Pointer]) -> None:
        """Fill arrays of the shape [T, K] with 0 past the row's length."""
        with self.function.loop(self.length, self.time) as t, self.vectors.over(self.size) as j:
            for part in parts:
                (part + (t * self.size + j)).store(
                    self.function.constant(0, part.dtype, self.lanes)
                )

    def transpose(self, source: Sequence[Pointer], target: Sequence[Pointer]) -> None:
        """Copy a matrix of the shape [K, K], with its rows as columns."""
        function, size, lanes = self.function, self.size, self.lanes
        with self.vectors.over(size) as k, function.loop(0, size) as j:
            entries = zip(*(load(source, (k + lane) * size + j) for lane in range(lanes)))
            store(target, j * size + k, [function.vector(part, lanes) for part in entries])

    def _located(self, item: Value) -> list[list[Pointer]]:
        """Each view's entry for this sequence."""
        position = itertools.count(0, 2)

        def entry(view: Pointer) -> Pointer:
            at = next(position)
            stride, sharers = self._entries[at], self._entries[at + 1]
            number = sharers.equals(BY_BUNDLE).select(self._number, item // sharers.max(1))
            return view + number * stride

        return [list(map(entry, group)) for group in self._views]

    def _enter(self, located: list[list[Pointer]]) -> None:
        self.start, _, self.steps, self.final = located[:4]
        (length,), _, captured, self.inputs, self.outputs = located[4:]
        self.length, self.captured = length[0].resize(I64), load(captured, 0)

    def _longest_first(self, first: Value) -> Pointer:
        """The group's sequences, sorted by insertion. It fills `_lengths` in the same order."""
        function, most = self.function, self.frame.rows
        order, self._lengths = stack(function, I64, most), stack(function, I32, most)
        self._lengths.store(function.constant(0, I32, most))
        with function.loop(0, self._count) as i:
            length, place = self._located(first + i)[4][0][0], function.variable(i)
            with function.repeat(
                lambda: (place.get() > 0) & (self._lengths[(place.get() - 1).max(0)] < length)
            ):
                at = place.get()
                order[at], self._lengths[at] = order[at - 1], self._lengths[at - 1]
                place.set(at - 1)
            order[place.get()], self._lengths[place.get()] = first + i, length
        return order


class _RowVariable(Variable):
    def __init__(self, data: Sequences, initial: Value) -> None:
        self._data, self._model = data, initial
        self._copies = stack(data.function, initial.dtype, initial.lanes * data.frame.rows)
        self.set(initial)

    def get(self) -> Value:
        return self._copy().load(self._model.lanes)

    def set(self, value: Any) -> None:
        self._copy().store(self._model.like(value))

    def _copy(self) -> Pointer:
        return self._copies + self._data.row * self._model.lanes
