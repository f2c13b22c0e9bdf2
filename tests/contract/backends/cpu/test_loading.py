"""What a new process compiles, and when. None of that ever changes a value."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]
PRELUDE = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 8)
import contract, semiring
from contract.backends.cpu import host
from contract.backends.cpu.runtime import modules
from contract.cache import keys

keys._IMPORTED += keys._IMPORT_SECONDS  # The source may have been checked out a moment ago.
compiled, written = [], []
host.optimised = lambda x, *y, real=host.optimised, **z: compiled.append(x) or real(x, *y, **z)
modules.module_text = lambda x, real=modules.module_text: written.append(x[0].name) or real(x)

a = np.random.default_rng(0).random((160, 160), np.float32)
spoilt = np.where(a > 0.999, np.float32("nan"), a)

def square(x, ring="max_plus"):
    return contract.matmul(x, x, semiring=ring)

def check(got, x, mul=np.add):
    np.testing.assert_array_equal(got, mul(x[:, :, None], x).max(1))
"""
COUNTS = "\nprint([len(compiled), written.count('kernel')])"

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIRING_CACHE_DIR", str(tmp_path))
    return tmp_path / "semiring-kernels"


def start(script, root=ROOT):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", PRELUDE + script + COUNTS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=root, text=True, **pipes)


def finish(process):
    """The lines that it printed. One of them has the modules compiled and the kernels written."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0 and "Traceback" not in errors, errors
    return output.splitlines()


def counts(script, root=ROOT):
    return json.loads(finish(start(script, root))[-1])


def test_processes_fill_one_cache_and_the_next_compiles_only_what_is_damaged(folder):
    script = "check(square(a), a); check(square(spoilt), spoilt)"
    for process in [start(script), start(script)]:
        finish(process)
    assert counts(script) == [0, 0]
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert min(counts(script)) >= 2


def test_a_new_process_traces_no_built_in_reducer_again():
    script = """
from contract.ir import tracing

traces, real = [], tracing.trace_method
tracing.trace_method = lambda *x: traces.append(x) or real(*x)
terms = np.float64(a)[:, :, None] + a
weights = np.exp(terms - np.logaddexp.reduce(terms, 1, keepdims=True))
got = jax.grad(lambda x: square(x, "log").sum())(a)
np.testing.assert_allclose(got, weights.sum(2) + weights.sum(0), rtol=1e-4)
print(len(traces))
"""
    assert [int(finish(start(script))[0]) > 0 for _ in range(2)] == [True, False]


def test_no_kernel_is_taken_for_another_constant_cpu_or_source(tmp_path):
    script = """
ring = semiring.Semiring(
    "own", add=jnp.maximum, mul=lambda x, y: jnp.minimum(x + y, {0}), zero=-jnp.inf, one=0
)
check(square(a, ring), a, lambda x, y: np.minimum(x + y, np.float32({0})))
"""
    copy = tmp_path / "copy"
    for package in "contract", "semiring":
        shutil.copytree(ROOT / package, copy / package)
    everything, _ = counts(script.format(1.5), copy)
    assert 0 < counts(script.format(1.25), copy)[0] < everything
    other_cpu = "host.llvm().get_host_cpu_name = lambda: 'generic'"
    assert counts(other_cpu + script.format(1.5), copy)[0] == everything
    source = copy / "contract/backends/llvm/builder.py"
    source.write_text(source.read_text().replace("%v", "%w"))
    assert counts(script.format(1.5), copy)[0] == everything


def test_a_fallback_is_compiled_once_and_only_when_data_needs_it(monkeypatch):
    monkeypatch.setenv("SEMIRING_CACHE_DIR", "off")
    script = """
from concurrent.futures import ThreadPoolExecutor

batch = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x"))
run = jax.jit(lambda xs: jax.lax.map(square, xs.swapaxes(0, 1)))
stacked = lambda x: jax.device_put(np.broadcast_to(x, (2, 3, *x.shape)), batch)
check(run(stacked(a))[2, 1], a)
before = len(compiled)
with ThreadPoolExecutor(3) as pool:
    for result in pool.map(run, [stacked(spoilt)] * 3):
        check(result[2, 1], spoilt)
assert len(compiled) == before + 1
"""
    counts(script)


def test_a_full_transition_matrix_never_compiles_the_kernel_for_bands():
    script = """
def check_chain(transition):
    state = a[0]
    for step in a[1:9]:
        state = (state[:, None] + transition).max(0) + step
    got = contract.chain(np.zeros(160), transition, a[:9], semiring="max_plus")
    np.testing.assert_allclose(got, state.max(), rtol=1e-6)

