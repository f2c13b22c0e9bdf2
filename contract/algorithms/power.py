"""The power of a matrix by repeated squaring.

Each product is a call of its own, so all exponents share one compiled program. A structured matrix
is made dense first, and for a small exponent is then multiplied in one factor at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from contract.execution.operations import identity
from contract.planning.options import Options
from contract.planning.schedule import Schedule, Structures, schedule_for
from contract.planning.signature import Signature
from contract.planning.subscripts import split
from semiring.algebra import Algebra
from semiring.elements import Parts

_PRODUCT, _COPY = (split([text])[0] for text in ("...ij,...jk->...ik", "...->..."))
_STORED_TERM = 16
"""About how many terms of a dense product take as long as one with a structured operand."""
_MOST_IN_TURN = 64
"""Under `jit`, each product is compiled by itself."""


def count_products(exponent: int) -> int:
    return max(0, exponent.bit_length() + exponent.bit_count() - 2)


def goes_in_turn(exponent: int, shape: tuple[int, ...], stored: tuple[int, ...]) -> bool:
    """True if products with what a structured matrix stores take less time than squaring."""
    in_turn = (exponent - 1) * math.prod(stored) * _STORED_TERM
    return exponent <= _MOST_IN_TURN and in_turn < count_products(exponent) * math.prod(shape)


def first_factor(
    signature: Signature, identities: tuple[int, ...] | None, given: list[Any], _: Parts
) -> Parts:
    """The elements that the operand stores, or else identity matrices of this shape."""
    return identity(signature.algebra, identities) if identities else signature.elements(given[0])


def by_squaring(
    base: Parts,
    exponent: int,
    signature: Signature,
    structures: Structures,
    options: Options,
    run: Callable[[Schedule, list[Any]], Any],
) -> Any:
    """The power, from its `first_factor`. `run` gives the value of an einsum of some operands."""
    algebra, result = signature.algebra, base

    def times(*factors: Parts, structures: Structures = ()) -> Parts:
        shapes = tuple(parts[0].shape for parts in factors)
        total = run(_schedule(algebra, shapes, structures, options), [*factors])
        return total if algebra.is_tuple else (total,)

    if exponent == 1 or (exponent and structures):  # This also turns an outside value into NaN.
        result = times(base, structures=structures)
    if structures and goes_in_turn(exponent, result[0].shape, base[0].shape):
        for _ in range(1, exponent):
            result = times(base, result, structures=structures)
    else:
        base = result
        for bit in f"{exponent:b}"[1:]:
            result = times(result, result)
            result = times(result, base) if bit == "1" else result
    if algebra.result_dtypes != algebra.dtypes:
        return algebra.result(result)
    return result if algebra.is_tuple else result[0]


@functools.lru_cache(maxsize=256)
def _schedule(
    algebra: Algebra, shapes: tuple[tuple[int, ...], ...], structures: Structures, options: Options
) -> Schedule:
    """The schedule for one or two factors, whose result is not rounded to a narrower dtype."""
    unrounded = replace(algebra, result_dtypes=algebra.dtypes).interned()
    types = tuple((dtype, False) for dtype in algebra.dtypes)
    signature = Signature(tuple((shape, types) for shape in shapes), unrounded)
    return schedule_for(_PRODUCT if len(shapes) == 2 else _COPY, signature, options, structures)
