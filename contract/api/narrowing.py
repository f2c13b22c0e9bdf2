"""Operands in the dtypes that JAX takes, or an error where that would change what they mean."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.planning.signature import Signature

_X64 = 'Set jax.config.update("jax_enable_x64", True)'


def canonical(dtype: Any, position: int) -> np.dtype:
    """The dtype to which JAX narrows `dtype`."""
    if not _is_number(dtype):
        remedy = " If it holds numbers, convert it with .astype(float) or .astype(int)."
        raise TypeError(
            f"operand {position} has dtype {dtype}. Pass a dense array of numbers of up to 64 bits."
            + remedy * (dtype == np.dtype(object))
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


@functools.lru_cache(maxsize=64)
def _is_number(dtype: Any) -> bool:
    return (jnp.issubdtype(dtype, jnp.number) and dtype.char not in "gGm") or dtype == np.bool_


def narrow(x: Any, position: int, signature: Signature) -> Any:
    """An operand as an argument for a jitted function, if every value survives that."""
    if isinstance(x, tuple):
        return narrow(x[0], position, signature), *(
            narrow_in_range(part, position) for part in x[1:]
        )
    if type(x) in (int, float, complex):  # It stays a Python number, which is weakly typed.
        narrowed = narrow(np.asarray(x), position, signature)
        return narrowed if narrowed.dtype == bool else x
    if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
        return narrow_in_range(x, position)
    if signature.algebra.dtypes[0].kind == "b" and not signature.lifts and not signature.mapper:
        return np.asarray(x != 0)  # Narrowed first, a weight of 1e-50 would become false.
    narrowed = narrow_in_range(x, position)
    if narrowed is not x and _loses_terms(x, narrowed, signature):
        raise ValueError(
            f"operand {position} holds {x[_underflows(x, narrowed)][0]}, which would become the "
            f"semiring's zero in {narrowed.dtype}, to which JAX would narrow it. {_X64}, or work "
            'with logarithms, in "log" or "max_plus".'
        )
    return narrowed


def narrow_together(arrays: Sequence[np.ndarray], signature: Signature) -> np.ndarray:
    """Arrays of one dtype, flattened, joined and narrowed."""
    try:  # This takes a tenth of NumPy's time for each array, but only those in row-major order.
        flat = np.frombuffer(b"".join(arrays), arrays[0].dtype)  # type: ignore[arg-type]
    except TypeError:
        flat = np.concatenate(arrays, axis=None)
    try:
        narrowed = narrow(flat, 0, signature)
        if not signature.algebra.is_plus_times or not _underflows(flat, narrowed).any():
            return narrowed
    except ValueError:
        pass  # The operands are narrowed one by one below, so that the error names the right one.
    return np.concatenate([narrow(x, i, signature) for i, x in enumerate(arrays)], axis=None)


def narrow_in_range(x: Any, position: int) -> Any:
    """A NumPy array in the dtype that JAX would give it, if no value overflows there."""
    if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(f"operand {position} has no values. Only `plan` takes a ShapeDtypeStruct.")
    if not isinstance(x, np.ndarray) or (dtype := canonical(x.dtype, position)) == x.dtype:
        return x
    is_integer = dtype.kind in "iu" and x.size
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            if not is_integer or np.iinfo(dtype).min <= x.min() <= x.max() <= np.iinfo(dtype).max:
                return x.astype(dtype)
    except FloatingPointError:
        pass
    raise ValueError(
        f"operand {position} holds {x.dtype} values that do not fit in {dtype}, to which JAX would "
        f"narrow it. {_X64}, or convert it yourself."
    )


def _underflows(x: np.ndarray, narrowed: np.ndarray) -> np.ndarray:
    if narrowed.dtype.kind != "f" or narrowed is x:
        return np.zeros((), bool)
    return (abs(narrowed) < np.finfo(narrowed.dtype).tiny) & (x != 0)


def _loses_terms(x: np.ndarray, narrowed: np.ndarray, signature: Signature) -> bool:
    """True if an entry underflows to the semiring's zero, and so loses its terms and its edge.

    In an ordinary sum that is only a rounding, unless the whole operand is lost.
    """
    algebra, tiny = signature.algebra, np.finfo(narrowed.dtype).tiny
    if signature.mapper or not x.size or (algebra.zero[0] != 0 and not signature.lifts):
        return False
    if algebra.is_plus_times and not signature.lifts:
        is_small = abs(narrowed.flat[0]) < tiny and narrowed.max() < tiny and -tiny < narrowed.min()
        return bool(is_small and x.any())
    if not _underflows(x, narrowed).any():
        return False
    with jax.ensure_compile_time_eval():
        is_lifted = any(dtype == narrowed.dtype for (dtype, _), _ in signature.lifts)
        value = signature.elements(np.zeros((), narrowed.dtype))[0] if is_lifted else 0
        return not isinstance(value, jax.core.Tracer) and bool(value == algebra.zero[0])


def check_range(arrays: Sequence[Any], signature: Signature) -> None:
    """Refuse a finite integer that JAX's promotion would turn into an infinity, or into 0."""
    dtype = signature.algebra.dtypes[0]
    if dtype.kind not in "iu" or signature.lifts or signature.mapper:
        return
    for position, x in enumerate(arrays if signature.algebra.extended[0] else ()):
        if type(x) is int:
            least = most = x
        elif _may_not_fit(x, dtype):
            if not isinstance(x, np.ndarray):  # Its values may not be known.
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
