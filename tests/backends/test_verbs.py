"""The verbs backend on stand-in RDMA devices. test_contract.py runs the contract suite on them too."""

import json
import os
import signal
import socket

import pytest

from tests.fixtures.cluster_members import QUICK
from tests.fixtures.harness import wait_until
from tests.fixtures.stand_in_ports import EDR, write
from tests.fixtures.stand_in_verbs import StandInNics
from xferbench.backends.options import BackendOptions
from xferbench.judge.assess import judge_hosts
from xferbench.sweep.case import Flow
from xferbench.sweep.routes import candidates, routes_of
from xferbench.system.facts import Gpu, GpuDirect, Host, Port

BRIEF = "--total-buffer-size 2M --num-iter 12 --warmup-iter 1 --no-ceiling"
DRAM = "--initiator-seg-type dram --target-seg-type dram"
ONE_POINT = f"--op-type write --block-size 4K {DRAM} {BRIEF}"


def run(cli, nics, options="", **variables):
    return cli("run --backend verbs", ONE_POINT, options, env=nics.env() | variables)


def values(connections, name):
    return {connection[name] for connection in connections}


def test_a_nic_loops_back_and_two_nics_of_one_host_meet(cli, nics):
    nics.add("mlx5_0", rate=EDR), nics.add("mlx5_1")
    (looped,) = run(cli, nics).verified_points()  # on the fastest
    assert (looped["path"], looped["crosses_network"]) == ("InfiniBand mlx5_1:1 to mlx5_1:1, 8 QPs, MTU 4096", False)
    (met,) = run(cli, nics, "--device-list mlx5_1 --target-device-list mlx5_0 --recreate-xfer").verified_points()
    assert [met["placement"][role]["interface"] for role in ("initiator", "target")] == ["mlx5_1:1", "mlx5_0:1"]
    assert met["crosses_network"] and not [warning for warning in met["warnings"] if "device-list" in warning]
    assert [connection["device"] for connection in nics.connections()[16:]] == ["mlx5_0"] * 8 + ["mlx5_1"] * 8
    assert values(nics.connections(), "is_global") == {0}


def test_roce_takes_the_v2_gid_of_the_ip_address_and_only_the_target_grants_access(cli, nics):
    nics.add("mlx5_0", roce=True)
    (point,) = run(cli, nics, "--num-qps 2").verified_points()
    assert point["path"] == "RoCE v2 mlx5_0:1 to mlx5_0:1, 2 QPs, MTU 4096, GID 3, traffic class 106"
    assert point["traits"]["flow_labels"] == [1, 2]
    seen = [(qp["gid_index"], qp["traffic_class"], qp["flow_label"], qp["access"]) for qp in nics.connections()]
    assert seen == [(3, 106, 1, 6), (3, 106, 2, 6), (3, 106, 1, 0), (3, 106, 2, 0)]


def test_the_initiators_marks_are_on_both_sides_packets(cli, nics):
    nics.add("mlx5_0", roce=True)
    target = cli.target("--gid-index 1", env=nics.env())
    marks = "--gid-index 1 --traffic-class 0 --service-level 3 --flow-label 0xBEEF"
    outcome = cli("initiator --backend verbs --target", target.address, ONE_POINT, marks, env=nics.env())
    assert outcome.verified_points()[0]["traits"]["flow_labels"] == [0xBEEF]
    seen = [values(nics.connections(), name) for name in ("gid_index", "traffic_class", "service_level", "flow_label")]
    assert seen == [{1}, {0}, {3}, {0xBEEF}]


@pytest.mark.parametrize("qps", [1, 3])
def test_it_keeps_to_the_limits_of_both_devices(cli, nics, qps):
    nics.add("near", max_qp_wr=9, max_cqe=24), nics.add("far", max_msg_sz=1000, mtu=3, max_reads=2)
    nics.change("near", max_msg_sz=3000)
    shapes = "--block-size 1,2500 --batch-size 1,50 --pipeline-depth 1,40 --layout scattered --num-iter 100"
    options = f"--device-list near --target-device-list far --num-qps {qps} --op-type write,read {shapes}"
    points = run(cli, nics, options).verified_points()
    assert len(points) == 16 and all("MTU 1024" in point["path"] for point in points)


