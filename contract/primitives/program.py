"""The primitive that runs a program, with its rules for batching, derivatives and lowering."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, mlir

from contract.backends import fallback
from contract.backends.choice import why_plain
from contract.backends.cpu import call
from contract.backends.cuda import folds
from contract.backends.pausing import collector_paused
from contract.backends.target import Kernels, Target
from contract.backends.xla.folds import run_plain
from contract.backends.xla.tiny import MOST_FOLDS
from contract.backends.xla.views import interpret
from contract.ir import derivatives
from contract.ir.program import Buffer, Fold, Labels, Program, ProgramBuilder
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.implicit import SingularTerms, implicit_sum
from contract.ir.reducers.tangents import Formula
from contract.ir.tape import INDEX, Tape
from contract.ir.tracing import has_forward_mode
from contract.primitives import data_parallel
from contract.primitives.rules import (
    define,
    lower_function,
    register_batching,
    standard_promotion,
    with_zeros,
)
from semiring.replay import vary_alike

_RECOMPUTED_TERMS = 1 << 15
"""A derivative runs a long program's folds of fewer terms again, or all of them if that is their
average. Passing what they wrote from call to call would cost more, at microseconds an array."""
_CONSTANT_ENTRIES = 1 << 14
"""XLA takes far less time over a constant of this size than over the loop that would fill it."""
_RECOMPUTED_DEPTH = 128
"""A product of this depth takes about as long as storing its results in fresh memory."""

fold_p = define(
    "semiring_fold",
    ("program", "target"),
    lambda *_, program, target: [program.buffers[i] for i in program.results],
)


def run(program: Program, arrays: Sequence[Any], target: Target) -> list[jax.Array]:
    """The program's results on these arguments."""
    return list(fold_p.bind(*vary_alike(arrays), program=program, target=target))


def run_fold(
    reducer: Reducer,
    inputs: Sequence[tuple[Any, Labels]],
    kept: Labels,
    summed: Labels,
    target: Target,
) -> list[jax.Array]:
    """The results of one fold of labelled arrays."""
    sizes = {label: size for x, labels in inputs for label, size in zip(labels, jnp.shape(x))}
    builder = ProgramBuilder([sizes.get(label, 1) for label in range(max(sizes, default=0) + 1)])
    views = [builder.array(labels, x.dtype) for x, labels in inputs]
    results = builder.fold(reducer, views, kept, summed)
    program = builder.finish(len(views), results, next(iter(kept), None))
    return run(program, [x for x, _ in inputs], target)


def _batch(
    arrays: Sequence[Any], axes: Sequence[int | None], *, program: Program, target: Target
) -> Any:
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    size = next(x.shape[0] for x, axis in zip(arrays, axes) if axis is not None)
    if not isinstance(size, int):
        raise TypeError(f"a contraction is mapped over {size} items, and a plan needs known sizes.")
    program, mapped = program.batched([axis is not None for axis in axes], size)
    if size == 0:
        results = [jnp.zeros(*program.buffers[i]) for i in program.results]
    else:
        results = run(program, arrays, target)
    return results, [0 if flag else None for flag in mapped]


@collector_paused()
@standard_promotion()
def _jvp(primals: Sequence[Any], given: Sequence[Any], *, program: Program, target: Target) -> Any:
    primals = [jnp.asarray(x) for x in primals]
    tangents = {i: t for i, t in enumerate(given) if type(t) is not ad.Zero}
    is_long = len(program.folds) > MOST_FOLDS and target.kernels is Kernels.ALL
    is_elementary = not is_long and program == program.alone(program.folds[0])
    is_whole = is_long or len(program.expanded().folds) > len(program.folds)
    slopes: Sequence[Any] = [None] * len(program.results)
    if not any(jnp.issubdtype(program.buffers[i].dtype, jnp.inexact) for i in program.results):
        results = run(program, primals, target)
    elif (is_whole or is_elementary) and derivatives.can_linearise(program, list(tangents)):
        chosen = target.for_long_programs if is_whole else target
        results, slopes = _by_reducers(program, chosen, primals, tangents, is_whole)
    elif is_elementary:
        results = run(program, primals, target)
        slopes = _without_rule(program, target, primals, tangents, results)
    else:
        one_by_one = functools.partial(_fold_by_fold, program, target)
        results, slopes = _through(one_by_one, primals, tangents)
    return results, with_zeros(results, slopes)


