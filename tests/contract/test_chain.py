import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import contract
from contract import chain
from semiring import Semiring

INF = np.inf
OPERATORS = {
    "max_plus": (np.max, np.add),
    "min_plus": (np.min, np.add),
    "max_times": (np.max, np.multiply),
    "max_min": (np.max, np.minimum),
    "plus_times": (np.sum, np.multiply),
    "log": (logsumexp, np.add),
    "boolean": (np.any, np.logical_and),
    "xor_and": (np.logical_xor.reduce, np.logical_and),
}


def model(seed, time, size, moves=(), batch=()):
    random = np.random.default_rng(seed)
    shapes = (size,), (*moves, size, size), (*batch, time, size)
    return [random.standard_normal(shape).astype(np.float32) for shape in shapes]


def score(start, transition, steps, path, mul=np.add):
    path, time = np.asarray(path), np.arange(len(path))
    moves = np.broadcast_to(transition, (len(steps) - 1, *transition.shape[-2:]))
    factors = [start[path[:1]], steps[time, path], moves[time[:-1], path[:-1], path[1:]]]
    return mul.reduce(np.concatenate(factors).astype(float))


def sequences(steps):
    return list(itertools.product(range(steps.shape[1]), repeat=len(steps)))


def forward(start, transition, steps, add=logsumexp):
    state = start.astype(float) + steps[0]
    for t in range(1, len(steps)):
        matrix = transition if transition.ndim == 2 else transition[t - 1]
        state = add(state[:, None] + matrix, axis=0) + steps[t]
    return add(state)


def posteriors(start, transition, steps):
    gradients = [np.zeros(x.shape) for x in (start, transition, steps)]
    total = forward(start, transition, steps)
    for path in sequences(steps):
        weight = np.exp(score(start, transition, steps, path) - total)
        gradients[0][path[0]] += weight
        gradients[2][range(len(path)), path] += weight
        for t, move in enumerate(itertools.pairwise(path)):
            gradients[1][(t, *move)[-transition.ndim :]] += weight
    return gradients


@pytest.mark.parametrize("name", OPERATORS)
def test_against_all_sequences(name, lowering):
    add, mul = OPERATORS[name]
    arrays = model(0, 5, 3, moves=(4,))
    arrays = [x > -0.4 if mul is np.logical_and else np.abs(x) for x in arrays]
    expected = add([score(*arrays, path, mul) for path in sequences(arrays[2])])
    if name in ("plus_times", "log", "xor_and"):
        found = chain(*arrays, semiring=name)
    else:
        found, path = chain(*arrays, semiring=name, return_path=True)
        assert_allclose(score(*arrays, path, mul), expected, rtol=1e-6)
    assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "unit"),
    [
        (1, "kernels"),
        (2, "kernels"),
        (17, "kernels"),
        (64, "kernels"),
        (131, "kernels"),
        (45, "sse"),
        (83, "avx512"),
    ],
)
def test_sizes(size, unit):
    start, transition, steps = model(size, 30, size, batch=(5,))
    transition[np.random.default_rng(0).random((size, size)) < 0.2 * (size > 2)] = -INF
    with contract.backend(unit):
        totals = chain(start, transition, steps, semiring="log")
        bests, paths = chain(start, transition, steps, semiring="max_plus", return_path=True)
    for each, total, best, path in zip(steps, totals, bests, paths):
        assert_allclose(total, forward(start, transition, each), rtol=1e-6, atol=1e-6)
        expected = forward(start, transition, each, np.max)
        assert_allclose([best, score(start, transition, each, path)], expected, 1e-6, 1e-6)


