"""`Conditioned`: a runner that keeps only the terms that agree with some evidence.

Entries that disagree become zero before any step reads them. So do those of the results, which a
NaN elsewhere in the network would otherwise reach.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.execution.contraction import Contraction
from contract.execution.step_builder import Operands, Packed
from contract.execution.tiles import footprint
from contract.ir.indices import Index
from contract.ir.layout import Layout
from contract.ir.program import Fold, Labels, ProgramBuilder, View
from contract.ir.reducers.tangents import Formula
from contract.ir.tape import INDEX
from contract.primitives.concatenate import is_many
from contract.primitives.program import run
from semiring.algebra import Algebra
from semiring.elements import Parts

FREE = -1
"""The evidence for a label that may take any index."""


@dataclass(frozen=True, eq=False)
class Conditioned:
    """It has the methods of the `runner` that it wraps, which runs the whole of `contraction`."""

    runner: Any
    contraction: Contraction
    observed: Collection[int]
    """The labels that may have evidence."""
    evidence: Any
    """An int32 for each label of the equation: an index, `FREE`, or a number beyond its size."""

    def converted(self, algebra: Algebra) -> Conditioned:
        own = replace(self.contraction, algebra=algebra)
        return replace(self, runner=self.runner.converted(algebra), contraction=own)

    def value(self, operands: Operands, captured: Parts = ()) -> Parts:
        return self._output(self.runner.value(self._operands(operands), captured))

    def decode(self, operands: Operands, captured: Parts = ()) -> tuple[Any, Any]:
        value, indices = self.runner.decode(self._operands(operands), captured)
        return self._output((value,))[0], self._output((indices,), (-1,))[0]

    def sample(self, operands: Operands, *arguments: Any) -> tuple[Any, Any]:
        value, draws = self.runner.sample(self._operands(operands), *arguments)
        return self._output(value[-1:], (-np.inf,)), self._output((draws,), (-1,))[0]

    def marginals(
        self, operands: Operands, captured: Parts = (), *of: Sequence[Labels]
    ) -> Sequence[Parts]:
        found = self.runner.marginals(self._operands(operands), captured, *of)
        return self._masked(found, *of) if of else self._stored(found, everywhere=True)

    @functools.cached_property
    def is_possible(self) -> Any:
        sizes = self.contraction.sizes[: len(self.evidence)]
        return (self.evidence < np.minimum(sizes, np.iinfo(INDEX).max).astype(INDEX)).all()

    def _operands(self, operands: Operands) -> Operands:
        if isinstance(operands, Packed):
            (flat,) = self._by_program([operands.flat], self.contraction.inputs, is_packed=True)
            return Packed(flat)
        return self._stored(operands, everywhere=False)

    def _output(self, parts: Parts, fill: Any = None) -> Parts:
        return self._where(parts, self._along(self.contraction.output), fill)

    def _stored(self, arrays: Sequence[Parts], *, everywhere: bool) -> Sequence[Parts]:
        """Mask arrays that are laid out like the operands: all, or those of observed labels."""
        own = self.contraction
        if own.is_packable:
            return self._masked(arrays, own.inputs)
        every = map(self._stored_indices, range(len(arrays)))
        return [self._where(x, at) if at or everywhere else x for x, at in zip(arrays, every)]

    def _masked(self, arrays: Sequence[Parts], axes: Sequence[Labels]) -> Sequence[Parts]:
        if is_many(len(arrays), self.contraction.target):
            return self._by_program(arrays, axes, is_packed=False)
        return [self._where(x, self._along(labels)) for x, labels in zip(arrays, axes)]

    def _along(self, labels: Labels) -> dict[int, Any]:
        """Each entry's index along the observed labels, in an array with these axes."""
        grids = jnp.indices(self.contraction.shape(labels), INDEX, sparse=True)
        return {label: grid for label, grid in zip(labels, grids) if label in self.observed}

    def _stored_indices(self, operand: int) -> dict[int, Any]:
        """`_along` for what an operand stores."""
        own = self.contraction
        if (layout := own.layouts.get(operand)) is None:
            return self._along(own.inputs[operand])
        ends = {}
        if listed := getattr(self.runner, "listed", {}).get(operand):
            pattern = self.runner.patterns[operand]
            ends = {listed.row: pattern.rows, listed.column: pattern.columns}
        return {
            label: ends[label] if label in ends else _index_in(layout, label, own.sizes)
            for label in own.inputs[operand]
            if label in self.observed
        }

    def _where(self, parts: Parts, indices: dict[int, Any], fill: Any = None) -> Parts:
        pairs = [x for label, index in indices.items() for x in (self.evidence[label], index)]
        fill = fill or self.contraction.algebra.zero
        return tuple(_kept(zero, self.is_possible, *pairs, x) for x, zero in zip(parts, fill))

    def _by_program(
        self, arrays: Sequence[Parts], axes: Sequence[Labels], *, is_packed: bool
    ) -> list[Parts]:
        """`_where` on many arrays in one call for each part, since XLA would compile each."""
        own = self.contraction
        counter = jnp.arange(max([1, *(own.sizes[k] for x in axes for k in x)]), dtype=INDEX)

        def masked(parts: Sequence[Any], zero: Any) -> list[Any]:
            builder, shared = ProgramBuilder(own.sizes), [zero, self.is_possible]
            shared += [self.evidence, counter]
            *scalars, evidence, indices = (builder.buffer(x.shape, x.dtype) for x in shared)

            def views() -> list[View]:
                if is_packed:
                    return builder.packed(axes, zero.dtype)
                return [builder.array(labels, zero.dtype) for labels in axes]

            sources, results = views(), views()
            for source, result in zip(sources, results):
                inputs = list(scalars)
                for k in source.labels:
                    inputs.append(View(evidence.buffer, INDEX, (), (), k))
                    inputs.append(View(indices.buffer, INDEX, (k,), (1,)))
                reducer = _masking(zero.dtype, len(source.labels))
                builder.folds.append(Fold(reducer, (*inputs, source), (result,), ()))
            program = builder.finish(len(shared) + len(parts), results[: len(parts)])
            return run(program, [*shared, *parts], own.target.for_long_programs)

        return list(zip(*map(masked, zip(*arrays), own.algebra.zero)))


