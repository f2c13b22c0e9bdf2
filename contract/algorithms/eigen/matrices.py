"""What the eigenproblem needs of a max-plus matrix, dense or sparse."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.closure.predecessors import along
from contract.algorithms.closure.search import Search
from contract.backends.target import Target
from contract.execution.operations import fold
from contract.ir.edge_fold import EdgeFold, Side
from contract.ir.reducers.edges import WinningEdge
from contract.ir.reducers.selection import INDEX, Selection
from contract.operands.adjacency import Pattern
from contract.primitives.edge_fold import run_edge_fold
from semiring.algebra import specialise
from semiring.builtins import MAX_PLUS


def flat(weights: Any) -> Any:
    """0 for each edge, and -inf where there is none."""
    return jnp.where(weights > -np.inf, 0, weights)


class Matrix(NamedTuple):
    """An edge is known by its column in a dense matrix, and by its position in a sparse one."""

    weights: Any
    pattern: Pattern | None
    target: Target
    scale: Any = 1
    """A factor on the weights. It is kept apart, so that `times` makes no copy where it is 1."""

    @property
    def size(self) -> int:
        return len(self.weights) if self.pattern is None else self.pattern.shape[0]

    def unscaled_times(self, x: Any) -> tuple[Any, Any]:
        """The product of `weights` with a vector, and the winning edge of each row, or -1."""
        reducer = Selection(specialise(MAX_PLUS, (x.dtype,))[0], 2, indexed=True)
        if self.pattern is None:
            best, edges = fold(reducer, [(self.weights, (0, 1)), (x, (1,))], (0,), self.target)
            return best, edges
        sides, shape = (Side.EDGE, Side.COLUMN), self.pattern.shape
        own = EdgeFold.onto(Side.ROW, WinningEdge(reducer), sides, shape, 1)
        arrays = self.weights[None], x[None, :, None]
        best, edges = run_edge_fold(own, self.pattern, arrays, self.target)
        return best.ravel(), edges.ravel()

    def times(self, x: Any, is_flat: Any) -> tuple[Any, Any]:
        """The product with a vector, and its winning edges. If `is_flat`, each edge weighs 0."""

        def on_copy(x: Any) -> tuple[Any, Any]:
            weights = jnp.where(is_flat, flat(self.weights), self.weights * self.scale)
            return self._replace(weights=weights).unscaled_times(x)

        return lax.cond(is_flat | (self.scale != 1), on_copy, self.unscaled_times, x)

    def follow(self, edges: Any) -> tuple[Any, Any]:
        """The end and the weight of one edge from each vertex. -1 is a loop that weighs -inf."""
        at, vertices = jnp.maximum(edges, 0), jnp.arange(self.size, dtype=INDEX)
        if self.pattern is None:
            ends, weights = at, along(self.weights, at[:, None])[:, 0]
        else:
            ends, weights = along(self.pattern.columns, at), along(self.weights, at)
        weights = jnp.where(edges < 0, -np.inf, weights * self.scale)
        return jnp.where(edges < 0, vertices, ends), weights

    def is_entered(self) -> Any:
        """True for the vertices that some edge enters."""
        if self.pattern is None:
            return (self.weights > -np.inf).any(0)
        is_edge = self.weights > -np.inf
        return jnp.zeros(self.size, bool).at[self.pattern.columns].max(is_edge, mode="drop")

    def reduced(self, mean: Any, potentials: Any) -> Matrix:
        """The matrix less `mean`, with each edge's change of potential, which no cycle feels."""
        if self.pattern is None:
            starts, ends = potentials[:, None], potentials
        else:
            starts, ends = (potentials.at[x].get(mode="clip") for x in self.pattern[:2])
        return self._replace(weights=(self.weights * self.scale - mean) + (ends - starts), scale=1)

    def routes_to(self, vertex: Any) -> Any:
        """Each vertex's first edge on a best route to `vertex`, or -1.

        No edge may gain but for rounding, which is cut off. So no cycle does.
        """
        weights = self.weights.T if self.pattern is None else self.weights
        indices = [] if self.pattern is None else [x[None] for x in self.pattern.by_column]
        losses = jnp.minimum(weights, 0).reshape(1, -1)
        algebra = specialise(MAX_PLUS, (losses.dtype,))[0]
        search = Search(algebra, self.size, len(indices), True, self.target)
        return search(losses, jnp.zeros(1, losses.dtype), vertex[None], *indices)[-1][0]
