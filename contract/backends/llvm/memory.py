"""Pointers and stack arrays in generated code. An element of several parts has a pointer each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from contract.backends.llvm.builder import BOOL, I64, Function, Value, type_name

_BYTE = np.dtype("uint8")
CACHE_LINE = 64
"""The bytes in a cache line of x86-64 and of most Arm cores. Arrays are aligned to it."""


@dataclass(frozen=True)
class Pointer:
    """The address of elements of `dtype`. A boolean takes a byte."""

    function: Function
    name: str
    dtype: np.dtype
    space: str = ""
    """An address space, such as " addrspace(3)"."""

    @staticmethod
    def to(address: Value, dtype: np.dtype = I64, space: str = "") -> Pointer:
        name = address.function.emit(f"inttoptr {address} to i8{space}*", I64).name
        return Pointer(address.function, name, dtype, space)

    @property
    def address(self) -> Value:
        return self.function.emit(f"ptrtoint i8{self.space}* {self.name} to i64", I64)

    @property
    def loaded_dtype(self) -> np.dtype:
        return self.dtype

    def __add__(self, elements: Value | int) -> Pointer:
        if isinstance(elements, int) and elements == 0:
            return self
        offset = self.function.as_value(elements * self.dtype.itemsize)
        text = f"getelementptr i8, i8{self.space}* {self.name}, {offset}"
        return replace(self, name=self.function.emit(text, I64).name)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """This pointer, or `other` if the condition holds."""
        text = f"select {condition}, i8{self.space}* {other.name}, i8{self.space}* {self.name}"
        return replace(self, name=self.function.emit(text, I64).name)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Any) -> None:
        is_value = isinstance(value, Value)
        (self + index).store(value if is_value else self.function.constant(value, self.dtype))

    def load(self, lanes: int = 1, qualifier: str = "") -> Value:
        stored = _BYTE if self.dtype == BOOL else self.dtype
        text = f"load {qualifier} {type_name(stored, lanes)}, {self._typed(stored, lanes)}"
        value = self.function.emit(f"{text}, align {stored.itemsize}", stored, lanes)
        return value.differs(0) if self.dtype == BOOL else value

    def reload(self, lanes: int) -> Value:
        """Load a vector of which some lanes will be replaced before it is stored again.

        The load is volatile, or LLVM would make that a masked store, which is slow on AMD.
        """
        return self.load(lanes, "volatile")

    def store(self, value: Value) -> None:
        value = value.resize(_BYTE) if value.dtype == BOOL else value
        target = self._typed(value.dtype, value.lanes)
        self.function.line(f"store {value}, {target}, align {value.dtype.itemsize}")

    def prefetch(self, for_writing: bool = False, *, is_distant: bool = False) -> None:
        """Prefetch the cache line, only into L2 if its use `is_distant`. Any address is safe."""
        name, hints = "llvm.prefetch.p0i8", f"i32 {for_writing:d}, i32 {2 if is_distant else 3}"
        self.function.declarations[name] = f"declare void @{name}(i8*, i32, i32, i32)"
        self.function.line(f"call void @{name}(i8* {self.name}, {hints}, i32 1)")

    def vectors_per_line(self, lanes: int) -> int:
        """How many vectors that lie side by side share one prefetch."""
        return max(1, CACHE_LINE // (lanes * self.dtype.itemsize))

    def fetch_add(self, amount: int) -> Value:
        """Add to an int64 atomically, and return what it was."""
        target = self._typed(I64, 1)
        return self.function.emit(f"atomicrmw add {target}, i64 {amount} acq_rel", I64)

    def acquire(self) -> Value:
        """Load an int64 that other threads add to, and see all that they wrote before that."""
        return self.function.emit(f"load atomic i64, {self._typed(I64, 1)} acquire, align 8", I64)

    def release(self, value: Value) -> None:
        """Store an int64, so that a thread that acquires it sees all that was written before."""
        self.function.line(f"store atomic {value}, {self._typed(I64, 1)} release, align 8")

    def _typed(self, dtype: np.dtype, lanes: int) -> str:
        pointer = f"{type_name(dtype, lanes)}{self.space}*"
        cast = self.function.emit(f"bitcast i8{self.space}* {self.name} to {pointer}", I64)
        return f"{pointer} {cast.name}"


def load(parts: Sequence[Pointer], at: Value | int, lanes: int = 1) -> list[Value]:
    return [(part + at).load(lanes) for part in parts]


def store(parts: Sequence[Pointer], at: Value | int, element: Sequence[Value]) -> None:
    for part, value in zip(parts, element):
        (part + at).store(value)


def stack(function: Function, dtype: np.dtype, count: int) -> Pointer:
    size = f"i8, i32 {count * dtype.itemsize}"
    return Pointer(function, function.allocate(size, f", align {CACHE_LINE}"), dtype)
