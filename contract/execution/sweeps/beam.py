"""The k best terms of a network, by a beam search down the steps of one contraction in the base.

A partial term has fixed the labels that the steps above have summed. The best way to complete it
is the product of the entries that it has met, and of the stored results of the subtrees that it has
yet to enter. That bound is exact, so keeping the k best partial terms loses none of the k best.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.execution.contraction import Contraction
from contract.execution.step_builder import Operands, Packed
from contract.execution.sweeps.sample import minimises, stored_steps
from contract.execution.sweeps.traceback import Traceback, digit_table, offsets_of
from contract.ir.program import View
from contract.ir.tape import INDEX
from contract.primitives import concatenate
from semiring.composite import Ranking
from semiring.elements import is_float
from semiring.ranked import TopK
from semiring.replay import vary_alike

WIDTH = 4
"""How many of a step's terms each partial term tries in one pass."""
_PASS_COST, _CANDIDATE_COST, _RANK_COST = 5000, 40, 5
"""Nanoseconds for a pass of the search and for a candidate in it, and for each rank of a term in a
step of `top_k`. They were set on the `questions` benchmarks."""
_COMPILING_COST = 60_000
"""Times k squared, the nanoseconds that compiling such steps adds to each of a thousand calls."""


class _Stop(NamedTuple):
    """A step as the search meets it. Fields of two have one entry for each source."""

    slot: Any
    """Where the step lies on the stack of subtrees that are yet to be entered."""
    depth: Any
    is_pair: Any
    is_operand: Any
    starts: Any
    by_place: Any
    by_term: Any
    """The tables from which `offsets_of` finds a source's entry, for a result's and for a term."""


