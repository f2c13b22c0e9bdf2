"""Adding up the devices' partial results, by the collective that suits the `ReductionKind`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.extend import MeshAxes, Operations
from semiring.algebra import Algebra
from semiring.elements import Parts, rounded
from semiring.recognition import ReductionKind
from semiring.replay import vary_alike
from shard.argmax import extreme, select

_MOST_GATHERED = 1 << 18
"""The most bytes to all-gather. Beyond this estimate, a second collective costs less."""

_ALL_REDUCE = {
    ReductionKind.SUM: "psum",
    ReductionKind.MAX: "pmax",
    ReductionKind.MIN: "pmin",
    ReductionKind.LOGSUMEXP: "pmax and psum",
    ReductionKind.GENERIC: "all_gather and a fold",
}


def folds_in_shares(algebra: Algebra, devices: int, elements: int) -> bool:
    """True if an all-reduce runs as a reduce-scatter and an all-gather, to save memory."""
    gathered = devices * elements * algebra.itemsize
    return algebra.kind is ReductionKind.GENERIC and devices > 1 and gathered > _MOST_GATHERED


def describe(algebra: Algebra, devices: int, elements: int, *, scatters: bool) -> str:
    """The names of the collectives that `Group` runs, for a plan's report."""
    if scatters:
        return "psum_scatter" if algebra.kind is ReductionKind.SUM else "all_to_all and a fold"
    if folds_in_shares(algebra, devices, elements):
        return "all_to_all, a fold and all_gather"
    return _ALL_REDUCE[algebra.kind]


def varying(arrays: Sequence[Any], axes: MeshAxes) -> Parts:
    """The arrays, typed as differing between devices along `axes` and along each other's."""
    return tuple(vary_alike([*arrays, *map(lax.axis_index, axes)])[: len(arrays)])


