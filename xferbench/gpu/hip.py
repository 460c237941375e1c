"""Implements `Vendor` with AMD's HIP runtime and hiprtc, for ROCm 6 and later."""

import contextlib
import ctypes
import importlib.util
import os
from ctypes import byref, c_char, c_int
from pathlib import Path
from typing import Any, ClassVar

from xferbench.gpu import vendor_info
from xferbench.gpu.vendor import GpuError, Vendor

# Maps each CUDA driver call to the HIP call with the same arguments. HIP takes a GPU's index in place of a context.
SYMBOLS = {
    "cuInit": "hipInit",
    "cuGetErrorName": "hipDrvGetErrorName",
    "cuDeviceGetCount": "hipGetDeviceCount",
    "cuDeviceGet": "hipDeviceGet",
    "cuDeviceGetUuid_v2": "hipDeviceGetUuid",
    "cuDeviceGetName": "hipDeviceGetName",
    "cuDeviceGetPCIBusId": "hipDeviceGetPCIBusId",
    "cuDeviceTotalMem_v2": "hipDeviceTotalMem",
    "cuDeviceGetAttribute": "hipDeviceGetAttribute",
    "cuDeviceCanAccessPeer": "hipDeviceCanAccessPeer",
    "cuCtxSetCurrent": "hipSetDevice",
    "cuCtxEnablePeerAccess": "hipDeviceEnablePeerAccess",
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuMemGetInfo_v2": "hipMemGetInfo",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemFree_v2": "hipFree",
    "cuMemGetAddressRange_v2": "hipMemGetAddressRange",
    "cuMemHostAlloc": "hipHostMalloc",
    "cuMemFreeHost": "hipHostFree",
    "cuMemHostRegister_v2": "hipHostRegister",
    "cuMemHostGetDevicePointer_v2": "hipHostGetDevicePointer",
    "cuMemHostUnregister": "hipHostUnregister",
    "cuMemsetD8_v2": "hipMemsetD8",
    "cuIpcGetMemHandle": "hipIpcGetMemHandle",
    "cuIpcOpenMemHandle_v2": "hipIpcOpenMemHandle",
    "cuIpcCloseMemHandle": "hipIpcCloseMemHandle",
    "cuMemGetAllocationGranularity": "hipMemGetAllocationGranularity",
    "cuMemCreate": "hipMemCreate",
    "cuMemRelease": "hipMemRelease",
    "cuMemAddressReserve": "hipMemAddressReserve",
    "cuMemAddressFree": "hipMemAddressFree",
    "cuMemMap": "hipMemMap",
    "cuMemUnmap": "hipMemUnmap",
    "cuMemSetAccess": "hipMemSetAccess",
    "cuMemExportToShareableHandle": "hipMemExportToShareableHandle",
    "cuMemImportFromShareableHandle": "hipMemImportFromShareableHandle",
    "cuStreamCreateWithPriority": "hipStreamCreateWithPriority",
    "cuStreamSynchronize": "hipStreamSynchronize",
    "cuStreamDestroy_v2": "hipStreamDestroy",
    "cuStreamBeginCapture_v2": "hipStreamBeginCapture",
    "cuStreamEndCapture": "hipStreamEndCapture",
    "cuEventCreate": "hipEventCreateWithFlags",
    "cuEventDestroy_v2": "hipEventDestroy",
    "cuGraphCreate": "hipGraphCreate",
    "cuGraphInstantiateWithFlags": "hipGraphInstantiateWithFlags",
    "cuGraphUpload": "hipGraphUpload",
    "cuGraphExecDestroy": "hipGraphExecDestroy",
    "cuGraphDestroy": "hipGraphDestroy",
    "cuModuleLoadData": "hipModuleLoadData",
    "cuModuleGetFunction": "hipModuleGetFunction",
    "cuLaunchKernel": "hipModuleLaunchKernel",
}
BATCH_COPY = "hipMemcpyBatchAsync"  # came with HIP 7.1
COPY_BY_ADDRESS = 4


class Properties(ctypes.Structure):
    """Mirrors hipDeviceProp_t just enough to read the architecture's name, which no other call reports."""

    _fields_ = (("before", c_char * 1160), ("gcnArchName", c_char * 256), ("after", c_char * 56))


class Hip(Vendor):
    info = vendor_info.AMD
    not_installed = "no ROCm (libamdhip64.so)"
    timed_calls = "xb_hip_calls"
    batch_copy_calls = (BATCH_COPY,)
    attributes: ClassVar = {
        "sm_clock_khz": 5,
        "l2_bytes": 19,
        "memory_bus_bits": 59,
        "memory_clock_khz": 60,
        "sm_count": 63,
    }
    compiler_prefix, compiler_output, compiler_target = "hiprtc", "Code", "--offload-arch"

    def load(self) -> ctypes.CDLL:
        return _load("libamdhip64.so")

    def load_compiler(self) -> ctypes.CDLL:
        return _load("libhiprtc.so")

    def symbol(self, call: str) -> str:
        return call if call.startswith("hip") else SYMBOLS[call]

    def version(self) -> tuple[int, int]:
        version = self.get("hipRuntimeGetVersion", kind=c_int)
        return version // 10_000_000, version // 100_000 % 100

    def architecture(self, handle: int) -> str:
        properties = Properties()
        self.call("hipGetDevicePropertiesR0600", byref(properties), handle)
        return str(properties.gcnArchName.decode())

    def context(self, handle: int, uuid: str) -> int:
        return handle

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        self.call("hipMemcpy", destination, source, size_bytes, COPY_BY_ADDRESS)

    def sharing_remedy(self) -> str:
        other = "1" if os.environ.get("HSA_ENABLE_IPC_MODE_LEGACY") == "0" else "0"
        return f"try HSA_ENABLE_IPC_MODE_LEGACY={other} on both sides; {super().sharing_remedy()}"

    def descriptor_argument(self, descriptor: int) -> Any:
        return descriptor if self.version() >= (7, 1) else byref(c_int(descriptor))

    def error(self, doing: str, status: int) -> GpuError:
        self.library.hipGetLastError()  # clears it: torch shares this runtime, and would take the error for its own
        return super().error(doing, status)


def _load(name: str) -> ctypes.CDLL:
    """Loads a ROCm library, preferring torch's copy because two HIP runtimes in one process do not share memory."""
    packages = filter(None, map(importlib.util.find_spec, ("torch", "_rocm_sdk_core")))
    folders = [Path(folder, "lib") for package in packages for folder in package.submodule_search_locations or ()]
    bundled = [path for folder in folders for path in sorted(folder.glob(f"{name}*"))]
    installed = sorted(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib").glob(f"{name}*"))
    for path in (*bundled, f"{name}.7", f"{name}.6", *installed):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
    raise OSError(f"{name} is not installed")
