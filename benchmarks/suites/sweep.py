"""Many shapes, dtypes, semirings, interfaces and features, beside plain JAX and other peers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tropical_gemm

import contract
from benchmarks import broadcast, features
from benchmarks.broadcast import Function
from benchmarks.timing import Case

_STEMS = {"max_plus": "maxplus", "min_plus": "minplus", "max_times": "maxmul"}
_SUFFIXES = {"float32": "", "float64": "_f64", "int32": "_i32", "int64": "_i64"}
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
_FEATURE_SIZES = (20_000, 9), (4_000_000, 25)
"""The terms and the width of a small and of a large job."""


def _operands(shape: str, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    batch, rows, depth, columns = _SHAPES[shape]
    random, leading = np.random.default_rng(0), (batch,) * (batch > 1)
    a, b = ((*leading, *each) for each in ((rows, depth), (depth, columns)))
    return broadcast.operand(random, a, dtype), broadcast.operand(random, b, dtype)


def _broadcast(name: str, dtype: str = "float32", **options: bool) -> dict[str, Function]:
    def product(form: Function, a: Any, b: Any) -> Any:
        return form([a[..., None], b[..., None, :, :]], (a.ndim - 1,))

    forms = broadcast.peers(name, dtype, **options)
    return {label: partial(product, form) for label, form in forms.items()}


def _other_peers(name: str, a: np.ndarray, b: np.ndarray) -> dict[str, Callable[[], Any]]:
    """Each entry point of tropical-gemm that takes these, or a float product for booleans."""
    if name == "boolean":
        by_dot = jax.jit(lambda a, b: a.astype("float32") @ b.astype("float32") > 0)
        return {"jnp.dot": partial(by_dot, jnp.asarray(a), jnp.asarray(b))}
    if name not in _STEMS or a.dtype.name not in _SUFFIXES:
        return {}
    stem, suffix = _STEMS[name] + "_matmul" + "_batched" * (a.ndim > 2), _SUFFIXES[a.dtype.name]
    entries = {"tropical-gemm": stem, "tropical-gemm with argmax": stem + "_with_argmax"}
    found = {label: getattr(tropical_gemm, each + suffix, None) for label, each in entries.items()}
    return {label: partial(function, a, b) for label, function in found.items() if function}


def _other_gradients(name: str, a: np.ndarray, b: np.ndarray) -> dict[str, Callable[[], Any]]:
    def run() -> Any:
        value, winners = (
            x.reshape(len(a), -1) for x in tropical_gemm.maxplus_matmul_with_argmax(a, b)
        )
        steps = tropical_gemm.backward_a, tropical_gemm.backward_b
        return [step(2 * value, winners, len(b)) for step in steps]

    return {"tropical-gemm with argmax": run} if name == "max_plus" and a.ndim == 2 else {}


def _jitted(shape: str, name: str, dtype: str = "float32", *, gradient: bool = False) -> Case:
    host = _operands(shape, dtype)
    return broadcast.case(
        f"{shape}, {name} {dtype}",
        partial(contract.matmul, semiring=name),
        _broadcast(name, dtype, differentiable=gradient),
        list(map(jnp.asarray, host)),
        gradient,
        (_other_gradients if gradient else _other_peers)(name, *host),
    )


def _interfaces(shape: str) -> Iterator[Case]:
    host = _operands(shape, "float32")
    forms = {label: jax.jit(form) for label, form in _broadcast("max_plus").items()}
    calls = {
        "einsum": lambda a, b: contract.einsum("ij,jk->ik", a, b, semiring="max_plus"),
        "matmul": lambda a, b: contract.matmul(a, b, semiring="max_plus"),
        "Plan": contract.plan("ij,jk->ik", *host, semiring="max_plus"),
    }
    for kind, operands in ("NumPy", host), ("JAX", tuple(map(jnp.asarray, host))):
        for name, call in calls.items():
            peers = {label: partial(form, *operands) for label, form in forms.items()}
            yield Case(
                f"{shape}, eager {name} on {kind}",
                partial(call, *operands),
                peers | _other_peers("max_plus", *host),
                broadcast.assert_close,
            )


def _in_a_loop(states: int, name: str) -> Case:
    steps = jax.random.normal(jax.random.key(0), (2000, states, states))

    def scanned(product: Function, steps: Any) -> Any:
        return jax.lax.scan(lambda v, m: (product(v, m), None), steps[0, :1], steps)[0]

    peers = {label: partial(scanned, form) for label, form in _broadcast(name).items()}
    ours = partial(scanned, partial(contract.matmul, semiring=name))
    return broadcast.case(f"scan of {states} states, {name}", ours, peers, [steps])


def cases() -> Iterator[Case]:
    for name in ("max_plus", "log"):
        yield from (_jitted(shape, name) for shape in _SHAPES)
        yield from (_jitted(shape, name, gradient=True) for shape in _SHAPES)
        yield from (_in_a_loop(states, name) for states in (3, 10, 30, 40, 50))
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
    for size in _FEATURE_SIZES:
        yield from (features.case(*kind, *size) for kind in features.every())
