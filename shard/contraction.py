"""`ShardedContraction`: each device contracts its own block, then collectives add the results."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from contract.extend import (
    Labels,
    Operations,
    gumbel,
    join,
    merged,
    minimises,
    ranks,
    split,
)
from semiring.algebra import Algebra, specialise
from semiring.builtins import MAX_PLUS
from semiring.elements import Parts
from shard import footprint
from shard.argmax import extreme
from shard.blocks import Inputs, Output
from shard.collectives import Group
from shard.runner import MeshRunner

_NO_INDEX = np.int32(-1)


@dataclass(frozen=True, eq=False)
class ShardedContraction(MeshRunner):
    """It has the methods of a `TiledContraction`. They take and give whole arrays, in `on_mesh`."""

    conversion: Algebra | None = None
    """The algebra in which to sample, if it is not the contraction's own."""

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
        parts = self._run(on_block, added, inputs, outputs, footprint.of_collective(layout))
        if isinstance(self.mesh, AbstractMesh) and layout.algebra.is_plus_times:
            return (_tied_to(operands, parts[0]),)
        return parts

    def decode(self, operands: Sequence[Parts], captured: Parts = ()) -> Parts:
        layout, contraction = self.layout, self.layout.contraction
        ranked = ranks(contraction)

        def on_block(runner: Any, inputs: Inputs) -> Parts:
            return runner.decode(inputs.operands, inputs.captured)

        def best(found: Parts, inputs: Inputs) -> Parts:
            group, axis = self._group(inputs.captured), layout.scattered
            value, indices = found[0], self._placed(found[1])
            if not ranked:
                return group.best(value, indices, axis)
            merge = functools.partial(merged, contraction, inputs.captured)
            axis = None if axis is None else axis - len(contraction.output)
            return group.merged(merge, (value, indices), axis)

        outputs = self._results(contraction.algebra.zero[:1], *ranked)
        outputs += self._results((_NO_INDEX,), len(contraction.decoded), *ranked)
        inputs = Inputs(operands, self.blocks, captured)
        return self._run(on_block, best, inputs, outputs, footprint.of_choice(layout, 1))

    def sample(
        self, operands: Sequence[Parts], captured: Parts, key: Any, shape: tuple[int, ...]
    ) -> tuple[Parts, Any]:
        """Each device draws from its own terms, and wins in proportion to their sum.

        Of the value it returns only a logit, which is finite where the sum of all terms is.
        """
        layout, contraction = self.layout, self.layout.contraction
        algebra = self.conversion or contraction.algebra

        def on_block(runner: Any, inputs: Inputs) -> Parts:
            runner = runner.converted(algebra) if self.conversion else runner
            own, _ = jax.random.split(inputs.key)
            value, draws = runner.sample(inputs.operands, inputs.captured, own, shape)
            return *(jnp.broadcast_to(x, draws.shape[1:]) for x in value), draws

        def race(found: Parts, inputs: Inputs) -> Parts:
            *levels, value, draws = found
            for level in levels:  # In `counting`, only the devices at the best level take part.
                best = extreme(level, layout.reduced, least=minimises(algebra.zero))
                value = jnp.where((level == best) | (value != value), value, -np.inf)
            noise = gumbel(jax.random.split(inputs.key)[1], value.shape, value.dtype)
            score = value - extreme(value, layout.reduced, least=False) + noise
            greatest = Operations(specialise(MAX_PLUS, (value.dtype,))[0], (), contraction.target)
            axis = None if layout.scattered is None else len(shape) + layout.scattered
            return Group(greatest, layout.reduced).best(score, self._placed(draws), axis)

        outputs = self._results(algebra.zero, *shape)
        outputs += self._results((_NO_INDEX,), len(contraction.summed), *shape)
        inputs = Inputs(*lax.stop_gradient((operands, self.blocks, captured)), key)
        reserved = footprint.of_choice(layout, math.prod(shape))
        logit, draws = self._run(on_block, race, inputs, outputs, reserved, len(algebra.zero) - 1)
        return (logit,), draws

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

        reserved = sum(footprint.of_all_reduce(layout, *array) for array in arrays)
        inputs = Inputs(operands, self.blocks, captured)
        return _in_groups(self._run(on_block, added, inputs, outputs, reserved), len(zero))


def _in_groups(arrays: Parts, size: int) -> list[Parts]:
    return [arrays[i : i + size] for i in range(0, len(arrays), size)]


def _tied_to(operands: Sequence[Parts], result: Any) -> Any:
    """`result`, with a derivative that reads the operands, in a way that XLA optimises out.

    The derivative of a linear function does not. `jit` would then drop them as unused, and with
    them the only record of an abstract mesh's devices.
    """
    never = jnp.stack([jnp.any(jnp.atleast_1d(x)[:0]) for (x,) in operands]).any()
    return jnp.where(never, 0, result)
