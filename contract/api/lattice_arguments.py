"""The arguments of `lattice`: its moves and ends as walks over numbered weights, and its grid."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from contract.algorithms.lattice.bands import Band
from contract.api.lengths import accept_lengths
from contract.api.structured import taken_apart
from contract.ir.lattice.walks import Link, Walks
from contract.operands.banded import Banded
from contract.operands.base import Structured, as_integers
from contract.operands.sparse import is_sparse
from semiring.definition import Semiring

Shape = tuple[int, ...]
Offsets = tuple[int, ...] | None
"""The diagonals of a banded weight, or None for a dense one."""

_MOST_DIAGONALS = 1 << 30
"""Rows and columns are counted in int32, with room for their sums."""

Ends = int | tuple[tuple[Any, int], ...] | None
"""The number of the weight in `start` or `final`, or pairs of a state and such a number."""


class Moves(NamedTuple):
    """What `moves`, `start` and `final` say, apart from the entries of their weights."""

    walks: Walks
    has_states: bool
    """True if any state is named."""
    offsets: tuple[Offsets, ...]
    names: tuple[str, ...]
    """For each weight, the argument in which it is first met."""

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Replace the intake's numbers for operands by the arguments that they came from."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if error.args and isinstance(error.args[0], str):
                text = re.sub(r"operand (\d+)", lambda x: self.names[int(x[1])], error.args[0])
                error.args = (text, *error.args[1:])
            raise


def parsed(moves: Any, start: Any, final: Any, ring: Semiring) -> tuple[Moves, list[Any]]:
    """The moves and ends, and what their distinct weights store."""
    if not isinstance(moves, Mapping) or not moves:
        found = "empty" if isinstance(moves, Mapping) else f"a {type(moves).__name__}"
        raise (ValueError if isinstance(moves, Mapping) else TypeError)(
            f"moves is {found}, but must be a dict from steps to weights, such as "
            "{(1, 0): cost, (0, 1): cost, (1, 1): cost}."
        )
    weights: dict[int, tuple[int, Any, str]] = {}

    def number(weight: Any, name: str) -> int:
        return weights.setdefault(id(weight), (len(weights), weight, name))[0]

    def numbered(given: Any, name: str) -> Any:
        if isinstance(given, Mapping):
            return tuple([(key, number(x, f"{name}[{key}]")) for key, x in given.items()])
        return None if given is None else number(given, name)

    numbers = numbered(moves, "moves"), numbered(start, "start"), numbered(final, "final")
    _, given, names = zip(*weights.values())
    offsets = tuple(map(_offsets, given, names))
    own = Moves(*_walks(*numbers, len(weights)), offsets, names)
    if offsets.count(None) == len(offsets):
        return own, list(given)
    with own.named_in_errors():
        return own, taken_apart(given, ring)[0]


def _offsets(weight: Any, name: str) -> Offsets:
    if isinstance(weight, tuple):  # The parts of an element must have one structure.
        weight = next((part for part in weight if isinstance(part, Structured)), None)
    if not isinstance(weight, Structured) and not is_sparse(weight):
        return None
    if not isinstance(weight, Banded):
        raise TypeError(
            f"{name} is a {type(weight).__name__}, but a weight is dense or banded. Make it "
            "dense, with the semiring's zero for its absent entries."
        )
    return weight.offsets


@functools.lru_cache(maxsize=256)
def _walks(
    moves: tuple[tuple[Any, int], ...], start: Ends, final: Ends, weights: int
) -> tuple[Walks, bool]:
    """The walks over so many numbered weights, and True if any state is named."""
    into = []
    for key, weight in moves:
        down, right, source, target = _move(key)
        into.append((target, Link(down, right, source, weight)))
    states = range(1 + max(max(target, link.source) for target, link in into))

    def by_state(ends: Ends, name: str, default: range) -> tuple[int | None, ...] | None:
        if ends is None:
            return None
        if isinstance(ends, int):
            return tuple(ends if state in default else None for state in states)
        own = {_state(state, name): weight for state, weight in ends}
        if not own or max(own) not in states:
            found = f"names state {max(own)}" if own else "is an empty dict"
            raise ValueError(f"{name} {found}, but the moves have the states 0 to {states[-1]}.")
        return tuple(map(own.get, states))

    links = tuple(tuple(link for target, link in into if target == state) for state in states)
    walks = Walks(
        links, by_state(start, "start", range(1)), by_state(final, "final", states), weights
    )
    return walks, tuple in (type(start), type(final)) or any(len(key) > 2 for key, _ in moves)


def _move(key: Any) -> tuple[int, ...]:
    if not isinstance(key, tuple) or len(key) not in (2, 4):
        raise ValueError(
            f"moves has the key {key!r}, but a key is (down, right) or "
            "(down, right, source, target)."
        )
    down, right, *states = as_integers(key, "a key of moves")
    if min(down, right) < 0:
        raise ValueError(f"moves has the negative step {key}. Walks go only down and right.")
    if not (down or right):
        raise ValueError(
            f"moves has the step {key}, which stays in its cell, so a walk could take it without "
            "end. Multiply its weight into the moves that enter the cell."
        )
    return down, right, *(_state(state, f"the key {key} of moves") for state in states or (0, 0))


def _state(state: Any, name: str) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(state) >= 0:
            return operator.index(state)
    raise ValueError(f"{name} names the state {state!r}, but states are integers from 0 up.")


def checked(
    moves: Moves, shapes: tuple[Shape, ...], lengths: Any, radius: int | None
) -> tuple[Shape, Band, Any]:
    """The shape of the batch, the band, and the lengths as an argument."""
    walks, _, offsets, names = moves
    *batch, rows, columns = _whole_shape(shapes, offsets, names)
    radius = radius and min(radius, rows + columns)
    slack = max(rows - columns, 0), max(columns - rows, 0)
    if lengths is not None:
        lengths, slack = _accept_both(lengths, rows, columns)
        try:
            batch = list(np.broadcast_shapes(tuple(batch), *map(np.shape, lengths)))
        except ValueError:
            raise ValueError(
                f"lengths has the shapes {np.shape(lengths[0])} and {np.shape(lengths[1])}, which "
                f"do not broadcast against the weights' batch axes, {tuple(batch)}."
            ) from None
    low, high = _diagonals(walks, offsets)
    diagonals = int(max(low, min(1 - rows, 0))), int(min(high, max(columns - 1, 0)))
    own = Band(rows, columns, radius, (0, 0) if radius is None else slack, diagonals)
    return tuple(batch), own, lengths


@functools.lru_cache(maxsize=256)
def _whole_shape(
    stored: tuple[Shape, ...], offsets: tuple[Offsets, ...], names: tuple[str, ...]
) -> Shape:
    """The shape against which all weights broadcast."""
    shapes = [x if own is None else (*x[:-2], x[-1], x[-1]) for x, own in zip(stored, offsets)]
    listed = ", ".join(f"{name} has shape {shape}" for name, shape in zip(names, shapes))
    try:
        whole = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"the weights do not broadcast to one grid: {listed}.") from None
    if len(whole) < 2:
        raise ValueError(
            f"the weights give no grid: {listed}. At least one needs the axes [..., M, N]. "
            "Broadcast a scalar to [M, 1] and another to [1, N]."
        )
    if any(own is not None and x[-2:] != whole[-2:] for x, own in zip(shapes, offsets)):
        raise ValueError(f"a banded weight must be as large as the grid, but {listed}.")
    if sum(whole[-2:]) > _MOST_DIAGONALS:
        raise ValueError(f"the grid of {whole[-2:]} has over {_MOST_DIAGONALS} rows and columns.")
    return whole


def radius_of(band: Any) -> int | None:
    if band is None:
        return None
    if isinstance(band, bool | float | np.floating) or np.iterable(band):
        raise TypeError(f"band must be one integer, its radius in cells, not {band!r}.")
    (radius,) = as_integers(band, "band")
    if radius < 0:
        raise ValueError(f"band is {radius}, but must be 0 or more. For no band, pass None.")
    return radius


def _accept_both(lengths: Any, rows: int, columns: int) -> tuple[Any, tuple[int, int]]:
    """The pair as an argument, and a `Band`'s slack, rounded up so that it seldom varies."""
    is_pair = isinstance(lengths, tuple | list) and len(lengths) == 2
    if not is_pair or any(counts is None for counts in lengths):
        raise TypeError("lengths must be a pair (rows, columns), each with a count for each item.")
    tall, heights = accept_lengths(lengths[0], rows, "lengths[0]", "rows")
    wide, widths = accept_lengths(lengths[1], columns, "lengths[1]", "columns")
    slack = max(rows, columns)
    if heights is not None and widths is not None:
        with contextlib.suppress(ValueError):  # The caller reports shapes that do not broadcast.
            most = int(abs(heights.astype(int) - widths.astype(int)).max(initial=0))
            slack = 1 << most.bit_length()
    return (tall, wide), (slack, slack)


def _diagonals(walks: Walks, offsets: tuple[Offsets, ...]) -> tuple[float, float]:
    """The least and the greatest diagonal of a cell that some weight enters, or of the first."""
    entering = {link.weight for links in walks.moves for link in links} | set(walks.starts or ())
    found = [0]
    for own in (offsets[weight] for weight in entering if weight is not None):
        if own is None:
            return -math.inf, math.inf
        found += own
    return min(found), max(found)