def is_quicker(contraction: Contraction) -> bool:
    """True if the search applies, and beats steps that carry k values and their winners."""
    algebra, steps = contraction.algebra, contraction.steps
    is_plain = contraction.has_single_terms and not contraction.layouts and not contraction.outer
    if not isinstance(algebra.rules, TopK) or not is_plain or not algebra.commutes:
        return False
    k, outputs = len(algebra.dtypes), contraction.extent(contraction.output)
    passes = sum(-(-contraction.extent(step.summed) // WIDTH) for step in steps)
    searching = passes * (_PASS_COST + _CANDIDATE_COST * outputs * k * (WIDTH + 1))
    terms = sum(map(contraction.terms, range(len(steps))))
    return searching < _RANK_COST * k * terms + _COMPILING_COST * k * k


def best_terms(contraction: Contraction, operands: Operands) -> tuple[Any, Any]:
    """As `decode`, but the indices of a term that does not exist are arbitrary."""
    algebra, k = contraction.algebra.base, len(contraction.algebra.dtypes)
    assert algebra is not None
    base, ranking = replace(contraction, algebra=algebra), Ranking(algebra, ())
    if isinstance(operands, Packed):
        flat = operands.flat[0]
    else:
        flat = concatenate.join([parts[0] for parts in operands], base.target)
    (total,), (entries,), views, _ = stored_steps(base, Packed((lax.stop_gradient(flat),)), ())
    positions, stops = _descent(base, views)
    traceback, row = Traceback(base), {position: i for i, position in enumerate(positions)}
    rows = np.array([row[position] for position in traceback.positions], INDEX)

    def for_output(output: Any, best: Any) -> tuple[Any, Any]:
        exists, terms, places = _search(ranking, k, entries, stops, output)
        # The values are multiplied out from the operands, so that each has its term's derivative.
        values = jnp.where(exists, _product(ranking, flat[places[stops.is_operand]]), ranking.zero)
        order = _best(ranking, values, k)
        choices = jnp.concatenate([jnp.full((1, k), output), terms[rows][:, order]])
        values = jnp.where(best == best, values[order], lax.stop_gradient(best))
        return values, traceback.assignment(choices, base.summed)

    outputs = jnp.arange(total.size, dtype=INDEX)
    found = jax.vmap(for_output, out_axes=-1)(outputs, total.ravel())
    return tuple(x.reshape(*x.shape[:-1], *total.shape) for x in found)


def _descent(contraction: Contraction, views: Sequence[View]) -> tuple[list[int], _Stop]:
    """The steps depth first. The smaller subtree goes first, so that the stack stays short."""
    count, steps = len(contraction.inputs), contraction.steps
    below = [0] * count
    for step in steps:
        below.append(1 + sum(below[i] for i in step.sources))
    positions, stops, stack = [], [], [(len(below) - 1, 0)]
    while stack:
        value, slot = stack.pop()
        step = steps[value - count]
        sources = sorted(step.sources, key=below.__getitem__, reverse=True)
        stack += [(i, slot + side) for side, i in enumerate(sources) if i >= count]
        is_operand = [i < count for i in sources] + [False] * (2 - len(sources))
        pair = views[sources[0]], views[sources[-1]]
        tables = ([(labels, x.stride_of) for x in pair] for labels in (step.kept, step.summed))
        shared = slot, contraction.extent(step.summed), len(sources) == 2, is_operand
        stops.append(_Stop(*shared, [x.offset for x in pair], *tables))
        positions.append(value - count)
    *numbers, by_place, by_term = zip(*stops)
    dtypes: tuple[Any, ...] = INDEX, INDEX, bool, bool, INDEX
    arrays = [np.array(x, dtype) for x, dtype in zip(numbers, dtypes)]
    for pairs in by_place, by_term:
        table = digit_table(contraction, [x for pair in pairs for x in pair])
        arrays.append(table.reshape(len(stops), 2, *table.shape[1:]))
    return positions, _Stop(*arrays)


def _search(ranking: Ranking, k: int, entries: Any, stops: _Stop, output: Any) -> tuple[Any, ...]:
    """Which of the k best terms exist, and at each stop their indices and their sources' places."""
    times, zero, ranks = ranking.times, ranking.zero, jnp.arange(k, dtype=INDEX)
    offsets = jax.vmap(offsets_of, (0, None))

    def descend(state: Any, stop: _Stop) -> Any:
        # For each subtree on the stack, `places` has the entry of its result that a term takes, and
        # `rests` the product of those entries lower in the stack.
        met, places, rests = state
        origins = stop.starts[:, None] + offsets(stop.by_place, places[stop.slot])
        bound = times(met, rests[stop.slot])

        def widen(number: Any, best: Any) -> Any:
            index = number * WIDTH + jnp.arange(WIDTH, dtype=INDEX)
            own = jnp.minimum(index, stop.depth - 1)
            a, b = entries[origins[:, :, None] + offsets(stop.by_term, own)[:, None]]
            scores = times(bound[:, None], jnp.where(stop.is_pair, times(a, b), a))
            offers = jnp.broadcast_arrays(
                jnp.where(index == own, scores, zero), ranks[:, None], own
            )
            every = [jnp.append(old, new) for old, new in zip(best, offers)]
            order = _best(ranking, every[0], k)
            return [x[order] for x in every]

        first = vary_alike([jnp.full_like(met, zero), 0 * ranks, 0 * ranks, met])[:-1]
        passes = (stop.depth - 1) // WIDTH + 1
        scores, parents, terms = lax.fori_loop(INDEX.type(0), passes, widen, list(first))
        taken = origins[:, parents] + offsets(stop.by_term, terms)
        met, places, rests = (x[..., parents] for x in state)
        for is_operand, entry in zip(stop.is_operand, entries[taken]):
            met = jnp.where(is_operand, times(met, entry), met)
        rest = rests[stop.slot]
        rest = jnp.where(stop.is_operand[0], rest, times(rest, entries[taken[0]]))
        places = lax.dynamic_update_slice_in_dim(places, taken - stop.starts[:, None], stop.slot, 0)
        state = jnp.where(scores == zero, zero, met), places, rests.at[stop.slot + 1].set(rest)
        return state, (parents, terms, taken)

    stack = stops.slot.max() + 2, k
    state = (
        jnp.where(ranks == 0, ranking.one, zero),
        jnp.full(stack, output),
        jnp.full(stack, ranking.one),
    )
    state = tuple(vary_alike([*state, entries])[:-1])
    (met, *_), (parents, terms, taken) = lax.scan(descend, state, stops)
    last = vary_alike([ranks, met])[0]
    _, kept = lax.scan(lambda own, parent: (parent[own], own), last, parents, reverse=True)
    terms, taken = jnp.take_along_axis(terms, kept, 1), jnp.take_along_axis(taken, kept[:, None], 2)
    return met != zero, terms, taken


def _best(ranking: Ranking, values: Any, k: int) -> Any:
    """The positions of the k best values, best first. Of tied ones the earlier goes first."""
    keys = lax.stop_gradient(values)
    if not minimises(ranking.algebra.zero):
        keys = 0 - keys if is_float(keys.dtype) else ~keys
    return jnp.argsort(keys, stable=True)[:k]


def _product(ranking: Ranking, factors: Any) -> Any:
    """The product along the first axis, in a tree so that rounding errors stay small."""
    while half := len(factors) // 2:
        pairs = ranking.times(factors[:half], factors[half : 2 * half])
        factors = jnp.concatenate([pairs, factors[2 * half :]])
    return factors[0]
