"""Both ends of a library backend inside the test process, which spares importing torch for each test."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from xferbench import backends
from xferbench.backends.contract import Job, Setup
from xferbench.backends.options import BackendOptions
from xferbench.core.loop import Burst, Loop
from xferbench.core.transfer import Blocks

REGION_BYTES = 2 << 20
BRIEF = "--no-ceiling --measure-time 20ms --cache hot"


def setup_for(role, address="127.0.0.1", lanes=1, key=b"k" * 32, **options):
    return Setup(role, "dram", 0, "dram", lanes, "stream", address, address, key, 5.0, BackendOptions(**options))


def blocks_of(block_bytes, slots=1, batch=1):
    """The target's blocks lie in the opposite order, so that a backend that mixes up the two sides fails."""
    offsets = np.arange(slots * batch, dtype=np.uint64) * np.uint64(block_bytes)
    return Blocks(block_bytes, offsets.reshape(slots, batch), offsets[::-1].reshape(slots, batch).copy())


class Pair(contextlib.ExitStack):
    def __init__(self, name, **settings):
        super().__init__()
        backend = backends.get(name)
        near, far = setup_for("initiator", **settings), setup_for("target", **settings)
        with contextlib.ExitStack() as undo:
            backend.load(near)
            self.regions = [
                undo.enter_context(contextlib.closing(backend.allocate(each, REGION_BYTES))) for each in (near, far)
            ]
            self.exposure = undo.enter_context(contextlib.closing(backend.expose(self.regions[1], far)))
            offer = json.loads(json.dumps(self.exposure.offer))
            self.link = undo.enter_context(contextlib.closing(backend.connect(self.regions[0], offer, near)))
            self.push(undo.pop_all())

    def move(self, op, blocks, count=1, depth=1):
        """Runs `count` transfers, checks the slots that they cover, and gives the initiator's closed transfer."""
        near, far = (np.frombuffer(region.view(), np.uint8) for region in self.regions)
        source, destination = (near, far) if op == "write" else (far, near)
        source[:], destination[:] = np.random.default_rng(1).integers(1, 256, REGION_BYTES, np.uint8), 0
        job = Job(op, blocks, depth)
        answer = self.exposure.answer(replace(job, blocks=replace(blocks, local=blocks.remote, remote=blocks.local)))
        transfer = self.link.prepare(job)
        sides = [each for each in (transfer, answer) if each is not None]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda side: Loop().run([Burst(side, blocks.slots, 0, count, depth)]), sides))
        for side in sides:
            side.close()
        inside = np.arange(blocks.block_bytes, dtype=np.uint64)
        local, remote = (offsets[:count].reshape(-1, 1) + inside for offsets in (blocks.local, blocks.remote))
        assert (near[local] == far[remote]).all()
        assert np.count_nonzero(destination) == local.size
        return transfer


def listening_addresses():
    """Of this process's TCP sockets, in the kernel's hexadecimal."""
    own = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            own.add(os.readlink(f"/proc/self/fd/{name}"))
    found = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/self/net/{table}") as rows:
            found |= {row[1] for row in map(str.split, rows) if row[3] == "0A" and f"socket:[{row[9]}]" in own}
    return found
