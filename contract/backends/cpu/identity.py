"""What LLVM says about the host. It is kept on disk, so that cached code need not load LLVM."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import sys
from typing import NamedTuple

import numpy as np

from contract.backends.llvm.compiler import llvm
from contract.cache import disk, keys

_CPU_INFO = "/proc/cpuinfo"
_FIELDS = "vendor_id", "cpu family", "model", "stepping", "flags"
"""The fields that tell one x86 CPU from another. Others, such as the clock rate, vary."""


class Identity(NamedTuple):
    compiler: str
    """The versions of llvmlite and of LLVM."""
    triple: str
    cpu: str
    features: str
    """As LLVM takes them: "+avx2,-avx512f" and so on."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def identity() -> Identity:
    key = None if "llvmlite.binding" in sys.modules else _key()
    if (stored := disk.read(key)) is not None:
        return Identity(*json.loads(stored))
    found = _from_llvm()
    disk.write(key, json.dumps(found).encode())
    return found


def _from_llvm() -> Identity:
    import llvmlite

    binding, features = llvm(), ""
    with contextlib.suppress(RuntimeError):  # Where LLVM cannot ask, the CPU's name implies them.
        features = binding.get_host_cpu_features().flatten()
    compiler = repr((llvmlite.__version__, binding.llvm_version_info))
    return Identity(compiler, binding.get_process_triple(), binding.get_host_cpu_name(), features)


def _key() -> str | None:
    """A key for this CPU and this llvmlite, or None unless Linux describes an x86 CPU."""
    import llvmlite

    try:
        with open(_CPU_INFO, errors="replace") as file:
            rows = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
        first = {name.strip(): value for name, _, value in rows}
        # An emulator may offer less than Linux lists. NumPy has asked the CPU itself.
        cpu = [first[name] for name in _FIELDS], np.show_config("dicts")["SIMD Extensions"]
    except (OSError, KeyError):
        return None
    return keys.digest(repr((Identity._fields, llvmlite.__version__, llvmlite.__file__, cpu)))
