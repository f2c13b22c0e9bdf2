"""Evidence, and the marginals of labels, against the table of all terms."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enumeration import network, summed

import contract
import semiring

close = partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5)
slow = partial(pytest.param, marks=pytest.mark.slow)
INF, NAN = np.inf, np.nan
MANY = {"labels": 7, "operands": 26}


def spoilt(net, given):
    """The tables with NaN in every entry that the evidence excludes."""
    tables = [x.copy() for x in net.tables]
    for x, scope in zip(tables, net.scopes):
        for label, grid in zip(scope, np.indices(x.shape)):
            x[(grid != given.get(label, -1)) & (given.get(label, -1) >= 0)] = NAN
    return tables


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("log", MANY, {}),
        slow("max_plus", {"output": (1, 0)}, {}),
        slow("plus_times", {"output": (2,)}, {}),
        slow("plus_times", MANY, {}),
        slow("min_plus", MANY, {"tile": {0: 1, 2: 2}}),
        slow("log", {"output": (0,)}, {"tile": {0: 1, 1: 1}}),
    ],
)
def test_values_and_marginals_under_evidence(name, shape, options):
    net = network(1, name, **shape)
    labels = range(len(net.sizes))
    for given in {0: 1, 2: -1, 3: 0}, {0: -1, 2: 1, 3: 1}:
        ask = {"semiring": name, "given": given, **options}
        arguments = net.arguments(spoilt(net, given))
        close(contract.einsum(*arguments, **ask), net.onto(net.output, given))
        for found, scope in zip(contract.marginals(*arguments, **ask), net.scopes, strict=True):
            close(found, net.onto(scope, given))
        found = contract.marginals(*arguments, **ask, of=labels)
        assert list(found) == list(labels)
        for label in labels:
            close(found[label], net.onto([label], given))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_marginals_of_some_labels(seed, kernels_or_plain):
    net = network(seed, "max_plus", labels=7, operands=9)
    found = contract.marginals(*net.arguments(), semiring="max_plus", of=[5, seed], given={3: 1})
    assert list(found) == [5, seed]
    for label, x in found.items():
        close(x, net.onto([label], {3: 1}))


@pytest.mark.parametrize("shape", [{"output": (0,)}, slow(MANY)])
def test_decoding_and_sampling_under_evidence(shape):
    net, given = network(2, "max_plus", **shape), {0: 1, 1: 0}
    arguments, terms = net.arguments(spoilt(net, given)), net.terms(given)
    value, winner = contract.decode(*arguments, semiring="max_plus", given=given)
    draws = contract.sample(jax.random.key(0), *arguments, semiring="log", given=given, shape=50)
    close(value, net.onto(net.output, given))
    if net.output:
        assert all((x[..., 0] == -1).all() for x in (*winner.values(), *draws.values()))
        value, winner, draws = jax.tree.map(lambda x: x[..., 1], (value, winner, draws))
        winner[0] = draws[0] = 1
    assert terms[tuple(winner[k] for k in range(terms.ndim))] == value > -INF
    assert (terms[tuple(draws[k] for k in range(terms.ndim))] > -INF).all()


def test_a_nan_reaches_no_result_that_the_evidence_empties():
    a, b = np.float32([1, 2]), np.float32([NAN, 0])
    close(contract.einsum("i,j->i", a, b, semiring="log", given={"i": 0}), [NAN, -INF])
    close(contract.marginals("i,j->", a, b, semiring="log", given={"i": 0})[0], [NAN, -INF])


@pytest.mark.parametrize("dtype", ["int8", slow("uint32"), slow("int64")])
def test_a_traced_index_out_of_range_keeps_no_term(dtype, x64):
    def total(i, one):
        given = {"i": i, "k": one}
        return contract.einsum("i,j,k->", [1.0, 2.0], [NAN], [0.0], semiring="log", given=given)

    beyond = np.array([2, -2, 2**32 + 1 if dtype == "int64" else 127, 1, 1]).astype(dtype)
    found = jax.vmap(total)(beyond, np.array([0, 0, 0, 1, 0], dtype))
    close(found, [-INF, -INF, -INF, -INF, NAN])


@pytest.mark.parametrize("shape", [{}, slow(MANY)])
def test_a_batch_of_evidence_trains(shape):
    net = network(3, "log", **shape)
    net.tables[0][0] = -INF  # The last row of evidence is impossible.
    rows = np.array([[1, -1], [-1, 1], [1, 0], [0, 0]])

    def likelihood(tables, row):
        given = {0: row[0], 2: row[1]}
        return contract.einsum(*net.arguments(tables), semiring="log", given=given)

    batched = jax.jit(jax.vmap(jax.value_and_grad(likelihood), (None, 0)))
    values, slopes = batched(net.tables, rows)
    assert values[-1] == -INF and not any(x[-1].any() for x in slopes)
    for at, (i, k) in enumerate(rows[:-1]):
        close(values[at], total := net.onto([], {0: i, 2: k}))
        for found, scope in zip(slopes, net.scopes):
            close(found[at], np.exp(net.onto(scope, {0: i, 2: k}) - total))


@pytest.mark.parametrize(
    ("name", "shape"), [("log", {}), slow("plus_times", {}), slow("max_plus", MANY)]
)
def test_normalized_marginals(name, shape):
    net = network(3, name, **shape)
    zero, divide = (0, np.divide) if name == "plus_times" else (-INF, np.subtract)
    net.tables[0][0] = zero
    ask = partial(contract.marginals, *net.arguments(), semiring=name, normalize=True)
    total = net.onto([], {0: 1})
    close(ask(given={0: 1}, of=[2])[2], divide(net.onto([2], {0: 1}), total))
    for found, scope in zip(ask(given={0: 1}), net.scopes, strict=True):
        close(found, divide(net.onto(scope, {0: 1}), total))
    assert all((x == zero).all() for x in ask(given={0: 0}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log", "plus_times"])
def test_the_gradient_of_a_posterior(name):
    net = network(3, name, zeros=0)
    net.tables[0][0] = 0 if name == "plus_times" else -INF
    exp = jnp.exp if name == "log" else jnp.asarray

    def ours(tables, i):
        arguments = net.arguments(tables)
        found = contract.marginals(*arguments, semiring=name, given={0: i}, of=[2], normalize=True)
        return exp(found[2][1])

    def enumerated(tables):
        terms = jnp.where(net.agrees({0: 1}), 1, 0)
        for factor in net.factors(tables):
            terms = terms * exp(factor)
        return terms[:, :, 1].sum() / terms.sum()

    slopes = jax.jit(jax.grad(ours))
    jax.tree.map(close, slopes(net.tables, 1), jax.grad(enumerated)(net.tables))
    assert not any(x.any() for x in slopes(net.tables, 0))


def test_normalizing_integers_and_half_floats():
    ask = partial(contract.marginals, "i->", of="i", normalize=True)
    close(ask([1, 3], semiring="plus_times")["i"], [0.25, 0.75])
    least = np.iinfo(np.int32).min
    found = ask(np.int32([least, 2e9, -2e9, 1999999999]), semiring="max_plus")["i"]
    assert found.tolist() == [least, 0, least, -1]
    found = ask(np.float16([6e4, 6e4]), semiring="plus_times")["i"]
    assert (found.dtype, found.tolist()) == (np.float16, [0.5, 0.5])
    assert ask(np.zeros(0), semiring="log")["i"].shape == (0,)


@pytest.mark.slow
def test_normalizing_at_the_ends_of_the_range(lowering):
    def ask(x, name):
        return contract.marginals("i->", x, semiring=name, normalize=True)[0].tolist()

    close(ask(np.float32([1e38, 2e38]), "plus_times"), [1 / 3, 2 / 3])
    assert ask(np.int8([-127, -128]), "max_plus") == [0, -128]
    assert ask(np.int8([-127, -126, 0, 127]), "min_plus") == [0, 1, 127, 127]
    assert ask(np.int8([-128, 1]), "min_plus")[1] == 127


def test_new_evidence_compiles_nothing(caplog):
    net = network(1, "log", **MANY)
    ask = partial(contract.einsum, *net.arguments(), semiring="log")
    few = partial(contract.einsum, "ij->", [[0.0, 1.0], [2.0, 3.0]], semiring="max_plus")
    ask(given={0: 0}), few(given={"i": 0})
    with jax.log_compiles():
        found = [ask(given=x) for x in ({0: 1}, {2: np.int64(1), 3: 0}, {})], few(given={"i": 1})
    assert not caplog.records
    close(found[0], [net.onto([], x) for x in ({0: 1}, {2: 1, 3: 0}, {})])
    assert found[1] == 3


def test_a_plan_keeps_its_evidence_and_takes_other():
    a, given = np.float32([[0, 1], [2, 3]]), {"i": 0}
    plan = contract.plan("ij->", a, semiring="max_plus", given=given)
    given["i"] = 1
    assert plan(a) == pickle.loads(pickle.dumps(plan))(a) == 1
    assert (plan(a, given={"j": 0}), plan(a, given={})) == (2, 3)


@pytest.mark.slow
def test_evidence_stays_within_max_bytes():
    a = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    ask = {"semiring": "log", "given": {"j": 3}, "max_bytes": 120_000}
    for function in contract.einsum, partial(contract.marginals, of="ik"):
        call = jax.jit(lambda a, f=function: f("ij,jk,kl,li->", a, a + 1, a + 2, a + 3, **ask))
        assert (
            call.lower(a).compile().memory_analysis().temp_size_in_bytes <= 120_000 + 3 * a.nbytes
        )
    wide = np.exp(np.float64(a))
    expected = np.log(wide[:, 3] * (wide[3] @ wide @ wide)) + 6
    close(call(a)["i"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("t", [0.0, 0.5])
def test_evidence_in_a_tempered_semiring(t):
    net = network(3, "min_plus", zeros=0)
    net.tables[1].flat[0] = 1e30
    ring, terms = semiring.tempered("min_plus", t), net.terms({0: 1})
    expected = -t * summed("log", -terms / t, [2]) if t else summed("min_plus", terms, [2])
    total = -t * np.logaddexp.reduce(-expected / t) if t else expected.min()
    close(contract.einsum(*net.arguments(), semiring=ring, given={0: 1}), total)
    found = contract.marginals(
        *net.arguments(), semiring=ring, given={0: 1}, of=[2], normalize=True
    )
    close(found[2], expected - total)


@pytest.mark.slow
def test_evidence_in_tuples_and_where_mul_does_not_commute():
    net = network(3, "max_plus", zeros=0)
    terms, ring = net.terms({0: 1}), semiring.counting("max_plus")
    best, ties = contract.marginals(*net.arguments(), semiring=ring, given={0: 1}, of=[1])[1]
    close(best, net.onto([1], {0: 1}))
    close(ties, summed("plus_times", 1 * (terms == np.reshape(best, (-1, 1, 1, 1))), [1]))
    ordered = semiring.Semiring(
        "ordered", add=jnp.maximum, mul=jnp.add, zero=-INF, one=0, commutative=False
    )
    found = contract.marginals(*net.arguments(), semiring=ordered, given={0: 1}, of=[1, 4])
    close(found[1], best), close(found[4], [best.max()])


@pytest.mark.slow
@pytest.mark.parametrize("given", [{"i": 2}, {"j": 1}, {"i": 0, "j": 3}])
def test_evidence_on_bands_and_sparse_matrices(given):
    random = np.random.default_rng(0)
    u, v, *diagonals = random.normal(size=(6, 5)).astype(np.float32)
    band = contract.banded(np.array(diagonals), (3, -1, 9, 0))
    dense = np.asarray(band.todense(-INF))
    rows, columns = np.nonzero(dense > -INF)
    terms = u[:, None] + dense + v
    for axis, label in enumerate("ij"):
        if label in given:
            terms = np.where(np.indices((5, 5))[axis] == given[label], terms, -INF)
    ask = {"semiring": "log", "given": given}
    for a in band, contract.sparse(dense[rows, columns], rows, columns, (5, 5)):
        close(contract.einsum("i,ij,j->", u, a, v, **ask), summed("log", terms, []))
    found = contract.marginals("i,ij,j->", u, band, v, **ask, of="ij")
    close([found["i"], found["j"]], [summed("log", terms, [axis]) for axis in (0, 1)])
    close(contract.marginals("i,ij,j->", u, band, v, **ask)[1][3], np.diag(terms))


@pytest.mark.slow
def test_windows_take_evidence_on_a_batch_and_give_the_marginals_of_any_label():
    x = np.random.default_rng(0).normal(size=(2, 6)).astype(np.float32)
    own, dense = contract.windows(x, 3), np.lib.stride_tricks.sliding_window_view(x, 3, 1)
    terms = (2 * dense + x[0, :4, None])[1]
    arguments = "bik,bik,i->", own, own, x[0, :4]
    found = contract.marginals(*arguments, semiring="log", given={"b": 1}, of="ik", optimize=False)
    close(found["i"], summed("log", terms, [0])), close(found["k"], summed("log", terms, [1]))
    with pytest.raises(ValueError, match=r"'i', along which the windows of operand 0 slide"):
        contract.einsum(*arguments, semiring="log", given={"i": 1})


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"given": {"k": 0}}, ValueError, "given= names label 'k', which is in no operand"),
        ({"given": {"i": 2}}, ValueError, "index 2 for label 'i', whose size is 2"),
        ({"given": {"i": -2}}, ValueError, "index -2"),
        ({"given": {"i": jnp.uint32(2**32 - 1)}}, ValueError, "index 4294967295"),
        ({"given": {"i": 1.0}}, TypeError, "Pass an integer index"),
        ({"given": {"i": None}}, TypeError, "or -1 to keep them all"),
        ({"given": {"i": [0, 1]}}, ValueError, "jax.vmap"),
        ({"given": [("i", 0)]}, TypeError, "must map labels to indices"),
        ({"of": ["i", "k"]}, ValueError, "of= names label 'k'"),
        ({"of": "rain"}, ValueError, "of= names label 'rain'"),
        ({"of": 0}, TypeError, "takes a list of labels"),
        ({"normalize": True}, ValueError, r"must be a scalar but has shape \(3,\)"),
    ],
)
def test_bad_evidence_and_labels_are_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        contract.marginals("ij->j", np.ones((2, 3)), semiring="log", **keywords)


def test_booleans_are_the_indices_0_and_1():
    def total(seen):
        return contract.einsum("ij->", [[1, 2], [30, 40]], given={"i": seen})

    assert [total(False), total(True), total(np.True_)] == [3, 70, 70]
    assert jax.vmap(total)(np.array([True, False])).tolist() == [70, 3]


def test_normalizing_needs_a_mul_that_can_be_undone():
    with pytest.raises(ValueError, match=r"a mul that is \+ or \*"):
        contract.marginals("i->", [1.0], semiring="max_min", normalize=True)


@pytest.mark.slow
def test_unused_marginals_compile_on_the_plain_lowering():
    net = network(2, "max_plus", labels=7, operands=9)
    with contract.backend("plain"):
        first = jax.jit(lambda x: contract.marginals(*net.arguments(x), semiring="max_plus")[0])
        close(first(net.tables), net.onto(net.scopes[0]))


@pytest.mark.parametrize(
    ("name", "output"), [("max_plus", (0, 3)), slow("log", ()), slow("plus_times", (1, 2))]
)
def test_large_labels_are_sliced_or_masked_to_the_same_results(name, output):
    random, sizes = np.random.default_rng(0), (17, 12, 14, 13)
    scopes, zero = [(0, 1), (1, 2), (2, 3), (3, 0), (2,)], 0 if name == "plus_times" else -INF
    tables = [random.random([sizes[k] for k in scope], np.float32) for scope in scopes]
    arguments = [*(x for pair in zip(tables, scopes) for x in pair), output]
    a, b, c, d, e = map(np.float64, tables)
    mul = np.multiply if name == "plus_times" else np.add
    every = mul(
        mul(a[:, :, None, None], b[:, :, None]), mul(mul(c, e[:, None]), d.T[:, None, None])
    )
    assert contract.plan(*arguments, semiring=name, given={0: 0, 2: 0}).schedule._sliced
    for given in {0: 16, 2: 5}, {2: 0, 0: -1}:
        (i, _, k, _), ask = np.indices(sizes), {"semiring": name, "given": given}
        terms = np.where(((i == given[0]) | (given[0] < 0)) & (k == given[2]), every, zero)
        tables[4][...] = np.where(np.arange(14) == given[2], e, NAN)
        close(contract.einsum(*arguments, **ask), summed(name, terms, output))
        if name == "max_plus":
            value, winner = contract.decode(*arguments, **ask)
            best = terms.transpose(0, 3, 1, 2).reshape(17, 13, -1).argmax(-1)
            expected = np.where(terms.max((1, 2)) > -INF, np.divmod(best, 14), -1)
            np.testing.assert_array_equal([winner[1], winner[2]], expected)
            close(value, terms.max((1, 2)))
        else:
            found = contract.marginals(*arguments, **ask)
            close(found[1], summed(name, terms, [1, 2])), close(found[4], summed(name, terms, [2]))
            for label, x in contract.marginals(*arguments, **ask, of=[0, 1, 2]).items():
                close(x, summed(name, terms, [label]))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [[3, 0, 69], [3, -1, 70]])
def test_a_batch_of_evidence_on_large_labels_trains(rows):
    a, b = np.random.default_rng(0).normal(size=(2, 70, 70)).astype(np.float32)

    def likelihood(a, j):
        return contract.einsum("ij,jk->", a, b, semiring="log", given={"j": j})

    values, slopes = jax.vmap(jax.value_and_grad(likelihood), (None, 0))(a, np.array(rows))
    for j, value, slope in zip(rows, values, slopes):
        terms = np.where(
            (np.arange(70) == j)[:, None] | (j < 0), np.float64(a)[:, :, None] + b, -INF
        )
        close(value, total := summed("log", terms, []))
        close(slope, np.exp(summed("log", terms, [0, 1]) - total) if j < 70 else 0)


@pytest.mark.slow
def test_the_k_best_among_slices():
    a, b = np.random.default_rng(0).normal(size=(2, 70, 70)).astype(np.float32)
    ring = semiring.top_k("max_plus", 3)
    scores, at = contract.decode("ij,jk->i", a, b, semiring=ring, given={"i": 4, "j": 9})
    best = np.argsort(-b[9])[:3]
    close(np.array(scores)[:, 4], a[4, 9] + b[9, best])
    assert (at["k"][:, 4].tolist(), at["j"][:, 4].tolist()) == (best.tolist(), [9] * 3)
    assert (np.delete(at["j"], 4, 1) == -1).all()


@pytest.mark.parametrize(
    ("kind", "name"),
    [("band", "max_plus"), slow("band", "log"), slow("sparse", "log"), slow("sparse", "max_plus")],
)
def test_a_nan_in_only_excluded_terms_of_a_structure_reaches_nothing(kind, name):
    random = np.random.default_rng(0)
    diagonals, v = random.normal(size=(2, 6)), random.normal(size=(6, 3)).astype(np.float32)
    matrix = contract.banded(np.float32(diagonals), (0, 1))
    dense = np.asarray(matrix.todense(-INF))
    if kind == "sparse":
        rows, columns = np.nonzero(dense > -INF)
        matrix = contract.sparse(dense[rows, columns], rows, columns, (6, 6))
    # Row 2 has the columns 2 and 3, so only the last NaN is in a kept term.
    v[0, 0] = v[5, 1] = v[3, 2] = NAN
    terms = np.full((6, 3), -INF)
    terms[2:4] = dense[2, 2:4, None] + v[2:4]
    ask = {"semiring": name, "given": {"i": 2}}
    with np.errstate(invalid="ignore"):
        expected = (np.max if name == "max_plus" else np.logaddexp.reduce)(terms, axis=0)
    close(contract.einsum("ij,jk->k", matrix, v, **ask), expected)
    if name == "max_plus":
        winner = contract.decode("ij,jk->k", matrix, v, **ask)[1]["j"]
        assert winner.tolist() == [*terms[:, :2].argmax(0), -1]
        return
    close(contract.marginals("ij,jk->k", matrix, v, **ask)[1], terms)
    draws = contract.sample(jax.random.key(0), "ij,jk->k", matrix, v, shape=9, **ask)["j"]
    assert np.isin(draws[:, :2], [2, 3]).all() and (draws[:, 2] == -1).all()
    slope = jax.grad(lambda v: contract.einsum("ij,jk->k", matrix, v, **ask)[0])(v)
    close(slope[:, 0], np.exp(terms[:, 0] - expected[0]))


@pytest.mark.slow
def test_an_infinity_in_only_excluded_terms_of_a_band_spoils_no_ordinary_gradient():
    band, v = contract.banded(np.float32([[1, 2, 3]]), (0,)), np.float32([INF, 5, NAN])
    total = jax.value_and_grad(lambda v: contract.einsum("ij,j->", band, v, given={"i": 1}))
    value, slope = total(v)
    assert (value, slope.tolist()) == (10, [0, 2, 0])


@pytest.mark.slow
def test_a_nan_in_only_excluded_terms_spoils_no_marginal_map():
    values, u = np.float32([1, 2, 3, 4]), np.float32([NAN, 5, 1])
    for matrix in [
        contract.sparse(values, [0, 1, 2, 2], [0, 1, 1, 2], (3, 3)),
        contract.banded(values[None, :3], (0,)),
    ]:
        ask = {"semiring": "log", "given": {"j": 1}, "outer": ("max_plus", "i")}
        value, winner = contract.decode("ij,i->", matrix, u, **ask)
        assert (value, winner["i"]) == (7, 1)
