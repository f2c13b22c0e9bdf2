"""Samples of a batch that is cut across devices, which are drawn for each portion of it apart.

The walkers of a sample read their terms from flat arrays, which XLA would gather.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from contract.execution.contraction import Contraction
from contract.execution.step_builder import Operands
from contract.primitives.data_parallel import devices_of, joined, split
from semiring.elements import Parts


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


def in_portions(
    sample: Callable[..., tuple[Parts, Any]],
    contraction: Contraction,
    operands: Operands,
    captured: Parts,
    key: Any,
    shape: tuple[int, ...],
    spare_bytes: float,
) -> tuple[Parts, Any]:
    """A sweep like `sweeps.sample`. Its batch is the first output label that can be sliced."""
    output, fixed = contraction.output, contraction.sliding | contraction.costly_cuts
    label = next((k for k in output if k not in fixed), None)
    size = 1 if label is None or 0 in shape else contraction.sizes[label]
    count = 1 if size == 1 else math.gcd(size, devices_of(jax.tree.leaves(operands)))
    if label is None or count == 1:
        return sample(contraction, operands, captured, key, shape, spare_bytes, Portion())
    at, block = output.index(label), contraction.resized({label: size // count})
    repeats = math.prod(shape) * contraction.extent(output[:at])
    every = list(contraction.unpacked(operands))
    cut = {
        i: tuple(split(x, labels.index(label), count) for x in parts)
        for i, parts in enumerate(every)
        if label in (labels := contraction.stored_labels(i))
    }

    def of_portion(number: Any, own: dict[int, Parts]) -> tuple[Parts, Any]:
        inputs = [own.get(i, parts) for i, parts in enumerate(every)]
        portion = Portion(number, count, repeats)
        return sample(block, inputs, captured, key, shape, spare_bytes, portion)

    value, draws = jax.vmap(of_portion)(jnp.arange(count), cut)
    whole, leading = contraction.shape(output), (len(contraction.summed), *shape)
    value = tuple(joined(x, at, whole) for x in value)
    return value, joined(draws, len(leading) + at, leading + whole)
