"""The fast path for eager calls, which leaves it to `jit`'s own dispatch to tell shapes apart.

Checking operands and finding their plan takes twice as long as a small contraction. Here that
runs only while `jit` traces. It serves the built-in semirings, which close over nothing, and
their tempered forms.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from contract.api.executor import cache_for, is_guarded
from contract.api.narrowing import narrow
from contract.backends.target import Target, current_target
from contract.operands.base import Structured
from contract.planning.signature import Signature
from semiring.algebra import specialise
from semiring.builtins import BUILT_IN
from semiring.definition import Semiring
from semiring.registry import get
from semiring.tempering import tempered

MOST_OPERANDS = 8
"""The most operands on the fast path. More may be worth packing into one transfer."""
_MOST_NARROWED = 1 << 20
"""A larger array is copied only after the checks, which may refuse the job."""
_EXACT = frozenset(map(np.dtype, ("bool", "int8", "int16", "int32")))
_NARROW = _EXACT | {np.dtype("float32")}
_ANY = _NARROW | {np.dtype("int64"), np.dtype("float64")}
_LARGEST = float(np.finfo("float32").max)
"""A higher temperature must first be checked against the operands' dtype."""
_on_device: set[type] = set()
"""The class of concrete arrays, once one was seen. JAX does not export it."""


def fast_call(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    semiring: Any,
    family: Hashable = None,
) -> Callable[..., Any]:
    """`function(*static, semiring, *operands)`, as a function of the operands alone.

    `family` is as in `execute`.
    """
    # A cache must not hold a semiring that could keep a user's traced value alive.
    if type(semiring) is str or (type(semiring) is Semiring and semiring.is_fixed):
        return cache_for(family, _for_fixed)(function, static, semiring, current_target())
    if type(semiring) is Semiring and semiring.softening and not is_guarded():
        base, t, _ = semiring.softening
        if base.is_fixed and type(t) is float and t <= _LARGEST:
            call = cache_for(family, _for_tempered)(function, static, base, current_target())
            return functools.partial(call, t=t)
    return functools.partial(function, *static, semiring)


@functools.lru_cache(maxsize=256)
def _for_fixed(
    function: Callable[..., Any], static: tuple[Hashable, ...], semiring: Any, _: Target
) -> Callable[..., Any]:
    return _with_fast_path(functools.partial(function, *static, semiring), get(semiring))


@functools.lru_cache(maxsize=256)
def _for_tempered(
    function: Callable[..., Any], static: tuple[Hashable, ...], base: Semiring, _: Target
) -> Callable[..., Any]:
    """The temperature is an argument, so that all its values share the compiled code."""
    return _with_fast_path(lambda *xs, t: function(*static, tempered(base, t), *xs), base)


def _with_fast_path(call: Callable[..., Any], ring: Semiring) -> Callable[..., Any]:
    """Wrap `call(*operands, **scalars)`, to take the fast path where that gives the same result."""
    if BUILT_IN.get(ring.name) is not ring:
        return call

    @jax.jit
    def semiring_call(*operands: Any, **scalars: float) -> Any:
        return call(*operands, **scalars)

    # Floats become booleans on the host, where a tiny one is not yet 0.
    as_they_are, narrowed = (_EXACT, _EXACT) if ring.zero is False else (_NARROW, _ANY)

    def either(*operands: Any, **scalars: float) -> Any:
        if len(operands) > MOST_OPERANDS:
            return call(*operands, **scalars)
        for x in operands:
            if (kind := type(x)) not in _on_device and isinstance(x, Structured):
                x = x.stored
                kind = type(x)
            if kind not in _on_device and (kind is not np.ndarray or x.dtype not in as_they_are):
                return converting(operands, scalars)
        return semiring_call(*operands, **scalars)

    def converting(operands: Sequence[Any], scalars: dict[str, float]) -> Any:
        for x in operands:
            own = x.stored if isinstance(x, Structured) else x
            if isinstance(own, jax.Array) and not isinstance(own, jax.core.Tracer):
                _on_device.add(type(own))
            elif type(x) is not np.ndarray or x.dtype not in narrowed or x.size > _MOST_NARROWED:
                return call(*operands, **scalars)
        try:
            arrays = [narrow(x, position, _on_floats(ring)) for position, x in enumerate(operands)]
        except ValueError:
            return call(*operands, **scalars)  # This raises again, and names the equation.
        return semiring_call(*arrays, **scalars)

    return either


@functools.cache
def _on_floats(ring: Semiring) -> Signature:
    """Enough of a signature to narrow the operands of a built-in semiring."""
    return Signature((), specialise(ring, (np.dtype("float32"),))[0])
