"""A bare loop over NIXL's Python API between two processes: prepared requests, reposted. Run by `contenders.nixl`."""

import importlib
import importlib.util
import json
import multiprocessing
import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.peers.python_loop import time_transfers
from benchmarks.shapes import Figures, Shape


def _agent_with_memory(name: str, seg: str, size_bytes: int) -> tuple[Any, Any, int, int]:
    package = next(each for each in ("nixl_cu13", "nixl_cu12", "nixl") if importlib.util.find_spec(each))
    api = importlib.import_module(f"{package}._api")
    if seg == "vram":
        import torch

        device = min(int(name == "target"), torch.cuda.device_count() - 1)
        memory = torch.randint(256, (size_bytes,), dtype=torch.uint8, device=f"cuda:{device}")
        torch.cuda.synchronize(device)
        address = memory.data_ptr()
    else:
        memory, device = np.ones(size_bytes + 4096, np.uint8), 0  # numpy asks for huge pages
        address = memory.ctypes.data + -memory.ctypes.data % 4096
    agent = api.nixl_agent(name, api.nixl_agent_config(enable_prog_thread=name == "target", backends=["UCX"]))
    agent.register_memory([(address, size_bytes, device, "")], seg.upper())
    return agent, memory, address, device


def _target(pipe: Connection, seg: str, size_bytes: int) -> None:
    agent, _memory, address, device = _agent_with_memory("target", seg, size_bytes)
    pipe.send((agent.get_agent_metadata(), address, device))
    threading.Event().wait()


def _measure(agent: Any, peer: str, ends: list[tuple[int, int]], shape: Shape) -> Figures:
    def descriptors(slot: int, address: int, device: int) -> Any:
        # One block apart, or NIXL would merge them.
        first = address + slot * shape.span_bytes
        blocks = [(first + 2 * index * shape.block_bytes, shape.block_bytes, device) for index in range(shape.batch)]
        return agent.get_xfer_descs(blocks, shape.source.upper())

    requests = [
        agent.initialize_xfer("WRITE", *(descriptors(slot, *end) for end in ends), peer) for slot in range(shape.slots)
    ]
    post, check = agent.transfer, agent.check_xfer_state

    def transfer(slot: int) -> None:
        state = post(requests[slot])
        while state == "PROC":
            state = check(requests[slot])
        if state != "DONE":
            raise RuntimeError(f"NIXL reports {state}")

    figures = time_transfers(transfer, shape)
    for request in requests:
        agent.release_xfer_handle(request)
    return figures


def main() -> None:
    os.environ.update(UCX_NET_DEVICES="lo", AWS_EC2_METADATA_DISABLED="true")
    shapes = [Shape(*fields) for fields in json.loads(sys.argv[1])]
    seg, size_bytes = shapes[0].source, max(shape.slots * shape.span_bytes for shape in shapes)
    pipe, theirs = multiprocessing.Pipe()
    target = multiprocessing.get_context("spawn").Process(target=_target, args=(theirs, seg, size_bytes), daemon=True)
    target.start()
    theirs.close()
    try:
        agent, _memory, address, device = _agent_with_memory("initiator", seg, size_bytes)
        metadata, *far = pipe.recv()
        peer = agent.add_remote_agent(metadata)
        print(json.dumps([_measure(agent, peer, [(address, device), tuple(far)], each) for each in shapes]), flush=True)
    finally:
        target.kill()
    os._exit(0)


if __name__ == "__main__":
    main()