def _kept(zero: Any, is_possible: Any, *rest: Any) -> Any:
    """The last argument, or zero if it disagrees with a pair of evidence and index before it."""
    *pairs, x = rest
    agrees = ((seen == FREE) | (seen == index) for seen, index in zip(pairs[::2], pairs[1::2]))
    return jnp.where(functools.reduce(operator.and_, agrees, is_possible), x, zero)


@functools.lru_cache(maxsize=128)
def _masking(dtype: np.dtype, rank: int) -> Formula:
    return Formula(_kept, (dtype, np.dtype(bool), *[INDEX] * 2 * rank, dtype), dtype)


def has_one_index(layout: Layout, label: int) -> bool:
    """True if each entry that windows or a band store has one index along `label`."""
    return Index.of(label) in layout.indices or bool(layout.conditions)


def _index_in(layout: Layout, label: int, sizes: Sequence[int]) -> Any:
    """That index, for each stored entry."""
    grids = [lax.broadcasted_iota(INDEX, layout.shape, axis) for axis in range(len(layout.shape))]
    if Index.of(label) in layout.indices:
        return grids[layout.indices.index(Index.of(label))]
    # This is a band's row, which its equation gives from the column and the diagonal.
    ((equation, *_),), values = layout.conditions, {}
    for index, grid, size in zip(layout.indices, grids, layout.shape):
        for k in index.labels:
            own = jnp.arange(sizes[k], dtype=INDEX)
            values[k] = jnp.zeros(size, INDEX).at[index.at({k: own})].set(own)[grid]
    return (Index.of(label) - equation * equation.step(label)).at(values)


def reserved_bytes(contraction: Contraction, observed: Collection[int]) -> int:
    """The bytes of the masked copies of the operands and of the results."""
    if not observed:
        return 0
    holders = [
        i for i, labels in enumerate(contraction.inputs) if any(k in observed for k in labels)
    ]
    copies = footprint.of_operands(contraction, None if contraction.is_packable else holders)
    return 2 * copies + footprint.of_arrays(contraction, contraction.output)
