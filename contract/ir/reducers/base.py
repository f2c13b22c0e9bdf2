"""The `Reducer`: the arithmetic of a fold, its faster forms and its derivative."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.errors import PlanError
from contract.ir.program import Fold, Labels, ProgramBuilder, Shapes
from contract.ir.tape import Tangents, Tape
from semiring.algebra import Dtypes
from semiring.elements import Parts
from semiring.expression import Expression, Node, trace

MAX_INDEX = 2**31 - 1
"""The most terms that an int32 counts."""
FAN_IN = 8
"""How many runs of terms, or sums of runs, are merged one after another."""


Inputs = dict[str, np.dtype]
"""The name and the dtype of each input of a fold, in order."""


class Reducer(abc.ABC):
    """A map and a commutative monoid on tuples. Methods work entry by entry, with broadcasting.

    Subclasses are frozen dataclasses, so equal reducers share their traces and their kernels.
    The argument `inputs` holds one entry of each of the fold's inputs. `merge` and `finish` may
    read only those that have no summed label.
    """

    sums_products = False
    """True if the state is an ordinary sum, so that a kernel may use fused multiply-adds."""
    reads_once = False
    """True if each term is read once. XLA may recompute a term that is read twice, and round the
    copies differently."""
    repeats_terms = False
    """True if a term takes several operations, and another fold must compute the very same bits."""
    dots_in_runs = False
    """True if, for accuracy, a `dot` of its `factors` must take one run of terms at a time."""
    is_linear = False
    """True if the one result is linear in the last input, so that the fold can be transposed."""
    run_length = 64
    """The most terms in one running sum, if `merge` rounds. Each may cost half a rounding, and with
    the merges of the runs a sum stays within 64. Shorter runs would slow a matrix product."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def inputs(self) -> Inputs:
        """Back ends give a meaning to the names "gate", "needed", "argmax" and "counter0" on."""

    @functools.cached_property
    def dtypes(self) -> Dtypes:
        return tuple(self.inputs.values())

    def named(self, inputs: Sequence[Any]) -> SimpleNamespace:
        """The entries of the inputs as attributes with their names."""
        return SimpleNamespace(**dict(zip(self.inputs, inputs)))

    @functools.cached_property
    def gate(self) -> int | None:
        """The position of a boolean input that is false for the terms that may be skipped."""
        return list(self.inputs).index("gate") if "gate" in self.inputs else None

    @functools.cached_property
    def guard(self) -> int | None:
        """The position of one flag that is false if the outputs may be left as they are."""
        return list(self.inputs).index("needed") if "needed" in self.inputs else None

    @functools.cached_property
    def argmax(self) -> tuple[int, ...] | None:
        """The positions of the counters, whose sum is a term's index, and then of the argmax.

        A term is 0 unless its index is the argmax, so a back end may go straight to that term.
        """
        if "argmax" not in self.inputs:
            return None
        return tuple(i for i, x in enumerate(self.inputs) if x.startswith(("counter", "argmax")))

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
        held = [inputs]  # JAX stores the function in its jaxpr, where it must keep no tracer.
        total = reduce_first_axis(terms, self.identity, lambda a, b: self.merge(a, b, held[0]))
        held.clear()
        return total

    @property
    def wants_kernels(self) -> bool:
        """True if it stays on kernels where XLA is quicker, so that all its folds round alike."""
        return self.repeats_terms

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

    def may_matter(self, inputs: Parts) -> Parts:
        """A cheap test that is false for a negligible term, so that kernels can skip its cost."""
        return ()

    def pruning_rule(self) -> PruningRule | None:
        """How to prune, if the first part of the state is the best of monotone terms."""
        return None

    def indexed_term(self) -> Node | None:
        """A term, if the state is the best of them and the index of the first that equals it."""
        return None

    def factors(self, inputs: Parts) -> tuple[Any, Any] | None:
        """The x and y of a state that is a sum of `x * y`, if a `dot` may compute it."""
        return None

    def expand(self, fold: Fold, builder: ProgramBuilder) -> None:
        """Add `fold` to `builder`, or stages that give its outputs faster."""
        builder.folds.append(fold)

    @property
    def has_jvp(self) -> bool:
        """True if `jvp` is defined. Otherwise JAX differentiates the plain lowering."""
        return False

    def differentiates(self, fold: Fold, shapes: Shapes) -> bool:
        """`has_jvp`, for a reducer whose rule serves only some folds."""
        return self.has_jvp

    def jvp(self, fold: Fold, tape: Tape) -> Tangents:
        """Add `fold` to `tape`, with linear folds for the tangents of its outputs."""
        raise NotImplementedError

    @property
    def linear_inputs(self) -> int:
        """How many of the last inputs the results are linear in."""
        return int(self.is_linear)

    @property
    def transposed(self) -> Reducer:
        """For a linear reducer, the one that takes a cotangent in place of the last input."""
        return self

    def transposed_for(self, inputs: tuple[int, ...], results: tuple[int, ...]) -> Reducer:
        """`transposed`, from the cotangents of some results to those of some linear inputs."""
        return self.transposed


def reduce_first_axis(terms: Any, identity: Any, merge: Callable[[Any, Any], Any]) -> Any:
    """`lax.reduce`, with the jitted functions that `merge` calls written out in place.

    XLA crashes on a reduction that holds a call, if its results turn out to be unused.
    """

    def inlined(a: Any, b: Any) -> Any:
        with jax.disable_jit():
            return merge(a, b)

    return lax.reduce(terms, identity, inlined, (0,))


def argmax_labels(fold: Fold) -> Labels:
    """The labels that the reducer's `argmax` counts. A stencil masks its terms, and has none."""
    if fold.reducer.argmax is None or fold.is_stencil:
        return ()
    *counters, argmax = (fold.inputs[i].labels for i in fold.reducer.argmax)
    return tuple(label for counter in counters for label in counter if label not in argmax)


def countable(program: Shapes, summed: Labels) -> tuple[Labels, Labels]:
    """The fewest leading labels without which an index can count the terms, and the others."""
    cut = next(i for i in range(len(summed) + 1) if program.extent(summed[i:]) <= MAX_INDEX)
    if summed and cut == len(summed):
        raise PlanError(
            f"a label has size {program.sizes[summed[-1]]}, and an index counts to {MAX_INDEX}. "
            "Reshape it into two labels."
        )
    return summed[:cut], summed[cut:]


class PruningRule(NamedTuple):
    """A term that never gets worse as either of its two entries gets better."""

    term: Node
    zero: Node
    """An entry with which no term wins."""
    minimises: bool
    additive: bool
    """True if the term is the float sum of its two entries."""


def trace_method(reducer: Reducer, method: Callable[[Parts, Any, Parts, Parts], Any]) -> Expression:
    """Trace `method(inputs, index, state, second state)` on the reducer's dtypes."""
    n, state = len(reducer.dtypes), tuple(part.dtype for part in reducer.identity)

    def flat(*args: Any) -> Any:
        return method(args[:n], args[n], args[n + 1 : -len(state)], args[-len(state) :])

    return trace(flat, (*reducer.dtypes, reducer.index_dtype, *state, *state))
