"""Ports, their limits and their findings, on stand-in sysfs trees."""

import os
from dataclasses import replace

import pytest

from tests.fixtures.library_pairs import setup_for
from tests.fixtures.samples import make_point, make_result
from tests.fixtures.stand_in_ports import EDR, NDR, add_interface, add_rails, add_rdma, card, write
from xferbench import backends
from xferbench.backends.support.data_address import check_choice
from xferbench.backends.support.nixl_devices import ucx_variables
from xferbench.judge.assess import judge_result
from xferbench.kinds.sweep import view as sweep
from xferbench.measure.affinity import Affinity, Locality, locality_of
from xferbench.measure.limit import record_network_path, set_limit
from xferbench.results.model import Placement
from xferbench.sweep.area import Area, Lane
from xferbench.sweep.case import Case, Flow
from xferbench.system import ethtool, network, ports, traffic
from xferbench.system.counters import CounterWatch
from xferbench.system.facts import Gpu, Host
from xferbench.traits import Traits
from xferbench.units import MIB


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "SYSFS", tmp_path)
    monkeypatch.setattr(ethtool, "fastest_mode_gbit_s", {"eth0": 400, "eth1": 400}.get)
    return tmp_path


def across(interface, gb_s, read_gb_s=None, threads=1, given=None, **fields):
    """A write and a read between two machines that both have the stand-in ports."""
    result = make_result([])
    for host, name in zip(result.hosts, ("node1", "node2"), strict=True):
        host.machine, host.hostname, host.ports = name, name, ports.describe_ports()
    for op, rate in (("write", gb_s), ("read", read_gb_s or gb_s)):
        shape = {"backend": "nixl", "op": op, "block_bytes": 64 * MIB, "threads": threads}
        point = make_point(**shape, **fields)
        point.bandwidth_gb_s, point.ceiling_gb_s = rate, None
        point.placement = {role: Placement(interface=interface) for role in ("initiator", "target")}
        record_network_path(point, result.hosts)
        set_limit(
            point,
            Case(**shape, initiator_seg="dram", target_seg="dram", flows=(Flow(0, 0),), link_gbit_s=given),
            result.hosts,
        )
        result.points.append(point)
    return result


def limit(result):
    return result.points[0].limit_gb_s, result.points[0].limit_path


def findings(result):
    return {finding.code: finding for finding in judge_result(result).findings}


def test_healthy_rails_beside_a_spare_port_have_no_fault(sysfs):
    add_rails(sysfs)
    add_rdma(sysfs, "mlx5_8", "200 Gb/sec (4X HDR)", card(sysfs, 1, 0), board="a storage card")
    add_rdma(sysfs, "mlx5_9", "10 Gb/sec (4X SDR)", card(sysfs, 2, 0), state="1: DOWN")
    add_interface(sysfs, "eth0", 1000, card(sysfs, 3, 0))
    result = across("mlx5_5:1", 48, 45)
    assert limit(result) == (50, "400 Gbit/s InfiniBand")
    assert {code: finding.about_hardware for code, finding in findings(result).items()} == {"rdma-port-down": False}
    port = next(port for port in result.hosts[0].ports if port.name == "mlx5_5:1")
    assert (port.state, port.numa_node, port.pci_address) == ("up", 1, "0000:e5:00.0")
    two = across(None, 95, path="NIXL UCX, rc_mlx5/mlx5_0:1 + rc_mlx5/mlx5_1:1, zero-copy")
    assert limit(two) == (100, "2 x 400 Gbit/s InfiniBand")


@pytest.mark.parametrize("given", [None, 400])
def test_data_that_is_spread_over_rdma_and_tcp_is_not_held_to_one_port(sysfs, given):
    add_rails(sysfs)
    result = across("mlx5_0:1", 60, given=given, path="NIXL UCX, rc_mlx5/mlx5_0:1 + tcp/eth0, zero-copy")
    assert limit(result) == (None, None)
    assert any("--link-gbit-s" in warning for warning in result.points[0].warnings) == bool(given)


@pytest.mark.parametrize("used", ["mlx5_3:1", "mlx5_0:1"])
def test_an_infiniband_port_that_lags_its_siblings_is_named(sysfs, used):
    add_rails(sysfs, [NDR] * 3 + [EDR] + [NDR] * 4)
    result = across(used, 12)
    assert limit(result)[0] == 50
    assert "mlx5_3 on node2: port runs at 100 of 400 Gbit/s" in findings(result)["port-rate"].evidence


