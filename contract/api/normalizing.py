"""`marginals(normalize=True)`: division by the value, in the semiring."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.api.explicit_axes import with_cuts_kept
from contract.planning.schedule import Schedule
from contract.primitives.concatenate import map_each
from semiring.algebra import Algebra
from semiring.elements import saturating_add
from semiring.recognition import Known


def check_normalizable(schedule: Schedule) -> None:
    algebra, shape = schedule.signature.external.algebra, schedule.equation.output_shape
    if shape:
        raise ValueError(
            f"normalize=True divides by the value, which must be a scalar but has shape {shape}. "
            "List no output label, and map over a batch with jax.vmap."
        )
    if algebra.known_mul not in (Known.PLUS, Known.TIMES):
        raise ValueError(
            f"normalize=True needs a mul that is + or *, so as to divide, and that of {algebra} "
            "is neither."
        )


def normalized(schedule: Schedule, found: Sequence[Any]) -> tuple[Any, ...]:
    """The marginals in `found` over the value that follows them, or zeros if that is zero."""
    algebra, target = schedule.signature.external.algebra, schedule.contraction.target
    (dtype,), function = algebra.dtypes, _dividing(algebra)
    *arrays, value = (x.astype(dtype) for x in found)
    makes_floats = algebra.known_mul is Known.TIMES and dtype.kind in "iu"
    dtype = np.dtype(jnp.result_type(float)) if makes_floats else dtype
    divide = functools.partial(map_each, function, dtype=dtype, target=target)
    quotients = with_cuts_kept(divide, value, arrays)
    return tuple(x if makes_floats else algebra.result((x,)) for x in quotients)


@functools.lru_cache(maxsize=32)
def _dividing(algebra: Algebra) -> Callable[[Any, Any], Any]:
    (zero,) = algebra.zero

    def quotient(value: Any, x: Any) -> Any:
        # A zero takes no part in the arithmetic, or the derivative would be NaN.
        is_zero = value == zero
        value = jnp.where(is_zero, 1, value)
        if algebra.known_mul is Known.TIMES:
            x, value = (y.astype(float) if y.dtype.kind in "iu" else y for y in (x, value))
            # XLA multiplies by the reciprocal, and that of a huge value would be flushed to 0.
            scale = jnp.where(abs(value) > 1, *map(value.dtype.type, (0.25, 1)))
            exact = x * scale / (value * scale)
        elif algebra.saturates and x.dtype.kind == "i":
            # Unlike negation, the complement exchanges the infinities and keeps the rest finite.
            exact = ~saturating_add(~x, value, ~zero)
        else:
            exact = jnp.where(x == zero, zero, x - value)
        return jnp.where(is_zero, zero.astype(exact.dtype), exact)

    return quotient
