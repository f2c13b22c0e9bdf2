"""`TiledContraction`: a contraction under a memory limit, which chooses a tile for each job."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from contract.errors import PlanError
from contract.execution.contraction import Contraction
from contract.execution.step_builder import Operands
from contract.execution.sweeps.marginals import Targets
from contract.execution.tiles import footprint, loops, nesting, refusals, stages
from contract.execution.tiles.blocking.value import Blocked, blocked_for
from contract.execution.tiles.choice import Choice, choose
from contract.execution.tiles.limits import MAX_OPERATIONS, Limit, Tile, blocks, device_memory
from contract.execution.tiles.stages import Stage
from semiring.algebra import Algebra
from semiring.elements import Parts


class TiledContraction:
    """Runs a contraction's jobs under `limit`, in `tile` or in smaller blocks where need be.

    `reserved` bytes of the limit are taken already. Each job holds different things, and so has
    tiles of its own. The value runs whatever it costs: ask for its `refusal` first. The other
    jobs raise a `PlanError` while they are traced.
    """

    def __init__(
        self, contraction: Contraction, limit: Limit, tile: Tile | None = None, reserved: int = 0
    ) -> None:
        self.contraction, self.limit, self._given = contraction, limit, tile or {}
        self._reserved = reserved
        self._room = max(limit.bytes - reserved, 0)

    def converted(self, algebra: Algebra) -> TiledContraction:
        """The same steps in `algebra`, with room reserved for converted copies of the operands."""
        own = replace(self.contraction, algebra=algebra, outer=None)
        return TiledContraction(
            own, self.limit, self._given, self._reserved + footprint.of_operands(own)
        )

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return self._blocked.stages if self._blocked else self._in_stages

    @functools.cached_property
    def _blocked(self) -> Blocked | None:
        return None if self._given else blocked_for(self.contraction, self._room)

    @functools.cached_property
    def _in_stages(self) -> list[Stage]:
        return stages.in_stages(self.contraction, self._room, self._given)

    @functools.cached_property
    def step_tiles(self) -> list[Tile]:
        """The tile under which each step of the value runs."""
        pairs = (zip(x.positions, nesting.step_tiles(x.group, x.tile)) for x in self.stages)
        tiles = dict(itertools.chain(*pairs))
        return [tiles.get(i, {}) for i in range(len(self.contraction.steps))]

    @property
    def peak_bytes(self) -> int:
        return self._reserved + max(stage.bytes for stage in self.stages)

    @functools.cached_property
    def refusal(self) -> str | None:
        """The reason why `einsum` refuses to compute the value, or None."""
        return self._outright_refusal or self._refusal("it", self.peak_bytes, self.step_tiles)

    @property
    def is_within_reach(self) -> bool:
        """True if the value fits on the device and would be done some day, though it is refused."""
        own, most = self.contraction, refusals.REACH * MAX_OPERATIONS
        if self._operations(self._everywhere({})) > most:
            return False
        nbytes = footprint.of_arrays(own, own.output) + self.peak_bytes
        return nbytes <= device_memory() and self._operations(self.step_tiles) <= most

    def value(self, operands: Operands, captured: Parts = ()) -> Parts:
        """As `Contraction.value`."""
        contraction = self.contraction

        def forward(operands: Operands, captured: Parts) -> Parts:
            if self._blocked:
                return self._blocked.value(operands, captured, self._without_blocking)
            return stages.run_stages(contraction, self.stages, operands, captured)

        is_as_given = [stage.tile for stage in self.stages] == [self._given]
        if (
            is_as_given
            and self._needs(footprint.of_gradient)(contraction, self._given) <= self._room
        ):
            return loops.value_in_blocks(contraction, self._given, operands, captured)

        def in_smaller_tiles(primals: Any, tangents: Any) -> Any:
            # A user who calls a refused plan wants its derivative to run too.
            choice = self._gradient_choice
            tile = choice.tile if self.refusal else self._checked("its derivative", choice)
            return jax.jvp(
                functools.partial(loops.value_in_blocks, contraction, tile), primals, tangents
            )

        switching = jax.custom_jvp(forward)
        switching.defjvp(in_smaller_tiles)
        return switching(operands, captured)

    def _without_blocking(self, operands: Operands, captured: Parts) -> Parts:
        """The value in XLA's loops, which need more memory than a blocking."""
        needed = self._reserved + max(stage.bytes for stage in self._in_stages)
        if needed > self.limit.bytes:
            job = "without kernels it"
            raise PlanError(refusals.of_memory(self.contraction, job, needed, self.limit))
        return stages.run_stages(self.contraction, self._in_stages, operands, captured)

    def decode(self, operands: Operands, captured: Parts = ()) -> tuple[jax.Array, jax.Array]:
        """As `sweeps.decode`. It shares the gradient's tile if it can, and so its winner."""
        self._check_outright()
        choice = self._gradient_choice if self.contraction.last_algebra.selects else None
        if not choice or self._refusal(
            "", choice.bytes + self._reserved, self._everywhere(choice.tile)
        ):
            choice = self._choose(footprint.of_decode)
        return loops.decode_in_blocks(
            self.contraction, self._checked("decode", choice), operands, captured
        )

    def marginals(
        self, operands: Operands, captured: Parts = (), of: Targets = None
    ) -> list[Parts]:
        self._check_outright()
        choice = self._choose(functools.partial(footprint.of_marginals, of=of))
        tile = self._checked("marginals", choice)
        return loops.marginals_in_blocks(self.contraction, tile, operands, captured, of)

    def sample(
        self, operands: Operands, captured: Parts, key: Any, shape: tuple[int, ...]
    ) -> tuple[Parts, jax.Array]:
        self._check_outright()
        choice = self._choose(functools.partial(footprint.of_sample, draws=math.prod(shape)))
        tile, spare = self._checked("sample", choice), self._room - choice.bytes
        return loops.sample_in_blocks(self.contraction, tile, operands, captured, key, shape, spare)

    @functools.cached_property
    def _gradient_choice(self) -> Choice:
        if self.contraction.last_algebra.selects:
            return self._choose(footprint.of_gradient, footprint.of_decode)
        return self._choose(footprint.of_gradient)

    def _needs(self, *jobs: Callable[..., int]) -> Callable[[Contraction, Tile], int]:
        unpacking = footprint.of_unpacking(self.contraction)
        return lambda own, tile: max(job(own, tile) for job in jobs) + unpacking * bool(tile)

    def _choose(self, *jobs: Callable[..., int]) -> Choice:
        return choose(self.contraction, self._needs(*jobs), self._room, self._given)

    def _check_outright(self) -> None:
        if self._outright_refusal:
            raise PlanError(self._outright_refusal)

    def _everywhere(self, tile: Tile) -> list[Tile]:
        return nesting.step_tiles(self.contraction, tile)

    def _checked(self, job: str, choice: Choice) -> Tile:
        needed, tiles = choice.bytes + self._reserved, self._everywhere(choice.tile)
        if refusal := self._refusal(job, needed, tiles):
            raise PlanError(refusal)
        return choice.tile

    @functools.cached_property
    def _outright_refusal(self) -> str | None:
        """A reason to refuse that no choice of tile would remove, or None."""
        own = self.contraction
        if (result := footprint.of_arrays(own, own.output)) > device_memory():
            return refusals.of_result(result)
        if (least := self._operations(self._everywhere({}))) > MAX_OPERATIONS:
            return refusals.of_work(own, least, MAX_OPERATIONS)
        return None

    def _refusal(self, job: str, needed: int, tiles: list[Tile]) -> str | None:
        own = self.contraction
        if needed > self.limit.bytes:
            return refusals.of_memory(own, job, needed, self.limit)
        if (total := self._operations(tiles)) > MAX_OPERATIONS:
            is_as_given = all(tile.items() <= self._given.items() for tile in tiles)
            limit = None if is_as_given else self.limit
            return refusals.of_work_in_tiles(own, job, total, MAX_OPERATIONS, limit)
        return None

    def _operations(self, tiles: list[Tile]) -> int:
        return sum(operation_count(self.contraction, *pair) for pair in enumerate(tiles))


def operation_count(contraction: Contraction, position: int, tile: Tile) -> int:
    """How often a step applies `add` and `mul`, in all the blocks that repeat it."""
    step = contraction.steps[position]
    once = len(step.sources) * contraction.terms(position) - contraction.result_entries[position]
    if not tile:
        return once
    lacking = {k: n for k, n in tile.items() if k not in step.kept and k not in step.summed}
    return once * blocks(contraction.sizes, lacking)
