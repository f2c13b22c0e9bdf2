"""The one JAX primitive, which runs a program, with its shape, batching and lowering rules.

Its derivative rules are in `derivatives`, since they build programs of their own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from contract import data_parallel
from contract.kernels import launch
from contract.plain import run_plain
from contract.program import Program

fold_p = Primitive("semiring_fold")
fold_p.multiple_results = True


def run(program: Program, arrays: Sequence[Any]) -> list[jax.Array]:
    """The program's results on these arguments."""
    return list(fold_p.bind(*vary_alike(arrays), program=program))


def vary_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, make each array vary over every mesh axis that any of them varies over."""
    varying = [jax.typeof(x).mat.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if own == union else jax.lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(arrays, varying)
    ]


@fold_p.def_impl
def _eagerly(*arrays: Any, program: Program) -> Any:
    with jax.disable_jit(False):
        return _jitted(program, *arrays)


@functools.partial(jax.jit, static_argnums=0)
def _jitted(program: Program, *arrays: Any) -> Any:
    return fold_p.bind(*arrays, program=program)


@fold_p.def_abstract_eval
def _shapes(*avals: Any, program: Program) -> list[Any]:
    model = max(avals, key=lambda aval: not aval.sharding.mesh.empty)
    sharding = model.sharding.update(spec=PartitionSpec())
    return [
        jax.core.ShapedArray(*program.buffers[i], sharding=sharding, manual_axis_type=model.mat)
        for i in program.results
    ]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, program: Program) -> Any:
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    size = next(len(x) for x, axis in zip(arrays, axes) if axis is not None)
    program, mapped = program.batched([axis is not None for axis in axes], size)
    if size == 0:
        results = [jnp.zeros(*program.buffers[i]) for i in program.results]
    else:
        results = run(program, arrays)
    return results, [0 if flag else None for flag in mapped]


batching.primitive_batchers[fold_p] = _batch


def lower_function(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Lower a JAX function of the operands. At this depth their mesh types mean nothing."""
    avals_in, avals_out = (
        [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return mlir.lower_fun(function)(
            ctx.replace(avals_in=avals_in, avals_out=avals_out), *operands
        )


def _lower_plain(ctx: Any, *operands: Any, program: Program) -> Any:
    return lower_function(ctx, lambda *arrays: run_plain(program.expanded(), arrays), operands)


def _lower_cpu(ctx: Any, *operands: Any, program: Program) -> Any:
    # An exported program must run in a process that has none of this one's kernels.
    if ctx.module_context.lowering_parameters.for_export or launch.why_plain(program):
        return _lower_plain(ctx, *operands, program=program)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if (pieces := data_parallel.pieces(program, devices)) > 1:
        return lower_function(ctx, lambda *xs: data_parallel.run(program, xs, pieces), operands)
    return launch.lower(ctx, operands, program, None)


mlir.register_lowering(fold_p, _lower_plain)
mlir.register_lowering(fold_p, _lower_cpu, platform="cpu")
