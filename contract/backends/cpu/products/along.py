"""The thin loop nest whose lanes lie along a summed axis, as in a matrix times a vector."""

from __future__ import annotations

from contract.backends.cpu.packing.lanes import LanePattern, lay_lanes
from contract.backends.cpu.products.across import prefetch_distances
from contract.backends.cpu.products.costs import Option, access, traits, unroll_for
from contract.backends.cpu.runtime import cursor
from contract.backends.cpu.runtime.cursor import Cursor
from contract.backends.cpu.runtime.launch import Launch, Recipe
from contract.backends.llvm import axes
from contract.backends.llvm.arithmetic import Arithmetic, Bindings, State
from contract.backends.llvm.axes import Axes
from contract.backends.llvm.builder import BOOL, I64, Function, Value, fold_lanes
from contract.backends.llvm.cascade import Cascade
from contract.backends.target import VectorUnit
from contract.ir.reducers.base import Reducer
from contract.ir.tracing import TracedReducer, reads, traced

_AHEAD, _LONG_ROW = 1024, 4096
"""How many terms ahead to prefetch, and the row length from which the hardware does it alone."""


def option(reducer: Reducer, kept: Axes, summed: Axes, unit: VectorUnit) -> Option:
    """The cost and the launch. The innermost summed axis, a *row*, must fill a vector."""
    lanes, _, cycles, views = traits(reducer, unit)
    inner, outer, outputs = summed[0], summed[1:], axes.visits(kept)
    modes = lay_lanes((inner,), lanes, views)[0]
    per_vector = cycles + access(modes[: len(reducer.dtypes)], lanes)
    per_row = -(-inner.extent // lanes) * per_vector + 10

    def launch(tasks: int) -> Launch:
        share, later, rows = -(-outputs // tasks), outer + kept, -(-_AHEAD // inner.extent)
        onward = later[0]._replace(step=rows) if later and inner.extent < _LONG_ROW else None
        ahead = prefetch_distances(kept + summed, onward, views)
        fields = (outputs, share, inner.extent, axes.visits(outer), *modes, *inner.strides, *ahead)
        lane_table = [lane * stride for stride in inner.strides for lane in range(lanes)]
        words = cursor.encode(fields, (kept, outer, lane_table))
        recipe = Recipe(build, (traced(reducer), lanes))
        return Launch("thin, along the sum", (recipe,), -(-outputs // share), words)

    return Option(outputs * (axes.visits(outer) * per_row + 20 + 8 * cycles), launch)


def build(reducer: TracedReducer, lanes: int) -> Function:
    function = Function("kernel", 3)
    addresses, words, task = function.args
    arithmetic = Arithmetic(function, reducer)
    pointers = arithmetic.pointers(addresses)
    views, unroll = len(pointers), unroll_for(reducer)
    fields, (kept_axes, summed_axes, lane_table) = cursor.decode(words, 4 + 3 * views, 3)
    outputs, share, extent, row_count = fields[:4]
    modes, strides, ahead = (fields[at : at + views] for at in range(4, len(fields), views))
    absorbed = reads(reducer, reducer.absorb)
    pattern = {i: LanePattern(lane_table + i * lanes, modes[i], lanes) for i in absorbed}
    kept, summed = Cursor(kept_axes, views, range(views)), Cursor(summed_axes, views, absorbed)
    ramp = function.constant(list(range(lanes)), I64, lanes)
    states = [State(arithmetic.identity(lanes)) for _ in range(unroll)]
    whole = extent - extent % (unroll * lanes)
    # A span of a row is short enough for one run. A row's last few vectors go to the first state.
    most = reducer.run_length
    span = (most - unroll) * unroll * lanes if most else extent
    vectors_per_span = whole.min(span) // (unroll * lanes) + unroll
    taken, ended = function.variable(0), function.variable(0)

    kept.seek(task * share)
    summed.seek(0)
    with function.loop(task * share, outputs.min(task * share + share)):
        starts = [pointer + kept.offset(view) for view, pointer in enumerate(pointers)]
        shallow = {i: starts[i][0] for i in reads(reducer, reducer.merge + reducer.finish)}

        def known(lanes: int) -> Bindings:
            return arithmetic.given({i: value.splat(lanes) for i, value in shallow.items()})

        def merge(a: list[Value], b: list[Value]) -> list[Value]:
            return arithmetic.merge(a, b, known(a[0].lanes))

        def begin_run() -> None:
            taken.set(0)
            for state in states:
                state.set(arithmetic.identity(lanes))

        def end_run(is_last: Value) -> None:
            """Merge the states. After the last run the first one is the whole sum."""
            with function.when(whole > 0):
                for state in states[1:]:
                    states[0].set(merge(states[0].get(), state.get()))
            if most:
                with function.when(~is_last | (ended.get() > 0)):
                    cascade = Cascade.on_stack(arithmetic, lanes)
                    cascade.add(ended.get(), is_last, [(states[0], 0, known(lanes))])
                    ended.set(ended.get() + 1)

        ended.set(0)
        begin_run()
        with function.loop(0, row_count) as row:
            rows = {i: starts[i] + summed.offset(i) for i in absorbed}

            def absorb(k: Value, targets: list[State]) -> None:
                """Give each of these states its vector of the terms from `k` on."""
                at = [k + u * lanes for u in range(len(targets))]
                loaded = {i: pattern[i].load([rows[i] + x * strides[i] for x in at]) for i in rows}
                for i, start in rows.items():
                    for x in at[:: start.vectors_per_line(lanes)]:
                        (start + (x * strides[i] + ahead[i])).prefetch()
                arithmetic.absorb_each(
                    (
                        state,
                        arithmetic.given({i: loaded[i][u] for i in rows}),
                        ramp + (row * extent + at[u]),
                    )
                    for u, state in enumerate(targets)
                )
                taken.set(taken.get() + 1)

            with function.loop(0, extent, span) as first:
                stop = extent.min(first + span)
                with function.loop(first, whole.min(stop), unroll * lanes) as k:
                    absorb(k, states)
                with function.loop(whole, stop, lanes) as k:
                    # The last vector moves back from the edge, and its repeated lanes are left out.
                    start, old = k.min(extent - lanes), states[0].get()
                    absorb(start, states[:1])
                    fresh = ramp >= k - start
                    states[0].set([fresh.select(x, y) for x, y in zip(states[0].get(), old)])
                if most:
                    is_last = (row + 1).equals(row_count) & stop.equals(extent)
                    with function.when(is_last | (taken.get() + vectors_per_span > most)):
                        end_run(is_last)
                        with function.when(~is_last):
                            begin_run()
            summed.advance()

        if not most:
            end_run(function.constant(True, BOOL))
        total = [part.lane(0) for part in fold_lanes(states[0].get(), merge)]
        results = arithmetic.finish(total, known(1))
        for view, result in zip(arithmetic.outputs, results):
            starts[view][0] = result
        kept.advance()
    return function
