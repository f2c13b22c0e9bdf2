"""Numbers for a `mul` that adds floats, whose rounding errors do not grow along a walk.

A chain shifts its state by the best entry at each step. The cells of a lattice are found in no one
order, so each state carries twice the digits of a weight instead.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.ir.lattice.numbers import BareNumbers, Numbers
from semiring.algebra import Dtypes
from semiring.elements import Parts, either, rounding_error


def difference(a: Parts, b: Parts) -> Any:
    """`a - b` for two pairs of a high and a low float. It is NaN between equal infinities."""
    return (a[0] - b[0]) + (a[1] - b[1])


@dataclass(frozen=True)
class Compensated(Numbers):
    """A *high* float, and a *low* one that holds what rounding has taken from it.

    The low float is always finite. In a state it is less than a rounding of the high one.
    """

    has_low_tangents: bool = False
    """True if tangents are such pairs too. Otherwise the high float has the whole derivative."""

    @property
    def zero(self) -> Parts:
        return *self.algebra.zero, *(dtype.type(0) for dtype in self.algebra.dtypes)

    @property
    def one(self) -> Parts:
        return *self.algebra.one, *(dtype.type(0) for dtype in self.algebra.dtypes)

    @property
    def shown(self) -> int:
        return len(self.algebra.dtypes)

    @property
    def moving(self) -> list[int]:
        return list(range(len(self.zero) if self.has_low_tangents else self.shown))

    @property
    def for_tangents(self) -> Numbers:
        return replace(self, has_low_tangents=True)

    @property
    def for_kernels(self) -> Numbers:
        doubles = self.selects and self.algebra.dtypes[0] == np.float32
        return Doubled(self.algebra) if doubles else self

    def admitted(self, weight: Parts, is_inside: Any) -> Parts:
        return weight

    def beats(self, a: Parts, b: Parts) -> Any:
        return super().beats((difference(a, b),), (0,))

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        high = a[0] + b[0]
        return high, self._low(a[1] + rounding_error(a[0], b[0], high))

    def settled(self, element: Parts) -> Parts:
        highs, lows = element[: self.shown], element[self.shown :]
        sums = [high + low for high, low in zip(highs, lows)]
        errors = (low - (total - high) for high, low, total in zip(highs, lows, sums))
        return *sums, *(self._low(jnp.where(abs(x) < np.inf, x, 0)) for x in errors)

    def _low(self, x: Any) -> Any:
        return x if self.has_low_tangents else lax.stop_gradient(x)


class Doubled(BareNumbers):
    """float64 states for float32 weights, which take a kernel fewer instructions than pairs do."""

    @property
    def zero(self) -> Parts:
        return (np.float64(self.algebra.zero[0]),)

    @property
    def one(self) -> Parts:
        return (np.float64(self.algebra.one[0]),)

    @property
    def value_dtypes(self) -> Dtypes:
        return self.algebra.dtypes

    def admitted(self, weight: Parts, is_inside: Any) -> Parts:
        return (weight[0].astype(np.float64),)

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        return (a[0] + b[0],)


@dataclass(frozen=True)
class Expectations(Compensated):
    """A log weight and a mean, and then their low floats. A sum is found beside its best term."""

    has_low_tangents: bool = True

    def admitted(self, weight: Parts, is_inside: Any) -> Parts:
        return Numbers.admitted(self, weight, is_inside)

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        highs = self.algebra.mul(a[:2], b)
        lows = tuple(low + rounding_error(*x) for low, *x in zip(a[2:], a, b, highs))
        return *highs, *either(jnp.isfinite(highs[0]), lows, self.one[2:])

    def total(self, terms: Sequence[Parts], extras: Parts) -> Parts:
        if len(terms) == 1:
            return terms[0]
        best = functools.reduce(lambda a, b: either(b[0] > a[0], b, a), terms)
        shifts = [jnp.where(jnp.isfinite(best[0]) & jnp.isfinite(x), x, 0) for x in best[:2]]
        shifted = (tuple((x[i] - shifts[i]) + x[2 + i] for i in range(2)) for x in terms)
        return self.settled((*shifts, *functools.reduce(self.algebra.add, shifted)))
