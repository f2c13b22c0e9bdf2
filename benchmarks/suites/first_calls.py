"""First calls, each in a new process: with an empty cache of kernels, and with a full one.

A time runs from the end of the imports to the result in hand. `python -m` with this module and a
case's name times that case in the present process.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import contract
from benchmarks.timing import duration

_ROUNDS = 3
_Calls = dict[str, Callable[[], Any]]


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def _product(n: int, semiring: str) -> _Calls:
    return {"": partial(contract.matmul, _random(n, n), _random(n, n), semiring=semiring)}


def _chain(semiring: str) -> _Calls:
    model = _random(64), _random(64, 64), _random(1000, 64)
    return {"": partial(contract.chain, *model, semiring=semiring)}


def _lattice() -> _Calls:
    moves = dict.fromkeys([(1, 0), (0, 1), (1, 1)], _random(256, 256))
    return {"": partial(contract.lattice, moves, semiring="min_plus")}


def _sparse_product() -> _Calls:
    rows, columns = np.random.default_rng(0).integers(0, 1000, (2, 10_000))
    weights, vector = _random(10_000), _random(1000)

    def product() -> Any:
        graph = contract.sparse(weights, rows, columns, (1000, 1000))
        return contract.matmul(graph, vector, semiring="min_plus")

    return {"": product}


def _grid(semiring: str) -> _Calls:
    """A spin glass of six rows and about 1000 operands: its value, and then other questions."""
    sites = np.arange(6 * 91).reshape(6, 91)
    ends = [(sites[:, :-1], sites[:, 1:]), (sites[:-1], sites[1:])]
    scopes = np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in ends]).tolist()
    tables = list(_random(len(scopes), 2, 2))

    def ask(question: Callable[..., Any], tables: list[Any] = tables) -> Any:
        return question(*itertools.chain(*zip(tables, scopes)), [], semiring=semiring)

    then = contract.marginals if semiring == "log" else contract.decode
    return {
        "": partial(ask, contract.einsum),
        f"then its `{then.__name__}`": partial(ask, then),
        "then its gradient": partial(jax.grad(partial(ask, contract.einsum)), tables),
    }


CASES: dict[str, Callable[[], _Calls]] = {
    "`jnp.dot`, n = 256": lambda: {"": partial(jnp.dot, _random(256, 256), _random(256, 256))},
    "max-plus product, n = 128": partial(_product, 128, "max_plus"),
    "max-plus product, n = 512": partial(_product, 512, "max_plus"),
    "log product, n = 512": partial(_product, 512, "log"),
    "max-plus chain, 64 states": partial(_chain, "max_plus"),
    "log chain, 64 states": partial(_chain, "log"),
    "min-plus closure, n = 256": lambda: {
        "": partial(contract.closure, _random(256, 256), semiring="min_plus")
    },
    "DTW lattice, 256 by 256": _lattice,
    "sparse product, 10,000 edges": _sparse_product,
    "max-plus grid, 1000 operands": partial(_grid, "max_plus"),
    "log grid, 1000 operands": partial(_grid, "log"),
}


def _here(name: str) -> dict[str, float]:
    seconds = {}
    for label, call in CASES[name]().items():
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds[label or name] = time.perf_counter() - start
    return seconds


def _in_new_process(name: str, cache: str) -> dict[str, float]:
    environment = os.environ | {"SEMIRING_CACHE_DIR": cache}
    command = [sys.executable, "-m", __name__, name]
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def report(only: str) -> None:
    print("| Case | Empty cache | Cached |\n| --- | --- | --- |")
    for name in (name for name in CASES if only in name):
        empty, full = [], []
        for _ in range(_ROUNDS):
            with tempfile.TemporaryDirectory() as cache:
                empty.append(_in_new_process(name, cache))
                full.append(_in_new_process(name, cache))
        for label in empty[0]:
            medians = (statistics.median(run[label] for run in runs) for runs in (empty, full))
            print(f"| {label} | {' | '.join(map(duration, medians))} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(_here(sys.argv[1])))
