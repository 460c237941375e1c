"""Dispatch and combine for a user's own program."""

from torch import Tensor

from xferbench.errors import Unavailable, UsageError
from xferbench.kinds.alltoall.baseline import TorchExchange
from xferbench.kinds.alltoall.direct import CpuExchange, GpuExchange
from xferbench.kinds.alltoall.exchange import Exchange, Received, Shape
from xferbench.kinds.alltoall.options import AllToAll
from xferbench.ranks.campaign import kernel_absence
from xferbench.ranks.group import Group, recorded_results_hint


def method_absences(group: Group) -> dict[str, str | None]:
    """Why each method cannot run, from the least to the most direct."""
    eager = kernel_absence(group)
    no_gpu = f"graphs need GPUs, and the ranks run on CPUs; {recorded_results_hint(AllToAll.kind)}"
    return {"torch": None, "eager": eager, "graph": eager if group.on_gpu else no_gpu}


def open_exchange(group: Group, shape: Shape, method: str) -> Exchange:
    if method == "torch":
        return TorchExchange(group, shape)
    return GpuExchange(group, shape, method == "graph") if group.on_gpu else CpuExchange(group, shape)


class ExpertParallel:
    """Every rank makes one with the same arguments, and calls its methods in the same order. It has no gradients.

    `method` is `torch`, `eager` or `graph`; by default the last of these that can run.
    """

    def __init__(
        self,
        group: Group,
        *,
        max_tokens: int,
        hidden: int,
        experts: int,
        top_k: int,
        dtype: str = "bf16",
        method: str | None = None,
    ) -> None:
        asked = AllToAll(
            tokens=(max_tokens,), hidden=hidden, experts=experts, top_k=top_k, dtype=(dtype,),
            method=(method,) if method else (),
        )  # fmt: skip
        if any(other != asked.arguments() for other in group.meeting.gather(asked.arguments(), list[str])):
            raise UsageError("the ranks gave ExpertParallel different arguments")
        absences = method_absences(group)
        (self.method,) = asked.method or [name for name, absence in absences.items() if absence is None][-1:]
        if absence := absences[self.method]:
            raise Unavailable(absence)
        shape = Shape(group.size, asked.tokens[0], asked.hidden, asked.experts, asked.top_k, asked.dtype[0])
        group.check_fits(shape.exchange_bytes(), "lower max_tokens or hidden")
        first = group.rank * shape.local_experts
        self.local_experts = range(min(first, shape.experts), min(first + shape.local_experts, shape.experts))
        self._group = group
        self._exchange: Exchange | None = open_exchange(group, shape, self.method)
        self._has_dispatched = False

    @property
    def outputs(self) -> Tensor:
        """Experts that write their rows here spare `combine` a copy."""
        return self._open().outputs

    def dispatch(self, tokens: Tensor, ids: Tensor, weights: Tensor, scales: Tensor | None = None) -> Received:
        """Send each token once to every rank that holds one of its experts. An id that names no expert is skipped."""
        exchange = self._open()
        exchange.load(tokens, ids, weights, scales)
        self._group.barrier()
        exchange.dispatch()
        self._group.barrier()
        self._has_dispatched = True
        return exchange.received()

    def combine(self, outputs: Tensor | None = None) -> Tensor:
        """For each token of the last dispatch, the sum of its rows in all ranks' outputs. No weights are applied."""
        exchange = self._open()
        if not self._has_dispatched:
            raise UsageError("combine needs a dispatch before it")
        if outputs is not None:
            if outputs.shape != exchange.outputs.shape:
                raise UsageError(f"outputs must have shape {list(exchange.outputs.shape)}, not {list(outputs.shape)}")
            exchange.outputs.copy_(outputs.detach())
        self._group.barrier()
        exchange.combine()
        combined = exchange.combined[: exchange.count].clone()
        self._group.barrier()
        return combined

    def close(self) -> None:
        """Frees the buffers behind `outputs` and every `Received`."""
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.close()

    def _open(self) -> Exchange:
        if self._exchange is None:
            raise UsageError("this ExpertParallel is closed")
        return self._exchange
