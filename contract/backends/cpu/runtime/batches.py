"""Calls for a batch of independent items, such as sequences, of which each task takes a share."""

from __future__ import annotations

from collections.abc import Sequence

from contract.backends.cpu.host import THREADS
from contract.backends.cpu.runtime import handler, loading
from contract.backends.cpu.runtime.launch import Call, Launch, Recipe, fallbacks
from contract.backends.target import Kernels, Target
from contract.ir.program import Buffer

_TASK_TERMS = 1 << 17
"""The fewest terms that are worth waking a thread for."""
_TASKS_PER_THREAD = 4
"""With several tasks each, threads finish together even if the items differ in length."""


def has_kernels(target: Target) -> bool:
    return target.kernels is not Kernels.NONE and not loading.failure()


def items_per_task(items: int, terms: int) -> int:
    """Each task's share of `items`, which have `terms` in all."""
    return -(-items // max(1, min(terms // _TASK_TERMS, _TASKS_PER_THREAD * THREADS)))


def call_of(
    launch: Launch,
    arity: int,
    results: list[Buffer],
    before: Sequence[Launch] = (),
    is_seldom: bool = False,
) -> Call:
    """A call of a launch, after any `before` it. Its views are all arguments, then results.

    If the call `is_seldom` made, its kernels are compiled only when it first is.
    """
    views = [(i, 0, 0) for i in range(arity + len(results))]
    recipes: tuple[Recipe, ...] = ()
    steps = []
    for each in *before, launch:
        numbers = range(len(recipes), len(recipes := recipes + each.recipes))
        steps.append(handler.encode_launch(each.tasks, numbers, views, each.words))
    name = loading.ffi_target(
        recipes, frozenset(recipes) if is_seldom else fallbacks([*before, launch])
    )
    return Call(name, handler.encode_call(steps, results), results)
