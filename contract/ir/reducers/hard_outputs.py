"""The exact stages for the *hard* outputs of a log product, which its exponentials cannot reach.

A hard output is summed in one pass for its greatest term, and one for the terms near that. Each
stage has the input "needed", so that a product with no hard output pays for none of them.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.ir.program import ProgramBuilder, View
from contract.ir.reducers.base import Inputs, Reducer
from contract.ir.reducers.selection import Selection
from contract.ir.reducers.tangents import OrdinarySum
from semiring.algebra import Dtypes
from semiring.elements import Parts

BOOL = np.dtype(bool)
OPERANDS = "a", "b", "row_peak", "column_peak"
"""The first inputs of each stage of a log product."""
_MARGIN = 8
"""In machine epsilons, a margin that covers the roundings of a term, its gaps and their budget."""


def any_hard(marks: View, builder: ProgramBuilder) -> View:
    """Add a fold for the input "needed": one flag that is true if any output is hard."""
    return builder.fold(AnyHard(marks.dtype), [marks], (), marks.labels)[0]


def hard_flags(inverse: View, needed: View, builder: ProgramBuilder) -> View:
    """Add a fold for the input "gate", from the inverses of a detailed product."""
    return builder.fold(IsHard(inverse.dtype), [inverse, needed], inverse.labels, ())[0]


def hard_details(value: Any, peak: Any, total: Any) -> Any:
    """Minus the factor that turns exp(term - value) into a weight, and 0 for no finite value.

    It makes up for the rounding of a large value. Its sign tells a hard output from the others.
    """
    return jnp.where(jnp.abs(value) < np.inf, -jnp.exp(value - peak) / total, 0)


@dataclass(frozen=True)
class AnyHard(Reducer):
    """Whether any mark is that of a hard output: a true flag, or a negative inverse."""

    dtype: np.dtype

    name = "any hard"
    results = (BOOL,)
    identity = (np.int32(0),)
    """A boolean state would take 64 lanes, and kernels that are slow to compile."""

    @property
    def inputs(self) -> Inputs:
        return {"mark": self.dtype}

    def term(self, inputs: Parts, index: Any) -> Parts:
        return ((inputs[0] if self.dtype == BOOL else inputs[0] < 0).astype(np.int32),)

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return (a[0] | b[0],)

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        return (state[0] != 0,)


@dataclass(frozen=True)
class IsHard(AnyHard):
    """The same for each output alone."""

    name = "is hard"

    @property
    def inputs(self) -> Inputs:
        return super().inputs | {"needed": BOOL}


@dataclass(frozen=True)
class HardPeak(Selection):
    """The greatest term of each hard output."""

    @property
    def inputs(self) -> Inputs:
        return dict.fromkeys("ab", self.results[0]) | {"gate": BOOL, "needed": BOOL}

    def product(self, inputs: Parts) -> Parts:
        # NaN is in no hard output, and must not reach a bound that others share.
        return super().product(tuple(jnp.where(x == x, x, -np.inf) for x in inputs[:2]))

    def declines(self, inputs: Parts) -> Parts:
        return ()


@dataclass(frozen=True)
class SignificantSum(OrdinarySum):
    """A sum over the terms of hard outputs, to which only those within `reach` of a shift add.

    An entry's *gap* is how far it lies below the peak of its row of `a` or its column of `b`.
    """

    dtype: np.dtype
    reach: float

    @property
    def inputs(self) -> Inputs:
        return dict.fromkeys(OPERANDS, self.dtype) | {"gate": BOOL, "needed": BOOL}

    @abc.abstractmethod
    def shift(self, inputs: Parts) -> Any:
        """What is subtracted from an output's terms. It is NaN where none is significant."""

    def significant(self, exponential: Any, inputs: Parts) -> Any:
        """What a significant term adds to the sum, given exp(term - shift)."""
        return exponential

    def may_matter(self, inputs: Parts) -> Parts:
        x = self.named(inputs)
        return (x.a + x.b - self.shift(inputs) >= -self.reach,)

    def summand(self, inputs: Parts) -> Any:
        x = self.named(inputs)
        exponential = jnp.exp(x.a + x.b - self.shift(inputs))
        return jnp.where(self.may_matter(inputs)[0], self.significant(exponential, inputs), 0)

    def gap_budget(self, inputs: Parts) -> Any:
        """A bound on the sum of the two gaps of a significant term, or NaN for no bound."""
        x, shift = self.named(inputs), self.shift(inputs)
        size = jnp.abs(x.row_peak) + jnp.abs(x.column_peak) + jnp.abs(shift) + self.reach
        margin = size * (_MARGIN * np.finfo(self.dtype).eps)
        return x.row_peak + x.column_peak - shift + self.reach + margin


@dataclass(frozen=True)
class Repair(SignificantSum):
    """Writes the exact results of the hard outputs over their estimates."""

    detailed: bool

    name = "exact logsumexp"

    @property
    def inputs(self) -> Inputs:
        names = "peak", "estimate", *["inverse"] * self.detailed
        return super().inputs | dict.fromkeys(names, self.dtype)

    @property
    def results(self) -> Dtypes:
        return (self.dtype,) * (2 if self.detailed else 1)

    def shift(self, inputs: Parts) -> Any:
        x = self.named(inputs)
        return jnp.where(x.gate, x.peak, np.nan)

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        x = self.named(inputs)
        total = jnp.where(jnp.isfinite(x.peak), state[0], 1)
        value = jnp.where(x.gate, x.peak + jnp.log(total), x.estimate)
        if not self.detailed:
            return (value,)
        return value, jnp.where(x.gate, hard_details(value, x.peak, total), x.inverse)


@dataclass(frozen=True)
class Overwrite(OrdinarySum):
    """Copies the results of a stage that may be skipped over those that stand without it."""

    dtype: np.dtype

    name = "overwrite"

    @property
    def inputs(self) -> Inputs:
        return {"needed": BOOL, "new": self.dtype}

    @property
    def results(self) -> Dtypes:
        return (self.dtype,)

    def summand(self, inputs: Parts) -> Any:
        return inputs[1]
