"""Which loop nest runs a fold, and in how many tasks. Costs are rough cycles on one core."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from contract.kernels import across, along, axes, blocks, dense, operations
from contract.kernels.arithmetic import lanes_for
from contract.kernels.axes import Axes, Axis
from contract.kernels.blocks import Matrices, Role
from contract.kernels.builder import Function
from contract.kernels.host import THREADS, Unit
from contract.kernels.memory import SCATTERED
from contract.program import Fold, Labels, Program, sides
from contract.reducers.base import Reducer, traced
from semiring.expression import walk

_TASK_CYCLES = 40_000
"""Less work than this is not worth waking a thread for."""
_TASKS_PER_THREAD = 4
_TINY = 512
"""With fewer terms than this, choosing would take longer than any nest."""


class Recipe(NamedTuple):
    """`build(*arguments)` generates a kernel. It knows nothing of shapes."""

    build: Callable[..., Function]
    arguments: tuple[Any, ...]


class Launch(NamedTuple):
    name: str
    recipes: tuple[Recipe, ...]
    tasks: int
    words: list[int]


@functools.lru_cache(maxsize=512)
def obstacle(reducer: Reducer) -> str | None:
    """Why no kernel can run this reducer, or None if one can."""
    return operations.unsupported(traced(reducer).expressions)


def choose(program: Program, fold: Fold, unit: Unit) -> Launch:
    strides = [program.strides(view) for view in (*fold.inputs, *fold.outputs)]

    def axes_of(labels: Labels) -> Axes:
        return axes.merged(
            Axis(program.sizes[label], tuple([each.get(label, 0) for each in strides]))
            for label in reversed(labels)
        )

    kept, summed = axes_of(fold.kept), axes_of(fold.summed)
    terms = axes.visits(kept) * axes.visits(summed)
    options = [_across(fold.reducer, kept, summed, unit)]
    if terms >= _TINY:
        options += _thin_alternatives(fold.reducer, kept, summed, unit)
        batch, rows, columns = sides(fold)
        for left, right in ((rows, columns), (columns, rows)) if rows else ():
            roles = tuple(_role(view.labels, left, right) for view in fold.inputs)
            shape = Matrices(axes_of(batch), axes_of(left), axes_of(right), summed)
            options.append(_dense(fold.reducer, roles, shape, unit))
    cycles, launch = min(options, key=lambda option: option[0])
    return launch(_tasks(cycles))


_Option = tuple[float, Callable[[int], Launch]]
"""A cost, and how to launch in a given number of tasks."""


def _tasks(cycles: float) -> int:
    wanted = int(min(cycles / _TASK_CYCLES, _TASKS_PER_THREAD * THREADS))
    return 1 if THREADS == 1 else max(1, wanted - wanted % THREADS if wanted > THREADS else wanted)


@functools.lru_cache(maxsize=512)
def _traits(reducer: Reducer, unit: Unit) -> tuple[int, int, float, int]:
    """Lanes, the thin nests' unrolling, cycles per vector of terms, and the number of views."""
    scalar = traced(reducer)
    cycles = operations.weight(walk(scalar.absorb)) / 3
    views = len(reducer.dtypes) + len(reducer.results)
    return lanes_for(scalar, unit), across.unroll_for(scalar), cycles, views


def _access(modes: list[int], lanes: int) -> float:
    return sum(0.8 * lanes if mode == SCATTERED else 0.5 for mode in modes)


def _across(reducer: Reducer, kept: Axes, summed: Axes, unit: Unit) -> _Option:
    lanes, unroll, cycles, views = _traits(reducer, unit)
    modes, _, rest = across.patterns(kept, lanes, views)
    arity, vectors = len(reducer.dtypes), max(unroll, axes.visits(rest))
    cost = axes.visits(summed) * (cycles + _access(modes[:arity], lanes))
    cost += 3 + 2 * _access(modes[arity:], lanes)

    def launch(tasks: int) -> Launch:
        words = across.describe(kept, summed, views, lanes, unroll, tasks)
        return Launch("thin, across outputs", (_recipe(across.build, reducer, lanes),), *words)

    return vectors * cost, launch


def _thin_alternatives(reducer: Reducer, kept: Axes, summed: Axes, unit: Unit) -> list[_Option]:
    """Lanes that follow an input's layout in place of the output's, or a summed axis."""
    lanes, _, cycles, views = _traits(reducer, unit)
    options = []
    for i, axis in enumerate(kept[1:], 1):
        if 1 in axis.strides and axis.extent >= lanes:
            options.append(_across(reducer, (axis, *kept[:i], *kept[i + 1 :]), summed, unit))
    if summed and summed[0].extent >= lanes:
        modes = across.patterns(summed[:1], lanes, views)[0][: len(reducer.dtypes)]
        run = -(-summed[0].extent // lanes) * (cycles + _access(modes, lanes)) + 10
        cost = axes.visits(summed[1:]) * run + 20 + 8 * cycles

        def launch(tasks: int) -> Launch:
            words = along.describe(kept, summed, views, lanes, tasks)
            return Launch("thin, along the sum", (_recipe(along.build, reducer, lanes),), *words)

        options.append((axes.visits(kept) * cost, launch))
    return options


def _role(labels: Labels, rows: Labels, columns: Labels) -> Role:
    if set(labels).isdisjoint(columns):
        return Role.LEFT
    return Role.RIGHT if set(labels).isdisjoint(rows) else Role.OWN


def _dense(reducer: Reducer, roles: tuple[Role, ...], shape: Matrices, unit: Unit) -> _Option:
    lanes, _, cycles, views = _traits(reducer, unit)
    batch, rows, columns, depth = map(axes.visits, shape)
    vectors = -(-columns // lanes)
    modes = across.patterns(shape.columns, lanes, views)[0]
    cost = (rows + 3) * (vectors + 0.5) * depth * cycles / 2 + depth * (rows + 3 * vectors + 6)
    cost += rows * vectors * (5 + 2 * _access(modes[len(roles) :], lanes)) + 100

    def launch(tasks: int) -> Launch:
        chain = [traced(each) for each in (reducer.shortcut, reducer) if each is not None]
        tile = dense.tile_for(chain[0], roles, unit)
        words = blocks.describe(shape, tile.shape, unit.vector_bytes // tile.lanes, tasks)
        recipes = tuple(Recipe(dense.build, (each, roles, unit)) for each in chain)
        return Launch("dense {}x{}".format(*tile.shape), recipes, *words)

    return batch * cost, launch


@functools.lru_cache(maxsize=512)
def _recipe(build: Callable[..., Function], reducer: Reducer, lanes: int) -> Recipe:
    return Recipe(build, (traced(reducer), lanes))
