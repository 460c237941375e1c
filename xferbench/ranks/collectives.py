"""All-gather and all-to-all for the torch baselines: on NCCL, on gloo, or as plain copies into peers' heaps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.ranks.group import Group
from xferbench.ranks.heap import Heap, Layout
from xferbench.resources import Resource

Traffic = Sequence[Sequence[int]]
"""`traffic[sender][receiver]` is how many rows that sender sends to that receiver."""


def open_receive_buffers(group: Group, layout: Layout) -> "_HeapReceiveBuffers | _DistributedReceiveBuffers":
    """Returns named buffers that collectives deliver into. Put a barrier between two deliveries to the same one."""
    if group.collectives == "heap":
        return _HeapReceiveBuffers(group, layout)
    return _DistributedReceiveBuffers(group, layout)


class _HeapReceiveBuffers(Resource):
    def __init__(self, group: Group, layout: Layout) -> None:
        super().__init__()
        self._group = group
        self._heap = self.owning(Heap(group, layout))
        self.path = f"copies, {self._heap.path}"  # how the bytes move, in a few words

    def own(self, name: str) -> Tensor:
        return self._heap.own(name)

    def all_gather(self, name: str, part: Tensor) -> None:
        """Writes each rank's `part` into every rank's buffer `name`, at the sender's index."""
        for peer in self._group.peers():
            self._heap.everywhere(name)[peer][self._group.rank].copy_(part)
        self._group.barrier()

    def all_to_all(self, rows: Mapping[str, Tensor], traffic: Traffic) -> None:
        """Sends each tensor's rows, given sorted by receiver, into the buffer of its name, packed by sender."""
        rank = self._group.rank
        starts = [sum(sent[peer] for sent in traffic[:rank]) for peer in range(self._group.size)]
        for name, tensor in rows.items():
            parts, destinations = tensor.split(list(traffic[rank])), self._heap.everywhere(name)
            for peer in self._group.peers():
                destinations[peer].narrow(0, starts[peer], traffic[rank][peer]).copy_(parts[peer])
        self._group.barrier()


class _DistributedReceiveBuffers:
    def __init__(self, group: Group, layout: Layout) -> None:
        self._group = group
        self._backend = group.process_groups.get(group.collectives)
        self._is_staged = group.on_gpu and group.collectives == "gloo"
        self._tensors = {name: buffer.allocate(group.device) for name, buffer in layout.items()}
        on_gloo = "gloo, staged through DRAM" if group.on_gpu else "gloo"
        self.path = vendor_info_of(group.host).collectives if group.collectives == "nccl" else on_gloo

    def own(self, name: str) -> Tensor:
        return self._tensors[name]

    def all_gather(self, name: str, part: Tensor) -> None:
        self._run(self._backend._allgather_base, self._tensors[name].view(-1), part.view(-1))

    def all_to_all(self, rows: Mapping[str, Tensor], traffic: Traffic) -> None:
        sent, arriving = list(traffic[self._group.rank]), [counts[self._group.rank] for counts in traffic]
        for name, tensor in rows.items():
            self._run(self._backend.alltoall_base, self._tensors[name][: sum(arriving)], tensor, arriving, sent)

    def _run(self, collective: Callable[..., Any], destination: Tensor, source: Tensor, *splits: list[int]) -> None:
        self._group.group_client.steps += 1
        # Neither library takes every type.
        destination, source = destination.view(torch.uint8), source.view(torch.uint8)
        if self._is_staged:
            staged = torch.empty(destination.shape, dtype=torch.uint8, pin_memory=True)
            collective(staged, source.cpu(), *splits).wait()
            destination.copy_(staged)
        else:
            collective(destination, source, *splits).wait()

    def close(self) -> None:
        self._tensors = {}
