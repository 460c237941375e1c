"""Plain PyTorch: `Tensor.copy_` of each block, in one process. Run by `contenders.plain_torch`."""

import json
import sys

import torch

from benchmarks.peers.python_loop import time_transfers
from benchmarks.shapes import Shape


def _take_turns(shape: Shape) -> None:
    def blocks(seg: str) -> list[tuple[torch.Tensor, ...]]:
        size = (shape.slots, shape.batch, shape.span_bytes // shape.batch)
        memory = torch.randint(256, size, dtype=torch.uint8, device="cuda" if seg == "vram" else "cpu")
        return [slot.unbind() for slot in memory[..., : shape.block_bytes]]

    pairs = [
        list(zip(*rows, strict=True)) for rows in zip(blocks(shape.destination), blocks(shape.source), strict=True)
    ]

    def transfer(slot: int) -> None:
        for destination, source in pairs[slot]:
            destination.copy_(source, non_blocking=True)
        if shape.source == "vram":
            torch.cuda.synchronize()

    while True:
        print(json.dumps(time_transfers(transfer, shape)), flush=True)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    torch.set_num_threads(1)  # one posting thread, like every other contender
    _take_turns(Shape(*json.loads(sys.argv[1])))
