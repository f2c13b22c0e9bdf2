"""Pruning keeps every bit and every winner, even on data that is meant to defeat it."""

import ctypes
import dataclasses

import jax
import numpy as np
import pytest
import reference

import contract
from contract.backends import target
from contract.backends.cpu.products import dense_option
from contract.backends.cpu.pruning import bounds

pytestmark = pytest.mark.cpu_only

M, K, N = 259, 2003, 267
WIDE = 1043
"""With so many columns each row has a reserve, in any dtype."""
M_PERTURB = -6


@pytest.fixture(autouse=True)
def whole_blocks(monkeypatch):
    """Small blocks are left to the dense nest, so the blocks must not shrink with more cores."""
    monkeypatch.setattr(dense_option, "THREADS", 1)


@pytest.fixture(autouse=True)
def dirty_memory():
    """Have glibc fill what it hands out with NaN, so that reading it unwritten shows."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    mallopt(M_PERTURB, 0x100)
    yield
    mallopt(M_PERTURB, 0)


def scores(kind, random, n=N):
    """Two matrices in which greater is better, and -inf is zero."""
    a, b = random.standard_normal((M, K)), random.standard_normal((K, n))
    points = random.random((K, 2))
    distances = -np.linalg.norm(points[:, None] - points[: max(M, n)], axis=-1)

    def offsets(x, scale):
        return x + scale * (
            random.standard_normal((len(x), 1)) + random.standard_normal(x.shape[1])
        )

    def sprinkle(x, share, value):
        return np.where(random.random(x.shape) < share, value, x)

    late = np.arange(K) >= K // 2
    return {
        "normal": lambda: (a, b),
        "constant": lambda: (0 * a, 0 * b),
        "ties": lambda: (np.round(a), np.round(b)),
        "ties at zero": lambda: (np.minimum(np.round(a) - 2, 0), np.minimum(np.round(b) - 2, 0)),
        "rising": lambda: (np.sort(a, 1), np.sort(b, 0)),
        "opposed": lambda: (np.sort(a, 1), -np.sort(b, 0)),
        "offsets": lambda: (offsets(a, 30), offsets(b, 30)),
        "offsets that round": lambda: (a * 8, b * 8 + 3e6 * random.standard_normal(n)),
        "offsets that cancel": lambda: (a * 8 - 2e6, b * 8 + 2e6),
        "euclidean": lambda: (distances[:, :M].T, distances[:, :n]),
        "sparse": lambda: (sprinkle(a, 0.97, -np.inf), sprinkle(b, 0.97, -np.inf)),
        "masked": lambda: (sprinkle(a, 0.9, -3.4e38), sprinkle(b, 0.9, -3.4e38)),
        "infinite": lambda: (
            sprinkle(sprinkle(a, 0.3, -np.inf), 1e-3, np.inf),
            sprinkle(sprinkle(b, 0.3, -np.inf), 1e-3, np.inf),
        ),
        "late nan": lambda: (np.where(late, sprinkle(a, 1e-4, np.nan), a), b),
        "hopeless late": lambda: (
            np.where(late, 9, a),
            np.where(late[:, None], sprinkle(b, 0.02, 50), b),
        ),
        "hopeless early": lambda: (
            np.where(late, a, 0),
            np.where(late[:, None], b, -np.abs(b) * 9),
        ),
        # More top entries than a list holds, in some lines.
        "periodic": lambda: (
            a + 4 * np.outer(np.arange(M) % 5 == 4, np.arange(K) % 32 < 5),
            b + 4 * np.outer(np.arange(K) % 32 > 26, np.arange(n) % 5 == 4),
        ),
        # The columns' top entries come late in a chunk, and tie with what the dense nest finds.
        "ties after top entries": lambda: (
            np.where(np.arange(M)[:, None] > 8, late * (9 - (np.arange(K) > K - 20)), a),
            np.where(late[:, None], np.arange(K)[:, None] > K - 20, b),
        ),
        "hopeless rows": lambda: (np.where(np.arange(M)[:, None] > 8, 0, a), b),
    }[kind]()


KINDS = [
    *("normal", "constant", "ties", "ties at zero", "rising", "opposed", "offsets"),
    *("offsets that round", "offsets that cancel", "euclidean", "sparse", "masked", "infinite"),
    *("late nan", "hopeless early", "hopeless late", "hopeless rows", "periodic"),
    "ties after top entries",
]


def entries(name, dtype, x):
    with np.errstate(all="ignore"):
        x = np.exp2(x / 4) if name == "max_times" else -x if name.startswith("min") else x
        if np.dtype(dtype).kind == "f":
            return x.astype(dtype)
        limits = np.iinfo(dtype)
        finite = np.clip(np.nan_to_num(np.round(x * 8)), limits.min // 8, limits.max // 8).astype(
            dtype
        )
        return np.where(x == np.inf, limits.max, np.where(x == -np.inf, limits.min, finite)).astype(
            dtype
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in reference.SELECTING),
        *(("min_plus", dtype) for dtype in ("float64", "int32")),
        *(("max_plus", dtype) for dtype in ("int16", "int64")),
        ("max_min", "int32"),
    ],
)
@pytest.mark.parametrize("n", [N, WIDE])
def test_pruned_equals_dense(x64, name, dtype, n):
    for seed, kind in enumerate(KINDS):
        a, b = (entries(name, dtype, x) for x in scores(kind, np.random.default_rng(seed), n))
        results = {}
        for backend in "kernels", "dense":
            with contract.backend(backend):
                kernel = contract.plan("ij,jk", a, b, semiring=name).steps[0].kernel
                assert ("pruned" in kernel) == (backend == "kernels")
                value = contract.einsum("ij,jk", a, b, semiring=name)
                results[backend] = jax.tree.leaves(
                    (value, contract.decode("ij,jk", a, b, semiring=name))
                )
        for pruned, dense in zip(*results.values()):
            np.testing.assert_array_equal(pruned, dense, err_msg=kind)


@pytest.mark.parametrize("unit", ["kernels", "avx512-fma", "sse"])
def test_pruned_batches_equal_numpy(unit):
    pairs = [scores(kind, np.random.default_rng(7)) for kind in ("offsets", "constant", "ties")]
    a, b = (np.stack(side).astype(np.float32) for side in zip(*pairs))
    with contract.backend(unit):
        value, winner = contract.decode(
            "jbi,bjk->bik", a.transpose(2, 0, 1), b, semiring="max_plus"
        )
    for batch, row in np.ndindex(3, M):
        terms = a[batch, row, :, None] + b[batch]
        assert np.array_equal(np.asarray(value)[batch, row], terms.max(0))
        assert np.array_equal(np.asarray(winner["j"])[batch, row], terms.argmax(0))


@pytest.mark.parametrize("kind", ["normal", "ties", "periodic"])
def test_terms_from_a_reserve_equal_numpy(kind):
    a, b = (np.float32(x) for x in scores(kind, np.random.default_rng(12), WIDE))
    a, b = a[:96, :500], b[:500]
    value, winner = jax.tree.leaves(contract.decode("ij,jk", a, b, semiring="max_plus"))
    assert np.array_equal(contract.matmul(a, b, semiring="max_plus"), value)
    assert np.array_equal(value, [(row[:, None] + b).max(0) for row in a])
    assert np.array_equal(winner, [(row[:, None] + b).argmax(0) for row in a])


@pytest.mark.parametrize("hopeless", [slice(0, 0), slice(0, 700), slice(600, 900)], ids=str)
@pytest.mark.parametrize("terms", [slice(0, 800), slice(800, None)], ids=["early", "late"])
def test_a_wide_block_may_stop_pruning_at_any_panel(hopeless, terms):
    random = np.random.default_rng(11)
    a, b = (np.round(4 * random.standard_normal(x, np.float32)) for x in [(96, 1600), (1600, 1100)])
    # In these columns all of these terms tie, and so none can be skipped.
    a[:, terms] = a[0, terms]
    b[terms, hopeless] = 50 - a[0, terms, None]
    value, winner = map(
        np.asarray, jax.tree.leaves(contract.decode("ij,jk", a, b, semiring="max_plus"))
    )
    assert np.array_equal(contract.matmul(a, b, semiring="max_plus"), value)
    for row in range(0, len(a), 5):
        sums = a[row, :, None] + b
        assert np.array_equal(value[row], sums.max(0))
        assert np.array_equal(winner[row], sums.argmax(0))


@pytest.mark.parametrize("function", [contract.einsum, contract.decode])
def test_these_sizes_do_prune(monkeypatch, function):
    """With a threshold that is too high, a pruned product comes out wrong."""
    real = bounds.Preference.threshold
    monkeypatch.setattr(
        bounds.Preference, "threshold", lambda *args, **named: real(*args, **named) + 0.5
    )
    unit = dataclasses.replace(target.UNITS["avx2"], name="broken")
    monkeypatch.setitem(target._BY_NAME, "broken", (target.Kernels.ALL, unit))
    random = np.random.default_rng(8)
    a, b = scores("normal", random)
    results = []
    for backend in "broken", "dense":
        with contract.backend(backend):
            results.append(jax.tree.leaves(function("ij,jk", a, b, semiring="max_plus"))[0])
    assert not np.array_equal(*results)


@pytest.mark.parametrize("scale", [1, 357913940, 357913941, 2**31, 2**61, 2**62])
def test_int64_is_exact_on_both_sides_of_each_shortcut(x64, scale):
    random = np.random.default_rng(9)
    a, b = random.integers(-999, 999, (2, M, M))
    top = np.iinfo(np.int64).max
    a[3], b[:, 5], a[7, 1:], b[0, 9] = scale, scale, top, -scale
    result = np.asarray(contract.matmul(a, b, semiring="min_plus"))
    for i in 0, 3, 7:
        for j in 0, 5, 9:
            terms = [int(x) + int(y) for x, y in zip(a[i], b[:, j]) if x != top]
            assert result[i, j] == min(*terms, top)


def test_hard_log_outputs_are_pruned_beside_nan():
    a, b = 1e4 * np.random.default_rng(10).standard_normal((2, M, M), np.float32)
    a[5, 17], b[:, 3] = np.nan, np.nan
    result = contract.matmul(a, b, semiring="log")
    np.testing.assert_allclose(result, reference.einsum("log", "ij,jk->ik", a, b), rtol=3e-7)
