"""What only a long network meets: the kernel that decodes it, and the bound on planning."""

import itertools

import jax
import numpy as np
import pytest

import contract

LENGTH = 40


def ladder(seed, sizes=(2, 3)):
    """A chain whose links are two labels wide, and which has a batch label "b" on one table."""
    rng = np.random.default_rng(seed)
    tables = [rng.integers(0, 10**6, sizes * 2).astype(np.int32) for _ in range(LENGTH)]
    labels = [[(i, 0), (i, 1), (i + 1, 0), (i + 1, 1)] for i in range(LENGTH)]
    tables.append(rng.integers(0, 10**7, (5, *sizes)).astype(np.int32))
    return tables, [*labels, ["b", (7, 0), (7, 1)]]


def best_scores(tables):
    links = [table.reshape(6, 6).astype(np.int64) for table in tables[:-1]]
    scores = np.zeros((5, 6), np.int64)
    for i, link in enumerate(links):
        scores += tables[-1].reshape(5, 6) * (i == 7)
        scores = (scores[:, :, None] + link).max(1)
    return scores.max(1)


def assert_best(tables, labels, value, found):
    found = {"b": np.arange(5), **{name: np.asarray(x) for name, x in found.items()}}
    scores = sum(table[tuple(found[name] for name in own)] for table, own in zip(tables, labels))
    assert scores.tolist() == value.tolist() == best_scores(tables).tolist()


def decode(tables, labels, output=("b",)):
    return contract.decode(*itertools.chain(*zip(tables, labels)), output, semiring="max_plus")


def test_decode_with_an_output_label():
    tables, labels = ladder(0)
    assert_best(tables, labels, *decode(tables, labels))


def test_decode_under_vmap():
    (first, labels), (second, _) = ladder(1), ladder(2)
    mapped = jax.vmap(lambda table: decode([table, *first[1:]], labels))
    values, found = mapped(np.stack([first[0], second[0]]))
    for i, table in enumerate([first[0], second[0]]):
        assert_best([table, *first[1:]], labels, values[i], {k: x[i] for k, x in found.items()})


def test_output_without_a_winner_has_no_indices():
    tables, labels = ladder(3)
    tables = [table.astype(np.float32) for table in tables]
    tables[-1][1], tables[-1][3] = -np.inf, np.nan
    for indices in decode(tables, labels)[1].values():
        assert (np.asarray(indices) == -1).tolist() == [False, True, False, True, False]


def test_operands_of_any_layout_are_packed_alike():
    tables, labels = ladder(4)
    odd = [np.asfortranarray(tables[0]), tables[1][::-1].copy()[::-1], *tables[2:]]
    assert_best(tables, labels, *decode(odd, labels))


@pytest.mark.parametrize("function", [contract.einsum, contract.plan])
def test_order_with_very_many_hopeless_steps_is_not_planned(function):
    # From left to right, every label stays until the second half.
    operands = itertools.chain(*((np.ones(2, np.float32), [k % 1000]) for k in range(2000)))
    with pytest.raises(contract.PlanError, match=r"no plan is made.* \d+ labels"):
        function(*operands, [], semiring="max_plus", optimize=False)
