"""What cma promises beyond the shared contract: above all, that it writes to the right process alone."""

import contextlib
import os
import subprocess
from dataclasses import replace

import pytest

from tests.fixtures import seccomp
from tests.fixtures.library_pairs import REGION_BYTES, Pair, blocks_of, setup_for
from xferbench import backends
from xferbench.backends import cma
from xferbench.backends.contract import Job
from xferbench.core.loop import Burst, Loop
from xferbench.errors import RunError, Unavailable
from xferbench.memory.dram import DramRegion

CMA = backends.get("cma")


@pytest.fixture
def region():
    with contextlib.closing(DramRegion.allocate(REGION_BYTES)) as allocated:
        yield allocated


@pytest.fixture
def handle(region):
    """An honest one, for the test's own memory."""
    return replace(CMA.export(region, 0), pid=os.getpid(), uid=os.geteuid())


@pytest.fixture
def other_process():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


def attach(region, handle):
    return CMA.attach(region, handle, setup_for("target"))


@pytest.mark.parametrize("op", ["write", "read"])
def test_more_blocks_than_one_call_takes(op):
    with Pair("cma") as pair:
        assert pair.move(op, blocks_of(333, slots=2, batch=2500), count=2).path == f"process_vm_{op}v"


def test_a_call_that_ends_inside_a_block_is_resumed_there(cli):
    shapes = "--block-size 23000001 --batch-size 3 --op-type write --cache hot --num-iter 1 --warmup-iter 0"
    assert len(cli("run --backend cma --no-ceiling", shapes).verified_points()) == 1


def test_attaching_leaves_the_memory_as_it_was(region, handle):
    region.fill(0, 4096, seed=1)
    before = bytes(region.view())
    attach(region, handle).close()
    assert bytes(region.view()) == before


def test_a_process_without_the_token_is_refused(region, handle, other_process):
    with pytest.raises(Unavailable, match=f"process {other_process.pid} does not hold the peer's memory.*--pid"):
        attach(region, replace(handle, pid=other_process.pid))


def test_an_address_that_is_not_the_shared_memory_is_refused(region, handle):
    with contextlib.closing(DramRegion.allocate(REGION_BYTES)) as bystander:
        with pytest.raises(Unavailable, match="does not hold the peer's memory"):
            attach(region, replace(handle, fields=handle.fields | {"address": bystander.address}))
        assert bytes(bystander.view()) == bytes(REGION_BYTES)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pid": 0}, "another PID namespace.*--pid container:TARGET"),
        ({"uid": os.geteuid() + 1}, "one user.*--user"),
        ({"descriptors": []}, "does not describe memory"),
        ({"fields": {"address": "here", "size_bytes": REGION_BYTES}}, "does not describe memory"),
        ({"fields": {"address": 1 << 64, "size_bytes": REGION_BYTES}}, "does not describe memory"),
        ({"fields": {"address": 4096, "size_bytes": 1}}, "does not describe memory"),
    ],
)
def test_an_unfit_peer_is_refused_with_the_cause(region, handle, change, cause):
    with pytest.raises(RunError, match=cause):
        attach(region, replace(handle, **change))


def test_a_denied_call_is_a_skip_that_names_the_remedy(region, handle):
    with pytest.raises(Unavailable, match=r"denies process_vm_readv.*(--cap-add SYS_PTRACE|ptrace_scope)"):
        seccomp.without("process_vm_readv", lambda: attach(region, handle))


def test_a_dead_peers_number_is_not_used_again(region, handle, other_process, monkeypatch):
    monkeypatch.setattr(cma, "_require_token", lambda *_: None)
    with contextlib.closing(attach(region, replace(handle, pid=other_process.pid))) as link:
        transfer = link.prepare(Job("read", blocks_of(8)))
        other_process.kill()
        other_process.wait()
        with pytest.raises(RunError, match=f"^the peer, process {other_process.pid}, has died"):
            Loop().run([Burst(transfer, 1, 0, 1)])


def test_yama_is_told_the_peer_and_nobody_else(region, monkeypatch):
    calls = []
    monkeypatch.setattr(cma._libc, "prctl", lambda option, pid, *_: calls.append((option, pid.value)))
    CMA.export(region, 1234)
    assert calls == [(0x59616D61, 1234)]
