"""Chooses a network's order again, together with the cuts that a memory limit forces on it.

The quickest order of the whole may repeat much work in blocks. So the search is run on a block,
with more and more of the labels cut, as in cotengra's slicing with reconfiguration.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from contract.execution.contraction import Contraction
from contract.execution.steps import make_steps
from contract.execution.tiles import footprint
from contract.execution.tiles.blocking.search import Search, costliest_cuts
from contract.execution.tiles.blocking.value import suits
from contract.order import MinFill, find_order

_ORDERS, _ORDERED_STEPS = 8, 8000
"""The most orders to try, and the most steps in them all, at some 60 microseconds each."""
_EFFORT = 4
"""A block's order runs once for each block, which repays this much more search."""
_TOLERATED = 3
"""Another order rounds differently, so one is sought only if the blocks take more than this many
times the time of the whole."""
_GOOD_ENOUGH = 1.5
"""The search for one stops at this many times."""


def for_limit(contraction: Contraction, limit: float, method: MinFill) -> Contraction:
    """The contraction in the order that is the quickest within `limit`, of those that are tried."""
    if not suits(contraction) or footprint.of_value(contraction, {}) <= limit:
        return contraction
    search = Search(contraction)
    found = search.best(limit)
    if not found or found[0].cost <= _TOLERATED * search.least_cost:
        return contraction
    for number in range(1, 1 + min(_ORDERS, _ORDERED_STEPS // len(contraction.steps))):
        if found[0].cost <= _GOOD_ENOUGH * search.least_cost:
            break
        block = contraction.resized(dict(costliest_cuts(found[0].blocking)[:number]))
        own = MinFill(_EFFORT * method.effort, method.seed + number)
        order = functools.partial(find_order, output=block.output, sizes=block.sizes, optimize=own)
        other = replace(
            contraction, steps=make_steps(block.inputs, block.output, contraction.sizes, order)
        )
        rival = Search(other).best(limit) if suits(other) else []
        if rival and rival[0].cost < found[0].cost:
            contraction, found = other, rival
    return contraction
