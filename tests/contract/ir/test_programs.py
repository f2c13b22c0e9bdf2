"""Programs as values, and their derivatives as programs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import contract
from semiring import Semiring

# name: the semiring, and its reduction and product in plain JAX
RINGS = {
    "max_plus": ("max_plus", jnp.max, jnp.add),
    "log": ("log", jax.nn.logsumexp, jnp.add),
    "max_times": ("max_times", jnp.max, jnp.multiply),
    "plus_times": ("plus_times", jnp.sum, jnp.multiply),
}


# Equal arithmetic shares a program, which prints its first name. So this is in no other test.
GROWTH = Semiring("growth", add=jnp.maximum, mul=lambda a, b: a + b + 2 * a * b, zero=-0.5, one=0)


def program_of(a, b, text="ij,jk"):
    jaxpr = jax.make_jaxpr(lambda a, b: contract.einsum(text, a, b, semiring=GROWTH))(a, b)
    while "program" not in (params := jaxpr.eqns[-1].params):
        jaxpr = params["jaxpr"]
    return params["program"]


def test_equal_programs_compare_equal_and_print_readably():
    a, b = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)
    first = program_of(a, b)
    second = program_of(a, b, "xy,yz")
    assert first is not second and first == second and hash(first) == hash(second)
    assert first != program_of(a, b[:, :2])
    assert repr(first).splitlines() == [
        "program(v0: float32[2, 3], v1: float32[3, 4]):",
        "  v2[i0, i2] = growth[float32](a=v0[i0, i1], b=v1[i1, i2]) over i1 < 3",
        "  return v2",
    ]


def product(matrices, ring):
    """The product of the matrices in turn, as one einsum."""
    count = len(matrices)
    arguments = itertools.chain(*((x, [i, i + 1]) for i, x in enumerate(matrices)))
    return contract.einsum(*arguments, [0, count], semiring=ring, optimize=False)


def by_broadcasting(matrices, reduce, mul):
    def step(total, x):
        return reduce(mul(total[:, :, None], x), axis=1), None

    return jax.lax.scan(step, matrices[0], jnp.stack(matrices[1:]))[0]


def matrices_for(name, count, n):
    values = np.random.default_rng(n).uniform(0.5, 1.5, (count, n, n))
    return list(values / n if name == "plus_times" else values)


def losses(name, n):
    (ring, *plain), weights = RINGS[name], np.random.default_rng(1).normal(size=(n, n))
    return (
        lambda xs: (product(xs, ring) ** 2 * weights).sum(),
        lambda xs: (by_broadcasting(xs, *plain) ** 2 * weights).sum(),
    )


# Small steps are run again by the gradient, and large ones pass it what they wrote.
@pytest.mark.parametrize(
    ("name", "count", "n"),
    [*((name, 40, 3) for name in RINGS), ("max_plus", 7, 60), ("log", 7, 60)],
)
@pytest.mark.slow
def test_a_long_program_has_its_gradient_in_one_call(x64, name, count, n):
    matrices, (ours, plain) = matrices_for(name, count, n), losses(name, n)
    compiled = jax.jit(jax.grad(ours)).lower(matrices).compile()
    if jax.default_backend() == "cpu":
        assert compiled.as_text().count('custom_call_target="semiring_') == 2
    np.testing.assert_allclose(compiled(matrices), jax.jit(jax.grad(plain))(matrices), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "n"),
    [("log", 3), ("max_times", 3), pytest.param("log", 40, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_second_derivatives_of_a_long_program(x64, name, n):
    matrices = matrices_for(name, 6, n)

    def derivatives(loss):
        def slope(xs):
            return jax.jvp(loss, (xs,), (matrices[::-1],))[1]

        def norm(xs):
            return sum((x**2).sum() for x in jax.grad(loss)(xs))

        forward = jax.jvp(jax.grad(loss), (matrices,), (matrices[::-1],))[1]
        return forward, jax.grad(slope)(matrices), jax.grad(norm)(matrices)

    ours, plain = (jax.jit(derivatives, static_argnums=0)(loss) for loss in losses(name, n))
    np.testing.assert_allclose(ours, plain, rtol=1e-8, atol=1e-9)


def test_a_long_program_has_a_gradient_in_what_its_operators_close_over(x64):
    matrices = matrices_for("max_plus", 8, 4)

    def ours(t):
        mul = lambda a, b: a + b * t  # noqa: E731
        ring = Semiring("scaled", add=jnp.maximum, mul=mul, zero=-np.inf, one=0)
        return product(matrices, ring).sum()

    def plain(t):
        # Inside a scan, JAX 0.12 gives this maximum a wrong gradient.
        total = matrices[0]
        for x in matrices[1:]:
            total = jnp.max(total[:, :, None] + x * t, axis=1)
        return total.sum()

    np.testing.assert_allclose(jax.jit(jax.grad(ours))(0.7), jax.grad(plain)(0.7))


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["max_plus", "log"])
def test_the_gradient_of_a_long_program_gathers_no_batch(name):
    ring, *plain = RINGS[name]
    random = np.random.default_rng(2)
    batch, *weights = (random.normal(size=(n, 5)).astype("f4") for n in [16] + [5] * 6)
    cut = jax.device_put(batch, NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x")))
    step = jax.jit(jax.grad(lambda ws, x: product([x, *ws], ring).sum(), (0, 1)))
    assert "all-gather" not in step.lower(weights, cut).compile().as_text()

    def expected(ws, x):
        return by_broadcasting([x, *ws], *plain).sum()

    for found, wanted in zip(step(weights, cut), jax.grad(expected, (0, 1))(weights, batch)):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
