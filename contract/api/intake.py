"""The intake of operands, which every entry point shares: what users pass, checked and typed."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter, countOf
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from contract.api.narrowing import canonical, narrow
from contract.planning.signature import Form, Signature, Type, is_tuple
from contract.primitives.rules import standard_promotion
from semiring.algebra import Algebra, Dtypes, as_parts, on_parts, specialise
from semiring.builtins import PLUS_TIMES
from semiring.definition import Semiring, Softening
from semiring.elements import Parts
from semiring.monoid import specialise_pair
from semiring.operator import make_operator

_PYTHON_SCALARS = (int, float, complex)
_WEAK = {"i": 0, "u": 0, "f": 0.0, "c": 0j}
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")


class Accepted(NamedTuple):
    """A call's operands, with the semiring as it was traced for them."""

    arrays: list[Any]
    """Each operand as an array, a Python number, or a tuple of those."""
    captured: Parts
    """The run-time values that the operators close over, or the temperature if there is one."""
    signature: Signature
    ring: Semiring
    """The semiring in which the job runs."""
    patterns: Any = None
    """In an einsum, the `Pattern` of each sparse operand by its position."""
    evidence: Any = None
    """In an einsum with `given=`, an int32 array with an index for each label, or -1."""


Widen = Callable[[Semiring, Dtypes], Dtypes]


def accept(operands: Sequence[Any], ring: Semiring, widen: Widen | None = None) -> Accepted:
    """Operands for `ring`. `widen` may replace the dtypes to which they are promoted."""
    if ring.softening:
        return _accept_softened(operands, ring.softening, widen)
    arrays, forms = as_arrays(operands, ring)
    if ring.is_fixed and ring.lift is None:
        return Accepted(arrays, *_remembered(forms, ring, widen, jax.enable_x64.value), ring)
    return _accept_arrays(arrays, forms, ring, widen)


@functools.lru_cache(maxsize=256)
def _remembered(
    forms: tuple[Form, ...], ring: Semiring, widen: Widen | None, x64: bool
) -> tuple[Parts, Signature]:
    """What a semiring makes of these forms, if it reads no variable and lifts nothing."""
    _, captured, signature, *_ = _accept_arrays([], forms, ring, widen)
    return captured, signature


def _accept_arrays(
    arrays: list[Any], forms: tuple[Form, ...], ring: Semiring, widen: Widen | None
) -> Accepted:
    lifts, plain = {}, _distinct_types(forms)
    for types, position in plain.items():
        if not is_tuple(types) and ring.lift is not None:
            lift = on_parts(ring, ring.lift, "the result of lift=")
            dtype = canonical(types[0], position)
            lifts[types] = make_operator(lift, (dtype,), ring.source(ring.lift), weak=types[1])
        elif not is_tuple(types) and ring.parts:
            raise TypeError(
                f'operand {position} is one array, but the elements of semiring "{ring.name}" are '
                f"tuples of {ring.parts}. Pass a tuple of arrays, or give the semiring a lift=."
            )
    rows = [
        tuple(zip(lifts[types][0].results, lifts[types][0].weak_results))
        if types in lifts
        else tuple((canonical(d, at), weak) for d, weak in (types if is_tuple(types) else [types]))
        for types, at in plain.items()
    ]
    dtypes = _promoted(tuple(rows), jax.enable_x64.value)
    algebra, captured = specialise(ring, widen(ring, dtypes) if widen else dtypes)
    if any(values for _, values in lifts.values()):
        arrays = _lifted_early(arrays, forms, lifts, algebra)
        return Accepted(arrays, captured, Signature(as_arrays(arrays, ring)[1], algebra), ring)
    traced = tuple(((canonical(d, 0), weak), lifts[d, weak][0]) for d, weak in lifts)
    return Accepted(arrays, captured, Signature(forms, algebra, traced), ring)


def _accept_softened(operands: Sequence[Any], own: Softening, widen: Widen | None) -> Accepted:
    """Operands of the base, as floats, for a job in log that the executor will scale."""
    base, t, log = own
    arrays, _, hard, *_ = accept(operands, base, _to_floats_of(log, widen))
    (dtype,) = hard.algebra.dtypes
    if type(t) is float:
        if t > float(np.finfo(dtype).max):
            raise ValueError(f"the temperature {t} does not fit in {dtype}, the operands' dtype.")
        t = dtype.type(t)
    signature = Signature(hard.forms, specialise(log, (dtype,))[0], hard=hard.without_shapes)
    return Accepted(arrays, (t,), signature, log)


# These two are cached so that equal calls pass the same function, which is part of a cache's key.
@functools.lru_cache(maxsize=64)
def _to_floats_of(log: Semiring, widen: Widen | None) -> Widen:
    return lambda _, own: specialise(log, widen(log, own) if widen else own)[0].result_dtypes


@functools.lru_cache(maxsize=64)
def _promoting_with(dtype: np.dtype) -> Widen:
    return lambda _, own: (np.dtype(jnp.promote_types(own[0], dtype)),)


def _lifted_early(arrays: list[Any], forms: Any, lifts: Any, algebra: Algebra) -> list[Any]:
    """Apply a lift that has run-time values, since compiled code is shared between calls."""

    def lifted(position: int, x: Any) -> Any:
        shape, types = forms[position]
        if types not in lifts:
            return x
        operator, values = lifts[types]
        if isinstance(x, jax.ShapeDtypeStruct):
            parts = tuple(jax.ShapeDtypeStruct(shape, dtype) for dtype in operator.results)
        else:
            lift: Any = lambda x: operator(x, *values)  # noqa: E731
            signature = Signature((), algebra, (((canonical(types[0], 0), types[1]), lift),))
            with standard_promotion():
                parts = lift(narrow(x, position, signature))
        return parts if algebra.is_tuple else parts[0]

    return [lifted(position, x) for position, x in enumerate(arrays)]


