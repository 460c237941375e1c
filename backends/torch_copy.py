"""The torch-copy backend: shares the target's tensor by torch's IPC and moves it with Tensor.copy_."""

import mmap
from collections import deque
from typing import TYPE_CHECKING

from xferbench.backends.contract import Job, Link, Setup
from xferbench.backends.support import tensors, torch_ipc
from xferbench.backends.support.handoff import Handle, cannot_open, find_peer_gpu
from xferbench.backends.support.one_sided import OneSided
from xferbench.backends.support.tensors import BlockViews
from xferbench.core.transfer import Transfer
from xferbench.errors import Unavailable
from xferbench.gpu import driver
from xferbench.memory.dram import HUGE_PAGE_BYTES, DramRegion
from xferbench.memory.region import Region
from xferbench.traits import Traits
from xferbench.units import round_up

if TYPE_CHECKING:
    from torch import Tensor
    from torch.cuda import Event, Stream


class _TensorCopy(Transfer):
    """Copies between CPU tensors, where copy_ returns once the bytes have moved."""

    def __init__(self, path: str, sources: BlockViews, destinations: BlockViews) -> None:
        super().__init__(f"Tensor.copy_, {path}{sources.note}")
        self._sources, self._destinations = self.owning(sources), self.owning(destinations)

    def post(self, slot: int) -> bool:
        for destination, source in zip(self._destinations[slot], self._sources[slot], strict=True):
            destination.copy_(source)
        return True


class _GpuTensorCopy(_TensorCopy):
    """Copies to or from a GPU. `streams` has one per GPU, and copy_ joins them, so waiting on one is enough."""

    def __init__(
        self, path: str, sources: BlockViews, destinations: BlockViews, streams: list["Stream"], depth: int
    ) -> None:
        import torch

        super().__init__(path, sources, destinations)
        self._streams = streams
        self._stream = torch.cuda.current_stream(streams[-1].device)
        self._free_events: deque[Event] = deque(torch.cuda.Event() for _ in range(depth if depth > 1 else 0))
        self._in_flight: deque[Event] = deque()

    def enter_thread(self) -> None:
        import torch

        for stream in self._streams:
            torch.cuda.set_stream(stream)
        self._stream = self._streams[-1]

    def post(self, slot: int) -> bool:
        try:
            for destination, source in zip(self._destinations[slot], self._sources[slot], strict=True):
                destination.copy_(source, non_blocking=True)
            if not self._free_events:
                self._stream.synchronize()
                return True
            self._in_flight.append(self._free_events.popleft())
            self._in_flight[-1].record(self._stream)
        except RuntimeError as error:
            raise tensors.failure("Tensor.copy_", error) from None
        return False

    def poll(self) -> bool:
        try:
            self._in_flight[0].synchronize()
        except RuntimeError as error:
            raise tensors.failure("Tensor.copy_", error) from None
        self._free_events.append(self._in_flight.popleft())
        return True


def _map_dram(descriptor: int, size_bytes: int) -> "Tensor":
    import torch

    storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, size_bytes)  # type: ignore[attr-defined]
    tensor = torch.empty(0, dtype=torch.uint8).set_(storage)
    tensor[:: mmap.PAGESIZE].sum()  # Takes the page faults now, so that they are not timed.
    return tensor


