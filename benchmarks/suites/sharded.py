"""Products across simulated devices beside the same on one. They all share the same cores."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import contract
import semiring
import shard
from benchmarks.timing import Case
from contract.figures import humanize

ENVIRONMENT = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
_PRODUCT = "ij,jk->ik"


def _close(ours: Any, theirs: Any) -> None:
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-3)


def _in_place(planned: shard.ShardedPlan, operands: Any) -> list[jax.Array]:
    shardings = [NamedSharding(planned.mesh, spec) for spec in planned.operand_specs]
    return jax.device_put(list(operands), shardings)


def _product(ring: Any, n: int, cut: str | None, scatter: str | None = None) -> Case:
    operands = list(jnp.asarray(np.random.default_rng(n).standard_normal((2, n, n), np.float32)))
    options = {"semiring": ring, "partition": cut and {cut: "x"}, "scatter": scatter}
    options["mesh"] = jax.make_mesh((2,), ("x",))
    placed = _in_place(shard.plan(_PRODUCT, *operands, **options), operands)
    how = (f"{cut} cut" if cut else "cut chosen") + (f", {scatter} scattered" if scatter else "")
    return Case(
        f"{semiring.get(ring).name} {n} on 2 devices, {how}",
        partial(shard.einsum, _PRODUCT, *placed, **options),
        {"one device": partial(contract.einsum, _PRODUCT, *operands, semiring=ring)},
        _close,
        n**3,
    )


def _held(function: Any, operands: Any) -> int:
    memory = jax.jit(function).lower(*operands).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def _share(each: int, whole: int) -> str:
    return f"a device holds {humanize(each, 'B')}, {each / whole:.2f} of {humanize(whole, 'B')}"


def _large_result() -> Case:
    a = jnp.asarray(np.random.default_rng(0).standard_normal((8192, 512), np.float32))
    operands, mesh = [a, a.T], jax.make_mesh((2, 4), ("x", "y"))
    ours = partial(shard.einsum, _PRODUCT, semiring="max_plus", mesh=mesh)
    alone = partial(contract.einsum, _PRODUCT, semiring="max_plus")
    placed = _in_place(shard.plan(_PRODUCT, *operands, semiring="max_plus", mesh=mesh), operands)

    def memory() -> str:
        return _share(_held(ours, placed), _held(alone, operands))

    peers = {"one device": partial(alone, *operands)}
    name = "max_plus 8192x512x8192 on a 2x4 mesh"
    return Case(name, partial(ours, *placed), peers, terms=8192**2 * 512, note=memory)


def _large_graph() -> Case:
    n, edges, random = 10**5, 10**7, np.random.default_rng(0)
    values, ends = random.random(edges, np.float32), random.integers(0, n, (2, edges), np.int32)
    operands = jnp.asarray(random.random(n, np.float32)), contract.sparse(values, *ends, (n, n))
    mesh = jax.make_mesh((8,), ("x",))
    ours = partial(shard.einsum, "i,ij->j", semiring="min_plus", mesh=mesh)
    alone = partial(contract.einsum, "i,ij->j", semiring="min_plus")
    placed = operands[1].with_values(
        jax.device_put(values, NamedSharding(mesh, PartitionSpec("x")))
    )

    def memory() -> str:
        return _share(_held(ours, operands), _held(alone, operands))

    peers = {"one device": partial(alone, *operands[:1], placed.with_values(jnp.asarray(values)))}
    name = "min_plus vector times 10^7 edges on 8 devices"
    return Case(name, partial(ours, operands[0], placed), peers, _close, note=memory)


def _uneven_closure(n: int) -> Case:
    a = np.random.default_rng(0).random((n, n), np.float32)
    ours = jax.jit(partial(shard.closure, semiring="min_plus", mesh=jax.make_mesh((8,), ("x",))))

    def memory() -> str:
        temporaries = ours.lower(a).compile().memory_analysis().temp_size_in_bytes
        return f"a device's temporaries are {temporaries / a.nbytes:.2f} of the matrix"

    peers = {"one device": partial(contract.closure, a, semiring="min_plus")}
    return Case(f"min_plus closure {n} on 8 devices", partial(ours, a), peers, _close, note=memory)


def cases() -> Iterator[Case]:
    for name in "max_plus", "log", "plus_times":
        yield _product(name, 2048, None)
        yield _product(name, 2048, "j")
    yield _product("max_plus", 2048, "j", scatter="i")
    yield _product(semiring.counting("max_plus"), 1024, "j")
    yield _product("max_plus", 2047, None)
    yield _product("max_plus", 256, None)
    yield _product("max_plus", 8, "j")
    yield _large_result()
    yield _large_graph()
    yield _uneven_closure(4001)
