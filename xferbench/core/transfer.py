"""What the timed loop drives: blocks, and a prepared transfer of them."""

import contextlib
import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from xferbench import core
from xferbench.traits import Traits

Offsets = NDArray[np.uint64]

_POST = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64)
_POLL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


def pointer_to(array: NDArray[Any]) -> ctypes.c_void_p:
    """Unlike numpy's own pointers, this one keeps the array alive from inside any struct that it is stored in."""
    return ctypes.cast((ctypes.c_char * array.nbytes).from_buffer(array.data), ctypes.c_void_p)


class Memory(Protocol):
    address: int
    size_bytes: int


@dataclass(frozen=True)
class Blocks:
    """Where a point's blocks lie. One transfer moves one slot: a row of `batch` blocks.

    `local` holds offsets into this side's region and `remote` into the other side's, both shaped (slots, batch).
    """

    block_bytes: int
    local: Offsets
    remote: Offsets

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


class Transfer:
    """A prepared transfer. A backend written in Python overrides `post`, and `poll` if `post` can leave work behind.

    "Done" always means that the bytes are at the destination. The same slot may be in flight more than once.
    """

    own_loop = 0
    """For a transfer that a GPU issues: the address of a C function that runs a whole burst, as in core/loop.c."""

    stays_on_gpu = False
    """Whether one kernel lasts for many transfers."""

    def __init__(self, path: str) -> None:
        self.path = path  # the route that the bytes really take, in a few words
        self.traits = Traits()
        self.warnings: list[str] = []
        self.is_plain_copy = False  # one of the copies that ceilings are measured with, and nothing around it
        self.cleanup = contextlib.ExitStack()
        self.error: BaseException | None = None
        self._hooks: core.Hooks | None = None

    def post(self, slot: int) -> bool:
        """Start moving one slot. True if this transfer and all before it are done."""
        raise NotImplementedError

    def poll(self) -> bool:
        """True if the oldest transfer in flight is done, once for each."""
        raise NotImplementedError

    def enter_thread(self) -> None:
        """Called off the clock, on the thread that is about to post."""

    def leave_thread(self) -> None:
        """Called off the clock, on that thread, once it has ended its burst."""

    def request_making_ns(self) -> list[int]:
        """How long each request took to build, for a backend that times this without Python."""
        return []

    def failure(self) -> BaseException:
        """Why a hook has just failed on this thread."""
        return self.error or core.last_error()

    def close(self) -> None:
        self._hooks = None
        self.cleanup.close()

    def hooks(self) -> core.Hooks:
        if self._hooks is None:
            post, poll = self.post, self.poll

            # ctypes swallows exceptions, so they wait in `error` for the loop's caller.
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
            self._hooks = core.Hooks(None, *(ctypes.cast(each, ctypes.c_void_p) for each in self._callbacks))
        return self._hooks


class NativeTransfer(Transfer):
    """A transfer whose hooks are C functions: names in the core, or addresses in another library."""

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
        self._enter_thread, self._leave_thread = enter_thread, leave_thread
        addresses = [core.address_of(hook) if isinstance(hook, str) else hook for hook in (post, poll)]
        self._hooks = self._native = core.Hooks(None if context is None else ctypes.addressof(context), *addresses)

    def post(self, slot: int) -> bool:
        return _is_done(_POST(self._native.post)(self._native.context, slot))

    def poll(self) -> bool:
        return _is_done(_POLL(self._native.poll)(self._native.context))

    def enter_thread(self) -> None:
        if self._enter_thread is not None:
            self._enter_thread()

    def leave_thread(self) -> None:
        if self._leave_thread is not None:
            self._leave_thread()


def _is_done(state: int) -> bool:
    if state == core.FAILED:
        raise core.last_error()
    return state == core.DONE


stopping: Callable[[], int] = core.function("xb_stopping", ctypes.c_int)
"""Whether the run is ending. A Python hook that waits in a loop asks this."""

progress: Callable[[], None] = core.function("xb_progress", None)
"""Tells the watchdog that a long transfer is still moving bytes."""
