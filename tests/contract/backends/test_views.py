"""Hand-built programs with random affine views, on each back end, against NumPy's `as_strided`."""

import math

import gpu_emulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose

from contract.backends.cuda import launch
from contract.backends.target import Kernels, current_target
from contract.backends.xla.views import interpret
from contract.ir.program import Buffer, Fold, Program, View, row_major
from contract.ir.reducers.choice import reducer_for
from contract.primitives.program import run
from semiring import LOG, MAX_PLUS
from semiring.algebra import specialise

F32 = np.dtype("float32")
KINDS = ("dense", "offset", "transposed", "gapped", "broadcast", "diagonal", "windows", "narrow")


def strided(random, kind, buffer, labels, sizes):
    """A view of two labels, and a buffer that holds it."""
    m, n = (sizes[label] for label in labels)
    offset, gap = int(random.integers(1, 9)), int(random.integers(2, 4))
    if kind in ("dense", "narrow"):
        dtype = F32 if kind == "dense" else np.dtype(random.choice([jnp.float16, jnp.bfloat16]))
        return View(buffer, dtype, labels, (n, 1)), Buffer((m, n), dtype)
    if kind == "diagonal":
        return View(buffer, F32, labels, (n * n, n + 1)), Buffer((m, n, n), F32)
    strides = {
        "offset": (n, 1),
        "transposed": (1, m),
        "gapped": (n * gap + offset, gap),
        "broadcast": [(0, 1), (1, 0), (0, 0)][random.integers(3)],
        "windows": [(1, 1), (gap, 1), (1, gap), (2, 3)][random.integers(4)],
    }[kind]
    length = offset + (m - 1) * strides[0] + (n - 1) * strides[1] + gap
    return View(buffer, F32, labels, strides, offset), Buffer((length,), F32)


