"""The tensor network that the search orders, contraction trees, and the model of their cost."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

Label = TypeVar("Label", bound=Hashable)
Labels = tuple[int, ...]
LabelSet = frozenset[int]
# The two values that a step contracts. Operands are values 0..n-1, and step s makes value n+s.
Pair = tuple[int, int]

# Nanoseconds that a step takes for each term and for each element that it writes. A step also
# has a fixed cost, but all orders have equally many steps, so it is left out.
TERM_COST = 0.3
WRITE_COST = 0.5


@dataclass(frozen=True)
class Network:
    """The labels of each operand and of the output, which index `sizes`.

    Sizes are floats, so that the cost of an absurd order is infinite and quick to work out.
    """

    inputs: Sequence[LabelSet]
    output: LabelSet
    sizes: Sequence[float]

    @classmethod
    def of(
        cls,
        inputs: Iterable[Iterable[Label]],
        output: Iterable[Label],
        sizes: Mapping[Label, int],
    ) -> Self:
        """Number the labels by first appearance, leaving out those of size 1, which are free."""
        numbers: dict[Label, int] = {}
        numbered = [
            frozenset(numbers.setdefault(x, len(numbers)) for x in labels if sizes[x] > 1)
            for labels in inputs
        ]
        kept = frozenset(numbers[label] for label in output if label in numbers)
        return cls(numbered, kept, [float(sizes[label]) for label in numbers])

    def size(self, labels: Iterable[int]) -> float:
        return math.prod(map(self.sizes.__getitem__, labels))


class Tree:
    """A growing contraction tree: its steps, the labels of each value, and the cost so far."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.steps: list[Pair] = []
        self.step_costs: list[float] = []
        self.cost = 0.0
        self.labels = list(network.inputs)
        self.elements = [network.size(labels) for labels in network.inputs]
        # For each label, how many unused values hold it. The output counts as one.
        self.holders = [0] * len(network.sizes)
        for labels in (*network.inputs, network.output):
            for label in labels:
                self.holders[label] += 1

    @classmethod
    def of(cls, network: Network, steps: Iterable[Pair], limit: float = math.inf) -> Self:
        """Take `steps`, but stop short once they cost more than `limit`."""
        tree = cls(network)
        for first, second in steps:
            tree.join(first, second)
            if tree.cost > limit:
                break
        return tree

    def join(self, first: int, second: int) -> int:
        """Contract two unused values, and return the number of the result."""
        holders = self.holders
        for label in self.labels[first] & self.labels[second]:
            holders[label] -= 1
        involved = self.labels[first] | self.labels[second]
        kept = frozenset([label for label in involved if holders[label] > 1])
        elements = self.network.size(kept)
        cost = TERM_COST * self.network.size(involved) + WRITE_COST * elements
        self.steps.append((first, second))
        self.step_costs.append(cost)
        self.cost += cost
        self.labels.append(kept)
        self.elements.append(elements)
        return len(self.labels) - 1


def left_to_right(count: int) -> list[Pair]:
    """The steps that fold `count` operands in the order written."""
    return [(count + operand - 2 if operand > 1 else 0, operand) for operand in range(1, count)]


def in_postorder(children: Sequence[Pair], root: int) -> list[Pair]:
    """Renumber a whole tree as steps, finishing each first child before starting the second.

    `children[s]` are the two parts of value n+s, and may themselves have any number.
    """
    count = len(children) + 1
    visited, pending = [], [root]
    while pending:
        value = pending.pop()
        if value >= count:
            visited.append(value)
            pending += children[value - count]
    numbers = list(range(count + len(children)))
    steps: list[Pair] = []
    for value in reversed(visited):
        first, second = children[value - count]
        numbers[value] = count + len(steps)
        steps.append((numbers[first], numbers[second]))
    return steps
