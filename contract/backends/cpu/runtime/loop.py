"""The kernel of a `Loop`, whose words hold the launches of its body."""

from __future__ import annotations

from collections.abc import Sequence

from contract.backends.cpu.host import THREADS
from contract.backends.cpu.runtime import cursor, handler
from contract.backends.cpu.runtime.heap import Heap
from contract.backends.cpu.runtime.launch import DONE, OUT_OF_MEMORY, Launch, Recipe
from contract.backends.llvm.builder import I64, Function
from contract.backends.llvm.memory import Pointer
from contract.ir.program import Fold, Program


def launch(program: Program, fold: Fold, body: Sequence[handler.Encoded]) -> Launch:
    """The fold's last output is a buffer with a row for each task: its arena."""
    *views, arenas = fold.inputs + fold.outputs
    tasks, arena_bytes = program.buffers[arenas.buffer].shape
    steps = [view.strides[0] * view.dtype.itemsize for view in views]
    fields = program.extent(fold.kept), tasks, tasks >= THREADS, len(views), arena_bytes, len(body)
    words = cursor.encode(fields, (steps, handler.encode_launches(body)))
    return Launch("loop", (Recipe(_build, ()),), tasks, words)


def _build() -> Function:
    function = Function("kernel", 3)
    addresses, words, task = function.args
    (count, tasks, alone, views, arena_bytes, length), (steps, body) = cursor.decode(words, 6, 2)
    heap, starts = Heap(function, [(I64, views + 1)]), Pointer.to(addresses)
    (buffers,) = heap.arrays
    buffers[views] = starts[views] + task * arena_bytes
    with function.loop(task, count, tasks) as index:
        with function.loop(0, views) as view:
            buffers[view] = starts[view] + index * steps[view]
        failed = handler.run_nested(addresses, body, length, buffers.address, alone.differs(0))
        with function.when(failed):
            heap.leave(OUT_OF_MEMORY)
    heap.leave(DONE)
    return function
