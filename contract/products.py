"""`einsum`, `matmul` and `plan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from contract import operands as intake
from contract.direct import shortened
from contract.kernels.host import current_backend
from contract.order import Optimize
from contract.plans import Plan, prepare, value
from contract.subscripts import Name, split
from semiring.definition import Semiring
from semiring.registry import get

_AUTO = "auto"
_NAMES = (str, Semiring)


def einsum(
    *arguments: Any,
    semiring: Semiring | str = "plus_times",
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> Any:
    """`numpy.einsum` in which "plus" and "times" are those of `semiring`.

    Args:
        arguments: Subscripts then operands, or operands and lists of labels in turn with the
            output's labels last. Labels in lists are ints or strings, as many as you like.
        semiring: A `Semiring` or a registered name.
        optimize: How to order the steps: "auto", a name from opt_einsum, an optimiser, or a path.
        max_bytes: A limit on temporary memory, met by choosing tiles. By default it is half of the
            device's memory.
        tile: Labels to run in blocks, with the size of a block.

    >>> einsum("ij,j->i", [[0.0, 1.0], [2.0, 0.0]], [5.0, 3.0], semiring="max_plus")
    Array([5., 7.], dtype=float32)
    """
    has_defaults = optimize is _AUTO and max_bytes is None and tile is None
    if has_defaults and arguments and type(arguments[0]) is str and type(semiring) in _NAMES:
        return _direct(arguments[0], semiring, current_backend())(*arguments[1:])
    return _einsum(*arguments, semiring=semiring, options=(optimize, max_bytes, tile))


def _einsum(*arguments: Any, semiring: Any, options: tuple[Any, ...] = (_AUTO, None, None)) -> Any:
    planned, arrays = prepare(*split(arguments), semiring, *options)
    planned.check()
    return planned.execute(value, arrays)


@functools.lru_cache(maxsize=256)
def _direct(equation: str | None, semiring: Semiring | str, backend: str) -> Callable[..., Any]:
    """A function of the operands alone. Without an equation it is `matmul`."""
    call = _matmul if equation is None else functools.partial(_einsum, equation)
    return shortened(functools.partial(call, semiring=semiring), get(semiring))


def plan(
    *arguments: Any,
    semiring: Semiring | str = "plus_times",
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> Plan:
    """The `Plan` that `einsum` would run. Operands may be `jax.ShapeDtypeStruct`s.

    Unlike `einsum`, it accepts any amount of work and any size beyond the default memory limit.

    >>> plan("ij,jk->ik", [[0.0, 1.0]], [[2.0], [3.0]], semiring="min_plus").operations
    3
    """
    planned = prepare(*split(arguments), semiring, optimize, max_bytes, tile)[0]
    if planned.exceeds_max_bytes:
        planned.check()
    return planned


def matmul(a: Any, b: Any, *, semiring: Semiring | str = "plus_times") -> Any:
    """The matrix product in `semiring`, with the shape rules of `jnp.matmul`.

    >>> matmul([[0, 4], [1, 0]], [[0, 4], [1, 0]], semiring="min_plus")
    Array([[0, 4],
           [1, 0]], dtype=int32)
    """
    if type(semiring) in _NAMES:
        return _direct(None, semiring, current_backend())(a, b)
    return _matmul(a, b, semiring=semiring)


def _matmul(a: Any, b: Any, semiring: Semiring | str) -> Any:
    arrays, ((left, _), (right, _)) = intake.accept((a, b), get(semiring))
    if not left or not right:
        raise ValueError(
            f"matmul: operand {1 if left else 0} is a scalar. Scale by it with "
            'einsum(",...->...", scalar, array).'
        )
    if left[-1] != right[-2:][0]:  # unlike einsum, matmul does not broadcast the summed axis
        raise ValueError(
            f"matmul: the summed axis has size {left[-1]} in operand 0 (shape {left}) but size "
            f"{right[-2:][0]} in operand 1 (shape {right})."
        )
    rows, columns = "i" * (len(left) > 1), "k" * (len(right) > 1)
    return _einsum(f"...{rows}j,...j{columns}->...{rows}{columns}", *arrays, semiring=semiring)
