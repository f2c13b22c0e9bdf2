"""Compiles kernels once each, and registers sets of them as FFI targets."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import warnings

import jax

from contract.kernels import host, runtime
from contract.kernels.builder import module_text
from contract.kernels.costs import Recipe


@functools.cache
def _loaded(text: str, entry: str) -> tuple[str, int]:
    return hashlib.sha256(text.encode()).hexdigest(), host.load(text, entry)


@functools.cache
def _runtime() -> tuple[str, int]:
    return _loaded(runtime.runtime_text(), "run")


@functools.cache
def _kernel(recipe: Recipe) -> tuple[str, int]:
    function = recipe.build(*recipe.arguments)
    digests = []
    for name, routine in function.routines.items():
        digest, address = _loaded(module_text([routine]), name)
        host.llvm().add_symbol(name, address)
        digests.append(digest)
    digest, address = _loaded(module_text([function]), "kernel")
    return " ".join([digest, *digests]), address


@functools.cache
def target(recipes: tuple[Recipe, ...]) -> str:
    """The name of an FFI target that runs steps with these kernels.

    It is a hash of all their code, so a cached executable can never meet another kernel.
    """
    digests, (run, *kernels) = zip(_runtime(), *map(_kernel, recipes))
    name = "semiring_" + hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]
    _register(name, _loaded(runtime.handler_text(run, kernels), "handler")[1])
    return name


@functools.cache
def _register(name: str, handler: int) -> None:
    capsule = jax.ffi.pycapsule(ctypes.cast(handler, ctypes.CFUNCTYPE(None)))
    jax.ffi.register_ffi_target(name, capsule, platform="cpu")


@functools.cache
def failure() -> str | None:
    """Why this process cannot run generated code, or None if it can. Warns the first time."""
    try:
        jax.devices("cpu")  # until the platform is up, XLA would only queue the registration
        target(())
    except Exception as error:
        reason = f"kernels cannot be loaded ({type(error).__name__}: {error})"
        warnings.warn(f"{reason}; using the slower plain lowering.", RuntimeWarning, stacklevel=2)
        return reason
    return None
