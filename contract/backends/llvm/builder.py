"""A thin builder of LLVM IR text, so that kernels read as ordinary Python.

A value is a NumPy dtype in some number of lanes. Function arguments and results are int64, which
holds an address too. The text is valid from LLVM 15 on.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

BOOL, I32, I64 = np.dtype(bool), np.dtype("int32"), np.dtype("int64")
_FLOATS = {4: "float", 8: "double"}


def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    scalar = _FLOATS[dtype.itemsize] if dtype.kind == "f" else f"i{bits}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _binary(instruction: Callable[[str], str]) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        text = f"{instruction(self.dtype.kind)} {self}, {self.like(other).name}"
        return self.function.emit(text, self.dtype, self.lanes)

    return method


def _comparison(relation: str) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if self.dtype.kind == "f":
            test = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
            test = f"icmp {sign}{relation}"
        return self.function.emit(f"{test} {self}, {self.like(other).name}", BOOL, self.lanes)

    return method


class Value:
    """A scalar or a vector. Python numbers and scalars widen to match it in its operators."""

    def __init__(self, function: Function, name: str, dtype: np.dtype, lanes: int = 1) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known while generating; use Function.when")

    __add__ = __radd__ = _binary(lambda kind: "fadd" if kind == "f" else "add")
    __sub__ = _binary(lambda kind: "fsub" if kind == "f" else "sub")
    __mul__ = __rmul__ = _binary(lambda kind: "fmul" if kind == "f" else "mul")
    __truediv__ = _binary(lambda _: "fdiv")
    __floordiv__ = _binary(lambda _: "udiv")  # This is for sizes, which are not negative.
    __mod__ = _binary(lambda _: "urem")
    __and__ = _binary(lambda _: "and")
    __or__ = _binary(lambda _: "or")
    __xor__ = _binary(lambda _: "xor")
    __lshift__ = _binary(lambda _: "shl")
    __rshift__ = _binary(lambda kind: "ashr" if kind == "i" else "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    equals, differs = _comparison("eq"), _comparison("ne")

    def __invert__(self) -> Value:
        return self ^ ~self.dtype.type(0)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def like(self, other: Any) -> Value:
        """`other` with as many lanes as this value, and its dtype too if it is a Python number."""
        if isinstance(other, Value):
            return other.splat(self.lanes)
        return self.function.constant(other, self.dtype, self.lanes)

    def select(self, yes: Any, no: Any) -> Value:
        """`yes` where this condition holds, else `no`. At least one of them is a `Value`."""
        model = yes if isinstance(yes, Value) else no
        model = model.splat(max(model.lanes, self.lanes))
        yes, no = (x if x is model else model.like(x) for x in (yes, no))
        return self.function.emit(f"select {self}, {yes}, {no}", model.dtype, model.lanes)

    def min(self, other: Any) -> Value:
        """The lesser, or `other` if either is NaN."""
        return (self < other).select(self, other)

    def max(self, other: Any) -> Value:
        """The greater, or `other` if either is NaN."""
        return (self > other).select(self, other)

    def round_up(self, power_of_two: int) -> Value:
        return (self + (power_of_two - 1)) & -power_of_two

    def cast(self, instruction: str, dtype: np.dtype) -> Value:
        if type_name(dtype) == type_name(self.dtype):
            return Value(self.function, self.name, dtype, self.lanes)
        text = f"{instruction} {self} to {type_name(dtype, self.lanes)}"
        return self.function.emit(text, dtype, self.lanes)

    def resize(self, dtype: np.dtype) -> Value:
        """This integer or boolean as another integer type."""
        if self.dtype.kind != "b" and dtype.itemsize < self.dtype.itemsize:
            return self.cast("trunc", dtype)
        return self.cast("sext" if self.dtype.kind == "i" else "zext", dtype)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        return self.function.vector([self], lanes).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        return self.function.emit(f"extractelement {self}, i32 {index}", self.dtype)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """The lanes at these indices, where those of `other` follow this value's."""
        if len(indices) == 1:
            return self.lane(indices[0])
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {i}' for i in indices)}>"
        second = "undef" if other is None else other.name
        text = f"shufflevector {self}, {self.type} {second}, {mask}"
        return self.function.emit(text, self.dtype, len(indices))

    def fold(self, pick: Callable[[Value, Value], Value]) -> Value:
        """Reduce all the lanes with `pick`, and give the result in every lane."""
        return fold_lanes([self], lambda a, b: [pick(*a, *b)])[0]

    def bits(self) -> Value:
        """These boolean lanes as the low bits of an int64."""
        if self.lanes == 1:
            return self.resize(I64)
        packed = self.function.emit(f"bitcast {self} to i{self.lanes}", I64)
        if self.lanes == 64:
            return packed
        return self.function.emit(f"zext i{self.lanes} {packed.name} to i64", I64)

    def any(self) -> Value:
        return self.bits().differs(0)

    def intrinsic(self, name: str, *others: Any) -> Value:
        """Call `llvm.<name>`, overloaded on this value's type, with this value first."""
        scalar = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        suffix = scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"
        args = [self, *(x if isinstance(x, Value) else self.like(x) for x in others)]
        return self.function.call(f"llvm.{name}.{suffix}", args, self.dtype, self.lanes)


def splat(element: Sequence[Value], lanes: int) -> list[Value]:
    return [value.splat(lanes) for value in element]


def fold_lanes(
    parts: list[Value], merge: Callable[[list[Value], list[Value]], list[Value]]
) -> list[Value]:
    """Reduce the lanes of a state's parts with `merge`, and give the result in every lane."""
    lanes = distance = parts[0].lanes
    while distance := distance // 2:
        parts = merge(parts, [x.shuffle([i ^ distance for i in range(lanes)]) for x in parts])
    return parts


