"""Gives access to this machine's GPUs through CUDA or HIP, whichever is found at run time."""

import ctypes
import functools
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import byref, c_int, c_size_t, c_ubyte, c_void_p
from typing import Any

from xferbench import core
from xferbench.errors import Unavailable
from xferbench.gpu.cuda import Cuda
from xferbench.gpu.hip import Hip
from xferbench.gpu.vendor import GpuError as GpuError
from xferbench.gpu.vendor import Vendor
from xferbench.gpu.vendor_info import VendorInfo
from xferbench.resources import Resource

_NON_BLOCKING_STREAM = 1
_HIGHEST_PRIORITY = -100  # the driver clamps this to its highest stream priority
_UNTIMED_EVENT = 2
_CAPTURE_THIS_THREAD = 1
_PORTABLE_AND_MAPPED = 3
_ENABLE_PEER_ACCESS = 1
IPC_HANDLE_BYTES = 64


class _IpcHandle(ctypes.Structure):
    _fields_ = (("data", c_ubyte * IPC_HANDLE_BYTES),)


@functools.cache
def _find_vendor() -> tuple[Vendor, str | None, GpuError | None]:
    """Returns the first vendor that has a GPU, or else a fallback vendor, why none can be used, and its error."""
    vendors = Cuda(), Hip()
    without_gpu: list[tuple[Vendor, str, GpuError | None]] = []
    for candidate in vendors:
        try:
            candidate.call("cuInit", 0)
            if candidate.get("cuDeviceGetCount", kind=c_int):
                return candidate, None, None
            without_gpu.append((candidate, f"the {candidate.info.vendor.upper()} driver sees no GPU", None))
        except OSError:
            continue
        except GpuError as error:
            without_gpu.append((candidate, str(error), error))
    if without_gpu:
        return without_gpu[0][0], "; ".join(reason for _, reason, _ in without_gpu), without_gpu[0][2]
    return vendors[0], f"{' and '.join(candidate.not_installed for candidate in vendors)} is installed", None


def vendor() -> Vendor:
    return _find_vendor()[0]


def vendor_info() -> VendorInfo:
    return vendor().info


def unavailable_reason() -> str | None:
    """Returns why no GPU can be used, or None if one can."""
    return _find_vendor()[1]


def start_error() -> GpuError | None:
    """Returns the error with which an installed driver refused to start, if it did."""
    return _find_vendor()[2]


def device_count() -> int:
    return 0 if unavailable_reason() else vendor().get("cuDeviceGetCount", kind=c_int)


def runtime_version() -> str:
    """Returns the GPU runtime's name and version, such as "CUDA 13.0"."""
    major, minor = vendor().version()
    return f"{vendor_info().runtime} {major}.{minor}"


@functools.cache
def timed_calls() -> Any:
    """Returns the table of driver functions (`xb_gpu` in core/gpu.h) that the C loop calls."""
    fill = core.function(vendor().timed_calls, c_void_p, [c_void_p])
    return c_void_p.from_address(fill(vendor().library._handle))


def has_batch_copy() -> bool:
    return any(hasattr(vendor().library, name) for name in vendor().batch_copy_calls)


@functools.cache
def device(index: int) -> "Device":
    if not 0 <= index < device_count():
        raise Unavailable(unavailable_reason() or f"there is no GPU {index}: this process sees {device_count()}")
    return Device(index)


def devices() -> list["Device"]:
    return list(map(device, range(device_count())))


def wake_used_devices() -> None:
    """Makes every GPU that we use switch to this process now, so that no timed transfer pays the 150 us switch."""
    for gpu in devices():
        if "context" in vars(gpu):
            gpu.set_bytes(gpu.scratch_address, 0, 1)


def device_with_uuid(wanted: str) -> "Device | None":
    """Finds a visible GPU by UUID, ignoring the "GPU" or "MIG" prefix because torch does not tell them apart."""
    return next((gpu for gpu in devices() if gpu.uuid[3:] == wanted[3:]), None)


