"""`reduce`: a sharded array's sum, extreme or moment over any of its axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.extend import Request, as_arrays, error_prefix, value_job
from semiring import PLUS_TIMES, Semiring
from semiring.elements import Parts
from shard.api.ops import name_of, semiring_of
from shard.api.running import placement_of, run_sharded, sharded_for
from shard.contraction import ShardedContraction
from shard.meshes import AnyMesh

_MOMENTS = ("mean", "var", "std")


def reduce(
    x: Any,
    op: Semiring | str,
    axis: int | Sequence[int] | None = None,
    *,
    mesh: AnyMesh | None = None,
) -> Any:
    """Reduce `x` over some or all of its axes. Each device reduces its own block first.

    Args:
        x: An array, which stays cut as it is. One that is not on the mesh is spread over it.
        op: "sum", "prod", "max", "min", "logsumexp", "any", "all", "mean", "var", "std", or a
            semiring for its `add`. Over no entries it gives its identity, or NaN for a moment.
        axis: The axes to reduce; all of them by default.
        mesh: As for `einsum`.

    >>> reduce([[1e8, 1e8 + 16], [0.0, 4.0]], "var", axis=1)
    Array([64.,  4.], dtype=float32)
    """
    name = name_of(op) or ""
    ring = PLUS_TIMES if name in _MOMENTS else semiring_of(op, _MOMENTS)
    (x,), ((shape, types),) = as_arrays([x], ring)
    labels = range(len(shape))
    try:
        summed = (
            labels if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, len(shape))
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"reduce: axis={axis!r} does not fit x (shape {shape}): {error}."
        ) from None
    arguments = x, list(labels), [label for label in labels if label not in summed]
    request, operands = Request.of(arguments, ring, dtype=_widened(name, types[0]))
    with error_prefix("einsum", request.subscripts):
        whole, accepted = request.prepare(operands)
        sharded = sharded_for(whole, placement_of(accepted.arrays, mesh, None, None))
        return run_sharded(_moment(name) if name in _MOMENTS else value_job, sharded, accepted)


def _widened(name: str, dtype: Any) -> Any:
    """As in `jax.numpy`, sums and products widen integers, and moments make them floats."""
    if name not in ("sum", "prod", *_MOMENTS) or getattr(dtype, "kind", "f") not in "biu":
        return None
    if name in _MOMENTS:
        return np.float64 if dtype.itemsize == 8 else np.float32
    return np.uint64 if dtype.kind == "u" else np.int64


@functools.cache
def _moment(name: str) -> Callable[..., Any]:
    def job(_: Any, sharded: ShardedContraction, operands: Sequence[Parts], captured: Parts) -> Any:
        equation, algebra = sharded.whole.equation, sharded.whole.contraction.algebra
        (dtype,) = algebra.result_dtypes
        dtype = dtype if name == "mean" else jnp.finfo(dtype).dtype
        if sharded.whole.is_empty:
            return jnp.full(equation.output_shape, np.nan, dtype)
        result = _from_deviations(sharded, operands[0][0], name)
        return result.reshape(equation.output_shape).astype(dtype)

    return job


def _from_deviations(sharded: ShardedContraction, x: Any, name: str) -> Any:
    """Sum the deviations from a rough mean, which are small and nearly exact."""
    contraction = sharded.whole.contraction
    count = float(contraction.extent(contraction.summed))
    axes = [i for i, label in enumerate(contraction.inputs[0]) if label not in contraction.output]

    def total(terms: Any) -> Any:
        return sharded.value([(terms,)])[0]

    rough = total(lax.stop_gradient(x) / count)  # Dividing first keeps the sum from overflowing.
    rough = jnp.where(jnp.isfinite(rough), rough, 0)
    error = total(x - jnp.expand_dims(rough, axes)) / count
    mean = rough + error
    if name == "mean":
        return mean
    # Even the nearest float to the mean may be off by much of a narrow spread.
    deviations, rounding = x - jnp.expand_dims(mean, axes), error - (mean - rough)
    variance = (total(deviations * deviations.conj()) / count - rounding * rounding.conj()).real
    variance = jnp.where(variance < 0, 0, variance)
    return variance if name == "var" else jnp.sqrt(variance)
