"""Exact samples, by forward filtering and backward sampling.

The last part of an element is a logit, and in log there is no other. In `log_counting` a *level*
comes before it, and only the terms at the best level are drawn.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.execution.contraction import Contraction
from contract.execution.step_builder import Operands, StepBuilder, Views
from contract.execution.steps import Step
from contract.execution.sweeps.portions import Portion
from contract.execution.sweeps.traceback import (
    Traceback,
    as_stepped,
    check_indexable,
    offsets,
    offsets_of,
)
from contract.ir.indices import digits
from contract.ir.program import Fold, Labels, ProgramBuilder, View
from contract.ir.reducers.choice import reducer_for
from contract.ir.reducers.selection import INDEX
from contract.ir.reindexing import solved
from semiring.elements import Parts
from semiring.replay import vary_alike

_Locate = Callable[[Any], tuple[list[Any], Any]]
"""For some terms and each walker, where the factors lie among the entries, and if they exist."""
_MOST_WEIGHTS = 1 << 21
"""The most weights of terms to hold at once, unless two for each walker are more."""
_BYTES_PER_WEIGHT = 64
"""An estimate of the temporaries that XLA makes for each weight."""
_WALKER_COST, _PASS_COST = 8, 500
"""Estimates, in weights, of a pass's overhead for each walker and of its fixed overhead."""


def sample(
    contraction: Contraction,
    operands: Operands,
    captured: Parts,
    key: Any,
    shape: tuple[int, ...],
    spare_bytes: float,
    portion: Portion,
) -> tuple[Parts, jax.Array]:
    """The value, and draws with the axes (`contraction.summed`, *shape, *output).

    The draws are -1 unless the value `has_draws`.
    """
    algebra, traceback = contraction.algebra, Traceback(contraction)
    operands, captured = lax.stop_gradient((operands, captured))
    value, entries, views, builder = stored_steps(contraction, operands, captured)
    steps = [contraction.steps[i] for i in traceback.positions]
    terms = [solved(builder, [views[i] for i in step.sources], *step[2:]) for step in steps]
    walkers = jnp.tile(jnp.arange(value[0].size, dtype=INDEX), math.prod(shape))
    choices = jnp.pad(walkers[None], ((0, len(steps)), (0, 0)))
    depths = np.array([builder.extent(own.summed) for own in terms], INDEX)
    width = terms_at_once(depths, walkers.size * portion.portions, spare_bytes)

    def draw(choices: Any, step_key: Any, depth: Any, is_pair: Any, locate: _Locate) -> Any:
        """Each walker's draw among a step's terms."""

        def elements(index: Any) -> tuple[Parts, Any]:
            places, is_present = locate(index)
            a, b = (tuple(x[at] for x in entries) for at in (places[0], places[-1]))
            return _where(is_pair, algebra.mul(a, b, captured), a), is_present

        return draw_terms(step_key, elements, depth, width, choices[0], algebra.zero, portion)

    def back(choices: Any, step: Any) -> tuple[Any, None]:
        row, step_key, depth, is_pair, sides = step
        rows = [(start + offsets(kept, choices), summed) for start, kept, summed in sides]

        def locate(index: Any) -> tuple[list[Any], Any]:
            return [offsets_of(summed, index)[:, None] + at for at, summed in rows], True

        drawn = draw(choices, step_key, depth, is_pair, locate)
        return lax.dynamic_update_index_in_dim(choices, drawn, row, 0), None

    def back_through_stencil(choices: Any, at: int, step_key: Any) -> Any:
        step, own, sizes = steps[at], terms[at], builder.sizes
        kept = traceback.values(step.kept, choices)

        def locate(index: Any) -> tuple[list[Any], Any]:
            return located(own.inputs, kept | digits(own.summed, sizes, index[:, None]))

        drawn = draw(choices, step_key, depths[at], len(step.sources) == 2, locate)
        return choices.at[at + 1].set(as_stepped(step, own, sizes, kept, drawn))

    def side(steps: list[Step], which: int) -> tuple[np.ndarray, ...]:
        own = [views[step.sources[which]] for step in steps]
        pairs = [(contraction.strides(view.labels), step.summed) for view, step in zip(own, steps)]
        return (
            np.array([view.offset for view in own], INDEX),
            traceback.table(
                [{k: s for k, s in each.items() if k not in summed} for each, summed in pairs]
            ),
            traceback.table([{k: each[k] for k in summed} for each, summed in pairs]),
        )

    if steps and walkers.size:
        rows, keys = np.arange(1, len(choices), dtype=INDEX), jax.random.split(key, len(steps))
        is_pair = np.array([len(step.sources) == 2 for step in steps])
        choices = vary_alike([choices, *value, keys])[0]
        is_stencil = [not contraction.layouts.keys().isdisjoint(step.sources) for step in steps]
        for flag, run in itertools.groupby(range(len(steps)), is_stencil.__getitem__):
            if flag:
                for at in run:
                    choices = back_through_stencil(choices, at, keys[at])
                continue
            first, *others = run
            part = slice(first, first + 1 + len(others))
            sides = side(steps[part], 0), side(steps[part], -1)
            each = rows[part], keys[part], depths[part], is_pair[part], sides
            choices, _ = lax.scan(back, choices, each)
    labels = contraction.summed
    draws = traceback.assignment(choices, labels).reshape(len(labels), *shape, *value[0].shape)
    return value, jnp.where(has_draws(value), draws, -1)


