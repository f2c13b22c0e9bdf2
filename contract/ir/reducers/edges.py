"""The reducers of sums over edges that also return what their derivatives need."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.ir.reducers.logsum import LogSum
from contract.ir.reducers.selection import Selection
from contract.ir.reducers.wrapper import Proxy
from semiring.algebra import Dtypes
from semiring.elements import Parts


@dataclass(frozen=True)
class _SameTerms(Proxy):
    """It has the state and the terms of `base`."""

    @property
    def name(self) -> str:
        return self.base.name

    @property
    def index_dtype(self) -> np.dtype:
        return self.base.index_dtype

    def absorb(self, state: Parts, inputs: Parts, index: Any) -> Parts:
        return self.base.absorb(state, inputs, index)


@dataclass(frozen=True)
class WinningEdge(_SameTerms):
    """The best term and its index. Indices need not rise, so a tie goes to the earlier state."""

    base: Selection
    """It is `indexed`."""

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        best, takes_b = self.base.merge((a[0], np.False_), (b[0], np.True_), inputs)
        return best, jnp.where(takes_b, b[1], a[1])


@dataclass(frozen=True)
class CorrectedLogSum(_SameTerms):
    """A logsumexp, and the factor that makes the weights exp(term - result) add up to 1.

    The factor undoes the rounding of a large result. It is 0 where that is not finite.
    """

    base: LogSum

    @property
    def results(self) -> Dtypes:
        return self.base.results * 2

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        peak, logarithm = state[0], jnp.log(state[1])
        value = peak + logarithm
        return value, jnp.where(jnp.abs(value) < np.inf, jnp.exp((value - peak) - logarithm), 0)
