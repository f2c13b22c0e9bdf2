"""A fold over the edges of a sparse matrix as a routine, whose derivatives are such folds too."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from contract.backends.cpu.runtime.launch import Call
from contract.backends.cpu.sparse.entry import edge_fold_call
from contract.backends.target import Target
from contract.backends.xla.edges import run_plain
from contract.ir.edge_fold import EdgeFold, Side
from contract.ir.program import Buffer
from contract.ir.reducers.log_tangents import Exponential, normalised
from contract.ir.reducers.logsum import LogSum
from contract.ir.reducers.selection import INDEX, Selection, Winning
from contract.ir.reducers.tangents import JointSum, TangentSum
from contract.operands.adjacency import Adjacency, Pattern
from contract.primitives.routine import ItemwiseRoutine, LinearRoutine, Pieces, Shapes, count_items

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
        fold = self._by_rows[0]
        shape = shapes[1][1:] if fold.output is Side.EDGE else (fold.shape[0], fold.width)
        return [Buffer((count_items(shapes), *shape), dtype) for dtype in fold.reducer.results]

    @property
    def _by_rows(self) -> tuple[EdgeFold, range]:
        """The fold with no output of the columns, and where its rows' adjacency then is."""
        if self.fold.output is Side.COLUMN:
            return self.fold.transposed, range(_INDICES // 2, _INDICES)
        return self.fold, range(_INDICES // 2)

    def plain(self, *arrays: Any) -> list[Any]:
        fold, groups = self._by_rows
        return run_plain(fold, Adjacency(*(arrays[i] for i in groups)), arrays[_INDICES:])

    def cpu_call(self, shapes: Shapes) -> Call | None:
        fold, groups = self._by_rows
        used = [*groups, *range(_INDICES, len(shapes))]
        return edge_fold_call(fold, shapes, used, self.results(shapes), self.target)

    def pieces(self, shapes: Shapes, devices: int) -> Pieces:
        """A matrix that the whole batch shares has that batch among the columns that it meets."""
        if (by_items := super().pieces(shapes, devices)).number > 1:
            return by_items
        fold, number = self.fold, math.gcd(self.fold.width, devices)
        *inputs, output = (None if side is Side.EDGE else 2 for side in (*fold.inputs, fold.output))
        piece = replace(self, fold=fold._replace(width=fold.width // number))
        arguments = [None] * (len(shapes) - len(inputs)) + inputs
        return Pieces(number, piece, arguments, [output] * len(fold.reducer.results))

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        reducer, inputs = self.fold.reducer, self.fold.inputs
        count = len(reducer.results)
        if isinstance(reducer, Selection):
            results = _, winners = self._with(replace(reducer, indexed=True), inputs)(*primals)
            # A winner is known by its place among the rows' edges, which this gives for each edge.
            places = jax.vmap(_inverse)(primals[2])
            own = self._with(Winning(reducer, False), (*inputs, Side.EDGE, Side.ROW))
            slope = own._tangent([*primals, places, winners], tangents)
        elif isinstance(reducer, LogSum):
            results = value, peak, inverse = self._with(replace(reducer, detailed=True), inputs)(
                *primals
            )
            own = self._with(Exponential(reducer), (*inputs, Side.ROW))
            slope = normalised(value, inverse, own._tangent([*primals, peak], tangents))
        elif isinstance(reducer, JointSum) and reducer.has_jvp and count == 1:
            results, slope = self(*primals), self._tangent(primals, tangents)
        else:
            moving = {i: x for i, x in enumerate(tangents) if x is not None}

            def plainly(values: dict[int, Any]) -> list[Any]:
                return self.plain_batch(*(values.get(i, x) for i, x in enumerate(primals)))

            return jax.jvp(plainly, ({i: primals[i] for i in moving},), (moving,))
        return results[:count], [slope, *[None] * (count - 1)]

    def _with(self, reducer: Any, inputs: tuple[Side, ...]) -> _OverEdges:
        return replace(self, fold=self.fold._replace(reducer=reducer, inputs=inputs))

    def _tangent(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The tangent of an ordinary sum, by one fold for each input that moves."""
        fold, items, terms = self.fold, max(map(len, primals)), []
        assert isinstance(fold.reducer, JointSum)
        for i, x in enumerate(tangents[_INDICES:]):
            if x is not None:
                own = self._with(TangentSum(fold.reducer, (i,)), (*fold.inputs, fold.inputs[i]))
                terms += own(*primals, jnp.repeat(x, items // len(x), 0))
        return functools.reduce(jnp.add, terms)

    @property
    def linear(self) -> int:
        return 1

    @property
    def transposed(self) -> _OverEdges:
        reducer, (*fixed, last), output, *_ = self.fold
        if not isinstance(reducer, TangentSum):
            raise TypeError(f"a sparse product in {reducer.name} has no transpose. Use jax.vjp.")
        own = self._with(
            replace(reducer, is_transposed=not reducer.is_transposed), (*fixed, output)
        )
        return replace(own, fold=own.fold._replace(output=last))


def _inverse(order: Any) -> Any:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=INDEX), mode="drop")
