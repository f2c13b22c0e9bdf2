"""A lattice as a routine, and its derivatives.

An item's value is one element, so its whole gradient is found with it, by a backward pass in the
same call. A tangent is that gradient times the change of the weights, which JAX can transpose. The
Hessian times a change is the gradient of the same lattice on dual numbers, and so on to any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from contract.algorithms.lattice import wavefront
from contract.backends.cpu.recurrences.lattice import entry
from contract.backends.cpu.runtime.launch import Call
from contract.backends.target import Target
from contract.execution.tiles.limits import require_room
from contract.ir.lattice.dual import DualCell
from contract.ir.lattice.grid import Lattice, Seed
from contract.ir.lattice.numbers import inexact
from contract.ir.lattice.passes import passes_of
from contract.ir.program import Buffer
from contract.primitives.routine import (
    ItemwiseRoutine,
    LinearRoutine,
    Routine,
    Shapes,
    count_items,
    without_runs,
)


@dataclass(frozen=True)
class Sweep(ItemwiseRoutine):
    """From the bounds and the inputs of a lattice, its results."""

    lattice: Lattice
    target: Target
    is_seldom: bool = False
    """True for a second sweep, which most data never needs."""

    shares_under_vmap = skips_zeros = True

    def results(self, shapes: Shapes) -> list[Buffer]:
        cell, grid, traces_back, seed = self.lattice
        results, items = self.lattice.results(shapes), count_items(shapes)
        held = entry.scratch_bytes(self.lattice, items, self.target)
        if held is None:
            kept = sum(x.dtype.itemsize for x in passes_of(cell, traces_back, seed).kept)
            rings = wavefront.depth(cell) * sum(dtype.itemsize for dtype in cell.slots)
            held = items * wavefront.front_size(grid) * (grid.diagonals * kept + rings)
        nbytes = held + sum(x.nbytes for x in results)
        require_room(nbytes, items * grid.rows * grid.width * len(cell.reads))
        return results

    def plain(self, *arrays: Any) -> list[Any]:
        return wavefront.results(self.lattice, arrays[0], arrays[1:])

    def cpu_call(self, shapes: Shapes) -> Call | None:
        return entry.call_for(self.lattice, shapes, self.target, self.is_seldom)

    def merged(self, arrays: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """The call has a flag for each task, in place of each item."""
        parts = len(self.lattice.cell.value)
        is_suspect = jnp.broadcast_to(outputs[parts].any(), outputs[0].shape)
        return [*outputs[:parts], is_suspect, *outputs[parts + 1 :]]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        cell, grid, traces_back, seed = self.lattice
        changed = tuple(i for i in inexact(cell.inputs) if tangents[1 + i] is not None)
        if not changed:
            results = self(*primals)
            return results, [None] * len(results)
        spread = without_runs([*primals, *(tangents[1 + i] for i in changed)])
        weights, changes = spread[1 : len(primals)], dict(zip(changed, spread[len(primals) :]))
        moving, count = (
            tuple(sorted({*changed, *(seed.inputs if seed else ())})),
            len(cell.value) + 1,
        )
        # Each part of the value takes a sweep, which gives the value and the flag as well.
        found, gradients = None, {}
        slopes: list[Any] = [None] * count
        for part in inexact(cell.value_dtypes):
            run = Sweep(Lattice(cell, grid, seed=Seed(part, moving)), self.target)(*primals)
            found, gradients[part] = run[:count], dict(zip(moving, run[count:]))
            slopes[part] = sum(_slope(gradients[part][i], weights[i], changes[i]) for i in changed)
        if found is None or traces_back:
            return self(*primals), slopes + [None] * traces_back
        if seed is None:
            return found, slopes
        own = gradients[seed.part]
        whole = (jnp.broadcast_to(x, own[i].shape) for i, x in changes.items())
        curvatures = _Hessian(self.lattice, changed, self.target)(*primals, *whole)
        return found + [own[i] for i in seed.inputs], slopes + curvatures


def _slope(gradient: Any, weight: Any, change: Any) -> Any:
    """Each item's gradient times a change. A mask's change may be NaN, as that of log(0) is."""
    return (gradient * jnp.where((gradient != 0) | jnp.isfinite(weight), change, 0)).sum((1, 2))


@dataclass(frozen=True)
class _Hessian(LinearRoutine):
    """From the arguments of a gradient and a change of some inputs, the change of that gradient."""

    lattice: Lattice
    changed: tuple[int, ...]
    target: Target

    @property
    def seed(self) -> Seed:
        assert self.lattice.seed is not None
        return self.lattice.seed

    @property
    def linear(self) -> int:
        return len(self.changed)

    @property
    def transposed(self) -> Routine:
        """A Hessian is symmetric, so the two sets of inputs only change places."""
        lattice = self.lattice._replace(seed=self.seed._replace(inputs=self.changed))
        return _Hessian(lattice, self.seed.inputs, self.target)

    def results(self, shapes: Shapes) -> list[Buffer]:
        return self.lattice.results(shapes)[-len(self.seed.inputs) :]

    def plain_batch(self, *arrays: Any) -> list[Any]:
        cell, grid, *_ = self.lattice
        seed = self.seed._replace(part=inexact(cell.value_dtypes).index(self.seed.part))
        dual = Lattice(DualCell(cell.for_tangents, self.changed), grid, seed=seed)
        return Sweep(dual, self.target)(*arrays)[-len(seed.inputs) :]
