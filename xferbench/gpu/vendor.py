"""Defines the interface to a GPU vendor's software. Calls use CUDA driver names, which `symbol` maps for HIP."""

import abc
import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any, ClassVar

from xferbench.errors import RunError
from xferbench.gpu.vendor_info import VendorInfo


class GpuError(RunError):
    def __init__(self, doing: str, status: int, name: str) -> None:
        self.status = status
        super().__init__(f"{doing} failed: {name}")


class Vendor(abc.ABC):
    info: VendorInfo
    not_installed: str  # the message for a machine without this vendor's library
    timed_calls: str  # the name of the C function that fills the `xb_gpu` table for this vendor
    batch_copy_calls: tuple[str, ...]  # the names that the batch copy has in drivers that are new enough for it
    attributes: ClassVar[dict[str, int]]  # the vendor's id for each device attribute that is read
    compiler_prefix: str  # how the run-time compiler's function names start, such as "nvrtc"
    compiler_output: str  # the compiler's name for its machine code, such as the "CUBIN" of nvrtcGetCUBIN
    compiler_target: str  # the compiler option that selects the GPU architecture

    @abc.abstractmethod
    def load(self) -> ctypes.CDLL:
        """Loads the vendor's driver library, or raises OSError if it is missing."""

    @abc.abstractmethod
    def load_compiler(self) -> ctypes.CDLL:
        """Loads the vendor's run-time compiler, or raises OSError if it is missing."""

    @abc.abstractmethod
    def version(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def architecture(self, handle: int) -> str: ...

    @abc.abstractmethod
    def context(self, handle: int, uuid: str) -> int:
        """Returns the value that identifies this GPU to cuCtxSetCurrent and cuCtxEnablePeerAccess."""

    @abc.abstractmethod
    def copy(self, destination: int, source: int, size_bytes: int) -> None: ...

    def symbol(self, call: str) -> str:
        return call

    def sharing_remedy(self) -> str:
        """Returns advice for the user when GPU memory cannot be exported to or opened by another process."""
        gpus = self.info.container_gpus
        return f"containers need the same {gpus}, --ipc host and --pid host (or --pid container:TARGET)"

    def descriptor_argument(self, descriptor: int) -> Any:
        """Converts a file descriptor to the form that cuMemImportFromShareableHandle takes."""
        return descriptor

    @functools.cached_property
    def library(self) -> ctypes.CDLL:
        return self.load()

    def call(self, name: str, *arguments: Any) -> None:
        """Calls the driver, and raises GpuError on failure. Integers go as 64 bits, which suits narrower types too."""
        symbol = self.symbol(name)
        function = getattr(self.library, symbol)
        if status := function(*(c_void_p(value) if isinstance(value, int) else value for value in arguments)):
            raise self.error(symbol.removesuffix("_v2"), status)

    def get(self, name: str, *arguments: Any, kind: Any = c_void_p) -> int:
        """Calls a driver function whose first parameter is an output of type `kind`, and returns that output."""
        answer = kind()
        self.call(name, byref(answer), *arguments)
        return int(answer.value or 0)

    def attribute(self, number: int, handle: int) -> int:
        return self.get("cuDeviceGetAttribute", number, handle, kind=c_int)

    def error(self, doing: str, status: int) -> GpuError:
        name = c_char_p()
        getattr(self.library, self.symbol("cuGetErrorName"))(status, byref(name))
        return GpuError(doing, status, name.value.decode() if name.value else f"{self.info.runtime} error {status}")
