"""`Actions`: a list of products, each of which is one program or one fold over edges.

A program cannot read a sparse operand, so these take its place in a contraction that has one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from contract.backends.choice import scratch_bytes
from contract.backends.cpu.sparse.entry import why_no_kernel
from contract.backends.xla.edges import terms_held
from contract.execution.contraction import Contraction
from contract.execution.operations import unchanged_map
from contract.execution.sparse.listed import Listed
from contract.execution.sparse.onto_edges import OntoEdges
from contract.execution.sparse.steps import SparseStep
from contract.execution.steps import Step, make_steps
from contract.execution.sweeps import marginals
from contract.ir.program import Labels
from contract.operands.adjacency import Pattern
from semiring.elements import Parts
from semiring.monoid import Mapper

_PLAIN_COPIES = 8
"""How many arrays of the terms that it holds a step on edges may keep at once, outside kernels."""


class OntoStored(NamedTuple):
    """The marginals of the windows or the band that are operand `place` of a contraction."""

    contraction: Contraction
    place: int


class Action(NamedTuple):
    """It reads the values `sources`, of which a sparse one comes first, and makes one more."""

    sources: tuple[int, ...]
    work: Contraction | SparseStep | OntoEdges | OntoStored
    labels: Labels

    @property
    def terms(self) -> int:
        work = self.work
        if isinstance(work, SparseStep | OntoEdges):
            return work.arithmetic.extent((*work.items, work.listed.edge, *work.width))
        return (work if isinstance(work, Contraction) else work.contraction).terms(0)

    @property
    def why_plain(self) -> str | None:
        """Why a fold over edges takes the plain lowering, if it does."""
        assert isinstance(self.work, SparseStep | OntoEdges)
        target = self.work.arithmetic.target
        return why_no_kernel(self.work.reducer, target, target.platform)

    @property
    def scratch_bytes(self) -> int:
        """The temporaries other than the result."""
        work = self.work
        if isinstance(work, Contraction):
            return scratch_bytes(work.program, work.target, by_dots=work.uses_dot)
        if isinstance(work, OntoStored):
            programs = marginals.programs(work.contraction)
            return sum(scratch_bytes(each, work.contraction.target) for each in programs)
        own, edges = work.arithmetic, work.arithmetic.sizes[work.listed.edge]
        held = own.extent(work.items) * terms_held(edges, own.extent(work.width)) * _PLAIN_COPIES
        entries = work.copied + (held if self.why_plain or not work.is_product else 0)
        is_moved = self.labels != tuple(k for k in work.labels if k in self.labels)
        return (entries + own.extent(work.labels) * is_moved) * own.algebra.itemsize

    def laid_out(self, parts: Parts) -> Parts:
        """A `SparseStep`'s results with the axes `labels`. Any others have size 1."""
        work = self.work
        assert isinstance(work, SparseStep)
        order = sorted(work.labels, key=(*self.labels, *work.labels).index)
        axes, shape = list(map(work.labels.index, order)), work.arithmetic.shape(self.labels)
        return tuple(x.transpose(axes).reshape(shape) for x in parts)

    def run(self, inputs: list[Parts], patterns: Mapping[int, Pattern], captured: Parts) -> Parts:
        work = self.work
        if isinstance(work, Contraction):
            return work.value(inputs, captured_by(work, captured))
        if isinstance(work, OntoStored):
            return marginals.marginals(work.contraction, inputs, captured)[work.place]
        found = work.run(patterns[self.sources[0]], inputs, captured)
        return self.laid_out(found) if isinstance(work, SparseStep) else found


def captured_by(work: Contraction, captured: Parts) -> Parts:
    """Its captured values. The sum after a `map` lacks those of the map."""
    of_map = work.mapper.operator.captured if work.mapper else ()
    return captured[: len(work.algebra.captured + of_map)]


