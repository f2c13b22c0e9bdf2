"""Operands that are cut over Explicit mesh axes, whose layout is part of their type."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from contract.planning.equation import Equation

MeshAxes = tuple[str, ...]


def sharding_of(x: Any) -> NamedSharding | None:
    """The sharding of `x` on a mesh, if it has one. A traced array shows only Explicit axes."""
    sharding = (
        jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    )
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def mesh_axes(entry: Any) -> MeshAxes:
    """One entry of a `PartitionSpec` as a tuple of names."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def cuts_of(
    equation: Equation, specs: Mapping[int, PartitionSpec], labels: Container[int]
) -> dict[int, MeshAxes]:
    """The mesh axes along which the operands at these positions are cut, for each of `labels`.

    An axis goes to the first label that has it.
    """
    cuts: dict[int, MeshAxes] = {}
    taken: set[str] = set()
    (layouts, hidden), shapes = equation.layouts(), equation.stored_shapes
    for i, spec in specs.items():
        # Of what is structured, only an axis that a label runs along wholly passes its cut on.
        axes = (
            layouts[i].whole_labels(equation.sizes + hidden) if i in layouts else equation.axes[i]
        )
        for label, size, entry in zip(axes, shapes[i], spec):
            if label is None:
                continue
            own, known = mesh_axes(entry), cuts.get(label, ())
            finer = own[len(known) :]
            is_new = finer and own[: len(known)] == known and taken.isdisjoint(finer)
            if is_new and size > 1 and label in labels:
                cuts[label] = own
                taken.update(own)
    return cuts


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


def _explicit_mesh(arrays: Any) -> AbstractMesh | None:
    """The arrays' mesh, if it has Explicit axes. Under `vmap` it may cut an axis that is hidden."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def batch_cuts(rank: int, *operands: tuple[Any, int]) -> list[MeshAxes]:
    """The Explicit axes that cut each of `rank` batch axes, against which the operands broadcast.

    Each operand is a pytree, with the number of axes that its arrays have behind the batch. A mesh
    axis goes to the first operand that has it.
    """
    cuts: list[MeshAxes] = [()] * rank
    for tree, behind in operands:
        for x in jax.tree.leaves(tree):
            spec = tuple(jax.typeof(x).sharding.spec)
            count = jnp.ndim(x) - behind
            for axis, own in zip(range(-count, 0), map(mesh_axes, spec)):
                if not cuts[axis] and set(own).isdisjoint(itertools.chain(*cuts)):
                    cuts[axis] = own
    return cuts


def with_batch_cut(
    body: Callable[..., Any], cuts: Sequence[MeshAxes], *arguments: Any, before: Any = 0
) -> Any:
    """`body(*arguments)`, with the layout inside it left to XLA, and its results cut by `cuts`.

    `before` counts the axes in front of their batch: one number, or a tuple with one for each.
    """
    if (mesh := _explicit_mesh(arguments)) is None:
        return body(*arguments)
    specs = jax.tree.map(lambda count: PartitionSpec(*[None] * count, *cuts), before)
    return auto_region(body, mesh, specs)(*arguments)


def with_cuts_kept(body: Callable[..., Any], scalar: Any, arrays: list[Any]) -> Any:
    """`body(scalar, arrays)`, which gives a list of results that are cut as the arrays are."""
    if (mesh := _explicit_mesh(arrays)) is None:
        return body(scalar, arrays)
    return auto_region(body, mesh, [jax.typeof(x).sharding.spec for x in arrays])(scalar, arrays)


def with_auto_axes(
    body: Callable[..., Any], per_operand: bool, equation: Equation, given: Any, *rest: Any
) -> Any:
    """`body(given, *rest)`, with its results cut along the labels that the operands are cut on."""
    mesh = _explicit_mesh((given, rest))
    if mesh is None:
        return body(given, *rest)
    specs = [jax.typeof(jax.tree.leaves(x)[0]).sharding.spec for x in given]
    if per_operand:
        return like_operands(body, mesh, specs)(given, *rest)
    cuts = cuts_of(equation, dict(enumerate(specs)), equation.output_axes)
    output = PartitionSpec(*(cuts.get(label) for label in equation.output_axes))
    return like_output(body, mesh, output)(given, *rest)


def like_output(function: Callable[..., Any], mesh: AbstractMesh, spec: PartitionSpec) -> Any:
    """`auto_region` in which `spec` cuts the last axes of each result. Draws have more in front."""

    def aligned(x: Any) -> PartitionSpec:
        return PartitionSpec(*[None] * (x.ndim - len(spec)), *spec)

    return _cut_by(functools.partial(jax.tree.map, aligned) if any(spec) else None, function, mesh)


def like_operands(
    function: Callable[..., Any], mesh: AbstractMesh, specs: Sequence[PartitionSpec]
) -> Any:
    """`auto_region` for a tuple of results with these specs, which one scalar may follow."""

    def of_each(results: tuple[Any, ...]) -> Any:
        return (*specs, PartitionSpec())[: len(results)]

    return _cut_by(of_each if any(map(any, specs)) else None, function, mesh)


def _cut_by(
    specs_of: Callable[[Any], Any] | None, function: Callable[..., Any], mesh: AbstractMesh
) -> Callable[..., Any]:
    """`auto_region` with specs that depend on the shapes of the results, or with no cut."""
    if specs_of is None or not mesh.explicit_axes:
        return auto_region(function, mesh, PartitionSpec())
    traced_once = jax.jit(function, inline=True)

    def inside(*arguments: Any) -> Any:
        shapes = jax.eval_shape(auto_region(traced_once, mesh, PartitionSpec()), *arguments)
        return auto_region(traced_once, mesh, specs_of(shapes))(*arguments)

    return inside
