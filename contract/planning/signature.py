"""The `Signature` of a call: its operands' shapes and types, and how they become elements."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from semiring.algebra import Algebra, Dtypes
from semiring.elements import Parts
from semiring.monoid import Mapper
from semiring.operator import Operator

Type = tuple[Any, bool]
"""A dtype, and whether it is weak, as that of a Python number is."""
Form = tuple[tuple[int, ...], Any]
"""An operand's shape, and its `Type`. A tuple operand has a tuple of its parts' types."""


def is_tuple(types: Any) -> bool:
    """True for the types of a tuple operand."""
    return isinstance(types[0], tuple)


class Signature(NamedTuple):
    """Calls with equal signatures run the same compiled code."""

    forms: tuple[Form, ...]
    algebra: Algebra
    lifts: tuple[tuple[Type, Operator], ...] = ()
    """The semiring's `lift`, traced for each type of plain array among the operands."""
    mapper: Mapper | None = None
    """In `map_reduce`, the function that takes the place of `mul`."""
    hard: Signature | None = None
    """In a tempered semiring, the signature of its base, by which operands become elements and
    elements become results. `algebra` is then log, in which the job runs between the two."""

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple([shape for shape, _ in self.forms])

    @property
    def without_shapes(self) -> Signature:
        """A key for compiled code that leaves it to `jit` to tell shapes apart."""
        return Signature((), *self[1:])

    @property
    def external(self) -> Signature:
        """The signature that the user's operands and results have."""
        return self.hard or self

    def returning(self, dtypes: Dtypes) -> Signature:
        """The same call with results of these dtypes."""
        if self.hard:
            return self._replace(hard=self.hard.returning(dtypes))
        return self._replace(algebra=replace(self.algebra, result_dtypes=dtypes).interned())

    def elements(self, x: Any, position: int = 0) -> Parts:
        """The operand at `position` in the dtypes of the computation."""
        if self.mapper:
            pairs = zip(x if isinstance(x, tuple) else (x,), self.mapper.operands[position])
            return tuple(jnp.asarray(part).astype(dtype) for part, dtype in pairs)
        if self.lifts and not isinstance(x, tuple):
            aval = jax.typeof(x)
            lifts = dict(self.lifts)
            lift = lifts.get((aval.dtype, aval.weak_type)) or lifts[aval.dtype, not aval.weak_type]
            x = lift(x)
            if self.algebra.rules:
                return self.algebra.rules.admit_lifted(x, self.algebra)
        return self.algebra.convert(x if isinstance(x, tuple) else (x,))
