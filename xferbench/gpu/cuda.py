"""Implements `Vendor` with NVIDIA's CUDA driver and NVRTC."""

import contextlib
import ctypes
import sys
from pathlib import Path
from typing import ClassVar

from xferbench.errors import Unavailable
from xferbench.gpu import vendor_info
from xferbench.gpu.vendor import GpuError, Vendor

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_DEVICE_UNAVAILABLE = 46


class Cuda(Vendor):
    info = vendor_info.NVIDIA
    not_installed = "no NVIDIA driver (libcuda.so.1)"
    timed_calls = "xb_cuda_calls"
    batch_copy_calls = ("cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2")
    attributes: ClassVar = {
        "sm_clock_khz": 13,
        "sm_count": 16,
        "memory_clock_khz": 36,
        "memory_bus_bits": 37,
        "l2_bytes": 38,
        "rdma_with_vmm": 110,
    }
    compiler_prefix, compiler_output, compiler_target = "nvrtc", "CUBIN", "--gpu-architecture"

    def load(self) -> ctypes.CDLL:
        return ctypes.CDLL("libcuda.so.1")

    def load_compiler(self) -> ctypes.CDLL:
        """Loads NVRTC, preferring the driver's own CUDA version because a driver refuses code from a newer one."""
        from cuda import pathfinder

        with contextlib.suppress(OSError):
            name = f"libnvrtc.so.{self.version()[0]}"
            in_wheels = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}"))
            return ctypes.CDLL(str(next(in_wheels, name)))
        try:
            return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
        except RuntimeError as error:
            raise OSError(str(error)) from None

    def version(self) -> tuple[int, int]:
        version = self.get("cuDriverGetVersion", kind=ctypes.c_int)
        return version // 1000, version % 1000 // 10

    def architecture(self, handle: int) -> str:
        return f"sm_{self.attribute(_CAPABILITY_MAJOR, handle)}{self.attribute(_CAPABILITY_MINOR, handle)}"

    def context(self, handle: int, uuid: str) -> int:
        try:
            return self.get("cuDevicePrimaryCtxRetain", handle)
        except GpuError as error:
            if error.status != _DEVICE_UNAVAILABLE:
                raise
            raise Unavailable(
                f"GPU {handle} takes no further process, as in compute mode EXCLUSIVE_PROCESS or PROHIBITED",
                f"use a free GPU for each side, or as root run `nvidia-smi -i {uuid} -c DEFAULT`",
            ) from None

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        self.call("cuMemcpy", destination, source, size_bytes)
