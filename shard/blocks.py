"""Runs a function on each device's own block of a contraction.

`shard_map` needs blocks of one shape, so operands are padded. But each device first cuts its
padding off again, and so no value or derivative ever meets it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from contract.extend import Pattern, Region
from semiring.elements import Parts, scalar
from shard.collectives import varying
from shard.layout import Axes, MeshLayout, spec
from shard.meshes import AnyMesh, per_device


class Inputs(NamedTuple):
    operands: Sequence[Parts]
    patterns: Mapping[int, Pattern]
    """Those of the sparse operands, in blocks if their edges are cut."""
    captured: Parts
    key: Any = None


class Output(NamedTuple):
    """An array that each device makes."""

    labels: Axes
    shape: tuple[int, ...]
    """Its shape on a device with full blocks."""
    fill: Any
    """What it holds on a device that has no terms."""


def on_each_device(
    function: Callable[[Inputs], Parts],
    layout: MeshLayout,
    mesh: AnyMesh,
    inputs: Inputs,
    outputs: Sequence[Output],
) -> Parts:
    """The whole arrays of which `function` gives each device's block."""
    contraction, stored = layout.contraction, list(map(layout.stored, range(len(inputs.operands))))
    full: dict[int | None, int] = {k: n * layout.count(k) for k, n in layout.extents.items()}

    def padded(x: Any, labels: Axes) -> Any:
        return _grown(x, [full.get(k, n) for k, n in zip(labels, x.shape)])

    operands = [tuple(padded(x, own) for x in xs) for xs, own in zip(inputs.operands, stored)]
    specs: Any = (
        [spec(own, layout.cuts) for own in stored],
        {i: PartitionSpec(layout.edge_axes(i) or None) for i in inputs.patterns},
        *[PartitionSpec()] * 2,
    )
    in_specs = Inputs(*specs)
    out_specs = tuple(spec(output.labels, layout.result_cuts) for output in outputs)
    results = per_device(function, mesh, [in_specs], out_specs)(inputs._replace(operands=operands))
    return tuple(
        x[tuple(slice(None if k is None else contraction.sizes[k]) for k in output.labels)]
        for x, output in zip(results, outputs)
    )


def own_block(
    function: Callable[[dict[int, int], Inputs], Sequence[Any]],
    layout: MeshLayout,
    inputs: Inputs,
    outputs: Sequence[Output],
) -> Parts:
    """`function(sizes, inputs)` on this device's block, with its results padded to a full one."""
    # The cast stays outside the branches, since its derivative is a collective of all devices.
    arrays, tree = jax.tree.flatten(inputs)
    inputs = jax.tree.unflatten(tree, varying(arrays, layout.used))

    def alike(results: list[Any], inputs: Inputs) -> Parts:
        """Type the results as varying, since all branches need one type, even for constants."""
        return varying([*results, inputs.operands[0][0]], layout.used)[:-1]

    def branch(region: Region) -> Callable[[Inputs], Parts]:
        def contract_block(inputs: Inputs) -> Parts:
            sizes = {label: each.size for label, each in region.items()}
            _, own = layout.contraction.block(inputs.operands, dict.fromkeys(sizes, 0), sizes)
            results = function(layout.extents | sizes, inputs._replace(operands=own))
            return alike([_grown(x, output.shape) for x, output in zip(results, outputs)], inputs)

        return contract_block

    def empty(inputs: Inputs) -> Parts:
        return alike([jnp.full(output.shape, output.fill) for output in outputs], inputs)

    regions = layout.contraction.regions(layout.sliced)
    branches = [*map(branch, regions), *[empty] * layout.has_empty_blocks]
    if len(branches) == 1:
        return branches[0](inputs)
    is_here = [_is_in(layout, region) for region in regions]
    return lax.switch(jnp.argmax(jnp.array([*is_here, True])), branches, inputs)


def start(layout: MeshLayout, label: int) -> Any:
    """Where this device's block begins along a cut label."""
    return lax.axis_index(layout.cuts[label]) * layout.extents[label]


def _is_in(layout: MeshLayout, region: Region) -> Any:
    offsets = jnp.stack([start(layout, label) - span.start for label, span in region.items()])
    lengths = np.array([span.size * span.blocks for span in region.values()])
    return jnp.all((offsets >= 0) & (offsets < lengths))


def _grown(x: Any, shape: Sequence[int]) -> Any:
    if x.shape == tuple(shape):
        return x
    return lax.pad(x, scalar(x.dtype, 0), [(0, new - old, 0) for new, old in zip(shape, x.shape)])
