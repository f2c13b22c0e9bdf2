"""What every back end runs: a list of folds, which read and write views of buffers."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from contract.ir.indices import Coordinate, Coordinates, Index

Labels = tuple[int, ...]
"""Axes by name. A label is an index into `Program.sizes`."""

_FOLDS_SHOWN = 12
_COORDINATES, _DTYPE = operator.attrgetter("coordinates"), operator.attrgetter("dtype")


@functools.lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a dense array of this shape."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class Buffer(NamedTuple):
    """A dense, row-major array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class View(NamedTuple):
    """An array whose entry at each index of `labels` lies in a buffer at an affine position.

    That position is `offset` plus each index times its stride, counted in elements. `dtype` is how
    the entries are stored. A fold converts them as it reads, if its reducer takes another dtype.

    A view of windows or of a band also has `coordinates`, from which its position follows. They
    bound it: an entry outside them is absent, and a fold leaves out each term that has one.
    """

    buffer: int
    dtype: np.dtype
    labels: Labels
    strides: tuple[int, ...]
    offset: int = 0
    coordinates: Coordinates = ()

    @property
    def stride_of(self) -> dict[int, int]:
        return dict(zip(self.labels, self.strides))

    @property
    def axes(self) -> Coordinates:
        """The coordinates that are axes of the array behind the view."""
        return tuple([x for x in self.coordinates if x.pitch])

    @property
    def origin(self) -> int:
        """The position in the buffer at which the array behind the view starts."""
        return self.offset - sum(x.index.start * x.pitch for x in self.coordinates)

    @property
    def position(self) -> Index:
        """An entry's position in the buffer."""
        if not self.coordinates:
            return Index(self.offset) + Index(0, tuple(zip(self.labels, self.strides)))
        return sum((x.index * x.pitch for x in self.coordinates), Index(self.origin))

    def coordinates_in(self, sizes: Sequence[int]) -> Coordinates:
        """`coordinates`, or for a view that has none, one along each label."""
        own = zip(self.labels, self.strides)
        return self.coordinates or tuple(Coordinate(Index.of(k), sizes[k], s) for k, s in own)

    def through(self, coordinates: Coordinates) -> View:
        """The array behind this view, read at these coordinates."""
        position = sum((x.index * x.pitch for x in coordinates), Index(self.origin))
        labels = tuple(dict.fromkeys([label for x in coordinates for label in x.index.labels]))
        strides = tuple(map(position.step, labels))
        return View(self.buffer, self.dtype, labels, strides, position.start, coordinates)

    def substituted(self, indices: Mapping[int, Index], sizes: Sequence[int]) -> View:
        """The view with some labels read as indices in other labels."""
        if indices.keys().isdisjoint(self.labels):
            return self
        own = [x.substituted(indices, sizes) for x in self.coordinates_in(sizes)]
        return self.through(tuple(x for x in own if x.pitch or not x.always_holds(sizes)))

    def split(self, label: int, outer: int, inner: int, length: int, start: int = 0) -> View:
        """The view with `label` read as `start + outer * length + inner`, for two new labels."""
        if label not in self.labels:
            return self
        if self.coordinates:
            index = {label: Index.of(outer, length, start) + Index.of(inner)}
            return self.through(tuple(x.substituted(index, ()) for x in self.coordinates))
        axis = self.labels.index(label)
        stride = self.strides[axis]
        return self._replace(
            labels=(*self.labels[:axis], outer, inner, *self.labels[axis + 1 :]),
            strides=(*self.strides[:axis], stride * length, stride, *self.strides[axis + 1 :]),
            offset=self.offset + start * stride,
        )


class Fold(NamedTuple):
    """`outputs = finish(merge, over the summed labels, of term(inputs))`, by a `Reducer`.

    The outputs have the same labels. A term's index counts the summed labels row-major.
    """

    reducer: Any
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    summed: Labels

    @property
    def kept(self) -> Labels:
        return self.outputs[0].labels

    @property
    def is_stencil(self) -> bool:
        """True if an input has coordinates, so that its entries may repeat or be absent."""
        return any(map(_COORDINATES, self.inputs))

    @property
    def conversions(self) -> tuple[tuple[int, np.dtype], ...]:
        """The position and the stored dtype of each input that the reducer takes in another."""
        if tuple(map(_DTYPE, self.inputs)) == self.reducer.dtypes:
            return ()
        pairs = enumerate(zip(self.inputs, self.reducer.dtypes))
        return tuple([(i, view.dtype) for i, (view, dtype) in pairs if view.dtype != dtype])


