"""Finishes the saved states of a strip of rows, and stores the results."""

from __future__ import annotations

import itertools

from contract.backends.cpu.packing.blocks import BlockTask, SavedStates, Span
from contract.backends.cpu.packing.lanes import abreast_for
from contract.backends.llvm.builder import Value
from contract.backends.llvm.memory import load
from contract.ir.tracing import reads


def write_strip(
    task: BlockTask,
    saved: SavedStates,
    lanes: int,
    height: int,
    row: Value,
    strip: Value,
    slab: Span,
) -> None:
    """Write a slab's `height` rows from `row` on, whose states are saved from row `strip` on."""
    function, arithmetic, finish = task.function, task.arithmetic, task.reducer.finish
    needed, abreast = reads(task.reducer, finish), abreast_for(finish, height)
    count = (task.rows - row).min(height)
    streamed = [
        i for i in (*needed, *arithmetic.outputs) if i in task.row_at and i in task.column_at
    ]
    with function.loop(slab[0], task.columns.min(slab[0] + slab[1]), lanes) as column:
        patterns = task.column_patterns([*needed, *arithmetic.outputs], column)
        with function.loop(0, count, abreast) as first:
            rows = [(first + u).min(count - 1) if u else first for u in range(abreast)]
            known = [
                arithmetic.given(entries)
                | arithmetic.state(load(saved.parts, saved.at(strip + r, column), lanes))
                for r, entries in zip(
                    rows, task.entries_of(needed, [row + r for r in rows], patterns)
                )
            ]
            results = arithmetic.evaluate_each(finish, known, lanes)
            for view, values in zip(arithmetic.outputs, zip(*results)):
                starts = [task.starts[view] + task.row_at[view][row + r] for r in rows]
                patterns[view].store_each(starts, values)
            # A strip is written in more streams than the hardware follows, so prefetch the next.
            for part, r in itertools.product(saved.parts, rows):
                (part + saved.at(strip + r + height, column)).prefetch()
            for view in streamed:
                row_at = task.row_at[view]
                ahead = task.column_at[view][column] + (row_at[1] - row_at[0]) * height
                for r in rows:
                    (task.starts[view] + (row_at[row + r] + ahead)).prefetch()
