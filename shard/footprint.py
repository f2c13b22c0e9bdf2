"""The bytes that a device holds and sends under a layout, beside those of its steps."""

from __future__ import annotations

import math

from contract.extend import ranks
from semiring.recognition import ReductionKind
from shard.collectives import folds_in_shares
from shard.layout import Axes, MeshLayout

_INDEX_BYTES = 4
_INDICES_PER_EDGE = 4
"""An edge has its other end and its place among the values, in the rows' order and the columns'."""
_EXCHANGED_COPIES = 3
"""In an exchange, a device holds its own results, those that it sends and those that it gets."""


def of_operands(layout: MeshLayout) -> int:
    """What a device is given: blocks, or whole arrays along the labels that do not divide."""
    total = 0
    for labels, shape in _operands(layout):
        total += _stored_entries(layout, labels, shape) * layout.algebra.itemsize
        if layout.edges.intersection(labels):
            total += shape[-1] * _INDICES_PER_EDGE * _INDEX_BYTES
    return total


def of_padding(layout: MeshLayout) -> int:
    """The copies that pad the operands along the labels that do not divide, and cut them again."""
    return sum(_padding(layout, *each) for each in _operands(layout)) * layout.algebra.itemsize


def of_result(layout: MeshLayout) -> int:
    output = layout.contraction.output
    entries = _stored_entries(layout, output, layout.local.shape(output))
    blocks = 1 if layout.scattered is None else layout.devices(layout.reduced)
    return entries // blocks * layout.algebra.itemsize


def of_collective(layout: MeshLayout) -> int:
    """The buffers between a device's partial result and its part of the whole one."""
    output = layout.contraction.output
    if layout.scattered is None:
        return of_all_reduce(layout, output, layout.local.shape(output))
    copies = 1 if layout.algebra.kind is ReductionKind.SUM else _EXCHANGED_COPIES
    return _output_entries(layout, copies) * layout.algebra.itemsize


def of_all_reduce(layout: MeshLayout, labels: Axes, shape: tuple[int, ...]) -> int:
    """As `of_collective`, for any array that has these labels, and this shape on a device."""
    algebra, entries = layout.algebra, math.prod(shape)
    devices = layout.devices(layout.axes_of(layout.cut_outside(labels)))
    if devices == 1:
        copies = 0
    elif algebra.kind is ReductionKind.GENERIC:
        copies = _EXCHANGED_COPIES if folds_in_shares(algebra, devices, entries) else 1 + devices
    else:  # Only a sum needs no second array, of ordered bits or of exponentials.
        copies = 1 if algebra.kind is ReductionKind.SUM else 2
    return (copies * entries + _padding(layout, labels, shape)) * algebra.itemsize


def of_choice(layout: MeshLayout, count: int) -> int:
    """As `of_collective`, where each output has `count` winners with their indices."""
    own, ranked = layout.contraction, ranks(layout.contraction)
    each = layout.algebra.itemsize + math.prod(ranked) * len(own.decoded) * _INDEX_BYTES
    copies = _EXCHANGED_COPIES if layout.reduced else 0
    if ranked and layout.reduced and layout.scattered is None:
        copies += layout.devices(layout.reduced)
    return _output_entries(layout, copies) * count * each


def of_traffic(layout: MeshLayout) -> int:
    """Roughly the bytes that a device receives in ring collectives, not counting operands."""
    output, algebra = layout.contraction.output, layout.algebra
    partial, devices = layout.local.extent(output), layout.devices(layout.reduced)
    rounds = 1 if layout.scattered is not None else 2
    if layout.scattered is None and algebra.kind is ReductionKind.LOGSUMEXP:
        rounds = 4
    gathered = 0 if all(map(layout.divides, output)) else of_result(layout)
    return rounds * partial * algebra.itemsize * (devices - 1) // devices + gathered


def _operands(layout: MeshLayout) -> list[tuple[Axes, tuple[int, ...]]]:
    count = len(layout.contraction.inputs)
    return [(layout.stored(i), layout.local.stored_shape(i)) for i in range(count)]


def _output_entries(layout: MeshLayout, copies: int) -> int:
    """The entries of so many partial results, and of the copies that remove their padding."""
    output, shape = layout.contraction.output, layout.local.shape(layout.contraction.output)
    return copies * math.prod(shape) + _padding(layout, output, shape)


def _uneven(layout: MeshLayout, labels: Axes) -> list[int]:
    return [k for k in labels if k is not None and k in layout.sliced and not layout.divides(k)]


def _stored_entries(layout: MeshLayout, labels: Axes, shape: tuple[int, ...]) -> int:
    """The entries of an array whose block has this shape, if it is whole along uneven labels."""
    return math.prod(shape) * math.prod(map(layout.count, _uneven(layout, labels)))


def _padding(layout: MeshLayout, labels: Axes, shape: tuple[int, ...]) -> int:
    """The entries of a padded copy of an uneven array, and of its block with and without that."""
    if not _uneven(layout, labels):
        return 0
    return _stored_entries(layout, labels, shape) + 2 * math.prod(shape)
