"""Chooses the tile of results that the dense micro-kernel keeps in registers: BLIS's MR by NR."""

from __future__ import annotations

import functools
from typing import NamedTuple

from contract.backends.llvm.roles import Role, hoisted
from contract.backends.target import VectorUnit
from contract.ir.tracing import TracedReducer, weight
from semiring.expression import walk

_LIGHT, _HEAVY = 4, 6
"""In instructions, a term that needs one spare register, and one that hides its own loads."""
_MOST_ROWS = 8
"""Eight independent states already hide a term's latency."""


class RegisterTile(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    unroll: int
    adds_by_fma: bool
    work: int
    """About how many instructions a vector of terms takes, apart from the hoisted ones."""
    hoisted_work: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.vectors * self.lanes


@functools.lru_cache(maxsize=512)
def tile_for(reducer: TracedReducer, roles: tuple[Role, ...], unit: VectorUnit) -> RegisterTile:
    """As many states as the registers hold, or a few if a term's own work hides the loads."""
    sides = hoisted(reducer, roles)
    frontier = {node for nodes in sides.values() for node in nodes}
    inner = [node for node in walk(reducer.absorb, frontier.__contains__) if node not in frontier]
    widest = max(node.dtype.itemsize for node in (*inner, *frontier, *reducer.identity))
    work, lanes = weight(inner), unit.vector_bytes // widest
    outer = weight(walk(tuple(frontier)))
    if work > _HEAVY:
        height = max(1, min(4, unit.registers // len(reducer.identity)))  # Long states would spill.
        return RegisterTile(height, 1, lanes, 1, False, work, outer)
    adds_floats = any(node.op == "add" and node.dtype.kind == "f" for node in inner)
    by_fma = unit.adds_by_fma and adds_floats and not reducer.sums_products
    held = len(reducer.identity) + len(sides[Role.OWN])
    spare = unit.registers - len(sides[Role.LEFT]) - (1 if work <= _LIGHT else 2) - by_fma

    def rows(vectors: int) -> int:
        return max(
            1, min(_MOST_ROWS, (spare - vectors * len(sides[Role.RIGHT])) // (vectors * held))
        )

    vectors = max(
        (v for v in (1, 2, 4) if v <= unit.widest_tile), key=lambda v: (rows(v) * v, -rows(v) - v)
    )
    # Two sums of products, as in an expectation, run a quarter faster four terms at a time.
    is_joint = reducer.sums_products and len(reducer.identity) > 1
    unroll = 2 if work <= _LIGHT else 4 if is_joint else 1
    return RegisterTile(rows(vectors), vectors, lanes, unroll, by_fma, work, outer)
