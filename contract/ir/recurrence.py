"""The recurrence: a loop over time, as every back end sees it.

The *message* at a time sums the paths that end in each state, before that time's entry of `steps`.
Times that entry it is the *state*, and the state times the transitions is the next message. The
value is the last state times `final`.

A back end runs a recurrence in up to three passes. The *forward pass* finds the states and the
value. The *trace-back* walks from the last state to the first, and chooses each predecessor. The
*backward pass* carries the posteriors the same way, which gives the gradient.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from contract.cache.results import kept_on_disk
from contract.ir.program import Buffer
from contract.ir.reducers.base import Reducer, trace_method
from contract.ir.reducers.choice import reducer_for
from contract.ir.reducers.dual import DualSum
from contract.ir.reducers.indexed import IndexedGeneric
from contract.ir.reducers.selection import INDEX, Selection
from contract.ir.tracing import TracedReducer, traced
from semiring.algebra import Algebra, Dtypes, specialise
from semiring.builtins import PLUS_TIMES
from semiring.elements import Parts, is_float
from semiring.expectation import Expectation
from semiring.expression import Expression, trace
from semiring.recognition import Known
from semiring.wide import may_saturate, wide_form


class Storage(enum.Enum):
    """How the last two axes of the transitions hold a matrix, and what its `pattern` lists."""

    DENSE = "dense"
    """K by K entries. The pattern is not read."""
    BANDED = "banded"
    """D diagonals of K entries. The pattern has their offsets in falling order, then their rows."""
    SPARSE = "sparse"
    """One row of E edges. The pattern has where each column starts, and each edge's source and its
    place in that row, with the edges sorted by column. Then it has the same for the transpose."""


class Model(NamedTuple):
    """A recurrence's arguments, or their shapes. Shared transitions have 1 for their time axis."""

    start: Parts
    transition: Parts
    steps: Parts
    final: Parts
    length: Any
    pattern: Any
    """int32 indices, which `Storage` explains."""
    captured: Parts

    @staticmethod
    def of(arrays: Sequence[Any], algebra: Algebra) -> Model:
        """The model at the front of `arrays`."""
        n, rest = len(algebra.dtypes), iter(arrays)
        start, transition, steps, final = (tuple(itertools.islice(rest, n)) for _ in range(4))
        length, pattern, *captured = itertools.islice(rest, 2 + len(algebra.captured))
        return Model(start, transition, steps, final, length, pattern, tuple(captured))

    @property
    def weights(self) -> Parts:
        """The parts of the four arguments that hold elements."""
        return (*self.start, *self.transition, *self.steps, *self.final)

    @property
    def arrays(self) -> Parts:
        return (*self.weights, self.length, self.pattern, *self.captured)


class Wanted(enum.Enum):
    """What a recurrence returns beside its value."""

    VALUE = "value"
    PATHS = "paths"
    """The best paths, best first. The value has an entry for each. Unless the matrix is dense,
    a further result has the place in the matrix of the entry by which a path leaves each state."""
    SAMPLES = "samples"
    """Paths drawn in log. A further argument has a uniform number in (0, 1) for each draw."""
    MESSAGES = "messages"
    """Each message, up to a factor, or exactly if the algebra has wide numbers; 0 past the end."""
    RESIDUALS = "residuals"
    """What the backward pass reads: each state up to a factor, each message, and a flag. Where the
    flag is true they are exponentials. Otherwise the states are elements, the messages 0."""

    @property
    def traces_back(self) -> bool:
        return self in (Wanted.PATHS, Wanted.SAMPLES)


class Recurrence(NamedTuple):
    """A forward pass over a `Model`, and the trace-back of `paths` paths if it wants any."""

    algebra: Algebra
    wanted: Wanted = Wanted.VALUE
    paths: int = 1
    storage: Storage = Storage.DENSE

    @property
    def traces_back(self) -> bool:
        return self.wanted.traces_back

    @property
    def ranks(self) -> bool:
        """True if it wants runners-up as well as the best path."""
        return self.wanted is Wanted.PATHS and self.paths > 1

    def results(self, items: int, time: int, size: int) -> list[Buffer]:
        """The parts of the value, and then what else is wanted."""
        dtypes, wide = self.algebra.dtypes, wide_form(self.algebra)
        values = (items, self.paths) if self.wanted is Wanted.PATHS else (items,)
        results = [Buffer(values, dtype) for dtype in dtypes]
        if self.traces_back:
            has_entries = self.wanted is Wanted.PATHS and self.storage is not Storage.DENSE
            results += [Buffer((items, self.paths, time), INDEX)] * (1 + has_entries)
        elif self.wanted is Wanted.MESSAGES:
            dtypes = wide.algebra.dtypes if wide else dtypes
            results += [Buffer((items, time, size), dtype) for dtype in dtypes]
        elif self.wanted is Wanted.RESIDUALS:
            results += [Buffer((items, time, size), dtype) for dtype in dtypes * 2]
            results.append(Buffer((items,), np.dtype(bool)))
        return results


