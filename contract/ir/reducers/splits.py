"""The reducers of a split sum: one gives each piece's state, and the other merges the states."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from contract.ir.reducers.base import Inputs, Reducer
from contract.ir.reducers.wrapper import Proxy
from semiring.algebra import Dtypes
from semiring.elements import Parts


@dataclass(frozen=True)
class Partial(Proxy):
    """`base` on one piece of the terms. Its results are the state, which is not yet finished."""

    name = "split"

    @property
    def results(self) -> Dtypes:
        return tuple(part.dtype for part in self.identity)

    def absorb(self, state: Parts, inputs: Parts, index: Any) -> Parts:
        return self.base.absorb(state, inputs, index)

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        return state


@dataclass(frozen=True)
class Merge(Reducer):
    """Sums the states of `base`. They follow those inputs of `base` that `unsummed` lists."""

    base: Reducer
    unsummed: tuple[int, ...]
    parts: Dtypes

    name = "merge of splits"
    run_length = 16  # The pieces have used most of the rounding error that a sum may have.

    @property
    def inputs(self) -> Inputs:
        # The base's names are dropped, so that a back end does not take an input for a gate.
        own = {f"x{i}": self.base.dtypes[i] for i in self.unsummed}
        return own | {f"state{i}": dtype for i, dtype in enumerate(self.parts)}

    @property
    def results(self) -> Dtypes:
        return self.base.results

    @property
    def identity(self) -> Parts:
        return self.base.identity

    def term(self, inputs: Parts, index: Any) -> Parts:
        parts = inputs[len(self.unsummed) :]
        return tuple(x.astype(model.dtype) for x, model in zip(parts, self.identity))

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return self.base.merge(a, b, self._of_base(inputs))

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        return self.base.finish(state, self._of_base(inputs))

    def _of_base(self, inputs: Parts) -> Parts:
        given = dict(zip(self.unsummed, inputs))
        return tuple(given.get(i) for i in range(len(self.base.dtypes)))
