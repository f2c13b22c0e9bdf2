"""The assignment of labels to mesh axes, and the blocks that follow from it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jax.sharding import PartitionSpec

from contract.extend import Contraction, MeshAxes
from semiring.algebra import Algebra
from shard.collectives import describe

Cuts = Mapping[int, MeshAxes]
"""The mesh axes that cut each label, the major one first."""
Axes = tuple[int | None, ...]
"""The label of each axis of an array, or None for an axis that is never cut."""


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

    @property
    def algebra(self) -> Algebra:
        """The algebra of the collective. With `outer=`, only outer labels are cut and summed."""
        return self.contraction.last_algebra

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
        blocks = self.count(self.scatter) * self.devices(self.reduced)
        if self.contraction.sizes[self.scatter] % blocks:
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
        algebra, elements = self.algebra, self.local.extent(self.local.output)
        scatters = self.scattered is not None
        return describe(algebra, self.devices(self.reduced), elements, scatters=scatters)


def spec(labels: Axes, cuts: Cuts) -> PartitionSpec:
    return PartitionSpec(*(None if label is None else cuts.get(label) for label in labels))
