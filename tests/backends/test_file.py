"""What file promises beyond the shared contract. It needs no target, so most runs happen in this process."""

import contextlib
import os
import resource
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import xferbench
from tests.fixtures import seccomp
from tests.fixtures.harness import ROOT, wait_until
from tests.fixtures.library_pairs import REGION_BYTES, setup_for
from xferbench import backends
from xferbench.backends.contract import Job
from xferbench.backends.support import file_region
from xferbench.backends.support.file_region import FileRegion
from xferbench.core.loop import Burst, Loop
from xferbench.core.transfer import Blocks
from xferbench.errors import RunError, UsageError
from xferbench.system.limits import read_counters
from xferbench.units import MIB

FILE = backends.get("file")
BRIEF = {"block_size": "8K", "total_buffer_size": "1M", "num_iter": 4, "warmup_iter": 0, "initiator_seg_type": "dram"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    return tmp_path / "files"


@pytest.fixture
def disk(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    in_memory = file_region.memory_file_system(descriptor)
    os.close(descriptor)
    if in_memory:
        pytest.skip(f"the temporary folder is on {in_memory}")
    return folder


def run(folder, **options):
    return xferbench.run(xferbench.Sweep(backend="file", filepath=folder, **BRIEF | options))


def verified(folder, **options):
    result = run(folder, **options)
    assert result.status == "ok", result.error
    assert all(point.verified for point in result.points), [point.reason for point in result.points]
    return result.points


@contextlib.contextmanager
def linked(folder, size_bytes, spans):
    """The memory, the files, and the link between the two."""
    near, far = (setup_for(role, lanes=len(spans), filepath=folder, num_files=2) for role in ("initiator", "target"))
    with contextlib.ExitStack() as cleanup:
        memory = cleanup.enter_context(contextlib.closing(FILE.allocate(near, REGION_BYTES)))
        files = cleanup.enter_context(contextlib.closing(FILE.allocate(far, size_bytes)))
        files.assign_lanes(dict(enumerate(spans)))
        exposure = cleanup.enter_context(contextlib.closing(FILE.expose(files, far)))
        yield memory, files, cleanup.enter_context(contextlib.closing(FILE.connect(memory, exposure.offer, near)))


def move(link, op, file_offset, **job):
    blocks = Blocks(4096, np.zeros((1, 1), np.uint64), np.full((1, 1), file_offset, np.uint64))
    Loop().run([Burst(link.prepare(replace(Job(op, blocks), **job)), 1, 0, 1)])


def test_paths_say_cached_direct_or_synced(disk):
    if subprocess.check_output(["stat", "-fc%T", disk], text=True).strip() not in ("ext2/ext3", "xfs"):
        pytest.skip("the temporary folder is on neither ext4 nor XFS")

    def paths(**options):
        return [point.path for point in verified(disk, **options)]

    assert paths() == ["pwrite, cached", "pread, cached"]
    assert paths(storage_sync=True, engine="io_uring") == ["io_uring, synced", "io_uring, cached"]
    assert paths(storage_sync=True, storage_enable_direct=True, engine="aio") == [
        "Linux AIO, direct, synced",
        "Linux AIO, direct",
    ]


@pytest.mark.parametrize(
    "stand_in",
    [(file_region, "file_system_type", lambda _: 0x2FC12FC1), (os, "O_DIRECT", 0)],
    ids=["zfs", "the flag is ignored"],
)
def test_a_file_system_that_may_cache_is_not_called_direct(disk, monkeypatch, stand_in):
    monkeypatch.setattr(*stand_in)
    (point,) = verified(disk, storage_enable_direct=True, op_type="read")
    assert point.path == "pread, O_DIRECT but perhaps cached"
    assert "direct" not in point.traits.modes
    assert any("may serve O_DIRECT from its cache" in warning for warning in point.warnings)


def test_requests_that_a_busy_kernel_refuses_are_sent_again(cli, folder, tmp_path):
    library = tmp_path / "busy_kernel.so"
    subprocess.run(["cc", "-shared", "-fPIC", ROOT / "tests/fixtures/busy_kernel.c", "-o", library, "-ldl"], check=True)
    shape = "--block-size 4K --batch-size 3 --pipeline-depth 2 --total-buffer-size 1M --num-iter 8 --warmup-iter 0"
    options = "--initiator-seg-type dram --engine aio,io_uring --filepath"
    outcome = cli("run --backend file", shape, options, folder, env={"LD_PRELOAD": str(library)})
    assert len(outcome.verified_points()) == 4
    for refusal in ("aio submission", "aio completion", "io_uring submission", "io_uring completion"):
        assert f"EAGAIN: {refusal}" in outcome.stderr


def test_the_flags_reach_the_kernel(disk):
    setup = setup_for("target", filepath=disk, storage_sync=True, storage_enable_direct=True)
    with contextlib.closing(FILE.allocate(setup, MIB)) as files:
        (file,) = files.files
        flags = int(Path(f"/proc/self/fdinfo/{file.timed}").read_text().split("flags:")[1].split()[0], 8)
        assert flags & os.O_DIRECT
        assert flags & os.O_DSYNC
        assert os.lseek(file.plain, 0, os.SEEK_HOLE) == os.fstat(file.plain).st_size >= MIB


@pytest.mark.parametrize("files", [1, 2])
def test_blocks_are_aligned_in_the_file_as_fio_aligns_them(folder, monkeypatch, files):
    offsets, prepare = [], file_region.require_alignment

    def note_offsets(blocks, file, shift):
        offsets.extend((file.plain, int(offset) + shift) for offset in blocks.remote.flat)
        prepare(blocks, file, shift)

    monkeypatch.setattr(file_region, "require_alignment", note_offsets)
    verified(folder, block_size="4M", total_buffer_size="24M", num_threads=3, num_files=files, op_type="write")
    assert len(set(offsets)) == 6
    assert {offset % (4 * MIB) for _, offset in offsets} == {0}


@pytest.mark.parametrize("op", ["write", "read"])
@pytest.mark.parametrize("engine", FILE.engines)
def test_the_device_sees_every_byte_reported_even_from_one_buffer(disk, engine, op):
    before = read_counters("/proc/self/io")
    shape = {"block_size": "64K", "batch_size": 2, "pipeline_depth": 4, "cache": "hot", "num_iter": 50}
    (point,) = verified(disk, engine=engine, op_type=op, storage_enable_direct=True, **shape)
    moved_bytes = read_counters("/proc/self/io")[f"{op}_bytes"] - before[f"{op}_bytes"]
    assert moved_bytes >= 2 * point.bytes  # the latency pass moves as much again


def test_a_misaligned_direct_point_is_skipped(disk):
    odd, even = run(disk, storage_enable_direct=True, block_size="1000,4096", op_type="write").points
    assert (odd.status, even.status) == ("skipped", "ok")
    assert "needs blocks aligned to" in odd.reason


def test_tmpfs_is_flagged_and_never_called_direct():
    (point,) = verified("/dev/shm", op_type="write")
    assert any("on tmpfs: this measures DRAM" in warning for warning in point.warnings)
    assert "on tmpfs, where O_DIRECT reaches no device" in run("/dev/shm", storage_enable_direct=True).error


def test_denied_io_uring_is_a_skip_and_auto_goes_on(folder):
    shape = {"engine": "io_uring,auto", "op_type": "read", "pipeline_depth": 2}
    named, chosen = seccomp.without("io_uring_setup", lambda: run(folder, **shape)).points
    assert named.status == "skipped"
    assert "io_uring cannot be used here (Operation not permitted); use --engine aio" in named.reason
    assert (chosen.verified, chosen.path) == (True, "pread, cached")


def test_more_requests_than_the_queue_holds(folder):
    shape = {"block_size": 100, "batch_size": 1500, "pipeline_depth": 3, "layout": "scattered"}
    assert len(verified(folder, engine=FILE.engines, recreate_xfer=True, **shape)) == 6


def test_vram_transfers_larger_than_the_staging_cells(cli, disk, fake_gpu):
    shape = "--block-size 1028K --batch-size 17 --cache hot --num-iter 1 --warmup-iter 0"
    options = "--initiator-seg-type vram --engine sync,io_uring --filepath"
    points = cli("run --backend file", shape, options, disk, env=fake_gpu).verified_points()
    assert len(points) == 4
    assert all(point["path"].endswith("cached, staged through pinned DRAM") for point in points)


def test_threads_are_spread_over_the_files(folder):
    with linked(folder, 3 * 8192, [range(start, start + 8192) for start in (0, 8192, 16384)]) as (memory, files, link):
        for lane in range(3):
            memory.poison(0, 4096, lane + 1)
            move(link, "write", lane * 8192, lane=lane)
        places = [files.place_of(lane) for lane in range(3)]
        first, second = files.files
        assert [file for file, _ in places] == [first, second, first]
        written = [os.pread(file.plain, 2, lane * 8192 + shift) for lane, (file, shift) in enumerate(places)]
        assert written == [b"\1\1", b"\2\2", b"\3\3"]
    points = verified(folder, num_files=3, num_threads="1,4", block_size="4K,9001", layout="scattered,strided")
    assert {point.path for point in points if point.threads == 4} == {
        f"p{op}, cached, 3 files" for op in ("write", "read")
    }
    assert any("only 1 of 3 files" in warning for warning in points[0].warnings)


@pytest.mark.parametrize("engine", FILE.engines)
def test_offsets_past_4_gib_and_a_file_cut_short(folder, engine, monkeypatch):
    monkeypatch.setattr(FileRegion, "_prefill", lambda _, file, size_bytes: os.ftruncate(file.plain, size_bytes))
    far = (1 << 32) + 8192
    with linked(folder, 5 << 30, [range(5 << 30)]) as (memory, files, link):
        descriptor, shift = files.files[0].plain, files.place_of(0)[1]
        memory.poison(0, 4096, 7)
        move(link, "write", far, engine=engine)
        assert [os.pread(descriptor, 4096, offset + shift) for offset in (far, 8192)] == [b"\7" * 4096, bytes(4096)]
        files.poison(far, 4096, 9)
        move(link, "read", far, engine=engine)
        assert bytes(memory.view()[:4096]) == b"\x09" * 4096
        os.ftruncate(descriptor, shift + far + 100)
        with pytest.raises(RunError, match=r"cannot read a file in .*: something has shortened it"):
            move(link, "read", far, engine=engine)


def test_an_existing_file_is_overwritten_only_when_told(folder):
    precious = folder / "precious"
    precious.write_text("mine")
    with pytest.raises(UsageError, match=r"precious exists.*--overwrite-files"):
        run(folder, filenames="new,precious", op_type="read")
    with pytest.raises(UsageError, match="precious exists"):  # as if it had appeared after the first look
        FILE.allocate(setup_for("target", filepath=folder, filenames="precious"), MIB)
    assert precious.read_text() == "mine"
    verified(folder, filenames="new,precious", num_threads=2, overwrite_files=True)
    assert list(folder.iterdir()) == [precious]
    assert precious.stat().st_size > MIB / 2
    (folder / "alias").symlink_to(precious)
    with pytest.raises(UsageError, match="alias is in use"):
        run(folder, filenames="precious,alias", num_threads=2, overwrite_files=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"filenames": "no/file"}, "no is not a folder"),
        ({"filenames": ".", "overwrite_files": True}, "is not a regular file"),
        ({"filenames": "a,b", "num_files": 3}, "has 2 name.*--num-files is 3"),
    ],
)
def test_unfit_names_are_refused(folder, options, cause):
    with pytest.raises(UsageError, match=cause):
        run(folder, **options)


def test_it_needs_a_folder(folder):
    assert "give --filepath FOLDER" in run(None).error
    with pytest.raises(UsageError, match="absent is not a folder"):
        run(folder / "absent")


def test_a_killed_run_leaves_nothing(cli, folder):
    running = cli.start("run --backend file --block-size 4K --total-buffer-size 1M --duration 60 --filepath", folder)

    def has_written():
        with contextlib.suppress(OSError):
            opened = Path(f"/proc/{running.process.pid}/fd").iterdir()
            return any(os.readlink(each).startswith(str(folder)) and each.stat().st_size for each in opened)

    wait_until(has_written, "the run's file")
    running.process.send_signal(signal.SIGKILL)
    running.finish()
    assert not list(folder.iterdir())


def test_no_room_is_an_error_before_measuring(folder, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * MIB, limits[1]))
    try:
        result = run(folder, total_buffer_size="4M")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot make room for 8 MiB" in result.error
    assert "File too large; make room" in result.error
    assert not any(point.status == "ok" for point in result.points)

    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result((4096, 4096, 100, 2, 2, 0, 0, 0, 0, 255)))
    assert "the disk has only 8 KiB free" in run(folder).error
    assert not list(folder.iterdir())
