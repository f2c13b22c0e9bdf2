"""What a sharded plan says about itself, beside what the plan of one block does."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from contract import report as single
from contract.equation import Equation
from contract.explicit import Axes
from contract.figures import count
from contract.subscripts import Name
from semiring.display import html_table, text_table
from shard.layout import Layout

if TYPE_CHECKING:
    from shard.plans import ShardedPlan

_MOST_LABELS = 12
"""A table of more labels than this shows only those that are cut."""


class LabelReport(NamedTuple):
    role: str
    """ "parallel" for an output label, and "reduction" for a summed one."""
    size: int
    axes: Axes
    block: int
    """The most of it that a device has."""


def labels(equation: Equation, layout: Layout) -> dict[Name, LabelReport]:
    return {
        name: LabelReport(
            "parallel" if label in equation.output_axes else "reduction",
            size,
            layout.cuts.get(label, ()),
            layout.extents.get(label, size),
        )
        for label, (name, size) in enumerate(zip(equation.names, equation.sizes))
    }


def memory(plan: ShardedPlan) -> dict[str, int]:
    """What a device holds, by what it is for."""
    layout = plan.layout
    held = {
        "operands": layout.operand_bytes,
        "temporaries": plan.peak_bytes,
        "the collective": layout.collective_bytes,
        "the result": layout.result_bytes,
    }
    return dict.fromkeys(held, 0) if plan.whole.is_empty else held


def _summary(plan: ShardedPlan) -> list[str]:
    layout, names = plan.layout, plan.whole.equation.names
    mesh = ", ".join(f"{axis}={size}" for axis, size in plan.mesh.shape.items())
    shares = ", ".join(f"{count(n, 'B')} for {use}" for use, n in memory(plan).items() if n)
    lines = [f"{single.summary(plan.local)[0]} on a mesh of {mesh}"]
    if plan.collective is None:
        lines.append("Collective: none, since no summed label is cut")
    else:
        lines.append(f"Collective: {plan.collective} over {', '.join(map(str, layout.reduced))}")
    lines.append(f"Bytes per device: {count(plan.bytes_per_device, 'B')} ({shares})")
    if layout.scatter is not None and layout.reduced and layout.scattered is None:
        lines.append(f'"{names[layout.scatter]}" does not divide evenly, so it is not scattered.')
    return lines + [
        f'"{names[label]}" does not divide by {layout.count(label)}, so the result is gathered '
        "along it."
        for label in layout.contraction.output
        if not layout.divides(label)
    ]


def _table(plan: ShardedPlan) -> list[tuple[str, ...]]:
    header: tuple[str, ...] = ("label", "role", "size", "mesh axes", "block")
    return [header] + [
        (str(name), own.role, str(own.size), ", ".join(map(str, own.axes)) or "-", str(own.block))
        for name, own in plan.labels.items()
        if own.axes or len(plan.labels) <= _MOST_LABELS
    ]


def text(plan: ShardedPlan) -> str:
    return "\n".join(
        [*_summary(plan), *text_table(_table(plan)), "", f"On each device: {plan.local}"]
    )


def html(plan: ShardedPlan) -> str:
    return f"{html_table(_summary(plan), _table(plan))}On each device:{single.html(plan.local)}"
