"""The labels of a sparse operand, and the entries of other arrays that each of its edges meets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from contract.ir.program import Labels
from contract.ir.reducers.masked import moving_if
from contract.operands.adjacency import Pattern
from semiring.elements import Parts


class Listed(NamedTuple):
    """The labels of a sparse operand. Each axis of size 1 has a label of its own."""

    batch: Labels
    row: int
    column: int
    edge: int

    @property
    def ends(self) -> tuple[int, int]:
        return self.row, self.column

    @property
    def stored(self) -> Labels:
        return *self.batch, self.edge

    @property
    def has_diagonal(self) -> bool:
        return len({*self.batch, *self.ends}) < len(self.batch) + 2

    @property
    def transposed(self) -> Listed:
        return self._replace(row=self.column, column=self.row)


def grouped(x: Any, labels: Labels, groups: Sequence[Labels], sizes: Sequence[int]) -> Any:
    """`x` with an axis for each group of labels, broadcast along those that it lacks."""
    order = [label for group in groups for label in group]
    x = x.transpose([labels.index(label) for label in order if label in labels])
    x = x.reshape([sizes[label] if label in labels else 1 for label in order])
    x = jnp.broadcast_to(x, [sizes[label] for label in order])
    return x.reshape([math.prod(sizes[label] for label in group) for group in groups])


class EdgeByEdge(NamedTuple):
    """Arrays with the axes `items` and then the edge. No item is an end of the edges."""

    listed: Listed
    items: Labels
    sizes: tuple[int, ...]
    pattern: Pattern

    @property
    def labels(self) -> Labels:
        return *self.items, self.listed.edge

    @property
    def is_edge(self) -> Any:
        """False for padding, and off a diagonal that the subscripts take."""
        (row, column), (rows, columns, *_) = self.listed.ends, self.pattern
        is_edge = rows < self.sizes[row]
        return is_edge & (rows == columns) if row == column else is_edge

    def gathered(self, parts: Parts, labels: Labels) -> Parts:
        """The entries that each edge meets. An edge that does not count passes on no derivative."""
        if self._is_direct(labels):
            found = [grouped(x, labels, list(zip(self.labels)), self.sizes) for x in parts]
        else:
            shape = [self.sizes[label] for label in self.labels]
            found = [
                jnp.broadcast_to(x.at[self._at(labels)].get(mode="clip"), shape) for x in parts
            ]
        return moving_if(self.is_edge, found)

    def masked(self, parts: Parts, zero: Parts) -> Parts:
        return tuple(jnp.where(self.is_edge, *pair) for pair in zip(parts, zero))

    def as_stored(self, parts: Parts, zero: Parts) -> Parts:
        """Arrays like the operand's values, with zero for the entries that no edge uses."""
        labels, parts = self.listed.stored, self.masked(parts, zero)
        if self._is_direct(labels):
            return parts
        shape, at = [self.sizes[label] for label in labels], self._at(labels)
        return tuple(jnp.full(shape, z).at[at].set(x, mode="drop") for x, z in zip(parts, zero))

    def _is_direct(self, labels: Labels) -> bool:
        return set(self.listed.ends).isdisjoint(labels) and len(set(labels)) == len(labels)

    def _at(self, labels: Labels) -> tuple[Any, ...]:
        grids = jnp.indices([self.sizes[label] for label in self.labels], np.int32, sparse=True)
        values = dict(zip((*self.labels, *self.listed.ends), (*grids, *self.pattern[:2])))
        return tuple(values[label] for label in labels)
