"""The one JAX primitive, which runs a program, with its shape and batching rules.

Its other rules are in `derivatives` and `lowering`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import PartitionSpec

from contract.program import Program
from semiring.replay import vary_alike

fold_p = Primitive("semiring_fold")
fold_p.multiple_results = True


def run(program: Program, arrays: Sequence[Any]) -> list[jax.Array]:
    """The program's results on these arguments."""
    return list(fold_p.bind(*vary_alike(arrays), program=program))


@fold_p.def_impl
def _eagerly(*arrays: Any, program: Program) -> Any:
    with jax.disable_jit(False):
        return _jitted(program, *arrays)


@functools.partial(jax.jit, static_argnums=0)
def _jitted(program: Program, *arrays: Any) -> Any:
    return fold_p.bind(*arrays, program=program)


@fold_p.def_abstract_eval
def _shapes(*avals: Any, program: Program) -> list[Any]:
    model = max(avals, key=lambda aval: not aval.sharding.mesh.empty)
    sharding = model.sharding.update(spec=PartitionSpec())
    return [
        jax.core.ShapedArray(*program.buffers[i], sharding=sharding, manual_axis_type=model.mat)
        for i in program.results
    ]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, program: Program) -> Any:
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    size = next(len(x) for x, axis in zip(arrays, axes) if axis is not None)
    if not isinstance(size, int):
        raise TypeError(f"a contraction is mapped over {size} items, and a plan needs known sizes.")
    program, mapped = program.batched([axis is not None for axis in axes], size)
    if size == 0:
        results = [jnp.zeros(*program.buffers[i]) for i in program.results]
    else:
        results = run(program, arrays)
    return results, [0 if flag else None for flag in mapped]


batching.primitive_batchers[fold_p] = _batch
