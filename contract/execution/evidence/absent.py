"""`Absent`: a runner under which the entries that evidence excludes from a structure are absent.

A mask leaves a stored zero, and zero times NaN is NaN. Among dense operands that does no harm,
since every entry that is left has a kept term in each output that it reaches. Beside a band or a
sparse matrix it may have none. So the steps run with such entries made zero. If there were any,
they run again as they are, for just the results that have one of them in a kept term.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.execution.contraction import Contraction
from contract.execution.evidence.masks import Conditioned
from contract.execution.step_builder import Operands
from contract.execution.tiles import footprint
from contract.ir.program import Labels
from contract.primitives.rules import in_any_item
from semiring.algebra import Algebra, specialise
from semiring.builtins import MAX_PLUS
from semiring.elements import Parts

COUNT = np.dtype("float32")
"""The dtype in which max-plus finds the most NaN entries that a kept term has."""


def is_needed(contraction: Contraction, observed: Collection[int]) -> bool:
    """True if evidence can exclude part of a structure, and an entry can be NaN."""
    has_nan = any(dtype.kind in "fc" for dtype in contraction.algebra.dtypes)
    return has_nan and any(label in observed for label in contraction.sliding)


def counting_algebra() -> Algebra:
    return specialise(MAX_PLUS, (COUNT,))[0]


def reserved_bytes(contraction: Contraction, observed: Collection[int]) -> int:
    """The bytes of the operands without their NaN, and of the first run's results."""
    copies = footprint.of_operands(contraction) + footprint.of_arrays(
        contraction, contraction.output
    )
    return 2 * copies if is_needed(contraction, observed) else 0


@dataclass(frozen=True, eq=False)
class Absent:
    """It has the methods of `masked`. `counter` gives that runner in the `counting_algebra`."""

    masked: Conditioned
    counter: Callable[[], Any]

    def converted(self, algebra: Algebra) -> Absent:
        return replace(self, masked=self.masked.converted(algebra))

    def value(self, operands: Operands, captured: Parts = ()) -> Parts:
        return self._for_outputs(lambda xs: self.masked.value(xs, captured), operands)

    def decode(self, operands: Operands, captured: Parts = ()) -> tuple[Any, Any]:
        return self._for_outputs(lambda xs: self.masked.decode(xs, captured), operands)

    def sample(self, operands: Operands, *arguments: Any) -> tuple[Any, Any]:
        return self._for_outputs(lambda xs: self.masked.sample(xs, *arguments), operands)

    def marginals(
        self, operands: Operands, captured: Parts = (), *of: Sequence[Labels]
    ) -> Sequence[Parts]:
        return self._mended(
            lambda xs: list(self.masked.marginals(xs, captured, *of)),
            lambda counts: [x for (x,) in self._counter().marginals(counts, (), *of)],
            operands,
        )

    def _for_outputs(self, run: Callable[[Operands], Any], operands: Operands) -> Any:
        (found,) = self._mended(
            lambda xs: [run(xs)], lambda xs: self._counter().value(xs), operands
        )
        return found

    def _counter(self) -> Conditioned:
        own = replace(self.masked.contraction, algebra=counting_algebra())
        return replace(self.masked, runner=self.counter(), contraction=own)

    def _mended(
        self,
        run: Callable[[Operands], list[Any]],
        count: Callable[[Operands], Sequence[Any]],
        given: Operands,
    ) -> list[Any]:
        """`count` gives an array for each result of `run`, with the last axes of all its parts."""
        algebra = self.masked.contraction.algebra
        operands = list(self.masked.contraction.unpacked(given))
        flags = [_spreads(algebra, parts) for parts in lax.stop_gradient(operands)]

        def cleared(unless: Any) -> list[Parts]:
            return [
                tuple(jnp.where(flag & ~unless, zero, x) for x, zero in zip(parts, algebra.zero))
                for parts, flag in zip(operands, flags)
            ]

        def again(clean: list[Any]) -> list[Any]:
            is_reached = [x > 0 for x in count([(flag.astype(COUNT),) for flag in flags])]
            # A run whose results are all dropped must hold no NaN, which a gradient would meet.
            found = run(cleared(unless=jnp.stack([x.any() for x in is_reached]).any()))
            return [
                jax.tree.map(functools.partial(jnp.where, mask), new, old)
                for mask, new, old in zip(is_reached, found, clean)
            ]

        has_any = in_any_item(jnp.stack([flag.any() for flag in flags]))
        return lax.cond(has_any, jax.checkpoint(again), list, run(cleared(unless=np.False_)))


def _spreads(algebra: Algebra, parts: Parts) -> Any:
    """The entries whose product with zero is NaN. In plus-times the infinities are among them."""
    flags = (~jnp.isfinite(x) if algebra.is_plus_times else algebra.outside(x) for x in parts)
    return functools.reduce(operator.or_, flags)
