"""`decode`, `marginals` and `sample`: questions about the terms of an einsum."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from contract.api.given import Given
from contract.api.jobs import Sharded, decode_job, marginals_job, sample_job
from contract.api.normalizing import check_normalizable, normalized
from contract.api.outer import OuterArgument
from contract.api.questions import Question, ask
from contract.api.request import Request
from contract.order import Optimize
from contract.planning.options import frozen_labels
from contract.planning.schedule import Schedule
from contract.planning.signature import Signature
from contract.planning.subscripts import Name
from semiring.algebra import Algebra
from semiring.counts import Counting
from semiring.definition import Semiring
from semiring.laws import LawGroup
from semiring.ranked import TopK
from semiring.recognition import ReductionKind


def decode(
    *arguments: Any,
    semiring: Semiring | str,
    given: Given | None = None,
    outer: OuterArgument | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> tuple[Any, dict[Name, jax.Array]]:
    """The value of an einsum whose `add` selects, and each summed label's index in the winner.

    Each index is an int32 array shaped like the value, and is -1 where that is zero or NaN. In
    `top_k` the indices of the k best terms lie along a new first axis. With `outer=`, it is the
    outer semiring that must select, and only its labels get indices.

    >>> value, winner = decode("ij,j->i", [[0, 1], [2, 0]], [5, 3], semiring="max_plus")
    >>> winner
    {'j': Array([0, 0], dtype=int32)}
    """
    return ask_decode(arguments, semiring, (optimize, max_bytes, tile), given=given, outer=outer)


def ask_decode(arguments: Sequence[Any], semiring: Any, options: Any, **keywords: Any) -> Any:
    """`decode`, for `shard` too. The `keywords` are those of `ask`, here and below."""
    value, indices = ask(_decode_question, arguments, semiring, (*options, None), **keywords)
    return value, dict(indices)


def _decode_question(request: Request, operands: Sequence[Any]) -> Any:
    schedule, accepted = request.prepare(operands)
    check_decodable(request, schedule)
    value, indices = request.run(decode_job, schedule, accepted)
    return value, _by_name(schedule, indices)


def check_decodable(request: Request, schedule: Schedule) -> None:
    """Raise unless the sum has winning terms. The advice names only what takes the same call."""
    algebra, hard = schedule.contraction.last_algebra, schedule.signature.hard
    if isinstance(algebra.rules, TopK):
        if algebra.captured:
            raise ValueError(
                f"decode cannot rank the terms of {algebra}, whose operators close over arrays."
            )
        return
    if algebra.selects:
        return
    if request.outer:
        raise ValueError(
            "decode needs an outer semiring whose add is max or min, not "
            f'"{request.outer.ring.name}". For the value alone, use einsum.'
        )
    can_sample = _has_weights(algebra) or isinstance(algebra.rules, Counting)
    others = "marginals or sample" if can_sample else "marginals"
    if hard:
        raise ValueError(
            f"decode needs one winning term, but {algebra.name} adds all terms up. For the best "
            f'one, decode in "{hard.algebra.name}". For a distribution over terms, use {others}.'
        )
    raise ValueError(
        f'decode needs top_k or a semiring whose add is max or min, not "{request.ring.name}". '
        f"For the terms behind its sum, use {others}."
    )


def _has_weights(algebra: Algebra) -> bool:
    """True if the terms are weights, or their logarithms."""
    is_real_sum = algebra.is_plus_times and algebra.dtypes[0].kind != "c"
    return is_real_sum or algebra.kind is ReductionKind.LOGSUMEXP


def marginals(
    *arguments: Any,
    semiring: Semiring | str,
    of: Iterable[Name] | None = None,
    normalize: bool = False,
    given: Given | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> Any:
    """For each operand, the sum of all terms in which it takes each of its entries.

    These are unnormalised log marginals in log, and max-marginals in max-plus. Output labels are
    summed too.

    Args:
        of: A list of labels. The result is then a dict from each to its vector of marginals.
        normalize: Divide by the einsum's value, which must be a scalar. Log then gives log
            probabilities. A value of zero gives zeros.

    >>> marginals("i,ij->", [0, 1], [[0, 2], [5, 0]], semiring="max_plus")[0]
    Array([2, 6], dtype=int32)
    >>> joint = [[0.1, 0.3], [0.3, 0.3]]
    >>> marginals("ij->", joint, semiring="plus_times", given={"j": 1}, of="i", normalize=True)
    {'i': Array([0.5, 0.5], dtype=float32)}
    """
    options = optimize, max_bytes, tile
    return ask_marginals(arguments, semiring, options, of, normalize, given=given)


def ask_marginals(
    arguments: Sequence[Any], semiring: Any, options: Any, of: Any, normalize: Any, **keywords: Any
) -> Any:
    names = None if of is None else frozen_labels(of, "of=")
    question = _marginals_question(names, bool(normalize))
    found = ask(question, arguments, semiring, (*options, None), **keywords)
    return found if of is None else dict(found)


@functools.lru_cache(maxsize=64)
def _marginals_question(of: Hashable, normalize: bool) -> Question:
    def question(request: Request, operands: Sequence[Any]) -> Any:
        schedule, accepted = request.prepare(operands, frozenset([LawGroup.DISTRIBUTES]))
        equation = schedule.equation
        labels = None if of is None else tuple(dict.fromkeys(equation.labels_of(of, "of=")))
        if normalize:
            check_normalizable(schedule)
        if labels == ():
            return {}
        job = marginals_job(labels, normalize)
        sharded = Sharded.NOT if labels else Sharded.LIKE_OPERANDS
        then = (normalized, schedule) if normalize else ()
        found = request.run(job, schedule, accepted, sharded=sharded, then=then)
        return OrderedDict(zip([equation.names[k] for k in labels], found)) if labels else found

    return question


def sample(
    key: jax.Array,
    *arguments: Any,
    semiring: Semiring | str,
    shape: int | Sequence[int] = (),
    given: Given | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> dict[Name, jax.Array]:
    """Draw each output's terms in proportion to their weights, in log or plus-times.

    In `counting`, the draws are uniform among the optimal terms.

    Each summed label gets an int32 array of `shape` plus the output's shape. It is -1 where the
    terms have no distribution: their sum is zero, infinite or NaN, or a weight is negative.

    >>> sample(jax.random.key(0), "i->", [0.0, 0.0, 4.0], semiring="plus_times", shape=2)
    {'i': Array([2, 2], dtype=int32)}
    """
    return ask_sample(key, arguments, semiring, (optimize, max_bytes, tile), shape, given=given)


def ask_sample(
    key: Any, arguments: Sequence[Any], semiring: Any, options: Any, shape: Any, **keywords: Any
) -> Any:
    question = _sample_question(*np.ravel(shape).tolist())
    return dict(ask(question, arguments, semiring, (*options, None), None, key, **keywords))


@functools.lru_cache(maxsize=64, typed=True)
def _sample_question(*shape: int) -> Question:
    def question(request: Request, arguments: Sequence[Any]) -> Any:
        *operands, key = arguments
        schedule, accepted = request.prepare(operands)
        algebra = accepted.signature.algebra
        if not _has_weights(algebra) and not isinstance(algebra.rules, Counting):
            ranks = algebra.selects or isinstance(algebra.rules, TopK)
            raise ValueError(
                f'sample needs log, real plus-times or counting, not "{request.ring.name}".'
                + " For the best terms, use decode." * ranks
            )
        job = sample_job(_sizes(shape))
        return _by_name(schedule, request.run(job, schedule, accepted, key))

    return question


def _by_name(schedule: Schedule, indices: Sequence[Any]) -> OrderedDict[Name, Any]:
    """The fast path returns this from `jit`, which would sort the keys of a plain dict."""
    return OrderedDict(schedule.equation.by_name(indices))


def shape_of_draws(signature: Signature, shape: int | Sequence[int]) -> tuple[int, ...]:
    """`shape` as a tuple, once it is clear that terms can be drawn by their weights."""
    if not _has_weights(signature.algebra):
        raise ValueError(f"sample needs log or real plus-times, not {signature.algebra}.")
    return _sizes(shape)


def _sizes(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, np.ravel(shape)))
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape={shape} has a negative size.")
    return sizes
