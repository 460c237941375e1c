"""The cuda-ipc backend: a GPU copies to or from the target's VRAM or pinned DRAM, which the initiator maps."""

import os
from dataclasses import dataclass

from msgspec import structs

from xferbench.backends.contract import Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.support.handoff import Handle, cannot_open, find_peer_gpu
from xferbench.backends.support.one_sided import OneSided
from xferbench.core.transfer import Memory, NativeTransfer, Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver, engines, vendor_info, vmm
from xferbench.gpu.reuse import TransferCache
from xferbench.gpu.transfer_builder import FarEnd
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion


@dataclass
class _GpuView:
    """A range of memory, with the address that the GPU uses for it."""

    address: int
    size_bytes: int


class _IpcLink(Link):
    def __init__(self, region: Region, peer: Handle, peer_seg: str) -> None:
        super().__init__()
        self._pinned: list[driver.PinnedMemory] = []
        with self.closing_on_error():
            peer_gpu = find_peer_gpu(peer) if peer_seg == "vram" else None
            own_gpu = region.gpu if isinstance(region, VramRegion) else None
            self._gpu = own_gpu or peer_gpu or driver.device(0)
            self._path = "one GPU" if own_gpu and peer_seg == "vram" else "pinned DRAM"
            self._is_far = {"local": own_gpu is None, "remote": own_gpu is not None and peer_gpu is not own_gpu}
            self._local = self._pin(region) if isinstance(region, DramRegion) else region
            self._remote: Memory
            if peer_seg != "vram":
                self._remote = self._pin(self.owning(DramRegion.attach(peer.descriptors[0], region.size_bytes)))
            else:
                self._remote = self._open(peer, peer_gpu, region.size_bytes)
            self._over_fabric = "fabric" in peer.fields
            if self._over_fabric or (isinstance(region, VramRegion) and region.fabric_handle):
                self._path += ", VMM, fabric handle"
            elif "vmm_bytes" in peer.fields or (isinstance(region, VramRegion) and region.descriptor is not None):
                self._path += ", VMM"
            self.peer_memory = self._remote
            self._cache = TransferCache()
            self.cleanup.callback(self._cache.clear)
            self._kernel_unavailable_reason = engines.kernel_unavailable_reason(self._gpu)

    def _pin(self, region: DramRegion) -> driver.PinnedMemory:
        self._pinned.append(self.owning(driver.PinnedMemory(self._gpu, region.address, region.size_bytes)))
        return self._pinned[-1]

    def _open(self, peer: Handle, peer_gpu: driver.Device | None, size_bytes: int) -> _GpuView:
        if peer_gpu is not self._gpu:
            is_known = peer_gpu or "fabric" in peer.fields
            self._path = "peer access" if is_known else f"peer access from GPU {self._gpu.index} to a hidden one"
        if peer_gpu and not self._gpu.can_address(peer_gpu):
            raise Unavailable(
                f"GPU {self._gpu.index} has no peer access to GPU {peer_gpu.index}",
                f"see {driver.vendor_info().show_peers}, and the ACS and IOMMU settings; "
                "tcp and torch-copy go through the host",
            )
        try:
            if "vmm_bytes" in peer.fields:
                mapped_bytes = int(peer.fields["vmm_bytes"])
                shared = bytes.fromhex(peer.fields["fabric"]) if "fabric" in peer.fields else peer.descriptors[0]
                address = vmm.attach(self._gpu, shared, mapped_bytes, self.cleanup)
            elif peer_gpu and peer.pid == os.getpid():  # a process cannot open its own handle
                self._gpu.enable_peer_access(peer_gpu)
                address, mapped_bytes = peer.fields["address"], size_bytes
            else:
                address, mapped_bytes = self._gpu.open_exported(bytes.fromhex(peer.fields["handle"]), self.cleanup)
        except driver.GpuError as error:
            if "fabric" in peer.fields:
                raise Unavailable(f"the peer's fabric handle cannot be opened: {error}", vmm.IMEX_REMEDY) from None
            raise cannot_open(peer, error) from None
        if mapped_bytes < size_bytes:
            raise RunError("the peer's VRAM is smaller than agreed")
        return _GpuView(address, size_bytes)

    def engines(self, job: Job) -> list[str]:
        far = job.blocks.local if self._is_far["local"] else job.blocks.remote if self._is_far["remote"] else None
        return engines.candidates(self._gpu, job.blocks, far, job.max_sms, is_over_pcie=bool(self._pinned))

    def _far_end(self, op: str) -> FarEnd | None:
        source, destination = ("local", "remote") if op == "write" else ("remote", "local")
        return "source" if self._is_far[source] else "destination" if self._is_far[destination] else None

    def prepare(self, job: Job) -> Transfer:
        if job.blocks.layers and job.engine in engines.TAKE_PAGE_TABLES:
            settings = job.lane, job.engine, job.depth, job.max_sms, job.pace_gb_s
            return self._cache.prepare(job.op, job.blocks, settings, lambda: self._set_up(job))
        return self._set_up(job)

    def drop_cached(self) -> None:
        self._cache.clear()

    def _set_up(self, job: Job) -> NativeTransfer:
        ends = (job.op, job.blocks, self._local, self._remote)
        transfer = engines.prepare(
            job.engine or "copy", *ends, self._gpu, job.depth, self._far_end(job.op), job.max_sms, job.pace_gb_s
        )
        transfer.path += f", {self._path}"
        transfer.traits = structs.replace(
            transfer.traits, over_gpu_ipc=self._over_fabric, lacks_kernels=bool(self._kernel_unavailable_reason)
        )
        if self._kernel_unavailable_reason:
            transfer.warnings.append(self._kernel_unavailable_reason)
        return transfer

    def reregister(self) -> None:
        for memory in self._pinned:
            memory.register()


