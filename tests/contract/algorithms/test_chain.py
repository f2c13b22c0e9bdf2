import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import contract
from contract import chain
from semiring import Semiring

pytestmark = pytest.mark.also_default_backend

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
    start, transition, steps = model(9, 20, 131, moves=(4, 1), batch=(4,))
    transition[1] += 1e4 * transition[0, 0, 0]
    transition[2, 0, 7, 9], steps[2, 3, 7], steps[3, :, ::2] = INF, -INF, -INF
    arrays = start, transition, steps
    arrays = [np.exp(np.clip(x, -INF, 2)) for x in arrays] if name == "max_times" else arrays
    found = chain(*arrays, semiring=name, return_path=True)
    with contract.backend("dense"):
        jax.tree.map(assert_array_equal, found, chain(*arrays, semiring=name, return_path=True))


@pytest.mark.parametrize("size", [3, 23, 75])
def test_a_long_path_takes_the_first_of_the_best_predecessors(size):
    """Paths merge soon, late or never, so the guesses that stretches start from must be mended."""
    random, time = np.random.default_rng(size), 301
    noise, same = random.integers(-4, 0, (size, size)), np.eye(size, dtype=bool)
    cycle, unreached = np.roll(same, 1, 1), np.arange(size) == 0
    matrices = [noise, noise + 30 * same, *(np.where(x, noise, -INF) for x in (cycle, ~unreached))]
    transition, start = np.float32(matrices * 2)[:, None], np.float32(noise[0])
    steps = random.integers(-4, 0, (8, time, size)).astype(np.float32)
    lengths = np.array([time] * 4 + [127, 128, 129, 130])
    _, paths = chain(
        start, transition, steps, semiring="max_plus", lengths=lengths, return_path=True
    )
    for (matrix,), each, length, path in zip(transition, steps, lengths, np.asarray(paths)):
        states = [start + each[0]]
        for step in each[1:length]:
            states.append((states[-1][:, None] + matrix).max(0) + step)
        expected = [states.pop().argmax()]
        while states:
            expected.append((states.pop() + matrix[:, expected[-1]]).argmax())
        assert path.tolist() == expected[::-1] + [-1] * (time - length)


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


@pytest.mark.parametrize("name", ["log", "plus_times", "max_times"])
@pytest.mark.slow
def test_second_derivatives(name, x64):
    arrays, directions = (list(map(np.float64, model(seed, 5, 3))) for seed in (5, 6))
    arrays = list(map(np.abs, arrays)) if name == "max_times" else arrays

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


@pytest.mark.slow
def test_lambda_phage(data, answers, lowering):
    hmm, known = np.load(data / "hmm" / "lambda_phage.npz"), answers["hmm"]["lambda_phage"]
    exact = np.log(hmm["start"]), np.log(hmm["trans"]), np.log(hmm["emit"]).T[hmm["obs"]]
    arrays = [x.astype(np.float32) for x in exact]
    likelihood, gradient = jax.value_and_grad(lambda *x: chain(*x, semiring="log"), 2)(*arrays)
    best, path = chain(*arrays, semiring="max_plus", return_path=True)
    assert_allclose(likelihood, known["ln_likelihood"], rtol=1e-6)
    assert_allclose([best, score(*exact, path)], known["ln_viterbi"], rtol=1e-6)
    assert_allclose(np.sum(np.float64(gradient), 0), known["expected_state_counts"], rtol=1e-4)


def hmm(seed, time, size):
    random = np.random.default_rng(seed)
    start, *transition = random.dirichlet(np.ones(size), size + 1)
    steps = random.dirichlet(np.ones(20), size).T[random.integers(0, 20, time)]
    return [np.float32(x) for x in (start, transition, steps)]


def logs(arrays):
    with np.errstate(divide="ignore"):
        return [np.log(np.float64(x)) for x in arrays]


def hard_products():
    """Chains of 8 steps whose totals are ordinary numbers, though some partial products are not."""
    start, transition, steps = hmm(1, 8, 3)
    swing = np.float32([1e-30] * 4 + [1e30] * 4)[:, None]
    lagging = np.ones((8, 3), np.float32)
    lagging[:4, 0], lagging[4:, 0], lagging[7, 1:] = 1e-25, 1e25, 0
    yield start, transition, steps * swing
    yield start, transition, steps / swing
    yield start, transition * np.float32(1e-30), steps * np.float32(1e26)
    yield start * np.float32(1e-30), transition, steps * swing ** np.float32(-0.5 + np.eye(8, 1))
    yield start * np.float32(1e30), transition, steps / swing / np.float32(1e4)
    yield start, np.eye(3, dtype=np.float32), lagging  # only the state that fell behind survives
    yield start, np.triu(transition), lagging


