"""Orders for a contraction whose *outer* labels are reduced after its other, *inner* labels.

An outer label can be reduced only in a value that holds no inner label. So the operands that inner
labels connect are contracted first, and the results form a second network, of outer labels.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from contract.order.network import Labels, Pair

Order = Callable[[Sequence[Labels], Labels], Sequence[Pair]]
"""From the labels of some operands and of their output to pairwise steps."""


def inner_first(
    inputs: Sequence[Labels], output: Labels, outer: Collection[int], order: Order
) -> list[Pair]:
    """Order each group of operands that inner labels connect, and then the groups' results."""
    lasting = {*outer, *output}
    steps: list[Pair] = []

    def contract(values: Sequence[int], labels: Sequence[Labels], kept: Labels) -> int:
        numbers = list(values)
        for first, second in order(labels, kept):
            numbers.append(len(inputs) + len(steps))
            steps.append((numbers[first], numbers[second]))
        return numbers[-1]

    results, boundaries = [], []
    for group in _connected(inputs, lasting):
        labels = [inputs[operand] for operand in group]
        boundaries.append(tuple(sorted(lasting.intersection(x for own in labels for x in own))))
        results.append(contract(group, labels, boundaries[-1]))
    contract(results, boundaries, output)
    return steps


def _connected(inputs: Sequence[Labels], ignored: Collection[int]) -> list[list[int]]:
    """The operands in groups that share labels other than the `ignored` ones."""
    holders = defaultdict(list)
    for operand, labels in enumerate(inputs):
        for label in labels:
            if label not in ignored:
                holders[label].append(operand)
    groups, seen = [], set()
    for start in range(len(inputs)):
        if start in seen:
            continue
        group = [start]
        seen.add(start)
        for operand in group:
            for label in inputs[operand]:
                found = [other for other in holders.pop(label, ()) if other not in seen]
                seen.update(found)
                group += found
        groups.append(sorted(group))
    return groups
