"""The winning terms of each output: record every step's winners, then follow them back.

In `top_k` each value has k ranks. A step's winner then also names the rank that it takes from each
source, so the traceback treats the ranks as further labels, and follows k walkers from an output.
Where there are few outputs, `beam` is quicker.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from contract.execution.contraction import Contraction
from contract.execution.operations import fold
from contract.execution.step_builder import Operands, StepBuilder
from contract.execution.steps import Step
from contract.execution.sweeps import beam
from contract.execution.sweeps.traceback import Traceback, as_stepped, check_indexable
from contract.execution.sweeps.walk import Walk
from contract.ir.indices import digits
from contract.ir.program import Fold
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.choice import reducer_for
from contract.ir.reducers.mapped import MappedSelection
from contract.ir.reducers.ranked import IndexedTopK, Ranked
from contract.ir.reducers.selection import INDEX, Selection
from contract.ir.reducers.tangents import Formula
from contract.ir.reindexing import Terms
from contract.primitives.concatenate import is_many
from contract.primitives.program import run_fold
from semiring.elements import Parts
from semiring.ranked import TopK


def ranks(contraction: Contraction) -> tuple[int, ...]:
    """The axes that go in front of a decoded output: one of k in `top_k`, and otherwise none."""
    algebra = contraction.last_algebra
    return (len(algebra.dtypes),) if isinstance(algebra.rules, TopK) else ()


def only_index(contraction: Contraction, value: Any) -> jax.Array:
    """The winner's index along a label of size 1: 0, or -1 where the value is zero or NaN."""
    zero = contraction.algebra.zero[0]
    if not is_many(len(contraction.steps), contraction.target):
        return _only_index(zero, value)
    # All else in a network is a kernel, and XLA would take 20 ms to compile this one operation.
    reducer = Formula(_only_index, (zero.dtype, value.dtype), INDEX)
    labels = tuple(range(value.ndim))
    inputs = [(zero, ()), (value, labels)]
    return run_fold(reducer, inputs, labels, (), contraction.target.for_long_programs)[0]


def _only_index(zero: Any, value: Any) -> jax.Array:
    return jnp.where((value == value) & (value != zero), INDEX.type(0), INDEX.type(-1))


def decode(
    contraction: Contraction, operands: Operands, captured: Parts = ()
) -> tuple[jax.Array, jax.Array]:
    """The value, and along a new first axis the winner's index for each of `contraction.decoded`.

    Both have the `ranks` in front of the output's axes. Indices are -1 where no term wins.
    """
    if beam.is_quicker(contraction):
        value, found = beam.best_terms(contraction, operands)
        return value, jnp.where(_only_index(contraction.algebra.zero[0], value) < 0, -1, found)
    walked = _with_ranks(contraction) if ranks(contraction) else contraction
    traceback, last = Traceback(walked), len(contraction.steps) - 1
    earlier = [i for i in traceback.positions if i != last]
    value, final, flat, starts = _forward(contraction, traceback, operands, captured)
    if len(walked.decoded) == 1 and final is not None and not earlier:
        return value, final[None]  # The last step's winners are the answer.

    labels, only = contraction.decoded, only_index(contraction, value)
    walk = Walk(traceback, tuple(starts), labels)
    arrays = [x if x is None else x.ravel() for x in (only, flat, final)]
    if earlier and is_many(len(contraction.steps), contraction.target):
        (found,) = walk(*(x[None] for x in arrays if x is not None))
    else:
        (found,) = walk.plain(*arrays)
    return value, found.reshape(len(labels), *value.shape)


def merged(contraction: Contraction, captured: Parts, old: Parts, new: Parts) -> Parts:
    """The result of `decode` for two sets of terms, from that for each. In a tie, `old` wins."""
    if not ranks(contraction):
        (best,) = contraction.operations(captured, contraction.decoded).add(old[:1], new[:1])
        return best, jnp.where(best == best, jnp.where(best == old[0], old[1], new[1]), -1)
    both, k = jnp.stack([old[0], new[0]], 1), len(old[0])
    labels = tuple(range(both.ndim - 1))
    inputs = [(part, labels) for part in both]
    found = fold(_winners(contraction, 1), inputs, labels[1:], contraction.target)
    places = jnp.stack(found[k:])[None]
    indices = jnp.take_along_axis(jnp.concatenate([old[1], new[1]], 1), places, 1, mode="clip")
    return jnp.stack(found[:k]), jnp.where(places < 0, -1, indices)


