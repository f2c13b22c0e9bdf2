"""Every function under plain `jit` with its batch cut, read from the compiled program."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from meshing import collectives, compiled, lies, mesh_of, put

import contract
import semiring
from contract import banded, chain, closure, einsum, lattice, windows

pytestmark = pytest.mark.cpu_only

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
    "decoded graph": Job(
        lambda r, x, w: contract.decode("bi,ij->bj", x, graph(w), semiring=r), (K,), (20,)
    ),
}
SOFT = semiring.tempered("max_plus", 0.5)
QUICK = {
    ("chain", "log", "explicit"),
    ("lattice", "max_plus", "auto"),
    ("sources", "max_plus", "explicit"),
    ("shared graph", "max_plus", "auto"),
}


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
    for number, name in enumerate(JOBS | SELECTING):
        for turn, ring in enumerate(("max_plus", "log")[: 1 + (name in JOBS)]):
            for kinds in "auto", "explicit":
                is_quick = (name, ring, kinds) in QUICK
                if is_quick or (number + turn) % 2 == (kinds == "auto") or ALL:
                    yield pytest.param(
                        name, ring, kinds, marks=() if is_quick else pytest.mark.slow
                    )


ALL = True


@pytest.mark.parametrize(("name", "ring", "kinds"), list(cases()))
def test_no_function_gathers(name, ring, kinds):
    check((JOBS | SELECTING)[name], ring, mesh_of(4, kinds=kinds))
