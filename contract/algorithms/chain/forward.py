"""A chain's recurrence as a routine: its results, its memory, and its forward pass in JAX."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from contract.algorithms.chain.rescaling import rescaling_for
from contract.algorithms.chain.trace_back import TraceBack
from contract.algorithms.chain.transitions import transitions_for
from contract.backends.cpu.recurrences.entry import forward_call, sequences_at_once
from contract.backends.cpu.runtime.launch import Call
from contract.backends.target import Target
from contract.execution.operations import Operations, filled
from contract.execution.tiles.limits import require_room
from contract.ir.program import Buffer
from contract.ir.recurrence import Model, Recurrence, Storage, Wanted
from contract.ir.reducers.selection import INDEX
from contract.primitives.routine import ItemwiseRoutine, Shapes, count_items
from semiring.algebra import Algebra
from semiring.elements import Parts, either
from semiring.wide import Wide, wide_form


@dataclass(frozen=True)
class Forward(ItemwiseRoutine):
    """From a `Model`'s arrays, the parts of the value and then what else is `wanted`."""

    algebra: Algebra
    target: Target
    wanted: Wanted = Wanted.VALUE
    paths: int = 1
    storage: Storage = Storage.DENSE

    shares_under_vmap = True

    @property
    def recurrence(self) -> Recurrence:
        return Recurrence(self.algebra, self.wanted, self.paths, self.storage)

    def results(self, shapes: Shapes) -> list[Buffer]:
        items, model = count_items(shapes), Model.of(shapes, self.algebra)
        _, time, size = model.steps[0]
        # `chain` checks too, but cannot see the axes of a `vmap` or the residuals of a derivative.
        self.check_room(items, time, size, math.prod(model.transition[0][2:]))
        return self.recurrence.results(items, time, size)

    def check_room(self, items: int, time: int, size: int, entries: int, copies: int = 0) -> None:
        """Refuse chains that cannot fit beside `copies` bytes, or that take too long.

        Each matrix stores `entries`.
        """
        results = self.recurrence.results(items, time, size)
        held = sequences_at_once(items, self.target) * (time if self.recurrence.traces_back else 1)
        nbytes = copies + sum(x.nbytes for x in results) + held * size * self.algebra.itemsize
        require_room(nbytes, items * (max(time - 1, 0) * entries + time * self.paths * size))

    def cpu_call(self, shapes: Shapes) -> Call | None:
        return forward_call(self.recurrence, shapes, self.target)

    def plain_batch(self, *arrays: Any) -> list[Any]:
        wide = wide_form(self.algebra)
        if wide and self.recurrence.ranks:
            return self.in_wide_numbers(wide, *arrays)
        *results, is_wrong = super().plain_batch(*arrays)
        if not wide:
            return results
        again = functools.partial(self.in_wide_numbers, wide, *arrays)
        return list(lax.cond(is_wrong.any(), again, lambda: results))

    def in_wide_numbers(self, wide: Wide, *arrays: Any) -> list[Any]:
        """The results of a batch, in JAX and by way of wide numbers."""
        weights = Model.of(arrays, self.algebra).weights
        parts = [part for x in weights for part in wide.split(x)]
        widened = replace(self, algebra=wide.algebra)
        high, low, *rest = widened.plain_batch(*parts, *arrays[len(weights) :])
        return [wide.join(high, low), *rest]

    def plain(self, *arrays: Any) -> list[Any]:
        """The results, and then a flag that is true if wide numbers must replace them."""
        algebra, model = self.algebra, Model.of(arrays, self.algebra)
        ops, rescaling = Operations(algebra, model.captured, self.target), rescaling_for(algebra)
        (time, size), is_shared = model.steps[0].shape, len(model.transition[0]) == 1
        transitions = transitions_for(self.storage, ops, model.pattern, size)

        def within(t: Any, parts: Parts) -> Parts:
            """`parts`, or one if `t` is past the end, so that padding reaches no derivative."""
            return tuple(jnp.where(t < model.length, x, one) for x, one in zip(parts, algebra.one))

        def stepped(record: Any, message: Parts, step: Parts) -> tuple[Any, Parts]:
            state = ops.contract([(message, (0,)), (step, (0,))], (0,))
            return rescaling.stepped(record, message, step, state), state

        def rescaled(record: Any, state: Parts) -> tuple[Any, Parts, Any]:
            """Also gives what a later pass needs: the state, and the factor that rescaled it."""
            scale = rescaling.factor(state) if self.recurrence.ranks else None
            record, state = rescaling.rescaled(record, state)
            return record, state, (state, scale)

        shared = transitions.stored(within(1, tuple(x[0] for x in model.transition)))
        shared_bounds = rescaling.analyse(shared)

        def advance(old: Any, inputs: Any) -> Any:
            t, step, matrix = inputs
            matrix = shared if is_shared else transitions.stored(within(t, matrix))
            bounds = shared_bounds if is_shared else rescaling.analyse(matrix)
            record, state, kept = rescaled(*old)
            message = transitions.product(state, matrix)
            new = stepped(rescaling.summed(record, bounds, message), message, within(t, step))
            new = either(t < model.length, new, old)
            if self.wanted is Wanted.MESSAGES:
                return new, rescaling.exported(record, message)
            return new, None if self.wanted is Wanted.VALUE else kept

        clock = jnp.arange(time, dtype=INDEX)
        start, step = within(0, model.start), within(0, tuple(x[0] for x in model.steps))
        moves, final = None if is_shared else model.transition, within(0, model.final)
        inputs = clock[1:], tuple(x[1:] for x in model.steps), moves
        first = stepped(rescaling.begin(step), start, step)
        last, kept = lax.scan(jax.checkpoint(advance), first, inputs)
        record, state, kept_last = rescaled(*last)
        total = ops.contract([(state, (0,)), (final, (0,))], ())
        record = rescaling.summed(record, rescaling.analyse(final), total)
        value, is_wrong = rescaling.restored(record, total)

        def padded(parts: Any) -> list[Any]:
            return [jnp.where(clock[:, None] < model.length, x, 0) for x in parts]

        extra: list[Any] = []
        if self.wanted is Wanted.MESSAGES:
            start = rescaling.exported(first[0], model.start)
            extra = padded(jnp.concatenate([x[None], rest]) for x, rest in zip(start, kept))
        elif self.wanted is not Wanted.VALUE:
            states, scales = jax.tree.map(
                lambda x, y: jnp.concatenate([x, y[None]]), kept, kept_last
            )
            back = TraceBack(transitions, model, states)
            if self.wanted is Wanted.RESIDUALS:
                extra = [
                    *padded(states),
                    *map(jnp.zeros_like, states),
                    jnp.zeros_like(model.length, bool),
                ]
            elif self.wanted is Wanted.SAMPLES:
                extra = [back.draws(arrays[-1], jnp.isfinite(value[0]))]
            else:
                totals, paths = back.best(total, scales, self.paths)
                value = rescaling.restored(record, totals)[0]
                extra = paths[:1] if self.storage is Storage.DENSE else paths
        if self.wanted is not Wanted.PATHS:
            return [*within(0, value), *extra, jnp.asarray(is_wrong)]
        # A sequence of length 0 has one path, whose value is one.
        empty = (x.at[0].set(one) for x, one in zip(filled(algebra.zero, value), algebra.one))
        values = [jnp.where(model.length > 0, *pair) for pair in zip(value, empty)]
        return [*values, *extra, jnp.asarray(is_wrong)]