class Device:
    """Wraps one GPU's primary context, which torch shares. Addresses, streams and other handles are integers.

    What a method creates is destroyed when its `cleanup` closes.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = vendor().get("cuDeviceGet", index, kind=c_int)
        raw_uuid = (c_ubyte * 16)()
        vendor().call("cuDeviceGetUuid_v2", raw_uuid, self._handle)
        self.name = self._text("cuDeviceGetName")
        self.uuid = f"{'MIG' if ' MIG ' in self.name else 'GPU'}-{uuid.UUID(bytes=bytes(raw_uuid))}"
        self.pci_address = self._text("cuDeviceGetPCIBusId").lower()
        self.memory_bytes = vendor().get("cuDeviceTotalMem_v2", self._handle, kind=c_size_t)
        self.l2_bytes = self._attribute("l2_bytes")
        self.sm_count = self._attribute("sm_count")
        self.sm_clock_khz = self._attribute("sm_clock_khz")  # the highest rated clock
        self.memory_clock_khz = self._attribute("memory_clock_khz")  # the peak clock, not the current one
        self.memory_bus_bits = self._attribute("memory_bus_bits")
        self.architecture = vendor().architecture(self._handle)  # such as "sm_90" or "gfx942:sramecc+:xnack-"

    def _text(self, name: str) -> str:
        buffer = ctypes.create_string_buffer(256)
        vendor().call(name, buffer, len(buffer), self._handle)
        return buffer.value.decode(errors="replace")

    def _attribute(self, name: str) -> int:
        return vendor().attribute(vendor().attributes[name], self._handle)

    @functools.cached_property
    def context(self) -> int:
        return vendor().context(self._handle, self.uuid)

    @functools.cached_property
    def scratch_address(self) -> int:
        return self.allocate(1, ExitStack())  # it lasts as long as the process

    def activate(self) -> None:
        """Makes this GPU the calling thread's current one."""
        vendor().call("cuCtxSetCurrent", self.context)

    def _call(self, name: str, *arguments: Any) -> None:
        self.activate()
        vendor().call(name, *arguments)

    def _get(self, name: str, *arguments: Any) -> int:
        self.activate()
        return vendor().get(name, *arguments)

    def can_address(self, other: "Device") -> bool:
        return other is self or bool(vendor().get("cuDeviceCanAccessPeer", self._handle, other._handle, kind=c_int))

    def enable_peer_access(self, other: "Device") -> None:
        if other is not self and self.can_address(other):
            with suppress(GpuError, Unavailable):  # access is already on, or the other GPU is busy
                self._call("cuCtxEnablePeerAccess", other.context, 0)

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def free_bytes(self) -> int:
        return self._get("cuMemGetInfo_v2", byref(c_size_t()))

    def allocate(self, size_bytes: int, cleanup: ExitStack) -> int:
        address = self._get("cuMemAlloc_v2", size_bytes)
        cleanup.callback(self._call, "cuMemFree_v2", address)
        return address

    def allocate_pinned(self, size_bytes: int, cleanup: ExitStack) -> int:
        address = self._get("cuMemHostAlloc", size_bytes, _PORTABLE_AND_MAPPED)
        cleanup.callback(self._call, "cuMemFreeHost", address)
        return address

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        """Copies between any two host or GPU addresses, and waits until the copy is complete."""
        self.activate()
        vendor().copy(destination, source, size_bytes)
        self.synchronize()

    def set_bytes(self, address: int, byte: int, size_bytes: int) -> None:
        self._call("cuMemsetD8_v2", address, byte, size_bytes)
        self.synchronize()

    def export(self, address: int) -> bytes:
        """Returns an IPC handle for the whole allocation that starts at `address`."""
        handle = _IpcHandle()
        self._call("cuIpcGetMemHandle", byref(handle), address)
        return bytes(handle)

    def open_exported(self, handle: bytes, cleanup: ExitStack) -> tuple[int, int]:
        """Maps another process's allocation from its IPC handle, and returns its address and size in bytes."""
        address = self._get("cuIpcOpenMemHandle_v2", _IpcHandle.from_buffer_copy(handle), _ENABLE_PEER_ACCESS)
        cleanup.callback(self._call, "cuIpcCloseMemHandle", address)
        size_bytes = c_size_t()
        self._get("cuMemGetAddressRange_v2", byref(size_bytes), address)
        return address, size_bytes.value

    def create_stream(self, cleanup: ExitStack) -> int:
        """Creates a stream of the highest priority, as serving engines do for their transfers."""
        stream = self._get("cuStreamCreateWithPriority", _NON_BLOCKING_STREAM, c_int(_HIGHEST_PRIORITY))
        cleanup.callback(self._call, "cuStreamDestroy_v2", stream)
        cleanup.callback(self._call, "cuStreamSynchronize", stream)
        return stream

    def create_event(self, cleanup: ExitStack) -> int:
        event = self._get("cuEventCreate", _UNTIMED_EVENT)
        cleanup.callback(self._call, "cuEventDestroy_v2", event)
        return event

    def create_graph(self, fill: Callable[[int], int], stream: int, cleanup: ExitStack) -> int:
        """Returns a new executable graph. `fill(graph)` adds the nodes and returns the driver's status."""
        graph = self._get("cuGraphCreate", 0)
        if status := fill(graph):
            raise vendor().error("building the graph", status)
        return self._instantiate(graph, stream, cleanup)

    def capture_graph(self, enqueue: Callable[[], object], stream: int, cleanup: ExitStack) -> int:
        """Captures the work that `enqueue` puts on `stream`, and returns it as an executable graph."""
        graph = c_void_p()
        self._call("cuStreamBeginCapture_v2", stream, _CAPTURE_THIS_THREAD)
        try:
            enqueue()
        finally:
            self._call("cuStreamEndCapture", stream, byref(graph))
        return self._instantiate(graph.value or 0, stream, cleanup)

    def _instantiate(self, graph: int, stream: int, cleanup: ExitStack) -> int:
        cleanup.callback(self._call, "cuGraphDestroy", graph)
        executable = self._get("cuGraphInstantiateWithFlags", graph, 0)
        cleanup.callback(self._call, "cuGraphExecDestroy", executable)
        self._call("cuGraphUpload", executable, stream)
        return executable

    def load_module(self, image: bytes) -> int:
        return self._get("cuModuleLoadData", image)

    def find_kernel(self, module: int, name: str) -> int:
        return self._get("cuModuleGetFunction", module, name.encode())

    def run_kernel(self, kernel: int, blocks: int, threads: int, *arguments: int) -> None:
        """Launches a kernel whose parameters are all 64 bits wide, and waits for it to finish."""
        values = [ctypes.c_uint64(argument) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self._call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, 0, pointers, 0)
        self._call("cuStreamSynchronize", 0)


class PinnedMemory(Resource):
    """Keeps host memory page-locked until it is closed. The GPU reaches the memory at `address`."""

    def __init__(self, gpu: Device, host_address: int, size_bytes: int) -> None:
        super().__init__()
        self._gpu, self._host_address, self.size_bytes = gpu, host_address, size_bytes
        with self.closing_on_error():
            self.register()

    def register(self) -> None:
        """Registers the memory with the driver, in place of any earlier registration."""
        self.close()
        self._gpu._call("cuMemHostRegister_v2", self._host_address, self.size_bytes, _PORTABLE_AND_MAPPED)
        self.cleanup.callback(self._gpu._call, "cuMemHostUnregister", self._host_address)
        self.address = self._gpu._get("cuMemHostGetDevicePointer_v2", self._host_address, 0)
