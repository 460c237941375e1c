"""What tcp promises beyond the shared contract."""

import contextlib
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.fixtures import seccomp
from tests.fixtures.library_pairs import REGION_BYTES, Pair, blocks_of, listening_addresses, setup_for
from xferbench import backends
from xferbench.backends.contract import Job
from xferbench.core.loop import Burst, Loop
from xferbench.errors import RunError, Unavailable
from xferbench.memory.dram import DramRegion

TCP = backends.get("tcp")
ONCE = "--num-iter 2 --warmup-iter 0 --no-ceiling --cache hot"


@pytest.fixture
def region():
    with contextlib.closing(DramRegion.allocate(REGION_BYTES)) as allocated:
        yield allocated


@pytest.fixture
def pair():
    with Pair("tcp") as opened:
        yield opened


def run(transfer, count=1, depth=1, loop=None):
    return (loop or Loop()).run([Burst(transfer, 1, 0, count, depth)])[0]


@pytest.mark.parametrize("op", ["write", "read"])
@pytest.mark.parametrize(
    ("shape", "count", "depth"),
    [((333, 2, 2500), 4, 2), ((1, 3000, 1), 3000, 1024), ((700, 9, 1), 1001, 64), ((REGION_BYTES, 1, 1), 40, 40)],
    ids=["more blocks than IOV_MAX", "deepest pipeline", "signals held back", "more in flight than sockets hold"],
)
def test_awkward_shapes_arrive_whole(pair, op, shape, count, depth):
    assert pair.move(op, blocks_of(*shape), count, depth).path == "send"


def test_a_write_is_done_only_when_the_receiver_has_it(pair):
    job = Job("write", blocks_of(4096))
    answer, transfer = pair.exposure.answer(job), pair.link.prepare(job)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(run, transfer)
        time.sleep(0.05)
        assert not sending.done()
        received = run(answer)
        assert sending.result().ended_ns > received.started_ns


@pytest.mark.parametrize("engine", TCP.engines)
def test_a_closed_peer_is_named_and_raises_no_sigpipe(pair, engine):
    transfer = pair.link.prepare(Job("write", blocks_of(REGION_BYTES), depth=64, engine=engine))
    pair.exposure.close()
    signals = []
    before = signal.signal(signal.SIGPIPE, lambda *_: signals.append(1))
    try:
        with ThreadPoolExecutor() as pool:
            for _ in range(2):  # the first try meets a reset, the second a broken pipe
                with pytest.raises(RunError, match=r"lost the data connection to the target at 127\.0\.0\.1:\d+"):
                    pool.submit(run, transfer, 64, 64).result()
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not signals


def test_a_silent_peer_times_out(region):
    with contextlib.closing(TCP.expose(region, setup_for("target"))) as exposure:
        hasty = replace(setup_for("initiator"), timeout_s=0.5)
        with (
            contextlib.closing(TCP.connect(region, exposure.offer, hasty)) as link,
            pytest.raises(RunError, match=r"the target at .* silent for 0\.5 s"),
        ):
            run(link.prepare(Job("read", blocks_of(8))))


def test_a_wait_can_be_stopped(pair):
    loop = Loop()
    threading.Timer(0.02, loop.stop).start()
    with pytest.raises(RunError, match="stopped"):
        run(pair.link.prepare(Job("read", blocks_of(8))), loop=loop)


def test_the_target_listens_on_the_control_address_alone_and_wants_the_key(region):
    before = listening_addresses()
    with contextlib.closing(TCP.expose(region, setup_for("target", "127.0.0.2"))) as exposure:
        assert listening_addresses() - before == {f"0200007F:{exposure.offer['port']:04X}"}
        with pytest.raises(RunError, match=r"cannot open a data connection to the target at 127\.0\.0\.2"):
            TCP.connect(region, exposure.offer, setup_for("initiator", "127.0.0.2", key=b"x" * 32))
        TCP.connect(region, exposure.offer, setup_for("initiator", "127.0.0.2")).close()


@pytest.mark.parametrize(("named", "used"), [("127.0.0.3", "127.0.0.3"), ("[::1]", "::1")])
def test_a_data_address_overrides_the_control_address(named, used):
    with Pair("tcp", data_address=named) as pair:
        assert pair.exposure.offer["address"] == used
        pair.move("write", blocks_of(4096))


def test_a_data_port_is_used_or_its_obstacle_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(RunError, match=f"cannot listen for data on 127.0.0.1:{port}: Address already in use"):
            Pair("tcp", data_port=port)
    with Pair("tcp", data_port=port) as first, Pair("tcp", data_port=port) as second:
        assert first.exposure.offer["port"] == second.exposure.offer["port"] == port


def test_denied_vmsplice_is_a_skip(pair):
    with pytest.raises(Unavailable, match=r"vmsplice is denied.*--engine send"):
        seccomp.without("vmsplice", lambda: pair.link.prepare(Job("write", blocks_of(8), engine="splice")))


def test_transfers_larger_than_the_staging_cells_and_the_pipe(cli, fake_gpu):
    shapes = "--target-seg-type vram --engine splice --block-size 1001 --batch-size 5000 --layout scattered"
    write, read = cli(
        "run --backend tcp --pipeline-depth 2 --recreate-xfer", shapes, ONCE, env=fake_gpu
    ).verified_points()
    assert write["path"] == "splice, zero-copy send, VRAM staged through pinned DRAM"
    assert read["path"] == "send, VRAM staged through pinned DRAM"
    assert any("so it used send" in warning for warning in read["warnings"])
    for point in (write, read):  # without these, staged data would be held to NVLink's limit
        assert point["traits"]["staged"] and point["traits"]["over_sockets"]
