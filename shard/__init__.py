"""Semiring einsum across a mesh of devices."""

from shard.manual import all_reduce, reduce_scatter, scan
from shard.paths import closure
from shard.plans import ShardedPlan
from shard.products import decode, einsum, plan
from shard.reductions import reduce

__all__ = [
    "ShardedPlan",
    "all_reduce",
    "closure",
    "decode",
    "einsum",
    "plan",
    "reduce",
    "reduce_scatter",
    "scan",
]
