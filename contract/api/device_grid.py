"""A closure whose matrix is spread over a grid of devices, for `shard` to run on a mesh.

Each device keeps one block of the matrix, and is sent one panel of pivots at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from contract.algorithms.closure import spoiling, spread
from contract.algorithms.closure.blocked import COLUMNS, ROWS, LocalMatrix, eliminate, padded
from contract.algorithms.closure.elimination import Elimination
from contract.api.graph import Graph
from contract.execution.edges import Edges
from contract.planning.signature import Signature
from semiring.elements import Parts

Sides = tuple[int, int]

_MOST_PIVOTS = 512
"""Pivots in a panel. Wider panels make faster products, and more work that devices repeat."""
_FEWEST_PANELS = 8
"""Every device closes each panel's pivots itself, so a panel stays a small part of the matrix."""
_PANELS_PER_BLOCK = 2
"""A device holds several panels at once. Where the matrix is padded anyway, they are thinner."""


@dataclass(frozen=True)
class DeviceGrid(LocalMatrix):
    """A subclass supplies `LocalMatrix`'s collectives, and the two ways into the mesh."""

    shape: tuple[int, ...]
    counts: tuple[int, int]
    """The number of devices along the rows, and along the columns."""
    routes: bool
    """Whether the predecessors are wanted too."""

    def on_mesh(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which takes whole arrays and returns the result, sharded over the grid."""
        raise NotImplementedError

    def per_device(self, function: Callable[..., Any], given: Sides | None, result: Sides) -> Any:
        """`function(matrices, others)` on each device, for matrices with sides of these sizes.

        They and the results are cut along the sides that the devices divide. With None for `given`,
        the first argument is not cut.
        """
        raise NotImplementedError

    def in_strips(self, x: Any, axis: int) -> Any:
        """A whole matrix, cut over all the devices along one axis."""
        raise NotImplementedError

    def varying(self, parts: Parts) -> Parts:
        """The arrays, typed as differing between the devices."""
        raise NotImplementedError

    @functools.cached_property
    def panels(self) -> tuple[int, int]:
        """The width of a panel, and the number of panels, which the devices divide."""
        n, unit = self.shape[-1], math.prod(self.counts)
        fewest = max(_FEWEST_PANELS, _PANELS_PER_BLOCK * max(self.counts) if n % unit else 0)
        count = unit * -(-max(min(n, fewest), -(-n // _MOST_PIVOTS)) // unit)
        return -(-n // count), count

    @property
    def size(self) -> int:
        """The side of the padded matrix."""
        return math.prod(self.panels)

    def closure(self, graph: Graph, place: Callable[[Any], Any]) -> Any:
        """The graph's closure, with its table if asked. `place` puts the operand on the mesh."""
        n, items = self.shape[-1], math.prod(self.shape[:-2]) * (1 + self.routes)
        block = self.size**2 // math.prod(self.counts)
        result = math.prod(n if n % count else n // count for count in self.counts)
        entries, terms = items * max(block, result), items * block * self.size
        graph.require_room(entries, terms)
        results = graph.execute(_closure, self, graph.edges(), place=place)
        return results if self.routes else results[0]


def _closure(
    routine: Elimination, signature: Signature, shape: Any, grid: DeviceGrid, *arguments: Any
) -> Any:
    kleene, algebra, n = routine.kleene, routine.kleene.algebra, shape[-1]
    (width, count), size = grid.panels, grid.size
    # Arrays arrive and leave whole along a side that the devices do not divide. They are padded
    # and cropped along any other side while they are cut along both.
    uneven = {axis: size // grid.counts[axis] for axis in (ROWS, COLUMNS) if n % grid.counts[axis]}
    cut = size if ROWS in uneven else n, size if COLUMNS in uneven else n

    def on_device(x: Parts, others: tuple[Parts, Edges | None]) -> Parts:
        captured, edges = others
        operations, x = kleene.operations(captured, routine.target), kleene.admit(x)
        if edges:
            own = tuple(size // devices for devices in grid.counts)
            weights, corner = x, tuple(map(grid.origin, (ROWS, COLUMNS)))
            flags = spoiling.is_outside(algebra, weights)
            x = edges.matrix(spoiling.without(flags, algebra, x), operations, own, corner)

        def close(block: Parts) -> Parts:
            flat = tuple(part.reshape(-1, width, width) for part in block)
            return tuple(part.reshape(block[0].shape) for part in routine.close(flat, captured))

        # Each block comes to differ from the others, even in a graph with no edges.
        x = grid.varying(x)
        closed = eliminate(operations, x, grid, width, count, close)
        if edges:
            rows, columns = (at + np.arange(k, dtype=np.int32) for at, k in zip(corner, own))
            arguments = weights, edges.by_row, rows, flags, routine.target, columns
            closed = spoiling.spoilt_along_edges(algebra, closed, *arguments)
        if not grid.routes:
            return closed
        guesses = spread.guessed_predecessors(operations, closed[0], x[0], grid, width, count)
        return *closed, *x, guesses

    def blocks(x: Parts, _: Any) -> Parts:
        return tuple(spread.own_block(y, grid, uneven, zero) for y, zero in zip(x, algebra.zero))

    def gathered(x: Parts, _: Any) -> Parts:
        return tuple(spread.gathered(part, grid, n, uneven) for part in x)

    def whole(given: list[Any], captured: Parts, edges: Edges | None) -> Any:
        x, square = signature.elements(given[0]), (size, size)
        if not edges:
            x = padded(grid.per_device(blocks, (n, n), cut)(x, ()), algebra.zero, size)
        x = grid.per_device(on_device, None if edges else square, square)(x, (captured, edges))
        if grid.routes:
            operations = kleene.operations(captured, routine.target)
            x = x[0], spread.without_cycles(operations, x[0], x[1], x[2], grid.in_strips)
        x = tuple(part[..., : cut[0], : cut[1]] for part in x)
        x = grid.per_device(gathered, cut, (n, n))(x, ())
        return algebra.result(x[: len(algebra.dtypes)]), *x[len(algebra.dtypes) :]

    return grid.on_mesh(whole)(*arguments)
