"""NIXL's LIBFABRIC plugin over libfabric's tcp provider, between two network namespaces."""

import pytest

from tests.fixtures.parts import from_conda_forge

pytestmark = [pytest.mark.netns, pytest.mark.timeout(600)]

RATE_BYTES_S, CREDIT_BYTES, BLOCK_BYTES = 500_000, 4096, 16384


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """The plugin links to CUDA even for DRAM, and NVIDIA's stub of the driver satisfies it."""
    packages = ("libfabric1", "libhwloc", "cuda-cudart=13", "cuda-driver-dev=13")
    folder, stubs = from_conda_forge("libfabric", "lib/libfabric.so.1", *packages), tmp_path_factory.mktemp("stubs")
    (stubs / "libcuda.so.1").symlink_to(next(folder.glob("targets/*/lib/stubs/libcuda.so")))
    return {"LD_LIBRARY_PATH": f"{folder / 'lib'}:{stubs}", "XFERBENCH_TOKEN": "a secret for two"}


def test_a_transfer_is_done_only_once_a_slow_link_has_carried_it(cli, two_hosts, env):
    """A block fits a socket's buffer, so a write that counted once it had left would take microseconds."""
    near, far = two_hosts
    for host in two_hosts:
        host.run(*f"tc qdisc add dev eth0 root tbf rate {RATE_BYTES_S}bps burst {CREDIT_BYTES} latency 1s".split())
    target = cli.target("--nixl-backend LIBFABRIC", listen=f"{far.ip}:5555", prefix=far.prefix, env=env)
    sweep = f"--backend nixl --nixl-backend LIBFABRIC --block-size {BLOCK_BYTES} --pipeline-depth 1,3"
    brief = "--total-buffer-size 1M --num-iter 3 --warmup-iter 0"
    points = cli("initiator --target", target.address, sweep, brief, prefix=near.prefix, env=env).verified_points()
    assert [point["op"] for point in points] == ["write", "write", "read", "read"]
    for point in points:
        assert point["seconds"] >= (point["bytes"] - CREDIT_BYTES) / RATE_BYTES_S
        assert point["latency_us"]["p50"] >= 1e6 * (BLOCK_BYTES - CREDIT_BYTES) / RATE_BYTES_S
        assert point["path"].startswith("NIXL LIBFABRIC, tcp")
        assert (point["traits"]["over_sockets"], point["traits"]["over_rdma"]) == (True, False)
        assert point["placement"]["initiator"]["interface"] == "eth0"
