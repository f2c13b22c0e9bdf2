"""Generates the FFI handler, which runs a list of launches as tasks on XLA's thread pool.

A call has one attribute, an array of int64 words:

    call:   repeats (0 or 1), number of launches, number of large results, those..., launches...,
            the kernels' own words...
    large:  position among the results, bytes per repeat
    launch: its length, tasks, kernels, views, how far on its words are, kernel numbers..., views...
    view:   buffer (arguments, then results), byte offset, bytes per repeat

Large results are advised to take huge pages. If `repeats` is set, all buffers have a leading axis
whose size is known only at run time, because XLA may have cut it across devices, and the launches
run once for each position on it.

The calling thread and some helper threads take a launch's tasks from a shared *queue*.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from contract.backends.cpu.runtime import ffi, table
from contract.backends.cpu.runtime.heap import HUGE_PAGE, prefer_huge_pages
from contract.backends.cpu.runtime.launch import DECLINED, DONE, OUT_OF_MEMORY, SKIPS_NEXT
from contract.backends.llvm.builder import I64, Function, Value
from contract.backends.llvm.memory import Pointer, stack
from contract.ir.program import Buffer

TABLE = "semiring_table"
_LENGTH, _TASKS, _KERNELS, _VIEWS, _WORDS, _LAUNCH_HEADER = range(6)
# A queue is on the heap and counts its holders, since a helper may start after the call is over.
# Such a helper finds no task left, and reads nothing but the queue.
_NEXT, _FINISHED, _HOLDERS, _FAILED, _COUNT, _LAUNCH = range(6)
_TABLE, _FRAME, _LAUNCHES, _QUEUE_HEADER = range(6, 10)
_MESSAGE = b"a semiring kernel could not allocate its buffers, or could not be loaded\0"


Encoded = tuple[list[int], Sequence[int]]
"""A launch, and its kernels' own words."""


def encode_launch(
    tasks: int, kernels: Sequence[int], views: Sequence[tuple[int, int, int]], words: Sequence[int]
) -> Encoded:
    length = _LAUNCH_HEADER + len(kernels) + 3 * len(views)
    return [length, tasks, len(kernels), len(views), 0, *kernels, *itertools.chain(*views)], words


def encode_call(launches: Sequence[Encoded], results: Sequence[Buffer]) -> np.ndarray:
    large = [(i, result.nbytes) for i, result in enumerate(results) if result.nbytes > HUGE_PAGE]
    header = [0, len(launches), len(large), *itertools.chain(*large)]
    return np.array(header + encode_launches(launches), np.int64)


def encode_launches(launches: Sequence[Encoded]) -> list[int]:
    """Launches that have the same list of words share it, since XLA is slow to read them."""
    call: list[int] = []
    end = sum([len(launch) for launch, _ in launches])
    shared: list[int] = []
    starts: dict[int, int] = {}
    for launch, words in launches:
        if id(words) not in starts:
            starts[id(words)] = end + len(shared)
            shared += words
        launch[_WORDS] = starts[id(words)] - len(call)
        call += launch
    return call + shared


def repeated(words: np.ndarray, nbytes: Sequence[int]) -> np.ndarray:
    """A call's words with `repeats` set, given the bytes of one repeat of each buffer."""
    words, launch = words.copy(), 3 + 2 * words[2]
    words[0] = True
    for _ in range(words[1]):
        first = launch + _LAUNCH_HEADER + words[launch + _KERNELS]
        views = words[first : first + 3 * words[launch + _VIEWS]].reshape(-1, 3)
        views[:, 2] = np.take(nbytes, views[:, 0])
        launch += words[launch + _LENGTH]
    return words


def build_runtime() -> Function:
    """`run(frame, table of kernels)`, which all handlers share."""
    function = _run()
    function.companions += _work(), _release(), _helper(), _spread(), _launches()
    return function


def build_handler() -> Function:
    """`handler(frame)` runs a call with the table that it is linked with, as `TABLE`."""
    function = Function("handler", 1)
    _answer_metadata(function, *function.args)
    function.declarations[TABLE] = f"@{TABLE} = external global i64"
    kernels = function.emit(f"ptrtoint i64* @{TABLE} to i64", I64)
    run = Pointer.to(kernels)[table.RUN]
    function.leave(function.call_address(run, [*function.args, kernels]))
    return function


