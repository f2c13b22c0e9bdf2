"""From the `optimize=` argument to pairwise steps."""

import functools
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from contract.errors import PlanError
from contract.order.exact import cheapest_steps
from contract.order.external import Optimizer, external_steps
from contract.order.network import Labels, Network, Pair, left_to_right
from contract.order.paths import steps_from_path
from contract.order.search import MinFill
from contract.order.stages import inner_first

Optimize = str | bool | Optimizer | Sequence[Any] | None
_MOST_WITH_DENSITIES = 12
"""The exact search, which alone knows of densities, takes a tenth of a second for these many."""


def find_order(
    inputs: Sequence[Labels],
    output: Labels,
    sizes: Sequence[int],
    optimize: Optimize = "auto",
    outer: Collection[int] = (),
    densities: Sequence[float] = (),
) -> tuple[Pair, ...]:
    """Choose the pairwise steps of a contraction whose labels index `sizes`.

    The n operands are values 0..n-1, and step s makes value n+s. Within a step, the value that
    holds the earliest operand comes first.

    `optimize` is one of:

    - "auto" or True: the deterministic search of `MinFill`.
    - False or None: no search, so left to right.
    - The name of one of opt_einsum's methods, or an optimiser from opt_einsum or cotengra.
    - A path as `numpy.einsum_path` or `opt_einsum.contract_path` gives it.

    The `outer` labels are reduced last: each waits for a value that holds no other summed label.
    Any order is right under that rule, so a path is followed as given. A search is run on each
    group of operands that the other summed labels connect, and then on the groups' results.

    `densities` gives the share of each operand's entries that it stores, if any is sparse. "auto"
    takes that into account for up to 12 operands.

    Raises `PlanError` for anything else, for a faulty path, and for an exhaustive search on too
    many operands.

    >>> find_order([(0, 1), (1, 2), (2,)], (0,), [100, 100, 100])
    ((1, 2), (0, 3))
    """
    if isinstance(optimize, bool | np.bool_):
        optimize = "auto" if optimize else None
    if isinstance(optimize, str) and optimize.lower() == "auto":
        optimize = MinFill()

    if optimize is None:
        steps = left_to_right(len(inputs))
    elif isinstance(optimize, MinFill) and 2 < len(densities) <= _MOST_WITH_DENSITIES and not outer:
        steps = cheapest_steps(Network.of(inputs, output, sizes), densities)
    elif isinstance(optimize, str) or callable(optimize):
        search = functools.partial(_searched, optimize, sizes)
        steps = inner_first(inputs, output, outer, search) if outer else search(inputs, output)
    elif isinstance(optimize, list | tuple):
        steps = steps_from_path(optimize, len(inputs))
    else:
        raise PlanError(
            f'optimize={reprlib.repr(optimize)} is not understood. Pass a name such as "auto", '
            "True or False, an optimiser, or a path such as [(0, 1), (0, 1)]."
        )
    return _earliest_first(steps)


def _searched(
    optimize: str | Optimizer, sizes: Sequence[int], inputs: Sequence[Labels], output: Labels
) -> list[Pair]:
    if not isinstance(optimize, MinFill):
        return external_steps(inputs, output, sizes, optimize)
    if len(inputs) <= 2:
        return left_to_right(len(inputs))
    return optimize.steps(Network.of(inputs, output, sizes))


def _earliest_first(steps: Sequence[Pair]) -> tuple[Pair, ...]:
    """Within each step, put first the value that holds the earliest operand."""
    earliest = list(range(len(steps) + 1))
    oriented = []
    for first, second in steps:
        if earliest[second] < earliest[first]:
            first, second = second, first
        oriented.append((first, second))
        earliest.append(earliest[first])
    return tuple(oriented)
