"""Operands that are cut over Explicit mesh axes, whose layout is part of their type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from contract.equation import Equation


def sharding_of(x: Any) -> NamedSharding | None:
    """How `x` lies on a mesh, as far as that shows. A traced array shows only Explicit axes."""
    sharding = (
        jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    )
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def mesh_axes(entry: Any) -> tuple[str, ...]:
    """One entry of a `PartitionSpec` as a tuple of names."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def auto_region(
    function: Callable[..., Any], mesh: AbstractMesh, out_specs: Any
) -> Callable[..., Any]:
    """`function` with the layout inside it left to XLA, and its results typed by `out_specs`."""
    explicit = tuple(mesh.explicit_axes)

    def typed(spec: PartitionSpec) -> PartitionSpec:
        return PartitionSpec(*(tuple(a for a in mesh_axes(e) if a in explicit) for e in spec))

    def inside(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            if not explicit:
                return function(*arguments)
            specs = jax.tree.map(typed, out_specs)
            return jax.sharding.auto_axes(function, axes=explicit, out_sharding=specs)(*arguments)

    return inside


def with_auto_axes(
    body: Callable[..., Any], job: Any, equation: Equation, given: Any, *rest: Any
) -> Any:
    """`body(given, *rest)`, with the layout of everything inside it left to XLA."""
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(given)]
    cut = next((sharding for sharding in shardings if any(sharding.spec)), None)
    if cut is None:
        return body(given, *rest)
    with jax.sharding.use_abstract_mesh(cut.mesh):
        return jax.sharding.auto_axes(body, out_sharding=PartitionSpec())(given, *rest)