class Actions:
    """The operands are the first values, and each action makes the next."""

    def __init__(self, contraction: Contraction, listed: Mapping[int, Listed]) -> None:
        self.listed, self.layouts = listed, contraction.layouts
        self.labels, self.actions = list(contraction.inputs), list[Action]()
        self._count, self._real = len(self.labels), set().union(*self.labels)
        self.arithmetic = replace(contraction, inputs=(), output=(), steps=(), layouts={})

    def multiply(self, sources: Sequence[int], kept: Labels) -> int:
        """The product of one or two values, summed over the labels that are not `kept`."""
        if (at := next((i for i in sources if i in self.listed), None)) is None:
            return self._dense(self.arithmetic, sources, kept)
        others = [self.made_dense(i) for i in sources if i != at]
        dense = self.labels[others[0]] if others else None
        step = SparseStep.of(self.arithmetic, self.listed[at], dense, at == sources[0], kept)
        labels = tuple(label for label in step.labels if label in self._real)
        if set(labels) == set(kept):
            return self.add([at, *others], step, kept)
        own = self.arithmetic
        if own.mapper:  # The map has been applied, and what is left is only to reduce.
            own = replace(own, mapper=Mapper(unchanged_map(own.algebra), (own.algebra.dtypes,)))
        return self._dense(own, [self.add([at, *others], step, labels)], kept)

    def made_dense(self, value: int) -> int:
        return self.multiply([value], self.labels[value]) if value in self.layouts else value

    def in_turn(self, sources: Sequence[int], kept: Labels) -> Contraction:
        """The contraction of some values that are not sparse, from left to right."""
        inputs, count = tuple(self.labels[i] for i in sources), len(sources)
        pairs = [(count + i - 1 if i else 0, i + 1) for i in range(count - 1)]
        steps = make_steps(inputs, kept, self.arithmetic.sizes, lambda _: pairs)
        return self._contraction(self.arithmetic, sources, kept, steps)

    def add(self, sources: Sequence[int], work: Any, labels: Labels) -> int:
        self.actions.append(Action(tuple(sources), work, labels))
        self.labels.append(labels)
        return len(self.labels) - 1

    def needed(self, results: Sequence[int]) -> dict[int, Action]:
        """The actions on which these values depend, in order, by the value that each makes."""
        wanted, every = set(results), dict(enumerate(self.actions, self._count))
        for value, action in reversed(every.items()):
            wanted.update(action.sources if value in wanted else ())
        return {value: action for value, action in every.items() if value in wanted}

    def scratch_bytes(self, results: Sequence[int]) -> int:
        """An upper bound on the temporaries, if all the values are kept."""
        needed, own = self.needed(results), self.arithmetic
        kept = sum(own.extent(action.labels) for i, action in needed.items() if i not in results)
        return kept * own.algebra.itemsize + max(x.scratch_bytes for x in needed.values())

    def run(
        self,
        results: Sequence[int],
        operands: Sequence[Parts],
        run_one: Callable[[Action, list[Parts]], Parts],
    ) -> dict[int, Parts]:
        """The operands, these values, and those on the way to them."""
        values = dict(enumerate(operands))
        for value, action in self.needed(results).items():
            values[value] = run_one(action, [values[i] for i in action.sources])
        return values

    def _dense(self, arithmetic: Contraction, sources: Sequence[int], kept: Labels) -> int:
        inputs = tuple(self.labels[i] for i in sources)
        summed = tuple(k for k in dict.fromkeys(sum(inputs, ())) if k not in kept)
        step = Step(tuple(range(len(sources))), inputs, kept, summed)
        return self.add(sources, self._contraction(arithmetic, sources, kept, (step,)), kept)

    def _contraction(
        self, arithmetic: Contraction, sources: Sequence[int], kept: Labels, steps: tuple[Step, ...]
    ) -> Contraction:
        inputs = tuple(self.labels[i] for i in sources)
        layouts = {at: self.layouts[i] for at, i in enumerate(sources) if i in self.layouts}
        return replace(arithmetic, inputs=inputs, output=kept, steps=steps, layouts=layouts)
