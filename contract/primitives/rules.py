"""What this package's JAX primitives have in common."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from contract.ir.program import Buffer


def define(
    name: str, parameters: Sequence[str], results: Callable[..., Iterable[Buffer]]
) -> Primitive:
    """A primitive whose results are the buffers `results(*avals, **parameters)`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    jitted = jax.jit(primitive.bind, static_argnames=parameters)

    def eagerly(*arrays: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(*arrays, **params)

    primitive.def_impl(eagerly)
    primitive.def_abstract_eval(lambda *avals, **p: typed_like(avals, results(*avals, **p)))
    return primitive


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """JAX's default promotion of dtypes and ranks. A user's strict settings are for their own code.

    A primitive's rules need it too, since JAX may run them after the public call has returned.
    """
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Set the rule for `vmap`. It is `rule(arrays, axes, **params)`, with some array mapped."""

    def batch(_: Any, arrays: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if all(axis is None for axis in axes):
            results = primitive.bind(*arrays, **params)
            return results, [None] * len(results) if primitive.multiple_results else None
        with standard_promotion():
            return rule(arrays, axes, **params)

    batching.fancy_primitive_batchers[primitive] = batch


@jax.custom_batching.custom_vmap
def in_any_item(flags: Any) -> Any:
    """True if any flag is, in any item of a `vmap`, so that a `cond` on it runs only one branch."""
    return flags.any()


in_any_item.def_vmap(lambda _size, _is_batched, flags: (in_any_item(flags), False))


def typed_like(avals: Sequence[Any], buffers: Iterable[Buffer]) -> list[Any]:
    """The types of results, on the arguments' mesh and varying as they do."""
    model = max(avals, key=lambda aval: not aval.sharding.mesh.empty)
    sharding = model.sharding.update(spec=PartitionSpec())

    @functools.cache  # A network's hundreds of results have few shapes.
    def typed(buffer: Buffer) -> Any:
        return jax.core.ShapedArray(*buffer, sharding=sharding, manual_axis_type=model.mat)

    return list(map(typed, buffers))


def with_zeros(results: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """Tangents as a JVP rule returns them, where None and those of integers are zero."""
    return [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None or t.dtype == jax.dtypes.float0 else t
        for x, t in zip(results, tangents)
    ]


def lower_function(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Lower a JAX function of the operands. At this depth their mesh types mean nothing."""
    avals_in, avals_out = (
        [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    with standard_promotion():
        return mlir.lower_fun(function)(
            ctx.replace(avals_in=avals_in, avals_out=avals_out), *operands
        )
