"""A chain's derivative in plus-times: the message before each entry times the one after it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.chain.forward import Forward
from contract.algorithms.chain.messages import at_the_end, later_messages
from contract.algorithms.chain.transitions import Listed, transitions_for
from contract.execution.operations import Operations, filled
from contract.execution.tiles.limits import require_room
from contract.ir.recurrence import Model, Storage, scaling_constants
from semiring.algebra import Algebra
from semiring.elements import Parts
from semiring.wide import Wide, exponent_limit, power_of_two


def multilinear(chain: Forward, wide: Wide, forward: Parts, model: Model, change: Model) -> Any:
    """The tangent, given the messages `forward` in wide numbers."""
    algebra, backward, time = wide.algebra, later_messages(chain, model), forward[0].shape[1]
    is_live = (jnp.arange(time) < model.length[:, None])[..., None]
    steps = wide.split(jnp.where(is_live, model.steps[0], 0))

    def weighted(weights: Parts, x: Any, is_used: Any) -> Any:
        terms = wide.join(*weights) * jnp.where(is_used, x, 0)
        return terms.sum(range(1, terms.ndim))

    after = algebra.mul(steps, backward)
    tangent = weighted(algebra.mul(forward, backward), change.steps[0], is_live)
    tangent += weighted(tuple(x[:, 0] for x in after), change.start[0], is_live[:, 0])
    states = algebra.mul(forward, steps)
    ends = (at_the_end(x, model.length) for x in states)
    tangent += weighted(tuple(ends), change.final[0], is_live[:, 0])
    if time == 1:
        return tangent
    before = tuple(x[:, :-1] for x in states)
    # No move leaves a sequence's last state, which may be infinite.
    before = tuple(jnp.where(is_live[:, 1:], x, 0) for x in before)
    later = tuple(x[:, 1:] for x in after)
    if chain.storage is not Storage.DENSE:
        return tangent + _of_listed_moves(chain, wide, before, later, model, change)
    (moves,), is_used = change.transition, is_live[:, 1:, :, None]
    require_room(len(forward[0]) * moves[0].size * algebra.itemsize, 0)
    if moves.shape[1] == 1:
        weights = _summed_over_time(chain, wide, before, later, is_live[:, 1:])
        return tangent + weighted(weights, moves[:, 0], is_used[:, 0])
    weights = algebra.mul(tuple(x[..., None] for x in before), tuple(x[:, :, None] for x in later))
    return tangent + weighted(weights, moves, is_used)


def _summed_over_time(chain: Forward, wide: Wide, before: Parts, after: Parts, live: Any) -> Parts:
    """Each sequence's sum over time of the outer product of `before` and `after`.

    That is an ordinary matrix product if scaling brings all entries so near that none underflows.
    """
    (dtype,) = chain.algebra.dtypes

    def product(algebra: Algebra, a: Parts, b: Parts) -> Parts:
        operands = [(a, (0, 1, 2)), (b, (0, 1, 3))]
        return Operations(algebra, (), chain.target).contract(operands, (0, 2, 3))

    # Each step's scale moves from `before` to `after`, which then has one scale for all time.
    top, least = scaling_constants(dtype)[1], int(np.finfo(dtype).minexp) // 2 + 1
    of_step = before[0].max(2, keepdims=True)
    moved = jnp.where(live, after[0] + of_step, -2 * exponent_limit(dtype))
    peak = moved.max((1, 2), keepdims=True)
    exponents = [jnp.where(live, gap, 0) + top for gap in (before[0] - of_step, moved - peak)]

    def scaled() -> Parts:
        a, b = ((x * power_of_two(e, dtype),) for (_, x), e in zip((before, after), exponents))
        exponent, mantissa = wide.split(*product(chain.algebra, a, b))
        return exponent + peak - 2 * top, mantissa

    fits = (jnp.minimum(*exponents) >= least).all()
    return lax.cond(fits, scaled, lambda: product(wide.algebra, before, after))


def _of_listed_moves(
    chain: Forward, wide: Wide, before: Parts, after: Parts, model: Model, change: Model
) -> Any:
    """The share of the tangent that comes from banded or sparse transitions."""
    algebra, (items, _, size) = wide.algebra, before[0].shape
    ops = Operations(algebra, (), chain.target)

    def of_sequence(before: Parts, after: Parts, length: Any, pattern: Any, moves: Any) -> Any:
        listed = transitions_for(chain.storage, ops, pattern, size)
        assert isinstance(listed, Listed)
        sources, targets, is_used = listed.ends

        def terms(a: Parts, b: Parts) -> Parts:
            return algebra.mul(tuple(x[..., sources] for x in a), tuple(x[..., targets] for x in b))

        def add_step(total: Parts, ends: Any) -> tuple[Parts, None]:
            return algebra.add(total, terms(*ends)), None

        if len(moves) > 1:
            weights = terms(before, after)
        else:
            nothing = filled(algebra.zero, tuple(x[0, sources] for x in before))
            weights, _ = lax.scan(add_step, nothing, (before, after))
        is_used &= (jnp.arange(len(moves)) + 1 < length)[:, None, None]
        return (jnp.where(is_used, wide.join(*weights), 0) * jnp.where(is_used, moves, 0)).sum()

    each = (jnp.broadcast_to(x, (items, *x.shape[1:])) for x in (model.pattern, *change.transition))
    return jax.vmap(of_sequence)(before, after, model.length, *each)
