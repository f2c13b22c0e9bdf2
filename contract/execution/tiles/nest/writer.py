"""Writes a nest as one program, whose loops run inside its call on CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from contract.backends.cpu.loops import add_loop
from contract.execution.contraction import Contraction
from contract.execution.step_builder import Packed, StepBuilder, Views
from contract.execution.tiles.nest.search import Cut, Nest, step_tiles
from contract.ir.program import Fold, Labels, Program, ProgramBuilder, View
from contract.ir.reducers.choice import reducer_for

_CAPTURED, _ZERO = -1, -2
"""The keys of the captured values and of the semiring's zero, among those of the other values."""


def write(contraction: Contraction, nest: Nest, threads: int, *, is_packed: bool) -> Program:
    """The arguments are those of the contraction's own program, and then the parts of zero."""
    steps = StepBuilder(contraction, Packed(()) if is_packed else None, extra=[()])
    values = {**dict(enumerate(steps.values)), _CAPTURED: tuple(steps.captured)}
    values[_ZERO], arity = steps.extra[0], len(steps.builder.buffers)
    writer = _Writer(contraction, steps.builder, values, threads)
    result = writer.array(contraction.output)
    writer.run(nest, result)
    return steps.builder.finish(arity, result)


class _Writer:
    """Writes the folds of one level of a nest, which up to `threads` threads may share."""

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

    def run(self, nest: Nest, result: Views) -> None:
        for number, part in enumerate(nest, 1):
            position = part.position if isinstance(part, Cut) else part
            step = self._contraction.steps[position]
            own = result if number == len(nest) else self.array(step.kept)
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

    def _add(self, nest: Nest, total: Views) -> None:
        """Add the nest's result to `total`. That is copied, since no fold works in place."""
        both = self.array((pair := self._builder.label(2), *total[0].labels))
        old, new = (tuple([_at(view, pair, index) for view in both]) for index in (0, 1))
        self.run(nest, new)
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
            counter, inner = builder.label(count), ProgramBuilder(builder.sizes)
            inner.sizes[cut.label] = extent
            moving: list[View] = []

            def passed(view: View, label: int | None, pitch: int) -> View:
                """The body's view of what `view` is in each block, at `pitch` indices apart."""
                step = 0 if label is None else view.stride_of.get(label, 0) * pitch
                start = view.offset + first * step  # noqa: B023
                moving.append(View(view.buffer, view.dtype, (counter,), (step,), start))  # noqa: B023
                own = view if label is None or label == cut.label else _at(view, label, 0)
                return inner.array(own.labels, own.dtype)._replace(strides=own.strides)  # noqa: B023

            values = {
                i: tuple([passed(x, cut.label, cut.extent) for x in views])
                for i, views in taken.items()
            }
            pitch = cut.extent if along == cut.label else 1
            own = tuple([passed(x, along, pitch) for x in result])
            tasks = min(count, self._threads) if cut.is_shared else 1
            fill(_Writer(self._contraction, inner, values, self._threads // tasks), own)
            body = inner.finish(len(moving), ())
            add_loop(builder, body, moving[: -len(own)], moving[-len(own) :], tasks)


def _at(view: View, label: int, index: int) -> View:
    """The view at one index of its first label."""
    assert view.labels[0] == label
    offset = view.offset + index * view.strides[0]
    return View(view.buffer, view.dtype, view.labels[1:], view.strides[1:], offset)
