"""`tile=` and `max_bytes=`: the same answers as whole, within the memory that was promised."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import contract
from contract import PlanError
from contract.execution.tiles.choice import choose
from semiring import Semiring

pytestmark = pytest.mark.also_default_backend

SIZES = dict(zip("ijklb", (5, 7, 4, 3, 2)))
EQUATION = "ij,jk,kl,j->il"
TILES = [{"i": 2}, {"j": 3}, {"l": 1, "j": 4, "k": 2}]
HYPOT = Semiring("hypot", add=lambda a, b: jnp.sqrt(a * a + b * b), mul=jnp.multiply, zero=0, one=1)
# Each semiring's mul, and its sum along an axis.
NUMPY = {
    "plus_times": (np.multiply, np.sum),
    "max_plus": (np.add, np.max),
    "log": (np.add, np.logaddexp.reduce),
    HYPOT: (np.multiply, lambda x, axis: np.sqrt(np.sum(x * x, axis))),
}


def operands_for(equation, seed=0):
    random = np.random.default_rng(seed)
    shapes = [[SIZES[label] for label in term] for term in equation.split("->")[0].split(",")]
    return [random.uniform(0.5, 1.5, shape).astype(np.float32) for shape in shapes]


def terms_of(operands, ring):
    """Every term of EQUATION, with axes i, j, k, l."""
    a, b, c, d = (np.asarray(x, np.float64) for x in operands)
    mul = NUMPY[ring][0]
    return mul(mul(a[:, :, None, None], b[:, :, None]), mul(c, d[:, None, None]))


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def lattice(rows, columns, seed=0):
    """A spin glass on a grid, as einsum's arguments."""
    random, arguments = np.random.default_rng(seed), []
    for row, column in itertools.product(range(rows), range(columns)):
        site = row * columns + column
        for other in [site + 1] * (column + 1 < columns) + [site + columns] * (row + 1 < rows):
            arguments += [random.standard_normal((2, 2)).astype(np.float32), [site, other]]
    return [*arguments, []]


def clique(count, seed=0):
    random = np.random.default_rng(seed)
    pairs = itertools.combinations(range(count), 2)
    tables = [(random.standard_normal((2, 2)).astype(np.float32), list(pair)) for pair in pairs]
    return [*itertools.chain(*tables), []]


def with_operands(arguments, operands):
    return [*itertools.chain(*zip(operands, arguments[1::2])), arguments[-1]]


@pytest.mark.parametrize("ring", NUMPY, ids=lambda ring: getattr(ring, "name", ring))
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_value_and_nan(ring, tile):
    operands = operands_for(EQUATION)
    operands[0][3, 6] = np.nan
    with np.errstate(invalid="ignore"):
        expected = NUMPY[ring][1](terms_of(operands, ring), axis=(1, 2))
    result = contract.einsum(EQUATION, *operands, semiring=ring, tile=tile)
    assert np.isnan(expected).sum() == 3
    np.testing.assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize("ring", NUMPY, ids=lambda ring: getattr(ring, "name", ring))
@pytest.mark.slow
def test_gradient_is_that_of_the_whole(ring):
    def gradient(**options):
        def total(operands):
            return contract.einsum("ij,jk->ik", *operands, semiring=ring, **options).sum()

        return jax.grad(total)(operands_for("ij,jk"))

    for tiled, whole in zip(gradient(tile={"k": 2, "j": 4}), gradient()):
        np.testing.assert_allclose(tiled, whole, rtol=1e-4)


def test_special_values_cross_blocks(lowering):
    def dot(a, b, ring):
        return contract.einsum("i,i->", a, b, semiring=ring, tile={"i": 1})

    top = np.iinfo(np.int32).max
    assert dot([-np.inf, 1], [np.inf, 2], "max_plus") == 3
    assert dot([top, 4], [1, 5], "min_plus") == 9
    assert dot([-np.inf, -np.inf], [1, 2], "log") == -np.inf
    assert np.isnan(dot([-1.0, 1.0], [1.0, 1.0], "max_times"))
    slopes = jax.grad(lambda a: dot(a, np.zeros(3), "log"))(np.array([-np.inf, -np.inf, 3]))
    np.testing.assert_array_equal(slopes, [0, 0, 1])


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_decode(tile):
    operands = operands_for(EQUATION)
    operands[0][1], operands[0][2, 0] = -np.inf, np.nan
    value, winner = contract.decode(EQUATION, *operands, semiring="max_plus", tile=tile)
    terms = terms_of(operands, "max_plus")
    j, k = np.divmod(terms.transpose(0, 3, 1, 2).reshape(5, 3, -1).argmax(-1), 4)
    j[1:3] = k[1:3] = -1
    np.testing.assert_allclose(value, terms.max((1, 2)), rtol=1e-6)
    np.testing.assert_array_equal([winner["j"], winner["k"]], [j, k])


