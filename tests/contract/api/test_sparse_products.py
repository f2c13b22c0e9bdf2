"""Sparse operands in `einsum`, `matmul`, `plan` and `decode`, against sums over the edges."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import contract
import semiring
from contract import PlanError, decode, einsum, matmul, sparse

slow, INF = pytest.mark.slow, np.inf
RINGS = {
    "min_plus": (np.minimum, np.add, INF),
    "log": (np.logaddexp, np.add, -INF),
    "plus_times": (np.add, np.multiply, 0),
    "max_plus": (np.maximum, np.add, -INF),
    "max_times": (np.maximum, np.multiply, 0),
    "max_min": (np.maximum, np.minimum, -INF),
    "min_max": (np.minimum, np.maximum, INF),
    "boolean": (np.logical_or, np.logical_and, False),
    "xor_and": (np.logical_xor, np.logical_and, False),
}


def names(quick, count=None):
    return [pytest.param(x, marks=[slow] * (i >= quick)) for i, x in enumerate(RINGS)][:count]


def graph(shape=(9, 7), edges=40, batch=(), seed=0):
    """Repeated entries, an empty row and column, and one edge of padding that holds NaN."""
    random = np.random.default_rng(seed)
    rows, columns = (random.integers(min(1, n - 1), n, edges) for n in shape[-2:])
    values = random.random((*batch, edges), np.float32)
    rows[3], values[..., 3] = shape[0], np.nan
    return sparse(values, rows, columns, shape)


def dense(a, name):
    add, _, zero = RINGS[name]
    values, rows, columns = (np.asarray(x) for x in (a.values, a.rows, a.columns))
    whole = np.full(a.shape, zero, values.dtype if values.dtype == bool else float)
    for e in np.flatnonzero(rows < a.shape[-2]):
        whole[..., rows[e], columns[e]] = add(whole[..., rows[e], columns[e]], values[..., e])
    return whole


def product(a, x, name):
    add, mul, zero = RINGS[name]
    result, kept = (
        np.full((a.shape[0], *x.shape[1:]), zero, bool if zero is False else float),
        np.asarray(a.rows) < a.shape[0],
    )
    values, rows, columns = (np.asarray(y)[kept] for y in (a.values, a.rows, a.columns))
    with np.errstate(invalid="ignore"):
        add.at(result, rows, mul(values, x[columns].T).T)
    return result


def uniform(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


@pytest.mark.parametrize("name", names(1))
def test_products_on_either_side(name, kernels_or_plain):
    a, x, y = graph(), uniform(7, 21), uniform(9)
    if RINGS[name][2] is False:
        a, x, y = a.with_values(a.values > 0.5), x > 0.5, y > 0.5
    np.testing.assert_allclose(matmul(a, x, semiring=name), product(a, x, name), rtol=1e-5)
    np.testing.assert_allclose(matmul(y, a, semiring=name), product(a.T, y, name), rtol=1e-5)


@slow
@pytest.mark.parametrize(
    ("unit", "width"), [("avx512", 3), ("avx512", 100), ("avx2", 40), ("neon", 9), ("sse", 1)]
)
def test_rows_that_are_cut_among_tasks(unit, width):
    """One row has most of the edges, and most rows have none."""
    random = np.random.default_rng(0)
    rows = np.where(random.random(90000) < 0.7, 4000, random.integers(0, 50, 90000) ** 2)
    a = sparse(
        np.float32(random.integers(0, 3, 90000)), rows, random.integers(0, 300, 90000), (5000, 300)
    )
    x = np.rint(3 * uniform(300, width))
    with contract.backend(unit):
        total, pullback = jax.vjp(lambda v, x: matmul(a.with_values(v), x), a.values, x)
        best, winner = decode("ij,jk->ik", a, x, semiring="max_plus")
        of_values, of_x = pullback(jnp.ones_like(total))
    np.testing.assert_array_equal(total, product(a, x, "plus_times"))
    np.testing.assert_array_equal(of_values, x.sum(1)[a.columns])
    np.testing.assert_array_equal(of_x, product(a.T, np.ones((5000, width)), "plus_times"))
    np.testing.assert_array_equal(best, product(a, x, "max_plus"))
    np.testing.assert_array_equal(
        winner["j"][4000], (dense(a, "max_plus")[4000, :, None] + x).argmax(0)
    )


@slow
@pytest.mark.parametrize(
    ("unit", "name"),
    [("avx512", "min_plus"), ("avx2", "log"), ("neon", "plus_times"), ("sse", "boolean")],
)
def test_a_vector_times_rows_of_every_length(unit, name):
    """The edges come sorted and shuffled. Some rows do not fit the kernel's buffer of terms."""
    random = np.random.default_rng(0)
    rows = np.repeat(np.arange(3000), random.permutation(np.r_[:300, np.arange(2700) % 20]))
    columns, values, x = random.integers(0, 500, len(rows)), uniform(len(rows)), uniform(500)
    x[7], values[::997] = np.nan, INF
    values, x = (y > 0.8 if name == "boolean" else y for y in (values, x))
    for order in np.lexsort([columns, rows]), random.permutation(len(rows)):
        a = sparse(values[order], rows[order], columns[order], (3000, 500))
        with contract.backend(unit):
            np.testing.assert_allclose(matmul(a, x, semiring=name), product(a, x, name), rtol=1e-5)


