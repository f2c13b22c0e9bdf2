"""Upper bounds on the temporary bytes of a contraction under a tile, for each use of it.

A back end bounds the program of one block. This adds the arrays that the loops over blocks and the
reverse sweeps hold, counted in copies.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from contract.backends.choice import scratch_bytes, why_plain
from contract.backends.xla.memory import ALIGNMENT, LOOP_BYTES, terms_held
from contract.backends.xla.tiny import MOST_FOLDS
from contract.execution.contraction import Contraction
from contract.execution.sparse.actions import Actions
from contract.execution.sparse.contraction import SparseContraction
from contract.execution.sparse.marginals import actions_for
from contract.execution.steps import Step
from contract.execution.sweeps import beam, decode, marginals
from contract.execution.tiles.limits import Tile, blocks, uneven
from contract.execution.tiles.loops import levels
from contract.execution.tiles.nesting import nested
from contract.ir.program import Labels, Program
from contract.ir.tape import INDEX
from semiring.recognition import ReductionKind

POINTERS = 24
"""The bytes for each buffer in the tuples that XLA passes to and from a call or a loop."""


def of_arrays(contraction: Contraction, *arrays: Labels) -> int:
    """The bytes of arrays of the semiring's elements with these labels."""
    return _of_counts(contraction, map(contraction.extent, arrays))


def of_operands(contraction: Contraction, positions: Iterable[int] | None = None) -> int:
    """The bytes of the operands at these positions, or of all, as they are stored."""
    entries = contraction.stored_entries
    return _of_counts(
        contraction, entries if positions is None else map(entries.__getitem__, positions)
    )


