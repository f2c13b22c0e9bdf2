"""Sums of a product with one vector, whose lanes lie along the edges of a row.

A loop over a short row mispredicts its last branch, which takes as long as the row. So the terms of
many rows are first computed into a buffer, and a row then takes its own in a few masked vectors.
"""

from __future__ import annotations

from contract.backends.cpu.sparse.pieces import EdgeKernel
from contract.backends.cpu.sparse.rows import UNSIGNED
from contract.backends.llvm.arithmetic import Bindings, State
from contract.backends.llvm.builder import I32, I64, Value, fold_lanes
from contract.backends.llvm.memory import load, stack, store
from contract.ir.edge_fold import Side

_VECTORS = 2
"""The vectors that a row takes at a time. In 16 lanes, most rows of a graph take one go."""
_GOES = 16
"""How many goes the buffer holds. More would be slower on graphs that do not fit the cache."""


class BufferedTerms:
    """The terms of the edges up to `stop`, for rows in order. The edges fill a vector."""

    def __init__(self, kernel: EdgeKernel, stop: Value) -> None:
        self._kernel, self._stop, self._lanes = kernel, stop, kernel.nest.edge_lanes
        function, span = kernel.function, self._lanes * _VECTORS
        self.capacity = span * _GOES
        """The most edges in a row."""
        # A vector may start before the first edge, and a go may end beyond the last.
        parts = (
            stack(function, x, self.capacity + 2 * span) for x in kernel.arithmetic.state_dtypes
        )
        self._parts = [part + span for part in parts]
        self._first, self._end = function.variable(0), function.variable(-1)
        self._shared = kernel.entries(Side.ITEM, function.constant(0), self._lanes)

    def sum(self, first: Value, stop: Value) -> list[Value]:
        """The state of a row's terms."""
        function, arithmetic, lanes = self._kernel.function, self._kernel.arithmetic, self._lanes
        with function.when(stop > self._end.get()):
            self._fill(first)

        def merge(a: list[Value], b: list[Value]) -> list[Value]:
            return arithmetic.merge(a, b, self._shared)

        def go(at: Value) -> list[Value]:
            count, total = (stop - at).resize(I32).splat(lanes), None
            for offset in range(0, lanes * _VECTORS, lanes):
                is_own = count > function.constant(list(range(offset, offset + lanes)), I32, lanes)
                terms = load(self._parts, at - self._first.get() + offset, lanes)
                terms = list(map(is_own.select, terms, arithmetic.identity(lanes)))
                total = terms if total is None else merge(total, terms)
            assert total is not None
            return total

        state = State(go(first))
        with function.loop(first + lanes * _VECTORS, stop, lanes * _VECTORS) as at:
            state.set(merge(state.get(), go(at)))
        return [x.lane(0) for x in fold_lanes(state.get(), merge)]

    def _fill(self, first: Value) -> None:
        kernel, lanes = self._kernel, self._lanes
        function, arithmetic = kernel.function, kernel.arithmetic
        self._first.set(first)
        self._end.set((first + self.capacity).min(self._stop))

        def write(edge: Value, is_plain: bool) -> None:
            known = self._shared | self._entries(edge, is_plain)
            store(
                self._parts,
                edge - first,
                arithmetic.absorb(arithmetic.identity(lanes), known, edge),
            )

        with function.loop(first, self._end.get(), lanes) as at:
            edge = at.min(kernel.edges - lanes)
            ramp = function.constant(list(range(lanes)), I32, lanes)
            columns = (kernel.others + edge).load(lanes).cast("bitcast", UNSIGNED)
            is_moved = (kernel.order + edge).load(lanes).differs(ramp + edge.resize(I32))
            is_odd = (is_moved | (columns >= kernel.columns.resize(UNSIGNED))).any()
            with function.either(is_odd) as otherwise:
                write(edge, False)
                otherwise()
                write(edge, True)

    def _entries(self, edge: Value, is_plain: bool) -> Bindings:
        """The inputs of a vector of edges. Plain ones have columns in range and values in order."""
        kernel, lanes, found = self._kernel, self._lanes, {}
        edges = [edge + lane for lane in range(lanes)]
        columns = [
            kernel.others[x].resize(I64) if is_plain else kernel.rows.end(x, x) for x in edges
        ]
        for i, (array, side) in enumerate(zip(kernel.inputs, kernel.nest.inputs)):
            if side is Side.EDGE and is_plain:
                found[i] = (array + edge).load(lanes)
            elif side is not Side.ITEM:
                places = columns if side is Side.COLUMN else map(kernel.rows.place, edges)
                found[i] = kernel.function.vector([array[at] for at in places], lanes)
        return kernel.arithmetic.given(found)
