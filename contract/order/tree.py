"""Contraction trees, with the labels and the cost of each value."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from contract.backends.llvm.records import Floats, Ints, Record, floats, ints
from contract.order.network import HOPELESS_BITS, TERM_COST, WRITE_COST, Network, Pair

INFINITY = math.inf


class Order(NamedTuple):
    """A whole tree, as `Tree.children` holds it, and its cost."""

    cost: float
    children: Ints

    @property
    def steps(self) -> list[Pair]:
        values = self.children[len(self.children) // 2 + 1 :].tolist()
        return list(zip(values[::2], values[1::2]))


@dataclass(frozen=True)
class Tree(Record):
    """A growing tree. Value v holds the labels `entries[starts[v]:starts[v + 1]]`."""

    network: Network
    made: Ints
    """How many values there are so far, the operands included."""
    children: Ints
    """The two parts of value v are at 2v and 2v + 1."""
    starts: Ints
    entries: Ints
    room: int
    """The length of `entries`. Only a hopeless order fills it."""
    elements: Floats
    costs: Floats
    holders: Ints
    """For each label, how many unused values hold it. The output counts as one."""
    marks: Ints
    pending: Ints
    numbers: Ints
    peaks: Floats

    @staticmethod
    def of(network: Network) -> Tree:
        values, room = 2 * network.count - 1, len(network.entries) + HOPELESS_BITS * network.count
        return Tree(
            network,
            made=ints(1),
            children=ints(2 * values),
            starts=ints(values + 1),
            entries=np.empty(room, np.int64).data,
            room=room,
            elements=floats(values),
            costs=floats(values),
            holders=ints(network.labels),
            marks=ints(network.labels),
            pending=ints(values),
            numbers=ints(values),
            peaks=floats(values),
        )

    def order(self) -> Order:
        """A copy of the finished tree."""
        return Order(sum(self.costs), ints(self.children))

    def clear(self) -> None:
        """Take back every step."""
        network = self.network
        for label in range(network.labels):
            self.holders[label], self.marks[label] = network.is_output[label], 0
        for operand in range(network.count):
            elements = 1.0
            for at in range(network.starts[operand], network.starts[operand + 1]):
                label = network.entries[at]
                self.entries[at] = label
                self.holders[label] += 1
                elements *= network.sizes[label]
            self.starts[operand + 1], self.elements[operand] = network.starts[operand + 1], elements
        self.made[0] = network.count

    def join(self, first: int, second: int) -> int:
        """Contract two unused values, and return the number of the result."""
        starts, entries, holders, marks = self.starts, self.entries, self.holders, self.marks
        value, sizes = self.made[0], self.network.sizes
        end, terms, elements = starts[value], self.elements[first], 1.0
        most = starts[first + 1] - starts[first] + starts[second + 1] - starts[second]
        if end + most > self.room:
            elements = INFINITY
        else:
            for at in range(starts[first], starts[first + 1]):
                marks[entries[at]] = value
            for at in range(starts[second], starts[second + 1]):
                label = entries[at]
                if marks[label] == value:
                    holders[label] -= 1
                else:
                    terms *= sizes[label]
                    if holders[label] > 1:
                        entries[end] = label
                        end += 1
                        elements *= sizes[label]
            for at in range(starts[first], starts[first + 1]):
                label = entries[at]
                if holders[label] > 1:
                    entries[end] = label
                    end += 1
                    elements *= sizes[label]
        self.children[2 * value], self.children[2 * value + 1] = first, second
        starts[value + 1], self.elements[value] = end, elements
        self.costs[value] = TERM_COST * terms + WRITE_COST * elements
        self.made[0] = value + 1
        return value

    def rebuild(self, children: Ints) -> None:
        """Take the steps of a whole tree, finishing each first part before starting the second.

        The root is the last value. The other intermediates may have any numbers.
        """
        self.clear()
        count, pending, numbers = self.network.count, self.pending, self.numbers
        for value in range(2 * count - 1):
            numbers[value] = -1
            if value < count:
                numbers[value] = value
        pending[0], depth = 2 * count - 2, min(count - 1, 1)
        while depth:
            value = pending[depth - 1]
            first, second = children[2 * value], children[2 * value + 1]
            if numbers[first] < 0:
                pending[depth] = first
                depth += 1
            elif numbers[second] < 0:
                pending[depth] = second
                depth += 1
            else:
                numbers[value] = self.join(numbers[first], numbers[second])
                depth -= 1

    def in_memory_order(self, children: Ints) -> None:
        """`rebuild`, with the steps in a sequence that keeps few intermediates live at once.

        This is Sethi and Ullman's rule with sizes: of two subtrees, the one whose peak is furthest
        above its result runs first. The operands are live throughout, so they count for nothing.
        It overwrites `children`.
        """
        self.rebuild(children)
        count, held, peaks = self.network.count, self.elements, self.peaks
        for operand in range(count):
            held[operand] = 0.0
        for value in range(count, 2 * count - 1):
            first, second = self.children[2 * value], self.children[2 * value + 1]
            if peaks[second] - held[second] > peaks[first] - held[first]:
                first, second = second, first
            children[2 * value], children[2 * value + 1] = first, second
            while_joining = held[first] + held[second] + held[value]
            peaks[value] = max(max(peaks[first], held[first] + peaks[second]), while_joining)
        self.rebuild(children)


def children_of(steps: list[Pair]) -> Ints:
    """Steps as `Tree.children` holds them."""
    return ints(np.append(np.zeros(2 * len(steps) + 2), steps))
