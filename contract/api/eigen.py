"""`eigen`, the best mean weight of a cycle and its eigenvector."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.algorithms.eigen.matrices import Matrix
from contract.algorithms.eigen.pair import eigenpair
from contract.api import scipy_sparse
from contract.api.errors import error_prefix
from contract.api.executor import execute
from contract.api.explicit_axes import batch_cuts, with_batch_cut
from contract.api.graph import check_square, edge_list
from contract.api.intake import accept
from contract.backends.target import Target, current_target
from contract.execution.tiles.limits import require_room
from contract.operands.sparse import is_scipy
from contract.planning.signature import Signature
from semiring.algebra import Dtypes
from semiring.definition import Semiring
from semiring.recognition import Known
from semiring.registry import get

_COPIES, _VECTORS = 3, 16
"""About how many arrays of the entries, and of the vertices, are held at once."""


def eigen(a: Any, *, semiring: Semiring | str) -> tuple[jax.Array, jax.Array]:
    """The best mean weight of a cycle, and a vector with `a ⊗ vector = value ⊗ vector`.

    The vector is the column of the closure of `a - value` at a vertex of that cycle, so it is 0
    there. Without a cycle the value is the semiring's zero, and the vector is the unit one of a
    vertex that no edge enters. The value's gradient marks the cycle.

    Args:
        a: A square matrix or a batch of them, dense or sparse. Integers give floats. An entry that
            is NaN, or the infinity that is not the semiring's zero, makes its matrix's results NaN.
        semiring: Max-plus or min-plus.

    >>> value, vector = eigen([[1, 6], [2, 3]], semiring="max_plus")
    >>> float(value), vector.tolist()
    (4.0, [0.0, -2.0])
    """
    with error_prefix("eigen"):
        ring, entries = get(semiring), edge_list(a)
        operand = a if entries is None else entries.values
        if is_scipy(a) and operand.dtype.kind in "iub":  # No integer stands for a missing edge.
            operand = operand.astype(float)
        accepted = accept([operand], ring, _as_floats)
        signature, algebra = accepted.signature, accepted.signature.algebra
        if signature.hard or not algebra.selects or algebra.known_mul is not Known.PLUS:
            raise ValueError(
                f'semiring "{ring.name}" is not max-plus or min-plus, in which alone a cycle has a '
                "mean weight. For max-times, pass logarithms in max-plus."
            )
        shape = signature.shapes[0] if entries is None else entries.shape
        check_square(shape)
        if not shape[-1]:
            raise ValueError(f"the matrix has shape {shape}, and an eigenvector needs a vertex.")
        if is_scipy(a):
            scipy_sparse.check_format(a, accepted)
        size = _COPIES * math.prod(signature.shapes[0]) + _VECTORS * math.prod(shape[:-1])
        require_room(size * algebra.itemsize, size)
        static = signature.without_shapes, shape, current_target()
        return execute(_eigen, static, accepted, None if entries is None else entries.pattern)


def _as_floats(_: Semiring, dtypes: Dtypes) -> Dtypes:
    return tuple(np.dtype(jnp.result_type(float)) if x.kind in "iu" else x for x in dtypes)


def _eigen(signature: Signature, shape: tuple[int, ...], target: Target, *args: Any) -> Any:
    algebra, batch, n = signature.algebra, shape[:-2], shape[-1]

    def turned(x: Any) -> Any:
        """Min-plus is max-plus with the signs turned. Negating would give -0 for one."""
        return 0 - x if algebra.known_add is Known.MIN else x

    def body(given: list[Any], _: Any, pattern: Any) -> Any:
        x = turned(signature.elements(given[0])[0])
        if not x.size:
            unit = jnp.full((*batch, n), -np.inf, x.dtype).at[..., 0].set(0)
            results = jnp.full(batch, -np.inf, x.dtype), unit
        else:
            solve = lambda weights: eigenpair(Matrix(weights, pattern, target))  # noqa: E731
            for _ in batch:
                solve = jax.vmap(solve)
            results = solve(x)
        return tuple(algebra.result((turned(y),)) for y in results)

    cuts = batch_cuts(len(batch), (args[0], 2 if args[2] is None else 1))
    return with_batch_cut(body, cuts, *args)
