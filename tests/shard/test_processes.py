"""Real processes under `jax.distributed`, which talk over loopback only."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import reference
from meshing import operands_for

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]

EQUATION = "ij,jk->ik"
PATIENCE = 120
"""Seconds after which a process counts as hung."""
HERE = Path(__file__).resolve().parent
ON_LOOPBACK = sys.executable, HERE / "loopback.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment_with(devices):
    # Without the caller's proxies, which would take the coordinator's traffic off this host.
    environment = {name: text for name, text in os.environ.items() if "proxy" not in name.lower()}
    return environment | {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2])),
    }


@pytest.fixture(scope="module")
def operands():
    a, b = operands_for("max_plus", EQUATION, {"i": 4, "j": 6, "k": 3}, special=0)
    a[3, 5] = np.nan
    return a, b


@pytest.fixture(scope="module")
def run(operands, tmp_path_factory):
    """Both processes' results, and how process 0 ended when process 1 was killed in mid-call."""
    folder = tmp_path_factory.mktemp("processes")
    for rank, own in enumerate((slice(0, 3), slice(3, 6))):
        np.savez(folder / f"operands{rank}.npz", a=operands[0][:, own], b=operands[1][own])
    port, environment = free_port(), environment_with(devices=2)

    def start(rank):
        command = [*ON_LOOPBACK, HERE / "worker.py", str(rank), str(port), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (folder / f"errors{rank}").open("w") as errors:
            return subprocess.Popen(command, env=environment, stderr=errors, **pipes)

    def end_both():
        survivor.kill()
        victim.kill()

    with start(0) as survivor, start(1) as victim:
        watchdog = threading.Timer(PATIENCE, end_both)
        watchdog.start()
        try:
            for rank, process in enumerate((survivor, victim)):
                assert "ready\n" in process.stdout, (folder / f"errors{rank}").read_text()
            victim.kill()
            printed = survivor.stdout.read()
            survivor.wait()
            in_time = watchdog.is_alive()
        finally:
            watchdog.cancel()
            end_both()
    results = [dict(np.load(folder / f"results{rank}.npz")) for rank in range(2)]
    return results, (in_time, survivor.returncode, printed, (folder / "errors0").read_text())


@pytest.mark.parametrize("rank", [0, 1])
def test_each_kind_gives_the_right_result(run, operands, rank):
    expected = {
        name: reference.einsum(name, EQUATION, *operands)
        for name in ("plus_times", "max_plus", "min_plus", "log")
    }
    terms, _ = reference.terms("max_plus", EQUATION, operands)
    winner = reference.winners("max_plus", EQUATION, *operands)["j"]
    expected |= {
        "generic": expected["log"],
        "count": (terms == terms.max(-1, keepdims=True)).sum(-1)[:3],  # the last row is NaN
        "scattered": expected["max_plus"][rank::2],
        "winner": winner,
        "gradient": (winner[:, None] == np.arange(6)[:, None]).sum(-1)[:, 3 * rank : 3 * rank + 3],
        "marginal": (operands[0].max(0)[:, None] + operands[1])[3 * rank :][:3],
        "edges": [6, 4, 5],
        "var": operands[1].var(0),
    }
    results = run[0][rank] | {"count": run[0][rank]["count"][:3]}
    assert results.keys() == expected.keys()
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], atol=1e-5, err_msg=name)


def test_when_one_is_ended_the_other_fails_and_gives_no_value(run):
    in_time, status, printed, errors = run[1]
    assert in_time
    assert status != 0
    assert "value" not in printed
    assert "JaxRuntimeError" in errors


def test_the_script_of_the_manual_runs_as_written_on_four_processes(tmp_path):
    page = (HERE.parents[1] / "docs" / "sharding.md").read_text("utf-8")
    (script,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    # Only with these does JAX keep to the address that it is given.
    assert "coordinator_bind_address=coordinator" in script and '"deactivate"' in script
    (tmp_path / "job.py").write_text(script, "utf-8")
    a, b = operands_for("min_plus", EQUATION, {"i": 8, "j": 12, "k": 5})
    for rank, (left, right) in enumerate(zip(np.split(a, 4, 1), np.split(b, 4))):
        np.save(tmp_path / f"a{rank}.npy", left)
        np.save(tmp_path / f"b{rank}.npy", right)
    command = *ON_LOOPBACK, "job.py", f"127.0.0.1:{free_port()}", "4"
    options = {"cwd": tmp_path, "env": environment_with(devices=1)}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(4):
            errors = stack.enter_context((tmp_path / f"errors{rank}").open("w"))
            process = subprocess.Popen([*command, str(rank)], stderr=errors, **options)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for rank, process in enumerate(processes):
            assert process.wait(PATIENCE) == 0, (tmp_path / f"errors{rank}").read_text()
    found = np.concatenate([np.load(tmp_path / f"c{rank}.npy") for rank in range(4)])
    np.testing.assert_array_equal(found, reference.einsum("min_plus", EQUATION, a, b))
