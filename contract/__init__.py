"""Semiring einsum on one device."""

from contract.errors import PlanError
from contract.inference import decode, marginals, sample
from contract.kernels.host import backend
from contract.mapping import MapReducePlan, map_reduce, plan_map_reduce
from contract.paths import chain, closure, power, route
from contract.plans import Plan
from contract.products import einsum, matmul, plan

__all__ = [
    "MapReducePlan",
    "Plan",
    "PlanError",
    "backend",
    "chain",
    "closure",
    "decode",
    "einsum",
    "map_reduce",
    "marginals",
    "matmul",
    "plan",
    "plan_map_reduce",
    "power",
    "route",
    "sample",
]
