"""The host CPU: its threads, its vector unit, and the JIT that loads machine code for it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from contract.backends.llvm.compiler import emit_object, llvm, optimised
from contract.backends.locking import lock
from contract.backends.target import UNITS, Target, VectorUnit

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
"""This only decides how finely work is cut. XLA's pool decides how many threads run it."""
_emitters = threading.Semaphore(min(THREADS, 4))
"""One thread prepares modules about as fast as four generate their code."""
_EMITTER = "semiring compiler"
_engines: list[Any] = []  # Compiled programs hold bare addresses, so code is never unloaded.


def _before_fork() -> None:
    """A child would never get a lock that another thread held, so a fork waits for the compiler."""
    lock.acquire()
    for thread in threading.enumerate():
        if thread.name == _EMITTER and thread.is_alive():
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release
    )


class Identity(NamedTuple):
    """All that machine code for this host depends on, beside its text."""

    compiler: str
    """The versions of llvmlite and of LLVM."""
    triple: str
    cpu: str
    features: str
    """As LLVM takes them: "+avx2,-avx512f" and so on."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def identity() -> Identity:
    import llvmlite

    binding, features = llvm(), ""
    with contextlib.suppress(RuntimeError):  # Where LLVM cannot ask, the CPU's name implies them.
        features = binding.get_host_cpu_features().flatten()
    compiler = repr((llvmlite.__version__, binding.llvm_version_info))
    return Identity(compiler, binding.get_process_triple(), binding.get_host_cpu_name(), features)


def from_libc(*names: str) -> dict[str, int]:
    """The addresses of these C functions. It raises on Windows, which has no such library."""
    library = ctypes.CDLL(None)
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names}


def unit_for(target: Target) -> VectorUnit:
    return target.unit or _own_unit()


@functools.cache
def _own_unit() -> VectorUnit:
    has = identity().has
    suffix = "-fma" if has("sse4a") and has("fma") else ""  # Only AMD has sse4a.
    if has("avx512bw"):
        return UNITS["avx512" + suffix]
    if identity().triple.startswith(("aarch64", "arm64")):
        return UNITS["neon"]
    return UNITS["avx2" + suffix if has("avx2") else "sse"]


def _target() -> Any:
    return llvm().Target.from_triple(identity().triple)


def _new_machine() -> Any:
    _, _, cpu, features = identity()
    return _target().create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def compile_soon(text: str) -> Future[bytes]:
    """Begin to compile a module for this host, into an object file.

    This thread parses and optimises it. Most of the time goes to generating code, which another
    thread does while this one goes on.
    """

    def emit(module: Any, machine: Any) -> None:
        try:
            with _emitters:
                code = emit_object(module, machine)
            future.set_result(code)
        except BaseException as error:
            future.set_exception(error)

    future: Future[bytes] = Future()
    with lock:
        thread = threading.Thread(target=emit, args=_prepared(text), name=_EMITTER, daemon=False)
        try:
            thread.start()
        except RuntimeError:  # No thread can start, as while Python exits.
            thread.run()
    return future


def _prepared(text: str) -> tuple[Any, Any]:
    """The optimised module, and a machine for it alone."""
    machine = _new_machine()
    return optimised(text, machine, lightly=True), machine


def link(code: bytes, entry: str, symbols: Mapping[str, int]) -> int:
    """Load an object file, which may refer to `symbols`, and return the address of `entry`.

    Each file has an engine of its own, which keeps their names apart.
    """
    with lock:
        for name, address in symbols.items():
            llvm().add_symbol(name, address)
        empty = llvm().parse_assembly("")
        # A machine for this very CPU would take ten times as long to make, and links no better.
        engine = llvm().create_mcjit_compiler(empty, _target().create_target_machine(jit=True))
        engine.remove_module(empty)  # Otherwise the engine would set up a code generator for it.
        engine.add_object_file(llvm().ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address(entry))
