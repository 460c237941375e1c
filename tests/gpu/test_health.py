"""Limits and findings on stand-in machines, whose facts the real code gathers."""

import json
import os

import pytest

import xferbench
from tests.fixtures import machines
from tests.fixtures.harness import ROOT
from tests.fixtures.samples import SIZES, make_point, make_result
from xferbench.gpu import management
from xferbench.judge.assess import judge_result
from xferbench.measure.limit import set_limit
from xferbench.measure.side import Side
from xferbench.memory.dram import DramRegion
from xferbench.results import link_limits, store
from xferbench.results.link_limits import DirectedLink
from xferbench.results.model import Placement
from xferbench.sweep.area import Area, Lane, Window
from xferbench.sweep.case import Case, Flow
from xferbench.system.counters import CounterWatch
from xferbench.system.facts import Host
from xferbench.units import MIB

RECORDED = ROOT / "tests/released/results/format-1-sweep-on-a-gpu.json"
# What nvbandwidth is reported to reach on such machines: to the GPU, from it, and between two.
HEALTHY_GB_S = {
    machines.hgx_h100: (48.3, 55, 370),
    machines.hgx_b200: (55, 57, 740),
    machines.pcie_a100: (24.5, 26, 17),
    machines.bridged_a100: (24.5, 26, 270),
    machines.pcie_l40s: (25, 26.5, 22),
    machines.gh200: (375, 297, 1700),
}


@pytest.fixture
def hosts_of(monkeypatch, tmp_path):
    return lambda machine: machine.hosts(monkeypatch, tmp_path)


def limited(hosts, segs="vram vram", flows=((0, 1),), network=None, **fields):
    near, far = segs.split()
    case = Case(
        backend="cuda-ipc",
        op="write",
        initiator_seg=near,
        target_seg=far,
        flows=tuple(Flow(*each) for each in flows),
        block_bytes=64 * MIB,
    )
    point = make_point(**case.point_fields() | {"path": "copy", "pool_bytes": 256 * MIB, "ceiling_gb_s": None} | fields)
    if network:
        link_limits.set_limit(point, link_limits.crossings_of(point, hosts, [(*flow, 1) for flow in flows]), network)
    else:
        set_limit(point, case, hosts)
    return point


def route(hosts, segs, peak_gb_s, flows=((0, 0),), **fields):
    rates = {size: size / (9e3 + size / peak_gb_s) for size in SIZES}
    return [
        limited(hosts, segs, flows, block_bytes=size, bandwidth_gb_s=rate, **fields) for size, rate in rates.items()
    ]


def sweep(hosts, to_gpu_gb_s, from_gpu_gb_s, peer_gb_s, peer=1, **fields):
    points = route(hosts, "dram vram", to_gpu_gb_s, **fields) + route(
        hosts, "dram vram", from_gpu_gb_s, op="read", **fields
    )
    return points + route(hosts, "vram vram", peer_gb_s, [(0, min(peer, len(hosts[0].gpus) - 1))])


def findings(hosts, points):
    return {finding.code: finding for finding in judge_result(make_result(points, hosts=hosts)).findings}


def after_the_pass():
    """What the target says of its GPU."""
    return {"target": Placement(gpus=[management.describe_state(management.sample_at_rest(0))])}


