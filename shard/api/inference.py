"""`decode`, `marginals` and `sample` across a mesh. Their options are those of `shard.einsum`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from contract.extend import (
    Given,
    Optimize,
    OuterArgument,
    Request,
    decode_question,
    error_prefix,
    marginals_question,
    sample_question,
)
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
    options = optimize, max_bytes, tile
    request, operands = Request.of(arguments, semiring, options, given=given, outer=outer)
    request = request._replace(run=runs_on(mesh, partition, scatter))
    with error_prefix("einsum", request.subscripts):
        value, indices = decode_question(request, operands)
    return value, dict(indices)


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
    request, operands = Request.of(arguments, semiring, (optimize, max_bytes, tile), given=given)
    request = request._replace(run=runs_on(mesh, partition))
    with error_prefix("einsum", request.subscripts):
        return marginals_question(request, operands, of, bool(normalize))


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
    request, operands = Request.of(arguments, semiring, (optimize, max_bytes, tile), given=given)
    request = request._replace(run=runs_on(mesh, partition, scatter))
    with error_prefix("einsum", request.subscripts):
        return dict(sample_question(*np.ravel(shape).tolist())(request, (*operands, key)))
