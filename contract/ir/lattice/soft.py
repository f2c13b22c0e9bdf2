"""Numbers for log and the tempered semirings, whose sum is a soft maximum of a cell's few terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.ir.lattice.compensated import Compensated, difference
from semiring.algebra import Dtypes
from semiring.elements import Parts, either
from semiring.recognition import Known

_LOG2_E = math.log2(math.e)
_MOST_COEFFICIENTS = 12
"""A longer polynomial is no faster than a logarithm."""


@functools.cache
def _series(most: int, dtype: np.dtype) -> list[float] | None:
    """log(1 + x) / x from 0 to `most`, in powers of x - most / 2, or None if that is too long."""
    # Chebyshev coefficients fall by the size of the ellipse through the singularity at -1.
    gain = (math.sqrt(most + 1) + 1) / (math.sqrt(most + 1) - 1)
    count = math.ceil(math.log(0.5 / np.finfo(dtype).eps, gain))
    if count > _MOST_COEFFICIENTS:
        return None
    fit = np.polynomial.Chebyshev.interpolate(lambda x: np.log1p(x) / x, count - 1, (0, most))
    scaled = np.polynomial.chebyshev.cheb2poly(fit.coef)
    return [float(c) / (most / 2) ** n for n, c in enumerate(scaled)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log1p(x: Any, most: int) -> Any:
    """log(1 + x) for x from 0 to `most`, by Estrin's scheme, whose steps overlap."""
    terms: list[Any] | None = _series(most, x.dtype)
    if terms is None:
        return jnp.log(1 + x)
    power = x - most / 2
    while len(terms) > 1:
        paired = [low + high * power for low, high in zip(terms[::2], terms[1::2])]
        terms, power = paired + terms[2 * len(paired) :], power * power
    return x * terms[0]


_log1p.defjvp(lambda most, xs, changes: (_log1p(xs[0], most), changes[0] / (1 + xs[0])))


def _farthest(dtype: np.dtype) -> float:
    """A term that lies this many temperatures behind the best has a share too small for a float."""
    return -math.log(2 * float(np.finfo(dtype).tiny))


@jax.custom_jvp
def _with_tangent_of(x: Any, model: Any) -> Any:
    """`x`, with the first derivative of `model`."""
    return x


_with_tangent_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _shares(rises: Sequence[Any], losers: Sequence[Any]) -> list[Any]:
    """Each term's share of a sum, from that of the loser in each round of a tournament."""
    leader = 1 - sum(losers[1:], losers[0])  # As a quotient it would round with a bias.
    later = []
    for rose, loser in zip(rises[::-1], losers[::-1]):
        later.append(jnp.where(rose, leader, loser))
        leader = jnp.where(rose, loser, leader)
    return [leader, *later[::-1]]


@dataclass(frozen=True)
class Soft(Compensated):
    """Log, or the tempered form of max-plus or min-plus, whose temperature is the one extra.

    A sum is its best term, plus a *gain* from the gaps to the others. Only those gaps are divided
    by the temperature, so nothing overflows, and at 0 the gain and its derivatives are 0.
    """

    selects = False

    @property
    def is_tempered(self) -> bool:
        """True if the algebra is the base of a tempered semiring, and not log."""
        return self.algebra.selects

    @property
    def extra_dtypes(self) -> Dtypes:
        return self.algebra.dtypes * self.is_tempered

    def total(self, terms: Sequence[Parts], extras: Parts) -> Parts:
        (high, low), rises, gaps = self._tournament(terms)
        if not gaps:
            return high if self.has_low_tangents else _with_tangent_of(high, terms[0][0]), low
        t = extras[0] if self.is_tempered else high.dtype.type(1)
        rate = _LOG2_E / jnp.where(t > 0, t, 1) if self.is_tempered else _LOG2_E
        are_near = [gap < t * _farthest(high.dtype) for gap in gaps]
        octaves = [jnp.where(is_near, gap, 0) * -rate for is_near, gap in zip(are_near, gaps)]
        ratios = [jnp.where(is_near, jnp.exp2(x), 0) for is_near, x in zip(are_near, octaves)]
        rest = sum(ratios[1:], ratios[0])
        gain, unit = _log1p(rest, len(ratios)), -t if self._minimises else t
        low = self._low(low + (gain * unit if self.is_tempered else gain))
        if self.has_low_tangents:
            return high, low
        # Each term's share is one number, which is all that a backward pass then has to keep.
        losers = [ratio * (1 / (1 + rest)) for ratio in ratios]
        entropy = gain - sum(share * x for share, x in zip(losers, octaves)) / _LOG2_E
        slopes = lax.stop_gradient([*_shares(rises, losers), entropy])
        linear = sum(slope * x for slope, x in zip(slopes, [*(x for x, _ in terms), unit]))
        return _with_tangent_of(high, linear), low

    @property
    def _minimises(self) -> bool:
        return self.algebra.known_add is Known.MIN

    def _tournament(self, terms: Sequence[Parts]) -> tuple[Parts, list[Any], list[Any]]:
        """The best term, whether each later one took the lead, and each loser's gap to the best.

        A term that is NaN counts as zero. Its gap may be NaN, like that between equal infinities.
        """
        (first, low), zero = terms[0], self.zero[0]
        best = jnp.where(first < zero if self._minimises else first > zero, first, zero), low
        rises: list[Any] = []
        gaps: list[Any] = []
        for term in terms[1:]:
            lead = difference(best, term) if self._minimises else difference(term, best)
            rises.append(lead > 0)
            best = either(rises[-1], term, best)
            gaps = [gap + jnp.where(rises[-1], lead, 0) for gap in gaps]
            # At a tie the slope of `abs` would not match the choice of the best.
            gaps.append(jnp.where(rises[-1], lead, -lead) if self.has_low_tangents else abs(lead))
        return best, rises, gaps
