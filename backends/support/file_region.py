"""Files as the target of a transfer. Those that we create are unlinked, so they vanish however the run ends."""

import bisect
import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import stat
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xferbench import settings
from xferbench.core import pattern
from xferbench.core.transfer import Blocks
from xferbench.errors import RunError, Unavailable, UsageError
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import GUARD_BYTES, StagedRegion
from xferbench.settings import Settings, setting
from xferbench.units import MIB, format_size, round_up

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ROOM_REMEDY = "make room, choose another --filepath, or lower --total-buffer-size and the block and batch sizes"
_DIRECT_REMEDY = "choose another --filepath, or drop --storage-enable-direct"
_AT_EMPTY_PATH = 0x1000
_STATX_DIOALIGN = 0x2000
_STATX_BYTES, _STATX_DIOALIGN_OFFSET = 256, 0x98
_STATFS_BYTES = 256
_IN_MEMORY = {0x01021994: "tmpfs", 0x858458F6: "ramfs"}
# Others accept O_DIRECT and may cache all the same: ZFS, btrfs, FUSE, and an overlay on any of them.
_DIRECT_ON_DISK = {0xEF53: "ext4", 0x58465342: "XFS", 0xF2F52010: "F2FS"}
_DIRECT_TO_SERVER = {0x6969: "NFS", 0x0BD00BD0: "Lustre", 0x00C36400: "CephFS"}
_SAFE_ALIGNMENT = 4096
# Each lane's blocks start at a multiple of this, since RAID and parallel file systems slow down across their stripes.
STRIPE_BYTES = 4 * MIB

_libc = ctypes.CDLL(None)


@dataclass(frozen=True, kw_only=True)
class FileOptions(Settings):
    help_title = "Files"

    filepath: str | None = setting(None, settings.text, "FOLDER", "file: where the files go.", changes="place")
    num_files: int | None = setting(
        None, settings.integer(1, 1024), "N", "file: spread the threads over this many files. Default: 1."
    )
    filenames: tuple[str, ...] = setting(
        (), settings.many(settings.text), "NAME,...", "file: use these files instead of unnamed ones.", changes="place"
    )
    overwrite_files: bool = setting(
        False, settings.flag, "", "file: allow destroying the content of existing files.", changes="nothing"
    )
    storage_enable_direct: bool = setting(False, settings.flag, "", "file: bypass the page cache with O_DIRECT.")
    storage_sync: bool = setting(False, settings.flag, "", "file: a write is done only once it is durable.")

    def folder(self) -> Path:
        return Path(os.path.expanduser(self.filepath or "."))

    def named_paths(self) -> list[Path]:
        return [self.folder() / os.path.expanduser(name) for name in self.filenames]

    def input_paths(self) -> list[str]:
        return [*super().input_paths(), *map(str, self.named_paths())]


@dataclass(frozen=True)
class OpenFile:
    name: str  # How messages refer to the file.
    plain: int  # A buffered descriptor, for filling and checking the file.
    timed: int  # The descriptor that transfers use, with O_DIRECT and O_DSYNC as requested.
    memory_file_system: str | None
    alignments: tuple[int, int]  # The required alignment of addresses and of offsets. It is (1, 1) without O_DIRECT.
    bypasses_cache: bool = False  # Whether O_DIRECT is known to bypass the page cache.


def check_places(options: FileOptions) -> None:
    """Raises if the options name folders or files that cannot be used, or must not be overwritten. It opens nothing."""
    if options.filepath is None and not options.filenames:
        raise Unavailable("the file backend needs a place for its files", "give --filepath FOLDER")
    if options.filenames and options.num_files not in (None, len(options.filenames)):
        raise UsageError(f"--filenames has {len(options.filenames)} name(s), but --num-files is {options.num_files}")
    if not os.path.isdir(options.folder()):
        raise UsageError(f"--filepath {options.filepath} is not a folder")
    for path in options.named_paths():
        if not os.path.isdir(path.parent):
            raise UsageError(f"--filenames: {path.parent} is not a folder")
        if os.path.lexists(path) and not os.path.isfile(path):
            raise UsageError(f"--filenames: {path} is not a regular file")
        if os.path.lexists(path) and not options.overwrite_files:
            raise _exists(path)


def require_alignment(blocks: Blocks, file: OpenFile, shift: int) -> None:
    memory_bits = blocks.block_bytes | int(np.bitwise_or.reduce(blocks.local, axis=None))
    file_bits = blocks.block_bytes | int(np.bitwise_or.reduce(blocks.remote, axis=None)) | shift
    if memory_bits % file.alignments[0] or file_bits % file.alignments[1]:
        raise Unavailable(
            f"O_DIRECT on {file.name} needs blocks aligned to {max(file.alignments)} bytes",
            "use block sizes that are multiples of that, or drop --storage-enable-direct",
        )


def _exists(path: Path) -> UsageError:
    return UsageError(f"{path} exists, and even a read benchmark would destroy its content; see --overwrite-files")


