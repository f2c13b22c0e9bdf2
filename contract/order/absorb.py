"""Shrink a network before the search, by taking the steps that are as good as free."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from contract.backends.llvm.records import Ints, Record, ints
from contract.order.network import Network
from contract.order.tree import Tree

# Elements in the largest operand that absorbs others. So small a step costs about its overhead.
SMALL_HOST = 256
# Candidate hosts tried for each operand. Trying all would be quadratic on a star network.
HOSTS_TRIED = 32


@dataclass(frozen=True)
class Hosts(Record):
    """The operands that absorb others. Each label has a linked list of the hosts that hold it."""

    tree: Tree
    values: Ints
    """The value that each host has become so far."""
    counts: Ints
    newest: Ints
    """For each label, the last link of its list."""
    earlier: Ints
    owners: Ints
    """For each link, the link before it, and its host."""
    wanted: Ints

    @staticmethod
    def of(tree: Tree) -> Hosts:
        count, labels, links = tree.network.count, tree.network.labels, len(tree.network.entries)
        return Hosts(tree, *map(ints, (count, labels, labels, links, links, labels)))

    def absorb(self, largest_first: Ints) -> int:
        """Multiply each operand into one with the same labels, or a small one with them all.

        Graphical models have a factor on every variable, so this often halves the operands. It
        returns the number of hosts.
        """
        tree, hosts = self.tree, 0
        for position in range(tree.network.count):
            operand = largest_first[position]
            host = self.find(operand)
            if host >= 0:
                self.values[host] = tree.join(self.values[host], operand)
                continue
            for link in range(tree.starts[operand], tree.starts[operand + 1]):
                label = tree.entries[link]
                self.earlier[link], self.owners[link] = self.newest[label], hosts
                self.newest[label] = link
                self.counts[label] += 1
            self.values[hosts] = operand
            hosts += 1
        return hosts

    def find(self, operand: int) -> int:
        """The smallest host for the operand, or -1."""
        tree, rarest = self.tree, -1
        starts, entries = tree.starts, tree.entries
        for at in range(starts[operand], starts[operand + 1]):
            label = entries[at]
            self.wanted[label] = operand + 1
            if rarest < 0 or self.counts[label] < self.counts[rarest]:
                rarest = label
        if rarest < 0:
            return -1
        link, length = self.newest[rarest], starts[operand + 1] - starts[operand]
        for _ in range(min(self.counts[rarest], HOSTS_TRIED)):
            value, shared = self.values[self.owners[link]], 0
            for at in range(starts[value], starts[value + 1]):
                shared += self.wanted[entries[at]] == operand + 1
            is_alike = starts[value + 1] - starts[value] == length
            if shared == length and (is_alike or tree.elements[value] <= SMALL_HOST):
                return self.owners[link]
            link = self.earlier[link]
        return -1

    def core(self, count: int) -> Network:
        """What is left to order: the network of the `count` hosts."""
        starts, values = np.asarray(self.tree.starts), np.asarray(self.values[:count])
        lengths = starts[values + 1] - starts[values]
        own = np.append(0, np.cumsum(lengths))
        at = np.arange(own[-1]) + np.repeat(starts[values] - own[:-1], lengths)
        entries = ints(np.asarray(self.tree.entries)[at])
        return replace(self.tree.network, count=count, starts=ints(own), entries=entries)

    def expand(self, children: Ints) -> Ints:
        """Turn a tree of the core into a tree of the whole network."""
        count, made = (len(children) + 2) // 4, self.tree.made[0]
        numbers = np.append(self.values[:count], np.arange(made, made + count - 1))
        return ints(
            np.append(self.tree.children[: 2 * made], numbers[np.asarray(children[2 * count :])])
        )
