"""Chooses the loop nest that runs a fold. Each nest offers an `Option`, and the cheapest wins."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from contract.backends.cpu.host import THREADS, unit_for
from contract.backends.cpu.packing.blocks import ProductAxes
from contract.backends.cpu.packing.lanes import lanes_within
from contract.backends.cpu.products import (
    across,
    along,
    argmax_scatter,
    dense_option,
    stencil_option,
    stencil_scatter,
)
from contract.backends.cpu.products.costs import LEAST_LANES, Option, traits
from contract.backends.cpu.pruning import significant_option
from contract.backends.cpu.runtime.guard import guarded
from contract.backends.cpu.runtime.launch import Launch, Recipe
from contract.backends.llvm import axes
from contract.backends.llvm.axes import Axes, Axis
from contract.backends.llvm.roles import Role, role_of
from contract.backends.target import Target, VectorUnit
from contract.ir.program import Fold, Labels, Program, sides
from contract.ir.reducers.base import Reducer

_TASK_CYCLES = 40_000
"""Less work than this is not worth waking a thread for."""
_TASKS_PER_THREAD = 4
"""With a few tasks each, threads that start late or run slowly still finish together."""
_TINY = 512
"""With fewer terms than this, choosing would take longer than any nest."""
_MANY_BUFFERS, _SMALL = 64, 1 << 14
"""A program with this many buffers is a network. Its folds are too many to choose for, or to need
further kernels, up to this many terms. The `networks` benchmark set both."""
_DENSE_MARGIN = 1.15
"""In a network the dense nest must win by this factor, since each of its many variants takes a
tenth of a second to compile."""


def is_network(program: Program) -> bool:
    """All that a choice depends on, beside the target and the `likeness` of a dense fold."""
    return len(program.buffers) >= _MANY_BUFFERS


def choose(program: Program, fold: Fold, target: Target) -> Launch:
    conversions = fold.conversions
    # The pruned nest copies its operands as bytes, so it cannot convert them.
    launch = _cheapest(program, fold, unit_for(target), target.prunes and not conversions)
    if conversions:
        recipes = (
            Recipe(build, (replace(reducer, conversions=conversions), *rest))
            for build, (reducer, *rest) in launch.recipes
        )
        launch = launch._replace(recipes=tuple(recipes))
    return launch if fold.reducer.guard is None else guarded(launch, fold.reducer.guard)


def _cheapest(program: Program, fold: Fold, unit: VectorUnit, may_prune: bool) -> Launch:
    if fold.is_stencil:
        cycles, launch = stencil_scatter.option(program, fold) or stencil_option.option(
            program, fold, unit
        )
        return launch(_tasks(cycles))
    views = fold.inputs + fold.outputs
    strides: dict[int, list[int]] = defaultdict(lambda: [0] * len(views))
    for position, view in enumerate(views):
        for label, stride in zip(view.labels, view.strides):
            strides[label][position] = stride

    def axes_of(labels: Labels) -> Axes:
        return axes.merged([Axis(program.sizes[k], tuple(strides[k])) for k in labels[::-1]])

    if scatter := argmax_scatter.option(program, fold, axes_of):
        return scatter.launch(_tasks(scatter.cycles))
    if may_prune and (sparse := significant_option.launch(program, fold, axes_of)):
        return sparse
    kept, summed = axes_of(fold.kept), axes_of(fold.summed)
    least = _SMALL if is_network(program) else _TINY
    if program.extent(fold.kept + fold.summed) < least:
        return across.launch(fold.reducer, kept, summed, traits(fold.reducer, unit)[0], 1)
    options = _thin_options(fold.reducer, kept, summed, unit)
    worthwhile = min([x.cycles for x in options]) / (_DENSE_MARGIN if is_network(program) else 1)
    batch, rows, columns = sides(fold)
    for left, right in ((rows, columns), (columns, rows)) if rows else ():
        roles = tuple(role_of(view.labels, left, right) for view in fold.inputs)
        shape = ProductAxes(axes_of(batch), axes_of(left), axes_of(right), summed)
        # An input with neither rows nor columns is packed with the operand that it modifies.
        free = [set(view.labels).isdisjoint(left + right) for view in fold.inputs]
        deep = [not set(view.labels).isdisjoint(fold.summed) for view in fold.inputs]
        moved = tuple(Role.RIGHT if x and y else role for role, x, y in zip(roles, free, deep))
        for each in dict.fromkeys((roles, moved)):
            own = dense_option.option(fold.reducer, each, shape, unit, may_prune)
            if own.cycles < worthwhile:
                options.append(own)
    cycles, launch = min(options, key=lambda option: option.cycles)
    return launch(_tasks(cycles))


def _tasks(cycles: float) -> int:
    wanted = int(min(cycles / _TASK_CYCLES, _TASKS_PER_THREAD * THREADS))
    return 1 if THREADS == 1 else max(1, wanted - wanted % THREADS if wanted > THREADS else wanted)


def _thin_options(reducer: Reducer, kept: Axes, summed: Axes, unit: VectorUnit) -> list[Option]:
    """Lanes across the last outputs, fewer lanes, lanes in an input's order, or along the sum."""
    lanes = traits(reducer, unit)[0]
    options = [across.option(reducer, kept, summed, unit)]
    if kept and LEAST_LANES <= kept[0].extent < lanes:
        fewer = lanes_within(kept[0].extent, lanes)
        options.append(across.option(reducer, kept, summed, unit, fewer))
    for i, axis in enumerate(kept[1:], 1):
        if 1 in axis.strides and axis.extent >= lanes:
            options.append(across.option(reducer, (axis, *kept[:i], *kept[i + 1 :]), summed, unit))
    if summed and summed[0].extent >= lanes:
        options.append(along.option(reducer, kept, summed, unit))
    return options
