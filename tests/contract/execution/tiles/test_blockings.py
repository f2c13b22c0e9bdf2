"""Networks in nested loops: the values of a brute force, within the memory that was promised."""

import functools
import itertools

import jax
import numpy as np
import pytest

import contract
import semiring
from contract.execution.tiles.blocking import search
from contract.execution.tiles.blocking.value import Blocked
from semiring import Semiring

# Each semiring's mul, and its sum along some axes.
NUMPY = {
    "max_plus": (np.add, np.max),
    "log": (np.add, lambda x, axes: np.log(np.exp(x).sum(axes))),
    "max_times": (np.multiply, np.max),
    "min_max": (np.maximum, np.min),
}
SIZES = (7, 5, 3, 11, 2, 6, 5)


def clique(sizes=SIZES, seed=0):
    random, scopes = np.random.default_rng(seed), list(itertools.combinations(range(len(sizes)), 2))
    shapes = [(sizes[i], sizes[j]) for i, j in scopes]
    return [random.uniform(0.5, 1.5, shape).astype(np.float32) for shape in shapes], scopes


def interleaved(tables, scopes, output=()):
    return [*itertools.chain(*zip(tables, scopes)), list(output)]


def all_terms(tables, scopes, mul):
    count = 1 + max(map(max, scopes))
    spread = (
        np.expand_dims(np.float64(x), [k for k in range(count) if k not in scope])
        for x, scope in zip(tables, scopes)
    )
    return functools.reduce(mul, spread)


def brute_force(tables, scopes, ring, output=()):
    terms = all_terms(tables, scopes, NUMPY[ring][0])
    return NUMPY[ring][1](terms, tuple(k for k in range(terms.ndim) if k not in output))


def bounded(tables, scopes, ring, output=(), share=6):
    arguments = interleaved(tables, scopes, output)
    limit = contract.plan(*arguments, semiring=ring).peak_bytes // share
    plan = contract.plan(*arguments, semiring=ring, max_bytes=limit)
    assert plan.tile
    assert plan.peak_bytes <= limit
    assert plan.schedule.tiling._blocked
    return plan


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def cuts(blocking):
    for part in blocking:
        if isinstance(part, search.Cut):
            yield from (part, *cuts(part.body))


@pytest.mark.parametrize(
    ("ring", "output"),
    [
        ("max_plus", (0, 3)),
        *(pytest.param(x, y, marks=pytest.mark.slow) for x in NUMPY for y in [(), (1,), (0, 3, 5)]),
    ],
    ids=str,
)
def test_value_and_nan(ring, output):
    tables, scopes = clique()
    plan = bounded(tables, scopes, ring, output)
    np.testing.assert_allclose(plan(*tables), brute_force(tables, scopes, ring, output), rtol=1e-5)
    tables[0][2, 1] = np.nan
    np.testing.assert_allclose(plan(*tables), brute_force(tables, scopes, ring, output), rtol=1e-5)
    assert temporaries(plan, *tables) <= plan.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 5])
def test_every_kind_of_loop(threads, monkeypatch):
    """The rules give loops that add in turn or afterwards, leave remainders, and share threads."""
    monkeypatch.setattr(search, "_THREAD_COST", 0)
    tables, scopes = clique((7, 5, 3, 19, 2, 6, 5))
    kinds = set()
    for output, share in ((), 4), ((1, 3), 5), ((0, 2, 5, 6), 9), ((4,), 16):
        plan = contract.plan(*interleaved(tables, scopes, output), semiring="log")
        own, expected = plan.schedule.contraction, brute_force(tables, scopes, "log", output)
        every = (search.Search(own).find(plan.peak_bytes / share, rule) for rule in search._RULES)
        for _, blocking in set(filter(None, every)):
            value = Blocked(own, blocking, threads).value([(x,) for x in tables], (), None)
            np.testing.assert_allclose(value[0], expected, rtol=1e-5)
            for cut in cuts(blocking):
                is_kept = cut.label in own.steps[cut.position].kept
                kinds.add("kept" if is_kept else "in turn" if cut.adds_in_turn else "afterwards")
                kinds |= {"shared"} if cut.is_shared else set()
                kinds |= {"uneven"} if own.sizes[cut.label] % cut.extent else set()
    assert kinds == {"kept", "in turn", "afterwards", "shared", "uneven"}


@pytest.mark.slow
def test_nested_vmaps_share_what_they_do_not_map():
    tables, scopes = clique()
    plan = bounded(tables, scopes, "max_plus", (2,))
    random = np.random.default_rng(1)
    firsts, seconds = (random.random((n, *x.shape), np.float32) for n, x in zip((3, 4), tables))
    inner = jax.vmap(lambda a, b: plan(a, b, *tables[2:]), (None, 0))
    expected = [
        [brute_force([a, b, *tables[2:]], scopes, "max_plus", (2,)) for b in seconds]
        for a in firsts
    ]
    np.testing.assert_allclose(jax.vmap(inner, (0, None))(firsts, seconds), expected, rtol=1e-5)
    assert temporaries(inner, tables[0], seconds) <= len(seconds) * plan.peak_bytes


@pytest.mark.slow
def test_tuples_and_closed_over_values():
    tables, scopes = clique()
    whole = [np.round(2 * x) for x in tables]
    terms = all_terms(whole, scopes, np.add)
    best, count = bounded(whole, scopes, semiring.counting("max_plus"))(*whole)
    assert (best, count) == (terms.max(), (terms == terms.max()).sum())

    def tolled(toll):
        def mul(a, b):
            return a + b + toll

        ring = Semiring("tolled", add=jax.numpy.minimum, mul=mul, zero=np.inf, one=lambda _: -toll)
        return bounded(tables, scopes, ring)(*tables)

    expected = all_terms(tables, scopes, np.add).min() + 2 * (len(tables) - 1)
    np.testing.assert_allclose(jax.jit(tolled)(np.float32(2)), expected, rtol=1e-5)


@pytest.mark.slow
def test_an_export_and_a_gradient_take_the_loops_of_xla():
    tables, scopes = clique((7, 5, 6, 11, 8, 6, 9))
    plan, expected = bounded(tables, scopes, "log", share=3), brute_force(tables, scopes, "log")
    exported = jax.export.export(jax.jit(plan))(*tables)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(*tables), expected, rtol=1e-5)
    posterior = np.exp(brute_force(tables, scopes, "log", scopes[0]) - expected)
    np.testing.assert_allclose(jax.grad(plan)(*tables), posterior, rtol=1e-3)


@pytest.mark.slow
def test_the_path_of_a_plan_that_was_ordered_for_its_limit_gives_that_plan():
    tables, scopes = clique((2,) * 16)
    plan = bounded(tables, scopes, "max_plus", share=16)
    options = {"semiring": "max_plus", "max_bytes": plan.schedule.options.limit.bytes}
    again = contract.plan(*interleaved(tables, scopes), optimize=plan.path, **options)
    assert (again.steps, again.tile) == (plan.steps, plan.tile)
    np.testing.assert_allclose(plan(*tables), brute_force(tables, scopes, "max_plus"), rtol=1e-5)


def test_a_limit_that_equals_the_peak_is_met():
    tables, scopes = clique()
    plan = contract.plan(*interleaved(tables, scopes), semiring="max_plus")
    assert temporaries(plan, *tables) <= plan.peak_bytes
