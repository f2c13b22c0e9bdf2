"""`given=`: evidence as users write it, checked against an equation."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.api.eager import MOST_OPERANDS
from contract.api.executor import is_guarded
from contract.api.explicit_axes import with_batch_cut
from contract.execution.evidence.masks import FREE, has_one_index
from contract.ir.program import Labels
from contract.ir.reducers.base import MAX_INDEX
from contract.planning.equation import Shape, resolve
from contract.planning.schedule import Schedule
from contract.planning.subscripts import Name, Subscripts

Given = Mapping[Name, Any]
"""An index for each of some labels."""


def with_evidence(schedule: Schedule, given: Given) -> tuple[Schedule, Any]:
    """The schedule that masks what `given` excludes, and the evidence as `Conditioned` takes it."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f'given= must map labels to indices, as in {{"i": 0}}, not {reprlib.repr(given)}.'
        )
    equation, traced = schedule.equation, {}
    labels, sizes = equation.labels_of(given, "given="), equation.sizes
    evidence = np.full(len(sizes), FREE, np.int32)
    for label, (name, index) in zip(labels, given.items()):
        if type(index) is not int:
            index = _as_index(name, index)
        if isinstance(index, jax.core.Tracer):
            traced[label] = index
        elif FREE <= index < min(sizes[label], MAX_INDEX):
            evidence[label] = index
        else:
            raise ValueError(
                f"given= has index {index} for label {name!r}, whose size is {sizes[label]}. "
                "Indices count from 0, and -1 keeps them all."
            )
    if schedule.contraction.is_packable:
        # Small tables are masked along all their labels, so that any evidence shares the code.
        schedule = schedule.observing(range(len(sizes)))
    elif labels:
        _check_maskable(schedule, labels)
        schedule = schedule.observing(frozenset(labels))
    else:
        return schedule, None
    found = jax.device_put(evidence) if is_guarded() else evidence
    # Under `vmap`, the hidden batch of the indices may be cut over an Explicit axis.
    return schedule, with_batch_cut(_with_traced, (), found, traced) if traced else found


def as_argument(
    given: Any, subscripts: Subscripts, operands: Sequence[Any]
) -> tuple[tuple[Name, ...], np.ndarray] | None:
    """Evidence as labels and an array of their indices, for the fast path of eager calls.

    That takes the indices for traced ones, so this is None unless they are known to be in range.
    """
    if type(given) is not dict or not given or len(operands) >= MOST_OPERANDS or is_guarded():
        return None
    if any(isinstance(x, jax.core.Tracer) for x in operands):
        return None
    try:
        names, sizes = _named(subscripts, frozenset(given), *[x.shape for x in operands])
        indices = [x if type(x := given[name]) is int else _as_index(name, x) for name in names]
    except (AttributeError, TypeError, ValueError):
        return None  # The slow path says what is wrong.
    if all(type(index) is int and FREE <= index < size for index, size in zip(indices, sizes)):
        return names, np.array(indices, np.int32)
    return None


@functools.lru_cache(maxsize=256)
def _named(
    subscripts: Subscripts, names: frozenset[Name], *shapes: Shape
) -> tuple[tuple[Name, ...], list[int]]:
    """The names in the order of their labels, and the indices that each may take."""
    equation = resolve(subscripts, shapes)
    labels, ordered = zip(*sorted(zip(equation.labels_of(names, "given="), names)))
    return ordered, [min(equation.sizes[label], MAX_INDEX) for label in labels]


def _as_index(name: Name, index: Any) -> Any:
    """`index` as a Python integer, or as it is if traced."""
    is_traced = isinstance(index, jax.core.Tracer)
    array = index if is_traced else np.asarray(jax.device_get(index))
    if array.dtype.kind == "b":  # A binary variable is often recorded as one.
        array = array.astype(np.int32)
    if array.dtype.kind not in "iu":
        shown = f"a traced {array.dtype}" if is_traced else reprlib.repr(index)
        raise TypeError(
            f"given= has {shown} for label {name!r}. Pass an integer index, or -1 to keep them all."
        )
    if array.ndim:
        raise ValueError(
            f"given= has an array of shape {array.shape} for label {name!r}. Pass one index, and "
            "map over a batch of evidence with jax.vmap."
        )
    return array if is_traced else int(array)


def _with_traced(evidence: Any, traced: Mapping[int, Any]) -> Any:
    """Put traced indices in. One that is below `FREE`, or too large for int32, matches no index."""
    for dtype in dict.fromkeys(x.dtype for x in traced.values()):
        own = {label: x for label, x in traced.items() if x.dtype == dtype}
        indices = jnp.stack(list(own.values()))
        least, most = max(FREE, np.iinfo(dtype).min), min(MAX_INDEX, np.iinfo(dtype).max)
        fits = (indices >= dtype.type(least)) & (indices <= dtype.type(most))
        indices = jnp.where(fits, indices.astype(np.int32), MAX_INDEX)
        evidence = jnp.asarray(evidence).at[np.array(list(own), np.int32)].set(indices)
    return evidence


def _check_maskable(schedule: Schedule, labels: Labels) -> None:
    equation, own = schedule.equation, schedule.contraction
    for label in labels:
        name = equation.names[label]
        if equation.sizes[label] > MAX_INDEX:
            raise ValueError(
                f"given= names label {name!r} of size {equation.sizes[label]}, and an int32 index "
                f"counts to {MAX_INDEX}. Reshape it into two labels."
            )
        for i, layout in own.layouts.items():
            is_sliding = label in own.inputs[i] and not has_one_index(layout, label)
            if is_sliding and not equation.structures[i].is_sparse:
                raise ValueError(
                    f"given= names label {name!r}, along which the windows of operand {i} slide, "
                    "so that no stored entry belongs to one index. Pass that operand as "
                    ".todense(fill), with the semiring's zero as fill."
                )
