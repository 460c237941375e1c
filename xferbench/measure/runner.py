"""Runs bursts on a point's lanes, and remembers where in its pool each lane has got to."""

import collections
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from xferbench.backends.contract import Job, Link
from xferbench.core.loop import Burst, Timing
from xferbench.core.transfer import Transfer
from xferbench.errors import RunError
from xferbench.measure import messages as m
from xferbench.measure.pairing import Pairing
from xferbench.measure.peer import ask, expect
from xferbench.sweep.area import Window
from xferbench.sweep.case import Lane

_PREPARE_S_PER_DESCRIPTOR = 20e-6


class Runner:
    """Transfers that the initiator runs by itself."""

    def __init__(self, pairing: Pairing, lanes: list[Lane], transfers: Sequence[Transfer], depth: int) -> None:
        self.pairing = pairing
        self.lanes = lanes
        self.transfers = transfers
        self.depth = depth
        self._next_slots = [math.ceil(pairing.pool_position * lane.area.slots) % lane.area.slots for lane in self.lanes]

    def windows(self, counts: Sequence[int]) -> list[Window]:
        """The slots that the next `counts` transfers of each lane will use."""
        return [Window(slot, count) for slot, count in zip(self._next_slots, counts, strict=True)]

    def run(self, counts: Sequence[int], time_each: bool = False, rounds: int = 1) -> list[Timing]:
        windows, depth = self.windows(counts), 1 if time_each else self.depth
        cpu_of_lane = self.pairing.surroundings.cpu_of_lane
        bursts = [
            Burst(transfer, lane.area.slots, window.first_slot, window.count, depth, cpu_of_lane(n), time_each, rounds)
            for n, (transfer, lane, window) in enumerate(zip(self.transfers, self.lanes, windows, strict=True))
        ]
        timings = self._run(bursts, windows)
        self._next_slots = [(burst.first_slot + burst.count * rounds) % burst.slots for burst in bursts]
        self.pairing.pool_position = self._next_slots[0] / bursts[0].slots
        return timings

    def _run(self, bursts: list[Burst], windows: list[Window]) -> list[Timing]:
        return self.pairing.watchdog.loop.run(bursts)

    def close(self) -> None:
        for transfer in self.transfers:
            transfer.close()


class BackendRunner(Runner):
    """A backend's transfers, with the target's part in them if it has one."""

    def __init__(self, pairing: Pairing, engine: str | None, depth: int, renew: str | None) -> None:
        descriptors = sum(lane.area.descriptors for lane in pairing.side.lanes)
        pairing.watchdog.enter("preparing", descriptors * _PREPARE_S_PER_DESCRIPTOR + pairing.gpu_allowance_s)
        self.engine = engine
        self.prepare_ns: list[int] = []
        self.target_cpus: set[int] = set()
        prepared = ask(pairing.peer, m.Prepare(engine, depth), m.Prepared)
        self._target_answers = prepared.answers
        self.can_run_rounds = prepared.knows_rounds or not prepared.answers
        transfers: list[Transfer] = []
        with contextlib.ExitStack() as cleanup:
            for lane, job in zip(pairing.side.lanes, pairing.side.jobs(engine, depth), strict=True):
                link, started_ns = pairing.links[lane.connection], time.perf_counter_ns()
                transfers.append(_Renewing(link, job, renew, self.prepare_ns) if renew else link.prepare(job))
                if not renew:
                    self.prepare_ns.append(time.perf_counter_ns() - started_ns)
                cleanup.callback(transfers[-1].close)
            cleanup.pop_all()
        super().__init__(pairing, pairing.side.lanes, transfers, depth)

    def _run(self, bursts: list[Burst], windows: list[Window]) -> list[Timing]:
        if not self._target_answers:
            return super()._run(bursts, windows)
        ask(self.pairing.peer, m.Answer(windows, bursts[0].depth, bursts[0].rounds), m.Started)
        timings = super()._run(bursts, windows)
        answered = expect(self.pairing.peer, m.Answered)
        if answered.counts != [timing.done for timing in timings]:
            raise RunError(f"the target counted {answered.counts} transfers, not {[each.done for each in timings]}")
        self.target_cpus.update(answered.cpus)
        return timings


class _Renewing(Transfer):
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
        self._in_flight.popleft()[0].close()
        return True
