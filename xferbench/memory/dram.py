"""Allocates DRAM as a sealed memfd, which can be shared, ignores /dev/shm's size, and is freed with its last user."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
from collections.abc import Callable
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import TypeVar

from xferbench.core import pattern
from xferbench.errors import RunError
from xferbench.memory.region import Region
from xferbench.threads import run_concurrently
from xferbench.units import MIB, format_size, round_up

T = TypeVar("T")
HUGE_PAGE_BYTES = 2 * MIB
_ALIGNMENT_TRIES = 8
_MIN_PART_BYTES = 8 * MIB  # smaller ranges stay on the calling core, whose cache a hot point relies on
_MAX_THREADS = 16
_PAGE_BYTES = 4096
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
# A Python built for an older glibc, such as conda's, has neither memfd_create nor these names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _MFD_HUGETLB, _MFD_HUGE_2MB = 1, 2, 4, 21 << 26
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1034, 2, 4
_MOVE_PAGES = {"x86_64": 279, "aarch64": 239}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_void_p
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.munmap.argtypes = (c_void_p, c_size_t)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)


class DramRegion(Region):
    """Holds DRAM that is mapped and faulted in. `huge_pages` says whether all of it lies on 2 MiB pages."""

    seg = "dram"

    def __init__(self, descriptor: int, size_bytes: int, *, owned: bool) -> None:
        """Maps `descriptor` and takes ownership of it. Callers should use `allocate` or `attach`."""
        super().__init__(size_bytes)
        self.descriptor = descriptor
        self.cleanup.callback(os.close, descriptor)
        try:
            self._map()
            self._fault_in(owned)
        except OSError as error:
            self.close()
            raise RunError(f"cannot map {format_size(size_bytes, exact=False)} of DRAM: {error.strerror}") from None

    @classmethod
    def allocate(cls, size_bytes: int) -> "DramRegion":
        """Allocates a region on the calling thread's NUMA node, from reserved huge pages if there are any."""
        size_bytes = round_up(size_bytes, HUGE_PAGE_BYTES)
        with contextlib.suppress(OSError, RunError):  # most machines reserve no huge pages
            return cls(_sealed_file(size_bytes, _MFD_HUGETLB | _MFD_HUGE_2MB), size_bytes, owned=True)
        try:
            return cls(_sealed_file(size_bytes, 0), size_bytes, owned=True)
        except OSError as error:
            raise RunError(
                f"cannot make {format_size(size_bytes)} of shared memory: {error.strerror}; see ulimit"
            ) from None

    @classmethod
    def attach(cls, descriptor: int, size_bytes: int) -> "DramRegion":
        """Maps another process's region. It must be a sealed memfd, so that it is no real file and cannot shrink."""
        try:
            sealed = fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK
        except OSError:
            sealed = 0
        if not sealed or os.fstat(descriptor).st_size < size_bytes:
            raise RunError("the peer's handle is not sealed shared memory of the agreed size")
        return cls(os.dup(descriptor), size_bytes, owned=False)

    def _map(self) -> None:
        # Huge pages need an address aligned to their size, so find a free range with one in it and ask for that.
        # MAP_FIXED over a reservation is unsafe: after a failure, nobody can tell whose the range is.
        reserved_bytes = self.size_bytes + HUGE_PAGE_BYTES
        for tries_left in reversed(range(_ALIGNMENT_TRIES)):
            reserved = _mmap(0, reserved_bytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
            _libc.munmap(reserved, reserved_bytes)
            hint = round_up(reserved, HUGE_PAGE_BYTES)
            self.address = _mmap(
                hint, self.size_bytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self.descriptor
            )
            if self.address % HUGE_PAGE_BYTES == 0 or not tries_left:
                break
            _libc.munmap(self.address, self.size_bytes)  # another thread took the aligned range first
        self.cleanup.callback(_libc.munmap, self.address, self.size_bytes)

    def _fault_in(self, owned: bool) -> None:
        self._advise(mmap.MADV_HUGEPAGE)
        if owned:
            # The kernel collapses only ranges that hold a page, and doing so is quicker than 512 small faults.
            for offset in range(0, self.size_bytes, HUGE_PAGE_BYTES):
                os.posix_fallocate(self.descriptor, offset, 1)
        self.huge_pages = self._advise(_MADV_COLLAPSE) or os.fstatvfs(self.descriptor).f_bsize == HUGE_PAGE_BYTES
        if owned and not self.huge_pages:
            os.posix_fallocate(self.descriptor, 0, self.size_bytes)  # fails now rather than by SIGBUS later
        if not self._advise(_MADV_POPULATE_WRITE):  # Linux before 5.14 lacks it, so read every page instead
            bytes(self.view()[:: mmap.PAGESIZE])

    def _advise(self, advice: int) -> bool:
        return bool(_libc.madvise(self.address, self.size_bytes, advice) == 0)

    def view(self) -> memoryview:
        """Returns a view of the region's bytes, which is valid until `close`."""
        return memoryview((ctypes.c_ubyte * self.size_bytes).from_address(self.address)).cast("B")

    def fill(self, offset: int, size_bytes: int, seed: int) -> None:
        in_parts(lambda start, length: pattern.fill(self.address + start, length, seed, start), offset, size_bytes)

    def poison(self, offset: int, size_bytes: int, byte: int) -> None:
        in_parts(lambda start, length: pattern.poison(self.address + start, length, byte), offset, size_bytes)

    def check(self, offset: int, size_bytes: int, expectation: pattern.Expectation) -> pattern.WrongByte | None:
        found = in_parts(lambda at, length: expectation.check(self.address + at, at, length), offset, size_bytes)
        return next((wrong for wrong in found if wrong is not None), None)

    def numa_node(self) -> int | None:
        """Returns the NUMA node of the first page, or None if the query is forbidden, as it often is in containers."""
        call, page, node = _MOVE_PAGES.get(platform.machine()), c_void_p(self.address), c_int(-1)
        if call is not None:
            _libc.syscall(c_long(call), c_long(0), c_long(1), ctypes.byref(page), None, ctypes.byref(node), c_long(0))
        return node.value if node.value >= 0 else None


def in_parts(work: Callable[[int, int], T], offset: int, size_bytes: int) -> list[T]:
    """Returns `work(offset, size_bytes)` of each part in order. A few threads run it, as one cannot saturate DRAM."""
    count = min(size_bytes // _MIN_PART_BYTES, _MAX_THREADS, len(os.sched_getaffinity(0)))
    if count < 2:
        return [work(offset, size_bytes)]
    starts = range(offset, offset + size_bytes, round_up(-(-size_bytes // count), _PAGE_BYTES))
    return run_concurrently(
        lambda index: work(starts[index], min(starts.step, starts.stop - starts[index])), len(starts)
    )


def _sealed_file(size_bytes: int, flags: int) -> int:
    descriptor: int = _libc.memfd_create(b"xferbench", _MFD_CLOEXEC | _MFD_ALLOW_SEALING | flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size_bytes)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _mmap(address: int, size_bytes: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc.mmap(address, size_bytes, protection, flags, descriptor, 0)
    if mapped == c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped
