"""From subscripts and a signature to a `Schedule`: the steps, their tiles and their costs."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.backends.pausing import collector_paused
from contract.backends.target import Kernels
from contract.backends.xla.tiny import MOST_FOLDS
from contract.errors import PlanError
from contract.execution.contraction import Contraction, Outer
from contract.execution.evidence import absent, masks, slices
from contract.execution.sparse.contraction import SparseContraction
from contract.execution.sparse.runner import SparseRunner
from contract.execution.step_builder import Operands, Packed
from contract.execution.steps import Step, make_steps
from contract.execution.tiles import footprint
from contract.execution.tiles.limits import Limit
from contract.execution.tiles.tiling import TiledContraction
from contract.ir.layout import Structure
from contract.ir.program import Labels
from contract.ir.reducers.choice import reducer_for
from contract.order import MinFill, find_order
from contract.planning.equation import Equation, resolve
from contract.planning.options import Options, numbered
from contract.planning.reordering import for_limit
from contract.planning.signature import Signature, is_tuple
from contract.planning.subscripts import Subscripts
from contract.primitives.concatenate import map_each
from contract.primitives.rules import standard_promotion
from semiring.algebra import Algebra
from semiring.elements import Parts, is_float
from semiring.laws import LawGroup
from semiring.recognition import Known

Structures = tuple[tuple[int, Structure], ...]
"""The position and the structure of each structured operand."""
_HALVES = (np.dtype("float16"), np.dtype(jnp.bfloat16))
_FEW_TERMS = 32
"""Terms per operand entry, up to which converting a 16-bit operand would rival the steps' time."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """An equation's steps for operands of one signature. Make one with `schedule_for`."""

    subscripts: Subscripts
    signature: Signature
    options: Options
    equation: Equation
    contraction: Contraction
    reserved: int = 0
    """The bytes of the memory limit that the caller keeps for itself."""
    observed: Collection[int] = ()
    """The labels that may have evidence."""

    @property
    def structures(self) -> Structures:
        return tuple(self.equation.structures.items())

    def observing(self, labels: range | frozenset[int]) -> Schedule:
        """The same steps for evidence on these labels."""
        return _observing(self, labels)

    def conditioned(self, runner: Any, given: Any, counter: Any = None) -> Any:
        """`runner` for only the terms that agree with an `Accepted.evidence`.

        A runner on a mesh comes with its `counter`, as `Absent` takes it.
        """
        if given is None:
            return runner
        masked = masks.Conditioned(runner, self.contraction, self.observed, given)
        if absent.is_needed(self.contraction, self.observed):
            return absent.Absent(
                masked, counter or (lambda: runner.converted(absent.counting_algebra()))
            )
        return slices.Sliced(masked, self._sliced) if not counter and self._sliced else masked

    @functools.cached_property
    def _sliced(self) -> TiledContraction | None:
        """The runner of the slices at the observed labels. Tiles and limits are for the whole."""
        own, options = self.contraction, self.options
        if options.limit or options.tile or not slices.pays(own, self.observed):
            return None
        optimize = options.optimize if own.algebra.commutes else None
        own = slices.without(own, self.observed, functools.partial(_order, optimize=optimize))
        sliced = TiledContraction(own, Limit.of(None), {}, self._copied_bytes())
        return None if sliced.refusal else sliced

    def block(self, sizes: Mapping[int, int], reserved: int = 0) -> Schedule:
        """The same steps on a block with these sizes, under tiles and limits of its own."""
        return replace(self, contraction=self.contraction.resized(sizes), reserved=reserved)

    @functools.cached_property
    def tiling(self) -> Any:
        """The runner of the steps: a `TiledContraction`, or a `SparseRunner` of one."""
        own, asked = self.contraction, numbered(self.options.tile, self.equation)
        reserved = self.reserved + self._copied_bytes()
        tile = {label: extent for label, extent in asked.items() if extent < own.sizes[label]}
        limit = self.options.limit or Limit.of(None)
        if not any(structure.is_sparse for structure in self.equation.structures.values()):
            return TiledContraction(own, limit, tile, reserved)
        listed, sizes = self.equation.listed()
        own = SparseContraction.of(own, listed, len(sizes))
        return SparseRunner(TiledContraction(own, limit, tile, reserved))

    @functools.cached_property
    def is_empty(self) -> bool:
        """True if there are no terms at all, so that no step runs."""
        own = [(*x.layout.shape, *x.hidden) for x in self.equation.structures.values()]
        return any(0 in sizes for sizes in (self.equation.sizes, *own))

    @property
    def peak_bytes(self) -> int:
        return 0 if self.is_empty else self.tiling.peak_bytes

    @property
    def refusal(self) -> str | None:
        return None if self.is_empty else self.tiling.refusal

    def check(self, *, only_max_bytes: bool = False, planner: str | None = "plan") -> None:
        """Raise the `refusal`. With `only_max_bytes`, only if the user's own limit is not met.

        `planner` names the function whose plan would run the same call, if there is one.
        """
        limit = self.tiling.limit
        if limit.is_given and self.peak_bytes > limit.bytes:
            raise PlanError(self.refusal)
        if not only_max_bytes and self.refusal:
            advice = f" To run it regardless, make a `{planner}` and call that."
            raise PlanError(self.refusal + advice * bool(planner and self.tiling.is_within_reach))

    @functools.cached_property
    def laws_relied_on(self) -> frozenset[LawGroup]:
        """The semiring laws that must hold for the steps to give the sum of all the terms."""
        own = self.contraction
        sums_early = any(step.summed for step in own.steps[:-1])
        regroups = len(own.inputs) > 2 and own.algebra.commutes
        return frozenset([LawGroup.DISTRIBUTES] * sums_early + [LawGroup.REGROUPS] * regroups)

    @functools.cached_property
    def packs(self) -> bool:
        """True if NumPy operands should reach the device as one array."""
        forms = self.signature.forms
        diagonals = map(self.equation.has_diagonal, range(len(forms)))
        is_uniform = len({types for _, types in forms}) == 1
        return is_uniform and self.contraction.is_packable and not any(diagonals)

    @functools.cached_property
    def packs_tangents(self) -> bool:
        """True if the value's derivative reads packed operands in place, and returns one array."""
        own, options = self.contraction, self.options
        if not self.packs or own.target.kernels is not Kernels.ALL or own.algebra.is_tuple:
            return False
        is_whole = not (options.limit or options.tile or own.outer or own.mapper or own.uses_dot)
        return is_whole and reducer_for(own.algebra, 2, True).has_jvp

    def operands(self, given: Any, *, for_value: bool = False) -> Operands:
        """Operands as `contraction` takes them: lifted, converted, and without diagonals."""
        if isinstance(given, Packed):
            return Packed(self._admitted([self.signature.elements(given.flat)])[0])
        as_stored = for_value and self._reads_halves
        every = ((x,) if as_stored else self.signature.elements(x, i) for i, x in enumerate(given))
        essential = self.equation.essential
        return self._admitted(
            [tuple([essential(i, x) for x in own]) for i, own in enumerate(every)]
        )

    @property
    def _marks_negatives(self) -> bool:
        own = self.contraction
        return own.algebra.is_max_times != own.last_algebra.is_max_times and is_float(
            own.algebra.dtypes[0]
        )

    def _admitted(self, operands: list[Parts]) -> list[Parts]:
        """Max-times takes a negative entry for NaN, so a step of another algebra must too."""
        if not self._marks_negatives:
            return operands
        (dtype,), arrays = self.contraction.algebra.dtypes, [x for (x,) in operands]
        found = map_each(_if_negative, dtype.type(np.nan), arrays, dtype, self.contraction.target)
        return [(x,) for x in found]

    def result(self, parts: Parts) -> Any:
        """Parts with the axes `contraction.output` as the user's result."""
        shape = self.equation.output_shape
        return self.contraction.algebra.result([part.reshape(shape) for part in parts])

    def zeros(self, shape: tuple[int, ...]) -> Any:
        algebra = self.contraction.algebra
        return algebra.result([jnp.full(shape, part) for part in algebra.zero])

    @property
    def _reads_halves(self) -> bool:
        """True if the steps read 16-bit floats in place, since a float32 copy would cost more."""
        own, types = self.contraction, {types for _, types in self.signature.forms}
        if len(types) > 1 or types.pop()[0] not in _HALVES or own.algebra.dtypes != (np.float32,):
            return False
        is_converted = self.signature.lifts or self.signature.hard or own.mapper or self.observed
        if is_converted or own.outer or own.layouts or own.uses_dot or len(own.steps) > MOST_FOLDS:
            return False
        terms = sum(own.extent(step.kept + step.summed) for step in own.steps)
        return terms <= _FEW_TERMS * max(map(own.extent, own.inputs)) and not any(
            self.tiling.step_tiles
        )

    def _copied_bytes(self) -> int:
        """The bytes of the copies that convert or mask operands and results, or take diagonals."""
        own, algebra = self.contraction, self.contraction.algebra

        @functools.cache
        def is_converted(types: Any, position: int) -> bool:
            parts = tuple(
                jax.ShapeDtypeStruct((2,), jax.dtypes.canonicalize_dtype(dtype), weak_type=weak)
                for dtype, weak in (types if is_tuple(types) else (types,))
            )
            convert = jax.make_jaxpr(lambda x: self.signature.elements(x, position))
            with standard_promotion():
                return bool(convert(parts if is_tuple(types) else parts[0]).eqns)

        is_scaled = self.signature.hard is not None
        copies = [
            i
            for i, (_, types) in enumerate(self.signature.forms)
            if is_scaled
            or self._marks_negatives
            or is_converted(types, i if own.mapper else 0)
            or self.equation.has_diagonal(i)
        ]
        is_converted_back = is_scaled or algebra.dtypes != algebra.result_dtypes
        return (
            footprint.of_operands(own, copies)
            + footprint.of_arrays(own, own.output) * is_converted_back
            + masks.reserved_bytes(own, self.observed)
            + absent.reserved_bytes(own, self.observed)
        )


