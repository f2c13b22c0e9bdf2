"""What users pass, as arrays that JAX takes without changing a value."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from semiring.algebra import Algebra, Dtypes, as_parts
from semiring.definition import Semiring
from semiring.elements import Parts

_PYTHON_SCALARS = (int, float, complex)
_LOGICAL = (jnp.logical_or, jnp.logical_xor)
_WEAK = {"i": 0, "u": 0, "f": 0.0, "c": 0j}

Form = tuple[tuple[int, ...], Any]
"""An operand's shape, and its type or a list of its parts' types. A type is (dtype, is weak)."""


class Packed(NamedTuple):
    """All operands, flattened and end to end."""

    flat: Any


def accept(operands: Sequence[Any], ring: Semiring) -> tuple[list[Any], tuple[Form, ...]]:
    """Each operand as an array, a Python scalar or a tuple of those, and its form."""
    arrays, forms = [], []
    for position, x in enumerate(operands):
        if type(x) is np.ndarray and x.dtype.isnative:
            form: Form = x.shape, (x.dtype, False)
        elif isinstance(x, tuple) and ring.parts:
            x, form = _accept_parts(x, position, ring)
        else:
            x, form = _accept(x, position)
        if ring.zero is False and _needs_truth(x, ring):
            x = np.asarray(x != 0)
            form = x.shape, (x.dtype, False)
        arrays.append(x)
        forms.append(form)
    return arrays, tuple(forms)


def _needs_truth(x: Any, ring: Semiring) -> bool:
    """Whether `x` ends up as booleans. Narrowed first, a weight of 1e-50 would become false."""
    if not isinstance(x, np.ndarray | float) or np.result_type(x).kind != "f" or ring.lift:
        return False
    return ring.add in _LOGICAL and ring.mul is jnp.logical_and


def _accept(x: Any, position: int) -> tuple[Any, Form]:
    if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        return x, (x.shape, (x.dtype, getattr(x, "weak_type", False)))  # a key has none
    if isinstance(x, str | Semiring):
        raise TypeError(f"operand {position} is {x!r}. Pass a semiring as semiring=.")
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"operand {position} is masked. Fill it with the semiring's zero first.")
    try:
        array = np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return _accept(jnp.asarray(x), position)
    except ValueError as error:
        raise ValueError(f"operand {position} is not a rectangular array: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype == object:  # NumPy takes a sparse matrix, or None, for a scalar
        _canonical(array.dtype, position)
    if type(x) in _PYTHON_SCALARS:
        narrow(array, position)
        return x, ((), (array.dtype, True))
    return array, (array.shape, (array.dtype, False))


def _accept_parts(x: tuple[Any, ...], position: int, ring: Semiring) -> tuple[Any, Form]:
    parts, forms = zip(*(_accept(p, position) for p in as_parts(ring, x, f"operand {position}")))
    shapes, types = zip(*forms)
    if len(set(shapes)) > 1:
        raise ValueError(f"the parts of operand {position} must have one shape, not {shapes}.")
    return parts, (shapes[0], ("parts", *types))


def narrow(x: Any, position: int) -> Any:
    """A NumPy array in the dtype that JAX would give it, if every value survives that."""
    if isinstance(x, tuple):
        return tuple(narrow(part, position) for part in x)
    if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(f"operand {position} has no values. Only `plan` takes a ShapeDtypeStruct.")
    if not isinstance(x, np.ndarray) or (dtype := _canonical(x.dtype, position)) == x.dtype:
        return x
    if dtype.kind in "iu" and x.size:
        survives = np.iinfo(dtype).min <= x.min() and x.max() <= np.iinfo(dtype).max
    else:
        survives = True
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            if survives:
                return x.astype(dtype)
    except FloatingPointError:
        pass
    raise ValueError(
        f"operand {position} holds {x.dtype} values that do not fit in {dtype}, to which JAX would "
        'narrow it. Set jax.config.update("jax_enable_x64", True), or convert it yourself.'
    )


def _canonical(dtype: Any, position: int) -> np.dtype:
    if not _is_number(dtype):
        raise TypeError(
            f"operand {position} has dtype {dtype}. Pass a dense array of numbers of up to 64 bits."
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


@functools.lru_cache(maxsize=64)
def _is_number(dtype: Any) -> bool:
    return (jnp.issubdtype(dtype, jnp.number) and dtype.char not in "gGm") or dtype == np.bool_


def check_range(arrays: Sequence[Any], algebra: Algebra) -> None:
    """Refuse a finite integer that JAX's promotion would turn into an infinity, or into 0."""
    dtype = algebra.dtypes[0]
    if dtype.kind not in "iu" or algebra.semiring.lift or not algebra.extended[0]:
        return
    for position, x in enumerate(arrays):
        if type(x) is int:
            least = most = x
        elif _may_not_fit(x, dtype):
            if not isinstance(x, np.ndarray):  # its values may not be known
                raise TypeError(
                    f"operand {position} is {x.dtype}, and {dtype}, to which the operands are "
                    "promoted, may not hold its values. Convert them to one dtype."
                )
            top = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype)).max
            least, most = 0, int(x.max(initial=0, where=x != top))
        else:
            continue
        if least < np.iinfo(dtype).min or most > np.iinfo(dtype).max:
            raise ValueError(
                f"operand {position} holds {most}, which does not fit in {dtype}, to which the "
                "operands are promoted. Convert them to a dtype that holds it."
            )


