"""A plan's report: the cost and the kernel of each step, as figures, text and HTML."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

from contract.backends.choice import kernel_name, why_plain
from contract.execution.contraction import Contraction
from contract.execution.sparse.contraction import SparseContraction
from contract.execution.sparse.steps import SparseStep
from contract.execution.steps import Step
from contract.execution.sweeps.decode import ranks
from contract.execution.tiles.limits import blocks as count_blocks
from contract.execution.tiles.tiling import operation_count
from contract.figures import humanize
from contract.planning.schedule import Schedule
from contract.planning.subscripts import spell
from semiring.display import html_table, text_table

_ROWS, _STAGES, _WIDTH = 24, 4, 56
"""The most steps, tiled stages and characters of an equation to print, so as to fit a screen."""


class StepReport(NamedTuple):
    equation: str
    operations: int
    """Applications of `add` and `mul`."""
    bytes: int
    """The size of the step's result, or of one block of it."""
    kernel: str
    reason: str | None
    """Why it takes the plain lowering, if it does."""


@functools.lru_cache(maxsize=8)
def steps(schedule: Schedule) -> tuple[StepReport, ...]:
    if schedule.is_empty:
        return ()
    tiling, contraction = schedule.tiling, schedule.contraction
    if isinstance(tiling.contraction, SparseContraction):
        return tuple(_with_sparse(schedule, i) for i in range(len(contraction.steps)))
    blocks = {
        position: (block, own)
        for stage in tiling.stages
        for block in [stage.group.resized(stage.tile)]
        for own, position in enumerate(stage.positions)
    }

    reason_for = functools.cache(functools.partial(why_plain, target=contraction.target))

    def report(position: int, step: Step) -> StepReport:
        block, own = blocks.get(position, (contraction, position))
        is_dot = contraction.uses_dot and contraction.layouts.keys().isdisjoint(step.sources)
        is_convolution = contraction.uses_dot and contraction.convolution(step)
        reason = None if is_dot or is_convolution else reason_for(block.program)
        if is_convolution:
            kernel = "XLA convolution"
        elif is_dot:
            kernel = "XLA dot" if len(step.inputs) == 2 else "XLA sum"
        else:
            kernel = (
                "plain XLA"
                if reason
                else kernel_name(block.program, block.program.folds[own], block.target)
            )
        kernel = "exponentials, or " * block.uses_exponentials + kernel
        work = operation_count(contraction, position, tiling.step_tiles[position])
        nbytes = block.extent(step.kept) * contraction.algebra.itemsize
        return StepReport(_spelled(schedule, step), work, nbytes, kernel, reason)

    return tuple(itertools.starmap(report, enumerate(contraction.steps)))


def _spelled(schedule: Schedule, step: Step) -> str:
    names = schedule.equation.names
    *inputs, kept = (tuple(names[k] for k in each) for each in (*step.inputs, step.kept))
    return spell(inputs, kept)


def _with_sparse(schedule: Schedule, position: int) -> StepReport:
    """A step of a contraction that has sparse operands. It may take several actions."""
    whole, tile = schedule.tiling.contraction, schedule.tiling.step_tiles[position]
    own, step, kernels, reasons, work = whole.resized(tile), whole.steps[position], [], [], 0
    for action in own.actions_of(position):
        sources, alone, _ = action
        if isinstance(alone, Contraction):
            work += operation_count(alone, 0, {})
        else:
            work += action.terms * len(sources)
        if sources[0] in own.layouts and len(sources) < len(step.sources):
            kernels.append(f"operand {sources[0]} made dense")
        elif isinstance(alone, SparseStep):
            reasons.append(action.why_plain)
            kernels.append("plain XLA on edges" if reasons[-1] else "sparse")
        elif alone.uses_dot:
            kernels.append("XLA")
        else:
            reasons.append(why_plain(program := alone.program, own.target))
            kernels.append(
                "plain XLA" if reasons[-1] else kernel_name(program, program.folds[0], own.target)
            )
    nbytes, reason = own.extent(step.kept) * own.algebra.itemsize, next(filter(None, reasons), None)
    work *= count_blocks(whole.sizes, tile)
    return StepReport(_spelled(schedule, step), work, nbytes, ", then ".join(kernels), reason)


def summary(schedule: Schedule, name: str) -> list[str]:
    """The lines above the table."""
    algebra, n = schedule.contraction.algebra, len(steps(schedule))
    work = sum(step.operations for step in steps(schedule))
    lines = [
        f"einsum {schedule.subscripts.described} in {replace(algebra, name=name)}",
        f"{n} step{'s' * (n != 1)}, {humanize(work)} operations, "
        f"{humanize(schedule.peak_bytes, 'B')} of temporaries at the peak",
    ]
    if outer := schedule.contraction.outer:
        count = len(outer.labels)
        lines.insert(1, f"{count} outer label{'s' * (count != 1)}, reduced last in {outer.algebra}")
    if ranks(schedule.contraction):
        sparse = (i for i, structure in schedule.structures if structure.is_sparse)
        lines += [f"decode makes operand {i} dense." for i in sparse]
    tiled = [] if schedule.is_empty else [stage for stage in schedule.tiling.stages if stage.tile]
    for stage in tiled[:_STAGES]:
        tile = {schedule.equation.names[label]: extent for label, extent in stage.tile.items()}
        which = f" for {len(stage.positions)} of the steps" * (len(stage.positions) < n)
        lines.append(f"tile={tile}{which}: {count_blocks(stage.group.sizes, stage.tile)} blocks")
    if len(tiled) > _STAGES:
        lines.append(f"and {len(tiled) - _STAGES} more tiles, whose labels are in `tile`")
    if schedule.refusal:
        lines.append(f"einsum refuses this, since {schedule.refusal}")
    if len(schedule.equation.shapes) > 2 and not algebra.commutes:
        lines.append(
            "Operands go left to right, since mul is not known to commute. "
            "If it does, say commutative=True."
        )
    reasons = dict.fromkeys(step.reason for step in steps(schedule) if step.reason)
    return lines + [f"Plain lowering, because {reason}." for reason in reasons]


def table(schedule: Schedule) -> list[tuple[str, ...]]:
    """A header and a row for each step, or for the costliest steps of a long plan."""
    every = steps(schedule)
    shown = sorted(sorted(range(len(every)), key=lambda i: -every[i].operations)[:_ROWS])
    rows: list[tuple[str, ...]] = [("step", "equation", "operations", "bytes", "kernel")]
    for i in shown:
        equation, work, nbytes, kernel, _ = every[i]
        if len(equation) > _WIDTH:
            equation = f"{equation[: _WIDTH - 25]}[...]{equation[-20:]}"
        rows.append((str(i), equation, humanize(work), humanize(nbytes, "B"), kernel))
    return rows


def text(schedule: Schedule, name: str) -> str:
    hidden = len(steps(schedule)) - _ROWS
    note = [f"and {hidden} cheaper steps, which are in `steps`"] * (hidden > 0)
    return "\n".join([*summary(schedule, name), *text_table(table(schedule)), *note])


def html(schedule: Schedule, name: str) -> str:
    is_long = len(steps(schedule)) > _ROWS
    note = [f"The {_ROWS} costliest steps are shown. All are in `steps`."] * is_long
    return html_table([*summary(schedule, name), *note], table(schedule))
