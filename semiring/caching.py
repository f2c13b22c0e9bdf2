"""A cache for what may hold traced values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from semiring.elements import Parts

_T = TypeVar("_T")


class Cache(Generic[_T]):
    """Bounded. It keeps nothing with `captured` values, which must not outlive their trace."""

    def __init__(self, captured: Callable[[_T], Parts]) -> None:
        self._captured = captured
        self._slot: Callable[[Hashable], list[_T]] = functools.lru_cache(256)(lambda _: [])

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if slot := self._slot(key):
            return slot[0]
        value = make()
        if not self._captured(value):
            slot.append(value)
        return value
