"""Packs panels, as BLIS does. A panel holds the hoisted values of one side, not its entries."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from contract.backends.cpu.packing.blocks import BlockTask
from contract.backends.cpu.packing.lanes import QUAD, LanePattern, abreast_for
from contract.backends.llvm.arithmetic import Bindings
from contract.backends.llvm.builder import BOOL, Value
from contract.backends.llvm.memory import Pointer
from contract.backends.llvm.roles import Role, mask_dtype
from contract.ir.tracing import TracedReducer, reads
from semiring.expression import Expression


class AnyFlag:
    """Notes if any flag was ever true. It holds a mask, which LLVM loops over better than bits."""

    def __init__(self, task: BlockTask, lanes: int) -> None:
        self._dtype = mask_dtype(task.reducer.dtypes[0])
        self._mask = task.function.variable(task.function.constant(0, self._dtype, lanes))

    def note(self, flags: Iterable[Value]) -> None:
        for flag in flags:
            self._mask.set(self._mask.get() | flag.cast("sext", self._dtype))

    def any(self) -> Value:
        return self._mask.get().differs(0).any()


def declining(reducer: TracedReducer, views: Iterable[int]) -> Expression:
    """The flags that are true where the reducer declines an entry of one of these inputs."""
    return tuple(flag for flag in reducer.declines if set(reads(reducer, (flag,))) <= set(views))


class Panels:
    """Packs one side of a task, in lines `pitch` apart that are read a vector at a time.

    On the right a line is one term's columns. On the left it is one row's terms.
    """

    def __init__(self, task: BlockTask, role: Role, pitch: int, buffers: Sequence[Pointer]) -> None:
        self._task, self._role, self.pitch, self._buffers = task, role, pitch, buffers
        self._nodes = task.hoisted[role]

    def pack(self, first: Value, lanes: int, skip: Value, lines: Value | int, to: Value) -> Value:
        """Pack `lanes` entries from `first` on, of `lines` lines from `skip` on.

        Returns true if the gate lets any term in. The kernel leaves if an entry is declined.
        """
        task, reducer, function = self._task, self._task.reducer, self._task.function
        views = task.inputs_in(self._role)
        declines, gate = declining(reducer, views), [i for i in views if i == reducer.gate]
        is_left = self._role is Role.LEFT
        along, across = (task.term_at, task.row_at) if is_left else (task.column_at, task.term_at)
        needed = sorted({*reads(reducer, self._nodes + declines), *gate})
        if is_left:
            pattern = {i: LanePattern.at(along[i] + first, lanes) for i in needed}
        else:
            pattern = task.column_patterns(needed, first)
        declined, alive = AnyFlag(task, lanes), AnyFlag(task, lanes)
        # The lines are more streams than the hardware follows, so prefetch the next such lines.
        ahead = {
            i: along[i][first] + (across[i][skip + 1] - across[i][skip]) * lines for i in needed
        }
        # Where either side takes long to compute, packing is a large share of a small product.
        every = task.hoisted[Role.LEFT] + task.hoisted[Role.RIGHT]
        abreast, last = abreast_for(every, QUAD), function.as_value(lines) - 1
        with function.loop(0, lines, abreast) as top:
            # The last few lines move back from the edge, and repeat if there are too few.
            top = top.min(last - (abreast - 1)).max(0) if abreast > 1 else top
            each = [top, *((top + u).min(last) for u in range(1, abreast))]
            inputs = {}
            for i in needed:
                offsets = [across[i][skip + line] for line in each]
                at = [task.starts[i] + offset for offset in offsets]
                for start in at:
                    (start + ahead[i]).prefetch()
                steps = [(y - x).equals(1) for x, y in itertools.pairwise(offsets)]
                inputs[i] = pattern[i].load(
                    at, functools.reduce(operator.and_, steps) if steps else None
                )
            known = [
                task.arithmetic.given({i: inputs[i][u] for i in needed}) for u in range(abreast)
            ]
            results = task.arithmetic.evaluate_each(self._nodes + declines, known, lanes)
            for line, values in zip(each, results):
                for buffer, value in zip(self._buffers, values):
                    (buffer + (line * self.pitch + to)).store(value.cast("sext", buffer.dtype))
                declined.note(values[len(self._nodes) :])
            alive.note(flag for i in gate for flag in inputs[i])
        task.decline_if(declined.any())
        return alive.any() if gate else function.constant(True, BOOL)

    def shifted(self, offset: Value) -> Panels:
        """The panels from an offset on."""
        return Panels(self._task, self._role, self.pitch, [x + offset for x in self._buffers])

    def read(self, at: Value, lanes: int, spread: int) -> Bindings:
        """The hoisted values at an offset: `lanes` of them, widened to `spread` lanes."""
        values = [(buffer + at).load(lanes).splat(spread) for buffer in self._buffers]
        return {n: x < 0 if n.dtype == BOOL else x for n, x in zip(self._nodes, values)}
