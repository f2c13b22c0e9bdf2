"""The options of a call as users write them, checked and frozen."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from contract.backends.target import Target, current_target
from contract.errors import PlanError
from contract.execution.tiles.limits import MAX_BLOCKS, Limit, Tile, blocks, uneven
from contract.planning.equation import Equation
from contract.planning.subscripts import Name

_MOST_UNEVEN = 6
"""How many of a user's extents may leave a remainder. Each doubles the compiled code."""


class Options(NamedTuple):
    """The user's choices, in a form that can be hashed and pickled."""

    optimize: Hashable
    limit: Limit | None
    tile: tuple[tuple[Name, int], ...]
    precision: Any
    target: Target

    @staticmethod
    def of(
        optimize: Any = "auto", max_bytes: Any = None, tile: Any = None, precision: Any = None
    ) -> Options:
        limit = None if max_bytes is None else Limit.of(max_bytes)
        cuts = () if tile is None else frozen_tile(tile)
        return Options(_frozen(optimize), limit, cuts, _frozen(precision), current_target())


def _frozen(value: Any) -> Hashable:
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return tuple(map(_frozen, value))
    return _frozen(value.tolist()) if hasattr(value, "tolist") else value


def frozen_labels(names: Any, argument: str) -> Hashable:
    """A list of labels as part of a cache's key, which `Equation.labels_of` takes."""
    if isinstance(names, str):
        return names
    try:
        hash(listed := tuple(np.ravel(names).tolist() if hasattr(names, "tolist") else names))
    except TypeError:
        raise TypeError(f"{argument} takes a list of labels, not {reprlib.repr(names)}.") from None
    return listed


def frozen_tile(tile: Any) -> tuple[tuple[Name, int], ...]:
    """`tile=` as part of a cache's key."""
    if not isinstance(tile, Mapping):
        raise PlanError(
            f'tile must map labels to extents, as in {{"i": 256}}, not {reprlib.repr(tile)}.'
        )
    for name, extent in tile.items():
        if isinstance(extent, bool) or not hasattr(extent, "__index__") or extent < 1:
            raise PlanError(
                f'the tile of label "{name}" must be an integer of at least 1, not {extent!r}.'
            )
    return tuple((name, operator.index(extent)) for name, extent in tile.items())


def numbered(tile: tuple[tuple[Name, int], ...], equation: Equation) -> Tile:
    """The user's tile keyed by label number, without the labels that it leaves whole."""
    labels = {name: label for label, name in enumerate(equation.names)} if tile else {}
    for name, _ in tile:
        if name not in labels:
            raise PlanError(
                f"tile names label {name!r}, which is in no operand. The labels are "
                f"{reprlib.repr(list(labels))}."
            )
    sizes = equation.sizes
    cut = {labels[name]: extent for name, extent in tile if extent < sizes[labels[name]]}
    if (count := uneven(sizes, cut)) > _MOST_UNEVEN:
        raise PlanError(
            f"{count} tiles do not divide their labels, and the limit is {_MOST_UNEVEN}, since "
            "each doubles the compiled code. Choose extents that divide."
        )
    if (count := blocks(sizes, cut)) > MAX_BLOCKS:
        raise PlanError(f"tile makes {count} blocks, and the limit is {MAX_BLOCKS}. Cut less.")
    return dict(sorted(cut.items()))
