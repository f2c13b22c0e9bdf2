"""The compiled loops over blocks, for each job.

Within a region all blocks have one shape, so one flat loop visits them, however many labels are
cut. Each turn is checkpointed: a derivative works a block out again in place of storing it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract import cutting, pieces
from contract.contraction import Contraction, Operands
from contract.primitive import vary_alike
from contract.program import Labels
from contract.steps import Step
from contract.sweeps import decode as decoding
from contract.sweeps import gradient
from contract.sweeps import marginals as marginalising
from contract.sweeps import sample as sampling
from contract.tiles.limits import Tile
from semiring.algebra import Algebra
from semiring.elements import Parts

Starts = Mapping[int, Any]
Absorb = Callable[[Parts, Contraction, list[Parts], Starts], Parts]
"""A state with one more block taken in, given the block, its operands and where it starts."""


def value(contraction: Contraction, tile: Tile, operands: Operands, captured: Parts) -> Parts:
    if not tile:
        return gradient.value(contraction, operands, captured)
    sums = [label for label in tile if label not in contraction.output]

    def absorb(total: Parts, block: Contraction, own: list[Parts], starts: Starts) -> Parts:
        part = gradient.value(block, own, captured)
        return _add(block, total, part, captured, starts, sums)

    zero = [((), part) for part in contraction.algebra.zero]
    return _over_blocks(contraction, tile, operands, captured, zero, absorb)


def decode(
    contraction: Contraction, tile: Tile, operands: Operands, captured: Parts
) -> tuple[jax.Array, jax.Array]:
    """As `sweeps.decode`. Of tied blocks the first wins, as it does for the gradient."""
    if not tile:
        return decoding.decode(contraction, operands, captured)
    algebra = contraction.algebra
    sums = [label for label in tile if label not in contraction.output]

    def absorb(state: Parts, block: Contraction, own: list[Parts], starts: Starts) -> Parts:
        part, indices = decoding.decode(block, own, captured)
        (best,) = _add(block, state[:1], (part,), captured, starts, sums)
        indices = jnp.where(best == state[0], state[1], _placed(block, indices, starts))
        return best, jnp.where(best == best, indices, -1)

    best, indices = _over_blocks(
        contraction, tile, operands, captured, _nothing_yet(algebra, contraction.summed), absorb
    )
    return best, indices


def sample(
    contraction: Contraction,
    tile: Tile,
    operands: Operands,
    captured: Parts,
    key: Any,
    shape: tuple[int, ...],
    spare_bytes: float,
) -> tuple[jax.Array, jax.Array]:
    """As `sweeps.sample`. A block's draw replaces the last with the block's share of the mass."""
    if not tile:
        return sampling.sample(contraction, operands, captured, key, shape, spare_bytes)

    def absorb(state: Parts, block: Contraction, own: list[Parts], starts: Starts) -> Parts:
        peak, mass, drawn = state
        own_key = key
        for start in starts.values():
            own_key = jax.random.fold_in(own_key, start)
        inside, between = jax.random.split(own_key)
        part, draws = sampling.sample(block, own, captured, inside, shape, spare_bytes)
        top = jnp.where((part > peak) | (part != part), part, peak)
        shift = jnp.where(jnp.isfinite(top), top, 0)
        weight = jnp.exp(part - shift)
        mass = mass * jnp.exp(peak - shift) + weight
        takes = jax.random.uniform(between, draws.shape[1:], mass.dtype) * mass < weight
        return top, mass, jnp.where(takes, _placed(block, draws, starts), drawn)

    zero, none = _nothing_yet(contraction.algebra, contraction.summed, shape)
    empty = [zero, ((), zero[1].dtype.type(0)), none]
    peak, mass, draws = _over_blocks(contraction, tile, operands, captured, empty, absorb, key)
    finite = jnp.isfinite(peak)
    return jnp.where(finite, peak + jnp.log(mass), peak), jnp.where(finite, draws, -1)


def marginals(
    contraction: Contraction, tile: Tile, operands: Operands, captured: Parts
) -> list[Parts]:
    """As `sweeps.marginals`. Each block's are added into their windows of the whole."""
    if not tile:
        return marginalising.marginals(contraction, operands, captured)
    whole, inputs = contraction.unpacked(operands), contraction.inputs

    def visit(totals: list[Parts], starts: Starts, sizes: Tile) -> list[Parts]:
        block, own = cutting.block(contraction, whole, starts, sizes)
        before = cutting.block(contraction, totals, starts, sizes)[1]
        found = marginalising.marginals(block, own, captured)
        old, new = (tuple(pieces.join(x, block.backend) for x in zip(*y)) for y in (before, found))
        after = _add(block, old, new, captured, starts, list(tile))
        shapes = list(map(block.shape, inputs))
        windows = zip(*(pieces.split(x, shapes, block.backend) for x in after))
        return [
            tuple(_put(x, y, labels, starts) for x, y in zip(*pair))
            for *pair, labels in zip(totals, windows, inputs)
        ]

    zero = contraction.algebra.zero
    totals = [tuple(jnp.broadcast_to(x, contraction.shape(own)) for x in zero) for own in inputs]
    return _loop(contraction, tile, _like(totals, (whole, captured)), visit)


