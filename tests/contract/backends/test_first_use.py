"""What a process does once, and what it keeps. Each test runs in a new process."""

import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import jax, jax.numpy as jnp, numpy as np
import contract

def check_product(n, place=lambda x: x):
    a = np.random.default_rng(n).random((n, n), np.float32)
    got = contract.matmul(place(a), a, semiring="max_plus")
    assert (got == (a[:, :, None] + a).max(1)).all()

def check_closure(n):
    edges = np.random.default_rng(n).integers(1, 99, (n, n)).astype(np.float32)
    want = edges * (1 - np.eye(n))
    for k in range(n):
        want = np.minimum(want, want[:, k, None] + want[k])
    assert (contract.closure(edges, semiring="min_plus") == want).all()

def check_chain(n):
    steps = np.random.default_rng(n).integers(0, 99, (n, 9)).astype(np.float32)
    got = contract.chain(np.zeros(9), np.zeros((9, 9)), steps, semiring="max_plus")
    assert got == steps.max(1).sum()
"""


def run_python(script, before=""):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", before + PRELUDE + script]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, text=True, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


COUNTING = """
import collections, time, jax

def count(module, name):
    def slowly(first, *rest, real=getattr(module, name), **options):
        calls[name, first] += 1
        time.sleep(0.05)  # lets the other threads arrive
        return real(first, *rest, **options)
    setattr(module, name, slowly)

calls = collections.Counter()
count(jax.ffi, "register_ffi_target")
count(jax.ffi, "register_ffi_target_as_batch_partitionable")
jax.config.update("jax_num_cpu_devices", 2)
"""


@pytest.mark.slow
def test_threads_that_race_load_and_register_everything_once(monkeypatch):
    script = """
import threading
from concurrent.futures import ThreadPoolExecutor
from contract.backends.cpu import host

count(host, "optimised")
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x"))

def work(i):
    for check in check_product, check_closure, check_chain:
        together.wait()
        check(200 + i)
    together.wait()
    check_product(200 + 2 * i, lambda x: jax.device_put(x, rows))

together = threading.Barrier(2, timeout=120)
with ThreadPoolExecutor(2) as pool:
    list(pool.map(work, range(2)))
assert len({name for name, _ in calls}) == 3 and max(calls.values()) == 1
"""
    monkeypatch.setenv("SEMIRING_CACHE_DIR", "off")
    run_python(script, COUNTING)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_kernel_keeps_little_memory(monkeypatch):
    monkeypatch.setenv("SEMIRING_CACHE_DIR", "off")
    script = """
import mmap, semiring
from contract.backends.cpu import host
from contract.backends.cpu.runtime import modules, table

def link(code, entry, *rest, link=host.link):
    entries.append(entry)
    return link(code, entry, *rest)

def resident_after(numbers):
    for number in numbers:
        # Each semiring has other operations, and not only other constants.
        def mul(a, b):
            for bit in f"{number:04b}":
                a = a * b if bit == "1" else a - b
            return a + b
        ring = semiring.Semiring("own", add=jnp.maximum, mul=mul, zero=-jnp.inf, one=0)
        # Only lowered, since XLA keeps over a megabyte for any program that it compiles.
        jax.jit(lambda a: contract.matmul(a, a, semiring=ring)).lower(np.ones((64, 64), "f"))
        modules.load(list(table._waiting.values()))
    return np.array([int(open("/proc/self/statm").read().split()[1]), entries.count("kernel")])

entries, host.link = [], link
pages, kernels = -resident_after(range(4)) + resident_after(range(4, 16))
print(kernels, pages * mmap.PAGESIZE / kernels)
"""
    kernels, each = map(float, run_python(script).stdout.split())
    assert kernels >= 12 and each < 250_000


WINDOWS = """
import ctypes, mmap, os, warnings
import jax, numpy
jax.devices()

def library(name, *rest, real=ctypes.CDLL, **options):
    return real(os.fspath(name), *rest, **options)  # None is a TypeError there

ctypes.CDLL = library
for module, prefix in (os, "sysconf"), (os, "sched_"), (mmap, "MADV_"):
    for name in [name for name in vars(module) if name.startswith(prefix)]:
        delattr(module, name)
warnings.simplefilter("always", RuntimeWarning)
"""


@pytest.mark.slow
def test_the_plain_lowering_needs_nothing_that_windows_lacks():
    script = """
import types, shard
from contract.execution.tiles import limits

for check in check_product, check_closure, check_chain:
    check(40)
a = jnp.arange(1600.0).reshape(40, 40)
assert jax.grad(lambda a: contract.einsum("ij,jk->", a, a, semiring="max_plus"))(a)[-1, -1] == 2
assert shard.einsum("ij->", a, semiring="max_plus") == 1599
print(contract.plan("ij,jk->ik", a, a, semiring="log").steps[0].reason)

def memory_status(status):
    status[1] = 3 << 30
    return status[0] == ctypes.sizeof(status) == 64

ctypes.windll = types.SimpleNamespace()
ctypes.windll.kernel32 = types.SimpleNamespace(GlobalMemoryStatusEx=memory_status)
assert limits._host_memory() == 3 << 30
"""
    done = run_python(script, WINDOWS)
    assert done.stdout.startswith("kernels cannot be loaded")
    assert done.stderr.count("RuntimeWarning") == 1
