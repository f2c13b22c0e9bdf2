"""`SparseContraction`: a `Contraction` whose steps run as `Actions`, so that tiles can cut it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.execution.contraction import Contraction
from contract.execution.sparse.actions import Action, Actions
from contract.execution.sparse.listed import Listed
from contract.execution.step_builder import Operands
from contract.operands.adjacency import Pattern, pattern_of
from semiring.elements import Parts

_SORTING_BYTES = 64
"""The bytes for each edge that sorting a block's edges takes."""


@dataclass(frozen=True, eq=False)
class SparseContraction(Contraction):
    """Its last captured value maps the edge label of each sparse operand to its `Pattern`.

    So the indices reach each block and each derivative as arguments.
    """

    listed: Mapping[int, Listed] = field(default_factory=dict)
    """The labels of each sparse operand, by its position."""
    corner: Mapping[int, Any] = field(default_factory=dict)
    """In a block, the start of each label that is cut and is an end of some edges."""

    @staticmethod
    def of(whole: Contraction, listed: Mapping[int, Listed], count: int) -> SparseContraction:
        """`count` includes the further labels of `listed`, which have size 1."""
        sizes = whole.sizes + (1,) * (count - len(whole.sizes))
        return SparseContraction(**_fields(whole, sizes=sizes), listed=listed)

    @functools.cached_property
    def dense(self) -> Contraction:
        """The same contraction on the dense forms of the sparse operands."""
        layouts = {i: layout for i, layout in self.layouts.items() if i not in self.listed}
        return Contraction(**_fields(self, layouts=layouts, has_single_terms=False))

    @functools.cached_property
    def sliding(self) -> set[int]:
        return self.dense.sliding

    @property
    def costly_cuts(self) -> set[int]:
        return {label for x in self.listed.values() for label in (*x.ends, x.edge)}

    def start(self) -> tuple[Actions, list[int]]:
        """The actions of the steps, and the value that stands for each operand and each step."""
        actions, made = self._no_actions(), list(range(len(self.inputs)))
        for step in self.steps:
            made.append(actions.multiply([made[i] for i in step.sources], step.kept))
        return actions, made

    @functools.cached_property
    def forward(self) -> tuple[Actions, list[int]]:
        return self.start()

    @functools.cached_property
    def made_dense(self) -> tuple[Actions, list[int]]:
        """The actions that give the operands of `dense`, and the value that stands for each."""
        actions, positions = self._no_actions(), range(len(self.inputs))
        return actions, [actions.made_dense(i) if i in self.listed else i for i in positions]

    def _no_actions(self) -> Actions:
        return Actions(replace(self.dense, layouts=self.layouts), self.listed)

    def actions_of(self, position: int) -> list[Action]:
        (actions, made), count = self.forward, len(self.inputs)
        first, last = made[count + position - 1 : count + position + 1]
        return actions.actions[first + 1 - count : last + 1 - count]

    def terms(self, position: int) -> int:
        return sum(action.terms for action in self.actions_of(position))

    @property
    def scratch_bytes(self) -> int:
        """The temporaries of the value."""
        actions, made = self.forward
        return actions.scratch_bytes(made[-1:])

    def sorting_bytes(self, tile: Mapping[int, int]) -> int:
        """The temporaries from which the patterns of a block are made."""
        cut = (x for x in self.listed.values() if not tile.keys().isdisjoint(x.ends))
        return _SORTING_BYTES * sum(self.sizes[x.edge] for x in cut)

    def block(
        self, operands: Sequence[Parts], starts: Mapping[int, Any], sizes: Mapping[int, int]
    ) -> tuple[Contraction, list[Parts]]:
        block, slices = super().block(operands, starts, sizes)
        assert isinstance(block, SparseContraction)
        corner = {k: starts[k] for k in self.costly_cuts & sizes.keys()}
        return replace(block, corner={**self.corner, **corner}), slices

    def excerpt(self, positions: Sequence[int]) -> tuple[Contraction, tuple[int, ...]]:
        own, sources = super().excerpt(positions)
        assert isinstance(own, SparseContraction)
        listed = {at: self.listed[i] for at, i in enumerate(sources) if i in self.listed}
        return replace(own, listed=listed), sources

    def patterns(self, captured: Parts) -> tuple[dict[int, Pattern], Parts]:
        """The patterns of this block, in which other edges are padding, and the captured values."""
        *own, whole = captured

        def of_block(pattern: Pattern, listed: Listed) -> Pattern:
            if self.corner.keys().isdisjoint(listed.ends):
                return pattern
            starts = (jnp.asarray(self.corner.get(k, 0)).astype(np.int32) for k in listed.ends)
            rows, columns = (x - start for x, start in zip(pattern[:2], starts))
            return pattern_of(rows, columns, (self.sizes[listed.row], self.sizes[listed.column]))

        return {i: of_block(whole[x.edge], x) for i, x in self.listed.items()}, tuple(own)

    def run(
        self, actions: Actions, results: Sequence[int], operands: Operands, captured: Parts
    ) -> list[Parts]:
        patterns, own = self.patterns(captured)
        values = actions.run(
            results, self.unpacked(operands), lambda x, xs: x.run(xs, patterns, own)
        )
        return [values[i] for i in results]

    def value(self, operands: Operands, captured: Parts = ()) -> Parts:
        actions, made = self.forward
        return self.run(actions, made[-1:], operands, captured)[0]


def _fields(contraction: Contraction, **changes: Any) -> dict[str, Any]:
    return {x.name: getattr(contraction, x.name) for x in dataclasses.fields(Contraction)} | changes
