"""Cross-memory attach: the kernel copies straight into or out of the peer process's DRAM."""

import contextlib
import ctypes
import errno
import os
import select
from ctypes import c_int, c_size_t, c_ulong, c_void_p
from typing import Annotated

import msgspec

from xferbench import core
from xferbench.backends.contract import Job, Link, Setup
from xferbench.backends.support.handoff import Handle
from xferbench.backends.support.one_sided import OneSided
from xferbench.core.transfer import NativeTransfer, Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.memory.dram import HUGE_PAGE_BYTES, DramRegion
from xferbench.memory.region import Region
from xferbench.system.limits import read_text

_PR_SET_PTRACER = 0x59616D61
_TOKEN_BYTES = 32
_PID_REMEDY = "start this container with --pid container:TARGET, or both with --pid host; or use shm"

_libc = ctypes.CDLL(None, use_errno=True)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
_libc.process_vm_readv.argtypes = (c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong)


class _CmaContext(ctypes.Structure):
    _fields_ = (("local", core.BlockTable), ("remote", core.BlockTable), ("pid", c_int), ("is_write", c_int))


class _PeerMemory(msgspec.Struct):
    address: Annotated[int, msgspec.Meta(gt=0, lt=1 << 62)]
    size_bytes: int


class _CmaLink(Link):
    def __init__(self, region: Region, remote: _PeerMemory, pid: int) -> None:
        super().__init__()
        self._region, self._remote, self._pid = region, remote, pid
        self._process: int | None = None
        # pidfd_open fails before Linux 5.3 and under some seccomp profiles, and conda's Python lacks it.
        with contextlib.suppress(OSError, AttributeError):
            self._process = os.pidfd_open(pid)
            self.cleanup.callback(os.close, self._process)

    def _require_same_process(self) -> None:
        """Raises RunError if the peer has exited, since its PID may then belong to another process."""
        if self._process is not None:
            peer_exit = select.poll()
            peer_exit.register(self._process, select.POLLIN)
            if peer_exit.poll(0):
                raise RunError(f"the peer, process {self._pid}, has died")

    def prepare(self, job: Job) -> Transfer:
        tables = job.blocks.local_table(self._region), job.blocks.remote_table(self._remote)
        context = _CmaContext(*tables, self._pid, job.op == "write")
        return NativeTransfer(f"process_vm_{job.op}v", context, "xb_cma_post", enter_thread=self._require_same_process)


def _require_token(pid: int, address: int, descriptor: int) -> None:
    """Raises Unavailable unless process `pid` maps the shared memory `descriptor` at `address`.

    It writes a random token to the memory and reads it back through that process, so it need not trust the peer.
    """
    token, found = os.urandom(_TOKEN_BYTES), ctypes.create_string_buffer(_TOKEN_BYTES)
    local, remote = ((c_size_t * 2)(start, _TOKEN_BYTES) for start in (ctypes.addressof(found), address))
    with contextlib.closing(DramRegion.attach(descriptor, HUGE_PAGE_BYTES)) as start:
        displaced = ctypes.string_at(start.address, _TOKEN_BYTES)
        ctypes.memmove(start.address, token, _TOKEN_BYTES)
        error = ctypes.get_errno() if _libc.process_vm_readv(pid, local, 1, remote, 1, 0) < 0 else 0
        ctypes.memmove(start.address, displaced, _TOKEN_BYTES)
    if error in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        raise Unavailable(f"the kernel denies process_vm_readv ({os.strerror(error)})", _permission_remedy())
    if found.raw != token:
        raise Unavailable(f"process {pid} does not hold the peer's memory, so cma wrote nothing to it", _PID_REMEDY)


def _permission_remedy() -> str:
    if (scope := read_text("/proc/sys/kernel/yama/ptrace_scope")) in ("2", "3"):
        return f"kernel.yama.ptrace_scope is {scope}, and cma needs 0 or 1; or use shm"
    return "containers need one user namespace, and may need --cap-add SYS_PTRACE; or use shm"


class Cma(OneSided):
    dram_only = True

    def export(self, region: Region, peer_pid: int) -> Handle:
        assert isinstance(region, DramRegion)
        # Yama lets only a process's ancestors in, unless it names one other. Without Yama the call fails harmlessly.
        _libc.prctl(_PR_SET_PTRACER, *map(c_ulong, (peer_pid, 0, 0, 0)))
        return Handle(msgspec.to_builtins(_PeerMemory(region.address, region.size_bytes)), [region.descriptor])

    def attach(self, region: Region, peer: Handle, setup: Setup) -> Link:
        if peer.pid == 0:
            raise Unavailable("cma cannot see the peer, which is in another PID namespace", _PID_REMEDY)
        # A peer could pass the token test and then exec a setuid program. It must not gain by what we may write.
        if peer.uid != os.geteuid():
            raise Unavailable(
                f"cma needs both sides to run as one user, not as {os.geteuid()} and {peer.uid}",
                "give containers the same --user; or use shm",
            )
        try:
            remote = msgspec.convert(peer.fields, _PeerMemory)
        except msgspec.ValidationError:
            remote = None
        if remote is None or remote.size_bytes < region.size_bytes or not peer.descriptors:
            raise RunError("the peer's handle does not describe memory of the agreed size")
        link = _CmaLink(region, remote, peer.pid)
        with link.closing_on_error():
            _require_token(peer.pid, remote.address, peer.descriptors[0])
        return link
