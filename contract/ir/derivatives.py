"""The derivatives of a whole program, as programs: one sweep forward, and one sweep back.

`linearise` has each reducer write the tangent of its fold, as further folds that are linear in the
tangents of its inputs. `transpose` runs those linear folds in reverse, which gives the gradient.
Both results are ordinary programs, so they can be differentiated again.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from contract.ir.program import Fold, Program, ProgramBuilder, Shapes, View, row_major
from contract.ir.reducers.tangents import Addition, Formula, copy, formula, total
from contract.ir.reindexing import fold_onto
from contract.ir.tape import Tape
from semiring.elements import is_float


class Linearised(NamedTuple):
    """A program with its tangents, from which `extract` cuts the programs to run."""

    tape: Tape
    arguments: list[int]
    """The buffers of the program's own arguments, then those of the tape's counters."""
    tangents: list[int]
    """The buffers of the arguments' tangents."""

    @property
    def residuals(self) -> list[int]:
        """The buffers that the linear folds read, and that the others write."""
        linear = _reached(self.tape.folds, self.tangents)
        folds = (fold for fold in self.tape.folds if fold.outputs[0].buffer in linear)
        read = {view.buffer for fold in folds for view in fold.inputs}
        return sorted(read - linear - set(self.arguments))


def linearise(program: Program, moving: Sequence[int], *, may_keep_terms: bool) -> Linearised:
    """The tangents of a program's buffers, given those of the arguments at positions `moving`."""
    has_stencil = any(fold.is_stencil for fold in program.folds)
    tape = Tape(program, may_keep_terms=may_keep_terms and not has_stencil)
    for position in moving:
        tape.tangents[position] = len(tape.buffers)
        tape.buffers.append(program.buffers[position])
    for fold in program.folds:
        tape.record(fold)
    arguments = [*range(program.arity), *tape.counters.values()]
    return Linearised(tape, arguments, [tape.tangents[position] for position in moving])


def can_linearise(program: Program, moving: Sequence[int]) -> bool:
    """True if each fold that a tangent reaches has a rule, and views whole buffers.

    An argument may also hold several arrays end to end.
    """
    reached, packed = _reached(program.folds, moving), set()
    for fold in program.folds:
        views = [view for view in (*fold.inputs, *fold.outputs) if view.buffer in reached]
        if fold.conversions or (views and not fold.reducer.differentiates(fold, program)):
            return False
        packed.update([view.buffer for view in views if not program.is_over_whole(view)])
    return max(packed, default=-1) < program.arity and _are_packed(program, packed)


def _are_packed(program: Program, buffers: set[int]) -> bool:
    """True if these buffers are read only in dense parts, which do not overlap."""
    reads = {view for fold in program.folds for view in fold.inputs if view.buffer in buffers}
    pairs = itertools.pairwise(sorted({_place(program, view) for view in reads}))
    return all(_is_part(program, view) and program.is_dense(view) for view in reads) and all(
        (buffer, offset + math.prod(shape)) <= later[:2] for (buffer, offset, shape), later in pairs
    )


def _is_part(shapes: Shapes, view: View) -> bool:
    """True if the view is one of several arrays that are packed in its buffer."""
    size = math.prod(shapes.buffers[view.buffer].shape)
    return not view.coordinates and shapes.extent(view.labels) < size


def _place(shapes: Shapes, view: View) -> tuple[int, int, tuple[int, ...]]:
    return view.buffer, view.offset, shapes.shape(view.labels)


