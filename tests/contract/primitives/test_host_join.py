"""Eager derivatives of a network whose operands are joined, beside a dense reference."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import contract
import semiring
from contract.backends.target import current_target
from contract.primitives import concatenate, host_join

pytestmark = pytest.mark.cpu_only
SIZES = [2, 3, 1, 2, 9, 2]
SCOPES = [*itertools.permutations(range(6), 2), (4,), (0, 3, 5), (), (1,), (3, 4), (2,)]
TERMS = {
    "log": lambda tables: jax.nn.logsumexp(sum(tables), (1, 2, 3, 4, 5)),
    "max_plus": lambda tables: sum(tables).max((1, 2, 3, 4, 5)),
    "plus_times": lambda tables: jnp.stack(tables).prod(0).sum((1, 2, 3, 4, 5)),
}


def random(seed):
    rng = np.random.default_rng(seed)
    return [rng.uniform(0.5, 1.5, [SIZES[k] for k in scope]) for scope in SCOPES]


def ours(ring, **options):
    def function(tables):
        arguments = itertools.chain(*zip(tables, SCOPES))
        return contract.einsum(*arguments, [0], semiring=ring, **options)

    return function


def spread(tables):
    every = range(len(SIZES))
    return [
        jnp.einsum(table, scope, np.ones(SIZES), every, every)
        for table, scope in zip(tables, SCOPES)
    ]


def dense(ring):
    return lambda tables: TERMS[ring](spread(tables))


def assert_close(got, expected):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, rtol=1e-9, atol=1e-11 * max(1, np.abs(y).max()))


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def joins(monkeypatch):
    calls, real = [], host_join.join
    monkeypatch.setattr(host_join, "join", lambda *xs: calls.append(1) or real(*xs))
    return calls


def gradient(function, tables):
    return jax.grad(lambda xs: function(xs) @ np.float64([1, -3]))(tables)


@pytest.mark.parametrize(
    "ring", ["log", *(pytest.param(x, marks=pytest.mark.slow) for x in ("max_plus", "plus_times"))]
)
def test_the_gradient(ring, joins):
    expected = jax.jit(lambda xs: gradient(dense(ring), xs))(random(0))
    for tables in random(0), list(map(jnp.asarray, random(0))):
        assert_close(gradient(ours(ring), tables), expected)
        assert joins
        joins.clear()


@pytest.mark.slow
def test_float64_tables_are_narrowed_where_x64_is_off(joins):
    expected = jax.jit(lambda xs: gradient(dense("log"), xs))(random(0))
    with jax.enable_x64(False):
        got = gradient(ours("log"), random(0))
    assert joins and {x.dtype.name for x in got} == {"float32"}
    for x, y in zip(got, expected):
        np.testing.assert_allclose(x, y, atol=1e-4)


def transformed(function, tables):
    """Derivatives, and transformations of the linear functions that they return."""
    tangents, weights = random(2), np.float64([2, -1])
    forward, backward = jax.linearize(function, tables)[1], jax.vjp(function, tables)[1]
    batch = jax.tree.map(lambda *xs: np.stack(xs), tangents, random(3))
    return [
        jax.jvp(function, [tables], [tangents]),
        jax.vmap(lambda each: jax.jvp(function, [tables], [each])[1])(batch),
        jax.jacrev(function)(tables),
        jax.jit(forward)(tangents),
        jax.linear_transpose(backward, weights)((tangents,)),
        jax.linear_transpose(jax.vmap(forward), batch)(np.float64([[1, 2], [3, 5]])),
        jax.grad(lambda w: sum((x**2).sum() for x in backward(w)[0]))(weights),
        jax.jvp(lambda xs: gradient(function, xs), [tables], [tangents]),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("ring", TERMS)
def test_other_derivatives(ring):
    expected = jax.jit(lambda xs: transformed(dense(ring), xs))(random(1))
    assert_close(transformed(ours(ring), random(1)), expected)


@pytest.mark.slow
def test_evidence_and_a_temperature():
    def given(tables):
        return jax.nn.logsumexp(sum(spread(tables))[:, 2], (1, 2, 3, 4))

    def soft(tables, t):
        return ours(semiring.tempered("max_plus", t))(tables).sum()

    def expected(tables, t):
        return t * dense("log")([x / t for x in tables]).sum()

    tables = random(4)
    assert_close(gradient(ours("log", given={1: 2}), tables), gradient(jax.jit(given), tables))
    for wrt in 0, 1, (0, 1):
        got = jax.grad(soft, wrt)(tables, 0.5)
        assert_close(got, jax.jit(jax.grad(expected, wrt))(tables, 0.5))


def test_operands_are_not_joined_if_a_derivative_follows_only_some():
    found = []

    def note(arrays):
        found.append(host_join.are_joinable(arrays, current_target()))
        return arrays[0].sum()

    first, *others = tables = random(5)
    jax.grad(note)(tables)
    jax.grad(lambda x: note([x, *others]))(first)
    jax.grad(lambda xs: jax.jvp(lambda x: note([x, *xs]), [first], [first])[1])(others)
    assert found == [True, False, False]


@pytest.mark.slow
def test_parts_that_nothing_reads_have_a_zero_gradient():
    def some(flat):
        parts = concatenate.split(flat, [(2, 2)] * 30, current_target())
        return parts[3].sum() + 2 * parts[29][1, 0]

    expected = np.zeros(120)
    expected[12:16], expected[118] = 1, 2
    np.testing.assert_array_equal(jax.grad(some)(jnp.ones(120)), expected)
