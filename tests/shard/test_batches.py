"""Every function under plain `jit` with its batch cut, read from the compiled program."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from meshing import collective_names, collectives, compiled, lies, mesh_of, operands_for, put

import contract
import semiring
from contract import banded, chain, closure, einsum, lattice, windows

pytestmark = pytest.mark.cpu_only
slow = pytest.mark.slow

BATCH, K = 24, 7
RANDOM = np.random.default_rng(0)
ROWS, COLUMNS = np.divmod(RANDOM.permutation(K * K)[:20], K)
LENGTHS = RANDOM.integers(1, 6, BATCH)
DOWNWARD = ROWS < COLUMNS


class Job(NamedTuple):
    """`function(ring, x, w)`, of a batch of items of one shape and of weights that they share."""

    function: Callable
    item: tuple[int, ...]
    shared: tuple[int, ...] = ()


def graph(w):
    return contract.sparse(w, ROWS, COLUMNS, (K, K))


def decaying(x):
    """Weights whose closure converges in max-plus and in log."""
    return -abs(x) - 3


def sources_of(x):
    return (abs(x) * 1000).astype(int) % K


def aligned(ring, x, w, **options):
    return lattice({(1, 1): x, (1, 0): w[0], (0, 1): w[1]}, semiring=ring, **options)


def distances(_, x, w, **options):
    options |= {"map": lambda a, b: (a - b) ** 2, "reduce": jnp.minimum, "identity": jnp.inf}
    return contract.map_reduce("bid,jd->bij", x, w, **options)


JOBS = {
    "chain": Job(lambda r, x, w: chain(w[0], w, x, semiring=r, lengths=LENGTHS), (5, K), (K, K)),
    "own transitions": Job(lambda r, x, w: chain(w[0], x, w, semiring=r), (1, K, K), (5, K)),
    "banded chain": Job(
        lambda r, x, w: chain(w[0], banded(w, (1, 2)), x, semiring=r), (3, K), (2, K)
    ),
    "sparse chain": Job(lambda r, x, w: chain(0, graph(w), x, semiring=r), (3, K), (20,)),
    "lattice": Job(aligned, (5, 6), (2,)),
    "lattice in a band": Job(
        functools.partial(aligned, band=1, lengths=(LENGTHS, LENGTHS)), (5, 6), (2,)
    ),
    "closure": Job(lambda r, x, w: closure(decaying(x * w), semiring=r), (K, K)),
    "sparse closure": Job(lambda r, x, w: closure(graph(decaying(x * w)), semiring=r), (20,)),
    "sources of a batch": Job(
        lambda r, x, w: closure(graph(decaying(x * w)), semiring=r, sources=[1, 2]), (20,)
    ),
    "sources": Job(
        lambda r, x, w: closure(graph(decaying(w)), semiring=r, sources=sources_of(x)), (), (20,)
    ),
    "sources without a cycle": Job(
        lambda r, x, w: closure(
            contract.sparse(w[DOWNWARD], ROWS[DOWNWARD], COLUMNS[DOWNWARD], (K, K)),
            semiring=r,
            sources=sources_of(x),
        ),
        (),
        (20,),
    ),
    "dense sources": Job(
        lambda r, x, w: closure(decaying(w), semiring=r, sources=sources_of(x)), (), (K, K)
    ),
    "power": Job(lambda r, x, w: contract.power(x * w, 3, semiring=r), (K, K)),
    "windows": Job(
        lambda r, x, w: einsum("bicp,pco->bio", windows(x, 3, 1, padding="same"), w, semiring=r),
        (9, 2),
        (3, 2, 4),
    ),
    "shared band": Job(
        lambda r, x, w: einsum("bi,ij->bj", x, banded(w, (0, 1)), semiring=r), (K,), (2, K)
    ),
    "own bands": Job(
        lambda r, x, w: einsum("bij,j->bi", banded(x, (0, 1)), w, semiring=r), (2, K), (K,)
    ),
    "shared graph": Job(lambda r, x, w: einsum("bi,ij->bj", x, graph(w), semiring=r), (K,), (20,)),
    "shared graph and features": Job(
        lambda r, x, w: einsum("ij,bjf->bif", graph(w), x, semiring=r), (K, 3), (20,)
    ),
    "own edges": Job(lambda r, x, w: einsum("bij,j->bi", graph(x), w, semiring=r), (20,), (K,)),
}
SELECTING = {
    "map_reduce": Job(distances, (5, 3), (4, 3)),
    "nearest": Job(functools.partial(distances, return_index=True), (5, 3), (4, 3)),
    "path": Job(lambda r, x, w: chain(0, w, x, semiring=r, return_path=True), (5, K), (K, K)),
    "walk": Job(functools.partial(aligned, return_path=True), (5, 6), (2,)),
    "routes": Job(
        lambda r, x, w: closure(decaying(x * w), semiring=r, return_predecessors=True), (K, K)
    ),
    "eigen": Job(lambda r, x, w: contract.eigen(x * w, semiring=r), (K, K)),
    "decoded windows": Job(
        lambda r, x, w: contract.decode("bijpq,pq->bij", windows(x, (2, 2)), w, semiring=r),
        (4, 5),
        (2, 2),
    ),
    "decoded graph": Job(
        lambda r, x, w: contract.decode("bi,ij->bj", x, graph(w), semiring=r), (K,), (20,)
    ),
}
SOFT = semiring.tempered("max_plus", 0.5)
QUICK = [("chain", "log", "explicit"), ("shared graph", "max_plus", "explicit")]


def check(job, ring, mesh, axes="x"):
    """The results and gradients are those of one device, and only shared weights' travel."""
    random = np.random.default_rng(1)
    x = random.standard_normal((BATCH, *job.item), np.float32)
    w = random.standard_normal(job.shared, np.float32)

    def loss(x, w):
        results = jax.tree.leaves(job.function(ring, x, w))
        return jnp.sin(jnp.where(jnp.isfinite(results[0]), results[0], 0)).sum(), results

    step = jax.grad(loss, (0, 1), has_aux=True)
    with jax.set_mesh(mesh):
        operands = put(x, mesh, axes), put(w, mesh)
        program = compiled(step, *operands)
        found = program(*operands)
    assert {name for name, _ in collectives(program)} <= {"all-reduce"}
    assert all(size <= 3 * max(np.size(w), K * K) for _, size in collectives(program))
    assert all(lies(result, mesh, axes) for result in found[1])
    for actual, expected in zip(*map(jax.tree.leaves, (found, jax.jit(step)(x, w)))):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def cases():
    """Each job once, with the semirings and the kinds of axes in turn."""
    yield from QUICK
    for number, name in enumerate(JOBS | SELECTING):
        ring = "log" if name in JOBS and (number % 2 or "cycle" in name) else "max_plus"
        yield pytest.param(name, ring, ("auto", "explicit")[number // 2 % 2], marks=slow)


@pytest.mark.parametrize(("name", "ring", "kinds"), list(cases()))
def test_no_function_gathers(name, ring, kinds):
    check((JOBS | SELECTING)[name], ring, mesh_of(4, kinds=kinds))


@slow
@pytest.mark.parametrize("name", ["sources", "shared graph", "own bands"])
def test_nor_does_the_plain_lowering(name):
    with contract.backend("plain"):
        check(JOBS[name], "max_plus", mesh_of(4))


LAYOUTS = {
    "uneven stride": Job(
        lambda r, x, w: einsum("bip,p->bi", windows(x, 3, 1, stride=3), w, semiring=r), (11,), (3,)
    ),
    "time first": Job(
        lambda r, x, w: einsum("ibp,p->bi", windows(x.T, 3, 0, stride=2), w, semiring=r),
        (11,),
        (3,),
    ),
    "band times columns": Job(
        lambda r, x, w: einsum("ij,jb->bi", banded(w, (0, 1)), x.T, semiring=r), (K,), (2, K)
    ),
    "batch last in a step": Job(
        lambda r, x, w: einsum("bic,io,bic->bo", x, w, x, semiring=r), (14, 2), (14, 3)
    ),
    "graph times features, batch last": Job(
        lambda r, x, w: einsum("ij,jfb->bif", graph(w), x.T, semiring=r), (3, K), (20,)
    ),
    "graph after a sum": Job(
        lambda r, x, w: einsum("cbi,ik->bk", x.swapaxes(0, 1), graph(w), semiring=r), (3, K), (20,)
    ),
}


@slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_nor_does_any_layout_of_the_batch(name, lowering):
    check(LAYOUTS[name], "log" if lowering == "plain" else "max_plus", mesh_of(4))


@slow
def test_nor_does_a_tempered_semiring():
    check(JOBS["chain"], SOFT, mesh_of(4, kinds="explicit"))


@slow
@pytest.mark.parametrize("axes", ["x", ("y", "x")])
def test_a_mapped_batch_on_some_axes_of_a_mesh(axes):
    """Each graph is shared by a run of sources, which several portions divide."""

    def mapped(ring, x, w):
        def one(x):
            return closure(graph(decaying(x * w)), semiring=ring, sources=[0, 3, 4])

        return jax.vmap(one)(x)

    check(Job(mapped, (20,)), "max_plus", mesh_of(2, 4, kinds="explicit"), axes)


@slow
def test_fewer_graphs_than_devices():
    mesh, x = mesh_of(4), np.random.default_rng(0).random((2, 20), np.float32)

    def total(x):
        found = closure(graph(x), semiring="min_plus", sources=np.arange(6))
        return jnp.minimum(found, 9).sum()

    step = jax.jit(jax.value_and_grad(total))
    for actual, expected in zip(step(put(x, mesh)), step(x)):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@slow
def test_draws_and_ranked_paths_keep_the_batch_behind_their_own_axes():
    mesh, ring = mesh_of(4, kinds="explicit"), semiring.top_k("max_plus", 2)
    x, w = (RANDOM.standard_normal(shape, np.float32) for shape in ((8, 5, K), (K, K)))

    def paths(x):
        draws = contract.sample_chain(jax.random.key(0), 0, w, x, shape=3)
        return draws, chain(0, w, x, semiring=ring, return_path=True)[1]

    program = compiled(paths, put(x, mesh, "x"))
    assert collectives(program) == []
    for actual, expected in zip(program(put(x, mesh, "x")), paths(x)):
        assert lies(actual, mesh, None, "x")
        np.testing.assert_array_equal(actual, expected)


@slow
@pytest.mark.parametrize(
    ("equation", "weights", "ring", "kinds"),
    [
        ("bi,ij,j->b", lambda w: (w, w[0]), "log", "explicit"),
        ("bi,ij->bj", lambda w: (banded(abs(w[:2]), (0, 1)),), "plus_times", "auto"),
        ("bi,ij->jb", lambda w: (graph(w.ravel()[:20]),), "log", "auto"),
    ],
)
def test_a_key_gives_the_same_samples_of_a_cut_batch(equation, weights, ring, kinds):
    mesh, random = mesh_of(4, kinds=kinds), np.random.default_rng(2)
    x, w = random.random((BATCH, K), np.float32), random.standard_normal((K, K), np.float32)

    def draws(x):
        return contract.sample(
            jax.random.key(0), equation, x, *weights(w), semiring=ring, shape=300
        )

    program = compiled(draws, put(x, mesh, "x"))
    assert all(name == "all-reduce" and size == 1 for name, size in collectives(program))
    jax.tree.map(np.testing.assert_array_equal, program(put(x, mesh, "x")), draws(x))


@slow
@pytest.mark.default_backend
@pytest.mark.parametrize("is_sparse", [False, True])
def test_marginals_and_best_terms_of_a_cut_batch(is_sparse):
    mesh, random = mesh_of(4, kinds="explicit"), np.random.default_rng(3)
    x, w = (random.standard_normal(shape, np.float32) for shape in ((BATCH, K), (K, K)))
    w = graph(w.ravel()[:20]) if is_sparse else w

    def answers(x):
        return (
            contract.marginals("bi,ij->b", x, w, semiring="max_plus"),
            contract.marginals("bi,ij->b", x, w, semiring="log", of="j"),
            contract.decode("bi,ij->b", x, w, semiring=semiring.top_k("max_plus", 2)),
            contract.decode("bi,ij,bj,jk->b", x, w, x, w, semiring="max_plus"),
        )

    program = compiled(answers, put(x, mesh, "x"))
    assert all(size % BATCH for _, size in collectives(program))  # Only shared marginals travel.
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    jax.tree.map(close, program(put(x, mesh, "x")), answers(x))


@slow
@pytest.mark.parametrize(
    ("name", "dtype", "devices", "kinds"),
    [
        ("log", "float32", 8, "auto"),
        ("max_plus", "float32", 6, "explicit"),
        ("min_plus", "int32", 3, "auto"),
    ],
)
def test_the_marginals_of_shared_weights_are_added_without_a_gather(name, dtype, devices, kinds):
    mesh = mesh_of(devices, kinds=kinds)
    x, w = operands_for(name, "bi,ij->b", {"b": BATCH, "i": 20, "j": 30}, dtype=dtype, special=0.01)

    def shared(x):
        return contract.marginals("bi,ij->b", x, w, semiring=name)[1]

    program = compiled(shared, put(x, mesh, "x"))
    assert "all-gather" not in collective_names(program)
    assert max(size for _, size in collectives(program)) == w.size
    expected = reference.marginals(name, "bi,ij->b", x, w)[1]
    found = reference.real(name, program(put(x, mesh, "x")))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@slow
@pytest.mark.parametrize("name", ["log", "max_plus"])
def test_the_gradient_of_shared_marginals_with_ties_and_an_empty_portion(name):
    mesh, random = mesh_of(6), np.random.default_rng(4)
    x = random.integers(0, 3, (BATCH, K)).astype(np.float32)
    x[:4], w = -np.inf, random.standard_normal((K, K), np.float32)
    gradient = jax.grad(lambda x: contract.marginals("bi,ij->b", x, w, semiring=name)[1].sum())
    shares = np.exp(x) if name == "log" else np.arange(BATCH)[:, None] == x.argmax(0)
    found = jax.jit(gradient)(put(x, mesh, "x"))
    np.testing.assert_allclose(found, K * shares / shares.sum(0), rtol=1e-5)


@slow
@pytest.mark.default_backend
def test_a_mapped_batch_of_evidence_of_keys_and_of_graphs():
    mesh, w = mesh_of(4, kinds="explicit"), RANDOM.standard_normal((K, K), np.float32)

    @jax.vmap
    def answers(i):
        value = einsum("ij,jk->", w, w, semiring="max_plus", given={"k": i})
        own = contract.sparse(i * w[0], (ROWS[:K] + i) % K, COLUMNS[:K], (K, K))
        product = contract.matmul(own, w, semiring="max_plus")
        return value, product, contract.sample(jax.random.key(i), "ij->", w, semiring="log")

    indices = LENGTHS.astype(np.int32)
    program = compiled(answers, put(indices, mesh, "x"))
    assert collectives(program) == []
    jax.tree.map(np.testing.assert_array_equal, program(put(indices, mesh, "x")), answers(indices))
