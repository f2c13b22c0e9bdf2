"""The native code: every vector unit, memory safety, threads, and the FFI's layout."""

import ctypes
import dataclasses
import mmap
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import structured
from jax.sharding import PartitionSpec as P

import contract
from contract.backends.cpu.packing.permuting import NEARBY
from contract.backends.cpu.products import dense_option
from contract.backends.cpu.products.choice import choose
from contract.backends.cpu.runtime import ffi, handler, loading
from contract.backends.cpu.runtime.launch import DONE
from contract.backends.llvm import compiler, conversion
from contract.backends.llvm.builder import module_text
from contract.backends.target import UNITS, current_target
from contract.execution.step_builder import StepBuilder
from contract.ir.program import ProgramBuilder
from contract.ir.reducers.selection import Winning
from contract.ir.reducers.tangents import TangentSum

pytestmark = pytest.mark.cpu_only

# Each nest, at edges that no tile divides, in layouts that need each way of loading.
SHAPES = [
    ("ij,jk->ik", (37, 261), (261, 45)),
    ("jbi,kjb->kbi", (19, 3, 70), (23, 19, 3)),
    ("ij,j->i", (7, 203), (203,)),
    ("j,jk->k", (35,), (35, 1101)),
    ("bij,bjk->bik", (101, 3, 2), (101, 2, 3)),
    ("bij,bjk->bik", (9, 13, 11), (9, 11, 7)),
    ("abcd,dbe->ecab", (2, 3, 5, 2), (2, 3, 2)),
    ("jacd,jbd->abcd", (3, 5, 2, 2), (3, 3, 2)),
    ("ji,kj->ik", (195, 251), (243, 195)),
]


def target_of(name):
    with contract.backend(name):
        return current_target()


def problem(name, dtype, equation, *shapes):
    random = np.random.default_rng(5)
    operands = [reference.operand(random, name, shape, dtype, special=0) for shape in shapes]
    if np.dtype(dtype).kind == "f":
        operands = [(x + random.integers(0, 64, x.shape) / 16).astype(dtype) for x in operands]
    return operands, reference.einsum(name, equation, *operands, dtype=dtype)


def assert_equal_but_for_log(name, result, expected):
    """The error of a logarithm is absolute, since it is the relative error of the sum."""
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-14 * (name == "log"))


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(("name", "dtype"), [("max_plus", "f4"), ("min_plus", "i2"), ("log", "f8")])
def test_every_unit_gives_the_same_values(x64, unit, name, dtype):
    for equation, *shapes in SHAPES[: -1 if name == "log" else None]:
        operands, expected = problem(name, dtype, equation, *shapes)
        with contract.backend(unit):
            result = contract.einsum(equation, *operands, semiring=name)
        assert_equal_but_for_log(name, result, expected)


def program_of(equation, operands, name):
    sweep = StepBuilder(contract.plan(equation, *operands, semiring=name).schedule.contraction)
    return sweep.program(sweep.forward()).expanded()


def test_the_shapes_reach_every_nest():
    unit, names = target_of("avx2"), set()
    for equation, *shapes in SHAPES:
        program = program_of(equation, map(np.ones, shapes), "max_plus")
        names.add(re.sub(r" \d+x\d+", "", choose(program, program.folds[0], unit).name))
    assert names >= {"dense", "pruned or dense", "thin, across outputs", "thin, along the sum"}


def test_the_neon_code_compiles():
    llvm = compiler.llvm()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(
        features="+neon"
    )
    recipes = set()
    for equation, *shapes in SHAPES[2:]:
        program = program_of(equation, map(np.ones, shapes), "max_plus")
        recipes.add(choose(program, program.folds[0], target_of("neon")).recipes[0])
    for recipe in recipes:
        text = module_text([recipe.build(*recipe.arguments)])
        assert re.search(
            r"fadd\s+v\d+\.4s", machine.emit_assembly(compiler.optimised(text, machine))
        )
    runtime = module_text([handler.build_runtime()])
    assert "malloc" in machine.emit_assembly(compiler.optimised(runtime, machine))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "permutation"), [("f4", "vpermps"), ("f8", "vpermilpd")])
