"""`decode` and `sample` with sparse operands: forward through the actions, and then back."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.execution.contraction import Contraction
from contract.execution.sparse.actions import Action, captured_by
from contract.execution.sparse.contraction import SparseContraction
from contract.execution.sparse.steps import SparseStep
from contract.execution.step_builder import Operands, StepBuilder
from contract.execution.sweeps import decode as decoding
from contract.execution.sweeps.portions import Portion
from contract.execution.sweeps.sample import draw_terms, has_draws, located, terms_at_once
from contract.execution.sweeps.traceback import check_indexable
from contract.ir.indices import Index, digits
from contract.operands.adjacency import Pattern
from semiring.elements import Parts, either, is_float
from semiring.replay import vary_alike

_Known = dict[int, Any]
"""Each walker's index along the labels that are already chosen."""
_Draw = Callable[[Callable[[Any], tuple[list[Any], Any]], Any, int], Any]
"""Draws a term for each walker, from its factors, the most terms and the usual number."""


def decode(contraction: SparseContraction, operands: Operands, captured: Parts) -> tuple[Any, Any]:
    """As `sweeps.decode`."""
    if decoding.ranks(contraction):
        return _best_terms(contraction, contraction.unpacked(operands), captured)
    (actions, made), (patterns, own) = contraction.forward, contraction.patterns(captured)
    winners = []

    def run(action: Action, inputs: list[Parts]) -> Parts:
        if isinstance(work := action.work, SparseStep):
            best, *tables = action.laid_out(work.decode(patterns[action.sources[0]], inputs, own))
            summed = [work.listed.column]
        else:
            assert isinstance(work, Contraction)
            best, indices = decoding.decode(work, inputs, captured_by(work, own))
            summed, tables = list(work.decoded), list(indices)
        winners.append((action.labels, dict(zip(summed, tables))))
        return (best,)

    (value,) = actions.run(made[-1:], contraction.unpacked(operands), run)[made[-1]]
    known = dict(zip(contraction.output, jnp.indices(value.shape, np.int32, sparse=True)))
    known |= winners.pop()[1]
    for labels, tables in reversed(winners):
        for label, x in tables.items():
            known[label] = x.at[tuple(known[k] for k in labels)].get(mode="clip")
    has_winner = (value == value) & (value != contraction.algebra.zero[0])
    return value, _stacked(contraction, known, has_winner)


def _best_terms(
    contraction: SparseContraction, operands: Sequence[Parts], captured: Parts
) -> tuple[Any, Any]:
    """`decode` in `top_k`, on the dense forms of the operands.

    There a NaN would spread through absent entries too, so the steps on the edges look for it.
    """
    zero = contraction.algebra.zero
    admitted = [either(parts[0] == parts[0], parts, zero) for parts in operands]
    dense = contraction.run(*contraction.made_dense, admitted, captured)
    value, indices = decoding.decode(contraction.dense, dense, contraction.patterns(captured)[1])
    if not is_float(value.dtype):
        return value, indices
    is_nan = jnp.isnan(contraction.value(lax.stop_gradient(operands), captured)[0])
    return jnp.where(is_nan, np.nan, value), jnp.where(is_nan, -1, indices)


def sample(
    contraction: SparseContraction,
    operands: Operands,
    captured: Parts,
    key: Any,
    shape: tuple[int, ...],
    spare_bytes: float,
    portion: Portion,
) -> tuple[Any, Any]:
    """As `sweeps.sample`."""
    operands, captured = lax.stop_gradient((contraction.unpacked(operands), captured))
    (actions, made), (patterns, own) = contraction.forward, contraction.patterns(captured)
    values = actions.run(made[-1:], operands, lambda action, xs: action.run(xs, patterns, own))
    total, algebra = values[made[-1]], contraction.algebra
    value = total[0]
    check_indexable(max(parts[0].size for parts in values.values()))
    walkers = jnp.tile(jnp.arange(value.size, dtype=np.int32), math.prod(shape))
    walkers = vary_alike([walkers, value, key])[0]
    known = digits(contraction.output, contraction.sizes, walkers)

    for number, action in reversed(list(enumerate(actions.actions))):

        def draw(factors: Any, depth: Any, usual: int, number: int = number) -> Any:
            def elements(index: Any) -> tuple[Parts, Any]:
                (a, *others), is_present = factors(index[:, None])
                terms = algebra.mul(a, others[0], own) if others else a
                full = len(index), len(walkers)
                return tuple(jnp.broadcast_to(x, full) for x in terms), is_present

            width = terms_at_once(np.array([usual]), len(walkers) * portion.portions, spare_bytes)
            own_key = jax.random.fold_in(key, number)
            return draw_terms(own_key, elements, depth, width, walkers, algebra.zero, portion)

        inputs = [values[i] for i in action.sources]
        if not len(walkers):
            known = dict.fromkeys(contraction.summed, walkers)
        elif isinstance(work := action.work, Contraction):
            known |= _draw_dense(work, inputs, known, draw)
        elif isinstance(work, SparseStep) and work.sums_column:
            known |= _draw_edges(work, patterns[action.sources[0]], inputs, known, draw)
    known = {label: x.reshape(*shape, *value.shape) for label, x in known.items()}
    exists = jnp.broadcast_to(has_draws(total), shape + value.shape)
    return total, _stacked(contraction, known, exists)


def _stacked(contraction: Contraction, known: _Known, exists: Any) -> Any:
    indices = [jnp.where(exists, known[label], -1) for label in contraction.decoded]
    return jnp.array(indices, np.int32).reshape(len(indices), *exists.shape)


def _draw_dense(work: Contraction, inputs: list[Any], known: _Known, draw: _Draw) -> _Known:
    (step,), writer = work.steps, StepBuilder(work)
    if not step.summed:
        return {}
    terms, sizes = writer.terms(writer.values, step.kept, step.summed), writer.builder.sizes
    check_indexable(depth := writer.builder.extent(terms.summed))

    def factors(index: Any) -> tuple[list[Any], Any]:
        views = terms.inputs[:: len(inputs[0])]
        places, is_present = located(views, known | digits(terms.summed, sizes, index))
        pairs = zip(inputs, places)
        return [
            tuple(x.ravel().at[at].get(mode="clip") for x in xs) for xs, at in pairs
        ], is_present

    drawn = draw(factors, depth, depth)
    values = known | digits(terms.summed, sizes, drawn)
    found = {k: terms.removed.get(k, Index.of(k)).at(values) for k in step.summed}
    return {label: jnp.broadcast_to(x, drawn.shape) for label, x in found.items()}


def _draw_edges(
    work: SparseStep, pattern: Pattern, inputs: list[Any], known: _Known, draw: _Draw
) -> _Known:
    (starts, others, order), listed = work.turned(pattern).by_row, work.listed
    row = known.get(listed.row, 0)
    first, stop = (starts.at[at].get(mode="clip") for at in (row, row + 1))

    def along(index: Any) -> Mapping[int, Any]:
        columns, places = (x.at[first + index].get(mode="clip") for x in (others, order))
        return {listed.column: columns, listed.edge: places}

    def factors(index: Any) -> tuple[list[Any], Any]:
        values = {**known, **along(index)}
        found = [
            tuple(x.at[tuple(values.get(k, 0) for k in labels)].get(mode="clip") for x in parts)
            for parts, labels in zip(inputs, (listed.stored, work.dense or ()))
        ]
        return found[:: 1 if work.is_first else -1], index < stop - first

    drawn = draw(factors, jnp.max(stop - first), -(-len(order) // (len(starts) - 1)))
    return {listed.column: along(drawn)[listed.column]}
