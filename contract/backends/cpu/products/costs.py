"""The cost model behind the choice of a loop nest. Costs are rough cycles on one core.

The numbers in each nest's `option` only have to rank the nests. The `sweep` and `survey` benchmark
suites show whether they do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from contract.backends.cpu.packing.lanes import SCATTERED, lanes_for
from contract.backends.cpu.packing.permuting import NEARBY
from contract.backends.cpu.runtime.launch import Launch
from contract.backends.target import VectorUnit
from contract.ir.reducers.base import Reducer
from contract.ir.tracing import TracedReducer, traced, weight
from semiring.expression import walk

LEAST_LANES = 4
"""A short axis gets a kernel with fewer lanes, but no fewer than this."""
STORE = 4
"""What a store costs, in loads of the same mode."""
_LOAD, _LANE_LOAD = 0.5, 0.8
"""The cycles to load a whole vector, and to load one lane of a scattered vector."""
_PERMUTED_LOAD = 2.5
"""The cycles to load a vector and permute it."""
_HEAVY_TERM = 48
"""A term of more instructions than this hides its latency with two vectors, and not four."""


class Option(NamedTuple):
    """What a fold would cost on one nest, and how to launch it in about some number of tasks."""

    cycles: float
    launch: Callable[[int], Launch]


def unroll_for(reducer: TracedReducer) -> int:
    """How many vectors a thin nest takes at once, to hide latency and the branch on their mode."""
    return 4 if weight(walk(reducer.absorb)) <= _HEAVY_TERM else 2


@functools.lru_cache(maxsize=512)
def traits(reducer: Reducer, unit: VectorUnit) -> tuple[int, int, float, int]:
    """The lanes, the unrolling, the cycles for a vector of terms, and the number of views."""
    scalar, views = traced(reducer), len(reducer.dtypes) + len(reducer.results)
    return lanes_for(scalar, unit), unroll_for(scalar), weight(walk(scalar.absorb)) / 3, views


def access(modes: Sequence[int], lanes: int) -> float:
    """The cycles to load one vector in each of these modes."""
    costs = {SCATTERED: _LANE_LOAD * lanes, NEARBY: _PERMUTED_LOAD}
    return sum(costs.get(mode, _LOAD) for mode in modes)
