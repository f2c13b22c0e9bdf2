"""What a back end needs to know about the arithmetic of a fold."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.program import Draft, Fold, Labels
from semiring.algebra import Dtypes
from semiring.elements import Parts
from semiring.expression import Expression, Node, trace


class Reducer(abc.ABC):
    """A map and a commutative monoid on tuples. Methods work entry by entry, with broadcasting.

    Subclasses are frozen dataclasses, so equal reducers share their traces and their kernels.
    `inputs` holds one entry of each of the fold's inputs. `merge` and `finish` may read only
    those that have no summed label.
    """

    gate: int | None = None
    """A boolean input. Where it is false the terms do not matter, so they may be skipped."""

    pointer: tuple[int, int] | None = None
    """Two inputs, of which the first counts some labels row-major. A term is 0 unless they are
    equal, and it is worth going straight to those that are not."""

    sums_products = False
    """Whether the state is one ordinary sum, so that a multiply-add may round once."""

    reads_once = False
    """Whether it is sure to use each term once, so that it cannot see two roundings of one."""

    wants_kernels = False
    """Whether it and its derivatives keep to kernels even where plain XLA is quicker."""

    is_linear = False
    """Whether the one result is an ordinary sum, linear in the last input."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def dtypes(self) -> Dtypes:
        """Those of the inputs."""

    @property
    @abc.abstractmethod
    def results(self) -> Dtypes: ...

    @property
    @abc.abstractmethod
    def identity(self) -> Parts:
        """The state before any term, as NumPy scalars."""

    @abc.abstractmethod
    def term(self, inputs: Parts, index: Any) -> Parts:
        """The state of one term alone."""

    @abc.abstractmethod
    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        """The state of two sets of terms together."""

    def absorb(self, state: Parts, inputs: Parts, index: Any) -> Parts:
        """`state` with one more term, whose index is above all those before it."""
        return self.merge(state, self.term(inputs, index), inputs)

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        return state

    def at_once(self, inputs: Parts, index: Any) -> Parts:
        """The state of the terms along the first axis, in the fewest operations that XLA fuses.

        `merge` must read no input.
        """
        terms = tuple(jnp.broadcast_arrays(*self.term(inputs, index), index)[:-1])
        return lax.reduce(terms, self.identity, lambda a, b: self.merge(a, b, inputs), (0,))

    @property
    def index_dtype(self) -> np.dtype:
        return np.dtype("int32")

    @property
    def shortcut(self) -> Reducer | None:
        """A cheaper reducer with the same results wherever it `declines` no input."""
        return None

    @property
    def narrowed(self) -> Reducer | None:
        """A shortcut in narrower numbers, which fill more lanes. It is tried before the other."""
        return None

    def declines(self, inputs: Parts) -> Parts:
        """Flags, each of which depends on one input, for entries that this reducer gets wrong."""
        return ()

    def matters(self, inputs: Parts) -> Parts:
        """A cheap flag, where terms are costly and may be mostly the identity: false if one is."""
        return ()

    def contest(self) -> Contest | None:
        """How to prune, if the first part of the state is the best of monotone terms."""
        return None

    def factors(self, inputs: Parts) -> tuple[Any, Any] | None:
        """If the state is a sum of `x * y` that a `dot` may compute, x and y."""
        return None

    def expand(self, fold: Fold, draft: Draft) -> None:
        """Add `fold` to `draft`, or stages that give its outputs faster."""
        draft.folds.append(fold)


class OrdinarySum(Reducer):
    """A reducer whose state is one number, in the dtype of its last result."""

    sums_products = True

    @property
    def identity(self) -> Parts:
        return (self.results[-1].type(0),)

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return (a[0] + b[0],)


def pointed_labels(fold: Fold) -> Labels:
    """The labels that the reducer's `pointer` counts."""
    if fold.reducer.pointer is None:
        return ()
    counter, pointer = (fold.inputs[i].labels for i in fold.reducer.pointer)
    return tuple(label for label in counter if label not in pointer)


class Contest(NamedTuple):
    """A term that never gets worse as either of its two entries gets better."""

    term: Node
    zero: Node
    """An entry with which no term wins."""
    minimises: bool
    additive: bool
    """Whether the term is the entries' float sum."""


@dataclass(frozen=True)
class Traced:
    """A reducer's methods as expressions.

    All have the same arguments: the inputs, the index, a state, and a second state.
    """

    dtypes: Dtypes
    index_dtype: np.dtype
    identity: Expression
    absorb: Expression
    merge: Expression
    finish: Expression
    declines: Expression
    matters: Expression
    gate: int | None
    pointer: tuple[int, int] | None
    sums_products: bool
    contest: Contest | None
    halves: tuple[tuple[int, np.dtype], ...] = ()
    """The inputs that lie in memory as 16-bit floats, with their dtypes."""

    @property
    def expressions(self) -> Expression:
        return self.absorb + self.merge + self.finish + self.declines


def trace_method(reducer: Reducer, method: Callable[[Parts, Any, Parts, Parts], Any]) -> Expression:
    """Trace `method(inputs, index, state, second state)` on the reducer's dtypes."""
    n, state = len(reducer.dtypes), tuple(part.dtype for part in reducer.identity)

    def flat(*args: Any) -> Any:
        return method(args[:n], args[n], args[n + 1 : -len(state)], args[-len(state) :])

    return trace(flat, (*reducer.dtypes, reducer.index_dtype, *state, *state))


@functools.lru_cache(maxsize=512)
def traced(reducer: Reducer) -> Traced:
    return Traced(
        reducer.dtypes,
        reducer.index_dtype,
        trace_method(reducer, lambda *_: reducer.identity),
        trace_method(reducer, lambda inputs, index, a, _: reducer.absorb(a, inputs, index)),
        trace_method(reducer, lambda inputs, _, a, b: reducer.merge(a, b, inputs)),
        trace_method(reducer, lambda inputs, _, a, b: reducer.finish(a, inputs)),
        trace_method(reducer, lambda inputs, *_: reducer.declines(inputs)),
        trace_method(reducer, lambda inputs, *_: reducer.matters(inputs)),
        reducer.gate,
        reducer.pointer,
        reducer.sums_products,
        reducer.contest(),
    )
