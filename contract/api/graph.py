"""The argument of `closure` and of `eigen`: a square matrix, dense or sparse."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from contract.algorithms.closure.elimination import Elimination
from contract.algorithms.closure.kleene import with_star
from contract.algorithms.closure.stages import stages_of
from contract.api import scipy_sparse
from contract.api.executor import execute
from contract.api.guards import check_products
from contract.api.intake import Accepted, accept
from contract.api.widening import widened_for_sums
from contract.backends.target import current_target
from contract.execution.edges import Edges
from contract.execution.tiles.limits import require_room
from contract.operands.adjacency import Adjacency, Pattern
from contract.operands.sparse import Sparse, as_sparse, is_scipy, is_sparse
from semiring.definition import Semiring
from semiring.laws import LawGroup
from semiring.registry import get

_COPIES = 2
"""The matrices that a closure holds beside its operand: the result, and about one of scratch."""


class EdgeList:
    """A sparse matrix as it was given. A CSR matrix is not sorted unless its columns are needed."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self._is_csr = is_scipy(matrix) and matrix.format == "csr" and matrix.ndim == 2
        if self._is_csr and matrix.nnz:  # Sorting checks the indices, and names a bad one.
            indices, most = matrix.indices[: matrix.nnz], np.iinfo(np.int32).max
            is_small = max(matrix.nnz, *matrix.shape) < most
            self._is_csr = is_small and indices.min() >= 0 and indices.max() < matrix.shape[1]

    @functools.cached_property
    def _sorted(self) -> Sparse:
        return as_sparse(self.matrix)

    @property
    def values(self) -> Any:
        return self.matrix.data[: self.matrix.nnz] if self._is_csr else self._sorted.values

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.matrix.shape))

    @property
    def pattern(self) -> Pattern:
        return self._sorted.pattern

    @property
    def by_row(self) -> Adjacency:
        """The rows, whose `order` is None if the values are in it already."""
        if not self._is_csr:
            return self.pattern.by_row
        starts, others = self.matrix.indptr, self.matrix.indices[: self.matrix.nnz]
        return Adjacency(np.asarray(starts, np.int32), np.asarray(others, np.int32), None)


class Graph(NamedTuple):
    """The accepted argument of `closure`."""

    accepted: Accepted
    """The matrix, or the weights of a sparse one. Its captured values include the star's."""
    routine: Elimination
    shape: tuple[int, ...]
    entries: EdgeList | None
    """None for a dense matrix."""

    @staticmethod
    def of(a: Any, semiring: Semiring | str, *, may_lack_star: bool = False) -> Graph:
        """If it `may_lack_star`, an acyclic graph takes a semiring that has none."""
        ring, entries = get(semiring), edge_list(a)
        operand = a if entries is None else entries.values
        operand = scipy_sparse.weights_of(operand, ring) if is_scipy(a) else operand
        accepted = accept([operand], ring, widened_for_sums)
        shape = accepted.signature.shapes[0] if entries is None else entries.shape
        check_square(shape)

        def is_acyclic() -> bool:
            return may_lack_star and entries is not None and stages_of(entries.pattern) is not None

        algebra = accepted.signature.algebra
        kleene, captured = with_star(accepted.ring, algebra, accepted.captured, is_acyclic)
        signature = accepted.signature._replace(algebra=kleene.algebra)
        if is_scipy(a):
            scipy_sparse.check_format(a, accepted)
        accepted = accepted._replace(signature=signature, captured=captured)
        return Graph(accepted, Elimination(kleene, current_target()), shape, entries)

    def check_routes(self) -> None:
        if not self.routine.kleene.algebra.selects:
            raise ValueError(
                f'semiring "{self.accepted.ring.name}" adds routes up and does not select one, so '
                "it has no predecessors. Use one whose add is max or min."
            )

    def require_room(self, entries: int, terms: int) -> None:
        """Refuse a closure with too many entries or terms for a device."""
        require_room(_COPIES * entries * self.accepted.signature.algebra.itemsize, 2 * terms)

    def edges(self) -> Edges | None:
        return None if self.entries is None else Edges.of(self.entries.pattern)

    def execute(
        self, job: Callable[..., Any], option: Any, *arguments: Any, place: Any = None
    ) -> tuple[Any, ...]:
        accepted = self.accepted
        check_products(accepted, frozenset([LawGroup.DISTRIBUTES]))
        static = self.routine, accepted.signature.without_shapes, self.shape, option
        result, *others = execute(job, static, accepted, *arguments, place=place)
        if self.entries is not None and is_scipy(self.entries.matrix):
            result = scipy_sparse.as_floats(result, accepted)
        return result, *others


def edge_list(a: Any) -> EdgeList | None:
    if is_scipy(a) and a.ndim != 2:
        raise ValueError(f"a sparse operand must be one square matrix, not {a.shape}.")
    return EdgeList(a) if is_sparse(a) else None


def check_square(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"the operand must be a square matrix or a batch of them, not {shape}.")
