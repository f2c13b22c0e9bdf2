"""A chain's derivative where `add` selects, which is that of the product along one path."""

from __future__ import annotations

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.ir.recurrence import Model
from semiring.algebra import Algebra
from semiring.recognition import Known
from semiring.wide import Wide, wide_form


def along(algebra: Algebra, taken: list[Any], model: Model, change: Model) -> Any:
    """The tangent of the product along each sequence's path, given by its states and places."""
    (items, time), (one,) = taken[0].shape, algebra.one
    is_live, (path, *places) = taken[0] >= 0, (jnp.maximum(x, 0) for x in taken)
    width = model.transition[0].shape[-1]
    into = divmod(places[0][:, :-1], width) if places else (path[:, :-1], path[:, 1:])
    clock = jnp.broadcast_to(jnp.arange(time), path.shape)

    def pick(x: Any, *at: Any) -> Any:
        """Each item's `x[at]`, where an axis of size 1 broadcasts.

        XLA can leave a mapped batch cut across devices, but not one that is indexed.
        """
        at = tuple(i if size > 1 else jnp.zeros_like(i) for i, size in zip(at, x.shape[1:]))
        return x[0][at] if len(x) == 1 else jax.vmap(operator.getitem)(x, at)

    def entries(start: Any, transition: Any, steps: Any, final: Any) -> Any:
        """The entries that the path multiplies, in order."""
        moves = pick(transition, clock[:, :-1], *into)
        before = jnp.concatenate([pick(start, path[:, :1]), moves], 1)
        pairs = (jnp.where(is_live, x, one) for x in (before, pick(steps, clock, path)))
        last = jnp.take_along_axis(path, jnp.maximum(model.length[:, None] - 1, 0), 1)
        end = jnp.where(is_live[:, :1], pick(final, last), one)
        return jnp.concatenate([jnp.stack(list(pairs), 2).reshape(items, -1), end], 1)

    factors, changes = jax.jvp(entries, model.weights, change.weights)
    if algebra.known_mul is Known.PLUS:
        return changes.sum(1)
    if wide := wide_form(algebra):
        return (_others(wide, factors) * changes).sum(1)
    return jax.jvp(lambda x: _product(algebra, x), (factors,), (changes,))[1]


def _product(algebra: Algebra, factors: Any) -> Any:
    """The product of each row. Neighbours pair up, which keeps the order."""
    while (count := factors.shape[1]) > 1:
        (paired,) = algebra.mul((factors[:, :-1:2],), (factors[:, 1::2],))
        factors = jnp.concatenate([paired, factors[:, count - count % 2 :]], 1)
    return factors[:, 0]


def _others(wide: Wide, factors: Any) -> Any:
    """For each of these positive numbers, the product of the others in its row."""
    is_infinite = factors == np.inf
    exponents, mantissas = wide.split(jnp.where(is_infinite, 1, factors))
    fixed = lax.stop_gradient(mantissas)
    exponent, mantissa = lax.reduce((exponents, fixed), wide.algebra.one, wide.algebra.mul, (1,))
    mantissa *= (mantissas / fixed).prod(1)  # This is 1, and carries the higher derivatives.
    others = wide.join(exponent[:, None] - exponents, mantissa[:, None] / mantissas)
    return jnp.where(is_infinite.sum(1, keepdims=True) > is_infinite, np.inf, others)
