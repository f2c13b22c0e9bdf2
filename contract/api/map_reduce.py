"""`map_reduce`: einsum's subscripts for operators that are no semiring."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from contract.api.errors import error_prefix
from contract.api.intake import Accepted, accept_mapped
from contract.api.jobs import decode_job, run_job, value_job
from contract.api.plan import BasePlan
from contract.api.request import check_shapes, placeholders
from contract.api.structured import patterns_of, taken_apart, with_sparse
from contract.figures import humanize
from contract.planning.equation import check_count
from contract.planning.options import Options
from contract.planning.schedule import Schedule, Structures, schedule_for
from contract.planning.signature import Form
from contract.planning.subscripts import Subscripts, split
from semiring.definition import pickled
from semiring.display import html_table


def map_reduce(
    subscripts: str,
    a: Any,
    b: Any = None,
    *,
    map: Callable[..., Any],
    reduce: Callable[[Any, Any], Any],
    identity: Any,
    return_index: bool = False,
) -> Any:
    """For each output, `reduce` over the summed labels of `map` of the operands' entries.

    It is one step that visits every term once, so it relies on no law but those of `reduce`.

    Args:
        subscripts: As for `einsum`, with one operand or two.
        a, b: Each is an array, or a tuple of arrays of one shape, which `map` receives as a tuple.
        map: A `jax.numpy` function of one entry of each operand, in that operand's own dtype.
        reduce: An associative and commutative function of two results of `map`.
        identity: That of `reduce`, and the result where there are no terms. It is promoted with
            the results of `map`, so 0 counts booleans. A tuple makes the results tuples.
        return_index: With a maximum or a minimum, also return a dict from each summed label to its
            index in the first best term. That is -1 where the result is `identity` or NaN.

    >>> import jax.numpy as jnp
    >>> points = [[0.0, 0.0], [1.0, 2.0]]
    >>> map_reduce(
    ...     "id,jd->ij", points, points, map=lambda x, y: abs(x - y), reduce=jnp.add, identity=0
    ... )
    Array([[0., 3.],
           [3., 0.]], dtype=float32)

    The nearest of three points in the plane to each of two, given by their coordinates:

    >>> _, nearest = map_reduce(
    ...     "i,j->i",
    ...     ([0, 5], [0, 5]),
    ...     ([4, 9, 1], [4, 9, 0]),
    ...     map=lambda p, q: (p[0] - q[0]) ** 2 + (p[1] - q[1]) ** 2,
    ...     reduce=jnp.minimum,
    ...     identity=jnp.inf,
    ...     return_index=True,
    ... )
    >>> nearest
    {'j': Array([2, 0], dtype=int32)}
    """
    request = _MapRequest.of(subscripts, map, reduce, identity, return_index)
    with error_prefix("map_reduce", request.subscripts):
        schedule, accepted = request.prepare((a,) if b is None else (a, b))
        schedule.check(planner="plan_map_reduce")
        return request.run(schedule, accepted)


def plan_map_reduce(
    subscripts: str,
    a: Any,
    b: Any = None,
    *,
    map: Callable[..., Any],
    reduce: Callable[[Any, Any], Any],
    identity: Any,
    return_index: bool = False,
) -> MapReducePlan:
    """What `map_reduce` would run. Operands may be `jax.ShapeDtypeStruct`s.

    >>> import jax.numpy as jnp
    >>> plan = plan_map_reduce("i,i->", [1, 2], [3, 4], map=jnp.minimum, reduce=jnp.add, identity=0)
    >>> plan.map_operations, plan.reduce_operations, plan.fused_operations
    (2, 1, 0)
    """
    request = _MapRequest.of(subscripts, map, reduce, identity, return_index)
    with error_prefix("map_reduce", request.subscripts):
        return MapReducePlan(request, request.prepare((a,) if b is None else (a, b))[0])


class _MapRequest(NamedTuple):
    """The arguments of `map_reduce` other than its operands."""

    subscripts: Subscripts
    map: Any
    reduce: Any
    identity: Any
    return_index: bool
    options: Options

    @staticmethod
    def of(subscripts: Any, map: Any, reduce: Any, identity: Any, return_index: Any) -> _MapRequest:
        if not isinstance(subscripts, str):
            raise TypeError(f'map_reduce takes subscripts such as "id,jd->ij", not {subscripts!r}.')
        parsed = split((subscripts,))[0]
        return _MapRequest(parsed, map, reduce, identity, bool(return_index), Options.of())

    def prepare(self, operands: Sequence[Any]) -> tuple[Schedule, Accepted]:
        check_count(self.subscripts, len(operands))
        operands = with_sparse(operands, None)
        (stored, structures), patterns = taken_apart(operands, None), patterns_of(operands)
        if len(structures) > 1 and any(own.is_sparse for _, own in structures):
            raise TypeError(
                "the operand beside a sparse one must be dense, since no value stands for an "
                "absent entry under a map. Pass x.todense(fill)."
            )
        accepted = accept_mapped(stored, self.map, self.reduce, self.identity)
        accepted = accepted._replace(patterns=patterns)
        if self.return_index and not accepted.signature.algebra.selects:
            raise ValueError(
                "return_index=True needs a reduce= that is the maximum or the minimum of two "
                "numbers, such as jnp.minimum."
            )
        return schedule_for(self.subscripts, accepted.signature, self.options, structures), accepted

    def run(self, schedule: Schedule, accepted: Accepted) -> Any:
        if not self.return_index:
            return run_job(value_job, schedule, accepted)
        value, indices = run_job(decode_job, schedule, accepted)
        return value, schedule.equation.by_name(indices)


class MapReducePlan(BasePlan):
    """The one step of a `map_reduce`, to print or to call. Make one with `plan_map_reduce`."""

    def __init__(self, request: _MapRequest, schedule: Schedule) -> None:
        self._request, self.schedule = request, schedule
        self._outputs = math.prod(schedule.equation.output_shape)
        self._terms = 0 if schedule.is_empty else schedule.tiling.contraction.terms(0)
        self.is_fused = schedule.signature.mapper is None
        """True if this is multiply with add, which runs as an ordinary matrix product."""

    def __call__(self, a: Any, b: Any = None) -> Any:
        with error_prefix("map_reduce", self._request.subscripts):
            arrays = check_shapes(self.schedule, (a,) if b is None else (a, b), None)
            return self._request.run(*self._request.prepare(arrays))

    @property
    def map_operations(self) -> int:
        """How many times `map` is applied by itself."""
        return 0 if self.is_fused else self._terms

    @property
    def reduce_operations(self) -> int:
        """How many times `reduce` is applied by itself."""
        return 0 if self.is_fused else max(0, self._terms - self._outputs)

    @property
    def fused_operations(self) -> int:
        """How many multiply-adds stand in for both."""
        return self._terms if self.is_fused else 0

    @property
    def operations(self) -> int:
        return self.map_operations + self.reduce_operations + self.fused_operations

    @property
    def reason(self) -> str | None:
        """Why it takes the plain lowering, if it does."""
        return self.steps[-1].reason if self.steps else None

    @property
    def kernel(self) -> str:
        return self.steps[-1].kernel if self.steps else "none"

    def __str__(self) -> str:
        summary, (header, row) = self._report()
        return "\n".join([*summary, *(f"{name:8}{cell}" for name, cell in zip(header, row))])

    def _repr_html_(self) -> str:
        return html_table(*self._report())

    def __reduce__(self) -> Any:
        return _unpickled, (
            _MapRequest(*map(pickled, self._request)),
            self.schedule.signature.forms,
            self.schedule.structures,
        )

    def _report(self) -> tuple[list[str], list[tuple[str, ...]]]:
        summary = [
            f'map_reduce "{self._request.subscripts}", {humanize(self.operations)} operations'
        ]
        summary += [f"Plain lowering, because {self.reason}."] * bool(self.reason)
        counts = map(humanize, (self.map_operations, self.reduce_operations, self.fused_operations))
        return summary, [("map", "reduce", "fused", "kernel"), (*counts, self.kernel)]


def _unpickled(
    request: _MapRequest, forms: Sequence[Form], structures: Structures
) -> MapReducePlan:
    return MapReducePlan(request, request.prepare(placeholders(forms, structures))[0])
