"""The search for the order in which a contraction's operands are paired.

The methods of its records run as machine code, so they keep to what `translation.py` can translate.
Its constants are estimates of time, or are heuristic. The `networks` and `new_networks` benchmarks
show their effect on the order found and on the time to plan.
"""

from contract.order.find import Optimize, find_order
from contract.order.search import MinFill

__all__ = ["MinFill", "Optimize", "find_order"]
