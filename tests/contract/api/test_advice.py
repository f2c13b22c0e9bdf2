"""Errors on large networks lead with the cause, and give only advice that can work."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import contract
import semiring

TABLE = np.ones((2, 2), np.int32)


def network(pairs):
    return [*(x for pair in pairs for x in (TABLE, pair)), []]


def message(function, *arguments, **keywords):
    with pytest.raises((TypeError, ValueError)) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def test_a_hopeless_network_gets_counts_and_no_false_hope():
    text = message(contract.einsum, *network(itertools.combinations(range(80), 2)), semiring="log")
    assert text.startswith("einsum of 3160 operands and 80 labels: it takes 2^")
    assert "No other order" in text and "optimize=" not in text and "plan" not in text
    assert len(text) < 400


def test_a_bad_order_is_blamed_where_the_search_would_do():
    pairs = [(i, i + 1) for start in (0, 1) for i in range(start, 150, 2)]
    text = message(contract.count, *network(pairs), optimize=False)
    assert 'The default, "auto"' in text and "plan" not in text
    assert contract.count(*network(pairs)) == 2**151


def test_a_near_miss_names_only_what_the_function_has(monkeypatch):
    monkeypatch.setattr("contract.execution.tiles.tiling.MAX_OPERATIONS", 20)
    arguments, a = network(itertools.combinations(range(5), 2)), np.ones((7, 11))
    assert "MinFill(effort=10). To run it regardless" in message(contract.einsum, *arguments)
    assert "plan" not in message(contract.count, *arguments)
    assert "plan" not in message(contract.decode, *arguments, semiring="min_plus")
    text = message(contract.map_reduce, "ij,kj->", a, a, map=jnp.hypot, reduce=jnp.add, identity=0)
    assert "`plan_map_reduce`" in text and "optimize" not in text and "max_bytes" not in text


@pytest.mark.parametrize(
    "ring",
    [
        *("log", "max_plus", "xor_and", semiring.modular(7), semiring.EXPECTATION),
        *(semiring.counting("max_plus"), semiring.top_k("max_plus", 2)),
        semiring.tempered("max_plus", 2),
    ],
)
def test_a_function_that_an_error_names_accepts_the_call(ring):
    functions = {name: getattr(contract, name) for name in ("decode", "marginals")}
    functions["sample"] = partial(contract.sample, jax.random.key(0))
    errors = {}
    for name, function in functions.items():
        try:
            jax.eval_shape(partial(function, "ij->", semiring=ring), TABLE)
        except ValueError as error:
            errors[name] = str(error)
    assert errors
    for refused, text in errors.items():
        assert not [name for name in errors if name != refused and name in text]
