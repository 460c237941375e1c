"""Provides VRAM regions. Each is a separate allocation, because an IPC handle names a whole allocation."""

import contextlib
from typing import Any

from xferbench.core.pattern import Expectation, WrongByte
from xferbench.errors import RunError
from xferbench.gpu import driver, pattern, vmm
from xferbench.memory.region import StagedRegion
from xferbench.units import MIB, round_up

_GRANULE_BYTES = 2 * MIB  # smaller allocations share an IPC handle, and ROCm does not export odd sizes


class VramRegion(StagedRegion):
    seg = "vram"
    staging_bytes = 16 * MIB
    descriptor: int | None = None  # the file descriptor that shares VMM memory, which has no IPC handle
    fabric_handle: bytes | None = None  # what shares VMM memory instead, with other hosts too

    def __init__(self, address: int, size_bytes: int, device: int) -> None:
        """Wraps memory that someone else frees, such as a tensor's. Use `allocate` for new memory."""
        super().__init__(size_bytes, device)
        self.address = address
        self.gpu = driver.device(device)
        # Compile now, since later steps' timeouts do not allow for it. Without kernels, checks go through the host.
        self._kernels = None if address % 8 else pattern.kernels_of(self.gpu)
        self.staging_address = self.gpu.allocate_pinned(self.staging_bytes, self.cleanup)

    @classmethod
    def allocate(cls, size_bytes: int, device: int, allocator: str = "plain") -> "VramRegion":
        size_bytes, gpu, shared = round_up(size_bytes, _GRANULE_BYTES), driver.device(device), None
        with contextlib.ExitStack() as cleanup:
            if allocator != "plain":
                address, size_bytes, shared = vmm.allocate(gpu, size_bytes, allocator, cleanup)
            else:
                address = gpu.allocate(size_bytes, cleanup)
            region = cls(address, size_bytes, device)
            region.descriptor, region.fabric_handle = (None, shared) if isinstance(shared, bytes) else (shared, None)
            region.cleanup.push(cleanup.pop_all())
        return region

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Lets `torch.as_tensor` see the bytes without a copy."""
        return {"shape": (self.size_bytes,), "typestr": "|u1", "data": (self.address, False), "version": 3}

    def stage_in(self, offset: int, size_bytes: int) -> None:
        self.gpu.copy(self.staging_address, self.address + offset, size_bytes)

    def stage_out(self, offset: int, size_bytes: int) -> None:
        self.gpu.copy(self.address + offset, self.staging_address, size_bytes)

    def fill(self, offset: int, size_bytes: int, seed: int) -> None:
        if self._kernels is None:
            return super().fill(offset, size_bytes, seed)
        return self._kernels.fill(self.address, offset, size_bytes, seed)

    def check(self, offset: int, size_bytes: int, expectation: Expectation) -> WrongByte | None:
        if self._kernels is None:
            return super().check(offset, size_bytes, expectation)
        if (wrong_offset := self._kernels.first_wrong_offset(self.address, offset, size_bytes, expectation)) is None:
            return None
        if (wrong := super().check(wrong_offset, 1, expectation)) is None:
            raise RunError(f"the GPU found a wrong byte at offset {wrong_offset}, which was right when read again")
        return wrong

    def poison(self, offset: int, size_bytes: int, byte: int) -> None:
        self.gpu.set_bytes(self.address + offset, byte, size_bytes)
