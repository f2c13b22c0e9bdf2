"""`lattice`: sums and best paths over the walks across a grid, as in sequence alignment."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from contract.algorithms.lattice.bands import Band, stored, stored_diagonals
from contract.algorithms.lattice.solve import Problem, numbers_for
from contract.api.eager import fast_call
from contract.api.errors import error_prefix
from contract.api.executor import execute
from contract.api.explicit_axes import batch_cuts, with_batch_cut
from contract.api.guards import check_products
from contract.api.intake import accept
from contract.api.lattice_arguments import Moves, Offsets, Shape, checked, parsed, radius_of
from contract.api.lengths import clipped
from contract.api.tempering import temperature
from contract.api.widening import widened_for_sums
from contract.backends.target import Target, current_target
from contract.execution.tiles.limits import require_room
from contract.ir.lattice.walks import Walks
from contract.planning.signature import Signature
from contract.primitives.routine import as_items
from semiring.definition import Semiring
from semiring.elements import Parts
from semiring.laws import LawGroup
from semiring.registry import get

_CALL = "lattice(moves)"


class _Request(NamedTuple):
    """All that a call's code depends on, beside its signature."""

    walks: Walks
    offsets: tuple[Offsets, ...]
    batch: Shape
    band: Band
    path_columns: int
    """0 if no path is wanted."""
    is_tempered: bool
    target: Target


def lattice(
    moves: Mapping[Any, Any],
    *,
    semiring: Semiring | str,
    start: Any = None,
    final: Any = None,
    lengths: Any = None,
    band: int | None = None,
    return_path: bool = False,
) -> Any:
    """The sum, over the walks across a grid of M by N cells, of the product of their weights.

    Args:
        moves: From a step `(down, right)` to its weights, which broadcast against [..., M, N] or
            are `banded`. A weight is read at the cell that the step enters. The key
            `(down, right, source, target)` also moves from one state to another.
        semiring: "min_plus" for DTW and edit distance, "log" for a likelihood, or any other.
        start: A weight with which a walk may begin at any cell, in state 0, or a dict of them by
            state. Without it, a walk begins at the first cell.
        final: A weight with which a walk may end at any cell, in any state, or a dict of them by
            state. Without it, a walk ends at the last cell.
        lengths: A pair `(rows, columns)` of shape [...] each: every item's own M and N.
        band: Keeps the cells within this many diagonals of those of the first and the last cell.
        return_path: Whether to return a best walk too, as int32 [..., M + N - 1, 2]: its cells in
            order, then -1. States add a third column.

    >>> cost = [[0, 2, 4], [1, 1, 3], [5, 2, 1]]
    >>> steps = {(1, 1): cost, (1, 0): cost, (0, 1): cost}
    >>> total, path = lattice(steps, semiring="min_plus", return_path=True)
    >>> int(total), path.tolist()
    (2, [[0, 0], [1, 1], [2, 2], [-1, -1], [-1, -1]])
    """
    ring = get(semiring)
    with error_prefix(_CALL):
        own, weights = parsed(moves, start, final, ring)
        static = own, radius_of(band), bool(return_path)
    if lengths is None:  # Lengths are checked by their values, which the fast path would hide.
        return fast_call(_checked, (*static, None), ring)(*weights)
    return _checked(*static, lengths, ring, *weights)


def _checked(
    moves: Moves, radius: int | None, has_path: bool, lengths: Any, ring: Semiring, *weights: Any
) -> Any:
    with error_prefix(_CALL), moves.named_in_errors():
        accepted = accept(weights, ring, widened_for_sums)
        signature, is_tempered = accepted.signature, accepted.signature.hard is not None
        if has_path and not signature.algebra.selects:
            raise ValueError(
                f'semiring "{ring.name}" adds walks up and does not select one, so it has no '
                "path. Use one whose add is max or min."
            )
        batch, band, lengths = checked(moves, signature.shapes, lengths, radius)
        check_products(accepted, frozenset([LawGroup.DISTRIBUTES]))
        columns = (2 + moves.has_states) * has_path
        request = _Request(
            moves.walks, moves.offsets, batch, band, columns, is_tempered, current_target()
        )
        # A cell takes the temperature itself, so the executor is shown only the base.
        accepted = accepted._replace(signature=signature.external)
        return execute(_lattice, (request, signature.external.without_shapes), accepted, lengths)


def _lattice(request: _Request, signature: Signature, *arguments: Any) -> Any:
    walks, offsets, batch, band, path_columns, is_tempered, target = request
    algebra, grid, items = signature.algebra, band.grid, math.prod(batch)

    def as_input(x: Any, own: Offsets, fill: Any) -> Any:
        laid_out = stored(grid, x) if own is None else stored_diagonals(grid, x, own, fill)
        result = as_items(laid_out, batch, 2)
        if result.size > np.size(x):
            require_room(result.size * result.dtype.itemsize, 0)
        return result

    def presence(own: Offsets) -> Any:
        flags = True if own is None else jnp.ones((len(own), grid.columns), bool)
        return as_input(flags, own, False)

    def body(given: list[Any], captured: Parts, lengths: Any) -> Any:
        if is_tempered:
            captured = (temperature(captured[0], algebra.dtypes[0]),)
        if items * grid.rows * grid.columns:
            pairs = zip(lengths or (None, None), (grid.rows, grid.columns))
            rows, columns = (clipped(x, batch if lengths else (), most) for x, most in pairs)
            bounds = band.bounds(rows, columns, walks.finals is not None).reshape(-1, 4)
            weights = [
                tuple(as_input(x, own, zero) for x, zero in zip(parts, algebra.zero))
                for parts, own in zip(map(signature.elements, given), offsets)
            ]
            numbers = numbers_for(algebra, is_tempered)
            problem = Problem(
                numbers,
                target,
                walks.within(grid.rows, grid.columns),
                grid,
                bounds,
                weights,
                lambda: list(map(presence, offsets)),
            )
            parts, paths = problem.solve(captured, bool(path_columns))
        else:
            parts = tuple(jnp.full(items, zero) for zero in algebra.zero)
            paths = [jnp.full((items, grid.diagonals, path_columns), -1, np.int32)]
        if is_tempered:
            parts = (jnp.where(jnp.isnan(captured[0]), np.nan, parts[0]),)
        value = algebra.result([x.reshape(batch) for x in parts])
        if not path_columns:
            return value
        return value, paths[0][..., :path_columns].reshape(*batch, grid.diagonals, path_columns)

    cuts = batch_cuts(len(batch), (arguments[0], 2), (arguments[2], 0))
    return with_batch_cut(body, cuts, *arguments)
