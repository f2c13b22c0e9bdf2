import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import Mesh, PartitionSpec
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import contract
from contract import PlanError, map_reduce, plan_map_reduce
from contract.execution.tiles import limits, loops

pytestmark = pytest.mark.also_default_backend

INF = np.inf
L1 = {"map": lambda x, y: abs(x - y), "reduce": jnp.add, "identity": 0}
# name: reduce, identity, and the reference along the last axis, for NumPy and for JAX
REDUCTIONS = {
    "sum": (jnp.add, 0, np.sum, jnp.sum),
    "max": (jnp.maximum, -INF, np.max, jnp.max),
    "min": (jnp.minimum, INF, np.min, jnp.min),
    "log": (jnp.logaddexp, -INF, logsumexp, jax.nn.logsumexp),
    "hypot": (jnp.hypot, 0, np.linalg.norm, jnp.linalg.norm),
}


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype("float32") for shape in shapes]


def wavy(x, y):
    """It neither commutes nor distributes, and is far from any identity at (0, 0)."""
    return (x - 2 * y) ** 2 / 8 - x + 3


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("id,jd->ij", [(37, 45), (29, 45)]),
        ("ij,kl->i", [(3, 4), (2, 5)]),  # einsum would sum each operand first
        ("iij,bj->bji", [(3, 3, 1), (2, 19)]),  # nothing is summed
    ],
)
def test_equals_brute_force(lowering, name, equation, shapes):
    reduce, identity, expected, _ = REDUCTIONS[name]
    a, b = normal(*shapes)
    terms = wavy(*reference.entries(equation, [a.astype(float), b.astype(float)]))
    result = map_reduce(equation, a, b, map=wavy, reduce=reduce, identity=identity)
    np.testing.assert_allclose(result, expected(terms, axis=-1), rtol=1e-5)


def test_distances_equal_scipy():
    a, b = normal((131, 300), (77, 300))
    np.testing.assert_allclose(map_reduce("id,jd", a, b, **L1), cdist(a, b, "cityblock"), rtol=1e-5)
    farthest = map_reduce("id,jd", a, b, map=L1["map"], reduce=jnp.maximum, identity=0)
    np.testing.assert_allclose(farthest, cdist(a, b, "chebyshev"), rtol=1e-6)
    differing = map_reduce("id,jd", a > 0, b > 0, map=operator.ne, reduce=jnp.add, identity=0)
    assert differing.dtype == np.int32
    np.testing.assert_array_equal(differing, np.rint(300 * cdist(a > 0, b > 0, "hamming")))


def test_one_operand_and_tuples(lowering):
    (a,) = normal((4, 50))
    a[1, 7] = np.nan
    total, present = map_reduce(
        "ij->i",
        a,
        map=lambda x: (jnp.where(x == x, x, 0), x == x),
        reduce=lambda s, t: (s[0] + t[0], s[1] + t[1]),
        identity=(0, 0),
    )
    assert present.tolist() == [50, 49, 50, 50]
    np.testing.assert_allclose(total, np.nansum(a, axis=1), rtol=1e-5)


def test_no_terms_give_the_identity():
    arguments = "ij,jk", np.ones((2, 0)), np.ones((0, 3))
    options = {"map": wavy, "reduce": jnp.multiply, "identity": 1}
    np.testing.assert_array_equal(map_reduce(*arguments, **options), np.ones((2, 3)))
    assert plan_map_reduce(*arguments, **options).operations == 0


@pytest.mark.parametrize("name", ["sum", "max", "min", "log"])
def test_nan_is_what_the_operators_make_it(lowering, name):
    reduce, identity, expected, _ = REDUCTIONS[name]
    a, b = normal((40, 70), (70, 33))
    a[3, 5], b[5, 8] = -INF, INF  # nothing annihilates
    a[9, 60] = np.nan
    for function, library in ((jnp.add, np.add), (jnp.fmin, np.fmin)):
        with np.errstate(all="ignore"):
            wanted = expected(library(a[:, None, :], b.T), axis=-1)
        result = map_reduce("ij,jk", a, b, map=function, reduce=reduce, identity=identity)
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("left", "right", "identity", "dtype"),
    [
        ("int16", "int16", 0, "int16"),
        ("int8", "int8", np.int32(0), "int32"),
        ("int32", "float32", 0, "float32"),
        ("int32", "int32", 0.0, "float32"),
        ("bfloat16", "bfloat16", 0, "bfloat16"),
        ("complex64", "float32", 0, "float32"),
    ],
)
def test_dtypes(left, right, identity, dtype):
    a, b = jnp.full(1024, 3, left), jnp.ones(1024, right)
    result = map_reduce("i,i->", a, b, **L1 | {"identity": identity})
    assert (result.dtype, result) == (dtype, 2048)


