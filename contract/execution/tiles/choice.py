"""Which labels to cut, and how finely, for a job to fit in memory at the least extra work.

A greedy search halves one label at a time, guided by a quick model of memory and work. It then
undoes the cuts that later ones made needless. Its costs are rough estimates.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from contract.execution.contraction import Contraction
from contract.execution.tiles.limits import MAX_BLOCKS, MAX_UNROLLED, Tile, blocks, uneven
from contract.execution.tiles.loops import unrolled
from contract.ir.program import Labels

_STEP_COST, _BLOCK_COST = 300, 3000
"""The overheads of starting a step and of starting a block, in terms."""
_MOST_UNEVEN = 2
"""How many extents may leave a remainder. Each doubles the compiled code."""
_CANDIDATES = 256
"""How many labels, those of the largest arrays, are considered. It bounds the search's time."""
_HOPELESS_BITS = 200
"""No tile is sought for more than 2**this bytes, which no loop could get through."""
_MEASURED_STEPS = 100_000
"""About how many steps one search measures in all, at some 25 microseconds each."""
_UNROLLING = 0.1
"""What a cut that doubles the compiled code is charged, as a share of the time."""
_NORM = 1.5
"""Memory is modelled as this norm of the arrays' sizes: near the largest, yet aware of ties."""


class Choice(NamedTuple):
    tile: Tile
    bytes: int


def cost(contraction: Contraction, tile: Tile) -> int:
    """Roughly the time of all blocks, in terms."""
    block = contraction.resized(tile)
    each = sum(block.extent(labels) + _STEP_COST for labels in _visited(contraction))
    return blocks(contraction.sizes, tile) * (each + _BLOCK_COST)


