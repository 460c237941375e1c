"""What the contract suite does not cover of `torch` and `torch-copy`."""

import contextlib
import ipaddress
import json
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.fixtures import library_pairs, parts
from tests.fixtures.harness import wait_until
from tests.fixtures.library_pairs import BRIEF, Pair, blocks_of, listening_addresses, setup_for
from xferbench import backends
from xferbench.backends.contract import End, Job, Route
from xferbench.backends.options import BackendOptions
from xferbench.backends.support import tensors, torch_ipc
from xferbench.core.loop import Burst, Loop
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver, vendor_info
from xferbench.system.facts import Gpu, Host

VRAM = "--initiator-seg-type vram --target-seg-type vram"
ONE_GPU = f"{VRAM} --initiator-device 0 --target-device 0"


def route(segs=("vram", "vram"), uuids=("a", "a"), environments=({}, {}), machines=("m", "m")):
    ends = (
        End(Host(role="", pid=1, machine=machine, gpus=[Gpu(index=0, name="", uuid=uuid)], environment=env), seg, 0)
        for seg, uuid, env, machine in zip(segs, uuids, environments, machines, strict=True)
    )
    return Route(*ends, "stream", BackendOptions())


def test_probing_does_not_import_torch():
    code = "import sys, xferbench.backends as b; b.get('torch'); b.get('torch-copy'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("segs", [("dram", "vram"), ("vram", "dram")])
def test_mixed_memory_is_refused_with_a_remedy(segs):
    with pytest.raises(Unavailable, match=r"between DRAM and VRAM.*torch-copy"):
        backends.get("torch").probe(route(segs))


@pytest.mark.parametrize(
    "environments", [({}, {}), ({"NCCL_HOSTID": "x"},) * 2, ({"NCCL_MULTI_RANK_GPU_ENABLE": "0"},) * 2]
)
def test_two_ranks_on_one_gpu_are_refused(environments):
    with pytest.raises(Unavailable, match="two ranks on one GPU"):
        backends.get("torch").probe(route(environments=environments))


def test_nccl_is_tried_where_it_can_run():
    backends.get("torch").probe(route(uuids=("a", "b")))
    backends.get("torch").probe(route(environments=({"NCCL_HOSTID": "x"}, {"NCCL_HOSTID": "y"})))
    backends.get("torch").probe(route(environments=({"NCCL_MULTI_RANK_GPU_ENABLE": "1"},) * 2))


def test_torch_copy_is_refused_across_hosts():
    with pytest.raises(Unavailable, match="within one host"):
        backends.get("torch-copy").probe(route(machines=("m", "n")))


def test_connections_live_side_by_side_and_leave_the_default_group_alone():
    import torch.distributed

    with Pair("torch") as first, Pair("torch") as second:
        assert first.move("write", blocks_of(4099, 3, 5), count=7, depth=4).path == "gloo send/recv, acknowledged"
        assert "emulated" in second.move("read", blocks_of(4099, 3, 5), count=2).path
        assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(("address", "hexadecimal"), [("127.0.0.1", "0100007F"), ("::1", "0" * 24 + "01000000")])
def test_gloo_listens_only_on_the_address_of_control(address, hexadecimal):
    try:
        socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this machine has no {address}")
    before = listening_addresses()
    with Pair("torch", address=address) as pair:
        pair.move("write", blocks_of(100))
        assert {each.split(":")[0] for each in listening_addresses() - before} == {hexadecimal}


@pytest.mark.parametrize(("given", "used"), [("127.0.0.2", "127.0.0.2"), ("0.0.0.0", "127.0.0.1")])
def test_data_address_overrides_the_address_of_control_unless_it_is_a_wildcard(given, used):
    with Pair("torch", data_address=given) as pair:
        pair.move("write", blocks_of(100))
        assert pair.exposure.offer["address"] == used


def test_a_wrong_key_cannot_join_the_group():
    backend, far = backends.get("torch"), setup_for("target")
    with (
        contextlib.closing(backend.allocate(far, 4096)) as region,
        contextlib.closing(backend.expose(region, far)) as exposure,
    ):
        with pytest.raises(RunError, match="closed the connection"):
            backend.connect(region, exposure.offer, setup_for("initiator", key=b"wrong"))
        backend.connect(region, exposure.offer, setup_for("initiator")).close()


