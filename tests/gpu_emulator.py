"""Runs a GPU kernel's own LLVM IR on the host, in place of its launch.

Each thread of a block is a glibc context that runs until its next barrier. They take turns, upwards
in even blocks and downwards in odd ones, so a missing barrier gives wrong values on every run.
Each access to memory is checked for its bounds and alignment, and each barrier for whether all
threads reach it. Shared memory and the results start as junk.
"""

import contextlib
import ctypes
import functools
import itertools
import platform
import re
import threading

import jax
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir

from contract.backends.cpu import host
from contract.backends.cuda import trial
from contract.backends.cuda.device import ENTRY, THREADS
from contract.backends.llvm.builder import Function, module_text
from contract.backends.llvm.memory import Pointer
from contract.primitives.program import fold_p, lower_cpu, lower_cuda

AVAILABLE = platform.libc_ver()[0] == "glibc"
FAULTS = {1: "an access out of bounds or misaligned", 2: "threads at different barriers"}

_THREAD, _BLOCK, _SITE, _VOTES, _VERDICT, _FAULT, _BODY, _ARRAYS, _SHARED, _BOUNDS = range(10)
_CONTEXT_WORDS, _STACK_BYTES, _JUNK = 1024, 1 << 16, 0x5A
_state = np.zeros(_BOUNDS + 512, np.int64)
_contexts = np.zeros((THREADS + 1, _CONTEXT_WORDS), np.int64)  # the last is the scheduler's
_stacks = np.zeros((THREADS, _STACK_BYTES), np.uint8)
_lock = threading.Lock()


def _function(name, arity):
    function = Function(name, arity)
    return function, Pointer.to(function.constant(_state.ctypes.data))


def _context(function, thread):
    return function.as_value(thread) * (8 * _CONTEXT_WORDS) + _contexts.ctypes.data


def _wait():
    """Stop at a barrier with a vote, and return whether any thread voted."""
    function, state = _function("emulator_wait", 2)
    state[_SITE], state[_VOTES] = function.args[0], state[_VOTES] | function.args[1]
    function.call("swapcontext", [_context(function, state[_THREAD]), _context(function, THREADS)])
    function.leave(state[_VERDICT])
    return function


