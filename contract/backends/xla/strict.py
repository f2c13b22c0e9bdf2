"""Makes a term round to the same bits in every fold of the plain lowering.

A logsumexp's derivative computes each term again and subtracts the greatest. If XLA rounds a
formula differently there, a term of 1e7 is off by 1 and its weight by a factor of e.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.ir.reducers.wrapper import Proxy
from semiring.elements import Parts, is_float, rounded
from semiring.expression import CALLS, CUSTOM_CALLS, callee

_EXACT = {"select_n", "broadcast_in_dim", "reshape", "squeeze", "transpose", "neg", "abs"}
"""These primitives never round."""


@dataclass(frozen=True)
class Strict(Proxy):
    """`base`, with each operation of a term rounded by itself."""

    name = "strict"

    def term(self, inputs: Parts, index: Any) -> Parts:
        jaxpr = jax.make_jaxpr(self.base.term)(inputs, index)
        return tuple(_evaluate(jaxpr, jax.tree.leaves((inputs, index))))


def _evaluate(closed: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *args)))

    def read(atom: Any) -> Any:
        return jnp.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, list(map(read, equation.invars))
        if primitive.name in CALLS or primitive.name in CUSTOM_CALLS:
            results = _evaluate(callee(equation), inputs)
        else:
            if primitive.name == "div" and is_float(inputs[0].dtype):
                # XLA would multiply by the reciprocal of a constant or broadcast divisor.
                inputs[1] = jnp.where(inputs[0] == inputs[0], inputs[1], np.nan)
            results = primitive.bind(*inputs, **equation.params)
            results = results if primitive.multiple_results else [results]
            if primitive.name not in _EXACT:
                results = list(map(rounded, results))
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.outvars))
