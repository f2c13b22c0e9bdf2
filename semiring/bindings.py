"""What a Python function reads from outside itself, as a key for caches."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

_SMALL = 64
"""Larger containers are known by their identity alone."""
_SMALL_BYTES = 1 << 16
"""And so are larger arrays."""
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
        names = _reach(value)
        own = _Same(value.__code__), _Same(value.__globals__)
        return own, [(x, names) for x in _variables(value)]
    if isinstance(value, functools.partial):
        return type(value), [(x, names) for x in (value.func, value.args, value.keywords)]
    if isinstance(value, types.MethodType):
        return type(value), [(value.__func__, ()), (value.__self__, _reach(value.__func__))]
    if isinstance(value, tuple | list | dict) and len(value) <= _SMALL:
        items = [*itertools.chain(*value.items())] if isinstance(value, dict) else [*value]
        if type(value) not in (tuple, list, dict):
            items += _attributes(value, names)[0]
        return (type(value), len(value)), [(x, names) for x in items]
    if isinstance(value, np.ndarray) and value.nbytes <= _SMALL_BYTES:
        return (value.dtype, value.shape, value.tobytes()), ()
    if is_library(value) or isinstance(value, str | None):
        return _Same(value), ()
    inner, names = _attributes(value, names)
    return _Same(value), [(x, names) for x in inner]


def _attributes(value: Any, names: tuple[str, ...]) -> tuple[list[Any], tuple[str, ...]]:
    """Those with these names, those that methods and properties then read, and all the names."""
    classes = (value if isinstance(value, type) else type(value)).__mro__[:-1]
    scopes = [getattr(value, "__dict__", {}), *map(vars, classes)]
    found, pending = [], [*names, "__call__"]
    for name in pending:
        for x in (scope[name] for scope in scopes if name in scope):
            if isinstance(x, types.MemberDescriptorType):  # a slot
                x = getattr(value, name, None)
            elif isinstance(x, property):
                x = x.fget
            elif isinstance(x, staticmethod | classmethod):
                x = x.__func__
            found.append(x)
            pending += [each for each in _reach(x) if each not in pending]
    return found, tuple(sorted(set(pending)))


def _variables(function: types.FunctionType) -> list[Any]:
    scope = function.__globals__
    inner = [*_cells(function), function.__defaults__, function.__kwdefaults__]
    return inner + [scope[name] for name in _names(function.__code__) if name in scope]


def _reach(function: Any) -> tuple[str, ...]:
    """The names used by a user's function, and by those to which it may pass an object."""
    functions = [function]
    names: list[str] = []
    for each in functions:
        if isinstance(each, types.FunctionType) and not is_library(each):
            names += _names(each.__code__)
            called = (x for x in _variables(each) if isinstance(x, types.FunctionType))
            functions += [x for x in called if x not in functions]
    return tuple(dict.fromkeys(names))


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
