"""From a call's options to its layout on a mesh, and the run of a job there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from contract.extend import (
    COUNT,
    Accepted,
    PlanError,
    Schedule,
    Sharded,
    execute,
    like_operands,
    like_output,
    restated,
    sharding_of,
)
from semiring.builtins import MAX_PLUS
from shard import edges, meshes
from shard.contraction import ShardedContraction
from shard.partition import FrozenPartition, cheapest_layout, frozen, requested_layout


class Placement(NamedTuple):
    """What a sharded plan depends on, beyond the plan for one device."""

    mesh: meshes.AnyMesh
    axes: tuple[tuple[str, int], ...]
    """The mesh's free axes, with their sizes."""
    partition: FrozenPartition | None
    specs: tuple[PartitionSpec, ...]
    """The operands' shardings, if there is no `partition`."""
    scatter: Hashable | None


def placement_of(arrays: Sequence[Any], mesh: Any, partition: Any, scatter: Hashable) -> Placement:
    mesh = meshes.resolve(mesh, arrays)
    asked = None if partition is None else frozen(partition)
    if not isinstance(scatter, Hashable):
        raise PlanError(f'scatter= must be one output label, such as "i", not {scatter!r}.')
    specs = tuple(_spec(x, mesh) for x in arrays) if asked is None else ()
    return Placement(mesh, tuple(meshes.free_axes(mesh).items()), asked, specs, scatter)


def _spec(operand: Any, mesh: meshes.AnyMesh) -> PartitionSpec:
    """An operand's sharding on this mesh. One on another mesh must move, so it has none."""
    sharding = sharding_of(operand[0] if isinstance(operand, tuple) else operand)
    return sharding.spec if sharding and sharding.mesh.shape == mesh.shape else PartitionSpec()


@functools.lru_cache(maxsize=256)
def sharded_for(whole: Schedule, placement: Placement) -> ShardedContraction:
    axes = dict(placement.axes)
    if placement.partition is None:
        layout = cheapest_layout(whole, axes, placement.specs, placement.scatter)
    else:
        layout = requested_layout(whole, axes, placement.partition, placement.scatter)
    return ShardedContraction(whole, layout, placement.mesh)


def runs_on(mesh: Any, partition: Any, scatter: Hashable | None = None) -> Callable[..., Any]:
    """A `Request.run` that lays each job out by these options."""

    def run(job: Any, whole: Schedule, accepted: Accepted, *arguments: Any, **options: Any) -> Any:
        own = sharded_for(whole, placement_of(accepted.arrays, mesh, partition, scatter))
        return run_sharded(job, own, accepted, *arguments, **options)

    return run


def run_sharded(
    job: Callable[..., Any],
    own: ShardedContraction,
    accepted: Accepted,
    *arguments: Any,
    sharded: Sharded = Sharded.LIKE_OUTPUT,
    then: tuple[Any, ...] = (),
) -> Any:
    """As `run_job`, with operands that are first put on the mesh."""
    mesh, layout = own.mesh, own.layout

    def place(position: int, x: Any) -> Any:
        spec = own.operand_specs[position]
        if (axes := layout.edge_axes(position)) and not isinstance(x, jax.core.Tracer):
            x, spec = edges.padded_edges(x, layout.devices(axes)), PartitionSpec(*spec[:-1], axes)
        return meshes.place(x, mesh, spec)

    def place_all(given: list[Any]) -> list[Any]:
        return [jax.tree.map(functools.partial(place, i), x) for i, x in enumerate(given)]

    with meshes.entered(mesh):
        patterns, target = (accepted.patterns or {}).items(), layout.contraction.target
        blocks = {i: edges.in_blocks(x, mesh, layout.edge_axes(i), target) for i, x in patterns}
        static, arguments = (job, own, sharded), (*arguments, blocks, accepted.evidence)
        return execute(_on_mesh, static, accepted, *arguments, place=place_all, then=then)


def _on_mesh(job: Callable[..., Any], own: ShardedContraction, sharded: Sharded, *args: Any) -> Any:
    whole = own.whole

    def body(given: list[Any], *arguments: Any) -> Any:
        (*rest, blocks, evidence), given = arguments, list(given)
        for i in blocks:  # The edges that `place` added are put back later, with no data moved.
            count = whole.equation.stored_shapes[i][-1]
            given[i] = jax.tree.map(lambda x, count=count: x[..., :count], given[i])

        def counter() -> ShardedContraction:
            return replace(restated(own, MAX_PLUS, (COUNT,)), blocks=blocks)

        runner = whole.conditioned(replace(own, blocks=blocks), evidence, counter)
        return job(whole, runner, whole.operands(given), *rest)

    if sharded is Sharded.LIKE_OUTPUT:
        return like_output(body, own.mesh.abstract_mesh, own.result_spec)(*args)
    if sharded is Sharded.LIKE_OPERANDS:
        return like_operands(body, own.mesh.abstract_mesh, own.operand_specs)(*args)
    return meshes.on_mesh(body, own.mesh, PartitionSpec())(*args)
