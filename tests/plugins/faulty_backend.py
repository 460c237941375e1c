"""A backend over shared memory that goes wrong in the way its engine names, for blocks of 8 KiB and more."""

import ctypes
import os
import threading
import time

from xferbench.backends.contract import Link
from xferbench.backends.shm import Shm
from xferbench.core.transfer import Transfer
from xferbench.memory.dram import DramRegion

FAULTY_FROM_BYTES = 8192
WARM_UP_TRANSFERS = 5
DELAY_S = 0.05


class FaultyTransfer(Transfer):
    def __init__(self, job, local, remote):
        super().__init__(job.engine)
        self.size = job.blocks.block_bytes
        self.fault = job.engine if self.size >= FAULTY_FROM_BYTES else "healthy"
        near, far = job.blocks.local + local.address, job.blocks.remote + remote.address
        self.sources, self.destinations = (near, far) if job.op == "write" else (far, near)
        self.posts = 0
        self.seen = set()
        self.due_s = None

    def copy(self, slot):
        sources, destinations = self.sources[slot].tolist(), self.destinations[slot].tolist()
        if self.fault == "swap":
            sources[1], sources[2] = sources[2], sources[1]
        if self.fault == "drop":
            del sources[2], destinations[2]
        for source, destination in zip(sources, destinations, strict=True):
            ctypes.memmove(destination, source, self.size + (self.fault == "overrun") * 8)
        if self.fault == "flip":
            ctypes.c_ubyte.from_address(destinations[2] + 1234).value ^= 1

    def post(self, slot):
        self.posts += 1
        if self.fault == "block":
            threading.Event().wait()
        if self.fault == "raise":
            raise OSError("the wire fell out")
        if self.fault == "late":
            self.due_s, self.slot = time.monotonic() + DELAY_S, slot
            return False
        if self.fault == "step":
            time.sleep(0.001 if self.posts < 150 else 0.005)
        if self.fault == "stall" and self.posts % 100 == 0:
            time.sleep(2 * DELAY_S)
        if self.fault == "stall":
            time.sleep(0.001)
        is_lazy = self.fault == "lazy" and self.posts > WARM_UP_TRANSFERS
        if not is_lazy and not (self.fault == "once" and slot in self.seen):
            self.copy(slot)
        self.seen.add(slot)
        return True

    def poll(self):
        if time.monotonic() < self.due_s:
            return False
        self.copy(self.slot)
        return True


class FaultyLink(Link):
    def __init__(self, local, remote):
        super().__init__()
        self.local, self.remote = local, remote

    def prepare(self, job):
        return FaultyTransfer(job, self.local, self.remote)


class Faulty(Shm):
    engines = ("flip", "swap", "drop", "overrun", "lazy", "once", "block", "raise", "late", "step", "stall", "healthy")

    def load(self, setup):
        if hold_s := os.environ.get("FAULTY_HOLDS_THE_GIL_S"):
            ctypes.PyDLL(None).sleep(int(hold_s))
        return {}

    def attach(self, region, peer, setup):
        return FaultyLink(region, DramRegion.attach(peer.descriptors[0], region.size_bytes))
