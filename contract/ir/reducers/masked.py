"""Reducers that leave out the terms whose entries are absent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from contract.ir.reducers.base import Inputs, Reducer
from contract.ir.reducers.wrapper import Proxy
from semiring.elements import Parts


def _where(flag: Any, a: Parts, b: Parts) -> Parts:
    return tuple(jnp.where(flag, x, y) for x, y in zip(a, b))


@dataclass(frozen=True)
class Masked(Proxy):
    """`base` on the terms whose last input is true."""

    name = "masked"

    @property
    def inputs(self) -> Inputs:
        return self.base.inputs | {"is_present": np.dtype(bool)}

    def term(self, inputs: Parts, index: Any) -> Parts:
        return _where(inputs[-1], self.base.term(inputs[:-1], index), self.identity)

    def absorb(self, state: Parts, inputs: Parts, index: Any) -> Parts:
        return _where(inputs[-1], self.base.absorb(state, inputs[:-1], index), state)


@dataclass(frozen=True)
class Flagged(Masked):
    """`Masked`, with a flag for a state that holds a term.

    An `add` need not have a derivative at its identity, so an empty state takes no part in a sum.
    """

    @property
    def identity(self) -> Parts:
        return *self.base.identity, np.False_

    def term(self, inputs: Parts, index: Any) -> Parts:
        *entries, flag = inputs
        state = self.base.term(moving_if(flag, entries), index)
        return *_where(flag, state, self.base.identity), flag

    absorb = Reducer.absorb

    def merge(self, a: Parts, b: Parts, inputs: Parts) -> Parts:
        both = a[-1] & b[-1]
        total = self.base.merge(*(moving_if(both, x[:-1]) for x in (a, b, inputs)))
        return *_where(both, total, _where(a[-1], a[:-1], b[:-1])), a[-1] | b[-1]

    def finish(self, state: Parts, inputs: Parts) -> Parts:
        return self.base.finish(state[:-1], inputs[:-1])


def moving_if(flag: Any, parts: Any) -> Parts:
    """The parts, with no derivative where `flag` is false, even if the slope there is NaN."""
    return tuple(jax.tree.map(lambda x: jnp.where(flag, x, lax.stop_gradient(x)), tuple(parts)))
