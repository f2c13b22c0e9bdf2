"""A sparse matrix as one block of its edges on each device, where it is a matrix of its own.

Block d holds the d-th share of the user's list, so the values need no reordering. The blocks'
patterns lie end to end in the arrays of one `Pattern`.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from contract.extend import MeshAxes, Pattern, Target, pattern_of, sorted_pattern
from shard.meshes import AnyMesh, is_tracing, on_mesh, per_device, place

_known: dict[Hashable, Pattern] = {}
"""The blocks of each concrete pattern that is still alive, by the identity of its indices."""


def padded_edges(x: Any, count: int, fill: Any = 0) -> Any:
    """`x`, with as many more edges as it takes for `count` to divide them."""
    if not (extra := -x.shape[-1] % count):
        return x
    xp: Any = np if isinstance(x, np.ndarray) else jnp
    return xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)], constant_values=fill)


def in_blocks(pattern: Pattern, mesh: AnyMesh, axes: MeshAxes, target: Target) -> Pattern:
    """The pattern on the mesh, in blocks along these axes. A concrete one is sorted only once."""
    spec, count = PartitionSpec(axes or None), math.prod(mesh.shape[axis] for axis in axes)
    if not axes:
        return jax.tree.map(lambda x: place(x, mesh, spec), pattern)

    def ends() -> list[Any]:
        return [padded_edges(x, count, size) for x, size in zip(pattern[:2], pattern.shape)]

    if not pattern.is_concrete or not getattr(pattern.rows, "is_fully_addressable", True):
        rows, columns = (place(x, mesh, spec) for x in ends())
        return _sorted_on_devices(rows, columns, pattern.shape, target, mesh, spec)
    # While JAX traces, `place` leaves arrays on the host, which would not suit an eager call.
    if (key := (id(pattern.rows), id(pattern.columns), mesh, axes, is_tracing())) not in _known:
        weakref.finalize(pattern.rows, _known.pop, key, None)
        pattern = jax.device_get(pattern)
        shares = zip(*(np.split(x, count) for x in ends()))
        blocks = [jax.device_get(pattern_of(i, j, pattern.shape)) for i, j in shares]
        _known[key] = jax.tree.map(lambda *x: place(np.concatenate(x), mesh, spec), *blocks)
    return _known[key]


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _sorted_on_devices(
    rows: Any, columns: Any, shape: Any, target: Target, mesh: AnyMesh, spec: PartitionSpec
) -> Pattern:
    sort = functools.partial(sorted_pattern, shape=shape, target=target)
    return on_mesh(per_device(sort, mesh, (spec, spec), spec), mesh, spec)(rows, columns)
