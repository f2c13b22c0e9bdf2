"""What `closure`, `power` and `chain` share in taking their arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from contract.errors import prefixed
from contract.explicit import auto_region


def naming(call: str) -> contextlib.AbstractContextManager[None]:
    """Say in which call an argument was refused."""
    return prefixed(lambda: call)


def check_square(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"the operand must be a square matrix or a batch of them, not {shape}.")


def inside(body: Callable[..., Any], *arguments: Any) -> Any:
    """`body(*arguments)` under the standard rules of promotion, with its layout left to XLA."""
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(arguments)]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return (body if mesh is None else auto_region(body, mesh, PartitionSpec()))(*arguments)
