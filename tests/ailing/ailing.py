"""Backends over shared memory that are slow or broken, for the tests of findings and of the doctor."""

import ctypes
import itertools
import os
import signal
import threading
import time

from xferbench.backends.contract import Link
from xferbench.backends.cuda_ipc import CudaIpc
from xferbench.backends.shm import Shm
from xferbench.core.transfer import Transfer
from xferbench.memory.dram import DramRegion

DELAY_S = 0.02
_connections = itertools.count()


class AilingTransfer(Transfer):
    def __init__(self, ailment, job, link):
        super().__init__(ailment)
        near, far = job.blocks.local + link.local.address, job.blocks.remote + link.remote.address
        self.sources, self.destinations = (near, far) if job.op == "write" else (far, near)
        self.size, self.is_odd = job.blocks.block_bytes, link.number % 2

    def post(self, slot):
        self.due_s = time.monotonic() + DELAY_S
        if self.path == "unsteady":
            time.sleep(3 * DELAY_S if self.is_odd else 0)
        while self.path == "toiling" and not self.poll():
            pass
        if self.path != "idle":
            for source, destination in zip(self.sources[slot].tolist(), self.destinations[slot].tolist(), strict=True):
                ctypes.memmove(destination, source, self.size)
        return self.path != "waiting"

    def poll(self):
        return time.monotonic() >= self.due_s


class AilingLink(Link):
    def __init__(self, name, local, remote):
        super().__init__()
        self.name, self.local, self.remote, self.number = name, local, remote, next(_connections)

    def prepare(self, job):
        return AilingTransfer(job.engine or self.name, job, self)


class Slow(Shm):
    """`toiling` burns its CPU in post; `waiting` lets the loop spin; `unsteady` is slow in every other repeat."""

    engines = ("toiling", "waiting", "unsteady")

    def attach(self, region, peer, setup):
        return AilingLink(self.name, region, DramRegion.attach(peer.descriptors[0], region.size_bytes))


class Idle(Slow):
    """Reports transfers done that it never made."""


class NeverLoads(Shm):
    def load(self, setup):
        threading.Event().wait()


class Crashes(CudaIpc):
    """On one memory pair alone."""

    def attach(self, region, peer, setup):
        if (setup.seg, setup.peer_seg) == ("vram", "dram"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().attach(region, peer, setup)