def test_infinities_and_nan_spread_only_through_stored_entries(kernels_or_plain):
    a = sparse([INF, 1, np.nan, 2, -INF, INF], [0, 0, 1, 2, 3, 5], [0, 1, 1, 2, 1, 2], (6, 4))
    value, winner = decode("ij,j->i", a, [-INF, 5, np.nan, np.nan], semiring="min_plus")
    np.testing.assert_array_equal(value, [6, np.nan, np.nan, -INF, INF, np.nan])
    assert winner["j"].tolist() == [1, -1, -1, 1, -1, -1]


@slow
def test_a_long_row_keeps_its_small_terms(kernels_or_plain):
    faint = np.full(300_000, -17, np.float32)
    faint[0] = 0
    a = sparse(faint, np.zeros(len(faint), int), np.arange(len(faint)) % 2, (2, 2))
    found = matmul(a, np.zeros(2), semiring="log")
    assert abs(found[0] - np.log1p(299_999 * np.exp(-17))) <= 64 * 2.0**-23


SIZES = {"i": 5, "j": 5, "k": 3, "b": 2, "u": 1}
EQUATIONS = (
    *("ij->", "ij->j", "ij->ji", "ii->i", "bij->b", "iij->j", "kj,ij->ki", "bij,bjk->kib"),
    *("bij,jk->bik", "bij,bj->i", "ij,ijk->ik", "ij,ji->", "ij,j->ij", "ij,k->ijk", "ij,ijk->ij"),
    *("i,ij,j->", "ij,jk,kb->bi", "uj,jk->uk", "iu,uk->ik", "ii,ik->k", "ij,->i"),
)


@slow
@pytest.mark.parametrize("equation", EQUATIONS)
def test_any_equation_equals_the_dense_one(equation):
    terms = equation.split("->")[0].split(",")
    shapes = [tuple(SIZES[k] for k in term) for term in terms]
    at = next(i for i, term in enumerate(terms) if term[-2:] in ("ij", "ii", "uj", "iu"))
    operands = [uniform(*shape) for shape in shapes]
    a = graph(shapes[at][-2:], 20, shapes[at][:-2])

    def given(x):
        return equation, *operands[:at], x, *operands[at + 1 :]

    total = np.einsum(*given(dense(a, "plus_times")))
    np.testing.assert_allclose(einsum(*given(a)), total, rtol=1e-5)
    with contract.backend("auto"):
        found, expected = (
            decode(*given(x), semiring="max_plus") for x in (a, dense(a, "max_plus"))
        )
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-6, strict=True), found, expected
    )


def by_edges(a, name):
    """The product in plain JAX, with an array of rows by edges by columns."""
    mask = (np.arange(a.shape[0])[:, None] == np.asarray(a.rows))[..., None]
    reduce = {"min_plus": jnp.min, "log": jax.nn.logsumexp, "plus_times": jnp.sum}[name]

    def multiply(values, x):
        values, x = jnp.nan_to_num(values)[:, None], x[np.minimum(a.columns, len(x) - 1)]
        terms = values * x if name == "plus_times" else values + x
        return reduce(
            jnp.where(mask, terms, np.nan_to_num(RINGS[name][2], posinf=1e9, neginf=-1e9)), 1
        )

    return multiply


@pytest.mark.parametrize("name", names(1, 3))
def test_gradients_keep_the_users_order(name, kernels_or_plain):
    a, x, weights = graph(), uniform(7, 21), uniform(8, 21)

    def gradients(multiply):
        loss = lambda *xs: jnp.sum(multiply(*xs)[1:] * weights)  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(a.values, x)

    found = gradients(lambda v, x: matmul(a.with_values(v), x, semiring=name))
    for pair in zip(found, gradients(by_edges(a, name))):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)


@slow
@pytest.mark.parametrize("name", ["log", "plus_times"])
def test_second_derivatives(name, kernels_or_plain):
    a, x = graph(), uniform(7, 2)

    def hessian(multiply):
        return jax.jit(jax.hessian(lambda *xs: jnp.sum(multiply(*xs)[1:] ** 2), (0, 1)))(
            a.values, x
        )

    found = hessian(lambda v, x: matmul(a.with_values(v), x, semiring=name))
    jax.tree.map(
        lambda *xs: np.testing.assert_allclose(*xs, atol=2e-4), found, hessian(by_edges(a, name))
    )


