"""The data of code that `translation.py` can translate: arrays, and records of them."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, ClassVar, TypeAlias

import numpy as np

# Python indexes a memoryview quickly, checks its bounds, and gets ordinary numbers from it.
Ints: TypeAlias = "memoryview[int]"
Floats: TypeAlias = "memoryview[float]"


def ints(entries: Any) -> Ints:
    """An array of these entries, or if given a count, of so many zeros."""
    return _array(entries, np.int64)


def floats(entries: Any) -> Floats:
    """As `ints`."""
    return _array(entries, np.float64)


def _array(entries: Any, dtype: Any) -> Any:
    return (np.zeros if isinstance(entries, int) else np.array)(entries, dtype).data


class Record:
    """The base of frozen dataclasses of numbers, arrays and other records.

    Only the entries of arrays can change, so a counter is an array of one entry.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @functools.cached_property
    def words(self) -> bytes:
        """The fields as generated code reads them."""
        return as_words(getattr(self, field.name) for field in fields(self))


def as_words(values: Iterable[Any]) -> bytes:
    """Eight bytes for each value: a number itself, or the address of an array or of a record."""
    words = []
    for x in values:
        if isinstance(x, Record):
            x = ctypes.cast(x.words, ctypes.c_void_p).value  # type: ignore[arg-type]
        elif isinstance(x, memoryview):
            x = ctypes.addressof(ctypes.c_char.from_buffer(x)) if len(x) else 0
        words.append(struct.pack("d" if isinstance(x, float) else "q", x))
    return b"".join(words)


@functools.cache
def field_types(record: Any) -> dict[str, Any]:
    scope = vars(sys.modules[record.__module__])
    return {field.name: resolved(str(field.type), scope) for field in fields(record)}


def resolved(annotation: str, scope: Mapping[str, Any]) -> Any:
    """The class of the record that an annotation names, or else the annotation."""
    found = scope.get(annotation)
    return found if isinstance(found, type) and issubclass(found, Record) else annotation