def choose(
    contraction: Contraction,
    footprint: Callable[[Contraction, Tile], int],
    limit: float,
    given: Tile,
) -> Choice:
    """`given`, cut further until it fits. If nothing fits, the smallest that was tried."""
    best = choice = Choice(given, footprint(contraction, given))
    if choice.bytes <= max(limit, 0) or best.bytes.bit_length() > _HOPELESS_BITS:
        return choice
    model, tile = _Model(contraction), given
    turns = max(2, _MEASURED_STEPS // len(contraction.steps))
    while choice.bytes > max(limit, 0):
        # Measuring is slow, so cut by half of what is missing between two measurements.
        missing = math.log2(choice.bytes / max(limit, 1))
        # The last turns cut by all of it, and by a bit to spare.
        bits = missing + 1 if turns <= 2 else missing / 2 if missing > 2 else 0
        if not turns or (finer := model.cut(tile, bits)) == tile:
            return best
        tile, turns = finer, turns - 1
        choice = Choice(tile, footprint(contraction, tile))
        best = min(best, choice, key=lambda each: each.bytes)

    # An early cut may have been made needless by the later ones.
    for label in list(tile):
        while (
            turns and (coarser := _widened(contraction, choice.tile, label, given)) != choice.tile
        ):
            turns -= 1
            if (needed := footprint(contraction, coarser)) > limit:
                break
            choice = Choice(coarser, needed)
    return choice._replace(tile=dict(sorted(choice.tile.items())))


def _widened(contraction: Contraction, tile: Tile, label: int, given: Tile) -> Tile:
    """`tile` with the last cut of `label` undone."""
    size = contraction.sizes[label]
    extent = given.get(label, size)
    if tile.get(label, size) == extent:
        return tile
    while (finer := _halved(size, extent, may_be_uneven=size % tile[label] > 0)) > tile[label]:
        extent = finer
    return {k: n for k, n in {**tile, label: extent}.items() if n < contraction.sizes[k]}


def _halved(size: int, extent: int, *, may_be_uneven: bool) -> int:
    """About half of `extent`, and a divisor of `size` if there is one near."""
    half = -(-extent // 2)
    for count in range(-(-size // half), min(size, size // half + 64) + 1):
        if size % count == 0 and (size // count * 3 >= extent or not may_be_uneven):
            return size // count
    return half if may_be_uneven else 1


def _visited(contraction: Contraction) -> list[Labels]:
    """For each step, the labels of its terms and of what it reads and writes."""
    return [
        labels
        for step in contraction.steps
        for labels in (step.kept + step.summed, step.kept, *step.inputs)
    ]


class _Model:
    """Memory and work as sums over the arrays' log sizes, which can score all cuts at once."""

    def __init__(self, contraction: Contraction) -> None:
        self._contraction, self._sizes = contraction, contraction.sizes
        stored = map(contraction.stored_labels, range(len(contraction.inputs)))
        arrays = [tuple([k for k in labels if k is not None]) for labels in stored]
        arrays += [step.kept for step in contraction.steps]
        by_size = sorted(arrays, key=contraction.extent, reverse=True)
        every, costly = dict.fromkeys(k for own in by_size for k in own), contraction.costly_cuts
        self._labels = [label for label in every if label not in costly][:_CANDIDATES]
        column = {label: i for i, label in enumerate(self._labels)}

        def table(rows: list[Labels], power: float) -> tuple[np.ndarray, np.ndarray]:
            """The log sizes and the candidates of arrays. The last row is all that have none."""
            cut = [labels for labels in rows if not column.keys().isdisjoint(labels)]
            has = np.zeros((len(cut) + 1, len(column)))
            for row, labels in zip(has, cut):
                row[[column[k] for k in labels if k in column]] = 1
            others = [contraction.extent(x) for x in rows if column.keys().isdisjoint(x)]
            norm = sum([float(extent) ** power for extent in others]) ** (1 / power)
            logs = [math.log2(contraction.extent(labels)) for labels in cut]
            return np.array([*logs, math.log2(norm) if others else -math.inf]), has

        visited = _visited(contraction)
        self._memory, self._work = table(arrays, _NORM), table(visited, 1)
        self._fixed = _STEP_COST * len(visited) + _BLOCK_COST

    def cut(self, tile: Tile, bits: float) -> Tile:
        """Halve one label or more, until the large arrays have shrunk by `bits`."""
        start = None
        while True:
            extents = [tile.get(label, self._sizes[label]) for label in self._labels]
            gone = np.log2([self._sizes[k] / n for k, n in zip(self._labels, extents)])
            memory = np.exp2(_NORM * (self._memory[0] - self._memory[1] @ gone))
            level = math.log2(memory.sum()) / _NORM
            start = level if start is None else start
            if start - level > bits:
                return tile
            spare = uneven(self._sizes, tile) < _MOST_UNEVEN
            halves = [
                _halved(self._sizes[k], n, may_be_uneven=spare or self._sizes[k] % n > 0)
                for k, n in zip(self._labels, extents)
            ]
            for i, label in enumerate(self._labels):
                is_sliding = label in self._contraction.sliding
                if (
                    is_sliding
                    and unrolled(self._contraction, {**tile, label: halves[i]}) > MAX_UNROLLED
                ):
                    halves[i] = extents[i]
            ratio = np.divide(halves, extents)
            if not (ratio < 1).any():
                return tile
            work = np.exp2(self._work[0] - self._work[1] @ gone)
            shared = work @ self._work[1] / (work.sum() + self._fixed)
            slower = np.log(shared + (1 - shared) / ratio)
            share = memory @ self._memory[1] / memory.sum()
            smaller = -np.log(np.maximum(1 - share * (1 - ratio**_NORM), 1e-300))
            slower += _UNROLLING * np.isin(self._labels, list(self._contraction.sliding))
            # The score is the memory saved for the time added. Even a free cut is charged a little.
            score = np.where(ratio < 1, smaller / (slower - 0.02 * np.log(ratio) + 1e-9), -1)
            best = int(np.argmax(score))
            finer = {**tile, self._labels[best]: halves[best]}
            if blocks(self._sizes, finer) > MAX_BLOCKS:
                return tile
            tile = finer
