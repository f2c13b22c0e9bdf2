import re

import jax
import numpy as np
import pytest
import scipy.sparse
from graphs import (
    INF,
    check_unit_flow,
    cooling,
    directed,
    log_path,
    multigraph,
    problem,
    shortest,
    widest,
)
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from meshing import compiled
from numpy.testing import assert_allclose, assert_array_equal

import contract
from contract.execution.tiles import limits
from shard import closure

pytestmark = [pytest.mark.also_default_backend, pytest.mark.cpu_only]

MESHES = {
    "default": lambda: None,
    "line of 3": lambda: Mesh(np.array(jax.devices()[:3]), ("x",)),
    "2x4": lambda: jax.make_mesh((2, 4), ("x", "y")),
    "3x2": lambda: Mesh(np.array(jax.devices()[:6]).reshape(3, 2), ("x", "y")),
}


@pytest.mark.parametrize(
    ("mesh", "n"), [("default", 3), ("line of 3", 50), ("2x4", 5), ("3x2", 50)]
)
def test_any_size_on_any_mesh(mesh, n):
    a = np.stack([directed(n, n, 1.5 / n, low=low) for low in (0, -3)])
    found = closure(a, semiring="min_plus", mesh=MESHES[mesh]())
    assert_array_equal(found, [shortest(x) for x in a])


@pytest.mark.parametrize("name", ["boolean", "plus_times", "log"])
def test_semirings(name):
    a, expected = problem(name, 0, 21)
    assert_allclose(closure(a, semiring=name, mesh=MESHES["2x4"]()), expected, 2e-5, 1e-6)


def test_sparse_input():
    a = directed(1, 22)
    edges = scipy.sparse.coo_array((a[a < INF], np.nonzero(a < INF)), a.shape)
    assert_array_equal(closure(edges, semiring="min_plus", mesh=MESHES["2x4"]()), shortest(a))


@pytest.mark.slow
def test_nan_spreads_only_along_stored_edges():
    a = contract.sparse([1.0, np.nan, 2.0], [0, 1, 3], [1, 2, 0], (5, 5))
    expected = shortest(np.nan_to_num(a.todense(INF), nan=0, posinf=INF))
    expected[[0, 1, 3], 2] = np.nan
    assert_array_equal(closure(a, semiring="min_plus", mesh=MESHES["2x4"]()), expected)


@pytest.mark.parametrize("mesh", ["2x4", "line of 3"])
def test_repeated_sparse_integers(mesh):
    (edges, a), mesh = multigraph(1, 24), MESHES[mesh]()
    found = closure(edges, semiring="min_plus", mesh=mesh)
    assert found.addressable_shards[0].data.size == a.size // mesh.size
    assert_array_equal(found, shortest(a))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        closure(edges * (2**22 + 1), semiring="min_plus", mesh=mesh)
    with pytest.raises(ValueError, match="BSR"):
        closure(edges.tobsr(), semiring="min_plus", mesh=mesh)


def test_narrow_integers_need_no_transfer_and_are_widened():
    mesh = MESHES["line of 3"]()
    a = np.uint8([[255, 200, 255], [255, 255, 200], [255, 255, 255]])
    a = jax.device_put(a, NamedSharding(mesh, P("x")))
    with jax.transfer_guard("disallow"):
        found = closure(a, semiring="min_plus")
    assert np.asarray(found)[:, 2].tolist() == [400, 200, 0]


def test_the_limits_are_those_of_one_device(monkeypatch):
    def lone(n):
        return closure(scipy.sparse.coo_array((n, n)), semiring="min_plus", mesh=MESHES["2x4"]())

    with pytest.raises(contract.PlanError, match="closure: it needs"):
        lone(10**6)
    monkeypatch.setattr(limits, "device_memory", lambda: 4 * 64**2)
    assert lone(64).shape == (64, 64)
    with pytest.raises(contract.PlanError, match="on one device"):
        lone(63)  # whose result is replicated


@pytest.mark.slow
def test_log_gradients_at_large_logarithms():
    mesh, n = MESHES["3x2"](), 300
    gradient = jax.jit(jax.grad(lambda a: closure(a, semiring="log", mesh=mesh)[0, -1]))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for weight in 1e4, 1e9:
            assert_allclose(gradient(log_path(n, weight)), np.eye(n, k=1), atol=2e-4)
        for a in cooling(n):
            check_unit_flow(gradient(a))


