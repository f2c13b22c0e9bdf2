"""Labels that are reduced last in a second semiring, against the table of all terms."""

import json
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
INF = np.inf


def check(net, outer, given=None, **options):
    """Compare the value, and where the outer semiring selects, the score of the decoded labels."""
    name, labels = outer
    table = net.onto([*net.output, *labels], given)
    expected = summed(name, table, range(len(net.output)))
    ask = {"semiring": net.name, "outer": outer, "given": given, **options}
    close(contract.einsum(*net.arguments(), **ask), expected)
    if name.startswith("max"):
        value, winner = contract.decode(*net.arguments(), **ask)
        assert set(winner) == set(labels)
        exists = expected != (0 if name == "max_times" else -INF)
        assert all(((x >= 0) == exists).all() for x in winner.values())
        scores = table[(*np.indices(value.shape), *map(winner.get, labels))]
        close(value, expected), close(np.where(exists, scores, expected), expected)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 8))])
def test_marginal_map_of_random_networks(seed):
    random = np.random.default_rng(seed)
    output = (0,) * (seed % 2)
    net = network(seed, "log", labels=7, operands=8 + 2 * seed, output=output)
    labels = random.choice(range(1, 7), 3, replace=False).tolist()
    check(net, ("max_plus", labels), optimize=seed % 3 != 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inner", "outer"),
    [("plus_times", "max_times"), ("max_plus", "log"), ("max_times", "plus_times")],
)
def test_other_pairs_of_semirings(inner, outer, kernels_or_plain):
    check(network(1, inner, output=(3,)), (outer, [0, 2]), given={1: 1})


@pytest.mark.slow
@pytest.mark.parametrize("labels", [[], [4], [0, 1, 2, 3, 4]])
def test_no_label_or_every_label_is_outer(labels):
    check(network(1, "log"), ("max_plus", labels))


def test_the_two_reductions_of_one_operand_keep_their_order():
    a = np.float32([[3, 0], [2, 2]])
    assert contract.einsum("ij->", a, outer=("max_times", "i")) == 4
    assert contract.einsum("ij->", np.int8(a), outer=("max_times", ["j"])) == 5
    assert np.isnan(contract.einsum("ij->", a - 1, outer=("max_times", "i")))
    value, winner = contract.decode("ij->", a[:0], semiring="log", outer=("max_plus", "i"))
    assert (value, winner) == (-INF, {"i": -1})


@pytest.mark.slow
@pytest.mark.parametrize("tile", [{0: 1}, {1: 1, 3: 1}, {0: 1, 1: 1, 2: 1, 3: 2, 5: 1}])
def test_tiles_of_inner_outer_and_output_labels(tile):
    net = network(4, "log", labels=7, operands=9, output=(5,))
    check(net, ("max_plus", [0, 2]), tile=tile)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [None, {0: 1, 1: 1, 3: 1}])
