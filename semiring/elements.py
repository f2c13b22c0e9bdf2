"""Elements in a dtype: identities, infinities, and conversions that keep them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Parts = tuple[Any, ...]
"""An element, or an array of elements, as a tuple of arrays. A scalar semiring has one part."""


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype to compute in: float32 for a narrower float, and otherwise itself."""
    return np.dtype("float32") if is_float(dtype) and dtype.itemsize < 4 else dtype


def scalar(dtype: Any, value: Any) -> Any:
    """A NumPy scalar that JAX accepts. NumPy has two equal uint64 dtypes, and JAX refuses one."""
    return (np.uint64 if dtype == np.uint64 else dtype.type)(value)


def lowest(dtype: Any) -> Any:
    """The least value of a dtype: -inf, the most negative integer, 0 or False."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.False_
    return scalar(dtype, jnp.iinfo(dtype).min if is_integer(dtype) else -np.inf)


def highest(dtype: Any) -> Any:
    """The greatest value of a dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.True_
    return scalar(dtype, jnp.iinfo(dtype).max if is_integer(dtype) else np.inf)


def held(value: Any, dtype: np.dtype, *, bounded: bool = False) -> Any | None:
    """`value` as a scalar of `dtype`, or None where the dtype cannot hold it.

    An integer's extremes stand for the infinities. Those of a boolean, and the 0 of an unsigned
    integer, do so only in a `bounded` semiring, which compares values and never adds them.
    """
    number = np.asarray(value).item()
    if jnp.issubdtype(dtype, jnp.inexact):
        return scalar(dtype, number)
    if number == np.inf:
        return highest(dtype) if bounded or dtype.kind != "b" else None
    if number == -np.inf:
        return lowest(dtype) if bounded or dtype.kind == "i" else None
    if int(lowest(dtype)) <= number <= int(highest(dtype)) and number == int(number):
        return scalar(dtype, number)
    return None


def either(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, and otherwise `b`. They are elements, or other pytrees."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def rounding_error(a: Any, b: Any, total: Any) -> Any:
    """What the float sum `total` of `a` and `b` lacks, by Knuth's TwoSum. It is 0 at infinities."""
    taken = total - a
    error = (a - (total - taken)) + (b - taken)
    return jnp.where(error == error, error, 0)


def rounded(x: Any) -> Any:
    """`x`, with the same bits in every use.

    XLA may recompute an array in each fusion that reads it, and in some of them LLVM joins a last
    multiply to the next add. Then `x - max(x)` is not 0 at the peak, and its `exp` may overflow.
    A `where` prevents that fusion. An optimisation barrier does not, as XLA drops it too early.
    """
    return jnp.where(x == x, x, np.nan) if is_float(x.dtype) else x


def convert(x: Any, dtype: np.dtype, *, extended: bool) -> jax.Array:
    """`x` in `dtype`. If `extended`, infinities stay infinite and narrowing saturates.

    uint8 and uint16 hold pixels, so their largest value is infinite only beside unsigned integers.
    """
    if isinstance(x, jax.core.Tracer) and x.dtype == dtype and not x.weak_type:
        return x  # JAX is slow to find that nothing changes.
    x = jnp.asarray(x)
    if dtype.kind == "b" and x.dtype.kind == "c":  # A cast would drop the imaginary part.
        return x != 0
    is_pixel = x.dtype.kind == "u" and x.dtype.itemsize < 4 and dtype.kind != "u"
    if x.dtype == dtype or not extended or not is_integer(x.dtype) or is_pixel:
        return jax.lax.convert_element_type(x, dtype)
    bottom, top = lowest(x.dtype), highest(x.dtype)
    signed = x.dtype.kind == "i"
    if is_integer(dtype):
        bottom = scalar(x.dtype, max(int(bottom), int(lowest(dtype))))
        top = scalar(x.dtype, min(int(top), int(highest(dtype))))
    result = jnp.where(x >= top, highest(dtype), x.astype(dtype))
    return jnp.where(x <= bottom, lowest(dtype), result) if signed else result


def saturating_add(a: Any, b: Any, zero: Any) -> jax.Array:
    """Integer `a + b` where the extremes are infinities, and `zero` wins over the other one.

    Most of the work depends on one argument alone, which a kernel does once while packing.
    """
    dtype = zero.dtype
    bottom, top = lowest(dtype), highest(dtype)
    if dtype.kind == "u":
        return a + jnp.minimum(b, top - a)
    total = a + jnp.clip(b, bottom - jnp.minimum(a, 0), top - jnp.maximum(a, 0))

    def keep_top(total: Any, x: Any) -> Any:
        return jnp.maximum(total, jnp.where(x == top, top, bottom))

    def keep_bottom(total: Any, x: Any) -> Any:
        return jnp.minimum(total, jnp.where(x == bottom, bottom, top))

    for keep in (keep_top, keep_bottom) if zero == bottom else (keep_bottom, keep_top):
        total = keep(keep(total, a), b)
    return total
