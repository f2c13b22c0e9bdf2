"""One of two processes, each with two devices: `worker.py RANK PORT FOLDER`.

It reads only its own part of each operand, writes its results, and then makes one more call.
Process 1 never joins that call, and waits to be ended.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from meshing import BEST_COUNT, SOFT

import contract
import shard

LOOPBACK = "127.0.0.1"


def join(rank, port):
    jax.distributed.initialize(
        f"{LOOPBACK}:{port}",
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=f"{LOOPBACK}:{port}",
        cluster_detection_method="deactivate",
        initialization_timeout=60,
        heartbeat_timeout_seconds=6,
    )
    assert jax.device_count() == 4


def own_part(x):
    """This process's shards, in order and without their replicas."""
    return np.concatenate([*{str(s.index): s.data for s in x.addressable_shards}.values()])


def main(rank, port, folder):
    join(rank, port)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("host", "core"))
    held = np.load(folder / f"operands{rank}.npz")
    a, b = (
        jax.make_array_from_process_local_data(NamedSharding(mesh, spec), held[name])
        for name, spec in (("a", PartitionSpec("core", "host")), ("b", PartitionSpec("host")))
    )

    def product(ring, a=a, b=b, **options):
        return shard.einsum("ij,jk->ik", a, b, semiring=ring, **options)

    def best(a, b):
        return product("max_plus", a, b, mesh=mesh, partition={"i": "core", "j": "host"}).sum()

    graph = contract.sparse(np.arange(7.0), np.arange(7) % 3, np.arange(7) % 2, (3, 2))
    by_edges = {"j": ("host", "core")}
    results = {name: product(name) for name in ("plus_times", "max_plus", "min_plus", "log")}
    results |= {
        "generic": product(SOFT),
        "count": product(BEST_COUNT)[1],
        "scattered": product("max_plus", scatter="i"),
        "winner": shard.decode("ij,jk->ik", a, b, semiring="max_plus")[1]["j"],
        "gradient": jax.jit(jax.grad(best))(a, b),
        "marginal": shard.marginals("ij,jk->ik", a, b, semiring="max_plus")[1],
        "edges": shard.einsum("ij->i", graph, semiring="max_plus", mesh=mesh, partition=by_edges),
        "var": shard.reduce(b, "var", 0),
    }
    np.savez(folder / f"results{rank}.npz", **{name: own_part(x) for name, x in results.items()})
    print("ready", flush=True)
    if rank == 1:
        sys.stdin.read()
    else:
        print("value", own_part(product("max_plus")), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
