"""The plain lowering of a program, for any reducer on any platform.

A fold's inputs are laid out along common axes. Its outputs are taken in blocks where that lets a
gate skip work or bounds a derivative's memory, and each block is summed by loops or by a `dot`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.backends.xla import pairing, sums, tiny
from contract.backends.xla.argmax_scatter import by_argmax
from contract.backends.xla.stencil import run_stencil
from contract.backends.xla.strict import Strict
from contract.backends.xla.sums import Aligned, broadcast, dot_terms, sum_terms, unroll_for
from contract.backends.xla.views import arranged, interpret, own_index
from contract.ir.program import Fold, Labels, Program, View
from contract.ir.reducers.base import Reducer, argmax_labels, countable
from contract.ir.splitting import split_sums
from semiring.elements import Parts, rounded


def run_plain(
    program: Program,
    arrays: Sequence[Any],
    *,
    differentiable: bool = False,
    pairs: bool = False,
    is_cut: bool = False,
) -> list[Any]:
    """The program's results. If `differentiable`, its derivative holds no array of all terms.

    If `pairs`, it is for XLA on CPU, and may read two inputs from one array.
    If it `is_cut`, a summed label may lie across devices, so no sum is one `lax.reduce`: XLA would
    make an all-reduce of that, and has none for our operators.
    """
    program = split_sums(program, _count_pieces)
    return interpret(
        program, arrays, lambda fold, xs: _fold(program, fold, xs, differentiable, pairs, is_cut)
    )


def _count_pieces(program: Program, fold: Fold) -> int:
    """A sum is split only if it has more terms than an index can count."""
    if len(fold.summed) < 2 or argmax_labels(fold):
        return 1
    return program.extent(countable(program, fold.summed)[0])


def _fold(
    program: Program, fold: Fold, arrays: list[Any], differentiable: bool, pairs: bool, is_cut: bool
) -> list[Any]:
    if argmax_labels(fold):
        return [by_argmax(program, fold, arrays)]
    if not differentiable and not fold.reducer.reads_once:
        arrays = list(map(rounded, arrays))
    reducer = Strict(fold.reducer) if fold.reducer.repeats_terms else fold.reducer
    if fold.is_stencil:
        return list(run_stencil(program, fold, reducer, arrays, differentiable))
    if pairs and pairing.pays(program, fold):
        arrays = [*arrays[:-2], *pairing.through_words(*arrays[-2:])]
    # Labels that the same inputs have become one axis, which keeps the rank low.
    # XLA can leave a label cut across devices only if it is the first of its axis.
    by_holders: dict[tuple[bool, ...], Labels] = {}
    for label in sorted(fold.kept, key=lambda k: not (is_cut and k == program.parallel)):
        holders = tuple(label in view.labels for view in fold.inputs)
        by_holders[holders] = (*by_holders.get(holders, ()), label)
    groups = list(by_holders.values())
    inputs = [_align(program, fold, groups, *pair) for pair in zip(fold.inputs, arrays)]
    shape = tuple(program.extent(group) for group in groups)
    depth = program.extent(fold.summed)

    outputs = math.prod(shape)
    if fold.reducer.gate is not None:
        outputs = sums.BUSY_OUTPUTS
    elif differentiable:
        outputs = max(sums.SAVED_STATES, outputs) // -(-depth // unroll_for(fold.reducer))
    whole = [program.parallel in group for group in groups]
    if not (differentiable or is_cut) and tiny.goes_at_once(program, fold):
        results = _at_once(reducer, inputs, shape, depth)
    else:
        results = _in_blocks(reducer, inputs, shape, depth, outputs, whole, differentiable)
    order = [label for group in groups for label in group]
    axes = [order.index(label) for label in fold.kept]
    return [result.reshape(program.shape(order)).transpose(axes) for result in results]


def _align(program: Program, fold: Fold, groups: list[Labels], view: View, array: Any) -> Aligned:
    array = arranged(program, array, view.labels, (fold.summed, *groups))
    if len(array) in (1, program.extent(fold.summed)):
        return Aligned(array)
    return Aligned(array, lambda x, index: x[own_index(program, fold, view, index)])


def _at_once(reducer: Reducer, inputs: list[Aligned], shape: tuple[int, ...], depth: int) -> Parts:
    index = lax.broadcasted_iota(reducer.index_dtype, (depth, *shape), 0)
    entries = tuple(x.at(np.arange(depth)) for x in inputs)
    state = broadcast(reducer.at_once(entries, index), *shape)
    return reducer.finish(state, tuple(x[0] for x in entries))


def _in_blocks(
    reducer: Reducer,
    inputs: list[Aligned],
    shape: tuple[int, ...],
    depth: int,
    outputs: int,
    whole: list[bool],
    differentiable: bool,
) -> Parts:
    """Fold about `outputs` outputs at a time, cutting the longest axes that are not `whole`.

    A batch axis stays whole, since a loop along it would gather it from all devices.
    """
    lengths = [1 if flag else size for size, flag in zip(shape, whole)]
    if max(lengths, default=1) == 1 or outputs >= math.prod(shape):
        return _one_block(reducer, inputs, shape, depth, differentiable)
    axis = int(np.argmax(lengths))
    count = -(-shape[axis] // max(1, outputs * shape[axis] // math.prod(shape)))
    rows = -(-shape[axis] // count)

    def blocks(x: Any) -> Any:
        if x.shape[1 + axis] == 1:
            return None
        if spare := count * rows - shape[axis]:
            last = lax.slice_in_dim(x, shape[axis] - 1, None, axis=1 + axis)
            x = jnp.concatenate([x, last.repeat(spare, 1 + axis)], 1 + axis)
        x = x.reshape(*x.shape[: 1 + axis], count, rows, *x.shape[2 + axis :])
        return jnp.moveaxis(x, 1 + axis, 0)

    @jax.checkpoint
    def block(cut: list[Any]) -> Parts:
        own = [x if y is None else x._replace(array=y) for x, y in zip(inputs, cut)]
        smaller = (*shape[:axis], rows, *shape[axis + 1 :])
        return _in_blocks(reducer, own, smaller, depth, outputs, whole, differentiable)

    def join(x: Any) -> Any:
        x = jnp.moveaxis(x, 0, axis).reshape(*shape[:axis], count * rows, *shape[axis + 1 :])
        return lax.slice_in_dim(x, 0, shape[axis], axis=axis)

    return tuple(map(join, lax.map(block, [blocks(x.array) for x in inputs])))


def _one_block(
    reducer: Reducer,
    inputs: list[Aligned],
    shape: tuple[int, ...],
    depth: int,
    differentiable: bool,
) -> Parts:
    def state() -> Parts:
        entries = tuple(x.array for x in inputs)
        factors = None if any(x.read for x in inputs) else reducer.factors(entries)
        if factors is None or len(factors[0]) != len(factors[1]):
            parts = sum_terms(reducer, inputs, shape, 0, depth, differentiable)
        elif reducer.dots_in_runs and depth > reducer.run_length:
            own = list(map(Aligned, factors))
            parts = sum_terms(reducer, own, shape, 0, depth, differentiable, by_dots=True)
        else:
            parts = dot_terms(*(x[:, None] for x in factors))
        return broadcast(parts, 1, *shape)

    if reducer.gate is None:
        total = state()
    else:
        is_open = inputs[reducer.gate].array.any()
        total = lax.cond(is_open, state, lambda: broadcast(reducer.identity, 1, *shape))
    return tuple(x[0] for x in broadcast(reducer.finish(total, sums.unsummed(inputs)), 1, *shape))