@slow
def test_tied_and_repeated_edges_do_not_share_a_gradient(kernels_or_plain):
    a = sparse([1.0, 1.0, 1.0], [0, 0, 0], [1, 0, 0], (2, 2))
    best = lambda v, x: matmul(a.with_values(v), x, semiring="max_plus")[0]  # noqa: E731
    assert [x.tolist() for x in jax.grad(best, (0, 1))(a.values, jnp.zeros(2))] == [
        [0, 1, 0],
        [1, 0],
    ]


@slow
@pytest.mark.parametrize("name", ["min_plus", "log"])
def test_a_gradient_holds_no_array_of_edges_by_columns(name):
    a, x = graph((500, 500), 200_000), uniform(500, 128)
    loss = lambda v, x, a: matmul(a.with_values(v), x, semiring=name).sum()  # noqa: E731
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(a.values, x, a).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200_000 * 128 * 4 / 20


@slow
def test_tuples_and_other_semirings_equal_the_dense_product(kernels_or_plain):
    a = sparse([1.0, 2, 3, 1, 2], [0, 0, 0, 2, 2], [0, 1, 2, 2, 0], (3, 3))
    x = np.float32([[2, 0], [1, 1], [0, 5]])

    def check(ring, zero, result=lambda y: y):
        def both(matrix):
            def loss(v, x, t):
                y = matmul(matrix(a.with_values(v)), x, semiring=ring(t))
                return result(y)[::2].sum(), y

            return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(a.values, x, 0.7)

        close = lambda *xs: np.testing.assert_allclose(*xs, rtol=1e-4, atol=1e-6)  # noqa: E731
        jax.tree.map(close, both(lambda m: m), both(lambda m: m.todense(zero)))

    def skewed(t):
        return semiring.Semiring(
            "skewed", add=jnp.minimum, mul=lambda p, q: p + t * q, zero=INF, one=0
        )

    check(lambda _: semiring.top_k("max_plus", 2), -INF, lambda y: y[0][:, 1:])
    check(lambda t: semiring.tempered("min_plus", t), INF)
    check(skewed, INF)
    pairs = a.with_values((a.values, 2 * a.values))
    found = matmul(pairs, (x, x), semiring=semiring.EXPECTATION)
    expected = matmul(pairs.todense((-INF, 0)), (x, x), semiring=semiring.EXPECTATION)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert matmul(a, x, semiring=semiring.counting("min_plus"))[1].tolist() == [
        [3, 1],
        [0, 0],
        [1, 1],
    ]
    np.testing.assert_array_equal(
        matmul(x.T, a, semiring=skewed(3.0)), (x.T[..., None] + 3 * a.todense(INF)).min(1)
    )


@slow
def test_dtypes():
    none = np.iinfo(np.int16).max
    a = sparse(np.int16([30000, 5]), [0, 1], [0, 1], (3, 2))
    assert matmul(a, np.int16([30000, 2]), semiring="min_plus").tolist() == [none, 7, none]
    assert matmul(a.with_values([1j, 2]), [1j, 3]).tolist() == [-1, 6, 0]
    halves = matmul(a.with_values(jnp.ones(2, jnp.bfloat16)), jnp.ones(2, jnp.bfloat16))
    assert halves.dtype == jnp.bfloat16 and halves.tolist() == [1, 1, 0]


@slow
def test_traced_indices_vmap_and_export(kernels_or_plain):
    graphs, x = [graph(seed=seed) for seed in range(3)], uniform(3, 7)
    arrays = [np.stack(each) for each in zip(*((a.values, a.rows, a.columns) for a in graphs))]
    arrays[1][:, 3] = -5

    def multiply(values, rows, columns, x):
        return matmul(sparse(values, rows, columns, (9, 7)), x, semiring="min_plus")

    expected = [product(a, y, "min_plus") for a, y in zip(graphs, x)]
    mapped = jax.jit(jax.vmap(multiply))
    np.testing.assert_array_equal(mapped(*arrays, x), expected)
    np.testing.assert_array_equal(jax.export.export(mapped)(*arrays, x).call(*arrays, x), expected)

    def total(values, multiply):
        return jax.vmap(lambda y: multiply(values, y[:, None])[1:])(x).sum()

    a = graphs[0]
    found = jax.grad(total)(a.values, lambda v, y: matmul(a.with_values(v), y, semiring="log"))
    np.testing.assert_allclose(found, jax.grad(total)(a.values, by_edges(a, "log")), rtol=1e-4)


