"""An initiator and a target in two network namespaces."""

import pytest

from tests.fixtures.harness import SMALL

# Left to itself, UCX finds that the namespaces share a kernel.
SECRET = {"XFERBENCH_TOKEN": "a secret for two", "UCX_TLS": "tcp"}
SWEEP = "--block-size 4097,256K --batch-size 3 --layout scattered --target-seg-type dram --no-ceiling"


@pytest.mark.netns
def test_network_backends_verify_and_one_host_backends_are_refused(cli, two_hosts):
    near, far = two_hosts
    target = cli.target(listen="0.0.0.0:5555", prefix=far.prefix, env=SECRET)
    sweep = f"initiator --target {far.ip}:5555 {SWEEP}"
    outcome = cli(sweep, "--backend tcp,torch,nixl,auto", *SMALL, prefix=near.prefix, env=SECRET)
    assert [point["backend"] for point in outcome.verified_points()[::4]] == ["tcp", "torch", "nixl", "tcp"]
    assert f"serving {near.ip}" in target.stderr

    refused = cli(sweep, "--backend shm,cma", *SMALL, prefix=near.prefix, env=SECRET)
    assert refused.status == 1
    assert "shm works within one host" in refused.error
    assert "--network" in refused.error
    assert "cma works within one host" in refused.error


@pytest.mark.netns
def test_ipv6(cli, two_hosts):
    near, far = two_hosts
    cli.target("--no-auth", listen="[::]:5555", prefix=far.prefix)
    for address in (f"[{far.ip6}]", far.ip):
        cli(f"initiator --target {address}:5555 --backend tcp", SWEEP, *SMALL, prefix=near.prefix).verified_points()
