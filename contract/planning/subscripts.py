"""Einsum's two notations, read into one form that knows nothing of shapes."""

from __future__ import annotations

import functools
import operator
import re
import reprlib
from collections.abc import Hashable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

Name = Hashable
"""A label as the user wrote it."""
Term = tuple[Name | EllipsisType, ...]

# Beyond Latin-1's punctuation every character is a label, since opt_einsum generates such symbols.
_TOKEN = re.compile(r"(\.\.\.)|([a-zA-Z\xc0-\U0010ffff])|\s|(.)", re.DOTALL)
_SHOWN = 80
"""The most characters of an equation that a message shows."""


class Subscripts(NamedTuple):
    inputs: tuple[Term, ...]
    output: Term | None
    """The output's labels, or None if they are implicit."""

    def __str__(self) -> str:
        text = spell(self.inputs, self.output)
        return text if len(text) <= _SHOWN else f"{text[: _SHOWN - 20]} [...] {text[-13:]}"

    @property
    def described(self) -> str:
        """The equation in quotes, or its counts if it has too many operands to be read."""
        if len(self.inputs) <= 2 or len(spell(self.inputs, self.output)) <= _SHOWN:
            return f'"{self}"'
        labels = {label for term in self.inputs for label in term} - {...}
        return f"of {len(self.inputs)} operands and {len(labels)} labels"


def spell(inputs: Sequence[Term], output: Term | None) -> str:
    """An equation as text, with spaces between labels unless all are single letters."""
    terms = [*inputs, output or ()]
    letters = all(x is ... or (isinstance(x, str) and len(x) == 1) for term in terms for x in term)
    words = [["..." if x is ... else str(x) for x in term] for term in terms]
    *left, right = (("" if letters else " ").join(term) for term in words)
    arrow = "" if output is None else f"->{right}" if letters else f" -> {right}".rstrip()
    return ("," if letters else ", ").join(left) + arrow


def split(arguments: Sequence[Any]) -> tuple[Subscripts, Sequence[Any]]:
    """Einsum's positional arguments as subscripts and operands."""
    if arguments and isinstance(arguments[0], str):
        return _parse(arguments[0]), arguments[1:]
    if len(arguments) < 2:
        raise TypeError(
            'einsum takes subscripts and operands, as in ("ij,jk->ik", a, b), or operands and '
            "lists of labels in turn, as in (a, [0, 1], b, [1, 2], [0, 2])."
        )
    pairs = len(arguments) // 2
    terms = (*arguments[1::2], *arguments[2 * pairs :])
    try:
        subscripts = _interleaved(tuple(map(tuple, terms)), pairs)
    except TypeError:
        # A JAX array of labels cannot be hashed as it is.
        checked = tuple(_term(term, position, pairs) for position, term in enumerate(terms))
        subscripts = _interleaved(checked, pairs)
    return subscripts, arguments[: 2 * pairs : 2]


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Subscripts:
    def term(part: str) -> Term:
        labels: list[Name | EllipsisType] = []
        for dots, letter, other in _TOKEN.findall(part):
            if other:
                raise ValueError(
                    f'einsum "{text}": "{other}" is not a label. Use letters, commas, one "->" '
                    'and "...", or the interleaved form for longer labels.'
                )
            if dots or letter:
                labels.append(letter or ...)
        return tuple(labels)

    left, arrow, right = text.partition("->")
    return Subscripts(tuple(map(term, left.split(","))), term(right) if arrow else None)


@functools.lru_cache(maxsize=64)
def _interleaved(terms: tuple[tuple[Any, ...], ...], pairs: int) -> Subscripts:
    checked = tuple(_term(term, position, pairs) for position, term in enumerate(terms))
    return Subscripts(checked[:pairs], checked[pairs] if len(checked) > pairs else None)


def _term(labels: Any, position: int, pairs: int) -> Term:
    try:
        return tuple(map(_label, labels))
    except TypeError:
        owner = f"operand {position}" if position < pairs else "the output"
        raise TypeError(
            f"einsum: the labels of {owner} must be a list of hashable values, such as ints, "
            f"strings and `...`, not {reprlib.repr(labels)}."
        ) from None


def _label(x: Any) -> Name:
    """A label as a plain Python value. A float is refused, as a misplaced operand."""
    if isinstance(x, str):
        return str(x)
    if isinstance(x, np.inexact | np.ndarray) or hasattr(x, "__index__"):
        return operator.index(x)
    hash(x)
    return x
