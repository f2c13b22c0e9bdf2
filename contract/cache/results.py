"""Keeps the results of our own pure functions on disk."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from contract.cache import disk, keys

_T = TypeVar("_T")


def kept_on_disk(function: Callable[..., _T]) -> Callable[..., _T]:
    """A decorator for a function that depends on its arguments alone, and returns plain data.

    A call whose arguments have no key runs in each process. A pickle is trusted no further than
    the machine code beside it, since only this user can have written either.
    """

    @functools.wraps(function)
    def cached(*arguments: Any) -> _T:
        key = keys.of_call(f"{function.__module__}.{function.__qualname__}", arguments)
        if (stored := disk.read(key)) is not None:
            return pickle.loads(stored)
        result = function(*arguments)
        if key and keys.source_is_unchanged():
            disk.write(key, pickle.dumps(result))
        return result

    return cached
