"""`SparseRunner`: a `TiledContraction` with the patterns of its sparse operands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from contract.execution.sparse.contraction import SparseContraction
from contract.execution.sparse.listed import Listed
from contract.execution.step_builder import Operands
from contract.execution.tiles.tiling import TiledContraction
from contract.operands.adjacency import Pattern
from semiring.algebra import Algebra
from semiring.elements import Parts


@dataclass(frozen=True, eq=False)
class SparseRunner:
    """It has the attributes of `tiling`. Give it its `patterns` before it runs."""

    tiling: TiledContraction
    patterns: Mapping[int, Pattern] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tiling, name)

    @property
    def listed(self) -> Mapping[int, Listed]:
        assert isinstance(self.tiling.contraction, SparseContraction)
        return self.tiling.contraction.listed

    @property
    def refusal(self) -> str | None:
        return self.tiling.refusal and (
            f"{self.tiling.refusal} A step with a sparse operand has a dense result, and where two "
            "structured operands meet one is made dense."
        )

    def converted(self, algebra: Algebra) -> SparseRunner:
        return replace(self, tiling=self.tiling.converted(algebra))

    def value(self, operands: Operands, captured: Parts = ()) -> Parts:
        return self.tiling.value(operands, self._with_patterns(captured))

    def decode(self, operands: Operands, captured: Parts = ()) -> tuple[Any, Any]:
        return self.tiling.decode(operands, self._with_patterns(captured))

    def marginals(self, operands: Operands, captured: Parts = (), *of: Any) -> list[Parts]:
        return self.tiling.marginals(operands, self._with_patterns(captured), *of)

    def sample(self, operands: Operands, captured: Parts, *arguments: Any) -> tuple[Any, Any]:
        return self.tiling.sample(operands, self._with_patterns(captured), *arguments)

    def _with_patterns(self, captured: Parts) -> Parts:
        return *captured, {self.listed[i].edge: x for i, x in self.patterns.items()}
