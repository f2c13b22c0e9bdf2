"""Chooses the mesh axes of each label: from `partition=`, from shardings, or by a search."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.sharding import PartitionSpec

from contract.extend import MeshAxes, PlanError, Schedule, cuts_of, mesh_axes
from shard import footprint
from shard.labels import CuttableLabels
from shard.layout import MeshLayout

Partition = Mapping[Hashable, str | Sequence[str] | None]
FrozenPartition = tuple[tuple[Hashable, MeshAxes], ...]

_CANDIDATES = 12
"""How many labels the search tries, those that take part in the most work."""
_BEAM = 12
"""How many layouts the beam search keeps after each mesh axis."""
_TERMS_PER_BYTE = 16
"""An estimate of the terms that a device computes in the time that it takes to move one byte."""


def frozen(partition: Partition) -> FrozenPartition:
    """`partition=` as part of a cache's key."""
    if isinstance(partition, Mapping):
        pairs = tuple((name, mesh_axes(entry)) for name, entry in partition.items())
        if all(isinstance(axis, Hashable) for _, own in pairs for axis in own):
            return pairs
    raise PlanError(
        f'partition= must map labels to mesh axes, as {{"k": "x"}} and {{"k": ("x", "y")}} do, '
        f"but is {partition!r}."
    )


def requested_layout(
    whole: Schedule, axes: Mapping[str, int], partition: FrozenPartition, scatter: Hashable | None
) -> MeshLayout:
    """The layout that `partition=` and `scatter=` ask for."""
    equation, cuttable = whole.equation, CuttableLabels(whole)
    cuts: dict[int, MeshAxes] = {}
    users: dict[str, Hashable] = {}
    for name, own in partition:
        label = _label(whole, name, "partition")
        for axis in own:
            if axis not in axes:
                raise PlanError(
                    f'partition= puts label "{name}" on "{axis}", which is not a free axis of the '
                    f"mesh. Those are {_listed(axes)}."
                )
            if axis in users:
                raise PlanError(
                    f'partition= uses mesh axis "{axis}" twice, for "{users[axis]}" and "{name}". '
                    "An axis can cut one label."
                )
            users[axis] = name
        if own:
            label = cuttable.cut_for(label)
            cuts[label] = cuts.get(label, ()) + own
    target = _scatter_label(whole, scatter)
    if target is not None and target not in cuts and set(cuts) <= set(equation.output_axes):
        # Nothing is reduced, so the label is cut from the start, by the axes that are left.
        cuts[cuttable.cut_for(target)] = tuple(axis for axis in axes if axis not in users)
        if not cuts[target]:
            raise PlanError(
                f'scatter="{scatter}" has no mesh axis to cut it: partition= puts them all on '
                f'other output labels. Put one on "{scatter}" or on a summed label.'
            )
    cuts = {label: own for label, own in cuts.items() if label in cuttable.names}
    return replace(_uncut(cuttable, axes, target), cuts=cuts)


def cheapest_layout(
    whole: Schedule,
    axes: Mapping[str, int],
    specs: Sequence[PartitionSpec],
    scatter: Hashable | None,
) -> MeshLayout:
    """The cuts that the operands have, and for the other axes the cheapest that a search finds."""
    equation, contraction, cuttable = whole.equation, whole.contraction, CuttableLabels(whole)
    uncut = _uncut(cuttable, axes, _scatter_label(whole, scatter))
    # Where operands disagree, the smaller one moves.
    shapes = equation.stored_shapes
    by_size = sorted(enumerate(specs), key=lambda pair: -math.prod(shapes[pair[0]]))
    cuts = cuts_of(equation, dict(by_size), cuttable.names)
    work: Counter[int] = Counter()
    for step in contraction.steps:
        visited = _visited(uncut, step)
        work.update(dict.fromkeys(visited, contraction.extent(visited)))
    busiest = [label for label, _ in work.most_common() if label in cuttable.names][:_CANDIDATES]
    labels = [k for k in dict.fromkeys([uncut.scatter, *busiest]) if k in cuttable.names]
    limit = whole.options.limit.bytes if whole.options.limit else math.inf

    def search(cuts: dict[int, MeshAxes]) -> MeshLayout:
        beam = [replace(uncut, cuts=cuts)]
        taken = {axis for own in cuts.values() for axis in own}
        for axis in sorted(axes, key=lambda axis: -axes[axis]):
            if axis not in taken and axes[axis] > 1:
                beam += [_with_cut(layout, label, axis) for layout in beam for label in labels]
                beam = sorted(beam, key=lambda each: _cost(each, cuts, limit))[:_BEAM]
        return beam[0]

    best = search(cuts)
    return min(best, search({}), key=_misses_scatter) if _misses_scatter(best) else best


def _uncut(cuttable: CuttableLabels, axes: Mapping[str, int], scatter: int | None) -> MeshLayout:
    whole = cuttable.whole
    if scatter is not None and (whole.is_empty or whole.equation.sizes[scatter] == 1):
        scatter = None
    return MeshLayout(whole.contraction, axes, {}, scatter, frozenset(cuttable.edges.values()))


def _visited(layout: MeshLayout, step: Any) -> tuple[int, ...]:
    """The labels of a step's terms. A sparse matrix has its edges for its rows and columns."""
    labels, own = step.kept + step.summed, layout.contraction
    for i in own.layouts.keys() & step.sources:
        if edges := layout.edges.intersection(stored := layout.stored(i)):
            labels = (*(k for k in labels if k in stored or k not in own.inputs[i]), *edges)
    return labels


def _with_cut(layout: MeshLayout, label: int, axis: str) -> MeshLayout:
    return replace(layout, cuts={**layout.cuts, label: (*layout.cuts.get(label, ()), axis)})


def _misses_scatter(layout: MeshLayout) -> bool:
    return layout.scatter is not None and layout.scatter not in layout.storable(layout.result_cuts)


def _cost(layout: MeshLayout, followed: Mapping[int, MeshAxes], limit: float) -> tuple[float, ...]:
    """A sort key: avoid moving operands, honour `scatter=` and `limit`, and save bytes and work."""
    local = layout.local
    terms = sum(local.extent(_visited(layout, step)) for step in local.steps)
    largest = max((local.extent(step.kept) for step in local.steps[:-1]), default=0)
    buffers = footprint.of_collective(layout) + footprint.of_padding(layout)
    memory = footprint.of_operands(layout) + footprint.of_result(layout) + buffers
    memory += largest * local.algebra.itemsize
    moves = not all(map(layout.divides, followed))
    cost = memory + footprint.of_traffic(layout) + terms / _TERMS_PER_BYTE
    return moves, _misses_scatter(layout), buffers > limit, cost


def _label(whole: Schedule, name: Hashable, option: str) -> int:
    if name not in whole.equation.names:
        raise PlanError(
            f'{option}= names "{name}", which is not a label. The labels are '
            f"{_listed(whole.equation.names)}."
        )
    return whole.equation.names.index(name)


def _scatter_label(whole: Schedule, scatter: Hashable | None) -> int | None:
    if scatter is None:
        return None
    label = _label(whole, scatter, "scatter")
    if label not in whole.equation.output_axes:
        kept = (whole.equation.names[k] for k in whole.equation.output_axes)
        raise PlanError(
            f'scatter= names "{scatter}", which is summed. The output labels are {_listed(kept)}.'
        )
    return label


def _listed(names: Iterable[Any]) -> str:
    shown = [f'"{name}"' for name in names]
    return ", ".join(shown[:20] + ["..."] * (len(shown) > 20)) or "none"
