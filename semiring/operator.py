"""A user's scalar function, made ready to run on arrays and inside a primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from semiring.bindings import bindings
from semiring.elements import Parts
from semiring.expression import scalar_jaxpr
from semiring.replay import replay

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
    function: Callable[..., Parts], dtypes: Sequence[np.dtype], sources: Sequence[Any]
) -> tuple[Operator, Parts]:
    """`function` on scalars of `dtypes`, and the traced scalars to pass after its arguments.

    `sources` are the user's functions that it calls.
    """
    closed = scalar_jaxpr(function, dtypes)
    if any(aval.shape for aval in closed.out_avals):
        shapes = [aval.shape for aval in closed.out_avals]
        raise TypeError(f"it must turn scalars into scalars, but gave shapes {shapes}")
    results = tuple(aval.dtype for aval in closed.out_avals)
    traced = {i: c for i, c in enumerate(closed.consts) if isinstance(c, jax.core.Tracer)}
    if sum(value.size for value in traced.values()) > MAX_CAPTURED:
        raise TypeError(f"it may close over at most {MAX_CAPTURED} traced numbers")

    shapes_at = {i: value.shape for i, value in traced.items()}
    fixed = [None if i in traced else value for i, value in enumerate(closed.consts)]
    jaxpr = closed.jaxpr
    state = None if traced else bindings(*sources)

    def opened(*args: Any) -> Parts:
        # A kernel is made long after the call, by when a loop may have moved a variable on.
        if state is not None and state == bindings(*sources):
            return function(*args)
        rest = iter(args[len(dtypes) :])
        consts = list(fixed)
        for i, shape in shapes_at.items():
            entries = [next(rest) for _ in np.ndindex(shape)]
            consts[i] = jnp.stack(entries).reshape(shape) if shape else entries[0]
        return tuple(replay(jaxpr, consts, args[: len(dtypes)]))

    scalars = tuple(value[at] for value in traced.values() for at in np.ndindex(value.shape))
    return Operator(opened, results, tuple(scalar.dtype for scalar in scalars)), scalars
