"""The cost and the launch of a fold on the nests that pack matrices."""

from __future__ import annotations

from contract.kernels import across, axes, blocks, dense
from contract.kernels.blocks import Matrices, Role
from contract.kernels.costs import Launch, Option, Recipe, access, traits
from contract.kernels.host import Unit
from contract.program import Labels
from contract.reducers.base import Reducer, traced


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
        chain = [traced(each) for each in (reducer.shortcut, reducer) if each is not None]
        tile = dense.tile_for(chain[0], roles, unit)
        words = blocks.describe(shape, tile.shape, unit.vector_bytes // tile.lanes, tasks)
        recipes = tuple(Recipe(dense.build, (each, roles, unit)) for each in chain)
        return Launch("dense {}x{}".format(*tile.shape), recipes, *words)

    return batch * cost, launch
