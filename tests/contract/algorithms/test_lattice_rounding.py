"""The rounding of `lattice` on long walks, against a reference in extended precision."""

import itertools
import math

import jax
import numpy as np
import pytest
import walks

import semiring
from contract import lattice

EPS = np.finfo(np.float32).eps
slow = pytest.mark.slow


def warps(cost):
    return {(1, 1): cost, (1, 0): cost, (0, 1): cost}


def scores_of(case):
    random = np.random.default_rng(0)
    if case == "equal":
        return np.full((6, 20_000), 0.1, np.float32)
    scores = random.normal(-30, 1, (6, 20_000) if case == "long" else (150, 200))
    if case == "masked":  # Every walk crosses the first mask, and may avoid the second.
        scores[20] = scores[40:50, 30:70] = -1e9
    return np.float32(scores)


def posteriors(scores):
    value, marginals = walks.warped("log", scores)
    shares = np.exp(marginals)
    shares[0, 0] = 0
    return value, shares


CASES = ["masked", pytest.param("long", marks=slow), pytest.param("equal", marks=slow)]


@pytest.mark.parametrize("case", CASES)
def test_the_best_walk_is_the_best_in_exact_arithmetic(case, kernels_or_plain):
    scores = scores_of(case)
    expected = walks.warped("max_plus", scores)[0]
    value, path = jax.device_get(lattice(warps(scores), semiring="max_plus", return_path=True))
    cells = path[path[:, 0] >= 0][1:]
    assert value == np.float32(expected)
    assert abs(math.fsum(scores[tuple(cells.T)]) - expected) < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_log_values_and_posteriors(case, kernels_or_plain):
    expected, shares = posteriors(scores := scores_of(case))
    value, gradient = jax.value_and_grad(lambda x: lattice(warps(x), semiring="log"))(scores)
    assert abs(float(value) - expected) <= EPS * abs(expected)
    assert abs(np.asarray(gradient) - shares).max() < 64 * EPS


@slow
def test_second_derivatives_and_expectations(kernels_or_plain):
    scores, step = np.longdouble(scores_of("long")), 1e-4
    change = np.random.default_rng(1).normal(5, 1, scores.shape).astype(np.float32)
    above, below = (posteriors(scores + np.longdouble(by) * change)[1] for by in (step, -step))
    expected, (total, shares) = (above - below) / (2 * step), posteriors(scores)
    gradient = jax.grad(lambda x: lattice(warps(x), semiring="log"))
    found = jax.jvp(gradient, (np.float32(scores),), (change,))[1]
    assert abs(np.asarray(found) - expected).max() < 1e-5 * abs(expected).max()
    pair = lattice(warps((np.float32(scores), change)), semiring=semiring.EXPECTATION)
    np.testing.assert_allclose(pair, np.float64([total, (shares * change).sum()]), rtol=2 * EPS)


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_sum_rounds_once(dtype, kernels_or_plain, x64):
    steps = np.full((1, 100_001), 0.1, dtype)
    for ring in "min_plus", "log", semiring.tempered("max_plus", 1e-3):
        assert lattice({(0, 1): steps}, semiring=ring) == dtype(math.fsum(steps[0, 1:]))


@slow
def test_the_gradient_in_a_scalar_on_a_long_grid(kernels_or_plain):
    def total(gap):
        moves = {(0, 1): gap, (0, 1, 0, 1): np.zeros((1, 50_001), np.float32)}
        return lattice(moves | {(0, 1, 1, 0): -30.0}, semiring="log")

    # A walk takes the gap at every step but the last, where it may leave for state 1.
    expected = 49_999 + 1 / (1 + np.exp(-0.5))
    assert np.isclose(jax.grad(total)(np.float32(0.5)), expected, rtol=2 * EPS, atol=0)


@slow
def test_tied_walks_share_the_gradient_at_any_temperature(kernels_or_plain):
    cost = np.random.default_rng(2).integers(1, 3, (4, 7)).astype(np.float32)
    every = [x for _, x in walks.all_walks(warps(cost), cost.shape)]
    least = min(walks.product("min_plus", x) for x in every)
    best = [x for x in every if walks.product("min_plus", x) == least]
    expected = np.zeros(cost.shape)
    for _, i, j in itertools.chain(*best):
        expected[i, j] += 1 / len(best)

    @jax.jit
    def run(t):
        def total(x, t):
            return lattice(warps(x), semiring=semiring.tempered("min_plus", t))

        return jax.value_and_grad(total, (0, 1))(cost, t)

    assert len(best) > 2
    for t in 1e-2, 1e-9, 1e-30:
        value, (shares, entropy) = run(t)
        assert np.isclose(value, least - t * np.log(len(best)), rtol=EPS, atol=0)
        assert np.isclose(-entropy, np.log(len(best)), rtol=1e-5)
        np.testing.assert_allclose(shares, expected, atol=1e-5)
    value, (marks, entropy) = run(0.0)
    assert value == least and entropy == 0
    assert (marks == jax.grad(lambda x: lattice(warps(x), semiring="min_plus"))(cost)).all()
    value, (marks, _) = run(-1.0)
    assert np.isnan(value) and not marks.any()


@slow
def test_second_derivatives_in_the_temperature_beside_masks():
    cost = np.random.default_rng(3).random((3, 4), np.float32)
    cost[1, 2], cost[2, 0] = np.inf, 1e30

    def total(x):
        return lattice(warps(cost + x[0]), semiring=semiring.tempered("min_plus", x[1]))

    def loop(x):
        return -x[1] * walks.by_loop("log", warps(-(np.float64(cost) + x[0]) / x[1]), cost.shape)

    at, steps = np.array([0.25, 0.5]), 1e-4 * np.eye(2)
    corners = [
        [[loop(at + s * a + t * b) * s * t for s in (1, -1) for t in (1, -1)] for a in steps]
        for b in steps
    ]
    for second in jax.jacfwd, jax.jacrev:
        found = jax.jit(second(jax.grad(total)))(np.float32(at))
        np.testing.assert_allclose(found, np.sum(corners, -1) / 4e-8, rtol=1e-4)


@slow
@pytest.mark.parametrize("name", ["max_plus", "log"])
def test_the_least_float_is_a_mask_and_a_total_that_overflows_is_zero(name):
    scores = np.zeros((2, 4, 4), np.float32)
    scores[0, 1, 1:] = scores[0, 2, 2:] = scores[1, 1:3] = np.finfo(np.float32).min
    values, pullback = jax.vjp(lambda x: lattice(warps(x), semiring=name), scores)
    masked = np.where(scores[0] < 0, -np.inf, 0)
    np.testing.assert_allclose(values, [walks.by_loop(name, warps(masked), (4, 4)), -np.inf], 1e-6)
    (gradient,) = pullback(np.ones(2, np.float32))
    assert not gradient[scores < 0].any() and not gradient[1].any() and gradient[0, 3, 3] == 1
