"""`closure` on a mesh: the shardings and collectives of a `DeviceGrid`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from contract.extend import ROWS, DeviceGrid, Graph, MeshAxes, error_prefix
from contract.extend import closure as closure_on_one_device
from semiring.definition import Semiring
from semiring.elements import Parts
from shard.collectives import varying
from shard.meshes import AnyMesh, entered, free_axes, on_mesh, per_device, place, resolve


def closure(
    a: Any,
    *,
    semiring: Semiring | str,
    return_predecessors: bool = False,
    mesh: AnyMesh | None = None,
) -> Any:
    """`contract.closure` with rows cut over the mesh's first axis, and columns over the others.

    The results are cut in the same way, along each side that their mesh axes divide.

    >>> closure([[jnp.inf, 2.0], [3.0, jnp.inf]], semiring="min_plus").tolist()
    [[0.0, 2.0], [3.0, 0.0]]
    """
    with error_prefix("closure"):
        graph, routes = Graph.of(a, semiring), bool(return_predecessors)
        if routes:
            graph.check_routes()
        mesh = resolve(mesh, graph.accepted.arrays)
        if math.prod(graph.shape) and (axes := free_axes(mesh)):
            (first, *others), (rows, *columns) = axes, axes.values()
            counts = rows, math.prod(columns)
            grid = _Grid(graph.shape, counts, routes, mesh, ((first,), tuple(others)))
            spec = grid.spec(graph.shape[-2:]) if graph.entries is None else PartitionSpec()
            placed = functools.partial(jax.tree.map, lambda x: place(x, mesh, spec))
            with entered(mesh):
                return grid.closure(graph, placed)
    return closure_on_one_device(a, semiring=semiring, return_predecessors=routes)


@dataclass(frozen=True)
class _Grid(DeviceGrid):
    mesh: AnyMesh
    axes: tuple[MeshAxes, MeshAxes]
    """The mesh axes that cut the rows, and those that cut the columns."""

    def spec(self, sizes: tuple[int, ...]) -> PartitionSpec:
        """The sharding of a matrix of this shape, along each side that its devices divide."""
        sides = (() if n % count else own for n, count, own in zip(sizes, self.counts, self.axes))
        return PartitionSpec(*[None] * (len(self.shape) - 2), *(side or None for side in sides))

    def origin(self, axis: int) -> Any:
        names = self.axes[axis]
        return lax.axis_index(names) * (self.size // self.counts[axis]) if names else 0

    def share(self, panel: Any, is_held: Any, axis: int) -> Any:
        # Adding zeros changes no value, infinities and NaN included.
        own = jnp.where(is_held, panel, jnp.zeros_like(panel))
        return lax.psum(own, self.axes[axis]).astype(panel.dtype)

    def on_mesh(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return on_mesh(function, self.mesh, self.spec(self.shape[-2:]))

    def per_device(self, function: Callable[..., Any], given: Any, result: Any) -> Any:
        in_specs = self.spec(given) if given else PartitionSpec(), PartitionSpec()
        return per_device(function, self.mesh, in_specs, self.spec(result))

    def in_strips(self, x: Any, axis: int) -> Any:
        # With the axes that cut this side already as the major ones, one all-to-all suffices.
        rows, columns = self.axes
        sides = (rows + columns, None) if axis == ROWS else (None, columns + rows)
        return lax.with_sharding_constraint(x, PartitionSpec(*[None] * (x.ndim - 2), *sides))

    def varying(self, parts: Parts) -> Parts:
        return varying(parts, self.axes[0] + self.axes[1])
