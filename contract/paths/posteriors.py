"""A chain's derivatives: along its best path, or weighted by its posteriors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.kernels.chain import Wanted
from contract.paths.matrices import Operations
from contract.paths.recurrence import Model, Recurrence, is_log
from semiring.elements import is_float, rounded
from semiring.recognition import Known


class Chain(Recurrence):
    """The recurrence, with cheaper derivatives than those of its loop where it has them."""

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        algebra = self.algebra
        model, change = Model.of(primals, algebra), Model.of(tangents, algebra)
        if algebra.selects and is_float(algebra.dtypes[0]) and not algebra.captured:
            value, path = replace(self, wanted=Wanted.PATH)(*primals)
            count = 2 if self.wanted is Wanted.PATH else 1
            return [value, path][:count], [self._along(path, model, change), None][:count]
        if is_log(algebra) and self.wanted is Wanted.VALUE:
            value, messages = replace(self, wanted=Wanted.MESSAGES)(*primals)
            return [value], [self._expected(value, messages, model, change)]
        return super().jvp(primals, tangents)

    def _along(self, path: Any, model: Model, change: Model) -> Any:
        algebra, (items, time), (one,) = self.algebra, path.shape, self.algebra.one
        is_live, path = path >= 0, jnp.maximum(path, 0)
        item, clock = jnp.arange(items)[:, None], jnp.arange(time)[None]

        def pick(x: Any, *at: Any) -> Any:
            """An axis of size 1 is shared."""
            return x[tuple(i if size > 1 else jnp.zeros_like(i) for i, size in zip(at, x.shape))]

        def product(start: Any, transition: Any, steps: Any) -> Any:
            moves = pick(transition, item, clock[:, :-1], path[:, :-1], path[:, 1:])
            into = jnp.concatenate([pick(start, item, path[:, :1]), moves], 1)
            pairs = (jnp.where(is_live, x, one) for x in (into, pick(steps, item, clock, path)))
            (factors,) = algebra.mul(*((x,) for x in pairs))
            if algebra.known_mul is Known.PLUS:
                return factors.sum(1)
            while (count := factors.shape[1]) > 1:  # neighbours pair up, which keeps the order
                (paired,) = algebra.mul((factors[:, :-1:2],), (factors[:, 1::2],))
                factors = jnp.concatenate([paired, factors[:, count - count % 2 :]], 1)
            return factors[:, 0]

        return jax.jvp(product, model.arrays[:3], change.arrays[:3])[1]

    def _expected(self, value: Any, forward: Any, model: Model, change: Model) -> Any:
        (transition,), (steps,), time = model.transition, model.steps, forward.shape[1]
        is_live = ((jnp.arange(time) < model.length[:, None]) & jnp.isfinite(value)[:, None])[
            ..., None
        ]
        states = jnp.where(is_live, forward + rounded(steps), 0)
        joint = jnp.where(is_live, states + self._backward(model), 0)
        # Zero times infinity is zero here too.
        states, joint = (jnp.where(jnp.isnan(x), -np.inf, x) for x in (states, joint))
        weights = jnp.where(is_live, jax.nn.softmax(joint), 0)

        def weighted(weights: Any, x: Any) -> Any:
            return (weights * jnp.where(weights > 0, x, 0)).sum((1, 2))

        slope = weighted(weights, change.steps[0]) + weighted(
            weights[:, :1], change.start[0][:, None]
        )
        if time == 1:
            return slope
        # A move's posterior is its end's, times its share of the message there. That share is the
        # derivative of one log product, so a shared matrix is never spread over time.
        shared = tuple(axis for axis in (0, 1) if transition.shape[axis] == 1)
        labels = tuple(label for label in range(4) if label not in shared)
        is_used = is_live[:, 1:, :, None].any(shared, keepdims=True)

        def messages(matrix: Any) -> Any:
            matrix = jnp.where(is_used, matrix, 0).squeeze(shared)
            operands = [((states[:, :-1],), (0, 1, 2)), ((matrix,), labels)]
            return Operations(self.algebra, (), self.backend).contract(operands, (0, 1, 3))[0]

        return slope + weighted(
            weights[:, 1:], jax.jvp(messages, (transition,), change.transition)[1]
        )

    def _backward(self, model: Model) -> Any:
        """The messages of the reversed chain, in the order of time."""

        def flipped(x: Any, length: Any) -> Any:
            if x.shape[1] == 1:
                return x
            at = jnp.maximum(length[:, None] - 1 - jnp.arange(x.shape[1]), 0)
            return jnp.take_along_axis(x, lax.expand_dims(at, range(2, x.ndim)), 1, mode="clip")

        reverse = model._replace(
            start=(jnp.zeros_like(model.start[0]),),
            transition=(flipped(model.transition[0], model.length - 1).swapaxes(2, 3),),
            steps=(flipped(model.steps[0], model.length),),
        )
        return flipped(replace(self, wanted=Wanted.MESSAGES)(*reverse.arrays)[1], model.length)
