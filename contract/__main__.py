"""`python -m contract`: a tropical matrix product, checked, and timed beside plain JAX."""

import argparse
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import contract


def _seconds(function: Callable[[], jax.Array]) -> float:
    start = time.perf_counter()
    function().block_until_ready()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m contract", description=__doc__)
    parser.add_argument("n", nargs="?", type=int, default=1024, help="the matrices' size")
    n = parser.parse_args().n
    if not 1 <= n <= 4096:
        parser.error("n must be between 1 and 4096")
    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32)
    x, y = jnp.asarray(a), jnp.asarray(b)
    plan = contract.plan("ij,jk->ik", x, y, semiring="max_plus")
    print(plan)

    expected = np.stack([(row[:, None] + b).max(0) for row in a])
    if not np.array_equal(plan(x, y), expected):
        print("The result differs from NumPy's.", file=sys.stderr)
        return 1
    print(f"\nAll {n} x {n} entries equal NumPy's.")

    broadcast = jax.jit(lambda x, y: jnp.max(x[:, :, None] + y, axis=1))
    contestants = {"contract": lambda: plan(x, y), "plain JAX": lambda: broadcast(x, y)}
    rounds = [[_seconds(function) for function in contestants.values()] for _ in range(4)]
    ours, plain = best = np.min(rounds, axis=0)
    for name, seconds in zip(contestants, best):
        print(f"{name:10} {1e3 * seconds:9.2f} ms {n**3 / seconds / 1e9:7.1f} G terms/s")
    print(f"contract is {plain / ours:.1f} times as fast, on independent normal entries.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
