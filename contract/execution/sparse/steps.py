"""A step that reads a sparse operand, up to the sum over one of its two labels.

A product with a matrix, a vector or a batch of them is one fold over the edges. Any other step
first multiplies each edge by the entries that it meets, and then adds those terms up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from contract.execution.contraction import Contraction
from contract.execution.edges import Edges
from contract.execution.operations import fold
from contract.execution.sparse.listed import EdgeByEdge, Listed, grouped
from contract.execution.step_builder import StepBuilder
from contract.ir.edge_fold import EdgeFold, Side
from contract.ir.program import Labels
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.edges import WinningEdge
from contract.ir.reducers.selection import Selection
from contract.operands.adjacency import Pattern
from contract.primitives.edge_fold import run_edge_fold
from semiring.elements import Parts

_MERGING_COPIES = 8
"""How many arrays as large as the stored values it takes to add up repeated entries."""


@dataclass(frozen=True)
class SparseStep:
    """Make one with `of`. The sparse operand is turned so that it is `column` that is summed."""

    arithmetic: Contraction
    """A contraction with no operands, for its algebra, its map, its sizes and its target."""
    listed: Listed
    is_turned: bool
    dense: Labels | None
    """The labels of the other operand, if there is one."""
    is_first: bool
    """True if the sparse operand is the left factor."""
    keeps_both: bool

    @staticmethod
    def of(
        arithmetic: Contraction, listed: Listed, dense: Labels | None, is_first: bool, kept: Labels
    ) -> SparseStep:
        row, column = listed.ends
        is_turned = row not in kept and (column in kept or row in (dense or ()))
        keeps_both = row != column and row in kept and column in kept
        own = listed.transposed if is_turned else listed
        return SparseStep(arithmetic, own, is_turned, dense, is_first, keeps_both)

    @property
    def is_product(self) -> bool:
        """True if the dense operand is read in place, a row of it for each edge."""
        row, column = (end in (self.dense or ()) for end in self.listed.ends)
        return column and not (row or self.keeps_both or self.listed.has_diagonal)

    @property
    def sums_column(self) -> bool:
        return not self.keeps_both and self.listed.row != self.listed.column

    @property
    def summed(self) -> Labels:
        return (self.listed.column,) * self.sums_column

    @property
    def is_outer(self) -> bool:
        """True if it sums in the outer semiring. Repeated entries still combine in the inner."""
        return self.arithmetic.is_outer(self.summed)

    @property
    def items(self) -> Labels:
        every = self.listed.batch + (() if self.is_product else self.dense or ())
        return tuple(label for label in dict.fromkeys(every) if label not in self.listed.ends)

    @property
    def width(self) -> Labels:
        taken = *self.items, *self.listed.ends
        return tuple(label for label in self.dense or () if label not in taken)

    @property
    def labels(self) -> Labels:
        """The labels of the result."""
        return (*self.items, *self.listed.ends[: 1 + self.keeps_both], *self.width)

    @property
    def copied(self) -> int:
        """The entries that it copies, to lay out the dense operand or to merge repeated edges."""
        own, wanted = self.arithmetic, (*self.items, self.listed.column, *self.width)
        is_in_place = self.dense in (wanted, wanted[len(self.items) :])
        merging = _MERGING_COPIES * own.extent(self.listed.stored) * self.is_outer
        return merging + own.extent(wanted) * (self.is_product and not is_in_place)

    @property
    def reducer(self) -> Reducer:
        """That of the fold over the edges."""
        if self.is_product:
            return StepBuilder(self.arithmetic).reducer(2, True, self.summed)
        return self.arithmetic.operations((), self.summed).reducer(1, True)

    def turned(self, pattern: Pattern) -> Pattern:
        return pattern.transposed if self.is_turned else pattern

    def run(self, pattern: Pattern, inputs: Sequence[Parts], captured: Parts) -> Parts:
        """The result, from the sparse operand's values and then any other operand."""
        return self._run(self.reducer, self.turned(pattern), inputs, captured)

    def decode(self, pattern: Pattern, inputs: Sequence[Parts], captured: Parts) -> Parts:
        """The result, and then the winning column if the step sums over a decoded label."""
        if not (self.is_outer if self.arithmetic.outer else self.sums_column):
            return self.run(pattern, inputs, captured)
        reducer, pattern = self.reducer, self.turned(pattern)
        if not isinstance(reducer, Selection):
            reducer = Selection(self.arithmetic.last_algebra, 1 + self.is_product)
        best, edges = self._run(
            WinningEdge(replace(reducer, indexed=True)), pattern, inputs, captured
        )
        return best, pattern.columns.at[edges].get(mode="clip")

    def _run(
        self, reducer: Reducer, pattern: Pattern, inputs: Sequence[Parts], captured: Parts
    ) -> Parts:
        own, (batch, _, column, edge) = self.arithmetic, self.listed
        values, *others = inputs
        if self.is_outer:
            values = Edges.of(pattern).merged(values, own.operations(captured))
        if self.is_product:
            dense = self.dense or ()
            groups = () if set(batch).isdisjoint(dense) else batch, (column,), self.width
            left = [(x.reshape(-1, own.sizes[edge]), Side.EDGE) for x in values]
            right = [(grouped(x, dense, groups, own.sizes), Side.COLUMN) for x in others[0]]
            factors = left + right if self.is_first else right + left
        else:
            factors = [(x, Side.EDGE) for x in self._terms(pattern, [values, *others], captured)]
        if self.keeps_both:
            terms = tuple(x for x, _ in factors)
            found = Edges.of(pattern).matrix(terms, own.operations(captured), pattern.shape)
        else:
            shared = captured[: len(reducer.dtypes) - len(factors)]
            arrays, sides = zip(*factors, *((jnp.asarray(x)[None], Side.ITEM) for x in shared))
            over_edges = EdgeFold.onto(
                Side.ROW, reducer, sides, pattern.shape, own.extent(self.width)
            )
            found = run_edge_fold(over_edges, pattern, arrays, own.target)
        return tuple(x.reshape(own.shape(self.labels)) for x in found)

    def _terms(self, pattern: Pattern, inputs: Sequence[Parts], captured: Parts) -> Parts:
        """The product at each edge, as [item, edge]."""
        own, labels = self.arithmetic, (self.listed.stored, self.dense or ())
        edges = EdgeByEdge(self.listed, self.items, own.sizes, pattern)
        factors = list(map(edges.gathered, inputs, labels))[:: 1 if self.is_first else -1]
        terms = factors[0]
        if len(factors) > 1 or own.mapper or self.keeps_both:  # Else the sum admits the entries.
            every = tuple(range(len(edges.labels)))
            arrays: list[tuple[Any, Labels]] = [(x, every) for parts in factors for x in parts]
            reducer = StepBuilder(own).reducer(len(factors), False)
            terms = fold(reducer, arrays + [(x, ()) for x in captured], every, own.target)
        if self.listed.row == self.listed.column:
            terms = edges.masked(terms, own.algebra.zero)
        return tuple(x.reshape(-1, x.shape[-1]) for x in terms)
