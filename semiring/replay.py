"""Runs a traced function again, inside or outside `shard_map`, wherever it was traced.

`eval_jaxpr` cannot: a jaxpr fixes the mesh axes over which each of its values varies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from semiring.expression import CALLS, CUSTOM_CALLS, LAYOUTS, callee


def vary_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, make each array vary over the mesh axes that any of them does."""
    varying = [jax.typeof(x).mat.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if own == union else jax.lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(arrays, varying)
    ]


def replay(jaxpr: Any, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args)))
    for equation in jaxpr.eqns:
        inputs = vary_alike([_read(values, atom) for atom in equation.invars])
        values.update(zip(equation.outvars, _apply(jaxpr, equation, inputs)))
    return [_read(values, atom) for atom in jaxpr.outvars]


def _read(values: dict[Any, Any], atom: Any) -> Any:
    return jnp.asarray(atom.val, atom.aval.dtype) if _is_literal(atom) else values[atom]


def _is_literal(atom: Any) -> bool:
    return isinstance(atom, Literal)


def _closed(program: Any, args: Sequence[Any]) -> list[Any]:
    return replay(getattr(program, "jaxpr", program), getattr(program, "consts", ()), args)


def _apply(jaxpr: Any, equation: Any, args: list[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    if primitive.name in LAYOUTS:
        return args
    if primitive.name in CALLS:
        return _closed(callee(equation), args)
    if primitive.name in CUSTOM_CALLS:
        return _with_own_derivative(jaxpr, equation, args)
    results = primitive.bind(*args, **equation.params)
    return results if primitive.multiple_results else [results]


def _with_own_derivative(jaxpr: Any, equation: Any, args: list[Any]) -> Sequence[Any]:
    """A `custom_jvp` or `custom_vjp` call, such as `jnp.logaddexp`, with its rule kept."""
    given = {atom: x for atom, x in zip(equation.invars, args) if not _is_literal(atom)}
    alone = jaxpr.replace(
        constvars=[],
        invars=list(given),
        outvars=equation.outvars,
        eqns=[equation],
        debug_info=jaxpr.debug_info._replace(arg_names=None, result_paths=None),
    )

    def original(*xs: Any) -> Any:
        return jax.core.eval_jaxpr(alone, (), *xs)

    if equation.primitive.name != "custom_jvp_call":
        return original(*given.values())

    @jax.custom_jvp
    def call(*xs: Any) -> Any:
        values = dict(zip(given, xs))
        return _closed(callee(equation), [_read(values, atom) for atom in equation.invars])

    @call.defjvp
    def rule(xs: Any, tangents: Any) -> Any:
        avals = tuple(atom.aval for atom in given)
        with jax.sharding.use_abstract_mesh(_mesh(avals)):
            traced = jax.make_jaxpr(lambda xs, tangents: jax.jvp(original, xs, tangents))(
                avals, tuple(aval.to_tangent_aval() for aval in avals)
            )
        results = _closed(traced, [*xs, *tangents])
        return results[: len(results) // 2], results[len(results) // 2 :]

    return call(*given.values())


def _mesh(avals: Sequence[Any]) -> Any:
    return max((aval.sharding.mesh for aval in avals), key=lambda mesh: not mesh.empty)
