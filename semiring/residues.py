"""`modular`: the integers modulo p, in 32-bit arithmetic alone."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from semiring.definition import Semiring, made_by
from semiring.elements import scalar
from semiring.high_product import semiring_mulhi

_WORD = 1 << 32


def modular(p: int) -> Semiring:
    """(+, *, 0, 1) on the integers modulo `p`, for any `p` from 2 to 2**31 - 1.

    Operands are integers or booleans, negative ones too. Results are int32, from 0 to p - 1.

    >>> import contract
    >>> contract.einsum("i,i->", [10**9, -1], [10**9, 5], semiring=modular(10**9 + 7))
    Array(44, dtype=int32)
    """
    try:
        p = operator.index(p)
    except TypeError:
        raise TypeError(f"modular: p must be an integer, such as 10**9 + 7, not {p!r}.") from None
    if not 2 <= p < 1 << 31:
        raise ValueError(
            f"modular: p must be from 2 to 2**31 - 1, not {p}. For an exact sum of any size, "
            "use contract.count, which combines residues by the Chinese remainder theorem."
        )
    return _modular(p)


def constants(p: int) -> np.ndarray:
    """The modulus, and the two words of its reciprocal."""
    return np.array([p, *divmod((_WORD * _WORD - 1) // p, _WORD)], np.uint32)


def with_constants(own: Any) -> Semiring:
    """The semiring of residues for a modulus whose `constants` are traced."""
    # This package's own functions are taken to close over no traced value, and a partial is not.
    add, mul = map(functools.partial, _operators(*own))
    return Semiring("modular", add=add, mul=mul, zero=0, one=1, commutative=True)


def _operators(modulus: Any, high: Any, low: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:

    def reduced(x: Any) -> Any:
        """x mod p for x below 2p. If x is below p, the unsigned x - p wraps to a large value."""
        return jnp.minimum(x, x - modulus).astype(np.int32)

    def add(a: Any, b: Any) -> Any:
        return reduced(jnp.uint32(a) + jnp.uint32(b))

    def mul(a: Any, b: Any) -> Any:
        # Shoup's product. `ratio` is b * 2**32 / p less at most 1.5, and a is below 2**31, so
        # the quotient is short by less than 2. A kernel computes `ratio` once, while packing.
        a, b = jnp.broadcast_arrays(jnp.uint32(a), jnp.uint32(b))
        ratio = b * high + semiring_mulhi(b, jnp.full_like(b, low))
        return reduced(a * b - semiring_mulhi(a, ratio) * modulus)

    return add, mul


@functools.lru_cache(maxsize=256)
def _modular(p: int) -> Semiring:
    add, mul = _operators(*constants(p))

    def lift(x: Any) -> Any:
        if x.dtype.kind not in "biu":
            raise TypeError(
                f"modular({p}) takes integers, not {x.dtype}. Convert with .astype(int)."
            )
        wide = x if x.dtype.itemsize >= 4 else x.astype(np.int32)
        return (wide % scalar(wide.dtype, p)).astype(np.int32)

    ring = Semiring(f"modular({p})", add=add, mul=mul, zero=0, one=1, lift=lift, commutative=True)
    return made_by(ring, modular, p)
