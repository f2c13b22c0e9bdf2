"""Variable elimination: orders that sum one label at a time, chosen greedily by min-fill."""

from __future__ import annotations

import math
from dataclasses import dataclass
from random import Random

from contract.backends.llvm.records import Floats, Ints, Record, floats, ints
from contract.order.graph import LabelGraph
from contract.order.network import HOPELESS_BITS, WEIGHT_PER_BIT
from contract.order.ranking import Generator, Ranking
from contract.order.tree import Tree

# An order that has become hopeless only has to give a fair figure for the refusal, and is
# followed for this many lookups in the graph.
HOPELESS_LOOKUPS = 20_000_000
# A value's key is its bucket's position times this, plus its weight.
BUCKET_SPAN = 1 << 24
UNSEEN, IGNORED = -1, -2


@dataclass(frozen=True)
class Heuristic(Record):
    """How to score a label. The lowest score goes next, and the defaults give plain min-fill.

    `degree` weighs the size of the result against the fill. `noise` scales each label's score by
    a random factor. `sweep` holds back labels that are far from one end of the network: min-fill
    alone opens many fronts on a lattice, and they are large where they meet.
    """

    degree: float = 0.01
    noise: float = 1e-6
    sweep: float = 0.0

    @staticmethod
    def draw(random: Random) -> Heuristic:
        """A heuristic for a restart. No one setting suits every network."""
        return Heuristic(
            degree=random.choice((0.01, 0.01, 0.5, 3.0)),
            noise=random.choice((0.1, 0.3, 0.6, 1.0)),
            sweep=random.choice((0.0, 0.0, 0.0, 1.0, 4.0, 16.0)),
        )


@dataclass(frozen=True)
class Elimination(Record):
    """Builds `tree` by eliminating the summed labels from `graph`."""

    tree: Tree
    graph: LabelGraph
    random: Generator
    labels: Ranking
    values: Ranking
    factors: Floats
    positions: Ints
    """When each label is summed. Those that are not have the number of labels."""
    depths: Ints
    queue: Ints
    crowd: int
    """A label with more neighbours than this would make all the others equally near."""

    @staticmethod
    def of(tree: Tree, random: Generator) -> Elimination:
        count, labels = tree.network.count, tree.network.labels
        return Elimination(
            tree,
            LabelGraph.of(tree.network),
            random,
            labels=Ranking.of(labels),
            values=Ranking.of(2 * count),
            factors=floats(labels),
            positions=ints(labels),
            depths=ints(labels),
            queue=ints(labels),
            crowd=max(32, 4 * math.isqrt(labels)),
        )

    def attempt(self, heuristic: Heuristic, most_bits: float) -> bool:
        """Build a tree, unless a result would have more than `2 ** most_bits` elements."""
        graph, network = self.graph, self.tree.network
        self.labels.clear()
        for label in range(network.labels):
            self.positions[label] = network.labels
        if graph.build():
            if heuristic.sweep:
                self.measure_depths()
            for label in range(network.labels):
                self.factors[label] = 1 + heuristic.noise * self.random.uniform()
                graph.touch(label)
            limit = graph.lookups[0] + HOPELESS_LOOKUPS
            for position in range(network.labels):
                self.score_changed(heuristic)
                label = self.labels.pop()
                if label < 0:
                    break
                bits = graph.degree[label] / WEIGHT_PER_BIT
                if bits > most_bits:
                    return False
                self.positions[label] = position
                if (bits > HOPELESS_BITS and graph.lookups[0] > limit) or not graph.eliminate(
                    label
                ):
                    break
        self.contract_buckets()
        return True

    def score_changed(self, heuristic: Heuristic) -> None:
        graph, network = self.graph, self.tree.network
        for position in range(graph.changes[0]):
            label = graph.changed[position]
            graph.is_changed[label] = 0
            if network.is_output[label] or self.positions[label] < network.labels:
                continue
            fill, degree, factor = graph.fill[label], graph.degree[label], self.factors[label]
            if fill:
                delay = heuristic.sweep * WEIGHT_PER_BIT * WEIGHT_PER_BIT * self.depths[label]
                score = (fill + heuristic.degree * WEIGHT_PER_BIT * degree) * factor + delay
            else:  # Summing a label that adds no edge cannot make any later step larger.
                score = -factor / (1 + degree)
            self.labels.set(label, score)
        graph.lookups[0] += 2 * graph.changes[0]
        graph.changes[0] = 0

    def measure_depths(self) -> None:
        """Find each summed label's distance from an outlying label of its component."""
        network, depths = self.tree.network, self.depths
        for label in range(network.labels):
            depths[label] = UNSEEN
            if network.is_output[label] or self.graph.neighbours[label] > self.crowd:
                depths[label] = IGNORED
        first = int(self.random.uniform() * network.labels)
        for offset in range(network.labels):
            label = (first + offset) % network.labels
            if depths[label] == UNSEEN:
                reached = self.spread_from(label)
                for position in range(reached):
                    depths[self.queue[position]] = UNSEEN
                self.spread_from(self.queue[reached - 1])
        for label in range(network.labels):
            if depths[label] == IGNORED:
                depths[label] = network.labels

    def spread_from(self, start: int) -> int:
        """Search breadth first through unseen labels, and return how many `queue` then lists."""
        graph, depths, queue = self.graph, self.depths, self.queue
        queue[0], depths[start], done, reached = start, 0, 0, 1
        while done < reached:
            label = queue[done]
            link = graph.following[label]
            while link != label:
                other = graph.targets[link]
                if depths[other] == UNSEEN:
                    depths[other], queue[reached] = depths[label] + 1, other
                    reached += 1
                link = graph.following[link]
            done += 1
        return reached

    def contract_buckets(self) -> None:
        """For each label in turn, join the values that hold it, the smallest two first.

        Values that hold no such label are joined at the end, in the same way.
        """
        tree, network = self.tree, self.tree.network
        tree.clear()
        self.values.clear()
        for value in range(2 * network.count - 1):
            if value >= network.count:
                tree.join(self.values.pop(), self.values.pop())
            position, weight = network.labels, 0
            for at in range(tree.starts[value], tree.starts[value + 1]):
                label = tree.entries[at]
                weight += network.weights[label]
                if tree.holders[label] > 1:
                    position = min(position, self.positions[label])
            self.values.set(value, float(position * BUCKET_SPAN + weight))