def _work() -> Function:
    """`work(queue)` runs tasks until none is left. Each tries the launch's kernels in order."""
    function = Function("work", 1)
    queue = Pointer.to(function.args[0])
    task = function.variable((queue + _NEXT).fetch_add(1))
    with function.repeat(lambda: task.get() < queue[_COUNT]):
        launch = Pointer.to(queue[_LAUNCH])
        words = launch + launch[_WORDS]
        status, tried = function.variable(DECLINED), function.variable(0)
        with function.repeat(lambda: status.get().equals(DECLINED)):
            number = launch[tried.get() + _LAUNCH_HEADER]
            kernel = table.kernel_at(Pointer.to(queue[_TABLE]), number)
            status.set(OUT_OF_MEMORY)
            with function.when(kernel.differs(0)):
                arguments = [(queue + _QUEUE_HEADER).address, words.address, task.get()]
                status.set(function.call_address(kernel, arguments))
            skips = status.get().equals(SKIPS_NEXT)
            tried.set(tried.get() + skips.resize(I64) + 1)
            status.set(skips.select(DECLINED, status.get()))
        with function.when(status.get().differs(DONE)):
            (queue + _FAILED).fetch_add(1)
        (queue + _FINISHED).fetch_add(1)
        task.set((queue + _NEXT).fetch_add(1))
    return function


def _release() -> Function:
    """`release(queue)` frees the queue if the caller is its last holder."""
    function = Function("release", 1)
    with function.when((Pointer.to(function.args[0]) + _HOLDERS).fetch_add(-1).equals(1)):
        function.call("free", function.args)
    return function


def _helper() -> Function:
    function = Function("helper", 1)
    function.call("work", function.args)
    function.call("release", function.args)
    return function


def _spread() -> Function:
    """`spread(frame, queue)` asks the pool for helpers. Without a pool the caller works alone."""
    function = Function("spread", 2)
    frame, queue = function.args[0], Pointer.to(function.args[1])
    context = ffi.field(frame, "CallFrame.ctx")[0]
    threads = stack(function, I64, 1)
    error = ffi.call(
        function, frame, "ThreadPool_NumThreads", ctx=context, num_threads=threads.address
    )
    with function.when(error.differs(0)):
        ffi.call(function, frame, "Error_Destroy", error=error)
        function.leave(0)
    helper = function.emit("ptrtoint i64 (i64)* @helper to i64", I64)
    with function.loop(1, threads[0].min(queue[_COUNT])):
        (queue + _HOLDERS).fetch_add(1)
        error = ffi.call(
            function, frame, "ThreadPool_Schedule", ctx=context, task=helper, data=queue.address
        )
        with function.when(error.differs(0)):
            ffi.call(function, frame, "Error_Destroy", error=error)
            (queue + _HOLDERS).fetch_add(-1)
    return function


def _run() -> Function:
    function = Function("run", 2)
    frame, kernels = function.args
    attribute = Pointer.to(ffi.field(frame, "CallFrame.attrs.attrs")[0])[0]
    words = Pointer.to(ffi.field(attribute, "Array.data")[0])
    arity = ffi.field(frame, "CallFrame.args.size")[0]
    arguments = ffi.field(frame, "CallFrame.args.args")[0]
    results = ffi.field(frame, "CallFrame.rets.rets")[0]
    repeats = function.variable(1)
    with function.when(words[0].differs(0)):
        repeats.set(Pointer.to(ffi.field(Pointer.to(results)[0], "Buffer.dims")[0])[0])

    first_step = words[2] * 2 + 3
    with function.loop(3, first_step, 2) as at:
        data = ffi.field(Pointer.to(results)[words[at]], "Buffer.data")[0]
        prefer_huge_pages(data, words[at + 1] * repeats.get())

    count = arity + ffi.field(frame, "CallFrame.rets.size")[0]
    buffers = function.call("malloc", [count * 8])
    failed = function.variable(buffers.equals(0).resize(I64))
    with function.when(buffers.differs(0)), function.loop(0, count) as i:
        listed = (i < arity).select(arguments, results - arity * 8)
        Pointer.to(buffers)[i] = ffi.field(Pointer.to(listed)[i], "Buffer.data")[0]
    with function.loop(0, repeats.get()) as repeat, function.when(failed.get().equals(0)):
        first = (words + first_step).address
        failed.set(function.call("launches", [frame, kernels, first, words[1], buffers, repeat]))
    function.call("free", [buffers])

    with function.when(failed.get().differs(0)):
        message = stack(function, np.dtype("uint8"), len(_MESSAGE))
        message.store(function.constant(_MESSAGE, message.dtype, len(_MESSAGE)))
        text, code = message.address, ffi.RESOURCE_EXHAUSTED
        function.leave(ffi.call(function, frame, "Error_Create", message=text, errc=code))
    return function


