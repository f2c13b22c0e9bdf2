"""`lax.mulhi` in a form that compiles on a mesh.

XLA cannot partition JAX's own (jax 0.10.2), so operators run on this one. A trace shows it as a
call with a known name, for which a kernel still emits one instruction.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.jit
def semiring_mulhi(a: Any, b: Any) -> Any:
    """The high word of the product of two integers of one dtype, from the products of halves."""
    unsigned = np.dtype(f"u{a.dtype.itemsize}").type
    half = unsigned(4 * a.dtype.itemsize)
    mask = unsigned((1 << int(half)) - 1)
    x, y = (lax.bitcast_convert_type(factor, unsigned) for factor in (a, b))
    first = (x >> half) * (y & mask) + (((x & mask) * (y & mask)) >> half)
    second = (x & mask) * (y >> half) + (first & mask)
    high = (x >> half) * (y >> half) + (first >> half) + (second >> half)
    if a.dtype.kind == "i":
        # Read as unsigned, a negative factor is too large by one whole word.
        high -= jnp.where(a < 0, y, 0) + jnp.where(b < 0, x, 0)
    return lax.bitcast_convert_type(high, a.dtype)


def is_mulhi(equation: Any) -> bool:
    """True for `lax.mulhi` and for a call of `semiring_mulhi`."""
    name = equation.params.get("name")
    return equation.primitive.name == "mulhi" or name == "semiring_mulhi"
