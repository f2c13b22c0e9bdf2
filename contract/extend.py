"""What `shard` builds on. This module only re-exports, and none of it is public."""
# ruff: noqa: F401

from contract.algorithms.closure.blocked import ROWS
from contract.api.closure import closure
from contract.api.device_grid import DeviceGrid
from contract.api.errors import error_prefix
from contract.api.executor import execute
from contract.api.explicit_axes import (
    MeshAxes,
    auto_region,
    cuts_of,
    like_operands,
    like_output,
    mesh_axes,
    sharding_of,
)
from contract.api.given import Given
from contract.api.graph import Graph
from contract.api.inference import ask_decode, ask_marginals, ask_sample
from contract.api.intake import Accepted, as_arrays
from contract.api.jobs import Sharded, run_on_elements, value_job
from contract.api.outer import OuterArgument
from contract.api.plan import BasePlan
from contract.api.request import Request
from contract.api.restating import restated
from contract.backends.target import Target
from contract.errors import PlanError
from contract.execution.contraction import Contraction, Region
from contract.execution.evidence.absent import COUNT
from contract.execution.operations import Operations
from contract.execution.sweeps.decode import merged, ranks
from contract.execution.sweeps.sample import gumbel, minimises
from contract.figures import humanize
from contract.ir.program import Labels
from contract.operands.adjacency import Pattern, pattern_of
from contract.order import Optimize
from contract.planning.schedule import Schedule
from contract.primitives.concatenate import join, split
from contract.primitives.edge_sort import sorted_pattern
from contract.primitives.rules import register_batching
