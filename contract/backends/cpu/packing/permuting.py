"""Loads a vector whose lanes all lie within one vector's length, as one load and a permutation.

That is the usual case among the short axes of a network, where an operand lacks some of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from contract.backends.cpu.packing.lanes import SCATTERED, LanePattern, Offsets, lay_lanes
from contract.backends.llvm.axes import Axes
from contract.backends.llvm.builder import I32, I64, Value, type_name
from contract.backends.llvm.memory import Pointer, stack
from contract.ir.reducers.base import Reducer

NEARBY = SCATTERED + 1
"""The mode of such a vector. A plain `LanePattern` takes it for scattered."""
_LEAST_BYTES = 32
"""Units with vectors this long have masked loads and permutations of 4- and 8-byte lanes."""


def _can_permute(dtype: np.dtype, lanes: int) -> bool:
    return dtype.kind in "fiu" and dtype.itemsize >= 4 and lanes * dtype.itemsize >= _LEAST_BYTES


def lay_lanes_of(
    reducer: Reducer, axes: Axes, lanes: int
) -> tuple[Sequence[int], Sequence[Offsets], Axes]:
    """`lay_lanes` for a fold's views, with the mode `NEARBY` for the inputs that can have it."""
    modes, offsets, rest = lay_lanes(axes, lanes, len(reducer.dtypes) + len(reducer.results))
    if SCATTERED in modes:
        modes = list(modes)
        for i, (dtype, own) in enumerate(zip(reducer.dtypes, offsets)):
            is_near = modes[i] == SCATTERED and min(own) >= 0 and max(own) < lanes
            modes[i] = NEARBY if is_near and _can_permute(dtype, lanes) else modes[i]
    return modes, offsets, rest


@dataclass(frozen=True)
class PermutingPattern(LanePattern):
    indices: Pointer | None
    """The offsets as integers of the entries' width, or None if those cannot be permuted."""
    mask: Value
    """The lanes up to the greatest offset."""

    @staticmethod
    def of(table: Pointer, mode: Value, lanes: int, view: Pointer | None) -> PermutingPattern:
        """The pattern of a table of offsets. `view` is the input that it loads from, if any."""
        function, every, indices = table.function, table.load(lanes), None
        # On the stack, LLVM sees that the offsets stay fixed and start with 0.
        own = stack(function, I64, lanes)
        for lane in range(lanes):
            own[lane] = table[lane] if lane else 0
        if view and view.loaded_dtype == view.dtype and _can_permute(view.dtype, lanes):
            indices = stack(function, I32 if view.dtype.itemsize == 4 else I64, lanes)
            indices.store(every.resize(indices.dtype))
        mask = function.constant(list(range(lanes)), I64, lanes) <= every.fold(Value.max)
        return PermutingPattern(own, mode, lanes, indices, mask)

    def load(self, pointers: Sequence[Pointer], adjacent: Value | None = None) -> list[Value]:
        if self.indices is None:
            return super().load(pointers, adjacent)
        function, dtype, lanes = self.indices.function, pointers[0].dtype, self.count
        results = [function.variable(function.constant(0, dtype, lanes)) for _ in pointers]
        with function.either(self.mode.equals(NEARBY)) as otherwise:
            # LLVM sees a permutation only if its indices are loaded in the same block as its lanes.
            indices = self.indices.reload(lanes)
            for result, pointer in zip(results, pointers):
                whole = _masked_load(pointer, self.mask)
                picks = (f"extractelement {whole}, {indices.lane(i)}" for i in range(lanes))
                result.set(function.vector([function.emit(x, dtype) for x in picks], lanes))
            otherwise()
            for result, value in zip(results, super().load(pointers, adjacent)):
                result.set(value)
        return [result.get() for result in results]


def _masked_load(pointer: Pointer, mask: Value) -> Value:
    """The lanes that the mask leaves out are not read, so they may lie beyond the buffer."""
    function, dtype, lanes = pointer.function, pointer.dtype, mask.lanes
    vector = type_name(dtype, lanes)
    suffix = f"v{lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    name = f"llvm.masked.load.{suffix}.p0{suffix}"
    function.declarations[name] = f"declare {vector} @{name}({vector}*, i32, {mask.type}, {vector})"
    address = function.emit(f"bitcast i8* {pointer.name} to {vector}*", I64).name
    arguments = f"{vector}* {address}, i32 {dtype.itemsize}, {mask}, {vector} zeroinitializer"
    return function.emit(f"call {vector} @{name}({arguments})", dtype, lanes)