@pytest.mark.parametrize(("time", "size"), [(60, 3), (3000, 3), (300, 150)])
def test_max_times_gives_the_path_at_any_length(time, size, lowering):
    start, transition, steps = hmm(0, time, size)
    best = forward(*logs([start, transition, steps]), np.max)
    for factor, total in (1, 0), (2.0**40, INF):
        value, path = chain(
            start, transition, steps * factor, semiring="max_times", return_path=True
        )
        assert value == total and (path >= 0).all()
        assert_allclose(score(*logs([start, transition, steps]), path), best, rtol=1e-8)


@pytest.mark.parametrize("name", ["max_times", "plus_times"])
def test_partial_products_may_leave_the_range(name, lowering):
    for arrays in hard_products():
        arrays = [np.float32(x) for x in arrays]
        exact = logs(arrays)
        if name == "max_times":
            found, path = chain(*arrays, semiring=name, return_path=True)
            total = forward(*exact, np.max)
            assert_allclose(score(*exact, path), total, atol=1e-5)
            counts = [np.eye(3)[path[0]], np.zeros((3, 3)), np.eye(3)[path]]
            np.add.at(counts[1], (path[:-1], path[1:]), 1)
        else:
            found, total = chain(*arrays, semiring=name), forward(*exact)
        with np.errstate(over="ignore"):
            assert_allclose(found, np.float32(np.exp(total)), rtol=1e-5)
        gradients = jax.grad(lambda *x: chain(*x, semiring=name), (0, 1, 2))(*arrays)
        for i, (x, gradient) in enumerate(zip(arrays, gradients)):
            if name == "max_times":
                expected = counts[i] * np.exp(total) / np.where(x > 0, x, 1)
            else:
                expected = product_gradients(*arrays)[i]
            with np.errstate(over="ignore"):
                assert_allclose(gradient, np.float32(expected), rtol=1e-5, atol=1e-37)


def product_gradients(start, transition, steps):
    start, transition, steps = (
        x.astype(np.result_type(x, 1.0, float)) for x in (start, transition, steps)
    )
    before, after = [start], [np.ones(len(start))]
    for step, mirrored in zip(steps[:-1], steps[::-1]):
        before.append((before[-1] * step) @ transition)
        after.insert(0, transition @ (mirrored * after[0]))
    before, after = np.array(before), np.array(after)
    return steps[0] * after[0], (before * steps)[:-1].T @ (steps * after)[1:], before * after


