"""`StepBuilder`, which writes a contraction's steps as a program, and its operands."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from contract.ir.derivatives import extract
from contract.ir.program import Labels, Program, ProgramBuilder, View
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.choice import mapped_reducer, reducer_for
from contract.ir.reindexing import Terms, fold_onto, solved
from contract.primitives.program import run
from semiring.elements import Parts

if TYPE_CHECKING:
    from contract.execution.contraction import Contraction


class Packed(NamedTuple):
    """Many small operands joined into one flat array for each part, to save on transfers."""

    flat: Any


Operands = Sequence[Parts] | Packed
"""Each operand's parts, in the algebra's dtypes, with the axes `Contraction.inputs`, or as they
are stored if it has a layout."""
Views = tuple[View, ...]
"""An operand or a step's result inside a program: one view for each part."""


class StepBuilder:
    """Writes a program whose arguments are a contraction's operands and captured values.

    `extra` gives the labels of further arguments, which come after those.
    """

    def __init__(
        self,
        contraction: Contraction,
        operands: Operands | None = None,
        extra: Sequence[Labels] = (),
    ) -> None:
        self.contraction, algebra, mapper = contraction, contraction.algebra, contraction.mapper
        self.builder = builder = ProgramBuilder(contraction.sizes)
        self.values: list[Views]
        """The operands, and after `forward` each step's result."""
        if isinstance(operands, Packed):
            self._arrays = list(operands.flat)
            self.values = list(
                zip(*(builder.packed(contraction.inputs, d) for d in algebra.dtypes))
            )
        else:
            self._arrays = [x for parts in operands or () for x in parts]
            every = mapper.operands if mapper else itertools.repeat(algebra.dtypes)
            self.values = [
                tuple([self.operand(i, dtype) for dtype in dtypes])
                for i, dtypes in zip(
                    range(len(contraction.inputs)),
                    [[x.dtype for x in p] for p in operands or ()] or every,
                )
            ]
        captured = algebra.captured + (mapper.operator.captured if mapper else ())
        self.captured = [builder.array((), dtype) for dtype in captured]
        self.extra = [tuple([builder.array(labels, d) for d in algebra.dtypes]) for labels in extra]
        self._arity = len(builder.buffers)
        self.has_spare_folds = False
        """True if some folds may lead to no result, and should be left out of the program."""

    def operand(self, position: int, dtype: Any) -> View:
        """A new buffer, read as this operand is."""
        if layout := self.contraction.layouts.get(position):
            return layout.view(self.builder, dtype)
        return self.builder.array(self.contraction.inputs[position], dtype)

    def arguments(self, values: Sequence[Views]) -> list[View]:
        """The inputs of a fold that multiplies these values."""
        return [*sum(values, ()), *self.captured]

    def terms(self, values: Sequence[Views], kept: Labels, summed: Labels) -> Terms:
        """The inputs and the summed labels of a fold that multiplies these values."""
        inputs = self.arguments(values)
        if self.captured and self.contraction.is_outer(summed):
            inputs = inputs[: -len(self.captured)]
        if not self.contraction.layouts:
            return Terms(tuple(inputs), summed, {})
        return solved(self.builder, inputs, kept, summed)

    def reducer(self, arity: int, sums: bool, summed: Labels = ()) -> Reducer:
        algebra, mapper = self.contraction.algebra_for(summed), self.contraction.mapper
        if mapper:
            return mapped_reducer(algebra, mapper.operator, mapper.dtypes, sums)
        return reducer_for(algebra, arity, sums)

    def multiply(self, values: Sequence[Views], kept: Labels, summed: Labels) -> Views:
        inputs, own, _ = self.terms(values, kept, summed)
        return self.builder.fold(self.reducer(len(values), bool(own), summed), inputs, kept, own)

    def multiply_onto(self, values: Sequence[Views], target: View) -> Views:
        """For each entry behind `target`, the sum of the products in which `target` reads it."""
        inputs = self.arguments(values)
        labels = tuple(dict.fromkeys([label for view in inputs for label in view.labels]))
        return fold_onto(self.builder, self.reducer(len(values), True), inputs, target, labels)

    def copy(self, value: Views) -> Views:
        return self.multiply([value], value[0].labels, ())

    def forward(self, stop: int | None = None) -> Views:
        """Add a fold for each step before `stop`, and return the last result."""
        for step in self.contraction.steps[:stop]:
            values = list(map(self.values.__getitem__, step.sources))
            self.values.append(self.multiply(values, step.kept, step.summed))
        return self.values[-1]

    def program(self, results: Sequence[View]) -> Program:
        parallel = next(iter(self.contraction.output), None)
        if self.has_spare_folds:
            return extract(self.builder, range(self._arity), [x.buffer for x in results], parallel)
        return self.builder.finish(self._arity, results, parallel)

    def run(self, results: Sequence[View], captured: Parts) -> list[jax.Array]:
        """Run the program, and return the buffers that hold `results`."""
        return run(self.program(results), [*self._arrays, *captured], self.contraction.target)
