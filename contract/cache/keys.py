"""Keys for the cache on disk. Each covers all that its entry depends on, such as our source."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import os
import sys
import time
import types
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from contract.cache import disk
from semiring.algebra import Algebra, specialise
from semiring.builtins import BUILT_IN
from semiring.expression import Node

_PACKAGES = "contract", "semiring"
_SCALARS = (type(None), bool, int, float, str, bytes, range)
_IMPORT_SECONDS = 5
"""At most this long passes between the import of our first module and that of this one."""


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def of_files(paths: Iterable[str]) -> str | None:
    """A hash of these files, or None if there are none to read, as in a frozen application."""
    hashes = []
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                hashes.append(hashlib.sha256(file.read()).hexdigest())
    except OSError:
        return None
    return digest(*hashes) if hashes else None


# The source is read at import, since an upgrade may replace it under a running process. If the
# cache is turned on only later, it keeps machine code alone.
_IMPORTED = time.time() - _IMPORT_SECONDS
_FILES = sorted(
    os.path.join(folder, name)
    for package in (_PACKAGES if disk.location() else ())
    for folder, _, names in os.walk(sys.modules[package].__path__[0], followlinks=True)
    for name in names
    if name.endswith(".py")
)
_SOURCE = of_files(_FILES)


def source_is_unchanged() -> bool:
    """False if the code that runs may not be the source in the keys, as after a reload."""
    try:
        return all(os.stat(path).st_ctime < _IMPORTED for path in _FILES)
    except OSError:
        return False


def of_call(name: str, arguments: tuple[Any, ...]) -> str | None:
    """The key of a function's result, or None if the arguments mean nothing in another process."""
    if _SOURCE is None:
        return None
    try:
        spelling = repr(_spelled(arguments))
    except _NotPlainError:
        return None
    libraries = repr((sys.version, np.__version__, jax.__version__, jax.enable_x64.value))
    return digest(name, _SOURCE, libraries, spelling)


class _NotPlainError(Exception):
    """A value is not plain data: it may hold a user's function, or be known by its identity."""


def _spelled(value: Any) -> Any:
    """Nested lists of scalars, which differ for any two values that a builder could tell apart."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Node):
        return ["node", value.digest]
    if isinstance(value, Algebra) and _is_built_in(value):
        return ["algebra", value.name, _spelled(value.result_dtypes), value.written_one]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if isinstance(value, np.generic):
        return ["number", value.dtype.name, value.tobytes()]
    if type(value) is tuple:
        return ["tuple", *map(_spelled, value)]
    if isinstance(value, type | types.FunctionType):
        return ["name", _name(value)]
    kind = _name(type(value))
    if isinstance(value, enum.Enum):
        return [kind, value.name]
    if isinstance(value, tuple):
        return [kind, *map(_spelled, value)]
    if dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        return [kind, *(_spelled(getattr(value, each.name)) for each in dataclasses.fields(value))]
    raise _NotPlainError


def _is_built_in(algebra: Algebra) -> bool:
    """True if our source alone defines its arithmetic, and the derivatives of that."""
    if (ring := BUILT_IN.get(algebra.name)) is None or algebra.is_tuple:
        return False
    try:
        own = specialise(ring, algebra.result_dtypes)[0]
    except (TypeError, ValueError):  # A user's semiring of that name may take other dtypes.
        return False
    return algebra is own or algebra is own.for_einsum


def _name(definition: Any) -> str:
    """The full name of a function or a class of ours. One made inside a function has none."""
    module, name = str(definition.__module__), definition.__qualname__
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if module.partition(".")[0] not in _PACKAGES or found is not definition:
        raise _NotPlainError
    return f"{module}.{name}"
