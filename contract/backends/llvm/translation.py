"""Translates methods in plain Python into LLVM IR, for loops on arrays that are not folds.

The same source then runs either way, with the same results. It may use:

- `int`, `float`, `Ints`, `Floats` and subclasses of `Record`, named so in its annotations;
- assignments, `if`, `while`, `for` over a `range`, `break`, `continue` and `return`;
- arithmetic, single comparisons, `and`, `or`, `not`, and its module's constants;
- `min`, `max`, `int`, `float`, `bit_count` and the methods of records.

Integers must fit in 64 bits, and neither an index nor an operand of `//` or `%` may be negative.
A variable keeps the type of its first value.
"""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from contract.backends.llvm.builder import BOOL, I64, Function, Value, Variable
from contract.backends.llvm.memory import Pointer
from contract.backends.llvm.records import field_types, resolved

_F64 = np.dtype("float64")
_ENTRIES = {"Ints": I64, "Floats": _F64}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: Value.equals, ast.NotEq: Value.differs},
}


class Module(Function):
    """`kernel(number, words)` calls that one of `methods`, on arguments that take a word each."""

    def __init__(self, *methods: Callable[..., Any]) -> None:
        super().__init__("kernel", 2)
        self._functions: dict[Callable[..., Any], Function] = {}
        self.methods_in = functools.cache(_methods_in)
        number, words = self.args[0], Pointer.to(self.args[1])
        for position, method in enumerate(methods):
            with self.when(number.equals(position)):
                arguments = [words[i] for i in range(method.__code__.co_argcount)]
                self.leave(self.call(self.translated(method), arguments))
        self.companions += self._functions.values()

    def translated(self, method: Callable[..., Any]) -> str:
        """The name of the method's function, which is added to the module if it is new."""
        if method not in self._functions:
            self._functions[method] = Function(method.__qualname__, method.__code__.co_argcount)
            _Body(self, self._functions[method], method)
        return method.__qualname__


def _methods_in(module: Any) -> dict[str, ast.FunctionDef]:
    return {
        f"{owner.name}.{method.name}": method
        for owner in ast.parse(inspect.getsource(module)).body
        if isinstance(owner, ast.ClassDef)
        for method in owner.body
        if isinstance(method, ast.FunctionDef)
    }


class _Reference(NamedTuple):
    """The address of a record or of an array, and its class or the name of its type."""

    address: Value
    kind: Any


def _from_word(word: Value, kind: Any) -> Any:
    if kind in ("int", "None", "bool"):
        return word.differs(0) if kind == "bool" else word
    return word.cast("bitcast", _F64) if kind == "float" else _Reference(word, kind)


def _to_word(x: Any, kind: Any) -> Value:
    if isinstance(x, _Reference):
        return x.address
    return _converted(x, _F64).cast("bitcast", I64) if kind == "float" else _converted(x, I64)


def _converted(x: Value, dtype: np.dtype) -> Value:
    """A number in a dtype that is no narrower than its own."""
    if x.dtype == _F64 and dtype != _F64:
        raise TypeError("a float stands where an int is needed")
    x = x.resize(I64) if x.dtype == BOOL and dtype != BOOL else x
    return x.cast("sitofp", _F64) if dtype == _F64 else x


def _promoted(*values: Value) -> list[Value]:
    dtype = _F64 if any(x.dtype == _F64 for x in values) else I64
    return [_converted(x, dtype) for x in values]


