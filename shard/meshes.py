"""Which mesh a call runs on, and how to enter it whether its axes are Explicit, Auto or Manual.

A sharded function has three layers: `place` its operands, then under `jit` enter `on_mesh`, where
arrays are whole and may be padded or sliced freely, and inside that run `per_device`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from contract.extend import auto_region, sharding_of

AnyMesh = Mesh | AbstractMesh
"""Under `jit` an operand shows only an abstract mesh, whose devices come with the arguments."""

DEFAULT_AXIS = "x"


def resolve(mesh: AnyMesh | None, operands: Any) -> AnyMesh:
    """`mesh`, or else the operands' mesh, the ambient one, or all devices along one axis "x"."""
    ambient = jax.sharding.get_abstract_mesh()
    if mesh is not None and (not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty):
        raise TypeError(
            f'mesh= must be a mesh, such as jax.make_mesh((2, 4), ("x", "y")), not {mesh!r}.'
        )
    if ambient.manual_axes:  # Inside a user's shard_map, only the axes that it leaves are free.
        if mesh is not None and mesh.shape != ambient.shape:
            raise ValueError(f"mesh= is {mesh}, but this call is inside a shard_map on {ambient}.")
        return ambient
    leaves = jax.tree.leaves(operands)
    found = [sharding.mesh for sharding in map(sharding_of, leaves) if sharding is not None]
    if mesh is not None:
        # Outside `jit`, JAX differentiates arrays typed with Explicit axes only under `set_mesh`.
        is_stranded = ambient.empty and not any(each.explicit_axes for each in found)
        return _with_auto(mesh) if is_stranded and any(map(_is_eager_tracer, leaves)) else mesh
    if found:
        return max(found, key=lambda each: (each.size, isinstance(each, Mesh)))
    if ambient.empty:
        return Mesh(np.array(jax.devices()), (DEFAULT_AXIS,))
    concrete = None if is_tracing() else jax.sharding.get_mesh()
    return concrete if concrete is not None and not concrete.empty else ambient


def _with_auto(mesh: AnyMesh) -> AnyMesh:
    kinds = tuple(AxisType.Auto if kind is AxisType.Explicit else kind for kind in mesh.axis_types)
    return mesh.update(axis_types=kinds)


def _is_eager_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and x.to_concrete_value() is not None


def is_tracing() -> bool:
    try:
        jax.sharding.get_mesh()
    except ValueError:  # JAX raises this under any transformation, and has no public test.
        return True
    return False


def free_axes(mesh: AnyMesh) -> dict[str, int]:
    """The size of each axis that no enclosing `shard_map` or `vmap` has taken."""
    free = {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}
    if not mesh.explicit_axes or not is_tracing():
        return free
    # A vmap over a batch that is cut takes that Explicit axis, which only `shard_map` can tell.
    left: list[str] = []

    def look() -> tuple[()]:
        left.extend(jax.sharding.get_abstract_mesh().manual_axes)
        return ()

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jax.eval_shape(jax.shard_map(look, in_specs=(), out_specs=()))
    return {name: size for name, size in free.items() if name in left}


def place(x: Any, mesh: AnyMesh, spec: PartitionSpec) -> Any:
    """An array on `mesh`. One that is elsewhere is sent there cut by `spec`, which must divide."""
    sharding = sharding_of(x)
    if not isinstance(mesh, Mesh) or (sharding and sharding.mesh in (mesh, mesh.abstract_mesh)):
        return x
    target = NamedSharding(mesh, spec)
    if isinstance(x, jax.Array):
        return jax.device_put(x, target)
    if not any(spec) or is_tracing():
        return x  # `jit` will transfer it.
    return jax.make_array_from_callback(x.shape, target, x.__getitem__)


def entered(mesh: AnyMesh) -> contextlib.AbstractContextManager[Any]:
    """A context that makes `mesh` the ambient mesh if another is, since `jit` would refuse that."""
    if isinstance(mesh, Mesh) and not jax.sharding.get_abstract_mesh().empty and not is_tracing():
        return jax.set_mesh(mesh)
    return contextlib.nullcontext()


def on_mesh(function: Callable[..., Any], mesh: AnyMesh, out_specs: Any) -> Callable[..., Any]:
    """`function` with Auto in place of Explicit axes. Its results are cut by `out_specs`."""
    return auto_region(function, mesh.abstract_mesh, out_specs)


def per_device(
    function: Callable[..., Any], mesh: AnyMesh, in_specs: Sequence[Any], out_specs: Any
) -> Callable[..., Any]:
    """`shard_map` over the free axes of `mesh`, for use inside `on_mesh`."""
    if not (axes := free_axes(mesh)):
        return function
    return jax.shard_map(
        function,
        mesh=_with_auto(mesh),
        in_specs=tuple(in_specs),
        out_specs=out_specs,
        axis_names=frozenset(axes),
    )
