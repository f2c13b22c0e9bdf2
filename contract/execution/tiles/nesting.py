"""Where each cut label's loop lies, in a contraction that reduces outer labels last.

Blocks of an inner label must be added up before any outer step reads their sum. So those loops go
round groups of inner steps alone, inside the loop over the output labels and the outer ones.
"""

from __future__ import annotations

from typing import NamedTuple

from contract.execution.contraction import Contraction
from contract.execution.tiles.limits import Tile


class Group(NamedTuple):
    """A step that sums a cut inner label and all the steps below it, with their inner cuts."""

    positions: tuple[int, ...]
    tile: Tile


def nested(contraction: Contraction, tile: Tile) -> tuple[Tile, list[Group]]:
    """The cuts whose loop goes round all the steps, and the groups that take the other cuts."""
    steps, count, outer = contraction.steps, len(contraction.inputs), contraction.outer
    if outer is None or not tile or not any(contraction.is_outer(step.summed) for step in steps):
        return tile, []
    around = {k: n for k, n in tile.items() if k in outer.labels or k in contraction.output}
    groups, taken = [], set[int]()
    for root in reversed(range(len(steps))):
        if root in taken or not any(k in tile and k not in around for k in steps[root].summed):
            continue
        positions = [root]
        for position in positions:
            positions += [i - count for i in steps[position].sources if i >= count]
        taken.update(positions)
        cuts = {k: tile[k] for i in positions for k in steps[i].summed if k in tile}
        groups.append(Group(tuple(sorted(positions)), cuts))
    return around, groups


def step_tiles(contraction: Contraction, tile: Tile) -> list[Tile]:
    """For each step, the cuts whose loops go round it."""
    around, groups = nested(contraction, tile)
    own = {i: {**around, **group.tile} for group in groups for i in group.positions}
    return [own.get(i, around) for i in range(len(contraction.steps))]