def _launches() -> Function:
    """`launches(frame, table, first, count, buffers, repeat)` runs them, and says if one failed.

    With a `frame` of 0, the caller does all their tasks itself.
    """
    function = Function("launches", 6)
    frame, kernels, first, count, buffers, repeat = function.args
    position, itself = function.variable(0), f"ptrtoint i64 ({', '.join(['i64'] * 6)})* @launches"
    with function.loop(0, count):
        launch = Pointer.to(first) + position.get()
        position.set(position.get() + launch[_LENGTH])
        address = function.call("malloc", [(launch[_VIEWS] + _QUEUE_HEADER) * 8])
        with function.when(address.equals(0)):
            function.leave(1)
        queue = Pointer.to(address)
        queue[_NEXT], queue[_FINISHED], queue[_HOLDERS], queue[_FAILED] = 0, 0, 1, 0
        queue[_COUNT], queue[_LAUNCH] = launch[_TASKS], launch.address
        queue[_TABLE], queue[_FRAME] = kernels, frame
        queue[_LAUNCHES] = function.emit(f"{itself} to i64", I64)
        with function.loop(0, launch[_VIEWS]) as i:
            view = launch + _LAUNCH_HEADER + launch[_KERNELS] + i * 3
            queue[i + _QUEUE_HEADER] = Pointer.to(buffers)[view[0]] + view[1] + view[2] * repeat
        with function.when(_finish(function, frame, queue).differs(0)):
            function.leave(1)
    return function


def run_nested(
    addresses: Value, first: Pointer, count: Value, buffers: Value, alone: Value
) -> Value:
    """From the kernel that was given `addresses`, run launches of its own. True if one failed.

    If it works `alone`, it asks no other thread for help.
    """
    queue = Pointer.to(addresses - 8 * _QUEUE_HEADER)
    arguments = alone.select(0, queue[_FRAME]), queue[_TABLE], first.address, count, buffers, 0
    return addresses.function.call_address(queue[_LAUNCHES], arguments).differs(0)


def _finish(function: Function, frame: Value, queue: Pointer) -> Value:
    """Work on the queue until no task is left, then wait only for those that others have begun."""
    with function.when((queue[_COUNT] > 1) & frame.differs(0)):
        function.call("spread", [frame, queue.address])
    function.call("work", [queue.address])
    with function.repeat(lambda: (queue + _FINISHED).acquire() < queue[_COUNT]):
        function.call("sched_yield", [])
    failed = queue[_FAILED]
    function.call("release", [queue.address])
    return failed


def _answer_metadata(function: Function, frame: Value) -> None:
    """XLA first calls a handler only to ask which version of the API it was made for."""
    extension = ffi.field(frame, "CallFrame.extension_start")[0]
    with function.when(extension.differs(0)):
        kind = ffi.field(extension, "Extension_Base.type")[0]
        with function.when(kind.equals(ffi.METADATA_EXTENSION)):
            metadata = ffi.field(extension, "Metadata_Extension.metadata")[0]
            major, minor = ffi.API_VERSION
            ffi.field(metadata, "Metadata.api_version.major_version")[0] = major
            ffi.field(metadata, "Metadata.api_version.minor_version")[0] = minor
            ffi.field(metadata, "Metadata.traits")[0] = 0
            function.leave(0)
