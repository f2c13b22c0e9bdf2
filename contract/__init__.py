"""Semiring einsum on one device."""

from contract.api.chain import chain, sample_chain
from contract.api.closure import closure
from contract.api.count import count
from contract.api.eigen import eigen
from contract.api.einsum import einsum, matmul, plan
from contract.api.inference import decode, marginals, sample
from contract.api.lattice import lattice
from contract.api.map_reduce import MapReducePlan, map_reduce, plan_map_reduce
from contract.api.plan import Plan
from contract.api.power import power
from contract.api.route import route
from contract.backends.target import backend
from contract.errors import PlanError
from contract.operands.banded import Banded, banded
from contract.operands.sparse import Sparse, sparse
from contract.operands.windows import Windows, windows

__all__ = [
    "Banded",
    "MapReducePlan",
    "Plan",
    "PlanError",
    "Sparse",
    "Windows",
    "backend",
    "banded",
    "chain",
    "closure",
    "count",
    "decode",
    "eigen",
    "einsum",
    "lattice",
    "map_reduce",
    "marginals",
    "matmul",
    "plan",
    "plan_map_reduce",
    "power",
    "route",
    "sample",
    "sample_chain",
    "sparse",
    "windows",
]