def test_a_transitions_gradient_keeps_states_that_are_far_behind():
    """Up to a gap of about 2**100 it is one scaled matrix product, and beyond that it is not."""
    gradient = jax.jit(jax.grad(lambda *x: chain(*x, semiring="plus_times"), 1))
    start, transition, steps = (np.abs(x) + 0.5 for x in model(2, 6, 3))
    for gap in range(0, 125, 4):
        apart = np.float32(steps * np.exp2([gap / 2, 0, -gap / 2]) ** (np.arange(6) == 2)[:, None])
        apart[3] *= np.float32(np.exp2([-gap / 2, 0, -gap]))
        expected = product_gradients(start, transition, apart)[1]
        assert_allclose(gradient(start, transition, apart), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["max_times", "plus_times"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_any_range_in_a_batch(name, dtype, lowering, x64):
    """Each state's own factors cancel over time, so every state is far behind at some time."""
    random, shape = np.random.default_rng(0), (200, 6, 5)
    reach = random.uniform(0, 0.6 * np.finfo(dtype).maxexp, (200, 1, 1))
    steps = np.exp2(reach * random.uniform(-1, 1, shape))
    steps = dtype(np.concatenate([steps, 1 / steps], 1) * (random.random((200, 12, 5)) > 0.03))
    kept = np.eye(5) + (random.random((200, 11, 5, 5)) < 0.1 * random.random((200, 1, 1, 1)))
    transition, lengths = dtype(kept * random.random(kept.shape)), random.integers(10, 13, 200)
    for item, length in enumerate(lengths):  # one at a time, since a hard one makes all start again
        arrays = np.ones(5, dtype), transition[item], steps[item]
        exact = logs([arrays[0], arrays[1][: length - 1], arrays[2][:length]])
        total = forward(*exact, OPERATORS["log" if name == "plus_times" else "max_plus"][0])
        found = chain(*arrays, semiring=name, lengths=length, return_path=name == "max_times")
        if name == "max_times":
            found, path = found[0], np.asarray(found[1])[:length]
            assert (path == -1).all() if total == -INF else score(*exact, path) > total - 1e-5
        with np.errstate(over="ignore"):
            assert_allclose(found, dtype(np.exp(total)), rtol=1e-5, atol=np.finfo(dtype).tiny)


@pytest.mark.slow
def test_plus_times_with_signs_lengths_and_complex_numbers(lowering):
    start, transition, steps = model(1, 8, 3, batch=(2,))
    steps *= np.float32([1e-20] * 3 + [1e20] * 3 + [1, 1])[:, None]
    steps[1, 6:], lengths = np.nan, [8, 6]
    for matrix in transition, transition + 1j * transition.T:
        values, pull = jax.vjp(
            lambda x: chain(start, x, steps, semiring="plus_times", lengths=lengths), matrix
        )
        exact = [product_gradients(start, matrix, x[:n]) for x, n in zip(steps, lengths)]
        assert_allclose(values, [start @ each[0] for each in exact], rtol=1e-4)
        assert_allclose(pull(jnp.ones_like(values))[0], exact[0][1] + exact[1][1], rtol=1e-4)


def test_products_of_nan_and_infinities(lowering):
    start, transition, steps = (np.stack([x] * 5) for x in hmm(2, 4, 3))
    steps[0, 1, 1], steps[1, 1, 1], steps[2:4, 1, 0], steps[4, 2] = np.nan, -1, INF, 0
    transition[3, :, 0] = 0
    arrays = start, transition[:, None], steps
    values, paths = chain(*arrays, semiring="max_times", return_path=True)
    unhurt = forward(*logs([start[3], transition[3], np.minimum(steps[3], 1)]), np.max)
    assert_allclose(values, [np.nan, np.nan, INF, np.exp(unhurt), 0], rtol=1e-6)
    assert (paths[np.array([0, 1, 4])] == -1).all() and paths[2, 1] == 0 and paths[3, 1] > 0
    values = np.asarray(chain(*arrays, semiring="plus_times"))
    assert_array_equal(values[[0, 2, 3, 4]], [np.nan, INF, np.nan, 0])


@pytest.mark.parametrize(
    ("name", "dtype", "result"),
    [
        ("min_plus", np.int16, np.int32),
        ("max_plus", np.int8, np.int32),
        ("min_plus", np.uint8, np.uint32),
    ],
)
def test_narrow_integers_widen(name, dtype, result, lowering):
    arrays = np.zeros(2, dtype), np.zeros((2, 2), dtype), np.tile(dtype([20, 25]), (2000, 1))
    value, path = chain(*arrays, semiring=name, return_path=True)
    state = int(name == "max_plus")
    assert value.dtype == result and value == 2000 * (20, 25)[state] and (path == state).all()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("min_plus", np.int32),
        ("max_plus", np.int32),
        ("min_plus", np.uint32),
        ("max_plus", np.int64),
    ],
)
def test_integers_are_exact_beyond_their_range(name, dtype, lowering, x64):
    random, info, best = np.random.default_rng(0), np.iinfo(dtype), OPERATORS[name][0]
    zero = info.max if name == "min_plus" else info.min
    for trial in range(24):
        top = info.max >> trial % 6
        low = -top if info.min and trial % 4 else 0
        start, transition, steps = (
            random.integers(low, top, shape, dtype) for shape in (3, (3, 3), (30, 3))
        )
        transition[random.random((3, 3)) < 0.6 * (1 - np.eye(3))] = zero
        if low and trial % 2:  # the costs cancel in the end
            transition[np.diag_indices(3)], steps[15:] = 0, -steps[:15]
        value, path = chain(start, transition, steps, semiring=name, return_path=True)
        start, steps = start.astype(object), steps.astype(object)
        moves = np.where(transition == zero, int(zero) << 20, transition.astype(object))
        state, path = start + steps[0], np.asarray(path)
        for step in steps[1:]:
            state = best(state[:, None] + moves, axis=0) + step
        along = start[path[0]] + steps[range(30), path].sum() + moves[path[:-1], path[1:]].sum()
        assert (path >= 0).all() and along == best(state)
        assert int(value) == min(max(along, info.min), info.max)


