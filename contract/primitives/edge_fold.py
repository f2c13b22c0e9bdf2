"""A fold over the edges of a sparse matrix as a routine, whose derivatives are such folds too."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.backends.cpu.runtime.launch import Call
from contract.backends.cpu.sparse.entry import edge_fold_call
from contract.backends.target import Target
from contract.backends.xla.edges import run_plain
from contract.ir.edge_fold import EdgeFold, Side
from contract.ir.program import Buffer
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.edges import CorrectedLogSum, WinningEdge
from contract.ir.reducers.log_tangents import Exponential
from contract.ir.reducers.logsum import LogSum
from contract.ir.reducers.selection import INDEX, Selection, Winning
from contract.ir.reducers.tangents import JointSum, TangentSum
from contract.operands.adjacency import Adjacency, Pattern
from contract.primitives.routine import (
    ItemwiseRoutine,
    LinearRoutine,
    Portions,
    Shapes,
    count_items,
)

_INDICES = 2 * len(Adjacency._fields)


def run_edge_fold(fold: EdgeFold, pattern: Pattern, arrays: Sequence[Any], target: Target) -> Any:
    """The results of a fold. There is at least one edge, and no size is 0."""
    indices = (x[None] for x in (*pattern.by_row, *pattern.by_column))
    return _OverEdges(fold, target)(*indices, *arrays)


@dataclass(frozen=True)
class _OverEdges(ItemwiseRoutine, LinearRoutine):
    """The arguments are the adjacency of the rows, that of the columns, and the inputs."""

    fold: EdgeFold
    target: Target

    shares_under_vmap = True
    skips_zeros = True
    loops_over_batch = True

    def results(self, shapes: Shapes) -> list[Buffer]:
        fold, items = self._by_rows[0], count_items(shapes)
        own = {Side.EDGE: shapes[1][1:], Side.ROW: (fold.shape[0], fold.width)}
        pairs = zip(fold.outputs, fold.reducer.results)
        return [Buffer((items, *own[side]), dtype) for side, dtype in pairs]

    @property
    def _by_rows(self) -> tuple[EdgeFold, range]:
        """The fold with no output of the columns, and where its rows' adjacency then is."""
        if Side.COLUMN in self.fold.outputs:
            return self.fold.transposed, range(_INDICES // 2, _INDICES)
        return self.fold, range(_INDICES // 2)

    def plain(self, *arrays: Any) -> list[Any]:
        fold, groups = self._by_rows
        return run_plain(fold, Adjacency(*(arrays[i] for i in groups)), arrays[_INDICES:])

    def cpu_call(self, shapes: Shapes) -> Call | None:
        fold, groups = self._by_rows
        used = [*groups, *range(_INDICES, len(shapes))]
        return edge_fold_call(fold, shapes, used, self.results(shapes), self.target)

    def portions(self, shapes: Shapes, devices: int) -> Portions:
        """A matrix that the whole batch shares has that batch among the columns that it meets."""
        if (by_items := super().portions(shapes, devices)).number > 1:
            return by_items
        fold, number = self.fold, math.gcd(self.fold.width, devices)
        if Side.EDGE in fold.outputs and not isinstance(fold.reducer, JointSum):
            return by_items  # The portions of a result that is not cut are added as plain numbers.
        inputs, outputs = (
            [2 if side in (Side.ROW, Side.COLUMN) else None for side in sides]
            for sides in (fold.inputs, fold.outputs)
        )
        portion = replace(self, fold=fold._replace(width=fold.width // number))
        return Portions(number, portion, [None] * _INDICES + inputs, outputs)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        reducer, inputs, (side, *_), *_ = self.fold
        count = len(reducer.results)
        step = reducer.base if isinstance(reducer, WinningEdge | CorrectedLogSum) else reducer
        if isinstance(step, Selection) and step.has_jvp and side is not Side.EDGE:
            detailed = WinningEdge(replace(step, indexed=True))
            results = _, winners = self._with(detailed, inputs, side)(*primals)
            own = self._with(Winning(step, False), (*inputs, Side.INDEX, side), side)
            slopes = own._tangents([*primals, np.zeros(1, INDEX), winners], tangents)
        elif isinstance(step, LogSum):
            results = value, correction = self._with(CorrectedLogSum(step), inputs, side)(*primals)
            own = self._with(Exponential(step), (*inputs, side), side)
            slopes = [correction * own._tangents([*primals, value], tangents)[0]]
        elif isinstance(reducer, JointSum) and reducer.has_jvp:
            return self(*primals), self._tangents(primals, tangents)
        else:
            moving = {i: x for i, x in enumerate(tangents) if x is not None}

            def plainly(values: dict[int, Any]) -> list[Any]:
                return self.plain_batch(*(values.get(i, x) for i, x in enumerate(primals)))

            return jax.jvp(plainly, ({i: primals[i] for i in moving},), (moving,))
        return results[:count], [*slopes, None][:count]

    def _with(self, reducer: Reducer, inputs: Sequence[Side], side: Side) -> _OverEdges:
        fold = EdgeFold.onto(side, reducer, inputs, self.fold.shape, self.fold.width)
        return replace(self, fold=fold)

    def _tangents(self, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """The tangents of ordinary sums.

        Inputs of the edges and of the columns move in one fold, whose transpose then gives both
        their cotangents in one pass. Inputs of the rows move in another.
        """
        (reducer, inputs, outputs, shape, width), items = self.fold, max(map(len, primals))
        assert isinstance(reducer, JointSum)
        groups: dict[bool, list[tuple[int, Side, Any]]] = {}
        for i, (side, x) in enumerate(zip(inputs, tangents[_INDICES:])):
            if x is not None:
                x = jnp.repeat(x, items // len(x), 0)
                if side is Side.ITEM:
                    side, x = Side.ROW, jnp.broadcast_to(x[:, None, None], (items, shape[0], width))
                groups.setdefault(side is Side.ROW, []).append((i, side, x))

        def term(result: int, group: list[tuple[int, Side, Any]]) -> Any:
            moving, sides, linear = zip(*group)
            slope = TangentSum(reducer, moving, (result,))
            return self._with(slope, (*inputs, *sides), outputs[result])(*primals, *linear)[0]

        return [
            functools.reduce(jnp.add, (term(result, group) for group in groups.values()))
            for result in range(len(outputs))
        ]

    @property
    def linear(self) -> int:
        reducer = self.fold.reducer
        if not isinstance(reducer, TangentSum):
            raise TypeError(f"a sparse product in {reducer.name} has no transpose. Use jax.vjp.")
        return reducer.linear_inputs

    @property
    def transposed(self) -> _OverEdges:
        (reducer, inputs, outputs, shape, width), count = self.fold, self.linear
        assert isinstance(reducer, TangentSum)
        turned = replace(reducer, is_transposed=not reducer.is_transposed)
        fold = EdgeFold(turned, (*inputs[:-count], *outputs), inputs[-count:], shape, width)
        return replace(self, fold=fold)