def accept_mapped(operands: Sequence[Any], map: Any, reduce: Any, identity: Any) -> Accepted:
    """Operands for `map_reduce`. A multiply under an add is accepted as plus-times."""
    arrays, forms = as_arrays(operands, None)
    rows = [
        ((canonical(dtype, position), weak),)
        for position, (_, types) in enumerate(forms)
        for dtype, weak in (types if is_tuple(types) else [types])
    ]
    # A Python number takes its dtype from the others, and an array keeps its own.
    groups = (tuple(rows) if row[0][1] else (row,) for row in rows)
    each = (_promoted(group, jax.enable_x64.value)[0] for group in groups)
    dtypes = tuple(jax.tree.map(lambda _: next(each), arrays))
    with standard_promotion():
        mapper, monoid, captured = specialise_pair(map, reduce, identity, dtypes)
    if mapper is None:
        monoid = specialise(PLUS_TIMES, monoid.result_dtypes)[0]
    return Accepted(arrays, captured, Signature(forms, monoid, (), mapper), PLUS_TIMES)


def accept_preferring(operands: Sequence[Any], ring: Semiring, preferred: Any) -> Accepted:
    """Operands that are promoted with the dtype `preferred`, in which the result is returned."""
    if preferred is None:
        return accept(operands, ring)
    if ring.parts:
        raise TypeError(
            f'preferred_element_type= is one dtype, but the elements of semiring "{ring.name}" are '
            "tuples. Convert the operands' parts."
        )
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(preferred))
    accepted = accept(operands, ring, _promoting_with(dtype))
    return accepted._replace(signature=accepted.signature.returning((dtype,)))


def are_numpy(operands: Sequence[Any]) -> bool:
    """True for plain NumPy arrays. A network's thousands then need no test each."""
    return countOf(map(type, operands), np.ndarray) == len(operands)


def as_arrays(operands: Sequence[Any], ring: Semiring | None) -> tuple[list[Any], tuple[Form, ...]]:
    """Each operand as an array, a Python number or a tuple of those, and its form.

    A tuple is one array if the elements of `ring` are scalars. With no ring it may have any length.
    """
    if are_numpy(operands) and len(dtypes := set(map(_DTYPE, operands))) == 1:
        (dtype,) = dtypes
        if dtype.isnative:
            return list(operands), tuple(zip(map(_SHAPE, operands), repeat((dtype, False))))
    arrays, forms = [], []
    for position, x in enumerate(operands):
        if type(x) is np.ndarray and x.dtype.isnative:
            form: Form = x.shape, (x.dtype, False)
        elif isinstance(x, tuple) and (ring is None or ring.parts):
            x, form = _as_parts(as_parts(ring, x, f"operand {position}") if ring else x, position)
        else:
            x, form = _as_array(x, position)
        arrays.append(x)
        forms.append(form)
    return arrays, tuple(forms)


def _as_array(x: Any, position: int) -> tuple[Any, Form]:
    if isinstance(x, jax.Array):
        return x, (x.shape, (x.dtype, getattr(x, "weak_type", False)))  # A PRNG key lacks it.
    if isinstance(x, jax.ShapeDtypeStruct):
        shape = tuple(int(n) if isinstance(n, numbers.Integral) else n for n in x.shape)
        return x, (shape, (x.dtype, x.weak_type))
    if isinstance(x, str | Semiring):
        raise TypeError(f"operand {position} is {x!r}. Pass a semiring as semiring=.")
    if _is_masked(x):
        raise TypeError(f"operand {position} is masked. Fill it with the semiring's zero first.")
    try:
        array = np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return _as_array(jnp.asarray(x), position)
    except ValueError as error:
        raise ValueError(f"operand {position} is not a rectangular array: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    canonical(array.dtype, position)  # This refuses None, which NumPy takes for a scalar.
    is_weak = type(x) in _PYTHON_SCALARS
    return x if is_weak else array, (array.shape, (array.dtype, is_weak))


def _is_masked(x: Any) -> bool:
    """True for a masked array, and for a list with one anywhere in it."""
    if not isinstance(x, list | tuple):
        return isinstance(x, np.ma.MaskedArray)
    return not set(map(type, x)) <= {bool, *_PYTHON_SCALARS} and any(map(_is_masked, x))


def _as_parts(x: tuple[Any, ...], position: int) -> tuple[Any, Form]:
    if not x:
        raise ValueError(f"operand {position} is an empty tuple. For an empty array, pass [].")
    parts, forms = zip(*(_as_array(part, position) for part in x))
    shapes, types = zip(*forms)
    if len(set(shapes)) > 1:
        raise ValueError(f"the parts of operand {position} must have one shape, not {shapes}.")
    return parts, (shapes[0], types)


def _distinct_types(forms: Sequence[Form]) -> dict[Any, int]:
    """The types among the operands, each with the position of the first that has it."""
    types = [each for _, each in forms]
    return {each: types.index(each) for each in dict.fromkeys(types)}


@functools.lru_cache(maxsize=256)
def _promoted(rows: tuple[tuple[Type, ...], ...], x64: bool) -> Dtypes:
    """The dtype of each part, by JAX's rules over all operands."""
    columns = zip(*([_WEAK.get(d.kind, d) if weak else d for d, weak in row] for row in rows))
    with standard_promotion():
        return tuple(np.dtype(jnp.result_type(*column)) for column in columns)
