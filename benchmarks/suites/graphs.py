"""Sparse products, searches and eigenvalues, against GraphBLAS, JAX's segments, scipy and NumPy."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse.csgraph import breadth_first_order, dijkstra

import contract
from benchmarks.graphs import KINDS
from benchmarks.timing import Case

SIZES = 10**4, 10**5, 10**6
_MOST_TERMS = 1 << 27
"""JAX's segment operations hold several arrays of all terms, so larger products are left out."""
_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def _graphs(sizes):
    for n in sizes:
        for kind, make in KINDS.items():
            matrix = make(n)
            yield f"{kind} {n}", matrix, jax.device_put(contract.sparse(matrix))


def by_segments(name, values, x, a):
    over_rows = {"segment_ids": a.rows, "num_segments": a.shape[0], "indices_are_sorted": True}
    terms = (values + x[a.columns].T).T
    if name == "min_plus":
        return jax.ops.segment_min(terms, **over_rows)
    peaks = jax.lax.stop_gradient(jax.ops.segment_max(terms, **over_rows))
    return peaks + jnp.log(jax.ops.segment_sum(jnp.exp(terms - peaks[a.rows]), **over_rows))


def _graphblas(matrix, x):
    """Its min-plus product as a peer, if it is installed."""
    try:
        import graphblas
    except ImportError:
        return {}
    a = graphblas.io.from_scipy_sparse(matrix)
    b = (graphblas.Vector if x.ndim == 1 else graphblas.Matrix).from_dense(np.array(x))
    multiply = a.mxv if x.ndim == 1 else a.mxm
    return {"GraphBLAS": lambda: multiply(b, graphblas.semiring.min_plus).new().wait()}


def _dense(a, *width):
    return jnp.asarray(np.random.default_rng(1).random((a.shape[1], *width), np.float32))


def products(sizes=SIZES, widths=((), (16,), (64,), (256,))) -> Iterator[Case]:
    segments = jax.jit(functools.partial(by_segments, "min_plus"))
    for title, matrix, a in _graphs(sizes):
        for width in (w for w in widths if matrix.nnz * np.prod(w) <= _MOST_TERMS):
            x = _dense(a, *width)
            peers = {"segment_min": functools.partial(segments, a.values, x, a)}
            ours = functools.partial(contract.matmul, a, x, semiring="min_plus")
            name = f"{title}, times {f'{width[0]} columns' if width else 'a vector'}"
            yield Case(name, ours, peers | _graphblas(matrix, x), _close)


def _ours(name, values, x, a):
    return contract.matmul(a.with_values(values), x, semiring=name)


def _with_gradients(multiply, name, *arguments):
    def loss(values, x, a, weights):
        y = multiply(name, values, x, a)
        return jnp.vdot(jnp.where(jnp.isfinite(y), y, 0), weights)

    return jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile()


def gradients(sizes=SIZES, widths=(16, 64, 256)) -> Iterator[Case]:
    for title, matrix, a in _graphs(sizes):
        for width in (w for w in widths if matrix.nnz * w <= _MOST_TERMS):
            arguments = a.values, _dense(a, width), a, _dense(a, width)
            for name in "min_plus", "log":
                both = [_with_gradients(f, name, *arguments) for f in (_ours, by_segments)]
                ours, theirs = (functools.partial(f, *arguments) for f in both)
                used, peer = (f.memory_analysis().temp_size_in_bytes for f in both)
                yield Case(
                    f"{title}, gradients of {name} times {width} columns",
                    ours,
                    {"segments": theirs},
                    # The peer shares a gradient among tied terms, which keeps its total.
                    lambda found, expected: _close(found[1].sum(0), expected[1].sum(0), rtol=1e-3),
                    note=lambda share=peer / used: f"1/{share:.1f} of the temporary memory",
                )


def searches(sizes=SIZES) -> Iterator[Case]:
    distances = functools.partial(contract.closure, semiring="min_plus")
    forward = jax.jit(lambda values, a: distances(a.with_values(values), sources=5))
    gradient = jax.jit(jax.grad(lambda values, a: forward(values, a).sum()))
    reach = jax.jit(functools.partial(contract.closure, semiring="boolean", sources=5))
    for title, matrix, a in _graphs(sizes):
        wide = matrix.astype(np.float64)  # scipy would convert it at each call.
        for count in 1, 16:
            sources = 5 + 37 * np.arange(count)
            peer = {"dijkstra": functools.partial(dijkstra, wide, indices=sources)}
            ours = functools.partial(distances, a, sources=sources)
            yield Case(f"{title}, {count} source{'s' * (count > 1)}", ours, peer, _close)
        yield Case(
            f"{title}, reachability",
            functools.partial(reach, a.with_values(a.values > 0)),
            {"breadth_first_order": functools.partial(breadth_first_order, wide, 5, True, False)},
            lambda found, order: np.testing.assert_equal(np.flatnonzero(found), np.sort(order)),
        )
        peer = {"our forward call": functools.partial(forward, a.values, a)}
        yield Case(
            f"{title}, gradient of distances", functools.partial(gradient, a.values, a), peer
        )


def _karp(a):
    n, terms = len(a), np.empty_like(a)
    walks = np.zeros((n + 1, n), a.dtype)
    for k in range(n):
        np.add(walks[k, :, None], a, out=terms).max(0, out=walks[k + 1])
    return ((walks[n] - walks[:n]) / np.arange(n, 0, -1)[:, None]).min(0).max()


def eigenvalues(sizes=(500, 1000, 2000)) -> Iterator[Case]:
    for n in sizes:
        a = np.random.default_rng(n).normal(size=(n, n)).astype(np.float32)
        ours = functools.partial(contract.eigen, jnp.asarray(a), semiring="max_plus")
        peer = {"Karp in NumPy": functools.partial(_karp, a)}
        yield Case(f"eigen, dense {n}", ours, peer, lambda found, mean: _close(found[0], mean))


def cases() -> Iterator[Case]:
    for group in products, gradients, searches, eigenvalues:
        yield from group()
