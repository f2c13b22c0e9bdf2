"""Folds so small that the call of a kernel would take longer than their terms.

Inside a loop that call costs about 0.2 µs. It also keeps XLA from compiling a small loop as one
function, which runs a step in a tenth of that. Whether there is a loop cannot be seen from here,
and outside one either form is lost in the cost of dispatch.
"""

from __future__ import annotations

import functools

from contract.kernels import operations
from contract.kernels.arithmetic import reads
from contract.program import Fold, Program
from contract.reducers.base import Reducer, traced
from semiring.expression import walk

MOST_FOLDS = 4
"""XLA takes far longer to compile a fold than a kernel's call, so longer programs are not tiny."""
_MOST_DEPTH = 32
"""XLA cuts a deeper reduction into stages."""


def is_tiny(program: Program) -> bool:
    folds = program.folds
    return len(folds) <= MOST_FOLDS and all(goes_at_once(program, fold) for fold in folds)


def goes_at_once(program: Program, fold: Fold) -> bool:
    """Whether the plain lowering takes all of the fold's terms in one reduction."""
    depth = program.extent(fold.summed)
    return depth <= _MOST_DEPTH and depth * program.extent(fold.kept) <= _most_terms(fold.reducer)


@functools.lru_cache(maxsize=512)
def _most_terms(reducer: Reducer) -> int:
    scalar = traced(reducer)
    if scalar.gate is not None or scalar.pointer or reads(scalar, scalar.merge):
        return 0
    weight = operations.weight(walk(scalar.absorb))
    return 2048 if weight <= 10 else 600 if weight <= 48 else 0