def test_decode_and_gradient_break_ties_alike():
    operands = list(np.random.default_rng(1).integers(0, 2, (2, 60, 60)).astype(np.float32))
    options = {"semiring": "max_plus", "max_bytes": 80_000}
    _, winner = contract.decode("ij,jk->", *operands, **options)
    a, b = jax.grad(lambda xs: contract.einsum("ij,jk->", *xs, **options))(operands)
    i, j, k = (int(winner[label]) for label in "ijk")
    assert (a[i, j], b[j, k], a.sum(), b.sum()) == (1, 1, 1, 1)


@pytest.mark.parametrize(
    ("ring", "tile"), [*zip(("log", "max_plus", "plus_times"), TILES)], ids=str
)
def test_marginals(ring, tile):
    operands = operands_for(EQUATION)
    found = contract.marginals(EQUATION, *operands, semiring=ring, tile=tile)
    for marginal, others in zip(found, [(2, 3), (0, 3), (0, 1), (0, 2, 3)], strict=True):
        expected = NUMPY[ring][1](terms_of(operands, ring), axis=others)
        np.testing.assert_allclose(marginal, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ring", "tile"), [("plus_times", None), ("log", {"l": 1, "j": 3})], ids=str
)
def test_sample_frequencies(ring, tile):
    operands, draws = operands_for(EQUATION), 5000
    operands[3][2] = -np.inf if ring == "log" else 0
    weights = terms_of(operands, ring)
    weights = np.exp(weights) if ring == "log" else weights
    expected = draws * weights / weights.sum((1, 2), keepdims=True)
    drawn = contract.sample(
        jax.random.key(0), EQUATION, *operands, semiring=ring, shape=draws, tile=tile
    )
    seen = np.zeros(weights.shape)
    np.add.at(seen, (np.arange(5)[:, None], drawn["j"], drawn["k"], np.arange(3)), 1)
    assert seen[:, 2].sum() == 0
    possible = expected > 0
    chi_square = ((seen - expected)[possible] ** 2 / expected[possible]).sum()
    freedom = possible.sum() - 15
    assert abs(chi_square - freedom) < 4 * math.sqrt(2 * freedom)


def test_tiles_under_vmap_and_on_tuples():
    pairs = Semiring(
        "dual",
        add=lambda a, b: (a[0] + b[0], a[1] + b[1]),
        mul=lambda a, b: (a[0] * b[0], a[0] * b[1] + a[1] * b[0]),
        zero=(0, 0),
        one=(1, 0),
    )
    a, da, b, db = operands_for("bij,bij,jk,jk")

    def product(a, da):
        return contract.einsum("ij,jk->ik", (a, da), (b, db), semiring=pairs, tile={"j": 2, "k": 2})

    np.testing.assert_allclose(jax.vmap(product)(a, da), [a @ b, a @ db + da @ b], rtol=1e-5)


def test_the_plan_shows_its_tile():
    tile = {"i": 2, "k": 100, "j": np.int64(4)}
    plan = contract.plan(EQUATION, *operands_for(EQUATION), semiring="log", tile=tile)
    assert plan.tile == {"i": 2, "j": 4}
    assert "tile={'i': 2, 'j': 4}: 6 blocks" in str(plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": {"z": 2}}, "'z', which is in no operand"),
        ({"tile": {"i": 0}}, "at least 1"),
        ({"tile": {"i": 1.5}}, "must be an integer"),
        ({"tile": 4}, "must map labels"),
        ({"max_bytes": -1}, "at least 0"),
        ({"max_bytes": float("nan")}, "at least 0"),
        ({"max_bytes": "1GB"}, "number of bytes"),
        ({"max_bytes": 10}, r"needs .*B of temporaries.*max_bytes is 10 B"),
    ],
)
def test_bad_options(options, message):
    for function in (contract.plan, contract.einsum, contract.decode, contract.marginals):
        with pytest.raises(PlanError, match=f'einsum "{EQUATION}".*{message}'):
            function(EQUATION, *operands_for(EQUATION), semiring="max_plus", **options)


JOBS = {
    "value": contract.einsum,
    "decode": contract.decode,
    "marginals": contract.marginals,
    "sample": lambda *xs, **options: contract.sample(jax.random.key(0), *xs, shape=3, **options),
}
TRIANGLE = [(96, 80), [0, 1], (80, 101), [1, 2], (101, 96), [2, 0], (96, 64), [0, 3]]
TRIANGLE += [(80, 64), [1, 3], (101, 64), [2, 3], []]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "ring"),
    [
        *(("value", ring) for ring in ("max_plus", "log", "plus_times")),
        *(("gradient", ring) for ring in ("max_plus", "log", "plus_times")),
        ("decode", "max_plus"),
        ("marginals", "log"),
        ("sample", "log"),
        ("plain value", "max_plus"),
        ("plain value", "log"),
    ],
)
def test_compiled_temporaries_stay_below_max_bytes(job, ring):
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in TRIANGLE[:-1:2]]

    def needs(max_bytes):
        def run(operands):
            arguments = with_operands(TRIANGLE, operands)
            return JOBS.get(job, contract.einsum)(*arguments, semiring=ring, max_bytes=max_bytes)

        return temporaries(jax.grad(run) if job == "gradient" else run, shapes)

    # Any order has an intermediate with three labels.
    limit = 80 * 96 * 64 * 4 // 2
    with contract.backend("plain" if job == "plain value" else "kernels"):
        assert needs(limit) <= limit


