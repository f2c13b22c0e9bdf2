"""The plain lowering of a fold whose reducer has a `pointer`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from contract.interpreter import arranged, own_index
from contract.program import Fold, Program, View
from contract.reducers.base import pointed_labels


def by_pointers(program: Program, fold: Fold, arrays: list[Any]) -> Any:
    """Gather the terms that are pointed at, and add them up by the transpose of a gather."""
    assert fold.reducer.pointer is not None
    pointed, position = pointed_labels(fold), fold.reducer.pointer[1]
    others = tuple(label for label in fold.kept + fold.summed if label not in pointed)
    axes = [(label,) for label in others]
    chosen = arranged(program, arrays[position], fold.inputs[position].labels, axes)

    def gather(x: Any, view: View) -> Any:
        x = arranged(program, x, view.labels, (*axes, pointed))
        if x.shape[-1] > 1:
            index = own_index(program, fold._replace(summed=pointed), view, jnp.maximum(chosen, 0))
            x = jnp.take_along_axis(
                x, index[..., None], -1, mode="promise_in_bounds", wrap_negative_indices=False
            )
        return jnp.broadcast_to(x[..., 0], program.shape(others))

    entries = list(map(gather, arrays, fold.inputs))
    entries[fold.reducer.pointer[0]] = jnp.maximum(chosen, 0)
    (terms,) = fold.reducer.term(tuple(entries), None)
    result = jax.ShapeDtypeStruct(program.shape(fold.kept), terms.dtype)
    return jax.linear_transpose(lambda x: gather(x, fold.outputs[0]), result)(terms)[0]