class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._model = initial
        self._slot = initial.function.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        model = self._model
        text = f"load {model.type}, {model.type}* {self._slot}"
        return model.function.emit(text, model.dtype, model.lanes)

    def set(self, value: Any) -> None:
        model = self._model
        model.function.line(f"store {model.like(value)}, {model.type}* {self._slot}")


class Function:
    """One function of int64 arguments. Its `text` needs its `declarations` in the same module."""

    def __init__(self, name: str, arity: int) -> None:
        self.name = name
        self.args = [Value(self, f"%arg{i}", I64) for i in range(arity)]
        self.declarations: dict[str, str] = {}
        self.subroutines: dict[str, Function] = {}
        self.companions: list[Function] = []
        """The functions that are defined in the same module."""
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    @property
    def body(self) -> str:
        return "\n".join([*self._allocations, *self._lines])

    @property
    def text(self) -> str:
        arguments = ", ".join(map(str, self.args))
        return (
            f"define i64 @{self.name}({arguments}) noinline nounwind {{\n{self.body}\nret i64 0\n}}"
        )

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str, dtype: np.dtype, lanes: int = 1) -> Value:
        name = self.fresh()
        self._lines.append(f"{name} = {text}")
        return Value(self, name, dtype, lanes)

    def allocate(self, type_text: str, alignment: str = "") -> str:
        name = self.fresh()
        self._allocations.append(f"{name} = alloca {type_text}{alignment}")
        return name

    def constant(self, value: Any, dtype: np.dtype = I64, lanes: int = 1) -> Value:
        """One number in every lane, or a sequence with one for each."""

        def spell(number: Any) -> str:
            if dtype.kind != "f":
                return str(int(number))
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex()

        if lanes == 1:
            return Value(self, spell(value[0] if isinstance(value, Sequence) else value), dtype)
        entries = list(map(spell, value)) if isinstance(value, Sequence) else [spell(value)] * lanes
        scalar = type_name(dtype)
        return Value(self, f"<{', '.join(f'{scalar} {x}' for x in entries)}>", dtype, lanes)

    def as_value(self, x: Value | int) -> Value:
        return x if isinstance(x, Value) else self.constant(x)

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self.as_value(initial))

    def vector(self, scalars: Sequence[Value], lanes: int) -> Value:
        """A vector whose first lanes are `scalars`."""
        if lanes == 1:
            return scalars[0]
        result = Value(self, "undef", scalars[0].dtype, lanes)
        for i, scalar in enumerate(scalars):
            result = self.emit(f"insertelement {result}, {scalar}, i32 {i}", result.dtype, lanes)
        return result

    def call(
        self, name: str, args: Sequence[Value | int], dtype: np.dtype = I64, lanes: int = 1
    ) -> Value:
        values = [self.as_value(arg) for arg in args]
        result = type_name(dtype, lanes)
        self.declarations[name] = f"declare {result} @{name}({', '.join(v.type for v in values)})"
        return self.emit(f"call {result} @{name}({', '.join(map(str, values))})", dtype, lanes)

    def call_subroutine(self, callee: Function, args: Sequence[Value | int]) -> Value:
        """Call a function that is compiled once, however many kernels share it."""
        self.subroutines[callee.name] = callee
        return self.call(callee.name, args)

    def call_address(self, address: Value, args: Sequence[Value | int]) -> Value:
        signature = f"i64 ({', '.join(['i64'] * len(args))})*"
        callee = self.emit(f"inttoptr {address} to {signature}", I64).name
        return self.emit(
            f"call i64 {callee}({', '.join(str(self.as_value(a)) for a in args)})", I64
        )

    def interleaved(self, strands: Sequence[Callable[[], None]]) -> None:
        """Emit independent pieces of straight-line code, an instruction of each in turn."""
        before, pieces = self._lines, []
        for strand in strands:
            self._lines = []
            strand()
            pieces.append(self._lines)
        self._lines = before
        before += filter(None, itertools.chain(*itertools.zip_longest(*pieces)))

    def leave(self, result: Value | int) -> None:
        """A `return` statement."""
        self.line(f"ret {self.as_value(result)}\n{self.fresh('block')}:")

    @contextlib.contextmanager
    def either(self, condition: Value) -> Iterator[Callable[[], None]]:
        """An `if`. Calling what it yields starts the `else`."""
        yes, no, after = (self.fresh("block") for _ in range(3))
        self.line(f"br {condition}, label %{yes}, label %{no}\n{yes}:")
        pending = [f"br label %{after}\n{no}:"]
        yield lambda: self.line(pending.pop())
        self._lines += pending
        self.line(f"br label %{after}\n{after}:")

    when = either

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        test, body, after = (self.fresh("block") for _ in range(3))
        self.line(f"br label %{test}\n{test}:")
        self.line(f"br {condition()}, label %{body}, label %{after}\n{body}:")
        yield
        self.line(f"br label %{test}\n{after}:")

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, with a positive step."""
        counter = self.variable(start)
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(self.emit(f"add nsw {index}, {self.as_value(step).name}", I64))


def module_text(functions: Sequence[Function]) -> str:
    functions = [each for function in functions for each in (*function.companions, function)]
    defined = {function.name for function in functions}
    declarations = {name: text for f in functions for name, text in f.declarations.items()}
    external = [text for name, text in declarations.items() if name not in defined]
    return "\n".join([*external, *(function.text for function in functions)])
