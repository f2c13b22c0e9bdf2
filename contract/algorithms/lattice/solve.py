"""A lattice's value and path: one sweep, and a second one only if that met a suspect weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.lattice.routines import Sweep
from contract.backends.target import Target
from contract.ir.lattice.cell import SemiringCell
from contract.ir.lattice.compensated import Compensated, Expectations
from contract.ir.lattice.grid import Grid, Lattice
from contract.ir.lattice.numbers import (
    BareNumbers,
    Numbers,
    Poison,
    WideNumbers,
    WrappingIntegers,
    inexact,
)
from contract.ir.lattice.soft import Soft
from contract.ir.lattice.tuples import Tuples
from contract.ir.lattice.walks import Walks
from contract.ir.recurrence import RescalingKind, is_expectation
from contract.primitives.rules import in_any_item
from semiring.algebra import Algebra
from semiring.elements import Parts, either
from semiring.recognition import Known


def numbers_for(algebra: Algebra, is_tempered: bool) -> Numbers:
    """The numbers that a lattice tries first. They guard against what a chain's rescaling does."""
    kind = RescalingKind.of(algebra)
    if kind is RescalingKind.BOUNDING:
        return (WrappingIntegers if algebra.dtypes[0].kind == "i" else BareNumbers)(algebra)
    if kind is RescalingKind.SCALING:
        return WideNumbers(algebra)
    if is_expectation(algebra):
        return Expectations(algebra)
    if kind is RescalingKind.SHIFTING and not algebra.captured:
        return (Compensated if algebra.selects and not is_tempered else Soft)(algebra)
    if algebra.is_tuple and not algebra.rules:
        return Tuples(algebra)
    return (BareNumbers if algebra.is_lattice else Numbers)(algebra)


@dataclass(frozen=True)
class Problem:
    """A batch of lattices, whose arrays are as `Lattice` describes them."""

    numbers: Numbers
    target: Target
    walks: Walks
    grid: Grid
    bounds: Any
    weights: Sequence[Parts]
    presence: Callable[[], Sequence[Any]]
    """It gives flags for each weight, which are false where an entry is absent."""

    def solve(self, captured: Parts, traces_back: bool) -> tuple[Parts, list[Any]]:
        """Each item's value, and a list that holds their paths if those are wanted."""
        algebra, numbers = self.numbers.algebra, self.numbers
        if isinstance(numbers, WrappingIntegers):
            most = numbers.largest_weight(self.grid.diagonals + 1)
            found, is_suspect = self._best(numbers, (most,), traces_back)
            return lax.cond(
                is_suspect,
                lambda: self._best(WideNumbers(algebra), (), traces_back)[0],
                lambda: found,
            )
        (value, paths), is_suspect = self._best(numbers, captured, traces_back)
        if isinstance(numbers, Soft) or algebra.known_add is Known.LOGADDEXP:
            # An infinite sum has no posteriors.
            value = either(jnp.isfinite(value[0]), value, lax.stop_gradient(value))
        elif algebra.selects:  # A total may overflow to zero only when it is rounded.
            value = either(value[0] != algebra.zero[0], value, lax.stop_gradient(value))
        if not (floats := inexact(algebra.dtypes)):
            return value, paths
        is_nan = lax.cond(is_suspect, self._poisoned, lambda: lax.full_like(value[0], 0, bool))
        nan = tuple(x.dtype.type(np.nan) if i in floats else x for i, x in enumerate(algebra.zero))
        return either(is_nan, nan, value), [jnp.where(is_nan[:, None, None], -1, x) for x in paths]

    def _best(self, numbers: Numbers, extras: Parts, traces_back: bool) -> tuple[Any, Any]:
        """The values and paths in these numbers, and a flag that is true if a weight is suspect."""
        inputs = [x for parts in self.weights for x in parts]
        inputs += [jnp.reshape(x, (1, 1, 1)) for x in extras]
        results = self._sweep(numbers, traces_back)(self.bounds, *inputs)
        count = numbers.shown
        own, (is_suspect, *paths) = tuple(results[:count]), results[count:]
        value = numbers.result(own)
        if traces_back:
            # Wide numbers have a path even where their total underflows or saturates.
            judge, total = (numbers, own) if count > 1 else (Numbers(numbers.algebra), value)
            paths = [jnp.where(judge.beats(total, judge.zero)[:, None, None], paths[0], -1)]
        return (value, paths), in_any_item(is_suspect)

    def _poisoned(self) -> Any:
        """True for the items in which some walk has a NaN weight."""
        weights = zip(lax.stop_gradient(self.weights), self.presence())
        inputs = [x for parts, flags in weights for x in (*parts, flags)]
        sweep = self._sweep(Poison(self.numbers.algebra), False)
        return sweep(self.bounds, *inputs)[0] == Poison.POISONED

    def _sweep(self, numbers: Numbers, traces_back: bool) -> Sweep:
        lattice = Lattice(SemiringCell(self.walks, numbers), self.grid, traces_back)
        return Sweep(lattice, self.target, is_seldom=numbers is not self.numbers)
