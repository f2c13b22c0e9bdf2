"""From an einsum's arguments to the answer to a question about it, such as its value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from contract.api.eager import fast_call
from contract.api.errors import error_prefix
from contract.api.given import as_argument
from contract.api.request import Request
from contract.backends.pausing import collector_paused
from contract.planning.subscripts import Name, Subscripts, split

Question = Callable[[Request, Sequence[Any]], Any]
"""A function of the request and the operands. It keys the fast path's cache."""
_AUTO = "auto"


def ask(
    question: Question,
    arguments: Sequence[Any],
    semiring: Any,
    options: tuple[Any, ...],
    dtype: Any = None,
    *more: Any,
    given: Any = None,
    outer: Any = None,
    run: Callable[..., Any] | None = None,
) -> Any:
    """The answer, by the fast path if all options are the defaults.

    `more` follows the operands, and `run` is as in `Request`.
    """
    subscripts, operands = split(arguments)
    optimize, max_bytes, tile, precision = options
    if max_bytes is tile is precision is dtype is outer is run is None and optimize is _AUTO:
        if given is None:
            return fast_call(answer, (question, subscripts, (), None), semiring)(*operands, *more)
        if evidence := as_argument(given, subscripts, operands):
            call = fast_call(_answer_given, (question, subscripts, evidence[0]), semiring)
            return call(evidence[1], *operands, *more)
    keywords = {"given": given, "outer": outer, "run": run}
    return answer(question, subscripts, options, dtype, semiring, *operands, *more, **keywords)


def answer(
    question: Question,
    subscripts: Subscripts,
    options: tuple[Any, ...],
    dtype: Any,
    semiring: Any,
    *operands: Any,
    **keywords: Any,
) -> Any:
    request = Request.for_subscripts(subscripts, semiring, options, dtype, **keywords)
    with error_prefix("einsum", subscripts), collector_paused():
        return question(request, operands)


def _answer_given(
    question: Question, subscripts: Subscripts, names: tuple[Name, ...], semiring: Any, *arrays: Any
) -> Any:
    """The first array has an index for each of the `names`."""
    given = dict(zip(names, arrays[0]))
    return answer(question, subscripts, (), None, semiring, *arrays[1:], given=given)
