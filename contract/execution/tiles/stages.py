"""A value in stages, so that a loop repeats only the steps that touch a large intermediate.

Steps that are joined by large intermediates form a group, with a tile of its own. A stage runs
the other steps below a group once, whole, and then the group in blocks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from contract.backends.choice import scratch_bytes
from contract.backends.pausing import collector_paused
from contract.backends.xla.memory import LOOP_BYTES
from contract.execution.contraction import Contraction
from contract.execution.sparse.contraction import SparseContraction
from contract.execution.step_builder import Operands, Packed, StepBuilder
from contract.execution.tiles import footprint, loops
from contract.execution.tiles.choice import choose, cost
from contract.execution.tiles.limits import Tile
from contract.ir.program import Labels, View
from semiring.elements import Parts

_SHARES = (1 / 4, 1 / 16, 1 / 32, 1 / 128, 1 / 256, 1 / 1024)
"""The thresholds that are tried for a large intermediate, as shares of the memory limit."""
_GROUPED_STEPS, _STAGED_STEPS = 30_000, 600_000
"""Bounds on the search in a long network: on its steps times the thresholds that are tried, and on
its steps times the groups under one threshold."""


class Stage(NamedTuple):
    """Some steps that run once, followed by a group of steps that runs in blocks."""

    before: tuple[int, ...]
    """The positions of the steps that run once."""
    positions: tuple[int, ...]
    """The positions of the group's steps."""
    sources: tuple[int, ...]
    """The values that the group reads."""
    group: Contraction
    tile: Tile
    bytes: int


@collector_paused()
def in_stages(contraction: Contraction, limit: float, given: Tile) -> list[Stage]:
    """The quickest stages that fit, or else the smallest."""
    count = len(contraction.steps)
    everything = tuple(range(count)), tuple(range(len(contraction.inputs)))

    def needs(own: Contraction, tile: Tile) -> int:
        return footprint.of_value(own, tile) + footprint.of_unpacking(own) * bool(tile)

    whole = Stage((), *everything, contraction, *choose(contraction, needs, limit, given))
    is_cut = bool(whole.tile) or whole.bytes > limit
    if given or not is_cut or contraction.uses_dot or isinstance(contraction, SparseContraction):
        return [whole]

    def rank(stages: list[Stage]) -> tuple[float, int]:
        looped = sum(cost(stage.group, stage.tile) for stage in stages)
        once = tuple(contraction.steps[i] for stage in stages for i in stage.before)
        peak = max(stage.bytes for stage in stages)
        return max(peak, limit), looped + cost(replace(contraction, steps=once), {})

    shares = _SHARES[: max(1, _GROUPED_STEPS // count)]
    groupings = dict.fromkeys(_groups(contraction, share * limit) for share in shares)
    few = (each for each in groupings if len(each) * count <= _STAGED_STEPS)
    return min([[whole], *(_stages(contraction, each, limit) for each in few)], key=rank)


def run_stages(
    contraction: Contraction, stages: Sequence[Stage], operands: Operands, captured: Parts
) -> Parts:
    if stages[0].group is contraction:
        return loops.value_in_blocks(contraction, stages[0].tile, operands, captured)
    count, parts = len(contraction.inputs), len(contraction.algebra.dtypes)
    is_packed = isinstance(operands, Packed)
    waiting: dict[int, Parts] = {}
    for stage in stages:
        known = {**waiting, **({} if is_packed else dict(enumerate(operands)))}
        wanted = [source for source in stage.sources if source not in known]
        if wanted:
            writer, views = _prelude(contraction, stage, list(waiting), wanted, operands)
            extra = tuple(x for value in waiting.values() for x in value)
            arrays = writer.run(views, captured + extra)
            known |= {v: tuple(arrays[i * parts : i * parts + parts]) for i, v in enumerate(wanted)}
        result = loops.value_in_blocks(
            stage.group, stage.tile, [known[v] for v in stage.sources], captured
        )
        waiting = _unused(contraction, stage, waiting) | {count + stage.positions[-1]: result}
    return result


def _labels(contraction: Contraction, value: int) -> Labels:
    count = len(contraction.inputs)
    return contraction.inputs[value] if value < count else contraction.steps[value - count].kept


def _unused(
    contraction: Contraction, stage: Stage, waiting: Mapping[int, Parts]
) -> dict[int, Parts]:
    used = {v for i in (*stage.before, *stage.positions) for v in contraction.steps[i].sources}
    return {v: parts for v, parts in waiting.items() if v not in used}


def _prelude(
    contraction: Contraction,
    stage: Stage,
    waiting: list[int],
    wanted: list[int],
    operands: Operands | None,
) -> tuple[StepBuilder, list[View]]:
    """The program that gives the `wanted` values, from the operands and earlier groups' results."""
    count = len(contraction.inputs)
    writer = StepBuilder(contraction, operands, extra=[_labels(contraction, v) for v in waiting])
    values = dict(enumerate(writer.values)) | dict(zip(waiting, writer.extra))
    for i in stage.before:
        step = contraction.steps[i]
        values[count + i] = writer.multiply([values[v] for v in step.sources], *step[2:])
    return writer, [
        view for v in wanted for view in (writer.copy(values[v]) if v < count else values[v])
    ]


def _groups(contraction: Contraction, large: float) -> tuple[tuple[int, ...], ...]:
    """The groups' steps, in the order in which they end. The last step is always in one."""
    count, steps = len(contraction.inputs), contraction.steps
    groups: dict[int, list[int]] = {}
    for position, step in enumerate(steps):
        joined = [
            v - count
            for v in step.sources
            if v >= count and footprint.of_arrays(contraction, steps[v - count].kept) > large
        ]
        if joined or position == len(steps) - 1:
            groups[position] = [*(i for j in joined for i in groups.pop(j, [j])), position]
    return tuple(tuple(sorted(group)) for group in groups.values())


def _stages(
    contraction: Contraction, groups: Sequence[tuple[int, ...]], limit: float
) -> list[Stage]:
    count, steps = len(contraction.inputs), contraction.steps
    stages: list[Stage] = []
    waiting: dict[int, Parts] = {}
    for positions in groups:
        (group, sources), made = contraction.excerpt(positions), count + positions[-1]
        before, pending = [], list(sources)
        while pending:
            if (v := pending.pop()) >= count and v not in waiting:
                before.append(v - count)
                pending += steps[v - count].sources
        stage = Stage(tuple(sorted(before)), positions, sources, group, {}, 0)
        copied = contraction.is_packable
        wanted = [v for v in sources if v not in waiting and (v >= count or copied)]
        whole = [*waiting, *wanted, *[made] * (positions != groups[-1])]
        held = footprint.of_arrays(contraction, *(_labels(contraction, v) for v in whole))
        held += footprint.POINTERS * len(sources) * len(contraction.algebra.dtypes)
        # XLA may set a loop's counters up before the steps that run once, and leaves small gaps.
        held += LOOP_BYTES * bool(wanted)
        writer, views = _prelude(contraction, stage, list(waiting), wanted, None)
        prelude = scratch_bytes(writer.program(views), contraction.target) if wanted else 0
        tile, looping = choose(group, footprint.of_value, limit - held, {})
        stages.append(stage._replace(tile=tile, bytes=held + max(prelude, looping)))
        waiting = _unused(contraction, stage, waiting) | {made: ()}
    return stages
