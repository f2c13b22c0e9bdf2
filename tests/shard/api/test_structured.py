"""Windows, bands and sparse matrices in `shard.einsum`, against brute force on dense arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse
from jax.sharding import PartitionSpec as P
from meshing import SOFT, collective_names, compiled, held, lies, mesh_of, operands_for, put
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import contract
import semiring
import shard
from contract import PlanError, banded, sparse, windows
from contract.backends.target import current_target
from contract.primitives.edge_sort import sorted_pattern

pytestmark = pytest.mark.cpu_only
slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
N, EDGES = 6, 21
ROWS, COLUMNS = RANDOM.integers(0, N - 1, (2, EDGES))  # Some repeat, and the last vertex has none.


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def dense_graph(name, values):
    add, _, zero = reference.RINGS[name]
    whole = np.full((*values.shape[:-1], N, N), zero, float)
    add.at(whole, (..., ROWS, COLUMNS), values)
    return whole


def graph(values):
    return sparse(values, ROWS, COLUMNS, (N, N))


@pytest.mark.parametrize(
    ("name", "partition"),
    [
        ("max_plus", {"b": "x", "c": "y"}),
        pytest.param("log", {"o": "x", "b": "y"}, marks=slow),
        pytest.param("plus_times", None, marks=slow),
    ],
)
def test_windows_are_cut_along_their_other_labels(name, partition):
    x, w, mesh = normal(4, 9, 5), normal(3, 5, 3), mesh_of(2, 4, kinds="explicit")
    padded = np.pad(x, ((0, 0), (1, 1), (0, 0)), constant_values=reference.RINGS[name][2])
    arguments = "bicp,pco->bio", windows(x, 3, 1, padding="same"), w
    options = {"semiring": name, "mesh": mesh, "partition": partition}
    expected = reference.einsum(name, arguments[0], sliding_window_view(padded, 3, 1), w)
    assert_allclose(shard.einsum(*arguments, **options), expected, atol=1e-5)
    found = shard.marginals(*arguments, **options)
    for ours, alone in zip(found, contract.marginals(*arguments, semiring=name), strict=True):
        assert_allclose(ours, alone, rtol=1e-5, atol=1e-4)


@slow
def test_a_batch_of_bands_stays_where_it_lies():
    mesh, diagonals, v = mesh_of(4, kinds="explicit"), normal(8, 2, N), normal(N)
    whole = np.full((8, N, N), -np.inf)
    whole[:, range(N), range(N)] = diagonals[:, 0]
    whole[:, range(N - 2), range(2, N)] = diagonals[:, 1, 2:]

    def decode(x):
        return shard.decode("bij,j->bi", banded(x, (0, 2)), v, semiring="max_plus")

    program = compiled(decode, cut := put(diagonals, mesh, "x"))
    value, winner = program(cut)
    assert collective_names(program) == [] and lies(value, mesh, "x")
    assert_allclose(value, reference.einsum("max_plus", "bij,j->bi", whole, v), atol=1e-6)
    assert_array_equal(winner["j"], reference.winners("max_plus", "bij,j->bi", whole, v)["j"])


@pytest.mark.parametrize(
    ("name", "equation", "partition", "kinds"),
    [
        ("min_plus", "ij,i->j", {"i": ("y", "x")}, "explicit"),
        pytest.param("log", "ij,bj->bi", {"j": "x", "b": "y"}, "auto", marks=slow),
        pytest.param("max_plus", "bij,bj->i", {"j": "y", "b": "x"}, "mixed", marks=slow),
        pytest.param("plus_times", "ij,i,j->", {"i": "x", "j": "y"}, "auto", marks=slow),
        pytest.param("max_plus", "ij,jk,kb->ib", {"k": "x", "j": "y"}, "auto", marks=slow),
        pytest.param("min_plus", "bij,j->bij", {"b": "y"}, "explicit", marks=slow),
        pytest.param("log", "ij,jk->ik", None, "explicit", marks=slow),
    ],
)
def test_a_sparse_matrix_is_cut_by_its_edges(name, equation, partition, kinds):
    sizes, (labels, *others) = {"i": N, "j": N, "k": 2, "b": 3}, equation.split("-")[0].split(",")
    values = normal(*[3] * (len(labels) - 2), EDGES)
    dense = [normal(*map(sizes.get, own)) for own in others]
    options = {"semiring": name, "mesh": mesh_of(2, 4, kinds=kinds), "partition": partition}

    def product(a, *dense):
        return shard.einsum(equation, a, *dense, **options)

    expected = reference.einsum(name, equation, dense_graph(name, values), *dense)
    for function in product, jax.jit(product):
        assert_allclose(function(graph(values), *dense), expected, atol=1e-5)


@slow
@pytest.mark.parametrize("ring", ["max_plus", "log", SOFT, semiring.tempered("max_plus", 0.5)])
def test_gradients_keep_the_order_of_the_edges(ring):
    a, mesh = graph(normal(EDGES)), mesh_of(4)

    def gradient(einsum, **options):
        def loss(values, x):
            y = einsum("ij,j->i", a.with_values(values), x, semiring=ring, **options)
            return jnp.sin(y[:-1]).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(a.values, normal(N))

    found = gradient(shard.einsum, mesh=mesh, partition={"j": "x"})
    for ours, alone in zip(found, gradient(contract.einsum)):
        assert_allclose(ours, alone, atol=1e-5)


@slow
def test_a_graph_is_decoded_with_evidence_and_takes_scipy():
    values, v = normal(EDGES), normal(N)
    whole, options = dense_graph("max_plus", values), {"mesh": mesh_of(8), "semiring": "max_plus"}
    matrix = scipy.sparse.coo_array((values, (ROWS, COLUMNS)), (N, N))
    value, winner = shard.decode("ij,j->i", matrix, v, partition={"j": "x"}, **options)
    assert_allclose(value, reference.einsum("max_plus", "ij,j->i", whole, v), atol=1e-6)
    assert_array_equal(winner["j"], reference.winners("max_plus", "ij,j->i", whole, v)["j"])
    seen = shard.einsum("ij,j->i", matrix, v, given={"j": 2}, partition={"j": "x"}, **options)
    assert_allclose(seen, whole[:, 2] + v[2], atol=1e-6)
    v[2] = np.nan  # It reaches only the rows that have an edge in that column.
    seen = shard.einsum("ij,j->i", matrix, v, given={"j": 2}, partition={"j": "x"}, **options)
    assert_array_equal(seen, np.where(whole[:, 2] > -np.inf, np.nan, -np.inf))
    u = np.where(whole[:, 0] > -np.inf, 0, np.nan).astype(np.float32)
    seen = shard.einsum("ij,i->", matrix, u, given={"j": 0}, partition={"j": "x"}, **options)
    assert_allclose(seen, whole[:, 0].max(), atol=1e-6)


@slow
def test_a_graph_made_from_cut_arrays_is_never_gathered():
    mesh, v = mesh_of(3, kinds="explicit"), normal(N)

    def product(values, rows, columns):
        a = sparse(values, rows, columns, (N, N))
        return shard.einsum("i,ij->j", v, a, semiring="min_plus", scatter="j")

    lists = [put(x, mesh, "x") for x in (normal(EDGES), np.int32(ROWS), np.int32(COLUMNS))]
    program = compiled(product, *lists)
    assert collective_names(program) == ["all-to-all"]
    expected = reference.einsum("min_plus", "i,ij->j", v, dense_graph("min_plus", normal(EDGES)))
    assert_allclose(program(*lists), expected, atol=1e-6)


@slow
def test_a_device_holds_a_quarter_of_a_large_graph():
    n, edges = 10**5, 10**7
    values, ends = (jax.ShapeDtypeStruct((edges,), dtype) for dtype in ("float32", "int32"))
    operands = jax.ShapeDtypeStruct((n,), "float32"), sparse(values, ends, ends, (n, n))

    def bytes_of(einsum, **options):
        return held(
            compiled(lambda *x: einsum("i,ij->j", *x, semiring="min_plus", **options), *operands)
        )

    assert bytes_of(shard.einsum, mesh=mesh_of(8)) <= bytes_of(contract.einsum) / 4


@slow
@pytest.mark.parametrize("partition", [{"j": "y", "b": "x"}, {"i": ("x", "y")}])
def test_marginals_and_samples_of_a_graph(partition):
    arguments = "ij,bj,i->b", graph(normal(EDGES)), normal(3, N), normal(N)
    options = {"semiring": "log", "mesh": mesh_of(2, 4, kinds="explicit"), "partition": partition}
    terms = arguments[1].values + arguments[2][:, COLUMNS] + arguments[3][ROWS]
    found = shard.marginals(*arguments, **options)
    assert_allclose(found[0], np.logaddexp.reduce(terms, 0), atol=1e-5)
    weights = np.bincount(ROWS, np.exp(terms).sum(0), N)
    assert_allclose(np.exp(found[2]), weights, rtol=1e-5)
    assert_allclose(np.exp(shard.marginals(*arguments, of="i", **options)["i"]), weights, rtol=1e-5)
    draws = shard.sample(jax.random.key(0), *arguments, shape=4000, **options)
    chances = np.bincount(ROWS * N + COLUMNS, np.exp(terms[2]), N * N)
    counts = np.bincount(draws["i"][:, 2] * N + draws["j"][:, 2], minlength=N * N)
    assert_allclose(counts / 4000, chances / chances.sum(), atol=0.025)
    assert not counts[chances == 0].any()


@pytest.mark.parametrize("count", [1, 300])
def test_the_sort_on_a_device_is_stable_and_puts_padding_last(count):
    rows, columns = np.random.default_rng(count).integers(0, [[9], [4]], (2, count), np.int32)
    rows[5::7], columns[5::7] = 9, 4
    pattern = sorted_pattern(rows, columns, (9, 4), current_target())
    for found, own, others in (pattern.by_row, rows, columns), (pattern.by_column, columns, rows):
        order = np.lexsort((others, own))
        assert_array_equal(found.order, order)
        assert_array_equal(found.others, others[order])
        assert_array_equal(found.starts, np.searchsorted(own[order], range(len(found.starts))))


def test_a_plan_names_the_cut_of_the_edges_by_a_summed_label():
    edges = jax.ShapeDtypeStruct((8000,), "int32")
    a = sparse(jax.ShapeDtypeStruct((8000,), "float32"), edges, edges, (50, 50))
    plan = shard.plan("ij,j->i", a, normal(50), semiring="min_plus", mesh=mesh_of(8))
    for each in plan, pickle.loads(pickle.dumps(plan)):
        assert each.partition == {"j": ("x",)} and each.collective == "pmin"
        assert each.operand_specs == (P("x"), P(None))
        assert "Operand 0 is cut by its edges over x" in str(each)
    assert 1000 * 20 <= plan.bytes_per_device < 8000 * 4


@pytest.mark.parametrize(
    ("equation", "operand", "options", "message"),
    [
        ("ip->i", windows(normal(9), 3), {"partition": {"i": "x"}}, '"i" cannot be cut.*windows'),
        ("ip->i", windows(normal(9), 3), {"partition": {"p": "x"}}, '"p" cannot be cut'),
        ("ij->i", banded(normal(2, 8), (0, 1)), {"partition": {"j": "x"}}, "band of operand 0"),
        ("ij->i", banded(normal(2, 8), (0, 1)), {"partition": {}, "scatter": "i"}, "cannot be cut"),
        ("ij->i", graph(normal(EDGES)), {"partition": {"i": "x"}}, "Name a summed label"),
        ("ij->i", graph(normal(EDGES)), {"partition": {"j": "x"}, "outer": ("log", "j")}, "edges"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(equation, operand, options, message):
    with pytest.raises(PlanError, match=message):
        shard.einsum(equation, operand, semiring="max_plus", mesh=mesh_of(2), **options)


@slow
def test_marginal_map_and_the_k_best_terms_of_a_graph():
    values, x, options = normal(EDGES), normal(4, N), {"mesh": mesh_of(2, 2)}
    terms = x[:, :, None] + dense_graph("log", values)
    found = shard.einsum(
        "bi,ij->", x, graph(values), semiring="log", outer=("max_plus", "bi"), **options
    )
    assert_allclose(found, np.logaddexp.reduce(terms, 2).max(), rtol=1e-5)
    options |= {"semiring": semiring.top_k("max_plus", 2), "partition": {"i": "x"}}
    best, winners = shard.decode("i,ij->", x[0], graph(values), **options)
    order = np.argsort(-x[0, ROWS] - values)[:2]
    assert_allclose(best, (x[0, ROWS] + values)[order], rtol=1e-6)
    assert_array_equal((winners["i"], winners["j"]), (ROWS[order], COLUMNS[order]))


@slow
def test_a_matrix_with_one_edge_or_none():
    (v,) = operands_for("max_plus", "i->", {"i": 2}, special=0)
    options = {"semiring": "max_plus", "mesh": mesh_of(4), "partition": {"j": "x"}}
    for count in 0, 1, 2:
        a = sparse(np.ones(count, "f"), [0] * count, [1] * count, (2, 2))
        expected = [v[1] + 1 if count else -np.inf, -np.inf]
        assert shard.einsum("ij,j->i", a, v, **options).tolist() == expected