@dataclass(frozen=True)
class Group:
    """The devices along some axes of a `shard_map`. Parts are in the algebra's dtypes."""

    operations: Operations
    axes: MeshAxes
    idle: tuple[int, ...] = ()
    """The devices that had no terms. Their zeros are dropped before a user's `add` sees them."""

    @property
    def algebra(self) -> Algebra:
        return self.operations.algebra

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes)

    def all_reduce(self, parts: Parts) -> Parts:
        """The sum over the devices, on each of them."""
        if not self.axes:
            return parts
        parts, kind = varying(parts, self.axes), self.algebra.kind
        if kind is ReductionKind.SUM:
            return lax.psum(parts, self.axes)
        if self.algebra.selects:
            return self._select(parts[0])[:1]
        if kind is ReductionKind.LOGSUMEXP:
            return (self._logsumexp(parts[0]),)
        shape, size = parts[0].shape, parts[0].size
        if not folds_in_shares(self.algebra, self.size, size):
            return self._fold_devices(tuple(map(self._gathered, parts)))
        flat = tuple(jnp.pad(x.ravel(), (0, -size % self.size), constant_values=1) for x in parts)
        shares = self.reduce_scatter(flat, 0)
        return tuple(self._gathered(x).ravel()[:size].reshape(shape) for x in shares)

    def reduce_scatter(self, parts: Parts, axis: int) -> Parts:
        """This device's block of the sum. The number of devices divides the axis."""
        if not self.axes:
            return parts
        parts = varying(parts, self.axes)
        if self.algebra.kind is ReductionKind.SUM:
            return lax.psum_scatter(parts, self.axes, scatter_dimension=axis, tiled=True)
        return self._fold_devices(tuple(self._exchanged(x, axis) for x in parts))

    def best(self, value: Any, indices: Any, scatter: int | None) -> tuple[Any, Any]:
        """The best `value` over the devices, and the winner's `indices`, with an extra axis."""
        value, indices = varying((value, indices), self.axes)
        if scatter is None:
            value, wins = self._select(value)
            return value, lax.pmax(jnp.where(wins, indices, -1), self.axes)
        values, indices = self._exchanged(value, scatter), self._exchanged(indices, 1 + scatter)
        (value,) = self._fold_devices((values,))
        winner = jnp.argmax(values == value, axis=0)
        indices = jnp.take_along_axis(indices, winner[None, None], 0)[0]
        return value, jnp.where(value == value, indices, -1)

    def merged(
        self, merge: Callable[[Parts, Parts], Parts], parts: Parts, scatter: int | None
    ) -> Parts:
        """The devices' parts, merged in their order. `scatter` counts axes back from the last."""
        parts = varying(parts, self.axes)
        every = tuple(
            self._gathered(x) if scatter is None else self._exchanged(x, x.ndim + scatter)
            for x in parts
        )
        first, others = tuple(x[0] for x in every), tuple(x[1:] for x in every)
        return lax.scan(lambda old, new: (merge(old, new), None), first, others)[0]

    def scan(self, parts: Parts, exclusive: bool) -> Parts:
        """The sum over the devices up to this one, in a logarithmic number of rounds."""
        if not self.axes:
            return tuple(map(jnp.full_like, parts, self.algebra.zero)) if exclusive else parts
        own, size = lax.axis_index(self.axes), self.size
        # Both branches of a `cond` need one type, and no collective may hide in its derivative.
        alike = varying((*parts, *self.operations.captured), self.axes)
        parts, captured = alike[: len(parts)], alike[len(parts) :]
        add = replace(self.operations, captured=captured).add
        if exclusive:
            shifted = zip(self._rotated(parts, 1), self.algebra.zero)
            parts = tuple(jnp.where(own == 0, zero, x) for x, zero in shifted)
        for level in range(max(size - exclusive - 1, 0).bit_length()):
            lower = self._rotated(parts, 1 << level)
            parts = lax.cond(own >= (1 << level) + exclusive, add, lambda _, x: x, lower, parts)
        return parts

    def _select(self, x: Any) -> tuple[Any, Any]:
        least = self.algebra.kind is ReductionKind.MIN
        return select(x, self.axes, self.algebra.zero[0], least=least)

    def _logsumexp(self, x: Any) -> Any:
        peak = extreme(x, self.axes, least=False)
        finite = jnp.isfinite(peak)
        total = lax.psum(jnp.exp(jnp.where(finite, rounded(x) - peak, 0)), self.axes)
        return peak + jnp.log(total)

    def _gathered(self, x: Any) -> Any:
        """Every device's `x` along a new first axis."""
        # Without `check_vma` nothing is typed as varying, and "invarying" has a wrong derivative.
        is_typed = bool(jax.typeof(x).mat.varying)
        return lax.all_gather(x, self.axes, to="invarying" if is_typed else "varying")

    def _exchanged(self, x: Any, axis: int) -> Any:
        """This device's block of every device's `x`, along a new first axis."""
        shape = (*x.shape[:axis], self.size, x.shape[axis] // self.size, *x.shape[axis + 1 :])
        return lax.all_to_all(jnp.moveaxis(x.reshape(shape), axis, 0), self.axes, 0, 0)

    def _rotated(self, parts: Parts, distance: int) -> Parts:
        """The parts of the device that is `distance` before this one, counting round."""
        # Unlike the other collectives, `ppermute` numbers devices in the mesh's order of axes.
        rank = {name: i for i, name in enumerate(jax.sharding.get_abstract_mesh().axis_names)}
        ordered = tuple(sorted(self.axes, key=lambda axis: rank.get(axis, 0)))
        numbers = np.arange(self.size).reshape([lax.axis_size(axis) for axis in ordered])
        ring = numbers.transpose([ordered.index(axis) for axis in self.axes]).ravel().tolist()
        return lax.ppermute(parts, ordered, list(zip(ring, ring[distance:] + ring[:distance])))

    def _fold_devices(self, stacked: Parts) -> Parts:
        if self.idle:
            stacked = tuple(x[np.delete(np.arange(self.size), self.idle)] for x in stacked)
        return self.operations.sum(stacked)
