"""`Walk`: the way back from each output through the steps' winners, to an index for each label."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.backends.cpu.products import traceback as kernel
from contract.backends.cpu.runtime.batches import has_kernels
from contract.backends.cpu.runtime.launch import Call
from contract.execution.steps import Step
from contract.execution.sweeps.traceback import Traceback, offsets
from contract.ir.program import Buffer, Labels
from contract.ir.tape import INDEX
from contract.primitives.routine import ItemwiseRoutine, Shapes
from semiring.replay import vary_alike


@dataclass(frozen=True)
class Walk(ItemwiseRoutine):
    """A long walk is a kernel on CPU, since XLA takes a fifth of a second to compile its loop.

    It takes -1 for each walker that has no winner and else 0, the winners of the steps before the
    last in one array, and the last step's winners if that is on the way.
    """

    traceback: Traceback
    starts: tuple[int, ...]
    """Where the winners of each earlier step begin."""
    labels: Labels

    @property
    def _earlier(self) -> list[Step]:
        steps = self.traceback.contraction.steps
        return [steps[i] for i in self.traceback.positions if i != len(steps) - 1]

    def results(self, shapes: Shapes) -> list[Buffer]:
        items, walkers = shapes[0]
        return [Buffer((items, len(self.labels), walkers), INDEX)]

    def plain(self, *arrays: Any) -> list[Any]:
        (only, flat, *final), traceback = arrays, self.traceback
        known = [jnp.arange(len(only), dtype=INDEX)]
        known += [jnp.maximum(x, 0) for x in final if x is not None]
        choices = jnp.pad(jnp.stack(known), ((0, len(self.starts)), (0, 0)))

        def back(choices: Any, step: Any) -> tuple[Any, None]:
            row, start, table = step
            winner = flat.at[start + offsets(table, choices)].get(mode="promise_in_bounds")
            return lax.dynamic_update_index_in_dim(choices, jnp.maximum(winner, 0), row, 0), None

        if self.starts:
            rows = np.arange(len(known), len(choices), dtype=INDEX)
            table = traceback.table([traceback.contraction.strides(x.kept) for x in self._earlier])
            steps = rows, np.array(self.starts, INDEX), table
            choices, _ = lax.scan(back, vary_alike([choices, only])[0], steps)
        return [jnp.where(only < 0, -1, traceback.assignment(choices, self.labels))]

    def cpu_call(self, shapes: Shapes) -> Call | None:
        own = self.traceback.contraction
        if not has_kernels(own.target):
            return None

        def digits(labels: Labels) -> list[tuple[int, int]]:
            return list(zip(labels, own.shape(labels)))[::-1]

        first = [digits(own.output), digits(own.steps[-1].summed)][: len(shapes) - 1]
        stops = [
            kernel.Stop(start, list(own.strides(step.kept).items()), digits(step.summed))
            for start, step in zip(self.starts, self._earlier)
        ]
        return kernel.call(shapes, len(own.sizes), first, stops, self.labels)
