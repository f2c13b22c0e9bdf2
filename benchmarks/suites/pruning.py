"""Max-plus with pruning beside the dense kernel alone, on named data."""

from collections.abc import Callable, Iterator
from functools import partial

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
    if name in _INDEPENDENT and n >= 2048:
        peers["tropical-gemm"] = partial(tropical_gemm.maxplus_matmul_with_argmax, a, b)
    ours = partial(contract.plan("ij,jk", x, y, semiring="max_plus"), x, y)
    return Case(f"{name} {n}", ours, peers, np.testing.assert_array_equal, n**3)


def cases() -> Iterator[Case]:
    for n in (400, 700, 2048):
        yield from (_case(name, data, n) for name, data in (_INDEPENDENT | _OTHER).items())
    yield from (_case(name, data, 4096) for name, data in _INDEPENDENT.items())
