"""A collective's input and output on one rank, and the check of that output, which needs no communication."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xferbench.kinds.collective.operations import DATATYPES, REDUCTIONS
from xferbench.results.model import CollectivePoint

_PERIOD = 8191  # a rank's values repeat after this many; it is prime, so that a misplaced chunk shows


class CollectiveBuffers:
    """Holds `slots` equal inputs and as many outputs, as rows of bytes. Successive calls take successive slots."""

    def __init__(self, point: CollectivePoint, rank: int, device: torch.device, slots: int, seed: int) -> None:
        self.point, self._rank, self._device = point, rank, device
        self._data_key = (seed, point.ranks, DATATYPES[point.datatype].largest_exact, point.op in REDUCTIONS)
        self.dtype: torch.dtype = getattr(torch, DATATYPES[point.datatype].torch_name)
        part_bytes = point.count * self.dtype.itemsize
        self.inputs, self.outputs = (
            torch.zeros(slots, point.size_bytes, dtype=torch.uint8, device=device)[:, :used_bytes]
            for used_bytes in (
                part_bytes if point.op == "all-gather" else point.size_bytes,
                part_bytes if point.op == "reduce-scatter" else point.size_bytes,
            )
        )
        self.inputs[:] = self._elements(_values(*self._data_key, rank), 0, self.inputs.shape[1] // self.dtype.itemsize)

    def first_error(self) -> str | None:
        """Describes the first wrong element of any output, or returns None. No correct element is 0."""
        expected = self._expected()
        for output in self.outputs:
            if not torch.equal(output, expected):
                index = int((output != expected).view(torch.uint8).argmax()) // self.dtype.itemsize
                found, wanted = (row.view(self.dtype)[index].item() for row in (output, expected))
                return f"element {index} is {found}, and should be {wanted}"
        return None

    def _expected(self) -> Tensor:
        op, ranks, count = self.point.op, self.point.ranks, self.point.count
        start = self._rank * count if op in ("reduce-scatter", "all-to-all") else 0
        if op in REDUCTIONS:
            return self._elements(_sums(*self._data_key), start, count)
        senders = {"broadcast": [0], "sendrecv": [(self._rank - 1) % ranks]}.get(op, range(ranks))
        return torch.cat([self._elements(_values(*self._data_key, sender), start, count) for sender in senders])

    def _elements(self, values: NDArray[np.int64], start: int, count: int) -> Tensor:
        """Returns the bytes of `count` elements from `start` on, of the array that repeats `values`."""
        period = torch.from_numpy(np.roll(values, -start)).to(self.dtype).view(torch.uint8).to(self._device)
        return period.repeat(count // _PERIOD + 1)[: count * self.dtype.itemsize]


def _values(seed: int, ranks: int, largest_exact: int, is_summed: bool, rank: int) -> NDArray[np.int64]:
    """Returns one period of a rank's input: whole numbers whose sum over the ranks is exact in any order.

    If the type is too narrow to sum a number from every rank, the ranks take turns and give 0 in between.
    """
    terms = min(ranks, largest_exact // 4) if is_summed else 1
    values = np.random.default_rng([seed, rank]).integers(1, largest_exact // terms, _PERIOD, endpoint=True)
    return values * ((np.arange(_PERIOD) + rank) % ranks < terms) if is_summed else values


@functools.cache
def _sums(seed: int, ranks: int, largest_exact: int, is_summed: bool) -> NDArray[np.int64]:
    terms = (_values(seed, ranks, largest_exact, is_summed, rank) for rank in range(ranks))
    return functools.reduce(np.add, terms)
