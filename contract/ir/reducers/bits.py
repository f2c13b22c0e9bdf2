"""Boolean and xor-and steps on packed bits: a word of terms in one `and`, and one `or` or `xor`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from contract.ir.program import Fold, Labels, ProgramBuilder, View, sides
from contract.ir.reducers.base import Inputs, Reducer
from contract.ir.reducers.product import Generic
from contract.ir.reducers.selection import Selection
from semiring.elements import Parts

BOOL, WORD = np.dtype(bool), np.dtype("uint16")
_BITS = 16
"""Wider words do no more terms a vector, and write fewer results a vector."""
_LEAST_SIDE = 16
"""With fewer rows or columns, packing the other operand takes as long as the product on bytes."""


@dataclass(frozen=True)
class Reach(Selection):
    """A step of the boolean semiring."""

    def absorb(self, state: Parts, inputs: Parts, index: Any) -> Parts:
        if self.indexed:
            return super().absorb(state, inputs, index)
        return (state[0] | self.product(inputs)[0],)

    def expand(self, fold: Fold, builder: ProgramBuilder) -> None:
        if self.indexed or not _add_packed(fold, builder, parity=False):
            super().expand(fold, builder)


@dataclass(frozen=True)
class Parity(Generic):
    """A step of the xor-and semiring."""

    def expand(self, fold: Fold, builder: ProgramBuilder) -> None:
        if not _add_packed(fold, builder, parity=True):
            super().expand(fold, builder)


def _add_packed(fold: Fold, builder: ProgramBuilder, *, parity: bool) -> bool:
    """Add the stages of the packed form and return True, if that form pays."""
    _, rows, columns = map(builder.extent, sides(fold))
    if min(rows, columns) < _LEAST_SIDE or not all(map(builder.is_whole, fold.inputs)):
        return False
    run = max(_runs(fold), key=builder.extent, default=())
    words, spare = divmod(builder.extent(run), _BITS)
    if not words:
        return False
    others = tuple(label for label in fold.summed if label not in run)

    def operands(start: int, bits: int, count: int) -> tuple[list[View], Labels]:
        """Both inputs' `bits * count` terms from `start` on as words, and the labels to sum."""
        bit, word = builder.label(bits), builder.label(count)
        packed: list[View] = []
        for view in fold.inputs:
            at = view.labels.index(run[0])
            outer, inner = view.labels[:at], view.labels[at + len(run) :]
            # The run is read as its last label. Neighbouring terms go to neighbouring words, so
            # that packing reads whole vectors.
            labels = (*outer, run[-1], *inner)
            joined = view._replace(
                labels=labels, strides=tuple(map(view.stride_of.__getitem__, labels))
            )
            split = joined.split(run[-1], bit, word, count, start)
            packed += builder.fold(Packing(), [split], (*outer, word, *inner), (bit,))
        return packed, (*others, word)

    rest: tuple[View, ...] = ()
    if spare:
        packed, summed = operands(words * _BITS, spare, 1)
        rest = builder.fold(Words(parity, has_rest=False), packed, fold.kept, summed)
    packed, summed = operands(0, _BITS, words)
    builder.folds.append(Fold(Words(parity, bool(rest)), (*packed, *rest), fold.outputs, summed))
    return True


def _runs(fold: Fold) -> list[Labels]:
    """The stretches of summed labels that lie side by side in both inputs."""
    a, b = (view.labels for view in fold.inputs)
    runs: list[Labels] = []
    for i, label in enumerate(a):
        if label in fold.summed and label in b:
            follows = runs and runs[-1][-1] == a[i - 1] and b.index(a[i - 1]) + 1 == b.index(label)
            runs.append((*runs.pop(), label) if follows else (label,))
    return runs


@dataclass(frozen=True)
class Packing(Reducer):
    """Booleans as the bits of a word."""

    name = "packing"
    results = (WORD,)
    identity = (WORD.type(0),)

    @property
    def inputs(self) -> Inputs:
        return {"bit": BOOL}

    def term(self, inputs: Parts, index: Any) -> Parts:
        return (inputs[0].astype(WORD) * (WORD.type(1) << index.astype(WORD)),)

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return (a[0] | b[0],)


@dataclass(frozen=True)
class Words(Reducer):
    """The product of two packed operands. With `has_rest`, "rest" is the sum of the other terms."""

    parity: bool
    has_rest: bool

    name = "packed bits"
    results = (BOOL,)
    identity = (WORD.type(0),)

    @property
    def inputs(self) -> Inputs:
        return {"a": WORD, "b": WORD} | ({"rest": BOOL} if self.has_rest else {})

    def term(self, inputs: Parts, index: Any) -> Parts:
        return (inputs[0] & inputs[1],)

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return (a[0] ^ b[0] if self.parity else a[0] | b[0],)

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        if self.has_rest:
            state = self.merge(state, (self.named(inputs).rest.astype(WORD),), inputs)
        return ((lax.population_count(state[0]) & 1 if self.parity else state[0]) != 0,)
