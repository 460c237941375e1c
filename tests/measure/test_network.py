"""Which port carried a point, and what is said about it, between two network namespaces."""

import pytest

import xferbench
from tests.fixtures.harness import SMALL
from xferbench.judge.assess import judge_result

SECRET = {"XFERBENCH_TOKEN": "a secret for two", "UCX_TLS": "tcp"}
ONE_POINT = ("--block-size 256K --op-type write --target-seg-type dram", *SMALL)
NEAR_ETH1, FAR_ETH1 = "198.51.100.1", "198.51.100.2"


@pytest.fixture
def between(cli, two_hosts):
    """Runs an initiator against a new target, whose control channel is on eth0. The hosts also share an eth1."""
    near, far = two_hosts
    near.run("ip", "link", "add", "eth1", "type", "veth", "peer", "name", "eth1", "netns", far.name)
    for host, address in ((near, NEAR_ETH1), (far, FAR_ETH1)):
        host.run("ip", "address", "add", f"{address}/24", "dev", "eth1")
        host.run("ip", "link", "set", "eth1", "up")

    def run(*options, target=""):
        address = cli.target("--once", target, listen=f"{far.ip}:0", prefix=far.prefix, env=SECRET).address
        return cli("initiator --target", address, *options, prefix=near.prefix, env=SECRET)

    return run


def interfaces(point):
    return [side["interface"] for side in point["placement"].values()]


def findings(outcome):
    outcome.verified_points()
    return {finding.code: finding for finding in judge_result(xferbench.load(outcome.output)).findings}


@pytest.mark.netns
def test_every_network_backend_honours_a_device_list(between):
    outcome = between("--backend tcp,torch,nixl --device-list eth1", *ONE_POINT, target="--device-list eth1")
    points = outcome.verified_points()
    assert [interfaces(point) for point in points] == [["eth1", "eth1"]] * 3
    assert [(point["crosses_network"], point["limit_gb_s"]) for point in points] == [(True, None)] * 3


@pytest.mark.netns
@pytest.mark.parametrize(
    "options",
    ["--backend tcp --device-list eth1", f"--backend tcp --data-address {NEAR_ETH1}"],
    ids=["name", "address"],
)
def test_a_port_that_the_ip_route_does_not_take_is_refused(between, options):
    outcome = between(options, *ONE_POINT)
    assert outcome.status == 1
    assert "is not honoured: its route to the peer goes through eth0" in outcome.error


@pytest.mark.netns
def test_the_ip_route_and_not_the_address_names_the_interface(between, two_hosts):
    near, far = two_hosts
    near.run("ip", "route", "add", far.ip, "via", FAR_ETH1, "src", near.ip)
    far.run("ip", "route", "add", near.ip, "via", NEAR_ETH1)
    assert interfaces(between("--backend tcp", *ONE_POINT).verified_points()[0]) == ["eth1", "eth1"]
    refused = between("--backend tcp", *ONE_POINT, target="--device-list eth0")
    assert "the target's --device-list eth0 is not honoured" in refused.error


@pytest.mark.netns
def test_a_shaped_link_has_no_reference_copy_and_no_advice_for_one_host(between, two_hosts):
    for host in two_hosts:
        host.shape(200)
    outcome = between("--backend tcp --block-size 1M --target-seg-type dram --link-gbit-s 0.2")
    assert findings(outcome).keys() <= {"unstable", "throttled"}
    for point in outcome.points:
        assert (point["ceiling_gb_s"], point["limit_gb_s"], point["limit_kind"]) == (None, 0.025, "given")
    assert "shm" not in outcome.stdout


@pytest.mark.netns
@pytest.mark.parametrize(
    ("rates_mbit_s", "traffic", "way"),
    [((40, 280), "stream", ("initiator", "target")), ((280, 40), "bidirectional", ("target", "initiator"))],
)
def test_a_slow_direction_is_named(between, two_hosts, rates_mbit_s, traffic, way):
    for host, mbit_s in zip(two_hosts, rates_mbit_s, strict=True):
        host.shape(mbit_s)
    outcome = between(
        "--backend tcp --initiator-seg-type dram --engine send --block-size 2M --total-buffer-size 8M --traffic",
        traffic,
    )
    finding = findings(outcome)["slow-direction"]
    assert finding.evidence.startswith(f"from the {way[0]} (")
    assert f"eth0) to the {way[1]} (" in finding.evidence
    assert f"`tc -s qdisc show dev eth0` on the {way[0]}" in finding.remedy


def test_options_without_effect_say_so(cli):
    outcome = cli("run --backend shm --device-list lo --link-gbit-s 10 --data-port 1 --enable-pt", *ONE_POINT)
    (point,) = outcome.verified_points()
    assert (interfaces(point), point["crosses_network"], point["limit_gb_s"]) == ([None, None], False, None)
    for option in ("--device-list lo had", "--link-gbit-s had", "--data-port has", "--enable-pt has"):
        assert f"{option} no effect" in outcome.stdout + outcome.stderr


def test_loopback_is_no_network(cli):
    (point,) = cli("run --backend tcp", *ONE_POINT).verified_points()
    assert (interfaces(point), point["crosses_network"]) == (["lo", "lo"], False)


def test_tcp_refuses_a_device_that_it_cannot_use(cli):
    assert "one interface with an IP address" in cli("run --backend tcp --device-list mlx5_0", *ONE_POINT).error


@pytest.mark.parametrize("command", ["initiator", "matrix", "doctor"])
def test_two_targets_are_refused(cli, command):
    outcome = cli(command, "--target 127.0.0.1:1 --target 127.0.0.1:2")
    assert (outcome.status, "--target is given 2 times" in outcome.error) == (2, True)