def test_a_write_is_not_done_before_the_target_has_received_it():
    with Pair("torch") as pair:
        job = Job("write", blocks_of(64))
        answer, transfer = pair.exposure.answer(job), pair.link.prepare(job)
        answer.post(0)  # the buffer is announced, so the send itself can finish
        late = threading.Timer(0.2, answer.poll)
        started_s = time.monotonic()
        late.start()
        Loop().run([Burst(transfer, 1, 0, 1)])
        assert time.monotonic() - started_s >= 0.2
        late.join()


def test_a_lost_target_is_an_error_with_the_cause_and_closing_is_quick():
    with Pair("torch") as pair:
        pair.move("write", blocks_of(64))
        transfer = pair.link.prepare(Job("write", blocks_of(64)))
        pair.exposure.close()
        started_s = time.monotonic()
        with pytest.raises(RunError, match=r"a gloo transfer failed: .*(closed|reset|pipe)"):
            Loop().run([Burst(transfer, 1, 0, 1)])
        transfer.close()
    assert time.monotonic() - started_s < 2


@pytest.mark.parametrize("name", ["torch", "torch-copy"])
def test_views_too_many_to_keep_are_sliced_on_the_clock_and_labelled(name):
    with Pair(name) as pair:
        assert pair.move("write", blocks_of(3, 200_000, 2), count=5).path.endswith("sliced on the clock")


@pytest.mark.parametrize("name", ["torch", "torch-copy"])
def test_a_block_outside_the_region_is_refused_rather_than_cut_short(name):
    with Pair(name) as pair, pytest.raises(RunError, match="outside the region"):
        pair.link.prepare(Job("write", blocks_of(library_pairs.REGION_BYTES + 1)))


def test_torch_copy_keeps_dram_out_of_dev_shm_and_unmaps_it_on_closing():
    def mappings():
        return Path("/proc/self/maps").read_text().splitlines()

    before = mappings()
    with Pair("torch-copy") as pair:
        transfer = pair.move("read", blocks_of(4099, 3, 5), count=3)
        assert not [line for line in set(mappings()) - set(before) if "/dev/shm" in line]
    assert transfer.path.startswith("Tensor.copy_, shared memory")
    assert not [line for line in set(mappings()) - set(before) if "memfd:xferbench" in line]


def test_errors_from_torch_lose_their_stack_frames():
    error = RuntimeError("[/src/pair.cc:547] Connection closed\nby peer\nException raised from f at x:1\nframe #0")
    assert str(tensors.failure("sending", error)) == "sending failed: Connection closed by peer"


def posing_as(host):
    return {"NCCL_HOSTID": host, "NCCL_SOCKET_IFNAME": "lo"}


@pytest.mark.gpu
def test_nccl_runs_on_one_gpu_that_poses_as_two_hosts(cli):
    shapes = "--block-size 4099,1M --batch-size 3 --layout scattered --pipeline-depth 2"
    outcome = cli(
        f"initiator --target {cli.target(env=posing_as('target')).address} --backend torch {ONE_GPU}",
        f"{shapes} --traffic stream,ping-pong,bidirectional {BRIEF} --timeout 10",
        env=posing_as("initiator"),
    )
    print(outcome.stdout, outcome.stderr)
    points = outcome.verified_points()
    assert {point["traffic"] for point in points} == {"stream", "ping-pong", "bidirectional"}
    for point in points:
        assert point["path"].startswith("NCCL")
        assert any("function, not speed" in warning for warning in point["warnings"])


@pytest.mark.gpu
def test_a_target_killed_under_nccl_is_reported(cli):
    target = cli.target(env=posing_as("target"))
    initiator = cli.start(
        f"initiator --target {target.address} --backend torch {ONE_GPU} --op-type write",
        "--start-block-size 4K --max-block-size 1M --cache hot --no-ceiling --duration 2 --timeout 5",
        env=posing_as("initiator"),
    )
    # A point is saved while it is measured, so only the second one shows that the first is complete.
    second_point = '"block_bytes": 8192'
    wait_until(lambda: initiator.output.exists() and second_point in initiator.output.read_text(), "a second point")
    time.sleep(1)  # into the transfers that follow
    target.process.kill()
    outcome = initiator.finish(limit_s=7)
    print(outcome.stderr)
    assert (outcome.status, outcome.points[0]["verified"]) == (1, True)
    assert outcome.error


