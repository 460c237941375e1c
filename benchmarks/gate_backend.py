"""`shm` as another package would add it, with a regression that can be switched on: real copying that nobody needs."""

import os
from dataclasses import replace

import numpy as np

from xferbench.backends.contract import Job, Link, Setup
from xferbench.backends.shm import Shm
from xferbench.backends.support.handoff import Handle
from xferbench.core import cpu_copy
from xferbench.core.transfer import Transfer
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import Region

_CACHE_LINE_BYTES = 64


class _InTurn(Transfer):
    def __init__(self, parts: list[Transfer]) -> None:
        super().__init__(parts[0].path)
        self._parts = parts

    def post(self, slot: int) -> bool:
        return all(part.post(slot) for part in self._parts)


class _WastefulLink(Link):
    def __init__(self, link: Link, size_bytes: int) -> None:
        super().__init__()
        self._link = link
        self.peer_memory = link.peer_memory
        self.cleanup.callback(link.close)
        self._extra_share = float(os.environ.get("GATE_EXTRA_PERCENT", 0)) / 100
        # As large as the pool, so that the extra bytes come from DRAM as the wanted ones do.
        self._scratch = DramRegion.allocate(size_bytes) if self._extra_share else None
        if self._scratch is not None:
            self.cleanup.callback(self._scratch.close)

    def engines(self, job: Job) -> list[str]:
        return cpu_copy.candidates(job.blocks.block_bytes)

    def prepare(self, job: Job) -> Transfer:
        parts = [self._link.prepare(job)]
        if self._scratch is not None:
            blocks = job.blocks
            extra_bytes = round(blocks.block_bytes * self._extra_share / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
            extra = replace(blocks, block_bytes=extra_bytes, remote=np.roll(blocks.local, blocks.slots // 2, axis=0))
            parts.append(cpu_copy.prepare(job.engine or "memcpy", "write", extra, self._scratch, self._scratch))
        return _InTurn(parts)


class WastefulShm(Shm):
    def attach(self, region: Region, peer: Handle, setup: Setup) -> Link:
        return _WastefulLink(super().attach(region, peer, setup), region.size_bytes)
