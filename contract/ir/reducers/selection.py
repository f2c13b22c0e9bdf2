"""Steps whose sum is their best term, with or without that term's index."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.ir.program import Fold, View
from contract.ir.reducers.base import (
    Inputs,
    PruningRule,
    Reducer,
    countable,
    reduce_first_axis,
    trace_method,
)
from contract.ir.reducers.product import Product
from contract.ir.reducers.tangents import OrdinarySum
from contract.ir.tape import INDEX, Tangents, Tape
from semiring.algebra import Dtypes
from semiring.elements import Parts, is_float, scalar
from semiring.expression import Node
from semiring.recognition import Known

_ONE_REDUCTION = 512
"""Up to this many terms in all, XLA is quickest with the value and NaN in one reduction."""
_WINDOW = 32
"""XLA on CPU takes a deeper reduction in windows, and vectorises only its own operators there."""
_KEEPS_NAN = 4096
"""XLA's own maximum and minimum may drop NaN from this many entries up."""
_MASKED_DEPTH = 48
"""Up to this depth a derivative masks every term, since a vector does that for the cost of going to
one winner."""
_ONE_COUNTER = 1 << 14
"""Up to this depth one array holds each term's index, which saves dividing a winner's by label."""


def best_of(terms: Any, zero: Any, beats: Callable[[Any, Any], Any]) -> Any:
    """The best along the first axis, where NaN counts as zero.

    NaN goes before the reduction, which may start from any term in place of its initial value.
    """

    def better(a: Any, b: Any) -> Any:
        return jnp.where(beats(b, a), b, a)

    return reduce_first_axis(better(zero, terms), zero, better)


