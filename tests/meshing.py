"""Meshes of simulated devices, semirings of each kind, and a reader of compiled programs."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import reference
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from semiring import Semiring

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)

# The log semiring written so that it is not recognised, and so is GENERIC with known answers.
SOFT = Semiring(
    "soft", add=lambda a, b: jnp.log(jnp.exp(a) + jnp.exp(b)), mul=jnp.add, zero=-np.inf, one=0
)
# Max-plus with the number of best terms.
BEST_COUNT = Semiring(
    "best_count",
    add=lambda a, b: (jnp.maximum(a[0], b[0]), a[1] * (a[0] >= b[0]) + b[1] * (b[0] >= a[0])),
    mul=lambda a, b: (a[0] + b[0], a[1] * b[1]),
    zero=(-np.inf, 0),
    one=(0, 1),
    lift=lambda x: (x, jnp.ones(x.shape, jnp.int32)),
)


def mesh_of(*shape, kinds="auto"):
    """Axes x, y and z. `kinds` is "auto", "explicit", or "mixed" for the first alone Explicit."""
    explicit = {"auto": 0, "mixed": 1, "explicit": len(shape)}[kinds]
    types = tuple(AxisType.Explicit if i < explicit else AxisType.Auto for i in range(len(shape)))
    devices = np.array(jax.devices()[: math.prod(shape)]).reshape(shape)
    return Mesh(devices, tuple("xyz"[: len(shape)]), axis_types=types)


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def lies(x, mesh, *spec):
    return x.sharding.is_equivalent_to(NamedSharding(mesh, PartitionSpec(*spec)), x.ndim)


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def held(program):
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def collectives(program):
    """Each collective of a compiled program, with how many elements it yields on a device."""
    return [
        (
            name,
            sum(math.prod(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[(.*?)]", types)),
        )
        for types, name in _COLLECTIVE.findall(program.as_text())
    ]


def collective_names(program):
    return sorted(name for name, _ in collectives(program))


def operands_for(name, equation, sizes, seed=0, dtype="float32", special=0.1):
    random = np.random.default_rng(seed)
    return [
        reference.operand(random, name, [sizes[k] for k in labels], dtype, special)
        for labels in equation.split("->")[0].split(",")
    ]


def broadcast_product(name, a, b):
    """A matrix product in plain `jax.numpy`, for its derivatives."""
    if name == "plus_times":
        return a @ b
    add = {"max_plus": jnp.max, "min_plus": jnp.min, "log": jax.nn.logsumexp}[name]
    return add(a[..., :, :, None] + b[..., None, :, :], axis=-2)