@slow
def test_other_libraries_matrices_and_other_structures():
    stored, x = np.float32([[0, 2, 0], [0, 0, 0], [3, 0, 4]]), uniform(3, 2)
    whole = np.where(stored, stored, INF)
    formats = "coo", "csr", "csc", "dia", "dok", "lil"
    theirs = [scipy.sparse.coo_array(stored).asformat(name) for name in formats]
    for a in *theirs, BCOO.fromdense(stored, nse=4), BCSR.fromdense(stored, nse=4):
        np.testing.assert_array_equal(
            matmul(a, x, semiring="min_plus"), (whole[..., None] + x).min(1)
        )
    np.testing.assert_allclose(matmul(scipy.sparse.bsr_array(stored), x), stored @ x, rtol=1e-6)
    band = contract.banded(uniform(2, 3), (0, 1))
    np.testing.assert_allclose(matmul(band, theirs[0]), band.todense(0) @ stored, rtol=1e-6)
    np.testing.assert_array_equal(matmul(theirs[0], theirs[1]), stored @ stored)
    assert "operand 1 made dense" in str(contract.plan("ij,jk->ik", theirs[0], theirs[1]))
    assert matmul(sparse([], [], [], (2, 3)), x, semiring="min_plus").tolist() == [[INF] * 2] * 2


@slow
def test_corrupt_indices_stay_inside_the_buffers():
    a, x, random = graph((900, 700), 50_000), uniform(700, 20), np.random.default_rng(0)
    for top in 1000, 60_000, 2**31:
        noise = lambda y, top=top: np.int32(random.integers(-top, top, y.shape))  # noqa: E731
        broken = contract.Sparse(a.values, jax.tree.map(noise, a.pattern))
        y, pullback = jax.vjp(lambda v, x, a=broken: matmul(a.with_values(v), x), a.values, x)
        assert [np.asarray(each).shape for each in pullback(y)] == [(50_000,), (700, 20)]
        assert np.asarray(matmul(broken, x[:, 0])).shape == (900,)
        found = contract.marginals("ik,ij,jk->", y, broken, x, semiring="plus_times")
        assert np.asarray(found[1]).shape == (50_000,)


def test_a_plan_counts_the_edges():
    n = 10**6
    a = sparse(np.float32([1, 2, 3]), [0, 5, 5], [1, 2, 3], (n, n))
    plan = contract.plan("ij,j->i", a, jax.ShapeDtypeStruct((n,), np.float32), semiring="max_plus")
    assert plan.operations == 6 and plan.steps[0].kernel == "sparse" and plan.peak_bytes < 8 * n
    assert pickle.loads(pickle.dumps(plan))(a, np.ones(n, np.float32))[5] == 4


def test_the_order_counts_the_edges():
    """For dense operands it would be cheapest to multiply the two matrices of either plan first."""
    a, x = graph((300, 300), 900), uniform(300, 1000)
    for given in ("ij,jk,kl->il", a, a, x), ("ik,ij,jk->", x, a, x):
        plan = contract.plan(*given, semiring="min_plus")
        assert plan.operations < 5_000_000 and "made dense" not in str(plan)


@pytest.mark.default_backend
@pytest.mark.parametrize("exponent", [3, *(pytest.param(n, marks=slow) for n in (0, 1, 70))])
def test_powers(exponent):
    a = graph((60, 60), 150)
    whole, expected = dense(a, "min_plus"), np.where(np.eye(60), 0, INF)
    for _ in range(exponent):
        expected = (expected[..., None] + whole).min(1)
    np.testing.assert_allclose(contract.power(a, exponent, semiring="min_plus"), expected, 1e-5)


@slow
def test_powers_of_other_kinds():
    twice = sparse(np.int8([100, 100, 1]), [0, 0, 1], [1, 1, 0], (2, 2))
    assert contract.power(twice, 3, semiring="max_plus")[0, 1] == 201
    soft = contract.power(twice, 2, semiring=semiring.tempered("max_plus", 2.0))
    np.testing.assert_allclose(soft[0, 0], 101 + 2 * np.log(2), 1e-6)
    assert contract.power(contract.banded([[1, 2, 3]], [1]), 2)[0].tolist() == [0, 0, 6]
    negative = contract.power(twice.with_values([1, 2, -1]), 1, semiring="max_times")
    np.testing.assert_array_equal(negative, [[0, 2], [np.nan, 0]])


def test_refusals():
    a, x = sparse([1.0], [0], [1], (10**6, 10**6)), np.zeros(10**6, np.float32)
    with pytest.raises(PlanError, match=r"the result takes.*has a dense result"):
        matmul(a, a)
    with pytest.raises(PlanError, match="one is made dense"):
        einsum("ij,ij->", a, a)
    with pytest.raises(TypeError, match="beside a sparse one must be dense"):
        contract.map_reduce("ij,ij->i", a, a, map=jnp.add, reduce=jnp.add, identity=0)
    with pytest.raises(ValueError, match="pads its blocks"):
        matmul(scipy.sparse.bsr_array(np.eye(2)), x[:2], semiring="min_plus")