@dataclass(frozen=True)
class Selection(Product):
    """The best term. A NaN term never wins, which is how zero annihilates an infinity."""

    indexed: bool = False
    """True to return the lowest winning index too: -1 where the result is zero or NaN."""

    @property
    def minimises(self) -> bool:
        return self.algebra.known_add is Known.MIN

    @property
    def reads_once(self) -> bool:  # type: ignore[override]
        return self.algebra.selects and not self.indexed  # A log step's peak is compared later.

    @property
    def results(self) -> Dtypes:
        return self.algebra.dtypes + (INDEX,) * self.indexed

    @property
    def working_dtype(self) -> np.dtype:
        return self.algebra.dtypes[0]

    @property
    def index_dtype(self) -> np.dtype:
        # As wide as the value, so that one comparison mask serves both.
        return np.dtype("int64") if self.working_dtype.itemsize == 8 else INDEX

    @property
    def identity(self) -> Parts:
        return self.algebra.zero + (self.index_dtype.type(-1),) * self.indexed

    def beats(self, a: Any, b: Any) -> Any:
        return a < b if self.minimises else a > b

    def product(self, inputs: Parts) -> Parts:
        if self.arity == 2 and self.algebra.is_lattice and is_float(inputs[0].dtype):
            # NaN is dealt with apart, so the one-instruction form of min or max will do.
            return (jnp.where(self.beats(*inputs), inputs[1], inputs[0]),)
        return super().product(inputs)

    def term(self, inputs: Parts, index: Any) -> Parts:
        return self.absorb(self.identity, inputs, index)

    def absorb(self, state: Parts, inputs: Parts, index: Any) -> Parts:
        (value,) = self.product(inputs)
        wins = self.beats(value, state[0])
        best = self.with_nan(jnp.where(wins, value, state[0]), inputs)
        return (best, jnp.where(wins, index, state[1])) if self.indexed else (best,)

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        wins = self.beats(b[0], a[0])
        if self.tracks_nan:
            wins |= b[0] != b[0]
        if self.indexed:
            wins |= (b[0] == a[0]) & (b[1] < a[1])
        return tuple(jnp.where(wins, y, x) for x, y in zip(a, b))

    def suits_windows(self, depth: int, terms: int) -> bool:
        """True if `at_once` leaves a fold of this size to XLA's own maximum or minimum."""
        is_plain = self.reads_once and self.is_one_operation
        return is_plain and _WINDOW < depth <= 2 * _WINDOW and terms < _KEEPS_NAN

    def at_once(self, inputs: Parts, index: Any) -> Parts:
        if self.suits_windows(len(index), index.size):
            terms = jnp.broadcast_to(self.term(inputs, index)[0], index.shape)
            return (terms.min(0) if self.minimises else terms.max(0),)
        if not self.is_one_operation or (not self.indexed and index.size <= _ONE_REDUCTION):
            return super().at_once(inputs, index)
        # NaN and the index take reductions of their own, or XLA would not vectorise this.
        terms = jnp.broadcast_to(self.product(inputs)[0], index.shape)
        best = best_of(terms, self.identity[0], self.beats)
        if self.tracks_nan:
            counts = (flags.sum(0, best.dtype) for flags in self.poisons(inputs))
            best = jnp.where(sum(counts) > 0, np.nan, best)
        if not self.indexed:
            return (best,)
        return best, jnp.where(terms == best, index, len(terms)).min(0)

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        if not self.indexed:
            return state
        alive = self.beats(state[0], self.algebra.zero[0])
        return state[0], jnp.where(alive, state[1].astype(INDEX), INDEX.type(-1))

    def pruning_rule(self) -> PruningRule | None:
        algebra, dtype = self.algebra, self.algebra.dtypes[0]
        if self.arity != 2 or self.tracks_nan or dtype.itemsize == 1 or not self._is_monotone:
            return None
        term, zero = trace_method(self, lambda xs, *_: (*self.product(xs), *algebra.zero))
        additive = algebra.known_mul is Known.PLUS and is_float(dtype)
        return PruningRule(term, zero, self.minimises, additive)

    def indexed_term(self) -> Node | None:
        if not self.indexed or self.tracks_nan:
            return None
        return trace_method(self, lambda inputs, *_: self.product(inputs))[0]

    @property
    def _is_monotone(self) -> bool:
        """True if `mul` is monotone on the entries that are not declined, and zero annihilates."""
        algebra = self.algebra
        if algebra.known_mul is Known.PLUS:
            return is_float(algebra.dtypes[0]) and algebra.extended[0]
        return algebra.is_lattice or (algebra.is_max_times and algebra.zero[0] == 0)

    @property
    def shortcut(self) -> Reducer | None:
        if self.algebra.saturates and self.arity == 2 and self.algebra.dtypes[0].kind == "i":
            return WrappingIntSelection(
                self.algebra, self.arity, is_shortcut=True, indexed=self.indexed
            )
        return super().shortcut

    @property
    def narrowed(self) -> Reducer | None:
        shortcut = self.shortcut
        if isinstance(shortcut, WrappingIntSelection) and self.working_dtype.itemsize == 8:
            return replace(shortcut, narrows=True)
        return None

    has_jvp = True

    def jvp(self, fold: Fold, tape: Tape) -> Tangents:
        """The tangent of the winning term."""
        outer, inner = countable(tape, fold.summed)
        if outer:  # No index counts so many terms, so the winner is found in two folds.
            best = tape.array(fold.kept + outer, self.results[0])
            tape.record(Fold(self, fold.inputs, (best,), inner))
            merge, inputs = Selection(self.algebra, 1), (best, *self.captured(fold.inputs))
            return merge.jvp(Fold(merge, inputs, fold.outputs, outer), tape)
        return self.follow(fold, tape, tape.extended(fold, _indexed(self)).outputs[1])

    def follow(self, fold: Fold, tape: Tape, winner: View) -> View | None:
        """The tangent of the term of `fold` whose index is `winner`, or 0 where that is -1."""
        inner = fold.summed
        depth, outputs = tape.extent(inner), tape.extent(fold.kept)
        largest = max([math.prod(tape.stored_shape(view)) for view in fold.inputs])
        # With no more terms than entries, masking takes no longer than writing the gradient does.
        masks = depth <= _MASKED_DEPTH or (outputs >= 8 and outputs * depth <= largest)
        counters, step = [], depth
        for labels in [inner] if masks or depth <= _ONE_COUNTER else [(k,) for k in inner]:
            step //= tape.extent(labels)
            counters.append(tape.counter(labels, step))
        winning = _winning(self, not masks, len(counters))
        return winning.tangent(fold, tape, [*fold.inputs, *counters, winner])


