import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from graphs import (
    INF,
    check_unit_flow,
    cooling,
    directed,
    log_path,
    multigraph,
    problem,
    shortest,
    widest,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import dijkstra

import contract
from contract import closure, power, route
from contract.execution.tiles import limits
from semiring import MIN_PLUS, Semiring, counting, top_k

pytestmark = pytest.mark.also_default_backend

NAMES = "min_plus max_plus max_times max_min min_max boolean plus_times log".split()  # noqa: SIM905
TOP = np.iinfo(np.int32).max


def check_routes(a, distances, before, pairs, measure=np.sum, zero=INF, rtol=0):
    distances, before = np.asarray(distances), np.asarray(before)
    for i, j in pairs:
        if i == j and before[i, j] < 0:
            assert route(before, i, j) == [i]
        elif distances[i, j] == zero:
            assert before[i, j] == -1 and route(before, i, j) == []
        elif distances[i, j] == -INF:
            with pytest.raises(ValueError, match="unbounded"):
                route(before, i, j)
        else:
            stops = route(before, i, j)
            assert (stops[0], stops[-1]) == (i, j) and len(set(stops)) == len(stops)
            assert_allclose(measure(a[stops[:-1], stops[1:]]), distances[i, j], rtol=rtol)


def some_pairs(n, count=300):
    return np.random.default_rng(n).integers(0, n, (count, 2))


@pytest.mark.parametrize("name", NAMES)
def test_built_in_semirings(name, lowering):
    a, expected = problem(name, 1, 101 if lowering == "kernels" else 9 if name == "min_plus" else 5)
    assert_allclose(closure(a, semiring=name), expected, rtol=2e-5, atol=1e-6 * (name == "log"))


def test_reachability_on_packed_bits():
    edges = scipy.sparse.csr_array(directed(0, 601, 1.5 / 601) < INF)
    assert_array_equal(closure(edges, semiring="boolean"), dijkstra(edges) < INF)


def test_counting_and_ranking_routes():
    a = [[INF, 1, 1, INF], [INF, INF, INF, 1], [INF, INF, INF, 1], [5, INF, INF, INF]]
    assert [x[0, 3] for x in closure(a, semiring=counting(MIN_PLUS))] == [2, 2]
    assert [x[0, 3] for x in closure(a, semiring=top_k(MIN_PLUS, 3))] == [2, 2, 9]


@pytest.mark.parametrize("n", [1, 7, 48, 49, 90])
def test_directed_graphs(n):
    """Unreachable pairs, zero weights, negative edges and negative cycles, as one batch."""
    kinds = [{}, {"high": 1}, {"high": 0}, {"high": 2, "shift": 9}, {"low": -1}, {"low": -3}]
    graphs = [
        directed(seed, n, degree / n, **kind)
        for seed, (kind, degree) in enumerate(itertools.product(kinds, (1.2, 4)))
    ]
    found = closure(graphs, semiring="min_plus", return_predecessors=True)
    for a, distances, before in zip(graphs, *found):
        assert_array_equal(distances, shortest(a))
        check_routes(a, distances, before, some_pairs(n, 100))


@pytest.mark.parametrize(
    ("name", "a", "expected"),
    [
        ("min_plus", [[5]], [[0]]),
        ("min_plus", [[-1, 2], [INF, INF]], [[-INF, -INF], [INF, 0]]),
        ("min_plus", [[INF, 0], [1e-9, INF]], [[0, 0], [1e-9, 0]]),
        ("max_times", [[2, 0], [0.5, 0]], [[INF, 0], [INF, 1]]),
        ("plus_times", [[2, 0], [0, 0.5]], [[INF, 0], [0, 2]]),
        ("plus_times", [[0, 3], [0, 0]], [[1, 3], [0, 1]]),
        ("plus_times", [[0, -1.0], [0, 0]], np.full((2, 2), np.nan)),
        ("log", [[0, -INF], [-INF, -1e-9]], [[INF, -INF], [-INF, 20.723266]]),
    ],
)
def test_edge_values(name, a, expected, lowering):
    assert_allclose(closure(a, semiring=name), expected, rtol=1e-6)


def test_divergence_and_nan_in_large_matrices():
    a, expected = problem("plus_times", 2, 101)
    a[:, 70] = a[70] = 0
    expected = np.linalg.inv(np.eye(101) - a.astype(np.float64))
    a[70, 70], expected[70, 70] = 2, INF
    assert_allclose(closure(a, semiring="plus_times"), expected, rtol=2e-5, atol=1e-9)
    a = np.stack([directed(0, 101)] * 2)
    a[1, 90, 3] = np.nan
    found, before = closure(a, semiring="min_plus", return_predecessors=True)
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()
    with pytest.raises(ValueError, match="NaN"):
        route(before[1], 0, 1)


@pytest.mark.parametrize(
    ("dtype", "wide"),
    [("int32", "int32"), ("int8", "int32"), ("uint8", "uint32"), ("float16",) * 2],
)
def test_dtypes(dtype, wide):
    def held(x, dtype):
        ends = (-INF, INF) if dtype == "float16" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.clip(x.astype(float), *ends).astype(dtype)

    a = directed(3, 60, 0.03, low=-2 * (dtype != "uint8")) * 12
    found, before = closure(held(a, dtype), semiring="min_plus", return_predecessors=True)
    assert found.dtype == wide
    assert_array_equal(found, held(shortest(a), wide))
    check_routes(a, shortest(a), before, some_pairs(60))


def test_sums_outgrow_narrow_integers(lowering):
    a = np.uint8([[255, 200, 255], [255, 255, 200], [255, 255, 255]])
    found, before = closure(a, semiring="min_plus", return_predecessors=True)
    assert found[0, 2] == 400 and int(found[2, 0]) == 2**32 - 1 and route(before, 0, 2) == [0, 1, 2]
    assert power(a, 2, semiring="min_plus")[0].tolist() == [2**32 - 1, 2**32 - 1, 400]
    a = np.where(a == 200, 30000, -(2**15)).astype(np.int16)
    assert closure(a, semiring="max_plus")[:, 2].tolist() == [60000, 30000, 0]
    assert closure(a, semiring="max_plus")[2, 0] == -TOP - 1
    assert power(np.uint8([[200]]), 3, semiring="max_plus") == 600
    assert closure(a, semiring="max_min").dtype == np.int16


def test_counted_and_ranked_sums_outgrow_narrow_integers():
    a = np.int8([[127, 100, 127], [127, 127, 100], [127, 127, 127]])
    assert [x[0, 2] for x in closure(a, semiring=counting(MIN_PLUS))] == [200, 1]
    assert [x[0, 2] for x in closure(a, semiring=top_k(MIN_PLUS, 2))] == [200, TOP]


def test_routes_where_cycles_cost_nothing(lowering):
    n = 21
    pairs = list(np.ndindex(n, n))
    a = directed(4, n, 0.2, high=1, shift=5) * np.float32(0.125)
    check_routes(a, *closure(a, semiring="min_plus", return_predecessors=True), pairs)
    # Beside 1e9 the small weights vanish, so that every edge between them seems a best one.
    a = directed(5, n, 0.3, low=1)
    a[0], a[:, 0], a[0, n - 1] = INF, INF, 1e9
    check_routes(a, *closure(a, semiring="min_plus", return_predecessors=True), pairs, rtol=1e-6)


def test_routes_in_other_semirings():
    n = 21
    pairs = list(np.ndindex(n, n))
    a = -directed(6, n, 0.2)
    found, before = closure(a, semiring="max_min", return_predecessors=True)
    assert_array_equal(found, widest(a))
    check_routes(a, found, before, pairs, np.min, -INF)
    a = np.float32(1e-5) ** directed(7, n, 0.15, high=1)
    found = closure(a, semiring="max_times", return_predecessors=True)
    check_routes(a, *found, pairs, np.prod, 0, 1e-5)
    check_routes(a > 0, *closure(a, semiring="boolean", return_predecessors=True), pairs, np.all, 0)


def test_a_copy_of_a_built_in_needs_no_star():
    mine = Semiring("mine", add=jnp.minimum, mul=lambda a, b: b + a, zero=INF, one=0)
    a = directed(8, 9, 0.3, low=-2)
    assert_array_equal(closure(a, semiring=mine), shortest(a))
    fuzzy = Semiring("fuzzy", add=jnp.maximum, mul=jnp.minimum, zero=0, one=1)
    assert closure([[0, 0.5], [0, 0]], semiring=fuzzy).tolist() == [[1, 0.5], [0, 1]]


def test_a_semiring_whose_mul_does_not_commute(lowering):
    """Elements are upper triangular 2x2 matrices, so the closure inverts a block matrix."""

    def star(x):
        p, r = 1 / (1 - x[0]), 1 / (1 - x[2])
        return p, p * x[1] * r, r

    ring = Semiring(
        "triangles",
        add=lambda x, y: tuple(a + b for a, b in zip(x, y)),
        mul=lambda x, y: (x[0] * y[0], x[0] * y[1] + x[1] * y[2], x[2] * y[2]),
        zero=(0, 0, 0),
        one=(1, 0, 1),
        star=star,
    )
    n = 55 if lowering == "kernels" else 5
    p, q, r = np.random.default_rng(0).uniform(-1, 1, (3, n, n)) / n
    whole = np.linalg.inv(np.eye(2 * n) - np.block([[p, q], [0 * q, r]]))
    expected = whole[:n, :n], whole[:n, n:], whole[n:, n:]
    assert_allclose(closure((p, q, r), semiring=ring), expected, atol=2e-6)
    cube = np.linalg.matrix_power(np.block([[p, q], [0 * q, r]]), 3)
    assert_allclose(power((p, q, r), 3, semiring=ring)[1], cube[:n, n:], atol=1e-7)


def test_a_semiring_that_closes_over_a_traced_value():
    a = np.random.default_rng(0).uniform(0, 0.1, (4, 4)).astype(np.float32)

    def total(c):
        ring = Semiring(
            "scaled",
            add=jnp.add,
            mul=lambda x, y: c * x * y,
            zero=0,
            one=0.5,
            star=lambda x: 1 / c / (1 - c * x),
        )
        return closure(a, semiring=ring).sum()

    inverse = np.linalg.inv(np.eye(4) - 2 * a)
    assert_allclose(jax.jit(total)(2.0), inverse.sum() / 2, rtol=1e-5)
    slope = (inverse @ a @ inverse).sum() / 2 - inverse.sum() / 4
    assert_allclose(jax.grad(total)(2.0), slope, rtol=1e-4)


def test_the_gradient_marks_the_route(lowering):
    n = 50 if lowering == "kernels" else 8
    a = directed(9, n, 2.5 / n, high=2, shift=3)
    _, before = closure(a, semiring="min_plus", return_predecessors=True)
    gradient = jax.jit(jax.grad(lambda a, i, j: closure(a, semiring="min_plus")[i, j]))
    for i, j in some_pairs(n, 40):
        stops, expected = route(before, i, j), np.zeros((n, n))
        expected[stops[:-1], stops[1:]] = 1
        assert_array_equal(gradient(a, i, j), expected)


@pytest.mark.parametrize("name", ["max_times", "plus_times", "log", "mine"])
@pytest.mark.slow
def test_derivatives_match_differences(name, x64):
    random = np.random.default_rng(1)
    a, direction, weights = random.uniform(0.01, 0.2, (3, 2, 4, 4))
    a = np.log(a) if name == "log" else a
    mine = Semiring(
        "mine", add=jnp.add, mul=jnp.multiply, zero=0, one=1, star=lambda x: 1 / (1 - x)
    )

    def loss(t):
        found = closure(a + t * direction, semiring=mine if name == "mine" else name)
        return (jnp.where(jnp.isfinite(found), found, 0) ** 2 * weights).sum()

    slope = jax.jit(jax.grad(loss))
    assert_allclose(slope(0.0), (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-6)
    assert_allclose(jax.jit(jax.grad(slope))(0.0), (slope(1e-6) - slope(-1e-6)) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize("name", ["log", "plus_times"])
def test_gradients_beside_zeros_and_divergence(name):
    a = np.array([[2, 0, 0], [0, 0.5, 0], [0, 0.25, 0]], np.float32)
    with np.errstate(divide="ignore"):
        a = np.log(a) if name == "log" else a
    gradient = jax.grad(lambda a: closure(a, semiring=name)[2, 1])(a)
    assert np.isfinite(gradient).all()
    assert_allclose([gradient[1, 1], gradient[2, 1]], [1, 1 if name == "log" else 2], rtol=1e-6)


def test_a_gradient_takes_quadratic_memory():
    gradient = jax.jit(jax.grad(lambda a: closure(a, semiring="min_plus").sum()))
    compiled = gradient.lower(jax.ShapeDtypeStruct((200, 200), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * 4 * 200**2


@pytest.mark.slow
def test_the_log_gradient_of_a_long_path(lowering):
    n = 300 if lowering == "kernels" else 41
    gradient = jax.jit(jax.grad(lambda a: closure(a, semiring="log")[0, -1]))
    gradient = gradient.lower(log_path(n, 1)).compile()
    if lowering == "kernels":
        assert gradient.memory_analysis().temp_size_in_bytes < 50 * 4 * n**2
    for weight in 1, 1e4, 1e9, 1e30:
        assert_allclose(gradient(log_path(n, weight)), np.eye(n, k=1), atol=2e-4)


@pytest.mark.parametrize("n", [12, pytest.param(70, marks=pytest.mark.slow)])
def test_a_soft_shortest_path_is_a_unit_flow(n):
    gradient = jax.jit(jax.vmap(jax.grad(lambda a: closure(a, semiring="log")[0, -1])))
    for a in cooling(n):
        check_unit_flow(gradient(a[None])[0])


@pytest.mark.slow
def test_log_derivatives_at_large_logarithms(x64):
    """A potential on the vertices moves all routes between two of them alike."""
    random = np.random.default_rng(0)
    a, direction, weights = random.uniform(0.01, 0.2, (3, 5, 5))
    potential = 1e4 * np.arange(5)

    def exact(x):
        return (jnp.log(jnp.linalg.inv(np.eye(5) - jnp.exp(x))) * weights).sum()

    def loss(x):
        return (closure(x + potential[:, None] - potential, semiring="log") * weights).sum()

    def derivatives(f):
        return jax.jit(jax.value_and_grad(lambda x: (jax.grad(f)(x) * direction).sum()))(np.log(a))

    for found, expected in zip(derivatives(loss), derivatives(exact)):
        assert_allclose(found, expected, rtol=1e-8)


def test_log_gradients_at_large_logarithms_beside_divergence_and_nan():
    a = np.stack([log_path(4, 1e9)] * 2)
    a[0, 1, 1], a[0, 3, 3], a[1, 2, 0] = np.log(0.5), 1, np.nan
    expected = np.zeros_like(a)
    expected[0, [0, 1, 1], [1, 1, 2]] = 1
    found = jax.grad(lambda a: closure(a, semiring="log")[:, 0, 2:].sum())(a)
    assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["min_plus", "max_times", "max_min", "plus_times", "log"])
def test_gradients_under_strict_promotion(name):
    a = problem(name, 0, 5)[0].astype(np.float32)
    for function in closure, lambda a, semiring: power(a, 3, semiring=semiring):
        gradient = jax.vmap(jax.grad(lambda a, f=function: f(a, semiring=name)[0, 1]))
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            found = gradient(a[None])
        assert np.isfinite(found).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int16"])
def test_device_operands_need_no_transfer(dtype):
    a, ring = jnp.asarray([[1, 2], [3, 4]], dtype), counting(MIN_PLUS)
    with jax.transfer_guard("disallow"):
        powers = [power(a, n, semiring="min_plus") for n in (0, 1, 3)]
        counts = power(a, 0, semiring=ring)[1]
        distances, _ = closure(a, semiring="min_plus", return_predecessors=True)
    assert [x[1, 1] for x in powers] == [0, 4, 6]
    assert counts.tolist() == [[1, 0], [0, 1]] and distances.tolist() == [[0, 2], [3, 0]]


def test_transformations():
    a = np.stack([directed(seed, 6, 0.4) for seed in range(6)]).reshape(2, 3, 6, 6)
    expected = np.reshape([shortest(x) for x in a.reshape(6, 6, 6)], a.shape)

    def distances(a):
        return closure(a, semiring="min_plus", return_predecessors=True)[0]

    assert_array_equal(jax.vmap(distances, 1, 1)(a), expected)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_array_equal(distances(a), expected)
    exported = jax.export.export(jax.jit(distances))(a)
    assert "custom_call @semiring" not in exported.mlir_module()
    assert_array_equal(exported.call(a), expected)
    assert distances(np.zeros((0, 0))).shape == (0, 0)
    assert distances(np.zeros((0, 3, 3))).shape == (0, 3, 3)


@pytest.mark.parametrize("unit", ["sse", "avx512"])
def test_other_vector_units(unit):
    a = directed(10, 37, high=1)
    with contract.backend(unit):
        found, before = closure(a, semiring="min_plus", return_predecessors=True)
    assert_array_equal(found, shortest(a))
    check_routes(a, found, before, some_pairs(37))


@pytest.mark.parametrize("form", ["coo_array", "csr_matrix", "csc_array", "lil_matrix"])
def test_a_missing_sparse_entry_is_no_edge(form):
    a = getattr(scipy.sparse, form)(scipy.sparse.csr_array(([0, 4], ([0, 1], [1, 2])), (3, 3)))
    expected = [[0, 0, 4], [INF, 0, 4], [INF, INF, 0]]
    assert closure(a, semiring="min_plus").tolist() == expected
    assert closure(a * 0 * 1.0, semiring="max_times").tolist() == np.eye(3).tolist()


@pytest.mark.parametrize("form", ["coo", "csr", "csc"])
def test_repeated_entries_are_parallel_edges(form):
    weights, others = np.array([3.0, 7, 5]), [1, 0, 1]
    if form == "coo":
        a = scipy.sparse.coo_array((weights, ([0, 0, 0], others)), (2, 2))
    else:
        a = scipy.sparse.csr_array((weights, others, [0, 3, 3]), (2, 2))
    a, pair = (a.T, (1, 0)) if form == "csc" else (a, (0, 1))
    assert a.format == form and closure(a, semiring="min_plus")[pair] == 3
    assert closure(a, semiring="max_min")[pair] == 5
    assert a.data.tolist() == [3, 7, 5]


def test_repeated_entries_in_other_semirings():
    def parallel(*weights):
        return scipy.sparse.coo_array((weights, ([0] * len(weights), [1] * len(weights))), (2, 2))

    a = parallel(4.0, 3, 9, 3, 5, 3, 8)
    assert closure(a, semiring="plus_times")[0, 1] == 35
    assert_allclose(closure(a, semiring="log")[0, 1], np.logaddexp.reduce(a.data), rtol=1e-6)
    assert [x[0, 1] for x in closure(a, semiring=counting(MIN_PLUS))] == [3, 3]
    assert [x[0, 1] for x in closure(a, semiring=top_k("max_plus", 2))] == [9, 8]
    assert closure(parallel(1.0, -1), semiring="boolean")[0, 1]
    assert_array_equal(closure(parallel(1, np.nan), semiring="min_plus"), [[0, np.nan], [INF, 0]])
    bits = Semiring(
        "bits", add=jnp.bitwise_or, mul=jnp.bitwise_and, zero=0, one=255, star=lambda x: x | 255
    )
    found = closure(parallel(*np.uint8([1, 5, 16])), semiring=bits)
    assert found.dtype == np.uint8 and found[0, 1] == 21


def test_a_random_multigraph():
    edges, a = multigraph(0, 20)
    found, before = closure(edges, semiring="min_plus", return_predecessors=True)
    assert_array_equal(found, shortest(a))
    check_routes(a, found, before, some_pairs(20))
    assert closure(edges * 0 > 0, semiring="boolean").tolist() == np.eye(20, dtype=bool).tolist()


def test_padding_is_no_edge():
    a = scipy.sparse.csr_array(([2.0, 5], ([0, 2], [1, 3])), (4, 4))
    for form in "dia", "dok":
        assert_array_equal(closure(a.asformat(form), semiring="min_plus"), dijkstra(a))
    with pytest.raises(ValueError, match="closure: a BSR matrix pads its blocks with 0"):
        closure(a.tobsr((2, 2)), semiring="min_plus")
    assert_array_equal(closure(a.tobsr((2, 2)), semiring="boolean"), dijkstra(a) < INF)


def two_hops(first, second, dtype="int64"):
    return scipy.sparse.csr_array((np.array([first, second], dtype), ([0, 1], [1, 2])), (3, 3))


@pytest.mark.parametrize("dtype", ["int64", "uint8", "uint64"])
def test_sparse_integers_give_floats(dtype):
    a = two_hops(255, 200, dtype)
    found = closure(a, semiring="min_plus")
    assert found.dtype == np.float32
    assert_array_equal(found, dijkstra(a))
    assert closure(a, semiring="max_plus")[:, 1].tolist() == [255, 0, -INF]
    assert closure(a, semiring="max_min")[1].tolist() == [-INF, INF, 200]
    values, counts = closure(a, semiring=counting(MIN_PLUS))
    assert values[1].tolist() == [INF, 0, 200] and counts.dtype == np.int32


@pytest.mark.parametrize("hops", [(2**24, 1), (2**30, 2**30), (-(2**31), 0), (TOP, 0), (2**40, 1)])
def test_sparse_integers_are_never_rounded(hops):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        closure(two_hops(*hops), semiring="min_plus")
    with jax.enable_x64():
        assert closure(two_hops(*hops), semiring="min_plus").tolist()[0][2] == sum(hops)


def test_large_sparse_integers():
    assert closure(two_hops(2**24, 2), semiring="min_plus")[0, 2] == 2**24 + 2
    assert jax.jit(lambda: closure(two_hops(1, 2), semiring="min_plus"))()[0, 2] == 3
    assert np.isnan(jax.jit(lambda: closure(two_hops(2**24, 1), semiring="min_plus"))()).all()
    with jax.enable_x64(), pytest.raises(ValueError, match="exact in float64"):
        closure(two_hops(2**53, 1), semiring="min_plus")
    with pytest.raises(ValueError, match="does not fit in int64"):
        closure(two_hops(2**64 - 1, 1, "uint64"), semiring="min_plus")


def test_what_cannot_fit_is_refused_at_once(monkeypatch):
    with pytest.raises(contract.PlanError, match="closure: it needs 8 TB"):
        closure(scipy.sparse.coo_array((10**6, 10**6)), semiring="min_plus")
    huge = np.broadcast_to(0.0, (10**6, 10**6))
    with pytest.raises(contract.PlanError, match="closure: it needs"):
        closure(huge, semiring="min_plus")
    with pytest.raises(contract.PlanError, match="power: it needs 4 TB"):
        power(huge, 0)
    monkeypatch.setattr(limits, "device_memory", lambda: 10**15)
    with pytest.raises(contract.PlanError, match=r"closure: .* operations"):
        closure(huge, semiring="min_plus")
    with pytest.raises(contract.PlanError, match=r"power: .* operations"):
        power(huge[:20_000, :20_000], 2**10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["polish_grid_2383", "pa561"])
def test_real_graphs(name, data, answers):
    graph, known = np.load(data / "graphs" / f"{name}.npz"), answers["graphs"][name]
    n = int(graph["n"])
    a = scipy.sparse.csr_array((graph["weight"], (graph["src"], graph["dst"])), (n, n))
    found, before = closure(a, semiring="min_plus", return_predecessors=True)
    assert_allclose(found, dijkstra(a), rtol=1e-6)
    assert_allclose(np.sum(np.asarray(found), dtype=float), known["sum_finite"], rtol=1e-6)
    edges = np.where(a.toarray() > 0, a.toarray(), INF)
    check_routes(edges, found, before, some_pairs(n, 1000), rtol=1e-6)


def test_refusals():
    square = np.zeros((2, 2))
    with pytest.raises(ValueError, match='closure: semiring "xor_and" has no star'):
        closure(square, semiring="xor_and")
    with pytest.raises(ValueError, match=r"square matrix .* not \(2, 3\)"):
        closure(np.zeros((2, 3)), semiring="min_plus")
    with pytest.raises(ValueError, match="square matrix"):
        closure(scipy.sparse.eye(2, 3), semiring="min_plus")
    with pytest.raises(ValueError, match="no predecessors"):
        closure(square, semiring="log", return_predecessors=True)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        closure([[2**40]], semiring="min_plus")
    with pytest.raises(TypeError, match="non-negative reals"):
        closure(square * 1j, semiring="plus_times")
    with pytest.raises(ValueError, match="vertices are 0 to 1"):
        route([[-1, 0], [1, -1]], 0, 2)
    with pytest.raises(ValueError, match="matrix of integers"):
        route(square, 0, 1)
    with pytest.raises(ValueError, match="do not lead back"):
        route([[-1, 2, 1]] * 3, 0, 1)
    with pytest.raises(ValueError, match="no inverses"):
        power(square, -1)
    with pytest.raises(TypeError, match="must be an integer"):
        power(square, 2.5)


def test_power():
    a = np.stack([directed(seed, 7, 0.5, low=-3) for seed in range(2)])
    expected = np.broadcast_to(np.where(np.eye(7), 0, INF), a.shape)
    for n in range(12):
        assert_array_equal(power(a, n, semiring="min_plus"), expected)
        expected = (expected[..., None] + a[:, None]).min(2)
    assert power([[1, 1], [1, 0]], 40)[0, 1] == 102334155
    assert power([[0.0, 1], [1, 0]], 10**30 + 1, semiring="max_times").tolist() == [[0, 1], [1, 0]]
    assert np.isnan(power([[-1.0]], 1, semiring="max_times"))
    logs = Semiring("logs", add=jnp.logaddexp, mul=jnp.add, zero=-INF, one=0, lift=jnp.log)
    assert_allclose(power([[3.0]], 5, semiring=logs), [[5 * np.log(3)]], rtol=1e-6)
