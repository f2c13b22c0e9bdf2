"""What a Python function reads from outside itself, as a key for caches."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

_SMALL = 64
"""Larger containers and arrays are known by their identity alone."""
_LIBRARIES = ("jax", "numpy", "semiring")
_NUMBERS = (bool, int, float, complex, np.number)


class _Same:
    """Compares by identity, and keeps its value alive so that the identity is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def bindings(*functions: Any) -> Hashable:
    """A key that is equal for the same code reading the same values, and for nothing else.

    In a notebook, `temperature = 0.1` in a later cell must not meet a kernel cached for 1.0, while
    a `lambda` that is written out again in a loop should meet the one cached before.
    """
    key: list[Any] = []
    seen: dict[Hashable, int] = {}
    pending: list[Any] = [(function, ()) for function in functions]
    for value, names in pending:
        if isinstance(value, _NUMBERS):
            key.append((type(value), repr(value)))
        elif (id(value), names) in seen:
            key.append(seen[id(value), names])
        else:
            seen[id(value), names] = len(seen)
            own, inner = _contents(value, names)
            key.append(own)
            pending += inner
    return tuple(key)


def _contents(value: Any, names: tuple[str, ...]) -> tuple[Any, Iterable[Any]]:
    """A key for `value` itself, and what it refers to. Code that uses `names` reached it."""
    if isinstance(value, types.FunctionType) and not is_library(value):
        names = _names(value.__code__)
        scope = value.__globals__
        inner = [*_cells(value), value.__defaults__, value.__kwdefaults__]
        inner += [scope[name] for name in names if name in scope]
        return (_Same(value.__code__), _Same(scope)), [(x, names) for x in inner]
    if isinstance(value, functools.partial):
        return type(value), [(x, names) for x in (value.func, value.args, value.keywords)]
    if isinstance(value, types.MethodType):
        names = _names(value.__func__.__code__) if hasattr(value.__func__, "__code__") else ()
        return type(value), [(value.__func__, ()), (value.__self__, names)]
    if type(value) in (tuple, list, dict) and len(value) <= _SMALL:
        items = itertools.chain(*value.items()) if isinstance(value, dict) else value
        return (type(value), len(value)), [(x, names) for x in items]
    if isinstance(value, np.ndarray) and value.size <= _SMALL:
        return (value.dtype, value.shape, value.tobytes()), ()
    if is_library(value) or not hasattr(value, "__dict__"):
        return _Same(value), ()
    inner = [vars(value)[name] for name in names if name in vars(value)]
    if isinstance(call := vars(type(value)).get("__call__"), types.FunctionType):
        inner += [call, *[vars(value).get(name) for name in _names(call.__code__)]]
    return _Same(value), [(x, names) for x in inner]


def is_library(value: Any) -> bool:
    """Whether `value` belongs to a package whose functions are pure."""
    if isinstance(value, types.ModuleType):
        module = value.__name__
    elif isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__", "")
    else:
        module = type(value).__module__
    return module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = [_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *nested)))


def _cells(function: types.FunctionType) -> Iterable[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            yield None
