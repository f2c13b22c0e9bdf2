"""The `Plan`: a contraction made ready for operands of given shapes, to inspect and to call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract import operands as intake
from contract import plotting, report
from contract.contraction import Operands
from contract.direct import shortened
from contract.errors import PlanError
from contract.explicit import with_auto_axes
from contract.operands import Packed
from contract.planning import Request, design, make_request, naming
from contract.program import HALVES
from contract.subscripts import Name, Subscripts
from contract.tiles import Limit, Tiling, footprint
from contract.tiles.limits import numbered
from contract.tiny import MOST_FOLDS
from semiring.algebra import state_of
from semiring.caching import Cache
from semiring.elements import Parts
from semiring.registry import get

Job = Callable[..., Any]
"""`job(plan, operands, captured, *arguments)`, on essential operands, inside `jit`."""
_THIN = 32


class Plan:
    """A contraction's steps for operands of given shapes. Make one with `contract.plan`.

    Call it on operands of those shapes, or print it to see each step.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        with naming(request.subscripts):
            self.equation, self.contraction, self.captured = design(request)
            tile = numbered(request.tile, self.equation)
        limit = request.limit or Limit.of(None)
        self.tiling = Tiling(self.contraction, limit, tile, self._copied_bytes())
        self.is_empty = 0 in self.equation.sizes
        """Whether there are no terms at all, so that no step runs."""
        uniform = len({types for _, types in request.forms}) == 1
        diagonals = map(self.equation.has_diagonal, range(len(request.forms)))
        self._may_pack = uniform and self.contraction.is_packable and not any(diagonals)
        self._compiled: dict[Job, Callable[..., Any]] = {}
        self._direct = shortened(self._call, request.semiring)

    def __call__(self, *operands: Any) -> Any:
        return self._direct(*operands)

    def _call(self, *operands: Any) -> Any:
        plan, arrays = self.admit(operands)
        return plan.execute(value, arrays)

    def admit(self, operands: Sequence[Any]) -> tuple[Plan, list[Any]]:
        """The plan for these operands, which is this one unless dtypes differ, and the arrays."""
        request = self.request
        with naming(request.subscripts):
            arrays, forms = intake.accept(operands, request.semiring)
            if forms != request.forms:
                self._check_shapes([shape for shape, _ in forms])
        state = state_of(request.semiring)
        if forms == request.forms and state == request.state:
            return self, arrays
        return plan_for(request._replace(forms=forms, state=state)), arrays

    @functools.cached_property
    def steps(self) -> tuple[report.StepReport, ...]:
        """Each step's `equation`, `operations`, `bytes`, `kernel` and `reason`."""
        return () if self.is_empty else report.steps(self.equation, self.tiling)

    @property
    def operations(self) -> int:
        """How many times `add` and `mul` are applied in all."""
        return sum(step.operations for step in self.steps)

    @property
    def peak_bytes(self) -> int:
        """The most memory that temporaries take at once."""
        return 0 if self.is_empty else self.tiling.peak_bytes

    @property
    def tile(self) -> dict[Name, int]:
        """The extent of a block along each label that some step runs in blocks."""
        cuts = [] if self.is_empty else [c for s in self.tiling.stages for c in s.tile.items()]
        least = dict(sorted(cuts, key=lambda cut: (cut[0], -cut[1])))
        return {self.equation.names[label]: extent for label, extent in least.items()}

    @functools.cached_property
    def refusal(self) -> str | None:
        """Why `einsum` refuses this contraction, or None. Calling the plan runs it regardless."""
        return None if self.is_empty else self.tiling.refusal

    def check(self) -> None:
        """Raise the `refusal` as a `PlanError`."""
        if self.refusal:
            with naming(self.request.subscripts):
                raise PlanError(
                    f"{self.refusal} To run it regardless, make a `plan` and call that."
                    if not self.exceeds_max_bytes
                    else self.refusal
                )

    @property
    def exceeds_max_bytes(self) -> bool:
        """Whether no tiles were found that meet a limit which the user set."""
        return self.tiling.limit.is_given and self.peak_bytes > self.tiling.limit.bytes

    def __str__(self) -> str:
        return report.text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return report.html(self)

    def plot(self, axes: Any = None) -> Any:
        """Draw each step's operations and bytes with matplotlib, and return the figure.

        `axes` is a pair of matplotlib axes to draw on. By default they are made.
        """
        return plotting.draw(self, axes)

    def execute(
        self, job: Job, arrays: list[Any], *arguments: Any, per_operand: bool = False
    ) -> Any:
        """Run `job` on accepted operands, compiling it the first time.

        Its results are laid out like the output, or like the operands if `per_operand`.
        """
        if job not in self._compiled:

            def body(given: Any, *rest: Any) -> Any:
                if job is value and self._reads_halves:
                    operands = [(self.equation.essential(i, x),) for i, x in enumerate(given)]
                    return job(self, operands, *rest)
                return job(self, self.essential(given), *rest)

            def semiring_einsum(given: Any, captured: Parts, *arguments: Any) -> Any:
                with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                    return with_auto_axes(
                        body, per_operand, self.equation, given, captured, *arguments
                    )

            self._compiled[job] = jax.jit(semiring_einsum)
        try:
            intake.check_range(arrays, self.contraction.algebra)
            given = intake.for_transfer(arrays, self._may_pack)
        except (TypeError, ValueError):
            with naming(self.request.subscripts):
                raise
        return self._compiled[job](given, self.captured, *arguments)

    def essential(self, given: Any) -> Operands:
        """Operands as `contraction` takes them: lifted, converted, and without diagonals."""
        algebra = self.contraction.algebra
        if isinstance(given, Packed):
            return Packed(intake.as_elements(given.flat, algebra))
        return [
            tuple([self.equation.essential(i, part) for part in intake.as_elements(x, algebra)])
            for i, x in enumerate(given)
        ]

    def result(self, parts: Parts) -> Any:
        """Parts with the axes `contraction.output` as the user's result."""
        shape = self.equation.output_shape
        return self.contraction.algebra.result([part.reshape(shape) for part in parts])

    def zeros(self, shape: tuple[int, ...]) -> Any:
        algebra = self.contraction.algebra
        return algebra.result([jnp.full(shape, part) for part in algebra.zero])

    @property
    def _reads_halves(self) -> bool:
        """Whether to leave 16-bit floats as they are, since a copy would outweigh the steps."""
        own, types = self.contraction, {types for _, types in self.request.forms}
        if len(types) > 1 or types.pop()[0] not in HALVES or own.algebra.dtypes != (np.float32,):
            return False
        if own.algebra.semiring.lift or own.uses_dot or len(own.steps) > MOST_FOLDS or self.tile:
            return False
        terms = sum(own.extent(step.kept + step.summed) for step in own.steps)
        return terms <= _THIN * max(map(own.extent, own.inputs))

    def _copied_bytes(self) -> int:
        """Operands that are converted or indexed, and a result that is converted, are copies."""
        own, algebra = self.contraction, self.contraction.algebra

        @functools.cache
        def is_converted(types: Any) -> bool:
            is_tuple = isinstance(types[0], str)
            parts = tuple(
                jax.ShapeDtypeStruct((2,), jax.dtypes.canonicalize_dtype(dtype))
                for dtype, _ in (types[1:] if is_tuple else (types,))
            )
            convert = jax.make_jaxpr(lambda x: intake.as_elements(x, algebra))
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                return bool(convert(parts if is_tuple else parts[0]).eqns)

        copies = [
            labels
            for i, (labels, (_, types)) in enumerate(zip(own.inputs, self.request.forms))
            if is_converted(types) or self.equation.has_diagonal(i)
        ]
        return footprint.held(
            own, *copies, *[own.output] * (algebra.dtypes != algebra.result_dtypes)
        )

    def _check_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        planned = self.equation.shapes
        if len(shapes) != len(planned):
            raise ValueError(
                f"the plan takes {len(planned)} operands, but {len(shapes)} were given."
            )
        for position, (shape, expected) in enumerate(zip(shapes, planned)):
            if shape != expected:
                raise ValueError(
                    f"operand {position} has shape {shape}, but the plan is for {expected}. "
                    "Make a new plan, or map this one with jax.vmap."
                )


def value(plan: Plan, operands: Operands, captured: Parts) -> Any:
    if plan.is_empty:
        return plan.zeros(plan.equation.output_shape)
    return plan.result(plan.tiling.value(operands, captured))


def prepare(
    subscripts: Subscripts, operands: Any, semiring: Any, optimize: Any, max_bytes: Any, tile: Any
) -> tuple[Plan, list[Any]]:
    """The plan for a call, and its accepted operands."""
    ring = get(semiring)
    try:
        arrays, forms = intake.accept(operands, ring)
    except (TypeError, ValueError):
        with naming(subscripts):
            raise
    return plan_for(make_request(subscripts, forms, ring, optimize, max_bytes, tile)), arrays


def plan_for(request: Request) -> Plan:
    return _plans.get(request, lambda: Plan(request))


_plans: Cache[Plan] = Cache(lambda plan: plan.captured)
