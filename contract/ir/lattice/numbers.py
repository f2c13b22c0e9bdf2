"""The numbers in which a lattice holds its states, with their sums and products.

All take a NaN weight for zero. A weight that they may get wrong is a *suspect*, and the lattice
then runs once more: in `Poison` to find the values that are NaN, or in `WideNumbers`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.ir.recurrence import beats
from semiring.algebra import Algebra, Dtypes
from semiring.elements import Parts, either, is_float
from semiring.recognition import Known
from semiring.tempering import soft_maximum
from semiring.wide import Wide, wide_form


def inexact(dtypes: Sequence[Any]) -> list[int]:
    """The positions of the dtypes that have derivatives."""
    return [i for i, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.inexact)]


def _inexact_parts(element: Parts) -> list[Any]:
    return [element[i] for i in inexact([x.dtype for x in element])]


def _has_infinity(element: Parts) -> Any:
    """True if a part is infinite, or is a NaN that arithmetic on an infinity has made."""
    return functools.reduce(operator.or_, (~(abs(x) < np.inf) for x in _inexact_parts(element)))


@dataclass(frozen=True)
class Numbers:
    """Any semiring's own elements. `extras` are scalars, such as those its operators close over."""

    algebra: Algebra

    @property
    def weight_dtypes(self) -> Dtypes:
        return self.algebra.dtypes

    @property
    def extra_dtypes(self) -> Dtypes:
        return self.algebra.captured

    @property
    def zero(self) -> Parts:
        return self.algebra.zero

    @property
    def one(self) -> Parts:
        return self.algebra.one

    @property
    def selects(self) -> bool:
        """True if a sum is the term that `beats` the others."""
        return self.algebra.selects

    @property
    def shown(self) -> int:
        """How many parts of the last state make up the lattice's value. They come first."""
        return len(self.zero)

    @property
    def value_dtypes(self) -> Dtypes:
        return tuple(x.dtype for x in self.zero[: self.shown])

    @property
    def moving(self) -> list[int]:
        """The parts that have derivatives."""
        return inexact([x.dtype for x in self.zero])

    @property
    def for_tangents(self) -> Numbers:
        """Numbers with the same values, whose tangents are as exact as those."""
        return self

    @property
    def for_kernels(self) -> Numbers:
        """Numbers that are as exact as these and faster, but that XLA may lack."""
        return self

    def is_suspect(self, weight: Parts, extras: Parts) -> Any:
        flags = map(self.algebra.outside, _inexact_parts(weight))
        return functools.reduce(operator.or_, flags, np.False_)

    def admitted(self, weight: Parts, is_inside: Any) -> Parts:
        """A weight as one of these numbers. Outside the grid it may hold any bits."""
        return either(is_inside & ~Numbers.is_suspect(self, weight, ()), weight, self.algebra.zero)

    def result(self, element: Parts) -> Parts:
        """One of these numbers as an element of the algebra."""
        return element

    def beats(self, a: Parts, b: Parts) -> Any:
        return a[0] < b[0] if self.algebra.known_add is Known.MIN else a[0] > b[0]

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        algebra = self.algebra
        if self._shields:
            is_zero = self._is_zero(a) | self._is_zero(b)
        elif algebra.rules or algebra.annihilates or not self.moving:
            return algebra.annihilating_mul(a, b, extras)
        else:  # Zero also stands for a walk that does not exist, so it must annihilate an infinity.
            is_zero = self._is_zero(a) & _has_infinity(b) | self._is_zero(b) & _has_infinity(a)
        a, b = (either(is_zero, self.one, x) for x in (a, b))
        return either(is_zero, self.zero, algebra.annihilating_mul(a, b, extras))

    def add(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        if self.algebra.known_add is Known.LOGADDEXP:  # JAX's own has NaN slopes at infinities.
            return (soft_maximum(1, *a, *b),)
        return self.algebra.add(a, b, extras)

    def total(self, terms: Sequence[Parts], extras: Parts) -> Parts:
        return functools.reduce(lambda a, b: self.add(a, b, extras), terms)

    def settled(self, element: Parts) -> Parts:
        """A sum as a state holds it."""
        return element

    @property
    def _shields(self) -> bool:
        """True if zero is kept from a user's operators, whose derivative there may be NaN."""
        is_infinite = is_float(self.zero[0].dtype) and bool(np.isinf(self.zero[0]))
        return not self.algebra.rules and (self.selects or is_infinite)

    def _is_zero(self, element: Parts) -> Any:
        return functools.reduce(operator.and_, map(operator.eq, element, self.zero))


class BareNumbers(Numbers):
    """Numbers that need no guard, as their sum selects and a product that is NaN never wins."""

    def admitted(self, weight: Parts, is_inside: Any) -> Parts:
        return weight

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        return self.algebra.mul(a, b, extras)


class WrappingIntegers(Numbers):
    """Tropical integers by wrapping adds. The one extra is `largest_weight` for the grid.

    Zero is held as a quarter of the range. No walk's weights add up to a quarter of that, so no sum
    wraps, and a sum with zero in it stays beyond all the finite ones.
    """

    @property
    def extra_dtypes(self) -> Dtypes:
        return self.algebra.dtypes

    @property
    def _quarter(self) -> int:
        return 1 << (8 * self.algebra.itemsize - 2)

    @property
    def zero(self) -> Parts:
        # Two of the positive stand-ins must still fit, hence one less.
        stand_in = self._quarter - 1 if self.algebra.known_add is Known.MIN else -self._quarter
        return (self.algebra.dtypes[0].type(stand_in),)

    def largest_weight(self, factors: int) -> Any:
        """The greatest magnitude that is not suspect, if a walk has so many weights."""
        return self.algebra.dtypes[0].type(self._quarter // 4 // factors)

    def is_suspect(self, weight: Parts, extras: Parts) -> Any:
        (x,), (most,) = weight, extras
        # As one comparison, since LLVM repacks the masks of several to combine them.
        unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
        shifted = jnp.where(x == self.algebra.zero[0], 0, x) + most
        return shifted.astype(unsigned) > (most + most).astype(unsigned)

    def admitted(self, weight: Parts, is_inside: Any) -> Parts:
        return either(self.beats(weight, self.zero), weight, self.zero)

    def result(self, element: Parts) -> Parts:
        return either(self.beats(element, (self.zero[0] // 2,)), element, self.algebra.zero)

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        return (a[0] + b[0],)


class WideNumbers(Numbers):
    """Floats with an exponent of their own, or integers of twice the digits."""

    @property
    def _wide(self) -> Wide:
        wide = wide_form(self.algebra)
        assert wide is not None
        return wide

    @property
    def zero(self) -> Parts:
        return self._wide.algebra.zero

    @property
    def one(self) -> Parts:
        return self._wide.algebra.one

    def admitted(self, weight: Parts, is_inside: Any) -> Parts:
        return self._wide.split(*super().admitted(weight, is_inside))

    def result(self, element: Parts) -> Parts:
        return (self._wide.join(*element),)

    def beats(self, a: Parts, b: Parts) -> Any:
        return beats(self._wide.algebra, a, b, ())

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        if not self.algebra.saturates:
            # Beyond an edge of the grid lies zero, which must annihilate an infinite weight there.
            is_void = (a[1] == 0) & _has_infinity(b) | (b[1] == 0) & _has_infinity(a)
            a, b = (either(is_void, self.zero, x) for x in (a, b))
        return self._wide.algebra.mul(a, b)

    def add(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        return self._wide.algebra.add(a, b)


class Poison(Numbers):
    """Flags that say whether any walk reaches a state, and whether one that does has a NaN in it.

    A weight has one more part, which is false where it is absent.
    """

    REACHED, POISONED = np.int32(1), np.int32(3)

    selects = False
    extra_dtypes = ()
    zero, one = (np.int32(0),), (REACHED,)

    @property
    def weight_dtypes(self) -> Dtypes:
        return (*self.algebra.dtypes, np.dtype(bool))

    def is_suspect(self, weight: Parts, extras: Parts) -> Any:
        return np.False_

    def admitted(self, weight: Parts, is_inside: Any) -> Parts:
        flags = jnp.where(super().is_suspect(weight[:-1], ()), self.POISONED, self.REACHED)
        return either(weight[-1], (flags,), self.zero)

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        return either((a[0] & b[0]) != 0, (a[0] | b[0],), self.zero)

    def add(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        return (a[0] | b[0],)
