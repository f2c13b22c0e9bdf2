"""The one lock for what a process may do only once, such as loading a kernel."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
lock = threading.RLock()
"""This guards LLVM and all that must happen once. With only one lock there is no deadlock.

Its holder must never wait for a computation, which may need the lock to load a fallback.
"""


def once(function: Callable[..., _T]) -> Callable[..., _T]:
    """Like `functools.cache`, but threads that race for a first call do not each make it.

    It never forgets, so it is for effects that last as long as the process, such as registration.
    """
    cached = functools.cache(function)

    @functools.wraps(function)
    def locked(*arguments: Any) -> _T:
        with lock:
            return cached(*arguments)

    locked.__dict__["cache_clear"] = cached.cache_clear
    return locked
