"""Exact counts, against Python's own integers and published sequences."""

import itertools
import math

import jax
import numpy as np
import pytest
import scipy.sparse
from enumeration import network

import contract

slow = pytest.mark.slow


def grid(side, table):
    sites = np.arange(side * side).reshape(side, side)
    pairs = [zip(x[:-1].ravel().tolist(), x[1:].ravel().tolist()) for x in (sites, sites.T)]
    return [x for pair in itertools.chain(*pairs) for x in (table, pair)]


@pytest.mark.parametrize(
    ("operands", "options"),
    [(14, {"given": {1: 1}}), pytest.param(5, {"tile": {0: 1, 2: 1}}, marks=slow)],
)
def test_networks_of_large_integers_of_either_sign(operands, options):
    net = network(0, "plus_times", operands=operands)
    for seed in range(4):
        random = np.random.default_rng(seed)
        tables = [random.integers(-(2**63), 2**63, x.shape) >> 20 * seed for x in net.tables]
        terms = math.prod(net.factors([x.astype(object) for x in tables]))
        found = contract.count(*net.arguments(tables), **options)
        assert type(found) is int
        assert found == (terms * net.agrees(options.get("given", {}))).sum()


def test_entries_as_users_write_them():
    assert contract.count("i,i", [2**63, -1], np.uint64([2**64 - 1, 1])) == 2**127 - 2**63 - 1
    assert contract.count("i,i->", [True, np.True_], jax.numpy.int8([-128, -3])) == -131
    assert contract.count("i,i->", [-(10**400), 0], np.int64([-(2**63), 5])) == 10**400 * 2**63
    assert contract.count("i,i->", [jax.numpy.int8(2), np.array(3)], [2**70, 1]) == 2**71 + 3
    assert contract.count("i,i->", [0, 0], [1, 2]) == contract.count("i,", [], 7) == 0


def test_all_moduli_share_one_compilation(caplog):
    with jax.log_compiles():
        assert contract.count("i,j,->", [10**50] * 7, [1] * 3, 10**9) == 21 * 10**59
        assert contract.count("i,j,->", [1] * 7, [1] * 3, -1) == -21
    assert sum(record.message.startswith("Compiling") for record in caplog.records) == 1


@slow
def test_structured_operands(kernels_or_plain):
    big = 2**62
    repeated = scipy.sparse.coo_array((np.int32([2**30] * 8), ([0] * 8, [1] * 8)), (2, 2))
    assert contract.count("ij,j->", repeated, [1, big]) == 2**33 * big
    one_entry = contract.sparse([2**29] * 100, [0] * 100, [0] * 100, (1, 1))
    assert contract.count("ij->", one_entry) == 100 * 2**29
    assert contract.count("ij->", contract.banded(np.full((2, 3), big), (0, 1))) == 5 * big
    own = contract.windows(np.full(5, -big), 3, padding="same")
    assert contract.count("ik,k->", own, [big] * 3) == -13 * big**2


@slow
def test_independent_sets_of_grids(answers):
    published = answers["sequences"]["A006506"]["values"]
    for side in 2, 6, 11, 15:
        assert contract.count(*grid(side, np.array([[1, 1], [1, 0]]))) == int(published[str(side)])


@slow
@pytest.mark.parametrize("sign", [1, 0, -1])
def test_a_costly_count_whose_first_bound_is_far_too_high(sign):
    # The huge entries lie in no term, and the terms of the triangle are all equal.
    side, huge = 400, 10**1000
    a = np.full((side, side), 2**40)
    found = contract.count("ij,jk,ki,l,l->", a, a, a, [huge, 0, sign], [0, huge, 3])
    assert found == 3 * sign * side**3 * 2**120


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("i->i", [1]), ValueError, "count .*must have no label"),
        (("i,i->", [1], [1.0]), TypeError, "operand 1 holds a float"),
        (("i->", np.ones(2)), TypeError, "operand 0 holds a float64"),
        (("ij->", [[1], [1, 2]]), TypeError, "rectangular"),
        (("i->", np.ma.masked_all(2, int)), TypeError, "masked"),
        (("i,i->", [1, 2], [1, 2, 3]), ValueError, "has size 2 in operand 0"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        contract.count(*arguments)


def test_count_is_refused_under_jit():
    for function in lambda x: contract.count("i->", x), lambda _: contract.count("i->", [1]):
        with pytest.raises(TypeError, match="runs on the host"):
            jax.jit(function)(np.arange(2))
