"""A user's scalar function, traced and made ready to run on arrays and inside a primitive.

Functions with the same trace share one `Operator`, and so one plan and one kernel. A constant is
compiled into the kernel. Once the same function has been seen with another value in its place,
it becomes a run-time argument, so that a sweep over a parameter compiles two kernels in all.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from semiring import fingerprint
from semiring.caching import Cache
from semiring.elements import Parts, scalar
from semiring.expression import inputs_of, scalar_jaxpr, trace, walk
from semiring.replay import replay

MAX_CAPTURED = 64
"""How many run-time numbers an operator may close over. Each becomes an operand of every step."""
_LIBRARIES = ("jax.numpy", "jax.lax", "operator")


@dataclass(frozen=True, eq=False)
class Operator:
    """A function from scalars to scalars, whose last arguments are the values it closed over."""

    function: Callable[..., Parts]
    results: tuple[np.dtype, ...]
    captured: tuple[np.dtype, ...]
    weak_results: tuple[bool, ...]
    """Which results are weakly typed, as a Python number is."""

    def __call__(self, *args: Any) -> Parts:
        """Apply it entry by entry, with broadcasting."""
        if not any(jnp.ndim(arg) for arg in args):
            return self.function(*map(jnp.asarray, args))
        signature = "->".join(",".join(["()"] * len(side)) for side in (args, self.results))
        if len(self.results) > 1:
            return jnp.vectorize(self.function, signature=signature)(*args)
        return (jnp.vectorize(lambda *xs: self.function(*xs)[0], signature=signature)(*args),)


def home_of(function: Any) -> str | None:
    """The module of which `function` is a public name, if that is one of JAX's or `operator`."""
    name = getattr(function, "__name__", "")
    return next((m for m in _LIBRARIES if getattr(sys.modules[m], name, m) is function), None)


def is_fixed(function: Any) -> bool:
    """True for the functions of JAX and of this package, which read no variable of a user's."""
    if function is jax.lax.mulhi:  # It must be replayed, to take the form that runs on a mesh.
        return False
    is_ours = inspect.isfunction(function) and function.__globals__.get("__package__") == "semiring"
    return is_ours or home_of(function) is not None


_fixed: Cache[tuple[Operator, Parts]] = Cache()
_operators: Cache[Operator | None] = Cache()
_histories: Cache[tuple[list[Hashable], set[int]]] = Cache()
"""For each jaxpr structure, the constants first seen in it, and which have changed since."""


def make_operator(
    function: Callable[..., Parts],
    dtypes: Sequence[np.dtype],
    source: Hashable = None,
    *,
    weak: bool = False,
) -> tuple[Operator, Parts]:
    """`function` on scalars of `dtypes`, and the run-time scalars to pass after its arguments.

    A `source` stands for a function that never changes, which is then traced only once.
    """
    if source is None:
        return _make(function, dtypes, weak, None)
    key = source, tuple(dtypes), weak, jax.enable_x64.value
    return _fixed.get(key, lambda: _make(function, dtypes, weak, function))


def _make(
    function: Callable[..., Parts], dtypes: Sequence[np.dtype], weak: bool, fixed: Any
) -> tuple[Operator, Parts]:
    closed = scalar_jaxpr(function, dtypes, weak=weak)
    if any(aval.shape for aval in closed.out_avals):
        shapes = [aval.shape for aval in closed.out_avals]
        raise TypeError(f"it must turn scalars into scalars, but gave shapes {shapes}")
    structure, values = fingerprint.structure(closed), fingerprint.constants(closed)
    contents = list(map(fingerprint.content, values))
    traced = {i for i, value in enumerate(values) if isinstance(value, jax.core.Tracer)}
    if sum(values[i].size for i in traced) > MAX_CAPTURED:
        raise TypeError(f"it may close over at most {MAX_CAPTURED} traced numbers")

    def parametrised(positions: set[int]) -> tuple[Operator | None, Parts]:
        """The operator that takes the constants at these positions as arguments."""
        # Equal constants share an argument, so that the trace still shows if `mul` commutes.
        firsts: dict[Hashable, int] = {}
        shared = {
            i: firsts.setdefault((values[i].dtype, contents[i]), i) for i in sorted(positions)
        }
        key = structure, *(shared.get(i, content) for i, content in enumerate(contents))

        def make() -> Operator | None:
            operator = _replaying(closed, values, shared, fixed)
            return None if positions != traced and _needs_constants(operator, dtypes) else operator

        arguments = (
            _entry(values[i], at) for i in firsts.values() for at in np.ndindex(values[i].shape)
        )
        return _operators.get((key, positions == traced), make), tuple(arguments)

    varying = set() if fixed else _varying(structure, values, contents, traced)
    operator, captured = parametrised(traced | varying)
    if operator is None:
        operator, captured = parametrised(traced)
    assert operator is not None
    return operator, captured


def _entry(array: Any, at: tuple[int, ...]) -> Any:
    return scalar(array.dtype, array[at]) if isinstance(array, np.ndarray) else array[at]


def _varying(
    structure: Hashable, values: list[Any], contents: list[Hashable], traced: set[int]
) -> set[int]:
    """The positions of the scalar constants to pass at run time: none if all have first values."""
    first, varying = _histories.get((structure, *traced), lambda: (contents, set()))
    scalars = (i for i, value in enumerate(values) if i not in traced and not value.ndim)
    changed = {i for i in scalars if contents[i] != first[i]}
    varying |= changed
    return set(varying) if changed and len(varying) <= MAX_CAPTURED else set()


def _replaying(closed: Any, values: list[Any], shared: dict[int, int], fixed: Any) -> Operator:
    """An operator that replays a jaxpr. `shared` maps each run-time constant to its first equal."""
    jaxpr, arity = closed.jaxpr, len(closed.in_avals)
    if hasattr(jaxpr, "consts"):  # A cache must not keep a traced value alive.
        jaxpr = jaxpr.replace(consts=[None] * len(jaxpr.consts))
    shapes = {i: values[i].shape for i in dict.fromkeys(shared.values())}
    captured = tuple(values[i].dtype for i, shape in shapes.items() for _ in np.ndindex(shape))
    copies = [None if i in shared else value.copy() for i, value in enumerate(values)]

    def replayed(*args: Any) -> Parts:
        rest, given = iter(args[arity:]), {}
        for i, shape in shapes.items():
            entries = [next(rest) for _ in range(math.prod(shape))]
            given[i] = jnp.stack(entries).reshape(shape) if shape else entries[0]
        constants = [given[shared[i]] if x is None else x for i, x in enumerate(copies)]
        return tuple(replay(jaxpr, constants, args[:arity]))

    results, weak = zip(*((aval.dtype, aval.weak_type) for aval in closed.out_avals))
    return Operator(fixed or replayed, results, captured, weak)


def _needs_constants(operator: Operator, dtypes: Sequence[np.dtype]) -> bool:
    """True if an exponent or an integer divisor is captured. Only constant ones are fast."""
    return any(
        min(inputs_of(node.args[1:]), default=0) >= len(dtypes)
        for node in walk(trace(operator, (*dtypes, *operator.captured)))
        if node.op == "pow" or (node.op in ("div", "rem") and node.dtype.kind in "iu")
    )
