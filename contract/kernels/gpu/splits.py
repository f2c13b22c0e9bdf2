"""The second stage of a fold whose terms were split among blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from contract.reducers.base import Reducer
from semiring.algebra import Dtypes
from semiring.elements import Parts


@dataclass(frozen=True)
class Merge(Reducer):
    """Its inputs are those of `base` at the positions `shallow`, then the parts of a state."""

    base: Reducer
    shallow: tuple[int, ...]
    parts: Dtypes

    name = "merge of splits"

    @property
    def dtypes(self) -> Dtypes:
        return (*(self.base.dtypes[i] for i in self.shallow), *self.parts)

    @property
    def results(self) -> Dtypes:
        return self.base.results

    @property
    def identity(self) -> Parts:
        return self.base.identity

    def term(self, inputs: Parts, index: Any) -> Parts:
        parts = inputs[len(self.shallow) :]
        return tuple(x.astype(model.dtype) for x, model in zip(parts, self.identity))

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return self.base.merge(a, b, self._of_base(inputs))

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        return self.base.finish(state, self._of_base(inputs))

    def _of_base(self, inputs: Parts) -> Parts:
        given = dict(zip(self.shallow, inputs))
        return tuple(given.get(i) for i in range(len(self.base.dtypes)))
