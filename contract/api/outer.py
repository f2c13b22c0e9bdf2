"""`outer=`: a second semiring in which some labels are reduced last, checked against the first."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from contract.api.intake import Accepted, accept_preferring
from contract.planning.options import frozen_labels
from semiring.algebra import Algebra, specialise
from semiring.definition import Semiring
from semiring.registry import get

OuterArgument = tuple[Semiring | str, Any]
"""A semiring, and a list of labels."""


class OuterRequest(NamedTuple):
    ring: Semiring
    names: Hashable

    @staticmethod
    def of(outer: Any) -> OuterRequest:
        is_pair = isinstance(outer, tuple | list) and len(outer) == 2
        if not is_pair or not isinstance(outer[0], Semiring | str):
            raise TypeError(
                'outer= must be a semiring and a list of labels, as in ("max_plus", ["i"]), '
                f"not {reprlib.repr(outer)}."
            )
        return OuterRequest(get(outer[0]), frozen_labels(outer[1], "outer="))

    def accept(
        self, stored: Sequence[Any], inner: Semiring, preferred: Any
    ) -> tuple[Accepted, Algebra]:
        """The operands in a dtype that suits both semirings, and the outer one's algebra."""
        if inner.softening or self.ring.softening:
            raise ValueError(
                "outer= takes no tempered semiring. Divide the operands by t, use "
                '"log" in its place, and multiply the value by t.'
            )
        if inner.parts != self.ring.parts:
            raise _misfit(inner, self.ring, "elements")
        accepted = accept_preferring(stored, inner, preferred)
        own = accepted.signature.algebra
        algebra = specialise(self.ring, own.result_dtypes)[0]
        if algebra.dtypes != own.dtypes and not inner.parts:  # Max-times makes integers floats.
            accepted = accept_preferring(stored, inner, algebra.result_dtypes[0])
            own = accepted.signature.algebra
        if algebra.captured:
            raise ValueError(
                f'the operators of the outer semiring "{self.ring.name}" must not close over '
                "arrays or traced values."
            )
        if difference := _difference(inner, own, self.ring, algebra):
            raise _misfit(inner, self.ring, difference)
        return accepted, algebra


def _difference(inner: Semiring, a: Algebra, outer: Semiring, b: Algebra) -> str | None:
    """What the two semirings ought to share and do not."""
    # On booleans plus-times looks like `boolean`, but nobody who pairs the two means that.
    is_logical = a.dtypes[0].kind == "b" and _makes_booleans(inner) != _makes_booleans(outer)
    if a.dtypes != b.dtypes or is_logical:
        return "elements"
    is_known = a.known_mul is not None and a.known_mul is b.known_mul
    if not is_known and a.multiplier != b.multiplier:
        return "mul"
    if a.zero != b.zero:
        return "zero"
    if a.one != b.one:
        return "one"
    return "mul" if a.saturates != b.saturates else None


def _makes_booleans(ring: Semiring) -> bool:
    dtypes = (np.dtype("int32"),) * (ring.parts or 1)
    return specialise(ring, dtypes)[0].dtypes[0].kind == "b"


def _misfit(inner: Semiring, outer: Semiring, difference: str) -> ValueError:
    return ValueError(
        f'"{inner.name}" and the outer semiring "{outer.name}" differ in their {difference}. They '
        'must have the same mul, zero and one, as "log" and "max_plus" do, or "plus_times" and '
        '"max_times".'
    )
