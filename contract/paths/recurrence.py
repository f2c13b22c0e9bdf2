"""A chain's pass over time as a routine."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.kernels import chain, operations, scaled, shortlist
from contract.kernels.arithmetic import lanes_for
from contract.kernels.chain import Rules, Wanted
from contract.kernels.costs import Recipe
from contract.kernels.formulas import lanes_within
from contract.kernels.host import THREADS
from contract.kernels.launch import Call
from contract.paths.matrices import Operations, fold
from contract.paths.routine import Routine, Shapes, count_items, unit_of
from contract.program import Buffer
from contract.reducers.base import traced
from contract.reducers.choice import reducer_for
from contract.reducers.selection import INDEX, Selection
from semiring.algebra import Algebra, specialise
from semiring.builtins import PLUS_TIMES
from semiring.elements import Parts, is_float
from semiring.expression import trace
from semiring.recognition import Known

_TASK_TERMS = 1 << 17


class Model(NamedTuple):
    """A chain's arguments. Shared transitions have 1 for their axis of time."""

    start: Parts
    transition: Parts
    steps: Parts
    length: Any
    captured: Parts

    @staticmethod
    def of(arrays: Sequence[Any], algebra: Algebra) -> Model:
        n, flat = len(algebra.dtypes), tuple(arrays)
        return Model(flat[:n], flat[n : 2 * n], flat[2 * n : 3 * n], flat[3 * n], flat[3 * n + 1 :])

    @property
    def arrays(self) -> Parts:
        return (*self.start, *self.transition, *self.steps, self.length, *self.captured)


def is_log(algebra: Algebra) -> bool:
    is_built_in = (algebra.known_add, algebra.known_mul) == (Known.LOGADDEXP, Known.PLUS)
    return is_built_in and not algebra.captured


def _rescales(algebra: Algebra) -> int:
    if algebra.known_mul is not Known.PLUS or not is_float(algebra.dtypes[0]):
        return 0
    directions: dict[Known | None, int] = {Known.MAX: 1, Known.LOGADDEXP: 1, Known.MIN: -1}
    return directions.get(algebra.known_add, 0)


