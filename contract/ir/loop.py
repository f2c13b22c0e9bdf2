"""`Loop`, which stands in a fold in place of a reducer, and runs a whole program for each index."""

from __future__ import annotations

from dataclasses import dataclass

from contract.ir.program import Fold, Program, ProgramBuilder


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` once for each index of the one label that the fold's views have.

    The body's arguments begin where those views then point: the inputs, and the outputs, which it
    writes. It has no results of its own. Only the CPU's kernels run loops.
    """

    body: Program

    def expand(self, fold: Fold, builder: ProgramBuilder) -> None:
        builder.folds.append(fold)
