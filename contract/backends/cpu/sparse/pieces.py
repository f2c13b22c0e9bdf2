"""What the kernels of a fold over edges share. Their vector lanes lie along the width.

The rows and their edges are laid end to end and cut into equal *pieces*, one for each task, so a
long row is shared among threads. The states of a piece's first and last rows go to two *slots*, and
a second kernel merges those of each row.

The views are the rows' `Adjacency`, the inputs, the outputs, the slots' rows and the slots' states.
The words are the pieces of an item, the rows, the columns, the edges, the width, and for each
argument the number of items that share an entry.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from contract.backends.cpu.runtime.launch import views
from contract.backends.cpu.sparse.rows import Rows, at_most, entry_of
from contract.backends.llvm.arithmetic import Arithmetic, Bindings
from contract.backends.llvm.builder import I32, I64, Function, Value
from contract.backends.llvm.memory import Pointer
from contract.ir.edge_fold import Side
from contract.ir.tracing import TracedReducer, reads

_AHEAD = 12
"""How many edges ahead a dense row is prefetched, by the random graphs of the benchmarks."""


class Nest(NamedTuple):
    reducer: TracedReducer
    inputs: tuple[Side, ...]
    outputs: tuple[Side, ...]
    lanes: int
    vectors: int
    """The vectors in a tile of the width. One vector is no wider than the width."""
    is_vector: bool
    """True if the width is 1."""
    edge_lanes: int
    """The lanes of `along_rows.py`, or 0 if it does not apply."""


class Tile(NamedTuple):
    """Some vectors along the width. One that would pass its end moves back, and overlaps."""

    start: Value
    offsets: list[Value]
    is_new: list[Value]
    """For each vector, the lanes that no vector before it has."""


class EdgeKernel:
    """A kernel whose arrays are those of the item that it has entered."""

    def __init__(self, nest: Nest) -> None:
        self.nest, self.function = nest, Function("kernel", 3)
        self.arithmetic = Arithmetic(self.function, nest.reducer)
        self._addresses, words, self.task = self.function.args
        self.pieces, self.n, self.columns, self.edges, width = (
            Pointer.to(words)[i] for i in range(5)
        )
        self.width = self.function.constant(1) if nest.is_vector else width
        self._runs = Pointer.to(words) + 5

    def enter(self, item: Value) -> None:
        """Find the arrays of an item."""
        nest, reducer, slots = self.nest, self.nest.reducer, self.pieces * 2
        results, states = (tuple(x.dtype for x in xs) for xs in (reducer.finish, reducer.identity))
        groups = [(I32, I32, I32, *reducer.dtypes), results]
        groups += [(I32,), states] * (Side.ROW in nest.outputs)
        arguments, outputs, *scratch = views(self._addresses, *groups)
        size = dict.fromkeys(Side, self.function.constant(1)) | {
            Side.ROW: self.n * self.width,
            Side.COLUMN: self.columns * self.width,
            Side.EDGE: self.edges,
        }
        sizes = self.n + 1, self.edges, self.edges, *map(size.__getitem__, nest.inputs)
        own = [entry_of(x, item, self._runs[i], sizes[i]) for i, x in enumerate(arguments)]
        self.rows, self.inputs = Rows(self.columns, self.edges, *own[:3]), own[3:]
        self.starts, self.others, self.order = own[:3]
        self.outputs = [x + item * size[side] for x, side in zip(outputs, nest.outputs)]
        self.shared = self.entries(Side.ITEM, self.function.constant(0))
        if scratch:
            self.slot_rows = scratch[0][0] + item * slots
            self.slots = [x + item * slots * self.width for x in scratch[1]]

    def cut(self, piece: Value) -> tuple[Value, Value]:
        """The row in which a piece starts, and its first edge. A row costs as much as an edge."""
        function = self.function
        total = at_most(self.starts[self.n], self.edges) + self.n
        position = total * piece // self.pieces
        low, high = function.variable(0), function.variable(self.n)
        with function.repeat(lambda: low.get() < high.get()):
            middle = (low.get() + high.get() + 1) >> 1
            is_before = self.starts[middle].resize(I64) + middle <= position
            low.set(is_before.select(middle, low.get()))
            high.set(is_before.select(high.get(), middle - 1))
        return low.get(), (position - low.get()).max(0)

    def entries(self, side: Side, at: Value, lanes: int = 0) -> Bindings:
        """A vector of each input of this side."""
        lanes = lanes or self.nest.lanes

        def read(x: Pointer) -> Value:
            if side in (Side.ROW, Side.COLUMN):
                return (x + at).load(lanes)
            return (at.resize(x.dtype) if side is Side.INDEX else x[at]).splat(lanes)

        pairs = enumerate(zip(self.inputs, self.nest.inputs))
        return self.arithmetic.given({i: read(x) for i, (x, own) in pairs if own is side})

    def of_row(self, row: Value, at: Value) -> Bindings:
        """The inputs that the terms of a row share, at this place along the width."""
        return self.shared | self.entries(Side.ROW, row * self.width + at)

    def of_edge(self, place: Value) -> Bindings:
        return self.entries(Side.EDGE, place) | self.entries(Side.INDEX, place)

    def write(self, side: Side, at: Value, results: Sequence[Value]) -> None:
        """Store the results that have this side."""
        for output, own, result in zip(self.outputs, self.nest.outputs, results):
            if own is side:
                (output + at).store(result)

    def prefetch(self, edge: Value, offsets: Sequence[Value]) -> None:
        """Prefetch what a later edge reads at these places along the width, and what it writes."""
        nest, ahead = self.nest, (edge + _AHEAD).min(self.edges - 1)
        used = [(self.inputs[i], nest.inputs[i]) for i in reads(nest.reducer, nest.reducer.absorb)]
        for array, side in [] if nest.is_vector else [*used, *zip(self.outputs, nest.outputs)]:
            if side is Side.EDGE:
                (array + self.rows.place(ahead)).prefetch()
            elif side is Side.COLUMN:
                row = array + self.others[ahead].resize(I64) * self.width
                for offset in offsets[:: row.vectors_per_line(nest.lanes)]:
                    (row + offset).prefetch()

    @contextlib.contextmanager
    def tiles(self, vectors: int) -> Iterator[Tile]:
        """A loop over the width."""
        function, lanes = self.function, self.nest.lanes
        ramp = function.constant(list(range(lanes)), I32, lanes)
        only = contextlib.nullcontext(function.constant(0))
        with only if self.nest.is_vector else function.loop(0, self.width, lanes * vectors) as at:
            wanted = [at + k * lanes for k in range(vectors)]
            offsets = [x.min(self.width - lanes) for x in wanted]
            yield Tile(at, offsets, [ramp >= (x - y).resize(I32) for x, y in zip(wanted, offsets)])

    def clear_padding(self, piece: Value) -> None:
        """In the first piece, give the empty sum to the outputs of the edges that are padding."""
        function, arithmetic = self.function, self.arithmetic
        first = at_most(self.starts[self.n], self.edges)
        with function.when(piece.equals(0)), function.loop(first, self.edges) as edge:
            empty = arithmetic.finish(arithmetic.identity(self.nest.lanes), self.shared)
            self.write(Side.EDGE, self.rows.place(edge), [x.lane(0) for x in empty])
