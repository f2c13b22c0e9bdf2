"""From an order of pairs to steps that know their labels and the layout of their results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from contract.ir.program import Labels

_LONG = 16
"""The size from which a label fills a vector by itself: 16 lanes of float32 in AVX-512."""


class Step(NamedTuple):
    """A contraction of one or two values. Operands are values 0 to n - 1; step s makes n + s."""

    sources: tuple[int, ...]
    inputs: tuple[Labels, ...]
    kept: Labels
    summed: Labels


def make_steps(
    inputs: Sequence[Labels],
    output: Labels,
    sizes: Sequence[int],
    order: Callable[[tuple[Labels, ...]], Sequence[tuple[int, int]]],
    outer: Collection[int] = (),
) -> tuple[Step, ...]:
    """Sum what only one operand has, then pair values as `order` says, given their labels.

    The `outer` labels wait until no step above sums another label, and get steps of their own.
    """
    holders = Counter(label for labels in (*inputs, output) for label in labels)
    values = list(inputs)
    sources: list[tuple[int, ...]] = []
    summed_at = {label: 2 * len(inputs) + i for i, label in enumerate(output)}

    def step(*ids: int, waiting: Collection[int] = ()) -> int:
        for i in ids:
            holders.subtract(values[i])
        labels = dict.fromkeys([label for i in ids for label in values[i]])
        kept = tuple([label for label in labels if holders[label] or label in waiting])
        holders.update(kept)
        summed_at.update({label: len(sources) for label in labels if not holders[label]})
        sources.append(ids)
        values.append(kept)
        return len(values) - 1

    def alone(i: int, waiting: Collection[int] = ()) -> int:
        """The value after a step that sums what only it has, if there is any such label."""
        has_own = any(holders[label] == 1 and label not in waiting for label in values[i])
        return step(i, waiting=waiting) if has_own else i

    ids = [alone(i, outer) for i in range(len(inputs))]
    pairs = order(leaves := tuple(values[i] for i in ids))
    early = _below_inner_labels(leaves, pairs, {*output, *outer}) if outer else set()
    if outer:
        ids = [i if at in early else alone(i) for at, i in enumerate(ids)]
    for a, b in pairs:
        made = step(ids[a], ids[b], waiting=outer if a in early else ())
        ids.append(alone(made) if a in early and len(ids) not in early else made)
    if not sources:
        step(0)

    steps = []
    for position, pair in enumerate(sources):
        labelled = tuple([values[i] for i in pair])
        made = len(inputs) + position
        is_last = made == len(values) - 1
        values[made] = kept = (
            output if is_last else _layout(values[made], labelled, sizes, summed_at)
        )
        labels = dict.fromkeys([label for each in labelled for label in each])
        steps.append(Step(pair, labelled, kept, tuple([k for k in labels if k not in kept])))
    return tuple(steps)


def _below_inner_labels(
    leaves: Sequence[Labels], pairs: Sequence[tuple[int, int]], others: set[int]
) -> set[int]:
    """The values that lead into a pair which still holds a label that is not among `others`."""
    inner = [set(labels) - others for labels in leaves]
    holders = Counter(label for labels in inner for label in labels)
    for a, b in pairs:
        holders.subtract(inner[a] & inner[b])
        inner.append({label for label in inner[a] | inner[b] if holders[label] > 1})
    below: set[int] = set()
    for made, (a, b) in reversed(list(enumerate(pairs, len(leaves)))):
        if made in below or inner[a] or inner[b]:
            below |= {a, b}
    return below


def _layout(
    kept: Labels, inputs: tuple[Labels, ...], sizes: Sequence[int], summed_at: dict[int, int]
) -> Labels:
    """Order a result's axes: long ones innermost, and the short one summed next outermost."""
    short = sorted([k for k in kept if sizes[k] < _LONG], key=lambda k: (summed_at[k], k))
    return (*short, *[k for k in kept if sizes[k] >= _LONG])