class Shapes:
    """The sizes of labels and the shapes of buffers, for a program and for its builder alike."""

    sizes: Sequence[int]
    buffers: Sequence[Buffer]

    def extent(self, labels: Sequence[int]) -> int:
        return math.prod(map(self.sizes.__getitem__, labels))

    def shape(self, labels: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.sizes.__getitem__, labels))

    def is_dense(self, view: View) -> bool:
        """True if the view's entries lie side by side, in row-major order."""
        return not view.coordinates and view.strides == row_major(self.shape(view.labels))

    def is_whole(self, view: View) -> bool:
        """True if the view is its buffer, axis for axis."""
        return self.shape(view.labels) == self.buffers[view.buffer].shape and self.is_dense(view)

    def stored_shape(self, view: View) -> tuple[int, ...]:
        """The shape of the array behind the view."""
        return tuple([x.size for x in view.axes]) if view.coordinates else self.shape(view.labels)

    def is_over_whole(self, view: View) -> bool:
        """True if the array behind the view is its buffer."""
        if not view.coordinates:
            return self.is_whole(view)
        shape, pitches = self.buffers[view.buffer].shape, tuple([x.pitch for x in view.axes])
        return (self.stored_shape(view), pitches) == (shape, row_major(shape))

    def likeness(self, fold: Fold) -> Hashable:
        """A key that is equal for folds that differ only in their labels and where they lie."""
        reducer, inputs, outputs, summed = fold
        labels = outputs[0].labels + summed
        number = dict(zip(labels, itertools.count())).get
        key = [reducer, self.shape(labels), outputs[0] in inputs]
        for _, dtype, own, strides, _, coordinates in inputs + outputs:
            if coordinates:
                return fold
            key += dtype, tuple(map(number, own)), strides
        return tuple(key)

    def bounds(self, fold: Fold) -> Coordinates:
        """The distinct conditions that some terms of the fold do not meet."""
        every = (x._replace(pitch=0) for view in fold.inputs for x in view.coordinates)
        return tuple([x for x in dict.fromkeys(every) if not x.always_holds(self.sizes)])


@dataclass(frozen=True, repr=False)
class Program(Shapes):
    """Folds in order. The first `arity` buffers are the arguments, and no size is 0."""

    sizes: tuple[int, ...]
    buffers: tuple[Buffer, ...]
    arity: int
    folds: tuple[Fold, ...]
    results: tuple[int, ...]
    parallel: int | None = None
    """The label that a data-parallel caller is likeliest to have cut across devices."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        # Reducers are slow to hash, and the last one tells most programs apart.
        reducers = [fold.reducer for fold in self.folds[-1:]]
        return hash((self.sizes, self.results, *reducers, *[fold[1:] for fold in self.folds]))

    def __repr__(self) -> str:
        """One line for each fold. A buffer is `v3` and a label is `i0`, with its size at a sum."""
        arguments = (f"v{i}: {x.dtype}{list(x.shape)}" for i, x in enumerate(self.buffers))
        lines = [f"program({', '.join(list(arguments)[: self.arity])}):"]
        for reducer, inputs, outputs, summed in self.folds[:_FOLDS_SHOWN]:
            reads = (f"{name}={self._spelled(x)}" for name, x in zip(reducer.inputs, inputs))
            over = "".join(f" over i{label} < {self.sizes[label]}" for label in summed)
            written = ", ".join(map(self._spelled, outputs))
            lines.append(f"  {written} = {reducer.name}({', '.join(reads)}){over}")
        if len(self.folds) > _FOLDS_SHOWN:
            lines.append(f"  and {len(self.folds) - _FOLDS_SHOWN} more folds")
        return "\n".join([*lines, f"  return {', '.join(f'v{i}' for i in self.results)}"])

    def _spelled(self, view: View) -> str:
        if self.is_whole(view):
            return f"v{view.buffer}[{', '.join(f'i{label}' for label in view.labels)}]"
        terms = (f" + {stride} * i{label}" for label, stride in view.stride_of.items())
        return f"v{view.buffer}.flat[{view.offset}{''.join(terms)}]"

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        """For each buffer, the position of the last fold that touches it."""
        return {
            view.buffer: position
            for position, fold in enumerate(self.folds)
            for view in (*fold.inputs, *fold.outputs)
        }

    def alone(self, fold: Fold) -> Program:
        """One fold as a program, whose arguments are the dense arrays behind its inputs."""
        builder = ProgramBuilder(self.sizes)
        inputs = list(map(builder.like, fold.inputs, fold.reducer.dtypes))
        results = builder.fold(fold.reducer, inputs, fold.kept, fold.summed)
        is_present = any(self.parallel in view.labels for view in inputs)
        return builder.finish(len(inputs), results, self.parallel if is_present else None)

    def batched(self, mapped: Sequence[bool], size: int) -> tuple[Program, list[bool]]:
        """The program with a leading axis on the `mapped` arguments, and which results gain it."""
        label = len(self.sizes)
        grown = {buffer for buffer, flag in enumerate(mapped) if flag}
        count = -1
        while count != len(grown):  # A buffer may be partly written before it is known to grow.
            count = len(grown)
            for fold in self.folds:
                if any(view.buffer in grown for view in (*fold.inputs, *fold.outputs)):
                    grown.update(view.buffer for view in fold.outputs)

        def widened(view: View) -> View:
            if view.buffer not in grown:
                return view
            stride = math.prod(self.buffers[view.buffer].shape)
            if view.coordinates:
                return view.through((Coordinate(Index.of(label), size, stride), *view.coordinates))
            return view._replace(labels=(label, *view.labels), strides=(stride, *view.strides))

        program = replace(
            self,
            sizes=(*self.sizes, size),
            buffers=tuple(
                Buffer((size, *buffer.shape), buffer.dtype) if i in grown else buffer
                for i, buffer in enumerate(self.buffers)
            ),
            folds=tuple(
                Fold(reducer, tuple(map(widened, inputs)), tuple(map(widened, outputs)), summed)
                for reducer, inputs, outputs, summed in self.folds
            ),
            parallel=label,
        )
        return program, [buffer in grown for buffer in self.results]

    def expanded(self) -> Program:
        """The program with each fold that has a faster form in stages replaced by those stages."""
        builder = ProgramBuilder(self.sizes, self.buffers)
        for fold in self.folds:
            fold.reducer.expand(fold, builder)
        is_same = tuple(builder.folds) == self.folds
        return self if is_same else self.rebuilt(builder)

    def rebuilt(self, builder: ProgramBuilder) -> Program:
        """The same arguments and results, by the builder's folds."""
        sizes, buffers, folds = tuple(builder.sizes), tuple(builder.buffers), tuple(builder.folds)
        return replace(self, sizes=sizes, buffers=buffers, folds=folds)


