"""Sums and products of whole arrays of semiring elements, inside traced code.

Tiles, collectives and algorithms all add arrays here. Each operation has the rules of an einsum
step for NaN, ties and derivatives, so a sum gives the same answer however it is split.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from contract.backends.target import Target
from contract.ir.program import Labels
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.choice import mapped_reducer, reducer_for
from contract.primitives.program import run_fold
from semiring.algebra import Algebra
from semiring.elements import Parts
from semiring.operator import Operator, make_operator


def entrywise(reducer: Reducer, *terms: Parts) -> Parts:
    """Reduce a few terms in `jax.numpy`, entry by entry. Each term is given as its inputs."""
    index = reducer.index_dtype.type(0)
    state = reducer.term(terms[0], index)
    for inputs in terms[1:]:
        state = reducer.absorb(state, inputs, index)
    return reducer.finish(state, terms[0])


def add_entries(algebra: Algebra, a: Parts, b: Parts, captured: Parts = ()) -> Parts:
    """`a + b` in `jax.numpy`, for use inside a reducer. It lacks a step's derivative."""
    shared = captured[: len(algebra.captured)]
    return entrywise(reducer_for(algebra, 1, True), (*a, *shared), (*b, *shared))


def fold(
    reducer: Reducer, inputs: Sequence[tuple[Any, Labels]], kept: Labels, target: Target
) -> Parts:
    """Run one fold, which sums the labels that are not `kept`. Labels count up from 0."""
    summed = {label for _, labels in inputs for label in labels} - set(kept)
    return tuple(run_fold(reducer, inputs, kept, tuple(sorted(summed)), target))


def identity(algebra: Algebra, shape: tuple[int, ...]) -> Parts:
    """Identity matrices along the last two axes."""
    diagonal = jnp.broadcast_to(jnp.eye(shape[-1], dtype=bool), shape)
    return tuple(jnp.where(diagonal, one, zero) for one, zero in zip(algebra.one, algebra.zero))


def filled(element: Parts, model: Parts) -> Parts:
    """Arrays like those of `model`, which hold `element` everywhere."""
    return tuple(lax.full_like(x, part) for x, part in zip(model, element))


@dataclass(frozen=True)
class Operations:
    """An algebra's operations on arrays, with the values that its operators close over."""

    algebra: Algebra
    captured: Parts
    target: Target
    is_monoid: bool = field(default=False, kw_only=True)
    """True if the algebra holds only the `reduce` of a `map_reduce`, which applies as written."""

    def reducer(self, arity: int, sums: bool) -> Reducer:
        if self.is_monoid:
            return mapped_reducer(
                self.algebra, unchanged_map(self.algebra), self.algebra.dtypes, sums
            )
        return reducer_for(self.algebra, arity, sums)

    def contract(self, operands: Sequence[tuple[Parts, Labels]], kept: Labels) -> Parts:
        """The sum, over the labels that are not `kept`, of the product of one or two operands."""
        sums = any(label not in kept for _, labels in operands for label in labels)
        inputs = [(x, labels) for parts, labels in operands for x in parts]
        inputs += [(x, ()) for x in self.captured[: len(self.algebra.captured)]]
        return fold(self.reducer(len(operands), sums), inputs, kept, self.target)

    def matmul(self, a: Parts, b: Parts) -> Parts:
        batch = tuple(range(3, a[0].ndim + 1))
        return self.contract([(a, (*batch, 0, 1)), (b, (*batch, 1, 2))], (*batch, 0, 2))

    def sum(self, stacked: Parts) -> Parts:
        """The sum along the first axis."""
        count, *shape = stacked[0].shape
        if 0 in shape:
            return tuple(x[0] for x in stacked)
        if self.algebra.is_plus_times:
            return (stacked[0].sum(0, dtype=stacked[0].dtype),)
        flat = tuple(x.reshape(count, -1) for x in stacked)
        return tuple(x.reshape(shape) for x in self.contract([(flat, (0, 1))], (1,)))

    def add(self, a: Parts, b: Parts) -> Parts:
        """The sum of two arrays of one shape. In a tie, `a` wins."""

        def as_step(a: Parts, b: Parts) -> Parts:
            return self.sum(tuple(map(jnp.stack, zip(a, b))))

        if not self.algebra.selects or self.algebra.captured:
            return as_step(a, b)
        # XLA fuses an entrywise maximum with its neighbours, so only the derivative takes a step.
        fused = jax.custom_jvp(lambda a, b: entrywise(self.reducer(1, True), a, b))
        fused.defjvp(lambda primals, tangents: jax.jvp(as_step, primals, tangents))
        return fused(a, b)


def unchanged_map(algebra: Algebra) -> Operator:
    """The `map` of a `map_reduce` that only reduces."""
    return make_operator(_unchanged, algebra.dtypes, _unchanged)[0]


def _unchanged(*parts: Any) -> Parts:
    return parts
