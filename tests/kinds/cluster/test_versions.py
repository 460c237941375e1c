"""Hosts that lack xferbench, or have another version of it."""

import contextlib
import socket
import sys
from unittest.mock import Mock

import msgspec
import pytest
import zmq

from tests.fixtures.cluster_members import QUICK
from tests.fixtures.harness import wait_until
from xferbench.control.host_launcher import HostLauncher, HostLauncherOptions, JoinInfo
from xferbench.control.messages import HEADER
from xferbench.errors import PeerLost
from xferbench.kinds.cluster import member
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.system.address import Address
from xferbench.version import __version__


def test_ssh_names_each_hosts_version_and_the_side_to_upgrade(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for host, version in {"old": "0.1.0", "new": "0.100.0"}.items():
        (tmp_path / host).mkdir()
        (tmp_path / host / "xferbench.py").write_text(f"__version__ = '{version}'")
    (ssh := tmp_path / "ssh").write_text('#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done\nPYTHONPATH=$2 sh -c "$3"\n')
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    for program in (ssh, python):
        program.chmod(0o755)
    options = HostLauncherOptions(hosts="old,new,bare", ssh=str(ssh), remote_python=str(python))
    with contextlib.closing(HostLauncher(options, None)) as launcher:
        launcher.start(member.__name__, 1)
        wait_until(lambda: len(launcher.losses()) == 3, "all logins to end")
        losses = launcher.losses()
    assert losses[0] == f"old has xferbench 0.1.0, and the coordinator has {__version__}; upgrade old"
    assert losses[1] == f"new has xferbench 0.100.0, and the coordinator has {__version__}; upgrade the coordinator"
    assert "No module named 'xferbench'; install it" in losses[2]


def test_a_login_from_the_first_release_is_told_to_upgrade_the_coordinator(cli):
    outcome = cli(program=(sys.executable, "-P", "-m", "xferbench.control.ssh"))
    assert outcome.stderr.endswith("and the coordinator has 0.1.0; upgrade the coordinator\n")


@pytest.mark.parametrize(
    ("header", "tag", "release", "reply", "older"),
    [
        (b"xferbench/1", "Enlist", "0.1.0", "Dismiss", "node2"),  # as 0.1.0 asks, and what it reads
        (HEADER, "JoinCluster", "0.100.0", "Shutdown", "the coordinator"),
    ],
)
def test_under_a_launcher_both_sides_learn_which_to_upgrade(cli, header, tag, release, reply, older):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = f"127.0.0.1:{free.getsockname()[1]}"
    coordinator = cli.start("cluster --rendezvous", place, QUICK, env={"RANK": "0", "WORLD_SIZE": "2"})
    join = {"type": tag, "rank": 1, "size": 2, "name": "node2", "settings": {"release": release}}
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 60_000
        dealer.connect(f"tcp://{place}")
        dealer.send_multipart([header, msgspec.msgpack.encode(join)])
        answer_header, body = dealer.recv_multipart()
    refusal = f"node2 has xferbench {release}, and the coordinator has {__version__}; upgrade {older}"
    assert (answer_header, msgspec.msgpack.decode(body)) == (header, {"type": reply, "refusal": refusal})
    (suspect,) = coordinator.finish().result["suspects"]
    assert refusal in suspect["evidence"]


def test_a_coordinator_that_never_answers_may_be_of_the_first_release(monkeypatch):
    monkeypatch.setattr(member, "JOIN_ALLOWANCE_S", 0)
    monkeypatch.setattr(member, "_Workers", Mock())
    with zmq.Context() as context, context.socket(zmq.ROUTER) as deaf:
        address = Address("127.0.0.1", deaf.bind_to_random_port("tcp://127.0.0.1"))
        with pytest.raises(PeerLost, match=r"never answered, so upgrade it if it has xferbench 0\.1\.0"):
            member.run_member(JoinInfo(1, 2, "node2", address, None, ClusterOptions(timeout=1)))
