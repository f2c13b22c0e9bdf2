"""A priority queue and a source of random numbers, in the form that can be compiled."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from contract.backends.llvm.records import Floats, Ints, Record, floats, ints
from contract.order.tree import INFINITY

# A linear congruential generator, whose products fit in 64 bits. Its high bits are the better.
MULTIPLIER, INCREMENT, RANDOM_BITS = 1103515245, 12345, 31
RANDOM_MASK = (1 << RANDOM_BITS) - 1


@dataclass(frozen=True)
class Generator(Record):
    state: Ints

    def uniform(self) -> float:
        self.state[0] = (self.state[0] * MULTIPLIER + INCREMENT) & RANDOM_MASK
        return self.state[0] / (RANDOM_MASK + 1)


@dataclass(frozen=True)
class Ranking(Record):
    """A tournament among `count` items. An item that is absent has an infinite key.

    Item i plays at node `count + i`, and node n holds the winner of nodes 2n and 2n + 1.
    """

    count: int
    keys: Floats
    winners: Ints

    @staticmethod
    def of(count: int) -> Ranking:
        count = max(count, 1)
        return Ranking(count, floats(count), ints(np.arange(2 * count) % count))

    def clear(self) -> None:
        for item in range(self.count):
            self.keys[item] = INFINITY
        for back in range(1, self.count):
            self.winners[self.count - back] = self.winners[2 * (self.count - back)]

    def set(self, item: int, key: float) -> None:
        keys, winners = self.keys, self.winners
        keys[item], node = key, (self.count + item) >> 1
        while node:
            winner = winners[2 * node + (keys[winners[2 * node + 1]] < keys[winners[2 * node]])]
            if winner == winners[node] and winner != item:
                break
            winners[node], node = winner, node >> 1

    def pop(self) -> int:
        """Remove the item with the least key and return it, or return -1 if there is none."""
        item = self.winners[1]
        if self.keys[item] == INFINITY:
            return -1
        self.set(item, INFINITY)
        return item
