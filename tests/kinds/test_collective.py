import os
import signal

import click
import pytest
import torch
from msgspec import structs

import xferbench
from tests.fixtures.harness import wait_until
from tests.fixtures.judged import healthy_result, two_servers
from tests.fixtures.rank_harness import PROGRAMS
from xferbench.cli.kinds import command_of
from xferbench.errors import UsageError
from xferbench.judge.collectives import transport_findings
from xferbench.kinds.collective import nccl_log
from xferbench.kinds.collective.buffers import CollectiveBuffers
from xferbench.kinds.collective.limits import gpu_limit, network_limit
from xferbench.kinds.collective.operations import DATATYPES, OPERATIONS
from xferbench.kinds.collective.options import Collective
from xferbench.present.plot.draw import render_plot
from xferbench.results.model import CollectivePoint
from xferbench.system.facts import Gpu, GpuLink, Host, Port

EVERY_OP = f"--op {','.join(OPERATIONS)}"
FAULTS = {"PYTHONPATH": os.pathsep.join(filter(None, [str(PROGRAMS / "wrong_element"), os.environ.get("PYTHONPATH")]))}
MIB = 1 << 20


def sizes(ranks=3, **options):
    return [size_bytes for _, _, size_bytes in Collective(**options).shapes(ranks, on_gpu=True)]


def test_sizes_step_and_round_as_in_nccl_tests():
    assert sizes(minbytes=6, maxbytes=100, stepfactor=3) == [4, 16, 52]
    assert sizes(op="all-gather", minbytes=8, maxbytes=256, stepfactor=2) == [48, 96, 240]
    assert sizes(maxbytes="34M") == [32 * MIB, 33 * MIB, 34 * MIB]
    assert sizes() == [8 << power for power in range(28)]


@pytest.mark.parametrize(
    ("options", "ranks", "cause"),
    [
        ({"maxbytes": "1M"}, 2, "above -e"),
        ({"minbytes": 8, "maxbytes": "64G"}, 2, "give -f 2"),
        ({"op": "all-gather", "minbytes": 8, "maxbytes": 8}, 2, "rounds down to 0"),
        ({}, 1, "at least 2 ranks"),
    ],
)
def test_sizes_and_ranks_that_cannot_run_are_refused(options, ranks, cause):
    with pytest.raises(UsageError, match=cause):
        Collective(**options).check(ranks)


def test_a_capital_flag_of_nccl_tests_is_not_taken_for_the_small_one():
    with pytest.raises(click.NoSuchOption):
        command_of("collective").make_context("collective", ["-N", "10"])


@pytest.mark.parametrize("datatype", DATATYPES)
def test_a_sum_over_many_ranks_is_exact_and_one_wrong_element_shows(datatype):
    size_bytes = 100 * DATATYPES[datatype].element_bytes
    point = CollectivePoint(
        method="gloo", device="cpu", ranks=70, op="all-reduce", datatype=datatype, size_bytes=size_bytes, count=100
    )
    ranks = [CollectiveBuffers(point, rank, torch.device("cpu"), slots=2, seed=1) for rank in range(70)]
    own = ranks[5]
    assert own.first_error().startswith("element 0 is 0")
    wide = torch.float64 if own.dtype.is_floating_point else torch.int64
    total = own.inputs.view(own.dtype).to(wide) * 0
    for rank in ranks:  # rounded at each step, as a ring does
        total = (total + rank.inputs.view(own.dtype).to(wide)).to(own.dtype).to(wide)
    own.outputs.view(own.dtype).copy_(total)
    assert own.first_error() is None
    own.outputs[1, 99 * own.dtype.itemsize] ^= 1
    assert own.first_error().startswith("element 99 is")


LOG = """\
n1:7:7 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [2]mlx5_2:1/RoCE [RO]; OOB eth0:10.0.0.1<0>
n1:7:7 [0] NCCL INFO NET/IB : Made virtual device [3] name=mlx5_1+mlx5_2 speed=400000 ndevs=2
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
n1:7:9 [0] NCCL INFO Channel 01 : 0[0] -> 2[2] via SHM/direct/direct
n1:7:9 [0] NCCL INFO Channel 00/0 : 15[7] -> 0[0] [receive] via NET/IB/0/GDRDMA
n1:7:9 [0] NCCL INFO Channel 02/1 : 0[0] -> 9[1] [send] via NET/IB/3(1)/GDRDMA/Shared
n1:7:7 [0] NCCL INFO AllReduce: 8 Bytes -> Algo TREE proto LL channel{Lo..Hi}={0..0}
n1:7:7 [0] NCCL INFO AllReduce: 1073741824 Bytes -> Algo NVLS_TREE proto SIMPLE channel{Lo..Hi}={0..15}
"""


def test_the_log_gives_algorithm_transports_and_nics():
    assert (nccl_log.algorithm_in(LOG), nccl_log.algorithm_in("")) == (("NVLS_TREE", "SIMPLE"), (None, None))
    assert nccl_log.transports_in(LOG) == {"P2P", "SHM", "NET/IB/GDRDMA"}
    assert nccl_log.nics_in(LOG) == {"mlx5_0:1", "mlx5_1", "mlx5_2"}


def server(name="n1", peer=lambda index: "switch"):
    gpus = [
        Gpu(index=index, name="H100", uuid=f"{name}-{index}", pci_address=f"bus{index}", pcie_max_generation=5,
            pcie_max_width=16, nvlinks=[GpuLink(up=True, gb_s=25, peer=peer(index))] * 18)
        for index in range(4)
    ]  # fmt: skip
    ports = [Port(name=f"mlx5_{n}:1", kind="rdma", state="up", built_gbit_s=400) for n in range(4)]
    return Host(role="rank", pid=1, hostname=name, machine=name, gpus=gpus, ports=ports)


