"""Transfers whose preparation is timed too, for --recreate-xfer, --reregister-mem and streams of requests."""

import collections
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from xferbench.backends.contract import Job, Link
from xferbench.core.transfer import Transfer


class OneOffTransfers(Transfer):
    """Calls `make` on each post to prepare a one-slot transfer, and closes it when done. None means no data."""

    def __init__(self, path: str, make: Callable[[int], Transfer | None]) -> None:
        super().__init__(path)
        self._make = make
        self._in_flight: collections.deque[tuple[Transfer | None, bool]] = collections.deque()

    def post(self, slot: int) -> bool:
        if (transfer := self._make(slot)) is not None:
            transfer.enter_thread()
        is_done = transfer is None or transfer.post(0)
        self._in_flight.append((transfer, is_done))
        return is_done and len(self._in_flight) == 1 and self.poll()

    def poll(self) -> bool:
        transfer, is_done = self._in_flight[0]
        if transfer is not None:
            if not (is_done or transfer.poll()):
                return False
            transfer.leave_thread()
            transfer.close()
        self._in_flight.popleft()
        return True


class RenewingTransfer(OneOffTransfers):
    """Prepares every transfer anew, and perhaps registers memory again, like a program that caches no handles."""

    _MAX_SAMPLES = 100_000

    def __init__(self, link: Link, job: Job, renew: str, prepare_ns: list[int]) -> None:
        self._link, self._job, self._registers, self._prepare_ns = link, job, renew == "register", prepare_ns
        with contextlib.closing(link.prepare(replace(job, blocks=job.blocks.only(0)))) as sample:
            super().__init__(sample.path, self._prepare)
            self.warnings = sample.warnings
            # The bytes take the same path, but preparing on the clock voids what the traits promise about speed.
            self.traits = structs.replace(sample.traits, direct=False, fills_link=None, one_launch=False)
        if self._registers and type(link).reregister is Link.reregister:
            self.warnings.append("this backend registers no memory, so only preparing is repeated")

    def _prepare(self, slot: int) -> Transfer:
        started_ns = time.perf_counter_ns()
        if self._registers:
            self._link.reregister()
        transfer = self._link.prepare(replace(self._job, blocks=self._job.blocks.only(slot)))
        if len(self._prepare_ns) < self._MAX_SAMPLES:
            self._prepare_ns.append(time.perf_counter_ns() - started_ns)
        return transfer