def _over_blocks(
    contraction: Contraction,
    tile: Tile,
    operands: Operands,
    captured: Parts,
    empty: Sequence[tuple[tuple[int, ...], Any]],
    absorb: Absorb,
    key: Any = None,
) -> Parts:
    """A state for each output. `empty` gives each part's leading axes, and its first value."""
    whole, output = contraction.unpacked(operands), contraction.output
    outer = {label: extent for label, extent in tile.items() if label in output}
    inner = {label: extent for label, extent in tile.items() if label not in output}

    def fresh(shape: tuple[int, ...]) -> Parts:
        state = tuple(jnp.full((*leading, *shape), first) for leading, first in empty)
        return _like(state, (whole, captured, key))

    def one_output_block(at: Starts, extents: Tile) -> Parts:
        def visit(state: Parts, starts: Starts, sizes: Tile) -> Parts:
            starts = {**at, **starts}
            block, own = cutting.block(contraction, whole, starts, {**extents, **sizes})
            return absorb(state, block, own, starts)

        return _loop(contraction, inner, fresh(contraction.resized(extents).shape(output)), visit)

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
    if not tile:
        return visit(state, {}, {})
    for region in cutting.regions(contraction, tile):

        def turn(carry: Any, _: None, region: Mapping[int, cutting.Run] = region) -> Any:
            state, number = carry
            starts, rest = {}, number
            for label, run in reversed(list(region.items())):
                count = np.uint32(run.blocks)  # unsigned, so that no slice checks for a sign
                starts[label], rest = lax.rem(rest, count) * run.size + run.start, rest // count
            sizes = {label: run.size for label, run in region.items()}
            return (visit(state, starts, sizes), number + 1), None

        length = math.prod(run.blocks for run in region.values())
        (state, _), _ = lax.scan(jax.checkpoint(turn), (state, np.uint32(0)), length=length)
    return state


def _add(
    block: Contraction, total: Parts, part: Parts, captured: Parts, starts: Starts, sums: list[int]
) -> Parts:
    """`add` as a step, so that NaN, ties and derivatives are those of an untiled sum."""
    if not sums:
        return part

    def added() -> Parts:
        step = Step((0,), ((0, 1),), (1,), (0,))
        pair = Contraction(
            block.algebra, step.inputs, step.kept, (2, part[0].size), (step,), block.backend
        )
        stacked = tuple(jnp.stack([x.ravel(), y.ravel()]) for x, y in zip(total, part))
        return tuple(x.reshape(part[0].shape) for x in pair.value([stacked], captured))

    if block.algebra.known_add is not None:
        return added()
    # An unknown `add` need not have a derivative at its identity.
    is_first = jnp.all(jnp.stack([starts[label] for label in sums]) == 0)
    return lax.cond(is_first, lambda: _like(part, total), added)


def _nothing_yet(algebra: Algebra, summed: Labels, draws: tuple[int, ...] = ()) -> list[Any]:
    return [((), algebra.zero[0]), ((len(summed), *draws), np.int32(-1))]


def _placed(block: Contraction, indices: Any, starts: Starts) -> Any:
    """Indices within a block, as indices within the whole."""
    offsets = jnp.zeros(len(block.summed), np.int32)
    if cut := [label for label in starts if label not in block.output]:
        rows = np.searchsorted(block.summed, cut)
        offsets = offsets.at[rows].set(jnp.stack([starts[label] for label in cut]).astype(np.int32))
    return jnp.where(indices < 0, -1, indices + offsets.reshape(-1, *[1] * (indices.ndim - 1)))


def _put(array: Any, part: Any, labels: Labels, starts: Starts) -> Any:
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
