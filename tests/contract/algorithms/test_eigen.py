"""`eigen`, against Karp's method and the equation that defines it."""

import itertools

import jax
import numpy as np
import pytest
import scipy.sparse
from graphs import INF, listed, shortest

import semiring
from benchmarks.graphs import KINDS
from contract import eigen, matmul, sparse

slow = pytest.mark.slow


def karp(a):
    """The greatest mean of a cycle, in float64."""
    n, walks = len(a), [np.zeros(len(a))]
    for _ in range(n):
        walks.append((walks[-1][:, None] + a).max(0))
    ends = np.flatnonzero(walks[n] > -INF)
    return max(
        (min((walks[n][v] - walks[k][v]) / (n - k) for k in range(n)) for v in ends), default=-INF
    )


def matrix(seed, n=24):
    """From acyclic to full, with floats at several scales, or small integers that tie."""
    random = np.random.default_rng(seed)
    weights = (
        random.normal(size=(n, n)) * 10.0 ** (seed % 7 - 3)
        if seed % 3
        else random.integers(-2, 3, (n, n))
    )
    return np.where(random.random((n, n)) < (0.02, 0.05, 0.1, 1)[seed % 4], weights, -INF).astype(
        np.float32
    )


@pytest.mark.parametrize("is_sparse", [pytest.param(False, marks=slow), True])
def test_the_pair_solves_the_equation(is_sparse, kernels_or_plain):
    acyclic = 0
    for seed in range(84):
        a = matrix(seed)
        given = listed(a, -INF, padded=a.size) if is_sparse else a
        value, vector = map(np.float64, eigen(given, semiring="max_plus"))
        error = 2e-6 * abs(a[a > -INF]).max()
        np.testing.assert_allclose(value, karp(a), rtol=0, atol=error)
        np.testing.assert_allclose((a + vector).max(1), value + vector, rtol=0, atol=10 * error)
        assert (vector == 0).any()
        if value == -INF:
            acyclic += 1
            assert (vector > -INF).sum() == 1
        else:  # A slightly greater value makes every cycle lose.
            columns = -shortest(value + error - a).T
            assert any(
                np.allclose(x, vector, rtol=0, atol=50 * error) for x in columns[vector == 0]
            )
    assert acyclic > 3


@slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_huge_edge_on_no_cycle_hides_no_better_cycle(is_sparse):
    for seed in range(3, 40, 7):
        inner, a = matrix(seed)[:22, :22], np.full((24, 24), -INF, np.float32)
        a[:22, :22], a[:22:3, 22], a[22, 23] = inner, 0, 1e8
        given = listed(a, -INF, padded=a.size) if is_sparse else a
        value, vector = map(np.float64, eigen(given, semiring="max_plus"))
        np.testing.assert_allclose(value, karp(inner), rtol=0, atol=1e-5)
        np.testing.assert_allclose((a + vector).max(1), value + vector, rtol=0, atol=1e-4)


@slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_weights_at_the_ends_of_the_range_do_not_overflow(is_sparse):
    random, most = np.random.default_rng(0), np.finfo(np.float32).max
    for huge in [[-most], [-3e38, -INF], [3e38, -INF]] * 20:
        a = random.normal(size=(4, 4))
        a = np.float32(np.where(random.random((4, 4)) < 0.7, random.choice(huge, (4, 4)), a))
        cycles = (c for k in range(1, 5) for c in itertools.permutations(range(4), k))
        expected = max(np.float64(a)[c, np.roll(c, 1)].mean() for c in cycles)
        given = listed(a, -INF, padded=a.size) if is_sparse else a
        found = eigen(given, semiring="max_plus")[0]
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@slow
def test_gradients_mark_the_cycle_and_the_routes(kernels_or_plain):
    a = np.float32([[9, 1, INF, INF], [INF, INF, 2, 8], [3, 7, INF, INF], [4, INF, INF, INF]])
    of_value, of_vector = jax.jacrev(lambda x: eigen(x, semiring="min_plus"))(a)
    cycle = np.zeros((4, 4))
    cycle[[0, 1, 2], [1, 2, 0]] = 1 / 3
    np.testing.assert_allclose(of_value, cycle, rtol=1e-6)
    np.testing.assert_allclose(of_vector[3], (a == 4) - cycle, rtol=1e-6)
    edges = listed(a, INF)
    found = jax.grad(lambda x: eigen(edges.with_values(x), semiring="min_plus")[0])(edges.values)
    np.testing.assert_allclose(found, cycle[edges.rows, edges.columns], rtol=1e-6)


@slow
def test_batches_integers_and_odd_entries():
    batch = np.stack([matrix(seed) for seed in range(4)])
    batch[1, 2, 3], batch[2, 3, 2] = np.nan, INF
    value, vector = jax.jit(lambda x: eigen(x, semiring="max_plus"))(batch)
    np.testing.assert_allclose(value, [karp(batch[0]), np.nan, np.nan, karp(batch[3])], rtol=1e-6)
    assert np.isnan(vector).all(1).tolist() == [False, True, True, False]
    none = np.iinfo(np.int16).max
    assert eigen(np.int16([[none, 1], [2, none]]), semiring="min_plus")[0] == 1.5
    twice = scipy.sparse.coo_array((np.uint8([255, 1, 4]), ([0, 0, 1], [1, 1, 0])))
    assert [eigen(twice, semiring=name)[0] for name in ("min_plus", "max_plus")] == [2.5, 129.5]
    value, vector = eigen(sparse([], [], [], (2, 2)), semiring="min_plus")
    assert value == INF and vector.tolist() == [0, INF]


@slow
def test_large_sparse_graphs():
    n, random = 50_000, np.random.default_rng(0)
    ring = sparse(random.random(n, np.float32), np.arange(n), np.roll(np.arange(n), 1), (n, n))
    np.testing.assert_allclose(
        eigen(ring, semiring="max_plus")[0], ring.values.mean(dtype=float), 3e-7
    )
    for make in KINDS.values():
        a = sparse(make(n))
        a = a.with_values(random.random(a.values.shape, np.float32))
        value, vector = eigen(a, semiring="min_plus")
        np.testing.assert_allclose(
            matmul(a, vector, semiring="min_plus"), value + vector, 1e-6, 1e-6
        )


@slow
def test_the_polish_grid(data):
    """Its lines run both ways, so the best cycle goes along the best line and back."""
    graph = np.load(data / "graphs" / "polish_grid_2383.npz")
    a = sparse(graph["weight"], graph["src"], graph["dst"], (graph["n"],) * 2)
    np.testing.assert_allclose(eigen(a, semiring="max_plus")[0], graph["weight"].max(), rtol=1e-6)


def test_errors():
    for ring in "log", "max_times", semiring.tempered("max_plus", 1.0):
        with pytest.raises(ValueError, match="is not max-plus or min-plus"):
            eigen([[1.0]], semiring=ring)
    with pytest.raises(ValueError, match="square"):
        eigen(np.ones((2, 3)), semiring="max_plus")
    with pytest.raises(ValueError, match="needs a vertex"):
        eigen(np.ones((0, 0)), semiring="max_plus")
