"""The thin loop nest, whose lanes lie across outputs. It takes any fold, and packs nothing.

A vector is a few positions of the innermost output axes, and a block is a table of vectors. The
summed axes are walked a few terms at a time over a whole block, so memory is read in long streams.
"""

from __future__ import annotations

import functools
import itertools
import operator

from contract.backends.cpu.host import THREADS
from contract.backends.cpu.packing.lanes import CONTIGUOUS, split_off
from contract.backends.cpu.packing.permuting import PermutingPattern, lay_lanes_of
from contract.backends.cpu.products.costs import STORE, Option, access, traits, unroll_for
from contract.backends.cpu.runtime import cursor
from contract.backends.cpu.runtime.cursor import Cursor
from contract.backends.cpu.runtime.launch import Launch, Recipe
from contract.backends.llvm import axes
from contract.backends.llvm.arithmetic import Arithmetic, Bindings, State
from contract.backends.llvm.axes import Axes, Axis
from contract.backends.llvm.builder import I64, Function, Value
from contract.backends.llvm.cascade import Cascade
from contract.backends.llvm.memory import Pointer, load, stack, store
from contract.backends.target import VectorUnit
from contract.ir.reducers.base import Reducer
from contract.ir.tracing import TracedReducer, reads, traced

_VECTORS, _TERMS = 128, 16
"""The most vectors in a block, and the most terms that are walked over it at a time."""
_SHALLOW = 64
"""A sum of more terms than this is deep enough for streaming to matter more than set-up."""
_STREAM = 1 << 16
"""From this many terms on, an input that is read once is taken to come from beyond the cache."""


def option(reducer: Reducer, kept: Axes, summed: Axes, unit: VectorUnit, most: int = 64) -> Option:
    """The cost and the launch, with at most `most` lanes."""
    lanes, unroll, cycles, _ = traits(reducer, unit)
    lanes, arity = min(lanes, most), len(reducer.dtypes)
    modes, _, rest = lay_lanes_of(reducer, kept, lanes)
    per_vector = axes.visits(summed) * (cycles + access(modes[:arity], lanes))
    per_vector += 3 + STORE * access(modes[arity:], lanes)
    cycles = max(unroll, axes.visits(rest)) * per_vector
    return Option(cycles, functools.partial(launch, reducer, kept, summed, lanes))


def launch(reducer: Reducer, kept: Axes, summed: Axes, lanes: int, tasks: int) -> Launch:
    recipes, views, unroll = _kernel(reducer, lanes)
    return Launch(
        "thin, across outputs", recipes, *_cut(reducer, kept, summed, views, lanes, unroll, tasks)
    )


@functools.lru_cache(maxsize=512)
def _kernel(reducer: Reducer, lanes: int) -> tuple[tuple[Recipe], int, int]:
    """The recipes, the number of views and the unrolling."""
    scalar, views = traced(reducer), len(reducer.dtypes) + len(reducer.results)
    return (Recipe(build, (scalar, lanes)),), views, unroll_for(scalar)


def prefetch_distances(every: Axes, onward: Axis | None, views: int) -> list[int]:
    """Each streamed view's step `onward`, else 0. The hardware misses such short streams."""
    if onward is None or axes.visits(every) < _STREAM:
        return [0] * views
    return [
        onward.step * onward.strides[view] * all(axis.strides[view] for axis in every)
        for view in range(views)
    ]


