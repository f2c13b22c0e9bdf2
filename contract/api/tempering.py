"""Any job in a tempered semiring, which is log under a change of scale.

Operands go in divided by t, the job runs in log, and its elements come out times t. Min-plus is
max-plus with the signs turned, so all that follows is about max-plus.

An entry is *huge* if it is so far beyond t that a sum of such quotients could overflow. At t = 0
every finite entry is. The rounding of a term with a huge entry is far more than t, so softening
cannot show in it. Log therefore leaves those terms out, the job runs once more in max-plus, and
the greater of the two results is the answer.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from contract.api.restating import restated
from contract.planning.signature import Signature
from contract.primitives.rules import in_any_item, standard_promotion
from contract.primitives.seldom import seldom_jvp
from semiring import entropy
from semiring.builtins import MAX_PLUS
from semiring.definition import Semiring
from semiring.elements import Parts
from semiring.recognition import Known

Arrays = list[Any]

_FACTOR_BITS = 40
"""A term may have 2**this factors, as in a high power, before its quotients by t overflow."""
_ORDINARY = 2.0**40
"""Entries up to this magnitude are told apart by a draw at t = 0, whatever lies beyond them."""
_WELL_CONDITIONED = 2.0**7
"""While quotients by t stay below this, (value - mean term) / t is right to about 1e-4 in float32.
With more digits the bound grows as the square root of the precision."""
_SLICES, _LEAST_SLICED = 8, 1 << 17
"""XLA's reductions on CPU take four times as long as its elementwise loops. So an array of this
many entries or more is searched as this many slices side by side, unless it lies on a mesh."""


def tempered_job(
    job: Callable[..., Any],
    static: tuple[Hashable, ...],
    hard: Signature,
    given: Any,
    captured: Parts,
    *arguments: Any,
) -> Any:
    """The results of a job that is written for log, at the temperature in `captured`.

    Its results are all elements, or all indices that it has drawn. `arguments` have no derivative.
    """
    (dtype,), is_turned = hard.algebra.dtypes, hard.algebra.known_add is Known.MIN
    leaves, tree = jax.tree.flatten(given)
    operands = [hard.elements(x)[0] for x in leaves]
    operands = [-x for x in operands] if is_turned else operands
    t = temperature(captured[0], dtype)
    runs = _Runs(job, static, tree, dtype)
    types, results = jax.tree.flatten(jax.eval_shape(runs.in_log, operands, arguments))
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in types):
        return _draws(runs, *lax.stop_gradient((operands, t)), arguments)
    values = _values(runs, operands, t, arguments)
    values = [0 - x for x in values] if is_turned else values  # Negating would give -0 for one.
    return jax.tree.unflatten(results, [hard.algebra.result((x,)) for x in values])


def temperature(given: Any, dtype: np.dtype) -> Any:
    """A temperature in the operands' dtype: NaN if it is out of range, and 0 if it is subnormal."""
    t = jnp.asarray(given).astype(dtype)
    return jnp.where((t >= 0) & (t < np.inf), jnp.where(t < np.finfo(dtype).tiny, 0, t), np.nan)


@dataclass(frozen=True, eq=False)
class _Runs:
    """The job in each semiring that it needs, as a function of its operands and arguments."""

    job: Callable[..., Any]
    static: tuple[Hashable, ...]
    tree: Any
    dtype: np.dtype

    def _in(self, ring: Semiring | None) -> Callable[..., Any]:
        dtypes = (self.dtype,) * ((ring and ring.parts) or 1)
        static = restated(self.static, ring, dtypes) if ring else self.static

        def run(operands: Arrays, arguments: Parts) -> Any:
            with standard_promotion():
                return self.job(*static, jax.tree.unflatten(self.tree, operands), (), *arguments)

        return jax.jit(run, inline=True)  # Derivative rules then reuse its trace.

    @functools.cached_property
    def in_log(self) -> Callable[..., Any]:
        return self._in(None)

    @functools.cached_property
    def in_max_plus(self) -> Callable[..., Any]:
        return self._in(MAX_PLUS)

    @functools.cached_property
    def in_entropy(self) -> Callable[..., Any]:
        return self._in(entropy.ENTROPY)


