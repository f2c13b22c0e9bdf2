"""The `ShardedPlan`: a contraction laid on a mesh, to inspect and to call."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from contract.extend import BasePlan, Given, MeshAxes, Request, Schedule, error_prefix, value_job
from shard import report
from shard.api.running import Placement, run_sharded, sharded_for


class ShardedPlan(BasePlan):
    """A contraction's steps and its cut across a mesh. Make one with `shard.plan`.

    Call it on operands of the planned shapes, or print it to see each label and each step.
    Its `steps`, `operations`, `peak_bytes` and `tile` are those of a device with full blocks.
    """

    def __init__(self, request: Request, whole: Schedule, placement: Placement) -> None:
        self._request = request._replace(given=request.given and dict(request.given))
        self._placement, self.mesh = placement, placement.mesh
        self._sharded = sharded_for(whole, placement)
        self.schedule = self._sharded.local

    def __call__(self, *operands: Any, given: Given | None = None) -> Any:
        request = self._request if given is None else self._request._replace(given=given)
        with error_prefix("einsum", request.subscripts):
            whole, accepted = request.prepare_as(self.schedule, operands)
            return run_sharded(value_job, sharded_for(whole, self._placement), accepted)

    @property
    def partition(self) -> dict[Hashable, MeshAxes]:
        """The mesh axes that cut each label, in the form that `partition=` takes."""
        return report.partition(self._sharded)

    @functools.cached_property
    def labels(self) -> dict[Hashable, report.LabelReport]:
        """Each label's `role`, "parallel" or "reduction", with its `size`, `axes` and `block`."""
        return report.labels(self._sharded)

    @property
    def collective(self) -> str | None:
        """How the partial results are added up, or None where no summed label is cut."""
        return self._sharded.layout.collective

    @property
    def bytes_per_device(self) -> int:
        """Operands, temporaries, the collective's buffers and the result together."""
        return sum(report.memory(self._sharded).values())

    @property
    def operand_specs(self) -> tuple[PartitionSpec, ...]:
        """The sharding that each operand must have for none of its data to move."""
        return self._sharded.operand_specs

    @property
    def result_spec(self) -> PartitionSpec:
        """The sharding of the result."""
        return self._sharded.result_spec

    def __str__(self) -> str:
        return report.text(self._sharded, super().__str__())

    def _repr_html_(self) -> str:
        return report.html(self._sharded, super().__str__(), super()._repr_html_())

    def __reduce__(self) -> Any:
        """Devices cannot be pickled, so their ids stand for them."""
        ids = self.mesh.device_ids if isinstance(self.mesh, Mesh) else None
        placement = self._placement._replace(mesh=self.mesh.abstract_mesh)
        operands = self.schedule.signature.forms, self.schedule.structures
        return _unpickled, (self._request, operands, placement, ids)


def _unpickled(request: Request, operands: Any, placement: Placement, ids: Any) -> ShardedPlan:
    if ids is not None:
        devices, abstract = {device.id: device for device in jax.devices()}, placement.mesh
        if missing := set(ids.flat) - set(devices):
            raise ValueError(f"the plan's mesh has device {min(missing)}, which JAX has not here.")
        grid = np.vectorize(devices.get, [object])(ids)
        placement = placement._replace(mesh=Mesh(grid, abstract.axis_names, abstract.axis_types))
    return ShardedPlan(request, request.replan(*operands), placement)
