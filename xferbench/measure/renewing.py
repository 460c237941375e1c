"""The transfer of --recreate-xfer and --reregister-mem."""

import collections
import contextlib
import time
from dataclasses import replace

from xferbench.backends.contract import Job, Link
from xferbench.core.transfer import Transfer


class RenewingTransfer(Transfer):
    """Prepares, and perhaps registers, anew inside every transfer, as a program without a cache of handles does."""

    _MAX_SAMPLES = 100_000

    def __init__(self, link: Link, job: Job, renew: str, prepare_ns: list[int]) -> None:
        self._link, self._job, self._registers, self._prepare_ns = link, job, renew == "register", prepare_ns
        self._in_flight: collections.deque[tuple[Transfer, bool]] = collections.deque()
        with contextlib.closing(link.prepare(replace(job, blocks=job.blocks.only(0)))) as sample:
            super().__init__(sample.path)
            self.warnings = sample.warnings
        if self._registers and type(link).reregister is Link.reregister:
            self.warnings.append("this backend registers no memory, so only preparing is repeated")

    def post(self, slot: int) -> bool:
        started_ns = time.perf_counter_ns()
        if self._registers:
            self._link.reregister()
        transfer = self._link.prepare(replace(self._job, blocks=self._job.blocks.only(slot)))
        if len(self._prepare_ns) < self._MAX_SAMPLES:
            self._prepare_ns.append(time.perf_counter_ns() - started_ns)
        transfer.enter_thread()
        self._in_flight.append((transfer, transfer.post(0)))
        return False

    def poll(self) -> bool:
        transfer, is_done = self._in_flight[0]
        if not (is_done or transfer.poll()):
            return False
        self._in_flight.popleft()
        transfer.leave_thread()
        transfer.close()
        return True
