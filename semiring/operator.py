"""A user's scalar function, made ready to run on arrays and inside a primitive."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from semiring.elements import Parts

MAX_CAPTURED = 64
"""How many traced numbers an operator may close over. Each becomes an operand of every step."""


@dataclass(frozen=True, eq=False)
class Operator:
    """A function from scalars to scalars, whose last arguments are the values it closed over."""

    function: Callable[..., Parts]
    results: tuple[np.dtype, ...]
    captured: tuple[np.dtype, ...]

    def __call__(self, *args: Any) -> Parts:
        """Apply it entry by entry, with broadcasting."""
        if not any(jnp.ndim(arg) for arg in args):
            return self.function(*map(jnp.asarray, args))
        signature = "->".join(",".join(["()"] * len(side)) for side in (args, self.results))
        if len(self.results) > 1:
            return jnp.vectorize(self.function, signature=signature)(*args)
        return (jnp.vectorize(lambda *xs: self.function(*xs)[0], signature=signature)(*args),)


def make_operator(
    function: Callable[..., Parts], dtypes: Sequence[np.dtype]
) -> tuple[Operator, Parts]:
    """`function` on scalars of `dtypes`, and the traced scalars to pass after its arguments."""
    closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
    if any(aval.shape for aval in closed.out_avals):
        shapes = [aval.shape for aval in closed.out_avals]
        raise TypeError(f"it must turn scalars into scalars, but gave shapes {shapes}")
    results = tuple(aval.dtype for aval in closed.out_avals)
    traced = {i: c for i, c in enumerate(closed.consts) if isinstance(c, jax.core.Tracer)}
    if not traced:
        return Operator(function, results, ()), ()
    if sum(value.size for value in traced.values()) > MAX_CAPTURED:
        raise TypeError(f"it may close over at most {MAX_CAPTURED} traced numbers")

    shapes_at = {i: value.shape for i, value in traced.items()}
    fixed = [None if i in traced else value for i, value in enumerate(closed.consts)]
    jaxpr = closed.jaxpr

    def opened(*args: Any) -> Parts:
        rest = iter(args[len(dtypes) :])
        consts = list(fixed)
        for i, shape in shapes_at.items():
            entries = [next(rest) for _ in np.ndindex(shape)]
            consts[i] = jnp.stack(entries).reshape(shape) if shape else entries[0]
        return tuple(jax.core.eval_jaxpr(jaxpr, consts, *args[: len(dtypes)]))

    scalars = tuple(value[at] for value in traced.values() for at in np.ndindex(value.shape))
    return Operator(opened, results, tuple(scalar.dtype for scalar in scalars)), scalars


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
    """A key that changes when a variable that `functions` read is bound to something else.

    In a notebook, `temperature = 0.1` in a later cell must not meet a kernel cached for 1.0.
    """
    found: dict[_Same, None] = {}
    key = []
    pending = [function for function in functions if isinstance(function, types.FunctionType)]
    while pending:
        function = pending.pop()
        scope = function.__globals__
        values = [cell.cell_contents for cell in function.__closure__ or ()]
        codes = [function.__code__]
        for code in codes:
            values += [scope[name] for name in code.co_names if name in scope]
            codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        for value in values:
            same = _Same(value)
            key.append(same)
            inner = isinstance(value, types.FunctionType) and value.__globals__ is scope
            if inner and same not in found:
                found[same] = None
                pending.append(value)
    return tuple(key)
