"""The k best terms and uniform draws among the optimal ones, against the table of all terms."""

import json
from functools import partial

import jax
import numpy as np
import pytest
import reference
from enumeration import network

import contract
from semiring import counting, top_k

slow = partial(pytest.param, marks=pytest.mark.slow)
INF, KEY = np.inf, jax.random.key(0)


@pytest.fixture(params=[slow(False), True], ids=["arrays", "tuples"])
def given_as(request):
    """Leaves an operand as it is, for the beam search, or makes it a tuple, which that refuses."""

    def operand(x, name, k):
        rest = [np.full(x.shape, reference.RINGS[name][2], x.dtype)] * (k - 1)
        return (x, *rest) if request.param else x

    return operand


def check_ranked(name, terms, values, indices):
    """`terms` has the output's axes, and then one for each array of `indices`."""
    zero, values, indices = reference.RINGS[name][2], np.array(values), np.array(indices)
    for at in np.ndindex(values.shape[1:]):
        ranked = sorted(
            terms[at].ravel().tolist() + [zero] * len(values), reverse="max" in name[:3]
        )
        assert values[:, *at].tolist() == ranked[: len(values)]
        found = list(map(tuple, indices[:, :, *at].T))
        count = sum(values[:, *at] != zero)
        assert [terms[at][x] for x in found[:count]] == ranked[:count]
        assert len(set(found[:count])) == count
        assert all(set(x) == {-1} for x in found[count:])


@pytest.mark.parametrize(
    ("name", "k", "shape", "options"),
    [
        ("max_plus", 3, {"output": (0,)}, {"given": {1: 0, 2: 1}}),
        slow("min_plus", 5, {"labels": 7, "operands": 14}, {}),
        slow("max_times", 1, {}, {}),
        slow("max_min", 2, {}, {"optimize": False}),
        slow("max_plus", 4, {"output": (0,), "zeros": 0.3}, {"tile": {0: 1, 1: 1, 3: 1}}),
    ],
)
def test_the_k_best_terms_of_random_networks(name, k, shape, options, given_as):
    net = network(5, name, **shape)
    tables = [given_as(net.tables[0], name, k), *net.tables[1:]]
    values, found = contract.decode(*net.arguments(tables), semiring=top_k(name, k), **options)
    indices = [found[label] for label in range(len(net.output), len(net.sizes))]
    check_ranked(name, net.terms(options.get("given")), values, indices)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_the_k_best_terms_of_a_product_and_of_a_batch(dtype, kernels_or_plain):
    a, b = np.random.default_rng(0).integers(9, size=(2, 2, 20, 20)).astype(dtype)
    nearest = jax.vmap(partial(contract.decode, "ij,kj->ik", semiring=top_k("min_plus", 3)))
    values, found = nearest(a, b)
    check_ranked("min_plus", a[:, :, None] + b[:, None], values, [found["j"].swapaxes(0, 1)])


@pytest.mark.slow
def test_the_k_best_terms_through_bands_and_windows():
    u, v, *diagonals = np.random.default_rng(0).integers(9, size=(5, 6)).astype(np.float32)
    band, own = (
        contract.banded(np.array(diagonals), (-1, 0, 3)),
        contract.windows(v, 3, padding="same"),
    )
    terms = u[:, None, None] + band.todense(-INF)[:, :, None] + own.todense(-INF)
    ring = top_k("max_plus", 3)
    values, found = contract.decode("i,ij,jk->", u, band, own, semiring=ring)
    check_ranked("max_plus", np.asarray(terms), values, [found[k] for k in "ijk"])
    values, found = contract.decode("ij,j->i", band, u, semiring=ring)
    check_ranked("max_plus", np.asarray(band.todense(-INF)) + u, values, [found["j"]])


def test_terms_run_out_and_nan_has_no_winner(given_as):
    ring = top_k("max_plus", 3)
    a = given_as(np.float32([[[1], [2]], [[np.nan], [0]]]), "max_plus", 3)
    values, found = contract.decode("ijk->i", a, semiring=ring)
    np.testing.assert_array_equal(np.transpose(values), [[2, 1, -INF], [np.nan] * 3])
    assert found["j"].T.tolist() == [[1, 0, -1], [-1] * 3]
    assert found["k"].T.tolist() == [[0, 0, -1], [-1] * 3]
    assert contract.decode("ij->i", np.zeros((2, 0)), semiring=ring)[1]["j"].shape == (3, 2)


