"""Windows and bands as operands, against brute force over their present terms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import structured
from scipy import ndimage
from structured import BANDED, NETWORKS, WINDOWED, Terms, random_case

import contract
import semiring
from contract import banded, einsum, windows

slow = pytest.mark.slow


def some_quick(items, *quick):
    return [x if x in quick else pytest.param(x, marks=slow) for x in items]


def assert_close(ours, expected):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


def given(operands):
    return [x.given for x in operands]


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def chosen(terms, indices):
    """The term that these indices pick for each output."""
    number = 0
    for label in terms.summed:
        number = number * terms.sizes[label] + np.maximum(indices[label], 0)
    return np.take_along_axis(terms.terms, np.asarray(number)[..., None], -1)[..., 0]


def check_gradients(name, equation, operands, **options):
    terms = Terms(name, equation, operands)
    cotangent = np.random.default_rng(0).integers(1, 4, terms.value().shape).astype("f")

    def function(*stored):
        own = (x.wrap(y) for x, y in zip(operands, stored))
        return einsum(equation, *own, semiring=name, **options)

    def both(*stored):
        value, pull = jax.vjp(function, *stored)
        return value, pull(cotangent)

    found = jax.jit(both)(*(x.stored for x in operands))
    assert_close(found, (terms.value(), terms.gradients(cotangent)))


@pytest.mark.parametrize("equation", some_quick(WINDOWED + BANDED, "hwpq,pq->hw", "bij,jk->bik"))
def test_values_with_infinities_and_nan(equation):
    first = 3 * (WINDOWED + BANDED).index(equation)
    for seed in range(first, first + 3):
        name = list(reference.RINGS)[seed % 7]
        operands = random_case(seed, name, equation, nan=0.03)
        expected = Terms(name, equation, operands).value()
        assert_close(einsum(equation, *given(operands), semiring=name), expected)


@slow
@pytest.mark.parametrize("unit", ["avx512", "neon", "plain"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("max_plus", "f8"), ("max_min", "i1"), ("boolean", "?"), ("log", "f2")]
)
def test_other_dtypes_and_back_ends(x64, unit, name, dtype):
    for seed, equation in enumerate(["hwpq,pq->hw", "ki,bij->bkj"], len(unit)):
        operands = random_case(seed, name, equation, dtype=dtype, special=0)
        expected = Terms(name, equation, operands).value()
        with contract.backend(unit):
            found = einsum(equation, *given(operands), semiring=name)
        expected = np.clip(expected, -128, 127) if dtype == "i1" else expected
        np.testing.assert_allclose(found, expected.astype(dtype), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("equation", some_quick(WINDOWED[:7] + BANDED[:7], "i,ij->j"))
def test_the_first_best_term_is_decoded_and_differentiated(equation):
    operands = random_case(1, "max_plus", equation, nan=0.02)
    terms = Terms("max_plus", equation, operands)
    found = contract.decode(equation, *given(operands), semiring="max_plus")
    assert_close(found, (terms.value(), terms.winners()))
    check_gradients("max_plus", equation, operands)


@slow
@pytest.mark.parametrize("equation", [*WINDOWED[:3], *BANDED[:2], *NETWORKS])
def test_gradients_and_marginals_of_sums(equation):
    for seed, name in enumerate(["log", "plus_times"], 2):
        operands = random_case(seed, name, equation)
        check_gradients(name, equation, operands)
        found = contract.marginals(equation, *given(operands), semiring=name)
        assert_close(found, Terms(name, equation, operands).marginals())


@slow
@pytest.mark.parametrize("name", ["max_plus", "log", "plus_times"])
def test_the_plain_lowering_and_an_export(name):
    for equation in "bicp,pco->bio", "ij,j->i":
        operands = random_case(5, name, equation)
        with contract.backend("plain"):
            check_gradients(name, equation, operands)
    function = jax.jit(lambda x, y: einsum(equation, operands[0].wrap(x), y, semiring=name))
    stored = [x.stored for x in operands]
    exported = jax.export.export(function)(*stored)
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(*stored), Terms(name, equation, operands).value())


@pytest.mark.parametrize("spacing", some_quick([(2, 1), (2, 2), (3, 2), (4, 6)], (3, 2)))
def test_strided_gradients(spacing):
    stride, dilation = spacing
    x, w = normal((2, 41), 5)
    own = structured.windows(x, (5,), (1,), (stride,), (dilation,), ((3, 2),))
    check_gradients("log", "bik,k->bi", [own, structured.dense(w)])


@slow
@pytest.mark.parametrize("name", ["max_plus", "log"])
def test_deep_and_wide_stencils(name):
    """These reach groups of terms, chunks, shortcuts, the scatter and sums that go by lanes."""
    x, w, y, v, a, b = normal((70, 150), (15, 14), (2, 12, 21, 9), (5, 5, 9, 17), 900, 700)
    w[0, 0], x[-1, 3] = -np.inf, np.nan
    image = structured.windows(x, (15, 14), (0, 1), (1, 1), (1, 1), ((7, 7), (6, 7)))
    patches = structured.windows(y, (5, 5), (1, 2), (1, 1), (1, 1), ((2, 2), (2, 2)))
    line = structured.windows(a, (700,), (0,), (1,), (1,), ((699, 699),))
    check_gradients(name, "hwpq,pq->hw", [image, structured.dense(w)])
    check_gradients(name, "bhwcpq,pqco->bhwo", [patches, structured.dense(v)])
    check_gradients(name, "ik,k->i", [line, structured.dense(b)])


@slow
@pytest.mark.default_backend
@pytest.mark.parametrize("spoilt", [-np.inf, np.nan, np.inf, 200.0])
def test_log_by_exponentials(spoilt):
    x, w = normal((150, 150), (7, 7))
    x[:9, :9], x[40, 40] = -np.inf, spoilt
    operands = (
        structured.windows(x, (7, 7), (0, 1), (1, 1), (1, 1), ((3, 3),) * 2),
        structured.dense(w),
    )
    assert "exponentials" in str(contract.plan("hwpq,pq->hw", *given(operands), semiring="log"))
    check_gradients("log", "hwpq,pq->hw", operands)


@slow
def test_the_gradient_of_a_band_whose_vectors_overflow_the_cache():
    n, offsets = 100_003, (-2, 0, 1)
    x, diagonals = normal((3, n), (3, n))

    def total(diagonals):
        return contract.matmul(x, contract.banded(diagonals, offsets), semiring="log").sum()

    padded = np.pad(np.float64(x), ((0, 0), (2, 2)), constant_values=-np.inf)
    terms = np.stack([padded[:, 2 - k :][:, :n] + y for k, y in zip(offsets, diagonals)])
    posteriors = np.exp(terms - np.logaddexp.reduce(terms))
    np.testing.assert_allclose(jax.grad(total)(diagonals), posteriors.sum(1), atol=1e-5)


@pytest.mark.default_backend
@pytest.mark.parametrize(("rows", "pays"), [(1, False), (32, True)])
def test_exponentials_are_only_for_entries_that_are_used_often(rows, pays):
    band = contract.banded(jax.ShapeDtypeStruct((25, 10**5), np.float32), range(25))
    x = jax.ShapeDtypeStruct((rows, 10**5), np.float32)
    assert ("exponentials" in str(contract.plan("bi,ij->bj", x, band, semiring="log"))) == pays


@slow
@pytest.mark.parametrize("corner", [1.0, np.inf])
@pytest.mark.parametrize("backend", ["plain", "kernels"])
def test_a_grouped_layer_in_plus_times(corner, backend):
    x, w = normal((2, 2, 8, 11), (9, 3, 8, 2))
    x, w[0, 0, 0, 0] = abs(x), corner
    operands = structured.windows(x, (3,), (3,), (2,), (2,), ((3, 1),)), structured.dense(w)
    equation = "bgcip,opcg->obig"
    with contract.backend(backend):
        plan = contract.plan(equation, *given(operands))
        assert (plan.steps[0].kernel == "XLA convolution") == (backend == "plain")
        assert_close(plan(*given(operands)), Terms("plus_times", equation, operands).value())
        if corner == 1:
            check_gradients("plus_times", equation, operands)


@slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("corner", [1.0, np.inf])
def test_a_wide_layer_is_a_convolution_beside_the_kernels(corner):
    x, w = normal((5, 32), (3, 32, 32))
    x, w[0, 0, 0] = abs(x), corner
    operands = structured.windows(x, (3,), (0,), (1,), (1,), ((1, 1),)), structured.dense(w)
    plan = contract.plan("icp,pco->io", *given(operands))
    assert plan.steps[0].kernel == "XLA convolution"
    assert_close(plan(*given(operands)), Terms("plus_times", "icp,pco->io", operands).value())


@pytest.mark.cpu_only
@pytest.mark.default_backend
@pytest.mark.parametrize(
    ("dtype", "axes", "stride", "groups", "channels", "is_xla"),
    [
        ("float32", 2, 2, 1, 32, True),
        ("float32", 2, 1, 1, 16, False),
        ("float32", 2, 1, 3, 64, False),
        ("float32", 3, 1, 1, 64, False),
        ("float64", 2, 1, 1, 64, True),
        ("float64", 2, 2, 1, 64, False),
        ("float64", 1, 1, 1, 64, False),
    ],
)
def test_a_kernel_takes_the_layers_that_xla_runs_slowly(
    x64, dtype, axes, stride, groups, channels, is_xla
):
    x = jax.ShapeDtypeStruct((*[20] * axes, groups, channels), dtype)
    w = jax.ShapeDtypeStruct((*[3] * axes, groups, channels, channels), dtype)
    patches = contract.windows(x, 3, tuple(range(axes)), stride=stride)
    at, within = "ijk"[:axes], "pqr"[:axes]
    plan = contract.plan(f"{at}gc{within},{within}gco->{at}go", patches, w)
    assert (plan.steps[0].kernel == "XLA convolution") == is_xla


@slow
@pytest.mark.parametrize("tile", [{"i": 3}, {"p": 2}])
def test_blocks_of_a_convolution_that_lie_in_the_padding(tile):
    x, w = normal((2, 9, 8), (3, 8, 8))
    operands = structured.windows(x, (3,), (1,), (1,), (1,), ((5, 7),)), structured.dense(w)
    with contract.backend("plain"):
        check_gradients("plus_times", "bicp,pco->bio", operands, tile=tile)


def test_marginals_ignore_entries_that_no_term_uses():
    start, diagonals, end = normal(6, (2, 6), 6)
    diagonals[0, :2] = diagonals[1, -1] = np.nan
    operands = structured.dense(start), structured.banded(diagonals, (2, -1)), structured.dense(end)
    found = contract.marginals("i,ij,j->", *given(operands), semiring="max_plus")
    assert_close(found, Terms("max_plus", "i,ij,j->", operands).marginals())


@slow
@pytest.mark.parametrize("tile", [None, {"j": 2}])
def test_samples_follow_the_terms(tile):
    start, diagonals, x = normal(4, (3, 4), 4)
    line = structured.windows(x, (2,), (0,), (1,), (1,), ((1, 0),))
    operands = structured.dense(start), structured.banded(diagonals, (1, -2, 0)), line
    terms = Terms("log", "i,ij,jk->", operands)
    options = {"semiring": "log", "shape": 20_000, "tile": tile}
    draws = contract.sample(jax.random.key(0), "i,ij,jk->", *given(operands), **options)
    counts = np.bincount(draws["i"] * 8 + draws["j"] * 2 + draws["k"], minlength=32)
    assert not counts[~terms.is_present].any()
    np.testing.assert_allclose(counts / 20_000, np.exp(terms.terms - terms.value()), atol=0.012)


@slow
@pytest.mark.parametrize(
    ("equation", "tile"),
    [("bicp,pco->bio", {"i": 4, "c": 2}), ("bicp,pco->bio", {"p": 2}), ("i,ij,j->", {"i": 4})],
)
def test_tiles(equation, tile):
    x, w, a, diagonals, b = normal((2, 7, 3), (3, 3, 2), 7, (3, 7), 7)
    operands = structured.windows(x, (3,), (1,), (1,), (2,), ((2, 2),)), structured.dense(w)
    if "j" in equation:
        operands = (
            structured.dense(a),
            structured.banded(diagonals, (3, 0, -1)),
            structured.dense(b),
        )
    terms, options = Terms("max_plus", equation, operands), {"semiring": "max_plus", "tile": tile}
    check_gradients("max_plus", equation, operands, tile=tile)
    assert_close(contract.decode(equation, *given(operands), **options)[1], terms.winners())
    assert_close(contract.marginals(equation, *given(operands), **options), terms.marginals())


@slow
def test_max_bytes_cuts_a_sliding_label():
    x, w, v = normal(4000, (5, 64), (64, 2))
    operands = "ik,kc,cd->id", windows(x, 5, padding="same"), w, v
    options = {"semiring": "max_plus", "optimize": [(0, 1), (0, 1)]}
    limited = contract.plan(*operands, **options, max_bytes=600_000)
    assert limited.tile and limited.peak_bytes <= 600_000
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, 2, constant_values=-np.inf), 5)
    expected = ((patches[:, :, None] + w).max(1)[:, :, None] + v).max(1)
    assert_close(limited(*operands[1:]), expected)


HYPOT = semiring.Semiring(
    "hypot", add=lambda a, b: jnp.sqrt(a * a + b * b), mul=jnp.multiply, zero=0, one=1
)
TRIANGULAR = semiring.Semiring(
    "triangular",  # These are upper triangular 2 x 2 matrices in max-plus.
    add=lambda a, b: tuple(map(jnp.maximum, a, b)),
    mul=lambda a, b: (a[0] + b[0], jnp.maximum(a[0] + b[1], a[1] + b[2]), a[2] + b[2]),
    zero=(-np.inf,) * 3,
    one=(0, -np.inf, 0),
)
RINGS = {
    "hypot": (HYPOT, 0),
    "tempered": (semiring.tempered("min_plus", 0.5), np.inf),
    "top_k": (semiring.top_k("max_plus", 2), -np.inf),
    "expectation": (semiring.EXPECTATION, (-np.inf, 0)),
    "unordered": (TRIANGULAR, (-np.inf,) * 3),
}


@slow
@pytest.mark.parametrize("name", RINGS)
@pytest.mark.parametrize("is_band", [False, True])
def test_other_semirings_agree_with_the_dense_operand(name, is_band):
    ring, zero = RINGS[name]
    x, w = normal((3, 3, 9), (3, 9)) if is_band else normal((3, 9), (3, 3))
    x, w = (tuple(y[: len(zero)]) if isinstance(zero, tuple) else abs(y[0]) for y in (x, w))

    def operand(x):
        return banded(x, (0, 3, -1)) if is_band else windows(x, 3, stride=2, padding="same")

    def results(make):
        def total(x, w):
            value = jax.tree.leaves(einsum("ik,k->i", make(x), w, semiring=ring))
            return sum(jnp.where(jnp.isfinite(part), part, 0).sum() for part in value), value

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(x, w)

    assert_close(results(operand), results(lambda x: operand(x).todense(zero)))


@slow
def test_marginals_of_a_mul_that_does_not_commute():
    x, w = map(tuple, normal((3, 2, 5), (3, 5)))
    bands = [structured.banded(part, (0, 2)) for part in x]
    dense = tuple(band.dense(-np.inf) for band in bands)
    of_w, of_band = contract.marginals("i,ij->", w, dense, semiring=TRIANGULAR)
    found = contract.marginals("i,ij->", w, tuple(given(bands)), semiring=TRIANGULAR)
    stored = np.full((3, 11), -np.inf)
    stored[:, bands[0].places] = of_band
    assert_close(found, (of_w, list(stored[:, :10].reshape(3, 2, 5))))


def test_map_reduce_leaves_out_absent_terms():
    x, template = normal((9, 40), (3, 4))
    own = structured.windows(x, (3, 4), (0, 1), (1, 1), (1, 1), ((1, 1), (3, 0)))
    operators = {"map": lambda a, b: abs(a - b), "reduce": jnp.add, "identity": 0}
    found = contract.map_reduce("hwpq,pq->hw", own.given, template, **operators)
    assert_close(found, np.nansum(abs(own.dense(np.nan) - template), (2, 3)))


@slow
def test_vmap_and_second_derivatives():
    x, w, t = normal((3, 21), 4, (3, 21))

    def derivatives(make):
        def total(x, w):
            return (einsum("ik,k->i", make(x), w, semiring="log") ** 2).sum()

        def curved(x, t):
            return jax.grad(lambda x: (jax.grad(total)(x, w) * t).sum())(x), jax.hessian(total, 1)(
                x, w
            )

        return jax.jit(jax.vmap(curved))(x, t)

    def operand(x):
        return windows(x, 4, stride=2, padding="same")

    assert_close(derivatives(operand), derivatives(lambda x: operand(x).todense(-np.inf)))


@pytest.mark.default_backend
def test_a_pytree_passes_through_vmap_and_a_pickled_plan():
    x, w = normal((3, 20), 4)
    own = windows(jnp.asarray(x), 4)
    expected = (np.lib.stride_tricks.sliding_window_view(x, 4, -1) + w).max(-1)
    plan = contract.plan(
        "ik,k->i", windows(jax.ShapeDtypeStruct((20,), "f"), 4), w, semiring="max_plus"
    )
    assert_close(jax.vmap(pickle.loads(pickle.dumps(plan)), (0, None))(own, w), expected)
    for _ in range(2):  # The second call takes the fast path.
        assert_close(einsum("bik,k->bi", own, jnp.asarray(w), semiring="max_plus"), expected)


@slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [("x",), (None, "x")])
def test_a_sharded_batch(kind, spec):
    x, w = normal((8, 40), 3)
    mesh = jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),))
    cut = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
    for padding in (0, 0), (1, 1):
        own = structured.windows(x, (3,), (1,), (1,), (1,), (padding,))
        found = einsum("bik,k->bi", own.wrap(cut), w, semiring="max_plus")
        assert_close(found, (own.dense(-np.inf) + w).max(-1))


def test_operands_that_store_nothing():
    for empty in (
        windows(np.ones(0), 2, padding=(2, 1)),
        banded(np.ones((0, 2)), ()),
        banded([1.0, 1], 2),
    ):
        assert einsum("ij->i", empty, semiring="max_plus").tolist() == [-np.inf] * 2
        (marginal,) = contract.marginals("ij->", empty, semiring="max_plus")
        assert marginal.shape == empty.stored_shape and (marginal == -np.inf).all()


@slow
@pytest.mark.parametrize("backend", ["auto", "plain"])
@pytest.mark.parametrize("name", ["max_plus", "log", "top_k", "hypot"])
def test_no_gradient_holds_the_expanded_array(backend, name):
    ring, x, w = RINGS.get(name, [name])[0], *normal(1 << 16, 1024)

    def total(x, w):
        value = einsum("ik,k->i", windows(x, 1024, padding="same"), w, semiring=ring)
        return (jax.tree.leaves(value)[0] ** 2).sum()

    with contract.backend(backend):
        compiled = jax.jit(jax.grad(total, (0, 1))).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes * 1024 / 4


def test_morphology_of_a_photograph():
    image = pytest.importorskip("skimage.data").camera().astype(np.float32)
    element = np.random.default_rng(0).integers(0, 40, (5, 7)).astype(np.float32)
    patches = windows(image, element.shape, padding="same")
    np.testing.assert_array_equal(
        einsum("hwpq,pq->hw", patches, element[::-1, ::-1], semiring="max_plus"),
        ndimage.grey_dilation(image, structure=element, mode="constant", cval=-np.inf),
    )
    np.testing.assert_array_equal(
        einsum("hwpq,pq->hw", patches, -element, semiring="min_plus"),
        ndimage.grey_erosion(image, structure=element, mode="constant", cval=np.inf),
    )