def test_an_infinite_identity_is_an_integer_extreme():
    a = np.array([3, 200], "uint8")
    result = map_reduce("i,->", a, 7, map=jnp.bitwise_xor, reduce=jnp.maximum, identity=-INF)
    assert (result.dtype, result) == (np.uint8, 200 ^ 7)


@pytest.mark.slow
@pytest.mark.parametrize("name", REDUCTIONS)
def test_derivatives_equal_those_of_the_broadcast_form(name):
    reduce, identity, _, dense = REDUCTIONS[name]
    a, b, weights = normal((9, 20), (20, 11), (9, 11))

    def ours(a, b, t):
        options = {"reduce": reduce, "identity": identity}
        return map_reduce("ij,jk->ik", a, b, map=lambda x, y: wavy(x * t, y), **options)

    def theirs(a, b, t):
        return dense(wavy(a[:, None, :] * t, b.T), axis=-1)

    def derivatives(f):
        gradient = jax.grad(lambda *xs: (f(*xs) * weights).sum(), (0, 1, 2))
        return jax.jit(lambda: jax.jvp(gradient, (a, b, 0.7), (a, b, 1.0)))()

    for x, y in zip(*(jax.tree.leaves(derivatives(f)) for f in (ours, theirs))):
        np.testing.assert_allclose(x, y, rtol=2e-3, atol=2e-3)


def test_the_gradient_of_a_complex_map():
    a, b = normal(5, 5)
    gradient = jax.grad(lambda z: map_reduce("i,i->", z, b, **L1))(a + 1j)
    np.testing.assert_allclose(gradient, jax.grad(lambda z: abs(z - b).sum())(a + 1j), rtol=1e-5)


@pytest.mark.parametrize("name", ["sum", "max", "log"])
def test_the_gradient_holds_no_array_of_all_terms(name):
    reduce, identity, *_ = REDUCTIONS[name]
    x = jax.ShapeDtypeStruct((256, 256), "float32")

    def loss(a, b):
        return map_reduce("id,jd", a, b, map=wavy, reduce=reduce, identity=identity).sum()

    memory = jax.jit(jax.grad(loss, (0, 1))).lower(x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 24 * 4 * x.size


def test_vmap_and_meshes():
    a, b = normal((8, 6, 10), (5, 10))
    expected = np.abs(a[:, :, None] - b).sum(-1)
    batched = jax.vmap(lambda x: map_reduce("id,jd", x, b, **L1))
    np.testing.assert_allclose(batched(a), expected, rtol=1e-5)
    spec = PartitionSpec("x")
    mapped = jax.shard_map(batched, mesh=Mesh(jax.devices(), "x"), in_specs=spec, out_specs=spec)
    np.testing.assert_allclose(jax.jit(mapped)(a), expected, rtol=1e-5)
    cut = jax.device_put(a, jax.NamedSharding(jax.make_mesh((8,), ("x",)), spec))
    np.testing.assert_allclose(map_reduce("bid,jd->bij", cut, b, **L1), expected, rtol=1e-5)


def test_multiply_with_add_is_one_matrix_product():
    a, b = normal((4, 5), (5, 6))
    options = {"map": lambda x, y: y * x, "reduce": operator.add, "identity": 0}
    plan = plan_map_reduce("ij,jk->ik", a, b, **options)
    assert (plan.map_operations, plan.reduce_operations, plan.fused_operations) == (0, 0, 120)
    text = jax.jit(plan).lower(a, b).as_text()
    assert text.count("stablehlo.dot_general") == 1 and "custom_call" not in text
    np.testing.assert_allclose(plan(a, b), a @ b, rtol=1e-5)


def test_a_plan_counts_map_and_reduce_apart():
    a, b = jax.ShapeDtypeStruct((40, 50), "float32"), jax.ShapeDtypeStruct((60, 50), "float32")
    plan = plan_map_reduce("id,jd->ij", a, b, **L1)
    assert (plan.map_operations, plan.reduce_operations) == (120_000, 117_600)
    assert plan.operations == 237_600 and plan.reason is None and "dense" in str(plan)
    assert "id,jd-&gt;ij" in plan._repr_html_()
    with pytest.raises(ValueError, match="the plan is for"):
        plan(np.ones((2, 50)), np.ones((60, 50)))


def test_a_plan_names_the_operation_that_kernels_lack():
    a, b = normal((7, 9), (7, 9))
    options = L1 | {"map": lambda x, y: jnp.sin(x * y)}
    plan = plan_map_reduce("ij,ij->i", a, b, **options)
    assert plan.kernel == "plain XLA" and '"sin"' in str(plan)
    np.testing.assert_allclose(plan(a, b), np.sin(a * b).sum(1), rtol=1e-5, atol=1e-6)


def test_a_lambda_written_again_reuses_its_plan_only_for_the_same_values():
    def plan(power):
        return plan_map_reduce("i->", [1, 2], map=lambda x: x**power, reduce=jnp.add, identity=0)

    assert plan(2).schedule is plan(2).schedule
    assert [plan(power)([1, 2]) for power in (2, 3, 2)] == [5, 9, 5]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"identity": 1}, ValueError, "identity of this reduce= is 0, not 1"),
        ({"reduce": jnp.multiply}, ValueError, "is 1, not 0"),
        ({"reduce": jnp.hypot, "identity": 3}, ValueError, "3 is not the identity"),
        ({"identity": None}, TypeError, "identity= must be a plain number"),
        ({"identity": (0, 0)}, TypeError, "must return a tuple of 2"),
        ({"map": jnp.abs}, TypeError, "map= fails on float32, float32"),
        ({"map": lambda x, y: x if x > y else y}, TypeError, "jnp.where"),
        ({"reduce": max}, TypeError, "reduce= fails on float32"),
        ({"reduce": "sum"}, TypeError, "reduce= must be a function"),
    ],
)
def test_bad_operators_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        map_reduce("i,i->", [1.0], [2.0], **L1 | change)


