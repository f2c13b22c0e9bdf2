"""Lets XLA keep a batch cut across devices, where a custom call would gather it.

XLA cuts a custom call only along leading axes that all its buffers share. So the batch is
split into as many *portions* as there are devices, and the buffers that lack it are broadcast along
the portions. A device that holds one portion then holds one copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from contract.backends.cpu import call
from contract.backends.cpu.runtime.launch import Call
from contract.backends.locking import once
from contract.backends.target import Target
from contract.backends.xla import folds
from contract.ir.program import Buffer, Fold, Program, View, row_major
from contract.ir.reducers.tangents import Addition
from semiring.elements import Parts

_repeat_p = Primitive("semiring_call_in_portions")
_repeat_p.multiple_results = True
_repeat_p.def_abstract_eval(
    lambda first, *_, ffi_target, words, results: [
        jax.core.ShapedArray((first.shape[0], *shape), dtype) for shape, dtype in results
    ]
)


def _lower(ctx: Any, *operands: Any, ffi_target: str, words: bytes, results: Any) -> list[Any]:
    _allow_cutting(ffi_target)
    own = Call(ffi_target, np.frombuffer(words, np.int64), results)
    return call.lower(ctx, operands, own, ctx.avals_in[0].shape[0])


# The call's own attributes only tell XLA how layouts spread. Without this it still gathers.
_allow_cutting = once(jax.ffi.register_ffi_target_as_batch_partitionable)
mlir.register_lowering(_repeat_p, _lower)


def free_devices(ctx: Any) -> int:
    """How many devices XLA may spread an operation over: those that no `shard_map` has taken."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return _count_free(axes.mesh, axes.manual_axes)
    return getattr(axes, "num_devices", 1)


def devices_of(arrays: Sequence[Any]) -> int:
    """As `free_devices`, as far as the types of traced arrays tell."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return max(_count_free(mesh, mesh.manual_axes) for mesh in meshes)


def _count_free(mesh: Any, manual_axes: Any) -> int:
    return math.prod(n for name, n in mesh.shape.items() if name not in manual_axes)


def call_on_portions(own: Call, arrays: Sequence[Any]) -> list[Any]:
    """The results of the call of one portion, on arrays that have a leading axis of portions."""
    words, results = own.words.tobytes(), tuple(own.results)
    return _repeat_p.bind(*arrays, ffi_target=own.ffi_target, words=words, results=results)


def split(x: Any, axis: int | None, count: int) -> Any:
    """`x` with a leading axis of portions, each of which has its share of `axis`, or all of `x`.

    An entry of `axis` that several portions need is repeated.
    """
    if axis is None:
        return jnp.broadcast_to(x, (count, *x.shape))
    size = x.shape[axis]
    copies = count // math.gcd(size, count)
    shape = _with_axis(x.shape, axis, count, size * copies // count)
    x = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), _with_axis(x.shape, axis, size, copies))
    return jnp.moveaxis(x.reshape(shape), axis, 0)


def joined(x: Any, axis: int | None, shape: tuple[int, ...]) -> Any:
    """The transpose of `split`: the array of this shape, in which repeated entries are added."""
    if axis is None:
        return x.sum(0, dtype=x.dtype)
    copies = len(x) * x.shape[axis + 1] // shape[axis]
    x = jnp.moveaxis(x, 0, axis)
    if copies == 1:
        return x.reshape(shape)
    return x.reshape(_with_axis(shape, axis, shape[axis], copies)).sum(axis + 1, dtype=x.dtype)


def map_portions(
    function: Callable[..., Parts], arguments: Sequence[Parts], axes: Sequence[int | None]
) -> Parts:
    """`function(*arguments)`, which XLA can leave cut along a batch that is not the first axis.

    `axes` gives the batch's axis in each argument that has it. The result is like the last one.
    """
    model, axis = arguments[-1], axes[-1]
    count = math.gcd(model[0].shape[axis], devices_of(jax.tree.leaves(arguments)))
    if count == 1:
        return function(*arguments)
    portions = (
        parts if own is None else tuple(split(x, own, count) for x in parts)
        for parts, own in zip(arguments, axes)
    )
    found = jax.vmap(function, [None if own is None else 0 for own in axes])(*portions)
    return tuple(joined(x, axis, model[0].shape) for x in found)


def _with_axis(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def portions(program: Program, devices: int) -> int:
    """Into how many portions to split the program's parallel label: 1 to leave it whole."""
    label = program.parallel
    if label is None or devices == 1:
        return 1
    is_divisible = _axes(program) and _partial_sums(program) is not None
    return math.gcd(program.sizes[label], devices) if is_divisible else 1


