"""`contract.einsum` on sharded operands, under plain `jit` and inside a user's shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshing import (
    SOFT,
    broadcast_product,
    collective_names,
    collectives,
    compiled,
    lies,
    mesh_of,
    operands_for,
    put,
)

import contract
import semiring
import shard

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(("shared", "kinds"), [(True, "explicit"), (False, "auto")])
@pytest.mark.parametrize(
    ("ring", "like"), [("max_plus", "max_plus"), ("log", "log"), (SOFT, "log")]
)
def test_training_gathers_nothing(ring, like, shared, kinds):
    mesh, random = mesh_of(4, kinds=kinds), np.random.default_rng(0)
    equation = "bi,ij->bj" if shared else "bij,bjk->bik"
    x = random.standard_normal((64, 20) if shared else (8, 16, 20), np.float32)
    w = random.standard_normal((20, 16) if shared else (8, 20, 16), np.float32)

    def step(product):
        def loss(x, w):
            y = product(x, w)
            return jnp.sin(y).sum(), y

        return jax.grad(loss, (0, 1), has_aux=True)

    expected = jax.jit(step(lambda x, w: broadcast_product(like, x, w)))(x, w)
    with jax.set_mesh(mesh):
        operands = put(x, mesh, "x"), put(w, mesh, None if shared else "x")
        program = compiled(
            step(lambda x, w: contract.einsum(equation, x, w, semiring=ring)), *operands
        )
        actual = program(*operands)
    # Only the shared weights' gradient travels.
    assert set(collective_names(program)) == ({"all-reduce"} if shared else set())
    assert all(size <= 2 * w.size for _, size in collectives(program))
    assert lies(actual[1], mesh, "x") and lies(actual[0][0], mesh, "x")
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("ring", "backend"), [(SOFT, "auto"), ("log", "plain")])
def test_loops_in_a_large_gradient_do_not_gather_the_batch(ring, backend):
    mesh = mesh_of(4)
    x, w = put(np.ones((1024, 256), "f"), mesh, "x"), put(np.ones((256, 512), "f"), mesh)

    def loss(x, w):
        return jnp.sin(contract.matmul(x, w, semiring=ring)).sum()

    with contract.backend(backend):
        program = compiled(jax.grad(loss, (0, 1)), x, w)
    assert set(collective_names(program)) == {"all-reduce"}


@pytest.mark.parametrize(("kinds", "batch"), [("auto", 6), ("explicit", 16), ("explicit", 2)])
def test_a_mapped_batch_on_one_axis_of_two_is_not_gathered(kinds, batch):
    mesh = mesh_of(2, 4, kinds=kinds)
    x, w = operands_for("min_plus", "bi,ij->", {"b": batch, "i": 5, "j": 3})
    layer = jax.vmap(lambda x, w: contract.matmul(x, w, semiring="min_plus"), (0, None))
    operands = put(x, mesh, "x"), put(w, mesh)
    program = compiled(layer, *operands)
    assert collectives(program) == []
    np.testing.assert_array_equal(
        program(*operands), reference.einsum("min_plus", "bi,ij->bj", x, w)
    )


@pytest.mark.parametrize(
    ("left", "right", "kinds"),
    [
        (P("x", "y"), P("y", "x"), "mixed"),
        (P(None, ("y", "x")), P(), "auto"),
        (P("y"), P(None, "y"), "explicit"),
    ],
)
def test_any_layout_gives_the_value(left, right, kinds):
    mesh = mesh_of(2, 4, kinds=kinds)
    a, b = operands_for("max_plus", "ij,jk->ik", {"i": 8, "j": 16, "k": 4})
    a[2, 15] = np.nan
    operands = put(a, mesh, *left), put(b, mesh, *right)
    value, winner = contract.decode("ij,jk->ik", *operands, semiring="max_plus")
    np.testing.assert_array_equal(value, reference.einsum("max_plus", "ij,jk->ik", a, b))
    np.testing.assert_array_equal(
        winner["j"], reference.winners("max_plus", "ij,jk->ik", a, b)["j"]
    )


def test_explicit_results_lie_as_the_operands_do():
    mesh = mesh_of(2, 4, kinds="explicit")
    a, b = operands_for("log", "ij,jk->ik", {"i": 2, "j": 3, "k": 4}, special=0)
    arguments = "ij,jk->ki", put(a, mesh, "x"), put(b, mesh, None, "y")
    value = contract.einsum(*arguments, semiring="log")
    assert value.sharding == NamedSharding(mesh, P("y", "x"))
    np.testing.assert_allclose(value, reference.einsum("log", "ij,jk->ki", a, b), atol=1e-5)
    left, right = contract.marginals(*arguments, semiring="log")
    assert lies(left, mesh, "x") and lies(right, mesh, None, "y")
    draws = contract.sample(jax.random.key(0), *arguments, semiring="log", shape=5)["j"]
    assert draws.shape == (5, 4, 2) and lies(draws, mesh, None, "y", "x")


@pytest.mark.parametrize("ring", ["max_plus", "plus_times", SOFT])
def test_inside_a_shard_map_the_result_varies_as_the_operands_do(ring):
    def without_a_collective(a, b):
        result = contract.einsum("ij,jk->ik", a, b, semiring=ring)
        assert jax.typeof(result).mat.varying == {"x", "y"}
        return result

    mapped = jax.shard_map(
        without_a_collective,
        mesh=mesh_of(2, 2, 2),
        in_specs=(P("x", "y"), P("y")),
        out_specs=P("x"),
    )
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(mapped, np.ones((4, 4), "f"), np.ones((4, 4), "f"))


@pytest.mark.default_backend
@pytest.mark.parametrize("name", ["max_plus", pytest.param("log", marks=pytest.mark.slow)])
def test_a_tiny_sum_along_a_cut_label(name):
    x = np.random.default_rng(0).standard_normal((8, 3), np.float32)
    x[5, 1] = np.nan
    found = contract.einsum("ij->j", put(x, mesh_of(4), "x"), semiring=name)
    np.testing.assert_allclose(found, reference.einsum(name, "ij->j", x), rtol=1e-6)


@pytest.mark.default_backend
@pytest.mark.parametrize("kinds", ["auto", pytest.param("explicit", marks=pytest.mark.slow)])
def test_a_tiny_product_of_residues(kinds):
    p, mesh = 2**31 - 1, mesh_of(4, kinds=kinds)
    x, ring = np.random.default_rng(0).integers(0, p, (4, 4), np.int32), semiring.modular(p)
    expected = (x.astype(object) @ x.astype(object) % p).tolist()
    assert contract.matmul(put(x, mesh, "x"), x, semiring=ring).tolist() == expected
    cut = {"mesh": mesh, "partition": {"j": "x"}}
    assert shard.einsum("ij,jk->ik", x, x, semiring=ring, **cut).tolist() == expected


@pytest.mark.default_backend
@pytest.mark.parametrize("function", [jax.lax.mulhi, lambda a, b: jax.lax.mulhi(b, a)])
def test_a_users_high_product(function):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 4), np.int32)
    a, b = (put(row, mesh_of(4), "x") for row in x)
    found = contract.map_reduce("i,j->i", a, b, map=function, reduce=jnp.add, identity=0)
    expected = (np.outer(*x.astype(np.int64)) >> 32).sum(1).astype(np.int32)
    np.testing.assert_array_equal(found, expected)
