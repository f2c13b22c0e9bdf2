"""Recipes that could give other code have other keys, and those with unknown parts have none."""

import dataclasses
import os
import time

import jax
import jax.numpy as jnp
import numpy as np

import semiring
from contract.backends.cpu.products import across, along
from contract.backends.cpu.runtime.launch import Recipe
from contract.backends.llvm.roles import Role
from contract.backends.target import UNITS
from contract.cache import keys
from contract.ir.program import Buffer
from semiring.algebra import specialise
from semiring.builtins import LOG, MAX_PLUS
from semiring.expression import trace

F16, F32, F64 = map(np.dtype, ("float16", "float32", "float64"))


def key(*arguments, build=across.build):
    return keys.of_call("text", (Recipe(build, arguments),))


def values():
    functions = lambda x: x + 1, lambda x: x + 2, lambda x: x * 0.0, lambda x: x * -0.0, jnp.exp
    algebras = [specialise(ring, (d,))[0] for ring in (LOG, MAX_PLUS) for d in (F16, F32)]
    return [
        *algebras,
        # This form is a user's own, and has no key, if that came first with the same arithmetic.
        *(algebra.for_einsum for algebra in algebras if algebra.for_einsum.name == algebra.name),
        *(None, 0, 0.0, -0.0, False, "0", b"0", np.int32(0), np.float32(0), F32, F64, "float32"),
        *((), ((),), (1, 2), range(1, 3), ((1,), 2), ((1, 2),), ((), F32), Buffer((), F32), *Role),
        *(*UNITS.values(), dataclasses.replace(UNITS["avx2"], widest_tile=2)),
        *(trace(function, [F32]) for function in functions),
    ]


def test_keys_are_equal_just_for_the_same_values():
    found = list(map(key, values()))
    assert found == list(map(key, values()))
    found += [key(None, build=along.build)]
    with jax.enable_x64():
        found += [key(None)]
    assert None not in found and len(set(found)) == len(found)


def test_what_is_not_plain_data_of_ours_has_no_key():
    own = dataclasses.make_dataclass("Own", [], frozen=True)
    rings = [
        semiring.Semiring(name, add=jnp.maximum, mul=lambda a, b: a + 2 * b, zero=-np.inf, one=0)
        for name in ("own", "max_plus")
    ]
    for value in (
        *(specialise(ring, (F32,))[0] for ring in rings),
        own(),
        object(),
        key,
        lambda: 0,
        np.zeros(2),
        [1],
        {1: 2},
    ):
        assert key((1, value)) is None


def test_a_source_file_that_changes_after_the_import_is_noticed(tmp_path, monkeypatch):
    (path := tmp_path / "module.py").write_text("")
    monkeypatch.setattr(keys, "_FILES", [path])
    monkeypatch.setattr(keys, "_IMPORTED", time.time() + 60)
    assert keys.source_is_unchanged()
    monkeypatch.setattr(keys, "_IMPORTED", time.time() - 60)
    os.utime(path, (0, 0))
    assert not keys.source_is_unchanged()
