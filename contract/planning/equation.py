"""Subscripts checked against shapes, by the rules of `numpy.einsum`."""

from __future__ import annotations

import functools
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.execution.sparse.listed import Listed
from contract.ir.indices import Index
from contract.ir.layout import Layout, Structure
from contract.ir.program import Labels
from contract.planning.subscripts import Name, Subscripts, Term

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Equation:
    """Subscripts with sizes. Labels are numbered as they appear; "..." becomes "...0", "...1"."""

    names: tuple[Name, ...]
    sizes: tuple[int, ...]
    shapes: tuple[Shape, ...]
    axes: tuple[Labels, ...]
    """The label of each axis of each operand."""
    output_axes: Labels
    structures: Mapping[int, Structure] = field(default_factory=dict)
    """The structured operands, by position. Their `shapes` are those of the dense arrays."""
    outer: frozenset[int] | None = None
    """The labels that are reduced last, if some are set apart."""

    @functools.cached_property
    def inputs(self) -> tuple[Labels, ...]:
        """Each operand's labels in `essential` form: once each, and none on an axis of size 1."""
        return tuple(
            tuple(dict.fromkeys([label for label, size in zip(axes, shape) if size != 1]))
            for axes, shape in zip(self.axes, self.shapes)
        )

    @property
    def output(self) -> Labels:
        return tuple(label for label in self.output_axes if self.sizes[label] != 1)

    @property
    def output_shape(self) -> Shape:
        return tuple(self.sizes[label] for label in self.output_axes)

    @property
    def summed(self) -> Labels:
        kept = set(self.output_axes)
        return tuple(label for label in range(len(self.sizes)) if label not in kept)

    @property
    def decoded(self) -> Labels:
        """The labels that get an index from `decode` or `sample`."""
        return self.summed if self.outer is None else tuple(sorted(self.outer))

    @property
    def stored_shapes(self) -> tuple[Shape, ...]:
        own = {i: structure.layout.shape for i, structure in self.structures.items()}
        return tuple(own.get(i, shape) for i, shape in enumerate(self.shapes))

    def layouts(self) -> tuple[dict[int, Layout], Shape]:
        """The structured operands' layouts, and the sizes of the labels that they hide.

        Those labels are numbered after the equation's own.
        """
        layouts, hidden = {}, list[int]()
        for operand, (shape, layout, own, _) in self.structures.items():
            pairs = zip(self.axes[operand], shape)
            indices = [Index.of(label) if size != 1 else Index() for label, size in pairs]
            indices += [Index.of(len(self.sizes) + len(hidden) + i) for i in range(len(own))]
            hidden += own
            layouts[operand] = layout.substituted(dict(enumerate(indices)), (*self.sizes, *hidden))
        return layouts, tuple(hidden)

    def listed(self) -> tuple[dict[int, Listed], Shape]:
        """The sparse operands' labels, and the sizes of all labels, the hidden ones included."""
        (layouts, hidden), listed = self.layouts(), {}
        sizes = [*self.sizes, *hidden]
        for operand in (i for i, own in self.structures.items() if own.is_sparse):
            pairs = enumerate(zip(self.axes[operand], self.shapes[operand]), len(sizes))
            *batch, row, column = (new if size == 1 else label for new, (label, size) in pairs)
            sizes += [1] * len(self.axes[operand])
            edge = layouts[operand].indices[-1].labels or (len(sizes),)
            sizes.append(1)
            listed[operand] = Listed(tuple(batch), row, column, *edge)
        return listed, tuple(sizes)

    @functools.cached_property
    def _numbers(self) -> dict[Name, int]:
        return {name: label for label, name in enumerate(self.names)}

    def labels_of(self, names: Any, argument: str) -> Labels:
        """The labels that an argument lists. A string is one label, or else one for each letter."""
        numbers = self._numbers
        if isinstance(names, str):
            letters = "".join(names.split())
            names = letters if names not in numbers and numbers.keys() >= set(letters) else [names]
        try:
            return tuple([numbers[name] for name in names])
        except KeyError as error:
            raise ValueError(
                f"{argument} names label {error}, which is in no operand. There are "
                f"{len(numbers)} labels: {reprlib.repr(list(numbers))}."
            ) from None

    def by_name(self, indices: Sequence[Any]) -> dict[Name, Any]:
        """One array for each decoded label, keyed by the name that the user gave the label."""
        return {self.names[label]: x for label, x in zip(self.decoded, indices)}

    def has_diagonal(self, operand: int) -> bool:
        """True if a diagonal must be copied out. A layout reads its diagonals in place."""
        if operand in self.structures:
            return False
        shape = self.shapes[operand]
        return len(self.inputs[operand]) < len(shape) - shape.count(1)

    def essential(self, operand: int, array: Any) -> Any:
        """An operand with axes `inputs[operand]`: diagonals taken, and axes of size 1 dropped."""
        if operand in self.structures:
            return array
        if self.has_diagonal(operand):
            return array[self._diagonal(operand)]
        return _reshaped(array, tuple([self.sizes[label] for label in self.inputs[operand]]))

    def restored(self, operand: int, array: Any, fill: Any) -> Any:
        """The inverse of `essential`, with `fill` off the diagonals."""
        if self.has_diagonal(operand):
            return jnp.full(self.shapes[operand], fill).at[self._diagonal(operand)].set(array)
        return array if operand in self.structures else _reshaped(array, self.shapes[operand])

    def _diagonal(self, operand: int) -> tuple[Any, ...]:
        labels = self.inputs[operand]
        grids = dict(zip(labels, np.ix_(*(np.arange(self.sizes[label]) for label in labels))))
        pairs = zip(self.axes[operand], self.shapes[operand])
        return tuple(0 if size == 1 else grids[label] for label, size in pairs)


