"""The default search: which methods run, and for how long.

Effort is counted in estimated microseconds of work, never read from a clock, so a contraction
gets the same order on every run.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from random import Random

import numpy as np
from opt_einsum.paths import PathOptimizer

from contract.backends.llvm.records import Ints, ints
from contract.errors import PlanError
from contract.order.absorb import Hosts
from contract.order.candidates import Candidates, native
from contract.order.elimination import Heuristic
from contract.order.exact import cheapest_steps, exact_work
from contract.order.network import TERM_COST, Network, Pair, left_to_right
from contract.order.paths import path_from_steps
from contract.order.progress import Progress, show_progress
from contract.order.ranking import RANDOM_BITS
from contract.order.tree import Tree, children_of

# Up to this many operands the exact search takes about as long as any other.
ALWAYS_EXACT = 6
# From this many operands the exact search is never used, as its tables double with each one.
NEVER_EXACT = 17
# A plan may be run often, so the search may take as long as this many runs of it.
RUNS_TO_REPAY = 50
# It may also be run only once, so the search is capped, in microseconds: at about what the rest of
# a first call takes for each operand, with a floor, plus a share of one run's time.
WORK_PER_OPERAND = 9
LEAST_ALLOWANCE = 2500
SHARE_OF_ONE_RUN, MOST_FOR_ONE_RUN = 0.25, 1e6
# Microseconds for each operand to find a first order.
FIRST_WORK = 2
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
        terms = list(map(sorted, inputs))
        number = {x: i for i, x in enumerate(dict.fromkeys(itertools.chain(*terms)))}
        labels = [tuple(map(number.__getitem__, term)) for term in terms]
        kept = tuple(number[x] for x in output if x in number)
        network = Network.of(labels, kept, [size_dict[x] for x in number])
        return path_from_steps(self.steps(network), len(terms))

    def steps(self, network: Network) -> list[Pair]:
        tree = Tree.of(network)
        if network.count <= ALWAYS_EXACT:
            children = children_of(cheapest_steps(network))
        else:
            native.expect(FIRST_WORK * network.count)
            with show_progress(network.count) as progress:
                children = self._search(tree, progress)
        native(Tree.in_memory_order, tree, children)
        return tree.order().steps

    def _search(self, tree: Tree, progress: Progress) -> Ints:
        count, hosts = tree.network.count, Hosts.of(tree)
        native(Tree.clear, tree)
        elements = tree.elements[:count]
        largest_first = ints(np.argsort(np.negative(elements), kind="stable"))
        core = hosts.core(native(Hosts.absorb, hosts, largest_first))
        random = Random(self.seed)
        found = Candidates(core, random.getrandbits(RANDOM_BITS))
        # Every order reads every operand.
        budget = _Budget(self.effort, count, TERM_COST * sum(elements))
        if count < NEVER_EXACT and exact_work(count) <= budget.allowed(found.cost):
            return children_of(cheapest_steps(tree.network))
        _improve(found, budget, random, progress)

        best, cost = hosts.expand(found.orders[0].children), found.cost + sum(tree.costs)
        written = children_of(left_to_right(count))
        native(Tree.rebuild, tree, written)
        return written if sum(tree.costs) < min(cost, HOPELESS_COST) else best


@dataclass(frozen=True)
class _Budget:
    """The microseconds that a search may take, given the nanoseconds of its best order so far."""

    effort: float
    operands: int
    unavoidable: float

    def worth(self, cost: float) -> float:
        """What a better order could repay."""
        return self.effort * RUNS_TO_REPAY * max(cost - self.unavoidable, 0.0) / 1000

    def allowed(self, cost: float) -> float:
        if cost >= HOPELESS_COST:
            return 0.0
        allowance = float(max(WORK_PER_OPERAND * self.operands, LEAST_ALLOWANCE))
        allowance += min(SHARE_OF_ONE_RUN * cost / 1000, MOST_FOR_ONE_RUN)
        return min(self.worth(cost), self.effort * allowance)


def _improve(found: Candidates, budget: _Budget, random: Random, progress: Progress) -> None:
    native.expect(budget.allowed(found.cost))
    if found.cost < HOPELESS_EVEN_SWEPT and found.work < budget.worth(found.cost):
        found.restart(Heuristic(sweep=4.0, noise=0.1))
    while found.work < RESTART_SHARE * budget.allowed(found.cost):
        progress.note = _describe(found.cost)
        found.restart(Heuristic.draw(random))
    work = budget.allowed(found.cost) - found.work
    for count, share, temperature in ROUNDS if work > 0 else ():
        progress.note = _describe(found.cost)
        found.anneal(count, work * share, temperature)


def _describe(cost: float) -> str:
    return f"the best order would run for about {float(f'{cost / 1e9:.2g}'):g} s"