class CudaIpc(OneSided):
    """Copies through GPU IPC handles. On AMD's GPUs it is registered as hip-ipc."""

    engines = engines.ENGINES

    def probe(self, route: Route) -> None:
        if not (route.initiator.host.gpus or route.target.host.gpus):
            unavailable_reason = route.initiator.host.gpu_absence
            raise Unavailable(f"{self.name} needs a GPU, and there is none ({unavailable_reason})", "use shm")
        vendor = vendor_info.vendor_info_of(route.initiator.host, route.target.host)
        if self.name in vendor_info.other_backends(vendor):
            raise Unavailable(f"{self.name} is for another vendor's GPUs", f"use {vendor.ipc_backend}")
        if "vram" not in route.segs:
            raise Unavailable(f"{self.name} needs VRAM on at least one side", "use shm for DRAM")
        near, far = (end.gpu and end.gpu.nvlink_domain for end in (route.initiator, route.target))
        if route.one_machine or not near or near != far or route.traffic == "ping-pong":
            super().probe(route)
        elif route.vram_allocator not in ("fabric", "fabric-or-vmm"):
            raise Unavailable(f"{self.name} reaches another host only by fabric handles", "use --vram-allocator fabric")

    def expose(self, region: Region, setup: Setup) -> Exposure:
        # A fabric handle is plain bytes, so it goes over control. Ping-pong also needs the host's shared memory.
        if isinstance(region, VramRegion) and region.fabric_handle and setup.traffic != "ping-pong":
            return Exposure(self.export(region, peer_pid=0).fields)
        return super().expose(region, setup)

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        if "fabric" in offer:
            return self.attach(region, Handle(offer), setup)
        return super().connect(region, offer, setup)

    def export(self, region: Region, peer_pid: int) -> Handle:
        if isinstance(region, VramRegion) and (handle := region.fabric_handle):
            return Handle({"gpu": region.gpu.uuid, "vmm_bytes": region.size_bytes, "fabric": handle.hex()})
        if isinstance(region, VramRegion) and region.descriptor is not None:
            return Handle({"gpu": region.gpu.uuid, "vmm_bytes": region.size_bytes}, [region.descriptor])
        if isinstance(region, VramRegion) and peer_pid == os.getpid():
            return Handle({"gpu": region.gpu.uuid, "address": region.address})
        if isinstance(region, VramRegion):
            try:
                return Handle({"gpu": region.gpu.uuid, "handle": region.gpu.export(region.address).hex()})
            except driver.GpuError as error:
                raise Unavailable(f"VRAM cannot be shared: {error}", driver.vendor().sharing_remedy()) from None
        return super().export(region, peer_pid)

    def attach(self, region: Region, peer: Handle, setup: Setup) -> Link:
        return _IpcLink(region, peer, setup.peer_seg)
