"""A sparse matrix as one block of its edges on each device, where it is a matrix of its own.

Block d holds the d-th share of the user's list, so the values need no reordering. The blocks'
patterns lie end to end in the arrays of one `Pattern`.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from contract.extend import MeshAxes, Pattern, pattern_of
from shard.meshes import AnyMesh, on_mesh, per_device, place

_known: dict[Hashable, Pattern] = {}
"""The blocks of each concrete pattern that is still alive, by the identity of its indices."""


def padded_edges(x: Any, count: int, fill: Any = 0) -> Any:
    """`x`, with as many more edges as it takes for `count` to divide them."""
    if not (extra := -x.shape[-1] % count):
        return x
    xp: Any = np if isinstance(x, np.ndarray) else jnp
    return xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)], constant_values=fill)


def in_blocks(pattern: Pattern, mesh: AnyMesh, axes: MeshAxes, count: int) -> Pattern:
    """The pattern in `count` blocks along these axes. A concrete one is sorted only once."""
    spec, shape = PartitionSpec(axes), pattern.shape

    def ends(pattern: Pattern) -> list[Any]:
        return [padded_edges(x, count, size) for x, size in zip(pattern[:2], shape)]

    if not pattern.is_concrete:
        sort = per_device(lambda *own: pattern_of(*own, shape), mesh, (spec, spec), spec)
        return on_mesh(sort, mesh, spec)(*(place(x, mesh, spec) for x in ends(pattern)))
    if (key := (id(pattern.rows), id(pattern.columns), mesh, axes)) not in _known:
        shares = zip(*(np.split(np.asarray(x), count) for x in ends(pattern)))
        blocks = [jax.device_get(pattern_of(rows, columns, shape)) for rows, columns in shares]
        with jax.ensure_compile_time_eval():
            _known[key] = jax.tree.map(lambda *x: place(np.concatenate(x), mesh, spec), *blocks)
        weakref.finalize(pattern.rows, _known.pop, key, None)
    return _known[key]
