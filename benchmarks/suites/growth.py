"""Each feature on a job ten times its usual one, beside ten of the usual job."""

import ctypes
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import contract
import semiring
from benchmarks import broadcast, features
from benchmarks.timing import Case

_Shapes = Callable[[float], list[tuple[float, ...]]]
_TERMS, _WIDTH = 10_000_000, 25
"""The usual job of a feature."""


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def _peak_bytes(compiled: Any, operands: list[jax.Array]) -> int:
    """The operands, and the rise of resident memory in a first call: XLA's and the kernels' own.

    It is at least XLA's count, since memory that an earlier case frees late hides some of the rise.
    That count leaves out what kernels allocate, and is all there is outside Linux with glibc.
    """
    use = compiled.memory_analysis()
    counted = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise the call could reuse memory that is resident.
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    except (OSError, AttributeError):
        return counted
    before = _resident("VmRSS")
    jax.block_until_ready(compiled(*operands))
    return max(counted, sum(x.nbytes for x in operands) + _resident("VmHWM") - before)


def _case(name: str, function: Callable[..., Any], shapes: _Shapes) -> Case:
    """`shapes` takes the scale of the job, which is 1 or 10."""
    sizes = ([tuple(map(round, shape)) for shape in shapes(scale)] for scale in (1, 10))
    return _compared(name, [(function, features.uniform(each)) for each in sizes])


def _feature(feature: str, name: str, way: str) -> Case:
    jobs = (features.FEATURES[feature].job(name, _TERMS * scale, _WIDTH) for scale in (1, 10))
    transform = broadcast.gradient if way == "gradient" else lambda function: function
    calls = [(transform(job.ours), job.operands()) for job in jobs]
    return _compared(f"{feature}, {name}, {way}", calls)


def _compared(name: str, jobs: list[tuple[Callable[..., Any], list[jax.Array]]]) -> Case:
    jax.block_until_ready([operands for _, operands in jobs])  # A transfer would count as a rise.
    calls, held = [], []
    for function, operands in jobs:
        compiled = jax.jit(function).lower(*operands).compile()
        calls.append(partial(compiled, *operands))
        held.append(_peak_bytes(compiled, operands))

    def ten_times() -> None:
        for _ in range(10):
            jax.block_until_ready(calls[0]())

    memory = f"memory {held[1] / 1e6:.0f} MB, {held[1] / held[0]:.1f} times one's"
    return Case(name, calls[1], {"ten usual jobs": ten_times}, note=lambda: memory)


def _cubes(count: int, n: int) -> _Shapes:
    return lambda scale: [(n * scale ** (1 / 3),) * 2] * count


def _ring(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A network: each of a stack of matrices is an operand, and the last meets the first."""

    def run(stack: jax.Array) -> Any:
        labelled = [x for i, m in enumerate(stack) for x in (m, [i, (i + 1) % len(stack)])]
        return function(*labelled, [], semiring=name)

    return run


_PRODUCTS: dict[str, _Shapes] = {
    "square": _cubes(2, 1500),
    "tall": lambda scale: [(100_000 * scale, 60), (60, 60)],
    "deep": lambda scale: [(60, 100_000 * scale), (100_000 * scale, 60)],
    "matrix times vector": lambda scale: [(3000 * scale, 3000), (3000,)],
    "batches": lambda scale: [(30_000 * scale, 14, 14)] * 2,
}


def cases() -> Iterator[Case]:
    for name in "max_plus", "log":
        product = partial(contract.matmul, semiring=name)
        for shape, shapes in _PRODUCTS.items():
            yield _case(f"{shape}, {name}", product, shapes)
            yield _case(f"{shape}, {name} gradient", broadcast.gradient(product), shapes)
        chain = partial(contract.chain, semiring=name, return_path=name == "max_plus")
        yield _case(f"chain, {name}", chain, lambda scale: [(40,), (40, 40), (100_000 * scale, 40)])
    for label, function in {
        "decode": partial(contract.decode, "ij,jk->ik", semiring="max_plus"),
        "counting": partial(contract.matmul, semiring=semiring.counting(semiring.MAX_PLUS)),
        "boolean": lambda a, b: contract.matmul(a < 0.02, b < 0.02, semiring="boolean"),
        "map_reduce": partial(
            contract.map_reduce,
            "id,jd->ij",
            map=lambda x, y: abs(x - y),
            reduce=jnp.add,
            identity=0,
        ),
    }.items():
        yield _case(label, function, _cubes(2, 900))
    yield _case("closure", partial(contract.closure, semiring="min_plus"), _cubes(1, 1500))
    yield _case("power", partial(contract.power, n=5, semiring="min_plus"), _cubes(1, 900))
    for label, function in {
        "network": _ring(contract.einsum, "max_plus"),
        "network marginals": _ring(contract.marginals, "log"),
    }.items():
        yield _case(label, function, lambda scale: [(20 * scale, 100, 100)])
    yield from (_feature(*kind) for kind in features.every() if kind[-1] != "eager")
