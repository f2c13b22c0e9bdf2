"""`count`: an exact integer sum of products, from its residues by the Chinese remainder theorem."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from contract.api.errors import error_prefix
from contract.api.executor import is_guarded
from contract.api.given import Given
from contract.api.intake import Accepted
from contract.api.jobs import run_job, value_job
from contract.api.request import Request
from contract.api.structured import Placeholder, patterns_of, taken_apart, with_sparse
from contract.execution.step_builder import Operands
from contract.execution.tiles.choice import cost
from contract.order import Optimize
from contract.planning.equation import check_count
from contract.planning.schedule import Schedule
from contract.planning.subscripts import Name
from semiring import residues
from semiring.algebra import specialise
from semiring.builtins import LOG, PLUS_TIMES
from semiring.definition import Semiring
from semiring.elements import Parts

_LARGEST = 2**31 - 1
"""The first modulus, and the largest that `modular` takes."""
_LOG_PASSES, _COMPILATION = 4, 2 * 10**9
"""What a contraction in log costs: so many passes with a modulus, and so many terms to compile."""
_ROUNDINGS = 128
"""A bound on the roundings of a step in log, with those of its tiles and its operands."""
_ON_THE_HOST = "it runs on the host, so not under jit, vmap or grad. There, use semiring.modular."


def count(
    *arguments: Any,
    given: Given | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Name, int] | None = None,
) -> int:
    """The exact sum of all the terms of an einsum of integers or booleans, as a Python int.

    Entries may be negative, and of any size. Every label is summed. The result is put together
    on the host, so `count` does not work under `jit`. The options are those of `einsum`.

    >>> count("i,i->", [10**20, -1], [10**20, 1])
    9999999999999999999999999999999999999999
    """
    ring, options = residues.modular(_LARGEST), (optimize, max_bytes, tile)
    request, operands = Request.of(arguments, ring, options, given=given)
    with error_prefix("count", request.subscripts):
        if request.subscripts.output:
            raise ValueError("the result is one integer, so the output must have no label.")
        return _count(request._replace(subscripts=request.subscripts._replace(output=())), operands)


def _count(request: Request, operands: Sequence[Any]) -> int:
    check_count(request.subscripts, len(operands))
    operands = with_sparse(operands, PLUS_TIMES)
    stored, structures = taken_apart(operands, PLUS_TIMES)
    arrays = [_integers(x, position) for position, x in enumerate(stored)]
    starts = [0, *itertools.accumulate(x.size for x in arrays)]

    def split(flat: np.ndarray, dtype: str) -> list[np.ndarray]:
        flat = flat.astype(dtype)
        return [flat[a:b].reshape(x.shape) for x, a, b in zip(arrays, starts, starts[1:])]

    def prepare(ring: Semiring, own: list[Any]) -> tuple[Schedule, Accepted]:
        for position, structure in structures:
            own[position] = Placeholder(own[position], structure)
        schedule, accepted = request._replace(ring=ring).prepare(own)
        return schedule, accepted._replace(patterns=patterns_of(operands))

    entries = _joined(arrays)
    schedule, accepted = prepare(request.ring, split(entries % _LARGEST, "int32"))
    if schedule.is_empty:
        return 0
    schedule.check(planner=None)
    logs = _logarithms(entries)
    bound = np.maximum.reduceat(logs, starts[:-1]).clip(0).sum()
    # These sizes include each sparse operand's number of edges, which may all share one entry.
    bound += np.log(schedule.contraction.sizes).sum()
    passes, work = bound / math.log(_LARGEST), cost(schedule.contraction, {})
    if (passes - _LOG_PASSES) * work > _COMPILATION:  # A closer bound may repay its time.
        error = _ROUNDINGS * np.finfo(np.float32).eps * len(schedule.contraction.steps) * bound
        closer = _on_host(run_job(value_job, *prepare(LOG, split(logs, "float32"))))
        bound = min(bound, max(0, float(closer)) + error)
    moduli, found = list(_moduli(bound)), []
    are_residues = entries.min() >= 0 and entries.max() < moduli[-1]
    for p in moduli:
        own = accepted if are_residues else accepted._replace(arrays=split(entries % p, "int32"))
        constants: Any = residues.constants(p)
        constants = jax.device_put(constants) if is_guarded() else constants
        found.append(run_job(_residue_job, schedule, own, constants))
    return _from_residues(list(map(_on_host, found)), moduli)


def _on_host(result: Any) -> Any:
    if isinstance(result, jax.core.Tracer):
        raise TypeError(_ON_THE_HOST)
    return jax.device_get(result)


def _residue_job(schedule: Schedule, runner: Any, operands: Operands, _: Parts, own: Any) -> Any:
    """The modulus is an argument, so that all moduli share the compiled code."""
    algebra, captured = specialise(residues.with_constants(own), (np.dtype("int32"),))
    return runner.converted(algebra).value(operands, captured)[0]


def _integers(x: Any, position: int) -> np.ndarray:
    if type(x) is not np.ndarray:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
            raise TypeError(_ON_THE_HOST)
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError(f"operand {position} is masked. Fill it with 0 first.")
        # NumPy would make floats of a list that holds both 2**63 and -1.
        x = np.array(x, object) if isinstance(x, list | tuple) else np.asarray(jax.device_get(x))
    if x.dtype.kind in "biu" or not x.size:
        return x
    others = (type(y).__name__ for y in x.flat if not _is_integer(y))
    if kind := next(others, None):
        raise TypeError(
            f"operand {position} holds a {kind}. Pass a rectangular array of integers or booleans."
        )
    return np.array(list(map(int, x.flat)), object).reshape(x.shape)


def _is_integer(x: Any) -> bool:
    if isinstance(x, np.generic | np.ndarray | jax.Array):
        return x.dtype.kind in "biu" and not x.shape
    return isinstance(x, numbers.Integral)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The entries end to end, as int64 if that holds them all, or else as Python's integers."""
    if all(np.can_cast(dtype, np.int64) for dtype in {x.dtype for x in arrays}):
        return np.concatenate(arrays, axis=None, dtype=np.int64)
    return np.concatenate(arrays, axis=None, dtype=object)


def _logarithms(entries: np.ndarray) -> np.ndarray:
    """The logarithm of each entry's magnitude."""
    if entries.dtype == object:
        return np.array([math.log(abs(x)) if x else -math.inf for x in entries])
    with np.errstate(divide="ignore"):
        return np.log(abs(entries.astype(float)))


def _moduli(bound: float) -> Iterator[int]:
    """Coprime moduli that tell apart all integers of either sign whose logarithm is in `bound`."""
    product = 1
    for candidate in range(_LARGEST, 1, -2):
        if math.log(product) > bound + 1:
            return
        if math.gcd(candidate, product) == 1:
            product *= candidate
            yield candidate


def _from_residues(found: Sequence[Any], moduli: Sequence[int]) -> int:
    """The integer of least magnitude that has these residues."""
    total, product = 0, 1
    for residue, p in zip(found, moduli):
        total += (int(residue) - total) * pow(product, -1, p) % p * product
        product *= p
    return total - product if 2 * total > product else total