def test_bad_operands_are_refused():
    with pytest.raises(ValueError, match='label "d" has size 2 in operand 0'):
        map_reduce("id,jd", np.ones((3, 2)), np.ones((3, 4)), **L1)
    with pytest.raises(ValueError, match="labels for 2 operands, but 1"):
        map_reduce("id,jd", np.ones((3, 2)), **L1)
    with pytest.raises(TypeError, match="takes subscripts"):
        map_reduce(np.ones(2), np.ones(2), **L1)


@pytest.mark.parametrize("name", [*REDUCTIONS, "ignores NaN"])
@pytest.mark.slow
def test_tiles_of_a_summed_label_are_reduced_as_written(name, monkeypatch):
    skipping = (jnp.fmax, -INF, np.nanmax, jnp.nanmax)
    reduce, identity, in_numpy, in_jax = REDUCTIONS.get(name, skipping)
    # Plans are cached with their limit, so no other test may have these shapes.
    a, b = normal((40_002,), (40_002,))
    if name not in REDUCTIONS:
        a[1:] = np.nan  # Whole blocks are NaN, which this reduction skips.
    tiles = []
    monkeypatch.setattr(limits, "device_memory", lambda: 6 * (a.nbytes + b.nbytes))
    monkeypatch.setattr(loops, "_loop", lambda *x, f=loops._loop: tiles.append(x[1]) or f(*x))

    def total(scale):
        options = {"map": lambda x, y: scale * x - y, "reduce": reduce, "identity": identity}
        return map_reduce("j,j->", a, b, **options)

    value, slope = jax.value_and_grad(total)(2.0)
    assert tiles
    np.testing.assert_allclose(value, in_numpy(2 * a.astype(float) - b, axis=-1), 1e-4)
    if name in REDUCTIONS:
        np.testing.assert_allclose(slope, jax.grad(lambda s: in_jax(s * a - b))(2.0), 1e-3)


def test_copies_that_exceed_the_limit_by_themselves_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "device_memory", lambda: 20_000)
    with pytest.raises(PlanError, match="the limit is 10 kB, 50% of the device"):
        map_reduce("ij,j->i", np.ones((3, 4001), "float16"), np.ones(4001, "float16"), **L1)


def squared_distance(p, q):
    return sum((x - y) ** 2 for x, y in zip(p, q, strict=True))


NEAREST = {"map": squared_distance, "reduce": jnp.minimum, "identity": INF, "return_index": True}


def test_nearest_neighbours_of_points_given_as_tuples(lowering):
    p, q = (np.round(x) for x in normal((70, 3), (301, 3)))  # Rounded points have many ties.
    p[4, 1], p[5, 0], q[0] = np.nan, INF, INF
    with np.errstate(invalid="ignore"):
        table = ((p[:, None] - q) ** 2).sum(-1)
    p[6, 2] = -INF
    table[6] = INF
    value, index = map_reduce("i,j->i", tuple(p.T), tuple(q.T), **NEAREST)
    np.testing.assert_array_equal(value, table.min(1))
    assert list(index) == ["j"] and index["j"].dtype == np.int32
    np.testing.assert_array_equal(index["j"], np.where(value < INF, table.argmin(1), -1))
    assert index["j"][4:7].tolist() == [-1] * 3


