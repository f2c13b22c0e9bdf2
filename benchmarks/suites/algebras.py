"""Users' own operators, tuples and booleans, beside what one would write without the library."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import contract
from benchmarks.timing import Case
from semiring import EXPECTATION, Semiring, counting, modular, top_k

_ROWS = 16
_COPY = Semiring(
    "copy", add=lambda a, b: jnp.where(a > b, a, b), mul=lambda a, b: a + b, zero=-np.inf, one=0
)
_FUZZY = Semiring(
    "lukasiewicz", add=jnp.maximum, mul=lambda a, b: jnp.maximum(a + b - 1, 0), zero=0, one=1
)


def _close(ours: Any, theirs: Any) -> None:
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def _uniform(n: int) -> Any:
    return jax.random.uniform(jax.random.key(n), (2, n, n))


def _broadcast(form: Callable[[Any, Any], Any], a: Any, b: Any, whole: bool = True) -> Any:
    """`form` on all terms at once, and a few rows at a time, which is often the faster."""

    def by_rows(a: Any, b: Any) -> Any:
        blocks = jax.lax.map(lambda rows: form(rows[:, :, None], b), a.reshape(-1, _ROWS, len(b)))
        return jax.tree.map(lambda x: x.reshape(len(a), -1), blocks)

    forms = {"JAX by rows": by_rows, "JAX broadcast": lambda a, b: form(a[:, :, None], b)}
    return {name: partial(jax.jit(f), a, b) for name, f in list(forms.items())[: 1 + whole]}


def _copy(n: int) -> Case:
    ours, built_in = (
        partial(contract.matmul, *_uniform(n), semiring=ring) for ring in (_COPY, "max_plus")
    )
    return Case(f"copy of max-plus {n}", ours, {"built-in": built_in}, _close, n**3)


def _fuzzy(n: int) -> Case:
    a, b = _uniform(n)
    peers = _broadcast(lambda x, y: _FUZZY.mul(x, y).max(1), a, b, whole=n <= 1024)
    ours = partial(contract.matmul, a, b, semiring=_FUZZY)
    return Case(f"max over maximum(a + b - 1, 0) {n}", ours, peers, _close, n**3)


def _counting(n: int) -> Case:
    def form(x: Any, y: Any) -> Any:
        best = (x + y).max(1)
        return best, (x + y == best[:, None]).sum(1)

    a, b = jnp.floor(_uniform(n) * 20)
    ours = partial(contract.matmul, a, b, semiring=counting("max_plus"))
    return Case(f"counting(max_plus) {n}", ours, _broadcast(form, a, b, False), _close, n**3)


def _distances(n: int) -> Case:
    a, b = _uniform(n)
    peers = _broadcast(lambda x, y: abs(x - y).sum(1), a, b.T, whole=n <= 1024)
    peers["cdist"] = partial(cdist, np.asarray(a, float), np.asarray(b, float), "cityblock")

    def ours() -> Any:
        return contract.map_reduce(
            "id,jd->ij", a, b, map=lambda x, y: abs(x - y), reduce=jnp.add, identity=0
        )

    return Case(f"L1 distances {n}", ours, peers, _close, n**3)


def _bits(name: str, n: int, density: float) -> Case:
    a, b = _uniform(n) < density
    peers = {"jnp.dot": partial(jnp.dot, a.astype("float32"), b.astype("float32"))}

    def check(ours: Any, counts: Any) -> None:
        np.testing.assert_array_equal(ours, counts > 0 if name == "boolean" else counts % 2)

    ours = partial(contract.matmul, a, b, semiring=name)
    return Case(f"{name} {n}, {density:.0%} full", ours, peers, check, n**3)


def _alone(ring: Semiring, n: int, *, counted: bool = False) -> Case:
    a, b = (_uniform(n) * 20).astype("float32" if ring.parts else "int32")
    operands = [(x, (x + 1).astype("int32")) if counted else x for x in (a, b)]
    name = f"{ring.name} {n}{', entries with counts' * counted}"
    return Case(name, partial(contract.matmul, *operands, semiring=ring), {}, terms=n**3)


def cases() -> Iterator[Case]:
    for n in (1024, 2048):
        yield from (case(n) for case in (_copy, _fuzzy, _counting, _distances))
        yield from (_bits("boolean", n, density) for density in (0.5, 0.01))
    yield from (_bits("boolean", 1023, 0.02), _bits("xor_and", 1023, 0.5))
    yield _alone(counting("max_plus"), 512, counted=True)
    yield from (
        _alone(ring, 512) for ring in (top_k("max_plus", 4), modular(10**9 + 7), EXPECTATION)
    )
