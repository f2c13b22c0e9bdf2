"""Many small arrays laid end to end, taken apart again, or put through one function.

XLA compiles a kernel for every slice, which takes seconds for a network's operands or labels. On
CPU, one program of copies does them all in one call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.backends.target import Kernels, Target
from contract.ir.program import Fold, Program, ProgramBuilder
from contract.ir.reducers.tangents import Formula, copy, formula
from contract.primitives.program import run

Shapes = Sequence[tuple[int, ...]]
_MANY = 24
"""With fewer arrays than this, XLA compiles its own slices soon enough."""


def join(arrays: Sequence[Any], target: Target) -> jax.Array:
    """Arrays of one dtype, flattened and end to end."""
    joined = _by_kernels(arrays, [x.shape for x in arrays], target, joins=True)
    return joined[0] if joined else jnp.concatenate([x.ravel() for x in arrays])


def split(flat: Any, shapes: Shapes, target: Target) -> list[jax.Array]:
    """The inverse of `join`."""
    if (arrays := _by_kernels([flat], shapes, target, joins=False)) or not shapes:
        return arrays
    return list(map(jnp.reshape, lax.split(flat, list(map(math.prod, shapes))), shapes))


def map_each(
    function: Callable[[Any, Any], Any],
    scalar: Any,
    arrays: Sequence[Any],
    dtype: Any,
    target: Target,
) -> list[jax.Array]:
    """`function(scalar, x)`, which gives `dtype` entry by entry, for arrays of one dtype."""
    if not is_many(len(arrays), target) or any(0 in x.shape for x in arrays):
        return [function(scalar, x) for x in arrays]
    builder = ProgramBuilder(())
    first, *others = (
        builder.array(tuple(map(builder.label, x.shape)), x.dtype) for x in (scalar, *arrays)
    )
    results = [formula(builder, function, [first, x], x.labels, dtype=dtype) for x in others]
    return run(
        builder.finish(1 + len(arrays), results), [scalar, *arrays], target.for_long_programs
    )


def is_many(count: int, target: Target) -> bool:
    """True if so many arrays are better handled by one program than each by XLA."""
    return count >= _MANY and target.platform == "cpu" and target.kernels is not Kernels.NONE


def _by_kernels(arrays: Sequence[Any], shapes: Shapes, target: Target, joins: bool) -> list[Any]:
    """The copies, or no arrays where XLA should make them."""
    if not is_many(len(shapes), target) or any(0 in shape for shape in shapes):
        return []
    return run(_copies(tuple(shapes), arrays[0].dtype, joins), arrays, target.for_long_programs)


@functools.lru_cache(maxsize=8)
def _copies(shapes: Shapes, dtype: np.dtype, joins: bool) -> Program:
    """This is cached since each eager gradient of a network ends in the same split."""
    builder = ProgramBuilder(())
    axes = [tuple(map(builder.label, shape)) for shape in shapes]
    sources = [builder.array(x, dtype) for x in axes] if joins else builder.packed(axes, dtype)
    results = builder.packed(axes, dtype) if joins else [builder.array(x, dtype) for x in axes]
    reducer = Formula(copy, (dtype,), dtype, is_linear=True)
    builder.folds += [Fold(reducer, (x,), (y,), ()) for x, y in zip(sources, results)]
    return builder.finish(len(shapes), results[:1]) if joins else builder.finish(1, results)
