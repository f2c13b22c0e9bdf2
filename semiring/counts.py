"""`counting`: the semiring of an optimum and the number of terms that reach it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from semiring.algebra import Algebra, specialise
from semiring.composite import OverRanking, Ranking, assemble, choose, spread_nan
from semiring.definition import Semiring, made_by
from semiring.elements import Parts, convert, highest, is_float, lowest, scalar
from semiring.recognition import Known, ReductionKind
from semiring.registry import get


def counting(base: Semiring | str) -> Semiring:
    """Elements (value, count): the optimum of `base`, and how many terms reach it.

    Ties are exact equality, so counts are exact where products are, as they are on integers.
    A plain array counts once in each entry, and a zero has count 0. Counts are int32, or int64
    with x64 on, and saturate: the dtype's maximum means "this many or more". The value's gradient
    follows one optimal term.

    Args:
        base: Max-plus, min-plus or max-times, or a copy of one.

    >>> import contract
    >>> contract.einsum("i,i->", [1, 2, 0], [2, 1, 0], semiring=counting("max_plus"))
    (Array(3, dtype=int32), Array(2, dtype=int32))
    """
    return _counting(get(base))


@functools.lru_cache(maxsize=256)
def _counting(base: Semiring) -> Semiring:
    if not _keeps_order_strictly(base):
        raise ValueError(
            f'counting takes max-plus, min-plus or max-times, not "{base.name}". On other bases '
            "a product can turn a worse term into a tie, so counts would depend on the plan."
        )
    return made_by(assemble(f"counting({base.name})", Counting(base)), counting, base)


def _keeps_order_strictly(base: Semiring) -> bool:
    if base.reduction not in (ReductionKind.MAX, ReductionKind.MIN):
        return False
    algebra, _ = specialise(base, (np.dtype("float32"),))
    return algebra.known_mul is Known.PLUS or algebra.is_max_times


@dataclass(frozen=True)
class Counting(OverRanking):
    """The operators of `counting`. A count is 0 exactly where the value is zero or NaN."""

    def zero(self, dtype: np.dtype) -> Parts:
        return self.ranking(dtype).zero, 0

    def one(self, dtype: np.dtype) -> Parts:
        return self.ranking(dtype).one, 1

    def lift(self, x: Any) -> Parts:
        x = self.lifted(x)
        return x, jnp.ones(x.shape, _count_dtype())

    def admit(self, parts: Parts, algebra: Any) -> Parts:
        ranking = Ranking(algebra.base, ())
        value, count = ranking.admitted(parts[0]), _as_count(parts[1])
        if is_float(value.dtype):
            value = jnp.where(count < 0, value.dtype.type(np.nan), value)
        alive = ranking.beats(value, ranking.zero) & (count > 0)
        return spread_nan(
            (jnp.where(alive, value, ranking.zero), jnp.where(alive, count, 0)), value
        )

    def typed(self, *elements: Parts) -> tuple[Ranking, list[Parts]]:
        ranking = self.ranking(*(value for value, _ in elements))
        return ranking, [(ranking.value(value), _as_count(count)) for value, count in elements]

    def plus(self, ranking: Ranking, a: Parts, b: Parts) -> Parts:
        rises, falls, none = (
            ranking.beats(b[0], a[0]),
            ranking.beats(a[0], b[0]),
            scalar(a[1].dtype, 0),
        )
        total = _unsigned(choose(rises, none, a[1])) + _unsigned(choose(falls, none, b[1]))
        return choose(rises, b[0], a[0]), _capped(total)

    def times(self, ranking: Ranking, a: Parts, b: Parts) -> Parts:
        value, count = ranking.times(a[0], b[0]), _saturating_product(a[1], b[1])
        return value, choose(value == ranking.zero, scalar(count.dtype, 0), count)

    def star(self, a: Parts) -> Parts:
        """A cycle as good as `one` ties with all its repeats, and a better one diverges."""
        ranking, ((value, _),) = self.typed(a)
        dtype = _count_dtype()
        top = (lowest if ranking.algebra.known_add is Known.MIN else highest)(ranking.dtype)
        best = jnp.where(ranking.beats(value, ranking.one), top, ranking.one)
        count = jnp.where(ranking.beats(ranking.one, value), scalar(dtype, 1), highest(dtype))
        return spread_nan((best, count), value)


@functools.lru_cache(maxsize=64)
def log_counting(base: Algebra, dtype: np.dtype) -> Algebra:
    """`counting` over `base` with each count's logarithm in `dtype`, which never saturates."""
    ranking, none = Ranking(base, ()), scalar(dtype, -np.inf)

    def add(a: Parts, b: Parts) -> Parts:
        rises, falls = ranking.beats(b[0], a[0]), ranking.beats(a[0], b[0])
        total = jnp.logaddexp(choose(rises, none, a[1]), choose(falls, none, b[1]))
        return choose(rises, b[0], a[0]), total

    def mul(a: Parts, b: Parts) -> Parts:
        value = ranking.times(a[0], b[0])
        return value, choose(value == ranking.zero, none, a[1] + b[1])

    zero, name = (ranking.zero, none), f"counting({base.name})"
    ring = Semiring(name, add=add, mul=mul, zero=zero, one=(ranking.one, 0), commutative=True)
    return specialise(ring, (ranking.dtype, dtype))[0]


def _count_dtype() -> np.dtype:
    return np.dtype(jnp.result_type(int))


def _as_count(count: Any) -> Any:
    count = jnp.asarray(count)
    if count.dtype.kind not in "biu":
        raise TypeError(f"counts must be integers, not {count.dtype}, which would round them.")
    # A count that has saturated in int32 stays saturated in int64.
    return convert(count, _count_dtype(), extended=count.dtype.itemsize >= 4)


def _unsigned(count: Any) -> Any:
    """A count as an unsigned integer, in which two counts add without wrapping."""
    return count.astype(f"uint{8 * count.dtype.itemsize}")


def _capped(total: Any) -> Any:
    dtype = np.dtype(f"int{8 * total.dtype.itemsize}")
    return jnp.minimum(total, scalar(total.dtype, highest(dtype))).astype(dtype)


def _saturating_product(m: Any, n: Any) -> Any:
    # A rough product tells whether the exact one fits the unsigned type, with no wider integer.
    rough = m.astype(np.float32) * n.astype(np.float32)
    wraps = rough > np.float32(1.5 * float(highest(m.dtype)))
    exact = _unsigned(m) * _unsigned(n)
    return _capped(choose(wraps, highest(exact.dtype), exact))
