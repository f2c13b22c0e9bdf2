"""Structured operands, taken apart into the arrays that they store and their structures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from contract.api.intake import are_numpy
from contract.ir.layout import Structure
from contract.operands.adjacency import Pattern
from contract.operands.base import Structured
from contract.operands.sparse import Sparse, as_sparse, is_sparse, sparse
from contract.planning.schedule import Structures
from semiring.definition import Semiring


@dataclass(frozen=True)
class Placeholder:
    """A structured operand from which a pickled plan is made again."""

    stored: Any
    structure: Structure


def with_sparse(operands: Sequence[Any], ring: Semiring | None) -> list[Any]:
    """The operands, with a `Sparse` for each matrix of scipy or of JAX."""
    found = list(operands)
    if are_numpy(operands):
        return found
    for position in (i for i, x in enumerate(operands) if is_sparse(x)):
        # `sparse` refuses blocks that are padded with 0, which do no harm where that is zero.
        is_harmless = (
            ring and type(ring.zero) in (int, float, bool) and not (ring.zero or ring.lift)
        )
        found[position] = (as_sparse if is_harmless else sparse)(operands[position])
    return found


def patterns_of(operands: Sequence[Any]) -> dict[int, Pattern]:
    return {i: x.pattern for i, x in enumerate(operands) if isinstance(x, Sparse)}


def taken_apart(operands: Sequence[Any], ring: Semiring | None) -> tuple[list[Any], Structures]:
    """What each operand stores, and the structures. With no ring, any tuple is one of parts."""
    arrays, structures = list(operands), []
    for position, x in enumerate(() if are_numpy(operands) else operands):
        if isinstance(x, Structured | Placeholder):
            arrays[position] = x.stored
            structures.append((position, x.structure))
        elif isinstance(x, tuple) and any(isinstance(part, Structured) for part in x):
            if any(isinstance(part, Sparse) for part in x):
                raise TypeError(
                    f"operand {position} is a tuple of sparse matrices. Pass one, whose values "
                    "are a tuple."
                )
            distinct = {part.structure if isinstance(part, Structured) else None for part in x}
            if len(distinct) > 1:
                raise ValueError(f"the parts of operand {position} must have one structure.")
            arrays[position] = tuple(part.stored for part in x)
            structures.append((position, x[0].structure))
        else:
            continue
        if isinstance(arrays[position], tuple) and ring and not ring.parts:
            raise TypeError(
                f"operand {position} stores a tuple of arrays, but the elements of semiring "
                f'"{ring.name}" are not tuples. For one array, pass a list.'
            )
    return arrays, tuple(structures)
