"""Many shapes, dtypes, semirings and interfaces, each beside the jitted broadcast form."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import contract
from benchmarks.timing import Case

_FORMS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "max_plus": (jnp.max, jnp.add),
    "min_plus": (jnp.min, jnp.add),
    "max_times": (jnp.max, jnp.multiply),
    "max_min": (jnp.max, jnp.minimum),
    "min_max": (jnp.min, jnp.maximum),
    "log": (jax.nn.logsumexp, jnp.add),
    "boolean": (jnp.any, jnp.logical_and),
    "xor_and": (jnp.logical_xor.reduce, jnp.logical_and),
}
# batch, rows, depth, columns
_SHAPES = {
    "tiny": (1, 4, 4, 4),
    "small": (1, 23, 23, 23),
    "medium": (1, 100, 100, 100),
    "large": (1, 450, 450, 450),
    "matrix times vector": (1, 3000, 3000, 1),
    "vector times matrix": (1, 1, 3000, 3000),
    "small matrix times vector": (1, 150, 150, 1),
    "tall": (1, 50000, 13, 11),
    "wide": (1, 7, 20, 40000),
    "flat": (1, 1500, 3, 1500),
    "deep": (1, 6, 200000, 6),
    "inner product": (1, 1, 3000000, 1),
    "batches of 2": (50000, 2, 2, 2),
    "batches of 4": (20000, 4, 4, 4),
    "batches of 12": (3000, 12, 12, 12),
    "batches of 40": (300, 40, 40, 40),
}


def _operands(shape: str, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    batch, rows, depth, columns = _SHAPES[shape]
    random, leading = np.random.default_rng(0), (batch,) * (batch > 1)
    a, b = (random.random((*leading, *each)) for each in ((rows, depth), (depth, columns)))
    if dtype == "bool":
        return a < 0.1, b < 0.1
    scale = 20 if dtype.startswith("int") else 1
    return (a * scale).astype(dtype), (b * scale).astype(dtype)


def _broadcast(name: str) -> Callable[..., Any]:
    reduce, multiply = _FORMS[name]
    return lambda a, b: reduce(multiply(a[..., None], b[..., None, :, :]), axis=-2)


def _close(ours: Any, theirs: Any) -> None:
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(np.asarray(x, float), np.asarray(y, float), rtol=1e-2)


def _jitted(shape: str, name: str, dtype: str = "float32", *, gradient: bool = False) -> Case:
    x, y = map(jnp.asarray, _operands(shape, dtype))
    functions = [partial(contract.matmul, semiring=name), _broadcast(name)]
    if gradient:
        functions = [jax.grad(lambda a, b, f=f: jnp.sum(f(a, b) ** 2), (0, 1)) for f in functions]
    ours, plain = (partial(jax.jit(function), x, y) for function in functions)
    title = f"{shape}, {name} {dtype}" + " gradient" * gradient
    # Under ties the two gradients differ by design.
    return Case(title, ours, {"plain JAX": plain}, None if gradient else _close)


def _interfaces(shape: str) -> Iterator[Case]:
    host = _operands(shape, "float32")
    plain = jax.jit(_broadcast("max_plus"))
    calls = {
        "einsum": partial(contract.einsum, "ij,jk->ik", semiring="max_plus"),
        "matmul": partial(contract.matmul, semiring="max_plus"),
        "Plan": contract.plan("ij,jk->ik", *host, semiring="max_plus"),
    }
    for kind, operands in ("NumPy", host), ("JAX", tuple(map(jnp.asarray, host))):
        for name, call in calls.items():
            peers = {"plain JAX": partial(plain, *operands)}
            yield Case(f"{shape}, eager {name} on {kind}", partial(call, *operands), peers, _close)


def _in_a_loop(states: int, name: str) -> Case:
    steps = jax.random.normal(jax.random.key(0), (2000, states, states))

    def run(product: Callable[..., Any]) -> Callable[[], Any]:
        loop = jax.jit(
            lambda xs: jax.lax.scan(lambda v, m: (product(v, m), None), xs[0, :1], xs)[0]
        )
        return partial(loop, steps)

    peers = {"plain JAX": run(_broadcast(name))}
    return Case(
        f"scan of {states} states, {name}",
        run(partial(contract.matmul, semiring=name)),
        peers,
        _close,
    )


def cases() -> Iterator[Case]:
    for name in ("max_plus", "log"):
        yield from (_jitted(shape, name) for shape in _SHAPES)
        yield from (_jitted(shape, name, gradient=True) for shape in _SHAPES)
        yield from (_in_a_loop(states, name) for states in (3, 10, 50))
    for shape in ("medium", "matrix times vector", "batches of 12"):
        yield from (
            _jitted(shape, name) for name in ("min_plus", "max_times", "max_min", "min_max")
        )
        yield from (_jitted(shape, name, "bool") for name in ("boolean", "xor_and"))
        for dtype in ("bfloat16", "int8", "int16", "int32"):
            yield _jitted(shape, "min_plus", dtype)
        with jax.enable_x64():
            yield from (_jitted(shape, "min_plus", dtype) for dtype in ("float64", "int64"))
    for shape in ("tiny", "medium"):
        yield from _interfaces(shape)