class FileRegion(StagedRegion):
    """A region stored in files. One file holds all of it. With several, lane n uses part of file n % count."""

    seg = "file"
    staging_bytes = 2 * MIB

    def __init__(self, size_bytes: int, lanes: int, options: FileOptions) -> None:
        super().__init__(size_bytes)
        self.options = options
        self.files_wanted = len(options.filenames) or options.num_files or 1
        self.files: list[OpenFile] = []
        self._share_bytes = size_bytes // lanes
        self._places: dict[int, tuple[OpenFile, int]] = {}
        self._lane_starts: list[tuple[int, int]] = []
        count = min(self.files_wanted, lanes)
        with self.closing_on_error():
            buffer = self.owning(DramRegion.allocate(self.staging_bytes))
            self.staging_address, self._buffer = buffer.address, buffer.view()
            paths: list[Path | None] = [*options.named_paths()] or [None] * count
            self.files = [self._open(path) for path in paths[:count]]
            for index, file in enumerate(self.files):
                own_lanes = len(range(index, lanes, count))
                data_bytes = size_bytes if count == 1 else own_lanes * self._share_bytes
                self._prefill(file, data_bytes + own_lanes * STRIPE_BYTES)

    def _open(self, path: Path | None) -> OpenFile:
        options = self.options
        name = str(path or f"a file in {options.folder()}")
        with _naming_errors("open", name):
            plain = self._open_unnamed() if path is None else self._open_named(path)
            in_memory = memory_file_system(plain)
            flags = os.O_RDWR | (os.O_DSYNC if options.storage_sync else 0)
            if options.storage_enable_direct:
                if in_memory:
                    raise Unavailable(f"{name} is on {in_memory}, where O_DIRECT reaches no device", _DIRECT_REMEDY)
                return self._open_direct(name, plain, flags)
            return OpenFile(name, plain, self._reopen(plain, flags), in_memory, (1, 1))

    def _open_unnamed(self) -> int:
        return self.cleanup.enter_context(tempfile.TemporaryFile(buffering=0, dir=self.options.folder())).fileno()

    def _open_named(self, path: Path) -> int:
        with contextlib.suppress(FileExistsError):
            descriptor = self._close_later(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            path.unlink()
            return descriptor
        if not self.options.overwrite_files:
            raise _exists(path)
        descriptor = self._close_later(os.open(path, os.O_RDWR))
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise UsageError(f"--filenames: {path} is not a regular file")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"{path} is in use: by another program or device pair, or under two names") from None
        except OSError:
            pass  # some parallel file systems are mounted without locks
        return descriptor

    def _open_direct(self, name: str, plain: int, flags: int) -> OpenFile:
        alignments = direct_alignments(plain)
        if not all(alignments):
            raise Unavailable(f"{name} is on a file system that would buffer O_DIRECT", _DIRECT_REMEDY)
        try:
            direct = self._reopen(plain, flags | os.O_DIRECT)
            os.pwrite(direct, self._buffer[: alignments[1]], 0)
            os.preadv(direct, [self._buffer[: alignments[1]]], 0)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise Unavailable(f"{name} is on a file system that refuses O_DIRECT", _DIRECT_REMEDY) from None
        return OpenFile(name, plain, direct, None, alignments, self._bypasses_cache(direct, alignments[1]))

    def _bypasses_cache(self, direct: int, block_bytes: int) -> bool:
        """Returns whether O_DIRECT is known to bypass the cache. The file's first block must have just been read."""
        if (kind := file_system_type(direct)) not in _DIRECT_ON_DISK:
            return kind in _DIRECT_TO_SERVER
        # Even these buffer some files, as ext4 does with data=journal, and before Linux 6.1 they do not say so.
        sectors_before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        os.preadv(direct, [self._buffer[:block_bytes]], 0)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock > sectors_before

    def _reopen(self, descriptor: int, flags: int) -> int:
        return self._close_later(os.open(f"/proc/self/fd/{descriptor}", flags))

    def _close_later(self, descriptor: int) -> int:
        self.cleanup.callback(os.close, descriptor)
        return descriptor

    def _prefill(self, file: OpenFile, size_bytes: int) -> None:
        """Writes every byte of the file, since holes and unwritten extents are read without touching the device."""
        with _naming_errors(f"make room for {format_size(size_bytes, exact=False)} in", file.name):
            usage = os.fstatvfs(file.plain)
            free_bytes = usage.f_bavail * usage.f_frsize
            if usage.f_blocks and size_bytes - 512 * os.fstat(file.plain).st_blocks > free_bytes:
                raise OSError(errno.ENOSPC, f"the disk has only {format_size(free_bytes, exact=False)} free")
            for position in range(0, size_bytes, self.staging_bytes):
                length = min(self.staging_bytes, size_bytes - position)
                pattern.fill(self.staging_address, length, 0, position)
                self._write(file, position, length)
            os.fdatasync(file.plain)  # network file systems report a lack of room only now

    def assign_lanes(self, spans: dict[int, range]) -> None:
        count = len(self.files)
        if count > 1 and max(map(len, spans.values())) > self._share_bytes:
            raise Unavailable("threads of unequal size cannot be spread over several files", "use --num-files 1")
        self._places, file_ends = {}, [0] * count
        for lane, span in sorted(spans.items()):
            start = round_up(file_ends[lane % count] + GUARD_BYTES, STRIPE_BYTES) - GUARD_BYTES
            self._places[lane] = self.files[lane % count], start - span.start
            file_ends[lane % count] = start + len(span)
        self._lane_starts = sorted((span.start, lane) for lane, span in spans.items())

    def place_of(self, lane: int) -> tuple[OpenFile, int]:
        """Returns the lane's file, and what to add to an offset in the region to get the offset in that file."""
        return self._places[lane]

    def modes(self, op: str) -> tuple[str, ...]:
        modes = []
        if self.options.storage_enable_direct:
            modes.append("direct" if all(file.bypasses_cache for file in self.files) else "O_DIRECT but perhaps cached")
        if self.options.storage_sync and op == "write":
            modes.append("synced")
        modes = modes or ["cached"]
        if len(self.files) > 1:
            modes.append(f"{len(self.files)} files")
        return tuple(modes)

    def warnings(self, file: OpenFile) -> list[str]:
        warnings = []
        if file.memory_file_system:
            warnings.append(f"{file.name} is on {file.memory_file_system}: this measures DRAM, not storage")
        if self.options.storage_enable_direct and not file.bypasses_cache:
            warnings.append(f"{file.name} is on a file system that may serve O_DIRECT from its cache")
        if (used := len(self.files)) < self.files_wanted:
            warnings.append(f"a thread uses one file, so only {used} of {self.files_wanted} files took part")
        return warnings

    def _locate(self, offset: int) -> tuple[OpenFile, int]:
        index = bisect.bisect_right(self._lane_starts, offset, key=lambda start_and_lane: start_and_lane[0]) - 1
        file, shift = self._places[self._lane_starts[index][1]]
        return file, offset + shift

    def stage_in(self, offset: int, size_bytes: int) -> None:
        file, position = self._locate(offset)
        done = 0
        with _naming_errors("read", file.name):
            while done < size_bytes:
                if not (count := os.preadv(file.plain, [self._buffer[done:size_bytes]], position + done)):
                    raise RunError(f"something has shortened {file.name}")
                done += count

    def stage_out(self, offset: int, size_bytes: int) -> None:
        file, position = self._locate(offset)
        with _naming_errors("write", file.name):
            self._write(file, position, size_bytes)

    def _write(self, file: OpenFile, position: int, size_bytes: int) -> None:
        done = 0
        while done < size_bytes:
            done += os.pwrite(file.plain, self._buffer[done:size_bytes], position + done)

    def fill(self, offset: int, size_bytes: int, seed: int) -> None:
        super().fill(offset, size_bytes, seed)
        self._flush_cache(offset)

    def poison(self, offset: int, size_bytes: int, byte: int) -> None:
        super().poison(offset, size_bytes, byte)
        self._flush_cache(offset)

    def _flush_cache(self, offset: int) -> None:
        """Writes back and evicts our own cached pages, so that direct and synced transfers are not timed doing it."""
        file, _ = self._locate(offset)
        with _naming_errors("write", file.name):
            if self.options.storage_enable_direct or self.options.storage_sync:
                os.fdatasync(file.plain)
            if self.options.storage_enable_direct:
                os.posix_fadvise(file.plain, 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def _naming_errors(action: str, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = f"; {_ROOM_REMEDY}" if error.errno in _NO_ROOM else ""
        raise RunError(f"cannot {action} {name}: {error.strerror}{remedy}") from None


def file_system_type(descriptor: int) -> int:
    """Returns the magic number that statfs gives for the file's file system."""
    facts = ctypes.create_string_buffer(_STATFS_BYTES)
    _libc.fstatfs(descriptor, facts)
    return int(struct.unpack_from("L", facts)[0])


def memory_file_system(descriptor: int) -> str | None:
    """Returns "tmpfs" or "ramfs" if the file is stored in DRAM, and otherwise None."""
    return _IN_MEMORY.get(file_system_type(descriptor))


def direct_alignments(descriptor: int) -> tuple[int, int]:
    """Returns O_DIRECT's alignments of addresses and of offsets. Zeros mean that it would use the cache.

    Where the kernel does not say (before Linux 6.1, and on many file systems), the answer is whole pages: a trial
    cannot find a smaller one, as some file systems buffer misaligned requests without a word.
    """
    facts = ctypes.create_string_buffer(_STATX_BYTES)
    if hasattr(_libc, "statx"):
        _libc.statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, facts)
    if not struct.unpack_from("I", facts)[0] & _STATX_DIOALIGN:
        return _SAFE_ALIGNMENT, _SAFE_ALIGNMENT
    memory, file = struct.unpack_from("II", facts, _STATX_DIOALIGN_OFFSET)
    return memory, file
