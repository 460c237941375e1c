"""The judge's blame within one server, on made-up results of `xferbench check`."""

import pytest

from tests.fixtures.judged import checked, server
from xferbench.judge.server import worth_repeating
from xferbench.system.facts import PcieBridge


def change(result, tests, subjects, factor=None, **fields):
    points = [p for p in result.points if p.test in tests and any(subject in p.subject for subject in subjects)]
    assert points
    for point in points:
        if factor:
            point.bandwidth_gb_s, point.tflop_s = (x and x * factor for x in (point.bandwidth_gb_s, point.tflop_s))
        for name, value in fields.items():
            setattr(point, name, value)
    return result


def named(result, *statuses):
    return sorted(part.name for part in result.verdict.parts if part.status in (statuses or ("fail", "warn")))


def behind_two_switches():
    host = server()
    for n, devices in enumerate(zip(host.gpus, host.ports, strict=True)):
        for device in devices:
            device.pcie_bridges = [PcieBridge(address=f"0000:{n // 2}1:00.0", generation=5, width=16)]
    return host


def test_a_healthy_server_passes_every_gpu_and_nic():
    result = checked(server())
    assert (result.verdict.outcome, len(named(result, "pass")), named(result)) == ("pass", 8, [])
    assert worth_repeating(result.hosts[0], result.points) == []


@pytest.mark.parametrize(
    ("tests", "subjects", "expected"),
    [
        (["H2D", "D2H", "H2D at once", "GPUDirect"], ["GPU 2"], "GPU 2"),
        (["GEMM"], ["GPU 1"], "GPU 1"),
        (["GPU memory"], ["GPU 3"], "GPU 3"),
        (["P2P"], ["GPU 0"], "GPU 0"),
        (["P2P"], ["GPU 0 to GPU 3", "GPU 3 to GPU 0"], "GPU 0 to GPU 3"),
        (["NIC loopback", "GPUDirect", "NIC to NIC"], ["mlx5_1"], "mlx5_1"),
        (["NIC to NIC"], ["mlx5_1"], "mlx5_1"),
        (["GPUDirect"], ["mlx5_2"], "GPU 2 to mlx5_2"),
    ],
)
def test_three_quarters_of_the_speed_fail_the_smallest_part(tests, subjects, expected):
    result = change(checked(server()), tests, subjects, 0.75)
    assert named(result) == named(result, "fail") == [expected]
    assert worth_repeating(result.hosts[0], result.points)


def test_a_switch_is_named_if_all_below_it_are_slow_with_dram():
    below = ["GPU 0", "GPU 1", "mlx5_0", "mlx5_1"]
    result = change(checked(behind_two_switches()), ["H2D", "D2H", "NIC loopback", "NIC to NIC"], below, 0.5)
    assert named(result) == ["PCIe switch 0000:01:00.0"]


def test_a_switch_that_trained_narrow_is_named_and_excuses_only_what_crosses_it():
    host, below = behind_two_switches(), ["GPU 0", "GPU 1", "mlx5_0", "mlx5_1"]
    for device in (*host.gpus[:2], *host.ports[:2]):
        device.pcie_bridges[0].current_width = 8
    result = change(checked(host), ["H2D", "D2H", "NIC loopback", "NIC to NIC"], below, 0.5)
    assert named(result) == ["PCIe switch 0000:01:00.0"]
    assert named(change(result, ["GEMM"], ["GPU 1"], 0.7)) == ["GPU 1", "PCIe switch 0000:01:00.0"]


def test_the_slower_of_two_nics_fails_if_it_is_also_under_its_limit():
    result = checked(server())
    result.points = [point for point in result.points if set(point.nics) <= {"mlx5_0", "mlx5_1"}]
    assert named(change(result, ["NIC loopback", "GPUDirect", "NIC to NIC"], ["mlx5_1"], 0.68), "fail") == ["mlx5_1"]


def test_a_switch_that_is_slow_only_under_load_leaves_the_server_in_doubt():
    result = change(checked(behind_two_switches()), ["H2D at once"], ["GPU 2", "GPU 3"], 0.5)
    assert (result.verdict.outcome, named(result)) == ("inconclusive", ["PCIe switch 0000:11:00.0"])


def test_the_host_is_named_if_every_gpu_is_slow():
    assert named(change(checked(server()), ["H2D"], ["GPU"], 0.4)) == ["node1"]


def test_two_faults_are_both_named():
    result = change(checked(server()), ["NIC loopback", "GPUDirect", "NIC to NIC"], ["mlx5_3"], 0.5)
    change(result, ["GEMM"], ["GPU 0"], status="failed", fault="hang", reason="it hung")
    assert named(result) == ["GPU 0", "mlx5_3"]