def test_an_infiniband_port_on_one_lane_is_named_without_siblings(sysfs):
    add_rails(sysfs, ["100 Gb/sec (1X NDR)"])
    assert "`ibstat mlx5_0 1`" in findings(across("mlx5_0:1", 12))["port-rate"].remedy


@pytest.mark.parametrize(("used", "name"), [("eth0", "Ethernet"), ("eth0.7", "Ethernet"), ("mlx5_0:1", "RoCE")])
def test_an_ethernet_port_below_its_fastest_mode_is_named(sysfs, used, name):
    add_interface(sysfs, "eth0", 100_000, device := card(sysfs, 1, 0))
    add_interface(sysfs, "eth0.7", 100_000, lower=["eth0"])
    add_rdma(sysfs, "mlx5_0", EDR, device, netdev="eth0")
    result = across(used, 12)
    assert limit(result) == (50, f"400 Gbit/s {name}")
    assert "`ethtool eth0`" in findings(result)["port-rate"].remedy
    assert findings(across(used, 12, given=100)) == {}


def test_a_bond_gives_each_connection_one_port(sysfs):
    for k in (0, 1):
        add_interface(sysfs, f"eth{k}", 400_000, card(sysfs, k, 0))
    bond = add_interface(sysfs, "bond0", 800_000, lower=["eth0", "eth1"])
    assert [limit(across("bond0", 1, threads=threads))[0] for threads in (1, 4)] == [50, 100]
    write(sysfs / "class/net/eth1", operstate="down", speed=-1)
    assert "eth1 on node1: port is down" in findings(across("bond0", 1))["port-rate"].evidence
    write(bond / "bonding", active_slave="eth0")
    assert limit(across("bond0", 1, threads=4))[0] == 50


def test_roce_over_a_bond_has_all_of_its_ports(sysfs):
    for k in (0, 1):
        add_interface(sysfs, f"ens{k}", 200_000, device := card(sysfs, 1, 0, function=k))
    add_interface(sysfs, "bond0", 400_000, lower=["ens0", "ens1"])
    add_rdma(sysfs, "mlx5_bond_0", "200 Gb/sec (4X HDR)", device, netdev="bond0")
    assert limit(across("mlx5_bond_0:1", 23)) == (50, "2 x 200 Gbit/s RoCE")
    one_queue_pair = Traits(fills_link="rdma", over_rdma=True, flow_labels=(7,))
    assert limit(across("mlx5_bond_0:1", 23, traits=one_queue_pair))[0] == 25


def test_a_nics_pcie_link_is_part_of_the_limit(sysfs):
    add_rdma(sysfs, "mlx5_0", NDR, card(sysfs, 1, 0, now=(5, 8)))
    assert limit(across("mlx5_0:1", 27)) == (pytest.approx(31.5, abs=0.01), "400 Gbit/s InfiniBand behind PCIe 5.0 x8")
    assert limit(across("mlx5_0:1", 48))[0] == 50  # a virtual machine may report a false link


@pytest.mark.parametrize("used", ["eth0", "veth0", "rxe0:1"])
def test_virtual_ports_have_no_rate(sysfs, used):
    add_interface(sysfs, "eth0", 10_000, card(sysfs, 1, -1, "vmxnet3"))
    add_interface(sysfs, "veth0", 10_000)
    add_rdma(sysfs, "rxe0", "10 Gb/sec (1X FDR10)", netdev="veth0")
    assert limit(across(used, 1)) == (None, None)


def test_the_table_names_the_node_that_a_side_kept_to():
    point = make_point(placement={"target": Placement(bound_to="node 1 (GPU 4)")})
    assert sweep.notes([point])[-1] == "NUMA: the target kept to node 1 (GPU 4)."


def test_a_direction_at_half_its_rate_is_named(sysfs):
    add_rails(sysfs)
    finding = findings(across("mlx5_0:1", 48, 24))["slow-direction"]
    assert "PFC or QoS settings of mlx5_0:1 on the target" in finding.remedy
    evidence = finding.evidence
    assert evidence.startswith("from the target (node2, mlx5_0:1) to the initiator (node1, mlx5_0:1), data moves at 24")


