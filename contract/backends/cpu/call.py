"""Lowers a whole program to one custom call on CPU.

It chooses a launch for each fold, compiles their kernels, places the temporary buffers in an arena,
and encodes all that as the call's one attribute.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from contract.backends.cpu.deep_sums import split_deep
from contract.backends.cpu.products.choice import choose, is_network
from contract.backends.cpu.runtime import handler, loading, loop
from contract.backends.cpu.runtime.arena import ALIGNMENT, lay_out
from contract.backends.cpu.runtime.launch import Call, Launch, Recipe, fallbacks
from contract.backends.target import Target
from contract.ir.loop import Loop
from contract.ir.program import Buffer, Fold, Program
from semiring.caching import Cache

_network_launches: Cache[Launch] = Cache(4096)
"""The questions about one network share many folds, and so do networks of the same kind."""


def scratch_bytes(program: Program) -> int:
    """The bytes of temporary buffers that the program's call asks XLA for."""
    arena = lay_out(_staged(program))[1]
    # Beside an arena the results are a tuple, whose table of pointers XLA counts too.
    return arena and arena + -(-8 * (len(program.results) + 1) // ALIGNMENT) * ALIGNMENT


@functools.lru_cache(maxsize=4)
def _staged(program: Program) -> Program:
    """This is cached since a program's memory is estimated just before it is lowered."""
    return split_deep(program.expanded())


def prepare(
    program: Program, target: Target, choose: Callable[[Program, Fold, Target], Launch] = choose
) -> Call:
    """Compile the kernels of an expanded program, and encode its launches."""
    # A network has thousands of folds, and most are like an earlier one.
    chosen: dict[Hashable, tuple[Launch, list[int]]] = {}
    numbers: dict[Recipe, int] = {}

    def encoded(program: Program) -> list[handler.Encoded]:
        ends = (*range(program.arity), *program.results)
        places = {buffer: (slot, 0) for slot, buffer in enumerate(ends)}
        places |= {buffer: (len(ends), offset) for buffer, offset in lay_out(program)[0].items()}
        launches = []
        for fold in program.folds:
            if (known := chosen.get(key := program.likeness(fold))) is None:
                if isinstance(fold.reducer, Loop):
                    launch = loop.launch(program, fold, encoded(fold.reducer.body))
                elif is_network(program) and not fold.is_stencil:
                    own = functools.partial(choose, program, fold, target)
                    launch = _network_launches.get((key, target, choose), own)
                else:
                    launch = choose(program, fold, target)
                kernels = [numbers.setdefault(recipe, len(numbers)) for recipe in launch.recipes]
                known = chosen[key] = launch, kernels
            launch, kernels = known
            views: list[tuple[int, int, int]] = []
            for buffer, _, _, _, offset, _ in fold.inputs + fold.outputs:
                slot, start = places[buffer]
                views.append((slot, start + offset * program.buffers[buffer].dtype.itemsize, 0))
            launches.append(handler.encode_launch(launch.tasks, kernels, views, launch.words))
        return launches

    arena_bytes, launches = lay_out(program)[1], encoded(program)
    results = [program.buffers[buffer] for buffer in program.results]
    results += [Buffer((arena_bytes,), np.dtype("uint8"))] * bool(arena_bytes)
    words = handler.encode_call(launches, results)
    later = fallbacks([launch for launch, _ in chosen.values()])
    return Call(loading.ffi_target(tuple(numbers), later), words, results)


def for_program(program: Program, target: Target) -> Call:
    return prepare(_staged(program), target)


def lower(ctx: Any, operands: Sequence[Any], call: Call, repeats: int | None = None) -> list[Any]:
    """Emit the call. With `repeats`, all buffers have a leading axis that XLA may cut up."""
    leading, words, extra = () if repeats is None else (repeats,), call.words, None
    types = {x: jax.core.ShapedArray((*leading, *x.shape), x.dtype) for x in set(call.results)}
    avals = list(map(types.__getitem__, call.results))
    if repeats is not None:
        sizes = [x.size * x.dtype.itemsize // repeats for x in (*ctx.avals_in, *avals)]
        words, extra = handler.repeated(words, sizes), _partitionable(repeats, ctx.avals_in, avals)
    rule = jax.ffi.ffi_lowering(call.ffi_target, extra_attributes=extra)
    return list(rule(ctx.replace(avals_out=avals), *operands, words=words))


def _partitionable(size: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[str, Any]:
    """Attributes that let XLA cut every buffer along its first axis, and along no other."""
    names: list[str] = []

    def factor() -> str:
        """Shardy names its factors i to z, and then z_1 onwards."""
        names.append(chr(ord("i") + len(names)) if len(names) < 18 else f"z_{len(names) - 17}")
        return names[-1]

    def mapping(avals: Sequence[Any]) -> str:
        lists = (", ".join([names[0], *(factor() for _ in aval.shape[1:])]) for aval in avals)
        return ", ".join(f"[{axes}]" for axes in lists)

    factor()
    rule = f"({mapping(inputs)})->({mapping(outputs)})"
    sizes = ", ".join(f"{name}={1 if i else size}" for i, name in enumerate(names))
    return {
        "sdy.sharding_rule": mlir.ir.Attribute.parse(
            f"#sdy.op_sharding_rule<{rule} {{{sizes}}}, custom>"
        ),
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
    }
