"""The marginals of a sparse operand: for each edge, the sum of the terms that use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from contract.execution.contraction import Contraction
from contract.execution.sparse.listed import EdgeByEdge, Listed, grouped
from contract.ir.edge_fold import EdgeFold, Side
from contract.ir.program import Labels
from contract.ir.reducers.base import Reducer
from contract.operands.adjacency import Pattern
from contract.primitives.edge_fold import run_edge_fold
from semiring.elements import Parts


@dataclass(frozen=True)
class OntoEdges:
    """The operand times up to two dense factors, summed over the labels that only they have."""

    arithmetic: Contraction
    """As in a `SparseStep`."""
    listed: Listed
    factors: tuple[Labels, ...]
    place: int
    """How many of the factors stand to the left of the operand."""

    copied = 0

    @property
    def is_product(self) -> bool:
        """True if one factor has the rows and the other the columns, so both are read in place."""
        ends = [tuple(end for end in self.listed.ends if end in labels) for labels in self.factors]
        is_split = sorted(ends) == sorted(zip(self.listed.ends))
        return is_split and self.arithmetic.algebra.commutes and not self.listed.has_diagonal

    @property
    def labels(self) -> Labels:
        """The labels of the result."""
        return self.listed.stored

    @property
    def items(self) -> Labels:
        """The labels along which terms are stored for each edge."""
        return self._batch + self._summed * (not self.is_product)

    @property
    def width(self) -> Labels:
        return self._summed * self.is_product

    @property
    def reducer(self) -> Reducer:
        return self.arithmetic.operations(()).reducer(2, True)

    @property
    def _batch(self) -> Labels:
        return tuple(k for k in dict.fromkeys(self.listed.batch) if k not in self.listed.ends)

    @property
    def _summed(self) -> Labels:
        own = *self.listed.batch, *self.listed.ends
        return tuple(k for k in dict.fromkeys(sum(self.factors, ())) if k not in own)

    def run(self, pattern: Pattern, inputs: Sequence[Parts], captured: Parts) -> Parts:
        """The result, from the operand's values and then the factors."""
        own, (values, *dense) = self.arithmetic, inputs
        edges = EdgeByEdge(self.listed, self.items, own.sizes, pattern)
        if self.is_product:
            factors = [self._products(pattern, dense, captured)]
        else:
            factors = list(map(edges.gathered, dense, self.factors))
        factors.insert(self.place, edges.gathered(values, self.listed.stored))
        every, (total, *rest) = tuple(range(len(edges.labels))), factors
        kept, operations = (*every[: len(self._batch)], every[-1]), own.operations(captured)
        for factor in rest[:-1]:
            total = operations.contract([(total, every), (factor, every)], every)
        total = operations.contract([(x, every) for x in (total, *rest[-1:])], kept)
        return edges._replace(items=self._batch).as_stored(total, own.algebra.zero)

    def _products(self, pattern: Pattern, dense: Sequence[Parts], captured: Parts) -> Parts:
        """For each edge, the sum along the width of the products of the two factors."""
        own, (batch, row, column, _), inputs = self.arithmetic, self.listed, []
        for parts, labels in zip(dense, self.factors):
            end, side = (row, Side.ROW) if row in labels else (column, Side.COLUMN)
            groups = batch, (end,), self.width
            inputs += [(grouped(x, labels, groups, own.sizes), side) for x in parts]
        arrays, sides = zip(*inputs, *((jnp.asarray(x)[None], Side.ITEM) for x in captured))
        fold = EdgeFold.onto(Side.EDGE, self.reducer, sides, pattern.shape, own.extent(self.width))
        found = run_edge_fold(fold, pattern, arrays, own.target)
        return tuple(x.reshape(own.shape(self.labels)) for x in found)
