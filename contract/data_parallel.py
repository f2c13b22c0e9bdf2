"""Lets XLA keep a batch cut across devices, where a custom call would gather it.

XLA cuts a custom call only along leading axes that all its buffers share. So the batch label is
split into as many pieces as there are devices, and the buffers that lack it are broadcast along
the pieces. A device that holds one piece then holds one copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from contract.kernels import launch
from contract.program import Buffer, Program

_repeat_p = Primitive("semiring_fold_in_pieces")
_repeat_p.multiple_results = True
_repeat_p.def_abstract_eval(
    lambda *_, program, count: [
        jax.core.ShapedArray((count, *program.buffers[i].shape), program.buffers[i].dtype)
        for i in program.results
    ]
)
mlir.register_lowering(
    _repeat_p, lambda ctx, *operands, program, count: launch.lower(ctx, operands, program, count)
)


def pieces(program: Program, devices: int) -> int:
    """Into how many pieces to split the program's parallel label: 1 to leave it whole."""
    label = program.parallel
    if label is None or devices == 1:
        return 1
    # Partial results can be added up afterwards only for a plain sum, as in a gradient.
    is_summed = any(label in fold.summed for fold in program.folds)
    if is_summed and not (len(program.folds) == 1 and program.folds[0].reducer.is_linear):
        return 1
    return math.gcd(program.sizes[label], devices) if _axes(program) else 1


def run(program: Program, arrays: Sequence[Any], count: int) -> list[Any]:
    label, axes = program.parallel, _axes(program)
    assert label is not None
    size = program.sizes[label] // count

    def with_axis(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
        return (*shape[:axis], *sizes, *shape[axis + 1 :])

    piece = replace(
        program,
        sizes=with_axis(program.sizes, label, size),
        buffers=tuple(
            Buffer(with_axis(shape, axes[i], size) if i in axes else shape, dtype)
            for i, (shape, dtype) in enumerate(program.buffers)
        ),
    )
    split = [
        jnp.moveaxis(x.reshape(with_axis(x.shape, axes[i], count, size)), axes[i], 0)
        if i in axes
        else jnp.broadcast_to(x, (count, *x.shape))
        for i, x in enumerate(arrays)
    ]

    def join(buffer: int, x: Any) -> Any:
        if buffer in axes:
            return jnp.moveaxis(x, 0, axes[buffer]).reshape(program.buffers[buffer].shape)
        return x.sum(0) if label in program.folds[0].summed else x[0]

    return list(map(join, program.results, _repeat_p.bind(*split, program=piece, count=count)))


def _axes(program: Program) -> dict[int, int]:
    """The parallel label's axis in each buffer that has it. Empty if it is packed out of reach."""
    axes = {}
    for fold in program.folds:
        for view in (*fold.inputs, *fold.outputs):
            if program.parallel in view.labels:
                axes[view.buffer] = axis = view.labels.index(program.parallel)
                if view.offset is not None and axis >= len(program.buffers[view.buffer].shape) - 1:
                    return {}
    return axes