def _reach(dtype: np.dtype) -> float:
    """The greatest quotient by t of an entry that is not huge."""
    return 2.0 ** (np.finfo(dtype).maxexp - _FACTOR_BITS)


def _reaches(x: Any, bound: Any) -> Any:
    """True for the finite entries whose magnitude is `bound` or more."""
    return (abs(x) >= bound) & (abs(x) < np.inf)


def _any_reaches(arrays: Arrays, bound: Any) -> Any:
    def in_array(x: Any) -> Any:
        if x.size < _LEAST_SLICED or not jax.typeof(x).sharding.mesh.empty:
            return _reaches(x, bound).any()
        flat, size = x.ravel(), -(-x.size // _SLICES)
        starts = (min(start, x.size - size) for start in range(0, x.size, size))
        return _either(_reaches(flat[start : start + size], bound) for start in starts).any()

    return in_any_item(_either(map(in_array, arrays)))


def _either(flags: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, flags)


def _has_huge(operands: Arrays, t: Any) -> Any:
    return _any_reaches(operands, t * _reach(t.dtype)) | in_any_item(t == 0)


def _divided(x: Any, t: Any) -> Any:
    """`x / t`, with -inf for a huge entry. Infinities stay out of the derivative in `t`."""
    is_ordinary = abs(x) < t * _reach(x.dtype)
    shrink = jnp.where(t > 1, 0.25, 1).astype(x.dtype)  # The reciprocal must not underflow.
    quotient = jnp.where(is_ordinary, x, 0) * shrink * (1 / jnp.where(t > 0, t * shrink, 1))
    return jnp.where(is_ordinary, quotient, jnp.where(abs(x) < np.inf, -np.inf, x))


def _finite(x: Any) -> Any:
    return jnp.where(abs(x) < np.inf, x, 0)


def _multiplied(x: Any, t: Any) -> Any:
    return jnp.where(abs(x) < np.inf, _finite(x) * t, jnp.where(t == t, x, np.nan))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _values(runs: _Runs, operands: Arrays, t: Any, arguments: Parts) -> Arrays:
    logs = jax.tree.leaves(runs.in_log([_divided(x, t) for x in operands], arguments))
    return _from_logs(runs, logs, _has_huge(operands, t), operands, t, arguments)


def _from_logs(
    runs: _Runs, logs: Arrays, has_huge: Any, operands: Arrays, t: Any, arguments: Parts
) -> Arrays:
    def with_huge_terms(soft: Arrays) -> Arrays:
        hard = jax.tree.leaves(runs.in_max_plus(operands, arguments))
        return [jnp.where(_wins(y, x, t), y, x) for x, y in zip(soft, hard)]

    soft = [_multiplied(x, t) for x in logs]
    return lax.cond(has_huge, with_huge_terms, lambda soft: soft, soft)


def _wins(hard: Any, soft: Any, t: Any) -> Any:
    return (hard > soft) | (t == 0)


@standard_promotion()
def _values_jvp(runs: _Runs, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    """Dividing a tangent by t and multiplying it back could overflow, so neither is done.

    The derivative in t is the value less the mean term, over t. It is *delicate* where that would
    lose too many digits, and then comes from a run in the entropy semiring.
    """
    (operands, t, arguments), (given, t_dot, _) = primals, tangents
    slopes = {i: x for i, x in enumerate(given) if type(x) is not SymbolicZero}
    t_moves = type(t_dot) is not SymbolicZero
    quotients, has_huge = [_divided(x, t) for x in operands], _has_huge(operands, t)
    moving = range(len(operands)) if t_moves else slopes
    logs, linear = jax.linearize(*_in_some(runs.in_log, quotients, moving, arguments))
    values = _from_logs(runs, logs, has_huge, operands, t, arguments)
    is_hard = [_wins(y, _multiplied(x, t), t) for x, y in zip(logs, values)]
    addends = []
    if slopes:
        hard, at = _in_some(runs.in_max_plus, lax.stop_gradient(operands), slopes, arguments)

        def where_hard(own: dict[int, Any]) -> Arrays:
            return [jnp.where(flags, x, 0) for flags, x in zip(is_hard, hard(own))]

        slopes, hard_dot = seldom_jvp(has_huge, where_hard, at, slopes, values)
        addends.append(hard_dot)
    if t_moves:
        is_delicate = has_huge | _is_delicate(quotients, logs)
        direct = jnp.where(is_delicate, 0, t_dot)
        shifts = {i: _finite(x) * -direct for i, x in enumerate(quotients)}
        slopes = {i: x + slopes[i] if i in slopes else x for i, x in shifts.items()}
        is_wanted = is_delicate & in_any_item(t > 0)
        entropies = _entropies(runs, is_wanted, values, operands, t, arguments)
        addends += [[_finite(x) * direct for x in logs], [x * t_dot for x in entropies]]
    soft_dot = [jnp.where(flags, 0, x) for flags, x in zip(is_hard, linear(slopes))]
    return values, [sum(others, first) for first, *others in zip(soft_dot, *addends)]


_values.defjvp(_values_jvp, symbolic_zeros=True)


def _in_some(
    run: Callable[..., Any], arrays: Arrays, positions: Iterable[int], arguments: Parts
) -> tuple[Callable[[dict[int, Any]], Arrays], dict[int, Any]]:
    """`run` as a function of the arrays at these positions alone, and those arrays."""

    def call(own: dict[int, Any]) -> Arrays:
        return jax.tree.leaves(run([own.get(i, x) for i, x in enumerate(arrays)], arguments))

    return call, {i: arrays[i] for i in positions}


def _is_delicate(quotients: Arrays, logs: Arrays) -> Any:
    """A large mask that never wins does no harm, nor does a long sum of small entries."""
    gain = np.finfo(np.float32).eps / np.finfo(logs[0].dtype).eps
    bound = _WELL_CONDITIONED * float(gain) ** 0.5
    return _any_reaches(logs, bound) & _any_reaches(quotients, bound)


def _entropies(
    runs: _Runs, is_wanted: Any, values: Arrays, operands: Arrays, t: Any, arguments: Parts
) -> Arrays:
    """The derivative of each of `values` in t if `is_wanted`, and otherwise 0."""

    def exactly() -> Arrays:
        elements = [entropy.element(x, jnp.where(t > 0, t, 1)) for x in operands]
        parts = jax.tree.leaves(runs.in_entropy(elements, arguments))
        size = len(elements[0])
        found = (entropy.entropy_of(tuple(parts[i:][:size])) for i in range(0, len(parts), size))
        return [jnp.where(jnp.isfinite(x) & (t > 0), h, 0) for x, h in zip(values, found)]

    return lax.cond(is_wanted, exactly, lambda: list(map(jnp.zeros_like, values)))


def _draws(runs: _Runs, operands: Arrays, t: Any, arguments: Parts) -> Any:
    """Indices that the job draws, which are -1 where it has no distribution.

    Max-plus cannot draw, so t is raised until the entries are not huge. They are then still too
    far apart for a term that is not optimal to be drawn. A first draw raises t only as far as
    ordinary entries need. It fails where a huge term may win, and a second one mends that.
    """
    largest = functools.reduce(jnp.maximum, (abs(_finite(x)).max(initial=0) for x in operands))

    def at_least(magnitude: Any) -> Any:
        """`t`, or a power of two that keeps ties, and beside which `magnitude` is not huge."""
        exponent = jnp.frexp(magnitude)[1] - (np.finfo(t.dtype).maxexp - _FACTOR_BITS)
        floor = jnp.ldexp(jnp.ones_like(t), jnp.maximum(exponent, np.finfo(t.dtype).minexp))
        return jnp.maximum(t, floor)

    low = at_least(jnp.minimum(largest, _ORDINARY))
    bound = low * _reach(t.dtype)
    spoilt = [(_reaches(x, bound) & (x > 0)) | (t != t) for x in operands]
    quotients = [jnp.where(flags, np.nan, _divided(x, low)) for x, flags in zip(operands, spoilt)]

    def mended(first: Any) -> Any:
        second = runs.in_log([_divided(x, at_least(largest)) for x in operands], arguments)
        return jax.tree.map(lambda x, y: jnp.where(x < 0, y, x), first, second)

    is_doubtful = in_any_item(largest >= bound)
    return lax.cond(is_doubtful, mended, lambda first: first, runs.in_log(quotients, arguments))
