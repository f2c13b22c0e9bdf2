"""`Sliced`: a runner that slices the operands at the evidence, so that excluded terms cost nothing.

The slices have steps of their own. A label that is free cannot be sliced, and which are free is
known only at run time, so a branch falls back on masks.
"""

from __future__ import annotations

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
from contract.execution.steps import make_steps
from contract.execution.sweeps.decode import only_index
from contract.execution.tiles.tiling import TiledContraction
from contract.ir.program import Labels
from contract.primitives.rules import in_any_item
from semiring.algebra import Algebra
from semiring.elements import Parts

_LEAST_TERMS = 1 << 12
"""With fewer terms than this, masks take no longer than a branch, and half as long to compile."""


def pays(contraction: Contraction, observed: Collection[int]) -> bool:
    """True if the contraction can be sliced at these labels, and that would save time."""
    if contraction.is_packable or contraction.layouts or contraction.outer:
        return False
    terms = sum(map(contraction.terms, range(len(contraction.steps))))
    return terms >= _LEAST_TERMS and any(contraction.sizes[k] > 1 for k in observed)


def without(
    contraction: Contraction, labels: Collection[int], order: Callable[..., Any]
) -> Contraction:
    """The contraction of slices that lack these labels. `order` takes inputs, output and sizes."""
    *inputs, output = (_less(own, labels) for own in (*contraction.inputs, contraction.output))
    sizes = contraction.sizes
    steps = make_steps(inputs, output, sizes, lambda leaves: order(leaves, output, sizes))
    return replace(contraction, inputs=tuple(inputs), output=output, steps=steps)


def _less(own: Labels, labels: Collection[int]) -> Labels:
    return tuple([label for label in own if label not in labels])


@dataclass(frozen=True, eq=False)
class Sliced:
    """It has the methods of `masked`. `runner` runs the contraction `without` observed labels."""

    masked: Conditioned
    runner: TiledContraction

    def converted(self, algebra: Algebra) -> Conditioned:
        return self.masked.converted(algebra)

    def sample(self, *arguments: Any) -> tuple[Any, Any]:
        """Always by masks, so that a key gives the same draws whichever labels are free."""
        return self.masked.sample(*arguments)

    def value(self, operands: Operands, captured: Parts = ()) -> Parts:
        def by_slices(slices: Operands) -> Parts:
            return self._placed(self.runner.value(slices, captured), self.masked.contraction.output)

        return self._either(by_slices, lambda xs: self.masked.value(xs, captured), operands)

    def decode(self, operands: Operands, captured: Parts = ()) -> tuple[Any, Any]:
        whole, own = self.masked.contraction, self.runner.contraction

        def by_slices(slices: Operands) -> tuple[Any, Any]:
            value, indices = self.runner.decode(slices, captured)
            rows, has_winner = dict(zip(own.decoded, indices)), only_index(own, value) == 0
            seen = {k: self.masked.evidence[k] for k in whole.decoded if k not in rows}
            rows |= {k: jnp.where(has_winner, index, -1) for k, index in seen.items()}
            indices = jnp.stack([rows[k] for k in whole.decoded]) if seen else indices
            return self._placed((value, indices), whole.output, (own.algebra.zero[0], -1))

        return self._either(by_slices, lambda xs: self.masked.decode(xs, captured), operands)

    def marginals(
        self, operands: Operands, captured: Parts = (), *of: Sequence[Labels]
    ) -> Sequence[Parts]:
        axes = of[0] if of else self.masked.contraction.inputs

        def by_slices(slices: Operands) -> list[Parts]:
            targets = [[_less(labels, self.masked.observed) for labels in each] for each in of]
            return list(map(self._placed, self.runner.marginals(slices, captured, *targets), axes))

        def by_masks(operands: Operands) -> list[Parts]:
            return list(self.masked.marginals(operands, captured, *of))

        return self._either(by_slices, by_masks, operands)

    def _either(
        self, by_slices: Callable[..., Any], by_masks: Callable[..., Any], operands: Operands
    ) -> Any:
        whole, evidence = self.masked.contraction, self.masked.evidence
        is_free = [evidence[k] < 0 for k in self.masked.observed if whole.sizes[k] > 1]
        needs_masks = in_any_item(jnp.stack([~self.masked.is_possible, *is_free]))

        def sliced(operands: Sequence[Parts]) -> Any:
            return by_slices(list(map(self._slices, operands, whole.inputs)))

        # With the checkpoint, a gradient by slices need not fill in what the masks would save.
        return lax.cond(needs_masks, jax.checkpoint(by_masks), sliced, whole.unpacked(operands))

    def _corner(self, labels: Labels, leading: int = 0) -> list[Any]:
        seen, start = self.masked.observed, np.uint32(0)  # Unsigned starts need no check of a sign.
        own = [self.masked.evidence[k].astype(np.uint32) if k in seen else start for k in labels]
        return [start] * leading + own

    def _block(self, labels: Labels) -> tuple[int, ...]:
        sizes, observed = self.masked.contraction.sizes, self.masked.observed
        return tuple([1 if k in observed else sizes[k] for k in labels])

    def _slices(self, parts: Parts, labels: Labels) -> Parts:
        if (left := _less(labels, self.masked.observed)) == labels:
            return parts
        corner, block = self._corner(labels), self._block(labels)
        shape = self.masked.contraction.shape(left)
        return tuple(lax.dynamic_slice(x, corner, block).reshape(shape) for x in parts)

    def _placed(self, parts: Parts, labels: Labels, fill: Any = None) -> Any:
        """Slices in their places among zeros, in arrays whose last axes have these labels."""
        whole = self.masked.contraction
        if (left := _less(labels, self.masked.observed)) == labels:
            return tuple(parts)

        def placed(x: Any, zero: Any) -> Any:
            leading = x.shape[: x.ndim - len(left)]
            zeros = lax.full_like(x, zero, shape=leading + whole.shape(labels))
            block = x.reshape(leading + self._block(labels))
            return lax.dynamic_update_slice(zeros, block, self._corner(labels, len(leading)))

        return tuple(map(placed, parts, fill or whole.algebra.zero))