def _of_counts(contraction: Contraction, counts: Iterable[int]) -> int:
    sizes = [dtype.itemsize for dtype in contraction.algebra.dtypes]
    return ALIGNMENT * sum([-(-count * size // ALIGNMENT) for count in counts for size in sizes])


def of_value(contraction: Contraction, tile: Tile) -> int:
    block = contraction.resized(tile)
    state = of_arrays(block, block.output)
    upper = 2 * (levels(contraction, tile) - 1) * (state + LOOP_BYTES)
    return _forward(block) + _looping(block, tile, state) + upper + _nested(contraction, tile)


def of_gradient(contraction: Contraction, tile: Tile) -> int:
    block = contraction.resized(tile)
    sums = blocks(contraction.sizes, {k: n for k, n in tile.items() if k not in block.output})
    # The result and its cotangent are whole. A slice's cotangent is padded to a whole operand.
    whole = 2 * of_arrays(contraction, contraction.output)
    whole += of_operands(contraction) * bool(tile)
    own = _forward(block) + _backward(block) + 4 * of_operands(block)
    # Adding a block's result to the running sums saves some states for the backward pass.
    states = sums * (3 + levels(contraction, tile)) if sums > 1 else 0
    saved = states * block.extent(block.output) * block.algebra.itemsize
    saved += _nested(contraction, tile, saves=True)
    return own + whole + _looping(block, tile, of_arrays(block, block.output)) + saved


def of_decode(contraction: Contraction, tile: Tile) -> int:
    block = contraction.resized(tile)
    ranks = decode.ranks(block)
    if ranks and isinstance(contraction, SparseContraction):
        assert isinstance(block, SparseContraction)
        dense = Actions.scratch_bytes(*block.made_dense) + of_operands(block.dense, block.listed)
        edges = of_operands(block) + _forward(block) + block.sorting_bytes(tile)
        return dense + edges + of_decode(contraction.dense, tile)
    # A short last block may take either way, whichever the full ones take.
    if beam.is_quicker(block) and not uneven(contraction.sizes, tile):
        return _searching(block) + _backtracking(contraction, block, tile, *ranks)
    k, tables = math.prod(ranks), (step for step in block.steps if step.summed or ranks)
    winners = k * sum(block.extent(step.kept) for step in tables) * INDEX.itemsize
    indices = _backtracking(contraction, block, tile, k)
    indices += _searching(block) if ranks and uneven(contraction.sizes, tile) else 0
    return 2 * _forward(block) + winners + indices + _nested(contraction, tile)


def of_sample(contraction: Contraction, tile: Tile, draws: int) -> int:
    block = contraction.resized(tile)
    entries = of_operands(block) + of_arrays(block, *(step.kept for step in block.steps))
    weights = 12 * draws * of_arrays(block, block.output) + 16 * LOOP_BYTES
    # Under a tile, each draw keeps a peak and a score by which to choose among the blocks.
    scores = 2 * draws * (of_arrays(contraction, block.output) + 3 * of_arrays(block, block.output))
    indices = _backtracking(contraction, block, tile, draws)
    return _forward(block) + 2 * entries + weights + scores * bool(tile) + indices


def of_marginals(contraction: Contraction, tile: Tile, of: marginals.Targets = None) -> int:
    block = contraction.resized(tile)
    if isinstance(block, SparseContraction):
        inside = Actions.scratch_bytes(*actions_for(block, of))
    else:
        inside = _scratch(block, functools.partial(marginals.programs, block, of))
    return inside + _looping(block, tile, of_arrays(block, *of) if of else of_operands(block))


def of_unpacking(contraction: Contraction) -> int:
    """A loop is handed each operand by itself, so packed ones are taken apart first."""
    pointers = POINTERS * len(contraction.inputs) * len(contraction.algebra.dtypes)
    return pointers + (of_operands(contraction) if contraction.is_packable else 0)


@functools.lru_cache(maxsize=4)
def _forward(block: Contraction) -> int:
    if isinstance(block, SparseContraction):
        return block.scratch_bytes
    if block.uses_dot:
        return scratch_bytes(block.program, block.target, by_dots=True)
    return _scratch(block, lambda packed: [block.packed_program if packed else block.program])


def _scratch(block: Contraction, programs: Callable[[bool], Sequence[Program]]) -> int:
    """The temporaries of `programs(is_packed)`.

    Kernels need the same either way, so this measures the form that is likelier to be run next.
    """
    is_packed = block.is_packable and not block.mapper
    is_packed = is_packed and not any(why_plain(x, block.target) for x in programs(True))
    return sum(scratch_bytes(program, block.target) for program in programs(is_packed))


def _backward(block: Contraction) -> int:
    algebra = (
        block.last_algebra if block.last_algebra.kind is ReductionKind.GENERIC else block.algebra
    )
    # Each step saves its result and its winners, or in log three arrays and a scaled operand.
    each = sorted(block.result_entries)
    whole = _of_counts(block, each)
    residuals = 3 * whole if block.uses_dot else 8 * whole
    if len(each) > MOST_FOLDS and not block.uses_dot and algebra.kind is not ReductionKind.GENERIC:
        return (2 if algebra.selects and not block.outer else 4) * whole + 6 * _of_counts(
            block, each[-2:]
        )
    if algebra.kind is not ReductionKind.GENERIC:
        return residuals

    # The plain lowering is differentiated, which holds the terms of some outputs at a time.
    def terms(step: Step) -> int:
        return min(block.extent(step.kept + step.summed), terms_held(block.extent(step.kept)))

    return residuals + 6 * sum(map(terms, block.steps)) * block.algebra.itemsize


def _looping(block: Contraction, tile: Tile, state: int) -> int:
    """A block's slices of the operands, and its result with the copies that adding it up takes."""
    if not tile:
        return 0
    slices = [i for i in range(len(block.inputs)) if tile.keys() & block.stored_labels(i)]
    copies = 1 if tile.keys() <= set(block.output) else 5
    sorting = block.sorting_bytes(tile) if isinstance(block, SparseContraction) else 0
    return of_operands(block, slices) + copies * state + sorting + LOOP_BYTES


def _searching(block: Contraction) -> int:
    """The values that a beam search stores, with its candidates and its record of each step."""
    (k,), base = decode.ranks(block), replace(block, algebra=block.algebra.base or block.algebra)
    entries = 2 * of_operands(base) + _of_counts(base, base.result_entries)
    widest = max(len(step.kept + step.summed) for step in block.steps)
    words = 16 * len(block.steps) + 32 * beam.WIDTH + 4 * widest
    walkers = k * block.extent(block.output) * words * INDEX.itemsize
    return _forward(base) + 2 * entries + walkers + 16 * LOOP_BYTES


def _nested(contraction: Contraction, tile: Tile, *, saves: bool = False) -> int:
    """What the loops round groups of inner steps hold. A gradient also `saves` their states."""
    around, groups = nested(contraction, tile)
    block, total = contraction.resized(around), 0
    for positions, cuts in groups:
        state, depth = of_arrays(block, block.steps[positions[-1]].kept), levels(block, cuts)
        total += (4 + 2 * depth) * (state + LOOP_BYTES)
        total += saves * blocks(block.sizes, cuts) * (3 + depth) * state
    return total + (1 + saves) * of_operands(block) if groups else 0


def _backtracking(contraction: Contraction, block: Contraction, tile: Tile, draws: int) -> int:
    """The indices chosen on the way back through the steps, before and after a split by label."""

    def indices(own: Contraction) -> int:
        rows = max(len(own.summed), len(own.steps) * len(decode.ranks(own)))
        return (rows + 1) * draws * own.extent(own.output) * INDEX.itemsize + ALIGNMENT

    widest = max(len(labels) for step in block.steps for labels in step.inputs)
    digits = 2 * widest * draws * block.extent(block.output) * INDEX.itemsize
    state = indices(block) + of_arrays(block, block.output)
    return 3 * state + digits + indices(contraction) + _looping(block, tile, state) + LOOP_BYTES