def random_program(seed, ring):
    """Two products fill one buffer between them, and a third fold sums a view of that buffer."""
    random = np.random.default_rng(seed)
    # Sums of 17 terms or more get a GPU kernel, and a product this wide may get a tiled one.
    m, depth, n = map(int, random.integers(17, 40, 3) if seed % 3 else random.integers(1, 6, 3))
    sizes, (i, j, k) = (m, depth, n), range(3)
    kinds = KINDS[seed % 8], KINDS[(seed + 4) % 8], random.choice(KINDS)
    pairs = zip(kinds, [(i, j), (j, k), (j, k)])
    (a, b, c), arguments = zip(*(strided(random, x, p, y, sizes) for p, (x, y) in enumerate(pairs)))
    shape, strides, offset = [
        ((2 * m * n,), (n, 1), m * n),  # The halves lie end to end,
        ((m, 2 * n), (2 * n, 1), n),  # side by side,
        ((m, n, 2), (2 * n, 2), 1),  # interleaved,
        ((2, n, m), (1, m), m * n),  # or transposed.
    ][seed % 4]
    halves = [View(3, F32, (i, k), strides, start) for start in (0, offset)]
    again = [*halves, View(3, F32, (i, k), (1, 1), m * n // 2), View(3, F32, (k, i), (m, 1), 1)]
    sums = View(4, F32, (i,), (1,))
    algebra = specialise(ring, (F32,))[0]
    folds = (
        Fold(reducer_for(algebra, 2, True), (a, b), (halves[0],), (j,)),
        Fold(reducer_for(algebra, 2, True), (a, c), (halves[1],), (j,)),
        Fold(reducer_for(algebra, 1, True), (again[random.integers(4)],), (sums,), (k,)),
    )
    return Program(sizes, (*arguments, Buffer(shape, F32), Buffer((m,), F32)), 3, folds, (3, 4))


def reference(program, arrays, cotangents, ring):
    """The results, and the gradients of their sum weighted by `cotangents`, in float64."""
    values = [np.zeros(math.prod(buffer.shape)) for buffer in program.buffers]
    values[: len(arrays)] = [np.float64(x).ravel() for x in arrays]

    def positions(view, labels):
        strides = [8 * view.stride_of.get(label, 0) for label in labels]
        every = np.arange(len(values[view.buffer]), dtype=np.int64)
        return as_strided(every[view.offset :], program.shape(labels), strides)

    tape = []
    for _, inputs, (output,), summed in program.folds:
        reads = [(view.buffer, positions(view, output.labels + summed)) for view in inputs]
        terms = sum(values[buffer][at] for buffer, at in reads)
        if ring is LOG:
            total = np.logaddexp.reduce(terms, -1)
            weights = np.exp(terms - total[..., None])
        else:
            total, weights = terms.max(-1), np.eye(terms.shape[-1])[terms.argmax(-1)]
        values[output.buffer][written := positions(output, output.labels)] = total
        tape.append((output.buffer, written, weights, reads))
    flows = [np.zeros_like(x) for x in values]
    for buffer, cotangent in zip(program.results, cotangents):
        flows[buffer] += cotangent.ravel()
    for output, written, weights, reads in reversed(tape):
        for buffer, at in reads:
            np.add.at(flows[buffer], at, weights * flows[output][written][..., None])
    return [values[buffer] for buffer in program.results], flows[: len(arrays)]


@pytest.fixture(params=["kernels", "plain", "emulator"])
def target(request, monkeypatch):
    kernels = Kernels.NONE if request.param == "plain" else Kernels.ALL
    if request.param != "emulator":
        yield current_target()._replace(kernels=kernels)
        return
    if jax.default_backend() != "cpu" or not gpu_emulator.AVAILABLE:
        pytest.skip("the emulator needs glibc, and the CPU as the default device")
    monkeypatch.setattr(launch, "launch", gpu_emulator.launch)
    with gpu_emulator.cuda_lowering_on_cpu():
        yield current_target()._replace(kernels=kernels)


def cases(quick):
    for seed in range(8):
        for ring in MAX_PLUS, LOG:
            marks = () if (seed, ring) in quick else pytest.mark.slow
            yield pytest.param(seed, ring, marks=marks, id=f"{seed}-{ring.name}")


def draw(random, buffers, *leading):
    """Small multiples of 1/8, which every dtype holds and adds exactly, so ties are ties."""
    return [(random.integers(-40, 40, (*leading, *x.shape)) / 8).astype(x.dtype) for x in buffers]


@pytest.mark.parametrize(("seed", "ring"), list(cases([(n, MAX_PLUS) for n in range(4)])))
def test_values_under_vmap(target, seed, ring):
    program, random = random_program(seed, ring), np.random.default_rng(seed)
    batches = draw(random, program.buffers[:3], 2)
    axes = [0 if (1 + seed % 7) >> position & 1 else None for position in range(3)]
    mapped = jax.jit(jax.vmap(lambda *xs: run(program, xs, target), axes))
    got = mapped(*(x[0] if axis is None else x for x, axis in zip(batches, axes)))
    for item in range(2):
        arrays = [x[0 if axis is None else item] for x, axis in zip(batches, axes)]
        for x, want in zip(got, reference(program, arrays, [], ring)[0], strict=True):
            assert_allclose(x[item].ravel(), want, rtol=0, atol=1e-5 * (ring is LOG))


@pytest.mark.parametrize(("seed", "ring"), list(cases([(2, MAX_PLUS), (3, LOG)])))
def test_values_and_gradients(target, seed, ring):
    program, random = random_program(seed, ring), np.random.default_rng(seed)
    arrays, cotangents = draw(random, program.buffers[:3]), draw(random, program.buffers[3:])

    @jax.jit
    def both(*xs):
        pullback = jax.vjp(lambda *ys: run(program, ys, target), *xs)[1]
        return run(program, xs, target), pullback(cotangents)

    results, gradients = both(*arrays)
    values, flows = reference(program, arrays, cotangents, ring)
    for got, want in zip(results, values, strict=True):
        assert_allclose(got.ravel(), want, rtol=0, atol=1e-5 * (ring is LOG))
    for got, want in zip(gradients, flows, strict=True):
        rounding = max(2 * float(jnp.finfo(got.dtype).eps), 1e-5 * (ring is LOG))
        assert_allclose(np.float64(got).ravel(), want, rtol=0, atol=rounding * abs(want).max())


@pytest.mark.parametrize("seed", range(15))
def test_xla_reads_a_view_of_any_rank_after_writes_to_parts_of_its_buffer(seed):
    random = np.random.default_rng(seed)
    sizes, rest = tuple(map(int, random.integers(1, 5, 5))), 120
    stride, copy = int(random.integers(1, 4)), reducer_for(specialise(LOG, (F32,))[0], 1, False)

    def view(buffer, labels, strides):
        """Label 0 is the buffer's own leading axis."""
        last = sum((sizes[k] - 1) * each for k, each in zip(labels, strides))
        return View(buffer, F32, (0, *labels), (rest, *strides), int(random.integers(rest - last)))

    # The buffer is written whole, then twice in part, and then read.
    writes = [View(3, F32, (0, 5), (rest, 1))]
    writes += [view(3, (1, 2), (stride, stride * sizes[1] + gap)) for gap in (0, 2)]
    labels = tuple(map(int, random.permutation(4)[: random.integers(5)] + 1))
    read = view(3, labels, tuple(map(int, random.integers(0, 10, len(labels)))))
    read = [read, read, read, *writes[1:]][seed % 5]
    sizes += (rest,)

    def dense(buffer, like):
        return View(buffer, F32, like.labels, row_major(tuple(sizes[k] for k in like.labels)))

    folds = [Fold(copy, (dense(i, x),), (x,), ()) for i, x in enumerate(writes)]
    folds.append(Fold(copy, (read,), (dense(4, read),), ()))
    buffers = [Buffer(tuple(sizes[k] for k in x.labels), F32) for x in (*writes, writes[0], read)]
    program, arrays = Program(sizes, tuple(buffers), 3, tuple(folds), (4,)), draw(random, buffers)
    memory = arrays[3].ravel()

    def window(x):
        return as_strided(memory[x.offset :], program.shape(x.labels), [4 * n for n in x.strides])

    for x, array in zip(writes, arrays):
        window(x)[...] = array
    (got,) = jax.jit(lambda xs: interpret(program, xs, lambda _, inputs: inputs))(arrays[:3])
    assert_allclose(got, window(read), rtol=0, strict=True)
