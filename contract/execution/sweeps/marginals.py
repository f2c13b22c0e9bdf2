"""Marginals by the inside-outside sweep, which multiplies and never divides."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.execution.contraction import Contraction
from contract.execution.step_builder import Operands, Packed, StepBuilder, Views
from contract.execution.steps import make_steps
from contract.ir.program import Labels, Program, View
from contract.ir.reducers.masked import Masked
from contract.ir.reducers.tangents import Formula
from contract.ir.reindexing import fold_onto
from contract.primitives.program import run
from semiring.elements import Parts

Targets = Sequence[Labels] | None
"""The labels of each marginal that is wanted, one or none. None asks for those of the operands."""


def marginals(
    contraction: Contraction, operands: Operands, captured: Parts = (), of: Targets = None
) -> list[Parts]:
    """For each entry of each operand or target, the sum of all the terms that take that entry."""
    flat = operands.flat if isinstance(operands, Packed) else itertools.chain(*operands)
    given, every = [*flat, *captured], programs(contraction, of, isinstance(operands, Packed))
    arrays = [x for program in every for x in run(program, given, contraction.target)]
    parts = len(contraction.algebra.dtypes)
    return [tuple(arrays[i : i + parts]) for i in range(0, len(arrays), parts)]


def programs(
    contraction: Contraction, of: Targets = None, is_packed: bool = False
) -> list[Program]:
    """The programs that `marginals` runs."""
    return _programs(contraction, None if of is None else tuple(of), is_packed)


@functools.lru_cache(maxsize=2)
def _programs(contraction: Contraction, of: Targets, is_packed: bool) -> list[Program]:
    """This is cached since their memory is estimated just before they run."""
    pairs = _written(contraction, Packed(()) if is_packed else None, of)
    return [writer.program(views) for writer, views in pairs]


def _written(
    contraction: Contraction, operands: Operands | None, of: Targets
) -> Iterator[tuple[StepBuilder, Sequence[View]]]:
    """Each program that the marginals take, with its results."""
    count = len(contraction.inputs)
    if not contraction.algebra.commutes:
        for i, labels in enumerate(of or contraction.inputs):
            writer = StepBuilder(_in_order(contraction, labels), operands)
            yield writer, writer.forward() if of else _onto(writer, i)
        return
    writer = StepBuilder(contraction, operands)
    if of:
        holders, wanted = _holders(contraction, of)
        outside, writer.has_spare_folds = _outsides(writer, wanted), True
        found = (_summed(writer, writer.values[i], outside[i], x) for i, x in zip(holders, of))
    else:
        outside = _outsides(writer, range(count + len(contraction.steps)))
        found = (_marginal(writer, writer.values[i], outside[i]) for i in range(count))
    yield writer, [view for views in found for view in views]


def _holders(contraction: Contraction, of: Sequence[Labels]) -> tuple[list[int], set[int]]:
    """For each target, the value that gives it most cheaply, and the outsides that they need."""
    count, steps = len(contraction.inputs), contraction.steps
    parents = {i: count + position for position, step in enumerate(steps) for i in step.sources}
    values = [*contraction.inputs, *(step.kept for step in steps[:-1])]
    sizes = list(map(contraction.extent, values))
    terms = [contraction.extent(step.kept + step.summed) for step in steps]
    having: dict[Labels, list[int]] = defaultdict(list, {(): list(steps[-1].sources)})
    for i, labels in enumerate(values):
        for label in labels:
            having[label,].append(i)
    wanted = {len(values)}

    def lacking(i: int) -> Iterator[int]:
        """The values from this one up whose outsides are not yet wanted."""
        while i not in wanted:
            yield i
            i = parents[i]

    # Every holder of a label lies at or below the last, so the way down to that is never wasted.
    for target in of:
        wanted.update(list(lacking(parents[having[target][-1]])))
    holders = []
    for target in of:
        extra: dict[int, int] = {}
        for i in reversed(having[target]):
            above = parents[i]
            extra[i] = 0 if i in wanted else terms[above - count] + extra.get(above, 0)
        holders.append(min(extra, key=lambda i: extra[i] + sizes[i]))
        wanted.update(list(lacking(holders[-1])))
    return holders, wanted


def _summed(writer: StepBuilder, value: Views, factors: list[Views], kept: Labels) -> Views:
    """A value times its outside, summed over all labels but `kept`."""
    if len(factors) > 1:
        factors = [_product(writer, factors, value[0].labels)]
    return _product(writer, [value, *factors], kept)


def _product(writer: StepBuilder, factors: list[Views], wanted: Labels) -> Views:
    """The product of one or two values, summed over their labels that are not `wanted`."""
    labels = dict.fromkeys([label for value in factors for label in value[0].labels])
    kept = tuple([label for label in wanted if label in labels])
    summed = tuple([label for label in labels if label not in wanted])
    return writer.multiply(factors, kept, summed)


def _marginal(writer: StepBuilder, operand: Views, factors: list[Views]) -> Views:
    target, builder = operand[0], writer.builder
    if not any(value[0].coordinates for value in (operand, *factors)):
        return writer.multiply([operand, *factors], target.labels, ())
    if len(factors) < 2:
        return writer.multiply_onto([operand, *factors], target)
    # A fold takes two factors, so the operand is multiplied in last, as it is stored.
    outside = writer.multiply_onto(factors, target)
    labels, strides = outside[0].labels, outside[0].strides
    stored = tuple(View(x.buffer, x.dtype, labels, strides, x.origin) for x in operand)
    product = writer.multiply([stored, outside], labels, ())
    # An entry that no term uses may hold anything, even NaN, and its marginal is zero.
    used = Formula(_always, (target.dtype,), np.dtype(bool))
    (is_used,) = fold_onto(builder, used, [target], target, target.labels)
    flag = is_used._replace(labels=labels)
    masked = Masked(writer.reducer(1, False))
    return builder.fold(masked, [*writer.arguments([product]), flag], labels, ())


def _always(x: Any) -> Any:
    return jnp.ones_like(x, bool)


def _outsides(writer: StepBuilder, wanted: Container[int]) -> dict[int, list[Views]]:
    """For each wanted value, the sum of the products of all that lies outside it, as factors."""
    contraction, count = writer.contraction, len(writer.values)
    writer.forward(stop=-1)

    # An outside lacks the labels along which it is constant. An empty list stands for one.
    outside: dict[int, list[Views]] = {count + len(contraction.steps) - 1: []}
    for position, step in reversed(list(enumerate(contraction.steps))):
        if (above := outside.get(count + position)) is None:
            continue
        if len(step.sources) == 1:
            outside[step.sources[0]] = above
            continue
        for source, sibling, own in zip(step.sources, step.sources[::-1], step.inputs):
            if source not in wanted:
                continue
            factors = [*above, writer.values[sibling]]
            meets_structure = sibling in contraction.layouts and source < count and not above
            if source in contraction.layouts or meets_structure:
                outside[source] = factors  # Their product would be as large as a dense operand.
            else:
                outside[source] = [_product(writer, factors, own)]
    return outside


def _onto(writer: StepBuilder, operand: int) -> Views:
    """The steps of `_in_order`, the last of which sums onto what the operand stores."""
    if operand not in writer.contraction.layouts:
        return writer.forward()
    writer.forward(stop=-1)
    values = [writer.values[i] for i in writer.contraction.steps[-1].sources]
    return writer.multiply_onto(values, writer.values[operand][0])


def _in_order(contraction: Contraction, output: Labels) -> Contraction:
    """One marginal as a left-to-right einsum, for a `mul` that does not commute."""
    count = len(contraction.inputs)
    pairs = [(count + i - 1 if i else 0, i + 1) for i in range(count - 1)]
    steps = make_steps(contraction.inputs, output, contraction.sizes, lambda _: pairs)
    return replace(contraction, output=output, steps=steps)