@pytest.mark.parametrize(
    ("machine", "segs", "flows", "fields", "gb_s", "path"),
    [
        (machines.hgx_h100, "dram vram", [(0, 0)], {}, 63, "PCIe 5.0 x16"),
        (machines.hgx_h100, "dram vram", [(0, 0)], {"traffic": "bidirectional"}, 126, "PCIe 5.0 x16, both ways"),
        (machines.hgx_h100, "dram vram", [(0, 0)], {"traffic": "ping-pong"}, 63, "PCIe 5.0 x16"),
        (machines.hgx_h100, "dram vram", [(0, 0), (1, 1)], {}, 63, "PCIe 5.0 x16 bridge"),
        (machines.hgx_h100, "dram vram", [(0, 0), (1, 2)], {}, 126, "2 x PCIe 5.0 x16"),
        (machines.hgx_h100, "vram vram", [(0, 1)], {}, 450, "NVLink x18 (NVSwitch)"),
        (machines.hgx_h100, "vram vram", [(0, 1), (0, 2), (0, 3)], {}, 450, "NVLink x18 (NVSwitch)"),
        (machines.hgx_h100, "vram vram", [(0, 1), (2, 3)], {}, 900, "2 x NVLink x18 (NVSwitch)"),
        (machines.hgx_h100, "vram vram", [(0, 1, 300), (2, 3, 100)], {}, 600, "NVLink x18 (NVSwitch)"),
        (machines.hgx_h100, "vram vram", [(0, 0)], {}, 1676, "GPU memory"),
        (machines.hgx_h100, "vram vram", [(0, 0)], {"traffic": "bidirectional"}, 1676, "GPU memory"),
        (machines.hgx_h100, "vram vram", [(0, 0)], {"path": "send, VRAM staged"}, 63, "PCIe 5.0 x16"),
        (machines.hgx_h100, "vram vram", [(0, 0)], {"pool_bytes": 16 * MIB}, None, None),
        (machines.hgx_h100, "dram vram", [(0, 0)], {"bandwidth_gb_s": 80}, None, None),
        (machines.hgx_h100, "dram dram", [(0, 0)], {}, None, None),
        (machines.hgx_h100, "vram file", [(0, 0)], {}, None, None),
        (machines.hgx_b200, "vram vram", [(0, 7)], {}, 900, "NVLink x18 (NVSwitch)"),
        (machines.pcie_a100, "vram vram", [(0, 1)], {}, 31.5, "PCIe 4.0 x16"),
        (machines.bridged_a100, "vram vram", [(0, 1)], {}, 300, "NVLink x12"),
        (machines.bridged_a100, "vram vram", [(0, 2)], {}, 31.5, "PCIe 4.0 x16"),
        (machines.pcie_l40s, "vram vram", [(0, 2), (1, 3)], {}, 31.5, "PCIe 4.0 x16 bridge"),
        (machines.gh200, "vram dram", [(0, 0)], {}, 447, "NVLink-C2C"),
    ],
)
def test_the_limit_is_the_narrowest_link_as_built(hosts_of, machine, segs, flows, fields, gb_s, path):
    point = limited(hosts_of(machine()), segs, flows, **fields)
    assert (point.limit_gb_s, point.limit_path) == (gb_s and pytest.approx(gb_s, rel=1e-3), path)


@pytest.mark.parametrize(("vendor", "path"), [("0x8086", "PCIe 4.0 x8 bridge"), ("0x1b36", "PCIe 5.0 x16")])
def test_a_narrower_bridge_counts_unless_it_is_emulated(hosts_of, vendor, path):
    machine = machines.hgx_h100()
    machine.uplink, machine.port_vendor = (4, 8), vendor
    assert limited(hosts_of(machine), "dram vram").limit_path == path


def test_between_machines_a_gpus_link_is_no_limit_without_the_ports(hosts_of):
    hosts = hosts_of(machines.hgx_h100())
    hosts[1].machine = "another"
    assert limited(hosts).limit_gb_s is None
    assert limited(hosts, network=lambda _: [DirectedLink("rdma", "400G", 50, "port")]).limit_gb_s == 50
    assert limited(hosts, network=lambda _: [DirectedLink("rdma", "800G", 100, "port")]).limit_path == "PCIe 5.0 x16"


@pytest.mark.parametrize("machine", HEALTHY_GB_S)
def test_healthy_machines_raise_nothing(hosts_of, machine):
    hosts = hosts_of(machine())
    points = sweep(hosts, *HEALTHY_GB_S[machine])
    assert all(point.limit_gb_s for point in points)
    assert findings(hosts, points) == {}