@pytest.mark.parametrize(
    ("devices", "options", "words"),
    [
        ([], "", "the initiator has no RDMA device"),
        ([{"driver": "efa"}], "", "EFA, which has no reliable connections; use --backend nixl"),
        ([{}], "--device-list nic9", "no RDMA port at nic9; name one of nic0:1"),
        ([{}, {}], "--device-list nic0,nic1", "verbs takes one NIC on each side"),
        ([{"roce": True}], "--gid-index 9", "has no GID 9; give --gid-index one of 0 (fe80::1)"),
        ([{}, {"roce": True}], "--device-list nic0 --target-device-list nic1", "one is InfiniBand and the other RoCE"),
        ([{}, {"network": 1}], "--device-list nic0 --target-device-list nic1", "nic0:1 to nic1:1: retries exceeded"),
        ([{"error_status": 10}], "", "remote access error"),
    ],
)
def test_a_fault_gets_one_line_in_an_operators_words(cli, nics, devices, options, words):
    for number, device in enumerate(devices):
        nics.add(f"nic{number}", **device)
    outcome = run(cli, nics, options)
    assert outcome.status == 1
    assert words in outcome.error


def test_ports_that_cannot_reach_each_other_are_skipped_with_the_cause_and_the_remedy_apart(cli, nics):
    nics.add("nic0")
    nics.add("nic1", network=1)
    outcome = run(cli, nics, "--backend verbs,null --device-list nic0 --target-device-list nic1")
    (point,) = [point for point in outcome.points if point["backend"] == "verbs"]
    assert point["cause"].endswith("did not answer (status 12, vendor error 0x0)")
    assert point["remedy"].startswith("check that both ports are up") and point["remedy"].endswith("--traffic-class")


def test_too_little_locked_memory_names_ulimit(cli, nics):
    nics.add("mlx5_0", max_locked_bytes=65536)
    outcome = cli("run --backend verbs", ONE_POINT, env=nics.env(), prefix=["prlimit", "--memlock=65536"])
    assert "mlx5_0 could not register" in outcome.error and "`ulimit -l` allows 64 KiB" in outcome.error


def test_a_missing_library_gets_one_line(cli, nics, tmp_path):
    nics.add("mlx5_0")
    outcome = run(cli, nics, LD_LIBRARY_PATH=str(write(tmp_path / "broken", **{"libibverbs.so.1": ""})))
    assert outcome.status == 1
    assert "mlx5_0:1: no provider" in outcome.error and "install rdma-core" in outcome.error


@pytest.mark.system
def test_a_port_that_goes_down_fails_the_run(cli, nics):
    nics.add("near")
    port = nics.add("far")
    options = f"--device-list near --target-device-list far {DRAM} --total-buffer-size 2M --block-size 4K --duration 60"
    running = cli.start("run --backend verbs", options, env=nics.env())
    wait_until(
        lambda: running.output.exists() and '"verified":true' in running.output.read_text().replace(" ", ""), "a part"
    )
    write(port, state="1: DOWN")
    outcome = running.finish()
    assert (outcome.status, outcome.points[0]["status"]) == (1, "failed")
    assert "near:1 to far:1: retries exceeded" in outcome.error


@pytest.mark.system
@pytest.mark.parametrize(
    ("settings", "words"),
    [({}, "VRAM by dma-buf"), ({"dma_buf": 0, "peermem": 1}, "VRAM by peermem"), ({"dma_buf": 0}, None)],
)
def test_vram_is_registered_or_refused_and_never_staged(cli, nics, fake_gpu, settings, words):
    nics.add("mlx5_0", **settings)
    outcome = cli("run --backend verbs", ONE_POINT, "--initiator-seg-type vram", env=nics.env(fake_gpu))
    if words:
        assert outcome.verified_points()[0]["path"].endswith(words)
    else:
        assert "no GPUDirect RDMA between GPU 0 and mlx5_0" in outcome.error and "nvidia-peermem" in outcome.error


@pytest.mark.system
def test_a_point_names_the_nic_of_each_gpu(cli, nics, fake_gpu):
    nics.add("mlx5_0"), nics.add("mlx5_1")
    options = "--initiator-seg-type vram --target-seg-type vram --num-initiator-dev 2 --num-target-dev 2"
    outcome = cli("run --backend verbs --device-list mlx5_0,mlx5_1", ONE_POINT, options, env=nics.env(fake_gpu))
    assert outcome.verified_points()[0]["traits"]["rdma_ports"] == ["mlx5_0:1", "mlx5_1:1"]


