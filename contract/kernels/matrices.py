"""The cost and the launch of a fold on the nests that pack matrices."""

from __future__ import annotations

from contract.kernels import across, axes, blocks, dense, pruned
from contract.kernels.blocks import Matrices, Role
from contract.kernels.costs import Launch, Option, Recipe, access, traits
from contract.kernels.host import THREADS, Unit
from contract.program import Labels
from contract.reducers.base import Reducer, traced

# Below these, copying and bounding a block costs more than skipping saves.
_PRUNED_DEPTH = 320
_PRUNED_SIDE = 128


def role_of(labels: Labels, rows: Labels, columns: Labels) -> Role:
    if set(labels).isdisjoint(columns):
        return Role.LEFT
    return Role.RIGHT if set(labels).isdisjoint(rows) else Role.OWN


def option(reducer: Reducer, roles: tuple[Role, ...], shape: Matrices, unit: Unit) -> Option:
    lanes, _, cycles, views = traits(reducer, unit)
    batch, rows, columns, depth = map(axes.visits, shape)
    vectors = -(-columns // lanes)
    modes = across.patterns(shape.columns, lanes, views)[0]
    cost = (rows + 3) * (vectors + 0.5) * depth * cycles / 2 + depth * (rows + 3 * vectors + 6)
    cost += rows * vectors * (5 + 2 * access(modes[len(roles) :], lanes)) + 100

    def launch(tasks: int) -> Launch:
        first, *fallback = (
            traced(each) for each in (reducer.shortcut, reducer) if each is not None
        )
        is_large = depth >= _PRUNED_DEPTH and min(rows, columns) >= _PRUNED_SIDE
        prunes = unit.prunes and is_large and pruned.can_prune(first, roles)
        tile = dense.tile_for(first, roles, unit)
        grain, itemsize = dense.grain(first, roles, unit, prunes), unit.vector_bytes // tile.lanes
        words = blocks.describe(
            shape, (tile.rows, grain[1]), itemsize, min(tasks, THREADS) if prunes else tasks
        )
        recipes = [Recipe(dense.build, (first, roles, unit, prunes))]
        recipes += [Recipe(dense.build, (each, roles, unit, False)) for each in fallback]
        name = "pruned or " * prunes + "dense {}x{}".format(*tile.shape)
        return Launch(name, tuple(recipes), *words)

    return batch * cost, launch
