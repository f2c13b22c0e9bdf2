"""The kernel of a lattice: each stripe's forward pass, then a backward pass or a trace-back.

Its views are the bounds, the inputs, the lattice's results, and two that tasks share if they are
stages of one group: the counters of their progress, and each group's memory.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from contract.backends.cpu.recurrences.lattice.arrays import Gradient, Input
from contract.backends.cpu.recurrences.lattice.front import Front, Progress, take_over
from contract.backends.cpu.recurrences.lattice.memory import Design
from contract.backends.cpu.recurrences.lattice.stripes import Stripes
from contract.backends.cpu.recurrences.lattice.trace_back import trace_back
from contract.backends.cpu.recurrences.lattice.transposes import TILE, clearing
from contract.backends.cpu.runtime.heap import Heap
from contract.backends.cpu.runtime.launch import DONE, views
from contract.backends.llvm.arithmetic import Bindings
from contract.backends.llvm.builder import BOOL, I32, I64, Function, Value
from contract.backends.llvm.memory import CACHE_LINE, Pointer, stack
from contract.backends.llvm.operations import FUSING, convert, evaluate
from contract.ir.lattice.passes import dependents
from contract.ir.tracing import weight
from semiring.expression import Expression, walk

_BYTE = np.dtype("uint8")
_SHORT = 32
"""A core overlaps successive vectors by itself if each takes at most this many instructions."""
_MASKS_MATTER = 80
"""A cell of at most this many instructions gets a second loop, with no masks, for the interior."""


def build(design: Design) -> Function:
    return _Kernel(design).build()


def build_reset() -> Function:
    """A kernel that sets the counters to 0. Its words are their view's number, and their bytes."""
    function = Function("kernel", 3)
    addresses, words = map(Pointer.to, function.args[:2])
    function.call_subroutine(clearing(), [addresses[words[0]], addresses[words[0]] + words[1]])
    return function


