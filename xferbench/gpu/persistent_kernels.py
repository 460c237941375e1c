"""Sets up the resident and device engines, whose persistent kernel serves many transfers with one launch."""

import ctypes
from collections.abc import Callable
from ctypes import c_uint64, c_void_p

from xferbench import core
from xferbench.core.transfer import NativeTransfer
from xferbench.gpu.transfer_builder import GpuCopy, GpuTransferBuilder

_LINE_BYTES = 64
_LAUNCH_TRANSFERS = 1 << 15

_enter, _leave = (core.function(f"xb_resident_{step}", ctypes.c_int, [c_void_p]) for step in ("enter", "leave"))


class _ResidentState(ctypes.Structure):
    _fields_ = (
        ("copy", GpuCopy),
        *((name, c_void_p) for name in ("ring", "completions", "lines")),
        *((name, c_uint64) for name in ("ring_mask", "spins", "teams", "members", "threads")),
    )


class _IssuerState(ctypes.Structure):
    _fields_ = (
        ("copy", GpuCopy),
        *((name, c_void_p) for name in ("lines", "times_ns")),
        ("launch_transfers", c_uint64),
        ("timed_out", c_void_p),
    )


class _ResidentTransfer(NativeTransfer):
    """Keeps the persistent kernel running only during a burst, because it blocks every GPU synchronization."""

    stays_on_gpu = True

    def __init__(self, state: _ResidentState, activate: Callable[[], None]) -> None:
        super().__init__("resident", state, "xb_resident_post", "xb_resident_poll", activate)

    def enter_thread(self) -> None:
        super().enter_thread()
        self._call(_enter)

    def leave_thread(self) -> None:
        self._call(_leave)

    def _call(self, function: Callable[[object], int]) -> None:
        if function(ctypes.byref(self.context)) == core.FAILED:
            raise core.last_error()


def _use_kernel(builder: GpuTransferBuilder, name: str) -> None:
    builder.use_kernel("persistent_kernels.cu", name)
    builder.copy.max_sms = builder.sms


def set_up_resident(builder: GpuTransferBuilder) -> NativeTransfer:
    _use_kernel(builder, "resident")
    if builder.copy.source.batch > 1:
        builder.upload_tables()
    entries = 1 << (builder.copy.depth - 1).bit_length()
    ring = builder.zeroed_pinned((entries + builder.copy.max_sms) * _LINE_BYTES)
    lines = builder.device.allocate(builder.copy.max_sms * _LINE_BYTES, builder.cleanup)
    state = _ResidentState(builder.copy, ring, ring + entries * _LINE_BYTES, lines, entries - 1)
    return _ResidentTransfer(state, builder.device.activate)


def set_up_device(builder: GpuTransferBuilder) -> NativeTransfer:
    _use_kernel(builder, "issue")
    builder.upload_tables()
    lines_bytes = builder.copy.max_sms * _LINE_BYTES
    lines = builder.device.allocate(lines_bytes + 8 * _LAUNCH_TRANSFERS, builder.cleanup)
    builder.device.set_bytes(lines, 0, lines_bytes)
    state = _IssuerState(builder.copy, lines, lines + lines_bytes, _LAUNCH_TRANSFERS, builder.zeroed_pinned(8))
    transfer = builder.transfer("device", "xb_issuer_post", "xb_issuer_poll", state)
    transfer.own_loop, transfer.stays_on_gpu = core.address_of("xb_issuer_run"), True
    return transfer
