"""A log step of structured operands as a sum of products of their exponentials.

Each stored entry then takes one `exp`, where the exact step takes one for each term. Windows share
their entries, so an operand has one shift, and that is accurate only while its entries are close.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.execution.convolution import mended
from contract.primitives.rules import in_any_item

LEAST_REUSE, LEAST_TERMS = 16, 1 << 20
"""With fewer terms to each entry of an operand or of the result, or in all, the passes over those
arrays do not pay."""
_WIDEST = 32
"""The most that the ranges of the operands' finite entries may add up to. Shifting them errs by up
to as many roundings, which is half of what a log step may."""


def by_exponentials(
    arrays: Sequence[Any], sum_of_products: Callable[..., Any], exactly: Callable[..., Any]
) -> Any:
    """The step's result, by `exactly` if the entries are far apart, NaN or +inf."""
    middles, widths = [], []
    for x in map(lax.stop_gradient, arrays):
        high = jnp.where(x == x, x, np.inf).max()
        low = jnp.minimum(jnp.where(x > -np.inf, x, np.inf).min(), high)
        middles.append(jnp.where(jnp.isfinite(high), low / 2 + high / 2, 0))
        widths.append(jnp.where(high == -np.inf, 0, high - low))
    is_wide = in_any_item(~jnp.less_equal(sum(widths), _WIDEST))
    factors = (jnp.exp(jnp.where(is_wide, 0, x - middle)) for x, middle in zip(arrays, middles))
    total = sum_of_products(*factors)
    result = jnp.where(total > 0, jnp.log(jnp.where(total > 0, total, 1)) + sum(middles), -np.inf)
    return mended(result, is_wide, exactly, arrays)
