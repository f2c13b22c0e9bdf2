"""The primitive for a *routine*: an algorithm that is one custom call on CPU, and JAX elsewhere.

Closures and chains are routines. Each brings its own shapes, lowerings and derivative.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir

from contract.backends.cpu import call
from contract.backends.cpu.runtime.launch import Call
from contract.ir.program import Buffer
from contract.primitives import data_parallel, rules
from contract.primitives.program import vary_alike

Shapes = Sequence[tuple[int, ...]]

routine_p = rules.define(
    "semiring_routine",
    ("routine",),
    lambda *avals, routine: routine.results([x.shape for x in avals]),
)


class Portions(NamedTuple):
    """A routine's batch as `number` equal portions, which XLA may leave on different devices."""

    number: int
    routine: Routine
    """The routine of one portion."""
    arguments: Sequence[int | None]
    results: Sequence[int | None]
    """The axis that is cut in each array. With none, an argument is shared, and a result summed."""


class Routine(abc.ABC):
    """An algorithm on a batch of items. Subclasses are frozen dataclasses.

    Every argument has a leading axis, with an entry for each item. A routine may also take fewer
    entries, each of which is then shared by an equal run of consecutive items.
    """

    shares_under_vmap = False
    """True if an argument with one entry may keep just that entry under `vmap`."""
    skips_zeros = False
    """True if `jvp` takes None for a tangent that is known to be zero."""
    loops_over_batch = False
    """True if `plain_batch` has a loop over the batch, which XLA cannot leave cut by itself."""

    @abc.abstractmethod
    def results(self, shapes: Shapes) -> list[Buffer]:
        """The shapes and dtypes of a batch's results, from the shapes of its arguments."""

    @abc.abstractmethod
    def plain_batch(self, *arrays: Any) -> list[Any]:
        """The results of a batch, in JAX."""

    def cpu_call(self, shapes: Shapes) -> Call | None:
        """The custom call for arguments of these shapes, or None to use `plain_batch`."""
        return None

    def merged(self, arrays: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """The results, from the arguments and what the custom call wrote."""
        return outputs

    def portions(self, shapes: Shapes, devices: int) -> Portions:
        """How to divide the work among so many devices. By default each portion has some items."""
        arguments = [0 if shape[0] > 1 else None for shape in shapes]
        results = [0 if x.shape[0] > 1 else None for x in self.results(shapes)]
        return Portions(math.gcd(count_items(shapes), devices), self, arguments, results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        """The results and their tangents."""
        return jax.jvp(self.plain_batch, tuple(primals), tuple(tangents))

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        return list(routine_p.bind(*vary_alike(arrays), routine=self))


class ItemwiseRoutine(Routine):
    """A routine whose JAX form is written for one item."""

    @abc.abstractmethod
    def plain(self, *arrays: Any) -> Sequence[Any]:
        """The results of one item, in JAX."""

    def plain_batch(self, *arrays: Any) -> list[Any]:
        if all(len(x) == 1 for x in arrays):
            return [result[None] for result in self.plain(*(x[0] for x in arrays))]
        mapped = jax.vmap(self.plain, [None if len(x) == 1 else 0 for x in arrays])
        return list(mapped(*(x[0] if len(x) == 1 else x for x in without_runs(arrays))))


class LinearRoutine(Routine):
    """A routine that is linear in its last arguments, so that JAX can transpose it."""

    @property
    @abc.abstractmethod
    def linear(self) -> int:
        """How many arguments it is linear in."""

    @property
    @abc.abstractmethod
    def transposed(self) -> Routine:
        """The routine that takes the results' cotangents in place of those arguments."""


def without_runs(arrays: Sequence[Any]) -> list[Any]:
    """A batch's arguments, each with one entry or an entry for every item."""
    items = max(map(len, arrays))
    return [x if len(x) in (1, items) else jnp.repeat(x, items // len(x), 0) for x in arrays]


def count_items(shapes: Shapes) -> int:
    return max(shape[0] for shape in shapes)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, routine: Routine) -> Any:
    arrays = [x[None] if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(arrays, axes)]
    size = next(len(x) for x, at in zip(arrays, axes) if at is not None)
    outputs = routine.results([x.shape[1:] for x in arrays])
    if size == 0:
        return [jnp.zeros((0, *shape), dtype) for shape, dtype in outputs], [0] * len(outputs)

    def flat(x: Any) -> Any:
        if routine.shares_under_vmap and x.shape[:2] == (1, 1):
            return x[0]
        return jnp.broadcast_to(x, (size, *x.shape[1:])).reshape(size * x.shape[1], *x.shape[2:])

    results = routine(*map(flat, arrays))
    return [x.reshape(size, *shape) for x, (shape, _) in zip(results, outputs)], [0] * len(outputs)


def as_items(x: Any, batch: tuple[int, ...], rank: int) -> Any:
    """`x` with one axis before its last `rank`: the flattened `batch`, or 1 if it is shared."""
    leading, item = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
    if any(size != 1 for size in leading):
        x = jnp.broadcast_to(x, (*batch, *item))
    return x.reshape(-1, *item)


@rules.standard_promotion()
def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, routine: Routine) -> Any:
    primals = [jnp.asarray(x) for x in primals]
    given = [None if type(t) is ad.Zero else t for t in tangents]
    given = given if routine.skips_zeros else [ad.instantiate_zeros(t) for t in tangents]
    results, tangents = routine.jvp(primals, given)
    return results, rules.with_zeros(results, tangents)


@rules.standard_promotion()
def _transpose(cotangents: Sequence[Any], *arrays: Any, routine: LinearRoutine) -> Any:
    fixed, linear = arrays[: -routine.linear], arrays[-routine.linear :]
    results = routine.transposed(*fixed, *map(ad.instantiate_zeros, cotangents))
    wanted = [x if ad.is_undefined_primal(given) else None for x, given in zip(results, linear)]
    return [None] * len(fixed) + wanted


def _lower(ctx: Any, *operands: Any, routine: Routine, on_cpu: bool = False) -> Any:
    has_kernels = on_cpu and not ctx.module_context.lowering_parameters.for_export
    shapes, devices = [aval.shape for aval in ctx.avals_in], data_parallel.free_devices(ctx)
    if devices > 1 and (portions := routine.portions(shapes, devices)).number > 1:
        in_portions = functools.partial(_in_portions, routine, portions, has_kernels)
        return rules.lower_function(ctx, in_portions, operands)
    if (own := routine.cpu_call(shapes) if has_kernels else None) is None:
        return rules.lower_function(ctx, routine.plain_batch, operands)

    def merged(*xs: Any) -> Any:
        return routine.merged(xs[: len(operands)], xs[len(operands) :])[: len(ctx.avals_out)]

    written = [jax.core.ShapedArray(*buffer) for buffer in own.results]
    both = ctx.replace(avals_in=[*ctx.avals_in, *written])
    return rules.lower_function(both, merged, [*operands, *call.lower(ctx, operands, own)])


def _in_portions(
    routine: Routine, portions: Portions, has_kernels: bool, *arrays: Any
) -> list[Any]:
    """The results, in a form that gathers nothing if the batch is cut across devices."""
    number, portion, axes, result_axes = portions
    split = [data_parallel.split(x, axis, number) for x, axis in zip(arrays, axes)]
    if has_kernels and (own := portion.cpu_call([x.shape[1:] for x in split])):
        found = jax.vmap(portion.merged)(split, data_parallel.call_on_portions(own, split))
    elif routine.loops_over_batch:
        mapped = jax.vmap(portion.plain_batch, [None if axis is None else 0 for axis in axes])
        found = mapped(*(x if axis is None else y for x, y, axis in zip(arrays, split, axes)))
    else:
        return routine.plain_batch(*arrays)
    shapes = (x.shape for x in routine.results([x.shape for x in arrays]))
    return list(map(data_parallel.joined, found, result_axes, shapes))


rules.register_batching(routine_p, _batch)
ad.primitive_jvps[routine_p] = _jvp
ad.primitive_transposes[routine_p] = _transpose
mlir.register_lowering(routine_p, _lower)
mlir.register_lowering(routine_p, functools.partial(_lower, on_cpu=True), platform="cpu")