@pytest.mark.parametrize(
    ("fault", "rates", "code", "evidence"),
    [
        ({"nvlinks": ["switch", None] * 9}, (54, 55, 185), "nvlink-down", "GPU 0: has 9 of its 18 NVLinks down"),
        ({"current_width": 8}, (27, 27, 370), "pcie-link", "GPU 0: PCIe link is x8 of x16"),
        ({"current_generation": 3}, (12, 13, 370), "pcie-link", "GPU 0: runs at Gen3 x16"),
        ({"width": 8, "card_width": 16}, (27, 27, 370), "pcie-link", "a slot that gives Gen5 x8"),
        ({"generation": 3, "card_generation": 5}, (12, 13, 370), "pcie-link", "a slot that gives Gen3 x16"),
        ({}, (46, 46, 370), None, None),  # the slowest healthy machine seen
        ({}, (44.4, 44.4, 370), "marginal-link", "70% of the 63.0 of PCIe 5.0 x16"),
        ({}, (39, 39, 370), "marginal-link", "61% of the 63.0 of PCIe 5.0 x16"),
        ({}, (27, 27, 370), "slow-link", "43% of the 63.0 of PCIe 5.0 x16"),
        ({}, (54, 30, 370), "slow-link", "D2H 29."),
        ({}, (54, 55, 200), "slow-link", "of NVLink x18"),
        ({"pcie_kb_s": 20_000_000}, (44, 44, 370), "other-process", "GPU 0 moved 40.0 GB/s"),
        ({"pids": [1], "busy_percent": 97}, (54, 55, 370), "other-process", "97% busy with another process"),
        ({"pids": [1]}, (54, 55, 370), None, None),
        ({"pids": [os.getpid()], "busy_percent": 97}, (54, 55, 370), None, None),
    ],
)
def test_each_fault_of_a_gpu_is_named_once(hosts_of, fault, rates, code, evidence):
    machine = machines.hgx_h100()
    vars(machine.cards[0]).update(fault)
    hosts = hosts_of(machine)
    machine.cards[0].current_generation = fault.get("current_generation", machine.cards[0].generation)
    found = findings(hosts, sweep(hosts, *rates, placement=after_the_pass()))
    if rates[:2] == (54, 30):
        assert "from the" in found.pop("slow-direction").evidence
    assert list(found) == [code] * bool(code)
    assert not code or evidence in found[code].evidence
    assert not code or found[code].about_hardware == (
        code not in ("other-process", "marginal-link") and "slot" not in evidence
    )


def test_a_bridge_that_trained_narrow(hosts_of):
    machine = machines.hgx_h100()
    machine.current_uplink = (5, 8)
    hosts = hosts_of(machine)
    found = findings(hosts, sweep(hosts, 27, 27, 370))
    assert list(found) == ["pcie-link"]
    assert "PCIe switch 0000:a0:00.0: its uplink runs at x8 of x16, which slows GPU 0" in found["pcie-link"].evidence


def test_a_board_whose_nvlinks_are_all_down(hosts_of):
    machine = machines.hgx_h100()
    for card in machine.cards:
        card.nvlinks = [None] * 18
    hosts = hosts_of(machine)
    assert set(findings(hosts, sweep(hosts, 54, 55, 38))) == {"nvlink-down", "gpus-over-pcie"}


def test_a_card_with_fewer_nvlinks_than_its_chip(hosts_of):
    machine = machines.hgx_h100()
    for card in machine.cards:
        card.name, card.nvlinks = "NVIDIA H800", ["switch"] * 8 + [None] * 10
    hosts = hosts_of(machine)
    assert limited(hosts).limit_gb_s == 200 and findings(hosts, sweep(hosts, 54, 55, 165)) == {}


def test_gpus_that_no_bridge_joins(hosts_of):
    hosts = hosts_of(machines.bridged_a100())
    found = findings(hosts, sweep(hosts, 25, 26, 20, peer=2))
    assert list(found) == ["gpus-over-pcie"] and "--target-device 1" in found["gpus-over-pcie"].remedy


def test_links_that_are_down_count_for_more_than_a_pair_that_no_bridge_joins(hosts_of):
    machine = machines.bridged_a100()
    for card in machine.cards[2:4]:
        card.nvlinks = [None] * 12
    for card in machine.cards:
        card.name = "NVIDIA A100-SXM4-80GB"
    hosts = hosts_of(machine)
    found = findings(hosts, [limited(hosts, flows=[flow], bandwidth_gb_s=20) for flow in ((0, 2), (2, 3))])
    assert found["gpus-over-pcie"].about_hardware and "are down (1 more case" in found["gpus-over-pcie"].evidence


