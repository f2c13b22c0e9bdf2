"""Tiny steps and eager calls as users get them: plain XLA in loops, and dispatch by `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax

import contract
import shard
from semiring import Semiring, register, registry

pytestmark = pytest.mark.default_backend
INF = np.inf


@pytest.mark.parametrize(
    ("name", "dtype"), [("max_plus", "float32"), ("min_plus", "int32"), ("log", "float32")]
)
@pytest.mark.parametrize(("states", "is_tiny"), [(3, True), (16, True), (70, False)])
def test_a_loop_of_tiny_steps_calls_no_kernel(name, dtype, states, is_tiny):
    steps = reference.operand(np.random.default_rng(0), name, (3, states, states), dtype, 0.02)

    def step(state, matrix):
        return contract.matmul(state, matrix, semiring=name), None

    loop = jax.jit(lambda xs: lax.scan(step, xs[0, 0], xs[1:])[0])
    assert ("custom_call" not in loop.lower(steps).as_text()) == is_tiny
    expected = reference.einsum(name, "i,ij,jk->k", steps[0, 0], *steps[1:], dtype=dtype)
    np.testing.assert_allclose(loop(steps), expected, rtol=1e-6, atol=1e-6)


def test_a_plan_says_that_it_is_tiny_unless_it_is_long():
    def kernels(count):
        labelled = [x for i in range(count) for x in (np.ones((2, 2)), [i, i + 1])]
        return {(s.kernel, s.reason) for s in contract.plan(*labelled, semiring="log").steps}

    assert kernels(3) == {("plain XLA", "so few terms take less time than the call of a kernel")}
    assert all("thin" in kernel and reason is None for kernel, reason in kernels(9))


@pytest.mark.parametrize(("name", "depth"), [("max_plus", 4), ("log", 1), ("boolean", 9)])
def test_shallow_products_are_left_to_xla(name, depth):
    random = np.random.default_rng(3)
    a, b = (reference.operand(random, name, (50, depth)) for _ in range(2))
    plan = contract.plan("ij,kj", a, b, semiring=name)
    assert plan.steps[0].reason == "XLA fuses short sums"
    result = plan(a, b)
    np.testing.assert_array_equal(result, reference.einsum(name, "ij,kj->ik", a, b))


def test_a_tiny_product_meets_the_least_limit_on_memory():
    plan = contract.plan("ij,jk", np.ones((8, 8)), np.ones((8, 8)), semiring="log", max_bytes=1)
    assert plan.peak_bytes == 0 and not plan.tile


@pytest.mark.parametrize("name", ["max_plus", "max_times", "log"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 2), (2, 2, 2), (9, 9, 9), (1, 32, 33)])
def test_every_pair_of_special_values(name, shape):
    """XLA may start a reduction from its first term, and drops one of a single term."""
    rows, depth, columns = shape
    product = jax.jit(lambda a, b: contract.matmul(a, b, semiring=name))
    specials = (-INF, 0, INF, np.nan)
    for x, y, k in ((x, y, k) for x in specials for y in specials for k in {0, depth - 1}):
        a, b = np.ones((rows, depth), np.float32), np.ones((depth, columns), np.float32)
        a[0, k], b[k, 0] = x, y
        expected = reference.einsum(name, "ij,jk->ik", a, b)
        np.testing.assert_allclose(product(a, b), expected, rtol=1e-6, err_msg=f"{x}, {y}, {k}")


@pytest.mark.parametrize("name", ["max_plus", "min_plus", "max_times", "max_min"])
@pytest.mark.parametrize("shape", [(33, 124), (63, 65)])
def test_a_vector_times_a_matrix_of_up_to_4095_entries(name, shape):
    """XLA's own maximum takes it, and would drop NaN from one entry more."""
    random, (depth, columns) = np.random.default_rng(4), shape
    vector, matrix = np.ones(depth, np.float32), np.ones(shape, np.float32)
    plan = contract.plan("i,ij->j", vector, matrix, semiring=name)
    assert plan.steps[0].kernel == "plain XLA"
    for special in (-INF, 0, INF, np.nan):
        vector, matrix = random.random(depth, np.float32), random.random(shape, np.float32)
        matrix[random.integers(depth, size=columns), range(columns)] = random.choice(
            [-INF, 0, INF, np.nan], columns
        )
        vector[-1] = special
        expected = reference.einsum(name, "i,ij->j", vector, matrix)
        np.testing.assert_allclose(plan(vector, matrix), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("equation", "written"),
    [
        ("ij,j->i", lambda a, v: jax.nn.logsumexp(a + v, 1)),
        ("ji,j->i", lambda a, v: jax.nn.logsumexp(a + v[:, None], 0)),
        ("ij,i->", lambda a, v: jax.nn.logsumexp(a + v[:, None])),
    ],
)
def test_thin_log_derivatives_to_second_order(x64, equation, written):
    a, v = (np.random.default_rng(1).normal(size=shape) for shape in ((70, 70), 70))

    def derivatives(f):
        gradient = jax.grad(lambda a, v: jnp.sin(f(a, v)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(lambda *xs: jax.jvp(gradient, xs, (a.T, -v)))(a, v))

    ours = derivatives(lambda a, v: contract.einsum(equation, a, v, semiring="log"))
    for result, expected in zip(ours, derivatives(written), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-12)


def test_thin_log_gradients_at_the_extremes():
    a = jnp.array([[-INF, -INF, -INF], [-1e9, -1e9, INF], [0, -500, 0]])
    v = jnp.array([0, 0, -INF])
    value, pullback = jax.vjp(lambda a, v: contract.matmul(a, v, semiring="log"), a, v)
    np.testing.assert_array_equal(value, [-INF, -1e9, 0])
    da, dv = pullback(jnp.ones(3))
    np.testing.assert_array_equal(da, [[0, 0, 0], [0.5, 0.5, 0], [1, 0, 0]])
    np.testing.assert_array_equal(dv, [1.5, 0.5, 0])


def test_tiny_blocks_shard():
    a, b = (reference.operand(np.random.default_rng(i), "min_plus", (9, 9)) for i in (0, 1))
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu")[:4])
    cuts = {"i": "x", "j": "y"}
    result = shard.einsum("ij,jk->ik", a, b, semiring="min_plus", mesh=mesh, partition=cuts)
    np.testing.assert_array_equal(result, reference.einsum("min_plus", "ij,jk->ik", a, b))


def interfaces(a, b, name):
    yield lambda a, b: contract.einsum("ij,jk->ik", a, b, semiring=name)
    yield lambda a, b: contract.matmul(a, b, semiring=name)
    yield contract.plan("ij,jk->ik", a, b, semiring=name)


def test_an_eager_call_follows_its_operands():
    a = np.arange(6).reshape(2, 3)
    expected = reference.einsum("min_plus", "ij,jk->ik", a, a.T)
    for call in interfaces(a, a.T, "min_plus"):
        for convert, dtype in (
            (jnp.asarray, "int32"),
            (np.float32, "float32"),
            (np.float64, "float32"),
            (lambda x: x.astype(">i2"), "int16"),
            (np.ndarray.tolist, "int32"),
        ):
            result = call(convert(a), convert(a.T))
            assert result.dtype == dtype and np.array_equal(result, expected)
        with jax.enable_x64():
            assert call(a, a.T).dtype == "int64"
        with pytest.raises(ValueError, match=r'einsum ".*operand 1 .*jax_enable_x64'):
            call(a, a.T << 40)
        with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
            call(jnp.asarray(a), jnp.asarray(a))


def test_an_eager_boolean_call_sees_the_least_float():
    a = np.full((1, 1), 1e-45, np.float32)
    assert all(call(a, a).item() for call in interfaces(a, a, "boolean"))


def test_an_eager_call_sees_a_name_that_was_registered_again(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    a = jnp.array([1.0, 2.0])
    for add, zero, expected in (jnp.maximum, -INF, 4), (jnp.minimum, INF, 2):
        register(Semiring("tiny test", add=add, mul=jnp.add, zero=zero, one=0))
        assert contract.matmul(a, a, semiring="tiny test") == expected


@pytest.fixture(params=["auto", "plain"])
def unforced(request):
    with contract.backend(request.param):
        yield


def test_winners_are_found_among_operands_that_xla_recomputes(unforced):
    """Fused into a step, `a / 3` is a multiply that LLVM may or may not join to the step's add."""
    a, b = np.random.default_rng(0).normal(size=(2, 3, 30)).astype(np.float32)
    decode = jax.jit(lambda a, b: contract.decode("id,jd", a / 3, b / 3, semiring="max_plus"))
    np.testing.assert_array_equal(decode(a, b)[1]["d"], (a[:, None] + b).argmax(-1))

    def score(x, y):
        return x * y + x * x

    def best(b):
        options = {"map": score, "reduce": jnp.maximum, "identity": -INF}
        return contract.map_reduce("id,jd->ij", a, b, **options).sum()

    expected = jax.grad(lambda b: score(a[:, None], b).max(-1).sum())(b)
    np.testing.assert_allclose(jax.grad(best)(b), expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(4, 8, 1), (3, 30, 3), (5, 70, 4), (20, 20, 20)])
def test_huge_log_operands_that_xla_recomputes_keep_their_weights(unforced, shape):
    rows, depth, columns = shape
    a = np.float32(-1e10 * (1 + np.arange(rows)[:, None] / 7) + np.zeros(depth))

    def mean(a):
        return contract.matmul(a / 0.3, jnp.zeros((depth, columns)), semiring="log").mean()

    value, gradient = jax.jit(jax.value_and_grad(mean))(a)
    np.testing.assert_allclose(value, a.mean() / 0.3, rtol=1e-6)
    np.testing.assert_allclose(gradient, np.full(a.shape, 1 / 0.3 / a.size), rtol=1e-5)


@pytest.mark.parametrize("depth", [6, 100])
def test_a_huge_mapped_logsumexp_has_the_gradient_of_its_maximum(depth):
    x, y = 2e5 * np.random.default_rng(5).normal(size=(2, 5, depth)).astype(np.float32)

    def score(x, y):
        return x * y + 0.3 * x * x

    def total(x):
        options = {"map": score, "reduce": jnp.logaddexp, "identity": -INF}
        return contract.map_reduce("id,jd->ij", x, y, **options).sum()

    expected = jax.grad(lambda x: score(x[:, None], y).max(-1).sum())(x)
    np.testing.assert_allclose(jax.grad(total)(x), expected, rtol=1e-4)
