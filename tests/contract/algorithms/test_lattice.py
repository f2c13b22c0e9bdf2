"""`lattice` against the enumeration of all walks, and on larger grids against a plain loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse
import walks
from jax.sharding import PartitionSpec as P

import contract
import semiring
from contract import banded, lattice
from contract.backends.cpu.recurrences.lattice import entry
from semiring import Semiring

inf, nan = np.inf, np.nan
slow = pytest.mark.slow
STEPS = [(1, 1), (1, 0), (0, 1), (2, 1), (1, 2), (0, 2), (3, 0)]


def warps(cost):
    return dict.fromkeys(STEPS[:3], cost)


def quick_first(cases, count):
    return [x if i < count else pytest.param(x, marks=slow) for i, x in enumerate(cases)]


def random_problem(seed, name):
    """Arguments for a ragged batch, with random moves, states, broadcasts, ends and band."""
    random = np.random.default_rng(seed)
    dtype = "int32" if name in reference.TROPICAL and random.random() < 0.3 else "float32"
    shape = items, rows, columns = random.choice([2, 19]), *random.integers(3, 5, 2)
    states = int(random.choice([1, 1, 2, 3]))

    def weight(own=None):
        shapes = [shape, shape[1:], (), (rows, 1), (columns,), (items, 1, 1), (items, 1, columns)]
        x = reference.operand(random, name, own or shapes[random.integers(7)], dtype, 0.06)
        if dtype == "float32" and x.size > 20 and name not in ("boolean", "xor_and"):
            x.flat[random.integers(x.size, size=x.size // 20)] = nan
        return x

    def ends():
        kind = random.integers(4)
        return weight() if kind == 0 else {states - 1: weight()} if kind == 1 else None

    moves = {STEPS[0]: (shared := weight(shape))}
    for _ in range(random.integers(1, 3 + states)):
        step = STEPS[random.choice(7, p=[0.1, 0.3, 0.3, 0.08, 0.08, 0.07, 0.07])]
        key = (*step, *map(int, random.integers(states, size=2))) if states > 1 else step
        moves.setdefault(key, shared if random.random() < 0.3 else weight())
    if states > 1:
        moves[1, 0, 0, states - 1] = weight()
    lengths = [random.integers(size + 1, size=(2, items)).max(0) for size in (rows, columns)]
    lengths[0][0], lengths[1][0] = rows, columns
    options = {"start": ends(), "final": ends(), "band": random.choice([None, None, 0, 1])}
    return moves, options, lengths


def walks_of_item(name, moves, options, lengths, item):
    def own(x):
        x = np.asarray(x)
        return reference.real(name, x[item] if x.ndim == 3 else x)

    ends = {key: jax.tree.map(own, options[key]) for key in ("start", "final")}
    shape = lengths[0][item], lengths[1][item]
    moves = {key: own(x) for key, x in moves.items()}
    return list(walks.all_walks(moves, shape, band=options["band"], **ends))


def check_random_problem(seed):
    name = list(reference.RINGS)[(seed + 1) % len(reference.RINGS)]
    moves, options, lengths = random_problem(seed, name)
    selects = name in reference.SELECTING
    found = lattice(moves, semiring=name, lengths=lengths, return_path=selects, **options)
    values, paths = jax.device_get(found if selects else (found, None))
    for item, value in enumerate(reference.real(name, values)):
        every = walks_of_item(name, moves, options, lengths, item)
        expected = walks.total(name, every)
        np.testing.assert_allclose(float(value), float(expected), rtol=1e-5, atol=1e-5)
        if not selects:
            continue
        cells = [tuple(cell) for cell in paths[item].tolist() if cell[0] >= 0]
        assert (paths[item, len(cells) :] == -1).all()
        if expected != expected or expected == reference.RINGS[name][2]:
            assert not cells
            continue
        width = paths.shape[-1]
        same = [factors for own, factors in every if [cell[:width] for cell in own] == cells]
        assert expected in [walks.product(name, factors) for factors in same]


@pytest.mark.parametrize("seed", quick_first(range(36), 5))
def test_random_lattices_match_the_enumeration_of_their_walks(seed):
    check_random_problem(seed)


@pytest.mark.parametrize("seed", quick_first(range(100, 109), 1))
def test_the_plain_lowering_matches_the_enumeration_too(seed):
    with contract.backend("plain"):
        check_random_problem(seed)


LARGE = [
    ((1, 150, 420), None, "kernels"),
    ((19, 21, 70), 3, "kernels"),
    ((1, 700, 600), 200, "sse"),
    ((3, 97, 33), 5, "avx512"),
    ((33, 9, 140), None, "avx512"),
    ((2, 1, 300), None, "neon"),
    ((2, 300, 1), None, "kernels"),
    ((2, 60, 75), 4, "plain"),
]


@pytest.mark.parametrize("case", quick_first(LARGE, 1), ids=str)
def test_grids_of_many_stripes_and_tiles(case):
    (items, rows, columns), band, backend = case
    random = np.random.default_rng(rows)
    cost = random.integers(1, 99, (items, rows, columns)).astype(np.float32)
    lengths = [random.integers(size * 3 // 4 + 1, size + 1, items) for size in (rows, columns)]
    for item, (m, n) in enumerate(zip(*lengths)):
        cost[item, m:] = cost[item, :, n:] = nan

    def moves(cost):
        return warps(cost) | {(2, 1): np.float32(77)}

    def total(cost):
        options = {"lengths": lengths, "band": band, "return_path": True}
        values, paths = lattice(moves(cost), semiring="min_plus", **options)
        return values.sum(), (values, paths)

    with contract.backend(backend):
        marks, (values, paths) = jax.device_get(jax.grad(total, has_aux=True)(cost))
    for item, shape in enumerate(zip(*lengths)):
        assert values[item] == walks.by_loop("min_plus", moves(cost[item]), shape, band)
        cells = paths[item][paths[item, :, 0] >= 0]
        assert cells[0].tolist() == [0, 0] and (cells[-1] + 1).tolist() == list(shape)
        is_jump = np.diff(cells[:, 0]) == 2
        expected = np.zeros((rows, columns))
        expected[tuple(cells[1:][~is_jump].T)] = 1
        assert (marks[item] == expected).all()
        assert cost[item][expected > 0].sum() + 77 * is_jump.sum() == values[item]


@slow
@pytest.mark.cpu_only
def test_threads_that_share_the_stripes_of_several_grids_give_the_same_bits(monkeypatch):
    cost = np.random.default_rng(0).random((3, 610, 1500), np.float32)
    options = {"lengths": ([610, 300, 0], [1400, 1500, 9]), "band": 150}

    def results(cost):
        soft = jax.value_and_grad(lambda x: lattice(warps(x), semiring="log", **options)[:2].sum())
        return soft(cost), lattice(warps(cost), semiring="min_plus", return_path=True, **options)

    launches, found, call_of = [], [], entry.call_of
    monkeypatch.setattr(entry, "call_of", lambda *xs: launches.append(xs[0].tasks) or call_of(*xs))
    monkeypatch.setattr(entry, "_plan", entry._plan.__wrapped__)  # Its cache knows no threads.
    for threads in 1, 8:
        monkeypatch.setattr(entry, "THREADS", threads)
        launches.clear()
        found.append(jax.jit(lambda x: results(x)).lower(cost).compile())
        assert (min(launches) > len(cost)) == (threads > 1)
    expected = jax.tree.leaves(found[0](cost))
    for _ in range(10):
        assert all(map(np.array_equal, jax.tree.leaves(found[1](cost)), expected))


def posteriors(every, weights):
    """The expected number of uses of each entry of each of these weights, in log."""
    terms = np.array([walks.product("log", factors) for _, factors in every])
    results = [np.zeros(np.shape(x)) for x in weights]
    for share, (_, factors) in zip(np.exp(terms - np.logaddexp.reduce(terms)), every):
        for weight, i, j in factors:
            result = next(r for r, x in zip(results, weights) if x is weight)
            result[walks.position(weight, i, j)] += share
    return results


def test_the_gradient_in_log_is_the_posterior_of_every_weight(lowering):
    random = np.random.default_rng(0)
    shapes = (4, 4), (), (4, 1), (4,), (4, 4), ()
    weights = [np.asarray(random.normal(size=shape), np.float32) for shape in shapes]
    weights[0][1, 2] = weights[0][3, 3] = weights[4][0] = -inf
    weights[0][0, 3] = nan  # No diagonal step enters the first row.

    def arguments(match, gap, down, right, start, final):
        moves = {(1, 1): match, (1, 1, 1, 0): match, (1, 0, 0, 1): down, (1, 0, 1, 1): gap}
        return {"moves": moves | {(0, 1): right}, "start": start, "final": final, "band": 2}

    found = jax.grad(lambda xs: lattice(semiring="log", **arguments(*xs)))(weights)
    every = list(walks.all_walks(shape=(4, 4), **arguments(*weights)))
    for x, expected in zip(found, posteriors(every, weights)):
        np.testing.assert_allclose(x, expected, atol=1e-5)


@pytest.mark.parametrize(
    "shape", quick_first([(1, 70, 400), (17, 11, 90), (3, 50, 50)], 1), ids=str
)
def test_soft_alignments_of_larger_grids(shape):
    scores = np.random.default_rng(0).normal(-1, 1, shape).astype(np.float32)
    found = jax.grad(lambda x: lattice(warps(x), semiring="log").sum())(scores)
    before, after = np.full((2, shape[0], shape[1] + 1, shape[2] + 1), -inf)
    entered = np.float64(scores)
    entered[:, 0, 0] = 0
    for sums, x in (before, entered), (after, entered[:, ::-1, ::-1]):
        sums[:, 0, 0] = 0
        for i, j in np.ndindex(shape[1:]):
            sources = np.logaddexp(
                np.logaddexp(sums[:, i, j], sums[:, i, j + 1]), sums[:, i + 1, j]
            )
            sums[:, i + 1, j + 1] = sources + x[:, i, j]
    expected = np.exp(before[:, 1:, 1:] + after[:, :0:-1, :0:-1] - entered - before[:, -1:, -1:])
    expected[:, 0, 0] = 0
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("name", quick_first(["log", "plus_times", "max_times", "max_min"], 1))
def test_second_derivatives(name, lowering):
    x = np.random.default_rng(1).uniform(0.5, 1.5, 13).astype(np.float32)

    def moves(x):
        return {(1, 1): (grid := x[1:].reshape(3, 4)), (1, 0): grid, (0, 1): x[0]}

    found = jax.jit(jax.hessian(lambda x: lattice(moves(x), semiring=name) ** 2))(x)
    steps = 1e-4 * np.eye(len(x))

    def difference(a, b):
        corners = (x + a + b, x + a - b, x - a + b, x - a - b)
        squares = [walks.by_loop(name, moves(y), (3, 4)) ** 2 for y in corners]
        return np.dot(squares, [1, -1, -1, 1]) / 4e-8

    expected = [[difference(a, b) for a in steps] for b in steps]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_a_second_derivative_in_another_weight_than_the_first(outer):
    scores, gap = np.random.default_rng(2).normal(size=(3, 4)).astype(np.float32), 0.25

    def moves(scores, gap):
        return {(1, 1): scores, (1, 0): gap, (0, 1): gap}

    def shares(gap):
        weights = [scores, np.float64(gap)]
        return posteriors(list(walks.all_walks(moves(*weights), (3, 4))), weights)[0]

    found = outer(jax.grad(lambda *xs: lattice(moves(*xs), semiring="log")), 1)(scores, gap)
    np.testing.assert_allclose(found, (shares(gap + 1e-5) - shares(gap - 1e-5)) / 2e-5, atol=1e-6)


@slow
def test_third_derivatives_in_reverse_mode_beside_masks():
    scores = np.random.default_rng(2).normal(size=(3, 4)).astype(np.float32)
    scores[1, 1] = scores[0, 2] = -inf
    f = lambda gap: lattice({(1, 1): scores, (1, 0): gap, (0, 1): scores}, semiring="log")  # noqa: E731
    moves = {(1, 1): scores, (1, 0): (gap := np.float32(0.3)), (0, 1): scores}
    every = list(walks.all_walks(moves, (3, 4)))
    shares = np.exp(
        [walks.product("log", factors) - walks.total("log", every) for _, factors in every]
    )
    gaps = np.array([sum(weight is gap for weight, *_ in factors) for _, factors in every])
    cumulant = shares @ (gaps - shares @ gaps) ** 3
    assert np.isclose(jax.grad(jax.grad(jax.grad(f)))(gap), cumulant, atol=1e-5)


@pytest.mark.parametrize("name", quick_first(["log", "max_plus"], 1))
def test_a_value_of_zero_or_nan_has_no_gradient(name):
    scores = np.zeros((4, 3, 3), np.float32)
    scores[0, 1], scores[1, 0, 2], scores[3, 2:] = -inf, nan, nan
    lengths = [3, 3, 0, 2], 3
    values, pullback = jax.vjp(lambda x: lattice(warps(x), semiring=name, lengths=lengths), scores)
    np.testing.assert_allclose(values, [-inf, nan, -inf, np.log(5) * (name == "log")], rtol=1e-6)
    (gradient,) = pullback(np.ones(4, np.float32))
    assert not gradient[:3].any() and np.isclose(gradient[3, 1, 2], 1)


def test_counting_counts_the_best_alignments():
    cost = np.random.default_rng(3).integers(2, size=(5, 4))
    terms = [walks.product("min_plus", x) for _, x in walks.all_walks(warps(cost), (5, 4))]
    found = lattice(warps(cost), semiring=semiring.counting("min_plus"))
    assert found == (min(terms), terms.count(min(terms))) and found[1] > 1


@slow
def test_top_k_and_expectation():
    x, y = np.random.default_rng(4).normal(size=(2, 3, 4)).astype(np.float32)
    x[1, 1] = x[0, 2] = -inf
    every = list(walks.all_walks(warps(x), (3, 4), final=(end := np.float32(0))))
    terms = np.array([walks.product("log", factors) for _, factors in every])
    found = lattice(warps(x), semiring=semiring.top_k("max_plus", 3), final=end)
    np.testing.assert_allclose(found, np.sort(terms)[:-4:-1], rtol=1e-5)

    def mean(y):
        return lattice(warps((x, y)), semiring=semiring.EXPECTATION, final=end)[1]

    value, gradient = jax.value_and_grad(mean)(y)
    expected = posteriors(every, [x, end])[0]
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
    assert np.isclose(value, (expected * y).sum(), atol=1e-5)


def test_a_mul_that_does_not_commute_keeps_the_order_of_the_walk():
    def mul(a, b):
        return a[0] * b[0], a[0] * b[1] + a[1] * b[2], a[2] * b[2]

    add = functools.partial(jax.tree.map, jnp.add)
    triangles = Semiring("triangles", add=add, mul=mul, zero=(0, 0, 0), one=(1, 0, 1))
    parts = tuple(np.random.default_rng(5).integers(3, size=(3, 3, 4)))
    matrices = np.moveaxis(np.array([parts[:2], [0 * parts[0], parts[2]]]), (0, 1), (2, 3))
    products = (
        functools.reduce(np.matmul, [matrices[i, j] for _, i, j in factors])
        for _, factors in walks.all_walks(warps(0), (3, 4), start=0, final=0)
    )
    found = lattice(warps(parts), semiring=triangles, start=parts, final=parts)
    assert list(found) == sum(products).ravel()[[0, 1, 3]].tolist()


@slow
def test_each_part_of_a_product_of_semirings_acts_as_it_does_alone(kernels_or_plain):
    names = "max_plus", "log", "min_plus"
    product = Semiring(
        "product",
        add=lambda a, b: (
            jnp.maximum(a[0], b[0]),
            jnp.logaddexp(a[1], b[1]),
            jnp.minimum(a[2], b[2]),
        ),
        mul=lambda a, b: jax.tree.map(jnp.add, a, b),
        zero=(-inf, -inf, inf),
        one=(0.0, 0.0, 0.0),
    )
    parts = np.zeros((3, 3, 3, 4), np.float32)  # All walks tie, but for these entries.
    parts[0, 0, 1], parts[0, 0, 2, 1] = -inf, inf
    parts[1, 1, :, 1], parts[1, 2, :2, 1] = -inf, -inf

    def total(parts):
        values = jnp.stack(lattice(warps(tuple(parts)), semiring=product))
        return values.sum(), values

    gradients, values = jax.grad(total, has_aux=True)(parts)
    for name, weights, found, marks in zip(names, parts, values, gradients):
        for x, value, own in zip(weights, found, marks):
            every = list(walks.all_walks(warps(x), x.shape))
            np.testing.assert_allclose(value, walks.total(name, every), rtol=1e-6)
            if not np.isfinite(value):
                assert not own.any()
            elif name == "log":
                np.testing.assert_allclose(own, posteriors(every, [x])[0], atol=1e-6)
            else:
                marked = [(0, 0, 0), *((i, j, 0) for i, j in np.argwhere(own == 1))]
                assert marked in [cells for cells, _ in every] and own.sum() == len(marked) - 1


@slow
@pytest.mark.parametrize("odd", [inf, nan])
def test_a_weight_that_no_walk_takes_changes_nothing_in_complex_or_dual_numbers(odd):
    dual = Semiring(
        "dual",
        add=lambda a, b: (a[0] + b[0], a[1] + b[1]),
        mul=lambda a, b: (a[0] * b[0], a[0] * b[1] + a[1] * b[0]),
        zero=(0, 0),
        one=(1, 0),
    )
    x, y = np.float32([[odd, odd], [2, 3]]), np.ones((2, 2), np.float32)
    assert lattice({(1, 0): x + 1j, (0, 1): y}, semiring="plus_times") == 5 + 2j
    assert lattice({(1, 0): (x, y), (0, 1): (y, 0 * y)}, semiring=dual) == (5, 2)
    assert not np.isfinite(lattice({(1, 0): x[::-1] + 1j, (0, 1): y}, semiring="plus_times"))


@slow
def test_steps_of_any_length():
    x = np.random.default_rng(0).random((3, 2500), np.float32)
    moves = {(0, 1): x, (1, 0): x.T[:3, :1], (1, 1200): -x, (10**12, 1): x}
    value, path = lattice(moves, semiring="min_plus", return_path=True)
    assert np.isclose(value, walks.by_loop("min_plus", moves, x.shape), rtol=1e-5)
    assert (np.diff(path, axis=0) == (1, 1200)).all(1).sum() == 2
    assert lattice({(5, 0): x}, semiring="min_plus", start=x, final=0) == x.min()


@slow
def test_tuples_of_bands():
    parts = np.ones((1, 3), np.float32), np.full((1, 3), 2)
    for weight in banded(parts, [0]), tuple(banded(x, [0]) for x in parts):
        assert lattice({(1, 1): weight}, semiring=semiring.counting("min_plus")) == (2, 4)


@pytest.mark.parametrize("ring", quick_first(["tempered", "own"], 0))
def test_soft_dtw_has_gradients_in_the_cost_and_the_temperature(ring):
    cost = np.random.default_rng(6).random((3, 4), np.float32)

    def ours(cost, t):
        add = lambda a, b: -t * jnp.logaddexp(-a / t, -b / t)  # noqa: E731
        own = Semiring("soft", add=add, mul=jnp.add, zero=inf, one=0)
        return lattice(
            warps(cost), semiring=own if ring == "own" else semiring.tempered("min_plus", t)
        )

    def loop(cost, t):
        return -t * walks.by_loop("log", warps(-cost / t), (3, 4), xp=jnp)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(cost, 0.3) for f in (ours, loop))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)
    if ring == "tempered":
        assert np.isclose(ours(cost, 0.0), walks.by_loop("min_plus", warps(cost), (3, 4)))


def test_only_the_total_of_integers_saturates():
    top = np.iinfo(np.int32).max
    steps = np.int32([[[0, top - 1, top - 1, 2 - top, 5 - top]], [[0, top - 1, 1, 1, 0]]])
    values, paths = lattice({(0, 1): steps}, semiring="min_plus", return_path=True)
    assert values.tolist() == [5, top] and (paths[..., 1] == np.arange(5)).all()


@slow
def test_narrow_integers_widen_and_products_do_not_underflow_on_the_way():
    assert lattice({(0, 1): np.full((1, 2001), 20, np.int16)}, semiring="min_plus") == 40000
    assert lattice({(0, 1): np.full((1, 2001), 200, np.uint8)}, semiring="min_plus") == 400000
    factors = np.float32([[1] + [2.0**-100] * 3 + [2.0**100] * 3])
    for name in "plus_times", "max_times":
        value, gradient = jax.value_and_grad(lambda x, n=name: lattice({(0, 1): x}, semiring=n))(
            factors
        )
        assert value == 1 and (gradient[0, 1:] == 1 / factors[0, 1:]).all()


@slow
def test_64_bits(x64):
    cost = np.random.default_rng(7).integers(1 << 50, size=(9, 40))
    assert lattice(warps(cost), semiring="min_plus") == walks.by_loop(
        "min_plus", warps(cost), (9, 40)
    )
    moves = warps(cost / 2**50)
    assert np.isclose(
        lattice(moves, semiring="log"), walks.by_loop("log", moves, (9, 40)), 1e-13, 0
    )


@pytest.mark.parametrize("case", quick_first(["alone", "beside dense", "free ends"], 1))
def test_banded_weights_leave_out_the_walks_through_absent_entries(case, lowering):
    diagonals = np.random.default_rng(8).normal(size=(3, 6)).astype(np.float32)
    diagonals[0, :2] = nan  # These lie outside the matrix.
    offsets, lengths = (2, 0, 1), ([6, 3, 5, 2], [6, 5, 4, 6])
    dense = np.ma.masked_all((6, 6))
    for row, offset in zip(diagonals, offsets):
        dense[np.arange(6 - offset), np.arange(offset, 6)] = row[offset:]

    def arguments(x):
        moves = warps(x) | ({(1, 0): np.float32(-1)} if case == "beside dense" else {})
        return {"moves": moves} | ({"start": x, "final": x} if case == "free ends" else {})

    def ours(x):
        return lattice(semiring="log", lengths=lengths, **arguments(banded(x, offsets)))

    values, pullback = jax.vjp(ours, diagonals)
    every = [list(walks.all_walks(shape=x, **arguments(dense))) for x in zip(*lengths)]
    np.testing.assert_allclose(values, [walks.total("log", x) for x in every], rtol=1e-5)
    gradient = banded(pullback(np.float32([1, 0, 0, 0]))[0], offsets).todense(0)
    weights = [
        dense,
        *{id(x): x for _, own in every[0] for x, *_ in own if x is not dense}.values(),
    ]
    np.testing.assert_allclose(gradient, posteriors(every[0], weights)[0], atol=1e-5)


@slow
def test_nan_does_not_spread_through_an_absent_entry():
    stored = np.float32([[0, 0, 0], [0, nan, 0]])
    moves = {(1, 1): banded(stored[:1], [0]), (0, 1): banded(stored[1:], [1])}
    assert lattice(moves | {(1, 0): banded(stored[:1], [1])}, semiring="log") == 0
    assert np.isnan(lattice(moves | {(1, 0): banded(stored[:1], [0])}, semiring="log"))


@slow
def test_memory_follows_the_band_and_a_value_takes_a_few_rows():
    size = 300_000  # A grid of this side would take 360 GB.
    diagonals = np.ones((5, size), np.float32)
    f = lambda x: lattice(warps(banded(x, range(-2, 3))), semiring="min_plus")  # noqa: E731
    assert jax.grad(f)(diagonals).sum(1).tolist() == [0, 0, size - 1, 0, 0]
    moves = {(1, 0): diagonals[0, :, None], (0, 1): diagonals[1], (1, 1): 1}
    value, path = lattice(moves, semiring="min_plus", band=3, return_path=True)
    assert value == size - 1 and (path[:size] == np.arange(size)[:, None]).all()
    with pytest.raises(contract.PlanError, match="needs"):
        lattice(moves | {(1, 0): np.ones((10 * size, 1))}, semiring="min_plus", return_path=True)
    with contract.backend("plain"):
        value = jax.jit(lambda x, y: lattice({(1, 0): x, (0, 1): y}, semiring="log"))
        compiled = value.lower(np.ones((9000, 1)), np.ones(9000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 9000 * 400


def test_vmap_of_grad_with_traced_lengths():
    cost = np.random.default_rng(9).integers(1, 9, (2, 3, 5, 6)).astype(np.float32)

    def f(cost, rows):
        return lattice(warps(cost), semiring="min_plus", lengths=(rows, 4), band=1).sum()

    values, marks = jax.jit(jax.vmap(jax.value_and_grad(f)))(cost, np.uint32([2, 2**32 - 1]))
    for x, rows, value, own in zip(cost, (2, 5), values, marks):
        assert value == sum(walks.by_loop("min_plus", warps(y), (rows, 4), 1) for y in x)
        assert value == (own * x).sum()


@slow
@pytest.mark.cpu_only
def test_export_and_shard_map():
    cost = np.random.default_rng(10).random((4, 5, 6), np.float32)
    f = jax.jit(jax.grad(lambda x: lattice(warps(x), semiring="log").sum()))
    exported = jax.export.export(f)(cost)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(cost), f(cost), atol=1e-6)
    mesh = jax.make_mesh((2,), ("x",))
    cut = jax.device_put(cost, jax.NamedSharding(mesh, P("x")))
    mapped = jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    np.testing.assert_allclose(mapped(cut), f(cost), atol=1e-6)
    values = (lattice(warps(x), semiring="min_plus") for x in (cut, cost))
    np.testing.assert_array_equal(*values)


def test_empty_grids_and_one_cell():
    value, path = lattice(warps(np.zeros((2, 0, 3))), semiring="max_plus", return_path=True)
    assert value.tolist() == [-inf] * 2 and path.shape == (2, 2, 2) and (path == -1).all()
    assert lattice(warps(np.zeros((0, 2, 3))), semiring="log").shape == (0,)
    value, path = lattice(warps([[nan]]), semiring="max_plus", return_path=True)
    assert value == 0 and path.tolist() == [[0, 0]]


GRID = np.zeros((3, 4))


@pytest.mark.parametrize(
    ("moves", "options", "error", "message"),
    [
        ({(0, 0): GRID}, {}, ValueError, r"step \(0, 0\), which stays"),
        ({(1, -1): GRID}, {}, ValueError, r"negative step \(1, -1\)"),
        ({(1, 0): 1, (0, 1): [1, 2]}, {}, ValueError, "give no grid"),
        ({(1, 0): GRID, (0, 1): GRID.T}, {}, ValueError, r"moves\[\(0, 1\)\] has shape \(4, 3\)"),
        ({}, {}, ValueError, "moves is empty"),
        ([GRID], {}, TypeError, "moves is a list"),
        ({(1, 0, 1): GRID}, {}, ValueError, "a key is"),
        ({(1, 0.5): GRID}, {}, TypeError, "integer"),
        ({(1, 0, 0, -1): GRID}, {}, ValueError, "state -1"),
        ({(1, 0): GRID, (0, 1): None}, {}, TypeError, r"moves\[\(0, 1\)\] has dtype object"),
        (warps(GRID), {"final": {1: 0}}, ValueError, "final names state 1"),
        (warps(GRID), {"band": -1}, ValueError, "band is -1"),
        (warps(GRID), {"band": 0.5}, TypeError, "band must be"),
        (warps(GRID), {"lengths": 3}, TypeError, "pair"),
        (warps(GRID), {"lengths": (4, 4)}, ValueError, r"lengths\[0\] holds 4"),
        (warps(GRID), {"lengths": ([1, 2], [1, 2, 3])}, ValueError, "do not broadcast"),
        (warps(GRID), {"return_path": True}, ValueError, "no path"),
        ({(1, 0): banded([[1]], [0]), (0, 1): GRID}, {}, ValueError, "as large as the grid"),
        ({(1, 0): banded(([[1]], [[2]]), [0])}, {}, TypeError, r"moves\[\(1, 0\)\] stores a tuple"),
        ({(1, 0): scipy.sparse.eye(3)}, {}, TypeError, "dense or banded"),
    ],
)
def test_errors(moves, options, error, message):
    with pytest.raises(error, match=rf"^lattice\(moves\): .*{message}"):
        lattice(moves, semiring="log", **options)
