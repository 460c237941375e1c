"""Defines the blocks to move, and the prepared transfer that the timed loop drives."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from xferbench import core
from xferbench.errors import RunError
from xferbench.resources import Resource
from xferbench.traits import Traits

Offsets = NDArray[np.uint64]

_POST = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64)
_POLL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


def pointer_to(array: NDArray[Any]) -> ctypes.c_void_p:
    """Returns a pointer to the array's data that keeps the array alive, even when stored in a ctypes struct."""
    return ctypes.cast((ctypes.c_char * array.nbytes).from_buffer(array.data), ctypes.c_void_p)


class Memory(Protocol):
    address: int
    size_bytes: int


@dataclass(frozen=True)
class Blocks:
    """Holds the offsets of a point's blocks. One transfer moves one slot: a row of `batch` blocks.

    `local` holds offsets into this side's region and `remote` into the other side's, both shaped (slots, batch).
    If `layers` is above 0, a slot is ordered by page, layer and row, and each side's layers and rows are evenly spaced.
    The offsets of the pages' first blocks are then a page table, from which all others follow.
    """

    block_bytes: int
    local: Offsets
    remote: Offsets
    layers: int = 0
    rows: int = 1  # the blocks in one layer's page

    @property
    def slots(self) -> int:
        return int(self.local.shape[0])

    @property
    def batch(self) -> int:
        return int(self.local.shape[1])

    def only(self, slot: int) -> "Blocks":
        return replace(self, local=self.local[slot : slot + 1], remote=self.remote[slot : slot + 1])

    def local_table(self, memory: Memory) -> core.BlockTable:
        return self._table(memory, self.local)

    def remote_table(self, memory: Memory) -> core.BlockTable:
        return self._table(memory, self.remote)

    def source_and_destination(self, op: str, local: Memory, remote: Memory) -> tuple[core.BlockTable, core.BlockTable]:
        near, far = self.local_table(local), self.remote_table(remote)
        return (near, far) if op == "write" else (far, near)

    def _table(self, memory: Memory, offsets: Offsets) -> core.BlockTable:
        pointer = pointer_to(offsets)
        return core.BlockTable(memory.address, memory.size_bytes, pointer, self.block_bytes, self.batch, self.slots)


class Transfer(Resource):
    """A prepared transfer. A backend written in Python overrides `post`, and `poll` if `post` can leave work behind.

    "Done" always means that the bytes are at the destination. The same slot may be in flight more than once.
    """

    own_loop = 0
    """If a GPU issues the transfers, this is the address of the C function that runs a whole burst (see loop.c)."""

    stays_on_gpu = False
    """This is True if a persistent kernel serves many transfers with one launch."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path  # the way that the bytes really take, in a few words
        self.traits = Traits()
        self.warnings: list[str] = []
        self.is_plain_copy = False  # True if this is the same bare copy that a reference copy would make
        self.error: BaseException | None = None
        self._hooks: core.Hooks | None = None

    def post(self, slot: int) -> bool:
        """Starts moving one slot's blocks. Returns True if this transfer and all earlier ones are already done."""
        raise NotImplementedError

    def poll(self) -> bool:
        """Returns True if the oldest transfer in flight is done. Each transfer is reported only once."""
        raise NotImplementedError

    def enter_thread(self) -> None:
        """Runs untimed on the posting thread, before its burst starts."""

    def leave_thread(self) -> None:
        """Runs untimed on the posting thread, after its burst has ended."""

    def request_making_ns(self) -> list[int]:
        """Returns how long each request took to build, if the backend times that in native code."""
        return []

    def failure(self) -> BaseException:
        """Returns the error that made `post` or `poll` fail on this thread."""
        return self.error or self.last_error()

    def last_error(self) -> RunError:
        """Returns the error of the C function that has just failed on this thread."""
        return core.last_error()

    def close(self) -> None:
        self._hooks = None
        super().close()

    def hooks(self) -> core.Hooks:
        if self._hooks is None:
            post, poll = self.post, self.poll

            # ctypes swallows exceptions, so they are saved in `error` for the loop's caller.
            def post_hook(_: int, slot: int) -> int:
                try:
                    return post(slot)
                except BaseException as error:
                    self.error = error
                    return core.FAILED

            def poll_hook(_: int) -> int:
                try:
                    return poll()
                except BaseException as error:
                    self.error = error
                    return core.FAILED

            self._callbacks = (_POST(post_hook), _POLL(poll_hook))
            self._hooks = core.Hooks(None, *(ctypes.cast(hook, ctypes.c_void_p) for hook in self._callbacks))
        return self._hooks


class NativeTransfer(Transfer):
    """Posts and polls through C functions, given as names in the core or as addresses in another library."""

    def __init__(
        self,
        path: str,
        context: ctypes.Structure | None,
        post: str | int,
        poll: str | int = 0,
        enter_thread: Callable[[], None] | None = None,
        leave_thread: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(path)
        self.context: Any = context
        self._enter_thread = enter_thread or super().enter_thread
        self._leave_thread = leave_thread or super().leave_thread
        addresses = [core.address_of(hook) if isinstance(hook, str) else hook for hook in (post, poll)]
        self._hooks = self._native = core.Hooks(None if context is None else ctypes.addressof(context), *addresses)

    def post(self, slot: int) -> bool:
        return self._is_done(_POST(self._native.post)(self._native.context, slot))

    def poll(self) -> bool:
        return self._is_done(_POLL(self._native.poll)(self._native.context))

    def enter_thread(self) -> None:
        self._enter_thread()

    def leave_thread(self) -> None:
        self._leave_thread()

    def _is_done(self, state: int) -> bool:
        if state == core.FAILED:
            raise self.last_error()
        return state == core.DONE


stopping: Callable[[], int] = core.function("xb_stopping", ctypes.c_int)
"""Returns nonzero once the run is being stopped. A `post` or `poll` that waits in a loop must check it."""

progress: Callable[[], None] = core.function("xb_progress", None)
"""Tells the watchdog that a long transfer is still moving bytes."""
