"""`windows` and `banded` beside shifted slices, ready-made patches and a compiled loop."""

import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import contract
from benchmarks.timing import Case
from contract import banded, einsum, windows


def _close(ours: Any, theirs: Any) -> None:
    np.testing.assert_allclose(
        *(jax.tree.leaves(x)[0] for x in (ours, theirs)), rtol=1e-3, atol=1e-3
    )


def _normal(*shapes: tuple[int, ...]) -> list[jax.Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]


def shifts(x: Any, size: int, fill: float) -> Iterator[tuple[tuple[int, int], Any]]:
    """The shifted slices along the first two axes, with "same" padding."""
    widths = [((size - 1) // 2, size // 2)] * 2 + [(0, 0)] * (x.ndim - 2)
    padded = jnp.pad(x, widths, constant_values=fill)
    for p, q in itertools.product(range(size), repeat=2):
        yield (p, q), padded[p : p + x.shape[0], q : q + x.shape[1]]


def _with_gradients(f: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(jax.value_and_grad(lambda *xs: (f(*xs) ** 2).mean(), (0, 1)))


def dilation(size: int, *shape: int) -> Case:
    x, w = _normal(shape, (size, size, *shape[2:]))
    equation = "hwcpq,pqc->hwc" if shape[2:] else "hwpq,pq->hw"

    def ours(x: Any, w: Any) -> Any:
        return einsum(equation, windows(x, size, (0, 1), padding="same"), w, semiring="max_plus")

    def by_slices(x: Any, w: Any) -> Any:
        return functools.reduce(jnp.maximum, (y + w[at] for at, y in shifts(x, size, -np.inf)))

    peers = {
        "shifted slices": partial(jax.jit(by_slices), x, w),
        "x + 1": partial(jax.jit(lambda x: x + 1), x),
    }
    name = f"dilation {size}x{size} of {'x'.join(map(str, shape))}"
    return Case(name, partial(jax.jit(ours), x, w), peers, _close, x.size * size**2)


def layer(ring: str, channels: int = 16) -> Iterator[Case]:
    x, w = _normal((8, 64, 64, channels), (5, 5, channels, channels))
    patches = windows(x, 5, (1, 2), padding="same").todense(0 if ring == "plus_times" else -np.inf)
    on_patches = partial(einsum, "bhwcpq,pqco->bhwo", semiring=ring)

    def ours(x: Any, w: Any) -> Any:
        return on_patches(windows(x, 5, (1, 2), padding="same"), w)

    def memory(f: Any, *arguments: Any) -> int:
        own = f.lower(*arguments).compile().memory_analysis()
        return own.temp_size_in_bytes + own.argument_size_in_bytes + own.output_size_in_bytes

    for way, transform in ("forward", jax.jit), ("with gradients", _with_gradients):
        f, g = transform(ours), transform(on_patches)
        yield Case(
            f"5x5 layer, {channels} channels, {ring}, {way}",
            *(partial(f, x, w), {"ready-made patches": partial(g, patches, w)}, _close),
            note=lambda f=f, g=g: f"{memory(f, x, w) / memory(g, patches, w):.3f} of the memory",  # type: ignore[misc]
        )


def ordinary_layer(dtype: str, grid: tuple[int, ...], groups: int, channels: int) -> Iterator[Case]:
    """A plus-times layer with windows of 3 along each axis of the grid, on a batch of 6."""
    rank, window = len(grid), (3,) * len(grid)
    at, within = "ijk"[:rank], "pqr"[:rank]
    shapes = (6, *grid, groups, channels), (*window, channels, groups, channels)

    def ours(x: Any, w: Any) -> Any:
        patches = windows(x, 3, tuple(range(1, rank + 1)), padding="same")
        return einsum(f"b{at}gc{within},{within}cgo->b{at}go", patches, w)

    def theirs(x: Any, w: Any) -> Any:
        return lax.conv_general_dilated(
            lax.collapse(x, -2),
            lax.collapse(w, -2),
            (1,) * rank,
            "SAME",
            dimension_numbers=(f"N{at}C", f"{at}IO", f"N{at}C"),
            feature_group_count=groups,
        ).reshape(x.shape)

    with jax.enable_x64(dtype == "float64"):
        x, w = (array.astype(dtype) for array in _normal(*shapes))
        for way, transform in ("forward", jax.jit), ("with gradients", _with_gradients):
            yield Case(
                f"ordinary layer, {dtype}, grid {grid}, {groups} x {channels} channels, {way}",
                partial(transform(ours), x, w),
                {"XLA's convolution": partial(transform(theirs), x, w)},
                _close,
            )


def convolution(n: int) -> Iterator[Case]:
    try:
        import numba
    except ImportError:
        return

    @numba.njit(fastmath={"nnan", "nsz", "reassoc"})
    def loop(a: Any, b: Any) -> Any:
        result = np.full(len(a) + len(b) - 1, -np.inf, a.dtype)
        for i in range(len(a)):
            row, x = result[i : i + len(b)], a[i]
            for j in range(len(b)):
                term, best = x + b[j], row[j]
                row[j] = term if term > best else best
        return result

    def ours(a: Any, b: Any) -> Any:
        return einsum("ik,k->i", windows(a, len(b), padding="full"), b[::-1], semiring="max_plus")

    a, b = _normal((n,), (n,))
    peers = {"a numba loop": partial(loop, np.array(a), np.array(b))}
    yield Case(f"max-plus convolution of {n}", partial(jax.jit(ours), a, b), peers, _close, n * n)


def matching(size: int, n: int) -> Case:
    x, template = _normal((n, n), (size, size))
    m = n - size + 1

    def ours(x: Any, template: Any) -> Any:
        operands = windows(x, template.shape), template
        return contract.map_reduce(
            "hwpq,pq->hw", *operands, map=lambda a, b: abs(a - b), reduce=jnp.add, identity=0
        )

    def unrolled(x: Any, template: Any) -> Any:
        places = itertools.product(range(size), repeat=2)
        return sum(abs(x[p : p + m, q : q + m] - template[p, q]) for p, q in places)

    def by_rows(x: Any, template: Any) -> Any:
        def row(p: Any, total: Any) -> Any:
            rows = lax.dynamic_slice_in_dim(x, p, m)
            return total + sum(abs(rows[:, q : q + m] - template[p, q]) for q in range(size))

        return lax.fori_loop(0, size, row, jnp.zeros((m, m), x.dtype))

    peers = {
        f.__name__.replace("_", " "): partial(jax.jit(f), x, template) for f in (unrolled, by_rows)
    }
    name = f"matching {size}x{size} in {n}x{n}"
    return Case(name, partial(jax.jit(ours), x, template), peers, _close, m * m * size**2)


def band(offsets: tuple[int, ...], n: int, columns: int) -> Case:
    diagonals, x = _normal((len(offsets), n), (columns, n))
    reach = max(map(abs, offsets))

    def ours(diagonals: Any, x: Any) -> Any:
        return contract.matmul(x, banded(diagonals, offsets), semiring="max_plus")

    def by_slices(diagonals: Any, x: Any) -> Any:
        padded = jnp.pad(x, ((0, 0), (reach, reach)), constant_values=-np.inf)
        terms = (padded[:, reach - k :][:, :n] + row for k, row in zip(offsets, diagonals))
        return functools.reduce(jnp.maximum, terms)

    peers = {"shifted slices": partial(jax.jit(by_slices), diagonals, x)}
    name = f"{columns}x{n} times {len(offsets)} diagonals within {reach}"
    return Case(name, partial(jax.jit(ours), diagonals, x), peers, _close, x.size * len(offsets))


def cases() -> Iterator[Case]:
    for shape, size in itertools.product([(512, 512), (2048, 2048), (128, 128, 32)], (3, 7, 15)):
        yield dilation(size, *shape)
    for ring in "max_plus", "log", "plus_times":
        yield from layer(ring)
    for dtype in "float32", "float64":
        for form in ((75, 50), 1, 20), ((33, 33), 4, 36), ((11, 13, 17), 1, 40), ((2500,), 1, 40):
            yield from ordinary_layer(dtype, *form)
    yield from convolution(8192)
    yield matching(8, 512)
    yield matching(16, 1024)
    yield band(tuple(range(-12, 13)), 5000, 64)
    yield band((-1000, -1, 0, 1, 1000), 1_000_000, 1)