@pytest.mark.parametrize("moves", [1, 2], ids=["shared", "per step"])
def test_many_states_keep_their_small_terms(moves, lowering):
    size = 2500
    start = np.float32([0] + [-17] * (size - 1))
    only_first = np.where(start == 0, 0, -INF)
    transition = np.zeros((moves, size, size), np.float32)
    expected = np.log1p((size - 1) * np.exp(-17.0))
    for steps, length in ([0 * start, only_first, only_first], 3), ([0 * start] * 3, 1):
        found = chain(start, transition, np.float32(steps), semiring="log", lengths=length)
        assert abs(found - expected) <= 64 * np.finfo(np.float32).eps


def test_state_counts_share_kernels():
    def target(size):
        call = jax.jit(lambda *x: chain(*x, semiring="log"))
        return re.findall(r"semiring_[0-9a-f]{32}", call.lower(*model(0, 3, size)).as_text())

    assert target(49) == target(50) != [] and target(700) == target(901)


@pytest.mark.parametrize("name", ["log", "max_plus", "max_times", "plus_times", "max_min"])
@pytest.mark.slow
def test_gradients_under_strict_rules(name, lowering):
    arrays = [jnp.abs(x) for x in model(0, 4, 3, batch=(2,))]
    lengths = jnp.array([4, 2])
    gradient = jax.grad(lambda *x: chain(*x, semiring=name, lengths=lengths).sum(), (0, 1, 2))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = gradient(*arrays)
    jax.tree.map(assert_allclose, found, gradient(*arrays))


def test_lengths_under_a_transfer_guard():
    arrays = list(map(jnp.asarray, model(0, 4, 3, batch=(2,))))
    expected = chain(*arrays, semiring="log", lengths=[4, 2])
    for lengths in jnp.array([4, 2]), [4, 2]:
        with jax.transfer_guard("disallow"):
            found = chain(*arrays, semiring="log", lengths=lengths)
        assert_array_equal(found, expected)


def test_sequences_end_to_end_are_refused():
    start, transition, steps = model(0, 5, 3)

    def values(steps, lengths):
        return chain(start, transition, steps, semiring="log", lengths=lengths)

    for call in values, jax.jit(values):
        with pytest.raises(ValueError, match=r"hmmlearn.*\[B, T, K\].*steps\[None\]"):
            call(steps, [2, 3])
    for given, lengths in (steps[None], [2, 3]), (steps, [2, 4]), (steps, [5]):
        expected = [forward(start, transition, steps[:length]) for length in lengths]
        assert_allclose(values(given, lengths), expected, rtol=1e-5)


def test_a_transition_with_two_readings_is_refused():
    start, transition, steps = model(0, 4, 2, moves=(3,), batch=(3,))
    with pytest.raises(ValueError, match=r"\(3, 1, 2, 2\).*\(1, 3, 2, 2\)"):
        chain(start, transition, steps, semiring="log")
    for given, batch, matrices in (
        (transition[:, None], steps, transition),
        (transition[None], steps, [transition] * 3),
        (transition, steps[:2], [transition] * 2),
    ):
        expected = [forward(start, *pair) for pair in zip(matrices, batch)]
        assert_allclose(chain(start, given, batch, semiring="log"), expected, rtol=1e-5)


def test_what_cannot_fit_is_refused_at_once():
    def zeros(*shape):
        return np.broadcast_to(0.0, shape)

    def struct(*shape):
        return jax.ShapeDtypeStruct(shape, np.float32)

    def viterbi(start, steps):
        return chain(start, 0, steps, semiring="max_plus", return_path=True)

    for start, steps in (0, zeros(2, 10**7)), (0, zeros(10**7, 10**6, 2)):
        with pytest.raises(contract.PlanError, match=r"chain.*it needs"):
            viterbi(start, steps)
    with pytest.raises(contract.PlanError, match="it needs"):
        jax.eval_shape(viterbi, struct(10**7, 1, 2), struct(10**3, 10**3, 2))
    with pytest.raises(contract.PlanError, match="it needs"):
        jax.eval_shape(jax.vmap(viterbi, (0, None)), struct(10**7, 2), struct(10**6, 2))
    with pytest.raises(contract.PlanError, match="operations"):
        chain(zeros(10**4, 2000), 0, zeros(10**4, 2000), semiring="log")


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
