"""`decode`, `marginals` and `sample` across a mesh. Their options are those of `shard.einsum`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from contract.extend import Given, Optimize, OuterArgument, ask_decode, ask_marginals, ask_sample
from semiring.definition import Semiring
from shard.api.running import runs_on
from shard.meshes import AnyMesh
from shard.partition import Partition


def decode(
    *arguments: Any,
    semiring: Semiring | str,
    given: Given | None = None,
    outer: OuterArgument | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Hashable, int] | None = None,
    mesh: AnyMesh | None = None,
    partition: Partition | None = None,
    scatter: Hashable | None = None,
) -> tuple[Any, dict[Hashable, jax.Array]]:
    """`contract.decode` across a mesh. Of tied devices, the first one's term wins.

    >>> decode("i->", [4, 7, 7], semiring="max_plus", partition={"i": "x"})
    (Array(7, dtype=int32), {'i': Array(1, dtype=int32)})
    """
    options, run = (optimize, max_bytes, tile), runs_on(mesh, partition, scatter)
    return ask_decode(arguments, semiring, options, given=given, outer=outer, run=run)


def marginals(
    *arguments: Any,
    semiring: Semiring | str,
    of: Iterable[Hashable] | None = None,
    normalize: bool = False,
    given: Given | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Hashable, int] | None = None,
    mesh: AnyMesh | None = None,
    partition: Partition | None = None,
) -> Any:
    """`contract.marginals` across a mesh. Each operand's marginal is cut as that operand is.

    >>> marginals("i,ij->", [0, 1], [[0, 2], [5, 0]], semiring="max_plus", partition={"j": "x"})[0]
    Array([2, 6], dtype=int32)
    """
    options, run = (optimize, max_bytes, tile), runs_on(mesh, partition)
    return ask_marginals(arguments, semiring, options, of, normalize, given=given, run=run)


def sample(
    key: jax.Array,
    *arguments: Any,
    semiring: Semiring | str,
    shape: int | Sequence[int] = (),
    given: Given | None = None,
    optimize: Optimize = "auto",
    max_bytes: int | None = None,
    tile: Mapping[Hashable, int] | None = None,
    mesh: AnyMesh | None = None,
    partition: Partition | None = None,
    scatter: Hashable | None = None,
) -> dict[Hashable, jax.Array]:
    """`contract.sample` across a mesh. The draws for a key depend on how the labels are cut.

    >>> weights = [0.0, 0.0, 4.0]
    >>> sample(jax.random.key(0), "i->", weights, semiring="plus_times", partition={"i": "x"})
    {'i': Array(2, dtype=int32)}
    """
    options, run = (optimize, max_bytes, tile), runs_on(mesh, partition, scatter)
    return ask_sample(key, arguments, semiring, options, shape, given=given, run=run)
