"""Each batched job with its gradient under plain `jit`, on two simulated devices beside one.

The devices share the same cores, so the best that cutting the batch can do is to cost nothing.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import contract
import semiring
from benchmarks.timing import Case
from contract import banded, chain, closure, einsum, lattice, windows

ENVIRONMENT = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
_VERTICES, _EDGES = 20_000, 200_000


def _close(ours: Any, theirs: Any) -> None:
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-3 * abs(y).max())


def _case(name: str, job: Callable[..., Any], batch: Any, shared: Any) -> Case:
    """`job(batch, shared)`, where a shape stands for normal entries. Integers have no gradient."""
    random, mesh = np.random.default_rng(0), jax.sharding.Mesh(jax.devices()[:2], ("x",))
    x, w = (
        jnp.asarray(random.standard_normal(own, np.float32) if isinstance(own, tuple) else own)
        for own in (batch, shared)
    )
    moving = (0, 1) if x.dtype.kind == "f" else 1
    step = jax.jit(jax.value_and_grad(lambda x, w: job(x, w).mean(), moving))
    shardings = [NamedSharding(mesh, spec) for spec in (PartitionSpec("x"), PartitionSpec())]
    ours = partial(step, *jax.device_put([x, w], shardings))
    return Case(name, ours, {"one device": partial(step, x, w)}, _close)


def _jobs(ring: Any) -> dict[str, tuple[Callable[..., Any], Any, Any]]:
    ends = np.random.default_rng(0).integers(0, _VERTICES, (2, _EDGES))
    graph = contract.sparse(np.zeros(_EDGES, np.float32), *ends, (_VERTICES, _VERTICES))
    product = partial(einsum, semiring=ring)
    return {
        "matmul 2048x1024x1024": (partial(product, "bi,ij->bj"), (2048, 1024), (1024, 1024)),
        "chain 64x256, 32 states": (
            lambda x, w: chain(w[0], w, x, semiring=ring),
            (64, 256, 32),
            (32, 32),
        ),
        "chain 32x128, 200 states": (
            lambda x, w: chain(w[0], w, x, semiring=ring),
            (32, 128, 200),
            (200, 200),
        ),
        "lattice 32x256x256": (
            lambda x, w: lattice({(1, 1): x, (1, 0): w[0], (0, 1): w[1]}, semiring=ring),
            (32, 256, 256),
            (2,),
        ),
        "closure 16x128x128": (
            lambda x, w: closure(-abs(x * w) - 6, semiring=ring),
            (16, 128, 128),
            (),
        ),
        "power 16x128x128": (
            lambda x, w: contract.power(x * w, 5, semiring=ring),
            (16, 128, 128),
            (),
        ),
        "windows 8x64x64x8, 3x3": (
            lambda x, w: product("bhwcpq,pqco->bhwo", windows(x, (3, 3), (1, 2)), w),
            (8, 64, 64, 8),
            (3, 3, 8, 16),
        ),
        "band 128x8192, 9 diagonals": (
            lambda x, w: product("bi,ij->bj", x, banded(w, range(-4, 5))),
            (128, 8192),
            (9, 8192),
        ),
        "sparse 64x20000, 200000 edges": (
            lambda x, w: jnp.maximum(product("bi,ij->bj", x, graph.with_values(w)), -99),
            (64, _VERTICES),
            (_EDGES,),
        ),
        "sources 16 of 20000": (
            lambda x, w: jnp.maximum(
                closure(graph.with_values(-abs(w)), semiring=ring, sources=x), -99
            ),
            np.arange(16),
            (_EDGES,),
        ),
    }


def _distances(x: Any, w: Any) -> Any:
    options = {"map": lambda a, b: abs(a - b), "reduce": jnp.add, "identity": 0}
    return contract.map_reduce("bd,jd->bj", x, w, **options)


def cases() -> Iterator[Case]:
    for ring in "max_plus", "log":
        for name, job in _jobs(ring).items():
            if ring == "max_plus" or not name.startswith("sources"):
                yield _case(f"{ring} {name}", *job)
    for name, job in _jobs(semiring.tempered("max_plus", 0.5)).items():
        if name.startswith(("chain 64", "lattice")):
            yield _case(f"tempered {name}", *job)
    yield _case("map_reduce 1024x128x512", _distances, (1024, 128), (512, 128))
