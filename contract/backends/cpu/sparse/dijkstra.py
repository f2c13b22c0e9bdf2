"""The search of a graph in which no edge improves a route: Dijkstra's, in batches.

The vertices of a batch are scanned in any order, so their edges can be prefetched. The price is
that a vertex may be scanned again. Batches shrink while that is common, down to the single
vertices of the exact method, so the work stays within a few scans of each edge.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from contract.backends.cpu.runtime.heap import Heap
from contract.backends.cpu.runtime.launch import DECLINED, DONE
from contract.backends.cpu.sparse.quickheap import QuickHeap
from contract.backends.cpu.sparse.searches import SearchKernel, prefetch_rows
from contract.backends.llvm.builder import BOOL, I32, I64, Function, Value
from contract.backends.llvm.memory import load, store
from contract.ir.search import TracedSearch

_FIRST_BATCH, _LARGEST_BATCH = 8, 1024
_WINDOW = 64
"""The fewest scans from which the share of repeated ones is judged."""
_WASTE = 8
"""Batches shrink if more than one scan in this many is repeated. All four are set by the grids and
random graphs of `benchmarks/suites/graphs.py`."""
_MOST_SCANS = 16
"""No lawful semiring scans each edge this often. The next kernel ends on any."""


def build(search: TracedSearch, lanes: int) -> Function:
    """`lanes` is for the rows of a dense matrix, which have at least as many entries."""
    kernel = SearchKernel(search)
    function, n = kernel.function, kernel.n
    # Without its stale entries the queue holds at most n, and then has room for any row.
    capacity = n * 2 + (n if search.is_dense else kernel.edges)
    pair = [(search.dtype, capacity + 1), (I32, capacity + 1)]
    heap = Heap(function, [*pair, *pair, *[(I64, capacity + 1)] * search.routes, (BOOL, n)])
    *arrays, was_scanned = heap.arrays

    with kernel.each_source():
        with function.when(kernel.beats(kernel.limit, kernel.one)):
            heap.leave(DECLINED)
        distances, true = kernel.distances, function.constant(True, BOOL)
        queue, pace = QuickHeap(function, arrays[:2], arrays[2:4], kernel.beats), _Pace(function)
        kernel.fill(was_scanned, ~true)
        queue.push(kernel.one, kernel.source, true)

        def is_live(key: Value, vertex: Value) -> Value:
            return key.equals(distances[vertex.resize(I64)])

        # The routes are noted beside the pushed entries and stored later, for the few that win.
        # A note has the vertex in its high half, and the edge in its low one unless it is dense.
        notes, first_noted = arrays[4:], function.variable(0)

        def store_routes() -> None:
            if not notes:
                return
            with function.loop(first_noted.get(), queue.size.get()) as i:
                end, note = queue.entries[1][i].resize(I64), notes[0][i]
                store(kernel.tables, end, kernel.route(note >> 32, note & 0xFFFFFFFF))

        with function.repeat(lambda: queue.size.get() > 0):
            queue.take(pace.batch(), kernel.zero)
            first_noted.set(queue.size.get())
            count = function.variable(0)
            with function.loop(0, queue.taken.get()) as i:
                entry = load(queue.batch, i)
                store(queue.batch, count.get(), entry)
                count.set(count.get() + is_live(*entry).resize(I64))
                if kernel.rows.starts is not None:
                    (kernel.rows.starts + entry[1].resize(I64)).prefetch()

            with function.loop(0, count.get()) as i:
                prefetch_rows(kernel, queue.batch[1], i, count.get())
                key, vertex = queue.batch[0][i], queue.batch[1][i].resize(I64)
                with function.when(is_live(key, vertex)):
                    first, stop = kernel.rows.span(vertex)
                    with function.when(queue.size.get() + stop - first > capacity):
                        store_routes()
                        queue.keep(is_live)
                        first_noted.set(queue.size.get())
                    pace.count(was_scanned[vertex], stop - first)
                    was_scanned[vertex], high = true, vertex << 32
                    with _candidates(kernel, key, first, stop, lanes) as edge:
                        end = kernel.rows.end(vertex, edge)
                        new, old = kernel.times(key, kernel.weight(edge)), distances[end]
                        wins = kernel.beats(new, old)
                        distances[end] = _better(kernel, new, old)
                        store(notes, queue.size.get(), [high if search.is_dense else high | edge])
                        queue.push(new, end, wins)
            store_routes()
            pace.adapt(queue.taken.get())
            with function.when(pace.work.get() > (kernel.edges + n) * _MOST_SCANS):
                heap.leave(DECLINED)
    heap.leave(DONE)
    return function


def _better(kernel: SearchKernel, new: Value, old: Value) -> Value:
    return new.min(old) if kernel.search.minimises else new.max(old)


@contextlib.contextmanager
def _candidates(
    kernel: SearchKernel, key: Value, first: Value, stop: Value, lanes: int
) -> Iterator[Value]:
    """A loop over a row's edges. Of a dense row it takes only those that improve a distance."""
    function = kernel.function
    if not kernel.search.is_dense:
        with function.loop(first, stop) as edge:
            yield edge
        return
    with function.loop(0, kernel.n, lanes) as column:
        j = column.min(kernel.n - lanes)
        offered = kernel.times(key, (kernel.weights + (first + j)).load(lanes))
        hits = function.variable(kernel.beats(offered, (kernel.distances + j).load(lanes)).bits())
        with function.repeat(lambda: hits.get().differs(0)):
            yield first + j + hits.get().intrinsic("cttz", function.constant(False, BOOL))
            hits.set(hits.get() & (hits.get() - 1))


class _Pace:
    """The size of a batch, which follows the share of scans that are repeated."""

    def __init__(self, function: Function) -> None:
        self._function, self._size = function, function.variable(_FIRST_BATCH)
        self._scans, self._repeats = function.variable(0), function.variable(0)
        self.work, self._wasted = function.variable(0), function.variable(0)
        """All the edges and vertices that were scanned, and those that were scanned again."""

    def batch(self) -> Value:
        return (self._wasted.get() * 2 > self.work.get()).select(1, self._size.get())

    def count(self, is_repeat: Value, edges: Value) -> None:
        repeats = is_repeat.resize(I64)
        self._scans.set(self._scans.get() + 1)
        self._repeats.set(self._repeats.get() + repeats)
        self.work.set(self.work.get() + edges + 1)
        self._wasted.set(self._wasted.get() + (edges + 1) * repeats)

    def adapt(self, taken: Value) -> None:
        size = self._size.get()
        with self._function.when(self._scans.get() >= size.max(_WINDOW)):
            grown = (size + (size >> 2) + 1).min(_LARGEST_BATCH).min((taken * 4).max(size))
            is_wasteful = self._repeats.get() * _WASTE > self._scans.get()
            self._size.set(is_wasteful.select((size - (size >> 2) - 1).max(1), grown))
            self._scans.set(0)
            self._repeats.set(0)
