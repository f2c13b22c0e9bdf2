"""The intake of the lengths of a padded batch, for chains and lattices."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contract.api.executor import is_guarded


def accept_lengths(
    lengths: Any, most: int, name: str = "lengths", unit: str = "steps"
) -> tuple[Any, np.ndarray | None]:
    """The lengths as an argument, and their values unless they are traced or on other hosts."""
    if lengths is None:
        return None, None
    is_hidden = any(
        isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True)
        for x in jax.tree.leaves(lengths)
    )
    # Transfers are explicit where a transfer guard could refuse them.
    is_on_device = isinstance(lengths, jax.Array)
    known = None if is_hidden else np.asarray(jax.device_get(lengths) if is_on_device else lengths)
    array = jnp.asarray(lengths) if known is None else known
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}.")
    if known is None:
        return array, None
    if (wrong := known[(known < 0) | (known > most)]).size:
        raise ValueError(
            f"{name} holds {wrong[0]}, but must be from 0 to {most}, the {unit} given."
        )
    array = lengths if is_on_device else known.astype(np.int32)
    return jax.device_put(array) if is_guarded() else array, known


def clipped(lengths: Any, batch: tuple[int, ...], most: int) -> jax.Array:
    """Each item's length, from 0 to `most`."""
    given = jnp.asarray(most if lengths is None else lengths)
    wide = given.astype(np.int32) if given.dtype.itemsize < 4 else given  # `most` must fit.
    return jnp.broadcast_to(jnp.clip(wide, 0, most).astype(np.int32), batch)
