"""Marginals, samples and evidence on a mesh, against brute force."""

import jax
import numpy as np
import pytest
import reference
import scipy.stats
from meshing import SOFT, collective_names, compiled, lies, mesh_of, operands_for, put
from numpy.testing import assert_allclose, assert_array_equal

import contract
import semiring
import shard

pytestmark = pytest.mark.cpu_only
slow = pytest.mark.slow
SIZES = {"i": 4, "j": 7, "k": 5, "l": 3}


@pytest.mark.parametrize(
    ("name", "equation", "partition", "kinds"),
    [
        ("log", "ij,jk,kl->l", {"i": "x", "k": "y"}, "explicit"),  # k has an empty block
        pytest.param("max_plus", "ij,jk,kl->l", {"l": "x", "j": "y"}, "auto", marks=slow),
        pytest.param("plus_times", "ii,ij,->", {"i": ("x", "y")}, "mixed", marks=slow),
        pytest.param("min_plus", "ij,jk->", None, "explicit", marks=slow),
    ],
)
def test_marginals(name, equation, partition, kinds):
    operands = operands_for(name, equation, SIZES)
    mesh = mesh_of(2, 4, kinds=kinds)
    found = shard.marginals(equation, *operands, semiring=name, mesh=mesh, partition=partition)
    for ours, expected in zip(found, reference.marginals(name, equation, *operands), strict=True):
        assert_allclose(ours, expected, atol=1e-5)


@slow
@pytest.mark.parametrize("ring", [SOFT, semiring.tempered("max_plus", 1.0)])
def test_marginals_in_other_semirings_and_in_tiles(ring):
    operands = operands_for("log", "ij,jk->", SIZES, special=0)
    options = {"mesh": mesh_of(8), "partition": {"k": "x"}, "tile": {"j": 3}}
    found = shard.marginals("ij,jk->", *operands, semiring=ring, **options)
    for ours, expected in zip(found, reference.marginals("log", "ij,jk->", *operands)):
        assert_allclose(ours, expected, atol=1e-5)


@slow
@pytest.mark.parametrize("kinds", ["auto", "explicit"])
@pytest.mark.parametrize("normalize", [False, True])
def test_marginals_lie_as_their_operands_do(kinds, normalize):
    mesh = mesh_of(2, 4, kinds=kinds)
    a, b = operands_for("log", "ij,jk->", {"i": 4, "j": 3, "k": 8})
    options = {"semiring": "log", "mesh": mesh, "partition": {"i": "x", "k": "y"}}
    operands = put(a, mesh, "x"), put(b, mesh, None, "y")
    program = compiled(
        lambda *x: shard.marginals("ij,jk->", *x, normalize=normalize, **options), *operands
    )
    left, right = program(*operands)
    assert lies(left, mesh, "x") and lies(right, mesh, None, "y")
    assert set(collective_names(program)) == {"all-reduce"}
    total = reference.einsum("log", "ij,jk->", a, b) * normalize
    assert_allclose(left, reference.marginals("log", "ij,jk->", a, b)[0] - total, atol=1e-5)


@slow
def test_the_gradient_of_marginals():
    a, b = operands_for("log", "ij,jk->", SIZES, special=0)

    def gradient(marginals, **options):
        def loss(a):
            return marginals("ij,jk->", a, b, semiring="log", **options)[1][2, 3]

        return jax.jit(jax.grad(loss))(a)

    found = gradient(shard.marginals, mesh=mesh_of(2, 4), partition={"i": "x", "k": "y"})
    assert_allclose(found, gradient(contract.marginals), atol=1e-5)


@slow
@pytest.mark.parametrize("kinds", ["auto", "explicit"])
def test_evidence(kinds):
    a, b = operands_for("log", "ij,jk->", SIZES, special=0)
    a[:, 0] = np.nan  # The evidence excludes it.
    options = {"mesh": mesh_of(2, 4, kinds=kinds), "partition": {"i": "x", "j": "y"}}
    terms = a[:, 5, None] + b[5]
    arguments, given = ("ij,jk->", a, b), {"j": 5}
    total = np.logaddexp.reduce(terms, axis=None)

    plan = shard.plan(*arguments, semiring="log", given={"j": 1}, **options)
    assert_allclose(plan(a, b, given=given), total, atol=1e-5)
    traced = jax.jit(lambda j: shard.einsum(*arguments, semiring="log", given={"j": j}, **options))
    assert_allclose([traced(5), traced(9)], [total, -np.inf], atol=1e-5)

    value, best = shard.decode(*arguments, semiring="max_plus", given=given, **options)
    assert value == terms.max() == terms[best["i"], best["k"]] and best["j"] == 5

    options |= {"semiring": "log", "given": given}
    found = shard.marginals(*arguments, of="ijk", normalize=True, **options)
    assert_allclose(np.exp(found["i"]), np.exp(terms - total).sum(1), atol=1e-5)
    assert_allclose(np.exp(found["j"]), np.arange(7) == 5, atol=1e-5)
    assert_allclose(np.exp(found["k"]), np.exp(terms - total).sum(0), atol=1e-5)
    assert (shard.sample(jax.random.key(0), *arguments, shape=9, **options)["j"] == 5).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("log", {"partition": {"j": "y", "i": "x"}}),
        pytest.param("plus_times", {"partition": {"j": "x", "k": "y"}}, marks=slow),
        pytest.param(
            "log", {"partition": {"j": "x"}, "tile": {"j": 2}, "scatter": "i"}, marks=slow
        ),
        pytest.param("log", {"partition": {"i": "y"}}, marks=slow),
    ],
)
def test_samples_follow_the_terms_and_are_independent(name, options):
    random, count = np.random.default_rng(0), 6000
    a, b = (random.uniform(0.2, 2, shape).astype("f") for shape in ((1, 7), (7, 5)))
    a = np.repeat(a, 4, 0)
    operands = (np.log(a) + 100, np.log(b)) if name == "log" else (a, b)
    options = {"semiring": name, "shape": count, "mesh": mesh_of(2, 4, kinds="explicit"), **options}
    draws = shard.sample(jax.random.key(1), "ij,jk->i", *operands, **options)
    terms = np.asarray(draws["j"]) * 5 + np.asarray(draws["k"])
    chances = np.float64(a[0, :, None] * b).ravel()
    chances /= chances.sum()
    assert terms.shape == (count, 4)
    counts = np.bincount(terms.ravel(), minlength=35)
    assert scipy.stats.chisquare(counts, chances * terms.size).pvalue > 1e-3
    assert abs((terms[:, 0] == terms[:, 2]).mean() - (chances**2).sum()) < 0.015


