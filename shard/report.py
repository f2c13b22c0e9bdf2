"""A sharded plan's report: how each label is cut, the collective, and the bytes per device."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from contract.extend import MeshAxes, humanize
from semiring.display import html_table, text_table
from shard import footprint
from shard.contraction import ShardedContraction
from shard.labels import CuttableLabels

_MOST_LABELS = 12
"""A table of more labels than this shows only those that are cut."""


class LabelReport(NamedTuple):
    role: str
    """Either "parallel", for an output label, or "reduction", for a summed one."""
    size: int
    axes: MeshAxes
    block: int
    """The largest extent of the label on any device."""


def partition(sharded: ShardedContraction) -> dict[Hashable, MeshAxes]:
    names = CuttableLabels(sharded.whole).names
    return {names[label]: axes for label, axes in sorted(sharded.layout.cuts.items())}


def labels(sharded: ShardedContraction) -> dict[Hashable, LabelReport]:
    equation, layout = sharded.whole.equation, sharded.layout
    cuts = partition(sharded)
    return {
        name: LabelReport(
            "parallel" if label in equation.output_axes else "reduction",
            size,
            cuts.get(name, ()),
            layout.extents.get(label, size),
        )
        for label, (name, size) in enumerate(zip(equation.names, equation.sizes))
    }


def memory(sharded: ShardedContraction) -> dict[str, int]:
    """The bytes that a device holds, by purpose."""
    layout, collective = sharded.layout, footprint.of_collective(sharded.layout)
    held = {
        "operands": footprint.of_operands(layout),
        "temporaries": sharded.local.peak_bytes - collective,
        "the collective": collective,
        "the result": footprint.of_result(layout),
    }
    return dict.fromkeys(held, 0) if sharded.whole.is_empty else held


def _summary(sharded: ShardedContraction, local: str) -> list[str]:
    layout, names = sharded.layout, sharded.whole.equation.names
    mesh = ", ".join(f"{axis}={size}" for axis, size in sharded.mesh.shape.items())
    shares = ", ".join(f"{humanize(n, 'B')} for {use}" for use, n in memory(sharded).items() if n)
    lines = [f"{local.splitlines()[0]} on a mesh of {mesh}"]
    if layout.collective is None:
        lines.append("Collective: none, since no summed label is cut")
    else:
        lines.append(f"Collective: {layout.collective} over {', '.join(map(str, layout.reduced))}")
    lines.append(f"Bytes per device: {humanize(sum(memory(sharded).values()), 'B')} ({shares})")
    lines += [
        f"Operand {i} is cut by its edges over {', '.join(map(str, axes))}."
        for i in sharded.listed
        if (axes := layout.edge_axes(i))
    ]
    if layout.scatter is not None and layout.reduced and layout.scattered is None:
        lines.append(f'"{names[layout.scatter]}" does not divide evenly, so it is not scattered.')
    return lines + [
        f'"{names[label]}" does not divide by {layout.count(label)}, so the result is gathered '
        "along it."
        for label in layout.contraction.output
        if not layout.divides(label)
    ]


def _table(sharded: ShardedContraction) -> list[tuple[str, ...]]:
    header: tuple[str, ...] = ("label", "role", "size", "mesh axes", "block")
    return [header] + [
        (str(name), own.role, str(own.size), ", ".join(map(str, own.axes)) or "-", str(own.block))
        for name, own in labels(sharded).items()
        if own.axes or len(sharded.whole.equation.names) <= _MOST_LABELS
    ]


def text(sharded: ShardedContraction, local: str) -> str:
    """The whole report. `local` is the text of the plan that each device runs."""
    table = text_table(_table(sharded))
    return "\n".join([*_summary(sharded, local), *table, "", f"On each device: {local}"])


def html(sharded: ShardedContraction, local: str, local_html: str) -> str:
    return f"{html_table(_summary(sharded, local), _table(sharded))}On each device:{local_html}"
