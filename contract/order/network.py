"""The tensor network that the search orders, and the model of an order's cost."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from contract.backends.llvm.records import Floats, Ints, Record, floats, ints

Labels = tuple[int, ...]
# The two values that a step contracts. Operands are values 0..n-1, and step s makes value n+s.
Pair = tuple[int, int]

# Nanoseconds that a step takes for each term and for each element that it writes. A step also
# has a fixed cost, but all orders have equally many steps, so it is left out.
TERM_COST = 0.3
WRITE_COST = 0.5
# No array of 2**64 elements will ever be made, so no feasible value has more labels than this.
HOPELESS_BITS = 64
# A label's weight is the logarithm of its size in fixed point, so that running totals are exact.
WEIGHT_PER_BIT = 16


@dataclass(frozen=True)
class Network(Record):
    """`count` operands over `labels` labels. Operand i holds `entries[starts[i]:starts[i + 1]]`.

    Sizes are floats, so that the cost of an absurd order is infinite and quick to work out.
    """

    count: int
    labels: int
    starts: Ints
    entries: Ints
    sizes: Floats
    weights: Ints
    is_output: Ints

    @staticmethod
    def of(inputs: Sequence[Labels], output: Labels, sizes: Sequence[int]) -> Network:
        """Number the labels afresh, leaving out those of size 1, which are free."""
        labels = np.fromiter(itertools.chain.from_iterable(inputs), np.int64)
        owners = np.repeat(np.arange(len(inputs)), list(map(len, inputs)))
        used = [label for label in sorted(set(labels.tolist())) if sizes[label] > 1]
        kept, own = set(output), np.array([float(sizes[label]) for label in used])
        # The pairs of an operand and a label are sorted, and each is kept once.
        span, entries = len(used) + 1, np.searchsorted(used, labels)
        pairs = np.sort((owners * span + entries)[np.append(used, -1)[entries] == labels])
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        starts = np.searchsorted(pairs, np.arange(len(inputs) + 1) * span)
        return Network(
            count=len(inputs),
            labels=len(used),
            starts=ints(starts),
            entries=ints(pairs % span),
            sizes=floats(own),
            weights=ints(np.rint(WEIGHT_PER_BIT * np.log2(own))),
            is_output=ints([label in kept for label in used]),
        )


def left_to_right(count: int) -> list[Pair]:
    """The steps that fold `count` operands in the order written."""
    return [(count + operand - 2 if operand > 1 else 0, operand) for operand in range(1, count)]
