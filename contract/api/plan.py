"""`Plan`, which holds an einsum ready to call or to inspect, and its base class."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from contract.api.eager import fast_call
from contract.api.errors import error_prefix
from contract.api.given import Given
from contract.api.jobs import run_job, value_job
from contract.api.request import Request
from contract.order.paths import path_from_steps
from contract.planning import plotting, report
from contract.planning.schedule import Schedule, Structures
from contract.planning.signature import Form
from contract.planning.subscripts import Name
from semiring.definition import Semiring


class BasePlan:
    """The figures and the table that every kind of plan gives for the steps of one device."""

    schedule: Schedule
    _request: Any

    @functools.cached_property
    def steps(self) -> tuple[report.StepReport, ...]:
        """Each step's `equation`, `operations`, `bytes`, `kernel` and `reason`."""
        return report.steps(self.schedule)

    @property
    def path(self) -> list[tuple[int, ...]]:
        """The order of the steps in opt_einsum's format. Pass it as `optimize=` to use it again."""
        own = self.schedule.contraction
        return path_from_steps((step.sources for step in own.steps), len(own.inputs))

    @property
    def operations(self) -> int:
        """How many times `add` and `mul` are applied in all."""
        return sum(step.operations for step in self.steps)

    @property
    def peak_bytes(self) -> int:
        """The most memory that temporaries take at once."""
        return self.schedule.peak_bytes

    @property
    def tile(self) -> dict[Name, int]:
        """The extent of a block along each label that some step runs in blocks."""
        own = self.schedule
        cuts = [] if own.is_empty else [c for s in own.tiling.stages for c in s.tile.items()]
        least = dict(sorted(cuts, key=lambda cut: (cut[0], -cut[1])))
        return {own.equation.names[label]: extent for label, extent in least.items()}

    @property
    def refusal(self) -> str | None:
        """Why the contraction is refused, or None. Calling the plan runs it regardless."""
        return self.schedule.refusal

    def __str__(self) -> str:
        return report.text(self.schedule, self._request.ring.name)

    def _repr_html_(self) -> str:
        return report.html(self.schedule, self._request.ring.name)

    def __repr__(self) -> str:
        return str(self)


class Plan(BasePlan):
    """A contraction's steps for operands of given shapes. Make one with `contract.plan`.

    Call it on operands of those shapes, or print it to see each step. `given=` in a call takes the
    place of the plan's own.
    """

    def __init__(self, request: Request, schedule: Schedule) -> None:
        given = None if request.given is None else dict(request.given)
        self._request, self.schedule = request._replace(given=given), schedule
        self._call = fast_call(_as_planned, (schedule, request.preferred_dtype), request.ring)

    def __call__(self, *operands: Any, given: Given | None = None) -> Any:
        request = self._request if given is None else self._request._replace(given=given)
        if request.given is request.outer is None:
            return self._call(*operands)
        return _called(request, self.schedule, operands)

    def plot(self, axes: Any = None) -> Any:
        """Draw each step's operations and bytes with matplotlib, and return the figure.

        `axes` is a pair of matplotlib axes to draw on. By default they are made.
        """
        return plotting.draw(self.schedule, self._request.ring.name, axes)

    def __reduce__(self) -> Any:
        return _unpickled, (self._request, self.schedule.signature.forms, self.schedule.structures)


def _unpickled(request: Request, forms: Sequence[Form], structures: Structures) -> Plan:
    return Plan(request, request.replan(forms, structures))


def _as_planned(schedule: Schedule, dtype: Any, ring: Semiring, *operands: Any) -> Any:
    return _called(Request(schedule.subscripts, ring, schedule.options, dtype), schedule, operands)


def _called(request: Request, schedule: Schedule, operands: Sequence[Any]) -> Any:
    with error_prefix("einsum", request.subscripts):
        return run_job(value_job, *request.prepare_as(schedule, operands))
