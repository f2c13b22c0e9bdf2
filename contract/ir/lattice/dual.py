"""A cell on dual numbers, whose gradient is the Hessian of its base times a change."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from contract.ir.lattice.cell import Cell, Outcome, Place, Read
from semiring.algebra import Dtypes
from semiring.elements import Parts


@dataclass(frozen=True)
class DualCell(Cell):
    """The tangents follow the slots, the reads and the inputs of `base`."""

    base: Cell
    changed: tuple[int, ...]
    """The inputs of the base that have tangents."""

    @property
    def blank(self) -> Parts:
        slots = self.base.slots
        return (*self.base.blank, *(slots[i].type(0) for i in self.base.moving_slots))

    @property
    def tangent_slots(self) -> dict[int, int]:
        """For each slot of the base that has a derivative, the slot of its tangent."""
        return {slot: len(self.base.slots) + i for i, slot in enumerate(self.base.moving_slots)}

    @property
    def moving_slots(self) -> list[int]:
        return [*self.base.moving_slots, *self.tangent_slots.values()]

    @functools.cached_property
    def reads(self) -> tuple[Read, ...]:
        reads, slots = self.base.reads, self.tangent_slots
        return (*reads, *(x._replace(slot=slots[x.slot]) for x in reads if x.slot in slots))

    @property
    def inputs(self) -> Dtypes:
        return (*self.base.inputs, *(self.base.inputs[i] for i in self.changed))

    @property
    def value(self) -> tuple[int, ...]:
        """The tangents of the base's value."""
        return tuple(self.tangent_slots[i] for i in self.base.value if i in self.tangent_slots)

    @property
    def value_dtypes(self) -> Dtypes:
        return tuple(self.slots[slot] for slot in self.value)

    def __call__(self, sources: Parts, inputs: Parts, place: Place) -> Outcome:
        base, reads, count = self.base, len(self.base.reads), len(self.base.inputs)
        function, primals = base.as_function(sources[:reads], inputs[:count], place, self.changed)
        # A mask has no tangent, and outside the grid a tangent may hold any bits.
        changes = (
            jnp.where(place.is_inside & (abs(inputs[i]) < np.inf), change, 0)
            for i, change in zip(self.changed, inputs[count:])
        )
        tangents = (*sources[reads:], *changes)
        _, slopes, outcome = jax.jvp(function, primals, tangents, has_aux=True)
        return Outcome((*outcome.slots, *slopes), (), ())
