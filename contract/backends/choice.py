"""The choice between kernels and the plain lowering, and what follows from it for a plan."""

from __future__ import annotations

import functools

from contract.backends.cpu import call, host
from contract.backends.cpu.products.choice import choose
from contract.backends.cpu.runtime import loading
from contract.backends.cuda import folds, trial
from contract.backends.llvm.conversion import why_unreadable
from contract.backends.llvm.operations import obstacle
from contract.backends.target import Kernels, Target
from contract.backends.xla import memory, tiny
from contract.ir.program import Fold, Program, ProgramBuilder


def why_plain(program: Program, target: Target, platform: str | None = None) -> str | None:
    """Why the program takes the plain lowering, or None if it runs on kernels.

    A lowering rule gives its own `platform`, "cpu" or "cuda". The default is the target's.
    """
    if platform is None and target.platform != "cpu" and trial.cuda_device() is None:
        return f"there is no kernel for {target.platform}"
    if target.kernels is Kernels.NONE:
        return "it was asked for"
    if (platform or target.platform) != "cpu":
        staged, reasons = program.expanded(), []
        for fold in staged.folds:
            if not isinstance(kernel := folds.prepare(staged, fold), str):
                return trial.failure()
            reasons.append(kernel)
        return reasons[0]
    if reason := _obstacle(program):
        return reason
    if target.kernels is Kernels.WHERE_FASTER and (reason := tiny.why_quicker(program)):
        return reason
    return loading.failure()


@functools.lru_cache(maxsize=4)
def _obstacle(program: Program) -> str | None:
    obstacles = map(obstacle, dict.fromkeys(fold.reducer for fold in program.folds))
    return next(filter(None, [*obstacles, *map(why_unreadable, program.folds)]), None)


def scratch_bytes(program: Program, target: Target, *, by_dots: bool = False) -> int:
    """An upper bound on the program's temporary bytes. If `by_dots`, each fold is XLA's `dot`."""
    intermediates = call.scratch_bytes(program)
    if by_dots or why_plain(program, target):
        return memory.scratch_bytes(program.expanded(), intermediates, by_dots)
    return intermediates


def kernel_name(program: Program, fold: Fold, target: Target) -> str:
    """The name of the kernel that does most of a fold's work, and of what it runs on."""
    builder = ProgramBuilder(program.sizes, program.buffers)
    fold.reducer.expand(fold, builder)
    staged = builder.finish(program.arity, fold.outputs)
    main = max(staged.folds, key=lambda stage: staged.extent(stage.kept + stage.summed))
    form = "" if main.reducer == fold.reducer else f"{main.reducer.name}, "
    if target.platform == "cpu":
        return f"{form}{choose(staged, main, target).name} ({host.unit_for(target).name})"
    kernel = folds.prepare(staged, main)
    return form + (f"plain XLA ({kernel})" if isinstance(kernel, str) else f"{kernel.name} (cuda)")