def test_a_test_that_crashed_blames_no_device_and_passes_none():
    result = change(checked(server()), ["H2D"], ["GPU 0"], status="failed", reason="killed")
    assert (result.verdict.outcome, named(result)) == ("inconclusive", [])


def test_wrong_bytes_that_do_not_recur_still_fail_the_host():
    result = change(checked(server()), ["P2P"], ["GPU 0 to GPU 1"], fault="wrong bytes")
    assert named(result, "fail") == ["node1"]


def test_rails_that_do_not_reach_each_other_still_pass():
    assert change(checked(server()), ["NIC to NIC"], ["mlx5"], status="skipped").verdict.outcome == "pass"


@pytest.mark.parametrize(("option", "name"), [("expect_gpus", "missing GPU"), ("expect_nics", "missing NIC")])
def test_a_part_that_is_missing_altogether_fails(option, name):
    result = checked(server())
    result.options = {option: ["4"]}
    assert named(result) == []
    result.options = {option: ["5"]}
    assert named(result, "fail") == [name]


def test_a_server_that_is_slower_than_the_good_one_fails():
    assert named(change(checked(server()), ["GEMM"], ["GPU"], like_speed=800), "fail") == ["node1"]


def test_gpus_whose_peer_tests_were_skipped_do_not_pass():
    result = change(checked(server()), ["P2P"], ["GPU"], status="skipped", cause="out of memory")
    assert (result.verdict.outcome, named(result)) == ("inconclusive", [])
    assert "P2P (out of memory)" in {one.seen for one in result.verdict.not_tested}


def test_a_port_that_is_down_fails_if_it_is_expected_and_may_else_be_a_spare():
    host = server()
    host.gpus, host.ports = host.gpus[:1], host.ports[:1]
    host.ports[0].state = "down"
    result = checked(host)
    assert (result.verdict.outcome, named(result, "warn")) == ("pass", ["mlx5_0"])
    result.like = host
    assert result.verdict.outcome == "pass"
    result.options = {"expect_nics": ["1"]}
    assert named(result, "fail") == ["mlx5_0"]


@pytest.mark.parametrize(
    ("tests", "gpus", "factor", "outcome"),
    [(["H2D", "D2H"], 2, 0.84, "inconclusive"), (["GEMM"], 3, 0.75, "inconclusive"), (["H2D"], 3, 0.75, "fail")],
)
def test_slow_gpus_do_not_pass_for_being_many(tests, gpus, factor, outcome):
    slow = [f"GPU {n}" for n in range(gpus)]
    result = change(checked(server()), tests, slow, factor)
    assert (result.verdict.outcome, named(result)) == (outcome, slow)


def test_a_virtual_machines_gpus_may_be_far_from_its_memory():
    result = change(checked(server()), ["H2D", "D2H"], ["GPU 0", "GPU 1"], 0.84)
    for gpu in result.hosts[0].gpus:
        gpu.passthrough = True
    assert (result.verdict.outcome, named(result, "warn")) == ("pass", ["GPU 0", "GPU 1"])


def test_most_nics_under_the_mark_fail_beside_one_that_is_healthy():
    slow = ["mlx5_0", "mlx5_1", "mlx5_2"]
    assert named(change(checked(server()), ["NIC loopback", "GPUDirect", "NIC to NIC"], slow, 0.7), "fail") == slow


def test_a_good_server_does_not_excuse_a_link_under_the_mark():
    result = change(checked(server()), ["H2D"], ["GPU"], 0.75, like_speed=47)
    assert result.verdict.outcome == "inconclusive"


def test_another_job_may_be_what_slows_a_switch_under_load():
    result = change(checked(behind_two_switches()), ["H2D at once"], ["GPU 2", "GPU 3"], 0.5)
    change(result, ["NIC loopback"], ["mlx5_2"], status="skipped", is_busy=True, cause="another program is using it")
    assert (result.verdict.outcome, named(result)) == ("inconclusive", [])


def test_a_nic_that_became_busy_after_its_loopback_rules_out_a_pass():
    result = checked(server())
    change(result, ["GPUDirect"], ["mlx5_2"], status="skipped", is_busy=True, cause="another program is using it")
    assert (result.verdict.outcome, named(result)) == ("inconclusive", [])
    assert "GPUDirect (another program is using it)" in [one.seen for one in result.verdict.not_tested]


def test_a_server_that_may_lack_a_rail_passes_only_if_it_is_said_to_be_built_so():
    host = server()
    del host.ports[3]
    result = checked(host)
    assert (result.verdict.outcome, named(result)) == ("inconclusive", ["NIC of GPU 3"])
    result.options = {"expect_nics": ["3"]}
    assert result.verdict.outcome == "pass"
