"""Finds the folds that plain XLA runs faster than a CPU kernel: tiny ones, and shallow ones.

Inside a loop, a kernel's call costs about 0.2 µs. It also keeps XLA from compiling a small loop as
one function, which runs a step in a tenth of that. Whether there is a loop cannot be seen from
here, and outside one either form is lost in the cost of dispatch.

A shallow fold is a few operations on each entry, which XLA unrolls and fuses with its neighbours.
"""

from __future__ import annotations

import functools
import math

from contract.ir.program import Fold, Program
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.selection import Selection
from contract.ir.tracing import reads, traced, weight
from semiring.elements import is_float
from semiring.expression import walk

MOST_FOLDS = 4
"""XLA takes far longer to compile a fold than a kernel's call, so longer programs are not tiny."""
_TINY = (10, 32, 2048), (24, 32, 600), (48, 16, 600)
"""XLA vectorises a reduction within one of these limits: (operations a term, depth, all terms)."""
_SHALLOW_OPERATIONS = 32
"""A shallow fold takes at most this many operations for each output."""
_ONE_THREAD_OPERATIONS, _THREADED_OUTPUTS = 100_000, 1 << 18
"""With more operations XLA takes some 45 µs to wake its threads, which this many outputs repay."""
_MOST_BYTES = 32 << 20
"""A larger result is mapped afresh by each call, and only a kernel asks for huge pages."""


def why_quicker(program: Program) -> str | None:
    """Why the plain lowering is the quicker on CPU, or None if it is not."""
    folds = program.folds
    if any(fold.reducer.wants_kernels or fold.is_stencil for fold in folds):
        return None
    if len(folds) <= MOST_FOLDS and all(goes_at_once(program, fold) for fold in folds):
        return "so few terms take less time than the call of a kernel"
    if len(folds) == 1 and _is_shallow(program, folds[0]):
        return "XLA fuses short sums"
    return None


def _is_shallow(program: Program, fold: Fold) -> bool:
    # XLA is slow with short float sums that read a term twice, as derivatives and indices do.
    depth, reducer = program.extent(fold.summed), fold.reducer
    if depth > 1 and not reducer.reads_once and any(map(is_float, reducer.dtypes)):
        return False
    work = _operations(reducer) * depth
    nbytes = sum(program.buffers[view.buffer].nbytes for view in fold.outputs)
    outputs = program.extent(fold.kept)
    wakes_in_vain = work * outputs > _ONE_THREAD_OPERATIONS and outputs < _THREADED_OUTPUTS
    return work <= _SHALLOW_OPERATIONS and nbytes <= _MOST_BYTES and not wakes_in_vain


def goes_at_once(program: Program, fold: Fold) -> bool:
    """True if the plain lowering takes all of the fold's terms in one reduction."""
    depth = program.extent(fold.summed)
    sizes = _operations(fold.reducer), depth, depth * program.extent(fold.kept)
    if isinstance(fold.reducer, Selection) and fold.reducer.suits_windows(*sizes[1:]):
        # Windows pay only where outputs lie side by side, as in a vector times a matrix.
        largest = max(fold.inputs, key=lambda view: program.extent(view.labels))
        is_across = any(largest.stride_of.get(label) == 1 for label in fold.kept)
        return is_across and sizes[0] <= _TINY[0][0]
    return any(all(size <= most for size, most in zip(sizes, limits)) for limits in _TINY)


@functools.lru_cache(maxsize=512)
def _operations(reducer: Reducer) -> float:
    """The operations of a term, or infinity for a reducer that is never left to XLA."""
    scalar = traced(reducer)
    if scalar.gate is not None or scalar.argmax or reads(scalar, scalar.merge):
        return math.inf
    return max(1, weight(walk(scalar.absorb)))
