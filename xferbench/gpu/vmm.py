"""Allocates VRAM with the driver's virtual memory (VMM) calls, as serving engines do, and shares it.

It is shared by a file descriptor within one host, or by a fabric handle among the hosts of one NVLink domain.
"""

import contextlib
import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_ubyte, c_void_p

from xferbench.errors import Unavailable
from xferbench.gpu import driver
from xferbench.units import round_up

PINNED = ON_A_DEVICE = FILE_DESCRIPTOR = RECOMMENDED_GRANULE = 1
READ_AND_WRITE = 3
_FABRIC = 8
_OUT_OF_MEMORY = 2
_FabricHandle = c_ubyte * 64

IMEX_REMEDY = "run nvidia-imex, and give both sides the same channel in /dev/nvidia-caps-imex-channels"


class AllocationProperties(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("type", "handle_types", "location_type", "device")),
        ("windows_only", c_void_p),
        ("compression", c_ubyte),
        ("rdma_capable", c_ubyte),
        ("unused", c_ubyte * 6),
    )


class Access(ctypes.Structure):
    _fields_ = tuple((name, c_int) for name in ("location_type", "device", "flags"))


def allocate(
    gpu: driver.Device, size_bytes: int, allocator: str, cleanup: contextlib.ExitStack
) -> tuple[int, int, int | bytes]:
    """Returns the address, rounded-up size, and file descriptor or fabric handle of new VRAM, which `cleanup` frees.

    `allocator` is "vmm", "fabric" or "fabric-or-vmm".
    """
    if allocator != "vmm":
        try:
            return _allocate_fabric(gpu, size_bytes, cleanup)
        except Unavailable:
            if allocator == "fabric":
                raise
    memory, address, size_bytes = _create(gpu, size_bytes, FILE_DESCRIPTOR, cleanup)
    descriptor = driver.vendor().get("cuMemExportToShareableHandle", memory, FILE_DESCRIPTOR, 0, kind=c_int)
    cleanup.callback(os.close, descriptor)
    return address, size_bytes, descriptor


def _allocate_fabric(gpu: driver.Device, size_bytes: int, cleanup: contextlib.ExitStack) -> tuple[int, int, bytes]:
    vendor, handle = driver.vendor(), _FabricHandle()
    if vendor.info.vendor != "nvidia":
        raise Unavailable("fabric handles are for NVIDIA's GPUs", "use --vram-allocator vmm")
    # A GPU claims to support fabric handles even without a channel, so only trying all three steps tells.
    with contextlib.ExitStack() as attempt:
        try:
            memory, address, size_bytes = _create(gpu, size_bytes, _FABRIC, attempt)
            vendor.call("cuMemExportToShareableHandle", handle, memory, _FABRIC, 0)
            vendor.call("cuMemRelease", vendor.get("cuMemImportFromShareableHandle", handle, _FABRIC))
        except driver.GpuError as error:
            if error.status == _OUT_OF_MEMORY:
                raise
            raise Unavailable(
                f"fabric handles need an IMEX channel, and GPU {gpu.index} can use none ({error})",
                f"{IMEX_REMEDY}; within one host, use --vram-allocator vmm",
            ) from None
        cleanup.push(attempt.pop_all())
    return address, size_bytes, bytes(handle)


def _create(
    gpu: driver.Device, size_bytes: int, handle_type: int, cleanup: contextlib.ExitStack
) -> tuple[int, int, int]:
    """Returns the driver's handle, the address and the rounded-up size of new VRAM."""
    vendor = driver.vendor()
    gpu.activate()
    wanted = AllocationProperties(PINNED, handle_type, ON_A_DEVICE, gpu.index)
    if attribute := vendor.attributes.get("rdma_with_vmm"):  # the flag lets an RDMA NIC register the memory
        wanted.rdma_capable = bool(vendor.attribute(attribute, gpu.index))
    granule_bytes = vendor.get("cuMemGetAllocationGranularity", byref(wanted), RECOMMENDED_GRANULE, kind=c_size_t)
    size_bytes = round_up(size_bytes, granule_bytes)
    memory = vendor.get("cuMemCreate", size_bytes, byref(wanted), 0)
    return memory, _map(gpu, memory, size_bytes, cleanup), size_bytes


def attach(gpu: driver.Device, shared: int | bytes, size_bytes: int, cleanup: contextlib.ExitStack) -> int:
    """Maps another process's VRAM for `gpu`, and returns its address. The driver refuses a wrong size."""
    vendor = driver.vendor()
    gpu.activate()
    if isinstance(shared, bytes):
        memory = vendor.get("cuMemImportFromShareableHandle", _FabricHandle.from_buffer_copy(shared), _FABRIC)
    else:
        memory = vendor.get("cuMemImportFromShareableHandle", vendor.descriptor_argument(shared), FILE_DESCRIPTOR)
    return _map(gpu, memory, size_bytes, cleanup)


def _map(gpu: driver.Device, memory: int, size_bytes: int, cleanup: contextlib.ExitStack) -> int:
    vendor = driver.vendor()
    cleanup.callback(vendor.call, "cuMemRelease", memory)
    address = vendor.get("cuMemAddressReserve", size_bytes, 0, 0, 0)
    cleanup.callback(vendor.call, "cuMemAddressFree", address, size_bytes)
    vendor.call("cuMemMap", address, size_bytes, 0, memory, 0)
    cleanup.callback(vendor.call, "cuMemUnmap", address, size_bytes)
    cleanup.callback(gpu.synchronize)  # unlike freeing, unmapping does not wait for work on the memory
    vendor.call("cuMemSetAccess", address, size_bytes, byref(Access(ON_A_DEVICE, gpu.index, READ_AND_WRITE)), 1)
    return address