def in_pairs(index):
    return f"bus{index ^ 1}"


def test_the_limit_is_that_of_the_links_that_were_taken():
    host, bridged = server(), server(peer=in_pairs).gpus
    peers = [gpu.pci_address for gpu in host.gpus[1:]]
    assert gpu_limit(host.gpus[0], peers, {"P2P"}) == (450, "NVLink x18", "nvlink")
    assert gpu_limit(host.gpus[0], peers, {"SHM"}).path == "PCIe 5.0 x16"
    assert [gpu_limit(bridged[0], peers[: end - 1], {"P2P"}).kind for end in (2, 4)] == ["nvlink", "pcie"]
    nics = [f"mlx5_{n}" for n in range(4)]
    limits = [network_limit(op, host, nics, 4, 8, None).gb_s for op in ("all-reduce", "all-to-all", "sendrecv")]
    assert limits == [200, 87.5, 50]
    assert network_limit("all-reduce", host, ["mlx5_0", "7"], 4, 8, None) is None
    assert network_limit("all-reduce", host, ["eth0"], 1, 8, 100).gb_s == 12.5


@pytest.mark.parametrize(
    ("hosts", "transports", "codes"),
    [
        ([server(), server("n2")], ["NET/IB/GDRDMA", "P2P"], []),
        ([server(), server("n2")], ["NET/Socket", "P2P"], ["rdma-unused"]),
        ([server(), structs.replace(server("n2"), ports=[])], ["NET/Socket", "P2P"], []),
        ([server(), server("n2")], ["NET/IB", "P2P"], ["gpudirect-unused"]),
        ([server()], ["SHM"], ["nvlink-unused"]),
        ([server(peer=in_pairs)], ["P2P", "SHM"], []),
    ],
)
def test_a_transport_below_the_hardware_is_a_finding(hosts, transports, codes):
    uuids = [gpu.uuid for host in hosts for gpu in host.gpus]
    assert [finding.code for finding in transport_findings(hosts, uuids, transports)] == codes


@pytest.mark.parametrize(("network", "outcome"), [("NET/IB/GDRDMA", "pass"), ("NET/Socket", "inconclusive")])
def test_a_fast_all_reduce_across_hosts_passes_the_gpus_whose_links_it_filled(network, outcome):
    result = healthy_result("collective")
    result.hosts, (point,) = two_servers(), result.points
    point.gpus, point.transports = [gpu.uuid for host in result.hosts for gpu in host.gpus], [network, "P2P"]
    point.ranks, point.limit_kind, point.limit_gb_s, point.bus_gb_s = 8, "rdma", 200, 190
    assert result.verdict.outcome == outcome


@pytest.mark.system
@pytest.mark.parametrize("ranks", [3, 8])
def test_every_operation_verifies_on_cpus(cli, ranks):
    outcome = cli(
        f"collective --device cpu -g {ranks} {EVERY_OP} -b 1000 -e 100000 -f 100 -n 3 -w 0 -d bfloat16,uint32"
    )
    points = outcome.verified_points()
    assert len(points) == 24
    factors = dict(zip(OPERATIONS, [2 - 2 / ranks, *[1 - 1 / ranks] * 3, 1, 1], strict=True))
    for point in points:
        assert point["algorithm_gb_s"] == pytest.approx(point["size_bytes"] / point["time_us"] / 1e3)
        assert point["bus_gb_s"] == pytest.approx(point["algorithm_gb_s"] * factors[point["op"]])
        assert point["slowest_us"] >= point["time_us"]
    assert b"Bus bandwidth" in render_plot([xferbench.load(outcome.output)], "svg")
    assert not cli.survivors()
    metrics = cli(f"report {outcome.output} --format prometheus").stdout
    assert metrics.count("xferbench_collective_bus_bytes_per_second{") == 24


@pytest.mark.system
def test_one_wrong_element_fails_its_point_in_every_operation(cli):
    outcome = cli(f"collective --device cpu --ranks 2 {EVERY_OP} -b 1K -e 2K -f 2 -n 3", env=FAULTS)
    assert (outcome.status, [point["verified"] for point in outcome.points]) == (1, [True, False] * 6)
    assert all("wrong result on rank 1: element 7 is" in point["reason"] for point in outcome.points[1::2])


@pytest.mark.system
@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "silent for")])
def test_a_rank_that_dies_or_freezes_is_named_and_the_run_ends(cli, number, words):
    running = cli.start("collective --device cpu --ranks 3 -b 1K -e 9000K -i 1K -n 200 --timeout 4")
    wait_until(lambda: running.output.exists() and '"verified": true' in running.output.read_text(), "a point", 120)
    os.kill(xferbench.load(running.output).hosts[2].pid, number)
    outcome = running.finish()
    assert (outcome.status, outcome.result["status"], outcome.points[0]["verified"]) == (1, "failed", True)
    assert f"rank 2 was {words}" in outcome.stderr
    assert not cli.survivors()


@pytest.mark.gpu
def test_every_operation_verifies_with_nccl_and_one_wrong_element_fails(cli):
    outcome = cli(f"collective --device cuda --ranks 2 {EVERY_OP} -b 2K -e 8M -f 64 -d float,int8,f8e4m3", env=FAULTS)
    assert [point["verified"] for point in outcome.points] == [False, True, True] * 18
    for point in outcome.points:
        assert point["transports"]
        assert (point["algorithm"] is None) == (point["op"] in ("all-to-all", "sendrecv"))
