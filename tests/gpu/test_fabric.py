"""Fabric handles, by which NVLink reaches between hosts."""

import contextlib
import os
import socket

import pytest

from tests.fixtures import machines
from tests.fixtures.harness import SMALL
from xferbench.backends.options import BackendOptions
from xferbench.errors import Unavailable
from xferbench.sweep.case import Flow
from xferbench.sweep.options import Sweep
from xferbench.sweep.routes import candidates, routes_of
from xferbench.sweep.study import SweepStudy

VRAM = "--initiator-seg-type vram --target-seg-type vram --block-size 70001 --no-ceiling --vram-allocator fabric"
CHANNEL = {"FAKE_GPU_IMEX": "0"}


def test_memory_is_shared_by_its_fabric_handle_in_both_directions(cli, fake_gpu):
    outcome = cli("run --traffic stream,ping-pong", VRAM, *SMALL, env=fake_gpu | CHANNEL | {"FAKE_GPU_NO_IPC": "open"})
    for point in outcome.verified_points():
        assert point["path"].endswith("peer access, VMM, fabric handle")
        assert point["traits"]["over_gpu_ipc"]  # This makes NVLink the limit between two hosts.


@pytest.mark.parametrize("place", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_without_an_imex_channel_it_is_refused_with_that_cause(cli, fake_gpu, place):
    if place == "real" and os.path.exists("/dev/nvidia-caps-imex-channels/channel0"):
        pytest.skip("this machine has an IMEX channel")
    outcome = cli("run --backend cuda-ipc", VRAM, *SMALL, env=fake_gpu if place == "fake" else None)
    assert outcome.status == 1
    assert "need an IMEX channel" in outcome.error


@pytest.mark.system
def test_sides_on_different_channels_are_told_to_share_one(cli, fake_gpu):
    target = cli.target(env=fake_gpu | {"FAKE_GPU_IMEX": "1"})
    outcome = cli(f"initiator --target {target.address} --backend cuda-ipc", VRAM, *SMALL, env=fake_gpu | CHANNEL)
    assert "fabric handle cannot be opened" in outcome.error


@pytest.mark.system
@pytest.mark.parametrize(("channel", "ending"), [(CHANNEL, "VMM, fabric handle"), ({}, "VMM")])
def test_enable_vmm_takes_fabric_handles_where_they_work(cli, fake_gpu, channel, ending):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = (
        f"nixlbench --runtime_type ASIO --asio_port {port} --backend cuda-ipc --enable_vmm --initiator_seg_type VRAM "
        "--target_seg_type VRAM --max_block_size 4096 --total_buffer_size 4194304 -o result.json"
    )
    for outcome in [running.finish() for running in [cli.start(flags, env=fake_gpu | channel) for _ in range(2)]]:
        assert outcome.verified_points()[0]["path"].endswith(ending)


def two_hosts(monkeypatch, tmp_path, cluster, far_clique):
    hosts = []
    for name, clique in (("near", 1), ("far", far_clique)):
        machine = machines.hgx_b200()
        for card in machine.cards:
            card.fabric, card.cluster_and_clique = (3, 0), (cluster, clique)
        (tmp_path / name).mkdir()
        hosts.append(machine.hosts(monkeypatch, tmp_path / name)[0])
        hosts[-1].machine = name
    return hosts


@pytest.mark.parametrize(
    ("cluster", "far_clique", "allocator", "refusal"),
    [
        (7, 1, "fabric", None),
        (7, 1, "plain", "--vram-allocator fabric"),
        (7, 2, "fabric", "within one host"),
        (0, 1, "fabric", "within one host"),  # Every HGX server reports a cluster of zeros.
    ],
)
def test_cuda_ipc_joins_hosts_of_one_nvlink_domain(monkeypatch, tmp_path, cluster, far_clique, allocator, refusal):
    hosts = two_hosts(monkeypatch, tmp_path, cluster, far_clique)
    routes = routes_of((Flow(0, 1),), ("vram", "vram"), "stream", hosts, BackendOptions(), allocator)
    with pytest.raises(Unavailable, match=refusal) if refusal else contextlib.nullcontext():
        assert [backend.name for backend in candidates("cuda-ipc", routes)] == ["cuda-ipc"]


def test_a_sweep_between_hosts_keeps_its_vram_and_its_engine(monkeypatch, tmp_path):
    sweep = Sweep(backend="cuda-ipc", vram_allocator="fabric", engine="kernel", block_size="4K", op_type="write")
    (case,) = SweepStudy(sweep).cases(two_hosts(monkeypatch, tmp_path, cluster=7, far_clique=1))
    assert (case.segs, case.engine) == (("vram", "vram"), "kernel")
