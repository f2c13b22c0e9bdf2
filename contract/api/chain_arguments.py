"""The arguments of `chain` and `sample_chain`: their checks, and the flattening of their batch."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from contract.algorithms.chain.absent import run_with_absent_entries
from contract.algorithms.chain.forward import Forward
from contract.algorithms.chain.transitions import banded_pattern, sparse_pattern
from contract.api.explicit_axes import MeshAxes, batch_cuts
from contract.api.intake import Accepted
from contract.api.lengths import accept_lengths, clipped
from contract.ir.recurrence import Model, Storage
from contract.operands.banded import Banded
from contract.operands.sparse import Sparse, as_sparse, is_sparse, sparse
from contract.primitives.routine import as_items
from semiring.elements import Parts

Shape = tuple[int, ...]


class Arguments(NamedTuple):
    """A call's operands, with a banded or sparse transition taken apart."""

    operands: tuple[Any, ...]
    """Start, what the transition stores, steps, and `final` if it is given."""
    structure: Banded | Sparse | None

    @staticmethod
    def of(start: Any, transition: Any, steps: Any, final: Any) -> Arguments:
        if is_sparse(transition) and not isinstance(transition, Sparse):
            transition = sparse(transition)
        structure = transition if isinstance(transition, Banded | Sparse) else None
        operands = start, structure.stored if structure else transition, steps, final
        return Arguments(operands[:3] if final is None else operands, structure)

    @property
    def storage(self) -> Storage:
        if self.structure is None:
            return Storage.DENSE
        return Storage.BANDED if isinstance(self.structure, Banded) else Storage.SPARSE

    def checked(self, routine: Forward, accepted: Accepted, lengths: Any) -> tuple[Batch, Any]:
        """What is static of the batch, and the indices that go with the operands."""
        stored = accepted.signature.shapes
        shapes = (stored[0], self.structure.shape, *stored[2:]) if self.structure else stored
        _check_shapes(self.structure is None, *shapes)
        lengths, known = accept_lengths(lengths, shapes[2][-2])
        batch = _batch(np.shape(lengths), *shapes)
        _check_not_concatenated(shapes, np.shape(lengths), known)
        if isinstance(self.structure, Sparse):
            stored = stored[0], (*stored[1][:-1], 1, stored[1][-1]), *stored[2:]
        on_host = tuple(isinstance(x, np.ndarray) for x in accepted.arrays)
        _check_room(routine, batch, stored, on_host)
        offsets = self.structure.offsets if isinstance(self.structure, Banded) else ()
        pattern = as_sparse(self.structure).pattern if isinstance(self.structure, Sparse) else None
        return Batch(batch, offsets), (lengths, pattern)


class Batch(NamedTuple):
    shape: Shape
    offsets: tuple[int, ...]
    """Those of a banded transition."""

    def cuts(
        self, routine: Forward, given: Any, _: Parts, indices: Any, *__: Any
    ) -> list[MeshAxes]:
        """The Explicit mesh axes that cut each batch axis, from the arguments of a job."""
        ranks = 1, 2 if routine.storage is Storage.SPARSE else 3, 2, 1
        return batch_cuts(len(self.shape), (given[2], 2), *zip(given, ranks), (indices[0], 0))

    def run(
        self, routine: Forward, operands: list[Parts], captured: Parts, indices: Any, *extra: Any
    ) -> list[Any]:
        """The routine's results, with one axis for the sequences. The chain must not be empty."""
        algebra, storage, (lengths, pattern) = routine.algebra, routine.storage, indices

        def items(parts: Parts, *shape: int) -> Parts:
            whole = (jnp.broadcast_to(x, (*jnp.shape(x)[: -len(shape)], *shape)) for x in parts)
            return tuple(as_items(x, self.shape, len(shape)) for x in whole)

        start, transition, steps, final, *_ = *operands, algebra.one
        time, size = steps[0].shape[-2:]
        if storage is Storage.SPARSE:
            transition, pattern = (
                tuple(x[..., None, :] for x in transition),
                sparse_pattern(pattern),
            )
        else:
            pattern = banded_pattern(self.offsets, size)
        shape = _of_transitions(storage, transition[0].shape, size)
        # A single step takes no transition, and an empty matrix has no entry, so any will do.
        transition = algebra.zero if 0 in transition[0].shape else transition
        model = Model(
            items(start, size),
            items(transition, *shape),
            items(steps, time, size),
            items(final, size),
            clipped(lengths, self.shape, time).reshape(-1),
            jnp.asarray(pattern)[None],
            tuple(x[None] for x in captured),
        )
        # With every entry, or with the main diagonal, each weight lies on some path.
        if storage is Storage.DENSE or 0 in self.offsets:
            return routine(*model.arrays, *extra)
        return run_with_absent_entries(routine, model, *extra)