class RescalingKind(enum.Enum):
    """How the state is kept in range. The last two start again in wide numbers if they fail."""

    NONE = "the state is left as it is"
    SHIFTING = "the best entry is subtracted, where mul is a float sum"
    SCALING = "a power of two is divided out, where mul is a float product"
    BOUNDING = "integers are watched for sums that may saturate"

    @staticmethod
    def of(algebra: Algebra) -> RescalingKind:
        if wide_form(algebra):
            return RescalingKind.BOUNDING if algebra.saturates else RescalingKind.SCALING
        if is_expectation(algebra):
            return RescalingKind.SHIFTING
        is_tropical = algebra.selects or algebra.known_add is Known.LOGADDEXP
        adds_floats = algebra.known_mul is Known.PLUS and is_float(algebra.dtypes[0])
        return RescalingKind.SHIFTING if is_tropical and adds_floats else RescalingKind.NONE


def scaling_constants(dtype: np.dtype) -> tuple[float, int, float]:
    """`tiny`, `top` and `margin`, for scaling by powers of two.

    A product below `tiny` may have underflowed, and a sum hides an error that is `margin` times
    smaller. The largest entry is scaled to 2**`top`, which leaves the others room to fall behind.
    """
    info = np.finfo(dtype)
    return 2 * float(info.tiny), 3 * int(info.maxexp) // 8, 2 / float(info.eps)


def is_log(algebra: Algebra) -> bool:
    is_built_in = (algebra.known_add, algebra.known_mul) == (Known.LOGADDEXP, Known.PLUS)
    return is_built_in and not algebra.captured


def is_expectation(algebra: Algebra) -> bool:
    """True for log weights with means, which are the dual numbers of log."""
    return isinstance(algebra.rules, Expectation)


def beats(algebra: Algebra, a: Parts, b: Parts, captured: Parts) -> Any:
    """True where `a` is better than `b`, in an algebra whose `add` returns one of its arguments."""
    return functools.reduce(operator.or_, map(operator.ne, algebra.add(b, a, captured), b))


def argmax_reducer(algebra: Algebra, arity: int, is_shortcut: bool = False) -> Reducer:
    """The best term and its index. Wide numbers select too, but not by a plain maximum."""
    if algebra.selects:
        return Selection(algebra, arity, is_shortcut, indexed=True)
    return IndexedGeneric(algebra, arity, is_shortcut)


class TracedRecurrence(NamedTuple):
    """Arithmetic that ignores NaN, so a kernel searches the inputs with `is_outside`."""

    total: TracedReducer
    first_term: Expression
    """The state of `total` after one term, which saves merging it with the identity."""
    times: TracedReducer
    argmax: TracedReducer | None
    """None unless the best paths are wanted."""
    beats: Expression
    """Takes two elements and the captured values. It is empty unless runners-up are wanted."""
    one: Expression
    is_outside: Expression
    captured: Dtypes
    minimises: bool
    rescaling: RescalingKind
    split: Expression
    """Turns a number into the parts of a wide one, if the algebra has those. `join` undoes it."""
    join: Expression
    is_wide: bool = False
    """True if the arithmetic is on wide numbers, while the arguments hold ordinary ones."""


@functools.lru_cache(maxsize=256)
@kept_on_disk
def traced_recurrence(recurrence: Recurrence) -> TracedRecurrence:
    algebra, n = recurrence.algebra, len(recurrence.algebra.dtypes)
    total, times = (replace(reducer_for(algebra, 2, s), is_shortcut=True) for s in (True, False))
    wide = wide_form(algebra)

    def is_outside(*parts: Any) -> Parts:
        if wide and algebra.saturates:
            return (may_saturate(*parts),)
        return tuple(algebra.outside(x) for x in parts if is_float(x.dtype))

    def is_better(*parts: Any) -> Parts:
        return (beats(algebra, parts[:n], parts[n : 2 * n], parts[2 * n :]),)

    selects = recurrence.wanted is Wanted.PATHS
    return TracedRecurrence(
        traced(total),
        trace_method(total, lambda inputs, index, *_: total.term(inputs, index)),
        traced(times),
        traced(argmax_reducer(algebra, 2, is_shortcut=True)) if selects else None,
        trace(is_better, algebra.dtypes * 2 + algebra.captured) if recurrence.ranks else (),
        trace(lambda: algebra.one, ()),
        trace(is_outside, algebra.dtypes),
        algebra.captured,
        algebra.known_add is Known.MIN,
        RescalingKind.of(algebra),
        trace(wide.split, algebra.dtypes) if wide else (),
        trace(wide.join, wide.algebra.dtypes) if wide else (),
    )


@functools.lru_cache(maxsize=8)
def traced_sum(dtypes: Dtypes) -> TracedReducer:
    """The ordinary sum of products of numbers with these parts: real ones, or dual ones."""
    if len(dtypes) > 1:
        return traced(DualSum(dtypes[0]))
    return traced_recurrence(Recurrence(specialise(PLUS_TIMES, dtypes)[0])).total
