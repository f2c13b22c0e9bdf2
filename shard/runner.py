"""`MeshRunner`: a layout on its mesh, and the way from whole arrays to each device's steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from contract.extend import (
    Pattern,
    PlanError,
    Schedule,
    humanize,
)
from semiring.elements import Parts
from shard import footprint
from shard.blocks import Inputs, Output, on_each_device, own_block, start
from shard.collectives import Group
from shard.layout import Axes, MeshLayout, spec
from shard.meshes import AnyMesh


@dataclass(frozen=True, eq=False)
class MeshRunner:
    whole: Schedule
    layout: MeshLayout
    mesh: AnyMesh
    blocks: Mapping[int, Pattern] = field(default_factory=dict)
    """The patterns of the sparse operands as `edges.in_blocks` gives them. A run needs them."""

    @functools.cached_property
    def local(self) -> Schedule:
        """The schedule of the value on a device with full blocks."""
        return self._block(self.layout.extents, footprint.of_collective(self.layout))

    @functools.cached_property
    def operand_specs(self) -> tuple[PartitionSpec, ...]:
        """The sharding that what each operand stores must have for none of its data to move."""
        equation, cuts = self.whole.equation, self.layout.storable(self.layout.cuts)

        def of_dense(labels: tuple[int, ...], shape: tuple[int, ...]) -> Axes:
            axes = enumerate(zip(labels, shape))
            return tuple(k if size > 1 and labels.index(k) == i else None for i, (k, size) in axes)

        return tuple(
            spec(self.layout.stored(i) if i in equation.structures else of_dense(*pair), cuts)
            for i, pair in enumerate(zip(equation.axes, equation.shapes))
        )

    @property
    def result_spec(self) -> PartitionSpec:
        """The sharding of the result."""
        return spec(self.whole.equation.output_axes, self.layout.storable(self.layout.result_cuts))

    @property
    def listed(self) -> Any:
        return self.whole.equation.listed()[0]

    @property
    def patterns(self) -> dict[int, Pattern]:
        """The `blocks` with the rows and columns of just the user's edges, to mask those by."""
        counts = {i: self.layout.contraction.stored_shape(i)[-1] for i in self.blocks}
        return {
            i: own._replace(rows=own.rows[: counts[i]], columns=own.columns[: counts[i]])
            for i, own in self.blocks.items()
        }

    def _block(self, sizes: Mapping[int, int], collective: int) -> Schedule:
        """The schedule of a block, beside whose steps the collective needs so many bytes."""
        limit = self.whole.options.limit
        if limit and collective > limit.bytes:
            raise PlanError(
                f"the collective needs {humanize(collective, 'B')} on each device, and max_bytes "
                f"is {humanize(int(limit.bytes), 'B')}. Raise max_bytes, or cut other labels."
            )
        return self.whole.block(sizes, collective + footprint.of_padding(self.layout))

    def _run(
        self,
        on_block: Callable[[Any, Inputs], Sequence[Any]],
        combine: Callable[[Parts, Inputs], Parts],
        inputs: Inputs,
        outputs: list[Output],
        collective: int,
        dropped: int = 0,
    ) -> Parts:
        """`on_block` of each device's runner, and then `combine` if they share any output.

        The first `dropped` outputs are only for `combine`, which does not return them.
        """
        layout = self.layout

        def with_runner(sizes: Mapping[int, int], inputs: Inputs) -> Sequence[Any]:
            runner = self._block(sizes, collective).tiling
            own = replace(runner, patterns=inputs.patterns) if inputs.patterns else runner
            return on_block(own, inputs)

        def on_device(inputs: Inputs) -> Parts:
            if inputs.key is not None and layout.used:
                own = jax.random.fold_in(inputs.key, lax.axis_index(layout.used))
                inputs = inputs._replace(key=own)
            found = own_block(with_runner, layout, inputs, outputs)
            is_shared = any(layout.cut_outside(output.labels) for output in outputs)
            return tuple(combine(found, inputs)) if is_shared else found[dropped:]

        return on_each_device(on_device, layout, self.mesh, inputs, outputs[dropped:])

    def _results(self, fills: Parts, *leading: int) -> list[Output]:
        """Arrays that have the output's axes, behind some of their own."""
        local = self.layout.local
        labels, shape = (None,) * len(leading) + local.output, leading + local.shape(local.output)
        return [Output(labels, shape, fill) for fill in fills]

    def _group(self, captured: Parts, labels: tuple[int, ...] | None = None) -> Group:
        """The devices along these cut labels, or by default along the summed ones."""
        layout = self.layout
        labels = layout.summed if labels is None else labels
        operations = layout.contraction.operations(captured, labels)
        return Group(operations, layout.axes_of(labels), layout.idle(labels))

    def _placed(self, indices: Any) -> Any:
        """Indices within this device's block, as indices within the whole."""
        summed = np.array(self.layout.contraction.decoded).reshape(-1, *[1] * (indices.ndim - 1))
        starts = sum(start(self.layout, k) * (summed == k) for k in self.layout.summed)
        return jnp.where(indices < 0, -1, indices + starts)
