"""The `ShardedPlan`: a contraction laid on a mesh, to inspect and to call."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from contract import operands as intake
from contract import plans as single
from contract.errors import PlanError
from contract.explicit import Axes, sharding_of
from contract.planning import naming
from contract.report import StepReport
from contract.subscripts import Name
from semiring.elements import Parts
from shard import meshes, report
from shard.blocks import BlockPlan, Blocks
from shard.layout import spec
from shard.partition import Frozen, asked_for, chosen, frozen

Job = Callable[..., Any]
"""`job(plan, operands, captured)`, on whole essential operands. Its results are output-shaped."""


class Placement(NamedTuple):
    """What a sharded plan depends on, beyond the plan for one device."""

    mesh: meshes.AnyMesh
    axes: tuple[tuple[str, int], ...]
    """The mesh's free axes, with their sizes."""
    partition: Frozen | None
    specs: tuple[PartitionSpec, ...]
    """How the operands lie, if there is no `partition`."""
    scatter: Name | None


class ShardedPlan:
    """A contraction's steps and its cut across a mesh. Make one with `shard.plan`.

    Call it on operands of the planned shapes, or print it to see each label and each step.
    """

    def __init__(self, whole: single.Plan, placement: Placement) -> None:
        self.whole, self.placement, self.mesh = whole, placement, placement.mesh
        problem = whole.equation, whole.contraction, dict(placement.axes)
        with naming(whole.request.subscripts):
            if placement.partition is None:
                self.layout = chosen(*problem, placement.specs, placement.scatter)
            else:
                self.layout = asked_for(*problem, placement.partition, placement.scatter)
        self.local = BlockPlan(whole, self.layout.extents)
        """The plan of a device that has full blocks."""
        self.blocks = Blocks(whole, self.layout, self.mesh)
        self._compiled: dict[Job, Callable[..., Any]] = {}

    def __call__(self, *operands: Any) -> Any:
        whole, arrays = self.whole.admit(operands)
        plan = self if whole is self.whole else plan_for(whole, self.placement)
        return plan.execute(value, arrays)

    @property
    def partition(self) -> dict[Name, Axes]:
        """The mesh axes that cut each label, in the form that `partition=` takes."""
        return {self.whole.equation.names[k]: own for k, own in sorted(self.layout.cuts.items())}

    @functools.cached_property
    def labels(self) -> dict[Name, report.LabelReport]:
        """Each label's `role`, "parallel" or "reduction", with its `size`, `axes` and `block`."""
        return report.labels(self.whole.equation, self.layout)

    @property
    def collective(self) -> str | None:
        """How the partial results are added up, or None where no summed label is cut."""
        return self.layout.collective

    @property
    def steps(self) -> tuple[StepReport, ...]:
        """The steps that a device runs on its block."""
        return self.local.steps

    @property
    def operations(self) -> int:
        """How many times a device applies `add` and `mul` to its block."""
        return self.local.operations

    @property
    def peak_bytes(self) -> int:
        """The most memory that the steps' temporaries take on a device."""
        return self.local.peak_bytes

    @property
    def bytes_per_device(self) -> int:
        """Operands, temporaries, the collective's buffers and the result together."""
        return sum(report.memory(self).values())

    @functools.cached_property
    def operand_specs(self) -> tuple[PartitionSpec, ...]:
        """How each operand must lie for none of it to move."""
        equation, cuts = self.whole.equation, self.layout.storable(self.layout.cuts)
        return tuple(
            PartitionSpec(
                *(
                    cuts.get(label) if size > 1 and labels.index(label) == axis else None
                    for axis, (label, size) in enumerate(zip(labels, shape))
                )
            )
            for labels, shape in zip(equation.axes, equation.shapes)
        )

    @property
    def result_spec(self) -> PartitionSpec:
        """How the result lies."""
        return spec(self.whole.equation.output_axes, self.layout.storable(self.layout.result_cuts))

    def __str__(self) -> str:
        return report.text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return report.html(self)

    def execute(self, job: Job, arrays: Sequence[Any]) -> Any:
        """Run `job` on accepted operands, compiling it the first time."""
        if job not in self._compiled:

            def body(given: Any, captured: Parts) -> Any:
                return job(self, self.whole.essential(given), captured)

            def sharded_einsum(given: Any, captured: Parts) -> Any:
                with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                    return meshes.on_mesh(body, self.mesh, self.result_spec)(given, captured)

            self._compiled[job] = jax.jit(sharded_einsum)
        with naming(self.whole.request.subscripts):
            intake.check_range(arrays, self.whole.contraction.algebra)
            narrowed = [intake.narrow(x, position) for position, x in enumerate(arrays)]
        with meshes.entered(self.mesh):
            given = [
                jax.tree.map(functools.partial(meshes.place, mesh=self.mesh, spec=own), x)
                for x, own in zip(narrowed, self.operand_specs)
            ]
            return self._compiled[job](given, self.whole.captured)


def value(plan: ShardedPlan, operands: Sequence[Parts], captured: Parts) -> Any:
    whole = plan.whole
    if whole.is_empty:
        return whole.zeros(whole.equation.output_shape)
    return whole.result(plan.blocks.value(operands, captured))


def prepare(
    whole: single.Plan, arrays: Sequence[Any], mesh: Any, cuts: Any, scatter: Name | None
) -> ShardedPlan:
    """The plan for a call, given its plan for one device and its accepted operands."""
    with naming(whole.request.subscripts):
        mesh = meshes.resolve(mesh, arrays)
        asked = None if cuts is None else frozen(cuts)
        if not isinstance(scatter, str | numbers.Integral | None):
            raise PlanError(f'scatter= must be one output label, such as "i", not {scatter!r}.')
    specs = tuple(_spec(x, mesh) for x in arrays) if asked is None else ()
    axes = tuple(meshes.free_axes(mesh).items())
    return plan_for(whole, Placement(mesh, axes, asked, specs, scatter))


def _spec(operand: Any, mesh: meshes.AnyMesh) -> PartitionSpec:
    """How an operand lies on this mesh. On another one it must move in any case."""
    sharding = sharding_of(operand[0] if isinstance(operand, tuple) else operand)
    return sharding.spec if sharding and sharding.mesh.shape == mesh.shape else PartitionSpec()


def plan_for(whole: single.Plan, placement: Placement) -> ShardedPlan:
    # A traced value must not outlive its trace.
    return (ShardedPlan if whole.captured else _cached)(whole, placement)


_cached = functools.lru_cache(maxsize=256)(ShardedPlan)