def test_many_states_of_every_kind():
    """Ties, sticky, banded and lopsided matrices, where skipping rows could go wrong."""
    size, random = 150, np.random.default_rng(0)
    distance = np.arange(size) - np.arange(size)[:, None]
    noise = random.integers(-40, 0, (size, size))
    matrices = [noise, noise // 20, noise + 60 * (distance == 0), noise + 9 * noise[0]]
    matrices += [np.where((distance >= 0) & (distance < 3), noise, -INF), noise * 0]
    transition = np.float32(matrices)[:, None]
    start, steps = noise[1], random.integers(-30, 0, (6, 40, size))
    for name, sign in (("max_plus", 1), ("min_plus", -1)):
        found = chain(
            sign * start, sign * transition, sign * steps, semiring=name, return_path=True
        )
        for (matrix,), each, value, path in zip(transition, steps, *found):
            assert sign * value == forward(start, matrix, each, np.max)
            assert sign * value == score(start, matrix, each, path)


@pytest.mark.parametrize("name", ["max_plus", "max_times", "min_max"])
def test_skipping_states_keeps_every_bit(name):
    start, transition, steps = model(9, 20, 101, moves=(4, 1), batch=(4,))
    transition[1] += 1e4 * transition[0, 0, 0]
    transition[2, 0, 7, 9], steps[2, 3, 7], steps[3, :, ::2] = INF, -INF, -INF
    arrays = start, transition, steps
    arrays = [np.exp(np.clip(x, -INF, 2)) for x in arrays] if name == "max_times" else arrays
    found = chain(*arrays, semiring=name, return_path=True)
    with contract.backend("dense"):
        jax.tree.map(assert_array_equal, found, chain(*arrays, semiring=name, return_path=True))


@pytest.mark.parametrize("moves", [(), (4, 1), (4, 5)], ids=["shared", "own", "per step"])
def test_what_lies_past_a_length_changes_nothing(moves, lowering):
    start, transition, steps = model(1, 6, 3, moves, batch=(4,))
    lengths = [6, 3, 1, 0]
    for item, length in enumerate(lengths):
        steps[item, length:] = np.nan
        if moves and (moves[1] > 1 or length < 2):
            transition[item, max(length - 1, 0) :] = np.nan

    def total(*arrays):
        values = chain(*arrays, semiring="log", lengths=lengths)
        return values.sum(), values

    gradients, values = jax.grad(total, (0, 1, 2), has_aux=True)(start, transition, steps)
    bests, paths = chain(
        start, transition, steps, semiring="max_plus", lengths=lengths, return_path=True
    )
    expected = [np.zeros(x.shape) for x in gradients]
    for item, length in enumerate(lengths[:3]):
        at = {0: ..., 1: (item, 0), 5: (item, slice(length - 1))}[moves[1] if moves else 0]
        arrays = start, transition[at], steps[item, :length]
        assert_allclose(values[item], forward(*arrays), rtol=1e-6)
        assert_allclose(
            [bests[item], score(*arrays, paths[item, :length])], forward(*arrays, np.max), rtol=1e-6
        )
        for whole, where, part in zip(
            expected, (..., at, (item, slice(length))), posteriors(*arrays)
        ):
            whole[where] += part
    assert values[3] == bests[3] == 0
    assert_array_equal(paths == -1, np.arange(6) >= np.c_[lengths])
    for found, wanted in zip(gradients, expected):
        assert_allclose(found, wanted, atol=2e-6)


def test_log_is_right_at_any_range(lowering):
    start, transition, steps = model(2, 8, 3, batch=(6,))
    transition = np.stack([transition] * 6)[:, None]
    stay = np.where(np.eye(3), 0, -INF)
    transition[0], steps[0, :4, 0], steps[0, 4:, 1:] = stay, -100, -300  # the laggard wins
    steps[1] *= 1000
    transition[2] *= 200
    transition[3, 0, :, 1], steps[3, 3, 0] = -INF, -INF
    transition[4], steps[4, :, 1:], steps[4, 0] = stay, -INF, [-500, 0, 0]
    steps[5, 4] = -INF
    for (matrix,), each in zip(transition, steps):
        found, gradients = jax.value_and_grad(lambda *x: chain(*x, semiring="log"), (0, 1, 2))(
            start, matrix, each
        )
        assert_allclose(found, forward(start, matrix, each), rtol=1e-6)
        assert all(np.isfinite(x).all() for x in gradients)
        assert_allclose(gradients[2].sum(1), found > -INF, atol=1e-5)


@pytest.mark.parametrize("name", ["max_plus", "log"])
def test_nan_and_infinities(name, lowering):
    arrays = [np.stack([x] * 6) for x in model(3, 4, 3, moves=(1,))]
    start, transition, steps = arrays
    start[0, 2] = transition[1, 0, 2, 1] = steps[2, 1, 0] = np.nan
    steps[3, 2] = -INF
    steps[4, 1, 0], transition[4, 0, :, 0] = INF, -INF
    steps[5, 1, 0] = INF
    found = chain(*arrays, semiring=name)
    finite = np.where(steps[4] == INF, 0, steps[4])
    unhurt = forward(start[4], transition[4, 0], finite, OPERATORS[name][0])
    assert_allclose(found, [np.nan, np.nan, np.nan, -INF, unhurt, INF], rtol=1e-6)
    paths = chain(*arrays, semiring="max_plus", return_path=True)[1]
    assert (paths[:4] == -1).all() and (paths[4:] >= 0).all()


def test_integers_saturate():
    top = np.iinfo(np.int32).max
    found = chain(
        [0, top], [[top, 1], [top, top]], [[2, 0], [0, 3]], semiring="min_plus", return_path=True
    )
    assert (found[0], found[1].tolist()) == (6, [0, 1])
    assert chain([0], [[2**30]], np.zeros((4, 1), int), semiring="min_plus") == top


@pytest.mark.parametrize("name", ["max_plus", "max_times"])
def test_the_gradient_follows_the_path(name):
    start, transition, steps = map(np.abs, model(4, 7, 4))
    value, path = chain(start, transition, steps, semiring=name, return_path=True)
    found = jax.grad(lambda *x: chain(*x, semiring=name), (0, 1, 2))(start, transition, steps)
    counts = [np.eye(4)[path[0]], np.zeros((4, 4)), np.eye(4)[path]]
    np.add.at(counts[1], (path[:-1], path[1:]), 1)
    for gradient, count, x in zip(found, counts, (start, transition, steps)):
        assert_allclose(gradient, count if name == "max_plus" else count * value / x, rtol=1e-5)


@pytest.mark.parametrize("name", ["log", "plus_times"])
def test_second_derivatives(name, x64):
    arrays, directions = (list(map(np.float64, model(seed, 5, 3))) for seed in (5, 6))

    def value(t):
        return chain(*(x + t * d for x, d in zip(arrays, directions)), semiring=name)

    slope = jax.jit(jax.grad(value))
    assert_allclose(slope(0.0), (value(1e-6) - value(-1e-6)) / 2e-6, rtol=1e-6)
    assert_allclose(jax.jit(jax.grad(slope))(0.0), (slope(1e-6) - slope(-1e-6)) / 2e-6, rtol=1e-6)


def test_tuples_in_order(lowering):
    """Elements are maps x -> a x + b, which compose in order. They add as matrices do."""
    ring = Semiring(
        "maps",
        add=lambda x, y: tuple(a + b for a, b in zip(x, y)),
        mul=lambda x, y: (x[0] * y[0], x[0] * y[1] + x[1] * y[2], x[2] * y[2]),
        zero=(0, 0, 0),
        one=(1, 0, 1),
    )
    arrays = list(zip(*(model(seed, 3, 2) for seed in range(3))))
    start, transition, steps = (
        np.moveaxis([[a, b], [0 * a, c]], (0, 1), (-2, -1)) for a, b, c in arrays
    )
    expected = sum(
        start[i] @ steps[0, i] @ transition[i, j] @ steps[1, j] @ transition[j, k] @ steps[2, k]
        for i, j, k in np.ndindex(2, 2, 2)
    )
    assert_allclose(chain(*arrays, semiring=ring), expected[np.triu_indices(2)], rtol=1e-4)


def test_a_semiring_that_closes_over_a_traced_value():
    arrays = model(7, 5, 3)

    def value(beta):
        def add(a, b):
            return jnp.logaddexp(beta * a, beta * b) / beta

        return chain(*arrays, semiring=Semiring("soft", add=add, mul=jnp.add, zero=-INF, one=0))

    expected = [forward(*(beta * x for x in arrays)) / beta for beta in (1, 3)]
    assert_allclose(jax.vmap(value)(jnp.array([1.0, 3.0])), expected, rtol=1e-5)


def test_batches_broadcast_and_map():
    start, transition, steps = model(8, 4, 3, moves=(2, 1, 1), batch=(5,))
    expected = [[forward(start, matrix[0, 0], each) for each in steps] for matrix in transition]
    assert_allclose(chain(start, transition, steps, semiring="log"), expected, rtol=1e-5)
    mapped = jax.jit(jax.vmap(lambda x: chain(start, x, steps, semiring="log")))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_allclose(mapped(transition), expected, rtol=1e-5)
    assert_allclose(jax.export.export(mapped)(transition).call(transition), expected, rtol=1e-5)
    assert_allclose(chain(0, 0, np.zeros((3, 2)), semiring="log"), np.log(8))
    assert chain(1, np.zeros((0, 2, 2)), [[1, 2]], semiring="max_plus") == 3
    assert chain(0, 0, np.zeros((0, 2)), semiring="max_times") == 1
    assert chain(0, 0, np.zeros((0, 4, 2)), semiring="max_plus", return_path=True)[1].shape == (
        0,
        4,
    )


def test_a_shared_transition_is_not_copied_for_each_step():
    time, size = 500, 100
    gradient = jax.jit(jax.grad(lambda *x: chain(*x, semiring="log"), (0, 1, 2)))
    memory = gradient.lower(*model(0, time, size)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * 4 * time * size


def test_lambda_phage(data, answers, lowering):
    hmm, known = np.load(data / "hmm" / "lambda_phage.npz"), answers["hmm"]["lambda_phage"]
    exact = np.log(hmm["start"]), np.log(hmm["trans"]), np.log(hmm["emit"]).T[hmm["obs"]]
    arrays = [x.astype(np.float32) for x in exact]
    likelihood, gradient = jax.value_and_grad(lambda *x: chain(*x, semiring="log"), 2)(*arrays)
    best, path = chain(*arrays, semiring="max_plus", return_path=True)
    assert_allclose(likelihood, known["ln_likelihood"], rtol=1e-6)
    assert_allclose([best, score(*exact, path)], known["ln_viterbi"], rtol=1e-6)
    assert_allclose(np.sum(np.float64(gradient), 0), known["expected_state_counts"], rtol=1e-4)


def test_refusals():
    start, transition, steps = model(0, 5, 3, batch=(2,))
    with pytest.raises(ValueError, match=r"start has shape \(2,\)"):
        chain(start[:2], transition, steps, semiring="log")
    with pytest.raises(ValueError, match=r"\[B, 1, K, K\]"):
        chain(start, [transition] * 2, steps, semiring="log")
    with pytest.raises(ValueError, match="steps must have"):
        chain(start, transition, start, semiring="log")
    with pytest.raises(ValueError, match="lengths holds 6"):
        chain(start, transition, steps, semiring="log", lengths=[6, 1])
    with pytest.raises(TypeError, match="lengths must be integers"):
        chain(start, transition, steps, semiring="log", lengths=[2.0, 1.0])
    with pytest.raises(ValueError, match="batch axes do not broadcast"):
        chain(start, transition, steps, semiring="log", lengths=[1, 1, 1])
    with pytest.raises(ValueError, match="has no path"):
        chain(start, transition, steps, semiring="log", return_path=True)