def test_rdma_carriers_and_their_errors_come_from_the_ports_counters(sysfs, monkeypatch):
    rails = add_rails(sysfs)
    monkeypatch.setattr(traffic, "_open_files", lambda: {"/dev/infiniband/uverbs0": 9})
    watch = traffic.Traffic()
    errors = CounterWatch([watch.error_counters])
    watch.start()
    write(rails[2] / "counters", port_xmit_data=MIB // 4, symbol_error=7, port_xmit_wait=900)
    write(rails[5] / "counters", port_rcv_data=72, symbol_error=3)
    assert (watch.stop(MIB), errors.risen()) == (["mlx5_2:1"], {"mlx5_2:1 symbol_error": 7})


@pytest.mark.parametrize(("interface", "rdma_port"), [("eth0.7", "mlx5_0:1"), ("data0", "mlx5_1:1")])
def test_a_data_address_on_a_vlan_or_a_partition_means_the_rdma_port_under_it(sysfs, monkeypatch, interface, rdma_port):
    roce, infiniband = card(sysfs, 1, 0), card(sysfs, 2, 0)
    add_interface(sysfs, "eth0", 400_000, roce)
    add_interface(sysfs, "eth0.7", 400_000, lower=["eth0"])
    add_rdma(sysfs, "mlx5_0", NDR, roce, netdev="eth0")
    add_rdma(sysfs, "mlx5_1", NDR, infiniband)
    for name, index in (("ib0", 4), ("data0", 5)):
        write(add_interface(sysfs, name, 400_000, infiniband), type=32, ifindex=index, iflink=4)
    monkeypatch.setattr(network, "interface_of", lambda address: interface)
    monkeypatch.setattr(network, "address_of", lambda *_: "192.0.2.1")
    setup, described = setup_for("target", data_address="192.0.2.1"), ports.describe_ports()
    assert ucx_variables(setup)["UCX_NET_DEVICES"] == f"{rdma_port},{interface}"
    assert check_choice(setup.options, "target", [rdma_port], described) == []
    (warning,) = check_choice(setup.options, "target", ["mlx5_0:1", "mlx5_1:1"], described)
    assert "was not kept to" in warning
    assert [port.netdev for port in described if port.kind == "rdma"] == ["eth0", "ib0"]


def test_a_side_belongs_with_its_gpu_or_else_its_nic(sysfs):
    add_rails(sysfs)
    gpus = [Gpu(index=k, name="H100", uuid=f"GPU-{k}", numa_node=k) for k in (0, 1)]
    host = Host(role="target", pid=1, gpus=gpus, ports=ports.describe_ports(), rdma_devices=["mlx5_0"])
    dram, nixl = setup_for("target"), backends.get("nixl")
    assert locality_of(host, replace(dram, seg="vram", device=1), nixl, "GPU-0") == Locality(1, "GPU 1")
    assert locality_of(host, dram, backends.get("cuda-ipc"), "GPU-1") == Locality(1, "GPU 1")
    assert locality_of(host, setup_for("target", device_list="mlx5_6"), nixl, "GPU-far") == Locality(1, "mlx5_6")
    assert locality_of(host, setup_for("target", device_list="mlx5_0,mlx5_6"), nixl, None) is None


@pytest.mark.parametrize(
    ("name", "locality"), [("tcp", Locality(1, "eth0")), ("torch", Locality(1, "eth0")), ("nixl", None)]
)
def test_beside_rdma_only_a_backend_that_follows_the_route_belongs_with_its_nic(sysfs, monkeypatch, name, locality):
    add_interface(sysfs, "eth0", 400_000, card(sysfs, 1, 1))
    monkeypatch.setattr(network, "route_interface", lambda peer: "eth0")
    host = Host(role="target", pid=1, ports=ports.describe_ports(), rdma_devices=["mlx5_0"])
    assert locality_of(host, setup_for("target"), backends.get(name), None) == locality


def test_a_side_keeps_to_the_allowed_cpus_of_its_node_until_released(monkeypatch):
    allowed, moves = {1, 2, 3, 4, 5, 8}, []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: moves.append(sorted(cpus)))
    affinity = Affinity(Host(role="target", pid=1, numa_nodes={0: [0, 1, 2, 3], 1: [4, 5, 6], 2: [8, 9]}), "target")
    for connection, node in enumerate((1, 0, 2)):
        affinity.move(connection, Locality(node, f"GPU {connection}"), lanes=1)
    assert moves == [[4, 5], [1, 2, 3], sorted(allowed)]  # one CPU is too few for two sides
    assert affinity.describe() == "node 0 (GPU 1), node 1 (GPU 0)"
    assert affinity.cpus_of([Lane(connection, 0, "write", Area(64, 1, "contiguous")) for connection in (0, 1)]) == [
        5,
        3,
    ]
    affinity.release()
    assert (moves[3:], affinity.describe()) == ([sorted(allowed)], None)
