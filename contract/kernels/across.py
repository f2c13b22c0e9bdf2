"""The thin nest whose lanes lie across outputs. It takes any fold, and packs nothing.

A vector is a few positions of the innermost output axes, and a block is a table of vectors. The
summed axes are walked a few terms at a time over a whole block, so reads stay in long runs.
"""

from __future__ import annotations

import functools

from contract.kernels import axes
from contract.kernels.arithmetic import (
    Arithmetic,
    State,
    is_light,
    load_state,
    reads,
    store_state,
)
from contract.kernels.axes import Axes, Cursor
from contract.kernels.builder import I64, Function
from contract.kernels.memory import CONTIGUOUS, SCATTERED, UNIFORM, Lanes, stack
from contract.reducers.base import Traced

_VECTORS = 128
_TERMS = 16


def unroll_for(reducer: Traced) -> int:
    """Vectors in flight: enough to hide an addition's latency, and the branch on their pattern."""
    return 4 if is_light(reducer) else 2


def patterns(kept: Axes, lanes: int, views: int) -> tuple[list[int], list[list[int]], Axes]:
    """Each view's mode and lane offsets, and the axes left over. Spare lanes repeat the last."""
    offsets, rest = axes.take(kept, lanes, views)
    offsets = [row + row[-1:] * (lanes - len(row)) for row in offsets]
    ramp = list(range(lanes))
    modes = [CONTIGUOUS if row == ramp else SCATTERED if any(row) else UNIFORM for row in offsets]
    return modes, offsets, rest


@functools.lru_cache(maxsize=4096)
def describe(
    kept: Axes, summed: Axes, views: int, lanes: int, unroll: int, tasks: int
) -> tuple[int, list[int]]:
    """The number of tasks, at most `tasks`, and the kernel's words."""
    modes, offsets, rest = patterns(kept, lanes, views)
    # A short table is quicker to build, and a long one pays only where there is depth to stream.
    most = _VECTORS if axes.visits(summed) > _TERMS else _VECTORS // 4
    vectors, outer = axes.take(rest, max(unroll, min(most, axes.visits(rest) // tasks)), views)
    count = len(vectors[0])
    table = [offset for row in vectors for offset in row + row[-1:] * (-count % unroll)]
    blocks = axes.visits(outer)
    share = -(-blocks // tasks)
    fields = (blocks, share, count, axes.visits(summed), *modes)
    lane_table = [offset for row in offsets for offset in row]
    return -(-blocks // share), axes.encode(fields, (outer, summed, lane_table, table))


def build(reducer: Traced, lanes: int) -> Function:
    function = Function("kernel", 3)
    addresses, words, task = function.args
    arithmetic = Arithmetic(function, reducer)
    pointers = arithmetic.pointers(addresses)
    views, unroll = len(pointers), unroll_for(reducer)
    fields, (outer_axes, summed_axes, lane_table, table) = axes.decode(words, 4 + views, 4)
    blocks, share, count, depth, *modes = fields
    padded = (count + (unroll - 1)) & -unroll
    pattern = [Lanes(lane_table + view * lanes, modes[view], lanes) for view in range(views)]
    vectors = [table + padded * view for view in range(views)]

    absorbed = reads(reducer, reducer.absorb)
    outer, summed = Cursor(outer_axes, views, range(views)), Cursor(summed_axes, views, absorbed)
    terms = {view: stack(function, I64, _TERMS) for view in absorbed}
    saved = [stack(function, dtype, _VECTORS * lanes) for dtype in arithmetic.state_dtypes]
    states = [State(arithmetic.identity(lanes)) for _ in range(unroll)]

    outer.seek(task * share)
    summed.seek(0)
    with function.loop(task * share, blocks.min(task * share + share)):
        starts = [pointer + outer.offset(view) for view, pointer in enumerate(pointers)]
        with function.loop(0, depth, _TERMS) as first:
            length = (depth - first).min(_TERMS)
            summed.fill(terms, length)
            with function.loop(0, padded, unroll) as v:
                with function.either(first.equals(0)) as otherwise:
                    for state in states:
                        state.set(arithmetic.identity(lanes))
                    otherwise()
                    for u, state in enumerate(states):
                        state.set(load_state(saved, (v + u) * lanes, lanes))
                at = {i: [vectors[i][v + u] for u in range(unroll)] for i in absorbed}
                with function.loop(0, length) as k:
                    loaded = {}
                    for i in absorbed:
                        term = starts[i] + terms[i][k]
                        loaded[i] = pattern[i].load([term + offset for offset in at[i]])
                    for u, state in enumerate(states):
                        known = arithmetic.given({i: loaded[i][u] for i in absorbed})
                        state.set(arithmetic.absorb(state.get(), known, first + k))
                for u, state in enumerate(states):
                    store_state(saved, (v + u) * lanes, state.get())

        with function.loop(0, count) as v:
            needed = reads(reducer, reducer.finish)
            inputs = {i: pattern[i].load([starts[i] + vectors[i][v]])[0] for i in needed}
            state_now = load_state(saved, v * lanes, lanes)
            results = arithmetic.finish(state_now, arithmetic.given(inputs))
            for view, result in zip(arithmetic.outputs, results):
                pattern[view].store(starts[view] + vectors[view][v], result)
        outer.advance()
    return function