def _if_negative(fill: Any, x: Any) -> Any:
    return jnp.where(x < 0, fill, x)


@functools.lru_cache(maxsize=256)
def _observing(schedule: Schedule, labels: Collection[int]) -> Schedule:
    return replace(schedule, observed=labels)


def schedule_for(
    subscripts: Subscripts,
    signature: Signature,
    options: Options,
    structures: Structures = (),
    outer: tuple[Algebra, Hashable] | None = None,
) -> Schedule:
    """The schedule, which all semirings with the same arithmetic share.

    The signature is that of the stored arrays. `outer` is the algebra and the names of the labels
    that are reduced last.
    """
    algebra = signature.algebra
    if algebra.known_mul is Known.PLUS and algebra.selects and algebra.zero[0] == 0:
        raise ValueError(
            f'semiring "{algebra.name}" has zero=0, but 0 is the one of a mul that adds. Its zero '
            "is -inf if add is max, and inf if add is min."
        )
    signature = signature._replace(algebra=algebra.for_einsum)
    outer = outer and (outer[0].for_einsum, outer[1])
    return _schedule(subscripts, signature, options, structures, outer)


@functools.lru_cache(maxsize=256)
@collector_paused()
def _schedule(
    subscripts: Subscripts,
    signature: Signature,
    options: Options,
    structures: Structures,
    outer: tuple[Algebra, Hashable] | None,
) -> Schedule:
    shapes = dict(enumerate(signature.shapes)) | {i: own.shape for i, own in structures}
    equation = replace(resolve(subscripts, tuple(shapes.values())), structures=dict(structures))
    last = frozenset(equation.labels_of(outer[1], "outer=") if outer else ())
    for label in last.intersection(equation.output_axes):
        raise ValueError(
            f"outer= names the output label {equation.names[label]!r}, which is not reduced. "
            "List it in one of the two places."
        )
    equation = replace(equation, outer=last) if outer else equation
    algebra, (layouts, hidden) = signature.algebra, equation.layouts()
    numbered(options.tile, equation)  # A bad tile is refused even where there are no terms.
    if options.precision is not None:  # JAX raises if the precision is invalid.
        jax.eval_shape(lambda: jnp.dot(np.ones(1), np.ones(1), precision=options.precision))
    sizes = tuple(max(size, 1) for size in equation.sizes)

    def order(inputs: tuple[Labels, ...]) -> Sequence[tuple[int, int]]:
        in_turn = len(inputs) > 2 and not algebra.commutes
        optimize = None if in_turn else options.optimize
        return _order(inputs, equation.output, sizes, optimize, last, _densities(equation, inputs))

    if signature.mapper:  # A map need not distribute, so nothing is summed early.
        summed = tuple(label for label in equation.summed if sizes[label] > 1)
        sources = tuple(range(len(equation.inputs)))
        steps: tuple[Step, ...] = (Step(sources, equation.inputs, equation.output, summed),)
    else:
        steps = make_steps(equation.inputs, equation.output, sizes, order, last)
    # A long plan uses generated kernels throughout, even in its short parts, such as tiles. So does
    # a plan with a memory limit, since kernels need less memory than XLA's lowering.
    wants_kernels = len(steps) > MOST_FOLDS or options.limit is not None
    target = options.target.for_long_programs if wants_kernels else options.target
    contraction = Contraction(
        *(algebra, equation.inputs, equation.output, sizes + hidden, steps, target),
        layouts=layouts,
        mapper=signature.mapper,
        precision=options.precision,
        outer=Outer(outer[0], last) if outer else None,
        is_searched=options.optimize in ("auto", True) or isinstance(options.optimize, MinFill),
        has_single_terms=not any(is_tuple(types) for _, types in signature.forms),
    )
    is_free = contraction.is_searched and algebra.commutes and not options.tile
    if options.limit and is_free and not equation.structures:
        method = options.optimize if isinstance(options.optimize, MinFill) else MinFill()
        contraction = for_limit(contraction, options.limit.bytes, method)
    return Schedule(subscripts, signature, options, equation, contraction)


def _densities(equation: Equation, inputs: tuple[Labels, ...]) -> tuple[float, ...]:
    """The share of each value's entries that it stores, or nothing if no operand is sparse."""
    own = {
        i: x.hidden[0] / max(1, math.prod(x.shape[-2:]))
        for i, x in equation.structures.items()
        if x.is_sparse and inputs[i] == equation.inputs[i]  # Else a step has summed it already.
    }
    return tuple(own.get(i, 1.0) for i in range(len(inputs))) if own else ()


# Other semirings and dtypes on the same network share its order.
_order = functools.lru_cache(maxsize=256)(find_order)