class _CopyLink(Link):
    def __init__(self, region: Region, peer: Handle, setup: Setup) -> None:
        super().__init__()
        self._warnings: list[str] = []
        self._pinned: driver.PinnedMemory | None = None
        self._tensors: list[Tensor] = []  # This side's tensor, and then the target's.
        self.cleanup.callback(self._tensors.clear)
        with self.closing_on_error(), tensors.failing_as("opening the target's tensor"):
            self._open(region, peer, setup)

    def _open(self, region: Region, peer: Handle, setup: Setup) -> None:
        import torch

        is_hidden = False
        if isinstance(region, DramRegion):
            # Map the region a second time, so that pinning does not affect its other users.
            self._tensors.append(_map_dram(region.descriptor, region.size_bytes))
        else:
            self._tensors.append(tensors.tensor_of(region))
        if setup.peer_seg == "vram":
            peer_gpu = find_peer_gpu(peer)
            is_hidden = peer_gpu is None  # torch then treats the memory as local to the GPU that opens it
            try:
                own_index = setup.device if setup.seg == "vram" else 0
                index = peer_gpu.index if peer_gpu else own_index
                self._tensors.append(torch_ipc.open_shared(peer.fields, region.size_bytes, index))
            except RuntimeError as error:
                raise cannot_open(peer, tensors.failure("torch's call", error)) from None
        else:
            shared = self.owning(DramRegion.attach(peer.descriptors[0], region.size_bytes))
            self._tensors.append(_map_dram(shared.descriptor, region.size_bytes))
            if setup.seg == "dram":
                self.peer_memory = shared
        gpus = sorted({tensor.device.index for tensor in self._tensors if tensor.is_cuda})
        self._streams = [[torch.cuda.Stream(gpu) for gpu in gpus] for _ in range(setup.lanes)]
        dram = [tensor for tensor in self._tensors if not tensor.is_cuda]
        self._staged = False
        if not gpus:
            self._path = f"shared memory, intra-op threads: {torch.get_num_threads()}"
        elif dram:
            gpu = driver.device(gpus[0])
            try:
                self._pinned = self.owning(driver.PinnedMemory(gpu, dram[0].data_ptr(), len(dram[0])))
            except driver.GpuError as error:
                self._warnings.append(f"the DRAM could not be pinned, which slows copies: {error}")
                self._staged = True
            self._path = "pageable DRAM" if self._staged else "pinned DRAM"
        elif is_hidden:
            self._path = f"peer access from GPU {gpus[0]} to a hidden one"
        elif len(gpus) == 1:
            self._path = "one GPU"
        else:
            self._staged = not torch.cuda.can_device_access_peer(*gpus)
            self._path = "staged through the host" if self._staged else "peer access"

    def reregister(self) -> None:
        if self._pinned:
            self._pinned.register()

    def prepare(self, job: Job) -> Transfer:
        near = BlockViews(self._tensors[0], job.blocks.local, job.blocks.block_bytes)
        far = BlockViews(self._tensors[1], job.blocks.remote, job.blocks.block_bytes)
        ends = (near, far) if job.op == "write" else (far, near)
        streams = self._streams[job.lane]
        transfer = _GpuTensorCopy(self._path, *ends, streams, job.depth) if streams else _TensorCopy(self._path, *ends)
        transfer.warnings += self._warnings
        transfer.traits = Traits(staged=self._staged)
        return transfer


class TorchCopy(OneSided):
    ping_pong = False  # the target would open a handle of the peer's making, whose size torch does not check

    def load(self, setup: Setup) -> dict[str, str]:
        if setup.role == "target" and setup.seg == "dram":
            return {}  # handing over a descriptor takes no torch
        return tensors.load_torch(needs_gpu="vram" in (setup.seg, setup.peer_seg))

    def allocate(self, setup: Setup, size_bytes: int) -> Region:
        if setup.role == "target" and setup.seg == "vram":
            if setup.vram_allocator != "plain":
                remedy = f"drop --vram-allocator, or use {driver.vendor_info().ipc_backend}"
                raise Unavailable("torch shares only VRAM from its own allocator", remedy)
            return torch_ipc.SharedVram(round_up(size_bytes, HUGE_PAGE_BYTES), setup.device)
        return super().allocate(setup, size_bytes)

    def export(self, region: Region, peer_pid: int) -> Handle:
        if isinstance(region, torch_ipc.SharedVram):
            return Handle(region.fields)
        return super().export(region, peer_pid)

    def attach(self, region: Region, peer: Handle, setup: Setup) -> Link:
        return _CopyLink(region, peer, setup)
