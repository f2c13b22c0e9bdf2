"""`SparseContraction`: the runner of a contraction that has sparse operands.

Its steps run one at a time. Those that read no sparse operand are tiled as any others are.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np

from contract.backends.cpu.sparse.entry import why_no_kernel
from contract.backends.xla.edges import terms_held
from contract.errors import PlanError
from contract.execution.contraction import Contraction
from contract.execution.sparse_steps import Listed, SparseStep
from contract.execution.steps import Step
from contract.execution.tiles.limits import MAX_OPERATIONS, Limit, device_memory
from contract.execution.tiles.tiling import TiledContraction, operation_count
from contract.figures import humanize
from contract.ir.program import Labels
from contract.operands.adjacency import Pattern
from semiring.elements import Parts

_PLAIN_COPIES = 8
"""How many arrays of the terms that it holds the plain lowering may keep at once."""


class Action(NamedTuple):
    """All or part of the step at `position`. It reads the values `sources`, and makes one more."""

    position: int
    sources: tuple[int, ...]
    work: SparseStep | TiledContraction
    labels: Labels


@dataclass(frozen=True, eq=False)
class SparseContraction:
    """It has the methods of a `TiledContraction`. Give it its `patterns` before it runs."""

    contraction: Contraction
    listed: Mapping[int, Listed]
    """The labels of each sparse operand, by its position."""
    sizes: tuple[int, ...]
    """The contraction's sizes, and 1 for each further label of those."""
    limit: Limit
    reserved: int
    patterns: Mapping[int, Pattern] = field(default_factory=dict)

    stages = ()

    @functools.cached_property
    def actions(self) -> list[Action]:
        own, actions = self.contraction, list[Action]()
        labels, made = list(own.inputs), list(range(len(own.inputs)))

        def add(position: int, sources: Sequence[int], work: Any, result: Labels) -> int:
            actions.append(Action(position, tuple(sources), work, result))
            labels.append(result)
            return len(labels) - 1

        def add_dense(position: int, sources: Sequence[int], kept: Labels) -> int:
            inputs = tuple(labels[i] for i in sources)
            summed = tuple(k for k in dict.fromkeys(sum(inputs, ())) if k not in kept)
            step = Step(tuple(range(len(sources))), inputs, kept, summed)
            layouts = {at: own.layouts[i] for at, i in enumerate(sources) if i in own.layouts}
            alone = replace(own, inputs=inputs, output=kept, steps=(step,), layouts=layouts)
            return add(position, sources, TiledContraction(alone, self.limit), kept)

        def add_step(position: int, sources: Sequence[int], kept: Labels) -> int:
            if (at := next((i for i in sources if i in self.listed), None)) is None:
                return add_dense(position, sources, kept)
            others = [
                add_step(position, [i], labels[i]) if i in own.layouts else i
                for i in sources
                if i != at
            ]
            dense = labels[others[0]] if others else None
            step = SparseStep.of(self.listed[at], dense, at == sources[0], kept, self.sizes)
            long = tuple(label for label in step.labels if label < len(own.sizes))
            result = add(position, [at, *others], step, kept if set(long) == set(kept) else long)
            return result if set(long) == set(kept) else add_dense(position, [result], kept)

        for position, step in enumerate(own.steps):
            made.append(add_step(position, [made[i] for i in step.sources], step.kept))
        return actions

    @property
    def why_plain(self) -> str | None:
        """Why the sparse steps take the plain lowering, if they do."""
        own = self.contraction
        return why_no_kernel(own.operations(()).reducer(2, True), own.target, own.target.platform)

    def operation_count(self, action: Action) -> int:
        if isinstance(action.work, SparseStep):
            return action.work.terms * len(action.sources)
        return operation_count(action.work.contraction, 0, {})

    @functools.cached_property
    def peak_bytes(self) -> int:
        own = self.contraction

        def scratch(action: Action) -> int:
            if not isinstance(step := action.work, SparseStep):
                return step.peak_bytes
            edges, width = step.extent((step.listed.edge,)), step.extent(step.width)
            held = step.extent(step.items) * terms_held(edges, width) * _PLAIN_COPIES
            entries = held if self.why_plain or not step.is_product else 0
            if step.is_product and step.dense != (*step.items, step.listed.column, *step.width):
                entries += step.extent((*step.items, step.listed.column, *step.width))
            is_moved = action.labels != tuple(k for k in step.labels if k < len(own.sizes))
            return (entries + step.extent(step.labels) * is_moved) * own.algebra.itemsize

        kept = sum(own.extent(action.labels) for action in self.actions[:-1])
        return self.reserved + kept * own.algebra.itemsize + max(map(scratch, self.actions))

    @functools.cached_property
    def refusal(self) -> str | None:
        own, work = self.contraction, sum(map(self.operation_count, self.actions))
        if (result := own.extent(own.output) * own.algebra.itemsize) > device_memory():
            return (
                f"the result is dense and takes {humanize(result, 'B')}, and the device has "
                f"{humanize(device_memory(), 'B')}. Keep fewer labels."
            )
        if self.peak_bytes > self.limit.bytes:
            return (
                f"it needs {humanize(self.peak_bytes, 'B')} of temporaries, and max_bytes is "
                f"{humanize(int(self.limit.bytes), 'B')}. A step with a sparse operand has a dense "
                "result and is not tiled, and where two structured operands meet one is made dense."
            )
        if work > MAX_OPERATIONS:
            return f"it takes {humanize(work)} operations, of at most {humanize(MAX_OPERATIONS)}."
        return None

    def value(self, operands: Any, captured: Parts = ()) -> Parts:
        return self._forward(operands, captured, decodes=False)[0]

    def decode(self, operands: Any, captured: Parts = ()) -> tuple[Any, Any]:
        """As `sweeps.decode`."""
        if self.refusal:
            raise PlanError(self.refusal)
        own, ((value,), winners) = self.contraction, self._forward(operands, captured, decodes=True)
        known = dict(zip(own.output, jnp.indices(value.shape, np.int32, sparse=True)))
        for action, tables in zip(self.actions[::-1], winners[::-1]):
            at = () if action is self.actions[-1] else tuple(known[k] for k in action.labels)
            known |= {k: x.at[at].get(mode="clip") for k, x in tables.items()}
        has_winner = (value == value) & (value != own.algebra.zero[0])
        indices = [jnp.where(has_winner, known[label], -1) for label in own.summed]
        return value, jnp.array(indices, np.int32).reshape(len(indices), *value.shape)

    def _forward(self, operands: Any, captured: Parts, *, decodes: bool) -> tuple[Parts, list[Any]]:
        values, winners = list(operands), []
        for _, sources, work, labels in self.actions:
            inputs, tables = [values[i] for i in sources], dict[int, Any]()
            if isinstance(work, SparseStep):
                pattern, dense = self.patterns[sources[0]], sum(inputs[1:], ())
                operations = self.contraction.operations(captured)
                result, tables = work.run(operations, pattern, inputs[0], dense, decodes)
                order = sorted(work.labels, key=lambda k, own=labels: (*own, k).index(k))  # type: ignore[misc]
                axes, shape = list(map(work.labels.index, order)), self.contraction.shape(labels)
                result = tuple(x.transpose(axes).reshape(shape) for x in result)
                tables = {k: x.transpose(axes).reshape(shape) for k, x in tables.items()}
            elif decodes:
                best, indices = work.decode(inputs, captured)
                result, tables = (best,), dict(zip(work.contraction.summed, indices))
            else:
                result = work.value(inputs, captured)
            values.append(result)
            winners.append(tables)
        return values[-1], winners

    def marginals(self, *_: Any) -> NoReturn:
        raise TypeError(
            "marginals and sample take no sparse operand. In log, the gradient in its values holds "
            "each edge's posterior. Or pass a.todense(fill), with the semiring's zero as fill."
        )

    sample = converted = marginals
