"""Ordinary sums, of which the derivative of every fold is built.

The tangent of a sum of terms is the sum of the terms' tangents. That is one fold again, and is
linear in the tangents that it reads. Its transpose is a fold with other labels kept, one for all
the inputs that have those labels. So work that they share, such as an exponential, is done once.
"""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.cache.results import kept_on_disk
from contract.ir.program import Fold, Labels, ProgramBuilder, View
from contract.ir.reducers import slopes
from contract.ir.reducers.base import Inputs, Reducer, argmax_labels
from contract.ir.reducers.slopes import Positions
from contract.ir.reducers.wrapper import Wrapper
from contract.ir.tape import Tangents, Tape
from semiring.algebra import Dtypes
from semiring.elements import Parts


class JointSum(Reducer):
    """A reducer whose state is one or more ordinary sums over the same terms."""

    sums_products = True

    @abc.abstractmethod
    def summands(self, inputs: Parts) -> Parts:
        """One term of each sum, as a function that JAX can differentiate."""

    @property
    def identity(self) -> Parts:
        return tuple(dtype.type(0) for dtype in self.results)

    def term(self, inputs: Parts, index: Any) -> Parts:
        return self.summands(inputs)

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return tuple(map(operator.add, a, b))

    @property
    def has_jvp(self) -> bool:
        return all(dtype.kind != "c" for dtype in self.results)

    def jvp(self, fold: Fold, tape: Tape) -> Tangents:
        tape.folds.append(fold)
        return self.tangents(fold, tape, fold.inputs)

    def tangents(self, fold: Fold, tape: Tape, inputs: Sequence[View]) -> list[View | None]:
        """The tangents of these sums of `inputs` over the summed labels of `fold`."""
        given = {i: x for i, x in enumerate(map(tape.tangent, inputs)) if x is not None}
        slope = _nonzero_slope(self, tuple(given))
        if slope is None:
            return [None] * len(self.results)
        fixed = len(inputs) - self.linear_inputs
        if slope.moving == tuple(range(fixed, len(inputs))):  # A linear map is its own derivative.
            moved = [*inputs[:fixed], *(given[i] for i in slope.moving)]
            return list(tape.fold(self, moved, fold.kept, fold.summed))
        # The transposed fold is quickest if it is a matrix product, and so a scalar is spread over
        # the outputs. A scatter is quickest into whole rows.
        last = argmax_labels(Fold(self, tuple(inputs), (), ()))
        laid_out = [
            converted(tape, x, tuple(sorted(x.labels or fold.kept, key=last.__contains__)), x.dtype)
            for x in (given[i] for i in slope.moving)
        ]
        found = dict(
            zip(slope.moved, tape.fold(slope, [*inputs, *laid_out], fold.kept, fold.summed))
        )
        return list(map(found.get, range(len(self.results))))


class OrdinarySum(JointSum):
    """A reducer whose state is one number, the sum of its summands, in its last result's dtype."""

    @abc.abstractmethod
    def summand(self, inputs: Parts) -> Any:
        """One term, as a function that JAX can differentiate."""

    def summands(self, inputs: Parts) -> Parts:
        return (self.summand(inputs),)

    @property
    def identity(self) -> Parts:
        return (self.results[-1].type(0),)

    def jvp(self, fold: Fold, tape: Tape) -> Tangents:
        tape.folds.append(fold)
        return self.tangent(fold, tape, fold.inputs)

    def tangent(self, fold: Fold, tape: Tape, inputs: Sequence[View]) -> View | None:
        """The tangent of this sum of `inputs` over the summed labels of `fold`, or None if zero."""
        return self.tangents(fold, tape, inputs)[0]


@dataclass(frozen=True)
class TangentSum(Wrapper, JointSum):  # type: ignore[override]
    """The tangents of the sums of `base` at `moved`, given those of its inputs at `moving`."""

    base: JointSum
    moving: Positions
    moved: Positions = (0,)
    is_transposed: bool = False
    """True if it takes the cotangents of those sums, and returns the cotangents of those inputs."""

    name = "weighted sum"

    @property
    def _ends(self) -> tuple[Dtypes, Dtypes]:
        """The dtypes of the linear inputs, and of the results."""
        sources = tuple(self.base.dtypes[i] for i in self.moving)
        targets = tuple(self.base.results[i] for i in self.moved)
        return (targets, sources) if self.is_transposed else (sources, targets)

    @functools.cached_property
    def inputs(self) -> Inputs:
        linear = enumerate(self._ends[0], len(self.base.dtypes))
        return self.base.inputs | {f"tangent{i}": dtype for i, dtype in linear}

    @functools.cached_property
    def results(self) -> Dtypes:
        return self._ends[1]

    @property
    def linear_inputs(self) -> int:
        return len(self.moved if self.is_transposed else self.moving)

    def transposed_for(self, inputs: Positions, results: Positions) -> Reducer:
        sources, targets = (results, inputs) if self.is_transposed else (inputs, results)
        moving = tuple([self.moving[i] for i in sources])
        moved = tuple([self.moved[i] for i in targets])
        return _tangent_sum(self.base, moving, moved, not self.is_transposed)

    def summands(self, inputs: Parts) -> Parts:
        point, linear = inputs[: -self.linear_inputs], inputs[-self.linear_inputs :]
        if not self.is_transposed:
            tangents = slopes.forward(self.base.summands, point, dict(zip(self.moving, linear)))
            return tuple(tangents[i] for i in self.moved)
        return tuple(
            slopes.backward(
                self.base.summands,
                point,
                at,
                {i: x for i, x in zip(self.moved, linear) if i in own},
            )
            for at, own in _moved_by(self.base, self.moving).items()
        )


