"""Operands that are cut over Explicit mesh axes, whose layout is part of their type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from contract.equation import Equation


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