def transpose(
    program: Program, linear: Sequence[int], given: Sequence[int]
) -> tuple[Program, list[int]]:
    """The transpose of a program that is linear in the arguments at positions `linear`.

    It takes the other arguments, then the cotangents of the results at positions `given`. Beside it
    come the positions of the arguments whose cotangents it returns. The others' are zero.
    """
    builder, reached = (
        ProgramBuilder(program.sizes, program.buffers),
        _reached(program.folds, linear),
    )
    builder.folds += [fold for fold in program.folds if fold.outputs[0].buffer not in reached]
    # A buffer's own number is free to hold its cotangent, since no linear fold is kept.
    arguments = [i for i in range(program.arity) if i not in reached]
    arguments += (seeds := [program.results[position] for position in given])
    terms: dict[Hashable, list[int]] = {buffer: [buffer] for buffer in seeds}

    # Each part of a packed argument or result has a cotangent of its own, in a dense buffer.
    ends, parts = {*linear, *seeds}, defaultdict[int, dict[Hashable, View]](dict)
    for view in (x for fold in program.folds for x in fold.inputs + fold.outputs):
        if view.buffer in ends and _is_part(program, view):
            parts[view.buffer][_place(program, view)] = view
    for buffer in seeds:
        for place, view in parts.get(buffer, {}).items():
            terms[place] = [formula(builder, copy, [view], view.labels, is_linear=True).buffer]

    def key(view: View) -> Hashable:
        return _place(program, view) if view.buffer in parts else view.buffer

    def cotangent(view: View) -> View:
        buffers = terms.pop(key(view))
        if view.buffer in parts:
            view = view._replace(strides=row_major(program.shape(view.labels)), offset=0)
        return total(builder, [View(buffer, *view[1:]) for buffer in buffers])

    views: dict[int, View] = {}
    for fold in reversed(program.folds):
        reducer, inputs, outputs, summed = fold
        live = tuple([i for i, view in enumerate(outputs) if key(view) in terms])
        if not live:
            continue
        flows = [cotangent(outputs[i]) for i in live]
        views |= {view.buffer: view for view in inputs}
        if isinstance(reducer, Addition):
            for view in inputs:
                terms.setdefault(key(view), []).append(flows[0].buffer)
            continue
        fixed = inputs[: len(inputs) - reducer.linear_inputs]
        if not reducer.linear_inputs or any(view.buffer in reached for view in fixed):
            raise TypeError(
                f"a contraction in {reducer.name} is not linear, so it has no transpose."
            )
        labels = dict.fromkeys([*summed, *(k for view in (*fixed, *flows) for k in view.labels)])
        moving = inputs[len(fixed) :]
        for group in _alike(moving, reached, alone=reducer.argmax is not None):
            transposed, target = reducer.transposed_for(group, live), moving[group[0]]
            found = fold_onto(builder, transposed, [*fixed, *flows], target, tuple(labels))
            for i, term in zip(group, found):
                terms.setdefault(key(moving[i]), []).append(term.buffer)
    wanted = [i for i in linear if not terms.keys().isdisjoint(parts.get(i, [i]))]
    results, taken = [], set(arguments)
    for position in wanted:
        if position in parts:
            own = [view for place, view in parts[position].items() if place in terms]
            results.append(_packed(builder, own, list(map(cotangent, own))))
            continue
        flow = cotangent(builder.behind(views[position]))
        if flow.buffer in taken:  # A result needs a buffer of its own.
            flow = formula(builder, copy, [flow], flow.labels, is_linear=True)
        taken.add(flow.buffer)
        results.append(flow.buffer)
    return extract(builder, arguments, results, program.parallel), wanted


def _packed(builder: ProgramBuilder, parts: Sequence[View], flows: Sequence[View]) -> int:
    """A new buffer like that of `parts`, with `flows` in their places and zeros elsewhere."""
    shape, dtype = builder.buffers[parts[0].buffer]
    whole = builder.array(tuple(map(builder.label, shape)), dtype)
    copies = Formula(copy, (dtype,), dtype, is_linear=True)
    if sum(builder.extent(view.labels) for view in parts) < math.prod(shape):
        zero = formula(builder, _zero, flows[:1], (), flows[0].labels, is_linear=True)
        builder.folds.append(Fold(copies, (zero,), (whole,), ()))
    for view, flow in zip(parts, flows):
        builder.folds.append(Fold(copies, (flow,), (View(whole.buffer, *view[1:]),), ()))
    return whole.buffer


def _zero(x: Any) -> Any:
    return jnp.zeros_like(x)


def _alike(views: Sequence[View], wanted: set[int], *, alone: bool) -> list[tuple[int, ...]]:
    """The positions of the views of `wanted` buffers, in groups that are read alike.

    If `alone`, each is a group by itself, since a scatter writes one array.
    """
    groups: dict[Hashable, list[int]] = {}
    for position, view in enumerate(views):
        if view.buffer in wanted:
            groups.setdefault(position if alone else (view.labels, view.coordinates), []).append(
                position
            )
    return list(map(tuple, groups.values()))


def extract(
    builder: ProgramBuilder, arguments: Sequence[int], results: Sequence[int], parallel: int | None
) -> Program:
    """The program of just those folds that lead from the buffers `arguments` to `results`."""
    given, needed, folds = set(arguments), set(results), []
    for fold in reversed(builder.folds):
        if any(view.buffer in needed and view.buffer not in given for view in fold.outputs):
            folds.append(fold)
            needed.update([view.buffer for view in fold.inputs])
    numbers = {buffer: i for i, buffer in enumerate(arguments)}

    def renumbered(views: tuple[View, ...]) -> tuple[View, ...]:
        return tuple([View(numbers.setdefault(x.buffer, len(numbers)), *x[1:]) for x in views])

    own = [
        Fold(f.reducer, renumbered(f.inputs), renumbered(f.outputs), f.summed) for f in folds[::-1]
    ]
    buffers, ends = (
        tuple([builder.buffers[i] for i in numbers]),
        tuple([numbers[i] for i in results]),
    )
    return Program(tuple(builder.sizes), buffers, len(arguments), tuple(own), ends, parallel)


def _reached(folds: Iterable[Fold], sources: Iterable[int]) -> set[int]:
    """These buffers, and the first and the float outputs of each fold that depends on them."""
    reached = set(sources)
    for fold in folds:
        if any(view.buffer in reached for view in fold.inputs):
            first, *others = fold.outputs
            reached.update([first.buffer, *(x.buffer for x in others if is_float(x.dtype))])
    return reached
