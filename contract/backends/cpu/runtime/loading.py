"""Compiles kernels once each, and registers sets of them as FFI targets."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax

from contract.backends import fallback
from contract.backends.cpu import host
from contract.backends.cpu.runtime import disk, handler, keys
from contract.backends.cpu.runtime.launch import Recipe
from contract.backends.llvm.builder import module_text
from contract.backends.locking import lock, once


class Code(NamedTuple):
    digest: str
    """A hash of its text, and of the code that it calls."""
    address: int


_LIBC = ("malloc", "free", "madvise", "sched_yield")
_addresses: dict[str, int] = {}
"""All loaded code by digest, since none is unloaded. Only bounded caches hold recipes."""
_tables: list[ctypes.Array[ctypes.c_int64]] = []
"""Each handler's table of kernels."""


def _machine_code(text: str) -> bytes:
    return disk.remembered(keys.of_machine_code(text), lambda: host.machine_code(text))


_handler_code = once(lambda: _machine_code(handler.handler_text()))


def _loaded(text: str, entry: str, subroutines: Mapping[str, Code]) -> Code:
    digest = keys.digest(text, *(code.digest for code in subroutines.values()))
    with lock:
        if digest not in _addresses:
            symbols = host.from_libc(*_LIBC) | {k: code.address for k, code in subroutines.items()}
            _addresses[digest] = host.link(_machine_code(text), entry, symbols)
        return Code(digest, _addresses[digest])


@functools.cache
def _runtime() -> Code:
    return _loaded(handler.runtime_text(), handler.RUN, {})


@functools.lru_cache(maxsize=512)
def _kernel(recipe: Recipe) -> Code:
    function = recipe.build(*recipe.arguments)
    subroutines = {
        k: _loaded(module_text([each]), k, {}) for k, each in function.subroutines.items()
    }
    return _loaded(module_text([function]), "kernel", subroutines)


@functools.lru_cache(maxsize=512)
def ffi_target(recipes: tuple[Recipe, ...]) -> str:
    """The name of an FFI target that runs launches with these kernels.

    It is a hash of all their code, so a cached executable can never meet another kernel.
    """
    return _registered(_runtime(), *map(_kernel, recipes))


@once
def _registered(run: Code, *kernels: Code) -> str:
    """Register a handler for these kernels, only once, since XLA refuses a second of one name."""
    name = "semiring_" + keys.digest(run.digest, *(code.digest for code in kernels))[:32]
    _tables.append(table := (ctypes.c_int64 * len(kernels))(*(code.address for code in kernels)))
    symbols = {handler.RUN: run.address, handler.TABLE: ctypes.addressof(table)}
    entry = ctypes.cast(host.link(_handler_code(), "handler", symbols), ctypes.CFUNCTYPE(None))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")
    return name


def failure() -> str | None:
    """Why this process cannot run generated code, or None if it can."""
    if reason := _failure():
        fallback.announce(reason)
    return reason


@once
def _failure() -> str | None:
    try:
        jax.devices("cpu")  # Until the platform is up, XLA would only queue the registration.
        ffi_target(())
    except Exception as error:
        return f"kernels cannot be loaded ({type(error).__name__}: {error})"
    return None
