"""A step that reads a sparse operand, up to the sum over one of its two labels.

A product with a matrix, a vector or a batch of them is one fold over the edges. Any other step
first multiplies each edge by the entries that it meets, and then adds those terms up.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from contract.execution.edges import Edges
from contract.execution.operations import Operations
from contract.ir.edge_fold import EdgeFold, Side
from contract.ir.program import Labels
from contract.ir.reducers.edges import WinningEdge
from contract.ir.reducers.selection import Selection
from contract.operands.adjacency import Pattern
from contract.primitives.edge_fold import run_edge_fold
from semiring.elements import Parts


class Listed(NamedTuple):
    """The labels of a sparse operand. Each axis of size 1 has a label of its own."""

    batch: Labels
    row: int
    column: int
    edge: int


@dataclass(frozen=True)
class SparseStep:
    """Make one with `of`. The sparse operand is turned so that it is `column` that is summed."""

    listed: Listed
    is_turned: bool
    dense: Labels | None
    """The labels of the other operand, if there is one."""
    is_first: bool
    """True if the sparse operand is the left factor."""
    keeps_both: bool
    sizes: tuple[int, ...]

    @staticmethod
    def of(
        listed: Listed, dense: Labels | None, is_first: bool, kept: Labels, sizes: tuple[int, ...]
    ) -> SparseStep:
        batch, row, column, edge = listed
        is_turned = row not in kept and (column in kept or row in (dense or ()))
        own = Listed(batch, column, row, edge) if is_turned else listed
        keeps_both = row != column and row in kept and column in kept
        return SparseStep(own, is_turned, dense, is_first, keeps_both, sizes)

    @property
    def is_product(self) -> bool:
        """True if the dense operand is read in place, a row of it for each edge."""
        batch, row, column, _ = self.listed
        is_simple = len({*batch, row, column}) == len(batch) + 2 and not self.keeps_both
        return is_simple and column in (self.dense or ()) and row not in (self.dense or ())

    @property
    def items(self) -> Labels:
        ends, batch = self.listed[1:3], self.listed.batch
        every = batch if self.is_product else (*batch, *(self.dense or ()))
        return tuple(label for label in dict.fromkeys(every) if label not in ends)

    @property
    def width(self) -> Labels:
        taken = *self.items, *self.listed[1:3]
        return tuple(label for label in self.dense or () if label not in taken)

    @property
    def labels(self) -> Labels:
        """The labels of the result."""
        return (*self.items, *self.listed[1:3][: 1 + self.keeps_both], *self.width)

    @property
    def terms(self) -> int:
        return self.extent((*self.items, self.listed.edge, *self.width))

    def extent(self, labels: Labels) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def run(
        self, operations: Operations, pattern: Pattern, values: Parts, dense: Parts, decodes: bool
    ) -> tuple[Parts, dict[int, Any]]:
        """The result, and if it `decodes` the winning index of the label that it sums."""
        pattern, (batch, row, column, edge) = (
            pattern.transposed if self.is_turned else pattern,
            self.listed,
        )
        shape = tuple(self.sizes[label] for label in self.labels)
        if self.is_product:
            is_shared = set(batch).isdisjoint(self.dense or ())
            groups = () if is_shared else batch, (column,), self.width
            left = [(x.reshape(-1, self.sizes[edge]), Side.EDGE) for x in values]
            right = [(self._grouped(x, self.dense or (), *groups), Side.COLUMN) for x in dense]
            inputs = left + right if self.is_first else right + left
        else:
            terms = self._edge_by_edge(operations, pattern, values, dense)
            if self.keeps_both:
                whole = Edges.of(pattern).matrix(terms, operations, pattern.shape)
                return tuple(x.reshape(shape) for x in whole), {}
            inputs = [(x, Side.EDGE) for x in terms]
        algebra, width = operations.algebra, self.extent(self.width)
        reducer = operations.reducer(1 + self.is_product, True)
        reducer = (
            WinningEdge(Selection(algebra, 1 + self.is_product, indexed=True))
            if decodes
            else reducer
        )
        for value in operations.captured[: len(algebra.captured)]:
            inputs.append((jnp.asarray(value)[None], Side.ITEM))
        arrays, sides = zip(*inputs)
        fold = EdgeFold.onto(Side.ROW, reducer, sides, pattern.shape, width)
        found = [x.reshape(shape) for x in run_edge_fold(fold, pattern, arrays, operations.target)]
        if not decodes:
            return tuple(found), {}
        return (found[0],), {
            column: pattern.columns.at[found[1]].get(mode="clip")
        } if row != column else {}

    def _grouped(self, x: Any, labels: Labels, *groups: Labels) -> Any:
        """`x` with an axis for each group of labels, broadcast along those that it lacks."""
        order = [label for group in groups for label in group]
        x = x.transpose([labels.index(label) for label in order if label in labels])
        x = x.reshape([self.sizes[label] if label in labels else 1 for label in order])
        x = jnp.broadcast_to(x, [self.sizes[label] for label in order])
        return x.reshape(list(map(self.extent, groups)))

    def _edge_by_edge(
        self, operations: Operations, pattern: Pattern, values: Parts, dense: Parts
    ) -> Parts:
        """The terms, as [item, edge]."""
        batch, row, column, edge = self.listed
        rows, columns, size = pattern.rows, pattern.columns, self.sizes[row]
        rows = jnp.where(rows == columns, rows, size) if row == column else rows
        ends = {column: columns, row: rows}
        factors = [self._at_edges(values, (*batch, edge), ends)]
        if self.dense is not None:
            factors.insert(self.is_first, self._at_edges(dense, self.dense, ends))
        every = tuple(range(len(self.items) + 1))
        terms = operations.contract([(x, every) for x in factors], every) if dense else factors[0]
        zeros = operations.algebra.zero
        flat = (x.reshape(-1, self.sizes[edge]) for x in terms)
        return tuple(
            jnp.where(rows < size, *pair) if row == column else pair[0] for pair in zip(flat, zeros)
        )

    def _at_edges(self, x: Parts, labels: Labels, ends: Mapping[int, Any]) -> Parts:
        """The entries that each edge meets, with the axes `items` and then the edge."""
        edge = self.listed.edge
        if ends.keys().isdisjoint(labels) and len(set(labels)) == len(labels):
            return tuple(self._grouped(y, labels, *((k,) for k in (*self.items, edge))) for y in x)
        every = (*self.items, edge)
        grids = dict(
            zip(every, jnp.ix_(*(jnp.arange(self.sizes[k], dtype="int32") for k in every)))
        )
        at: Sequence[Any] = [ends[label] if label in ends else grids[label] for label in labels]
        taken = (y.at[tuple(at)].get(mode="fill", fill_value=0) for y in x)
        return tuple(jnp.broadcast_to(y, [self.sizes[k] for k in every]) for y in taken)
