"""The default search."""

from collections.abc import Iterable, Mapping
from random import Random

from opt_einsum.paths import PathOptimizer

from contract.order.absorb import absorb
from contract.order.elimination import Rule, contract_buckets, order_labels
from contract.order.exact import cheapest_steps
from contract.order.graph import LabelGraph
from contract.order.network import Network, Step, Tree, left_to_right
from contract.order.paths import path_from_steps
from contract.order.schedule import schedule


class MinFill(PathOptimizer):
    """Elimination by min-fill, with randomised restarts."""

    def __call__(
        self,
        inputs: Iterable[Iterable[str]],
        output: Iterable[str],
        size_dict: Mapping[str, int],
        memory_limit: int | None = None,
    ) -> list[tuple[int, ...]]:
        return path_from_steps(self.steps(Network.of(map(sorted, inputs), output, size_dict)))

    def steps(self, network: Network) -> list[Step]:
        if len(network.inputs) <= 6:
            return schedule(Tree.of(network, cheapest_steps(network)))
        core, random = absorb(network), Random(0)
        graph = LabelGraph(core.network)
        trees = [
            contract_buckets(core.network, order_labels(core.network, graph.copy(), rule, random))
            for rule in (Rule(), Rule(sweep=10), Rule(degree=10), Rule(noise=0.5))
        ]
        best = Tree.of(network, core.expand(min(trees, key=lambda tree: tree.cost).steps))
        written = Tree.of(network, left_to_right(len(network.inputs)), limit=best.cost)
        return schedule(written if written.cost < best.cost else best)
