"""Semiring einsum across a mesh of devices."""

from shard.api.closure import closure
from shard.api.collectives import all_reduce, reduce_scatter, scan
from shard.api.einsum import einsum, plan
from shard.api.inference import decode, marginals, sample
from shard.api.plan import ShardedPlan
from shard.api.reduce import reduce

__all__ = [
    "ShardedPlan",
    "all_reduce",
    "closure",
    "decode",
    "einsum",
    "marginals",
    "plan",
    "reduce",
    "reduce_scatter",
    "sample",
    "scan",
]
