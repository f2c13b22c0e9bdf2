"""Joins a network's operands on the host while an eager derivative traces them.

JAX and XLA take about 0.1 ms for each argument of a program that they differentiate and compile.
Joined, the operands are one argument, and only the gradient's last split has a result for each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad, mlir

from contract.backends.target import Target
from contract.ir.program import Buffer
from contract.primitives import concatenate, rules
from semiring.elements import is_float

join_p = rules.define(
    "semiring_join",
    ("target",),
    lambda *avals, target: [Buffer((sum(math.prod(x.shape) for x in avals),), avals[0].dtype)],
)
_compiled = join_p.impl


def are_joinable(arrays: Sequence[Any], target: Target) -> bool:
    """True for many arrays of one dtype on the host, all of which one first derivative follows.

    If only some had tangents, the others' would be zeros, which an infinite slope turns into NaN.
    """
    trace = getattr(arrays[0], "_trace", None)
    return (
        trace is not None
        and concatenate.is_many(len(arrays), target)
        and jax.sharding.get_abstract_mesh().empty
        and is_float(arrays[0].dtype)
        and all(getattr(x, "_trace", None) is trace for x in arrays)
        and all(_is_on_host(getattr(x, "primal", None)) for x in arrays)
    )


def join(arrays: Sequence[Any], target: Target) -> Any:
    """As `concatenate.join`."""
    return join_p.bind(*arrays, target=target)[0]


def _is_on_host(x: Any) -> bool:
    """True for a concrete array that ties a computation to no device."""
    if isinstance(x, np.ndarray):
        return True
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.committed


def _eagerly(*arrays: Any, target: Target) -> Any:
    if not all(map(_is_on_host, arrays)):
        return _compiled(*arrays, target=target)
    return [jax.device_put(np.concatenate(list(map(np.asarray, arrays)), axis=None))]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, target: Target) -> Any:
    return [join(primals, target)], [join(list(map(ad.instantiate_zeros, tangents)), target)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, target: Target) -> Any:
    linear = list(map(ad.is_undefined_primal, arrays))
    shapes = [(x.aval if flag else x).shape for x, flag in zip(arrays, linear)]
    parts = concatenate.split(ad.instantiate_zeros(cotangents[0]), shapes, target)
    return [x if flag else None for x, flag in zip(parts, linear)]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, target: Target) -> Any:
    return [jax.vmap(lambda *xs: concatenate.join(xs, target), tuple(axes))(*arrays)], [0]


def _lower(ctx: Any, *operands: Any, target: Target) -> Any:
    return rules.lower_function(ctx, lambda *xs: [concatenate.join(xs, target)], operands)


join_p.def_impl(_eagerly)
rules.register_batching(join_p, _batch)
ad.primitive_jvps[join_p] = _jvp
ad.primitive_transposes[join_p] = _transpose
mlir.register_lowering(join_p, _lower)
