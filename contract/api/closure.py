"""`closure`: its sources, its method and its limits."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.algorithms.closure import rows
from contract.algorithms.closure.acyclic import Acyclic
from contract.algorithms.closure.elimination import Elimination
from contract.algorithms.closure.methods import Method, search_is_faster, stages_are_faster
from contract.algorithms.closure.stages import stages_of
from contract.api.eager import fast_call
from contract.api.errors import error_prefix
from contract.api.explicit_axes import batch_cuts, sharding_of, with_batch_cut
from contract.api.graph import Graph, check_square
from contract.errors import PlanError
from contract.ir.reducers.selection import Selection
from contract.operands.base import as_stored
from contract.operands.sparse import Sparse
from contract.planning.signature import Signature
from semiring.algebra import specialise
from semiring.builtins import BUILT_IN
from semiring.definition import Semiring
from semiring.elements import Parts
from semiring.registry import get


def closure(
    a: Any, *, semiring: Semiring | str, sources: Any = None, return_predecessors: bool = False
) -> Any:
    """I + A + A^2 + ...: for each pair of vertices, the sum over all routes between them.

    Args:
        a: A square matrix or a batch of them, in which only the semiring's zero means "no edge";
            or a sparse one, in which a missing entry does too, and repeated entries are parallel
            edges.
        semiring: A `Semiring` or a registered name. One that is not a copy of a built-in needs a
            `star`, except for some `sources` of a sparse graph with no cycle.
        sources: An index or an array of them, to get only `result[..., sources, :]`. One out of
            range raises, or has no route if it is traced.
        return_predecessors: Whether to return a table for `route` too. Its entry [i, j] is the
            vertex before j on a best route from i: -1 if there is none, and j itself if the
            distance is unbounded or NaN.

    >>> closure([[jnp.inf, 2.0], [3.0, jnp.inf]], semiring="min_plus").tolist()
    [[0.0, 2.0], [3.0, 0.0]]
    >>> closure([[jnp.inf, 2.0], [3.0, jnp.inf]], semiring="min_plus", sources=1).tolist()
    [3.0, 0.0]
    """
    with error_prefix("closure"):
        ring, routes = get(semiring), bool(return_predecessors)
    # The fast path hides values, so it serves only the calls whose method depends on none.
    if sources is None and isinstance(a, np.ndarray | jax.Array):
        return fast_call(_checked, (None, routes), ring)(a)
    if sources is not None and type(a) is Sparse and ring in _always_searched():
        with error_prefix("closure"):
            check_square(a.shape)
            sources = _as_sources(sources, a.shape[-1])
        return fast_call(_from_sources, (routes,), ring)(a, sources)
    return _checked(sources, routes, ring, a)


@functools.cache
def _always_searched() -> list[Semiring]:
    """The built-in semirings in which some sources of any sparse graph take a search."""
    dtypes = (np.dtype("float32"),)
    return [ring for ring in BUILT_IN.values() if specialise(ring, dtypes)[0].selects]


def _from_sources(routes: bool, ring: Semiring, a: Any, sources: Any) -> Any:
    return _checked(sources, routes, ring, a)


def _checked(sources: Any, routes: bool, ring: Semiring, a: Any) -> Any:
    with error_prefix("closure"):
        graph = Graph.of(a, ring, may_lack_star=sources is not None)
        n = graph.shape[-1]
        if routes:
            graph.check_routes()
        sources = None if sources is None else _as_sources(sources, n)
        method = _method(graph, sources)
        _require_room(graph, method, sources, routes)
        results = graph.execute(_closure, (method, routes), _structure(graph, method), sources)
    return results if routes else results[0]


def _as_sources(given: Any, n: int) -> Any:
    sources = as_stored(list(given) if isinstance(given, tuple) else given, "sources")
    if not sources.size:
        return np.zeros(sources.shape, np.int32)
    if sources.dtype.kind not in "iu":
        remedy = " For a mask, pass np.flatnonzero(mask)." * (sources.dtype == bool)
        raise TypeError(f"sources must hold integers, not {sources.dtype}.{remedy}")
    if isinstance(sources, jax.core.Tracer):
        wide = sources.astype(np.int32) if sources.dtype.itemsize < 4 else sources
        return jnp.where((wide >= 0) & (wide < n), wide, n).astype(np.int32)
    if not sharding_of(sources):  # Sources that lie on a mesh stay there, to divide the work.
        sources = np.asarray(jax.device_get(sources))
    for vertex in int(sources.min()), int(sources.max()):
        if not 0 <= vertex < n:
            raise ValueError(f"sources holds {vertex}, but the vertices are 0 to {n - 1}.")
    return sources.astype(np.int32)


def _edge_count(graph: Graph) -> int | None:
    return None if graph.entries is None else graph.accepted.signature.shapes[0][-1]


def _method(graph: Graph, sources: Any) -> Method:
    """Some rows of a sparse graph avoid the elimination if they can, since it needs more memory."""
    n, edges, algebra = graph.shape[-1], _edge_count(graph), graph.routine.kleene.algebra
    if algebra.selects:
        if sources is not None and (edges is not None or sources.size == 1):
            return Method.SEARCH
        count = n if sources is None else sources.size
        kind = {"improves": False, "is_boolean": algebra.dtypes[0].kind == "b"}
        if search_is_faster(n, edges, count, graph.routine.target, **kind):
            kind["improves"] = _is_known_to_improve(graph)
            if search_is_faster(n, edges, count, graph.routine.target, **kind):
                return Method.SEARCH
    elif graph.entries is not None and edges is not None:
        is_worthwhile = sources is not None or stages_are_faster(n, edges)
        if is_worthwhile and stages_of(graph.entries.pattern) is not None:
            return Method.TOPOLOGICAL
    return Method.ELIMINATION


def _is_known_to_improve(graph: Graph) -> bool:
    """True if the weights are concrete, and one of them would improve a route."""
    (x,), algebra = graph.accepted.arrays, graph.routine.kleene.algebra
    if not isinstance(x, np.ndarray | jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    return bool(Selection(algebra, 2).beats(jax.device_get(x), algebra.one[0]).any())


def _require_room(graph: Graph, method: Method, sources: Any, routes: bool) -> None:
    n, edges = graph.shape[-1], _edge_count(graph)
    count = n if sources is None or method is Method.ELIMINATION else sources.size
    count *= math.prod(graph.shape[:-2]) * (1 + routes)  # Routes take more work and a table.
    terms = n * n if edges is None or method is Method.ELIMINATION else n + edges
    try:
        graph.require_room(count * n, count * terms)
    except PlanError as error:
        if sources is None or graph.entries is None or method is not Method.ELIMINATION:
            raise
        cause = "has a cycle" if graph.entries.pattern.is_concrete else "has traced indices"
        raise PlanError(
            f'the graph {cause}, and the add of semiring "{graph.accepted.ring.name}" does not '
            f"select, so sources= takes the dense closure. But {error}"
        ) from None


def _structure(graph: Graph, method: Method) -> Any:
    """The indices of a sparse graph, in the form that the method takes."""
    if graph.entries is None or method is Method.ELIMINATION:
        return graph.edges()
    if method is Method.SEARCH:
        return graph.entries.by_row
    stages = stages_of(graph.entries.pattern)
    assert stages is not None
    return Acyclic(stages, graph.entries.pattern)


def _closure(
    routine: Elimination, signature: Signature, shape: tuple[int, ...], option: Any, *args: Any
) -> Any:
    (method, routes), kleene, (*batch, _, n) = option, routine.kleene, shape
    algebra, items = kleene.algebra, math.prod(batch)

    def body(given: list[Any], captured: Parts, structure: Any, sources: Any) -> Any:
        result = (*batch, *((n,) if sources is None else sources.shape), n)
        if not math.prod(result):
            zeros = [jnp.full(result, zero) for zero in algebra.zero]
            return algebra.result(zeros), *[jnp.zeros(result, jnp.int32)] * routes
        x = tuple(y.reshape(items, *y.shape[len(batch) :]) for y in signature.elements(given[0]))
        chosen = jnp.arange(n, dtype=np.int32) if sources is None else sources.ravel()
        if method is Method.SEARCH:
            found = rows.by_search(routine, x[0], captured, structure, chosen, routes)
        else:
            some = None if sources is None else chosen
            if structure is None:
                found = rows.by_elimination(routine, x, captured, some, routes)
            else:
                found = rows.by_edges(routine, x, captured, structure, some, routes)
        found, parts = tuple(y.reshape(result) for y in found), len(algebra.dtypes)
        return algebra.result(found[:parts]), *found[parts:]

    given, _, structure, sources = args
    cuts = batch_cuts(len(batch), (given, 2 if structure is None else 1))
    if sources is not None and not any(cuts):
        cuts += batch_cuts(sources.ndim, (sources, 0))
    return with_batch_cut(body, cuts, *args)
