"""`power`."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import Any

from contract import operands
from contract.paths.intake import check_square, naming
from contract.paths.matrices import identity
from contract.products import einsum, matmul
from semiring.algebra import specialise
from semiring.definition import Semiring
from semiring.registry import get


def power(a: Any, n: int, *, semiring: Semiring | str = "plus_times") -> Any:
    """The product of `n` copies of a square matrix, or of each in a batch, by squaring.

    >>> power([[1, 1], [1, 0]], 10).tolist()
    [[89, 55], [55, 34]]
    """
    ring = get(semiring)
    with naming("power"):
        exponent = _exponent(n)
        (given,), forms = operands.accept([a], ring)
        algebra, _ = specialise(ring, operands.promote(forms, ring))
        shape = forms[0][0]
        check_square(shape)
        parts = operands.as_elements(operands.narrow(given, 0), algebra)
    if exponent == 0:
        return algebra.result(identity(algebra, shape))
    lifted = _without_lift(ring)
    base: Any = parts if ring.parts else parts[0]
    result = base
    if exponent == 1:  # which still turns a value outside the semiring into NaN
        result = einsum("...->...", base, semiring=lifted)
    for bit in f"{exponent:b}"[1:]:
        result = matmul(result, result, semiring=lifted)
        result = matmul(result, base, semiring=lifted) if bit == "1" else result
    return algebra.result(result if ring.parts else [result])


def _exponent(n: Any) -> int:
    try:
        exponent = operator.index(n)
    except TypeError:
        raise TypeError(f"n must be an integer, and static under jit, not {n!r}.") from None
    if exponent < 0:
        raise ValueError(f"n is {exponent}, but a semiring has no inverses. Pass 0 or more.")
    return exponent


@functools.lru_cache(maxsize=256)
def _without_lift(ring: Semiring) -> Semiring:
    """The semiring for operands that are elements already."""
    return ring if ring.lift is None else replace(ring, lift=None)
