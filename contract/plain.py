"""The plain lowering: folds as blocked XLA loops, for any reducer on any platform.

No identity and no padding enters a sum, so the code is also safe to differentiate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract import tiny
from contract.dot import dot
from contract.gathering import by_pointers
from contract.interpreter import arranged, interpret, own_index
from contract.kernels.arithmetic import is_light
from contract.program import Fold, Labels, Program, View
from contract.reducers.base import Reducer, pointed_labels, traced
from semiring.elements import Parts, rounded

_UNROLL = 16
"""Terms per pass over the state."""
_BUSY = 1 << 16
"""A fold with fewer outputs than this keeps several partial sums of each, to fill the device."""
_MAX_LANES = 256
_BLOCK = 1 << 20
"""About how many partial sums a block of rows may leave for its derivative."""


def run_plain(
    program: Program, arrays: Sequence[Any], *, differentiable: bool = False
) -> list[Any]:
    """The program's results. If `differentiable`, its derivative holds no array of all terms."""
    return interpret(program, arrays, lambda fold, xs: _fold(program, fold, xs, differentiable))


def partial_sums(outputs: int, depth: int) -> int:
    """The most that a fold keeps of each output."""
    return max(1, min(_BUSY // outputs, depth // _UNROLL, _MAX_LANES))


def terms_held(outputs: int) -> int:
    """The most terms that the derivative of a fold holds at once."""
    return _UNROLL * max(_BLOCK, outputs)


def _unroll(reducer: Reducer) -> int:
    """XLA repeats a heavy term's work in each fusion that needs it, so those are not unrolled."""
    return _UNROLL if is_light(traced(reducer)) else 1


class _Input(NamedTuple):
    """An input as (summed, *groups of kept labels), with size 1 where it lacks those labels."""

    array: Any
    position: Callable[[Any], Any] | None
    """If it has only some of the summed labels: from a term's index to its own."""


def _fold(program: Program, fold: Fold, arrays: list[Any], differentiable: bool) -> list[Any]:
    if pointed_labels(fold):
        return [by_pointers(program, fold, arrays)]
    if not differentiable and not fold.reducer.reads_once:
        arrays = list(map(rounded, arrays))
    # Labels that the same inputs have become one axis, which keeps the rank low.
    by_holders: dict[tuple[bool, ...], Labels] = {}
    for label in fold.kept:
        holders = tuple(label in view.labels for view in fold.inputs)
        by_holders[holders] = (*by_holders.get(holders, ()), label)
    groups = list(by_holders.values())
    inputs = [_align(program, fold, groups, *pair) for pair in zip(fold.inputs, arrays)]
    shape = tuple(program.extent(group) for group in groups)
    depth = program.extent(fold.summed)

    if fold.reducer.gate is not None:
        rows = _BUSY
    elif differentiable:
        rows = max(_BLOCK, math.prod(shape)) // -(-depth // _unroll(fold.reducer))
    else:
        rows = math.prod(shape)
    whole = [program.parallel in group for group in groups]
    if not differentiable and tiny.goes_at_once(program, fold):
        results = _at_once(fold.reducer, inputs, shape, depth)
    else:
        results = _in_blocks(fold.reducer, inputs, shape, depth, rows, whole)
    order = [label for group in groups for label in group]
    axes = [order.index(label) for label in fold.kept]
    return [result.reshape(program.shape(order)).transpose(axes) for result in results]


def _align(program: Program, fold: Fold, groups: list[Labels], view: View, array: Any) -> _Input:
    array = arranged(program, array, view.labels, (fold.summed, *groups))
    if len(array) in (1, program.extent(fold.summed)):
        return _Input(array, None)
    return _Input(array, lambda index: own_index(program, fold, view, index))


def _at_once(reducer: Reducer, inputs: list[_Input], shape: tuple[int, ...], depth: int) -> Parts:
    index = lax.broadcasted_iota(reducer.index_dtype, (depth, *shape), 0)
    entries = tuple(
        x.array[x.position(np.arange(depth))] if x.position else x.array for x in inputs
    )
    state = tuple(jnp.broadcast_to(x, shape) for x in reducer.at_once(entries, index))
    return reducer.finish(state, tuple(x[0] for x in entries))


def _in_blocks(
    reducer: Reducer,
    inputs: list[_Input],
    shape: tuple[int, ...],
    depth: int,
    outputs: int,
    whole: list[bool],
) -> Parts:
    """Fold about `outputs` outputs at a time, cutting the longest axes but those kept `whole`.

    A loop along a batch that lies across devices would gather it.
    """
    lengths = [1 if flag else size for size, flag in zip(shape, whole)]
    if max(lengths, default=1) == 1 or outputs >= math.prod(shape):
        return _results(reducer, inputs, shape, depth)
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
        return _in_blocks(reducer, own, smaller, depth, outputs, whole)

    def join(x: Any) -> Any:
        x = jnp.moveaxis(x, 0, axis).reshape(*shape[:axis], count * rows, *shape[axis + 1 :])
        return lax.slice_in_dim(x, 0, shape[axis], axis=axis)

    return tuple(map(join, lax.map(block, [blocks(x.array) for x in inputs])))


def _results(reducer: Reducer, inputs: list[_Input], shape: tuple[int, ...], depth: int) -> Parts:
    shallow = tuple(x.array if x.array.shape[0] == 1 else None for x in inputs)

    def filled(parts: Parts) -> Parts:
        return tuple(jnp.broadcast_to(part, (1, *shape)) for part in parts)

    def state() -> Parts:
        return filled(_by_dot(reducer, inputs, shape) or _sum(reducer, inputs, shape, 0, depth))

    if reducer.gate is None:
        total = state()
    else:
        total = lax.cond(inputs[reducer.gate].array.any(), state, lambda: filled(reducer.identity))
    return tuple(part[0] for part in filled(reducer.finish(total, shallow)))


def _by_dot(reducer: Reducer, inputs: list[_Input], shape: tuple[int, ...]) -> Parts | None:
    factors = (
        None if any(x.position for x in inputs) else reducer.factors(tuple(x.array for x in inputs))
    )
    if factors is None or factors[0].shape[0] != factors[1].shape[0]:
        return None
    a, b = ([axis for axis, size in enumerate(x.shape) if size > 1] for x in factors)
    kept = sorted({*a, *b} - {0})
    total = dot(factors[0].squeeze(), a, factors[1].squeeze(), b, kept, lax.Precision.HIGHEST)
    return (total.reshape(1, *(size if 1 + i in kept else 1 for i, size in enumerate(shape))),)


def _sum(
    reducer: Reducer, inputs: list[_Input], shape: tuple[int, ...], start: int, stop: int
) -> Parts:
    """The state of the terms from `start` to `stop`, with a leading axis of 1."""
    count = stop - start
    lanes = 1 << partial_sums(math.prod(shape), count).bit_length() - 1
    shallow = tuple(x.array if x.array.shape[0] == 1 else None for x in inputs)
    absorb = jax.jit(reducer.absorb)  # traced once, however often it is unrolled

    def cut(first: int, *counts: int) -> Parts:
        """Indices, then the inputs that have every summed label, with leading axes `counts`."""
        last = first + math.prod(counts) * lanes
        index = jnp.arange(first, last, dtype=reducer.index_dtype)
        return index.reshape(*counts, lanes), *(
            None
            if x.position or x.array.shape[0] == 1
            else x.array[first:last].reshape(*counts, lanes, *x.array.shape[1:])
            for x in inputs
        )

    def arguments(terms: Parts) -> tuple[Parts, Any]:
        index, *whole = terms
        entries = tuple(
            x.array[x.position(index)] if x.position else x.array if y is None else y
            for x, y in zip(inputs, whole)
        )
        return entries, index.reshape(lanes, *[1] * len(shape))

    def filled(parts: Parts) -> Parts:
        return tuple(jnp.broadcast_to(part, (lanes, *shape)) for part in parts)

    def unrolled(state: Parts, terms: Parts) -> tuple[Parts, None]:
        for i in range(len(terms[0])):
            state = filled(
                absorb(state, *arguments(tuple(x if x is None else x[i] for x in terms)))
            )
        return state, None

    state = filled(reducer.term(*arguments(cut(start))))
    trips, spare = divmod(count // lanes - 1, _unroll(reducer))
    state, _ = unrolled(state, cut(start + lanes, spare))
    if trips:
        terms = cut(start + (1 + spare) * lanes, trips, _unroll(reducer))
        state, _ = lax.scan(jax.checkpoint(unrolled, prevent_cse=False), state, terms)
    while (half := len(state[0]) // 2) > 0:
        low, high = tuple(x[:half] for x in state), tuple(x[half:] for x in state)
        state = reducer.merge(low, high, shallow)
    if count % lanes:
        state = reducer.merge(
            state, _sum(reducer, inputs, shape, stop - count % lanes, stop), shallow
        )
    return state