def test_nearby_lanes_are_one_load_and_a_permutation(x64, dtype, permutation):
    llvm, (equation, *shapes) = compiler.llvm(), SHAPES[-2]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("x86_64-unknown-linux-gnu").create_target_machine("haswell")
    program = program_of(equation, [np.ones(shape, dtype) for shape in shapes], "max_plus")
    launch = choose(program, program.folds[0], target_of("avx2"))
    assert NEARBY in launch.words[5:7]  # These are the modes of the two inputs.
    text = module_text([launch.recipes[0].build(*launch.recipes[0].arguments)])
    assert permutation in machine.emit_assembly(compiler.optimised(text, machine, lightly=True))


def guarded(shape, dtype, at_end):
    """An array that touches a page which faults on any access."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for start in 0, page + room:
        assert protect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    start = page + (room - size) * at_end
    return memory[start : start + size].view(dtype).reshape(shape)


def run_guarded(program, operands, unit, at_end):
    """Call the kernels directly, with every buffer beside a guard page."""
    signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
    buffers = [guarded(*buffer, at_end) for buffer in program.buffers]
    for buffer, operand in zip(buffers, operands):
        buffer[...] = operand
    for fold in program.folds:
        launch = choose(program, fold, target_of(unit))
        every = fold.inputs + fold.outputs
        views = np.array(
            [buffers[x.buffer].ctypes.data + x.offset * x.dtype.itemsize for x in every]
        )
        words = guarded(len(launch.words), np.int64, at_end)
        words[:] = launch.words
        kernel = signature(loading.kernel_address(launch.recipes[0]))
        for task in range(launch.tasks):
            assert kernel(views.ctypes.data, words.ctypes.data, task) == DONE
    return buffers[program.results[0]]


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("unit", ["kernels", "avx512"])
@pytest.mark.parametrize(("name", "dtype"), [("max_plus", "f4"), ("min_plus", "i2"), ("log", "f8")])
def test_kernels_stay_inside_their_buffers(x64, name, dtype, unit, at_end):
    for equation, *shapes in SHAPES:
        operands, expected = problem(name, dtype, equation, *shapes)
        program = program_of(equation, operands, name)
        assert_equal_but_for_log(name, run_guarded(program, operands, unit, at_end), expected)


@pytest.mark.parametrize("unit", ["kernels", pytest.param("avx512", marks=pytest.mark.slow)])
def test_the_stencil_nest_stays_inside_its_buffers(unit):
    random = np.random.default_rng(0)
    x, w, diagonals, y = (
        random.integers(-9, 9, shape).astype("f")
        for shape in ((150, 211), (7, 6), (4, 75), (3, 75))
    )
    cases = [("bi,ij->bj", structured.dense(y), structured.banded(diagonals, (-70, 0, 1, 9)))]
    for stride in 1, 2, 5:
        patches = structured.windows(x, (7, 6), (0, 1), (1, stride), (1, 1), ((6, 6), (5, 20)))
        cases.append(("hwpq,pq->hw", patches, structured.dense(w)))
    for equation, *operands in cases:
        program = program_of(equation, [x.given for x in operands], "max_plus")
        expected = structured.Terms("max_plus", equation, operands).value()
        for at_end in False, True:
            result = run_guarded(program, [x.stored for x in operands], unit, at_end)
            np.testing.assert_array_equal(result, expected)


def test_the_pruned_nest_stays_inside_its_buffers(x64, monkeypatch):
    """Rows with one entry are always worth pruning."""
    monkeypatch.setattr(dense_option, "THREADS", 1)
    a, b = np.full((531, 251), -np.inf), np.random.default_rng(0).random((243, 531))
    a[np.arange(251) * 2, np.arange(251)] = 1
    for at_end in False, True:
        result = run_guarded(program_of("ji,kj->ik", (a, b), "max_plus"), (a, b), "kernels", at_end)
        np.testing.assert_array_equal(result, 1 + b[:, :502:2].T)


def test_the_nest_by_winners_stays_inside_its_buffers():
    random, labels = np.random.default_rng(0), [(0, 1), (1, 2), (1,), (0, 2), (0, 2)]
    a, b, weights = (np.ones(shape, np.float32) for shape in ((4201, 53), (53, 37), (4201, 37)))
    winners = random.integers(-1, 53, weights.shape, np.int32)
    operands = a, b, np.arange(53, dtype=np.int32), winners, weights
    step = program_of("ij,jk->ik", (a, b), "max_plus").folds[0].reducer
    for kept, summed, axis in ((0, 1), (2,), 1), ((2, 1), (0,), 0):
        builder = ProgramBuilder([4201, 53, 37])
        views = [builder.array(own, x.dtype) for own, x in zip(labels, operands)]
        results = builder.fold(TangentSum(Winning(step, True), (0,)), views, kept, summed)
        program = builder.finish(5, results)
        assert choose(program, program.folds[0], target_of("avx2")).name == "by winners"
        for at_end in False, True:
            result = run_guarded(program, operands, "kernels", at_end)
            np.testing.assert_array_equal(result, (winners[..., None] == np.arange(53)).sum(axis))


def stored_as(program, dtype):
    """The program with its first argument stored in another dtype."""
    (fold,), dtype = program.folds, np.dtype(dtype)
    inputs = tuple(view if view.buffer else view._replace(dtype=dtype) for view in fold.inputs)
    buffers = (program.buffers[0]._replace(dtype=dtype), *program.buffers[1:])
    return dataclasses.replace(program, buffers=buffers, folds=(fold._replace(inputs=inputs),))


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        *((stored, "float32") for stored in ("bool", "int8", "uint32", "float16", "float64")),
        *((stored, "int32") for stored in ("bool", "uint8", "int64", "float32", jnp.bfloat16)),
        ("float16", "float64"),
        ("float32", "float64"),
    ],
)
def test_an_input_is_converted_as_it_is_loaded(x64, stored, wanted):
    random = np.random.default_rng(0)
    # These reach the dense nest, the nest along the sum, and scattered lanes across outputs.
    for equation, left, right in SHAPES[0], SHAPES[2], SHAPES[4]:
        a = random.uniform(0 if np.dtype(stored).kind == "u" else -120, 120, left)
        a = (a > 110 if stored == "bool" else a).astype(stored)
        b = random.integers(-3, 3, right).astype(wanted)
        program = stored_as(program_of(equation, (a.astype(wanted), b), "max_plus"), stored)
        assert conversion.why_unreadable(program.folds[0]) is None
        expected = reference.einsum("max_plus", equation, a.astype(wanted), b, dtype=wanted)
        np.testing.assert_array_equal(run_guarded(program, (a, b), "kernels", True), expected)


def test_a_stored_dtype_that_kernels_cannot_load_is_named():
    a = np.ones((9, 9), np.float32)
    program = stored_as(program_of("ij,jk->ik", (a, a), "max_plus"), jnp.float8_e5m2)
    assert conversion.why_unreadable(program.folds[0]) == "kernels have no float8_e5m2"


def test_eight_threads_at_once_get_the_same_bits():
    (a, b), expected = problem("max_plus", "f4", "ij,jk->ik", (200, 330), (330, 210))

    def work(shift):
        return [np.asarray(contract.matmul(a + shift, b, semiring="max_plus")) for _ in range(25)]

    with ThreadPoolExecutor(8) as pool:
        for shift, results in enumerate(pool.map(work, range(8), timeout=300)):
            assert all(np.array_equal(result, expected + shift) for result in results)


def test_eight_devices_at_once_get_the_same_bits():
    (a, b), expected = problem("max_plus", "f4", "ij,jk->ik", (8 * 64, 130), (130, 210))
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    product = jax.shard_map(
        lambda a, b: contract.matmul(a, b, semiring="max_plus"),
        mesh=mesh,
        in_specs=(P("x"), P()),
        out_specs=P("x"),
    )
    product = jax.jit(product)
    for result in [product(a, b) for _ in range(25)]:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler to read the header")
def test_the_ffi_structs_match_the_header(tmp_path):
    facts = {
        "XLA_FFI_API_MAJOR": ffi.API_VERSION[0],
        f"XLA_FFI_API_MINOR >= {ffi.API_VERSION[1]}": 1,
        "XLA_FFI_Extension_Metadata": ffi.METADATA_EXTENSION,
        "XLA_FFI_Error_Code_RESOURCE_EXHAUSTED": ffi.RESOURCE_EXHAUSTED,
    }
    for name, struct in ffi.STRUCTS.items():
        for field in (field for field, _ in struct._fields_ if not field.startswith("unused")):
            facts[f"offsetof(XLA_FFI_{name}, {field})"] = getattr(struct, field).offset
            facts[f"sizeof(((XLA_FFI_{name}*)0)->{field})"] = getattr(struct, field).size
    lines = [f'_Static_assert(({fact}) == {value}, "{fact}");' for fact, value in facts.items()]
    # Newer headers rename the first of the extension's parts, so its type is taken from its place.
    member = "((XLA_FFI_Metadata_Extension*)0)->extension_base"
    base = f"#define XLA_FFI_Extension_Base __typeof__({member})"
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', base, *lines])
    command = ["cc", "-fsyntax-only", "-x", "c", "-I", jax.ffi.include_dir(), "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def run_python(code, *arguments):
    root = Path(__file__).parents[4]
    done = subprocess.run(
        [sys.executable, *code, *arguments], cwd=root, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_without_llvm_it_warns_once_and_still_answers():
    script = """
