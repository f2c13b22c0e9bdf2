"""The compiled loops that run a contraction in blocks, and merge the blocks' results.

Within a region all blocks have one shape, so one flat loop visits them, however many labels are
cut. Each iteration is checkpointed: a derivative recomputes a block and does not store it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.errors import PlanError
from contract.execution.contraction import Contraction, Region, sliced
from contract.execution.sparse import marginals as sparse_marginals
from contract.execution.sparse import traceback as sparse_traceback
from contract.execution.sparse.contraction import SparseContraction
from contract.execution.step_builder import Operands
from contract.execution.sweeps import decode as decoding
from contract.execution.sweeps import marginals as marginalising
from contract.execution.sweeps import portions
from contract.execution.sweeps import sample as sampling
from contract.execution.sweeps.marginals import Targets
from contract.execution.tiles.limits import MAX_UNROLLED, Tile, blocks
from contract.execution.tiles.nesting import Group, nested
from contract.ir.reducers.base import FAN_IN
from contract.ir.tracing import traced
from contract.primitives import concatenate
from semiring.elements import Parts
from semiring.replay import vary_alike

Starts = Mapping[int, Any]
Leaf = Callable[[Contraction, list[Parts], Starts], Parts]
"""Computes one block's partial result from its contraction, its operands and its corner."""
_Sweep = Callable[..., Any]
_NONE = np.int32(-1)
_MAX_COUNT = 2**32 - 1
"""The largest number or offset of a block, since the loops count in uint32."""


def _by_kind(dense: _Sweep, sparse: _Sweep, in_portions: _Sweep) -> _Sweep:
    """A sweep that takes either kind of contraction, and leaves a cut batch where it lies."""
    sweep = functools.singledispatch(dense)
    sweep.register(SparseContraction, sparse)
    return functools.partial(in_portions, sweep)


_decode = _by_kind(decoding.decode, sparse_traceback.decode, portions.decode)
_sample = _by_kind(sampling.sample, sparse_traceback.sample, portions.sample)
_marginals = _by_kind(marginalising.marginals, sparse_marginals.marginals, portions.marginals)


def value_in_blocks(
    contraction: Contraction, tile: Tile, operands: Operands, captured: Parts
) -> Parts:
    tile, groups = nested(contraction, tile)

    def leaf(block: Contraction, own: Operands, starts: Starts) -> Parts:
        return portions.value(*_after_groups(block, groups, own, captured), captured)

    if not tile:
        return leaf(contraction, operands, {})
    add = contraction.operations(captured, _summed(contraction, tile)).add
    zero = [((), part) for part in contraction.algebra.zero]
    depth = levels(contraction, tile)
    return _over_blocks(contraction, tile, operands, captured, zero, leaf, add, depth=depth)


def levels(contraction: Contraction, tile: Tile) -> int:
    """The levels of the tree in which the value's blocks merge, to keep rounding errors small."""
    summed = _summed(contraction, tile)
    reducers = {contraction.operations((), [label]).reducer(1, True) for label in summed}
    if all(traced(reducer).run_length is None for reducer in reducers):
        return 1
    count = blocks(contraction.sizes, summed)
    return next(n for n in itertools.count(1) if FAN_IN**n >= count)


def _after_groups(
    contraction: Contraction, groups: Sequence[Group], operands: Operands, captured: Parts
) -> tuple[Contraction, Operands]:
    """Run the groups in their tiles, and return the steps that are left, with their operands."""
    if not groups:
        return contraction, operands
    values, count = dict(enumerate(contraction.unpacked(operands))), len(contraction.inputs)
    for positions, tile in groups:
        own, sources = contraction.excerpt(positions)
        inputs = [values[i] for i in sources]
        values[count + positions[-1]] = value_in_blocks(own, tile, inputs, captured)
    done = {i for group in groups for i in group.positions}
    rest, sources = contraction.excerpt([i for i in range(len(contraction.steps)) if i not in done])
    return rest, [values[i] for i in sources]


def decode_in_blocks(
    contraction: Contraction, tile: Tile, operands: Operands, captured: Parts
) -> tuple[jax.Array, jax.Array]:
    """As `sweeps.decode.decode`. Of tied blocks the first wins, as it does for the gradient."""
    tile, groups = nested(contraction, tile)

    def leaf(block: Contraction, own: Operands, starts: Starts) -> tuple[jax.Array, jax.Array]:
        part, indices = _decode(*_after_groups(block, groups, own, captured), captured)
        return part, _placed(block, indices, starts) if starts else indices

    if not tile:
        return leaf(contraction, operands, {})
    ranks = decoding.ranks(contraction)
    merge = functools.partial(decoding.merged, contraction, captured)
    empty = [(ranks, contraction.algebra.zero[0]), ((len(contraction.decoded), *ranks), _NONE)]
    best, indices = _over_blocks(contraction, tile, operands, captured, empty, leaf, merge)
    return best, indices


