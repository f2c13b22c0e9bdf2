"""What the kernels that search a graph share, and the simplest of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from contract.backends.cpu.runtime.heap import Heap
from contract.backends.cpu.runtime.launch import DONE, views
from contract.backends.cpu.sparse.rows import PREDICTABLE, Rows, entry_of
from contract.backends.llvm.builder import BOOL, I32, I64, Function, Value
from contract.backends.llvm.memory import Pointer, store
from contract.backends.llvm.operations import apply
from contract.ir.search import TracedSearch

_AHEAD = 8
"""How many vertices ahead the edges are prefetched. Their starts are fetched twice as far ahead."""


class SearchKernel:
    """A kernel that takes a share of the sources. Its fields are those of the present source.

    The words are the items, a task's share, the vertices, the edges, and for each argument the
    number of items that share an entry.
    """

    def __init__(self, search: TracedSearch) -> None:
        self.search, self.function = search, Function("kernel", 3)
        addresses, words, task = self.function.args
        indices, dtype = (I32,) * search.indices, search.dtype
        self._arguments, self._results = views(
            addresses,
            (dtype, dtype, I32, *search.captured, *indices),
            (dtype, *[I32] * search.tables),
        )
        items, share, self.n, self.edges = (Pointer.to(words)[i] for i in range(4))
        self._runs = Pointer.to(words) + 4
        self._span = task * share, items.min(task * share + share)
        self.zero, self.one = (self.function.constant(x, dtype) for x in (search.zero, search.one))

    @contextlib.contextmanager
    def each_source(self) -> Iterator[None]:
        """A loop whose body finds the results cleared. It skips a source that is out of range."""
        function, search, n = self.function, self.search, self.n
        sizes: list[Value | int] = [
            self.edges,
            1,
            1,
            *[1] * len(search.captured),
            n + 1,
            *[self.edges] * 2,
        ]
        with function.loop(*self._span) as item:
            self.weights, limit, source, *rest = (
                entry_of(view, item, self._runs[i], size)
                for i, (view, size) in enumerate(zip(self._arguments, sizes))
            )
            self.limit, self.source = limit[0], source[0].resize(I64)
            self._captured = [view[0] for view in rest[: len(search.captured)]]
            self.rows = Rows(n, self.edges, *rest[len(search.captured) :])
            self.distances, *self.tables = (view + item * n for view in self._results)
            self.fill(self.distances, self.zero)
            for table in self.tables:
                self.fill(table, function.constant(-1, I32))
            with function.when((self.source >= 0) & (self.source < n)):
                self.distances[self.source] = self.one
                yield

    def fill(self, array: Pointer, value: Value) -> None:
        """Set the entry of every vertex."""
        lanes = 32 // array.dtype.itemsize
        with self.function.loop(0, self.n & -lanes, lanes) as i:
            (array + i).store(value.splat(lanes))
        with self.function.loop(self.n & -lanes, self.n) as i:
            array[i] = value

    def weight(self, edge: Value) -> Value:
        return self.weights[self.rows.place(edge)]

    def beats(self, a: Value, b: Value) -> Value:
        return a < b if self.search.minimises else a > b

    def times(self, distance: Value, weight: Value) -> Value:
        arguments = [distance, weight, *self._captured]
        return apply(self.function, self.search.times, arguments, weight.lanes)[0]

    def route(self, parent: Value, edge: Value) -> list[Value]:
        """The entries in the `tables` of a vertex that is reached by this edge."""
        return [x.resize(I32) for x in (parent, self.rows.place(edge))[: len(self.tables)]]


def breadth_first(search: TracedSearch) -> Function:
    """The search of a boolean graph, in which the first route to a vertex is as good as any."""
    kernel = SearchKernel(search)
    function, n = kernel.function, kernel.n
    heap = Heap(function, [(I32, n + 1)])
    (queue,) = heap.arrays

    def search_from_source(is_guarded: bool) -> None:
        """An edge that is not guarded takes no branch, and its weight is not read."""
        queue[0] = kernel.source.resize(I32)
        head, tail = function.variable(0), function.variable(1)

        def follow(vertex: Value, edge: Value, end: Value, wins: Value) -> None:
            kernel.distances[end], queue[tail.get()] = kernel.one, end.resize(I32)
            store(kernel.tables, end, kernel.route(vertex, edge))
            tail.set(tail.get() + wins.resize(I64))

        with function.repeat(lambda: (head.get() < tail.get()) & (tail.get() < n)):
            prefetch_rows(kernel, queue, head.get(), tail.get(), weights=False)
            vertex = queue[head.get()].resize(I64)
            head.set(head.get() + 1)
            with function.loop(*kernel.rows.span(vertex)) as edge:
                end = kernel.rows.end(vertex, edge)
                is_new = kernel.distances[end].equals(kernel.zero)
                if not is_guarded:
                    follow(vertex, edge, end, is_new)
                else:
                    with function.when(is_new):
                        is_edge = function.variable(function.constant(True, BOOL))
                        with function.when(has_zeros):
                            is_edge.set(kernel.weight(edge).equals(kernel.one))
                        with function.when(is_edge.get()):
                            follow(vertex, edge, end, function.constant(True, BOOL))

    with kernel.each_source():
        has_zeros = _has_zeros(kernel)
        with function.either(has_zeros | (kernel.edges <= n * PREDICTABLE)) as otherwise:
            search_from_source(True)
            otherwise()
            search_from_source(search.routes)
    heap.leave(DONE)
    return function


def _has_zeros(kernel: SearchKernel) -> Value:
    function, lanes = kernel.function, 32
    found, at = function.variable(function.constant(False, BOOL)), function.variable(0)
    with function.repeat(lambda: ~found.get() & (at.get() + lanes <= kernel.edges)):
        found.set((kernel.weights + at.get()).load(lanes).equals(kernel.zero).any())
        at.set(at.get() + lanes)
    with function.loop(kernel.edges & -lanes, kernel.edges) as i:
        found.set(found.get() | kernel.weights[i].equals(kernel.zero))
    return found.get()


def prefetch_rows(
    kernel: SearchKernel, queue: Pointer, at: Value, count: Value, *, weights: bool = True
) -> None:
    """Prefetch what the vertices after the one `at` this place in a queue will need."""
    starts, others = kernel.rows.starts, kernel.rows.others
    if starts is None or others is None:
        return
    near, far = (queue[(at + k * _AHEAD).min(count - 1)].resize(I64) for k in (1, 2))
    (starts + far).prefetch()
    first, last = starts[near].resize(I64), starts[near + 1].resize(I64) - 1
    for array in filter(None, [others, kernel.rows.order, kernel.weights][: 3 if weights else 1]):
        (array + first).prefetch()
        (array + last).prefetch()
