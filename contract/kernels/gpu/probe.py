"""What the trial runs: small products by each kernel, against the plain lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from contract.kernels.gpu import folds, trial
from contract.plain import run_plain
from contract.program import Draft, Program
from contract.reducers.selection import Selection
from semiring.algebra import specialise
from semiring.builtins import MAX_PLUS

_F32 = np.dtype("float32")


def _program() -> Program:
    """A product with ragged edges and two results, then its rows' sums with one array twice."""
    algebra = specialise(MAX_PLUS, (_F32,))[0]
    draft = Draft((70, 90, 35))
    a, b = draft.array((0, 2), _F32), draft.array((2, 1), _F32)
    value, index = draft.fold(Selection(algebra, 2, indexed=True), (a, b), (0, 1), (2,))
    (rows,) = draft.fold(Selection(algebra, 2), (value, value), (0,), (1,))
    return draft.finish(2, (value, index, rows), "auto")


def _in_a_loop(run: Callable[..., Any], program: Program, arrays: list[np.ndarray]) -> Any:
    """XLA may record a loop's launches in a CUDA graph, so the trial has one."""
    return jax.jit(lambda xs: jax.lax.map(functools.partial(run, program), xs))(arrays)


def main() -> None:
    program, random = _program(), np.random.default_rng(0)
    for fold in program.folds:
        if isinstance(reason := folds.prepare(program, fold), str):
            raise RuntimeError(f"no kernel was made, because {reason}")
    arrays = [random.integers(-9, 9, (3, *x.shape)).astype(_F32) for x in program.buffers[:2]]
    arrays[0][1, 3, 5] = np.nan  # sends some blocks down the exact path
    ours, plain = (_in_a_loop(run, program, arrays) for run in (folds.run, run_plain))
    if not all(np.array_equal(x, y, equal_nan=True) for x, y in zip(ours, plain)):
        raise RuntimeError("a kernel's values differ from the plain lowering's")
    print(trial.PASSED)
