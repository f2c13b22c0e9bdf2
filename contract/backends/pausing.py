"""Keeps Python's garbage collector out of a first call."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For planning and tracing, which make many objects and keep them. It is also a decorator.

    So many new objects would set off full collections, which find next to nothing and take 50 ms
    each once JAX is imported. Objects outside cycles are still freed at once.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
