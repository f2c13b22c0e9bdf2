"""The entry point for lattices on CPU, which chooses a tiling and cuts a batch into tasks."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from contract.backends.cpu.host import THREADS, unit_for
from contract.backends.cpu.recurrences.lattice import kernel
from contract.backends.cpu.recurrences.lattice.memory import Design
from contract.backends.cpu.recurrences.lattice.stripes import Layout, Sizes, Tiling
from contract.backends.cpu.recurrences.lattice.transposes import TILE
from contract.backends.cpu.runtime.batches import call_of, has_kernels, items_per_task
from contract.backends.cpu.runtime.launch import Call, Launch, Recipe
from contract.backends.llvm.memory import CACHE_LINE
from contract.backends.llvm.operations import unsupported
from contract.backends.target import Target
from contract.ir.lattice.grid import Lattice, Shapes
from contract.ir.lattice.passes import passes_of
from contract.ir.program import Buffer
from contract.ir.tracing import weight
from semiring.expression import walk

_VECTORS = 3
"""This many vectors to a stripe hide a cell's latency. In the `lattices` suite more would spill."""
_LONG_CELL = 400
"""A cell of more instructions hides its own latency, and would be slow to compile three times."""
_LONGEST_STEP = 16
"""A front holds every anti-diagonal that a step spans, so longer steps take the plain lowering."""
_STRIPE_TIMES = 8
"""Setting up a stripe costs about as much as this many of its times."""
_CACHED_BYTES = 1 << 22
"""A group's memory slows its passes by a half once it is this much larger than a core's caches."""
_BYTE = np.dtype("uint8")


class _Plan(NamedTuple):
    tiling: Tiling
    sizes: Sizes

    @property
    def tasks(self) -> int:
        groups, share = self.sizes.groups, self.sizes.share
        return int(-(-groups // share) if share else groups * self.sizes.stages)


def scratch_bytes(lattice: Lattice, items: int, target: Target) -> int | None:
    """The memory of the groups that run at once, or None if no kernel can run the lattice."""
    plan = _plan(lattice, items, target) if target.platform == "cpu" else None
    return plan and int(min(plan.sizes.groups, THREADS) * plan.sizes.scratch)


def call_for(lattice: Lattice, shapes: Shapes, target: Target, is_seldom: bool) -> Call | None:
    """The call for arguments of these shapes. In it, each task has a flag for suspects."""
    cell, grid, traces_back, seed = lattice._replace(cell=lattice.cell.for_kernels)
    items, results = max(shape[0] for shape in shapes), lattice.results(shapes)
    if not (plan := _plan(lattice, items, target)):
        return None
    tiling, sizes = plan

    def layout(shape: tuple[int, ...]) -> Layout:
        item, (origin, row_stride, _) = math.prod(shape[1:]), grid.strides(shape)
        # A short row is done before a prefetch along it could arrive, so the next group's is taken.
        is_short = tiling.is_across and grid.width < 2 * TILE
        ahead = item * tiling.items if is_short else TILE
        return Layout(items // shape[0], item, origin, row_stride, math.prod(shape), ahead)

    gradients = [x.shape for x in results[len(cell.value) + 1 :] if seed is not None]
    layouts = map(layout, [(shapes[0][0], 1, 1), *shapes[1:], *gradients])
    by_cell = tuple(shape[2] > 1 for shape in shapes[1:])
    recipe = Recipe(kernel.build, (Design(cell, traces_back, seed, tiling, by_cell),))
    words = [*sizes, *(word for each in layouts for word in each)]
    results[len(cell.value)] = Buffer((plan.tasks,), np.dtype(bool))
    counters, memory = plan.tasks * CACHE_LINE, sizes.groups * sizes.scratch + CACHE_LINE
    results += [Buffer((1 if sizes.share else nbytes,), _BYTE) for nbytes in (counters, memory)]
    where = [len(shapes) + len(results) - 2, counters]
    reset = [] if sizes.share else [Launch("reset", (Recipe(kernel.build_reset, ()),), 1, where)]
    launch = Launch("lattice", (recipe,), plan.tasks, words)
    return call_of(launch, len(shapes), results, reset, is_seldom)


@functools.lru_cache(maxsize=256)
def _plan(lattice: Lattice, items: int, target: Target) -> _Plan | None:
    """The faster of the two tilings."""
    cell, grid, traces_back, seed = lattice._replace(cell=lattice.cell.for_kernels)
    passes = passes_of(cell, traces_back, seed)
    is_long = any(read.down + read.right > _LONGEST_STEP for read in cell.reads)
    if is_long or not has_kernels(target) or unsupported(passes.expressions):
        return None
    nodes = walk(passes.expressions)
    # Doubled states take two registers each, so that the weights still fill one.
    registers = 1 if cell == lattice.cell else 2
    lanes = registers * unit_for(target).vector_bytes // max(4, *(x.dtype.itemsize for x in nodes))
    enough = 1 if weight(nodes) > _LONG_CELL else -(-_VECTORS // registers)
    vectors = max(enough, *(x.down for x in cell.reads))

    def option(is_across: bool) -> tuple[float, _Plan]:
        tiling = Tiling(lanes, vectors, is_across)
        groups, stripes = -(-items // tiling.items), -(-grid.rows // tiling.rows)
        times = min(grid.columns, grid.width + tiling.rows) + tiling.rows
        stages = 2 * stripes if seed is not None else stripes + traces_back
        design = Design(cell, traces_back, seed, tiling, ())
        scratch = design.scratch(grid.columns, stripes, times)[-1]
        work = stripes * (times + _STRIPE_TIMES) * vectors * lanes
        share = items_per_task(groups, groups * work * weight(nodes) // 4)
        threads = min(-(-groups // share), THREADS)
        rounds: float = -(-groups // threads)
        # A stripe starts about two tiles behind the one above it, and further in a band.
        abreast = min(THREADS, stripes, grid.width // (2 * tiling.rows + 2 * TILE))
        if groups < THREADS and groups < abreast and not is_across:
            share, rounds = 0, groups / abreast
        sizes = Sizes(
            items, grid.rows, grid.columns, groups, stripes, times, share, stages, scratch
        )
        return rounds * work * (1 + min(scratch / _CACHED_BYTES, 1) / 2), _Plan(tiling, sizes)

    return min(map(option, [False, True] if items > 1 else [False]), key=lambda x: x[0])[1]
