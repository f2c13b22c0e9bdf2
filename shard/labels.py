"""Which labels of an einsum can be cut across devices, and the names that they go by.

A sparse matrix is cut by its edges, which a hidden label counts. The user names that cut by a
summed label of the matrix, since it is that sum which the devices share.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass

from contract.extend import PlanError, Schedule


@dataclass(frozen=True)
class CuttableLabels:
    whole: Schedule

    @functools.cached_property
    def edges(self) -> dict[int, int]:
        """For a summed row or column label of a sparse matrix, the label that counts its edges.

        Where matrices share such labels, each gets one if it can, the largest first.
        With `outer=` there is none, since repeated entries on two devices would combine too late.
        """
        equation, sizes = self.whole.equation, self.whole.contraction.sizes
        if equation.outer is not None:
            return {}
        listed = [x for x in equation.listed()[0].values() if x.edge < len(sizes)]
        ends = {
            x.edge: [label for label in (x.row, x.column) if label in equation.summed]
            for x in sorted(listed, key=lambda x: -sizes[x.edge])
        }
        found: dict[int, int] = {}
        for edge, labels in ends.items():
            found |= dict.fromkeys([k for k in labels if k not in found][:1], edge)
        return found | {k: edge for edge, own in ends.items() for k in own if k not in found}

    @functools.cached_property
    def names(self) -> dict[int, Hashable]:
        """The labels that can be cut. None has size 1, or belongs to an einsum with no terms."""
        if self.whole.is_empty:
            return {}
        equation, fixed = self.whole.equation, self.whole.contraction.sliding | self._inner
        own = {k: k for k, size in enumerate(equation.sizes) if size > 1 and k not in fixed}
        own |= {edge: label for label, edge in reversed(self.edges.items())}
        return {label: equation.names[named] for label, named in own.items()}

    @property
    def _inner(self) -> set[int]:
        """With `outer=`, the other summed labels. Their sums must be whole before it begins."""
        return set(self.whole.equation.summed) - set(self.whole.equation.decoded)

    def cut_for(self, label: int) -> int:
        """The label that is cut when the user names this one."""
        equation = self.whole.equation
        if label in self._inner:
            raise PlanError(
                f'label "{equation.names[label]}" cannot be cut, since it is summed before the '
                "labels of outer=. Cut one of those, or an output label."
            )
        if label in self.edges or label not in self.whole.contraction.sliding:
            return self.edges.get(label, label)
        position, structure = next(
            (i, own)
            for i, own in equation.structures.items()
            if label in equation.inputs[i] and label not in self.whole.contraction.stored_labels(i)
        )
        if structure.is_sparse:
            advice = (
                "Name a summed label of that matrix to cut it by its edges, and leave the sum cut "
                "with scatter=."
                if equation.outer is None
                else "With outer=, nor can its edges. Cut another outer or output label."
            )
            raise PlanError(
                f'label "{equation.names[label]}" cannot be cut, since it counts the rows or the '
                f"columns of sparse operand {position}. {advice}"
            )
        raise PlanError(
            f'label "{equation.names[label]}" cannot be cut, since the windows or the band of '
            f"operand {position} run along it. Cut a batch label, or one of a dense operand."
        )
