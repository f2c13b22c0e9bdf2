"""The cheapest order of a few operands, by dynamic programming over their subsets."""

import itertools
import math
from collections.abc import Sequence

from contract.order.network import TERM_COST, WRITE_COST, Network, Pair


def exact_work(count: int) -> float:
    """About how many microseconds `cheapest_steps` takes on `count` operands, at most."""
    return 0.15 * 3.0**count


def cheapest_steps(network: Network, densities: Sequence[float] = ()) -> list[Pair]:
    """Try every way to split every subset in two, outer products included.

    A subset of the operands is a bit mask, so its parts come before it in counting order.
    `densities` may give the share of each operand's entries that it stores, and a step visits.
    """
    count, sizes = network.count, network.sizes.tolist()
    inputs = [frozenset(network.entries[a:b]) for a, b in itertools.pairwise(network.starts)]
    output = frozenset(itertools.compress(itertools.count(), network.is_output))

    def size(labels: frozenset[int]) -> float:
        return math.prod(map(sizes.__getitem__, labels))

    everything = (1 << count) - 1
    mentioned: list[frozenset[int]] = [frozenset()]
    for labels in inputs:
        mentioned += [earlier | labels for earlier in mentioned]

    shares = [1.0] * (everything + 1)
    for operand, density in enumerate(densities):
        shares[1 << operand] = density
    fewest = min(shares)

    held = list(mentioned)
    costs = [0.0] * (everything + 1)
    splits = [0] * (everything + 1)
    for subset in range(3, everything + 1):
        others = subset & (subset - 1)
        if not others:
            continue
        held[subset] = mentioned[subset] & (mentioned[everything ^ subset] | output)
        elements = size(held[subset])
        least_step = TERM_COST * elements * fewest
        best, splits[subset] = math.inf, others
        # Leaving the lowest operand out of `part` meets each split once.
        part = others
        while part:
            rest = subset ^ part
            cost = costs[part] + costs[rest]
            if cost + least_step < best:
                cost += TERM_COST * size(held[part] | held[rest]) * min(shares[part], shares[rest])
                if shares[part] < 1 and shares[rest] < 1:  # One of the two is made dense.
                    cost += WRITE_COST * size(held[part])
                if cost < best:
                    best, splits[subset] = cost, part
            part = (part - 1) & others
        costs[subset] = best + WRITE_COST * elements

    steps: list[Pair] = []

    def build(subset: int) -> int:
        if not splits[subset]:
            return subset.bit_length() - 1
        steps.append((build(subset ^ splits[subset]), build(splits[subset])))
        return count + len(steps) - 1

    build(everything)
    return steps