import sys
sys.modules["llvmlite"] = None
import contract
a, b = [1] * 99 + [2], [4] * 99 + [5]
print([int(contract.matmul(a, b, semiring=s)) for s in ("max_plus", "min_plus")])
print(contract.plan("i->", a, semiring="max_plus").steps[0].reason)
"""
    done = run_python(["-W", "always::RuntimeWarning", "-c", script])
    assert done.stdout.startswith("[7, 5]\nkernels cannot be loaded")
    assert done.stderr.count("RuntimeWarning: kernels cannot be loaded") == 1


def test_one_of_several_processes_never_falls_back_alone(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(loading, "_failure", lambda: "kernels cannot be loaded")
    edges = np.ones((43, 43), np.float32)
    for function, operands in (contract.matmul, [edges, edges]), (contract.closure, [edges]):
        with pytest.raises(RuntimeError, match="on process 0, kernels cannot be loaded"):
            function(*operands, semiring="min_max")
        with contract.backend("plain"):
            assert function(*operands, semiring="min_max")[0, 1] == 1


@pytest.mark.slow
def test_the_persistent_cache_never_pairs_a_program_with_another_kernel(tmp_path):
    script = """
import sys, jax, jax.numpy as jnp, contract, semiring
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
toll = int(sys.argv[2])
mul = lambda a, b: a + b + toll
ring = semiring.Semiring("same", add=jnp.maximum, mul=mul, zero=-jnp.inf, one=-toll)
print(contract.matmul(jnp.ones((19, 19)), jnp.ones((19, 19)), semiring=ring)[0, 0])
"""
    printed = [run_python(["-c", script], str(tmp_path), toll).stdout for toll in "121"]
    assert printed == ["3.0\n", "4.0\n", "3.0\n"] and any(tmp_path.iterdir())


def test_one_kernel_serves_all_shapes():
    def target(m, k, n):
        product = jax.jit(lambda a, b: contract.matmul(a, b, semiring="min_plus"))
        return re.findall(
            r"@(semiring_[0-9a-f]{32})", product.lower(jnp.ones((m, k)), jnp.ones((k, n))).as_text()
        )

    assert len(target(40, 50, 60)) == 1 and target(40, 50, 60) == target(97, 130, 211)


@pytest.mark.slow
def test_the_demo_checks_its_product_and_names_the_kernel():
    printed = run_python(["-m", "contract", "100"]).stdout
    assert "dense" in printed and "equal NumPy's" in printed
