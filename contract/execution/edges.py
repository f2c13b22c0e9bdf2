"""A graph given by its edges, as a dense matrix in which parallel edges are added."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from contract.execution.operations import Operations
from contract.execution.segments import ranks_in_segments, running_sums, shifts_for
from contract.operands.adjacency import Adjacency, Pattern
from semiring.elements import Parts


class Edges(NamedTuple):
    """The places of a list of weights, sorted so that parallel edges form a segment."""

    by_row: Adjacency
    rows: Any
    """The row of the last edge of each segment, and -1 for the others and for padding."""
    ranks: Any
    """Each edge's position in its segment."""
    shifts: Any

    @staticmethod
    def of(pattern: Pattern) -> Edges:
        xp: Any = np if pattern.is_concrete else jnp
        pattern = jax.device_get(pattern) if pattern.is_concrete else pattern
        _, columns, order = pattern.by_row
        rows = pattern.rows[order]
        is_edge, positions = rows < pattern.shape[0], xp.arange(len(rows), dtype=np.int32)
        is_first = (rows != xp.roll(rows, 1)) | (columns != xp.roll(columns, 1))
        is_first |= (positions == 0) | ~is_edge
        lasts = xp.where(xp.roll(is_first, -1) & is_edge, rows, -1)
        ranks = ranks_in_segments(is_first)
        return Edges(pattern.by_row, lasts, ranks, shifts_for(ranks))

    def matrix(
        self,
        weights: Parts,
        operations: Operations,
        shape: tuple[int, ...],
        corner: tuple[Any, ...] = (0, 0),
    ) -> Parts:
        """The block of each matrix that has this shape and this first row and column."""
        at = self.rows - corner[0], self.by_row.others - corner[1]
        return self._totals(weights, operations, shape[-2:], at)

    def merged(self, weights: Parts, operations: Operations) -> Parts:
        """The same list, with the sum of parallel edges in the last, and zero in the others."""
        places = jnp.where(self.rows < 0, -1, self.by_row.order)
        return self._totals(weights, operations, places.shape, (places,))

    def _totals(
        self, weights: Parts, operations: Operations, shape: tuple[int, ...], at: tuple[Any, ...]
    ) -> Parts:
        """Arrays of zeros, with each segment's sum where `at` puts its last edge."""
        weights = tuple(jnp.moveaxis(part, -1, 0)[self.by_row.order] for part in weights)
        weights = running_sums(operations, weights, self.ranks, self.shifts)
        return tuple(
            jnp.full(part.shape[1:] + shape, zero)
            .at[(..., *at)]
            .set(jnp.moveaxis(part, 0, -1), mode="drop", wrap_negative_indices=False)
            for zero, part in zip(operations.algebra.zero, weights)
        )
