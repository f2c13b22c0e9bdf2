import re

import jax
import numpy as np
import pytest
import scipy.sparse
from graphs import INF, directed, problem, shortest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import contract
from shard import closure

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


@pytest.mark.parametrize("spec", [P("x"), P("x", "y")])
def test_no_device_holds_the_whole_matrix(spec):
    n, mesh = 200, jax.make_mesh((8,) if len(spec) == 1 else (2, 4), tuple(spec))
    a = jax.device_put(directed(2, n), NamedSharding(mesh, spec))
    compiled = jax.jit(lambda a: closure(a, semiring="min_plus")).lower(a).compile()
    found = compiled(a)
    assert {shard.data.size for shard in found.addressable_shards} == {n * n // 8}
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    assert max(np.prod([int(x) for x in shape.split(",")]) for shape in shapes) == n * n // 8
    assert_array_equal(found, shortest(np.asarray(a)))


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