def _partial_sums(program: Program) -> set[int] | None:
    """The buffers of which each portion holds a share of the sum, as of a weight's gradient.

    It is None unless only linear folds make and read those, so that they can be added up last.
    """
    partial: set[int] = set()
    for fold in program.folds:
        flags = [view.buffer in partial for view in fold.inputs]
        if any(flags):
            is_shared = not any(
                program.parallel in view.labels for view in (*fold.inputs, *fold.outputs)
            )
            fixed = len(flags) - fold.reducer.linear_inputs
            is_linear = all(flags[fixed:]) and not any(flags[:fixed])
            if not (
                is_shared and (is_linear or (isinstance(fold.reducer, Addition) and all(flags)))
            ):
                return None
        elif program.parallel not in fold.summed:
            continue
        elif not fold.reducer.linear_inputs:
            return None
        partial.update(view.buffer for view in fold.outputs)
    return partial


def run(program: Program, target: Target, arrays: Sequence[Any], count: int) -> list[Any]:
    """The program's results, from kernels that run on `count` portions."""
    return _in_portions(
        program,
        arrays,
        count,
        lambda portion, xs: call_on_portions(call.for_program(portion, target), xs),
    )


def run_plain(program: Program, arrays: Sequence[Any], devices: int) -> list[Any]:
    """The plain lowering. XLA can cut that by itself, but for its loop over a summed batch."""
    count = portions(program, devices)
    if count == 1 or not _partial_sums(program):
        return folds.run_plain(program.expanded(), arrays, is_cut=devices > 1)

    def together(portion: Program, own: list[Any]) -> list[Any]:
        batched = portion.batched([True] * len(own), count)[0]
        return folds.run_plain(batched.expanded(), own, is_cut=True)

    return _in_portions(program, arrays, count, together)


def _in_portions(
    program: Program,
    arrays: Sequence[Any],
    count: int,
    on_portions: Callable[[Program, list[Any]], list[Any]],
) -> list[Any]:
    """`on_portions` runs the program of one portion on arrays with a leading axis of portions."""
    label, axes = program.parallel, _axes(program)
    assert label is not None
    size = program.sizes[label] // count

    def narrowed(view: View) -> View:
        if view.buffer not in axes:
            return view
        own = view.stride_of[label]

        def shortened(stride: int) -> int:
            return stride // count if stride > own else stride

        if not view.coordinates:
            return view._replace(strides=tuple(map(shortened, view.strides)))
        return view.through(
            tuple(
                x._replace(
                    size=size if label in x.index.labels else x.size, pitch=shortened(x.pitch)
                )
                for x in view.coordinates
            )
        )

    portion = replace(
        program,
        folds=tuple(
            Fold(reducer, tuple(map(narrowed, inputs)), tuple(map(narrowed, outputs)), summed)
            for reducer, inputs, outputs, summed in program.folds
        ),
        sizes=_with_axis(program.sizes, label, size),
        buffers=tuple(
            Buffer(_with_axis(shape, axes[i], size) if i in axes else shape, dtype)
            for i, (shape, dtype) in enumerate(program.buffers)
        ),
    )
    own = [split(x, axes.get(i), count) for i, x in enumerate(arrays)]
    partial = _partial_sums(program) or ()

    def join(buffer: int, x: Any) -> Any:
        if buffer in axes or buffer in partial:
            return joined(x, axes.get(buffer), program.buffers[buffer].shape)
        return x[0]

    return list(map(join, program.results, on_portions(portion, own)))


def _axes(program: Program) -> dict[int, int]:
    """The parallel label's axis in each buffer that has it. Empty unless it is a whole axis."""
    axes = {}
    for fold in program.folds:
        for view in (*fold.inputs, *fold.outputs):
            if program.parallel in view.labels:
                if (axis := _axis(program, view)) is None:
                    return {}
                axes[view.buffer] = axis
    return axes


def _axis(program: Program, view: View) -> int | None:
    """The axis of the view's buffer that the parallel label alone runs over, if there is one."""
    label, coordinates = program.parallel, view.coordinates_in(program.sizes)
    own, *others = (x for x in coordinates if label in x.index.labels)
    if others or own.whole_label(program.sizes) != label:
        return None
    # The view may divide the axes in front in its own way, as long as it covers them in order.
    leading = [x for x in coordinates[: coordinates.index(own) + 1] if x.pitch]
    sizes, shape = tuple(x.size for x in leading), program.buffers[view.buffer].shape
    is_dense = [x.pitch for x in leading] == [own.pitch * step for step in row_major(sizes)]
    if not is_dense or math.prod(sizes) * own.pitch != math.prod(shape):
        return None
    axes = list(zip(shape, row_major(shape)))
    return axes.index((own.size, own.pitch)) if (own.size, own.pitch) in axes else None
