"""Checks of the semiring laws on samples: `check_laws`, and a spot check on real operands."""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from semiring.algebra import Algebra, as_parts, specialise
from semiring.definition import Semiring
from semiring.elements import Parts
from semiring.recognition import Known
from semiring.registry import get

_FEW_TRIPLES, _TRIPLES = 1 << 12, 1 << 18
"""The batch sizes in which triples are tried. With only two, JAX compiles little."""
_ROUNDINGS = 128
"""Floats agree within this many roundings of the largest number that a law's two sides met."""

_SPOT_ROUNDINGS = 4096
"""The tolerance of the spot check. It is wide, since a true semiring must never be refused."""
_PROVEN = {
    (Known.PLUS, Known.TIMES),
    (Known.MAX, Known.PLUS),
    (Known.MIN, Known.PLUS),
    (Known.MAX, Known.MIN),
    (Known.MIN, Known.MAX),
    (Known.LOGADDEXP, Known.PLUS),
    (Known.XOR, Known.MIN),
}

Law = tuple[str, str, str]
"""A name, and two formulas that should be equal."""


class LawGroup(enum.Enum):
    """The laws that let a plan do less work than visiting every term."""

    DISTRIBUTES = ("mul distributes over add",)
    REGROUPS = ("mul is associative", "mul is commutative, as commutative=True says")


def check_laws(semiring: Semiring | str, samples: Any) -> None:
    """Raise a `ValueError` that names a law which `samples` break, with a counter-example.

    Every triple of the samples, zero and one is tried; from 63 samples up, a fixed random choice
    of triples. Floats may differ by rounding. Samples that hold NaN are left out.

    Args:
        semiring: A `Semiring` or a registered name.
        samples: Elements in the dtype that you will use: an array, which is lifted as an operand
            is, or for tuple elements a list of tuples or a tuple of arrays.

    >>> check_laws("max_plus", [-2.0, 0.5, 3.0, float("inf")])
    >>> check_laws(Semiring("x", add=jnp.maximum, mul=jnp.add, zero=0, one=0), [1, 2])
    Traceback (most recent call last):
    ValueError: semiring "x" breaks the law that zero annihilates: for a = 1, zero * a is 1 but zero is 0.
    """  # noqa: E501
    ring = get(semiring)
    parts = _lifted(ring, samples)
    algebra, captured = specialise(ring, tuple(part.dtype for part in parts))
    pool = [np.asarray(part) for part in algebra.convert(parts)]
    pool = [np.append(x, pair) for x, *pair in zip(pool, algebra.zero, algebra.one)]
    if message := _first_broken(ring, algebra, captured, pool, _laws(ring), is_spot_check=False):
        raise ValueError(message)


def is_proven(ring: Semiring, algebra: Algebra) -> bool:
    """True for the library's own semirings and for copies of the built-ins."""
    if ring.rules and ring.rules.inner and algebra.base:
        return is_proven(ring.rules.inner, algebra.base)
    is_copy = (algebra.known_add, algebra.known_mul) in _PROVEN
    return bool(ring.recipe) or is_copy or (algebra.is_max_times and algebra.zero[0] == 0)


def spot_check(ring: Semiring, entries: Parts, groups: Iterable[LawGroup]) -> None:
    """Raise a `ValueError` if these elements, taken from operands, break a law of these groups."""
    if ring.rules and ring.rules.inner:
        ring, entries = ring.rules.inner, entries[:1]
    algebra, captured = specialise(ring, tuple(part.dtype for part in entries))
    laws = [law for law in _laws(ring) if any(law[0] in group.value for group in groups)]
    if message := _first_broken(ring, algebra, captured, entries, laws, is_spot_check=True):
        raise ValueError(
            f"{message} This call relies on that law, and would not give the sum of its terms. "
            "On one or two operands, map_reduce takes operators that are no semiring."
        )


def _first_broken(
    ring: Semiring,
    algebra: Algebra,
    captured: Parts,
    pool: Sequence[Any],
    laws: Iterable[Law],
    *,
    is_spot_check: bool,
) -> str | None:
    """A counter-example to the first of `laws` that triples of elements from `pool` break."""
    numbers = ~np.any([part != part for part in pool], axis=0)
    if not numbers.any():
        return None
    picks = _triples(int(numbers.sum()))
    variables = {name: tuple(x[numbers][pick] for x in pool) for name, pick in zip("abc", picks)}
    for law in laws:
        formulas = _Formulas(ring, algebra, captured, variables)
        left, right = formulas.evaluate(law[1]), formulas.evaluate(law[2])
        broken = _differ(
            left, right, formulas.met, _SPOT_ROUNDINGS if is_spot_check else _ROUNDINGS
        )
        if "star" in law[1]:  # NaN marks an element for which the series is not defined.
            broken &= left[0] == left[0]
        if is_spot_check:  # An overflow says nothing against a law.
            broken &= np.isfinite([*left, *right]).all(0)
        if broken.any():
            at = int(np.argmax(broken))
            used = [name for name in variables if name in _words(law[1])]
            given = ", ".join(f"{name} = {_spell(ring, variables[name], at)}" for name in used)
            return (
                f'semiring "{ring.name}" breaks the law that {law[0]}: for {given}, '
                f"{law[1]} is {_spell(ring, left, at)} but {law[2]} is {_spell(ring, right, at)}."
            )
    return None