def _check():
    """Return an address that may be used, or else note the fault and return a harmless one."""
    function, state = _function("emulator_check", 3)
    address, size, alignment = function.args
    with function.loop(0, state[_ARRAYS] * 2, 2) as i:
        inside = (address >= state[i + _BOUNDS]) & (address + size <= state[i + _BOUNDS + 1])
        with function.when(inside & (address % alignment).equals(0)):
            function.leave(address)
    state[_FAULT] = 1
    function.leave(_stacks.ctypes.data // 64 * 64 + 64)
    return function


def _schedule():
    function, state = _function("emulator_run", 1)
    with function.loop(0, function.args[0]) as block:
        state[_BLOCK] = block
        function.call("memset", [state[_SHARED], _JUNK, state[_BOUNDS + 1] - state[_SHARED]])
        with function.loop(0, THREADS) as thread:
            context = Pointer.to(_context(function, thread))
            function.call("getcontext", [context.address])
            context[1] = _context(function, THREADS)  # uc_link, then uc_stack
            context[2], context[4] = thread * _STACK_BYTES + _stacks.ctypes.data, _STACK_BYTES
            function.call("makecontext", [context.address, state[_BODY], 0])
        site = function.variable(1)
        with function.repeat(lambda: site.get().differs(0)):
            state[_VERDICT], state[_VOTES] = state[_VOTES], 0
            with function.loop(0, THREADS) as turn:
                thread = (block & 1).equals(0).select(turn, turn ^ (THREADS - 1))
                state[_THREAD], state[_SITE] = thread, 0
                swap = [_context(function, THREADS), _context(function, thread)]
                function.call("swapcontext", swap)
                with function.when((turn > 0) & state[_SITE].differs(site.get())):
                    state[_FAULT] = 2
                    function.leave(0)
                site.set(state[_SITE])
    return function


def _load(text, entry, symbols):
    return host.link(host.compile_soon(text).result(), entry, symbols)


@functools.cache
def _runtime():
    """The addresses of the emulator's own functions, by name."""
    libc = host.from_libc("getcontext", "makecontext", "swapcontext", "memset")
    functions = _wait(), _check(), _schedule()
    return {each.name: _load(module_text([each]), each.name, libc) for each in functions}


def _word(index):
    return f"i64* inttoptr (i64 {_state.ctypes.data + 8 * index} to i64*)"


def _devices_own():
    """The host's versions of what NVPTX provides."""
    registers = {"tid.x": _THREAD, "ctaid.x": _BLOCK, "ctaid.y": len(_state) - 1}
    for name, index in registers.items():
        yield f"""define i32 @host.read.ptx.sreg.{name}() {{
            %wide = load i64, {_word(index)}
            %value = trunc i64 %wide to i32
            ret i32 %value }}"""
    for name, relation in (("fmax", "ogt"), ("fmin", "olt")):
        yield f"""define float @host.{name}.nan.f(float %a, float %b) {{
            %wins = fcmp {relation} float %a, %b
            %best = select i1 %wins, float %a, float %b
            %nan = fcmp uno float %a, %b
            %value = select i1 %nan, float 0x7FF8000000000000, float %best
            ret float %value }}"""
    yield """declare i64 @emulator_check(i64, i64, i64)
        declare i64 @emulator_wait(i64, i64)
        define i32 @host.barrier(i64 %site, i32 %flag) {
            %vote = zext i32 %flag to i64
            %wide = call i64 @emulator_wait(i64 %site, i64 %vote)
            %verdict = trunc i64 %wide to i32
            ret i32 %verdict }"""


@functools.cache
def _compiled(module):
    """The address of a thread's body, and the bytes of shared memory."""
    numbers = itertools.count(1)

    def checked(match):
        before, kind, space, name, alignment = match.groups()
        new, pointer = f"%checked{next(numbers)}", f"{kind} {space}*"
        lanes, scalar = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", kind).groups(1)
        size = int(lanes) * ({"float": 4, "double": 8}.get(scalar) or int(scalar[1:]) // 8)
        return f"""{new}.0 = ptrtoint {pointer} {name} to i64
            {new}.1 = call i64 @emulator_check(i64 {new}.0, i64 {size}, i64 {alignment})
            {new} = inttoptr i64 {new}.1 to {pointer}
            {before}, {pointer} {new}, align {alignment}"""

    shared_bytes = int(re.search(r"@shared = .* \[(\d+) x i8\]", module)[1])
    arity = re.search(rf"@{ENTRY}\((.*)\) nounwind", module)[1].count("%")
    text = re.sub(r"(?m)^(!|declare .*@llvm\.nvvm\.|@shared).*$", "", module)
    text = re.sub(r"bitcast .* @shared to", f"inttoptr i64 {_shared().ctypes.data} to", text)
    text = re.sub(r"(?m)^(.*), (\w+|<.*>) (addrspace\(\d\))\* (\S+), align (\d+)$", checked, text)
    text = re.sub(
        r"call \w+ @llvm\.nvvm\.barrier0(?:\.or)?\((.*)\)",
        lambda match: f"call i32 @host.barrier(i64 {next(numbers)}, {match[1] or 'i32 0'})",
        text,
    )
    text = text.replace("@llvm.nvvm.", "@host.")
    loads = "".join(
        f"%a{i} = load i64, {_word(_BOUNDS + 2 + 2 * i)}\n"
        f"%p{i} = inttoptr i64 %a{i} to i8 addrspace(1)*\n"
        for i in range(arity)
    )
    arguments = ", ".join(f"i8 addrspace(1)* %p{i}" for i in range(arity))
    body = f"define void @body() {{\n{loads}call void @{ENTRY}({arguments})\nret void }}"
    text = text.replace(") nounwind {", ") noinline optnone nounwind {")  # compiles far quicker
    return _load("\n".join([text, *_devices_own(), body]), "body", _runtime()), shared_bytes


@functools.cache
def _shared():
    memory = np.zeros(1 << 16, np.uint8)
    return memory[-memory.ctypes.data % 16 :]


def run(module, blocks, inputs, outputs):
    """Run a kernel on NumPy arrays."""
    with _lock:
        schedule = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(_runtime()["emulator_run"])
        _state[_BODY], shared_bytes = _compiled(module)
        for output in outputs:
            output.reshape(-1).view(np.uint8)[:] = _JUNK
        arrays = [_shared()[:shared_bytes], *inputs, *outputs]
        bounds = [x.ctypes.data + end for x in arrays for end in (0, x.nbytes)]
        _state[_BOUNDS : _BOUNDS + len(bounds)] = bounds
        _state[[_ARRAYS, _SHARED, _FAULT, _VOTES]] = len(arrays), bounds[0], 0, 0
        schedule(blocks)
        if _state[_FAULT]:
            raise AssertionError(f"the kernel has {FAULTS[_state[_FAULT]]}")


def launch(module, blocks, arrays, results):
    """Stands in for the product's `launch`, on the CPU platform."""

    def callback(_, outputs, *inputs):
        run(module, blocks, list(map(np.asarray, inputs)), list(map(np.asarray, outputs)))

    return buffer_callback(callback, list(results))(*arrays)


@contextlib.contextmanager
def cuda_lowering_on_cpu():
    """The CPU platform takes the CUDA lowering, as if the trial had passed."""
    jax.clear_caches()
    mlir.register_lowering(fold_p, lower_cuda, platform="cpu")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trial, "failure", lambda: None)
            yield
    finally:
        mlir.register_lowering(fold_p, lower_cpu, platform="cpu")
        jax.clear_caches()
