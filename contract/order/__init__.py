"""The search for the order in which a contraction's operands are paired."""

from contract.order.find import Optimize, find_order
from contract.order.search import MinFill

__all__ = ["MinFill", "Optimize", "find_order"]
