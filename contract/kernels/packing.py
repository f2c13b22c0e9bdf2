"""Panels: what a term needs from one side alone, computed once for the micro-kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from contract.kernels.arithmetic import Known, reads
from contract.kernels.blocks import Block, Role
from contract.kernels.builder import BOOL, Value
from contract.kernels.memory import Lanes, Pointer
from contract.kernels.runtime import DECLINED
from contract.reducers.base import Traced
from semiring.expression import Expression, Node, walk


@functools.lru_cache(maxsize=512)
def hoisted(reducer: Traced, roles: tuple[Role, ...]) -> dict[Role, Expression]:
    """For each role, the largest parts of a term that depend on inputs of that role alone."""
    sources: dict[Node, set[Role | None]] = {}
    for node in walk(reducer.absorb):
        sources[node] = set().union(*(sources[arg] for arg in node.args))
        if node.op == "input":
            index = node.params["index"]
            sources[node] = {roles[index] if index < len(roles) else None}

    def is_one_sided(node: Node) -> bool:
        return len(sources[node]) == 1 and None not in sources[node]

    frontier = walk(reducer.absorb, is_one_sided)
    return {role: tuple(n for n in frontier if sources[n] == {role}) for role in Role}


def packed_dtype(node: Node, reducer: Traced) -> np.dtype:
    """A flag is packed as a mask as wide as the state, which a vector blend takes as it is."""
    if node.dtype != BOOL:
        return node.dtype
    return np.dtype(f"int{8 * reducer.identity[0].dtype.itemsize}")


class Panels:
    """Packs one side of a block. A panel holds an entry at `term * width + position`."""

    def __init__(self, block: Block, role: Role, width: int, buffers: Sequence[Pointer]) -> None:
        self._block, self._role, self._width, self._buffers = block, role, width, buffers
        self._nodes = hoisted(block.reducer, tuple(block.roles))[role]

    def pack(
        self,
        starts: list[Pointer],
        first: Value,
        lanes: int,
        skip: Value,
        terms: Value,
        to: Value | int,
    ) -> Value:
        """Pack `lanes` rows or columns from `first` on, and terms from `skip` on.

        Says whether a gate lets any term in. Leaves the kernel if the reducer declines an entry.
        """
        block, reducer, function = self._block, self._block.reducer, self._block.function
        views = block.having(self._role)
        declines = tuple(n for n in reducer.declines if reads(reducer, (n,))[0] in views)
        gate = [reducer.gate] if reducer.gate in views else []
        tables = block.row_at if self._role is Role.LEFT else block.column_at
        needed = sorted({*reads(reducer, self._nodes + declines), *gate})
        pattern = {i: Lanes.at(tables[i] + first, lanes) for i in needed}
        declined = function.variable(function.constant(False, BOOL, lanes))
        alive = function.variable(function.constant(not gate, BOOL, lanes))
        with function.loop(0, terms) as k:
            inputs = {
                i: pattern[i].load([starts[i] + block.term_at[i][skip + k]])[0] for i in needed
            }
            known = block.arithmetic.given(inputs)
            values = block.arithmetic.evaluate(self._nodes, known, lanes)
            for buffer, value in zip(self._buffers, values):
                (buffer + (k * self._width + to)).store(value.cast("sext", buffer.dtype))
            for flag in block.arithmetic.evaluate(declines, known, lanes):
                declined.set(declined.get() | flag)
            for i in gate:
                alive.set(alive.get() | inputs[i])
        with function.when(declined.get().any()):
            block.heap.leave(DECLINED)
        return alive.get().any()

    def read(self, at: Value, lanes: int, spread: int) -> Known:
        """The hoisted values at an offset: `lanes` of them, widened to `spread` lanes."""
        values = [(buffer + at).load(lanes).splat(spread) for buffer in self._buffers]
        return {n: x < 0 if n.dtype == BOOL else x for n, x in zip(self._nodes, values)}
