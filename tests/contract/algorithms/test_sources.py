"""`closure(sources=)` and the closure of sparse graphs, against scipy and the references."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from graphs import INF, ZEROS, directed, listed, problem, reachable, shortest
from jax.experimental.sparse import BCOO, BCSR
from scipy.sparse.csgraph import breadth_first_order, dijkstra

import contract
import semiring
from benchmarks.graphs import KINDS
from contract import PlanError, closure, route, sparse

slow = pytest.mark.slow
OTHERS = "max_plus", "max_times", "max_min", "min_max"


def distances(a, sources, **options):
    return closure(a, semiring="min_plus", sources=sources, **options)


def check_routes(dense, source, found, before):
    """Each route is made of edges, and is as long as its distance."""
    for target, distance in enumerate(np.asarray(found)):
        if distance == -INF:
            assert before[target] == target
            continue
        stops = route(before, source, target)
        assert (sum(dense[stops[:-1], stops[1:]]) if stops else INF) == distance


@pytest.mark.parametrize(
    "name", ["min_plus", "boolean", *(pytest.param(x, marks=slow) for x in OTHERS)]
)
def test_rows_equal_the_reference(name, kernels_or_plain):
    a, expected = problem(name, 0, 40)
    for given in a, listed(a, ZEROS.get(name, 0)):
        found = closure(given, semiring=name, sources=7)
        np.testing.assert_allclose(found, expected[7], rtol=1e-5)
    sources = [[0, 39, 0], [5, 6, 7]]
    found = closure(listed(a, ZEROS.get(name, 0)), semiring=name, sources=sources)
    np.testing.assert_allclose(found, expected[sources], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.int32, marks=slow)])
def test_negative_weights_and_cycles(dtype, kernels_or_plain):
    """All graphs are padded to one shape, so this compiles once."""
    kinds = set()
    for seed in range(60):
        a = directed(seed, 30, 0.07, low=-(seed % 3), shift=5 * (seed % 2))
        expected, edges = shortest(a)[seed % 30], listed(a, INF, padded=200)
        edges = edges.with_values(np.nan_to_num(edges.values, nan=-5).astype(dtype))
        found, before = distances(edges, seed % 30, return_predecessors=True)
        found = np.float64(found)
        found = np.where(abs(found) > 1e9, np.copysign(INF, found), found)
        np.testing.assert_array_equal(found, expected)
        check_routes(a, seed % 30, found, np.asarray(before))
        kinds.add((bool((expected == -INF).any()), bool((expected < 0).any())))
    assert len(kinds) == 3


def test_rounding_does_not_pass_for_a_negative_cycle():
    steps = np.random.default_rng(0).random(200, np.float32)
    ends = np.r_[:200, 1:201], np.r_[1:201, :200]
    found = distances(sparse(np.r_[steps, -steps], *ends, (201, 201)), 0)
    np.testing.assert_allclose(found[1:], np.cumsum(steps), rtol=1e-5)


def test_nan_spreads_only_along_stored_edges(kernels_or_plain):
    """Vertex 4 lies beyond a NaN and a stored zero. The last edge is padding."""
    nan, ends = np.nan, ([0, 2, 2, 3, 5], [1, 0, 3, 4, 0])
    a = sparse([[1, 2, 3, INF, nan], [-1, 2, nan, INF, -INF]], *ends, (5, 5))
    found, before = distances(a, [0, 2], return_predecessors=True)
    np.testing.assert_array_equal(found[0], [[0, 1, INF, INF, INF], [2, 3, 0, 3, INF]])
    np.testing.assert_array_equal(found[1], [[0, -1, INF, INF, INF], [2, 1, 0, nan, nan]])
    assert before[1, 1].tolist() == [2, 0, -1, 3, 4]
    assert np.isnan(distances(a.todense(INF)[1], 0)).all()


@slow
@pytest.mark.parametrize("name", ["min_plus", "max_min", "max_times", "log", "plus_times"])
def test_every_method_has_that_rule_for_nan(name):
    for seed, is_acyclic in enumerate([False, True]):
        a, zero = problem(name, seed, 30)[0], ZEROS.get(name, 0)
        a = np.where(np.tri(30) * is_acyclic, zero, a).astype(np.float32)
        edges, paths = listed(a, zero), reachable(a != zero)
        e = np.argsort(paths.sum(0)[edges.rows] * paths.sum(1)[edges.columns])[2]
        is_spoilt = paths[:, edges.rows[e], None] & paths[edges.columns[e]]
        expected = np.where(is_spoilt, np.nan, closure(a, semiring=name))
        values = jnp.asarray(edges.values).at[e].set(-1 if zero == 0 else np.nan)

        def rows(values, sources=tuple(range(30)), edges=edges):
            return closure(edges.with_values(values), semiring=name, sources=sources)

        for sources in None, np.arange(30):
            np.testing.assert_allclose(rows(values, sources), expected, 1e-5, 1e-6)
        _, pullback = jax.vjp(rows, values)
        slopes = pullback(np.float32(paths))[0]
        assert np.isfinite(slopes).all() and slopes[e] == 0 and slopes.any()


@slow
def test_infinite_weights_loops_and_no_edges(kernels_or_plain):
    a = sparse([-INF, INF, 1, 0, 5, 3], [0, 1, 1, 0, 0, 0], [1, 2, 3, 0, 4, 4], (5, 5))
    found, before = distances(a, 0, return_predecessors=True)
    assert found.tolist() == [0, -INF, INF, -INF, 3] and before.tolist() == [-1, 1, -1, 3, 0]
    assert distances(sparse([-1.0], [1], [1], (2, 2)), [0, 1]).tolist() == [[0, INF], [INF, -INF]]
    assert distances(sparse([], [], [], (2, 2)), 1).tolist() == [INF, 0]
    assert closure(sparse([], [], [], (2, 2)), semiring="log", sources=1).tolist() == [-INF, 0]
    assert distances(a, []).shape == (0, 5)
    stored_false = sparse([True, False], [0, 1], [1, 2], (3, 3))
    assert closure(stored_false, semiring="boolean", sources=0).tolist() == [True, True, False]


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_large_graphs_equal_scipy(kind):
    a = KINDS[kind](20000)
    random = np.random.default_rng(0)
    uniform = random.random(a.nnz)
    for weights in a.data, 10 ** (20 * uniform - 10), np.floor(2 * uniform), 0 * uniform:
        a.data = np.float32(weights)
        for given, sources in (a, 3), (sparse(a), [3, 100, 7, 19000, 4]):
            np.testing.assert_allclose(
                distances(given, sources), dijkstra(a, indices=sources), 1e-4
            )
    reached = closure(sparse(a).with_values(True), semiring="boolean", sources=3)
    assert set(np.flatnonzero(reached)) == set(breadth_first_order(a, 3)[0])


@slow
def test_a_deep_graph_with_improving_edges_ends_soon():
    """Plain Bellman-Ford would take 10^11 steps on either graph."""
    n = 300_000
    steps = np.r_[: n - 1, : n - 2], np.r_[1:n, 2:n]
    longest = closure(sparse(1, *steps, (n, n)), semiring="max_plus", sources=0)
    np.testing.assert_array_equal(longest, np.arange(n))
    ring = sparse(np.r_[np.zeros(n - 1), -1], np.r_[:n], np.r_[1:n, 0], (n, n))
    assert (distances(ring, 5) == -INF).all()


@slow
def test_bellman_ford_of_networkx():
    networkx = pytest.importorskip("networkx")
    a = KINDS["geometric"](2000).tocoo()
    heights = np.random.default_rng(0).integers(0, 100, 2000)
    a.data = np.rint(10 * a.data).astype(int) + heights[a.row] - heights[a.col]
    graph = networkx.from_scipy_sparse_array(a, create_using=networkx.DiGraph)
    expected, found = networkx.single_source_bellman_ford_path_length(graph, 0), distances(a, 0)
    assert {i: x for i, x in enumerate(found.tolist()) if x < INF} == expected


@slow
def test_every_format():
    a = directed(1, 12, 0.3, low=1)
    stored = np.where(a < INF, a, 0)
    formats = "coo", "csr", "csc", "dia", "dok", "lil"
    theirs = [scipy.sparse.coo_matrix(stored).asformat(name) for name in formats]
    for given in *theirs, BCOO.fromdense(stored, nse=80), BCSR.fromdense(stored, nse=80):
        np.testing.assert_array_equal(distances(given, 2), shortest(a)[2])
    traced = jax.jit(lambda m: (distances(m, 2), distances(m, None)))(
        BCOO.fromdense(stored, nse=80)
    )
    np.testing.assert_array_equal(traced[0], shortest(a)[2])
    np.testing.assert_array_equal(traced[1], shortest(a))
    with pytest.raises(ValueError, match="pads its blocks"):
        distances(scipy.sparse.bsr_array(stored), 2)


@pytest.mark.parametrize("sources", [3, pytest.param([3, 1, 4, 1, 5], marks=slow)])
def test_the_gradient_marks_the_routes_in_the_users_order(sources, kernels_or_plain):
    a = np.where(directed(2, 20) < INF, np.random.default_rng(0).random((20, 20), np.float32), INF)
    edges, expected = listed(a, INF), np.zeros((20, 20))
    for source in np.ravel(sources):
        before = dijkstra(np.where(a < INF, a, 0), indices=source, return_predecessors=True)[1]
        for target in range(20):
            stops = route(before, source, target)
            expected[stops[:-1], stops[1:]] += target

    def loss(matrix):
        found = distances(matrix, sources)
        return jnp.sum(jnp.where(found < INF, found, 0) * jnp.arange(20.0))

    found = jax.grad(lambda x: loss(edges.with_values(x)))(edges.values)
    np.testing.assert_array_equal(found, expected[edges.rows, edges.columns])
    np.testing.assert_array_equal(jax.grad(loss)(a), expected)


@slow
def test_higher_derivatives_and_captured_values(kernels_or_plain):
    path = sparse(1.0, [1, 0], [2, 1], (3, 3))
    product = lambda x: closure(path.with_values(x), semiring="max_times", sources=0)[2]  # noqa: E731
    assert jax.hessian(product)(jnp.array([0.5, 0.25])).tolist() == [[0, 1], [1, 0]]

    def tolled(toll):
        mul = lambda a, b: a + b + toll  # noqa: E731
        ring = semiring.Semiring(
            "tolled", add=jnp.minimum, mul=mul, zero=INF, one=0, star=jnp.zeros_like
        )
        return closure(path, semiring=ring, sources=0)[2]

    assert jax.value_and_grad(tolled)(3.0) == (8, 2)


@slow
def test_vmap_over_values_indices_and_sources(kernels_or_plain):
    graphs = [directed(seed, 10, 0.3) for seed in range(3)]
    lists = [listed(a, INF, padded=60) for a in graphs]
    arrays = [np.stack(x) for x in zip(*((a.values, a.rows, a.columns) for a in lists))]

    def rows(values, rows, columns):
        a = sparse(values, rows, columns, (10, 10))
        return jax.vmap(lambda source: distances(a, source))(jnp.array([4, -1, 9, 10]))

    expected = np.stack([shortest(a)[[4, 0, 9, 0]] for a in graphs])
    expected[:, 1::2] = INF
    np.testing.assert_array_equal(jax.jit(jax.vmap(rows))(*arrays), expected)
    np.testing.assert_array_equal(distances(np.stack(graphs), 4), expected[:, 0])


@slow
def test_corrupt_indices_stay_inside_the_buffers():
    a, random = listed(directed(0, 50, low=-1), INF), np.random.default_rng(0)
    for scale, name in itertools.product([60, 2**31], ["min_plus", "max_min", "boolean"]):
        noise = lambda x, top=scale: np.int32(random.integers(-top, top, x.shape))  # noqa: E731
        broken = contract.Sparse(a.values, jax.tree.map(noise, a.pattern))
        assert np.asarray(closure(broken, semiring=name, sources=1)).shape == (50,)


def acyclic(seed, n):
    """Weights in (0, 1), on edges that follow a hidden order."""
    random = np.random.default_rng(seed)
    a = np.triu(random.random((n, n), np.float32) * (random.random((n, n)) < 0.3), 1)
    order = random.permutation(n)
    return a[order][:, order]


@pytest.mark.parametrize("name", ["plus_times", pytest.param("log", marks=slow)])
def test_an_acyclic_graph_is_summed_with_its_gradient(name, kernels_or_plain):
    a = acyclic(0, 25)
    edges, total = listed(a, 0), np.linalg.inv(np.eye(25) - a)
    source, target = np.unravel_index(total.argmax(), a.shape)
    into, back = (jnp.log, jnp.exp) if name == "log" else (jnp.asarray,) * 2

    def row(x):
        found = back(closure(edges.with_values(into(x)), semiring=name, sources=source))
        return found[target], found

    gradient, found = jax.grad(row, has_aux=True)(edges.values)
    np.testing.assert_allclose(found, total[source], rtol=1e-5, atol=1e-7)
    expected = total[source, edges.rows] * total[edges.columns, target]
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-7)


@slow
def test_the_gradient_of_a_deep_acyclic_graph_ends_soon():
    """The derivative of a loop over its levels would take 10^11 steps."""
    n = 300_000
    path = sparse(0.0, np.r_[: n - 1, : n - 1], np.r_[1:n, 1:n], (n, n))
    last = lambda x: closure(path.with_values(x), semiring="log", sources=0)[-1]  # noqa: E731
    halves = jnp.full(2 * n - 2, np.log(0.5))
    np.testing.assert_allclose(jax.grad(last)(halves), 0.5, rtol=1e-3)


@slow
@pytest.mark.default_backend
def test_higher_and_tuple_derivatives_of_an_acyclic_graph():
    """Its three routes from 0 to 3 have the edges 02, 13 and 14."""
    diamond = sparse(0.0, [0, 0, 1, 2, 2], [1, 2, 3, 3, 3], (4, 4))
    routes, x = np.float32([[1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [0, 1, 0, 0, 1]]), jnp.arange(5) / 4

    def total(x):
        return closure(diamond.with_values(x), semiring="log", sources=[1, 0])[1, 3]

    expected = jax.hessian(lambda x: jax.nn.logsumexp(routes @ x))(x)
    np.testing.assert_allclose(jax.jit(jax.hessian(total))(x), expected, atol=1e-5)

    def mean(x):
        pairs = diamond.with_values((x, x**2))
        return closure(pairs, semiring=semiring.EXPECTATION, sources=0)[1][3]

    expected = jax.grad(lambda x: jax.nn.softmax(routes @ x) @ (routes @ x**2))(x)
    np.testing.assert_allclose(jax.grad(mean)(x), expected, atol=1e-5)
    ring = semiring.counting("max_plus")
    best = lambda x: closure(diamond.with_values(x), semiring=ring, sources=0)[0][3]  # noqa: E731
    assert jax.grad(best)(4 * x).tolist() == [0, 1, 0, 0, 1]


@slow
def test_other_sums_of_routes():
    n = 200_000  # The dense closure would not fit.
    ladder = sparse(1, np.r_[: n - 1, : n - 2], np.r_[1:n, 2:n], (n, n))
    fibonacci = [1, 1]
    while len(fibonacci) < n:
        fibonacci.append((fibonacci[-1] + fibonacci[-2]) % 1009)
    assert closure(ladder, semiring=semiring.modular(1009), sources=0).tolist() == fibonacci

    diamond = sparse([1, 1, 2, 2, 2], [0, 0, 1, 2, 2], [1, 2, 3, 3, 3], (4, 4))
    best, count = closure(diamond, semiring=semiring.counting("min_plus"), sources=0)
    assert (best[3], count[3]) == (3, 3)
    soft = lambda t: closure(diamond, semiring=semiring.tempered("min_plus", t), sources=0)[3]  # noqa: E731
    np.testing.assert_allclose(
        jax.value_and_grad(soft)(0.5), (3 - 0.5 * np.log(3), -np.log(3)), 1e-5
    )

    a, expected = problem("log", 0, 20)
    found = closure(listed(a, -INF), semiring="log", sources=[3, 4])
    np.testing.assert_allclose(found, expected[3:5], atol=1e-5)


@slow
def test_all_pairs_and_one_source_on_the_polish_grid(x64, data, answers):
    graph, known = (
        np.load(data / "graphs" / "polish_grid_2383.npz"),
        answers["graphs"]["polish_grid_2383"],
    )
    a = sparse(graph["weight"], graph["src"], graph["dst"], (graph["n"],) * 2)
    found = np.asarray(distances(a, None))
    assert np.isfinite(found).sum() == known["n_finite_pairs"]
    assert found.sum() == pytest.approx(known["sum_finite"], rel=1e-10)
    np.testing.assert_allclose(distances(a, 17), found[17], rtol=1e-12)


@slow
def test_an_export_has_no_kernel():
    a = directed(3, 20, shift=4)
    edges = listed(a, INF)
    exported = jax.export.export(jax.jit(lambda x: distances(edges.with_values(x), [1, 2])))(
        edges.values
    )
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(edges.values), shortest(a)[1:3])


def test_errors():
    n = 10**6
    ring = sparse(0.5, [0, 1], [1, 0], (n, n))
    with pytest.raises(PlanError, match=r"has a cycle.*takes the dense closure"):
        closure(ring, semiring="log", sources=0)
    with pytest.raises(PlanError, match="on one device"):
        distances(ring, np.arange(n))
    with pytest.raises(ValueError, match="sources holds -1"):
        distances(ring, [0, -1])
    with pytest.raises(TypeError, match=r"sources must hold integers.*flatnonzero"):
        distances(ring, [True])
    with pytest.raises(ValueError, match="another source's"):
        route([-1, 0, 1], 1, 2)
