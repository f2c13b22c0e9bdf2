import os

# Before JAX starts, so that every test can shard.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
)

import json
import re
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

import contract

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Keep kernels out of the user's cache. Workers and subprocesses inherit this one."""
    if "SEMIRING_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="semiring-", ignore_cleanup_errors=True)
        os.environ["SEMIRING_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


_OF_THE_CPU = re.compile(
    r"shard_map|shards|meshes"
    r"|test_a_plan_(says|counts|names_the_operation)|stays_on_the_kernel|test_packed_bits"
    r"|test_a_loop_of_tiny|test_shallow_products|test_a_tiny_product|test_tiny_blocks"
)


def pytest_collection_modifyitems(items):
    """On a GPU, leave out what is about the CPU's own kernels or its simulated devices."""
    if jax.default_backend() == "cpu":
        return
    for item in items:
        is_named = _OF_THE_CPU.search(item.nodeid) and "cuda_lowering" not in item.fixturenames
        if is_named or item.get_closest_marker("cpu_only"):
            item.add_marker(pytest.mark.skip(reason="runs with JAX_PLATFORMS=cpu"))


# These repeat a test that has run on the kernels. They are slow, since XLA is slow to compile them.
_PLAIN, _DEFAULT = (pytest.param(name, marks=pytest.mark.slow) for name in ("plain", "auto"))


def pytest_generate_tests(metafunc):
    """Repeat a test marked `also_default_backend`, unless it chooses its back ends itself."""
    marked = metafunc.definition.get_closest_marker
    chooses = "lowering" in metafunc.fixturenames or marked("default_backend")
    if marked("also_default_backend") and not chooses:
        metafunc.parametrize("on_kernels", ["kernels", _DEFAULT], indirect=True)


@pytest.fixture(autouse=True)
def on_kernels(request):
    """Most tests are tiny, and by default would never reach a kernel."""
    name = "auto" if request.node.get_closest_marker("default_backend") else "kernels"
    with contract.backend(getattr(request, "param", name)):
        yield


@pytest.fixture(params=["kernels", _PLAIN, _DEFAULT])
def lowering(request, on_kernels):
    """Runs a test on the kernels, on the plain lowering and on the default back end."""
    with contract.backend(request.param):
        yield request.param


@pytest.fixture(params=["kernels", _PLAIN])
def kernels_or_plain(request, on_kernels):
    """`lowering`, for a job that the default back end always runs on the kernels."""
    with contract.backend(request.param):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real problems, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not (folder / "answers.json").exists():
        pytest.skip("the real problems are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def answers(data):
    return json.loads((data / "answers.json").read_text())
