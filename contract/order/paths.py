"""Paths in the linear format of NumPy and opt_einsum, checked and turned into steps and back.

In that format a step names positions in the list of values not yet used. They leave the list,
and their result goes on its end.
"""

import bisect
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from contract.errors import PlanError
from contract.order.network import Pair


def steps_from_path(path: Iterable[Any], count: int, source: str = "optimize") -> list[Pair]:
    """Check a path over `count` operands, and fold its steps into pairs from left to right.

    `source` tells an error's reader where the path came from.
    """
    entries = list(path)
    if entries and isinstance(entries[0], str) and entries[0] == "einsum_path":
        del entries[0]
    elif len(entries) == 2 and isinstance(entries[0], str) and isinstance(entries[1], int | float):
        raise PlanError(
            f"{source}: NumPy's form (method, memory limit) is not supported. Pass the method's "
            "name alone, and the limit as max_bytes=."
        )
    unused = list(range(count))
    earliest = list(range(count))
    steps: list[Pair] = []
    for number, entry in enumerate(entries):
        try:
            positions = _positions(entry, len(unused))
        except ValueError as cause:
            shown = reprlib.repr(entry)
            raise PlanError(f"{source}: step {number} of the path, {shown}, {cause}.") from None
        taken = [unused.pop(position) for position in sorted(positions, reverse=True)]
        result, *others = sorted(taken, key=earliest.__getitem__)
        for value in others:
            steps.append((result, value))
            earliest.append(earliest[result])
            result = len(earliest) - 1
        unused.append(result)
    if len(unused) > 1:
        end = f"ends after step {len(entries) - 1}" if entries else "has no steps"
        raise PlanError(
            f"{source}: the path {end}, which leaves {len(unused)} values of the {count} operands "
            "to contract. It must leave one."
        )
    return steps


def _positions(entry: Any, available: int) -> list[int]:
    try:
        if isinstance(entry, str | bytes | Mapping):
            raise TypeError
        items = list(entry)
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        positions = [operator.index(item) for item in items]
    except TypeError:
        raise ValueError("is not a tuple of integer positions, such as (0, 1)") from None
    if not positions:
        raise ValueError("is empty")
    seen = set()
    for position in positions:
        if not 0 <= position < available:
            raise ValueError(
                f"names position {position}, but the values left by then are at positions 0 to "
                f"{available - 1}"
            )
        if position in seen:
            raise ValueError(f"names position {position} twice")
        seen.add(position)
    return positions


def path_from_steps(steps: Iterable[Sequence[int]], count: int) -> list[tuple[int, ...]]:
    """The path of steps over `count` operands. A step on one value alone is left out of it."""
    unused = list(range(count))
    # A value stands in `unused` as the operand or the pair's result that it was reduced from.
    stand_ins = list(range(count))
    path: list[tuple[int, ...]] = []
    for value, step in enumerate(steps, count):
        if len(step) == 1:
            stand_ins.append(stand_ins[step[0]])
            continue
        low, high = sorted(bisect.bisect_left(unused, stand_ins[part]) for part in step)
        del unused[high], unused[low]
        unused.append(value)
        stand_ins.append(value)
        path.append((low, high))
    return path or [(0,)]
