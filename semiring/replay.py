"""Runs a traced function again, inside or outside `shard_map`, wherever it was traced.

`eval_jaxpr` cannot do that, because a jaxpr fixes the mesh axes over which its values vary.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from semiring.expression import CALLS, CUSTOM_CALLS, LAYOUTS, callee
from semiring.high_product import is_mulhi, semiring_mulhi


def vary_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, make each array vary over the mesh axes that any of them does."""
    varying = [jax.typeof(x).mat.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if own == union else jax.lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(arrays, varying)
    ]


def replay(jaxpr: Any, constants: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """The results of `jaxpr`. `constants` are its closed-over values, then perhaps its literals."""
    given = iter(constants)
    values = dict(zip(jaxpr.constvars, given)) | dict(zip(jaxpr.invars, args))

    def read(atom: Any) -> Any:
        if is_literal(atom):
            return jnp.asarray(next(given, atom.val), atom.aval.dtype)
        return values[atom]

    for equation in jaxpr.eqns:
        inputs = vary_alike(list(map(read, equation.invars)))
        values.update(zip(equation.outvars, _apply(jaxpr, equation, inputs)))
    return list(map(read, jaxpr.outvars))


def is_literal(atom: Any) -> bool:
    return isinstance(atom, Literal)


def _closed(program: Any, args: Sequence[Any]) -> list[Any]:
    return replay(getattr(program, "jaxpr", program), getattr(program, "consts", ()), args)


def _apply(jaxpr: Any, equation: Any, args: list[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    if primitive.name in LAYOUTS:
        return args
    if is_mulhi(equation):
        return [semiring_mulhi(*args)]
    if primitive.name in CALLS:
        return _closed(callee(equation), args)
    if primitive.name in CUSTOM_CALLS:
        return _with_own_derivative(jaxpr, equation, args)
    results = primitive.bind(*args, **equation.params)
    return results if primitive.multiple_results else [results]


def derivative(jaxpr: Any, equation: Any) -> Any:
    """The rule of a `custom_jvp` or `custom_vjp` call, traced on primals and (co)tangents."""
    function, avals = _alone(jaxpr, equation), tuple(atom.aval for atom in equation.invars)

    def forward(xs: Any, tangents: Any) -> Any:
        return jax.jvp(function, xs, tangents)

    def backward(xs: Any, cotangents: Any) -> Any:
        return jax.vjp(function, *xs)[1](list(cotangents))

    is_forward = equation.primitive.name == "custom_jvp_call"
    changing = equation.invars if is_forward else equation.outvars
    mesh = max((aval.sharding.mesh for aval in avals), key=lambda mesh: not mesh.empty)
    with jax.sharding.use_abstract_mesh(mesh):
        changes = tuple(atom.aval.to_tangent_aval() for atom in changing)
        return jax.make_jaxpr(forward if is_forward else backward)(avals, changes)


def _alone(jaxpr: Any, equation: Any) -> Callable[..., Any]:
    """One equation of `jaxpr` as a function of all its inputs."""
    inputs = [Var(atom.aval) for atom in equation.invars]
    alone = jaxpr.replace(
        constvars=[],
        invars=inputs,
        outvars=equation.outvars,
        eqns=[equation.replace(invars=inputs)],
        debug_info=jaxpr.debug_info._replace(arg_names=None, result_paths=None),
    )
    return lambda *xs: jax.core.eval_jaxpr(alone, (), *xs)


def _with_own_derivative(jaxpr: Any, equation: Any, args: list[Any]) -> Sequence[Any]:
    """A `custom_jvp` or `custom_vjp` call, such as `jnp.logaddexp`, with its rule kept."""
    if equation.primitive.name != "custom_jvp_call":
        return _alone(jaxpr, equation)(*args)

    @jax.custom_jvp
    def call(*xs: Any) -> Any:
        return _closed(callee(equation), xs)

    @call.defjvp
    def rule(xs: Any, tangents: Any) -> Any:
        results = _closed(derivative(jaxpr, equation), [*xs, *tangents])
        return results[: len(results) // 2], results[len(results) // 2 :]

    return call(*args)
