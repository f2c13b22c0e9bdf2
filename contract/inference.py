"""`decode`, `marginals` and `sample`: what lies behind an einsum's value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from contract import pieces
from contract.contraction import Operands
from contract.order import Optimize
from contract.planning import naming
from contract.plans import Job, Plan, prepare
from contract.subscripts import Name, split
from semiring.algebra import specialise
from semiring.builtins import LOG
from semiring.definition import Semiring
from semiring.elements import Parts
from semiring.recognition import ReductionKind


def decode(
    *arguments: Any,
    semiring: Semiring | str,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> tuple[jax.Array, dict[Name, jax.Array]]:
    """The value of an einsum whose `add` selects, and each summed label's index in the winner.

    Each index is an int32 array shaped like the value, and is -1 where that is zero or NaN.

    >>> value, winner = decode("ij,j->i", [[0, 1], [2, 0]], [5, 3], semiring="max_plus")
    >>> winner
    {'j': Array([0, 0], dtype=int32)}
    """
    plan, arrays = prepare(*split(arguments), semiring, optimize, max_bytes, tile)
    require_selecting(plan)
    value, indices = plan.execute(_decode, arrays)
    return value, by_name(plan, indices)


def marginals(
    *arguments: Any,
    semiring: Semiring | str,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> tuple[Any, ...]:
    """For each operand, the sum of all terms in which it takes each of its entries.

    These are unnormalised log marginals in log, and max-marginals in max-plus. Output labels are
    summed too.

    >>> marginals("i,ij->", [0, 1], [[0, 2], [5, 0]], semiring="max_plus")[0]
    Array([2, 6], dtype=int32)
    """
    plan, arrays = prepare(*split(arguments), semiring, optimize, max_bytes, tile)
    return plan.execute(_marginals, arrays, per_operand=True)


def sample(
    key: jax.Array,
    *arguments: Any,
    semiring: Semiring | str,
    shape: int | Sequence[int] = (),
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> dict[Name, jax.Array]:
    """Draw each output's terms in proportion to their weights, in log or plus-times.

    Each summed label gets an int32 array of `shape` plus the output's shape. It is -1 where the
    terms have no distribution: their sum is zero, infinite or NaN, or a weight is negative.

    >>> sample(jax.random.key(0), "i->", [0.0, 0.0, 4.0], semiring="plus_times", shape=2)
    {'i': Array([2, 2], dtype=int32)}
    """
    plan, arrays = prepare(*split(arguments), semiring, optimize, max_bytes, tile)
    algebra = plan.contraction.algebra
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    with naming(plan.request.subscripts):
        is_real_sum = algebra.is_plus_times and algebra.dtypes[0].kind != "c"
        if algebra.kind is not ReductionKind.LOGSUMEXP and not is_real_sum:
            raise ValueError(f"sample needs log or real plus-times, not {algebra}.")
        if min(sizes, default=0) < 0:
            raise ValueError(f"shape={shape} has a negative size.")
    return by_name(plan, plan.execute(_sampler(sizes), arrays, key))


def require_selecting(plan: Plan) -> None:
    if not plan.contraction.algebra.selects:
        with naming(plan.request.subscripts):
            raise ValueError(
                f"decode needs a semiring whose add is max or min, not {plan.contraction.algebra}. "
                "For a distribution over terms, use marginals or sample."
            )


def by_name(plan: Plan, indices: Sequence[jax.Array]) -> dict[Name, jax.Array]:
    return dict(zip(map(plan.equation.names.__getitem__, plan.equation.summed), indices))


def per_label(plan: Plan, indices: Any, alive: Any, shape: tuple[int, ...]) -> list[jax.Array]:
    """Indices stacked along `contraction.summed`, as one array for each summed label."""
    summed, backend = plan.contraction.summed, plan.contraction.backend
    rows = dict(zip(summed, pieces.split(indices.ravel(), [shape] * len(summed), backend)))
    only = jnp.broadcast_to(jnp.where(alive, 0, -1).astype(jnp.int32), indices.shape[1:])
    return [rows[k] if k in rows else only.reshape(shape) for k in plan.equation.summed]


def _no_indices(plan: Plan, shape: tuple[int, ...]) -> list[jax.Array]:
    return [jnp.full(shape, -1, jnp.int32)] * len(plan.equation.summed)


def _decode(plan: Plan, operands: Operands, captured: Parts) -> Any:
    shape = plan.equation.output_shape
    if plan.is_empty:
        return plan.zeros(shape), _no_indices(plan, shape)
    with naming(plan.request.subscripts):
        value, indices = plan.tiling.decode(operands, captured)
    alive = (value == value) & (value != plan.contraction.algebra.zero[0])
    return plan.result((value,)), per_label(plan, indices, alive, shape)


def _marginals(plan: Plan, operands: Operands, captured: Parts) -> Any:
    if plan.is_empty:
        return tuple(map(plan.zeros, plan.equation.shapes))
    algebra, restored = plan.contraction.algebra, plan.equation.restored
    with naming(plan.request.subscripts):
        found = plan.tiling.marginals(operands, captured)
    return tuple(
        algebra.result([restored(i, part, zero) for part, zero in zip(parts, algebra.zero)])
        for i, parts in enumerate(found)
    )


@functools.lru_cache(maxsize=64)
def _sampler(draws: tuple[int, ...]) -> Job:
    def job(plan: Plan, operands: Operands, captured: Parts, key: Any) -> Any:
        tiling, shape = plan.tiling, draws + plan.equation.output_shape
        if plan.is_empty:
            return _no_indices(plan, shape)
        if plan.contraction.algebra.is_plus_times:
            algebra, _ = specialise(LOG, plan.contraction.algebra.dtypes)
            operands = jax.tree.map(lambda x: jnp.log(x.astype(algebra.dtypes[0])), operands)
            tiling = tiling.converted(algebra)
        with naming(plan.request.subscripts):
            value, indices = tiling.sample(operands, captured, key, draws)
        return per_label(plan, indices, jnp.isfinite(value), shape)

    return job
