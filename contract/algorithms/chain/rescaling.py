"""How the plain lowering of a chain keeps its state in range. The kernels do the same."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.ir.recurrence import RescalingKind, scaling_constants
from semiring import wide
from semiring.algebra import Algebra
from semiring.elements import Parts, rounding_error
from semiring.recognition import Known


def rescaling_for(algebra: Algebra) -> Rescaling:
    return {
        RescalingKind.NONE: Rescaling,
        RescalingKind.SHIFTING: Shifting,
        RescalingKind.SCALING: Scaling,
        RescalingKind.BOUNDING: Bounding,
    }[RescalingKind.of(algebra)](algebra)


class Rescaling:
    """Leaves the state as it is. A `record` is what a subclass carries from step to step."""

    def __init__(self, algebra: Algebra) -> None:
        self.algebra = algebra

    def begin(self, state: Parts) -> Any:
        """The record before the first step."""
        return ()

    def analyse(self, matrix: Parts) -> Any:
        """The bounds on a matrix's entries that `summed` needs."""
        return ()

    def rescaled(self, record: Any, state: Parts) -> tuple[Any, Parts]:
        return record, state

    def factor(self, state: Parts) -> Parts:
        """What `rescaled` multiplies by, or nothing. Wide numbers are never rescaled."""
        return ()

    def summed(self, record: Any, bounds: Any, message: Parts) -> Any:
        """The record, once the rescaled state has been multiplied by a matrix."""
        return record

    def stepped(self, record: Any, message: Parts, step: Parts, state: Parts) -> Any:
        """The record, once a message times a step has given the next state."""
        return record

    def exported(self, record: Any, message: Parts) -> Parts:
        """A message as the caller gets it."""
        return message

    def restored(self, record: Any, value: Parts) -> tuple[Parts, Any]:
        """The value without rescaling, and True if the chain must start again in wide numbers."""
        return value, False


class Shifting(Rescaling):
    """Keeps the best entry at 0. The record is the sum of the shifts, and its rounding error."""

    def begin(self, state: Parts) -> Any:
        return (lax.full_like(state[0], 0, shape=()),) * 2

    def factor(self, state: Parts) -> Parts:
        best = jnp.min if self.algebra.known_add is Known.MIN else jnp.max
        peak = best(lax.stop_gradient(state[0]))
        return (jnp.where(jnp.isfinite(peak), -peak, 0),)

    def rescaled(self, record: Any, state: Parts) -> tuple[Any, Parts]:
        shift = -self.factor(state)[0]
        total, x = record[0], shift + record[1]
        high = total + x
        return (high, rounding_error(total, x, high)), (state[0] - shift, *state[1:])

    def restored(self, record: Any, value: Parts) -> tuple[Parts, Any]:
        return (value[0] + record[1] + record[0], *value[1:]), False


class Bounding(Rescaling):
    """The record is a flag, which is true once a sum of integers may have saturated."""

    def begin(self, state: Parts) -> Any:
        return lax.full_like(state[0], False, bool, ())

    def analyse(self, matrix: Parts) -> Any:
        return wide.may_saturate(matrix[0]).any()

    def summed(self, record: Any, bounds: Any, message: Parts) -> Any:
        return record | bounds

    def stepped(self, record: Any, message: Parts, step: Parts, state: Parts) -> Any:
        a, b, c = map(wide.may_saturate, (*message, *step, *state))
        return record | (a | b | c).any()

    def restored(self, record: Any, value: Parts) -> tuple[Parts, Any]:
        return value, record


class Scaling(Rescaling):
    """Scales by powers of two, which is exact, and watches for an underflow that could show.

    The record holds the exponent taken out; the least entry of the state that would not be 0 in
    exact arithmetic; the most that an entry may have lost to underflow; and a flag that is true
    once a sum was too small to hide that loss.
    """

    def __init__(self, algebra: Algebra) -> None:
        super().__init__(algebra)
        self.dtype, form = algebra.dtypes[0], wide.wide_form(algebra)
        assert form is not None
        self.split, self.join = form.split, form.join
        self.tiny, self.top, self.margin = scaling_constants(self.dtype)

    def begin(self, state: Parts) -> Any:
        nothing = lax.full_like(wide.magnitude(state[0]), 0, shape=())
        return wide.exponent_of(nothing), nothing, nothing, nothing > 0

    def analyse(self, matrix: Parts) -> Any:
        sizes = wide.magnitude(matrix[0])
        return jnp.where(sizes > 0, sizes, 1).min(initial=1), sizes.max(initial=1), max(sizes.shape)

    def rescaled(self, record: Any, state: Parts) -> tuple[Any, Parts]:
        exponent, low, _, is_wrong = record
        peak = wide.magnitude(state[0]).max()
        scale = wide.power_of_two(self.top - wide.exponent_of(peak), self.dtype)
        most = wide.exponent_limit(self.dtype)
        exponent = jnp.clip(exponent - wide.exponent_of(scale), -most, most)
        lost = self.tiny * jnp.maximum(scale, 1)
        return (exponent, low * scale, lost, is_wrong), (state[0] * scale,)

    def summed(self, record: Any, bounds: Any, message: Parts) -> Any:
        (exponent, low, lost, is_wrong), (least, most, size) = record, bounds
        shows = (wide.magnitude(message[0]) < lost * most * size * self.margin).any()
        return exponent, low, lost, is_wrong | (shows & (low * least < self.tiny))

    def stepped(self, record: Any, message: Parts, step: Parts, state: Parts) -> Any:
        sizes = jnp.where(wide.magnitude(state[0]) < self.tiny, 0, wide.magnitude(state[0]))
        low = jnp.where((message[0] != 0) & (step[0] != 0), sizes, np.inf).min()
        return record[0], low, *record[2:]

    def exported(self, record: Any, message: Parts) -> Parts:
        exponent, mantissa = self.split(*message)
        return exponent + record[0], mantissa

    def restored(self, record: Any, value: Parts) -> tuple[Parts, Any]:
        total = self.join(*self.exported(record, value))
        return (total,), record[3] | ~jnp.isfinite(value[0])