def sample_in_blocks(
    contraction: Contraction,
    tile: Tile,
    operands: Operands,
    captured: Parts,
    key: Any,
    shape: tuple[int, ...],
    spare_bytes: float,
) -> tuple[Parts, jax.Array]:
    """As `sweeps.sample`."""
    if not tile:
        return _sample(contraction, operands, captured, key, shape, spare_bytes)

    def leaf(block: Contraction, own: list[Parts], starts: Starts) -> Parts:
        inside, between = jax.random.split(
            functools.reduce(jax.random.fold_in, starts.values(), key)
        )
        value, draws = _sample(block, own, captured, inside, shape, spare_bytes)
        noise = sampling.gumbel(between, draws.shape[1:], value[-1].dtype)
        peak = (jnp.broadcast_to(part, noise.shape) for part in value)
        return *value, *peak, noise, _placed(block, draws, starts)

    def merge(old: Parts, new: Parts) -> Parts:
        return *add(old[:parts], new[:parts]), *sampling.race(zero, old[parts:], new[parts:])

    zero, add = contraction.algebra.zero, contraction.operations(captured).add
    parts, scores = len(zero), sampling.no_draw(zero)[:-1]
    empty = [*(((), x) for x in zero), *((shape, x) for x in scores)]
    empty.append(((len(contraction.summed), *shape), _NONE))
    found = _over_blocks(contraction, tile, operands, captured, empty, leaf, merge, key=key)
    return found[:parts], jnp.where(sampling.has_draws(found[:parts]), found[-1], -1)


def marginals_in_blocks(
    contraction: Contraction, tile: Tile, operands: Operands, captured: Parts, of: Targets = None
) -> list[Parts]:
    """As `sweeps.marginals`. Each block's are added into their windows of the whole."""
    if not tile:
        return _marginals(contraction, operands, captured, of)
    whole, positions = contraction.unpacked(operands), range(len(contraction.inputs))
    axes: Sequence[Any] = of or [contraction.stored_labels(i) for i in positions]

    def visit(totals: list[Parts], starts: Starts, sizes: Tile) -> list[Parts]:
        block, own = contraction.block(whole, starts, sizes)
        before = [[sliced(x, k, starts, sizes) for x in parts] for parts, k in zip(totals, axes)]
        found = _marginals(block, own, captured, of)
        old, new = (
            tuple(concatenate.join(x, block.target) for x in zip(*y)) for y in (before, found)
        )
        is_later = jnp.any(jnp.stack(list(starts.values())) > 0)
        add = block.operations(captured).add
        after = _merged(add, old, new, True if block.algebra.known_add else is_later)
        shapes = [parts[0].shape for parts in found]
        windows = zip(*(concatenate.split(x, shapes, block.target) for x in after))
        return [
            tuple(_put(x, y, labels, starts) for x, y in zip(*pair))
            for *pair, labels in zip(totals, windows, axes)
        ]

    zero = contraction.algebra.zero
    shapes = map(contraction.shape, of) if of else map(contraction.stored_shape, positions)
    totals = [tuple(jnp.broadcast_to(x, shape) for x in zero) for shape in shapes]
    return _loop(contraction, tile, _like(totals, (whole, captured)), visit)


def _over_blocks(
    contraction: Contraction,
    tile: Tile,
    operands: Operands,
    captured: Parts,
    empty: Sequence[tuple[tuple[int, ...], Any]],
    leaf: Leaf,
    merge: Callable[[Parts, Parts], Parts],
    *,
    depth: int = 1,
    key: Any = None,
) -> Parts:
    """Merge the blocks' `leaf` results. `empty` gives each part's leading axes and initial value.

    The blocks of an output merge in a tree of `depth` levels, to keep rounding errors small.
    """
    whole, output = contraction.unpacked(operands), contraction.output
    outer = {label: extent for label, extent in tile.items() if label in output}
    inner = _summed(contraction, tile)
    count = blocks(contraction.sizes, inner)
    # An unknown `add` need not have a derivative at its identity.
    starts_empty = depth == 1 and contraction.algebra_for(inner).known_add is not None

    def fresh(shape: tuple[int, ...]) -> Parts:
        state = tuple(jnp.full((*leading, *shape), first) for leading, first in empty)
        return _like(state, (whole, captured, key))

    def one_output_block(at: Starts, extents: Tile) -> Parts:
        def part_at(starts: Starts, sizes: Tile) -> Parts:
            starts = {**at, **starts}
            return leaf(*contraction.block(whole, starts, {**extents, **sizes}), starts)

        def visit(state: Any, starts: Starts, sizes: Tile) -> Any:
            (number, totals), part, merged = state, part_at(starts, sizes), []
            for level, total in enumerate(totals):
                unit = np.uint32(FAN_IN**level)
                arrives = ((number + 1) % unit == 0) | (number + 1 == np.uint32(count))
                digit = number // unit if level == depth - 1 else number // unit % FAN_IN
                part = _merged(merge, total, part, starts_empty or arrives & (digit > 0))
                merged.append(jax.tree.map(functools.partial(jnp.where, arrives), part, total))
            return number + 1, merged

        empty = fresh(contraction.resized(extents).shape(output))
        if not inner:
            return _like(part_at({}, {}), empty)
        return _loop(contraction, inner, (np.uint32(0), [empty] * depth), visit)[1][-1]

    def place(state: Parts, starts: Starts, sizes: Tile) -> Parts:
        parts = one_output_block(starts, sizes)
        return tuple(_put(x, part, output, starts) for x, part in zip(state, parts))

    if not outer:
        return one_output_block({}, {})
    return _loop(contraction, outer, fresh(contraction.shape(output)), place)


