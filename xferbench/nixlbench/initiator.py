"""An initiator process. It runs a sweep for each of its pairs, with barriers across all initiators."""

import dataclasses
import functools
import queue
import threading
from pathlib import Path

from msgspec import Struct

from xferbench.control.group_client import GroupClient
from xferbench.control.liveness import PING_INTERVAL_S
from xferbench.errors import RunError, XferbenchError
from xferbench.measure.initiator import run_study
from xferbench.nixlbench import table
from xferbench.nixlbench.console import INTERRUPTED, NixlbenchConsole
from xferbench.nixlbench.plan import Plan, ProcessPair
from xferbench.nixlbench.study import Exchange, Figures, PairStudy, total_capacity_gb_s
from xferbench.results.kinds import Invocation
from xferbench.results.model import Point, Result, SweepPoint
from xferbench.results.observer import Observer
from xferbench.sweep.options import Sweep

_SHARED_GPU_WARNING = "devices share a GPU, so the figures are that card's memory, not a link"
_NO_CEILING_WARNING = "the link's rate is not known, so Network Util is nan; give --link_gbit_s"


class PairRun(Observer):
    """Runs the sweep of one initiator and one target. Pair 0 also prints the table and saves the result."""

    def __init__(
        self, plan: Plan, pair: ProcessPair, sweep: Sweep, console: NixlbenchConsole, exchange: Exchange | None = None
    ) -> None:
        self._plan, self._study, self._console = plan, PairStudy(plan, pair, sweep, exchange), console
        self._reports = pair.number == 0
        self.result: Result[SweepPoint] | None = None
        self.failure: str | None = None

    def run(self, target: str | None = None, token: str | None = None) -> None:
        output = Path(self._plan.flags.output) if self._reports and self._plan.flags.output else None
        invocation = Invocation(target=target, token=token, output=output, observer=self)
        try:
            self.result = result = run_study(self._study, invocation)
        except XferbenchError as error:
            self.failure = str(error)
            return
        for point in result.points:  # notes follow the table, so that they do not split it in a merged log
            self._print_notes(point)
        # nixlbench has no skipped rows, so a missing one is a failure.
        skipped = (f"{p.block_bytes} x {p.batch} cannot run: {p.reason}" for p in result.points if p.status != "ok")
        self.failure = INTERRUPTED if result.status == "interrupted" else result.error or next(skipped, None)

    def _print_notes(self, point: SweepPoint) -> None:
        if point.mismatch is not None:
            self._console.note_once(f"Consistency check failed for iov {point.mismatch.slot}:{point.mismatch.block}")
        for warning in point.warnings:
            self.warn(warning)
        if self._reports and point.status == "ok":
            self._console.note_once(f"path: {point.backend}, {point.path}")
            if point.shared_gpu:
                self.warn(_SHARED_GPU_WARNING)
            has_capacity = self._plan.flags.link_gbit_s or total_capacity_gb_s(self._study.figures)
            if self._plan.has_aggregate and not has_capacity:
                self.warn(_NO_CEILING_WARNING)

    def finished(self, point: Point) -> None:
        assert isinstance(point, SweepPoint)
        if self._reports and point.status == "ok" and point.phases_us:  # a row that was cut short has no phases
            self._console.print(table.row(self._plan, point, self._study.figures))

    def warn(self, message: str) -> None:
        self._console.warn(message)


class Barrier(Struct):
    """The name of the barrier that a pair has reached, and the figures that it shares there."""

    name: str
    figures: Figures | None


class Initiator:
    """Runs each pair in a thread. The main thread joins their barriers with those of the other initiators."""

    def __init__(
        self, plan: Plan, group_client: GroupClient, targets: list[str], token: str | None, console: NixlbenchConsole
    ) -> None:
        """`targets` holds the target's address for each pair of the whole run, by pair number."""
        self._group_client, self._initiators = group_client, plan.initiators
        pairs = [pair for pair in plan.pairs if pair.initiator == group_client.rank]
        sweep = plan.sweep_on(group_client.rank)
        # The timeout grows because pairs set up one after another, and the first waits for them all.
        sweep = dataclasses.replace(sweep, timeout=min(sweep.timeout * len(pairs), max(sweep.timeout, 3600)))
        # Each event is a pair's index with the barrier that it has reached, or with None once it has ended.
        self._events: queue.SimpleQueue[tuple[int, Barrier | None]] = queue.SimpleQueue()
        self._replies: list[queue.SimpleQueue[list[Figures]]] = [queue.SimpleQueue() for _ in pairs]
        self.runs: list[PairRun] = []
        self._threads: list[threading.Thread] = []
        for index, pair in enumerate(pairs):
            exchange = functools.partial(self._exchange, index) if len(plan.pairs) > 1 else None
            self.runs.append(PairRun(plan, pair, sweep, console, exchange))
            arguments = (index, targets[pair.number], token)
            self._threads.append(threading.Thread(target=self._run_pair, args=arguments, daemon=True))

    def _run_pair(self, index: int, target: str, token: str | None) -> None:
        try:
            self.runs[index].run(target, token)
        finally:
            self._events.put((index, None))

    def _exchange(self, index: int, name: str, figures: Figures | None) -> list[Figures]:
        self._events.put((index, Barrier(name, figures)))
        return self._replies[index].get()  # the sweep's watchdog bounds this wait

    def run(self) -> None:
        """Runs all pairs to their end. Raises at the first failure in this process or in another."""
        arrived: dict[int, Barrier | None] = {}
        for thread in self._threads:  # they start in turn, as libraries' set-up is not thread-safe
            thread.start()
            arrived.update([self._next_event()])
        while True:
            own = [barrier for _, barrier in sorted(arrived.items())]
            gathered = self._group_client.gather(own, list[Barrier | None], self._initiators, self._check)
            barriers = [barrier for from_rank in gathered for barrier in from_rank if barrier is not None]
            if not barriers:
                return
            if len(barriers) < sum(map(len, gathered)) or any(barrier.name != barriers[0].name for barrier in barriers):
                raise RunError(f"not all pairs reached {barriers[0].name}")
            for replies in self._replies:
                replies.put([barrier.figures for barrier in barriers if barrier.figures is not None])
            arrived = dict(self._next_event() for _ in self.runs)

    def _next_event(self) -> tuple[int, Barrier | None]:
        while True:
            try:
                event = self._events.get(timeout=PING_INTERVAL_S)
            except queue.Empty:
                self._group_client.check()
                continue
            self._check()
            if event[1] is None and self.runs[event[0]].result is None:
                raise RunError("a pair's thread crashed")
            return event

    def _check(self) -> None:
        for run in self.runs:
            if run.failure is not None:
                raise RunError(run.failure)

    def wait(self, limit_s: float) -> None:
        """Waits up to `limit_s` for the pairs' threads. After a failure, their targets make them end."""
        for thread in self._threads:
            if thread.is_alive():
                thread.join(limit_s / len(self._threads))
