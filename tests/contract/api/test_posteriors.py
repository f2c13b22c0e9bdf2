"""Posteriors under evidence on published Bayesian networks, against pyAgrum."""

import importlib.util

import numpy as np
import pytest

import contract

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "ring"), [("alarm", "plus_times"), ("pigs", "log"), ("munin", "plus_times")]
)
def test_all_posteriors_and_the_probability_of_the_evidence(name, ring, x64):
    pyagrum = pytest.importorskip("pyagrum")
    if importlib.util.find_spec("pgmpy") is None:
        pytest.skip("the networks come with pgmpy: run `make .venv/has-bayesian`")
    from benchmarks.bayesian import BayesianNetwork

    network, linear = BayesianNetwork(name), np.exp if ring == "log" else np.asarray
    engine, arguments = pyagrum.LazyPropagation(network.model), network.arguments(ring == "log")
    for seed, share in enumerate([0.05, 0.3]):
        ask = {"semiring": ring, "given": network.evidence(seed, share)}
        found = contract.marginals(*arguments, **ask, of=network.nodes, normalize=True)
        for node, expected in network.posteriors(engine, ask["given"]).items():
            np.testing.assert_allclose(linear(found[node]), expected, atol=1e-12)
        total = linear(contract.einsum(*arguments, **ask))
        np.testing.assert_allclose(total, engine.evidenceProbability(), rtol=1e-10)
