"""The algebra: semirings, their registry and the built-in ones."""

from semiring.builtins import (
    BOOLEAN,
    LOG,
    MAX_MIN,
    MAX_PLUS,
    MAX_TIMES,
    MIN_MAX,
    MIN_PLUS,
    PLUS_TIMES,
    XOR_AND,
)
from semiring.definition import Semiring
from semiring.recognition import ReductionKind
from semiring.registry import get, names, register

__all__ = [
    "BOOLEAN",
    "LOG",
    "MAX_MIN",
    "MAX_PLUS",
    "MAX_TIMES",
    "MIN_MAX",
    "MIN_PLUS",
    "PLUS_TIMES",
    "XOR_AND",
    "ReductionKind",
    "Semiring",
    "get",
    "names",
    "register",
]
