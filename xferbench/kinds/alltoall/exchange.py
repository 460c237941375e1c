"""Defines the buffers and the interface that all implementations of dispatch and combine share."""

import abc
from dataclasses import dataclass

import torch
from torch import Tensor

from xferbench.errors import UsageError
from xferbench.kinds.alltoall.options import experts_per_rank
from xferbench.ranks.group import Group
from xferbench.ranks.heap import Buffer, Layout, layout_bytes
from xferbench.resources import Resource

SCALE_BLOCK = 128
_POISON = 0xFF  # NaN in every floating-point type, and -1 as an integer


@dataclass(frozen=True)
class Shape:
    ranks: int
    tokens: int  # the largest number of tokens that one rank sends
    hidden: int
    experts: int
    top_k: int
    dtype: str

    @property
    def local_experts(self) -> int:
        return experts_per_rank(self.experts, self.ranks)

    @property
    def token_type(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.dtype == "fp8" else torch.bfloat16

    @property
    def scales(self) -> int:
        return -(-self.hidden // SCALE_BLOCK) if self.dtype == "fp8" else 0

    @property
    def metadata_words(self) -> int:
        """Returns the 32-bit words that go with a token: its ids, weights and scales, and its source rank and index."""
        return 2 * self.top_k + self.scales + 2

    def receive_buffers(self) -> dict[str, Buffer]:
        """Returns the layout of the receive buffers, which have room for every token of every rank."""
        rows = self.ranks * self.tokens
        return {
            "tokens": Buffer((rows, self.hidden), self.token_type),
            "metadata": Buffer((rows, self.metadata_words), torch.int32),
        }

    def outputs(self) -> Buffer:
        return Buffer((self.ranks * self.tokens, self.hidden), torch.bfloat16)

    def inputs(self) -> Layout:
        return {
            "tokens": Buffer((self.tokens, self.hidden), self.token_type),
            "ids": Buffer((self.tokens, self.top_k), torch.int32),
            "weights": Buffer((self.tokens, self.top_k), torch.float32),
            "scales": Buffer((self.tokens, self.scales), torch.float32),
        }

    def exchange_bytes(self) -> int:
        """Returns the memory that the most demanding method needs on one rank."""
        held_bytes = layout_bytes(self.receive_buffers()) + layout_bytes(self.inputs()) + self.outputs().size_bytes
        # The baseline also returns each row in bf16, and widens it to fp32.
        return held_bytes + (8 * min(self.ranks, self.top_k) + 6) * self.tokens * self.hidden


@dataclass(frozen=True)
class Received:
    """Holds what a rank received, as views of buffers that the next dispatch overwrites.

    Rank r's tokens are the `counts[r]` rows from `starts[r]` on; other rows hold nothing. Both stay on the device.
    """

    tokens: Tensor
    ids: Tensor
    weights: Tensor
    scales: Tensor
    origins: Tensor  # each row's source rank, and the token's index on that rank
    starts: Tensor
    counts: Tensor

    @classmethod
    def of(cls, shape: Shape, tokens: Tensor, metadata: Tensor, starts: Tensor, counts: Tensor) -> "Received":
        ids, weights, scales, origins = metadata.split([shape.top_k, shape.top_k, shape.scales, 2], dim=1)
        return cls(tokens, ids, weights.view(torch.float32), scales.view(torch.float32), origins, starts, counts)

    def segments(self) -> list[slice]:
        """Returns the slice of rows that came from each rank. It copies the counts to the host."""
        return [slice(start, start + count) for start, count in torch.stack([self.starts, self.counts], 1).tolist()]

    def filled(self) -> Tensor:
        """Returns whether each row holds a token. It does not synchronise, so a CUDA graph can capture it."""
        rows = torch.arange(len(self.tokens), device=self.tokens.device)[:, None]
        return ((rows >= self.starts) & (rows < self.starts + self.counts)).any(dim=1)


def poison(*tensors: Tensor) -> None:
    for tensor in tensors:
        tensor.view(torch.uint8).fill_(_POISON)


class Exchange(Resource, abc.ABC):
    """Implements one method. `dispatch` and `combine` only start work; except with `step`, the caller adds barriers."""

    path: str
    outputs: Tensor  # where the experts leave one row for each received row

    def __init__(self, group: Group, shape: Shape) -> None:
        super().__init__()
        self.group, self.shape = group, shape
        self.count = 0
        self.inputs = {name: buffer.allocate(group.device) for name, buffer in shape.inputs().items()}
        self.combined = torch.empty(shape.tokens, shape.hidden, dtype=torch.bfloat16, device=group.device)

    def load(self, tokens: Tensor, ids: Tensor, weights: Tensor, scales: Tensor | None) -> None:
        """Copies a batch into the input buffers, whose addresses stay fixed for CUDA graphs."""
        count = len(tokens)
        if count > self.shape.tokens:
            raise UsageError(f"rank {self.group.rank} has {count} tokens, but room was made for {self.shape.tokens}")
        if scales is None:
            scales = tokens.new_empty((count, 0), dtype=torch.float32)
        if ids.dtype == torch.int64:  # torch.topk returns int64
            ids = ids.clamp(-1, self.shape.experts).to(torch.int32)
        for (name, buffer), given in zip(self.inputs.items(), (tokens, ids, weights, scales), strict=True):
            if given.shape != buffer[:count].shape or given.dtype != buffer.dtype:
                raise UsageError(
                    f"{name} must be {buffer.dtype} of shape {[count, buffer.shape[1]]}, "
                    f"not {given.dtype} of shape {list(given.shape)}"
                )
            buffer[:count].copy_(given.detach())
        self.count = count

    def destinations(self) -> Tensor:
        """Returns a mask of ranks by tokens, which is true where a loaded token goes to that rank."""
        shape, ids = self.shape, self.inputs["ids"][: self.count]
        ranks = torch.where((ids >= 0) & (ids < shape.experts), ids // shape.local_experts, shape.ranks)
        goes = torch.zeros(shape.ranks + 1, self.count, dtype=torch.bool, device=ids.device)
        return goes.scatter_(0, ranks.T.long(), True)[:-1]

    def metadata(self) -> Tensor:
        """Returns a row of `Shape.metadata_words` words for each loaded token."""
        index = torch.arange(self.count, dtype=torch.int32, device=self.group.device)[:, None]
        words = [self.inputs[name][: self.count].view(torch.int32) for name in ("ids", "weights", "scales")]
        return torch.cat([*words, torch.full_like(index, self.group.rank), index], dim=1)

    @abc.abstractmethod
    def dispatch(self) -> None: ...

    @abc.abstractmethod
    def received(self) -> Received: ...

    @abc.abstractmethod
    def combine(self) -> None:
        """Sums each token's rows in all ranks' `outputs` into the first `count` rows of `combined`."""

    @abc.abstractmethod
    def poison_dispatch(self) -> None:
        """Overwrites all that dispatch and the experts write, so that stale data cannot pass the checks."""

    def poison_combine(self) -> None:
        poison(self.combined)

    def poison_all(self) -> None:
        self.poison_dispatch()
        self.poison_combine()

    def check(self) -> None:
        """Raises if a rank has been lost."""
        self.group.group_client.check()