def _of_transitions(storage: Storage, stored: Shape, size: int) -> Shape:
    """The shape of one sequence's transitions: their count, and that of a matrix."""
    matrix = (size, size) if storage is Storage.DENSE else stored[-2:]
    return tuple(max(n, 1) for n in (*(stored[-3:-2] or [1]), *matrix))


@functools.lru_cache(maxsize=256)
def _check_shapes(
    is_dense: bool, start: Shape, transition: Shape, steps: Shape, final: Shape = ()
) -> None:
    if len(steps) < 2:
        raise ValueError(f"steps must have the shape [..., T, K], not {steps}.")
    time, size = steps[-2:]
    if not is_dense and transition[-2:] != (size, size):
        raise ValueError(
            f"transition has shape {transition}, but steps of shape {steps} need a matrix of "
            f"{size} by {size}."
        )
    for name, shape, wanted in (
        ("start", start, (size,)),
        ("final", final, (size,)),
        ("transition", transition, (max(time - 1, 0), size, size)),
    ):
        if any(have not in (1, want) for have, want in zip(shape[::-1], wanted[::-1])):
            hint = " One matrix for each sequence has the shape [B, 1, K, K]." * (len(wanted) > 1)
            raise ValueError(
                f"{name} has shape {shape}, which does not broadcast against "
                f"[..., {', '.join(map(str, wanted))}], as steps of shape {steps} need.{hint}"
            )


def _check_not_concatenated(
    shapes: tuple[Shape, ...], lengths: Shape, known: np.ndarray | None
) -> None:
    """Refuse lengths that could be those of sequences laid end to end, as hmmlearn takes them."""
    start, transition, steps, *final = shapes
    is_batch = transition[:-3] or steps[:-2] or any(ends[:-1] for ends in (start, *final))
    if is_batch or len(lengths) != 1 or lengths[0] < 2:
        return
    if known is None or known.sum() == steps[0]:
        count, (time, size) = lengths[0], steps
        raise ValueError(
            f"lengths has {count} entries, but steps of shape {steps} is one sequence. If it holds "
            f"{count} sequences end to end, as in hmmlearn, pad them to one T and stack them as "
            f"[B, T, K] = [{count}, T, {size}]. For {count} prefixes of the one sequence, pass "
            f"steps[None], of shape {(1, time, size)}."
        )


@functools.lru_cache(maxsize=256)
def _batch(
    lengths: Shape, start: Shape, transition: Shape, steps: Shape, final: Shape = ()
) -> Shape:
    leading = start[:-1], transition[:-3], steps[:-2], final[:-1], lengths
    try:
        batch = np.broadcast_shapes(*leading)
    except ValueError:
        raise ValueError(
            "the batch axes do not broadcast: start has {}, transition {}, steps {}, final {} and "
            "lengths {}.".format(*leading)
        ) from None
    others, axes = np.broadcast_shapes(leading[0], *leading[2:]), transition[:-2]
    if axes and axes[-1] > 1 and axes == others[-len(axes) :]:
        each_step = (1,) * (len(others) + 1 - len(axes)) + transition
        raise ValueError(
            f"transition has shape {transition}, and {axes[-1]} is both the size of the batch and "
            f"T - 1. For one matrix for each sequence, give it the shape [B, 1, K, K] = "
            f"{(*axes, 1, *transition[-2:])}. For one for each step, give it the shape "
            f"[1, T - 1, K, K] = {each_step}."
        )
    return batch


@functools.lru_cache(maxsize=256)
def _check_room(
    routine: Forward, batch: Shape, shapes: tuple[Shape, ...], on_host: tuple[bool, ...]
) -> None:
    """Refuse chains that cannot fit beside the copies of broadcast and NumPy arguments."""
    items, (time, size) = math.prod(batch), shapes[2][-2:]
    moves = _of_transitions(routine.storage, shapes[1], size)
    entries, one_item = 0, ((size,), moves, (time, size), (size,))
    for shape, item, is_on_host in zip(shapes, one_item, on_host):
        count = math.prod(item) * (items if math.prod(shape[: -len(item)]) > 1 else 1)
        entries += count * (is_on_host or count > math.prod(shape))
    if items * time * size:
        element = routine.algebra.itemsize
        routine.check_room(items, time, size, math.prod(moves[1:]), entries * element)
