"""The kernel that follows winning terms back through a contraction's steps.

A *walker* starts at one output, and keeps the index of every label that it has met. At each step it
looks up the winner that those indices select, whose digits are the indices of further labels.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from contract.backends.cpu.runtime.batches import call_of, items_per_task
from contract.backends.cpu.runtime.launch import Call, Launch, Recipe, views
from contract.backends.llvm.builder import I32, I64, Function, Value
from contract.backends.llvm.memory import Pointer
from contract.ir.program import Buffer, Labels

Pairs = Sequence[tuple[int, int]]
_DIGIT_TERMS = 100
"""A step of a walker takes about as long as this many terms of a product."""


class Stop(NamedTuple):
    """One step on the way back."""

    start: int
    """Where its winners begin among those of the earlier steps."""
    strides: Pairs
    """The label and the stride of each of their axes."""
    digits: Pairs
    """The label and the size of each digit of a winner, the lowest first."""


def call(
    shapes: Sequence[tuple[int, ...]],
    labels: int,
    first: Sequence[Pairs],
    stops: Sequence[Stop],
    wanted: Labels,
) -> Call:
    """The call that gives each walker's index of the `wanted` labels, or -1 if it has no winner.

    Its arguments have an axis of items: -1 for each walker with no winner and else 0, the earlier
    steps' winners, and perhaps the last step's. `first` has the digits of a walker's number, and
    those of its winner in the last step if that is given.
    """
    (items, walkers), (_, winners), *final = shapes
    share = items_per_task(items * walkers, items * walkers * len(stops) * _DIGIT_TERMS)
    tasks = -(-items * walkers // share)
    words = [items * walkers, share, walkers, winners, labels, len(stops), len(wanted), *wanted]
    for digits in first:
        words += len(digits), *itertools.chain(*digits)
    for start, strides, digits in stops:
        words += start, len(strides), *itertools.chain(*strides)
        words += len(digits), *itertools.chain(*digits)
    launch = Launch("traceback", (Recipe(build, (bool(final),)),), tasks, words)
    results = [Buffer((items, len(wanted), walkers), I32), Buffer((tasks, labels), I32)]
    return call_of(launch, len(shapes), results)


def build(has_final: bool) -> Function:
    function = Function("kernel", 3)
    addresses, words, task = function.args[0], Pointer.to(function.args[1]), function.args[2]
    (only, winners, *final), (found, scratch) = views(
        addresses, (I32, I32, *[I32] * has_final), (I32, I32)
    )
    total, share, walkers, length, labels, stops, wanted = (words[i] for i in range(7))
    indices, position = scratch + task * labels, function.variable(0)

    def word() -> Value:
        position.set(position.get() + 1)
        return words[position.get() - 1]

    def take_digits(number: Value) -> None:
        rest = function.variable(number.max(0).resize(I32))
        with function.loop(0, word()):
            label, size = word(), word().resize(I32)
            indices[label] = rest.get() % size
            rest.set(rest.get() // size)

    with function.loop(task * share, total.min(task * share + share)) as at:
        item, walker = at // walkers, at % walkers
        position.set(wanted + 7)
        for number in walker, *(winner[at] for winner in final):
            take_digits(number)
        with function.loop(0, stops):
            offset = function.variable(item * length + word())
            with function.loop(0, word()):
                offset.set(offset.get() + indices[word()].resize(I64) * word())
            take_digits(winners[offset.get()])
        with function.loop(0, wanted) as i:
            index = only[at].equals(0).select(indices[words[i + 7]], -1)
            found[(item * wanted + i) * walkers + walker] = index
    return function
