"""Dispatch that writes straight into peers' heaps, and combine that reads straight from them.

Each sender has a segment of its own in every receiver's buffers, so no rank needs another's counts.
"""

import torch
from torch import Tensor

from xferbench.kinds.alltoall.exchange import Exchange, Received, Shape, poison
from xferbench.ranks.group import Group
from xferbench.ranks.heap import Buffer, Heap, Layout
from xferbench.ranks.timing import Step, as_graph, first_run

_CACHED_BYTES = 1 << 19


class _HeapExchange(Exchange):
    def __init__(self, group: Group, shape: Shape, extra_buffers: Layout | None = None) -> None:
        super().__init__(group, shape)
        counts = Buffer((shape.ranks,), torch.int32)
        layout = {**shape.receive_buffers(), "outputs": shape.outputs(), "counts": counts, **(extra_buffers or {})}
        self.heap = self.owning(Heap(group, layout))
        self.outputs = self.heap.own("outputs")
        self._starts = torch.arange(shape.ranks, dtype=torch.int32, device=group.device) * shape.tokens

    def received(self) -> Received:
        own = self.heap.own
        return Received.of(self.shape, own("tokens"), own("metadata"), self._starts, own("counts"))

    def poison_dispatch(self) -> None:
        poison(*map(self.heap.own, ("tokens", "metadata", "outputs", "counts")))


class CpuExchange(_HeapExchange):
    def __init__(self, group: Group, shape: Shape) -> None:
        super().__init__(group, shape)
        self.path = f"torch ops, {self.heap.path}"
        self._start = group.rank * shape.tokens

    def dispatch(self) -> None:
        self._goes = self.destinations()
        rows = {"tokens": self.inputs["tokens"], "metadata": self.metadata()}
        for peer in self.group.peers():
            sent = self._goes[peer].nonzero()[:, 0]
            for name, source in rows.items():
                segment = self.heap.everywhere(name)[peer].narrow(0, self._start, len(sent))
                torch.index_select(source, 0, sent, out=segment)
            self.heap.everywhere("counts")[peer][self.group.rank] = len(sent)

    def combine(self) -> None:
        """Sums the peers' outputs a few tokens at a time, so that the sums stay in the CPU's cache."""
        step = max(1, _CACHED_BYTES // (4 * self.shape.hidden))
        starts = [self._start] * self.shape.ranks
        for first in range(0, self.count, step):
            goes = self._goes[:, first : first + step]
            sums = torch.zeros(goes.shape[1], self.shape.hidden)
            for peer, outputs in enumerate(self.heap.everywhere("outputs")):
                sent = goes[peer].nonzero()[:, 0]
                sums.index_add_(0, sent, outputs.narrow(0, starts[peer], len(sent)).float())
                starts[peer] += len(sent)
            self.combined[first : first + len(sums)] = sums


class GpuExchange(_HeapExchange):
    """Runs Triton kernels. The counts and slots live on the GPU, so that one CUDA graph serves every batch."""

    def __init__(self, group: Group, shape: Shape, graphs: bool, extra_buffers: Layout | None = None) -> None:
        from xferbench.kinds.alltoall.kernels import Kernels

        super().__init__(group, shape, extra_buffers)
        self.path = f"Triton kernels{' in graphs' if graphs else ''}, {self.heap.path}"
        self._kernels = kernels = Kernels(shape, group.rank, self.inputs, self.heap, self.combined)
        steps: list[Step] = [kernels.dispatch, kernels.combine]
        for step in steps:
            first_run(group, step)
        self._dispatch, self._combine = [as_graph(step) if graphs else step for step in steps]

    def load(self, tokens: Tensor, ids: Tensor, weights: Tensor, scales: Tensor | None) -> None:
        super().load(tokens, ids, weights, scales)
        self._kernels.count.fill_(self.count)

    def dispatch(self) -> None:
        self._dispatch()

    def combine(self) -> None:
        self._combine()

    def poison_dispatch(self) -> None:
        super().poison_dispatch()
        poison(self._kernels.slots)


class StepExchange(GpuExchange):
    """Synchronises the ranks with barriers on the GPUs, after dispatch and before combine, so that no host waits.

    That suffices as long as the two alternate: past the second barrier every expert has read its tokens, and past the
    next first one every combine has read its outputs.
    """

    def __init__(self, group: Group, shape: Shape) -> None:
        from xferbench.ranks.device_barrier import DeviceBarrier

        super().__init__(group, shape, graphs=False, extra_buffers=DeviceBarrier.layout(shape.ranks))
        self.path = f"Triton kernels and barriers in one graph, {self.heap.path}"
        first_run(group, self._build)

    def _build(self) -> None:
        from xferbench.ranks.device_barrier import DeviceBarrier

        self.barrier = DeviceBarrier(self.group.group_client, self.heap)
        self._kernels.combine(self.barrier.error)

    def dispatch(self) -> None:
        self._kernels.dispatch()
        self.barrier.wait()

    def combine(self) -> None:
        self.barrier.wait()
        self._kernels.combine(self.barrier.error)

    def check(self) -> None:
        self.barrier.check()

    def capture(self, experts: Step) -> Step:
        """Captures dispatch, `experts` and combine in one CUDA graph, and returns the function that replays it."""
        first_run(self.group, experts)
        return as_graph(lambda: [step() for step in (self.dispatch, experts, self.combine)])