@pytest.mark.system
@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "was frozen")])
def test_a_peer_that_dies_or_freezes_ends_the_run(cli, nics, number, cause):
    nics.add("mlx5_0")
    target = cli.target(env=nics.env())
    soak = f"--backend verbs {DRAM} --block-size 4K --total-buffer-size 2M --duration 60 --timeout 3"
    initiator = cli.start("initiator --target", target.address, soak, env=nics.env())
    wait_until(lambda: (nics.root / "connections").exists() and len(nics.connections()) == 16, "the connection")
    os.kill(json.loads(initiator.output.read_text())["hosts"][1]["worker_pid"], number)
    assert cause in initiator.finish(limit_s=30).error


@pytest.mark.system
def test_cluster_names_a_dead_path_by_its_flow_label_and_excludes_nobody(cli, fake_verbs_library, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = f"--backend verbs --device-list mlx5_0 --rendezvous 127.0.0.1:{free.getsockname()[1]} {DRAM} {QUICK}"
    members = []
    for rank in range(3):
        nics = StandInNics(fake_verbs_library, tmp_path / f"host{rank}")
        (nics.root / "fabric").symlink_to(tmp_path / "fabric")
        nics.add("mlx5_0", roce=True, number=rank, **({"lost_label": 1, "lost_to": 2} if rank == 1 else {}))
        members.append(cli.start("cluster", options, env=nics.env({"RANK": str(rank), "WORLD_SIZE": "3"})))
    (suspect,) = members[0].finish(120).result["suspects"]
    assert (suspect["kind"], suspect["host"], suspect["nic"]) == ("path", None, "mlx5_0")
    assert [host.rpartition("#")[2] for host in suspect["hosts"]] == ["1", "2"]
    assert "retries exceeded" in suspect["evidence"] and "flow label 1" in suspect["evidence"]


@pytest.mark.parametrize(
    ("port", "options", "first"),
    [
        ({}, {}, "verbs"),
        ({"driver": "efa"}, {}, "nixl"),
        ({"state": "down"}, {}, "tcp"),
        ({"is_management": True}, {}, "tcp"),
        ({}, {"device_list": "eth0"}, "nixl"),
    ],
)
def test_auto_prefers_it_between_hosts_with_reliable_connections(monkeypatch, port, options, first):
    monkeypatch.setattr("xferbench.backends.support.nixl_library.find_library", lambda: None)
    ports = [Port(**{"name": "nic0:1", "kind": "rdma", "state": "up"} | port)]
    hosts = tuple(Host(role=role, pid=1, machine=role, ports=ports) for role in ("initiator", "target"))
    routes = routes_of((Flow(0, 0),), ("dram", "dram"), "stream", hosts, BackendOptions(**options))
    assert candidates("auto", routes)[0].name == first


@pytest.mark.system
def test_doctor_learns_of_gpudirect_by_registering_vram(cli, nics, fake_gpu):
    nics.add("mlx5_0"), nics.add("mlx5_1", dma_buf=0)
    checkup = json.loads(cli("doctor --backend null --json", env=nics.env(fake_gpu)).stdout)
    assert [port["gpudirect"]["method"] for port in checkup["hosts"][0]["ports"]] == ["dma-buf", None]
    (finding,) = [finding for finding in checkup["findings"] if finding["code"] == "no-gpudirect"]
    assert "GPU 1 and mlx5_1" in finding["evidence"] and "nvidia-peermem" in finding["remedy"]


@pytest.mark.parametrize(
    ("card", "methods", "blamed"),
    [
        ("H100", ("dma-buf", "peermem"), []),
        ("H100", ("dma-buf", None), [("nic", "fail")]),
        ("H100", (None, None), [("host", "fail")]),
        ("GeForce RTX 4090", (None, None), [("host", "warn")]),
    ],
)
def test_missing_gpudirect_blames_the_smallest_part(card, methods, blamed):
    host = Host(role="initiator", pid=1)
    for index, method in enumerate(methods):
        path, attempt = ["pci0000:00", f"0000:00:0{index}.0"], GpuDirect(gpu=index, method=method, cause="refused")
        host.gpus.append(Gpu(index=index, name=card, uuid=str(index), pci_path=path))
        host.ports.append(Port(name=f"nic{index}:1", kind="rdma", state="up", pci_path=path, gpudirect=attempt))
    assert [(part.kind, part.status) for part in judge_hosts([host]).parts if "refused" in part.reason] == blamed
