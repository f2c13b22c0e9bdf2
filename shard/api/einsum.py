"""`einsum` and `plan` across a mesh."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from contract.extend import Given, Optimize, OuterArgument, Request, error_prefix, value_job
from semiring.definition import Semiring
from shard.api.plan import ShardedPlan
from shard.api.running import placement_of, run_sharded, sharded_for
from shard.meshes import AnyMesh
from shard.partition import Partition


def einsum(
    *arguments: Any,
    semiring: Semiring | str = "plus_times",
    given: Given | None = None,
    outer: OuterArgument | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Hashable, int] | None = None,
    precision: Any = None,
    preferred_element_type: Any = None,
    mesh: AnyMesh | None = None,
    partition: Partition | None = None,
    scatter: Hashable | None = None,
) -> Any:
    """`contract.einsum` with labels cut across devices, and one phase of collectives at the end.

    Args:
        arguments, semiring, given, outer, optimize, precision, preferred_element_type: As for
            `contract.einsum`.
        max_bytes, tile: Likewise, for the block that each device runs.
        mesh: By default the operands' mesh, then the ambient one, then all devices as axis "x".
        partition: For each label to cut, its mesh axis or axes. By default it follows the
            operands' shardings, and uses the other axes as is cheapest.
        scatter: An output label along which to leave the sum cut, in place of replicating it.

    >>> einsum("i->", [-3.0, -1.0, -2.0], semiring="max_plus", partition={"i": "x"})
    Array(-1., dtype=float32)
    """
    options = optimize, max_bytes, tile, precision
    request, operands = Request.of(
        arguments, semiring, options, preferred_element_type, given=given, outer=outer
    )
    with error_prefix("einsum", request.subscripts):
        whole, accepted = request.prepare(operands)
        sharded = sharded_for(whole, placement_of(accepted.arrays, mesh, partition, scatter))
        sharded.local.check()
        return run_sharded(value_job, sharded, accepted)


def plan(
    *arguments: Any,
    semiring: Semiring | str = "plus_times",
    given: Given | None = None,
    outer: OuterArgument | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Hashable, int] | None = None,
    precision: Any = None,
    preferred_element_type: Any = None,
    mesh: AnyMesh | None = None,
    partition: Partition | None = None,
    scatter: Hashable | None = None,
) -> ShardedPlan:
    """The `ShardedPlan` that `einsum` would run. Operands may be `jax.ShapeDtypeStruct`s.

    >>> plan("i,i->", [0.0, 1.0], [2.0, 3.0], semiring="log", partition={"i": "x"}).collective
    'pmax and psum'
    """
    options = optimize, max_bytes, tile, precision
    request, operands = Request.of(
        arguments, semiring, options, preferred_element_type, given=given, outer=outer
    )
    with error_prefix("einsum", request.subscripts):
        whole, accepted = request.prepare(operands)
        plan = ShardedPlan(request, whole, placement_of(accepted.arrays, mesh, partition, scatter))
        plan.schedule.check(only_max_bytes=True)
    return plan