@pytest.mark.slow
def test_each_of_the_k_best_values_has_the_gradient_of_its_own_term(given_as):
    a = np.random.default_rng(0).integers(3, size=(4, 4)).astype(np.float32)

    def third(a):
        b = given_as(a.T, "max_plus", 3)
        values, found = contract.decode("ij,jk->", a, b, semiring=top_k("max_plus", 3))
        return values[2], found

    slope, found = jax.grad(third, has_aux=True)(a)
    expected, (i, j, k) = 0 * a, (int(found[label][2]) for label in "ijk")
    np.add.at(expected, ([i, k], [j, j]), 1)
    np.testing.assert_array_equal(slope, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int32", "uint8", "float16"])
def test_a_batch_of_beam_searches_in_other_dtypes(dtype, kernels_or_plain):
    a = np.random.default_rng(0).integers(20, size=(2, 11, 11)).astype(dtype)
    best = jax.vmap(lambda a: contract.decode("ij,jk->", a, a, semiring=top_k("min_plus", 6)))
    values, found = best(a)
    terms = np.float64(a[..., None] + a[:, None])
    check_ranked("min_plus", terms, values, [found[label].T for label in "ijk"])


@pytest.mark.slow
def test_the_k_best_terms_stay_within_max_bytes(given_as):
    a, limit = np.random.default_rng(0).normal(size=(48, 48)).astype(np.float32), 450_000

    @jax.jit
    def best(a, v):
        ask = {"semiring": top_k("max_plus", 2), "max_bytes": limit}
        return contract.decode("ij,ik,il,jk,jl,kl,i->", a, a, a, a, a, a, v, **ask)

    v = given_as(a[0], "max_plus", 2)
    assert best.lower(a, v).compile().memory_analysis().temp_size_in_bytes <= limit
    terms, _ = reference.terms("max_plus", "ij,ik,il,jk,jl,kl,i->", [a] * 6 + [a[0]])
    np.testing.assert_allclose(best(a, v)[0], np.partition(terms, -2)[:-3:-1], rtol=1e-6)


@pytest.mark.slow
def test_the_best_states_of_a_real_spin_glass(data, answers, x64):
    file = np.load(data / "models" / "chimera128_001.npz")
    scopes = json.loads(str(file["scopes"]))
    tables = [np.log(file[f"t{i}"]) for i in range(len(scopes))]
    arguments = [x for pair in zip(tables, scopes) for x in pair]
    values, found = contract.decode(*arguments, [], semiring=top_k("max_plus", 16))
    states = np.array([found[spin] for spin in range(128)])
    scores = sum(table[tuple(states[scope])] for table, scope in zip(tables, scopes))
    np.testing.assert_allclose(scores, values, rtol=1e-12)
    assert scores[0] == pytest.approx(answers["models"]["chimera128_001"]["ln_max"], rel=1e-9)
    assert np.unique(states, axis=1).shape[1] == 16


def check_uniform(is_optimal, draws):
    """The draws, with a row for each axis, fall evenly on the optimal terms and on no other."""
    seen = np.zeros(is_optimal.shape)
    np.add.at(seen, tuple(np.asarray(draws)), 1)
    expected = seen.sum() * is_optimal / is_optimal.sum()
    assert is_optimal.sum() > 1 and (abs(seen - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "options"),
    [
        ("max_plus", "float32", {}, {}),
        slow("min_plus", "int32", {"labels": 7, "operands": 12}, {"given": {1: 0}}),
        slow("max_times", "float32", {}, {"tile": {0: 1, 1: 1, 3: 1}}),
    ],
)
def test_draws_in_counting_are_uniform_among_the_optima(name, dtype, shape, options):
    net = network(6, name, zeros=0, **shape)
    net = net._replace(tables=[np.minimum(abs(x), 1 + (i == 1)) for i, x in enumerate(net.tables)])
    arguments = net.arguments([x.astype(dtype) for x in net.tables])
    draws = contract.sample(KEY, *arguments, semiring=counting(name), shape=4000, **options)
    terms = net.terms(options.get("given"))
    check_uniform(
        terms == net.onto([], options.get("given")), [draws[k] for k in range(terms.ndim)]
    )


@pytest.mark.slow
def test_draws_stay_uniform_where_counts_saturate(kernels_or_plain):
    # Index 0 has 2**40 optimal terms and index 1 has three times as many. Index 2 is worse.
    many = np.zeros(3, np.int32), np.int32([2**20, 3 * 2**20, 2**30])
    more = np.int32([0, 0, -1]), np.int32([2**20, 2**20, 2**30])
    drawn = contract.sample(KEY, "i,i->", many, more, semiring=counting("max_plus"), shape=4000)
    assert set(drawn["i"].tolist()) == {0, 1}
    assert abs(drawn["i"].mean() - 0.75) < 0.03


@pytest.mark.slow
def test_draws_among_optima_of_long_labels_bands_and_sparse_matrices():
    u = (np.arange(600) % 200 == 199).astype(np.float32)
    ask = partial(contract.sample, KEY, semiring=counting("max_plus"), shape=3000)
    rows = np.stack([u, np.full(600, -INF), np.where(u, np.nan, 0), np.where(u, INF, 0)])
    drawn = ask("ij->i", rows)["j"]
    check_uniform(u == 1, [drawn[:, 0]]), check_uniform(u == 1, [drawn[:, 3]])
    assert (drawn[:, 1:3] == -1).all()
    band, v = contract.banded(np.zeros((2, 5), np.float32), (0, 2)), np.float32([0, 1, 1, 1, 0])
    dense = np.asarray(band.todense(-INF))
    for a in band, contract.sparse(np.zeros(8, np.float32), *np.nonzero(dense == 0), (5, 5)):
        drawn = ask("ij,j->", a, v)
        check_uniform(dense + v == 1, [drawn["i"], drawn["j"]])