def test_the_chamfer_distance_has_its_gradients_without_a_matrix_of_pairs(lowering):
    def chamfer(p, q):
        return sum(map_reduce(f"i,j->{k}", (*p.T,), (*q.T,), **NEAREST)[0].mean() for k in "ij")

    def by_pairs(p, q):
        table = ((p[:, None] - q) ** 2).sum(-1)
        return table.min(0).mean() + table.min(1).mean()

    p, q = normal((2, 60, 2), (70, 2))
    ours, theirs = (jax.value_and_grad(f, (0, 1)) for f in (chamfer, by_pairs))
    results = (jax.jit(jax.vmap(f, (0, None)))(p, q) for f in (ours, theirs))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), *results)
    large = jax.ShapeDtypeStruct((8192, 2), "float32")
    memory = jax.jit(ours).lower(large, large).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 5e6


def test_each_part_of_a_tuple_keeps_its_dtype():
    values, kept = np.array([0.5, 1.5, 4.0], "float32"), np.array([True, False, True])
    options = {"reduce": jnp.add, "identity": 0}
    total = map_reduce(
        "i,->",
        (values, kept),
        (2, np.int8(3)),
        map=lambda x, y: x[0] * (x[1] & 1) * y[1],
        **options,
    )
    assert (total.dtype, total) == (np.float32, 13.5)
    # Two parts that are multiplied are not the two operands of a matrix product.
    assert map_reduce("i->", (values, values), map=lambda x: x[0] * x[1], **options) == 18.5
    assert map_reduce("i,i->", (values,), values, map=lambda x, y: x[0] * y, **options) == 18.5


@pytest.mark.parametrize("shape", [(3, 4), (1, 4), (1, 1), (0, 4)])
def test_the_index_of_several_summed_labels(shape):
    a, b = normal((5, shape[0]), shape[1])
    options = {"map": wavy, "reduce": jnp.maximum, "identity": -INF, "return_index": True}
    _, index = map_reduce("ij,k->i", a, b, **options)
    terms = wavy(a[:, :, None], b).reshape(5, -1)
    expected = np.unravel_index(terms.argmax(1), shape) if terms.size else np.full((2, 5), -1)
    np.testing.assert_array_equal([index["j"], index["k"]], expected)


def test_the_index_of_complex_entries():
    z = np.array([3, 1 + 1j, -2j], "complex64")
    options = {"map": jnp.abs, "reduce": jnp.minimum, "identity": INF, "return_index": True}
    slope, index = jax.grad(lambda z: map_reduce("i->", z, **options), has_aux=True)(z)
    assert index == {"i": 1}
    np.testing.assert_allclose(slope, jax.grad(lambda z: abs(z).min())(z), rtol=1e-6)


def test_a_plan_of_tuples_returns_the_index_and_pickles():
    p, q = normal((2, 9), (2, 11))
    shapes = ((jax.ShapeDtypeStruct((n,), "float32"),) * 2 for n in (9, 11))
    plan = pickle.loads(pickle.dumps(plan_map_reduce("i,j->i", *shapes, **NEAREST)))
    assert plan.map_operations == 99
    np.testing.assert_array_equal(plan((*p,), (*q,))[1]["j"], cdist(p.T, q.T).argmin(1))


@pytest.mark.slow
@pytest.mark.default_backend
def test_the_index_across_tiles_is_that_of_the_first_best_term(monkeypatch):
    a = np.ones(40_003, "float32")  # Plans are cached with their limit, so this shape is unique.
    a[[30_000, 39_000]] = 0
    monkeypatch.setattr(limits, "device_memory", lambda: 6 * a.nbytes)
    with contract.backend("plain"):
        plan = plan_map_reduce("j,j->", (a,), (0 * a,), **NEAREST)
    assert plan.tile
    assert plan((a,), (0 * a,)) == (0, {"j": 30_000})


def test_bad_tuples_and_indices_are_refused():
    x = np.ones(3)
    with pytest.raises(TypeError, match=r"fails on \(float32, float32\), float32.*jnp.stack"):
        map_reduce("ij,j->", (x, x), x, **L1)
    with pytest.raises(TypeError, match=r"fails on \(float32\), \(float32, float32\)"):
        map_reduce("i,j->", (x,), (x, x), **NEAREST)
    with pytest.raises(ValueError, match="parts of operand 0 must have one shape"):
        map_reduce("i,j->", (x, x[:2]), (x, x), **NEAREST)
    with pytest.raises(ValueError, match="operand 1 is an empty tuple"):
        map_reduce("i,j->", (x,), (), **NEAREST)
    for call in map_reduce, plan_map_reduce:
        with pytest.raises(ValueError, match="return_index=True needs a reduce="):
            call("i,i->", x, x, **L1, return_index=True)
