"""Jobs: the functions that compute a call's results from its schedule, inside `jit`.

A job is called as `job(schedule, runner, operands, captured, *arguments)`. The runner carries out
the steps. It is the schedule's `TiledContraction`, or on a mesh a `ShardedContraction`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.api.executor import execute
from contract.api.explicit_axes import with_auto_axes
from contract.api.intake import Accepted, accept
from contract.backends.target import Target, current_target
from contract.execution.operations import Operations
from contract.execution.step_builder import Operands, Packed
from contract.execution.sweeps.decode import only_index, ranks
from contract.execution.sweeps.sample import has_draws
from contract.execution.sweeps.traceback import check_labels
from contract.ir.program import Labels
from contract.planning.schedule import Schedule
from contract.planning.signature import Signature
from contract.primitives import concatenate, data_parallel
from semiring.algebra import Algebra, specialise
from semiring.builtins import LOG
from semiring.counts import log_counting
from semiring.definition import Semiring
from semiring.elements import Parts

Job = Callable[..., Any]


class Sharded(enum.Enum):
    """How a job's results are cut over Explicit mesh axes."""

    LIKE_OUTPUT = enum.auto()
    LIKE_OPERANDS = enum.auto()
    NOT = enum.auto()


def run_job(
    job: Job,
    schedule: Schedule,
    accepted: Accepted,
    *arguments: Any,
    sharded: Sharded = Sharded.LIKE_OUTPUT,
    then: tuple[Any, ...] = (),
) -> Any:
    """Run a job. `then` is as for `execute`."""
    static, arguments = (job, schedule, sharded), (*arguments, accepted.patterns, accepted.evidence)
    packs, joins = schedule.packs, job is value_job and schedule.packs_tangents
    return execute(
        _on_one_device, static, accepted, *arguments, packs=packs, joins=joins, then=then
    )


def _on_one_device(job: Job, schedule: Schedule, sharded: Sharded, *args: Any) -> Any:
    def body(given: Any, *arguments: Any) -> Any:
        *rest, patterns, evidence = arguments
        operands = schedule.operands(given, for_value=job is value_job)
        runner = replace(schedule.tiling, patterns=patterns) if patterns else schedule.tiling
        return job(schedule, schedule.conditioned(runner, evidence), operands, *rest)

    equation = schedule.equation
    equation = replace(equation, output_axes=()) if sharded is Sharded.NOT else equation
    return with_auto_axes(body, sharded is Sharded.LIKE_OPERANDS, equation, *args)


def run_on_elements(function: Callable[..., Parts], x: Any, ring: Semiring, *rest: Hashable) -> Any:
    """Run `function(operations, parts, *rest)` on one operand, with no contraction to plan."""
    if ring.softening:
        # Scaling branches on each device's own values, and a collective must not stand in a branch.
        # A copy has only the operators, and they are quick enough for a sum over the devices.
        ring = replace(ring)
    accepted = accept([x], ring)
    return execute(_on_elements, (function, rest, accepted.signature, current_target()), accepted)


def _on_elements(function: Any, rest: Any, signature: Signature, target: Target, *args: Any) -> Any:
    ((x,), captured), algebra = args, signature.algebra
    parts = signature.elements(x)
    if algebra.is_max_times:  # A value outside the semiring acts as NaN.
        parts = (jnp.where(algebra.outside(parts[0]), jnp.nan, parts[0]),)
    return algebra.result(function(Operations(algebra, captured, target), parts, *rest))


def value_job(schedule: Schedule, runner: Any, operands: Operands, captured: Parts) -> Any:
    if schedule.is_empty:
        return schedule.zeros(schedule.equation.output_shape)
    return schedule.result(runner.value(operands, captured))


def decode_job(schedule: Schedule, runner: Any, operands: Operands, captured: Parts) -> Any:
    """The value, and a list of the winning term's indices along each decoded label."""
    own, shape = schedule.contraction, schedule.equation.output_shape
    if schedule.is_empty:
        return schedule.zeros(shape), _no_indices(schedule, ranks(own) + shape)
    check_labels(own)
    value, indices = runner.decode(operands, captured)
    found = _per_label(schedule, indices, only_index(own, value), ranks(own) + shape)
    return schedule.result(tuple(value) if ranks(own) else (value,)), found


