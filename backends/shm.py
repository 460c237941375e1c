"""The shm backend: the initiator maps the target's DRAM as shared memory, and its CPU copies the bytes."""

from xferbench.backends.contract import Job, Link, Setup
from xferbench.backends.support.handoff import Handle
from xferbench.backends.support.one_sided import OneSided
from xferbench.core import cpu_copy
from xferbench.core.transfer import Transfer
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region
from xferbench.traits import Traits


class _ShmLink(Link):
    def __init__(self, region: DramRegion, remote: DramRegion) -> None:
        super().__init__()
        self._region = region
        self.peer_memory = self._remote = self.owning(remote)

    def engines(self, job: Job) -> list[str]:
        return cpu_copy.candidates(job.blocks.block_bytes)

    def prepare(self, job: Job) -> Transfer:
        transfer = cpu_copy.prepare(job.engine or "memcpy", job.op, job.blocks, self._region, self._remote)
        transfer.traits = Traits(direct=True)
        if self._region.huge_pages and self._remote.huge_pages:
            transfer.path += ", huge pages"
        return transfer


class Shm(OneSided):
    engines = cpu_copy.ENGINES
    dram_only = True

    def attach(self, region: Region, peer: Handle, setup: Setup) -> Link:
        assert isinstance(region, DramRegion)
        return _ShmLink(region, DramRegion.attach(peer.descriptors[0], region.size_bytes))
