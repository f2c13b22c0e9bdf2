"""What a kernel looks like to the runtime, and how one is launched.

A kernel is a function `(addresses of its views, its words, task number) -> status`. Its *words* are
int64 numbers that carry all the shapes and strides, so one kernel serves every shape.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from contract.backends.llvm.builder import Function, Value
from contract.backends.llvm.memory import Pointer
from contract.ir.program import Buffer
from semiring.algebra import Dtypes

DONE, DECLINED, SKIPS_NEXT, OUT_OF_MEMORY = range(4)
"""A kernel's status. A fast kernel declines a task with data that it gets wrong, such as NaN.

`SKIPS_NEXT` also declines on behalf of the next kernel, which then need not be compiled.
"""


class Recipe(NamedTuple):
    """`build(*arguments)` generates a kernel, and must depend on nothing but its arguments.

    Equal recipes share their machine code, even between processes.
    """

    build: Callable[..., Function]
    arguments: tuple[Any, ...]


class Launch(NamedTuple):
    """One fold of a call. Each task tries the recipes in order, until one does not decline."""

    name: str
    recipes: tuple[Recipe, ...]
    tasks: int
    words: list[int]


def fallbacks(launches: Sequence[Launch]) -> frozenset[Recipe]:
    """The recipes that no launch tries first. Most data never needs them."""
    later = frozenset(recipe for launch in launches for recipe in launch.recipes[1:])
    return later and later - {launch.recipes[0] for launch in launches}


class Call(NamedTuple):
    """A custom call that runs a list of launches."""

    ffi_target: str
    words: np.ndarray
    results: list[Buffer]
    """The program's results, then its arena if it has one, so that XLA accounts for that memory."""


def views(addresses: Value, *groups: Dtypes) -> list[list[Pointer]]:
    """A kernel's views, in groups of these dtypes."""
    table, position = Pointer.to(addresses), itertools.count()
    return [[Pointer.to(table[next(position)], dtype) for dtype in group] for group in groups]
