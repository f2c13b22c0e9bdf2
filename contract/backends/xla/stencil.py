"""The plain lowering of a stencil: a fold whose views have coordinates.

Each term reads a shifted slice of each input, so no array has an entry for every term.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.backends.xla.sums import Aligned, broadcast, sum_terms, unsummed
from contract.backends.xla.views import arranged
from contract.ir.indices import Coordinates, digits
from contract.ir.program import Fold, Program, View
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.masked import Flagged, Masked
from semiring.elements import Parts
from semiring.replay import vary_alike


def run_stencil(
    program: Program, fold: Fold, reducer: Reducer, arrays: list[Any], differentiable: bool
) -> Parts:
    """The fold's outputs, from the arrays behind its inputs."""
    shape, depth = program.shape(fold.kept), program.extent(fold.summed)
    inputs = [_aligned(program, fold, *pair) for pair in zip(fold.inputs, arrays)]
    bounds = program.bounds(fold)

    def is_present(_: Any, index: Any) -> Any:
        values = _values(program, fold, index)
        places = ((x.index.at(values), x.size) for x in bounds)
        flags = [(at >= 0) & (at < size) for at, size in places]
        return functools.reduce(
            operator.and_, flags, (index < depth).reshape(-1, *[1] * len(shape))
        )

    if bounds or differentiable:
        inputs.append(Aligned(arrays[0], is_present))
        reducer = (Flagged if differentiable else Masked)(reducer)
    if differentiable:
        state = _in_chunks(reducer, inputs, shape, depth)
    else:
        state = sum_terms(reducer, inputs, shape, 0, depth, differentiable)
    results = reducer.finish(broadcast(state, 1, *shape), unsummed(inputs))
    return tuple(x[0] for x in broadcast(results, 1, *shape))


def _in_chunks(
    reducer: Reducer, inputs: list[Aligned], shape: tuple[int, ...], depth: int
) -> Parts:
    """The sum in checkpointed chunks, so that a derivative saves the root of `depth` states."""
    length = math.isqrt(depth - 1) + 1

    @jax.checkpoint
    def chunk(state: Parts, first: Any) -> tuple[Parts, None]:
        def shifted(x: Aligned) -> Aligned:
            read = x.read
            return Aligned(x.array, lambda array, at: read(array, at + first)) if read else x

        new = sum_terms(reducer, list(map(shifted, inputs)), shape, 0, length, True)
        return broadcast(reducer.merge(state, new, unsummed(inputs)), 1, *shape), None

    empty = broadcast(reducer.identity, 1, *shape)
    state = tuple(vary_alike([*empty, *(x.array for x in inputs)])[: len(empty)])
    return lax.scan(chunk, state, np.arange(0, depth, length, dtype=reducer.index_dtype))[0]


def _values(program: Program, fold: Fold, index: Any) -> dict[int, Any]:
    """Each label's value at the terms `index`, along the axes (terms, *kept labels)."""
    rank = len(fold.kept)
    values = digits(fold.summed, program.sizes, jnp.reshape(index, (-1, *[1] * rank)))
    for axis, label in enumerate(fold.kept, 1):
        shape = [program.sizes[label] if i == axis else 1 for i in range(rank + 1)]
        values[label] = lax.broadcasted_iota(index.dtype, shape, axis)
    return values


def _aligned(program: Program, fold: Fold, view: View, array: Any) -> Aligned:
    """An input, with the function that reads it. An absent entry reads as any number."""
    groups = [(), *((label,) for label in fold.kept)]
    if not view.coordinates and set(view.labels).isdisjoint(fold.summed):
        return Aligned(arranged(program, array, view.labels, groups))
    axes = view.axes if view.coordinates else view.coordinates_in(program.sizes)
    moving = [[k for k in x.index.labels if k in fold.kept] for x in axes]
    labels = tuple(label for own in moving for label in own)
    is_sliced = len(set(labels)) == len(labels) and all(
        len(own) < 2 and all(x.index.step(k) > 0 for k in own) for x, own in zip(axes, moving)
    )
    if not is_sliced:
        aligned = Aligned(array, functools.partial(_gathered, program, fold, axes))
    else:
        spans = [x.index.span(program.sizes) for x in axes]
        widths = [(max(-low, 0), max(high + 1 - x.size, 0)) for x, (low, high) in zip(axes, spans)]
        steps = [x.index.step(own[0]) if own else 1 for x, own in zip(axes, moving)]
        lengths = [(program.extent(own) - 1) * step + 1 for own, step in zip(moving, steps)]

        def one_term(padded: Any, index: Any) -> Any:
            corner = digits(fold.summed, program.sizes, index) | dict.fromkeys(labels, 0)
            starts = [x.index.at(corner) + low for x, (low, _) in zip(axes, widths)]
            x = lax.dynamic_slice(padded, [jnp.asarray(at, index.dtype) for at in starts], lengths)
            x = lax.slice(x, [0] * x.ndim, lengths, steps).reshape(program.shape(labels))
            return arranged(program, x, labels, groups[1:])

        def sliced(padded: Any, index: Any) -> Any:
            if len(index) == 1:
                return one_term(padded, index[0])[None]
            return jax.vmap(one_term, (None, 0))(padded, index)

        aligned = Aligned(jnp.pad(array, widths) if any(map(any, widths)) else array, sliced)
    if set(view.labels).isdisjoint(fold.summed):  # `merge` and `finish` may read it.
        return Aligned(aligned.at(np.zeros(1, np.int32)))
    return aligned


def _gathered(program: Program, fold: Fold, axes: Coordinates, array: Any, index: Any) -> Any:
    values = _values(program, fold, index)
    places = tuple(jnp.clip(x.index.at(values), 0, x.size - 1) for x in axes)
    read: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    batch = program.parallel
    own = [i for i, x in enumerate(axes) if batch in x.index.labels]
    is_whole = len(own) == 1 and axes[own[0]].whole_label(program.sizes) == batch
    if not is_whole or batch not in fold.kept or sum(bool(x.index.labels) for x in axes) < 2:
        return array.at[places].get(**read)
    # XLA can leave a batch cut across devices if it is sliced, but not if it is indexed.
    others = (place for i, place in enumerate(places) if i not in own)
    entries = jnp.moveaxis(array, own[0], 0).at[:, *others].get(**read)
    return entries.swapaxes(0, 2 + fold.kept.index(batch))[0]