@pytest.mark.gpu
def test_nccl_on_one_gpu_is_skipped_with_the_reason(cli):
    (point,) = cli(f"run --backend torch {ONE_GPU} --block-size 4K --op-type write").points
    assert point["status"] == "skipped"
    assert "two ranks on one GPU" in point["reason"]


@pytest.fixture
def own_dev_shm(tmp_path):
    """Gives a command behind `prefix` a /dev/shm of its own, as tests beside it make files in the real one."""
    unshare = ("unshare", "--map-root-user", "--mount")
    parts.require(subprocess.run([*unshare, "true"]).returncode == 0, "the right to make a mount namespace")
    listing = tmp_path / "left-in-dev-shm"
    # It has to be a tmpfs, or CUDA cannot share an event through it.
    script = 'mount -t tmpfs none /dev/shm || exit; "$@"; status=$?; ls -A /dev/shm > "$0"; exit $status'
    prefix = (*unshare, "sh", "-c", script, str(listing))
    return SimpleNamespace(prefix=prefix, files=lambda: listing.read_text().split())


@pytest.mark.gpu
def test_torch_copy_labels_every_memory_pair(cli, own_dev_shm):
    sweep = f"run --backend torch-copy --initiator-device 0 --target-device 0 --block-size 4099,64M {BRIEF}"
    outcome = cli(sweep, prefix=own_dev_shm.prefix)
    print(outcome.stdout, outcome.stderr)
    points = outcome.verified_points()
    assert {(each["initiator_seg"], each["target_seg"], each["path"].split(", ")[1]) for each in points} == {
        ("dram", "dram", "shared memory"),
        ("dram", "vram", "pinned DRAM"),
        ("vram", "dram", "pinned DRAM"),
        ("vram", "vram", "one GPU"),
    }
    assert own_dev_shm.files() == []


@pytest.mark.gpu
def test_shared_vram_is_freed_on_closing_and_leaves_no_file_when_killed(own_dev_shm):
    code = """
import os, signal, torch
from xferbench.backends.support.torch_ipc import SharedVram
reserved_bytes = []
for _ in range(3):
    SharedVram(64 << 20, 0).close()
    reserved_bytes.append(torch.cuda.memory_reserved())
region = SharedVram(64 << 20, 0)
print(reserved_bytes, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    done = subprocess.run([*own_dev_shm.prefix, sys.executable, "-P", "-c", code], stdout=subprocess.PIPE)
    assert json.loads(done.stdout) == [0, 0, 0]
    assert own_dev_shm.files() == []


@pytest.mark.gpu
def test_the_check_of_dev_shm_sees_what_torchs_own_sharing_leaves_when_killed(own_dev_shm):
    code = "import os, torch; torch.empty(1, device='cuda').untyped_storage()._share_cuda_(); os.kill(os.getpid(), 9)"
    subprocess.run([*own_dev_shm.prefix, sys.executable, "-P", "-c", code])
    assert own_dev_shm.files()


def test_nccl_is_kept_to_the_interface_of_the_address_or_refused(monkeypatch):
    from xferbench.backends.support.torch_group import nccl_socket_variables

    held = [("eth1", ipaddress.ip_address(each)) for each in ("192.0.2.1", "192.0.2.9", "2001:db8::1")]
    monkeypatch.setattr("xferbench.system.network._addresses", lambda: held)
    monkeypatch.setattr("os.environ", {})
    assert nccl_socket_variables("127.0.1.1")["NCCL_SOCKET_IFNAME"] == "=lo"
    assert nccl_socket_variables("2001:db8::1") == {
        "NCCL_RAS_ENABLE": "0",
        "NCCL_SOCKET_IFNAME": "=eth1",
        "NCCL_SOCKET_FAMILY": "AF_INET6",
    }
    with pytest.raises(Unavailable, match=r"cannot listen on 192\.0\.2\.9 alone"):
        nccl_socket_variables("192.0.2.9")


@pytest.mark.parametrize("allocator", ["vmm", "fabric", "fabric-or-vmm"])
def test_torch_copy_refuses_an_allocator_that_it_would_not_use(monkeypatch, allocator):
    monkeypatch.setattr(driver, "vendor_info", lambda: vendor_info.NVIDIA)
    monkeypatch.setattr(torch_ipc, "SharedVram", lambda *_: None)
    setup = replace(setup_for("target"), seg="vram", vram_allocator=allocator)
    with pytest.raises(Unavailable, match="its own allocator"):
        backends.get("torch-copy").allocate(setup, 4096)
