"""`ShardedContraction`: each device contracts its own block, then collectives add the results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from contract.extend import (
    Labels,
    Operations,
    Pattern,
    PlanError,
    Schedule,
    gumbel,
    humanize,
    join,
    minimises,
    split,
)
from semiring.algebra import Algebra, specialise
from semiring.builtins import MAX_PLUS
from semiring.elements import Parts
from shard.argmax import extreme
from shard.blocks import Inputs, Output, on_each_device, own_block, start
from shard.collectives import Group
from shard.layout import Axes, MeshLayout, spec
from shard.meshes import AnyMesh

_NO_INDEX = np.int32(-1)


@dataclass(frozen=True, eq=False)
class ShardedContraction:
    """A layout on its mesh, with the methods of a `TiledContraction`.

    They take and give whole arrays, inside `on_mesh`.
    """

    whole: Schedule
    layout: MeshLayout
    mesh: AnyMesh
    blocks: Mapping[int, Pattern] = field(default_factory=dict)
    """The patterns of the sparse operands as `edges.in_blocks` gives them. A run needs them."""
    conversion: Algebra | None = None
    """The algebra in which to sample, if it is not the contraction's own."""

    @functools.cached_property
    def local(self) -> Schedule:
        """The schedule of the value on a device with full blocks."""
        return self._block(self.layout.extents, self.layout.collective_bytes)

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

    def converted(self, algebra: Algebra) -> ShardedContraction:
        self.whole.tiling.converted(algebra)  # This refuses what one device cannot sample either.
        return replace(self, conversion=algebra)

    def value(self, operands: Sequence[Parts], captured: Parts = ()) -> Parts:
        layout, algebra = self.layout, self.layout.contraction.algebra

        def on_block(runner: Any, inputs: Inputs) -> Parts:
            return runner.value(inputs.operands, inputs.captured)

        def added(parts: Parts, inputs: Inputs) -> Parts:
            group, axis = self._group(inputs.captured), layout.scattered
            return group.all_reduce(parts) if axis is None else group.reduce_scatter(parts, axis)

        inputs, outputs = Inputs(operands, self.blocks, captured), self._results(algebra.zero)
        parts = self._run(on_block, added, inputs, outputs, layout.collective_bytes)
        if isinstance(self.mesh, AbstractMesh) and algebra.is_plus_times:
            return (_tied_to(operands, parts[0]),)
        return parts

    def decode(self, operands: Sequence[Parts], captured: Parts = ()) -> Parts:
        layout, contraction = self.layout, self.layout.contraction

        def on_block(runner: Any, inputs: Inputs) -> Parts:
            return runner.decode(inputs.operands, inputs.captured)

        def best(found: Parts, inputs: Inputs) -> Parts:
            group = self._group(inputs.captured)
            return group.best(found[0], self._placed(found[1]), layout.scattered)

        outputs = self._results(contraction.algebra.zero)
        outputs += self._results((_NO_INDEX,), len(contraction.summed))
        inputs = Inputs(operands, self.blocks, captured)
        return self._run(on_block, best, inputs, outputs, layout.choice_bytes(1))

    def sample(
        self, operands: Sequence[Parts], captured: Parts, key: Any, shape: tuple[int, ...]
    ) -> tuple[Parts, Any]:
        """Each device draws from its own terms, and wins in proportion to their sum.

        Of the value it returns only a logit, which is finite where the sum of all terms is.
        """
        layout, contraction = self.layout, self.layout.contraction
        algebra = self.conversion or contraction.algebra

        def own_keys(key: Any) -> Any:
            number = lax.axis_index(layout.used) if layout.used else 0
            return jax.random.split(jax.random.fold_in(key, number))

        def on_block(runner: Any, inputs: Inputs) -> Parts:
            runner = runner.converted(algebra) if self.conversion else runner
            value, draws = runner.sample(inputs.operands, inputs.captured, inputs.key[0], shape)
            return *(jnp.broadcast_to(x, draws.shape[1:]) for x in value), draws

        def race(found: Parts, inputs: Inputs) -> Parts:
            *levels, value, draws = found
            for level in levels:  # In `counting`, only the devices at the best level take part.
                best = extreme(level, layout.reduced, least=minimises(algebra.zero))
                value = jnp.where((level == best) | (value != value), value, -np.inf)
            noise = gumbel(inputs.key[1], value.shape, value.dtype)
            score = value - extreme(value, layout.reduced, least=False) + noise
            greatest = Operations(specialise(MAX_PLUS, (value.dtype,))[0], (), contraction.target)
            axis = None if layout.scattered is None else len(shape) + layout.scattered
            return Group(greatest, layout.reduced).best(score, self._placed(draws), axis)

        outputs = self._results(algebra.zero, *shape)
        outputs += self._results((_NO_INDEX,), len(contraction.summed), *shape)
        inputs = Inputs(*lax.stop_gradient((operands, self.blocks, captured)), key)
        reserved = layout.choice_bytes(math.prod(shape))
        *value, draws = self._run(on_block, race, inputs, outputs, reserved, own_keys)
        return tuple(value[-1:]), draws

    def marginals(
        self, operands: Sequence[Parts], captured: Parts = (), *of: Sequence[Labels]
    ) -> list[Parts]:
        layout, zero = self.layout, self.layout.contraction.algebra.zero
        arrays = [(layout.stored(i), layout.local.stored_shape(i)) for i in range(len(operands))]
        arrays = [(labels, layout.local.shape(labels)) for labels in of[0]] if of else arrays
        outputs = [Output(labels, shape, x) for labels, shape in arrays for x in zero]
        # Marginals that lack the same cut labels are added up together, in one collective.
        groups: dict[tuple[int, ...], list[int]] = {}
        for i, (labels, _) in enumerate(arrays):
            groups.setdefault(layout.cut_outside(labels), []).append(i)

        def on_block(runner: Any, inputs: Inputs) -> Parts:
            return sum(runner.marginals(inputs.operands, inputs.captured, *of), ())

        def added(found: Parts, inputs: Inputs) -> Parts:
            totals, target = _in_groups(found, len(zero)), layout.contraction.target
            for lacking, members in groups.items():
                if lacking:
                    flat = tuple(join(x, target) for x in zip(*(totals[i] for i in members)))
                    flat = self._group(inputs.captured, lacking).all_reduce(flat)
                    shapes = [arrays[i][1] for i in members]
                    for i, parts in zip(members, zip(*(split(x, shapes, target) for x in flat))):
                        totals[i] = parts
            return sum(totals, ())

        reserved = sum(layout.marginal_bytes(*array) for array in arrays)
        inputs = Inputs(operands, self.blocks, captured)
        return _in_groups(self._run(on_block, added, inputs, outputs, reserved), len(zero))

    def _block(self, sizes: Mapping[int, int], collective: int) -> Schedule:
        """The schedule of a block, beside whose steps the collective needs so many bytes."""
        limit = self.whole.options.limit
        if limit and collective > limit.bytes:
            raise PlanError(
                f"the collective needs {humanize(collective, 'B')} on each device, and max_bytes "
                f"is {humanize(int(limit.bytes), 'B')}. Raise max_bytes, or cut an output label."
            )
        return self.whole.block(sizes, collective)

    def _run(
        self,
        on_block: Callable[[Any, Inputs], Sequence[Any]],
        combine: Callable[[Parts, Inputs], Parts],
        inputs: Inputs,
        outputs: list[Output],
        collective: int,
        own_keys: Callable[[Any], Any] = lambda key: key,
    ) -> Parts:
        """`on_block` of each device's runner, and then `combine` if they share any output."""
        layout = self.layout

        def with_runner(sizes: Mapping[int, int], inputs: Inputs) -> Sequence[Any]:
            runner = self._block(sizes, collective).tiling
            own = replace(runner, patterns=inputs.patterns) if inputs.patterns else runner
            return on_block(own, inputs)

        def on_device(inputs: Inputs) -> Parts:
            inputs = inputs._replace(key=own_keys(inputs.key))
            found = own_block(with_runner, layout, inputs, outputs)
            is_shared = any(layout.cut_outside(output.labels) for output in outputs)
            return tuple(combine(found, inputs)) if is_shared else found

        return on_each_device(on_device, layout, self.mesh, inputs, outputs, layout.result_cuts)

    def _results(self, fills: Parts, *leading: int) -> list[Output]:
        """Arrays that have the output's axes, behind some of their own."""
        local = self.layout.local
        labels, shape = (None,) * len(leading) + local.output, leading + local.shape(local.output)
        return [Output(labels, shape, fill) for fill in fills]

    def _group(self, captured: Parts, labels: tuple[int, ...] | None = None) -> Group:
        """The devices along these cut labels, or by default along the summed ones."""
        layout = self.layout
        labels = layout.summed if labels is None else labels
        operations = layout.contraction.operations(captured)
        return Group(operations, layout.axes_of(labels), layout.idle(labels))

    def _placed(self, indices: Any) -> Any:
        """Indices within this device's block, as indices within the whole."""
        summed = np.array(self.layout.contraction.summed).reshape(-1, *[1] * (indices.ndim - 1))
        starts = sum(start(self.layout, k) * (summed == k) for k in self.layout.summed)
        return jnp.where(indices < 0, -1, indices + starts)


def _in_groups(arrays: Parts, size: int) -> list[Parts]:
    return [arrays[i : i + size] for i in range(0, len(arrays), size)]


def _tied_to(operands: Sequence[Parts], result: Any) -> Any:
    """`result`, with a derivative that reads the operands, in a way that XLA optimises out.

    The derivative of a linear function does not. `jit` would then drop them as unused, and with
    them the only record of an abstract mesh's devices.
    """
    never = jnp.stack([jnp.any(jnp.atleast_1d(x)[:0]) for (x,) in operands]).any()
    return jnp.where(never, 0, result)
