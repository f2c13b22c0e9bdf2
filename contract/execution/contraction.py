"""`Contraction`, the steps of an einsum at known sizes.

Tiles, shards and sweeps all start from a `Contraction`. Its value is one program with a fold for
each step, except in plus-times, where a short one runs on XLA's own matrix products.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from contract.backends.target import Kernels, Target
from contract.backends.xla.dot import dot, natural_order
from contract.execution import exponentials
from contract.execution.convolution import Convolution, mended
from contract.execution.operations import Operations
from contract.execution.step_builder import Operands, Packed, StepBuilder
from contract.execution.steps import Step
from contract.ir.indices import Index
from contract.ir.layout import Layout
from contract.ir.program import Labels, Program, row_major
from contract.primitives import concatenate
from contract.primitives.program import run
from contract.primitives.rules import in_any_item
from semiring.algebra import Algebra, specialise
from semiring.builtins import PLUS_TIMES
from semiring.elements import Parts
from semiring.monoid import Mapper
from semiring.recognition import Known


class Outer(NamedTuple):
    """The labels that are reduced last, and their algebra, which closes over nothing."""

    algebra: Algebra
    labels: frozenset[int]


class BlockRange(NamedTuple):
    """`blocks` consecutive blocks of one label, each of `size`, the first at `start`."""

    start: int
    size: int
    blocks: int


Region = Mapping[int, BlockRange]
"""A range of blocks along each cut label. All the blocks of a region have one shape."""

_MOST_DOTS = 32
"""The most steps that run as XLA dots, since XLA takes some 10 ms to compile each."""
_PACK_FROM, _PACK_BELOW = 12, 1 << 13
"""Operands are packed from this many up, if their mean size is at most this many entries."""


@dataclass(frozen=True, eq=False)
class Contraction:
    """Steps over labelled operands. No label is repeated in an operand, and no size is 0."""

    algebra: Algebra
    inputs: tuple[Labels, ...]
    output: Labels
    sizes: tuple[int, ...]
    steps: tuple[Step, ...]
    target: Target
    may_dot: bool = True
    """False for a part of a longer plan, which must use generated kernels as the whole does."""
    mapper: Mapper | None = None
    """In `map_reduce`, the function that takes the place of `mul` in the one step."""
    precision: Any = None
    """The precision of XLA's matrix products, as `jnp.einsum` takes it."""
    layouts: Mapping[int, Layout] = field(default_factory=dict)
    """The layout of each structured operand, by its position."""
    outer: Outer | None = None
    """A step sums only these labels or only others, and none of the second kind reads the first."""
    is_searched: bool = True
    """False if the user chose the order, or the way to find it."""
    has_single_terms: bool = False
    """True if every operand was a plain array, so that in `top_k` an entry is one term."""

    def shape(self, labels: Labels) -> tuple[int, ...]:
        return tuple(map(self.sizes.__getitem__, labels))

    def extent(self, labels: Labels) -> int:
        return math.prod(map(self.sizes.__getitem__, labels))

    def strides(self, labels: Labels) -> dict[int, int]:
        return dict(zip(labels, row_major(self.shape(labels))))

    @functools.cached_property
    def summed(self) -> Labels:
        return tuple(sorted(label for step in self.steps for label in step.summed))

    @functools.cached_property
    def decoded(self) -> Labels:
        """The summed labels that `decode` gives: the outer ones, or all if none is set apart."""
        return tuple([k for k in self.summed if self.outer is None or k in self.outer.labels])

    @property
    def last_algebra(self) -> Algebra:
        """The algebra in which the `decoded` labels are summed."""
        return self.outer.algebra if self.outer else self.algebra

    def is_outer(self, summed: Iterable[int]) -> bool:
        return self.outer is not None and not self.outer.labels.isdisjoint(summed)

    def algebra_for(self, summed: Iterable[int]) -> Algebra:
        return self.last_algebra if self.is_outer(summed) else self.algebra

    def excerpt(self, positions: Sequence[int]) -> tuple[Contraction, tuple[int, ...]]:
        """The steps at these positions as a contraction, and the values that it takes."""
        count, steps = len(self.inputs), [self.steps[i] for i in positions]
        made = [count + i for i in positions]
        read = {i: labels for step in steps for i, labels in zip(step.sources, step.inputs)}
        sources = tuple(sorted(read.keys() - made))
        number = {value: i for i, value in enumerate((*sources, *made))}
        return replace(
            self,
            inputs=tuple([read[i] for i in sources]),
            output=steps[-1].kept,
            steps=tuple(x._replace(sources=tuple([number[i] for i in x.sources])) for x in steps),
            may_dot=False,
            layouts={number[i]: layout for i, layout in self.layouts.items() if i in number},
        ), sources

    @functools.cached_property
    def sliding(self) -> set[int]:
        """The labels along which a structured operand cannot be sliced."""
        return {
            label
            for i, layout in self.layouts.items()
            for label in set(self.inputs[i]) - set(layout.whole_labels(self.sizes))
        }

    @property
    def costly_cuts(self) -> set[int]:
        """The labels that are cut only by a tile that the user gives."""
        return set()

    def stored_labels(self, operand: int) -> tuple[int | None, ...]:
        """The label by which each stored axis of an operand is sliced, if there is one."""
        layout = self.layouts.get(operand)
        return layout.whole_labels(self.sizes) if layout else self.inputs[operand]

    def stored_shape(self, operand: int) -> tuple[int, ...]:
        layout = self.layouts.get(operand)
        return layout.shape if layout else self.shape(self.inputs[operand])

    @functools.cached_property
    def stored_entries(self) -> list[int]:
        """How many entries each operand stores."""
        return [math.prod(self.stored_shape(i)) for i in range(len(self.inputs))]

    @functools.cached_property
    def result_entries(self) -> list[int]:
        """How many entries each step's result has."""
        return [self.extent(step.kept) for step in self.steps]

    def terms(self, position: int) -> int:
        """How many terms a step visits."""
        step = self.steps[position]
        if not self.layouts or self.layouts.keys().isdisjoint(step.sources):
            return self.result_entries[position] * self.extent(step.summed)
        fold = self.program.folds[position]
        return self.program.extent(fold.kept + fold.summed)

    def resized(self, sizes: Mapping[int, int]) -> Contraction:
        """The same steps on a block, in which these labels have these sizes."""
        if not sizes:
            return self
        layouts = {i: layout.resized(sizes, self.sizes) for i, layout in self.layouts.items()}
        own = tuple([sizes.get(i, size) for i, size in enumerate(self.sizes)])
        return replace(self, sizes=own, layouts=layouts)

    def regions(self, extents: Mapping[int, int]) -> list[Region]:
        """Cut labels into blocks of these extents. A short last block is smaller, never padded.

        Each block of a sliding label meets the bounds in its own way, and is a region by itself.
        """

        def ranges(label: int, extent: int) -> list[BlockRange]:
            size = self.sizes[label]
            if label in self.sliding:
                return [BlockRange(at, min(extent, size - at), 1) for at in range(0, size, extent)]
            full, rest = divmod(size, extent)
            both = BlockRange(0, extent, full), BlockRange(full * extent, rest, 1)
            return [each for each in both if each.size * each.blocks]

        choices = itertools.starmap(ranges, extents.items())
        return [dict(zip(extents, choice)) for choice in itertools.product(*choices)]

    def block(
        self, operands: Sequence[Parts], starts: Mapping[int, Any], sizes: Mapping[int, int]
    ) -> tuple[Contraction, list[Parts]]:
        """The contraction of one block, and its slices of the operands.

        `starts` may be traced, except along a sliding label.
        """
        block = self.resized(sizes)
        if moved := self.sliding & sizes.keys():
            layouts = {
                i: own.substituted(shifts, self.sizes)
                for i, own in block.layouts.items()
                for cut in [moved - set(self.stored_labels(i))]
                for shifts in [{k: Index.of(k, start=int(starts[k])) for k in cut}]
            }
            block = replace(block, layouts=layouts)
        return block, [
            tuple(sliced(part, self.stored_labels(i), starts, sizes) for part in parts)
            for i, parts in enumerate(operands)
        ]

    @functools.cached_property
    def is_packable(self) -> bool:
        """True if operands are so many and so small that one transfer beats a transfer of each."""
        if (count := len(self.inputs)) < _PACK_FROM or self.layouts:
            return False
        return sum(self.stored_entries) <= _PACK_BELOW * count

    @functools.cached_property
    def program(self) -> Program:
        """The value's program, for operands that are not packed."""
        writer = StepBuilder(self)
        return writer.program(writer.forward())

    @functools.cached_property
    def packed_program(self) -> Program:
        writer = StepBuilder(self, Packed(()))
        return writer.program(writer.forward())

    @property
    def uses_dot(self) -> bool:
        is_short = self.may_dot and len(self.steps) <= _MOST_DOTS
        is_ordinary = self.algebra.is_plus_times and self.outer is None
        return is_ordinary and (is_short or self.algebra.dtypes[0].kind == "c")

    def value(self, operands: Operands, captured: Parts = ()) -> Parts:
        """The result's parts, with the axes `output`. The operands may all be 16-bit floats."""
        if self.uses_dot:
            return (self._by_dots([parts[0] for parts in self.unpacked(operands)]),)
        if self.uses_exponentials:
            return (self._by_exponentials(self.unpacked(operands)),)
        if isinstance(operands, Packed):
            return tuple(run(self.packed_program, [*operands.flat, *captured], self.target))
        writer = StepBuilder(self, operands)
        return tuple(writer.run(writer.forward(), captured))

    def operations(self, captured: Parts, summed: Iterable[int] = ()) -> Operations:
        """The operations that add up blocks of the `summed` labels, by the rules of these steps."""
        algebra = self.algebra_for(summed)
        return Operations(algebra, captured, self.target, is_monoid=self.mapper is not None)

    def unpacked(self, operands: Operands) -> Sequence[Parts]:
        if not isinstance(operands, Packed):
            return operands
        shapes = list(map(self.shape, self.inputs))
        return list(zip(*(concatenate.split(flat, shapes, self.target) for flat in operands.flat)))

    def _by_dots(self, arrays: list[Any]) -> jax.Array:
        chosen = jax.default_matmul_precision.value is not None
        precision = self.precision or (None if chosen else lax.Precision.HIGHEST)
        values = list(zip(arrays, self.inputs))
        for step in self.steps:
            (a, left), *other = sources = [values[i] for i in step.sources]
            if not self.layouts.keys().isdisjoint(step.sources):
                own = self._alone(step._replace(inputs=tuple(labels for _, labels in sources)))
                total = own._sum_of_products([x for x, _ in sources], precision, is_finite=False)
                values.append((total, step.kept))
            elif other:
                b, right = other[0]
                is_last = step is self.steps[-1]
                kept = step.kept if is_last else natural_order(left, right, step.kept)
                values.append((dot(a, left, b, right, kept, precision), kept))
            else:
                total = a.sum([left.index(label) for label in step.summed], dtype=a.dtype)
                values.append((total, tuple(label for label in left if label in step.kept)))
        result, labels = values[-1]
        return result.transpose([labels.index(label) for label in self.output])

    def convolution(self, step: Step) -> Convolution | None:
        """The step as XLA's convolution, if it is one and no kernel is quicker."""
        structured = [i in self.layouts for i in step.sources]
        if sorted(structured) != [False, True] or self.algebra.dtypes[0].kind not in "fc":
            return None
        at = structured.index(True)
        layout = self.layouts[step.sources[at]]
        found = Convolution.of(layout, step.inputs[1 - at], step.kept, self.sizes)
        has_kernels = self.target.platform == "cpu" and self.target.kernels is not Kernels.NONE
        if found and has_kernels and self.algebra.dtypes[0].kind == "f":
            return found if found.beats_cpu_kernels(self.algebra.dtypes[0]) else None
        return found

    def _alone(self, step: Step) -> Contraction:
        """One step as a contraction of its sources."""
        layouts = {at: self.layouts[i] for at, i in enumerate(step.sources) if i in self.layouts}
        own = step._replace(sources=tuple(range(len(step.sources))))
        return replace(self, inputs=step.inputs, output=step.kept, steps=(own,), layouts=layouts)

    def _by_program(self, *arrays: Any) -> Any:
        return run(self.program, arrays, self.target)[0]

    def _sum_of_products(self, arrays: Sequence[Any], precision: Any, *, is_finite: bool) -> Any:
        """The one step of a plus-times contraction that has a structured operand."""
        if (convolution := self.convolution(self.steps[0])) is None:
            return self._by_program(*arrays)
        (at,) = self.layouts
        x, weights = arrays[at], arrays[1 - at]
        if is_finite or not convolution.is_padded:
            return convolution(x, weights, precision)
        # XLA pads with zeros, which a weight that is not finite would turn into NaN.
        is_odd = in_any_item(~jnp.isfinite(lax.stop_gradient(weights)))
        result = convolution(x, jnp.where(is_odd, 0, weights), precision)
        return mended(result, is_odd, self._by_program, arrays)

    @property
    def uses_exponentials(self) -> bool:
        """True for one large log step of structured operands, with no limit on its memory."""
        algebra = self.algebra_for(self.summed)
        is_log = (algebra.known_add, algebra.known_mul) == (Known.LOGADDEXP, Known.PLUS)
        if not self.layouts or not is_log or self.mapper or algebra.captured or len(self.steps) > 1:
            return False
        shapes = self.shape(self.output), *map(self.stored_shape, range(len(self.inputs)))
        entries = max(map(math.prod, shapes))
        least = max(exponentials.LEAST_TERMS, exponentials.LEAST_REUSE * entries)
        return self.target.kernels is Kernels.WHERE_FASTER and self.terms(0) >= least

    def _by_exponentials(self, operands: Sequence[Parts]) -> Any:
        (step,) = self.steps
        alone, arrays = self._alone(step), [operands[i][0] for i in step.sources]
        ordinary = replace(alone, algebra=specialise(PLUS_TIMES, self.algebra.dtypes)[0])

        def product(*factors: Any) -> Any:
            return ordinary._sum_of_products(factors, lax.Precision.HIGHEST, is_finite=True)

        return exponentials.by_exponentials(arrays, product, alone._by_program)


def sliced(
    array: Any, labels: Sequence[int | None], starts: Mapping[int, Any], sizes: Mapping[int, int]
) -> Any:
    """One block of an array whose axes have these labels."""
    for axis, label in enumerate(labels):
        if label is not None and label in sizes:
            array = lax.dynamic_slice_in_dim(array, starts[label], sizes[label], axis)
    return array