class _Kernel:
    def __init__(self, design: Design) -> None:
        function = self.function = Function("kernel", 3)
        self.design, self.passes, self.lanes = design, design.passes, design.tiling.lanes
        self.vectors, cell = range(design.tiling.vectors), design.cell
        self.record = design.kept
        addresses, words, self.task = function.args
        moving = design.seed.inputs if design.seed else ()
        values, slopes = cell.value_dtypes, [cell.inputs[i] for i in moving]
        groups = cell.inputs, values, [BOOL], [I32] * design.traces_back, slopes
        (bounds,), inputs, self.values, (self.suspects,), self.paths, gradients, shared = views(
            addresses, (I32,), *map(tuple, groups), (I64, _BYTE)
        )
        self.counters, self.shared_memory = shared
        stripes = self.stripes = Stripes(function, design.tiling, Pointer.to(words), bounds)
        self.sizes, self.is_shared = stripes.sizes, stripes.sizes.share.equals(0)
        # A gradient passes through the tile of its input, which the backward pass does not read.
        tile = TILE * design.tiling.vectors * self.lanes
        room = [(x.dtype, tile * by_cell) for x, by_cell in zip(inputs, design.by_cell)]
        self.heap = Heap(function, [*room, (_BYTE, self.is_shared.select(0, self.sizes.scratch))])
        tiles = [x if by_cell else None for x, by_cell in zip(self.heap.arrays, design.by_cell)]
        self.inputs = [Input(stripes, 1 + i, x, tiles[i]) for i, x in enumerate(inputs)]
        self.gradients = [
            Gradient(stripes, 1 + len(inputs) + k, x, tiles[i])
            for k, (i, x) in enumerate(zip(moving, gradients))
        ]
        self.found = function.variable(function.constant(0, I32, self.lanes))

    def build(self) -> Function:
        function, sizes, is_shared = self.function, self.sizes, self.is_shared
        first = is_shared.select(self.task // sizes.stages, self.task * sizes.share)
        since = is_shared.select(self.task % sizes.stages, 0)
        with function.loop(first, sizes.groups.min(first + sizes.share.max(1))) as group:
            self._enter(group)
            with function.loop(since, is_shared.select(since + 1, sizes.stages)) as stage:
                counter = self.counters + self.task * (CACHE_LINE // I64.itemsize)
                self.progress = Progress(counter, is_shared, stage.equals(0))
                with function.either(stage < sizes.stripes) as otherwise:
                    self._forward(stage)
                    otherwise()
                    if self.design.seed is not None:
                        self._backward(sizes.stages - 1 - stage)
                    elif self.design.traces_back:
                        self.progress.wait()
                        trace_back(self.design, self.stripes, self.firsts, self.kept, *self.paths)
                self.progress.finish()
        self.suspects[self.task] = self.found.get().differs(0).any()
        self.heap.leave(DONE)
        return function

    def _enter(self, group: Value) -> None:
        self.stripes.enter_group(group)
        for array in *self.inputs, *self.gradients:
            array.enter_group()
        sizes = self.sizes
        shared = (self.shared_memory + group * sizes.scratch).address.round_up(CACHE_LINE)
        memory = self.heap.arrays[-1].unless(self.is_shared, Pointer.to(shared, _BYTE))
        starts = self.design.scratch(sizes.columns, sizes.stripes, sizes.times)
        *self.borders, firsts, self.kept = (memory + start for start in starts[:-1])
        self.firsts = Pointer.to(firsts.address)

    def _forward(self, stripe: Value) -> None:
        function, stripes, passes, cell = self.function, self.stripes, self.passes, self.design.cell
        stripes.enter_stripe(stripe)
        self.firsts[stripe] = stripes.first
        for array in self.inputs:
            array.enter_stripe()
        front = Front(stripes, cell.blank, cell.reads, self.borders[0], is_backward=False)
        with function.when(stripe.equals(0)):
            front.clear_border()
            with function.loop(0, stripes.tiling.items) as lane:
                for view, slot in zip(self.values, cell.value):
                    view[stripes.item[lane]] = cell.blank[slot]
        fixed, suspects = self._fixed_along_rows()
        values = [stack(function, cell.slots[slot], self.lanes) for slot in cell.value]

        def step(t: Value, is_interior: bool = False) -> None:
            now, cases = t.resize(I32).splat(self.lanes), []
            for vector in self.vectors:
                flags = stripes.interior_flags() if is_interior else stripes.flags(vector, now)
                known = dict(zip(passes.sources + passes.flags, front.sources(vector) + flags))
                cases.append(fixed[vector] | known | self._in_tiles(t - first, vector))
            self._evaluate(passes.slots + suspects + passes.kept, cases)
            self._note([known[x] & known[passes.flags[0]] for known in cases for x in suspects])
            for vector, known in enumerate(cases):
                at = self._kept_at(stripe, t, vector)
                for i, each in enumerate(passes.kept):
                    self.record.store(at, i, known[each])
            front.advance([[known[x] for x in passes.slots] for known in cases])
            if is_interior:
                return
            with function.when(stripes.last.load(self.lanes).equals(now).any()):
                for vector, known in enumerate(cases):
                    is_last = stripes.flags(vector, now)[-1]
                    for value, slot in zip(values, cell.value):
                        own = known[passes.slots[slot]]
                        value.store(is_last.select(own, value.reload(self.lanes)))

        # A backward pass reads what the rows below a grid have kept, so those need their masks.
        has_interior = self.design.seed is None and weight(walk(passes.slots)) <= _MASKS_MATTER
        inner = functools.partial(step, is_interior=True) if has_interior else None
        with front.tiles(self.progress) as (first, count):
            if passes.kept:
                with function.when(self.is_shared):
                    nbytes = TILE * len(self.vectors) * self.record.bytes
                    take_over(self._kept_at(stripe, first, 0), nbytes)
            for array in self.inputs:
                array.pack(first, count)
            front.each_time(self.progress, step, inner)
        with function.loop(0, self.lanes) as lane, function.when(stripes.last[lane] >= 0):
            for view, value in zip(self.values, values):
                view[stripes.item[lane]] = convert(value[lane], view.dtype)

    def _fixed_along_rows(self) -> tuple[list[Bindings], Expression]:
        """What each vector knows before its first time, and the suspects that it cannot know."""
        passes, pairs = self.passes, list(zip(self.passes.inputs, self.inputs))
        roots = passes.slots + passes.suspects + passes.kept
        varying = (*passes.sources, *passes.flags, *(x for x, array in pairs if array.tile))
        late = dependents(roots, varying)
        early = tuple(x for x in walk(roots, lambda x: x not in late) if x not in late)
        cases = [
            {x: array.of_rows(v) for x, array in pairs if not array.tile} for v in self.vectors
        ]
        self._evaluate(early, cases)
        for vector, known in enumerate(cases):
            is_live = (self.stripes.end + vector * self.lanes).load(self.lanes) > 0
            self._note([known[x] & is_live for x in passes.suspects if x not in late])
        return cases, tuple(x for x in passes.suspects if x in late)

    def _in_tiles(self, step: Value, vector: int) -> Bindings:
        pairs = zip(self.passes.inputs, self.inputs)
        return {x: array.in_tile(step, vector).load(self.lanes) for x, array in pairs if array.tile}

    def _note(self, suspects: Sequence[Value]) -> None:
        if suspects:
            is_found = functools.reduce(operator.or_, suspects)
            self.found.set(self.found.get() | is_found.cast("sext", I32))

    def _backward(self, stripe: Value) -> None:
        function, stripes, passes = self.function, self.stripes, self.passes
        stripes.enter_stripe(stripe)
        front = Front(stripes, *self.design.messages, self.borders[1], is_backward=True)
        with function.when(stripe.equals(self.sizes.stripes - 1)):
            self.progress.wait()
            front.clear_border()
        for array in self.gradients:
            array.enter_stripe()

        def step(t: Value) -> None:
            now, cases = t.resize(I32).splat(self.lanes), []
            for vector in self.vectors:
                at = self._kept_at(stripe, t, vector)
                kept = [self.record.load(at, i) for i in range(len(passes.kept))]
                given = *front.sources(vector), *stripes.flags(vector, now), *kept
                cases.append(dict(zip(passes.received + passes.flags + passes.kept, given)))
            self._evaluate(passes.sent + passes.gradients, cases)
            for vector, known in enumerate(cases):
                for each, array in zip(passes.gradients, self.gradients):
                    array.take(t - first, vector, known[each])
            front.advance([[known[x] for x in passes.sent] for known in cases])

        with front.tiles(self.progress) as (first, count):
            front.each_time(self.progress, step, None)
            for array in self.gradients:
                array.unpack(first, count)
        for array in self.gradients:
            array.leave_stripe()

    def _kept_at(self, stripe: Value, t: Value, vector: int) -> Pointer:
        time, size = stripe * self.sizes.times - self.stripes.first + t, self.record.bytes
        return self.kept + time * (len(self.vectors) * size) + vector * size

    def _evaluate(self, roots: Expression, cases: list[Bindings]) -> None:
        """Add `roots` to the bindings of each vector. Long expressions are interleaved."""

        def strand(known: Bindings) -> None:
            evaluate(self.function, roots, known, self.lanes, FUSING)

        strands = [functools.partial(strand, known) for known in cases]
        if weight(walk(roots, cases[0].__contains__)) > _SHORT:
            self.function.interleaved(strands)
        else:
            for each in strands:
                each()
