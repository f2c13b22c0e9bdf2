"""A cell as graphs of scalar operations: its forward pass, and the backward pass that JAX derives.

In the backward pass a cell sends a *message* along each read: the cotangent of the slot that it
read. Its own slots' cotangents are the sums of the messages from later cells. Whatever else that
pass needs is *kept* by the forward pass, so it neither reads a weight nor repeats any arithmetic.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from contract.ir.lattice.cell import Cell, Place
from contract.ir.lattice.grid import Seed
from semiring.expression import Expression, Node, node, trace, walk

_FLAGS = (np.dtype(bool),) * (len(Place._fields) + 1)


class Passes(NamedTuple):
    """The first four are the arguments of the others."""

    sources: Expression
    inputs: Expression
    flags: Expression
    """Those of a `Place`, and one that is true for the last cell."""
    received: Expression
    """A message for each read that has a derivative."""
    slots: Expression
    suspects: Expression
    kept: Expression
    """What the choices need, if a path is wanted, or what the backward pass needs."""
    choices: Expression
    """Each state's best link, as a function of the kept flags and of whether the cell is first."""
    sent: Expression
    gradients: Expression

    @property
    def expressions(self) -> Expression:
        return self.slots + self.suspects + self.kept + self.sent + self.gradients


@functools.lru_cache(maxsize=256)
def passes_of(cell: Cell, traces_back: bool, seed: Seed | None) -> Passes:
    source_dtypes = [cell.slots[read.slot] for read in cell.reads]
    moving = cell.moving_reads if seed is not None else []
    groups = source_dtypes, cell.inputs, _FLAGS, [source_dtypes[i] for i in moving]
    counts: list[int] = []

    def both(*arguments: Any) -> Any:
        sources, inputs, (*flags, is_last), received = _grouped(arguments, map(len, groups))
        function, primals = cell.as_function(
            sources, inputs, Place(*flags), seed.inputs if seed else ()
        )
        if seed is None:
            outcome, cotangents = function(*primals)[1], ()
        else:
            _, pullback, outcome = jax.vjp(function, *primals, has_aux=True)

            def cotangent(slot: int) -> Any:
                number = cell.slots[slot].type
                terms = [x for i, x in zip(moving, received) if cell.reads[i].slot == slot]
                total = sum(terms[1:], terms[0]) if terms else number(0)
                is_seed = slot == cell.value[seed.part]
                return jnp.where(is_last, total + number(1), total) if is_seed else total

            cotangents = pullback(tuple(map(cotangent, cell.moving_slots)))
        choices = outcome.choices if traces_back else ()
        sent, gradients = cotangents[: len(moving)], cotangents[len(moving) :]
        results = outcome.slots, outcome.suspects, choices, sent, gradients
        counts.extend(map(len, results))
        return results

    dtypes = list(itertools.chain(*groups))
    # A kernel may hold its states in float64 even where JAX has none.
    with jax.enable_x64(jax.enable_x64.value or np.float64 in cell.slots):
        slots, suspects, choices, sent, gradients = _grouped(trace(both, dtypes), counts)
    arguments = [node("input", dtype, index=i) for i, dtype in enumerate(dtypes)]
    sources, inputs, flags, received = _grouped(arguments, map(len, groups))
    if cell.value_dtypes != tuple(cell.slots[slot] for slot in cell.value):
        # Doubled states only select and add, so each message is 0 or 1, and needs no more digits.
        (narrow,) = cell.value_dtypes
        received, sent, gradients = (_in_dtype(x, narrow) for x in (received, sent, gradients))
    kept = tuple(x for x in walk(choices, _is_flag) if _is_flag(x) and x not in flags)
    kept += _needed(sent + gradients, (*received, flags[-1]), flags)
    return Passes(sources, inputs, flags, received, slots, suspects, kept, choices, sent, gradients)


def dependents(roots: Expression, arguments: Expression) -> set[Any]:
    """The nodes under `roots` that depend on any of these arguments, with the arguments."""
    found = set(arguments)
    for each in walk(roots):
        if not found.isdisjoint(each.args):
            found.add(each)
    return found


def _is_flag(each: Node) -> bool:
    return each.dtype == bool and each.op != "constant"


def _in_dtype(roots: Expression, dtype: np.dtype) -> Expression:
    """`roots` with all their floats in `dtype`. The flags that they read stay as they are."""
    new: dict[Node, Node] = {}
    for old in walk(roots, _is_flag):
        if old.dtype == bool:
            new[old] = old
        else:
            new[old] = node(old.op, dtype, [new[arg] for arg in old.args], **old.params)
    return tuple(new[root] for root in roots)


def _needed(roots: Expression, late: Expression, free: Expression) -> Expression:
    """The last nodes on the way to `roots` that are known without the arguments `late`."""
    waiting = dependents(roots, late)
    early = walk(roots, lambda each: each not in waiting)
    return tuple(x for x in early if x not in waiting and x not in free and x.op != "constant")


def _grouped(values: Any, counts: Any) -> list[tuple[Any, ...]]:
    rest = iter(values)
    return [tuple(itertools.islice(rest, count)) for count in counts]
