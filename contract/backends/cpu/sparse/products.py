"""The kernels of a fold over edges, in the pieces that `pieces.py` describes."""

from __future__ import annotations

import functools
import operator

from contract.backends.cpu.sparse.along_rows import BufferedTerms
from contract.backends.cpu.sparse.pieces import EdgeKernel, Nest, Tile
from contract.backends.cpu.sparse.rows import at_most
from contract.backends.llvm.arithmetic import State
from contract.backends.llvm.builder import I32, I64, Function, Value, fold_lanes
from contract.backends.llvm.cascade import Cascade
from contract.backends.llvm.memory import load, store
from contract.ir.edge_fold import Side


def onto_rows(nest: Nest) -> Function:
    """The outputs of the rows, and on the way any that are of the edges."""
    kernel = EdgeKernel(nest)
    function, arithmetic, piece = kernel.function, kernel.arithmetic, kernel.task % kernel.pieces
    kernel.enter(kernel.task // kernel.pieces)
    (top, start), (bottom, stop) = kernel.cut(piece), kernel.cut(piece + 1)
    kernel.slot_rows[piece * 2] = top.resize(I32)
    kernel.slot_rows[piece * 2 + 1] = (bottom > top).select(bottom, kernel.n).resize(I32)
    stop = stop.min(kernel.edges)

    def whole_row(row: Value, first: Value, last: Value) -> None:
        with kernel.tiles(nest.vectors) as tile:
            states = _sums(kernel, row, first, last, tile)
            cases = [kernel.shared | arithmetic.state(state.get()) for state in states]
            results = arithmetic.evaluate_each(nest.reducer.finish, cases, nest.lanes)
            for at, own in zip(tile.offsets, results):
                kernel.write(Side.ROW, row * kernel.width + at, own)

    with function.loop(piece * 2, piece * 2 + 2) as slot:
        row = kernel.slot_rows[slot].resize(I64)
        with function.when(row < kernel.n), kernel.tiles(1) as tile:
            first, last = kernel.rows.span(row)
            (state,) = _sums(kernel, row, first.max(start), last.min(stop), tile)
            store(kernel.slots, slot * kernel.width + tile.offsets[0], state.get())
    with function.when(top < bottom):
        buffered = BufferedTerms(kernel, stop) if nest.edge_lanes else None
        position = function.variable(kernel.rows.span(top)[1].max(start).min(stop))
        with function.loop(top + 1, bottom) as row:
            first = position.get()
            position.set(last := at_most(kernel.starts[row + 1], stop).max(first))
            if buffered is None:
                whole_row(row, first, last)
            else:
                with function.either(last - first > buffered.capacity) as otherwise:
                    whole_row(row, first, last)
                    otherwise()
                    results = arithmetic.finish(buffered.sum(first, last), kernel.shared)
                    kernel.write(Side.ROW, row, results)
    if Side.EDGE in nest.outputs:
        kernel.clear_padding(piece)
    return function


def _sums(kernel: EdgeKernel, row: Value, first: Value, stop: Value, tile: Tile) -> list[State]:
    """The states of a tile, over some edges of a row."""
    function, arithmetic, lanes = kernel.function, kernel.arithmetic, kernel.nest.lanes
    states = [State(arithmetic.identity(lanes)) for _ in tile.offsets]
    fixed = [kernel.of_row(row, at) for at in tile.offsets]

    def absorb(first: Value, stop: Value) -> None:
        with function.loop(first, stop) as edge:
            kernel.prefetch(edge, tile.offsets)
            place, base = kernel.rows.place(edge), kernel.rows.end(row, edge) * kernel.width
            own = kernel.of_edge(place)
            arithmetic.absorb_each(
                (state, known | own | kernel.entries(Side.COLUMN, base + at), place)
                for state, at, known in zip(states, tile.offsets, fixed)
            )
            _move_onto_edge(kernel, states, place, tile)

    if (length := kernel.nest.reducer.run_length) is None:
        absorb(first, stop)
        return states
    cascade = Cascade.on_stack(arithmetic, lanes * len(states))
    with function.loop(first, stop, length) as at:
        for state in states:
            state.set(arithmetic.identity(lanes))
        absorb(at, stop.min(at + length))
        with function.when(stop - first > length):
            sums = [(x, k * lanes, known) for k, (x, known) in enumerate(zip(states, fixed))]
            cascade.add((at - first) // length, at + length >= stop, sums)
    return states


def _move_onto_edge(kernel: EdgeKernel, states: list[State], place: Value, tile: Tile) -> None:
    """Add the ordinary sums that belong to an edge to its outputs, and clear them in the states."""
    for part, (output, side) in enumerate(zip(kernel.outputs, kernel.nest.outputs)):
        if side is Side.EDGE:
            terms = [is_new.select(x.get()[part], 0) for x, is_new in zip(states, tile.is_new)]
            total = functools.reduce(operator.add, terms).fold(operator.add).lane(0)
            output[place] = total + tile.start.equals(0).select(0, output[place])
            for state in states:
                state.set([x.like(0) if i == part else x for i, x in enumerate(state.get())])


def merge_slots(nest: Nest) -> Function:
    """A task is an item. A slot whose row is out of range is unused."""
    kernel = EdgeKernel(nest)
    function, arithmetic = kernel.function, kernel.arithmetic
    kernel.enter(kernel.task)
    with kernel.tiles(1) as (_, (at,), _):
        state, previous = State(arithmetic.identity(nest.lanes)), function.variable(-1)
        with function.loop(0, kernel.pieces * 2) as slot:
            row = at_most(kernel.slot_rows[slot], kernel.n)
            with function.when(row < kernel.n):
                own = load(kernel.slots, slot * kernel.width + at, nest.lanes)
                merged = arithmetic.merge(state.get(), own, kernel.shared)
                state.set(list(map(row.equals(previous.get()).select, merged, own)))
                results = arithmetic.finish(state.get(), kernel.shared)
                kernel.write(Side.ROW, row * kernel.width + at, results)
                previous.set(row)
    return function


def onto_edges(nest: Nest) -> Function:
    kernel = EdgeKernel(nest)
    function, arithmetic, piece = kernel.function, kernel.arithmetic, kernel.task % kernel.pieces
    kernel.enter(kernel.task // kernel.pieces)
    (top, start), (bottom, stop) = kernel.cut(piece), kernel.cut(piece + 1)
    with function.loop(top, (bottom + 1).min(kernel.n)) as row:
        first, last = kernel.rows.span(row)
        with function.loop(first.max(start), last.min(stop)) as edge:
            state = _sum_along_width(kernel, row, edge)
            total = fold_lanes(state.get(), lambda a, b: arithmetic.merge(a, b, kernel.shared))
            results = arithmetic.finish(total, kernel.shared)
            kernel.write(Side.EDGE, kernel.rows.place(edge), [x.lane(0) for x in results])
    kernel.clear_padding(piece)
    return function


def _sum_along_width(kernel: EdgeKernel, row: Value, edge: Value) -> State:
    """The state of an edge's terms in each lane."""
    function, arithmetic, lanes = kernel.function, kernel.arithmetic, kernel.nest.lanes
    place, base = kernel.rows.place(edge), kernel.rows.end(row, edge) * kernel.width
    state, own = State(arithmetic.identity(lanes)), kernel.of_edge(place)

    def absorbed(at: Value) -> list[Value]:
        kernel.prefetch(edge, [at])
        known = own | kernel.of_row(row, at) | kernel.entries(Side.COLUMN, base + at)
        return arithmetic.absorb(state.get(), known, place)

    def absorb(first: Value | int, stop: Value) -> None:
        with function.loop(first, stop, lanes) as at:
            state.set(absorbed(at))

    whole = kernel.width & -lanes
    if (length := kernel.nest.reducer.run_length) is None:
        absorb(0, whole)
    else:
        cascade, span = Cascade.on_stack(arithmetic, lanes), length * lanes
        with function.loop(0, whole, span) as at:
            state.set(arithmetic.identity(lanes))
            absorb(at, whole.min(at + span))
            with function.when(whole > span):
                cascade.add(at // span, at + span >= whole, [(state, 0, kernel.shared)])
    with function.when(whole < kernel.width):
        ramp = function.constant(list(range(lanes)), I32, lanes)
        is_new = ramp >= (whole + lanes - kernel.width).resize(I32)
        state.set(list(map(is_new.select, absorbed(kernel.width - lanes), state.get())))
    return state
