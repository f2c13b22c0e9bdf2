"""The kernel that groups a list of edges by row and by column, with three counting sorts."""

from __future__ import annotations

from collections.abc import Callable

from contract.backends.cpu.runtime.heap import Heap
from contract.backends.cpu.runtime.launch import DONE, views
from contract.backends.cpu.sparse.rows import at_most
from contract.backends.llvm.builder import I32, I64, Function, Value
from contract.backends.llvm.memory import Pointer

_ROW, _COLUMN = range(2)


def build() -> Function:
    """The views are the edges' rows and columns, then the `Adjacency` of each. A task is an item.

    The words are the numbers of edges, rows and columns. Padding has both ends out of range.
    """
    function = Function("kernel", 3)
    addresses, words, item = function.args
    given, *results = views(addresses, (I32,) * 2, (I32,) * 3, (I32,) * 3)
    edges, *sizes = (Pointer.to(words)[i] for i in range(3))
    ends = [x + item * edges for x in given]
    starts = [own[0] + item * (size + 1) for own, size in zip(results, sizes)]
    others, order = ([own[i] + item * edges for own in results] for i in (1, 2))
    heap = Heap(function, [(I32, sizes[_ROW].max(sizes[_COLUMN]) + 1)])
    (cursors,) = heap.arrays

    for side, size in enumerate(sizes):
        with function.loop(0, size + 1) as group:
            cursors[group] = 0
        with function.loop(0, edges) as edge:
            group = at_most(ends[side][edge], size)
            cursors[group] = cursors[group] + 1
        total = function.variable(function.constant(0, I32))
        with function.loop(0, size + 1) as group:
            starts[side][group] = total.get()
            total.set(total.get() + cursors[group])

    def grouping(side: int) -> Callable[[Value, Value, Value], None]:
        """Begin a sort by this side. The result adds an edge, by its ends and its position."""
        with function.loop(0, sizes[side] + 1) as group:
            cursors[group] = starts[side][group]

        def add(own: Value, other: Value, position: Value) -> None:
            group = at_most(own, sizes[side])
            place = at_most(cursors[group], edges - 1)
            cursors[group] = cursors[group] + 1
            others[side][place], order[side][place] = other, position

        return add

    add = grouping(_COLUMN)
    with function.loop(0, edges) as edge:
        add(ends[_COLUMN][edge], ends[_ROW][edge], edge.resize(I32))
    # Each sort is stable, so the groups of the next one are in the order of the other end.
    for side, done in (_ROW, _COLUMN), (_COLUMN, _ROW):
        add, size = grouping(side), sizes[done]
        with function.loop(0, size + 1) as group:
            stop = (group < size).select(starts[done][size.min(group + 1)].resize(I64), edges)
            with function.loop(starts[done][group].resize(I64), stop) as edge:
                add(others[done][edge], group.resize(I32), order[done][edge])
    heap.leave(DONE)
    return function
