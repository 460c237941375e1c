import os
import shutil
import signal
import subprocess

import pytest
from hypothesis import settings

from tests.fixtures import namespaces, parts
from tests.fixtures.harness import FIXTURES, Cli
from tests.fixtures.stand_in_hip import build_hip
from tests.fixtures.stand_in_verbs import StandInNics, build_provider
from xferbench.gpu import driver

pytest_plugins = ["tests.fixtures.comparing"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure():
    # Under nohup or `&`, the commands under test would inherit an ignored signal. A handler is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Once a test has used the GPU in this process, `check` takes it for another job's and leaves it alone.
    items.sort(key=lambda item: not item.get_closest_marker("free_gpu"))
    for item in items:
        if item.get_closest_marker("netns") and "system_tests" not in item.path.parts:
            item.add_marker(pytest.mark.system)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and driver.unavailable_reason():
        pytest.skip(f"needs a GPU: {driver.unavailable_reason()}")
    if item.get_closest_marker("netns"):
        can_make = os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft")
        parts.require(can_make, "root, iproute2 and nftables to make network namespaces")


@pytest.fixture
def cli(tmp_path):
    runner = Cli(tmp_path)
    yield runner
    runner.close()


@pytest.fixture
def two_hosts():
    """The initiator's host and the target's. Mark the test `netns`."""
    hosts = namespaces.make_hosts()
    yield hosts
    namespaces.remove_hosts(hosts)


@pytest.fixture(scope="session")
def fake_gpu(tmp_path_factory):
    """Environment variables under which a child process finds the stand-in driver, with two GPUs."""
    folder = tmp_path_factory.mktemp("fake_gpu")
    source = FIXTURES / "fake_gpu" / "driver.c"
    subprocess.run(
        ["cc", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True
    )
    (folder / "libnvrtc.so.13").symlink_to("libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(folder), "FAKE_GPUS": "2"}


@pytest.fixture(scope="session")
def fake_hip(tmp_path_factory):
    """The same for the stand-in HIP runtime."""
    return build_hip(tmp_path_factory.mktemp("fake_hip"))


@pytest.fixture(scope="session")
def fake_verbs_library(tmp_path_factory):
    return build_provider(tmp_path_factory.mktemp("fake_verbs"))


@pytest.fixture
def nics(fake_verbs_library, tmp_path):
    """Stand-in RDMA devices: `nics.add("mlx5_0")` makes one, and a child process with `nics.env()` finds it."""
    return StandInNics(fake_verbs_library, tmp_path / "nics")


@pytest.fixture(scope="session")
def plugins():
    """Environment variables under which a child process finds the backends in tests/fixtures/plugins."""
    paths = [str(FIXTURES / "plugins"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}
