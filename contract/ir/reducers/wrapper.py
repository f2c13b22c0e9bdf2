"""The bases of the reducers that compute their terms by way of another reducer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from contract.ir.reducers.base import Inputs, Reducer
from semiring.algebra import Dtypes
from semiring.elements import Parts


@dataclass(frozen=True)
class Wrapper(Reducer):
    """Its first inputs are those of `base`, and its terms round and vanish as the base's do."""

    base: Reducer

    @property
    def inputs(self) -> Inputs:
        return self.base.inputs

    @property
    def sums_products(self) -> bool:  # type: ignore[override]
        return self.base.sums_products

    @property
    def repeats_terms(self) -> bool:  # type: ignore[override]
        return self.base.repeats_terms

    def may_matter(self, inputs: Parts) -> Parts:
        return self.base.may_matter(self._of_base(inputs))

    def _of_base(self, inputs: Parts) -> Parts:
        return inputs[: len(self.base.dtypes)]


@dataclass(frozen=True)
class Proxy(Wrapper):
    """A wrapper that also has the base's state and results, wherever a subclass keeps them."""

    @property
    def results(self) -> Dtypes:
        return self.base.results

    @property
    def identity(self) -> Parts:
        return self.base.identity

    def term(self, inputs: Parts, index: Any) -> Parts:
        return self.base.term(self._of_base(inputs), index)

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        return self.base.merge(a, b, self._of_base(inputs))

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        return self.base.finish(state, self._of_base(inputs))
