"""Max-plus with pruning beside the dense kernel alone, and `decode` where pruning fails."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tropical_gemm

import contract
from benchmarks.timing import Case

_Data = Callable[[np.random.Generator, int], np.ndarray]


def _normal(random: np.random.Generator, n: int) -> np.ndarray:
    return random.standard_normal((2, n, n), np.float32)


def _euclidean(random: np.random.Generator, n: int) -> np.ndarray:
    points = random.random(n) + 1j * random.random(n)
    return np.stack([-np.abs(points[:, None] - points)] * 2)


_INDEPENDENT: dict[str, _Data] = {
    "normal": _normal,
    "uniform": lambda random, n: random.random((2, n, n), np.float32),
    "log-Dirichlet": lambda random, n: np.log(random.dirichlet(np.ones(n), (2, n))),
}
_OTHER: dict[str, _Data] = {
    "normal with outer offsets": lambda random, n: (
        _normal(random, n)
        + 100 * np.stack(np.broadcast_arrays(random.normal(size=(n, 1)), random.normal(size=n)))
    ),
    "normal with row and column offsets": lambda random, n: (
        _normal(random, n) + 100 * (random.normal(size=(2, n, 1)) + random.normal(size=(2, 1, n)))
    ),
    "99% zeros": lambda random, n: np.where(
        random.random((2, n, n)) < 0.99, -np.inf, _normal(random, n)
    ),
    "constant": lambda random, n: np.ones((2, n, n)),
    "Euclidean distances": _euclidean,
}


def _case(name: str, data: _Data, n: int) -> Case:
    a, b = data(np.random.default_rng(n), n).astype(np.float32)
    x, y = jnp.asarray(a), jnp.asarray(b)
    with contract.backend("dense"):
        peers = {"dense kernel": partial(contract.plan("ij,jk", x, y, semiring="max_plus"), x, y)}
    if (name in _INDEPENDENT or data is _euclidean) and n >= 2048:
        peers["tropical-gemm"] = partial(tropical_gemm.maxplus_matmul_with_argmax, a, b)
    ours = partial(contract.plan("ij,jk", x, y, semiring="max_plus"), x, y)
    return Case(f"{name} {n}", ours, peers, np.testing.assert_array_equal, n**3)


def _decoding(rows: int, depth: int, columns: int) -> Iterator[Case]:
    whole = _euclidean(np.random.default_rng(depth), max(rows, depth, columns))[0]
    a, b = (np.array(x, np.float32) for x in (whole[:rows, :depth], whole[:depth, :columns]))
    x, y = jnp.asarray(a), jnp.asarray(b)
    product = partial(contract.matmul, semiring="max_plus")
    peers = {
        "tropical-gemm": partial(tropical_gemm.maxplus_matmul_with_argmax, a, b),
        "the value alone": partial(product, x, y),
    }

    def check(ours: Any, theirs: Any) -> None:
        np.testing.assert_array_equal(ours[1]["j"].ravel(), np.ravel(theirs[1]))

    name, terms = f"Euclidean distances {rows}x{depth}x{columns}", rows * depth * columns
    ours = partial(contract.decode, "ij,jk->ik", x, y, semiring="max_plus")
    yield Case(f"decode, {name}", ours, peers, check, terms)
    both = jax.jit(jax.value_and_grad(lambda x, y: product(x, y).sum(), (0, 1)))
    yield Case(f"gradients, {name}", partial(both, x, y), {"decode": ours}, terms=terms)


def cases() -> Iterator[Case]:
    for shape in *((n, n, n) for n in (256, 512, 900, 2048)), (400, 48, 400), (8, 900, 900):
        yield from _decoding(*shape)
    for n in (400, 700, 2048):
        yield from (_case(name, data, n) for name, data in (_INDEPENDENT | _OTHER).items())
    yield _case("99% zeros", _OTHER["99% zeros"], 2300)
    yield from (_case(name, data, 4096) for name, data in _INDEPENDENT.items())
