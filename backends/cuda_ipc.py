"""The target's VRAM, opened through a CUDA IPC handle, or its DRAM, shared and pinned; moved by a GPU."""

from dataclasses import dataclass

from xferbench.backends.contract import Job, Link, Route, Setup
from xferbench.backends.support.handoff import CONTAINER_REMEDY, Handle, find_peer_gpu
from xferbench.backends.support.one_sided import OneSided
from xferbench.core.transfer import Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver, engines
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion
from xferbench.traits import Traits


@dataclass
class _GpuView:
    """Memory at the address by which the GPU knows it."""

    address: int
    size_bytes: int


class _IpcLink(Link):
    def __init__(self, region: Region, peer: Handle, peer_seg: str) -> None:
        super().__init__()
        self._pinned: list[DramRegion] = []
        try:
            peer_gpu = find_peer_gpu(peer) if peer_seg == "vram" else None
            own_gpu = region.gpu if isinstance(region, VramRegion) else None
            self._gpu = own_gpu or peer_gpu or driver.device(0)
            self._route = "pinned DRAM" if None in (own_gpu, peer_gpu) else "one GPU"
            self._local = self._pin(region) if isinstance(region, DramRegion) else region
            if peer_gpu is None:
                shared = DramRegion.attach(peer.descriptors[0], region.size_bytes)
                self.cleanup.callback(shared.close)
                self._remote = self._pin(shared)
            else:
                self._remote = self._open(peer, peer_gpu, region.size_bytes)
            self.peer_memory = self._remote
            self._kernel_absence = engines.kernel_absence(self._gpu)
        except BaseException:
            self.close()
            raise

    def _pin(self, region: DramRegion) -> _GpuView:
        view = _GpuView(self._gpu.pin(region.address, region.size_bytes), region.size_bytes)
        self.cleanup.callback(self._gpu.unpin, region.address)
        self._pinned.append(region)
        return view

    def _open(self, peer: Handle, peer_gpu: driver.Device, size_bytes: int) -> _GpuView:
        if peer_gpu is not self._gpu:
            self._route = "peer access"
        if not self._gpu.can_address(peer_gpu):
            raise Unavailable(
                f"GPU {self._gpu.index} has no peer access to GPU {peer_gpu.index}",
                "see `nvidia-smi topo -p2p r`, and the ACS and IOMMU settings; tcp and torch-copy go through the host",
            )
        try:
            address, true_bytes = self._gpu.open_exported(bytes.fromhex(peer.fields["handle"]))
        except driver.GpuError as error:
            raise Unavailable(f"the peer's VRAM cannot be opened: {error}", CONTAINER_REMEDY) from None
        self.cleanup.callback(self._gpu.close_exported, address)
        if true_bytes < size_bytes:
            raise RunError("the peer's VRAM is smaller than agreed")
        return _GpuView(address, size_bytes)

    def engines(self, job: Job) -> list[str]:
        return engines.candidates(self._gpu, job.blocks)

    def prepare(self, job: Job) -> Transfer:
        transfer = engines.prepare(
            job.engine or "copy", job.op, job.blocks, self._local, self._remote, self._gpu, job.depth
        )
        transfer.path += f", {self._route}"
        transfer.traits = Traits(
            direct=True,
            fills_link="gpu",
            one_launch=job.engine in ("kernel", "kernel-graph"),
            lacks_kernels=bool(self._kernel_absence),
        )
        if self._kernel_absence:
            transfer.warnings.append(self._kernel_absence)
        return transfer

    def reregister(self) -> None:
        for region in self._pinned:
            self._gpu.unpin(region.address)
            self._gpu.pin(region.address, region.size_bytes)


class CudaIpc(OneSided):
    engines = engines.ENGINES

    def probe(self, route: Route) -> None:
        if not (route.initiator.host.gpus or route.target.host.gpus):
            raise Unavailable(
                f"cuda-ipc needs a GPU, and there is none ({route.initiator.host.gpu_absence})", "use shm"
            )
        if "vram" not in route.segs:
            raise Unavailable("cuda-ipc needs VRAM on at least one side", "use shm for DRAM")
        super().probe(route)

    def export(self, region: Region, peer_pid: int) -> Handle:
        if isinstance(region, VramRegion):
            return Handle({"gpu": region.gpu.uuid, "handle": region.gpu.export(region.address).hex()})
        assert isinstance(region, DramRegion)
        return Handle(descriptors=[region.descriptor])

    def attach(self, region: Region, peer: Handle, setup: Setup) -> Link:
        return _IpcLink(region, peer, setup.peer_seg)
