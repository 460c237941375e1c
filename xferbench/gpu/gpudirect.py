"""Registers VRAM with an RDMA device, so that the NIC reads and writes the GPU's memory directly (GPUDirect RDMA)."""

import contextlib
import ctypes
import os

from xferbench.errors import Unavailable
from xferbench.gpu import driver
from xferbench.system.facts import GpuDirect
from xferbench.system.verbs import RdmaDevice
from xferbench.system.verbs_abi import IbvMr
from xferbench.units import MIB

_DMA_BUF_HANDLE = 1
_PROBE_BYTES = 2 * MIB


def export_dma_buf(gpu: driver.Device, address: int, size_bytes: int) -> int:
    """Returns a new dma-buf descriptor for a page-aligned range of VRAM. Raises GpuError if the driver refuses."""
    vendor, name = driver.vendor(), driver.vendor_info().dma_buf_call
    if not hasattr(vendor.library, name):
        raise Unavailable(f"{driver.runtime_version()} has no {name}")
    gpu.activate()
    return vendor.get(name, address, size_bytes, _DMA_BUF_HANDLE, 0, kind=ctypes.c_int)


def register(
    nic: RdmaDevice, gpu: driver.Device, address: int, size_bytes: int, access: int, cleanup: contextlib.ExitStack
) -> tuple[IbvMr, str]:
    """Returns the registration, and "dma-buf" or "peermem" for how it was made. Raises Unavailable if neither works."""
    try:
        descriptor = export_dma_buf(gpu, address, size_bytes)
        cleanup.callback(os.close, descriptor)
        return nic.register(address, size_bytes, access, cleanup, descriptor), "dma-buf"
    except (driver.GpuError, Unavailable) as error:
        dma_buf_cause = error.cause if isinstance(error, Unavailable) else str(error)
    try:
        return nic.register(address, size_bytes, access, cleanup), "peermem"
    except Unavailable as error:
        raise Unavailable(
            f"no GPUDirect RDMA between GPU {gpu.index} and {nic.name} "
            f"(dma-buf: {dma_buf_cause}; peermem: {error.cause})",
            error.remedy or driver.vendor_info().get_gpudirect,
        ) from None


def probe(device_name: str, gpu_index: int) -> GpuDirect:
    """Tries to register a little VRAM with an RDMA device. Raises RunError if either device does not work at all."""
    with contextlib.ExitStack() as cleanup:
        gpu = driver.device(gpu_index)
        address = gpu.allocate(_PROBE_BYTES, cleanup)
        nic = RdmaDevice(device_name, cleanup)
        try:
            return GpuDirect(gpu=gpu_index, method=register(nic, gpu, address, _PROBE_BYTES, 0, cleanup)[1])
        except Unavailable as error:
            return GpuDirect(gpu=gpu_index, cause=error.cause, remedy=error.remedy)
