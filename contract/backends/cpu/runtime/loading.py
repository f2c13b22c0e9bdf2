"""Registers sets of kernels as FFI targets."""

from __future__ import annotations

import ctypes
import functools

import jax

from contract.backends import fallback
from contract.backends.cpu import host
from contract.backends.cpu.runtime import handler, modules, table
from contract.backends.cpu.runtime.launch import Recipe
from contract.backends.cpu.runtime.modules import Module, Text, module_for
from contract.backends.locking import once
from contract.cache import keys

_RUNTIME = Recipe(handler.build_runtime, ())


def kernel_address(recipe: Recipe) -> int:
    """The address of the recipe's function, for a caller other than XLA."""
    modules.load([module := module_for(recipe)])
    return module.address


@functools.lru_cache(maxsize=512)
def ffi_target(recipes: tuple[Recipe, ...], deferred: frozenset[Recipe] = frozenset()) -> str:
    """The name of an FFI target that runs launches with these kernels.

    It is a hash of all their text, so a cached executable can never meet another kernel. Those
    that are `deferred` are compiled only when a task first needs them.
    """
    # Each module compiles while the text of the next is written, and deferred ones come last.
    needed: list[Module] = []
    for recipe in _RUNTIME, *(each for each in recipes if each not in deferred):
        needed.append(module_for(recipe))
        modules.begin(needed[-1])
    kernels = list(map(module_for, recipes))
    modules.load(needed)
    return _registered(needed[0], *kernels)


@once
def _registered(run: Module, *kernels: Module) -> str:
    """Register a handler for these kernels, only once, since XLA refuses a second of one name."""
    name = "semiring_" + keys.digest(run.digest, *(kernel.digest for kernel in kernels))[:32]
    _register(name, table.new(run, kernels))
    return name


def _register(name: str, kernels: int) -> None:
    """Link a copy of the handler with the table at this address."""
    address = host.link(_handler_code(), "handler", {handler.TABLE: kernels})
    entry = ctypes.cast(address, ctypes.CFUNCTYPE(None))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")


@once
def _handler_code() -> bytes:
    return modules.machine_code(Text.of(handler.build_handler()))()


def failure() -> str | None:
    """Why this process cannot run generated code, or None if it can."""
    if reason := _failure():
        fallback.announce(reason)
    return reason


@once
def _failure() -> str | None:
    try:
        jax.devices("cpu")  # Until the platform is up, XLA would only queue the registration.
        modules.libc()
        # XLA runs a handler as it is registered, to ask for its version. That reads no table.
        _register("semiring_trial", ctypes.addressof(ctypes.c_int64()))
        modules.begin(module_for(_RUNTIME))  # Every call needs it, and it compiles meanwhile.
    except Exception as error:
        return f"kernels cannot be loaded ({type(error).__name__}: {error})"
    return None
