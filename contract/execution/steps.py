"""From an order of pairs to steps that know their labels and the layout of their results."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from contract.errors import PlanError
from contract.figures import humanize
from contract.ir.program import Labels

_LONG = 16
"""The size from which a label fills a vector by itself: 16 lanes of float32 in AVX-512."""
_WIDEST, _MOST_WIDE_LABELS = 64, 1 << 19
"""A step with more than 64 labels can never run. Once such steps have this many labels in all,
planning stops, since it would take many seconds only to give the figures for a refusal."""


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
    holders = dict(Counter(itertools.chain(output, *inputs)))
    values, wide_labels = list(inputs), 0
    sources: list[tuple[int, ...]] = []
    sums: list[Labels] = []

    def step(*ids: int, waiting: Collection[int] = ()) -> int:
        nonlocal wide_labels
        labels, summed = values[ids[0]], []
        if len(ids) > 1:
            for label in set(labels).intersection(values[ids[1]]):
                holders[label] -= 1
            labels = tuple(dict.fromkeys(labels + values[ids[1]]))
        if len(labels) > _WIDEST and (wide_labels := wide_labels + len(labels)) > _MOST_WIDE_LABELS:
            raise _hopeless(labels, sizes)
        if 1 in map(holders.__getitem__, labels):
            summed = [label for label in labels if holders[label] == 1 and label not in waiting]
            labels = tuple([label for label in labels if holders[label] > 1 or label in waiting])
        sources.append(ids)
        sums.append(tuple(summed))
        values.append(labels)
        return len(values) - 1

    def alone(i: int, waiting: Collection[int] = ()) -> int:
        """The value after a step that sums what only it has, if there is any such label."""
        for label in values[i]:
            if holders[label] == 1 and label not in waiting:
                return step(i, waiting=waiting)
        return i

    ids = [alone(i, outer) for i in range(len(inputs))]
    pairs = order(leaves := tuple(map(values.__getitem__, ids)))
    early = _below_inner_labels(leaves, pairs, {*output, *outer}) if outer else set()
    if outer:
        ids = [i if at in early else alone(i) for at, i in enumerate(ids)]
    for a, b in pairs:
        made = step(ids[a], ids[b], waiting=outer if a in early else ())
        ids.append(alone(made) if a in early and len(ids) not in early else made)
    if not sources:
        step(0)

    # A result has its long axes innermost, and the short one that is summed next outermost.
    in_turn = [*itertools.chain(*map(sorted, sums)), *output]
    place = {k: i if sizes[k] < _LONG else len(in_turn) for i, k in enumerate(in_turn)}.__getitem__
    values[len(inputs) :] = [tuple(sorted(x, key=place)) for x in values[len(inputs) : -1]]
    values.append(output)
    steps = []
    for pair, kept, summed in zip(sources, values[len(inputs) :], sums):
        labelled = tuple(map(values.__getitem__, pair))
        if len(summed) > 1:
            summed = tuple(filter(set(summed).__contains__, dict.fromkeys(sum(labelled, ()))))
        steps.append(Step(pair, labelled, kept, summed))
    return tuple(steps)


def _hopeless(labels: Labels, sizes: Sequence[int]) -> PlanError:
    terms = humanize(math.prod([sizes[label] for label in labels]))
    return PlanError(
        f"no plan is made, since very many steps have over {_WIDEST} labels and could never run. "
        f"One has {len(labels)} labels, or {terms} terms. If optimize= chose this order, leave "
        "it out. Otherwise the network is too large for an exact answer."
    )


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
