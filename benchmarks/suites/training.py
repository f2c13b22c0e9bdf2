"""Decoding, gradients and log, with the temporary memory of each."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tropical_gemm

import contract
from benchmarks.timing import Case


def _case(name: str, function: Callable[..., Any], x: Any, y: Any, peers: dict[str, Any]) -> Case:
    jitted = jax.jit(function)

    def memory() -> str:
        usage = jitted.lower(x, y).compile().memory_analysis()
        return f"temporaries {usage.temp_size_in_bytes / (3 * x.nbytes):.1f}x operands and result"

    return Case(f"{name} {len(x)}", partial(jitted, x, y), peers, note=memory)


def _with_gradients(name: str, weights: jax.Array) -> Callable[..., Any]:
    def step(a: jax.Array, b: jax.Array) -> Any:
        value, pullback = jax.vjp(partial(contract.matmul, semiring=name), a, b)
        return value, pullback(weights)

    return step


def _at_size(n: int) -> Iterator[Case]:
    a, b, weights = np.random.default_rng(n).standard_normal((3, n, n), np.float32)
    x, y = jnp.asarray(a), jnp.asarray(b)
    argmax = partial(tropical_gemm.maxplus_matmul_with_argmax, a, b)

    def backward() -> Any:
        winners = argmax()[1].reshape(n, n)
        steps = tropical_gemm.backward_a, tropical_gemm.backward_b
        return [step(weights, winners, n) for step in steps]

    decode = partial(contract.decode, "ij,jk->ik", semiring="max_plus")
    yield _case("max_plus decode", decode, x, y, {"tropical-gemm": argmax})
    step = _with_gradients("max_plus", jnp.asarray(weights))
    yield _case("max_plus value and gradients", step, x, y, {"tropical-gemm": backward})

    log, dot = partial(contract.matmul, semiring="log"), {"jnp.dot": partial(jnp.dot, x, y)}
    band = jnp.abs(jnp.arange(n)[:, None] - jnp.arange(n)) < 20
    spiked = x.at[::200, 0].set(500), y.at[0, ::200].set(-1000)
    yield _case("log", log, x, y, dot)
    yield _case("log, banded", log, *jnp.where(band, jnp.stack([x, y]), -jnp.inf), dot)
    yield _case("log, a few hard outputs", log, *spiked, dot)
    yield _case("log value and gradients", _with_gradients("log", jnp.asarray(weights)), x, y, dot)

    # By blocks of rows, since the whole broadcast takes 34 GB at n = 2048.
    @jax.jit
    def broadcast(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.lax.map(lambda row: jax.nn.logsumexp(row[:, None] + b, 0), a, batch_size=64)

    wide = 1e4 * x, 1e4 * y
    yield _case("log, all outputs hard", log, *wide, {"logsumexp": partial(broadcast, *wide)})


def cases() -> Iterator[Case]:
    for n in (1024, 2048):
        yield from _at_size(n)
