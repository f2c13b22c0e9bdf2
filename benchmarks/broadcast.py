"""The built-in semirings as a JAX user would write them: broadcast, multiply and reduce."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FORMS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "max_plus": (jnp.max, jnp.add),
    "min_plus": (jnp.min, jnp.add),
    "max_times": (jnp.max, jnp.multiply),
    "max_min": (jnp.max, jnp.minimum),
    "min_max": (jnp.min, jnp.maximum),
    "log": (jax.nn.logsumexp, jnp.add),
    "boolean": (jnp.any, jnp.logical_and),
    "xor_and": (jnp.logical_xor.reduce, jnp.logical_and),
}


def operand(random: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    x = random.random(shape)
    return x < 0.1 if dtype == "bool" else (x * (20 if "int" in dtype else 1)).astype(dtype)


def gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """In every operand. Under ties, ours and plain JAX's differ by design."""
    return lambda *xs: jax.grad(lambda xs: jnp.sum(function(*xs) ** 2))(xs)


def assert_close(ours: Any, theirs: Any) -> None:
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(np.asarray(x, float), np.asarray(y, float), rtol=1e-2)