_tangent_sum = functools.lru_cache(maxsize=512)(TangentSum)


@functools.lru_cache(maxsize=512)
@kept_on_disk
def _moved_by(base: JointSum, moving: Positions) -> dict[int, Positions]:
    return slopes.moved_by(base.summands, base.dtypes, moving) if moving else {}


@functools.lru_cache(maxsize=512)
def _nonzero_slope(base: JointSum, moving: Positions) -> TangentSum | None:
    """The tangent without the inputs that move no sum, and the sums that do not move."""
    effects = {position: own for position, own in _moved_by(base, moving).items() if own}
    moved = tuple(sorted(set().union(*effects.values())))
    return TangentSum(base, tuple(effects), moved) if moved else None


@dataclass(frozen=True)
class Formula(OrdinarySum):
    """A cheap function of its inputs, which a derivative needs between its larger folds."""

    function: Callable[..., Any]
    arguments: Dtypes
    result: np.dtype
    is_linear: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_")

    @functools.cached_property
    def inputs(self) -> Inputs:
        return {f"x{i}": dtype for i, dtype in enumerate(self.arguments)}

    @property
    def results(self) -> Dtypes:
        return (self.result,)

    @property
    def transposed(self) -> Reducer:
        *fixed, last = self.arguments
        return (
            self
            if last == self.result
            else replace(self, arguments=(*fixed, self.result), result=last)
        )

    def summand(self, inputs: Parts) -> Any:
        return self.function(*inputs).astype(self.result)

    def evaluate(self, fold: Fold, arrays: Sequence[Any], sizes: Sequence[int]) -> Any:
        """The fold in `jax.numpy`, which XLA can fuse with its neighbours."""
        largest = max(zip(arrays, fold.inputs), key=lambda pair: (pair[0].size, pair[0].ndim))[1]
        every = tuple(dict.fromkeys(largest.labels + fold.kept + fold.summed))

        def spread(x: Any, view: View) -> Any:
            x = x.transpose([view.labels.index(label) for label in every if label in view.labels])
            return x.reshape([sizes[label] if label in view.labels else 1 for label in every])

        terms = self.summand(tuple(map(spread, arrays, fold.inputs)))
        terms = jnp.broadcast_to(terms, [sizes[label] for label in every])
        kept = [label for label in every if label in fold.kept]
        sums = terms.sum(list(map(every.index, fold.summed))) if fold.summed else terms
        return sums.transpose(list(map(kept.index, fold.kept)))


class Addition(Formula):
    """The sum of several tangents of one shape. It is linear in them all."""

    def jvp(self, fold: Fold, tape: Tape) -> View:
        tape.folds.append(fold)
        return total(tape, list(filter(None, map(tape.tangent, fold.inputs))))


def formula(
    builder: ProgramBuilder,
    function: Callable[..., Any],
    inputs: Sequence[View],
    kept: Labels,
    summed: Labels = (),
    *,
    dtype: np.dtype | None = None,
    is_linear: bool = False,
) -> View:
    """Add a `Formula`. By default its result has the dtype of its last input."""
    dtypes = tuple([view.dtype for view in inputs])
    reducer = _formula(Formula, function, dtypes, dtypes[-1] if dtype is None else dtype, is_linear)
    return builder.fold(reducer, inputs, kept, summed)[0]


def total(builder: ProgramBuilder, terms: Sequence[View]) -> View:
    """The sum of one or more arrays with the same labels."""
    result, *others = terms
    for term in others:
        reducer = _formula(Addition, _add, (term.dtype,) * 2, term.dtype, False)
        (result,) = builder.fold(reducer, [result, term], result.labels, ())
    return result


def converted(builder: ProgramBuilder, tangent: View, labels: Labels, dtype: np.dtype) -> View:
    """A tangent transposed or broadcast to `labels`, in `dtype`."""
    if (labels, dtype) == (tangent.labels, tangent.dtype):
        return tangent
    return formula(builder, copy, [tangent], labels, dtype=dtype, is_linear=True)


def copy(x: Any) -> Any:
    return x


def _add(a: Any, b: Any) -> Any:
    return a + b


@functools.lru_cache(maxsize=512)
def _formula(kind: type[Formula], *fields: Any) -> Formula:
    return kind(*fields)