def _loop(
    contraction: Contraction, tile: Tile, state: Any, visit: Callable[[Any, Starts, Tile], Any]
) -> Any:
    """`state = visit(state, starts, sizes)` for each block."""
    if (most := max(blocks(contraction.sizes, tile), *contraction.shape((*tile,)))) > _MAX_COUNT:
        raise PlanError(
            f"the loop over tiles would count to {most}, and the limit is {_MAX_COUNT}. "
            "Pass a larger tile=, or reshape a label that long into two."
        )
    if (count := unrolled(contraction, tile)) > MAX_UNROLLED:
        raise PlanError(
            f"the tile cuts windows or a band into {count} blocks, each of which is compiled by "
            f"itself, and the limit is {MAX_UNROLLED}. Pass a larger tile=, or cut another label."
        )
    for region in contraction.regions(tile):

        def iteration(carry: Any, _: None, region: Region = region) -> Any:
            state, number = carry
            starts: dict[int, Any] = {}
            rest = number
            for label, span in reversed(list(region.items())):
                count = np.uint32(span.blocks)  # Unsigned starts need no check for a sign.
                starts[label], rest = lax.rem(rest, count) * span.size + span.start, rest // count
                if label in contraction.sliding:
                    starts[label] = np.uint32(span.start)
            sizes = {label: span.size for label, span in region.items()}
            return (visit(state, starts, sizes), number + 1), None

        length = math.prod(span.blocks for span in region.values())
        (state, _), _ = lax.scan(jax.checkpoint(iteration), (state, np.uint32(0)), length=length)
    return state


def unrolled(contraction: Contraction, tile: Tile) -> int:
    """How many blocks the sliding labels are cut into."""
    return blocks(contraction.sizes, {k: n for k, n in tile.items() if k in contraction.sliding})


def _summed(contraction: Contraction, tile: Tile) -> Tile:
    return {label: extent for label, extent in tile.items() if label not in contraction.output}


def _merged(merge: Callable[[Parts, Parts], Parts], total: Parts, part: Parts, holds: Any) -> Parts:
    """`merge(total, part)` if the flag `holds` says that `total` is not empty, else `part`."""
    if holds is True:
        return merge(total, part)
    return lax.cond(holds, lambda: merge(total, part), lambda: _like(part, total))


def _placed(block: Contraction, indices: Any, starts: Starts) -> Any:
    """Indices within a block, as indices within the whole."""
    offsets = jnp.zeros(len(block.decoded), np.int32)
    if cut := [label for label in starts if label not in block.output]:
        rows = np.searchsorted(block.decoded, cut)
        offsets = offsets.at[rows].set(jnp.stack([starts[label] for label in cut]).astype(np.int32))
    return jnp.where(indices < 0, -1, indices + offsets.reshape(-1, *[1] * (indices.ndim - 1)))


def _put(array: Any, part: Any, labels: Sequence[Any], starts: Starts) -> Any:
    """`array`, whose last axes are `labels`, with one block replaced."""
    if starts.keys().isdisjoint(labels):
        return part
    corner = [starts.get(k, np.uint32(0)) for k in [-1] * (array.ndim - len(labels)) + [*labels]]
    return lax.dynamic_update_slice(array, part, corner)


def _like(state: Any, models: Any) -> Any:
    """Inside `shard_map`, a loop's state must vary over devices as what flows into it does."""
    leaves, tree = jax.tree.flatten(state)
    distinct = {jax.typeof(x).mat.varying: x for x in jax.tree.leaves(models)}
    return jax.tree.unflatten(tree, vary_alike([*leaves, *distinct.values()])[: len(leaves)])
