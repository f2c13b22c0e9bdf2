"""Which reducer does a step of an algebra."""

import functools

from contract.reducers.logsum import LogSum
from contract.reducers.product import Generic, Product, Summation
from contract.reducers.selection import Selection
from semiring.algebra import Algebra
from semiring.recognition import ReductionKind


@functools.lru_cache(maxsize=512)
def reducer_for(algebra: Algebra, arity: int, sums: bool) -> Product:
    """The reducer for a step of `arity` operands, which has summed labels if `sums`."""
    if algebra.kind is ReductionKind.LOGSUMEXP:
        # The logsumexp of one term is that term.
        return LogSum(algebra, arity) if sums else Selection(algebra, arity)
    if algebra.selects:
        return Selection(algebra, arity)
    if algebra.kind is ReductionKind.SUM:
        return Summation(algebra, arity)
    return Generic(algebra, arity)