def _reshaped(array: Any, shape: Shape) -> Any:
    """JAX takes some microseconds to find that a shape stays, for each of a network's operands."""
    return array if array.shape == shape else array.reshape(shape)


def resolve(subscripts: Subscripts, shapes: Sequence[Shape]) -> Equation:
    """Match subscripts with shapes. An error names the operand, the label and the sizes."""
    check_count(subscripts, len(shapes))
    for operand, shape in enumerate(shapes):
        if not all(isinstance(size, int) for size in shape):
            raise TypeError(f"operand {operand} has shape {shape}, and a plan needs known sizes.")
    spare = [_spare_axes(i, *pair) for i, pair in enumerate(zip(subscripts.inputs, shapes))]
    dots = [f"...{i}" for i in range(max(spare))]
    terms = [_expand(term, dots[len(dots) - n :]) for term, n in zip(subscripts.inputs, spare)]

    sizes: dict[Name, int] = {}
    sources: dict[Name, int] = {}
    for operand, (term, shape) in enumerate(zip(terms, shapes)):
        own: dict[Name, int] = {}
        for name, size in zip(term, shape):
            if own.setdefault(name, size) != size:
                raise ValueError(
                    f'label "{name}" is repeated in operand {operand} (shape {shape}) with sizes '
                    f"{own[name]} and {size}. A diagonal needs equal sizes."
                )
            if sizes.get(name, 1) == 1:
                sizes[name], sources[name] = size, operand
            elif size not in (1, sizes[name]):
                raise ValueError(
                    f'label "{name}" has size {sizes[name]} in operand {sources[name]} (shape '
                    f"{shapes[sources[name]]}) but size {size} in operand {operand} "
                    f"(shape {shape})."
                )

    if subscripts.output is None:
        counts = Counter(name for term in subscripts.inputs for name in term if name is not ...)
        once = [name for name, count in counts.items() if count == 1]
        output = [*dots, *_in_order(once)]
    else:
        output = _explicit_output(subscripts.output, dots, sizes)
        if dots and ... not in subscripts.output:
            operand = spare.index(len(dots))
            raise ValueError(
                f'"..." covers {len(dots)} axes of operand {operand} (shape {shapes[operand]}), '
                'so the output needs "..." too. To sum those axes, give them labels.'
            )
    number = {name: i for i, name in enumerate(sizes)}
    axes = tuple(tuple([number[name] for name in term]) for term in terms)
    kept = tuple(number[name] for name in output)
    return Equation(tuple(sizes), tuple(sizes.values()), tuple(shapes), axes, kept)


def check_count(subscripts: Subscripts, operands: int) -> None:
    if len(subscripts.inputs) != operands:
        raise ValueError(
            f"there are labels for {len(subscripts.inputs)} operands, but {operands} were given."
        )


def _in_order(names: list[Any]) -> list[Name]:
    """The labels of an implicit output: numbers, then strings, then tuples, each kind sorted."""
    try:
        return sorted(
            names, key=lambda name: (isinstance(name, tuple), isinstance(name, str), name)
        )
    except TypeError:
        raise TypeError(
            f"the {len(names)} labels that appear once, {reprlib.repr(names)}, have no order, so "
            "list the output's labels."
        ) from None


def _spare_axes(operand: int, term: Term, shape: Shape) -> int:
    """How many axes the operand's ellipsis covers."""
    ellipses = term.count(...)
    if ellipses > 1:
        raise ValueError(f'operand {operand} has more than one "...".')
    spare = len(shape) - len(term) + ellipses
    if spare < 0 or (spare and not ellipses):
        raise ValueError(
            f"operand {operand} has {len(shape)} axes (shape {shape}) but {len(term) - ellipses} "
            'labels. Give each axis a label, or cover the rest with "...". In a string, a label '
            'is one letter; for longer names write einsum(a, ["batch", "in"], ...).'
        )
    return spare


def _expand(term: Term, dots: Sequence[str]) -> list[Name]:
    return [name for x in term for name in (dots if x is ... else (x,))]


def _explicit_output(term: Term, dots: list[str], sizes: dict[Name, int]) -> list[Name]:
    for name, count in Counter(term).items():
        if count > 1:
            raise ValueError(f'label "{"..." if name is ... else name}" is repeated in the output.')
        if name is not ... and name not in sizes:
            raise ValueError(f'output label "{name}" is in no operand.')
    return _expand(term, dots)