class ProgramBuilder(Shapes):
    """A program being written. Declare the arguments first."""

    def __init__(self, sizes: Sequence[int], buffers: Sequence[Buffer] = ()) -> None:
        self.sizes: list[int] = list(sizes)
        self.buffers: list[Buffer] = list(buffers)
        self.folds: list[Fold] = []

    def label(self, size: int) -> int:
        """A new label."""
        self.sizes.append(size)
        return len(self.sizes) - 1

    def array(self, labels: Labels, dtype: np.dtype) -> View:
        """A new buffer."""
        shape = self.shape(labels)
        self.buffers.append(Buffer(shape, dtype))
        return View(len(self.buffers) - 1, dtype, labels, row_major(shape))

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> View:
        """A new buffer, as a view of its first entry."""
        self.buffers.append(Buffer(shape, dtype))
        return View(len(self.buffers) - 1, dtype, (), ())

    def like(self, view: View, dtype: np.dtype) -> View:
        """A new buffer for the array behind `view`, read as that is."""
        if not view.coordinates:
            return self.array(view.labels, dtype)
        shape = self.stored_shape(view)
        pitches = iter(row_major(shape))
        own = (x._replace(pitch=next(pitches)) if x.pitch else x for x in view.coordinates)
        return self.buffer(shape, dtype).through(tuple(own))

    def behind(self, view: View) -> View:
        """The array behind `view`, with a label for each axis."""
        if not view.coordinates:
            return view
        labels: list[int] = []
        for axis in view.axes:
            own = axis.whole_label(self.sizes)
            labels.append(self.label(axis.size) if own is None or own in labels else own)
        pitches = tuple([x.pitch for x in view.axes])
        return View(view.buffer, view.dtype, tuple(labels), pitches, view.origin)

    def packed(self, arrays: Sequence[Labels], dtype: np.dtype) -> list[View]:
        """A new flat buffer that holds these arrays end to end."""
        views, total = [], 0
        for labels in arrays:
            shape = self.shape(labels)
            views.append(View(len(self.buffers), dtype, labels, row_major(shape), total))
            total += math.prod(shape)
        self.buffers.append(Buffer((total,), dtype))
        return views

    def fold(
        self, reducer: Any, inputs: Sequence[View], kept: Labels, summed: Labels
    ) -> tuple[View, ...]:
        """Add a fold into new buffers, and return them."""
        outputs = tuple([self.array(kept, dtype) for dtype in reducer.results])
        self.folds.append(Fold(reducer, tuple(inputs), outputs, summed))
        return outputs

    def finish(self, arity: int, results: Sequence[View], parallel: int | None = None) -> Program:
        sizes, buffers, folds = tuple(self.sizes), tuple(self.buffers), tuple(self.folds)
        return Program(sizes, buffers, arity, folds, tuple(x.buffer for x in results), parallel)


class Sides(NamedTuple):
    """A fold seen as a batch of matrix products."""

    batch: Labels
    rows: Labels
    columns: Labels


def sides(fold: Fold) -> Sides:
    """Split the kept labels so that no summed input has both a row and a column label.

    A stencil is not taken for a product, since the forms of one would expand its operands.
    """
    if fold.is_stencil:
        return Sides(fold.kept, (), ())
    deep = [view.labels for view in fold.inputs if not set(view.labels).isdisjoint(fold.summed)]
    holders = {k: frozenset(i for i, labels in enumerate(deep) if k in labels) for k in fold.kept}
    for last in reversed(fold.kept):
        columns = tuple(k for k in fold.kept if holders[k] == holders[last])
        rows = tuple(k for k in fold.kept if holders[k] and holders[k].isdisjoint(holders[last]))
        if rows and holders[last]:
            return Sides(tuple(k for k in fold.kept if k not in rows + columns), rows, columns)
    return Sides(fold.kept, (), ())