@functools.lru_cache(maxsize=64)
def marginals_job(of: Labels | None, normalizes: bool) -> Job:
    """The job that gives a tuple of the marginals of these labels, or else of the operands.

    If it `normalizes`, they are still in the dtype of the computation, and the value follows them.
    """

    def job(schedule: Schedule, runner: Any, operands: Operands, captured: Parts) -> Any:
        equation, own = schedule.equation, schedule.contraction
        shapes = equation.stored_shapes if of is None else [(equation.sizes[k],) for k in of]
        if schedule.is_empty:
            return tuple(map(schedule.zeros, [*shapes, *[()] * normalizes]))
        if of is None:
            sums = runner.marginals(operands, captured)
            found = [
                tuple([equation.restored(i, *pair) for pair in zip(parts, own.algebra.zero)])
                for i, parts in enumerate(sums)
            ]
        else:
            sums = runner.marginals(operands, captured, [(k,) * (own.sizes[k] > 1) for k in of])
            found = [tuple([x.reshape(n) for x in parts]) for parts, n in zip(sums, shapes)]
        if not normalizes:
            return tuple(map(own.algebra.result, found))
        smallest = min(sums, key=lambda parts: parts[0].size)
        if data_parallel.devices_of(smallest) > 1:  # Summing a marginal here would gather it.
            found.append(runner.value(operands, captured))
        else:
            found.append(own.operations(captured).sum(tuple(x.ravel() for x in smallest)))
        return tuple(parts if own.algebra.is_tuple else parts[0] for parts in found)

    return job


@functools.lru_cache(maxsize=64)
def sample_job(draws: tuple[int, ...]) -> Job:
    """The job that draws samples of this shape. It is cached since it keys the compiled code."""

    def job(schedule: Schedule, runner: Any, operands: Operands, captured: Parts, key: Any) -> Any:
        shape = draws + schedule.equation.output_shape
        if schedule.is_empty:
            return _no_indices(schedule, shape)
        check_labels(schedule.contraction)
        if (algebra := _with_logits(schedule.contraction.algebra)) is not None:
            operands = _logarithms(operands, algebra.dtypes[-1])
            runner = runner.converted(algebra)
        value, indices = runner.sample(operands, captured, key, draws)
        only = jnp.where(has_draws(value), 0, -1).astype(jnp.int32)
        return _per_label(schedule, indices, only, shape)

    return job


def _with_logits(own: Algebra) -> Algebra | None:
    """The algebra in which to draw, unless that is `own`. Its last part is the log of own's."""
    if own.is_plus_times:
        return specialise(LOG, own.dtypes)[0]
    return own.base and log_counting(own.base, np.dtype(jnp.result_type(float)))


def _logarithms(operands: Operands, dtype: np.dtype) -> Operands:
    def converted(parts: Parts) -> Parts:
        # In `counting` a NaN has the count 0, and must still leave its outputs with no draw.
        logits = jnp.log(parts[-1].astype(dtype))
        return *parts[:-1], jnp.where(parts[0] == parts[0], logits, np.nan)

    if isinstance(operands, Packed):
        return Packed(converted(operands.flat))
    return list(map(converted, operands))


def _per_label(schedule: Schedule, indices: Any, only: Any, shape: tuple[int, ...]) -> list[Any]:
    """Unstack the indices. A label of size 1 has no row, and gets `only`, which is 0 or -1."""
    summed, target = schedule.contraction.decoded, schedule.contraction.target
    if concatenate.is_many(len(summed), target):
        rows = dict(zip(summed, concatenate.split(indices.ravel(), [shape] * len(summed), target)))
    else:  # Flattening would gather indices that are cut across devices.
        rows = dict(zip(summed, indices.reshape(len(summed), *shape)))
    only = jnp.broadcast_to(only, indices.shape[1:]).reshape(shape)
    return [rows.get(k, only) for k in schedule.equation.decoded]


def _no_indices(schedule: Schedule, shape: tuple[int, ...]) -> list[jax.Array]:
    return [jnp.full(shape, -1, jnp.int32)] * len(schedule.equation.decoded)