check_chain(a)
before = len(compiled)
check_chain(np.where(abs(np.subtract.outer(*[np.arange(160)] * 2)) < 3, a, -np.inf))
assert len(compiled) == before + 1
"""
    counts(script)


def test_nothing_that_waits_for_a_result_keeps_its_fallback_from_loading():
    script = """
import ctypes, faulthandler, gc, os, pickle, signal, time
from contract.backends.cpu.runtime import table

def slowly(wanted, real=modules.load):
    time.sleep(0.02)
    loads.append(real(wanted))

def interrupt(x):
    try:
        os.kill(os.getpid(), signal.SIGINT)
        x.block_until_ready()
        time.sleep(60)
    except KeyboardInterrupt:
        pass

faulthandler.dump_traceback_later(240, exit=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
mesh = jax.sharding.Mesh(jax.devices("cpu")[:8], "x")
on_each = jax.shard_map(square, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
# XLA runs a program that looks cheap on the caller's thread, so these have a costly part.
costly = lambda x: x + 0 * jax.lax.fori_loop(0, 9, lambda _, y: jnp.tanh(y @ a), a)
runs = [jax.jit(lambda x, f=f: f(costly(x))) for f in (square, on_each)]
donate = jax.jit(lambda x: x + 1, donate_argnums=0)
for run, unused in zip(runs, ["min_plus", "max_min"]):
    run(a).block_until_ready()
    modules.load = slowly
    for meanwhile in [
        lambda x: square(a, unused), np.asarray, pickle.dumps, donate, interrupt,
        lambda x: memoryview(x.addressable_data(0)),
        lambda x: np.from_dlpack(x.addressable_data(0)),
        lambda x: [run(spoilt) for _ in range(40 if run is runs[0] else 4)][-1].block_until_ready(),
        lambda x: (x.delete(), gc.collect()),
    ]:
        loads = []
        for slot in table._waiting:
            ctypes.c_int64.from_address(slot).value = 0
        meanwhile(result := run(spoilt))
        check(run(spoilt) if result.is_deleted() else result, spoilt)
        assert loads
"""
    counts(script)


def test_a_fallback_that_cannot_be_loaded_is_an_error_and_is_tried_again():
    script = """
import sys
square(a).block_until_ready()
link, host.link, sys.unraisablehook = host.link, None, lambda _: None
try:
    square(spoilt).block_until_ready()
except (jax.errors.JaxRuntimeError, ValueError) as error:
    print(error)
host.link = link
check(square(spoilt), spoilt)
"""
    assert "could not be loaded" in finish(start(script))[0]


@pytest.mark.parametrize("delay", [10, 1500])
def test_a_process_may_exit_during_or_before_the_loading_of_a_fallback(delay):
    script = f"""
import time
late = lambda: jax.lax.fori_loop(0, {delay}, lambda _, y: jnp.tanh(y @ a), a)
run = jax.jit(lambda x: square(x + 0 * late()))
run(a).block_until_ready()
modules.load = lambda wanted, real=modules.load: (time.sleep(0.2), real(wanted))
result = run(spoilt)
"""
    counts(script)


def test_kernels_load_in_a_handler_at_exit():
    handler = "lambda: print(check(square(spoilt), spoilt), square(a, 'min_plus').shape)"
    command = [sys.executable, "-c", f"import atexit; atexit.register({handler})" + PRELUDE]
    command[-1] += "square(a).block_until_ready()"
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=300)
    assert done.stdout == "None (160, 160)\n", done.stderr


def test_a_fallback_loads_in_a_worker_that_has_dropped_the_handlers_at_exit():
    counts("import atexit; atexit._clear(); check(square(spoilt), spoilt)")


def test_a_child_that_is_forked_while_another_thread_compiles_can_compile():
    script = """
import os, signal, threading, time, warnings
from contract.backends.cpu.runtime import guard, loading
from contract.backends.cpu.runtime.launch import Recipe

def slowly(*arguments, real=host.link):
    is_compiling.set()
    time.sleep(0.2)
    return real(*arguments)

is_compiling, host.link = threading.Event(), slowly
threading.Thread(target=loading.kernel_address, args=[Recipe(guard._build, (0,))]).start()
is_compiling.wait()
warnings.simplefilter("ignore")
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(not loading.kernel_address(Recipe(guard._build, (1,))))
assert os.waitpid(child, 0)[1] == 0
"""
    counts(script)
