"""The assignment of labels to mesh axes, and the bytes that each device then holds and sends."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jax.sharding import PartitionSpec

from contract.extend import Contraction, MeshAxes
from semiring.recognition import ReductionKind
from shard.collectives import describe, folds_in_shares

Cuts = Mapping[int, MeshAxes]
"""The mesh axes that cut each label, the major one first."""
Axes = tuple[int | None, ...]
"""The label of each axis of an array, or None for an axis that is never cut."""

_INDEX_BYTES = 4
_INDICES_PER_EDGE = 4
"""An edge has its other end and its place among the values, in the rows' order and the columns'."""


@dataclass(frozen=True, eq=False)
class MeshLayout:
    """Device d along a label's axes has block d. The last blocks may be short or empty."""

    contraction: Contraction
    axes: Mapping[str, int]
    """The size of each mesh axis."""
    cuts: Cuts
    scatter: int | None
    """The output label along which the result was asked to be left cut."""
    edges: frozenset[int] = frozenset()
    """The labels that count the edges of sparse matrices. Padding fills their blocks up."""

    def axes_of(self, labels: Iterable[int]) -> MeshAxes:
        return tuple(axis for label in labels for axis in self.cuts[label])

    @property
    def used(self) -> MeshAxes:
        return self.axes_of(self.cuts)

    def devices(self, axes: MeshAxes) -> int:
        return math.prod(self.axes[axis] for axis in axes)

    def count(self, label: int) -> int:
        """The number of blocks into which a label is cut."""
        return self.devices(self.cuts.get(label, ()))

    def divides(self, label: int) -> bool:
        return self.contraction.sizes[label] % self.count(label) == 0

    def stored(self, operand: int) -> Axes:
        return self.contraction.stored_labels(operand)

    def edge_axes(self, operand: int) -> MeshAxes:
        """The mesh axes that cut an operand by its edges."""
        return self.axes_of(self.edges.intersection(self.stored(operand), self.cuts))

    def cut_outside(self, labels: Axes) -> tuple[int, ...]:
        """The cut labels that an array lacks, along which its blocks are therefore added up."""
        return tuple(sorted(self.cuts.keys() - set(labels)))

    @functools.cached_property
    def extents(self) -> dict[int, int]:
        """The size of a full block of each cut label."""
        return {k: -(-self.contraction.sizes[k] // self.count(k)) for k in self.cuts}

    @property
    def sliced(self) -> dict[int, int]:
        """The `extents` of the labels whose last blocks may be short or empty."""
        return {k: extent for k, extent in self.extents.items() if k not in self.edges}

    @functools.cached_property
    def local(self) -> Contraction:
        """The contraction that a device with full blocks runs."""
        return self.contraction.resized(self.extents)

    @functools.cached_property
    def summed(self) -> tuple[int, ...]:
        """The cut labels whose blocks are added up."""
        return self.cut_outside(self.contraction.output)

    @property
    def reduced(self) -> MeshAxes:
        """The mesh axes along which partial results are added up."""
        return self.axes_of(self.summed)

    def idle(self, labels: tuple[int, ...]) -> tuple[int, ...]:
        """The positions along the axes of these labels at which there are no terms."""
        is_empty = [
            [i * self.extents[k] >= self.contraction.sizes[k] for i in range(self.count(k))]
            for k in labels
        ]
        return tuple(i for i, flags in enumerate(itertools.product(*is_empty)) if any(flags))

    @property
    def has_empty_blocks(self) -> bool:
        sizes = self.contraction.sizes
        return any((self.count(k) - 1) * extent >= sizes[k] for k, extent in self.sliced.items())

    @property
    def scattered(self) -> int | None:
        """The result's axis to reduce-scatter along. It must divide evenly, as JAX requires."""
        if self.scatter is None or not self.reduced:
            return None
        pieces = self.count(self.scatter) * self.devices(self.reduced)
        if self.contraction.sizes[self.scatter] % pieces:
            return None
        return self.contraction.output.index(self.scatter)

    @property
    def result_cuts(self) -> Cuts:
        if self.scatter is None or self.scattered is None:
            return self.cuts
        return {**self.cuts, self.scatter: self.cuts.get(self.scatter, ()) + self.reduced}

    def storable(self, cuts: Cuts) -> Cuts:
        """The cuts that divide their labels evenly. Only those can be an array's sharding."""
        return {label: axes for label, axes in cuts.items() if self.divides(label)}

    @property
    def collective(self) -> str | None:
        if not self.reduced:
            return None
        algebra, elements = self.contraction.algebra, self.local.extent(self.local.output)
        scatters = self.scattered is not None
        return describe(algebra, self.devices(self.reduced), elements, scatters=scatters)

    @property
    def operand_bytes(self) -> int:
        """What a device holds of the operands: its blocks, and what they were cut from."""
        return sum(map(self._stored_bytes, range(len(self.contraction.inputs))))

    @property
    def result_bytes(self) -> int:
        return self._bytes(self.contraction.output, self.storable(self.result_cuts))

    @property
    def collective_bytes(self) -> int:
        """The buffers between a device's partial result and its part of the whole one."""
        output, algebra = self.contraction.output, self.contraction.algebra
        partial, devices = self._bytes(output, self.cuts), self.devices(self.reduced)
        block = partial * bool(self._uneven_bytes(output, self.cuts))
        if not self.reduced:
            return block
        if self.scattered is not None:
            return block + partial * (1 if algebra.kind is ReductionKind.SUM else 2)
        return block + self._all_reduce_bytes(self.local.extent(output), devices)

    def choice_bytes(self, count: int) -> int:
        """As `collective_bytes`, where each output has `count` terms' values and indices."""
        own = self.contraction
        return (
            count
            * self.collective_bytes
            * (1 + len(own.summed) * _INDEX_BYTES // own.algebra.itemsize)
        )

    def marginal_bytes(self, labels: Axes, shape: tuple[int, ...]) -> int:
        """As `collective_bytes`, for a marginal that has this shape on a device."""
        devices = self.devices(self.axes_of(self.cut_outside(labels)))
        return self._all_reduce_bytes(math.prod(shape), devices) * (devices > 1)

    @property
    def traffic_bytes(self) -> int:
        """Roughly the bytes that a device receives in ring collectives, not counting operands."""
        output, algebra = self.contraction.output, self.contraction.algebra
        partial, devices = self._bytes(output, self.cuts), self.devices(self.reduced)
        rounds = 1 if self.scattered is not None else 2
        if self.scattered is None and algebra.kind is ReductionKind.LOGSUMEXP:
            rounds = 4
        gathered = self._uneven_bytes(output, self.result_cuts)
        return rounds * partial * (devices - 1) // devices + gathered

    def _all_reduce_bytes(self, elements: int, devices: int) -> int:
        algebra = self.contraction.algebra
        if folds_in_shares(algebra, devices, elements):
            return 2 * elements * algebra.itemsize
        return elements * algebra.itemsize * (1 + devices * (algebra.kind is ReductionKind.GENERIC))

    def _stored_bytes(self, operand: int) -> int:
        labels, shape = self.stored(operand), self.local.stored_shape(operand)
        entries = math.prod(shape)
        uneven = [k for k in self.sliced if k in labels and not self.divides(k)]
        if uneven:
            entries += (
                entries * self.contraction.extent((*uneven,)) // self.local.extent((*uneven,))
            )
        edges = shape[-1] if self.edges.intersection(labels) else 0
        return (
            entries * self.contraction.algebra.itemsize + edges * _INDICES_PER_EDGE * _INDEX_BYTES
        )

    def _bytes(self, labels: tuple[int, ...], cuts: Cuts) -> int:
        sizes = (-(-self.contraction.sizes[k] // self.devices(cuts.get(k, ()))) for k in labels)
        return math.prod(sizes) * self.contraction.algebra.itemsize

    def _uneven_bytes(self, labels: tuple[int, ...], cuts: Cuts) -> int:
        """The bytes of an array kept whole along its uneven labels, or 0 if it has none."""
        is_even = all(map(self.divides, labels))
        return 0 if is_even else self._bytes(labels, self.storable(cuts))


def spec(labels: Axes, cuts: Cuts) -> PartitionSpec:
    return PartitionSpec(*(None if label is None else cuts.get(label) for label in labels))
