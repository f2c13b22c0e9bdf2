"""Published Bayesian networks as einsum's arguments, with pyAgrum's posteriors to compare.

The files come with pgmpy, which is never imported, so it needs none of its dependencies.
"""

import gzip
import importlib.metadata
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyagrum


class BayesianNetwork:
    def __init__(self, name: str) -> None:
        files = importlib.metadata.distribution("pgmpy")
        packed = Path(str(files.locate_file(f"pgmpy/utils/example_models/{name}.bif.gz")))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{name}.bif"
            path.write_bytes(gzip.decompress(packed.read_bytes()))
            self.model = pyagrum.loadBN(str(path))
        self.nodes = list(self.model.topologicalOrder())
        self.tables = [self.model.cpt(node).toarray() for node in self.nodes]
        # The axes of pyAgrum's arrays run from the last parent to the node itself.
        names = (self.model.cpt(node).names[::-1] for node in self.nodes)
        self.scopes = [list(map(self.model.idFromName, each)) for each in names]
        # The files round their probabilities. pyAgrum takes each row to add up to 1.
        self.tables = [table / table.sum(-1, keepdims=True) for table in self.tables]
        for node, table in zip(self.nodes, self.tables):
            self.model.cpt(node).fillWith(table.ravel().tolist())

    def arguments(self, in_log: bool = False) -> list[Any]:
        with np.errstate(divide="ignore"):
            tables = list(map(np.log, self.tables)) if in_log else self.tables
        return [*(x for pair in zip(tables, self.scopes) for x in pair), []]

    def evidence(self, seed: int, share: float = 0.1) -> dict[int, int]:
        """A random share of the variables in a draw from the model, so that it is possible."""
        random, state = np.random.default_rng(seed), dict[int, int]()
        for table, (*parents, node) in zip(self.tables, self.scopes):
            row = table[tuple(state[parent] for parent in parents)]
            state[node] = int(random.choice(len(row), p=row))
        seen = random.choice(self.nodes, round(share * len(self.nodes)), replace=False)
        return {node: state[node] for node in seen.tolist()}

    def posteriors(self, engine: Any, evidence: dict[int, int]) -> dict[int, np.ndarray]:
        """Every variable's posterior, by one of pyAgrum's engines."""
        engine.setEvidence(evidence)
        engine.makeInference()
        return {node: engine.posterior(node).toarray() for node in self.nodes}