def test_the_gradient_holds_the_posteriors_of_the_best_outer_indices(tile):
    net, random = network(4, "log", zeros=0), np.random.default_rng(0)
    tables = [x + random.normal(size=x.shape).astype(np.float32) for x in net.tables]

    def ours(tables):
        outer = "max_plus", [0, 2]
        return contract.einsum(*net.arguments(tables), semiring="log", outer=outer, tile=tile)

    def enumerated(tables):
        return jax.nn.logsumexp(sum(net.factors(tables)), (1, 3, 4)).max()

    batch = [np.stack([x, 2 * x]) for x in tables]
    found, expected = (jax.jit(jax.vmap(jax.grad(f)))(batch) for f in (ours, enumerated))
    jax.tree.map(close, found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("job", [contract.einsum, contract.decode, None])
def test_max_bytes_holds_where_only_an_inner_label_can_be_cut(job):
    a = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    ask = {"semiring": "log", "outer": ("max_plus", "o"), "max_bytes": 900_000}

    def call(a):
        operands = a, a, a, a, a, a, a[:2]
        return (job or contract.einsum)("ij,ik,il,jk,jl,kl,oi->", *operands, **ask)

    function = jax.jit(call if job else jax.value_and_grad(call))
    assert function.lower(a).compile().memory_analysis().temp_size_in_bytes <= 900_000
    e = np.exp(np.float64(a))
    sums = np.einsum("ij,ik,il,jk,jl,kl,oi->o", e, e, e, e, e, e, e[:2], optimize=True)
    close(jax.tree.leaves(function(a))[0], np.log(sums.max()))


@pytest.mark.slow
def test_bands_and_an_inner_add_that_closes_over_a_value():
    random = np.random.default_rng(0)
    u, *diagonals = random.normal(size=(4, 6)).astype(np.float32)
    band = contract.banded(np.array(diagonals), (-1, 0, 2))
    terms = np.asarray(band.todense(-INF)) + u
    for axis, label in enumerate("ij"):
        scores = summed("log", terms, [axis])
        value, winner = contract.decode(
            "ij,j->", band, u, semiring="log", outer=("max_plus", label)
        )
        close(value, scores.max())
        assert winner == {label: scores.argmax()}

    @jax.jit
    def soft(t):
        ring = semiring.Semiring(
            "soft", add=lambda a, b: t * jnp.logaddexp(a / t, b / t), mul=jnp.add, zero=-INF, one=0
        )
        return contract.einsum("ij,j->", terms, u, semiring=ring, outer=("max_plus", "i"))

    close(soft(2.0), 2 * summed("log", (terms + u) / 2, [0]).max())


def test_a_plan_keeps_its_outer_labels_and_gives_its_path():
    net, outer = network(0, "log", labels=7, operands=8), ("max_plus", {1, 2})
    plan = contract.plan(*net.arguments(), semiring="log", outer=outer)
    path = json.loads(json.dumps(plan.path))
    again = contract.plan(*net.arguments(), semiring="log", outer=outer, optimize=path)
    assert again.operations == plan.operations
    assert "2 outer labels, reduced last in" in str(plan)
    close(pickle.loads(pickle.dumps(plan))(*net.tables), net.onto([1, 2]).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Promedas_70", "Segmentation_12", "Segmentation_13"])
def test_real_marginal_map(name, data, x64):
    file = np.load(data / "marginal_map" / f"{name}.npz")
    scopes, query = json.loads(str(file["scopes"])), file["query"]
    with np.errstate(divide="ignore"):
        arguments = [x for i, scope in enumerate(scopes) for x in (np.log(file[f"t{i}"]), scope)]
    value, winner = contract.decode(*arguments, [], semiring="log", outer=("max_plus", query))
    score = contract.einsum(*arguments, [], semiring="log", given=winner)
    assert set(winner) == set(query)
    np.testing.assert_allclose([value, score], file["ln_value"], rtol=1e-10)


@pytest.mark.parametrize(
    ("inner", "outer", "error", "message"),
    [
        ("log", ("max_times", "i"), ValueError, "differ in their mul"),
        ("log", ("min_plus", "i"), ValueError, "differ in their zero"),
        ("boolean", ("plus_times", "i"), ValueError, "differ in their elements"),
        ("log", (semiring.top_k("max_plus", 2), "i"), ValueError, "differ in their elements"),
        (semiring.tempered("max_plus", 2), ("max_plus", "i"), ValueError, "no tempered"),
        ("log", ("max_plus", "j"), ValueError, "the output label 'j'"),
        ("log", ("max_plus", ["k"]), ValueError, "outer= names label 'k'"),
        ("log", ("max_plus", 0), TypeError, "takes a list of labels"),
        ("log", "max_plus", TypeError, "a semiring and a list of labels"),
        ("max_plus", ("log", "i"), ValueError, "an outer semiring whose add is max or min"),
    ],
)
def test_semirings_and_labels_that_do_not_fit_are_refused(inner, outer, error, message):
    with pytest.raises(error, match=message):
        contract.decode("ij->j", np.ones((2, 3)), semiring=inner, outer=outer)
