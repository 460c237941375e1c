"""Two ranks that exchange a request for a response through torch.distributed. Importing this imports torch."""

import abc
import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from xferbench.backends.contract import Setup
from xferbench.backends.support.data_address import named_address
from xferbench.backends.support.torch_group import open_gloo, open_nccl
from xferbench.backends.support.torch_store import PairStore
from xferbench.core.transfer import progress
from xferbench.gpu import driver

Finish = Callable[[], bool]
"""A function that advances one exchange, and returns whether it is complete. It may block."""

_TAG = 0
_GRACE_S = 1  # lets the watchdog, which knows the phase and the point, report a stall first
# torch would limit a whole transfer's time. The watchdog tells a slow one from a stalled one.
_TRANSFER_TIMEOUT = timedelta(days=1)


class Exchanger(abc.ABC):
    """Exchanges requests and responses over one lane's two-rank process group. They complete in order."""

    name: str

    def __init__(self, connection: socket.socket, setup: Setup, device: torch.device) -> None:
        connection.settimeout(setup.timeout_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._store = PairStore(connection)
        self._rank = int(setup.role == "target")
        self._peer = 1 - self._rank
        self._timeout = timedelta(seconds=setup.timeout_s + _GRACE_S)  # until `warm_up` has connected the ranks
        self._group: Any = None
        self.token = [torch.zeros(1, dtype=torch.uint8, device=device)]  # a request or response with no data

    @abc.abstractmethod
    def ask(self, request: Sequence[Tensor], response: Sequence[Tensor]) -> Finish:
        """Starts to send `request` and to receive into `response`."""

    @abc.abstractmethod
    def answer(self, request: Sequence[Tensor], response: Sequence[Tensor]) -> Finish:
        """Starts to receive `request`. It sends `response` only once all of that has arrived."""

    def warm_up(self) -> None:
        """Makes one empty exchange, since the first exchange opens the connections."""
        finish = (self.answer if self._rank else self.ask)(self.token, self.token)
        while not finish():
            os.sched_yield()
        self._timeout = _TRANSFER_TIMEOUT

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.abort()  # unlike a shutdown, this does not wait for the peer


class Gloo(Exchanger):
    name = "gloo"

    def __init__(self, connection: socket.socket, setup: Setup) -> None:
        super().__init__(connection, setup, torch.device("cpu"))
        # Its threads serve collectives only.
        self._group = open_gloo(self._store, self._rank, 2, setup.local_address, self._timeout, threads=1)

    def ask(self, request: Sequence[Tensor], response: Sequence[Tensor]) -> Finish:
        # gloo sends nothing until the receiver has announced a buffer, so announce ours first.
        receiving = self._start(self._group.recv, response)
        sending = self._start(self._group.send, request)
        return lambda: self._wait(sending) and self._wait(receiving)

    def answer(self, request: Sequence[Tensor], response: Sequence[Tensor]) -> Finish:
        receiving = self._start(self._group.recv, request)
        return lambda: self._wait(receiving) and self._wait(self._start(self._group.send, response))

    def _start(self, operation: Callable[..., Any], blocks: Sequence[Tensor]) -> list[Any]:
        works = []
        for block in blocks:
            works.append(operation([block], self._peer, _TAG))
            progress()
        return works

    def _wait(self, works: list[Any]) -> bool:
        # gloo's sends and receives cannot be polled: they count as complete only once waited for.
        for work in works:
            work.wait(self._timeout)
            progress()
        return True


class Nccl(Exchanger):
    def __init__(self, connection: socket.socket, setup: Setup) -> None:
        self.name = driver.vendor_info().collectives
        super().__init__(connection, setup, torch.device("cuda", setup.device))
        is_ip_chosen = named_address(setup) == setup.local_address
        self._group = open_nccl(self._store, self._rank, 2, setup.local_address, _TRANSFER_TIMEOUT, is_ip_chosen)

    def ask(self, request: Sequence[Tensor], response: Sequence[Tensor]) -> Finish:
        self._enqueue(self._group.send, request)
        return self._enqueue(self._group.recv, response)

    def answer(self, request: Sequence[Tensor], response: Sequence[Tensor]) -> Finish:
        self._enqueue(self._group.recv, request)
        return self._enqueue(self._group.send, response)

    def _enqueue(self, operation: Callable[..., Any], blocks: Sequence[Tensor]) -> Finish:
        """Enqueues the blocks as one NCCL group call, as batch_isend_irecv does. Calls run in order on one stream."""
        self._group._start_coalescing()
        for block in blocks:
            operation([block], self._peer, _TAG)
        work = self._group._end_coalescing()
        return lambda: self._has_ended(work)

    def _has_ended(self, work: Any) -> bool:
        if not work.is_completed():
            return False
        # Failed work counts as completed, and only wait() raises its error. It makes the current stream wait too,
        # which costs nothing now.
        work.wait()
        return True
