"""From einsum's arguments to a `Plan`, through a bounded cache."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from contract import operands as intake
from contract.contraction import Contraction
from contract.equation import Equation, resolve
from contract.errors import prefixed
from contract.kernels.host import current_backend
from contract.operands import Form
from contract.order import find_order
from contract.program import Labels
from contract.steps import make_steps
from contract.subscripts import Name, Subscripts
from contract.tiles.limits import Limit, frozen_tile
from contract.tiny import MOST_FOLDS
from semiring.algebra import specialise, state_of
from semiring.definition import Semiring
from semiring.elements import Parts
from semiring.recognition import Known


class Request(NamedTuple):
    """Everything that a plan depends on."""

    subscripts: Subscripts
    forms: tuple[Form, ...]
    semiring: Semiring
    optimize: Hashable
    limit: Limit | None
    tile: tuple[tuple[Name, int], ...]
    backend: str
    state: Hashable


def make_request(
    subscripts: Subscripts,
    forms: tuple[Form, ...],
    ring: Semiring,
    optimize: Any,
    max_bytes: int | None,
    tile: Any,
) -> Request:
    limit: Limit | None = None
    cuts: tuple[tuple[Name, int], ...] = ()
    if max_bytes is not None or tile is not None:
        with naming(subscripts):
            limit = None if max_bytes is None else Limit.of(max_bytes)
            cuts = () if tile is None else frozen_tile(tile)
    options = _frozen(optimize), limit, cuts, current_backend(), state_of(ring)
    return Request(subscripts, forms, ring, *options)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return _frozen(value.tolist()) if hasattr(value, "tolist") else value


def naming(
    subscripts: Subscripts, caller: str = "einsum"
) -> contextlib.AbstractContextManager[None]:
    """Put the equation in front of errors."""
    return prefixed(lambda: f'{caller} "{subscripts}"')


def design(request: Request) -> tuple[Equation, Contraction, Parts]:
    """The checked equation, its steps, and the traced values that the operators close over."""
    equation = resolve(request.subscripts, [shape for shape, _ in request.forms])
    ring = request.semiring
    algebra, captured = specialise(ring, intake.promote(request.forms, ring))
    if algebra.known_mul is Known.PLUS and algebra.selects and algebra.zero[0] == 0:
        raise ValueError(
            f'semiring "{ring.name}" has zero=0, but 0 is the one of a mul that adds. Its zero is '
            "-inf if add is max, and inf if add is min."
        )
    sizes = tuple(max(size, 1) for size in equation.sizes)

    def order(inputs: tuple[Labels, ...]) -> Sequence[tuple[int, int]]:
        in_turn = len(inputs) > 2 and not algebra.commutes
        return _order(inputs, equation.output, sizes, None if in_turn else request.optimize)

    steps = make_steps(equation.inputs, equation.output, sizes, order)
    # The parts of a long plan, such as its tiles and derivatives, keep to the kernels of the whole.
    # So does a plan with a limit on memory, of which kernels take less.
    wants_kernels = len(steps) > MOST_FOLDS or request.limit is not None
    backend = "kernels" if request.backend == "auto" and wants_kernels else request.backend
    contraction = Contraction(algebra, equation.inputs, equation.output, sizes, steps, backend)
    return equation, contraction, captured


# Other semirings and dtypes on the same network share its order.
_order = functools.lru_cache(maxsize=256)(find_order)