@slow
def test_no_sample_where_there_is_no_distribution():
    x = np.zeros((4, 9), "f")
    x[0], x[1, 8], x[2, 0], x[3, :8] = -np.inf, np.nan, np.inf, -np.inf
    options = {"semiring": "log", "mesh": mesh_of(4), "partition": {"j": "x"}, "shape": (2, 3)}
    draws = shard.sample(jax.random.PRNGKey(0), "ij->i", x, **options)["j"]
    assert_array_equal(draws, np.broadcast_to([-1, -1, -1, 8], (2, 3, 4)))


@slow
def test_samples_in_counting_are_uniform_among_the_best_terms():
    x = np.int32([3, 1, 1, 2, 5, 2, 1, 4])
    options = {"mesh": mesh_of(4), "partition": {"i": "x"}, "shape": 3000}
    draws = shard.sample(
        jax.random.key(0), "i->", x, semiring=semiring.counting("min_plus"), **options
    )
    assert_allclose(np.bincount(draws["i"], minlength=8) / 3000, (x == 1) / 3, atol=0.03)
    assert (x[draws["i"]] == 1).all()


@pytest.mark.parametrize(
    ("inner", "outer", "partition", "collective"),
    [
        ("log", "max_plus", {"j": "x", "k": "y"}, "pmax"),
        pytest.param("max_plus", "log", {"i": "x", "j": "y"}, "pmax and psum", marks=slow),
        pytest.param("max_times", "plus_times", {"k": ("x", "y")}, "psum", marks=slow),
    ],
)
def test_outer_labels_are_reduced_by_their_own_collective(inner, outer, partition, collective):
    random = np.random.default_rng(0)
    a, b = (random.random(shape, np.float32) for shape in ((4, 7, 3), (3, 5)))
    table = reference.einsum(inner, "ijl,lk->ijk", a, b)
    options = {"semiring": inner, "outer": (outer, "jk"), "partition": partition}
    options["mesh"] = mesh_of(2, 4, kinds="explicit")
    plan = shard.plan("ijl,lk->i", a, b, **options)
    assert plan.collective == collective
    assert_allclose(plan(a, b), reference.einsum(outer, "ijk->i", table), rtol=1e-5)
    if outer == "max_plus":
        _, best = shard.decode("ijl,lk->i", a, b, **options)
        expected = reference.winners(outer, "ijk->i", table)
        assert list(best) == ["j", "k"]
        assert_array_equal(list(best.values()), list(expected.values()))


def test_an_inner_label_is_never_cut():
    mesh = mesh_of(4, kinds="explicit")
    x = put(np.arange(24, dtype="f").reshape(3, 8) % 5, mesh, None, "x")
    options = {"semiring": "log", "outer": ("max_plus", "i")}
    with pytest.raises(contract.PlanError, match=r'"j" cannot be cut.*outer='):
        shard.einsum("ij->", x, partition={"j": "x"}, **options)
    plan = shard.plan("ij->", x, **options)
    assert "j" not in plan.partition
    assert_allclose(plan(x), np.logaddexp.reduce(np.asarray(x), 1).max(), rtol=1e-6)


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (3, {"partition": {"j": "x", "k": "y"}}),
        pytest.param(3, {"partition": {"j": "y"}, "scatter": "i"}, marks=slow),
        pytest.param(8, {"partition": {"i": "y", "j": "x"}, "given": {"k": 1}}, marks=slow),
    ],
)
def test_the_k_best_terms(k, options):
    a, b = operands_for("min_plus", "ij,jk->i", SIZES, special=0)
    a[3] = np.inf
    terms = a[:, :, None] + b
    terms = np.where(np.arange(5) == 1, terms, np.inf) if "given" in options else terms
    ring, mesh = semiring.top_k("min_plus", k), mesh_of(2, 4, kinds="explicit")
    values, best = shard.decode("ij,jk->i", a, b, semiring=ring, mesh=mesh, **options)
    expected = np.sort(terms.reshape(4, -1))[:, :k].T
    assert_array_equal(values, expected)
    j, k = np.asarray(best["j"]), np.asarray(best["k"])
    assert_array_equal(np.where(j < 0, np.inf, terms[range(4), j, k]), expected)
    for places in (j * 5 + k).T:
        assert len(set(places[places >= 0])) == (places >= 0).sum()
