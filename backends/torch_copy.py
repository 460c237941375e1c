"""The target's tensor, shared by torch's own IPC and moved with Tensor.copy_: what plain PyTorch code gets."""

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
    """Between CPU tensors, where copy_ returns once the bytes have moved."""

    def __init__(self, route: str, sources: BlockViews, destinations: BlockViews) -> None:
        super().__init__(f"Tensor.copy_, {route}{sources.note}")
        self._sources, self._destinations = sources, destinations
        self.cleanup.callback(sources.close)
        self.cleanup.callback(destinations.close)

    def post(self, slot: int) -> bool:
        for destination, source in zip(self._destinations[slot], self._sources[slot], strict=True):
            destination.copy_(source)
        return True


class _GpuTensorCopy(_TensorCopy):
    """`streams` has one for each GPU involved. copy_ makes each wait for the other, so either shows the end."""

    def __init__(
        self, route: str, sources: BlockViews, destinations: BlockViews, streams: list["Stream"], depth: int
    ) -> None:
        import torch

        super().__init__(route, sources, destinations)
        self._streams = streams
        self._stream = torch.cuda.current_stream(streams[-1].device)
        self._idle: deque[Event] = deque(torch.cuda.Event() for _ in range(depth if depth > 1 else 0))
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
            if not self._idle:
                self._stream.synchronize()
                return True
            self._in_flight.append(self._idle.popleft())
            self._in_flight[-1].record(self._stream)
        except RuntimeError as error:
            raise tensors.failure("Tensor.copy_", error) from None
        return False

    def poll(self) -> bool:
        try:
            self._in_flight[0].synchronize()
        except RuntimeError as error:
            raise tensors.failure("Tensor.copy_", error) from None
        self._idle.append(self._in_flight.popleft())
        return True


def _map_dram(descriptor: int, size_bytes: int) -> "Tensor":
    import torch

    storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, size_bytes)  # type: ignore[attr-defined]
    tensor = torch.empty(0, dtype=torch.uint8).set_(storage)
    tensor[:: mmap.PAGESIZE].sum()  # page faults now, rather than on the clock
    return tensor


class _CopyLink(Link):
    def __init__(self, region: Region, peer: Handle, setup: Setup) -> None:
        super().__init__()
        self._warnings: list[str] = []
        self._pinned: list[tuple[driver.Device, int, int]] = []
        self._tensors: list[Tensor] = []  # this side's, then the target's
        self.cleanup.callback(self._tensors.clear)
        try:
            with tensors.failing_as("opening the target's tensor"):
                self._open(region, peer, setup)
        except BaseException:
            self.close()
            raise

    def _open(self, region: Region, peer: Handle, setup: Setup) -> None:
        import torch

        is_hidden = False
        if isinstance(region, DramRegion):
            # A mapping of its own, so that pinning it leaves the region as others expect it.
            self._tensors.append(_map_dram(region.descriptor, region.size_bytes))
        else:
            self._tensors.append(tensors.tensor_of(region))
        if setup.peer_seg == "vram":
            peer_gpu = find_peer_gpu(peer)
            is_hidden = peer_gpu is None  # torch then takes the memory for that of the GPU that opens it
            try:
                index = peer_gpu.index if peer_gpu else setup.device * (setup.seg == "vram")
                self._tensors.append(torch_ipc.open_shared(peer.fields, region.size_bytes, index))
            except RuntimeError as error:
                raise cannot_open(peer, tensors.failure("torch's call", error)) from None
        else:
            shared = DramRegion.attach(peer.descriptors[0], region.size_bytes)
            self.cleanup.callback(shared.close)
            self._tensors.append(_map_dram(shared.descriptor, region.size_bytes))
            if setup.seg == "dram":
                self.peer_memory = shared
        gpus = sorted({tensor.device.index for tensor in self._tensors if tensor.is_cuda})
        self._streams = [[torch.cuda.Stream(gpu) for gpu in gpus] for _ in range(setup.lanes)]
        dram = [tensor for tensor in self._tensors if not tensor.is_cuda]
        self._staged = False
        if not gpus:
            self._route = f"shared memory, intra-op threads: {torch.get_num_threads()}"
        elif dram:
            self._staged = not self._pin(dram[0], driver.device(gpus[0]))
            self._route = "pageable DRAM" if self._staged else "pinned DRAM"
        elif is_hidden:
            self._route = f"peer access from GPU {gpus[0]} to a hidden one"
        elif len(gpus) == 1:
            self._route = "one GPU"
        else:
            self._staged = not torch.cuda.can_device_access_peer(*gpus)
            self._route = "staged through the host" if self._staged else "peer access"

    def _pin(self, tensor: "Tensor", gpu: driver.Device) -> bool:
        try:
            gpu.pin(tensor.data_ptr(), len(tensor))
        except driver.GpuError as error:
            self._warnings.append(f"the DRAM could not be pinned, which slows copies: {error}")
            return False
        self.cleanup.callback(gpu.unpin, tensor.data_ptr())
        self._pinned.append((gpu, tensor.data_ptr(), len(tensor)))
        return True

    def reregister(self) -> None:
        for gpu, address, size_bytes in self._pinned:
            gpu.unpin(address)
            gpu.pin(address, size_bytes)

    def prepare(self, job: Job) -> Transfer:
        near = BlockViews(self._tensors[0], job.blocks.local, job.blocks.block_bytes)
        far = BlockViews(self._tensors[1], job.blocks.remote, job.blocks.block_bytes)
        ends = (near, far) if job.op == "write" else (far, near)
        streams = self._streams[job.lane]
        transfer = (
            _GpuTensorCopy(self._route, *ends, streams, job.depth) if streams else _TensorCopy(self._route, *ends)
        )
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
            if setup.vram_allocator == "vmm":
                remedy = f"drop --vram-allocator vmm, or use {driver.words().ipc_backend}"
                raise Unavailable("torch shares only VRAM from its own allocator", remedy)
            return torch_ipc.SharedVram(round_up(size_bytes, HUGE_PAGE_BYTES), setup.device)
        return super().allocate(setup, size_bytes)

    def export(self, region: Region, peer_pid: int) -> Handle:
        if isinstance(region, torch_ipc.SharedVram):
            return Handle(region.fields)
        assert isinstance(region, DramRegion)
        return Handle(descriptors=[region.descriptor])

    def attach(self, region: Region, peer: Handle, setup: Setup) -> Link:
        return _CopyLink(region, peer, setup)
