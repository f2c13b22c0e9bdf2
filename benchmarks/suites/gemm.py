"""Tropical matrix products beside tropical-gemm, with `jnp.dot` for scale."""

import compileall
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tropical_gemm

import contract
import semiring
from benchmarks.timing import Case

_FIRST_CALL = """
import time, jax, jax.numpy as jnp
a = jnp.ones((512, 512)).block_until_ready()
times = [time.perf_counter()]
import contract, semiring
times.append(time.perf_counter())
for ring in "max_plus", semiring.Semiring(
    "mine", add=jnp.maximum, mul=lambda a, b: jnp.maximum(a + b - 1, 0), zero=0, one=1
):
    contract.matmul(a, a, semiring=ring).block_until_ready()
    times.append(time.perf_counter())
spans = (after - before for before, after in zip(times, times[1:]))
print("import {:.2f} s; first call {:.2f} s; with a new semiring {:.2f} s".format(*spans))
"""


def _same(ours: Any, theirs: Any) -> None:
    np.testing.assert_array_equal(ours, np.reshape(theirs, ours.shape))


def _square(name: str, dtype: str, n: int) -> Case:
    a, b = np.random.default_rng(n).standard_normal((2, n, n)).astype(dtype)
    x, y = jnp.asarray(a), jnp.asarray(b)
    stem, suffix = name.replace("_", "") + "_matmul", "_f64" * (dtype == "float64")
    # Its product with argmax is tropical-gemm's fastest entry point.
    with_argmax = getattr(tropical_gemm, f"{stem}_with_argmax{suffix}")
    peers = {"tropical-gemm": lambda: with_argmax(a, b)[0], "jnp.dot": partial(jnp.dot, x, y)}
    ours = partial(contract.einsum, "ij,jk->ik", x, y, semiring=name)
    return Case(f"{name} {dtype} {n}", ours, peers, _same, n**3)


def _integers(n: int) -> Case:
    random = np.random.default_rng(n)
    a, b = random.integers(0, 1000, (2, n, n), np.int32)
    missing = random.random((2, n, n)) < 0.1
    x, y = jnp.where(missing, np.iinfo(np.int32).max, np.stack([a, b]))
    # tropical-gemm's sums wrap, so it gets a finite stand-in for "no edge".
    a, b = np.where(missing, np.int32(10**9), np.stack([a, b]))
    peers = {"tropical-gemm": partial(tropical_gemm.minplus_matmul_i32, a, b)}
    ours = partial(contract.einsum, "ij,jk->ik", x, y, semiring="min_plus")
    return Case(f"min_plus int32 {n}, 10% infinite", ours, peers, _same, n**3)


def _layouts(n: int) -> Iterator[Case]:
    x, y = jax.random.normal(jax.random.key(0), (2, 4, n, n))
    product = partial(contract.einsum, semiring="max_plus")
    pairs = list(zip(x, y))
    for equation in ("ji,jk->ik", "ij,kj->ik", "ji,kj->ki"):
        plain = {"plain layout": partial(product, "ij,jk->ik", *pairs[0])}
        yield Case(f"{equation} {n}", partial(product, equation, *pairs[0]), plain, terms=n**3)
    plain = {"plain layout": lambda: [product("ij,jk->ik", *pair) for pair in pairs]}
    yield Case(f"bij,bjk->bik 4x{n}", partial(product, "bij,bjk->bik", x, y), plain, terms=4 * n**3)
    inner = x.swapaxes(0, 1), y.swapaxes(0, 1)
    yield Case(
        f"ibj,kbj->bik 4x{n}", partial(product, "ibj,kbj->bik", *inner), plain, terms=4 * n**3
    )


def _beside_einsum(name: str, n: int) -> Case:
    x, y = jax.random.normal(jax.random.key(0), (2, n, n), np.float32)
    ours = partial(contract.einsum, "ij,jk->ik", x, y, semiring=name)
    return Case(f"eager {name} {n}", ours, {"jnp.einsum": partial(jnp.einsum, "ij,jk->ik", x, y)})


def _start_up() -> str:
    for package in contract, semiring:  # as an installer does
        compileall.compile_dir(package.__path__[0], quiet=1)
    return subprocess.check_output([sys.executable, "-c", _FIRST_CALL], text=True).strip()


def cases() -> Iterator[Case]:
    for n in (512, 1024):
        yield from _layouts(n)
    yield from (_beside_einsum("plus_times", n) for n in (8, 512, 2048))
    small = _beside_einsum("max_plus", 8)
    yield Case(small.name, small.ours, small.peers, note=_start_up)
    yield from map(_integers, (512, 1023, 2048))
    yield from (_square("max_plus", "float32", n) for n in (512, 1024, 2047, 4096))
    yield from (_square("min_plus", "float32", n) for n in (777, 2048))
    with jax.enable_x64():
        yield from (_square("max_plus", "float64", n) for n in (512, 1024, 4096))
        yield from (_square("min_plus", "float64", n) for n in (777, 2047))
