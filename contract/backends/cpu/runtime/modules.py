"""Modules of generated code, which go from a recipe to text, and from text to an address.

Both steps look in the cache on disk first. Only the first may call JAX.
"""

from __future__ import annotations

import base64
import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from contract.backends.cpu import host
from contract.backends.cpu.host import Identity, identity
from contract.backends.cpu.runtime.launch import Recipe
from contract.backends.llvm import compiler
from contract.backends.llvm.builder import Function, module_text
from contract.backends.locking import lock
from contract.cache import disk, keys
from contract.cache.results import kept_on_disk

_LIBC = ("malloc", "free", "madvise", "sched_yield")
_COMPILER = keys.of_files(module.__file__ or "" for module in (compiler, host))


class Text(NamedTuple):
    """A module's text. It is compressed, since one that is never needed waits for ever."""

    entry: str
    digest: str
    compressed: str

    @staticmethod
    def of(function: Function) -> Text:
        text = module_text([function])
        compressed = base64.b64encode(zlib.compress(text.encode(), level=1)).decode()
        return Text(function.name, keys.digest(text), compressed)

    def read(self) -> str:
        return zlib.decompress(base64.b64decode(self.compressed)).decode()


@dataclass(eq=False)
class Module:
    digest: str
    """A hash of its text, and of the text of its subroutines."""
    text: Text
    subroutines: tuple[Module, ...]
    address: int = 0
    """That of its entry, once it is loaded."""
    code: Callable[[], bytes] | None = None
    """What gives its machine code, between `begin` and `load`."""


_modules: dict[str, Module] = {}
"""All modules by digest, since none is unloaded. Only bounded caches hold recipes."""


@functools.lru_cache(maxsize=512)
def module_for(recipe: Recipe) -> Module:
    text, *subroutines = _texts(recipe, identity())
    return _interned(text, tuple(_interned(each, ()) for each in subroutines))


@kept_on_disk
def _texts(recipe: Recipe, _: Identity) -> list[Text]:
    """The text of the recipe's function, and then that of each subroutine."""
    function = recipe.build(*recipe.arguments)
    return [Text.of(each) for each in (function, *function.subroutines.values())]


def _interned(text: Text, subroutines: tuple[Module, ...]) -> Module:
    digest = keys.digest(text.digest, *(each.digest for each in subroutines))
    return _modules.setdefault(digest, Module(digest, text, subroutines))


def begin(module: Module) -> None:
    """Find the machine code of a module and its subroutines, or have other threads compile it."""
    with lock:
        for each in (module, *module.subroutines):  # The longest goes first.
            if not each.address and each.code is None:
                each.code = machine_code(each.text)


def load(modules: Sequence[Module]) -> None:
    """Give these modules their addresses. Those not on disk are compiled side by side."""
    with lock:
        for module in modules:
            begin(module)
        for module in (x for each in modules for x in (*each.subroutines, each)):
            code, module.code = module.code, None  # After a failure, the next load begins anew.
            if code is not None:
                symbols = {each.text.entry: each.address for each in module.subroutines}
                module.address = host.link(code(), module.text.entry, libc() | symbols)
                module.text = module.text._replace(compressed="")


def machine_code(text: Text) -> Callable[[], bytes]:
    """A function that waits for the text's machine code, which is compiled meanwhile."""
    if (stored := disk.read(key := _key(text))) is not None:
        return lambda: stored
    future = host.compile_soon(text.read())

    def finished() -> bytes:
        disk.write(key, code := future.result())
        return code

    return finished


def _key(text: Text) -> str | None:
    """The key of a module's machine code. Its text has all the arithmetic, and no address."""
    return _COMPILER and keys.digest("machine code", _COMPILER, *identity(), text.digest)


@functools.cache
def libc() -> dict[str, int]:
    return host.from_libc(*_LIBC)
