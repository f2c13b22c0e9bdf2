"""The trace-back in JAX: the best paths of one sequence, or random ones. Kernels do the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from contract.algorithms.chain.transitions import Listed, Transitions
from contract.execution.operations import filled, fold
from contract.ir.recurrence import Model, argmax_reducer
from contract.ir.reducers.selection import INDEX
from semiring.elements import Parts, either
from semiring.replay import vary_alike

_NONE = INDEX.type(-1)

Choose = Callable[[Any, Any, Any, Parts, Parts], tuple[Any, Any]]
"""From a carry, a time, and the sources and two factors of some terms: a term, and a carry."""


@dataclass(frozen=True)
class TraceBack:
    """`states` has the state of each time, up to a factor."""

    transitions: Transitions
    model: Model
    states: Parts

    def _terms(self, t: Any, j: Any) -> tuple[Any, Any, Parts]:
        """The sources, places and weights of the terms from time `t` into `j`, or into the end."""
        model, transitions, is_last = self.model, self.transitions, t == self.model.length - 1
        sources, (row, column), enters = transitions.into(j)
        moves = tuple(x[jnp.minimum(t, len(x) - 1), row, column] for x in model.transition)
        if not isinstance(transitions, Listed):
            return sources, sources, either(is_last, model.final, moves)
        states = jnp.arange(transitions.size, dtype=INDEX)
        places = row * model.transition[0].shape[-1] + column
        ends, moves = (
            transitions.present(is_last, model.final),
            transitions.present(enters & ~is_last, moves),
        )
        return jax.tree.map(jnp.append, (sources, places, moves), (states, 0 * states, ends))

    def _walk(self, choose: Choose, carry: Any, is_possible: Any) -> tuple[Any, list[Any]]:
        """The last carry, and a path's states, the places of its moves, and its terms."""
        length = self.model.length

        def back(old: Any, t: Any) -> Any:
            following, carry = old
            sources, places, weights = self._terms(t, following)
            k, carry = choose(carry, t, sources, tuple(x[t, sources] for x in self.states), weights)
            exists = (t < length) & (following >= 0) & (k >= 0)
            taken = [jnp.where(exists, x, _NONE) for x in (sources[k], places[k], k)]
            return either(t < length, (taken[0], carry), old), taken

        first = self._varying((is_possible.astype(INDEX) - 1, carry))
        clock = jnp.arange(len(self.states[0]), dtype=INDEX)
        (_, carry), taken = lax.scan(back, first, clock, reverse=True)
        return carry, taken

    def _varying(self, carry: Any) -> Any:
        """A loop's first carry, typed inside `shard_map` as the states are."""
        leaves, structure = jax.tree.flatten(carry)
        *leaves, _ = vary_alike([*map(jnp.asarray, leaves), self.states[0]])
        return jax.tree.unflatten(structure, leaves)

    def draws(self, uniforms: Any, is_possible: Any) -> Any:
        """In log, a path for each row of uniform numbers."""
        ops = self.transitions.ops

        def draw(uniform: Any) -> Any:
            def choose(_: Any, t: Any, __: Any, state: Parts, weights: Parts) -> Any:
                (terms,) = ops.algebra.annihilating_mul(state, weights, ops.captured)
                masses = jnp.exp(terms - terms.max())
                edges = jnp.cumsum(jnp.pad(masses, (1, 0)))
                # Take the last term with weight that starts at or below the point, so that
                # rounding picks no zero.
                reaches = (edges[:-1] <= uniform[t] * edges[-1]) & (masses > 0)
                return jnp.where(reaches, jnp.arange(len(terms), dtype=INDEX), 0).max(), ()

            return self._walk(choose, (), is_possible)[1][0]

        return jax.vmap(draw)(uniforms)

    def _argmax(self, *operands: Parts) -> Any:
        """The index of the best product of the entries of one or two vectors, or -1."""
        ops = self.transitions.ops
        inputs = [(x, (0,)) for parts in operands for x in parts] + [(x, ()) for x in ops.captured]
        return fold(argmax_reducer(ops.algebra, len(operands)), inputs, (), ops.target)[-1]

    def best(self, total: Parts, scales: Parts, count: int) -> tuple[Parts, list[Any]]:
        """The scores of the best paths, rescaled as `total` is, and their states and places."""
        if count > 1:
            return self._ranked(total, scales, count)
        total = tuple(x[None] for x in total)
        _, taken = self._walk(lambda *x: (self._argmax(*x[3:]), ()), (), self._argmax(total) >= 0)
        return total, [x[None] for x in taken[:2]]

    def _ranked(self, total: Parts, scales: Parts, count: int) -> tuple[Parts, list[Any]]:
        """Each runner-up follows a better path from the end back to a *turn*, to another term.

        A list holds the best turns that are not yet taken: their scores, parents, times and terms.
        """
        transitions, model, ops = self.transitions, self.model, self.transitions.ops
        zero, one, parts = ops.algebra.zero, ops.algebra.one, len(total)

        def times(a: Parts, b: Parts) -> Parts:
            operands = [(x, tuple(range(jnp.ndim(x[0])))) for x in (a, b)]
            return ops.contract(operands, max(labels for _, labels in operands))

        def best_first(*lists: Parts) -> Parts:
            """Elements, wide ones too, rank as their parts do in turn."""
            ranked = lax.sort(tuple(map(jnp.concatenate, zip(*lists))), num_keys=parts)
            return tuple(x[::-1][:count] if zero < one else x[:count] for x in ranked)

        def follow(old: Any, rank: Any) -> Any:
            terms, turns, ceiling = old
            *score, parent, turn, other = (x[0] for x in turns)
            exists = self._argmax(tuple(x[:1] for x in turns[:parts])) >= 0

            def choose(carry: Any, t: Any, sources: Any, state: Parts, weights: Parts) -> Any:
                (rest, turns), numbers = carry, jnp.arange(len(sources), dtype=INDEX)
                own = jnp.where(t == turn, other, self._argmax(state, weights))
                k = jnp.where(t > turn, terms[parent, t], own)
                is_turn = exists & (t < turn) & (numbers != k)
                offers = transitions.present(is_turn, times(times(state, weights), rest))
                turns = best_first(turns, (*offers, 0 * numbers + rank, 0 * numbers + t, numbers))
                rest = times(tuple(x[k] for x in weights), rest)
                rest = times(tuple(x[t] for x in scales), rest) if scales else rest
                return k, (times(tuple(x[t, sources[k]] for x in model.steps), rest), turns)

            others = tuple(jnp.append(x[1:], end) for x, end in zip(turns, (*zero, *[_NONE] * 3)))
            (_, turns), (*taken, own) = self._walk(choose, (filled(one, total), others), exists)
            # Rounding could put a turn ahead of its parent. NaN stays for every rank.
            pair = tuple(map(jnp.stack, zip(ceiling, score)))
            is_nan = jnp.stack([x != x for x in ceiling]).any()
            score = either((self._argmax(pair) == 1) | is_nan, ceiling, tuple(score))
            return (terms.at[rank].set(own), turns, score), (score, taken)

        terms = jnp.zeros((count, len(self.states[0])), INDEX)
        root, nothing = (*total, 0, model.length, 0), (*zero, *[_NONE] * 3)
        turns = tuple(jnp.full(count, x).at[0].set(first) for x, first in zip(nothing, root))
        first = self._varying((terms, turns, total))
        return lax.scan(follow, first, jnp.arange(count, dtype=INDEX))[1]