def _laws(ring: Semiring) -> Iterator[Law]:
    yield "add is commutative", "a + b", "b + a"
    yield "add is associative", "(a + b) + c", "a + (b + c)"
    yield "zero is the identity of add", "zero + a", "a"
    yield "mul is associative", "(a * b) * c", "a * (b * c)"
    yield "one is the identity of mul", "one * a", "a"
    yield "one is the identity of mul", "a * one", "a"
    yield "zero annihilates", "zero * a", "zero"
    yield "zero annihilates", "a * zero", "zero"
    yield "mul distributes over add", "a * (b + c)", "a * b + a * c"
    yield "mul distributes over add", "(a + b) * c", "a * c + b * c"
    if ring.commutative:
        yield "mul is commutative, as commutative=True says", "a * b", "b * a"
    if ring.star is not None:
        yield "star sums the powers", "star(a)", "one + a * star(a)"


def _words(formula: str) -> list[str]:
    return [node.id for node in ast.walk(ast.parse(formula)) if isinstance(node, ast.Name)]


class _Formulas:
    """Evaluates formulas with the operators as einsum applies them."""

    def __init__(
        self, ring: Semiring, algebra: Algebra, captured: Parts, variables: dict[str, Parts]
    ) -> None:
        self._ring, self._algebra, self._captured, self._names = ring, algebra, captured, variables
        self._shape = variables["a"][0].shape
        self.met: list[Any] = []
        """All the arrays computed so far, whose magnitudes set the tolerance."""

    def evaluate(self, formula: str) -> Parts:
        return self._evaluate(ast.parse(formula, mode="eval").body)

    def _evaluate(self, node: Any) -> Parts:
        algebra = self._algebra
        if isinstance(node, ast.Name):
            parts = self._names.get(node.id) or getattr(algebra, node.id)
        elif isinstance(node, ast.Call):
            parts = _star(self._ring, self._evaluate(node.args[0]))
        else:
            operator = algebra.add if isinstance(node.op, ast.Add) else algebra.annihilating_mul
            parts = operator(self._evaluate(node.left), self._evaluate(node.right), self._captured)
        parts = tuple(np.broadcast_to(part, self._shape) for part in parts)
        self.met += parts
        return parts


def _star(ring: Semiring, a: Parts) -> Parts:
    assert ring.star is not None
    return as_parts(ring, jax.vmap(ring.star)(a if ring.parts else a[0]), "the result of star=")


def _lifted(ring: Semiring, samples: Any) -> Parts:
    if ring.parts and isinstance(samples, list) and any(isinstance(x, tuple) for x in samples):
        samples = tuple(zip(*(as_parts(ring, x, "a sample") for x in samples)))
    if ring.parts and isinstance(samples, tuple):
        parts = tuple(jnp.ravel(jnp.asarray(x)) for x in as_parts(ring, samples, "samples="))
    else:
        plain = jnp.ravel(jnp.asarray(samples))
        lifted = as_parts(ring, ring.lift(plain) if ring.lift else plain, "a sample")
        parts = tuple(jnp.broadcast_to(part, plain.shape) for part in lifted)
    if len({part.size for part in parts}) > 1 or not parts[0].size:
        raise ValueError("check_laws needs one sample or more, each with all of its parts.")
    return parts


def _triples(count: int) -> Any:
    """Three rows of positions among `count` elements."""
    if count**3 <= _TRIPLES:
        size = _FEW_TRIPLES if count**3 <= _FEW_TRIPLES else _TRIPLES
        return np.unravel_index(np.arange(size) % count**3, (count,) * 3)
    picks = np.random.default_rng(0).integers(count, size=(3, max(_TRIPLES, count)))
    picks[0, :count] = np.arange(count)  # The laws of one element then see every sample.
    return picks


def _differ(left: Parts, right: Parts, met: list[Any], roundings: int) -> Any:
    inexact = [np.abs(x) for x in met if x.dtype.kind in "fc"]
    scale = np.max([np.where(np.isfinite(x), x, 0) for x in inexact], axis=0, initial=0)
    broken = np.zeros(left[0].shape, bool)
    for x, y in zip(left, right):
        agree = x == y
        if x.dtype.kind in "fc":
            with np.errstate(all="ignore"):
                agree |= np.abs(x - y) <= roundings * np.finfo(x.dtype).eps * scale
        broken |= ~agree
    return broken


def _spell(ring: Semiring, parts: Parts, at: int) -> str:
    text = ", ".join(str(part[at]) for part in parts)
    return f"({text})" if ring.parts else text
