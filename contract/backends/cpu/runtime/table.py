"""A handler's table of kernels, some of which are loaded only when a task first needs them.

Their slots hold 0 until then. The task calls back into Python, on whichever thread XLA gave it.
That is safe because it compiles finished text, and so never calls JAX or waits for XLA.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import time
from collections.abc import Sequence
from typing import TypeVar

from contract.backends.cpu.runtime import modules
from contract.backends.cpu.runtime.modules import Module
from contract.backends.llvm.builder import Value
from contract.backends.llvm.memory import Pointer

_T = TypeVar("_T")
RUN, _LOADER, _KERNELS = range(3)
"""A table has the address of the runtime, that of `_loader`, and then one slot for each kernel."""
_CALLBACK, _CALLERS, _IS_CLOSED = range(3)
_POLL_SECONDS = 0.001

_waiting: dict[int, Module] = {}
"""The module of each empty slot, by the slot's address."""


def _fill(slot: int) -> None:
    module = _waiting[slot]
    modules.load([module])
    ctypes.c_int64.from_address(slot).value = module.address


def _for_ever(value: _T) -> _T:
    """Keep an object even past the interpreter's end, when XLA may still be running a kernel."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


_callback = _for_ever(ctypes.CFUNCTYPE(None, ctypes.c_int64)(_fill))
_loader = _for_ever((ctypes.c_int64 * 3)(ctypes.cast(_callback, ctypes.c_void_p).value or 0))


def new(run: Module, kernels: Sequence[Module]) -> int:
    """The address of a table of these kernels."""
    words = run.address, ctypes.addressof(_loader), *(kernel.address for kernel in kernels)
    table = _for_ever((ctypes.c_int64 * len(words))(*words))
    for i, kernel in enumerate(kernels, _KERNELS):
        if not table[i]:
            _waiting[ctypes.addressof(table) + i * ctypes.sizeof(ctypes.c_int64)] = kernel
    return ctypes.addressof(table)


def kernel_at(table: Pointer, number: Value) -> Value:
    """Generated code for the address of a kernel, which is 0 if it could not be loaded."""
    function = table.function
    slot = table + _KERNELS + number
    with function.when(slot.acquire().equals(0)):
        loader = Pointer.to(table[_LOADER])
        (loader + _CALLERS).fetch_add(1)
        with function.when((loader + _IS_CLOSED).acquire().equals(0)):
            function.call_address(loader[_CALLBACK], [slot.address])
        (loader + _CALLERS).fetch_add(-1)
    return slot.acquire()


class _Closer:
    """Stops the callbacks at exit, since Python then kills or hangs any thread that enters it.

    Python drops the handlers at exit after the last has run. Until then kernels can still load, for
    the handlers' own calls and for the effects that JAX's handler waits for.
    """

    is_exiting = False

    def note_exit(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if not self.is_exiting:  # `multiprocessing` drops them as a child starts.
            return
        _loader[_IS_CLOSED] = 1
        time.sleep(_POLL_SECONDS)  # This also makes the store visible before the count is read.
        while _loader[_CALLERS]:
            time.sleep(_POLL_SECONDS)


atexit.register(_Closer().note_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _loader.__setitem__(_CALLERS, 0))