@pytest.mark.parametrize("spec", [P("x"), P("x", "y")])
def test_no_device_holds_the_whole_matrix(spec):
    n, mesh = 200, jax.make_mesh((8,) if len(spec) == 1 else (2, 4), tuple(spec))
    a = jax.device_put(directed(2, n), NamedSharding(mesh, spec))
    program = compiled(lambda a: closure(a, semiring="min_plus"), a)
    found = program(a)
    assert {shard.data.size for shard in found.addressable_shards} == {n * n // 8}
    shapes = re.findall(r"f32\[([\d,]+)\]", program.as_text())
    assert max(np.prod([int(x) for x in shape.split(",")]) for shape in shapes) == n * n // 8
    assert_array_equal(found, shortest(np.asarray(a)))


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "n"), [("default", 4001), ("2x4", 4001), ("2x4", 4002)])
@pytest.mark.default_backend
def test_a_size_that_does_not_divide_needs_no_copy_of_the_matrix(mesh, n):
    a = jax.ShapeDtypeStruct((n, n), "float32")
    program = compiled(lambda a: closure(a, semiring="min_plus", mesh=MESHES[mesh]()), a)
    assert program.memory_analysis().temp_size_in_bytes < 4 * n * n / 2


@pytest.mark.parametrize(
    ("mesh", "n", "name"),
    [
        ("2x4", 22, "min_plus"),
        pytest.param("default", 40, "min_plus", marks=pytest.mark.slow),
        pytest.param("3x2", 19, "max_min", marks=pytest.mark.slow),
        pytest.param("line of 3", 2, "max_min", marks=pytest.mark.slow),
    ],
)
@pytest.mark.default_backend
def test_predecessors_give_best_routes_despite_cycles_that_cost_nothing(mesh, n, name):
    a = np.stack([directed(seed, n, min(1, 4 / n), high=2) for seed in range(2)])
    is_sum = name == "min_plus"
    a, product = (a, np.sum) if is_sum else (np.where(a < INF, a, -INF), np.min)
    found, table = closure(a, semiring=name, mesh=MESHES[mesh](), return_predecessors=True)
    assert table.dtype == np.int32 and table.sharding == found.sharding
    for edges, best, before in zip(a, np.asarray(found), np.asarray(table)):
        assert_array_equal(best, shortest(edges) if is_sum else widest(edges))
        assert_array_equal(before < 0, np.isinf(best) | np.eye(n, dtype=bool))
        for i, j in np.argwhere(before >= 0):
            route = [j]
            while route[0] != i and len(route) <= n:
                route.insert(0, before[i, route[0]])
            assert route[0] == i and product(edges[route[:-1], route[1:]]) == best[i, j]


@pytest.mark.slow
@pytest.mark.default_backend
def test_predecessors_of_unbounded_distances_and_of_sparse_input():
    a = np.full((5, 5), INF, np.float32)
    a[[0, 1, 2, 2, 4], [1, 2, 1, 3, 0]] = 1, -3, 1, 1, 2
    edges = scipy.sparse.coo_array((a[a < INF], np.nonzero(a < INF)), a.shape)
    options = {"semiring": "min_plus", "return_predecessors": True}
    _, table = closure(edges, mesh=MESHES["2x4"](), **options)
    assert table[4].tolist() == [4, 1, 2, 3, -1]
    assert_array_equal(table, contract.closure(a, **options)[1])
    with pytest.raises(ValueError, match="no predecessors"):
        closure(a, semiring="log", return_predecessors=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["min_plus", "log"])
def test_gradients_match_one_device(name):
    a = np.random.default_rng(0).uniform(3, 40, (10, 10)).astype(np.float32)
    a = -a if name == "log" else a
    mesh = MESHES["3x2"]()
    found = jax.grad(lambda a: closure(a, semiring=name, mesh=mesh)[1].sum())(a)
    expected = jax.grad(lambda a: contract.closure(a, semiring=name)[1].sum())(a)
    assert_allclose(found, expected, atol=1e-4)


def test_one_device_calls_on_batches_that_are_cut():
    mesh = MESHES["2x4"]()
    a = np.stack([directed(seed, 4, 0.6) for seed in range(8)])

    def both(a):
        distances = contract.closure(a, semiring="min_plus")
        return distances, contract.chain(0, a[:, None], a, semiring="min_plus")

    expected = both(a)
    a = jax.device_put(a, NamedSharding(mesh, P("y")))
    for function in both, jax.jit(jax.shard_map(both, mesh=mesh, out_specs=P("y"))):
        jax.tree.map(assert_array_equal, function(a), expected)


@pytest.mark.slow
def test_log_gradients_of_a_batch_that_is_cut():
    mesh = MESHES["2x4"]()
    a = np.stack([log_path(4, weight) for weight in (1, 1e9)])
    a = jax.device_put(a, NamedSharding(mesh, P("x")))

    def total(a):
        return contract.closure(a, semiring="log")[..., 0, 3].sum()

    gradient = jax.grad(total)
    with jax.set_mesh(mesh):
        for mapped in jax.shard_map(gradient, out_specs=P("x")), jax.vmap(gradient):
            assert_allclose(jax.jit(mapped)(a), [np.eye(4, k=1)] * 2, atol=1e-5)
        slopes = jax.jit(lambda a: jax.jvp(jax.vmap(total), (a,), (jax.numpy.ones_like(a),))[1])(a)
    assert_allclose(slopes, [3, 3], rtol=1e-5)