def has_draws(value: Parts) -> Any:
    """True where the terms behind a value have a distribution."""
    return jnp.isfinite(value[-1])


def stored_steps(
    contraction: Contraction, operands: Operands, captured: Parts
) -> tuple[Parts, Parts, list[View], ProgramBuilder]:
    """The value, and for each part a flat array with the operands and the other steps' results.

    The views are those of one part, and say where each value lies in any of the arrays.
    """
    algebra, steps = contraction.algebra, contraction.steps
    writer = StepBuilder(contraction, operands)
    builder, count = writer.builder, len(algebra.dtypes)
    behind = [builder.behind(views[0]) for views in writer.values]
    axes = [*(x.labels for x in behind), *(x.kept for x in steps[:-1])]
    values = list(zip(*(builder.packed(axes, dtype) for dtype in algebra.dtypes)))
    check_indexable(builder.buffers[-1].shape[0])
    values.append(tuple([builder.array(contraction.output, dtype) for dtype in algebra.dtypes]))

    def write(sources: list[Views], result: Views, summed: Labels) -> None:
        inputs, summed, _ = writer.terms(sources, result[0].labels, summed)
        reducer = reducer_for(algebra, len(sources), bool(summed))
        builder.folds.append(Fold(reducer, inputs, result, summed))

    for i, (operand, stored) in enumerate(zip(writer.values, behind)):
        write([tuple([View(x.buffer, x.dtype, *stored[2:]) for x in operand])], values[i], ())
        if coordinates := operand[0].coordinates:
            values[i] = tuple([view.through(coordinates) for view in values[i]])
    for step, views in zip(steps, values[len(behind) :]):
        write([values[i] for i in step.sources], views, step.summed)
    found = writer.run([*values[-1], *values[0]], captured)
    return tuple(found[:count]), tuple(found[count:]), [views[0] for views in values], builder


def located(views: Sequence[View], values: Mapping[int, Any]) -> tuple[list[Any], Any]:
    """Where the entry of each view lies at these values of the labels, and if all are present."""
    is_present = jnp.ones(jnp.broadcast_shapes(*map(jnp.shape, values.values())), bool)
    for x in (x for view in views for x in view.coordinates):
        is_present &= (x.index.at(values) >= 0) & (x.index.at(values) < x.size)
    return [jnp.where(is_present, view.position.at(values), 0) for view in views], is_present


