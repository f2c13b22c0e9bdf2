"""`power`: its arguments, its errors and its limits."""

from __future__ import annotations

import math
import operator
from typing import Any

from contract.algorithms.power import by_squaring, count_products, first_factor, goes_in_turn
from contract.api.errors import error_prefix
from contract.api.executor import execute
from contract.api.graph import check_square
from contract.api.guards import check_products
from contract.api.intake import Accepted, accept
from contract.api.jobs import run_job, value_job
from contract.api.structured import patterns_of, taken_apart, with_sparse
from contract.api.widening import widened_for_sums
from contract.execution.tiles.limits import require_room
from contract.planning.options import Options
from contract.planning.schedule import Schedule, Structures
from contract.planning.signature import Signature
from semiring.definition import Semiring
from semiring.laws import LawGroup
from semiring.registry import get


def power(a: Any, n: int, *, semiring: Semiring | str = "plus_times") -> Any:
    """The product of `n` copies of a square matrix, or of each in a batch, by squaring.

    The matrix may be sparse or banded. The result is dense.

    >>> power([[1, 1], [1, 0]], 10).tolist()
    [[89, 55], [55, 34]]
    """
    ring = get(semiring)
    with error_prefix("power"):
        exponent = _exponent(n)
        operands = with_sparse([a], ring)
        stored, structures = taken_apart(operands, ring)
        accepted = accept(stored, ring, widened_for_sums)._replace(patterns=patterns_of(operands))
        algebra, shape = accepted.signature.algebra, _shape(accepted.signature, structures)
        check_square(shape)
        products, (held,) = count_products(exponent), accepted.signature.shapes
        terms = products * math.prod(shape) * shape[-1]
        if structures and goes_in_turn(exponent, shape, held):
            terms = exponent * math.prod(held) * shape[-1]
        require_room(math.prod(shape) * algebra.itemsize * (1 + (products > 1)), 2 * terms)
        if products:
            check_products(accepted, frozenset([LawGroup.DISTRIBUTES] * (products > 1)))
        if accepted.signature.hard:  # All the products share one change of scale.
            unscaled = accepted.signature._replace(hard=None)
            static = unscaled, accepted.ring, exponent, structures, Options.of()
            return execute(_as_one_job, static, accepted, accepted.patterns)
        return _by_calls(accepted, exponent, structures, Options.of())


def _shape(signature: Signature, structures: Structures) -> tuple[int, ...]:
    return structures[0][1].shape if structures else signature.shapes[0]


def _as_one_job(signature: Signature, ring: Semiring, *arguments: Any) -> Any:
    *rest, given, captured, patterns = arguments
    return _by_calls(Accepted(given, captured, signature, ring, patterns), *rest)


def _by_calls(accepted: Accepted, exponent: int, structures: Structures, options: Options) -> Any:
    identities = None if exponent else _shape(accepted.signature, structures)
    base = execute(first_factor, (accepted.signature, identities), accepted)

    def einsum(schedule: Schedule, factors: list[Any]) -> Any:
        patterns = accepted.patterns if schedule.structures else None
        own = accepted._replace(arrays=factors, signature=schedule.signature, patterns=patterns)
        return run_job(value_job, schedule, own)

    return by_squaring(base, exponent, accepted.signature, structures, options, einsum)


def _exponent(n: Any) -> int:
    try:
        exponent = operator.index(n)
    except TypeError:
        raise TypeError(f"n must be an integer, and static under jit, not {n!r}.") from None
    if exponent < 0:
        raise ValueError(f"n is {exponent}, but a semiring has no inverses. Pass 0 or more.")
    return exponent