@pytest.mark.slow
def test_the_gradient_of_a_generic_add_stays_below_max_bytes():
    def total(a, b):
        return contract.einsum("ij,jk->ik", a, b, semiring=HYPOT, max_bytes=1e6).sum()

    square = jax.ShapeDtypeStruct((128, 128), np.float32)
    assert temporaries(jax.grad(total, (0, 1)), square, square) <= 1e6


@pytest.mark.parametrize("ring", ["boolean", "max_times"])
def test_operands_that_need_no_conversion_do_not_count(ring):
    a = jax.ShapeDtypeStruct((512, 512), bool if ring == "boolean" else np.float32)
    plan = contract.plan("ij,jk,kl->il", a, a, a, semiring=ring, max_bytes=100_000)
    assert temporaries(plan, a, a, a) <= 100_000


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [clique(18)], ids=["clique"])
def test_a_network_in_a_sixteenth_of_its_peak(arguments):
    whole = contract.plan(*arguments, semiring="max_plus")
    limit = whole.peak_bytes // 16
    plan = contract.plan(*arguments, semiring="max_plus", max_bytes=limit)
    operands = arguments[:-1:2]
    assert plan.tile
    assert temporaries(plan, *operands) <= plan.peak_bytes <= limit
    assert plan(*operands) == whole(*operands)


@pytest.mark.slow
def test_inference_on_packed_operands_in_tiles():
    arguments = lattice(3, 4)
    for job, ring in (("decode", "max_plus"), ("marginals", "log")):
        whole, tiled = (JOBS[job](*arguments, semiring=ring, tile=t) for t in (None, {1: 1, 6: 1}))
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), tiled, whole)


@pytest.mark.slow
def test_too_much_work_is_refused_but_can_be_planned():
    arguments = clique(60)
    for job in JOBS.values():
        ring = "max_plus" if job is contract.decode else "log"
        with pytest.raises(PlanError, match=r"operations.*the limit is 100 T"):
            job(*arguments, semiring=ring)
    plan = contract.plan(*arguments, semiring="log")
    assert plan.operations > 2**59
    assert "einsum refuses this" in str(plan)


def test_a_refused_plan_runs_when_it_is_called(monkeypatch):
    monkeypatch.setattr("contract.execution.tiles.tiling.MAX_OPERATIONS", 10)
    a = np.ones((3, 13), np.float32)
    with pytest.raises(PlanError, match="make a `plan` and call that"):
        contract.einsum("xy,zy->xz", a, a)
    np.testing.assert_array_equal(contract.plan("xy,zy->xz", a, a)(a, a), a @ a.T)


def test_a_result_larger_than_the_device_is_refused():
    a = np.zeros(40_000, np.float32)
    with pytest.raises(PlanError, match="the result takes 256 TB"):
        contract.einsum("i,j,k->ijk", a, a, a, semiring="max_plus")


def test_tiles_on_empty_broadcast_and_repeated_labels():
    def run(equation, *shapes):
        return contract.einsum(equation, *map(np.ones, shapes), semiring="log", tile={"j": 2})

    np.testing.assert_array_equal(run("ij,j->i", (2, 0), (0,)), [-np.inf] * 2)
    np.testing.assert_allclose(run("ij,j->i", (2, 1), (5,)), [2 + math.log(5)] * 2, rtol=1e-6)
    np.testing.assert_allclose(run("jj->", (5, 5)), 1 + math.log(5), rtol=1e-6)


@pytest.mark.slow
def test_derivatives_in_smaller_tiles_reach_closed_over_values_and_second_order():
    a, b = np.random.default_rng(0).standard_normal((2, 24, 24)).astype(np.float32)

    def ours(t):
        ring = Semiring("tempered", add=jnp.add, mul=lambda x, y: t * x * y, zero=0, one=1)
        return (contract.einsum("ij,jk->ik", a, t * b, semiring=ring, max_bytes=30_000) ** 2).sum()

    # The sum is t ** 4 times a constant.
    curvature = jax.jit(jax.grad(jax.grad(ours)))(1.0)
    np.testing.assert_allclose(curvature, 12 * ((a @ b) ** 2).sum(), rtol=1e-4)


@pytest.mark.slow
def test_a_large_network_is_tiled_to_stay_in_cache():
    arguments = clique(25)
    plan = contract.plan(*arguments, semiring="max_plus")
    _, winner = contract.decode(*arguments, semiring="max_plus")
    pairs = zip(arguments[:-1:2], arguments[1::2])
    score = sum(table[int(winner[i]), int(winner[j])] for table, (i, j) in pairs)
    assert plan.tile
    assert plan.peak_bytes <= 8 << 20
    np.testing.assert_allclose(plan(*arguments[:-1:2]), score, rtol=1e-5)


def test_a_group_with_no_temporaries_and_no_room_left_is_not_cut():
    own = contract.plan("ij,jk->ik", *operands_for("ij,jk"), semiring="max_plus").schedule
    assert choose(own.contraction, lambda *_: 0, -1, {}) == ({}, 0)
