"""Why a contraction is refused: the cause, its figures, and only such advice as can work."""

from __future__ import annotations

from contract.execution.contraction import Contraction
from contract.execution.tiles import footprint
from contract.execution.tiles.limits import MEMORY_SHARE, Limit, device_memory
from contract.figures import humanize

REACH = 1000
"""The factor beyond the limit on work that patience, more devices or a longer search may cover."""


def of_result(nbytes: int) -> str:
    advice = ", or shard it" * (nbytes <= REACH * device_memory())
    return (
        f"the result takes {humanize(nbytes, 'B')}, and the device has "
        f"{humanize(device_memory(), 'B')}. Keep fewer labels{advice}."
    )


def of_work(contraction: Contraction, operations: int, most: int) -> str:
    cause = f"it takes {humanize(operations)} operations, and the limit is {humanize(most)}."
    if len(contraction.inputs) > 2:
        largest = max((step.kept for step in contraction.steps), key=contraction.extent)
        nbytes = humanize(footprint.of_arrays(contraction, largest), "B")
        cause += f" Its largest intermediate has {len(largest)} labels, and takes {nbytes}."
    return f"{cause} {_for_less_work(contraction, operations <= REACH * most)}"


def of_work_in_tiles(
    contraction: Contraction, job: str, operations: int, most: int, limit: Limit | None
) -> str:
    """`limit` is what forced the tiles, or None if they are the user's own."""
    cause = f"{job} takes {humanize(operations)} operations, and the limit is {humanize(most)}."
    if limit is None:
        return f"in the blocks of tile= {cause} Cut fewer labels."
    advice = (
        "Raise max_bytes."
        if limit.is_given
        else _for_less_work(contraction, operations <= REACH * most)
    )
    return f"in tiles that fit in {humanize(int(limit.bytes), 'B')} {cause} {advice}"


def of_memory(contraction: Contraction, job: str, needed: int, limit: Limit) -> str:
    cause = f"{job} needs {humanize(needed, 'B')} of temporaries in the smallest tiles found"
    if not limit.is_given and (needed > device_memory() or contraction.mapper):
        room, advice = humanize(int(limit.bytes), "B"), _for_less_work(contraction, False)
        return f"{cause}, and the limit is {room}, {MEMORY_SHARE:.0%} of the device's. {advice}"
    name = "max_bytes" if limit.is_given else "by default max_bytes"
    return f"{cause}, and {name} is {humanize(int(limit.bytes), 'B')}. Raise max_bytes."


def _for_less_work(contraction: Contraction, is_near: bool) -> str:
    if len(contraction.inputs) <= 2 or not contraction.algebra.commutes:
        return "Split the job over more devices or calls." if is_near else "Make the job smaller."
    if not contraction.is_searched:
        return 'That is in the order from optimize=. The default, "auto", may need far less.'
    if is_near:
        return (
            "A longer search may find a cheaper order: optimize=contract.order.MinFill(effort=10)."
        )
    fewer = "name fewer outer labels, " * bool(contraction.outer and contraction.outer.labels)
    return (
        "No other order or tile is likely to close that gap, since too many labels are linked. "
        f"To get an exact answer, {fewer}slice some labels out of the operands, or drop operands."
    )
