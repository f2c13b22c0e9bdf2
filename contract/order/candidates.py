"""The cheapest orders found so far, and the two ways to find more: restarts and annealing."""

from __future__ import annotations

import functools
import math

from contract.backends.cpu.runtime.native import Native
from contract.backends.llvm.records import ints
from contract.order.absorb import Hosts
from contract.order.anneal import Annealer
from contract.order.elimination import Elimination, Heuristic
from contract.order.network import Network
from contract.order.ranking import Generator
from contract.order.tree import Order, Tree

native = Native(
    *(Tree.clear, Tree.rebuild, Tree.in_memory_order),
    *(Hosts.absorb, Elimination.attempt, Annealer.anneal),
)
# How many orders are kept for annealing.
KEPT = 4
# A restart is abandoned once a result has 2**this times more elements than the best cost in ns.
SLACK_BITS = 3
# Microseconds of a restart: for itself, for each operand or label, and for each lookup of an edge.
RESTART_WORK, ITEM_WORK, LOOKUP_WORK = 30, 0.15, 0.015


class Candidates:
    """The cheapest `orders` so far, best first, and about how many microseconds restarts took."""

    def __init__(self, network: Network, seed: int) -> None:
        self._tree = Tree.of(network)
        self._elimination = Elimination.of(self._tree, Generator(ints([seed])))
        self._attempts = 0
        self.orders: list[Order] = []
        self.restart(Heuristic())

    @property
    def cost(self) -> float:
        return self.orders[0].cost

    @property
    def work(self) -> float:
        items = self._tree.network.count + self._tree.network.labels
        lookups = self._elimination.graph.lookups[0]
        return self._attempts * (RESTART_WORK + ITEM_WORK * items) + LOOKUP_WORK * lookups

    def restart(self, heuristic: Heuristic) -> None:
        self._attempts += 1
        most_bits = math.log2(self.cost + 1) + SLACK_BITS if self.orders else math.inf
        if not native(Elimination.attempt, self._elimination, heuristic, most_bits):
            return
        found = self._tree.order()
        # Equal costs mostly mean equal trees, and annealing gains from variety.
        if not any(math.isclose(found.cost, other.cost, rel_tol=1e-3) for other in self.orders):
            self.orders = sorted([*self.orders, found], key=lambda order: order.cost)[:KEPT]

    def anneal(self, count: int, work: float, temperature: float) -> None:
        """Keep the best `count` orders, and share `work` microseconds of annealing among them."""
        orders = self.orders[:count]
        for position, order in enumerate(orders):
            children = ints(order.children)
            native(Annealer.anneal, self._annealer, children, work / len(orders), temperature)
            orders[position] = min(order, self._tree.order(), key=lambda order: order.cost)
        self.orders = sorted(orders, key=lambda order: order.cost)

    @functools.cached_property
    def _annealer(self) -> Annealer:
        return Annealer.of(self._tree, self._elimination.random)
