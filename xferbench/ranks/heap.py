"""The symmetric heap: the same buffers at the same offsets on every rank, each addressable by all."""

import contextlib
import math
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver
from xferbench.memory.dram import DramRegion
from xferbench.memory.vram import VramRegion
from xferbench.ranks.group import Group
from xferbench.ranks.sharing import share_dram
from xferbench.units import round_up

_ALIGNMENT_BYTES = 1024
DISTANCE_UNIT_BYTES = 16  # offsets count in this unit, so that Triton knows peers' addresses to be aligned


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self, device: torch.device) -> Tensor:
        """Returns an uninitialised tensor of this shape and type, outside any heap."""
        return torch.empty(self.shape, dtype=self.dtype, device=device)


Layout = Mapping[str, Buffer]


def layout_bytes(layout: Layout) -> int:
    return sum(round_up(buffer.size_bytes, _ALIGNMENT_BYTES) for buffer in layout.values())


class Heap:
    """A symmetric heap. All ranks must make it and close it together, with the same layout."""

    def __init__(self, group: Group, layout: Layout) -> None:
        if group.heap_unavailable_reason:
            raise Unavailable(group.heap_unavailable_reason)
        self._group = group
        self._mappings, self._allocation = contextlib.ExitStack(), contextlib.ExitStack()
        size_bytes = max(1, layout_bytes(layout))
        if group.on_gpu:
            blocks = self._share_vram(size_bytes)
            self.path = (
                f"{driver.vendor_info().runtime} IPC, {'one GPU' if len(set(group.gpus)) == 1 else 'peer access'}"
            )
        else:
            blocks = [_tensor_owning(region) for region in share_dram(group.group_client, size_bytes)]
            self.path = "shared memory"
        own_address = blocks[group.rank].data_ptr()
        distances = [(block.data_ptr() - own_address) // DISTANCE_UNIT_BYTES for block in blocks]
        self.distances = torch.tensor(distances, device=group.device)
        """Kernels add these offsets, in DISTANCE_UNIT_BYTES, to a local heap address to reach each rank's heap."""
        self._tensors: dict[str, list[Tensor]] = {}
        offset = 0
        for name, buffer in layout.items():
            parts = (block[offset : offset + buffer.size_bytes] for block in blocks)
            self._tensors[name] = [part.view(buffer.dtype).view(buffer.shape) for part in parts]
            offset += round_up(buffer.size_bytes, _ALIGNMENT_BYTES)

    def everywhere(self, name: str) -> list[Tensor]:
        """Returns every rank's buffer of this name, indexed by rank."""
        return self._tensors[name]

    def own(self, name: str) -> Tensor:
        return self._tensors[name][self._group.rank]

    def close(self) -> None:
        """Frees the heap. On a GPU, its tensors must not be used after this."""
        self._tensors = {}
        self._group.barrier()
        self._mappings.close()
        self._group.cpu_barrier()  # freeing memory that a peer has open is undefined
        self._allocation.close()

    def _share_vram(self, size_bytes: int) -> list[Tensor]:
        group = self._group
        gpu = driver.device_with_uuid(group.gpus[group.rank])
        assert gpu is not None
        own = VramRegion.allocate(size_bytes, gpu.index)
        self._allocation.callback(own.close)
        blocks = []
        for peer, handle in enumerate(group.group_client.gather(gpu.export(own.address), bytes)):
            address = own.address
            if peer != group.rank:
                address, true_bytes = gpu.open_exported(handle, self._mappings)  # which also turns on peer access
                if true_bytes < size_bytes:
                    raise RunError(f"the heap of rank {peer} is smaller than that of rank {group.rank}")
            blocks.append(_tensor_at(address, size_bytes, group.device))
        return blocks


def _tensor_owning(region: DramRegion) -> Tensor:
    """Returns a byte tensor over the region, which is unmapped when the tensor and all its views are gone."""
    view = region.view()
    weakref.finalize(view, region.close).atexit = False
    return torch.frombuffer(view, dtype=torch.uint8)


def _tensor_at(address: int, size_bytes: int, device: torch.device) -> Tensor:
    """Returns a byte tensor over VRAM at `address`. `torch.as_tensor` would silently copy another GPU's memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
