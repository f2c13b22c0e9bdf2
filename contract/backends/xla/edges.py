"""The plain lowering of a fold over edges. It holds the terms of a few columns at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.backends.xla.sums import Aligned, sum_terms, unsummed
from contract.ir.edge_fold import EdgeFold, Side
from contract.ir.reducers.masked import Flagged
from contract.operands.adjacency import Adjacency
from semiring.elements import Parts
from semiring.replay import vary_alike

_TERMS_AT_ONCE = 1 << 21


def terms_held(edges: int, width: int) -> int:
    return edges * min(width, max(1, _TERMS_AT_ONCE // edges))


def run_plain(fold: EdgeFold, groups: Adjacency, arrays: Sequence[Any]) -> list[Any]:
    """One item of a fold that has no output of the columns."""
    starts, others, order = groups
    rows = jnp.cumsum(jnp.zeros_like(order).at[starts[1:]].add(1, mode="drop"), dtype=np.int32)
    is_edge = jnp.arange(len(order), dtype=np.int32) < starts[-1]
    ends = {Side.ROW: rows, Side.COLUMN: others}

    def aligned(x: Any, side: Side) -> Aligned:
        if side in ends:
            return Aligned(x.T, lambda x, at: x[at].at[..., ends[side]].get(mode="clip"))
        if side is Side.EDGE:
            return Aligned(x.at[order].get(mode="clip")[None])
        return Aligned(order[None] if side is Side.INDEX else x[None, None])

    inputs = [*map(aligned, arrays, fold.inputs), Aligned(is_edge[None])]
    found = {}
    if Side.EDGE in fold.outputs:
        found[Side.EDGE] = _onto_edges(fold, order, inputs)
    if Side.ROW in fold.outputs:
        found[Side.ROW] = _onto_rows(fold, groups, rows, inputs)
    return [found[side][i] for i, side in enumerate(fold.outputs)]


def _onto_edges(fold: EdgeFold, order: Any, inputs: list[Aligned]) -> list[Any]:
    reducer = Flagged(fold.reducer)
    state = sum_terms(reducer, inputs, order.shape, 0, fold.width, differentiable=True)
    results = reducer.finish(state, unsummed(inputs))
    return [jnp.zeros_like(x[0]).at[order].set(x[0], mode="drop") for x in results]


def _onto_rows(fold: EdgeFold, groups: Adjacency, rows: Any, inputs: list[Aligned]) -> list[Any]:
    (starts, _, order), reducer = groups, Flagged(fold.reducer)
    ranks = jnp.arange(len(order), dtype=np.int32) - starts.at[rows].get(mode="clip")
    ranks, index = jnp.where(inputs[-1].array[0], ranks, 0), order.astype(fold.reducer.index_dtype)
    has_edges = starts[1:] > starts[:-1]
    shared = [x.array[0, 0] if side is Side.ITEM else None for x, side in zip(inputs, fold.inputs)]

    def one_column(column: Any) -> Parts:
        entries = tuple(x.at(column) if x.read else x.array[0] for x in inputs)
        terms = tuple(jnp.broadcast_arrays(*reducer.term(entries, index), index)[:-1])
        totals = _running(reducer, terms, entries, ranks)
        lasts = (x.at[starts[1:] - 1].get(mode="clip") for x in totals)
        state = tuple(jnp.where(has_edges, *pair) for pair in zip(lasts, reducer.identity))
        return reducer.finish(state, (*shared, has_edges))

    at_once = terms_held(len(order), fold.width) // len(order)
    columns = jnp.arange(fold.width, dtype=np.int32)
    return [x.T for x in lax.map(jax.checkpoint(one_column), columns, batch_size=at_once)]


def _running(reducer: Flagged, terms: Parts, inputs: Parts, ranks: Any) -> Parts:
    """Prefix sums in each row, by as many doublings as the longest row needs."""
    longest = ranks.max()

    def add_earlier(x: Parts, shift: Any) -> Parts:
        *earlier, is_term = (jnp.roll(part, shift) for part in x)
        return reducer.merge((*earlier, is_term & (ranks >= shift)), x, inputs)

    def double(x: Parts, shift: Any) -> tuple[Parts, None]:
        return lax.cond(shift <= longest, add_earlier, lambda x, _: x, x, shift), None

    shifts = 1 << np.arange((len(ranks) - 1).bit_length(), dtype=np.int32)
    return lax.scan(jax.checkpoint(double), tuple(vary_alike(terms)), shifts)[0]
