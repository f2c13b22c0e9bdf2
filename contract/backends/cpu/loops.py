"""Writes a `Loop` into a program, with its body in the form that the kernels run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from contract.backends.cpu.deep_sums import split_deep
from contract.backends.cpu.host import THREADS
from contract.backends.cpu.runtime.arena import lay_out
from contract.ir.loop import Loop
from contract.ir.program import Fold, Program, ProgramBuilder, View


def add_loop(
    builder: ProgramBuilder,
    body: Program,
    inputs: Sequence[View],
    outputs: Sequence[View],
    threads: int,
) -> None:
    """Each of the threads that share the iterations gets an arena, which lasts for this fold."""
    body = split_deep(body.expanded())
    tasks = min(threads, builder.extent(outputs[0].labels))
    arenas = builder.buffer((tasks, lay_out(body)[1]), np.dtype("uint8"))
    builder.folds.append(Fold(Loop(body), tuple(inputs), (*outputs, arenas), ()))


def over_items(program: Program, counts: Sequence[int]) -> Program:
    """`program` for a batch, with a leading axis of these lengths on its arguments.

    As in a routine, an entry of a shorter axis is shared by a run of consecutive items. The buffers
    of the results must follow those of the arguments.
    """
    lengths, arity = [*counts, *[max(counts)] * len(program.results)], program.arity
    body = replace(program, arity=len(lengths), results=())
    for inner, outer in itertools.pairwise([*(sorted(set(counts) - {1}, reverse=True) or [1]), 1]):
        builder = ProgramBuilder([inner // outer])
        views = []
        for length, buffer in zip(lengths, program.buffers):
            view = builder.buffer((max(1, length // outer), *buffer.shape), buffer.dtype)
            step = length // inner * math.prod(buffer.shape)
            views.append(view._replace(labels=(0,), strides=(step,)))
        add_loop(builder, body, views[:arity], views[arity:], THREADS)
        body = builder.finish(len(views), ())
    return builder.finish(arity, views[arity:])
