"""Host lists, and starting on them. Real sshd and launchers are in the system tests."""

import contextlib
import os
import signal

import pytest

from tests.fixtures.harness import ROOT, processes_marked, wait_until
from xferbench.control.hosts import read_hosts
from xferbench.control.muster import Muster, MusterOptions
from xferbench.errors import UsageError

THREE = ["node01", "node02", "node03"]


@pytest.mark.parametrize(
    "content",
    [
        "node01\nnode02\nnode03",
        "\ufeff# rack 3\r\n\r\n node01 \r\nnode02 # new\r\nnode03\r\n",
        "node01 slots=8 max-slots=16\nnode02\tslots = 8\nnode03\n",
        "node01:8 binding=user:0,1\nnode02:8\nnode03 ifhn=10.0.0.3\n",
        "node01\nnode01\nnode02\nNODE02\nnode03\n",
        'Hostname,Slots\n"node01",8\n"node02",8\n"node03",8\n,\n',
        '"Hostname","Slots"\n"node01","8"\n"node02","8"\n"node03","8"\n',
        "Hostname;Slots\nnode01;8\nnode02;8\nnode03;8\nTotal;24\n",
        "node[01,02-03]\n",
        "node01, node02 node03\n",
    ],
)
def test_host_files_as_people_save_them(tmp_path, content):
    (path := tmp_path / "hosts").write_bytes(content.encode())
    assert read_hosts(str(path)) == THREE


def test_lists_keep_their_order():
    assert read_hosts("z,gpu[07-08]-ib,me@a,fe80::1,10.0.0.[1-3/2]") == [
        *("z", "gpu07-ib", "gpu08-ib", "me@a", "fe80::1", "10.0.0.1", "10.0.0.3")
    ]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("a,-V", "'-V' is not a host name"),
        ("a,b$(date)", "is not a host name"),
        ("a,@compute", "is not a host name"),
        ("n[3-1]", "not a range"),
        ("n[1-", "nor a range"),
        ("n[1-999999999]", "over the limit of 4096"),
        ("r[1-999]n[1-999]", "over the limit of 4096"),
        ("hosts.txt", "is no file"),
        ("no/such", "cannot read host file"),
    ],
)
def test_bad_lists_are_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        read_hosts(given)


@pytest.mark.parametrize("content", ["Our new servers\nnode01\nnode02\n", "10.0.0.1 node01\n10.0.0.2 node02\n"])
def test_other_words_are_not_taken_for_hosts(tmp_path, content):
    (path := tmp_path / "hosts").write_text(content)
    with pytest.raises(UsageError, match=r"line 1: .* is not one host"):
        read_hosts(str(path))


def test_a_bad_name_comes_with_its_line(tmp_path):
    (path := tmp_path / "hosts").write_text("node01\n\n-V\n")
    with pytest.raises(UsageError, match="line 3: '-V' is not a host name"):
        read_hosts(str(path))


def test_a_launchers_hosts_need_the_secret(monkeypatch):
    step = {"PROCID": "1", "STEP_NUM_TASKS": "3", "STEP_NODELIST": "node[01-03]"}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SLURMD_NODENAME", "node02")
    with pytest.raises(UsageError, match="shared secret"):
        Muster(MusterOptions(), None)
    with pytest.raises(UsageError, match="drop --hosts"):
        Muster(MusterOptions(hosts="a,b"), None)
    for muster in (Muster(MusterOptions(no_auth=True), None), Muster(MusterOptions(), "secret")):
        assert (muster.names, muster.own.name, muster.own.address.host) == (THREE, "node02", "node01")


def main(pipe):
    """A member that notes what it was told, and freezes."""
    summons = pipe.receive(object)
    os.symlink(f"{summons.token} {summons.address} {os.environ['UCX_TLS']}", summons.name)
    os.kill(os.getpid(), signal.SIGSTOP)


def test_logins_get_the_secret_on_their_input_and_end_with_it(tmp_path, monkeypatch):
    (ssh := tmp_path / "ssh").write_text(
        '#!/bin/sh\necho "$@" >> arguments\nwhile [ "$1" != -- ]; do shift; done\n'
        '[ "$2" = down ] && { echo "ssh: No route to host" >&2; exit 255; }\n'
        'SSH_CONNECTION="192.0.2.1 1 192.0.2.2 22" exec env -u UCX_TLS sh -c "$3"\n'
    )
    ssh.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    for name, value in {"PYTHONPATH": str(ROOT), "XFERBENCH_TEST_MARK": str(tmp_path), "UCX_TLS": "rc"}.items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(Muster(MusterOptions(hosts="me@up,down", ssh=str(ssh)), "the user's")) as muster:
        muster.start(__name__, 77)
        assert wait_until(muster.losses, "ssh to fail") == {1: "ssh failed: No route to host"}
        wait_until((tmp_path / "up").is_symlink, "the member")
    assert os.readlink("up") == f"{muster.token} 192.0.2.1:77 rc"
    assert len(muster.token) == 64
    assert muster.token not in (tmp_path / "arguments").read_text()
    wait_until(lambda: not processes_marked(tmp_path), "the frozen member to be killed")
