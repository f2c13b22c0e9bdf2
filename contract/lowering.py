"""Which back end runs the primitive on each platform, and what a plan says of that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from contract import data_parallel
from contract.kernels import host, launch
from contract.kernels.choice import choose
from contract.plain import run_plain
from contract.primitive import fold_p
from contract.program import Draft, Fold, Program


def why_plain(program: Program) -> str | None:
    """Why the program takes the plain lowering on the default device, or None."""
    platform = jax.default_backend()
    return launch.why_plain(program) if platform == "cpu" else f"there is no kernel for {platform}"


def kernel_name(program: Program, fold: Fold) -> str:
    """The nest that does most of a fold's work, and the vector unit."""
    draft = Draft(program.sizes, program.buffers)
    fold.reducer.expand(fold, draft)
    staged = draft.finish(program.arity, fold.outputs, program.backend)
    main = max(staged.folds, key=lambda stage: staged.extent(stage.kept + stage.summed))
    unit = host.unit_for(program.backend)
    form = "" if main.reducer == fold.reducer else f"{main.reducer.name}, "
    return f"{form}{choose(staged, main, unit).name} ({unit.name})"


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
