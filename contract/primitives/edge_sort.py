"""The sort of a list of edges as a routine. XLA's own takes many times as long as a product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from contract.backends.cpu.runtime.batches import call_of, has_kernels
from contract.backends.cpu.runtime.launch import Call, Launch, Recipe
from contract.backends.cpu.sparse import sorting
from contract.backends.target import Target
from contract.ir.program import Buffer
from contract.ir.reducers.selection import INDEX
from contract.operands.adjacency import Adjacency, Pattern, pattern_of
from contract.primitives.routine import ItemwiseRoutine, Shapes


def sorted_pattern(rows: Any, columns: Any, shape: tuple[int, int], target: Target) -> Pattern:
    """`pattern_of` for some of the `rows` and `columns` of another pattern."""
    found = [x[0] for x in _EdgeSort(shape, target)(rows[None], columns[None])]
    return Pattern(rows, columns, Adjacency(*found[:3]), Adjacency(*found[3:]))


@dataclass(frozen=True)
class _EdgeSort(ItemwiseRoutine):
    shape: tuple[int, int]
    target: Target

    def results(self, shapes: Shapes) -> list[Buffer]:
        items, edges = shapes[0]
        return [Buffer((items, n), INDEX) for size in self.shape for n in (size + 1, edges, edges)]

    def plain(self, *arrays: Any) -> list[Any]:
        pattern = pattern_of(arrays[0], arrays[1], self.shape)
        return [*pattern.by_row, *pattern.by_column]

    def cpu_call(self, shapes: Shapes) -> Call | None:
        if not has_kernels(self.target):
            return None
        items, edges = shapes[0]
        launch = Launch("sort", (Recipe(sorting.build, ()),), items, [edges, *self.shape])
        return call_of(launch, len(shapes), self.results(shapes))
