"""A network's value on CPU as one call, in nested loops that fit a limit or stay in cache."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from contract.backends.choice import why_plain
from contract.backends.cpu import call
from contract.backends.cpu.host import THREADS
from contract.backends.cpu.loops import over_items
from contract.backends.cpu.runtime.launch import Call
from contract.backends.pausing import collector_paused
from contract.execution.contraction import Contraction
from contract.execution.sparse.contraction import SparseContraction
from contract.execution.step_builder import Operands, Packed
from contract.execution.tiles import footprint
from contract.execution.tiles.blocking.search import Blocking, Found, Search, step_tiles
from contract.execution.tiles.blocking.writer import write
from contract.execution.tiles.stages import Stage
from contract.ir.program import Buffer, Program
from contract.primitives.routine import ItemwiseRoutine, Shapes
from semiring.elements import Parts

_CACHE_BYTES = 8 << 20
"""Bytes that a CPU keeps in cache. Temporaries far larger are paged in afresh by every call."""
_NEAR_CACHE_BYTES = 2 << 20
"""Bytes that two cores keep in caches of their own."""
_CACHE_PREMIUM = 1.25
"""The factor of extra work that is accepted to keep the temporaries in cache."""
_HOPELESS_BYTES = 1 << 50
"""No blocking is sought for a network that needs more than this whole."""
_ATTEMPTS, _LEAST_SHRINKING = 8, 0.95
"""If a program turns out too large, the search runs again in at most this share of the room."""


def suits(contraction: Contraction) -> bool:
    """True for a network of small dense operands that runs on the CPU's kernels."""
    if isinstance(contraction, SparseContraction) or contraction.outer or contraction.uses_dot:
        return False
    if not contraction.is_packable or contraction.mapper or contraction.target.platform != "cpu":
        return False
    if footprint.of_value(contraction, {}) > _HOPELESS_BYTES:
        return False
    return not why_plain(contraction.packed_program, contraction.target)


@collector_paused()
def blocked_for(contraction: Contraction, limit: float) -> Blocked | None:
    """The blocking to run, or None if the network needs none, or none is found."""
    whole = footprint.of_value(contraction, {})
    if whole <= min(limit, 2 * _CACHE_BYTES) or not suits(contraction):
        return None
    search = Search(contraction)
    if whole > 2 * _CACHE_BYTES:
        for room in _NEAR_CACHE_BYTES, _CACHE_BYTES:
            find = functools.partial(search.within, _CACHE_PREMIUM)
            if room < limit and (
                found := _fitted(contraction, find, room, min(limit, _CACHE_BYTES))
            ):
                return found
    return _fitted(contraction, search.best, limit, limit) if whole > limit else None


def _fitted(
    contraction: Contraction, find: Callable[[float], list[Found]], room: float, limit: float
) -> Blocked | None:
    """The search knows nothing of gaps in the arena, nor of what a step's own stages hold."""
    for _ in range(_ATTEMPTS):
        needs = []
        for _, blocking in find(room):
            # Rounding depends on the blocking, so on every host that is chosen for two threads.
            needs.append((blocked := Blocked(contraction, blocking, 2)).bytes)
            if needs[-1] <= limit:
                return _with_more_threads(blocked, limit)
        if not needs:
            break
        room *= min(_LEAST_SHRINKING, limit / needs[0])
    return None


def _with_more_threads(blocked: Blocked, limit: float) -> Blocked:
    threads = THREADS
    while threads > blocked.threads:
        if (wider := replace(blocked, threads=threads)).bytes <= limit:
            return wider
        threads //= 2
    return blocked


@dataclass(frozen=True, eq=False)
class Blocked:
    contraction: Contraction
    blocking: Blocking
    threads: int

    def program(self, *, is_packed: bool) -> Program:
        return self._packed_program if is_packed else self._write(is_packed=False)

    @functools.cached_property
    def _packed_program(self) -> Program:
        return self._write(is_packed=True)

    def _write(self, *, is_packed: bool) -> Program:
        return write(self.contraction, self.blocking, self.threads, is_packed=is_packed)

    @functools.cached_property
    def bytes(self) -> int:
        return call.scratch_bytes(self._packed_program)

    @property
    def stages(self) -> list[Stage]:
        """The steps in groups that have one tile, as a plan reports them."""
        groups = defaultdict(list)
        for position, tile in sorted(step_tiles(self.blocking, {})):
            groups[tuple(sorted(tile.items()))].append(position)
        return [
            Stage((), tuple(positions), sources, group, dict(tile), self.bytes)
            for tile, positions in groups.items()
            for group, sources in [self.contraction.excerpt(positions)]
        ]

    def value(
        self, operands: Operands, captured: Parts, elsewhere: Callable[[Operands, Parts], Parts]
    ) -> Parts:
        """`elsewhere` gives the same value where there are no kernels, as in an export."""
        is_packed = isinstance(operands, Packed)
        arrays = operands.flat if isinstance(operands, Packed) else itertools.chain(*operands)
        arguments = (*arrays, *captured, *self.contraction.algebra.zero)
        results = _Value(self, is_packed, elsewhere)(*(x[None] for x in arguments))
        return tuple(x[0] for x in results)


@dataclass(frozen=True, eq=False)
class _Value(ItemwiseRoutine):
    blocked: Blocked
    is_packed: bool
    elsewhere: Callable[[Operands, Parts], Parts]

    shares_under_vmap = True

    def results(self, shapes: Shapes) -> list[Buffer]:
        own = self.blocked.contraction
        shape = max(x[0] for x in shapes), *own.shape(own.output)
        return [Buffer(shape, dtype) for dtype in own.algebra.dtypes]

    def plain(self, *arrays: jax.Array) -> Sequence[Any]:
        own = self.blocked.contraction
        parts = len(own.algebra.dtypes)
        end = parts * (1 if self.is_packed else len(own.inputs))
        each = [arrays[at : at + parts] for at in range(0, end, parts)]
        return self.elsewhere(Packed(each[0]) if self.is_packed else each, arrays[end:-parts])

    def cpu_call(self, shapes: Shapes) -> Call:
        program = self.blocked.program(is_packed=self.is_packed)
        batch = over_items(program, [shape[0] for shape in shapes])
        return call.for_program(batch, self.blocked.contraction.target)
