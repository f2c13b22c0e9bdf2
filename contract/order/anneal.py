"""Improve an order by simulated annealing on its tree.

The one move turns ((a, b), c) into ((a, c), b), which changes two steps and one intermediate.
It finds what summing one label at a time misses: where to multiply small factors in, and when to
sum several labels in one step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from contract.backends.llvm.records import Floats, Ints, Record, floats, ints
from contract.order.network import TERM_COST, WRITE_COST
from contract.order.ranking import INCREMENT, MULTIPLIER, RANDOM_BITS, RANDOM_MASK, Generator
from contract.order.tree import Tree

# A tree is annealed in pieces of about this many steps, which keeps the bit masks short.
PIECE_STEPS = 500
# Microseconds for one move, and for each word of the masks in it.
MOVE_WORK, WORD_WORK = 0.012, 0.002
# With fewer sweeps than this, the starting temperature is lowered, as there is no time to cool.
FULL_HEAT_SWEEPS = 200
# The labels in a word of a mask. They all have one size, so a count of bits gives their product.
WORD_BITS = 63
# A move may raise the cost by a random amount, of which there are 2**this values.
DRAW_BITS = 8
_QUANTILES = [-math.log((i + 0.5) / 2**DRAW_BITS) for i in range(2**DRAW_BITS)]


@dataclass(frozen=True)
class Annealer(Record):
    """Anneals `tree` a piece at a time. Within a piece, values are numbered from its root down."""

    tree: Tree
    random: Generator
    exponentials: Floats
    """Equally likely values of an exponential variable."""
    uncut: Ints
    """For each value of the tree, how many steps below it are in its piece. A root has 0."""
    values: Ints
    """The tree's number for each value of the piece."""
    parts: Ints
    """As `Tree.children`. A leaf of the piece has 0."""
    inner: Ints
    """The values of the piece that are not leaves."""
    terms: Floats
    writes: Floats
    masks: Ints
    bits: Ints
    """For each label, its word times 64 plus its bit, or -1 if it has none."""
    kinds: Ints
    free_bits: Ints
    """Labels of one size are of one kind. Each kind has a next bit to give out."""
    powers: Floats
    """At a word times 64 plus n, the elements that n of its labels stand for."""

    @staticmethod
    def of(tree: Tree, random: Generator) -> Annealer:
        network = tree.network
        number: dict[float, int] = {}
        kinds = [number.setdefault(size, len(number)) for size in network.sizes]
        values, words = (
            2 * min(network.count, 2 * PIECE_STEPS),
            len(kinds) // WORD_BITS + len(number),
        )
        return Annealer(
            tree,
            random,
            exponentials=floats(_QUANTILES),
            uncut=ints(2 * network.count),
            values=ints(values),
            parts=ints(2 * values),
            inner=ints(values),
            terms=floats(values),
            writes=floats(values),
            masks=np.empty(values * words, np.int64).data,
            bits=ints(network.labels),
            kinds=ints(kinds),
            free_bits=ints(len(number)),
            powers=floats(64 * words),
        )

    def anneal(self, children: Ints, work: float, temperature: float) -> None:
        """Make `tree` from `children`, by cooling from `temperature` for `work` microseconds.

        At temperature t, a move that multiplies the cost of its two steps by r passes with a
        probability of about r ** (-1 / t). It overwrites `children`.
        """
        tree, total = self.tree, 0.0
        tree.rebuild(children)
        count, last = tree.network.count, 2 * tree.network.count - 2
        for value in range(count, last + 1):
            total += tree.costs[value]
        for value in range(count, last + 1):
            first, second = tree.children[2 * value], tree.children[2 * value + 1]
            children[2 * value], children[2 * value + 1] = first, second
            self.uncut[value] = self.uncut[first] + self.uncut[second] + 1
            if self.uncut[value] >= PIECE_STEPS or value == last:
                self.anneal_piece(value, children, work / total, temperature)
                self.uncut[value] = 0
        tree.rebuild(children)

    def anneal_piece(self, root: int, children: Ints, work_per_cost: float, heat: float) -> None:
        tree, values, parts = self.tree, self.values, self.parts
        values[0], count, steps, before = root, 1, 0, 0.0
        for own in range(2 * self.uncut[root] + 1):
            value = values[own]
            parts[2 * own] = 0
            if self.uncut[value]:
                self.inner[steps], self.writes[own] = own, WRITE_COST * tree.elements[value]
                self.terms[own] = tree.costs[value] - self.writes[own]
                before += tree.costs[value]
                steps += 1
                for side in range(2):
                    parts[2 * own + side], values[count] = count, children[2 * value + side]
                    count += 1
        words = self.make_masks(count)
        sweeps = int(work_per_cost * before / ((MOVE_WORK + WORD_WORK * words) * steps))
        heat *= min(1.0, sweeps / FULL_HEAT_SWEEPS)
        for sweep in range(sweeps):
            self.sweep(steps, words, heat * (1 - sweep / sweeps))
        after = 0.0
        for step in range(steps):
            after += self.terms[self.inner[step]] + self.writes[self.inner[step]]
        if after < before:
            for step in range(steps):
                own = self.inner[step]
                for side in range(2):
                    children[2 * values[own] + side] = values[parts[2 * own + side]]

    def make_masks(self, count: int) -> int:
        """Write the labels of the piece's values as bit masks, and return the words in each."""
        starts, entries, bits, words = self.tree.starts, self.tree.entries, self.bits, 0
        for own in range(count):
            for at in range(starts[self.values[own]], starts[self.values[own] + 1]):
                bits[entries[at]], self.free_bits[self.kinds[entries[at]]] = -1, WORD_BITS
        for own in range(count):
            for at in range(starts[self.values[own]], starts[self.values[own] + 1]):
                label = entries[at]
                if bits[label] >= 0:
                    continue
                bits[label] = self.free_bits[self.kinds[label]]
                if bits[label] & 63 == WORD_BITS:
                    bits[label], power = 64 * words, 1.0
                    for bit in range(64):
                        self.powers[64 * words + bit] = power
                        power *= self.tree.network.sizes[label]
                    words += 1
                self.free_bits[self.kinds[label]] = bits[label] + 1
        for at in range(count * words):
            self.masks[at] = 0
        for own in range(count):
            for at in range(starts[self.values[own]], starts[self.values[own] + 1]):
                bit = bits[entries[at]]
                self.masks[own * words + (bit >> 6)] |= 1 << (bit & 63)
        return words

    def sweep(self, steps: int, words: int, temperature: float) -> None:
        """Offer each step a move: ((stays, raised), lowered) becomes ((stays, lowered), raised)."""
        parts, masks, powers = self.parts, self.masks, self.powers
        terms, writes, state = self.terms, self.writes, self.random.state[0]
        for step in range(steps):
            state = (state * MULTIPLIER + INCREMENT) & RANDOM_MASK
            top, side = self.inner[steps - 1 - step], state >> (RANDOM_BITS - 1)
            side ^= parts[2 * parts[2 * top + side]] == 0
            inner, lowered = parts[2 * top + side], parts[2 * top + 1 - side]
            if not parts[2 * inner]:
                continue
            moved = 2 * inner + ((state >> (RANDOM_BITS - 2)) & 1)
            stays, raised = parts[moved ^ 1], parts[moved]
            inner_terms, inner_writes, top_terms = TERM_COST, WRITE_COST, TERM_COST
            for word in range(words):
                involved = masks[stays * words + word] | masks[lowered * words + word]
                beside = masks[raised * words + word]
                kept = involved & (masks[top * words + word] | beside)
                inner_terms *= powers[64 * word + involved.bit_count()]
                inner_writes *= powers[64 * word + kept.bit_count()]
                top_terms *= powers[64 * word + (kept | beside).bit_count()]
            draw = (state >> (RANDOM_BITS - 2 - DRAW_BITS)) & ((1 << DRAW_BITS) - 1)
            # The square of this stands for the exponential of the temperature times the draw.
            slack = 1 + 0.5 * temperature * self.exponentials[draw]
            before = terms[inner] + writes[inner] + terms[top]
            if inner_terms + inner_writes + top_terms <= before * slack * slack:
                parts[moved], parts[2 * top + 1 - side] = lowered, raised
                terms[inner], writes[inner], terms[top] = inner_terms, inner_writes, top_terms
                for word in range(words):
                    involved = masks[stays * words + word] | masks[lowered * words + word]
                    needed = masks[top * words + word] | masks[raised * words + word]
                    masks[inner * words + word] = involved & needed
        self.random.state[0] = state
