"""Unusable RDMA devices, and RDMA that was expected in vain, on stand-in sysfs trees."""

import pytest

from tests.fixtures.samples import make_point, make_result
from tests.fixtures.stand_in_ports import NDR, add_rdma, card, write
from xferbench import backends
from xferbench.backends.contract import End, Route
from xferbench.backends.options import BackendOptions
from xferbench.judge.assess import judge_hosts, judge_result
from xferbench.system import ports, verbs
from xferbench.system.facts import Host, Port
from xferbench.traits import Traits


@pytest.mark.parametrize(
    ("state", "has_file", "has_provider", "driver", "codes", "tries_nixl"),
    [
        ("4: ACTIVE", True, True, "bnxt_en", [], True),
        ("1: DOWN", True, True, "mlx5_core", ["rdma-port-down"], False),
        ("2: INIT", True, True, "mlx5_core", ["rdma-port-down"], False),
        ("4: ACTIVE", False, False, "mlx5_core", ["rdma-no-access"], False),
        ("4: ACTIVE", True, False, "bnxt_en", ["rdma-no-provider"], False),
        ("4: ACTIVE", True, False, "mlx5_core", ["rdma-no-provider"], True),
    ],
)
def test_only_a_usable_device_counts(tmp_path, monkeypatch, state, has_file, has_provider, driver, codes, tries_nixl):
    monkeypatch.setattr(ports, "SYSFS", tmp_path)
    monkeypatch.setattr(verbs, "DEVICE_FILES", write(tmp_path / "dev", **{"uverbs3": ""} if has_file else {}))
    monkeypatch.setattr(verbs, "devices_with_provider", lambda: {"nic0"} if has_provider else set())
    add_rdma(tmp_path, "nic0", NDR, card(tmp_path, 1, 0, driver), state=state)
    write(tmp_path / "class/infiniband_verbs/uverbs3", ibdev="nic0")
    host = Host(role="target", pid=1, rdma_devices=["nic0"], ports=ports.describe_ports())
    findings = judge_hosts([host]).findings
    assert [finding.code for finding in findings] == codes
    assert any("subnet manager" in finding.remedy for finding in findings) == ("INIT" in state)
    end = End(host, "dram", 0)
    assert ("nixl" in backends.auto_order(Route(end, end, "stream", BackendOptions()))) == tries_nixl


@pytest.mark.parametrize(
    ("backend", "options", "environment", "machines", "is_found"),
    [
        ("nixl", {"backend": ["nixl"]}, {}, "ab", True),
        ("nixl", {"backend": ["nixl"]}, {}, "aa", False),
        ("nixl", {"backend": ["nixl"]}, {"UCX_TLS": "rc_x,tcp"}, "aa", True),
        ("nixl", {"backend": ["nixl"], "device_list": ["mlx5_0"]}, {}, "aa", True),
        ("nixl", {"backend": ["nixl"], "device_list": ["eth0"]}, {}, "ab", False),
        ("nixl", {"backend": ["nixl"]}, {"UCX_TLS": "tcp,cuda_copy"}, "ab", False),
        ("nixl", {"backend": ["nixl"]}, {"UCX_TLS": "^ib"}, "ab", False),
        ("nixl", {"backend": ["nixl"]}, {"UCX_TLS": "^cma"}, "ab", True),
        ("mooncake", {"backend": ["mooncake"]}, {"MC_FORCE_TCP": "1"}, "ab", False),
        ("tcp", {"backend": ["tcp"]}, {}, "ab", False),
        ("tcp", {}, {}, "ab", True),
    ],
)
def test_tcp_is_a_finding_where_rdma_was_asked_for_or_expected(backend, options, environment, machines, is_found):
    point = make_point(backend=backend)
    point.traits = Traits(over_sockets=True, fills_link="ip" if backend == "tcp" else "rdma")
    result = make_result([point])
    result.options = options
    for host, machine in zip(result.hosts, machines, strict=True):
        host.machine, host.environment, host.rdma_devices = machine, environment, ["mlx5_0"]
        host.ports = [Port(name="eth0", kind="ethernet"), Port(name="mlx5_0:1", kind="rdma", state="up")]
    assert ("rdma-unused" in [finding.code for finding in judge_result(result).findings]) == is_found
