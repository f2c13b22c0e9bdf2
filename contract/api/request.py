"""An einsum's arguments other than its operands, and the way from those to a schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from contract.api.errors import error_prefix
from contract.api.given import Given, with_evidence
from contract.api.guards import check_products
from contract.api.intake import Accepted, accept_preferring, as_arrays
from contract.api.jobs import run_job
from contract.api.outer import OuterArgument, OuterRequest
from contract.api.structured import Placeholder, patterns_of, taken_apart, with_sparse
from contract.planning.equation import Shape, check_count
from contract.planning.options import Options
from contract.planning.schedule import Schedule, Structures, schedule_for
from contract.planning.signature import Form, is_tuple
from contract.planning.subscripts import Subscripts, split
from semiring.definition import Semiring
from semiring.laws import LawGroup
from semiring.registry import get


class Request(NamedTuple):
    """The subscripts, semiring and options of a call. A plan is pickled as its request."""

    subscripts: Subscripts
    ring: Semiring
    options: Options
    preferred_dtype: Any = None
    given: Given | None = None
    outer: OuterRequest | None = None
    run: Callable[..., Any] = run_job
    """What runs the job of a question. `shard` puts its own here."""

    @staticmethod
    def of(
        arguments: Sequence[Any],
        semiring: Any,
        options: Sequence[Any] = (),
        dtype: Any = None,
        **more: Any,
    ) -> tuple[Request, Sequence[Any]]:
        """The request and the operands. `options` are the arguments of `Options.of`.

        `more` are further keywords of `for_subscripts`.
        """
        subscripts, operands = split(arguments)
        return Request.for_subscripts(subscripts, semiring, options, dtype, **more), operands

    @staticmethod
    def for_subscripts(
        subscripts: Subscripts,
        semiring: Any,
        options: Sequence[Any],
        dtype: Any,
        given: Given | None = None,
        outer: OuterArgument | None = None,
        run: Callable[..., Any] | None = None,
    ) -> Request:
        ring = get(semiring)
        with error_prefix("einsum", subscripts):
            last = None if outer is None else OuterRequest.of(outer)
            return Request(
                subscripts, ring, Options.of(*options), dtype, given, last, run or run_job
            )

    def prepare(
        self, operands: Sequence[Any], laws: frozenset[LawGroup] = frozenset()
    ) -> tuple[Schedule, Accepted]:
        """Accept the operands and find their schedule. The job also relies on `laws`."""
        if not operands:  # Any other wrong count is refused after the operands themselves.
            check_count(self.subscripts, 0)
        operands = with_sparse(operands, self.ring)
        stored, structures = taken_apart(operands, self.ring)
        if self.outer:
            accepted, last = self.outer.accept(stored, self.ring, self.preferred_dtype)
            outer = last, self.outer.names
        else:
            accepted, outer = accept_preferring(stored, self.ring, self.preferred_dtype), None
        signature = accepted.signature
        schedule = schedule_for(self.subscripts, signature, self.options, structures, outer)
        if len(operands) > 1:
            check_products(accepted, laws := schedule.laws_relied_on | laws)
            if self.outer:
                in_outer = signature._replace(algebra=last)
                check_products(accepted._replace(ring=self.outer.ring, signature=in_outer), laws)
        if structures:
            accepted = accepted._replace(patterns=patterns_of(operands))
        if self.given is not None:
            schedule, evidence = with_evidence(schedule, self.given)
            accepted = accepted._replace(evidence=evidence)
        return schedule, accepted

    def prepare_as(self, planned: Schedule, operands: Sequence[Any]) -> tuple[Schedule, Accepted]:
        """`prepare` for the call of a plan, whose operands must have the planned shapes."""
        return self.prepare(check_shapes(planned, operands, self.ring))

    def replan(self, forms: Sequence[Form], structures: Structures = ()) -> Schedule:
        """The schedule of an unpickled plan."""
        return self.prepare(placeholders(forms, structures))[0]


def check_shapes(schedule: Schedule, operands: Sequence[Any], ring: Semiring | None) -> list[Any]:
    """The operands of a plan's call as arrays, if they have the shapes that were planned."""
    (arrays, shapes), planned = with_shapes(operands, ring), schedule.equation.shapes
    if len(shapes) != len(planned):
        raise ValueError(f"the plan takes {len(planned)} operands, but {len(shapes)} were given.")
    for position, (shape, expected) in enumerate(zip(shapes, planned)):
        if shape != expected:
            raise ValueError(
                f"operand {position} has shape {shape}, but the plan is for {expected}. "
                "Make a new plan, or map this one with jax.vmap."
            )
    return arrays


def with_shapes(operands: Sequence[Any], ring: Semiring | None) -> tuple[list[Any], list[Shape]]:
    """The operands as arrays unless they are structured, and the shape that each stands for."""
    operands = with_sparse(operands, ring)
    stored, structures = taken_apart(operands, ring)
    arrays, forms = as_arrays(stored, ring)
    shapes = [shape for shape, _ in forms]
    for position, structure in structures:
        arrays[position], shapes[position] = operands[position], structure.shape
    return arrays, shapes


def placeholders(forms: Sequence[Form], structures: Structures = ()) -> list[Any]:
    """Operands of these forms without values, from which a pickled plan is made again."""

    def struct(shape: tuple[int, ...], types: Any) -> Any:
        if is_tuple(types):
            return tuple(struct(shape, each) for each in types)
        return jax.ShapeDtypeStruct(shape, types[0], weak_type=types[1])

    operands = [struct(*form) for form in forms]
    for position, structure in structures:
        operands[position] = Placeholder(operands[position], structure)
    return operands
