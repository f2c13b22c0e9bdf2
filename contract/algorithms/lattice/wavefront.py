"""One item of a lattice in JAX: a scan over its anti-diagonals, and the trace-back of its path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.ir.lattice.cell import Cell, Place, replaced
from contract.ir.lattice.grid import Grid, Lattice
from contract.ir.lattice.walks import BEGIN
from contract.ir.reducers.selection import INDEX
from semiring.elements import Parts, either


def front_size(grid: Grid) -> int:
    """The most cells that an anti-diagonal has in the band."""
    return min(grid.rows, grid.columns, (grid.high - grid.low) // 2 + 1)


def depth(cell: Cell) -> int:
    """How many anti-diagonals the scan holds, which is as many as the longest step spans."""
    return max([read.down + read.right for read in cell.reads], default=1)


def results(lattice: Lattice, bounds: Any, inputs: Sequence[Any]) -> list[Any]:
    """What `lattice.results` describes, without the axis of items."""
    grid = lattice.grid
    clock = jnp.arange(grid.diagonals, dtype=INDEX)
    if lattice.seed is None:
        value, is_suspect, choices = _scan(lattice, bounds, clock, lambda t: _at(grid, inputs, t))
        paths = [_trace_back(lattice, bounds, choices)] if lattice.traces_back else []
        return [*value, is_suspect, *paths]
    part, moving = lattice.seed

    def seeded(*own: Any) -> Any:
        # The transpose of a gather inside the loop would write a whole grid at each step.
        entries = _at(grid, replaced(inputs, moving, own), clock[:, None])
        value, is_suspect, _ = _scan(lattice, bounds, (clock, entries), None)
        return value[part], [*value, is_suspect]

    whole = (jnp.broadcast_to(inputs[i], (grid.rows, inputs[i].shape[1])) for i in moving)
    total, pullback, found = jax.vjp(seeded, *whole, has_aux=True)
    return [*found, *pullback(jnp.ones_like(total))]


def _top(grid: Grid, t: Any) -> Any:
    """The first row in which anti-diagonal `t` may have a cell."""
    return jnp.maximum(jnp.maximum(t - (grid.columns - 1), (t - grid.high + 1) >> 1), 0)


def _cells(grid: Grid, t: Any) -> tuple[Any, Any]:
    """The rows and the columns of anti-diagonal `t`. The last may lie outside the grid."""
    i = _top(grid, t) + jnp.arange(front_size(grid), dtype=INDEX)
    return i, t - i


def _at(grid: Grid, inputs: Sequence[Any], t: Any) -> Parts:
    """The entries of each input along an anti-diagonal."""
    i, j = _cells(grid, t)

    def entries(x: Any) -> Any:
        if x.size == 1:
            return jnp.broadcast_to(x[0, 0], i.shape)
        column = j if x.shape[1] in (1, grid.columns) else j - i - grid.low
        return x[jnp.clip(i, 0, len(x) - 1), jnp.clip(column, 0, x.shape[1] - 1)]

    return tuple(map(entries, inputs))


def _is_inside(bounds: Any, i: Any, j: Any) -> Any:
    rows, columns, low, high = bounds
    return (i >= 0) & (i < rows) & (j >= 0) & (j < columns) & (j - i >= low) & (j - i <= high)


def _scan(lattice: Lattice, bounds: Any, xs: Any, entries_at: Any) -> tuple[Parts, Any, Any]:
    """The value, the flag for suspects, and each anti-diagonal's choices if a path is wanted.

    `xs` has the times. It has the inputs' entries too, unless `entries_at` gives those of a time.
    Each slot has a ring of the last anti-diagonals, so a long step takes no more code than a short.
    """
    cell, grid, size = lattice.cell, lattice.grid, front_size(lattice.grid)
    (rows, columns, _, high), held = bounds, depth(cell)

    def advance(carry: Any, x: Any) -> Any:
        rings, value, is_suspect = carry
        t, entries = (x, entries_at(x)) if entries_at else x
        i, j = _cells(grid, t)
        sources = []
        for down, right, slot in cell.reads:
            age = down + right
            shift = _top(grid, t) - down - _top(grid, t - age)
            front = lax.dynamic_index_in_dim(rings[slot], (t - age) % held, keepdims=False)
            padded = jnp.pad(front, age, constant_values=cell.blank[slot])
            sources.append(lax.dynamic_slice(padded, (shift + age,), (size,)))
        is_inside, is_end = _is_inside(bounds, i, j), j == jnp.minimum(columns - 1, i + high)
        is_below = i + high >= columns
        place = Place(is_inside, t == 0, is_end & is_below, is_end & ~is_below)
        slots, suspects, choices = cell(tuple(sources), entries, place)
        for flags in suspects:
            is_suspect |= (flags & is_inside).any()
        is_last, at = (t == rows + columns - 2) & (rows > 0), rows - 1 - _top(grid, t)
        ends = (lax.dynamic_index_in_dim(slots[slot], at, keepdims=False) for slot in cell.value)
        value = either(is_last, tuple(ends), value)
        kept: Any = ()
        if lattice.traces_back:
            narrow = np.min_scalar_type(max(map(len, cell.links)))
            kept = jnp.stack([jnp.broadcast_to(x.astype(narrow), size) for x in choices])
        rings = [lax.dynamic_update_index_in_dim(*pair, t % held, 0) for pair in zip(rings, slots)]
        return (rings, value, is_suspect), kept

    blank = [jnp.full((held, size), x) for x in cell.blank]
    first = blank, tuple(jnp.asarray(cell.blank[i]) for i in cell.value), np.False_
    (_, value, is_suspect), choices = lax.scan(advance, first, xs)
    return value, is_suspect, choices


def _trace_back(lattice: Lattice, bounds: Any, choices: Any) -> Any:
    """Follow the choices from the last cell. Each step visits one state of one cell."""
    grid, links = lattice.grid, lattice.cell.links
    table = np.zeros((len(links), max(map(len, links)), 3), INDEX)
    for state, own in enumerate(links):
        table[state, : len(own)] = [link[:3] for link in own]

    def back(at: Any, _: None) -> Any:
        i, j, state = at
        is_live = (state != BEGIN) & _is_inside(bounds, i, j)
        down, right, source = jnp.asarray(table)[
            state, choices[i + j, state, i - _top(grid, i + j)]
        ]
        is_shown = is_live & (state < lattice.cell.states)
        return (i - down, j - right, jnp.where(is_live, source, BEGIN)), (jnp.stack(at), is_shown)

    last = bounds[0] - 1, bounds[1] - 1, INDEX.type(len(links) - 1)
    _, (visits, is_shown) = lax.scan(back, last, length=grid.diagonals + 1)
    end = is_shown.sum(dtype=INDEX) + is_shown.argmax().astype(INDEX)
    order = end - 1 - jnp.arange(grid.diagonals, dtype=INDEX)
    return jnp.where(((order >= 0) & is_shown[order])[:, None], visits[order], -1)
