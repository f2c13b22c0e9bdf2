"""Changes of a fold's summed labels, by which it visits only the terms that its views hold.

A coordinate of size 1 is an equation between labels. A band has one, which ties its row to its
column and its diagonal. A fold *onto* a view has one for each axis of the array behind that view,
as the gradient and the marginals of windows need. Solving an equation removes a summed label.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from contract.ir.indices import Coordinate, Index
from contract.ir.program import Buffer, Labels, ProgramBuilder, View, row_major
from contract.ir.reducers.tangents import Formula, copy


class Terms(NamedTuple):
    """The inputs and the summed labels of a fold."""

    inputs: tuple[View, ...]
    summed: Labels
    removed: Mapping[int, Index]
    """The index, in the present labels, of each label that was once summed."""

    def substituted(self, indices: Mapping[int, Index], sizes: Sequence[int]) -> Terms:
        """The same terms with other labels. Those replaced keep their ranges, as conditions."""
        ranges = [Coordinate(index, sizes[label]) for label, index in indices.items()]
        inputs = [view.substituted(indices, sizes) for view in self.inputs]
        removed = {k: index.substituted(indices, sizes) for k, index in self.removed.items()}
        summed = tuple(label for label in self.summed if label not in indices)
        return Terms(tuple(inputs), summed, {**removed, **indices}).given(ranges, sizes)

    def given(self, conditions: Sequence[Coordinate], sizes: Sequence[int]) -> Terms:
        """Only those terms that meet these conditions."""
        known = {(x.index, x.size) for view in self.inputs for x in view.coordinates}
        new = [x for x in conditions if (x.index, x.size) not in known]
        if not (new := [x._replace(pitch=0) for x in new if not x.always_holds(sizes)]):
            return self
        # Each part of an operand takes them, since a derivative may read one part alone.
        first = max(self.inputs, key=lambda view: (bool(view.coordinates), bool(view.labels)))
        inputs = (
            x.through((*x.coordinates_in(sizes), *new)) if x.coordinates or x is first else x
            for x in self.inputs
        )
        return self._replace(inputs=tuple(inputs))


def solved(builder: ProgramBuilder, inputs: Sequence[View], kept: Labels, summed: Labels) -> Terms:
    """A fold's terms, without the summed labels that equations fix, and in the same order.

    A label of an input that is neither kept nor summed, as a band's diagonal is, is summed too.
    """
    terms, sizes = Terms(tuple(inputs), summed, {}), builder.sizes
    if not any(view.coordinates for view in inputs):
        return terms
    every = dict.fromkeys(label for view in inputs for label in view.labels)
    hidden = tuple(label for label in every if label not in kept + summed)
    terms = terms._replace(summed=summed + hidden)
    heirs: list[int] = []
    while found := _solvable(terms, sizes, heirs):
        label, index = found
        order = list(terms.summed)
        heir = next(
            (k for k in index.labels if k in hidden and k in order and k not in heirs), None
        )
        terms = terms.substituted({label: index}, sizes)
        if heir is None or label in hidden:
            continue
        # The diagonal takes the removed label's place and direction, so that ties keep their order.
        heirs.append(heir)
        order.remove(heir)
        order[order.index(label)] = heir
        table = dict(index.tables).get(heir, (0, index.step(heir)))
        if table[0] > table[-1]:
            terms = terms.substituted({heir: Index.of(heir, -1, sizes[heir] - 1)}, sizes)
        terms = terms._replace(summed=tuple(order))
    return terms


def _solvable(terms: Terms, sizes: Sequence[int], spared: list[int]) -> tuple[int, Index] | None:
    """A summed label that an equation fixes, with its index. The longest and the last go first."""
    equations = [x.index for view in terms.inputs for x in view.coordinates if x.size == 1]
    free = set(terms.summed) - _looked_up(terms) - set(spared)
    found = [
        (label, Index.of(label) - equation * step)
        for equation in equations
        for label, step in equation.steps
        if abs(step) == 1 and label in free
    ]
    return max(found, key=lambda x: (sizes[x[0]], terms.summed.index(x[0])), default=None)


def _looked_up(terms: Terms) -> set[int]:
    return {k for view in terms.inputs for x in view.coordinates for k, _ in x.index.tables}


def fold_onto(
    builder: ProgramBuilder, reducer: Any, inputs: Sequence[View], target: View, labels: Labels
) -> tuple[View, ...]:
    """Add a fold with a result for each entry of the array behind `target`, and return them.

    The terms are those of all `labels`, and each goes to the entry that `target` reads for it.
    """
    sizes = builder.sizes
    others = tuple(label for label in labels if label not in target.labels)
    if not target.coordinates:
        terms = solved(builder, inputs, target.labels, others)
        return builder.fold(reducer, terms.inputs, target.labels, terms.summed)
    terms = Terms(tuple(inputs), tuple(dict.fromkeys(labels + target.labels)), {})
    terms, axes = terms.given([x for x in target.coordinates if not x.pitch], sizes), []
    for coordinate in target.axes:
        terms, own = _along(builder, terms, coordinate.substituted(terms.removed, sizes))
        axes.append(own)
    kept = tuple(label for own in axes for label in own)
    terms = solved(builder, terms.inputs, kept, terms.summed)
    results = builder.fold(reducer, terms.inputs, kept, terms.summed)
    if len(kept) == len(axes):
        return results
    # An axis that has one label keeps it, so that a batch that is cut across devices stays cut.
    cropped = tuple(
        own[0] if len(own) == 1 else builder.label(x.size) for own, x in zip(axes, target.axes)
    )
    padded = tuple(map(builder.extent, axes))
    return tuple(_cropped(builder, view, padded, cropped) for view in results)


def _along(builder: ProgramBuilder, terms: Terms, axis: Coordinate) -> tuple[Terms, Labels]:
    """The labels that a fold keeps for one axis of its result, and its terms in those."""
    sizes, index = builder.sizes, axis.index
    if (whole := axis.whole_label(sizes)) in terms.summed:
        return terms._replace(summed=tuple(k for k in terms.summed if k != whole)), (whole,)
    steps = sorted(index.steps, key=lambda pair: -sizes[pair[0]])
    is_window = 0 < len(steps) <= 2 and not index.tables and all(step > 0 for _, step in steps)
    free = set(terms.summed) - _looked_up(terms)
    if is_window and steps[0][1] > 1 and free >= set(index.labels):
        return _by_phases(builder, terms, axis, *steps)
    own = builder.label(axis.size)
    if len(index.labels) == len(index.tables) == 1 and index.labels[0] in terms.summed:
        (label,), places = index.labels, np.array(index.tables[0][1]) + index.start
        if not steps and sorted(places) == list(range(axis.size)):  # The table is a permutation.
            inverse = Index.lookup(own, np.argsort(places).tolist())
            return terms.substituted({label: inverse}, sizes), (own,)
    return terms.given([Coordinate(index - Index.of(own), 1)], sizes), (own,)


def _by_phases(
    builder: ProgramBuilder,
    terms: Terms,
    axis: Coordinate,
    window: tuple[int, int],
    entry: tuple[int, int] | None = None,
) -> tuple[Terms, Labels]:
    """For an axis that strided windows slide along, given as pairs of a label and its step.

    A position is `block * stride + phase`. Only some of a window's entries can fall on a phase,
    and those are evenly spaced.
    """
    (label, stride), (inner, dilation) = window, entry or (builder.label(1), 1)
    sizes, start, common = builder.sizes, axis.index.start, math.gcd(stride, dilation)
    period, count = stride // common, sizes[inner]
    block, phase = builder.label(-(-axis.size // stride)), builder.label(stride)
    turn = builder.label(-(-count // period))
    first_at = {(start + k * dilation) % stride: k for k in range(period)}
    firsts = [first_at.get(at, count) for at in range(stride)]
    shifts = [(at - start - k * dilation) // stride for at, k in enumerate(firsts)]
    indices = {
        inner: Index.lookup(phase, firsts) + Index.of(turn, period),
        label: Index.lookup(phase, shifts) + Index.of(block) - Index.of(turn, dilation // common),
    }
    terms = terms._replace(summed=(turn, *terms.summed))
    return terms.substituted(indices, sizes), (block, phase)


def _cropped(builder: ProgramBuilder, view: View, padded: tuple[int, ...], labels: Labels) -> View:
    """The entries that `labels` reach in a new result, whose buffer is given the shape `padded`."""
    builder.buffers[view.buffer] = Buffer(padded, view.dtype)
    view = View(view.buffer, view.dtype, labels, row_major(padded))
    if padded == builder.shape(labels):
        return view
    source = view.through(tuple(map(Coordinate, map(Index.of, labels), padded, view.strides)))
    reducer = Formula(copy, (view.dtype,), view.dtype, is_linear=True)
    return builder.fold(reducer, [source], labels, ())[0]
