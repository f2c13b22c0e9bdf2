"""`closure`."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from contract import operands
from contract.kernels.host import current_backend
from contract.paths import sparse
from contract.paths.elimination import Elimination
from contract.paths.intake import check_square, inside, naming
from contract.paths.kleene import Kleene, with_star
from contract.paths.routes import predecessors
from semiring.definition import Semiring
from semiring.elements import Parts
from semiring.registry import get


class Graph(NamedTuple):
    """An accepted argument of `closure`."""

    kleene: Kleene
    shape: tuple[int, ...]
    given: Any
    """An array, a tuple of parts, or `sparse.Edges`."""
    captured: Parts


def accept(a: Any, semiring: Semiring | str) -> Graph:
    ring = get(semiring)
    with naming("closure"):
        edges = sparse.edges_of(a)
        (given,), forms = operands.accept([a if edges is None else edges.weights], ring)
        shape = forms[0][0] if edges is None else tuple(map(int, a.shape))
        check_square(shape)
        kleene, captured = with_star(ring, operands.promote(forms, ring))
        given = operands.narrow(given, 0)
    return Graph(kleene, shape, given if edges is None else edges._replace(weights=given), captured)


def closure(a: Any, *, semiring: Semiring | str, return_predecessors: bool = False) -> Any:
    """I + A + A^2 + ...: for each pair of vertices, the sum over all routes between them.

    Args:
        a: A square matrix or a batch of them, in which only the semiring's zero means "no edge";
            or a scipy sparse matrix, in which a missing entry does.
        semiring: A `Semiring` or a registered name. One that is not a copy of a built-in needs a
            `star`.
        return_predecessors: Whether to return a table for `route` too. Its entry [i, j] is the
            vertex before j on a best route from i: -1 if there is none, and j itself if the
            distance is unbounded or NaN.

    >>> closure([[jnp.inf, 2.0], [3.0, jnp.inf]], semiring="min_plus").tolist()
    [[0.0, 2.0], [3.0, 0.0]]
    """
    kleene, shape, given, captured = accept(a, semiring)
    if return_predecessors and not kleene.algebra.selects:
        raise ValueError(
            f'closure: semiring "{kleene.algebra.semiring.name}" adds routes up and does not '
            "select one, so it has no predecessors. Use one whose add is max or min."
        )
    routine = Elimination(kleene, current_backend())
    return _closure(routine, shape, bool(return_predecessors), given, captured)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _closure(routine: Elimination, shape: tuple[int, ...], routes: bool, *arguments: Any) -> Any:
    algebra, n = routine.kleene.algebra, shape[-1]

    def body(given: Any, captured: Parts) -> Any:
        x = routine.kleene.admit(sparse.as_elements(given, algebra, shape))
        if not math.prod(shape):
            return (algebra.result(x), jnp.zeros(shape, jnp.int32)) if routes else algebra.result(x)
        x = tuple(part.reshape(-1, n, n) for part in x)
        closed = routine.close(x, captured)
        result = algebra.result([part.reshape(shape) for part in closed])
        if not routes:
            return result
        each = tuple(jnp.broadcast_to(c, len(x[0])) for c in captured[: len(algebra.captured)])
        return result, predecessors(algebra, closed[0], x[0], each, routine.backend).reshape(shape)

    return inside(body, *arguments)
