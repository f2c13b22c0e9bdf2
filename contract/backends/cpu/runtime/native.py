"""Calls the methods of records as machine code, or in Python where that is as good."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from contract.backends.cpu.runtime import loading
from contract.backends.cpu.runtime.launch import Recipe
from contract.backends.llvm.records import as_words
from contract.backends.llvm.translation import Module

_WORTH_COMPILING = 60.0
"""Microseconds of machine code. Python takes about 100 times as long, and loading the code 5 ms."""
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)


class Native:
    """Runs some methods, which return an int or nothing. Both ways give the same results."""

    def __init__(self, *methods: Callable[..., Any]) -> None:
        self._methods, self._expected = methods, 0.0

    def expect(self, microseconds: float) -> None:
        """Announce work. The methods are compiled once this process has met enough of it."""
        self._expected += microseconds

    def __call__(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """`method(*arguments)`. An argument that is annotated as a float must be one."""
        if self._expected < _WORTH_COMPILING or self._entry is None:
            return method(*arguments)
        return self._entry(self._methods.index(method), as_words(arguments))

    @functools.cached_property
    def _entry(self) -> Callable[[int, bytes], int] | None:
        try:
            return _ENTRY(loading.kernel_address(Recipe(Module, self._methods)))
        except Exception:  # A host that cannot load code is told so when it needs a kernel.
            return None