def _by_reducers(
    program: Program, target: Target, primals: list[Any], tangents: dict[int, Any], is_whole: bool
) -> tuple[list[Any], list[Any]]:
    """The results and their tangents by the reducers' own rules.

    A program that is long or has stages is taken whole: in one call for each, of which the gradient
    transposes the second. Others go fold by fold, so that each takes the quicker back end.
    """
    may_keep_terms = target.kernels is not Kernels.ALL
    linearised = derivatives.linearise(program, list(tangents), may_keep_terms=may_keep_terms)
    tape = linearised.tape
    counters = [_counter(tape, length, step, is_whole) for length, step in tape.counters]
    arrays = dict(zip(linearised.arguments, primals + counters))
    terms = sum([program.extent(fold.kept + fold.summed) for fold in program.folds])
    recomputes = is_whole and terms < _RECOMPUTED_TERMS * len(program.folds)

    def compute(wanted: Iterable[int | None]) -> None:
        if not (buffers := [i for i in dict.fromkeys(wanted) if i is not None and i not in arrays]):
            return
        part = derivatives.extract(tape, list(arrays), buffers, program.parallel)
        given = list(arrays.values())
        found = run(part, given, target) if is_whole else _fold_by_fold(part, target, given)
        arrays.update(zip(buffers, found))

    if recomputes:
        results = run(program, primals, target)
    else:
        compute([*program.results, *_saved(program, linearised)])
        results = [arrays[i] for i in program.results]
    arrays.update(zip(linearised.tangents, tangents.values()))
    compute(slopes := [tape.tangents.get(i) for i in program.results])
    return results, [None if i is None else arrays[i] for i in slopes]


def _without_rule(
    program: Program, target: Target, primals: list[Any], tangents: dict[int, Any], sums: list[Any]
) -> list[Any]:
    """The tangents of one fold whose reducer has no rule, from JAX's derivative of its loops.

    A smooth `add` has a rule in its `sums`, which serves unless the data has a singular term.
    """
    (fold,) = program.folds
    implicit = None
    if has_forward_mode(fold.reducer):
        implicit = implicit_sum(fold.reducer, tuple(tangents))

    def by_loops(tangents: dict[int, Any]) -> list[Any]:
        plainly = functools.partial(run_plain, program, differentiable=True)
        return _through(plainly, primals, tangents)[1]

    # Devices that share the work would all have to agree on whether a term is singular.
    is_cut = data_parallel.devices_of(primals) > 1
    if implicit is None or not fold.summed or is_cut or why_plain(program, target):
        return by_loops(tangents)

    def on_terms(reducer: Reducer, arrays: list[Any]) -> list[Any]:
        builder = ProgramBuilder(program.sizes, program.buffers)
        results = builder.fold(reducer, fold.inputs + fold.outputs, fold.kept, fold.summed)
        return run(builder.finish(len(arrays), results, program.parallel), arrays, target)

    (singular,) = on_terms(SingularTerms(implicit), jax.lax.stop_gradient(primals + sums))
    found = jax.lax.cond(
        singular.any(),
        # With the checkpoint, the other branch need not fill in what these loops would save.
        jax.checkpoint(lambda given: list(map(by_loops(given).__getitem__, implicit.parts))),
        lambda given: _through(functools.partial(on_terms, implicit), primals + sums, given)[1],
        tangents,
    )
    return list(map(dict(zip(implicit.parts, found)).get, range(len(sums))))


def _counter(tape: Tape, length: int, step: int, is_whole: bool) -> Any:
    """0, step, 2 * step and so on. For a whole program, XLA should have no loop to compile."""
    if not is_whole or length > _CONSTANT_ENTRIES:
        return jnp.arange(length, dtype=INDEX) * step
    # Without the spare entry, XLA would see a range and make a loop of it again.
    tape.buffers[tape.counters[length, step]] = Buffer((length + 1,), INDEX)
    return np.append(np.arange(length) * step, -1).astype(INDEX)


def _saved(program: Program, linearised: derivatives.Linearised) -> list[int]:
    """The buffers that the value's call passes on. The tangent's call computes the rest again."""
    tape, residuals = linearised.tape, linearised.residuals
    if len(program.folds) <= MOST_FOLDS:
        dropped = _cheaper_again(program, tape) if len(program.folds) > 1 else ()
        return [i for i in residuals if i not in dropped]
    needed, results, saved = set(residuals), set(program.results), []
    for fold in reversed(tape.folds):
        written = [view.buffer for view in fold.outputs if view.buffer in needed]
        # A result is passed on too, so its fold would write to an argument if it ran again.
        ends = any(view.buffer in results for view in fold.outputs)
        if ends or tape.extent(fold.kept + fold.summed) >= _RECOMPUTED_TERMS:
            saved += written
        elif written:
            needed.update([view.buffer for view in fold.inputs])
    return saved