def test_a_small_block_is_held_to_what_healthy_links_give_at_its_size(hosts_of):
    hosts = hosts_of(machines.hgx_h100())
    found = findings(hosts, [limited(hosts, "dram vram", [(0, 0)], block_bytes=MIB, bandwidth_gb_s=26.5)])
    assert "42% of the 63.0 of PCIe 5.0 x16, where healthy is 27.7 or more" in found["marginal-link"].evidence


@pytest.mark.parametrize("fields", [{"backend": "torch-copy"}, {"renew": "register"}, {"batch": 1024}])
def test_a_link_is_not_blamed_for_the_software(hosts_of, fields):
    hosts = hosts_of(machines.hgx_h100())
    points = [each for each in route(hosts, "dram vram", 30, **fields) if each.batch * each.block_bytes <= 256 * MIB]
    assert "slow-link" not in findings(hosts, points)


@pytest.mark.parametrize(
    ("kind", "backend", "limit_gb_s", "share", "cores", "is_slow"),
    [
        ("ethernet", "tcp", 0.125, 0.94, 0.1, False),
        ("ethernet", "tcp", 0.125, 0.5, 0.1, True),
        ("given", "tcp", 1.25, 0.5, 0.4, True),
        ("ethernet", "tcp", 1.25, 0.5, 1.0, False),
        ("ethernet", "tcp", 12.5, 0.3, 0.6, False),
        ("rdma", "nixl", 50, 0.95, 1.0, False),
        ("rdma", "nixl", 50, 0.5, 1.0, True),
    ],
)
def test_a_slow_network_link(hosts_of, kind, backend, limit_gb_s, share, cores, is_slow):
    hosts = hosts_of(machines.hgx_h100())
    fields = {"network": lambda _: [DirectedLink(kind, "a port", limit_gb_s, 0)], "backend": backend}
    points = route(hosts, "dram dram", share * limit_gb_s, placement={"target": Placement(cpu_cores=cores)}, **fields)
    assert ("slow-link" in findings(hosts, points)) == is_slow


@pytest.mark.parametrize(
    ("machine", "evidence"),
    [
        (machines.hgx_h100, "NVLink CRC errors rose by 3,600"),
        (machines.hgx_b200, "NVLink receive errors rose by 3,600"),
        (machines.bridged_a100, "NVLink CRC errors rose by 200"),
    ],
)
def test_counters_that_rise_are_named(hosts_of, machine, evidence):
    hosts = hosts_of(built := machine())
    watch = CounterWatch([lambda: management.error_counters(0)])
    assert watch.risen() == {}
    built.cards[0].pcie_replays += 40
    built.cards[0].nvlink_errors += 200
    points = sweep(hosts, *HEALTHY_GB_S[machine])
    points[3].placement = {role: Placement(counters=watch.risen()) for role in ("initiator", "target")}
    found = findings(hosts, points)
    assert list(found) == ["link-errors"]
    assert all(text in found["link-errors"].evidence for text in ("GPU 0", "PCIe replays rose by 40", evidence))


def test_a_side_counts_from_the_start_of_each_point(monkeypatch):
    side, counts, windows = Side("target", Host(role="target", pid=0)), {"drops": 5}, [Window(0, 0)]
    side.regions[0] = DramRegion.allocate(MIB)
    monkeypatch.setattr("xferbench.system.traffic.Traffic.error_counters", lambda _: dict(counts))
    for rise in (2, 0):
        side.arrange([Lane(0, 0, "read", Area(4096, 1, "contiguous"))])
        side.poison(windows, 1)
        counts["drops"] += rise
        assert side.check(windows).placement.counters == ({"drops": rise} if rise else {})
    side.close()


def test_a_file_from_before_limits_gets_a_true_verdict():
    document = json.loads(RECORDED.read_text())
    for point in document["points"]:
        point.pop("limit_gb_s", None)
    assert {finding.code for finding in judge_result(xferbench.load(RECORDED)).findings} == {"shared-gpu"}
    for point in document["points"]:
        if point["initiator_seg"] != point["target_seg"]:
            point["bandwidth_gb_s"] = min(point["bandwidth_gb_s"], 44.4)
    found = {finding.code: finding for finding in judge_result(store.decode(json.dumps(document), "old")).findings}
    assert "of PCIe 5.0 x16" in found["marginal-link"].evidence
    assert "sees one GPU" in found["shared-gpu"].remedy
