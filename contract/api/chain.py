"""`chain` and `sample_chain`: sums, best paths and samples over sequences of states."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.chain.derivatives import Chain
from contract.api.chain_arguments import Arguments, Batch, Shape
from contract.api.eager import fast_call
from contract.api.errors import error_prefix
from contract.api.executor import execute
from contract.api.explicit_axes import with_batch_cut
from contract.api.guards import check_products
from contract.api.inference import shape_of_draws
from contract.api.intake import accept
from contract.api.lengths import clipped
from contract.api.widening import widened_for_sums
from contract.backends.target import current_target
from contract.ir.recurrence import Wanted
from contract.planning.signature import Signature
from semiring.algebra import specialise
from semiring.builtins import LOG
from semiring.definition import Semiring
from semiring.elements import Parts
from semiring.laws import LawGroup
from semiring.ranked import TopK
from semiring.registry import get


def chain(
    start: Any,
    transition: Any,
    steps: Any,
    *,
    semiring: Semiring | str,
    final: Any = None,
    lengths: Any = None,
    return_path: bool = False,
) -> Any:
    """The sum over state sequences of `start[s0] steps[0, s0] transition[s0, s1] steps[1, s1] ...`.

    Args:
        start: Of shape [..., K]. Leading axes are batches, here and below, and broadcast.
        transition: From a row to a column. It broadcasts against [..., T - 1, K, K], so [K, K] is
            shared by all steps, and [B, 1, K, K] gives each sequence of a batch its own. It may be
            `banded` or `sparse`.
        steps: Of shape [..., T, K], such as the log probability of each observation in each state.
        semiring: "log" for the forward algorithm, "max_plus" for Viterbi, or any other.
        final: Of shape [..., K]. It multiplies each sequence's last state.
        lengths: Of shape [...]: each sequence's own T. Whatever lies past it is ignored.
        return_path: Whether to return a best sequence too: -1 past its length, and throughout if
            every sequence has the semiring's zero in it, or the value is NaN. In `top_k` it is the
            k best sequences, along a new first axis.

    >>> steps = [[2, 0], [0, 1], [0, 5]]
    >>> chain([0, 0], [[0, -1], [-1, 0]], steps, semiring="max_plus", return_path=True)
    (Array(7, dtype=int32), Array([0, 1, 1], dtype=int32))
    """
    operands = (start, transition, steps) + (final,) * (final is not None)
    if lengths is not None:  # They are checked on the host, which the fast path does not do.
        return _checked_chain(return_path, semiring, *operands, lengths=lengths)
    return fast_call(_checked_chain, (bool(return_path),), semiring, _states(steps))(*operands)


def _states(steps: Any) -> Shape:
    """The number of states as a family of calls, where that is quick to tell."""
    return tuple(getattr(steps, "shape", ())[-1:])


def _checked_chain(
    return_path: bool,
    semiring: Semiring | str,
    start: Any,
    transition: Any,
    steps: Any,
    final: Any = None,
    *,
    lengths: Any = None,
) -> Any:
    ring = get(semiring)
    with error_prefix("chain(start, transition, steps)"):
        given = Arguments.of(start, transition, steps, final)
        ranks, rules = None, ring.rules
        if isinstance(rules, TopK) and not any(isinstance(x, tuple) for x in given.operands):
            # Each sequence is one term, so the k best are found by a trace-back in the base.
            ring, ranks = rules.base, rules.k
        accepted = accept(given.operands, ring, widened_for_sums)
        algebra = accepted.signature.algebra
        if return_path and not algebra.selects:
            raise ValueError(_why_no_path(ring))
        wanted = Wanted.PATHS if return_path or ranks else Wanted.VALUE
        routine = Chain(algebra, current_target(), wanted, ranks or 1, given.storage)
        batch, indices = given.checked(routine, accepted, lengths)
        check_products(accepted, frozenset([LawGroup.DISTRIBUTES]))
        static = routine, accepted.signature.without_shapes, batch, bool(ranks), bool(return_path)
        return execute(_chain, static, accepted, indices, family=accepted.signature.shapes[2][-1:])


def sample_chain(
    key: jax.Array,
    start: Any,
    transition: Any,
    steps: Any,
    *,
    semiring: Semiring | str = "log",
    final: Any = None,
    lengths: Any = None,
    shape: int | Sequence[int] = (),
) -> jax.Array:
    """Draw state sequences in proportion to their terms in `chain`, in log or plus-times.

    The result is int32, with the axes of `shape`, of the batch, and of time. It is -1 past a
    length, and throughout where the sum is zero, infinite or NaN, or a weight is negative.

    >>> steps = [[1, 0], [1, 1], [1, 1]]
    >>> sample_chain(jax.random.key(0), 1, [[0, 1], [1, 0]], steps, semiring="plus_times")
    Array([0, 1, 0], dtype=int32)
    """
    operands = (key, start, transition, steps) + (final,) * (final is not None)
    sizes = shape if type(shape) is tuple else (shape,)
    if lengths is not None or any(type(size) is not int for size in sizes):
        return _checked_sample(shape, semiring, *operands, lengths=lengths)
    return fast_call(_checked_sample, (shape,), semiring, _states(steps))(*operands)


def _checked_sample(
    shape: int | Sequence[int],
    semiring: Semiring | str,
    key: jax.Array,
    start: Any,
    transition: Any,
    steps: Any,
    final: Any = None,
    *,
    lengths: Any = None,
) -> jax.Array:
    with error_prefix("sample_chain(key, start, transition, steps)"):
        given = Arguments.of(start, transition, steps, final)
        accepted = accept(given.operands, get(semiring))
        algebra, draws = accepted.signature.algebra, shape_of_draws(accepted.signature, shape)
        algebra = specialise(LOG, algebra.dtypes)[0] if algebra.is_plus_times else algebra
        routine = Chain(algebra, current_target(), Wanted.SAMPLES, math.prod(draws), given.storage)
        batch, indices = given.checked(routine, accepted, lengths)
        static = routine, accepted.signature.without_shapes, batch, draws
        family = accepted.signature.shapes[2][-1:]
        return execute(_sample, static, accepted, indices, key, family=family)


def _why_no_path(ring: Semiring) -> str:
    if isinstance(ring.rules, TopK):
        return (
            f'an operand is a tuple, so in "{ring.name}" one sequence stands for several terms, '
            "and a path cannot tell them apart. Pass plain arrays."
        )
    return (
        f'semiring "{ring.name}" adds sequences up and does not select one, so it has no path. '
        "Use one whose add is max or min, or top_k of one."
    )


def _chain(
    routine: Chain,
    signature: Signature,
    sequences: Batch,
    is_ranked: bool,
    return_path: bool,
    *arguments: Any,
) -> Any:
    algebra, count, batch = routine.algebra, routine.paths, sequences.shape

    def body(given: list[Any], captured: Parts, indices: Any) -> Any:
        operands = list(map(signature.elements, given))
        time, size = operands[2][0].shape[-2:]
        if math.prod(batch) * time * size:
            results = sequences.run(routine, operands, captured, indices)
            parts, paths = results[: len(algebra.dtypes)], results[len(algebra.dtypes) :]
        else:
            is_one = (clipped(indices[0], batch, time) == 0)[..., None] & (jnp.arange(count) == 0)
            parts = [jnp.where(is_one, *pair) for pair in zip(algebra.one, algebra.zero)]
            paths = [jnp.full((*batch, count, time), -1, np.int32)]
        parts = [x.reshape(*batch, count) for x in parts]
        values = tuple(algebra.result([x[..., rank] for x in parts]) for rank in range(count))
        value = values if is_ranked else values[0]
        if not return_path:
            return value
        return value, _paths_first(paths[0], (count,) if is_ranked else (), batch, time)

    cuts, before = sequences.cuts(routine, *arguments), (0, int(is_ranked)) if return_path else 0
    return with_batch_cut(body, cuts, *arguments, before=before)


def _sample(
    routine: Chain, signature: Signature, sequences: Batch, draws: Shape, *arguments: Any
) -> Any:
    (dtype,), batch = routine.algebra.dtypes, sequences.shape

    def body(given: list[Any], captured: Parts, indices: Any, key: Any) -> Any:
        operands, captured = lax.stop_gradient((list(map(signature.elements, given)), captured))
        time, size = operands[2][0].shape[-2:]
        if not math.prod((*draws, *batch, time, size)):
            return jnp.full((*draws, *batch, time), -1, np.int32)
        if signature.algebra.is_plus_times:
            operands = [(jnp.log(x.astype(dtype)),) for (x,) in operands]
        uniforms = jax.random.uniform(key, (math.prod(batch), routine.paths, time), dtype)
        # A number of 0 would draw the first state with any weight, however little.
        _, paths = sequences.run(
            routine, operands, captured, indices, uniforms + np.finfo(dtype).eps / 2
        )
        return _paths_first(paths, draws, batch, time)

    return with_batch_cut(body, sequences.cuts(routine, *arguments), *arguments, before=len(draws))


def _paths_first(paths: Any, count: Shape, batch: Shape, time: int) -> Any:
    """A routine's paths, with the axes that count them before those of the batch."""
    by_sequence = paths.reshape(math.prod(batch), math.prod(count), time)
    return by_sequence.swapaxes(0, 1).reshape(*count, *batch, time)
