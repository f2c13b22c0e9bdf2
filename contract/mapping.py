"""`map_reduce`: einsum's subscripts for operators that are no semiring."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from contract import derivatives  # noqa: F401 - it gives the primitive its rules
from contract import operands as intake
from contract.equation import resolve
from contract.explicit import with_auto_axes
from contract.kernels.host import current_backend
from contract.lowering import kernel_name, why_plain
from contract.operands import Form
from contract.planning import naming
from contract.primitive import run
from contract.products import einsum
from contract.program import Draft, Program
from contract.reducers.mapped import mapped_reducer
from contract.report import count
from contract.subscripts import Subscripts, split
from semiring.bindings import bindings
from semiring.builtins import PLUS_TIMES
from semiring.caching import Cache
from semiring.display import html_table
from semiring.elements import Parts
from semiring.monoid import specialise_pair


def map_reduce(
    subscripts: str,
    a: Any,
    b: Any = None,
    *,
    map: Callable[..., Any],
    reduce: Callable[[Any, Any], Any],
    identity: Any,
) -> Any:
    """For each output, `reduce` over the summed labels of `map` of the operands' entries.

    It is one step that visits every term once, so it relies on no law but those of `reduce`.

    Args:
        subscripts: As for `einsum`, with one operand or two.
        map: A `jax.numpy` function of one entry of each operand, in that operand's own dtype.
        reduce: An associative and commutative function of two results of `map`.
        identity: That of `reduce`, and the result where there are no terms. It is promoted with
            the results of `map`, so 0 counts booleans. A tuple makes the results tuples.

    >>> points = [[0.0, 0.0], [1.0, 2.0]]
    >>> map_reduce(
    ...     "id,jd->ij", points, points, map=lambda x, y: abs(x - y), reduce=jnp.add, identity=0
    ... )
    Array([[0., 3.],
           [3., 0.]], dtype=float32)
    """
    plan, arrays = _prepare(subscripts, a, b, map, reduce, identity)
    return plan.execute(arrays)


def plan_map_reduce(
    subscripts: str,
    a: Any,
    b: Any = None,
    *,
    map: Callable[..., Any],
    reduce: Callable[[Any, Any], Any],
    identity: Any,
) -> MapReducePlan:
    """What `map_reduce` would run. Operands may be `jax.ShapeDtypeStruct`s.

    >>> plan = plan_map_reduce("i,i->", [1, 2], [3, 4], map=jnp.minimum, reduce=jnp.add, identity=0)
    >>> plan.map_operations, plan.reduce_operations, plan.fused_operations
    (2, 1, 0)
    """
    return _prepare(subscripts, a, b, map, reduce, identity)[0]


class MapReducePlan:
    """The one step of a `map_reduce`, to print or to call. Make one with `plan_map_reduce`."""

    def __init__(
        self,
        subscripts: Subscripts,
        forms: tuple[Form, ...],
        operators: tuple[Any, Any, Any],
        backend: str,
    ) -> None:
        self._subscripts, self._operators = subscripts, operators
        self._equation = equation = resolve(subscripts, [shape for shape, _ in forms])
        # A Python number takes its dtype from the other operand, and an array keeps its own.
        dtypes = [intake.promote(forms if form[1][1] else [form], PLUS_TIMES)[0] for form in forms]
        self._pair, self.captured = specialise_pair(*operators, tuple(dtypes))
        self._backend = backend
        self._outputs = math.prod(equation.output_shape)
        self._terms = math.prod(equation.sizes)
        self._compiled = jax.jit(self._traced)
        self.is_fused = self._pair.is_multiply_add
        """Whether this is multiply with add, which runs as an ordinary matrix product."""

    def __call__(self, a: Any, b: Any = None) -> Any:
        plan, arrays = _prepare(self._subscripts, a, b, *self._operators, self._backend)
        if plan._equation.shapes != self._equation.shapes:
            raise ValueError(
                f"the operands have shapes {plan._equation.shapes}, but the plan is for "
                f"{self._equation.shapes}. Make a new plan, or map this one with jax.vmap."
            )
        return plan.execute(arrays)

    @property
    def map_operations(self) -> int:
        """How many times `map` is applied by itself."""
        return 0 if self.is_fused else self._terms

    @property
    def reduce_operations(self) -> int:
        """How many times `reduce` is applied by itself."""
        return 0 if self.is_fused or not self._terms else self._terms - self._outputs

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
        return why_plain(self._program) if self._terms and not self.is_fused else None

    @property
    def kernel(self) -> str:
        if not self._terms:
            return "none"
        if self.is_fused:
            return "XLA dot"
        return "plain XLA" if self.reason else kernel_name(self._program, self._program.folds[0])

    def __str__(self) -> str:
        summary, (header, row) = self._report()
        return "\n".join([*summary, *(f"{name:8}{cell}" for name, cell in zip(header, row))])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html_table(*self._report())

    def execute(self, arrays: list[Any]) -> Any:
        """The result on accepted operands."""
        try:
            given = intake.for_transfer(arrays, False)
        except (TypeError, ValueError):
            with naming(self._subscripts, "map_reduce"):
                raise
        return self._compiled(given, self.captured)

    def _report(self) -> tuple[list[str], list[tuple[str, ...]]]:
        summary = [f'map_reduce "{self._subscripts}", {count(self.operations)} operations']
        summary += [f"Plain lowering, because {self.reason}."] * bool(self.reason)
        counts = map(count, (self.map_operations, self.reduce_operations, self.fused_operations))
        return summary, [("map", "reduce", "fused", "kernel"), (*counts, self.kernel)]

    @functools.cached_property
    def _program(self) -> Program:
        equation, pair = self._equation, self._pair
        summed = tuple(label for label in equation.summed if equation.sizes[label] > 1)
        reducer = mapped_reducer(pair.monoid, pair.mapper, pair.operands, bool(summed))
        draft = Draft(equation.sizes)
        axes = [*equation.inputs, *[()] * len(self.captured)]
        inputs = [draft.array(labels, dtype) for labels, dtype in zip(axes, reducer.dtypes)]
        results = draft.fold(reducer, inputs, equation.output, summed)
        return draft.finish(len(inputs), results, self._backend, next(iter(equation.output), None))

    def _traced(self, given: list[Any], captured: Parts) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return with_auto_axes(self._value, False, self._equation, given, captured)

    def _value(self, given: list[Any], captured: Parts) -> Any:
        equation, monoid = self._equation, self._pair.monoid
        arrays = [jnp.asarray(x).astype(dtype) for x, dtype in zip(given, self._pair.operands)]
        if not self._terms:
            parts = [jnp.full(equation.output_shape, part) for part in monoid.zero]
        elif self.is_fused:
            (a, b), (left, right) = arrays, equation.axes
            parts = [einsum(a, left, b, right, equation.output_axes)]
        else:
            essential = [equation.essential(i, x) for i, x in enumerate(arrays)]
            parts = run(self._program, [*essential, *captured])
        return monoid.result([part.reshape(equation.output_shape) for part in parts])


def _prepare(
    subscripts: Any, a: Any, b: Any, map: Any, reduce: Any, identity: Any, backend: str = ""
) -> tuple[MapReducePlan, list[Any]]:
    if isinstance(subscripts, str):
        subscripts = split((subscripts,))[0]
    elif not isinstance(subscripts, Subscripts):
        raise TypeError(f'map_reduce takes subscripts such as "id,jd->ij", not {subscripts!r}.')
    with naming(subscripts, "map_reduce"):
        arrays, forms = intake.accept((a,) if b is None else (a, b), PLUS_TIMES)
        backend, functions = backend or current_backend(), (map, reduce, identity)

        def make() -> MapReducePlan:
            with jax.numpy_dtype_promotion("standard"):
                return MapReducePlan(subscripts, forms, functions, backend)

        key = subscripts, forms, backend, jax.enable_x64.value, bindings(*functions)
        return _plans.get(key, make), arrays


_plans: Cache[MapReducePlan] = Cache(lambda plan: plan.captured)
