"""The cost and the launch of a fold on the dense nest, which may try the pruned nest first."""

from __future__ import annotations

import functools
from dataclasses import replace

from contract.backends.cpu.host import THREADS
from contract.backends.cpu.packing import blocks
from contract.backends.cpu.packing.blocks import ProductAxes
from contract.backends.cpu.packing.lanes import lanes_within, lay_lanes
from contract.backends.cpu.products import dense
from contract.backends.cpu.products.costs import LEAST_LANES, STORE, Option, access, traits
from contract.backends.cpu.products.register_tile import RegisterTile
from contract.backends.cpu.products.rescan import can_rescan
from contract.backends.cpu.pruning.pruned import can_prune
from contract.backends.cpu.runtime.launch import Launch, Recipe
from contract.backends.llvm import axes
from contract.backends.llvm.roles import Role
from contract.backends.target import VectorUnit
from contract.ir.reducers.base import Reducer
from contract.ir.tracing import TracedReducer, traced

_PRUNED_DEPTH, _PRUNED_SIDE, _PRUNED_OUTPUTS = 192, 96, 60_000
"""With fewer terms, rows or columns, or outputs, summarising costs more than skipping saves."""
_DENSE_ROWS, _PRUNED_ROWS, _PRUNED_ROW_GRAIN = 768, 1280, 16
"""The most rows in a block, which is BLIS's MC, and what a pruned block's rows are rounded to."""
_RESCANNED_DEPTH, _RESCANNED_ROWS = 6, 8
"""With fewer terms for each lane of a vector, or fewer rows, an index in the micro-kernel is as
quick as a rescan. The `pruning` benchmark suite has cases near both limits."""
_RESCAN_CYCLES = 4
"""The cost of a rescan for each output."""
_COSTLY_PACKING = 16
"""Each block packs its operands again, so with more instructions than this there are few blocks."""
_BALANCED_SIDE = 320
"""A thread gets several blocks only if their side is this over the instructions of a term."""
_PRUNED_BYTES = 10240
"""The most bytes of states in a row of a pruned block. Each block summarises its operands again, so
larger is faster, but from 32 MB on glibc's `malloc` maps a block's memory afresh in every call."""


def option(
    reducer: Reducer, roles: tuple[Role, ...], shape: ProductAxes, unit: VectorUnit, may_prune: bool
) -> Option:
    batch, rows, columns, depth = map(axes.visits, shape)
    first, *fallback = _forms(reducer)
    design = _design(first, roles, shape, unit)
    tile = design.tile(first)

    def launch(tasks: int) -> Launch:
        is_large = min(rows, columns) >= _PRUNED_SIDE and rows * columns >= _PRUNED_OUTPUTS
        prunes = may_prune and is_large and depth >= _PRUNED_DEPTH and can_prune(first, roles)
        step, height = (_PRUNED_ROW_GRAIN, _PRUNED_ROWS) if prunes else (tile.rows, _DENSE_ROWS)
        widest = design.columns_in(first, _PRUNED_BYTES // len(first.identity))
        most = height, widest if prunes else design.slab(first)
        # With a thread for each block, equal blocks matter more than whole panels for pruning.
        in_panels = prunes and (batch > 1 or columns > THREADS * most[1])
        grain = step, design._replace(prunes=in_panels).grain(first)[1]
        tasks = min(tasks, THREADS) if prunes else tasks
        # Blocks that are too small spend more on packing than their number gains in balance.
        blocks_each = batch * rows * columns * tile.work**2 // (_BALANCED_SIDE**2 * THREADS)
        tasks = min(tasks, THREADS * max(batch, blocks_each))
        if tile.hoisted_work > _COSTLY_PACKING:
            tasks = min(tasks, THREADS * batch)
        recipes = [Recipe(dense.build, (first, design._replace(prunes=prunes)))]
        for each in fallback:
            also = prunes and can_prune(each, roles)
            rescans = design.rescans and _design(each, roles, shape, unit).rescans
            recipes.append(Recipe(dense.build, (each, dense.Design(roles, unit, also, rescans))))
        name = "pruned or " * prunes + "dense {}x{}".format(*tile.shape)
        name += " with a rescan" * design.rescans
        cut = blocks.cut(shape, grain, most, tasks, min(tasks, THREADS))
        return Launch(name, tuple(recipes), *cut)

    cycles = _cycles(roles, shape, tile, traits(reducer, unit)[3])
    return Option(batch * (cycles + design.rescans * _RESCAN_CYCLES * rows * columns), launch)


def _design(
    reducer: TracedReducer, roles: tuple[Role, ...], shape: ProductAxes, unit: VectorUnit
) -> dense.Design:
    """The design without pruning. It rescans where there are enough terms and rows for that."""
    _, rows, columns, depth = map(axes.visits, shape)

    def fitted(rescans: bool) -> dense.Design:
        design = dense.Design(roles, unit, rescans=rescans)
        return design._replace(unit=_fitted(unit, design.tile(reducer), columns))

    if reducer.indexed_term is not None and rows >= _RESCANNED_ROWS:
        tile = (design := fitted(True)).tile(reducer)
        if depth >= _RESCANNED_DEPTH * tile.lanes and can_rescan(reducer, roles, tile):
            return design
    return fitted(False)


@functools.lru_cache(maxsize=512)
def _forms(reducer: Reducer) -> list[TracedReducer]:
    """The reducer's forms, in the order in which a task tries them."""
    forms = reducer.narrowed, reducer.shortcut, reducer
    return [traced(form) for form in forms if form is not None]


def _fitted(unit: VectorUnit, tile: RegisterTile, columns: int) -> VectorUnit:
    """The unit, with no more lanes than the columns fill and no more vectors than they need."""
    lanes = lanes_within(max(columns, LEAST_LANES), tile.lanes)
    vectors = -(-columns // lanes)
    if lanes == tile.lanes and 2 * vectors > tile.vectors:
        return unit
    size = unit.vector_bytes * lanes // tile.lanes
    return replace(unit, vector_bytes=size, widest_tile=1 << (vectors - 1).bit_length())


def _cycles(roles: tuple[Role, ...], shape: ProductAxes, tile: RegisterTile, views: int) -> float:
    """The cost of one batch item: the micro-kernel, packing each side, and storing the results."""
    _, rows, columns, depth = map(axes.visits, shape)
    packed = min(tile.lanes, dense.PACKED_TERMS)
    strips, across_strip = -(-rows // tile.rows), -(-columns // tile.shape[1])
    height, vectors = strips * tile.rows, across_strip * tile.vectors
    by_term = lay_lanes(shape.summed, packed, views)[0]
    by_column = lay_lanes(shape.columns, tile.lanes, views)[0]
    left = [mode for mode, role in zip(by_term, roles) if role is Role.LEFT]
    right = [mode for mode, role in zip(by_column, roles) if role is Role.RIGHT]
    hoisting = 1 + tile.hoisted_work / 6
    cost = height * vectors * (depth * tile.work / 4 + 1) + 20 * strips + 50
    cost += height * -(-depth // packed) * (hoisting + 1.3 * access(left, packed))
    cost += vectors * (depth * (hoisting + 1.3 * access(right, tile.lanes)) + 10)
    return cost + rows * vectors * (3 + STORE * access(by_column[len(roles) :], tile.lanes))
