"""`einsum`, `matmul` and `plan`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from contract.api.eager import fast_call
from contract.api.errors import error_prefix
from contract.api.given import Given
from contract.api.jobs import run_job, value_job
from contract.api.outer import OuterArgument
from contract.api.plan import Plan
from contract.api.questions import answer, ask
from contract.api.request import Request, with_shapes
from contract.order import Optimize
from contract.planning.subscripts import Name, split
from semiring.definition import Semiring
from semiring.registry import get


def einsum(
    *arguments: Any,
    semiring: Semiring | str = "plus_times",
    given: Given | None = None,
    outer: OuterArgument | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Any:
    """`numpy.einsum` in which "plus" and "times" are those of `semiring`.

    Args:
        arguments: Subscripts then operands, or operands and lists of labels in turn with the
            output's labels last. A label in a list is any hashable value.
        semiring: A `Semiring` or a registered name.
        given: An index for each of some labels. Only the terms with those indices are kept, and -1
            keeps all. An index may be traced.
        outer: A second semiring, and the labels that it reduces after all others. The two must have
            the same `mul`, zero and one. `("max_plus", labels)` after "log" is marginal MAP.
        optimize: How to order the steps: "auto", a name from opt_einsum, an optimiser, or a path.
        max_bytes: A limit on temporary memory, met by choosing tiles. By default it is half of the
            device's memory.
        tile: Labels to run in blocks, with the size of a block.
        precision: As in `jnp.einsum`. Only plus-times can trade digits for speed.
        preferred_element_type: The result's dtype. The operands are promoted with it.

    >>> einsum("ij,j->i", [[0.0, 1.0], [2.0, 0.0]], [5.0, 3.0], semiring="max_plus")
    Array([5., 7.], dtype=float32)
    """
    options = optimize, max_bytes, tile, precision
    return ask(
        _value, arguments, semiring, options, preferred_element_type, given=given, outer=outer
    )


def _value(request: Request, operands: Sequence[Any]) -> Any:
    schedule, accepted = request.prepare(operands)
    schedule.check()
    return run_job(value_job, schedule, accepted)


def plan(
    *arguments: Any,
    semiring: Semiring | str = "plus_times",
    given: Given | None = None,
    outer: OuterArgument | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Plan:
    """The `Plan` that `einsum` would run. Operands may be `jax.ShapeDtypeStruct`s.

    Unlike `einsum`, it accepts any amount of work and any size beyond the default memory limit.
    `given` is the evidence for a call of the plan that passes none.

    >>> plan("ij,jk->ik", [[0.0, 1.0]], [[2.0], [3.0]], semiring="min_plus").operations
    3
    """
    options = optimize, max_bytes, tile, precision
    request, operands = Request.of(
        arguments, semiring, options, preferred_element_type, given=given, outer=outer
    )
    with error_prefix("einsum", request.subscripts):
        schedule, _ = request.prepare(operands)
        schedule.check(only_max_bytes=True)
    return Plan(request, schedule)


def matmul(
    a: Any,
    b: Any,
    *,
    semiring: Semiring | str = "plus_times",
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Any:
    """The matrix product in `semiring`, with the shape rules of `jnp.matmul`.

    >>> matmul([[0, 4], [1, 0]], [[0, 4], [1, 0]], semiring="min_plus")
    Array([[0, 4],
           [1, 0]], dtype=int32)
    """
    if precision is preferred_element_type is None:
        return fast_call(_matmul, (), semiring)(a, b)
    return _matmul(
        semiring, a, b, options=("auto", None, None, precision), dtype=preferred_element_type
    )


def _matmul(
    semiring: Semiring | str, a: Any, b: Any, options: tuple[Any, ...] = (), dtype: Any = None
) -> Any:
    arrays, (left, right) = with_shapes((a, b), get(semiring))
    if not left or not right:
        raise ValueError(
            f"matmul: operand {1 if left else 0} is a scalar. Scale by it with "
            'einsum(",...->...", scalar, array).'
        )
    if left[-1] != right[-2:][0]:  # Unlike einsum, matmul does not broadcast the summed axis.
        raise ValueError(
            f"matmul: the summed axis has size {left[-1]} in operand 0 (shape {left}) but size "
            f"{right[-2:][0]} in operand 1 (shape {right})."
        )
    rows, columns = "i" * (len(left) > 1), "k" * (len(right) > 1)
    subscripts, _ = split([f"...{rows}j,...j{columns}->...{rows}{columns}"])
    return answer(_value, subscripts, options, dtype, semiring, *arrays)
