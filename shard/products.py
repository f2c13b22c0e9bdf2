"""`einsum`, `plan` and `decode` across a mesh."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from contract import inference
from contract import plans as single
from contract.order import Optimize
from contract.planning import naming
from contract.subscripts import Name, split
from semiring.definition import Semiring
from semiring.elements import Parts
from shard.meshes import AnyMesh
from shard.partition import Partition
from shard.plans import ShardedPlan, prepare, value


def einsum(
    *arguments: Any,
    semiring: Semiring | str = "plus_times",
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
    mesh: AnyMesh | None = None,
    partition: Partition | None = None,
    scatter: Name | None = None,
) -> Any:
    """`contract.einsum` with labels cut across devices, and one phase of collectives at the end.

    Args:
        arguments, semiring, optimize: As for `contract.einsum`.
        max_bytes, tile: Likewise, for the block that each device runs.
        mesh: By default the operands' mesh, then the ambient one, then all devices as axis "x".
        partition: For each label to cut, its mesh axis or axes. By default it follows the
            operands' shardings, and uses the other axes as is cheapest.
        scatter: An output label along which to leave the sum cut, in place of replicating it.

    >>> einsum("i->", [-3.0, -1.0, -2.0], semiring="max_plus", partition={"i": "x"})
    Array(-1., dtype=float32)
    """
    whole, arrays = single.prepare(*split(arguments), semiring, optimize, max_bytes, tile)
    planned = prepare(whole, arrays, mesh, partition, scatter)
    planned.local.check()
    return planned.execute(value, arrays)


def plan(
    *arguments: Any,
    semiring: Semiring | str = "plus_times",
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
    mesh: AnyMesh | None = None,
    partition: Partition | None = None,
    scatter: Name | None = None,
) -> ShardedPlan:
    """The `ShardedPlan` that `einsum` would run. Operands may be `jax.ShapeDtypeStruct`s.

    >>> plan("i,i->", [0.0, 1.0], [2.0, 3.0], semiring="log", partition={"i": "x"}).collective
    'pmax and psum'
    """
    whole, arrays = single.prepare(*split(arguments), semiring, optimize, max_bytes, tile)
    planned = prepare(whole, arrays, mesh, partition, scatter)
    if planned.local.exceeds_max_bytes:
        planned.local.check()
    return planned


def decode(
    *arguments: Any,
    semiring: Semiring | str,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
    mesh: AnyMesh | None = None,
    partition: Partition | None = None,
    scatter: Name | None = None,
) -> tuple[jax.Array, dict[Name, jax.Array]]:
    """`contract.decode` across a mesh. Of tied devices, the first one's term wins.

    >>> decode("i->", [4, 7, 7], semiring="max_plus", partition={"i": "x"})
    (Array(7, dtype=int32), {'i': Array(1, dtype=int32)})
    """
    whole, arrays = single.prepare(*split(arguments), semiring, optimize, max_bytes, tile)
    inference.require_selecting(whole)
    best, indices = prepare(whole, arrays, mesh, partition, scatter).execute(_decode, arrays)
    return best, inference.by_name(whole, indices)


def _decode(plan: ShardedPlan, operands: Sequence[Parts], captured: Parts) -> Any:
    whole, shape = plan.whole, plan.whole.equation.output_shape
    if whole.is_empty:
        return whole.zeros(shape), [jnp.full(shape, -1, jnp.int32)] * len(whole.equation.summed)
    with naming(whole.request.subscripts):
        best, indices = plan.blocks.decode(operands, captured)
    alive = (best == best) & (best != whole.contraction.algebra.zero[0])
    return whole.result((best,)), inference.per_label(whole, indices, alive, shape)
