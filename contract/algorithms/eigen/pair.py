"""The eigenvalue and its vector, as sums of the matrix's entries, which JAX differentiates."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.algorithms.closure.forests import sums_from_roots
from contract.algorithms.eigen.matrices import Matrix
from contract.algorithms.eigen.policies import best_cycle
from contract.ir.reducers.selection import INDEX

_SPARE_BITS = 5
"""The search adds up a few sums over walks, each of whose terms is a difference of two weights."""


def _scale(weights: Any, size: int) -> Any:
    """1, or a power of two that keeps the search's sums from overflowing.

    That is needed where the least float stands for a missing edge.
    """
    factor = weights.dtype.type(2.0 ** -(size.bit_length() + _SPARE_BITS))
    is_huge = (abs(weights) > np.finfo(weights.dtype).max * factor) & (weights > -np.inf)
    return jnp.where(is_huge.any(), factor, 1)


def eigenpair(matrix: Matrix) -> tuple[Any, Any]:
    """Both are NaN if an entry is NaN or inf."""
    constants = lax.stop_gradient(matrix.weights)
    scale = _scale(constants, matrix.size)
    fixed = matrix._replace(weights=constants, scale=scale)
    peaks, policy = fixed.unscaled_times(jnp.zeros(matrix.size, matrix.weights.dtype))
    is_spoilt = ~(peaks < np.inf).all()
    mean, cycle, reduced = best_cycle(fixed, policy, is_spoilt)
    has_cycle, is_on_cycle = mean > -np.inf, cycle >= 0
    most = np.finfo(mean.dtype).max  # A mean of such weights may have rounded beyond it.
    mean = jnp.where(has_cycle, jnp.clip(mean / scale, -most, most), 0)

    # This adds 0 to the mean, and gives it its derivative.
    weights = jnp.where(is_on_cycle, matrix.follow(cycle)[1], 0)
    count = jnp.maximum(is_on_cycle.sum(dtype=mean.dtype), 1)
    value = mean + (weights - lax.stop_gradient(weights)).sum() / count

    candidates = lax.cond(has_cycle, lambda: is_on_cycle, lambda: ~fixed.is_entered())
    root = lax.argmax(candidates, 0, INDEX)
    edges = reduced.routes_to(root)
    ends, weights = matrix.follow(edges)
    has_edge = edges >= 0
    gains = jnp.where(has_edge, weights - value, 0)
    vector = sums_from_roots(ends, has_edge.astype(gains.dtype), gains, matrix.target)
    vector = jnp.where(has_edge | (jnp.arange(matrix.size, dtype=INDEX) == root), vector, -np.inf)
    value = jnp.where(has_cycle, value, -np.inf)
    return jnp.where(is_spoilt, np.nan, value), jnp.where(is_spoilt, np.nan, vector)
