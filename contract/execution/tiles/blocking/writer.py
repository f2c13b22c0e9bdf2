"""Writes a blocking as one program, whose loops run inside its call on CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from contract.backends.cpu.loops import add_loop
from contract.execution.contraction import Contraction
from contract.execution.step_builder import Packed, StepBuilder, Views
from contract.execution.tiles.blocking.search import Blocking, Cut, step_tiles
from contract.ir.program import Fold, Labels, Program, ProgramBuilder, View
from contract.ir.reducers.choice import reducer_for

_CAPTURED, _ZERO = -1, -2
"""The keys of the captured values and of the semiring's zero, among those of the other values."""


def write(
    contraction: Contraction, blocking: Blocking, threads: int, *, is_packed: bool
) -> Program:
    """The arguments are those of the contraction's own program, and then the parts of zero."""
    steps = StepBuilder(contraction, Packed(()) if is_packed else None, extra=[()])
    values = {**dict(enumerate(steps.values)), _CAPTURED: tuple(steps.captured)}
    values[_ZERO], arity = steps.extra[0], len(steps.builder.buffers)
    writer = _Writer(contraction, steps.builder, values, threads)
    result = writer.array(contraction.output)
    writer.run(blocking, result)
    return steps.builder.finish(arity, result)


class _Writer:
    """Writes the folds of one level of a blocking, which up to `threads` threads may share."""

    def __init__(
        self,
        contraction: Contraction,
        builder: ProgramBuilder,
        values: Mapping[int, Views],
        threads: int,
    ) -> None:
        self._contraction, self._builder, self._threads = contraction, builder, threads
        self._values, self._count = dict(values), len(contraction.inputs)

    def array(self, labels: Labels) -> Views:
        return tuple([self._builder.array(labels, x) for x in self._contraction.algebra.dtypes])

    def run(self, blocking: Blocking, result: Views) -> None:
        for number, part in enumerate(blocking, 1):
            position = part.position if isinstance(part, Cut) else part
            step = self._contraction.steps[position]
            own = result if number == len(blocking) else self.array(step.kept)
            if isinstance(part, Cut):
                self._cut(part, own)
            else:
                self._fold([self._values[i] for i in step.sources], own, step.summed)
            self._values[self._count + position] = own

    def _fold(self, values: Sequence[Views], result: Views, summed: Labels = ()) -> None:
        reducer = reducer_for(self._contraction.algebra, len(values), bool(summed))
        inputs = (*sum(values, ()), *self._values[_CAPTURED])
        self._builder.folds.append(Fold(reducer, inputs, result, summed))

    def _cut(self, cut: Cut, result: Views) -> None:
        labels, builder = result[0].labels, self._builder
        if cut.label in labels:
            self._loop(cut, result, cut.label, lambda body, own: body.run(cut.body, own))
        elif cut.adds_in_turn:
            self._fold([self._values[_ZERO]], result)
            self._loop(cut, result, None, lambda body, own: body._add(cut.body, own))
        else:
            block = builder.label(-(-builder.sizes[cut.label] // cut.extent))
            parts = self.array((block, *labels))
            self._loop(cut, parts, block, lambda body, own: body.run(cut.body, own))
            self._fold([parts], result, (block,))

    def _add(self, blocking: Blocking, total: Views) -> None:
        """Add the blocking's result to `total`. That is copied, since no fold works in place."""
        both = self.array((pair := self._builder.label(2), *total[0].labels))
        old, new = (tuple([_at(view, pair, index) for view in both]) for index in (0, 1))
        self.run(blocking, new)
        self._fold([total], old)
        self._fold([both], total, (pair,))

    def _loop(
        self, cut: Cut, result: Views, along: int | None, fill: Callable[[_Writer, Views], None]
    ) -> None:
        """Loops in which `fill` writes a block's part of `result`. Those lie `along` a label."""
        builder, steps = self._builder, self._contraction.steps
        read = {i for position, _ in step_tiles(cut.body, {}) for i in steps[position].sources}
        taken = {i: self._values[i] for i in (_CAPTURED, _ZERO, *sorted(read)) if i in self._values}
        full, rest = divmod(builder.sizes[cut.label], cut.extent)
        for first, count, extent in (0, full, cut.extent), (full, 1, rest):
            if not count * extent:
                continue
            body = _Body(builder, cut, first, count)
            body.builder.sizes[cut.label] = extent
            values = {i: body.take(views, cut.label) for i, views in taken.items()}
            own, tasks = body.take(result, along), min(count, self._threads) if cut.is_shared else 1
            fill(_Writer(self._contraction, body.builder, values, self._threads // tasks), own)
            program = body.builder.finish(len(body.moving), ())
            add_loop(builder, program, body.moving[: -len(own)], body.moving[-len(own) :], tasks)


class _Body:
    """The arguments of the program that runs `count` blocks of a cut, from number `first` on."""

    def __init__(self, outer: ProgramBuilder, cut: Cut, first: int, count: int) -> None:
        self._cut, self._first, self._counter = cut, first, outer.label(count)
        self.builder = ProgramBuilder(outer.sizes)
        self.moving: list[View] = []
        """Where each argument begins in each block, as a view of the outer program."""

    def take(self, views: Views, along: int | None) -> Views:
        """Each view's block. Blocks lie `along` the cut label, one that counts them, or none."""
        is_sliced, blocks = along == self._cut.label, []
        for view in views:
            step = 0 if along is None else view.stride_of.get(along, 0)
            step *= self._cut.extent if is_sliced else 1
            start = view.offset + self._first * step
            self.moving.append(View(view.buffer, view.dtype, (self._counter,), (step,), start))
            own = view if along is None or is_sliced else _at(view, along, 0)
            blocks.append(self.builder.array(own.labels, own.dtype)._replace(strides=own.strides))
        return tuple(blocks)


def _at(view: View, label: int, index: int) -> View:
    """The view at one index of its first label."""
    assert view.labels[0] == label
    offset = view.offset + index * view.strides[0]
    return View(view.buffer, view.dtype, view.labels[1:], view.strides[1:], offset)
