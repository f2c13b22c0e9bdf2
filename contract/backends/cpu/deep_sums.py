"""Decides which sums the CPU splits into pieces, so that threads can share a fold's few outputs."""

from __future__ import annotations

from collections.abc import Sequence

from contract.backends.cpu.products import stencil_scatter
from contract.ir.indices import Index
from contract.ir.program import Fold, Program, ProgramBuilder
from contract.ir.reducers.selection import Selection
from contract.ir.reindexing import Terms
from contract.ir.splitting import split_sums, two_stages
from contract.ir.tracing import reads, traced
from semiring.expression import inputs_of

_PIECE_TERMS, _FEWEST_PIECES, _MOST_PIECES = 1 << 13, 4, 1 << 12
"""A piece has about this many terms or more. A sum too short for the fewest is left whole."""
_MANY_OUTPUTS = 1 << 14
"""With more outputs than this, a selection has enough to share among threads as it is."""
_ENTRIES_PER_STATE = 64
"""The largest input has at least this many entries for each state, so the states stay small."""
_LANES, _LANE_TERMS = 16, 32
"""A stencil's sum is spread over this many lanes, with this many terms or more to each. With more
lanes a tile would read short stretches that lie far apart, which is slower."""
_BUSY_OUTPUTS = 256
"""This many outputs give two threads a tile each."""


def split_deep(program: Program) -> Program:
    """The program with its deep folds in two stages."""
    if any(fold.is_stencil for fold in program.folds):
        builder = ProgramBuilder(program.sizes, program.buffers)
        for fold in program.folds:
            builder.folds += _in_lanes(builder, fold) if fold.is_stencil else [fold]
        program = program.rebuilt(builder)
    return split_sums(program, _count_pieces)


def _in_lanes(builder: ProgramBuilder, fold: Fold) -> Sequence[Fold]:
    """A stencil in two stages, if its outputs are too few or too far apart to fill vectors.

    The first stage keeps some of a summed label too, as the gradient of a small kernel needs.
    """
    reducer, sizes = traced(fold.reducer), builder.sizes
    if builder.extent(fold.summed) < _LANE_TERMS * _LANES or _reads_index(fold):
        return [fold]
    if stencil_scatter.option(builder.finish(0, ()), fold):
        return [fold]
    read = [fold.inputs[i].stride_of for i in reads(reducer, reducer.absorb)]
    tabled = {k for view in fold.inputs for x in view.coordinates for k, _ in x.index.tables}

    def fills_lanes(label: int) -> bool:
        is_near = all(strides.get(label, 0) in (0, 1, 2) for strides in read)
        return is_near and sizes[label] >= _LANES and label not in tabled

    label = next(filter(fills_lanes, reversed(fold.summed)), None)
    is_busy = builder.extent(fold.kept) >= _BUSY_OUTPUTS and any(map(fills_lanes, fold.kept))
    if label is None or is_busy:
        return [fold]
    outer, lane = builder.label(-(-sizes[label] // _LANES)), builder.label(_LANES)
    terms = Terms(fold.inputs, (*fold.summed, outer, lane), {})
    terms = terms.substituted({label: Index.of(outer, _LANES) + Index.of(lane)}, sizes)
    split = fold._replace(inputs=terms.inputs, summed=terms.summed)
    return two_stages(builder, split, (lane,), pieces_last=True)


def _reads_index(fold: Fold) -> bool:
    return len(fold.reducer.dtypes) in inputs_of(traced(fold.reducer).absorb)


def _count_pieces(program: Program, fold: Fold) -> int:
    count = program.extent(fold.summed) // _PIECE_TERMS
    if count < _FEWEST_PIECES or fold.reducer.argmax or fold.is_stencil:
        return 1
    outputs, reducer = program.extent(fold.kept), fold.reducer
    if _reads_index(fold) or (isinstance(reducer, Selection) and outputs > _MANY_OUTPUTS):
        return 1
    largest = max(program.extent(view.labels) for view in fold.inputs)
    return max(1, min(count, largest // (_ENTRIES_PER_STATE * outputs), _MOST_PIECES))
