"""The built-in semirings as a JAX user would write them: broadcast, multiply and reduce.

The plain form wraps on integers, makes NaN of zero times infinity, and may drop a NaN from a
maximum. The careful forms follow the rules of `docs/semantics.md`, and so give our values.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.timing import SAME_VALUES, Case

Function = Callable[..., Any]

FORMS: dict[str, tuple[Function, Function]] = {
    "max_plus": (jnp.max, jnp.add),
    "min_plus": (jnp.min, jnp.add),
    "max_times": (jnp.max, jnp.multiply),
    "max_min": (jnp.max, jnp.minimum),
    "min_max": (jnp.min, jnp.maximum),
    "log": (jax.nn.logsumexp, jnp.add),
    "boolean": (jnp.any, jnp.logical_and),
    "xor_and": (jnp.logical_xor.reduce, jnp.logical_and),
}
_KEEPS_NAN = 4096
"""On fewer terms than this, XLA's own maximum and minimum keep NaN."""


def plain(name: str, operands: list[Any], axes: tuple[int, ...]) -> Any:
    """The sum along `axes` of the product of operands that broadcast against each other."""
    total, multiply = FORMS[name]
    terms = functools.reduce(multiply, operands)
    return total(terms, axis=axes) if axes else terms


def _careful_product(name: str, a: Any, b: Any) -> Any:
    total, multiply = FORMS[name]
    product, worse = multiply(a, b), jnp.maximum if total is jnp.min else jnp.minimum
    if multiply not in (jnp.add, jnp.multiply):
        return product
    if jnp.issubdtype(a.dtype, jnp.floating):
        return jnp.where(product == product, product, worse(a, b))
    low, high = jnp.iinfo(a.dtype).min, jnp.iinfo(a.dtype).max
    zero, top = (high, low) if total is jnp.min else (low, high)
    saturated = a + jnp.clip(b, low - jnp.minimum(a, 0), high - jnp.maximum(a, 0))
    saturated = jnp.where((a == top) | (b == top), top, saturated)
    return jnp.where((a == zero) | (b == zero), zero, saturated)


def _careful(name: str, operands: list[Any], axes: tuple[int, ...], *, in_one_pass: bool) -> Any:
    """NaN goes through a reduction of our own if `in_one_pass`, and else is looked for apart."""
    total = FORMS[name][0]
    if name == "max_times":
        operands = [jnp.where(x < 0, np.nan, x) for x in operands]
    terms = functools.reduce(functools.partial(_careful_product, name), operands)
    if not axes:
        return terms
    is_float = jnp.issubdtype(terms.dtype, jnp.floating)
    if name == "log" or not is_float or terms.size < _KEEPS_NAN:
        return total(terms, axis=axes)
    if not in_one_pass:
        has_nan = functools.reduce(operator.or_, (jnp.isnan(x).any(axes) for x in operands))
        return jnp.where(has_nan, np.nan, total(terms, axis=axes))
    beats, zero = (lax.lt, np.inf) if total is jnp.min else (lax.gt, -np.inf)

    def better(a: Any, b: Any) -> Any:
        return lax.select(beats(b, a) | (b != b), b, a)

    return lax.reduce(terms, np.array(zero, terms.dtype), better, axes)


def peers(name: str, dtype: str, *, differentiable: bool = False) -> dict[str, Function]:
    """The forms worth timing, by their names. Each takes the operands and the axes of `plain`."""
    if dtype == "bool":
        return {f"plain JAX, {SAME_VALUES}": functools.partial(plain, name)}
    careful = functools.partial(_careful, name)
    forms = {
        "plain JAX": functools.partial(plain, name),
        SAME_VALUES: functools.partial(careful, in_one_pass=False),
    }
    if "float" in dtype and name != "log" and not differentiable:
        forms[f"in one pass, {SAME_VALUES}"] = functools.partial(careful, in_one_pass=True)
    return forms


def operand(random: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    x = random.random(shape)
    return x < 0.1 if dtype == "bool" else (x * (20 if "int" in dtype else 1)).astype(dtype)


def gradient(function: Function) -> Function:
    """Of the first result, in every operand. Under ties, ours and plain JAX's differ by design."""
    return lambda *xs: jax.grad(lambda xs: jnp.sum(jax.tree.leaves(function(*xs))[0] ** 2))(xs)


def assert_close(ours: Any, theirs: Any) -> None:
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(np.asarray(x, float), np.asarray(y, float), rtol=1e-2)


def case(
    title: str,
    ours: Function,
    forms: dict[str, Function],
    operands: list[Any],
    is_gradient: bool = False,
    others: dict[str, Callable[[], Any]] | None = None,
) -> Case:
    """Our function and its forms in JAX, all jitted, and any other peers as they are."""

    def call(function: Function) -> Callable[[], Any]:
        return functools.partial(
            jax.jit(gradient(function) if is_gradient else function), *operands
        )

    jitted = {label: call(form) for label, form in forms.items()}
    check = None if is_gradient else assert_close
    return Case(title + " gradient" * is_gradient, call(ours), jitted | (others or {}), check)