def draw_terms(
    key: Any,
    elements: Callable[[Any], tuple[Parts, Any]],
    depth: Any,
    width: int,
    walkers: Any,
    zero: Parts,
    portion: Portion,
) -> Any:
    """Each walker's draw among `depth` terms, which go `width` at a time.

    `elements` gives the terms at some indices as [index, walker], and whether they are present.
    """

    def more(i: Any, state: Parts) -> Parts:
        index = i * width + jnp.arange(width, dtype=INDEX)
        inside, between = jax.random.split(jax.random.fold_in(key, i))
        terms, is_present = elements(jnp.minimum(index, depth - 1))
        counts = (index < depth)[:, None] & (terms[-1] == terms[-1]) & is_present
        *levels, logits = _where(counts, terms, zero)
        best = [x.min(0) if minimises(zero) else x.max(0) for x in levels]
        logits = jnp.where(levels[0] == best[0], logits, -np.inf) if levels else logits
        peak, mass, drawn = _draw(
            logits, index, portion.noise(jax.random.uniform, inside, logits[0])
        )

        def score() -> Any:
            return jnp.log(mass) + portion.noise(gumbel, between, mass)

        return race(zero, state, (*best, peak, lax.cond(depth > width, score, lambda: mass), drawn))

    state = tuple(jnp.full_like(walkers, x, x.dtype) for x in no_draw(zero))
    return lax.fori_loop(INDEX.type(0), (depth - 1) // width + 1, more, state)[-1]


def terms_at_once(depths: np.ndarray, walkers: int, spare_bytes: float) -> int:
    """How many terms to weigh at a time, trading wasted weights against passes of the loop."""
    most = min(_MOST_WEIGHTS, spare_bytes / _BYTES_PER_WEIGHT)
    widths = [w for w in (2, 4, 8, 16, 32, 64, 256) if w == 2 or w * walkers <= most]
    costs = {w: (w + _WALKER_COST) * walkers + _PASS_COST for w in widths}
    return min(widths, key=lambda w: int(np.sum(-(-depths // w))) * costs[w])


def _draw(logits: Any, index: Any, uniform: Any) -> Parts:
    """The largest of a few logits, their total weight relative to it, and the index drawn."""
    peak = logits.max(0)
    weights = jnp.exp(logits - jnp.where(jnp.isfinite(peak), peak, 0))
    edges = lax.associative_scan(jnp.add, jnp.pad(weights, ((1, 0), (0, 0))))
    point = uniform * edges[-1]
    # Take the last term with weight that starts at or below the point, so rounding picks no zero.
    drawn = jnp.where((edges[:-1] <= point) & (weights > 0), index[:, None], 0).max(0)
    return peak, edges[-1], drawn


def minimises(zero: Parts) -> bool:
    """True if the least level is the best. That of zero is the worst."""
    return bool(zero[0] > 0)


def no_draw(zero: Parts) -> Parts:
    """What `race` takes for a group with no terms."""
    return *zero, zero[-1].dtype.type(0), INDEX.type(0)


def race(zero: Parts, a: Parts, b: Parts) -> Parts:
    """The better of two groups of terms, each as its level if any, a peak, a score and its draw.

    Peak plus score is the group's log mass plus `gumbel` noise, so it wins in proportion to its
    mass, and no running sum can lose digits. The two stay apart since a large peak would round the
    score away. A peak of NaN or +inf wins.
    """
    wins = ((b[-3] - a[-3]) + (b[-2] - a[-2]) > 0) | (b[-3] != b[-3])
    if len(zero) > 1:
        wins = jnp.where(a[0] == b[0], wins, b[0] < a[0] if minimises(zero) else b[0] > a[0])
    return _where(wins, b, a)


def _where(flags: Any, a: Parts, b: Parts) -> Parts:
    return tuple(jnp.where(flags, x, y) for x, y in zip(a, b))


def gumbel(key: Any, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Gumbel noise from 64 random bits. The largest of many needs more than float32's 23."""
    high, low = jax.random.bits(key, (2, *shape), np.uint32).astype(dtype)
    uniform = (high + (low + 0.5) * 2.0**-32) * 2.0**-32
    return -jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - np.finfo(dtype).epsneg)))
