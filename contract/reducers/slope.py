"""Sums of weighted terms: the derivatives of sums and of logsumexps, to any order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from contract.reducers.base import Reducer
from contract.reducers.logsum import BOOL, LogSum
from semiring.algebra import Dtypes
from semiring.elements import Parts


class Summand(Protocol):
    """One term of an ordinary sum, as a differentiable function of a fold's inputs."""

    @property
    def gate(self) -> int | None: ...

    @property
    def dtypes(self) -> Dtypes: ...

    @property
    def results(self) -> Dtypes: ...

    def summand(self, inputs: Parts) -> Any: ...


@dataclass(frozen=True)
class Exponential:
    """exp(term - peak). After a log step's inputs come the peak and, if `gated`, a gate."""

    step: LogSum
    gated: bool

    @property
    def gate(self) -> int | None:
        return len(self.dtypes) - 1 if self.gated else None

    @property
    def dtypes(self) -> Dtypes:
        return self.step.dtypes + self.results + (BOOL,) * self.gated

    @property
    def results(self) -> Dtypes:
        return self.step.algebra.dtypes

    def summand(self, inputs: Parts) -> Any:
        count = len(self.step.dtypes)
        gap = self.step.product(inputs[:count])[0] - inputs[count]
        # The gap is NaN for zero times infinity. The lower bound also blocks its derivative.
        return jnp.exp(jnp.where(gap > -1000, gap, -1000))


@dataclass(frozen=True)
class Slope(Reducer):
    """The sum of `base`'s derivative in its input `position`, times one more input.

    It is linear in that last input, so its transpose is itself with other labels kept.
    """

    base: Summand
    position: int

    name = "weighted sum"
    is_linear = True
    sums_products = True

    @property
    def gate(self) -> int | None:  # type: ignore[override]
        return self.base.gate

    @property
    def dtypes(self) -> Dtypes:
        return self.base.dtypes + self.results

    @property
    def results(self) -> Dtypes:
        return self.base.results

    @property
    def identity(self) -> Parts:
        return (np.zeros((), self.results[0])[()],)

    def summand(self, inputs: Parts) -> Any:
        *point, factor = inputs

        def along(x: Any) -> Any:
            return self.base.summand((*point[: self.position], x, *point[self.position + 1 :]))

        x = point[self.position]
        return jax.jvp(along, (x,), (jnp.ones_like(x),))[1] * factor

    def term(self, inputs: Parts, index: Any) -> Parts:
        return (self.summand(inputs),)

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return (a[0] + b[0],)