def _may_not_fit(x: Any, dtype: np.dtype) -> bool:
    is_unsigned = isinstance(x, np.ndarray | jax.Array) and x.dtype.kind == "u"
    return is_unsigned and dtype.kind == "i" and x.dtype.itemsize >= dtype.itemsize


def for_transfer(arrays: list[Any], may_pack: bool) -> Any:
    """The accepted operands as arguments for a jitted function."""
    if may_pack and all(type(x) is np.ndarray for x in arrays):
        try:
            return Packed(narrow(np.concatenate(arrays, axis=None), 0))
        except ValueError:
            pass  # the loop below names the operand
    return [narrow(x, position) for position, x in enumerate(arrays)]


def promote(forms: Sequence[Form], ring: Semiring) -> Dtypes:
    """The dtype of each part, by JAX's rules over all operands, once they are lifted."""
    rows = []
    for types, position in {form[1]: i for i, form in reversed(list(enumerate(forms)))}.items():
        is_tuple = isinstance(types[0], str)
        structs = tuple(
            jax.ShapeDtypeStruct((), _canonical(dtype, position), weak_type=weak)
            for dtype, weak in (types[1:] if is_tuple else (types,))
        )
        if not is_tuple and ring.lift is not None:
            structs = jax.eval_shape(lambda x: lift(x, ring), structs[0])
        elif not is_tuple and ring.parts:
            raise TypeError(
                f'operand {position} is one array, but the elements of semiring "{ring.name}" are '
                f"tuples of {ring.parts}. Pass a tuple of arrays, or give the semiring a lift=."
            )
        rows.append([_WEAK[x.dtype.kind] if x.weak_type else x.dtype for x in structs])
    return tuple(np.dtype(jnp.result_type(*column)) for column in zip(*rows))


def lift(x: Any, ring: Semiring) -> Parts:
    """An accepted operand as parts of equal shape."""
    if isinstance(x, tuple):
        return x
    x = jnp.asarray(x)
    if ring.lift is None:
        return (x,)
    parts = as_parts(ring, ring.lift(x), "the result of lift=")
    return tuple(jnp.broadcast_to(part, x.shape) for part in parts)


def as_elements(x: Any, algebra: Algebra) -> Parts:
    """An accepted operand as elements of `algebra`."""
    return algebra.convert(lift(x, algebra.semiring))