@dataclass(frozen=True)
class Winning(OrdinarySum):
    """A selecting step as an ordinary sum: of the term whose index is the winner's, and zeros."""

    step: Selection
    is_sparse: bool
    """True to go straight to each winner, in place of masking all terms."""
    counters: int = 1
    """How many inputs add up to a term's index."""

    name = "winning term"

    @functools.cached_property
    def inputs(self) -> Inputs:
        names = [
            *(f"counter{i}" for i in range(self.counters)),
            "argmax" if self.is_sparse else "winner",
        ]
        return self.step.inputs | dict.fromkeys(names, INDEX)

    @property
    def results(self) -> Dtypes:
        return self.step.algebra.dtypes

    def summand(self, inputs: Parts) -> Any:
        count = len(self.step.inputs)
        first, *others, winner = inputs[count:]
        return jnp.where(sum(others, first) == winner, self.step.as_written(inputs[:count])[0], 0)


_winning = functools.lru_cache(maxsize=512)(Winning)
_indexed = functools.lru_cache(maxsize=512)(functools.partial(replace, indexed=True))


@dataclass(frozen=True)
class WrappingIntSelection(Selection):
    """Tropical integers by wrapping adds, for entries that are zero or far from overflow.

    Zero is packed as a quarter of the range, and finite entries lie within a third of that. So
    no sum wraps, and a sum with zero in it lies beyond all the finite ones.
    """

    narrows: bool = False
    """True if int64 entries are computed in int32, and declined outside its range."""

    @property
    def working_dtype(self) -> np.dtype:
        return np.dtype("int32") if self.narrows else super().working_dtype

    @property
    def _quarter(self) -> int:
        return 1 << (8 * self.working_dtype.itemsize - 2)

    @property
    def _limit(self) -> int:
        return (self._quarter - 1) // 3

    @property
    def identity(self) -> Parts:
        """The sum starts between the finite sums and those with zero in them, which never win."""
        _, *index = super().identity
        return scalar(self.working_dtype, (2 if self.minimises else -2) * self._limit), *index

    @property
    def _is_monotone(self) -> bool:
        return True

    def product(self, inputs: Parts) -> Parts:
        (zero,) = self.algebra.zero
        # Two of the positive stand-ins must still fit, hence one less.
        stand_in = scalar(zero.dtype, self._quarter - 1 if self.minimises else -self._quarter)
        a, b = (jnp.where(x == zero, stand_in, x).astype(self.working_dtype) for x in inputs)
        return (a + b,)

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        (zero,) = self.algebra.zero
        value = state[0].astype(zero.dtype)
        finite = self.beats(value, scalar(zero.dtype, self.identity[0]))
        restored = (jnp.where(finite, value, zero), *state[1:])
        return super().finish(restored, inputs)

    def declines(self, inputs: Parts) -> Parts:
        (zero,) = self.algebra.zero
        # As one comparison, since LLVM repacks the masks of several to combine them.
        unsigned, most = np.dtype(f"uint{8 * zero.dtype.itemsize}"), self._limit - 1
        return tuple(
            (jnp.where(x == zero, 0, x) + most).astype(unsigned) > 2 * most for x in inputs
        )

    @property
    def shortcut(self) -> Reducer | None:
        return None