def _cheaper_again(program: Program, tape: ProgramBuilder) -> set[int]:
    """The buffers that a derivative should compute again: large ones that shallow folds write."""
    ends = (*range(program.arity), *program.results)
    largest = max(math.prod(program.buffers[i].shape) for i in ends)
    return {
        view.buffer
        for fold in tape.folds
        if tape.extent(fold.kept) > largest and tape.extent(fold.summed) <= _RECOMPUTED_DEPTH
        for view in fold.outputs
    }


def _fold_by_fold(program: Program, target: Target, arrays: Sequence[Any]) -> list[Any]:
    def apply(fold: Fold, inputs: list[Any]) -> list[Any]:
        if isinstance(fold.reducer, Formula) and not fold.is_stencil:
            return [fold.reducer.evaluate(fold, inputs, program.sizes)]
        return run(program.alone(fold), inputs, target)

    return interpret(program, arrays, apply)


def _through(
    function: Callable[[list[Any]], Any], primals: list[Any], tangents: dict[int, Any]
) -> Any:
    """`jax.jvp` in only the arguments that have a tangent."""

    def partial(values: dict[int, Any]) -> Any:
        return function([values.get(i, x) for i, x in enumerate(primals)])

    return jax.jvp(partial, ({i: primals[i] for i in tangents},), (tangents,))


@collector_paused()
def _transpose(cotangents: Sequence[Any], *arrays: Any, program: Program, target: Target) -> Any:
    linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    given = {i: x for i, x in enumerate(cotangents) if type(x) is not ad.Zero}
    transposed, positions = derivatives.transpose(program, linear, list(given))
    fixed = [x for x in arrays if not ad.is_undefined_primal(x)]
    arguments = [*fixed, *given.values()]
    if not positions:
        results = []
    elif len(program.folds) == 1 and target.kernels is not Kernels.ALL:
        results = _fold_by_fold(transposed, target, arguments)  # Each takes the quicker back end.
    else:
        results = run(transposed, arguments, target)
    return list(map(dict(zip(positions, results)).get, range(len(arrays))))


def _lower_plain(ctx: Any, *operands: Any, program: Program, target: Target) -> Any:
    devices = data_parallel.free_devices(ctx)
    return lower_function(ctx, lambda *xs: data_parallel.run_plain(program, xs, devices), operands)


@collector_paused()
def lower_cpu(ctx: Any, *operands: Any, program: Program, target: Target) -> Any:
    # An exported program must run in a process that has none of this one's kernels.
    if ctx.module_context.lowering_parameters.for_export:
        return _lower_plain(ctx, *operands, program=program, target=target)
    devices = data_parallel.free_devices(ctx)
    if why_plain(program, target, "cpu"):
        if devices > 1:
            return _lower_plain(ctx, *operands, program=program, target=target)
        staged = program.expanded()
        return lower_function(ctx, lambda *xs: run_plain(staged, xs, pairs=True), operands)
    if (portions := data_parallel.portions(program, devices)) > 1:
        return lower_function(
            ctx, lambda *xs: data_parallel.run(program, target, xs, portions), operands
        )
    return call.lower(ctx, operands, call.for_program(program, target))[: len(program.results)]


def lower_cuda(ctx: Any, *operands: Any, program: Program, target: Target) -> Any:
    # An export must not depend on XLA's internals. And XLA can cut the plain lowering along any
    # label, where it would gather a custom call's operands.
    if ctx.module_context.lowering_parameters.for_export or data_parallel.free_devices(ctx) > 1:
        return _lower_plain(ctx, *operands, program=program, target=target)
    try:
        if why_plain(program, target, "cuda") is None:
            return lower_function(ctx, lambda *xs: folds.run(program.expanded(), xs), operands)
    except fallback.FallbackError:
        raise
    except Exception as error:
        fallback.announce(f"a GPU kernel cannot be made ({type(error).__name__}: {error})")
    return _lower_plain(ctx, *operands, program=program, target=target)


register_batching(fold_p, _batch)
ad.primitive_jvps[fold_p] = _jvp
ad.primitive_transposes[fold_p] = _transpose
mlir.register_lowering(fold_p, _lower_plain)
mlir.register_lowering(fold_p, lower_cpu, platform="cpu")
mlir.register_lowering(fold_p, lower_cuda, platform="cuda")