@dataclass(frozen=True)
class Recurrence(Routine):
    """Takes a `Model`'s arrays, and gives the value's parts and what else is `wanted`."""

    algebra: Algebra
    backend: str
    wanted: Wanted

    shares = True

    def results(self, shapes: Shapes) -> list[Buffer]:
        dtypes = self.algebra.dtypes
        steps = shapes[2 * len(dtypes)]
        extra = {
            Wanted.PATH: [Buffer(steps[:1], INDEX)],
            Wanted.MESSAGES: [Buffer(steps, dtypes[0])],
        }
        return [Buffer((), dtype) for dtype in dtypes] + extra.get(self.wanted, [])

    def call(self, shapes: Shapes) -> Call | None:
        unit, rules = unit_of(self.backend), _rules(self.algebra, self.wanted)
        if unit is None or operations.unsupported(rules.total.expressions):
            return None
        parts, items = len(self.algebra.dtypes), count_items(shapes)
        (_, moves, _, _), (_, time, size) = shapes[parts], shapes[2 * parts]
        lanes = lanes_within(size, lanes_for(rules.total, unit))
        prunes = unit.prunes and moves == 1 and time >= shortlist.LEAST_STEPS
        recipes = [Recipe(chain.build, (rules, size, lanes, self.wanted, prunes))]
        if is_log(self.algebra) and moves == 1:
            sums = traced(reducer_for(specialise(PLUS_TIMES, self.algebra.dtypes)[0], 2, True))
            recipes.insert(0, Recipe(scaled.build, (sums, size, lanes, self.wanted)))
        terms = items * time * max(size, 16) ** 2
        share = -(-items // max(1, min(terms // _TASK_TERMS, 4 * THREADS)))
        words = chain.describe(shapes, parts, items, share)
        return self.one_step(shapes, tuple(recipes), -(-items // share), words)

    def plain(self, *arrays: Any) -> list[Any]:
        algebra, model = self.algebra, Model.of(arrays, self.algebra)
        ops, rescales = Operations(algebra, model.captured, self.backend), _rescales(algebra)
        time, is_shared = len(model.steps[0]), len(model.transition[0]) == 1

        def within(t: Any, parts: Parts) -> Parts:
            """What lies past the end must not reach even a derivative."""
            return tuple(jnp.where(t < model.length, x, one) for x, one in zip(parts, algebra.one))

        def times(a: Parts, b: Parts) -> Parts:
            return ops.contract([(a, (0,)), (b, (0,))], (0,))

        def total(*operands: tuple[Parts, tuple[int, ...]], kept: tuple[int, ...]) -> Any:
            """The sum over label 0, and the winner if a path is wanted."""
            if self.wanted is not Wanted.PATH:
                return ops.contract(operands, kept), None
            inputs = [(x, labels) for (x,), labels in operands] + [(x, ()) for x in model.captured]
            reducer = Selection(algebra, len(operands), indexed=True)
            value, winner = fold(reducer, inputs, kept, self.backend)
            return (value,), winner

        shared = within(1, tuple(x[0] for x in model.transition))

        def advance(carry: Any, inputs: Any) -> Any:
            (old, offset), (t, step, matrix) = carry, inputs
            state, is_live = old, t < model.length
            if rescales:
                peak = lax.stop_gradient(rescales * (rescales * state[0]).max())
                shift = jnp.where(jnp.isfinite(peak) & is_live, peak, 0)
                state, offset = (state[0] - shift,), _add_exactly(offset, shift)
            matrix = shared if is_shared else within(t, matrix)
            message, winners = total((state, (0,)), (matrix, (0, 1)), kept=(1,))
            new = tuple(
                jnp.where(is_live, x, y) for x, y in zip(times(message, within(t, step)), old)
            )
            return (new, offset), message[0] if self.wanted is Wanted.MESSAGES else winners

        clock = jnp.arange(time, dtype=INDEX)
        state = times(within(0, model.start), within(0, tuple(x[0] for x in model.steps)))
        offset = (lax.full_like(state[0], 0, shape=()),) * 2
        inputs = (
            clock[1:],
            tuple(x[1:] for x in model.steps),
            None if is_shared else model.transition,
        )
        (state, offset), kept = lax.scan(jax.checkpoint(advance), (state, offset), inputs)
        value, last = total((state, (0,)), kept=())
        if rescales:
            value = (value[0] + offset[1] + offset[0],)
        results = list(within(0, value))
        if self.wanted is Wanted.PATH:
            results.append(_trace_back(last, kept, model.length))
        elif self.wanted is Wanted.MESSAGES:
            messages = jnp.concatenate([model.start[0][None], kept])
            results.append(jnp.where(clock[:, None] < model.length, messages, 0))
        return results


def _add_exactly(total: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
    """Add to a sum that is kept as its rounded value and the error of that."""
    x, high = x + total[1], total[0] + (x + total[1])
    taken = high - total[0]
    return high, jnp.where(jnp.isfinite(high), (total[0] - (high - taken)) + (x - taken), 0)


def _trace_back(last: Any, winners: Any, length: Any) -> Any:
    def back(current: Any, inputs: Any) -> Any:
        t, row = inputs
        return jnp.where((t < length) & (current >= 0), row[current], current), current

    clock = jnp.arange(len(winners) + 1, dtype=INDEX)
    first, rest = lax.scan(back, last, (clock[1:], winners), reverse=True)
    return jnp.where(clock < length, jnp.concatenate([first[None], rest]), np.int32(-1))


@functools.lru_cache(maxsize=256)
def _rules(algebra: Algebra, wanted: Wanted) -> Rules:
    total, times = (replace(reducer_for(algebra, 2, sums), trusting=True) for sums in (True, False))
    pick = Selection(algebra, 2, trusting=True, indexed=True)

    def is_outside(*parts: Any) -> Parts:
        return tuple(algebra.outside(x) for x in parts if is_float(x.dtype))

    return Rules(
        traced(total),
        traced(times),
        traced(pick) if wanted is Wanted.PATH else None,
        trace(lambda: algebra.one, ()),
        trace(is_outside, algebra.dtypes),
        algebra.captured,
        _rescales(algebra),
    )
