"""Keeps an engine's streams and buffers from one request to the next, as a serving engine does."""

import collections
import ctypes
from collections.abc import Callable, Hashable

from xferbench.core.transfer import Blocks, NativeTransfer, Transfer
from xferbench.gpu.transfer_builder import GpuCopy


class _ReusedTransfer(NativeTransfer):
    """Runs the C functions of a transfer whose engine takes page tables. Closing it returns it to the idle ones."""

    def __init__(self, native: NativeTransfer, op: str, idle: list["_ReusedTransfer"]) -> None:
        hooks = native.hooks()
        super().__init__(native.path, native.context, hooks.post, hooks.poll, native.enter_thread)
        self.traits, self.warnings, self.is_plain_copy = native.traits, native.warnings, native.is_plain_copy
        self.native, self._idle = native, idle
        copy = GpuCopy.from_address(ctypes.addressof(native.context))  # every engine's state begins with one
        self._sides = (copy.source, copy.destination) if op == "write" else (copy.destination, copy.source)
        self.max_batch = copy.source.batch
        self._blocks: Blocks | None = None

    def point_at(self, blocks: Blocks) -> None:
        self._blocks = blocks  # keeps the offsets alive
        for side, offsets in zip(self._sides, (blocks.local, blocks.remote), strict=True):
            side.offsets, (side.slots, side.batch) = offsets.ctypes.data, offsets.shape

    def close(self) -> None:
        if self._blocks is not None:
            self._blocks = None
            self._idle.append(self)


class TransferCache:
    """Prepares paged transfers, each by handing its page tables to a closed one of the same kind if there is one."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[_ReusedTransfer]] = collections.defaultdict(list)

    def prepare(self, op: str, blocks: Blocks, settings: Hashable, make: Callable[[], NativeTransfer]) -> Transfer:
        """Returns a transfer of `blocks`. `settings` must tell apart all else that `make` depends on."""
        idle = self._idle[op, blocks.block_bytes, blocks.layers, blocks.rows, settings]
        while idle and idle[-1].max_batch < blocks.batch:
            idle.pop().native.close()
        transfer = idle.pop() if idle else _ReusedTransfer(make(), op, idle)
        transfer.point_at(blocks)
        return transfer

    def clear(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().native.close()
