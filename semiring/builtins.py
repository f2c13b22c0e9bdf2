"""The registered semirings. Each is an ordinary `Semiring`: the engine never reads a name."""

import math

import jax.numpy as jnp

from semiring.definition import Semiring

PLUS_TIMES = Semiring("plus_times", add=jnp.add, mul=jnp.multiply, zero=0, one=1)
"""(+, *, 0, 1): ordinary einsum, with IEEE infinities and ordinary gradients."""

MAX_PLUS = Semiring("max_plus", add=jnp.maximum, mul=jnp.add, zero=-math.inf, one=0)
"""(max, +, -inf, 0): best scores and longest paths. The gradient marks the winning term."""

MIN_PLUS = Semiring("min_plus", add=jnp.minimum, mul=jnp.add, zero=math.inf, one=0)
"""(min, +, inf, 0): least costs and shortest paths. The gradient marks the winning term."""

MAX_TIMES = Semiring("max_times", add=jnp.maximum, mul=jnp.multiply, zero=0, one=1)
"""(max, *, 0, 1) on non-negative reals: most probable paths. The gradient is the winner's."""

MAX_MIN = Semiring("max_min", add=jnp.maximum, mul=jnp.minimum, zero=-math.inf, one=math.inf)
"""(max, min, -inf, inf): widest paths. The gradient marks the winning term's bottleneck."""

MIN_MAX = Semiring("min_max", add=jnp.minimum, mul=jnp.maximum, zero=math.inf, one=-math.inf)
"""(min, max, inf, -inf): minimax paths. The gradient marks the winning term's peak."""

LOG = Semiring("log", add=jnp.logaddexp, mul=jnp.add, zero=-math.inf, one=0)
"""(logaddexp, +, -inf, 0): log partition functions. The gradient holds the posteriors."""

BOOLEAN = Semiring("boolean", add=jnp.logical_or, mul=jnp.logical_and, zero=False, one=True)
"""(or, and, False, True): reachability and satisfiability. Nonzero entries are true."""

XOR_AND = Semiring("xor_and", add=jnp.logical_xor, mul=jnp.logical_and, zero=False, one=True)
"""(xor, and, False, True): the field of two elements. Nonzero entries are true."""

BUILT_IN = {
    ring.name: ring
    for ring in (
        *(PLUS_TIMES, MAX_PLUS, MIN_PLUS, MAX_TIMES, MAX_MIN, MIN_MAX),
        *(LOG, BOOLEAN, XOR_AND),
    )
} | {"tropical": MAX_PLUS}
