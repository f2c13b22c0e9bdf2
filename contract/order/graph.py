"""The interaction graph for variable elimination: two labels are joined if a value holds both."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from contract.backends.llvm.records import Ints, Record, ints
from contract.order.network import HOPELESS_BITS, Network

HASH_FACTOR, HASH_SHIFT = 0x9E3779B1, 13


@dataclass(frozen=True)
class LabelGraph(Record):
    """Each label's neighbours, their total weight (`degree`), and the `fill` that they lack.

    A label's fill is the sum, over the pairs of its neighbours that are not joined, of the product
    of their weights. Both are kept up to date edge by edge, since counting afresh would be
    quadratic for a label that most operands share.
    """

    network: Network
    degree: Ints
    fill: Ints
    neighbours: Ints
    """How many each label has."""
    following: Ints
    preceding: Ints
    targets: Ints
    """Link `label` heads a ring of links to its neighbours. An edge is links 2i and 2i + 1."""
    links: Ints
    most_links: int
    """The graph of a feasible order never has more."""
    table: Ints
    mask: int
    floor: Ints
    """`table` is a hash set of the edges. Keys below `floor` are left from an earlier graph."""
    changed: Ints
    is_changed: Ints
    changes: Ints
    """The labels whose figures have changed, as a list, as flags and as a count."""
    around: Ints
    lookups: Ints
    """How often `table` has been read, which is the measure of the work done."""

    @staticmethod
    def of(network: Network) -> LabelGraph:
        labels = network.labels
        edges = min(HOPELESS_BITS, labels // 2) * labels
        links, slots = 2 * (labels + edges), 1 << (3 * edges // 2 + 1).bit_length()
        return LabelGraph(
            network,
            degree=ints(labels),
            fill=ints(labels),
            neighbours=ints(labels),
            following=np.empty(links, np.int64).data,
            preceding=np.empty(links, np.int64).data,
            targets=np.empty(links, np.int64).data,
            links=ints(1),
            most_links=links,
            table=ints(slots),
            mask=slots - 1,
            floor=ints(1),
            changed=ints(labels),
            is_changed=ints(labels),
            changes=ints(1),
            around=ints(labels),
            lookups=ints(1),
        )

    def build(self) -> bool:
        """Make the network's own graph. Return False if it is too dense."""
        network = self.network
        self.links[0] = 2 * network.labels
        self.floor[0] += network.labels * network.labels + 1
        for label in range(network.labels):
            self.degree[label], self.fill[label], self.neighbours[label] = 0, 0, 0
            self.following[label], self.preceding[label] = label, label
        for operand in range(network.count):
            if not self.join_all(
                network.entries, network.starts[operand], network.starts[operand + 1]
            ):
                return False
        return True

    def eliminate(self, label: int) -> bool:
        """Join the label's neighbours and remove it. Return False if the graph gets too dense."""
        following, preceding, weights = self.following, self.preceding, self.network.weights
        link = following[label]
        for position in range(self.neighbours[label]):
            self.around[position] = self.targets[link]
            link = following[link]
        if self.fill[label] and not self.join_all(self.around, 0, self.neighbours[label]):
            return False
        link = following[label]
        while link != label:
            other, back = self.targets[link], link ^ 1
            following[preceding[back]], preceding[following[back]] = (
                following[back],
                preceding[back],
            )
            self.neighbours[other] -= 1
            self.degree[other] -= weights[label]
            strangers = self.degree[other] - (self.degree[label] - weights[other])
            self.fill[other] -= weights[label] * strangers
            self.touch(other)
            link = following[link]
        return True

    def join_all(self, labels: Ints, start: int, stop: int) -> bool:
        self.lookups[0] += (stop - start) * (stop - start) // 2
        for first in range(start, stop):
            for second in range(first + 1, stop):
                if self.table[self.slot(labels[first], labels[second])] < self.floor[0]:
                    if self.links[0] == self.most_links:
                        return False
                    self.join(labels[first], labels[second])
        return True

    def join(self, first: int, second: int) -> None:
        """Add an edge that is new."""
        weights, fill = self.network.weights, self.fill
        if self.neighbours[second] < self.neighbours[first]:
            first, second = second, first
        self.lookups[0] += self.neighbours[first]
        link, shared = self.following[first], 0
        while link != first:
            other = self.targets[link]
            if self.table[self.slot(second, other)] >= self.floor[0]:
                fill[other] -= weights[first] * weights[second]
                shared += weights[other]
                self.touch(other)
            link = self.following[link]
        key = min(first, second) * self.network.labels + max(first, second)
        self.table[self.slot(first, second)] = self.floor[0] + key
        for _ in range(2):
            fill[first] += weights[second] * (self.degree[first] - shared)
            self.degree[first] += weights[second]
            self.neighbours[first] += 1
            link, after = self.links[0], self.following[first]
            self.targets[link], self.following[link], self.preceding[link] = second, after, first
            self.following[first], self.preceding[after], self.links[0] = link, link, link + 1
            first, second = second, first

    def slot(self, first: int, second: int) -> int:
        """The place in `table` that holds an edge, or else the free place where it would go."""
        key = min(first, second) * self.network.labels + max(first, second)
        slot, floor = (key * HASH_FACTOR >> HASH_SHIFT) & self.mask, self.floor[0]
        while self.table[slot] >= floor and self.table[slot] != floor + key:
            slot = (slot + 1) & self.mask
        return slot

    def touch(self, label: int) -> None:
        if not self.is_changed[label]:
            self.is_changed[label], self.changed[self.changes[0]] = 1, label
            self.changes[0] += 1
