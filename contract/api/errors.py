"""The prefix that names the failed call in an error's message."""

import contextlib
from collections.abc import Iterator

from contract.errors import PlanError
from contract.planning.subscripts import Subscripts


@contextlib.contextmanager
def error_prefix(call: str, subscripts: Subscripts | None = None) -> Iterator[None]:
    """Put the call's name and equation in front of the short errors that inner code raises."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError, PlanError) and error.args:
            prefix = call if subscripts is None else f"{call} {subscripts.described}"
            error.args = (f"{prefix}: {error.args[0]}", *error.args[1:])
        raise
