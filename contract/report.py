"""What a plan says about itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from contract.arena import lay_out
from contract.contraction import Contraction, Sweep
from contract.equation import Equation
from contract.lowering import kernel_name, why_plain
from contract.program import Fold, Program
from contract.steps import Step
from contract.subscripts import spell

if TYPE_CHECKING:
    from contract.plans import Plan

_ROWS = 24


class StepReport(NamedTuple):
    equation: str
    operations: int
    """Applications of `add` and `mul`."""
    bytes: int
    """The size of the step's result."""
    kernel: str
    reason: str | None
    """Why it takes the plain lowering, if it does."""


def _program(contraction: Contraction) -> Program:
    sweep = Sweep(contraction, packed=False)
    return sweep.program(sweep.forward())


def peak_bytes(contraction: Contraction) -> int:
    return lay_out(_program(contraction).expanded())[1]


def steps(equation: Equation, contraction: Contraction) -> tuple[StepReport, ...]:
    program = _program(contraction)
    reason = None if contraction.uses_dot else why_plain(program)
    itemsize = sum(dtype.itemsize for dtype in contraction.algebra.dtypes)

    def report(step: Step, fold: Fold) -> StepReport:
        *inputs, kept = (
            tuple(equation.names[k] for k in each) for each in (*step.inputs, step.kept)
        )
        outputs, depth = contraction.extent(step.kept), contraction.extent(step.summed)
        if contraction.uses_dot:
            kernel = "XLA dot" if len(inputs) == 2 else "XLA sum"
        else:
            kernel = "plain XLA" if reason else kernel_name(program, fold)
        operations = outputs * (len(inputs) * depth - 1)
        return StepReport(spell(inputs, kept), operations, outputs * itemsize, kernel, reason)

    return tuple(map(report, contraction.steps, program.folds))


def count(number: int, unit: str = "") -> str:
    """A figure in three digits, such as "1.07 G" or "4.19 MB"."""
    for power, prefix in enumerate(("", "k", "M", "G", "T", "P", "E")):
        if number < 999.5 * 1000**power:
            return f"{number / 1000**power:.3g} {prefix}{unit}".rstrip()
    return f"2^{number.bit_length() - 1} {unit}".rstrip()


def summary(plan: Plan) -> list[str]:
    """The lines above the table."""
    algebra, n = plan.contraction.algebra, len(plan.steps)
    lines = [
        f'einsum "{plan.request.subscripts}" in {algebra}',
        f"{n} step{'s' * (n != 1)}, {count(plan.operations)} operations, "
        f"{count(plan.peak_bytes, 'B')} of intermediates at the peak",
    ]
    if len(plan.equation.shapes) > 2 and not algebra.commutes:
        lines.append(
            "Operands go left to right, since mul is not known to commute. "
            "If it does, say commutative=True."
        )
    reasons = dict.fromkeys(step.reason for step in plan.steps if step.reason)
    return lines + [f"Plain lowering, because {reason}." for reason in reasons]


def table(plan: Plan) -> list[tuple[str, ...]]:
    """A header and a row for each step, or for the costliest steps of a long plan."""
    shown = sorted(sorted(range(len(plan.steps)), key=lambda i: -plan.steps[i].operations)[:_ROWS])
    rows: list[tuple[str, ...]] = [("step", "equation", "operations", "bytes", "kernel")]
    for i in shown:
        step = plan.steps[i]
        rows.append(
            (str(i), step.equation, count(step.operations), count(step.bytes, "B"), step.kernel)
        )
    return rows


def text(plan: Plan) -> str:
    rows = table(plan)
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows
    ]
    hidden = len(plan.steps) - len(rows) + 1
    footer = [f"and {hidden} cheaper steps, which are in `steps`"] * (hidden > 0)
    return "\n".join([*summary(plan), *lines, *footer])
