"""The traceback through a contraction's steps, as tables that one compiled loop can walk.

A *walker* follows one term back from one output. Its choices are a column of indices: row 0 is
the output's, and each later row is the term taken in one step that sums, from the last step on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from contract.errors import PlanError
from contract.execution.contraction import Contraction
from contract.execution.steps import Step
from contract.ir.indices import Index, digits
from contract.ir.program import Labels
from contract.ir.reducers.base import MAX_INDEX
from contract.ir.reindexing import Terms

_ROW, _DIVISOR, _SIZE, _STRIDE = range(4)


class Traceback:
    """Finds each label's index as a digit of one row of a walker's choices."""

    def __init__(self, contraction: Contraction) -> None:
        self.contraction = contraction
        steps, decoded = list(enumerate(contraction.steps)), set(contraction.decoded)
        self.positions = [i for i, step in steps[::-1] if not decoded.isdisjoint(step.summed)]
        """For each row of choices after the first, the position of its step."""
        self._places: dict[int, tuple[int, int, int]] = {}
        groups = [contraction.output, *(contraction.steps[i].summed for i in self.positions)]
        for row, labels in enumerate(groups):
            check_indexable(contraction.extent(labels))
            for label, divisor in contraction.strides(labels).items():
                self._places[label] = row, divisor, contraction.sizes[label]

    def table(self, arrays: Sequence[Mapping[int, int]]) -> np.ndarray:
        """For arrays with these strides, what `offsets` needs to find a walker's entry in each."""
        return _table([[(*self._places[k], n) for k, n in own.items()] for own in arrays])

    def values(self, labels: Sequence[int], choices: Any) -> dict[int, Any]:
        """Each walker's value of these labels, whose rows of choices are already made."""
        places = {label: self._places[label] for label in labels}
        return {k: choices[row] // divisor % size for k, (row, divisor, size) in places.items()}

    def assignment(self, choices: Any, labels: Sequence[int]) -> Any:
        """Each walker's value of each of these summed labels."""
        row, divisor, size = np.array([self._places[k] for k in labels], np.int32).reshape(-1, 3).T
        if len(self.contraction.decoded) == len(self.positions):
            return choices[row]  # Each row is one label's index.
        return choices[row] // divisor[:, None] % size[:, None]


def digit_table(
    contraction: Contraction, arrays: Sequence[tuple[Labels, Mapping[int, int]]]
) -> np.ndarray:
    """For `offsets_of`, from the labels that an index counts and the strides of an array."""
    sizes, pairs = contraction.sizes, ((contraction.strides(x), own) for x, own in arrays)
    return _table([[(0, n, sizes[k], own.get(k, 0)) for k, n in x.items()] for x, own in pairs])


def _table(arrays: Sequence[Sequence[tuple[int, int, int, int]]]) -> np.ndarray:
    """The digits of each array as columns, padded with some that add nothing to an offset."""
    width = max([1, *map(len, arrays)])
    padded = [[*own, *[(0, 1, 1, 0)] * (width - len(own))] for own in arrays]
    return np.array(padded, np.int32).reshape(len(arrays), width, 4).swapaxes(1, 2)


def as_stepped(
    step: Step, terms: Terms, sizes: Sequence[int], kept: Mapping[int, Any], index: Any
) -> Any:
    """The index of a term among `terms`, as the step's own summed labels count it.

    `kept` has the values of the kept labels. An index of -1 stays -1.
    """
    values = {**kept, **digits(terms.summed, sizes, jnp.maximum(index, 0))}
    number = jnp.zeros_like(index)
    for label in step.summed:
        number = number * sizes[label] + terms.removed.get(label, Index.of(label)).at(values)
    return jnp.where(index < 0, -1, number)


def offsets(table: Any, choices: Any) -> Any:
    """Each walker's offset into the array that one entry of `Traceback.table` describes."""
    return offsets_of(table, choices.at[table[_ROW]].get(mode="promise_in_bounds"))


def offsets_of(table: Any, indices: Any) -> Any:
    """Offsets into that array, given for each label the flat index of which it is a digit."""
    divisor, size, stride = (table[i][:, None] for i in (_DIVISOR, _SIZE, _STRIDE))
    return (indices // divisor % size * stride).sum(0, dtype=np.int32)


def check_labels(contraction: Contraction) -> None:
    """Refuse a summed label whose index would not fit an int32, which no tile can help."""
    if (size := max(contraction.shape(contraction.decoded), default=0)) > MAX_INDEX:
        raise PlanError(
            f"a summed label has size {size}, and an int32 index counts to {MAX_INDEX}. "
            "Reshape it into two labels."
        )


def check_indexable(count: int) -> None:
    if count > MAX_INDEX:
        raise PlanError(
            f"going back through the steps needs {count} indices, and the limit is {MAX_INDEX}. "
            "Pass a tile= or a smaller max_bytes=."
        )