class _Body:
    """Writes the body of one method into `function`."""

    def __init__(self, module: Module, function: Function, method: Any) -> None:
        self.module, self.function, self.scope = module, function, method.__globals__
        self.variables: dict[str, tuple[Variable, Any]] = {}
        self.loops: list[dict[type, str]] = []
        kinds, self.result = _signature(method)
        for name, word, kind in zip(method.__code__.co_varnames, function.args, kinds):
            self.assign(ast.Name(name), _from_word(word, kind))
        definition = module.methods_in(inspect.getmodule(method))[method.__qualname__]
        self.run(definition.body[bool(method.__doc__) :])

    def run(self, statements: Sequence[ast.stmt]) -> None:
        function = self.function
        for statement in statements:
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, x in zip(targets, list(map(self.value, values)), strict=True):
                        self.assign(target, x)
                case ast.Assign([target], value):
                    self.assign(target, self.value(value))
                case ast.AugAssign(target, operation, value):
                    self.assign(target, self.value(ast.BinOp(target, operation, value)))
                case ast.Expr(value):
                    self.value(value)
                case ast.If(test, body, other):
                    with function.either(self.truth(test)) as otherwise:
                        self.run(body)
                        otherwise()
                        self.run(other)
                case ast.While(test, body, []):
                    self.loop(function.repeat(functools.partial(self.truth, test)), None, body)
                case ast.For(target, ast.Call(ast.Name("range"), limits), body, []):
                    bounds = [0] * (len(limits) == 1) + list(map(self.value, limits))
                    self.loop(function.loop(*bounds), target, body)
                case ast.Break() | ast.Continue():
                    block = self.loops[-1][type(statement)]
                    function.line(f"br label %{block}\n{function.fresh('block')}:")
                case ast.Return(value):
                    function.leave(_to_word(self.value(value), self.result) if value else 0)
                case _:
                    raise NotImplementedError(f"cannot translate {ast.unparse(statement)}")

    def loop(self, loop: Any, counter: ast.expr | None, body: Sequence[ast.stmt]) -> None:
        onward, after = self.function.fresh("block"), self.function.fresh("block")
        self.loops.append({ast.Continue: onward, ast.Break: after})
        with loop as index:
            if counter:
                self.assign(counter, index)
            self.run(body)
            self.function.line(f"br label %{onward}\n{onward}:")
        self.function.line(f"br label %{after}\n{after}:")
        self.loops.pop()

    def assign(self, target: ast.expr, x: Any) -> None:
        if not isinstance(target, ast.Name):
            pointer = self.entry(target)
            return pointer.store(_converted(x, pointer.dtype))
        value, kind = x if isinstance(x, _Reference) else (x, x.dtype)
        if target.id not in self.variables:
            self.variables[target.id] = Variable(value), kind
        elif self.variables[target.id][1] != kind:
            raise TypeError(f"{target.id} changes its type in {self.function.name}")
        else:
            self.variables[target.id][0].set(value)

    def entry(self, node: Any) -> Pointer:
        address, kind = self.value(node.value)
        return Pointer.to(address, _ENTRIES[kind]) + _converted(self.value(node.slice), I64)

    def truth(self, node: ast.expr) -> Value:
        if isinstance(node, ast.BoolOp):
            found = Variable(self.truth(node.values[0]))
            for other in node.values[1:]:
                is_open = found.get() if isinstance(node.op, ast.And) else ~found.get()
                with self.function.when(is_open):
                    found.set(self.truth(other))
            return found.get()
        value = self.value(node)
        return value if value.dtype == BOOL else value.differs(0)

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in self.variables:
                variable, kind = self.variables[name]
                value = variable.get()
                return value if isinstance(kind, np.dtype) else _Reference(value, kind)
            case ast.Name(name):
                return self.value(ast.Constant(self.scope[name]))
            case ast.Constant(number):
                return self.function.constant(number, np.asarray(number).dtype)
            case ast.Subscript():
                return self.entry(node).load()
            case ast.Attribute(owner, name):
                address, record = self.value(owner)
                fields = field_types(record)
                return _from_word(Pointer.to(address)[list(fields).index(name)], fields[name])
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                a, b = _promoted(self.value(left), self.value(right))
                if isinstance(operation, ast.Div):
                    a, b = _converted(a, _F64), _converted(b, _F64)
                return _OPERATORS[type(operation)](a, b)
            case ast.BoolOp():
                return self.truth(node)
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.truth(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return self.value(operand) * -1
            case ast.Call(ast.Name("min" | "max" as name), [left, right]):
                return getattr(Value, name)(*_promoted(self.value(left), self.value(right)))
            case ast.Call(ast.Name("float"), [operand]):
                return _converted(self.value(operand), _F64)
            case ast.Call(ast.Name("int"), [operand]):
                return _converted(self.value(operand), _F64).cast("fptosi", I64)
            case ast.Call(ast.Attribute(owner, "bit_count"), []):
                return self.value(owner).intrinsic("ctpop")
            case ast.Call(ast.Attribute(owner, name), arguments, []):
                given = list(map(self.value, [owner, *arguments]))
                kinds, result = _signature(method := getattr(given[0].kind, name))
                words = [_to_word(*pair) for pair in zip(given, kinds, strict=True)]
                return _from_word(self.function.call(self.module.translated(method), words), result)
        raise NotImplementedError(f"cannot translate {ast.unparse(node)}")


def _signature(method: Any) -> tuple[list[Any], Any]:
    """The types of a method's arguments, its record first, and that of its result."""
    *names, result = method.__annotations__.values()
    names.insert(0, method.__qualname__.partition(".")[0])
    return [resolved(name, method.__globals__) for name in names], result