def _cut(
    reducer: Reducer, kept: Axes, summed: Axes, views: int, lanes: int, unroll: int, tasks: int
) -> tuple[int, list[int]]:
    """The number of tasks, at most `tasks`, and the kernel's words."""
    modes, offsets, rest = lay_lanes_of(reducer, kept, lanes)
    # A short table is quicker to build, and a long one pays only where there is depth to stream.
    depth = axes.visits(summed)
    is_deep = depth > _SHALLOW
    most = _VECTORS if is_deep else _VECTORS // 4
    if is_deep:  # Each task reads a stretch of every term, and short stretches are slow.
        tasks = min(tasks, max(THREADS, axes.visits(rest) // (_VECTORS // 4)))
    most = max(unroll, min(most, axes.visits(rest) // tasks))
    vectors, outer = split_off(rest, most, views, evenly=True)
    count = len(vectors[0])
    table = list(itertools.chain(*[row + row[-1:] * (-count % unroll) for row in vectors]))
    blocks = axes.visits(outer)
    share = -(-blocks // tasks)
    # What comes next is the next few terms, or else the next block.
    group = _TERMS // 2 if is_deep else _TERMS  # Fewer streams at once are faster.
    onward = summed[0]._replace(step=group) if is_deep else outer[0] if outer else None
    ahead = prefetch_distances(kept + summed, onward, views)
    fields = (blocks, share, count, depth, group, *modes, *ahead)
    lane_table = list(itertools.chain(*offsets))
    return -(-blocks // share), cursor.encode(fields, (outer, summed, lane_table, table))


def build(reducer: TracedReducer, lanes: int) -> Function:
    function = Function("kernel", 3)
    addresses, words, task = function.args
    arithmetic = Arithmetic(function, reducer)
    pointers = arithmetic.pointers(addresses)
    views, unroll = len(pointers), unroll_for(reducer)
    fields, (outer_axes, summed_axes, lane_table, table) = cursor.decode(words, 5 + 2 * views, 4)
    blocks, share, count, depth, group = fields[:5]
    modes, ahead = fields[5:-views], fields[-views:]
    padded = count.round_up(unroll)
    vectors = [table + padded * view for view in range(views)]

    absorbed = reads(reducer, reducer.absorb)
    pattern = [
        PermutingPattern.of(lane_table + i * lanes, modes[i], lanes, x if i in absorbed else None)
        for i, x in enumerate(pointers)
    ]
    outer, summed = Cursor(outer_axes, views, range(views)), Cursor(summed_axes, views, absorbed)
    terms = {view: stack(function, I64, _TERMS) for view in absorbed}
    saved = [stack(function, dtype, _VECTORS * lanes) for dtype in arithmetic.state_dtypes]
    states = [State(arithmetic.identity(lanes)) for _ in range(unroll)]

    needed = reads(reducer, reducer.finish)
    # Contiguous results of one run go from registers to memory. Others take a pass of their own.
    is_direct = functools.reduce(
        operator.and_, [modes[view].equals(CONTIGUOUS) for view in arithmetic.outputs]
    )
    run = reducer.run_length or depth
    is_direct &= depth <= run

    def entries(starts: list[Pointer], inputs: list[int], v: Value, count: int) -> list[Bindings]:
        """These inputs, which have no summed label, for `count` vectors from `v` on."""
        at = {i: [starts[i] + vectors[i][v + u] for u in range(count)] for i in inputs}
        loaded = {i: pattern[i].load(at[i]) for i in inputs}
        return [arithmetic.given({i: loaded[i][u] for i in inputs}) for u in range(count)]

    def finished(starts: list[Pointer], v: Value, states: list[list[Value]]) -> list[list[Value]]:
        """The results of the vectors from `v` on."""
        return list(map(arithmetic.finish, states, entries(starts, needed, v, len(states))))

    def end_run(starts: list[Pointer], number: Value, is_last: Value) -> None:
        """Move the saved states into a cascade. After the last run they are the whole sums."""
        cascade = Cascade.on_stack(arithmetic, _VECTORS * lanes)
        with function.loop(0, count) as v:
            state = State(load(saved, v * lanes, lanes))
            (known,) = entries(starts, reads(reducer, reducer.merge), v, 1)
            cascade.add(number, is_last, [(state, v * lanes, known)])
            store(saved, v * lanes, state.get())

    begin = task * share
    outer.seek(begin)
    summed.seek(0)
    with function.loop(begin, blocks.min(begin + share)) as block:
        starts = [pointer + outer.offset(view) for view, pointer in enumerate(pointers)]
        with function.loop(0, depth, group) as first:
            length = (depth - first).min(group)
            with function.when((depth > group) | block.equals(begin)):
                summed.fill(terms, length)
            is_last = (first + length).equals(depth)
            begins = (first % run if reducer.run_length else first).equals(0)
            with function.loop(0, padded, unroll) as v:
                with function.either(begins) as otherwise:
                    for state in states:
                        state.set(arithmetic.identity(lanes))
                    otherwise()
                    for u, state in enumerate(states):
                        state.set(load(saved, (v + u) * lanes, lanes))
                at = {i: [vectors[i][v + u] for u in range(unroll)] for i in absorbed}
                with function.loop(0, length) as k:
                    loaded = {}
                    for i in absorbed:
                        term = starts[i] + terms[i][k]
                        loaded[i] = pattern[i].load([term + offset for offset in at[i]])
                        with function.when(ahead[i].differs(0)):
                            for offset in at[i][:: term.vectors_per_line(lanes)]:
                                (term + (offset + ahead[i])).prefetch()
                    arithmetic.absorb_each(
                        (state, arithmetic.given({i: loaded[i][u] for i in absorbed}), first + k)
                        for u, state in enumerate(states)
                    )
                with function.either(is_direct & is_last) as otherwise:
                    for u, results in enumerate(finished(starts, v, [x.get() for x in states])):
                        for view, result in zip(arithmetic.outputs, results):
                            (starts[view] + vectors[view][v + u]).store(result)
                    otherwise()
                    for u, state in enumerate(states):
                        store(saved, (v + u) * lanes, state.get())
            if reducer.run_length:
                with function.when((depth > run) & (is_last | ((first + group) % run).equals(0))):
                    end_run(starts, first // run, is_last)

        with function.loop(0, is_direct.select(0, count)) as v:
            (results,) = finished(starts, v, [load(saved, v * lanes, lanes)])
            for view, result in zip(arithmetic.outputs, results):
                pattern[view].store(starts[view] + vectors[view][v], result)
        outer.advance()
    return function
