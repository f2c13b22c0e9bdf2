"""Sweeps over a batch that is cut across devices, which run on each portion of it apart.

A sweep reads flat arrays, or sums over the batch, and for either XLA would gather it. Each function
here but `value` takes a sweep, and then that sweep's own arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from contract.execution.contraction import Contraction
from contract.execution.operations import Operations
from contract.execution.step_builder import Operands
from contract.execution.sweeps.decode import ranks
from contract.execution.sweeps.marginals import Targets
from contract.primitives.data_parallel import devices_of, joined, split
from semiring.elements import Parts

_Sweep = Callable[..., Any]


class Portion(NamedTuple):
    """The walkers of one of so many `portions` of a batch."""

    number: Any = 0
    portions: int = 1
    repeats: int = 1
    """The extent of the axes in front of the batch's: those of the draws, and of other outputs."""

    def noise(self, generate: Callable[..., Any], key: Any, like: Any) -> Any:
        """A random number for each walker, which does not depend on how the batch is cut."""
        if self.portions == 1:
            return generate(key, like.shape, like.dtype)
        shape = self.repeats, self.portions, like.size // self.repeats
        return generate(key, shape, like.dtype)[:, self.number].ravel()


class _Batch(NamedTuple):
    """The first output label that can be sliced, in more than one portion."""

    contraction: Contraction
    label: int
    portions: int

    @staticmethod
    def of(contraction: Contraction, operands: Operands) -> _Batch | None:
        fixed = contraction.sliding | contraction.costly_cuts
        label = next((k for k in contraction.output if k not in fixed), None)
        if label is None:
            return None
        portions = math.gcd(contraction.sizes[label], devices_of(jax.tree.leaves(operands)))
        return _Batch(contraction, label, portions) if portions > 1 else None

    def map(self, function: Callable[[Contraction, list[Parts], Any], Any], operands: Any) -> Any:
        """The stacked results of a function of a portion's contraction, operands and number."""
        contraction, label, portions = self
        block = contraction.resized({label: contraction.sizes[label] // portions})
        every = contraction.unpacked(operands)
        cut = {
            i: tuple(split(x, labels.index(label), portions) for x in parts)
            for i, parts in enumerate(every)
            if label in (labels := contraction.stored_labels(i))
        }

        def of_portion(own: dict[int, Parts], number: Any) -> Any:
            return function(block, [own.get(i, parts) for i, parts in enumerate(every)], number)

        return jax.vmap(of_portion)(cut, jnp.arange(portions))

    def joined(self, stacked: Any, labels: Sequence[int | None]) -> Any:
        """Whole arrays from the results of `map`, whose last axes have these labels."""

        def whole(x: Any) -> Any:
            shape, axis = list(x.shape[1:]), x.ndim - 1 - len(labels) + labels.index(self.label)
            shape[axis] *= self.portions
            return joined(x, axis, tuple(shape))

        return jax.tree.map(whole, stacked)


def value(contraction: Contraction, operands: Operands, captured: Parts) -> Parts:
    """The contraction's value. Only one with a sparse operand may need portions.

    Its steps do not know which label is the batch, so they could join it to another or cut another.
    """
    ends = contraction.costly_cuts
    is_mixed = ends and (
        len(contraction.steps) > 1 or len(set().union(*contraction.inputs) - ends) > 1
    )
    if not (batch := _Batch.of(contraction, operands) if is_mixed else None):
        return contraction.value(operands, captured)
    found = batch.map(lambda block, own, _: block.value(own, captured), operands)
    return batch.joined(found, contraction.output)


def decode(sweep: _Sweep, contraction: Contraction, operands: Operands, captured: Parts) -> Any:
    # The winners of a single step keep the batch as their first axis, unless they have ranks.
    is_flat = len(contraction.steps) > 1 or ranks(contraction)
    if not (batch := _Batch.of(contraction, operands) if is_flat else None):
        return sweep(contraction, operands, captured)
    found = batch.map(lambda block, own, _: sweep(block, own, captured), operands)
    return batch.joined(found, contraction.output)


def sample(
    sweep: _Sweep,
    contraction: Contraction,
    operands: Operands,
    captured: Parts,
    key: Any,
    shape: tuple[int, ...],
    spare_bytes: float,
) -> Any:
    if 0 in shape or not (batch := _Batch.of(contraction, operands)):
        return sweep(contraction, operands, captured, key, shape, spare_bytes, Portion())
    output, portions = contraction.output, batch.portions
    repeats = math.prod(shape) * contraction.extent(output[: output.index(batch.label)])

    def of_portion(block: Contraction, own: list[Parts], number: Any) -> Any:
        portion = Portion(number, portions, repeats)
        return sweep(block, own, captured, key, shape, spare_bytes, portion)

    return batch.joined(batch.map(of_portion, operands), output)


def marginals(
    sweep: _Sweep, contraction: Contraction, operands: Operands, captured: Parts, of: Targets
) -> Any:
    if not (batch := _Batch.of(contraction, operands)):
        return sweep(contraction, operands, captured, of)
    found = batch.map(lambda block, own, _: sweep(block, own, captured, of), operands)
    axes: Sequence[Any] = of or list(map(contraction.stored_labels, range(len(found))))
    operations = contraction.operations(captured)
    return [
        batch.joined(parts, labels) if batch.label in labels else _total(operations, parts)
        for parts, labels in zip(found, axes)
    ]


def _total(operations: Operations, stacked: Parts) -> Parts:
    """The sum over portions, for which a device holds two of them at a time.

    XLA has no all-reduce for our operators, and would gather every portion for a single fold. So
    each portion adds the one that lies 1, 2, 4, ... places on, which leaves the sum in the first.
    """
    count, *shape = stacked[0].shape
    if operations.algebra.is_plus_times or 0 in shape:
        return operations.sum(stacked)
    sums = tuple(x.reshape(count, -1) for x in stacked)
    for distance in (2**k for k in range((count - 1).bit_length())):
        shift = (-distance, distance, 0), (0, 0, 0)
        pairs = tuple(
            jnp.stack([x, lax.pad(x, jnp.asarray(zero, x.dtype), shift)], 1)
            for x, zero in zip(sums, operations.algebra.zero)
        )
        sums = operations.contract([(pairs, (0, 1, 2))], (0, 2))
    return tuple(x[0].reshape(shape) for x in sums)
