"""Implements dispatch and combine as a torch user would, with a gather, an all-to-all and index_add."""

import torch

from xferbench.kinds.alltoall.exchange import Exchange, Received, Shape, poison
from xferbench.ranks.collectives import open_receive_buffers
from xferbench.ranks.group import Group
from xferbench.ranks.heap import Buffer


class TorchExchange(Exchange):
    def __init__(self, group: Group, shape: Shape) -> None:
        super().__init__(group, shape)
        returned = Buffer((min(shape.ranks, shape.top_k) * shape.tokens, shape.hidden), torch.bfloat16)
        traffic = Buffer((shape.ranks, shape.ranks), torch.int32)
        layout = shape.receive_buffers() | {"returned": returned, "traffic": traffic}
        self._buffers = self.owning(open_receive_buffers(group, layout))
        self.outputs = shape.outputs().allocate(group.device)
        self.path = f"all-to-all by {self._buffers.path}"

    def dispatch(self) -> None:
        destinations = self.destinations()
        self._buffers.all_gather("traffic", destinations.sum(dim=1, dtype=torch.int32))
        self._traffic: list[list[int]] = self._buffers.own("traffic").tolist()
        self._sent = destinations.nonzero()[:, 1]
        rows = {"tokens": self.inputs["tokens"], "metadata": self.metadata()}
        self._buffers.all_to_all({name: data.index_select(0, self._sent) for name, data in rows.items()}, self._traffic)

    def received(self) -> Received:
        counts = self._buffers.own("traffic")[:, self.group.rank]
        starts = counts.cumsum(0, dtype=torch.int32) - counts
        return Received.of(self.shape, self._buffers.own("tokens"), self._buffers.own("metadata"), starts, counts)

    def combine(self) -> None:
        back = list(zip(*self._traffic, strict=True))
        self._buffers.all_to_all({"returned": self.outputs[: sum(back[self.group.rank])]}, back)
        sums = torch.zeros(self.count, self.shape.hidden, device=self.group.device)
        sums.index_add_(0, self._sent, self._buffers.own("returned")[: len(self._sent)].float())
        self.combined[: self.count] = sums

    def poison_dispatch(self) -> None:
        poison(self.outputs, *map(self._buffers.own, ("tokens", "metadata", "traffic")))

    def poison_combine(self) -> None:
        poison(self.combined, self._buffers.own("returned"))
