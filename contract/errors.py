"""The errors of planning, and how they name the call."""

import contextlib
from collections.abc import Callable, Iterator


class PlanError(ValueError):
    """A contraction is well formed, but its order, tiles, partition or limits cannot be met."""


@contextlib.contextmanager
def prefixed(prefix: Callable[[], str]) -> Iterator[None]:
    """Say which call failed, in front of the short errors that inner code raises."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError, PlanError) and error.args:
            error.args = (f"{prefix()}: {error.args[0]}", *error.args[1:])
        raise
