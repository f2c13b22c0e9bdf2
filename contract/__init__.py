"""Semiring einsum on one device."""

from contract.errors import PlanError
from contract.inference import decode, marginals, sample
from contract.kernels.host import backend
from contract.plans import Plan
from contract.products import einsum, matmul, plan

__all__ = [
    "Plan",
    "PlanError",
    "backend",
    "decode",
    "einsum",
    "marginals",
    "matmul",
    "plan",
    "sample",
]
