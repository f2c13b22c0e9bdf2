"""The default search: which methods run, and for how long.

Effort is counted in estimated microseconds of work, never read from a clock, so a contraction
gets the same order on every run.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from random import Random

from opt_einsum.paths import PathOptimizer

from contract.errors import PlanError
from contract.order.absorb import absorb
from contract.order.anneal import anneal
from contract.order.elimination import Heuristic, contract_buckets
from contract.order.exact import cheapest_steps, exact_work
from contract.order.graph import mean_neighbours
from contract.order.network import TERM_COST, Network, Pair, Tree, left_to_right
from contract.order.paths import path_from_steps
from contract.order.progress import Progress, show_progress
from contract.order.restarts import HOPELESS_BITS, Restarts
from contract.order.sequence import in_memory_order

# Up to this many operands the exact search takes about as long as any other.
ALWAYS_EXACT = 6
# From this many operands the exact search is never used, as its tables double with each one.
NEVER_EXACT = 17
# A plan is made once and run often, so the search may take as long as this many runs of it.
RUNS_TO_REPAY = 1000
# The search is also capped, in microseconds: by operand, with a floor, plus one slow run's time.
WORK_PER_OPERAND = 650
LEAST_ALLOWANCE = 4e4
MOST_FOR_ONE_RUN = 2e6
# Operands beyond this many count half: work on a large network misses the cache, and takes longer.
LARGE_NETWORK = 2000
# Nanoseconds from which restarts and annealing have no chance to make an order feasible. A sweep
# can gain much more, since on a lattice it takes a third off the exponent.
HOPELESS_COST = 2.0**56
HOPELESS_EVEN_SWEPT = 2.0**80
# The share of the search's time that goes to restarts. Annealing has the rest.
RESTART_SHARE = 0.35
# Each round anneals the best trees so far: how many, their share of the work, the temperature.
ROUNDS = ((4, 0.3, 0.2), (2, 0.35, 0.3), (1, 0.35, 0.2))


@dataclass(frozen=True)
class MinFill(PathOptimizer):
    """Min-fill elimination with randomised restarts, refined by annealing. This is "auto".

    Few operands are ordered exactly. No order is returned that costs more than left to right,
    unless both are hopeless. `effort` scales the time spent, and `seed` picks the random choices.
    opt_einsum accepts an instance too, as `opt_einsum.contract(..., optimize=MinFill())`.
    """

    effort: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.effort < math.inf:
            raise PlanError(f"MinFill: effort must be finite and at least 0, not {self.effort}.")

    def __call__(
        self,
        inputs: Iterable[Iterable[str]],
        output: Iterable[str],
        size_dict: Mapping[str, int],
        memory_limit: int | None = None,
    ) -> list[tuple[int, ...]]:
        """Return a path for opt_einsum. Every step is a pair, whatever `memory_limit` is."""
        # Sets of strings iterate in an order that changes from one process to the next.
        network = Network.of(map(sorted, inputs), output, size_dict)
        return path_from_steps(self.steps(network), len(network.inputs))

    def steps(self, network: Network) -> list[Pair]:
        count = len(network.inputs)
        if count <= ALWAYS_EXACT:
            return in_memory_order(Tree.of(network, cheapest_steps(network)))
        # In so dense a network every order is hopeless, and the graph would be slow to build.
        if mean_neighbours(network) > 2 * HOPELESS_BITS:
            return in_memory_order(contract_buckets(network, []))

        with show_progress(count) as progress:
            core = absorb(network)
            restarts = Restarts(core.network, Random(self.seed))
            if count < NEVER_EXACT and exact_work(count) <= self._budget(restarts.trees[0], count):
                return in_memory_order(Tree.of(network, cheapest_steps(network)))
            best = Tree.of(network, core.expand(self._improve(restarts, count, progress).steps))
            limit = min(best.cost, HOPELESS_COST)
            written = Tree.of(network, left_to_right(count), limit)
            return in_memory_order(written if written.cost < limit else best)

    def _improve(self, restarts: Restarts, operands: int, progress: Progress) -> Tree:
        random = restarts.random
        first = restarts.trees[0]
        if first.cost < HOPELESS_EVEN_SWEPT and restarts.work < self._worth(first):
            restarts.attempt(Heuristic(sweep=4.0, noise=0.1))
        while restarts.work < RESTART_SHARE * self._budget(restarts.trees[0], operands):
            progress.note = _describe(restarts.trees[0])
            restarts.attempt(Heuristic.draw(random))

        trees = restarts.trees
        work = self._budget(trees[0], operands) - restarts.work
        for width, share, temperature in ROUNDS if work > 0 else ():
            progress.note = _describe(trees[0])
            each = work * share / len(trees[:width])
            trees = [anneal(tree, each, temperature, random) for tree in trees[:width]]
            trees.sort(key=lambda tree: tree.cost)
        return trees[0]

    def _budget(self, best: Tree, operands: int) -> float:
        """The microseconds that the whole search may take, given the best order so far."""
        if best.cost >= HOPELESS_COST:
            return 0.0
        counted = min(operands, (operands + LARGE_NETWORK) / 2)
        allowance = max(WORK_PER_OPERAND * counted, LEAST_ALLOWANCE)
        allowance += min(best.cost / 1000, MOST_FOR_ONE_RUN)
        return min(self._worth(best), self.effort * allowance)

    def _worth(self, best: Tree) -> float:
        """The microseconds that a better order could repay. Every order reads every operand."""
        unavoidable = TERM_COST * sum(best.elements[: len(best.network.inputs)])
        return self.effort * RUNS_TO_REPAY * max(best.cost - unavoidable, 0.0) / 1000


def _describe(best: Tree) -> str:
    return f"the best order would run for about {float(f'{best.cost / 1e9:.2g}'):g} s"