def _forward(
    contraction: Contraction, traceback: Traceback, operands: Operands, captured: Parts
) -> tuple[Any, Any, Any, list[int]]:
    """The value, the last step's winners, those of the others in one array, and their starts there.

    Either set of winners is None if no such step is on the `traceback`.
    """
    steps, dtypes, last = contraction.steps, contraction.algebra.dtypes, len(contraction.steps) - 1
    writer, k = StepBuilder(contraction, operands), len(dtypes)
    builder, earlier = writer.builder, [i for i in traceback.positions if i != last]
    views = builder.packed([steps[i].kept for i in earlier for _ in dtypes], INDEX)
    check_indexable(builder.buffers[-1].shape[0])
    winners = {i: views[at * k : at * k + k] for at, i in enumerate(earlier)}
    if last in traceback.positions:
        winners[last] = [builder.array(contraction.output, INDEX) for _ in dtypes]
    renumbered: dict[int, Terms] = {}
    for i, step in enumerate(steps):
        values = [writer.values[source] for source in step.sources]
        if i not in winners:
            writer.values.append(writer.multiply(values, step.kept, step.summed))
            continue
        terms = writer.terms(values, step.kept, step.summed)
        renumbered |= {i: terms} if terms.summed != step.summed else {}
        writer.values.append(best := tuple([builder.array(step.kept, dtype) for dtype in dtypes]))
        reducer = _winners(contraction, len(values))
        builder.folds.append(Fold(reducer, terms.inputs, (*best, *winners[i]), terms.summed))
    found = writer.run([*writer.values[-1], *winners.get(last, ()), *views[:1]], captured)

    def joined(parts: list[Any]) -> Any:
        return jnp.stack(parts) if ranks(contraction) else parts[0]

    final = joined(found[k : 2 * k]) if last in winners else None
    flat: Any = found[-1] if earlier else None
    for i, terms in renumbered.items():
        start, size = winners[i][0].offset, contraction.extent(steps[i].kept)
        if i == last:
            final = _renumbered(steps[i], terms, builder.sizes, final, k)
        else:
            own = _renumbered(steps[i], terms, builder.sizes, flat[start : start + k * size], k)
            flat = lax.dynamic_update_slice(flat, own, (start,))
    return joined(found[:k]), final, flat, [x.offset for x in views[::k]]


def _renumbered(step: Step, terms: Terms, sizes: list[int], winners: Any, k: int) -> Any:
    """Winners among the `terms` of a stencil, as the step's own summed labels count them."""
    kept = digits(step.kept, sizes, jnp.arange(winners.size // k, dtype=INDEX))
    places, own = k ** len(step.sources), winners.reshape(k, -1)
    index = as_stepped(step, terms, sizes, kept, own // places)
    return jnp.where(own < 0, -1, index * places + own % places).reshape(winners.shape)


@functools.lru_cache(maxsize=8)
def _winners(contraction: Contraction, arity: int) -> Reducer:
    """The reducer that gives the parts of a step's result, and then the winner of each."""
    algebra, mapper = contraction.last_algebra, contraction.mapper
    if mapper:
        dtypes = mapper.dtypes
        return MappedSelection(
            algebra, len(dtypes), indexed=True, mapper=mapper.operator, operand_dtypes=dtypes
        )
    if isinstance(step := reducer_for(algebra, arity, True), Ranked):
        return step.recast(IndexedTopK)
    return Selection(algebra, arity, indexed=True)


def _with_ranks(contraction: Contraction) -> Contraction:
    """The steps with a label for each value's rank, which is summed where that value is read."""
    first, count = len(contraction.sizes), len(contraction.inputs)
    steps = tuple(
        step._replace(
            kept=(first + count + position, *step.kept),
            summed=(*step.summed, *(first + i for i in step.sources)),
        )
        for position, step in enumerate(contraction.steps)
    )
    sizes = contraction.sizes + ranks(contraction) * (count + len(steps))
    return replace(contraction, output=steps[-1].kept, sizes=sizes, steps=steps, outer=None)
