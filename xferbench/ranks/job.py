"""A command's own process: it starts ranks, serves as their hub and keeps the result. It never loads torch."""

import dataclasses
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import msgspec

from xferbench import interrupts
from xferbench.control.launchers import LOOPBACK, Seat
from xferbench.errors import PeerLost, UsageError, XferbenchError
from xferbench.gpu import driver
from xferbench.measure.ledger import DEBUG_WARNING
from xferbench.ranks import messages, rank
from xferbench.ranks.hub import Hub, RankInterrupted
from xferbench.ranks.options import MAX_LOCAL_RANKS, RankOptions
from xferbench.results import store
from xferbench.results.host import describe_build
from xferbench.results.kinds import POINT_TYPES
from xferbench.results.model import Point, Result
from xferbench.results.observer import Observer
from xferbench.system import limits, processes
from xferbench.system.address import Address
from xferbench.system.facts import Host
from xferbench.units import MIB, format_size

_PROCESS_BYTES = 200 * MIB  # with torch loaded
_EXIT_STATUSES = {"ok": 0, "interrupted": 130}


def local_seats(options: RankOptions) -> list[Seat]:
    """The ranks to start where no launcher has."""
    if options.rendezvous is not None:
        raise UsageError("--rendezvous is for ranks started by torchrun, srun or mpirun, and no launcher is in sight")
    size = options.ranks or max(2, 0 if options.device == "cpu" else driver.device_count())
    if size > MAX_LOCAL_RANKS:
        raise UsageError(f"--ranks starts at most {MAX_LOCAL_RANKS} processes; use a launcher for more")
    if size * _PROCESS_BYTES > (free_bytes := limits.free_dram_bytes()):
        raise UsageError(
            f"{size} ranks need {format_size(size * _PROCESS_BYTES, exact=False)} of DRAM just to start, "
            f"but only {format_size(free_bytes, exact=False)} is free; lower --ranks"
        )
    return [Seat(number, size, number, Address(LOOPBACK, 0)) for number in range(size)]


def run_job(
    options: RankOptions, seats: list[Seat], token: str | None, output: Path, label: str | None, observer: Observer
) -> Result[Any]:
    """Starts a process for each of `seats`, which begin with rank 0. A launcher starts any other ranks."""
    size = seats[0].size
    if len(seats) == size:
        token = os.urandom(32).hex()
    result = store.start_result(
        options.kind, ["xferbench", options.kind, *options.arguments()], describe_build(), label
    )
    result.seed = options.seed
    scribe = _Scribe(result, output, observer, options.repeats)
    hub = Hub(seats[0].listen_address, token, size, options.timeout, may_idle=False)
    children: list[subprocess.Popen[bytes]] = []
    ending = messages.Stop(1, "rank 0 failed")
    try:
        scribe.warn(hub.warning)
        for seat in seats:
            own_seat = dataclasses.replace(seat, address=seat.address._replace(port=hub.address.port))
            briefing = {rank.BRIEFING_VARIABLE: rank.briefing(own_seat, token, options)}
            children.append(processes.spawn(rank.__name__, environment=briefing))
        # The result is on disk before the ranks hear of the end, as a launcher kills the rest once one has left.
        scribe.conclude(_supervise(hub, children, scribe))
        ending = messages.Stop(_EXIT_STATUSES.get(result.status, 1), result.error or "")
    except UsageError as error:
        ending = messages.Stop(error.exit_status, str(error))
        raise
    finally:
        hub.close(ending.exit_status, ending.error)
        for child in children:
            child.kill()  # all at once, as each may take a while to release its GPU
        for child in children:
            processes.end(child)
    return result


def _supervise(hub: Hub, children: "list[subprocess.Popen[bytes]]", scribe: "_Scribe") -> XferbenchError | None:
    """What ended the job early, if anything did."""
    try:
        while not hub.is_finished:
            hub.serve(scribe.note)
            if death := _death(hub, children):
                return death
            if interrupts.take():
                hub.check_alive()  # a launcher's signal may be its answer to a rank's death
                return RankInterrupted()
    except UsageError:
        raise
    except PeerLost as error:
        time.sleep(0.1)  # a connection closes a moment before its process can be reaped
        return _death(hub, children) or error
    except XferbenchError as error:
        return error
    return None


def _death(hub: Hub, children: "list[subprocess.Popen[bytes]]") -> PeerLost | None:
    for number, child in enumerate(children):
        if (status := child.poll()) is not None:
            return PeerLost(f"rank {number} {processes.describe_exit(status)} while {hub.doing(number)}")
    return None


class _Scribe:
    """Writes what the ranks report into the result, and shows it."""

    def __init__(self, result: Result[Any], output: Path, observer: Observer, repeats: int) -> None:
        self._result, self._observer, self._repeats = result, observer, repeats
        self._recorder = store.Recorder(result, output)
        self._started_s = time.monotonic()
        self._hosts: dict[int, Host] = {}
        self._points_type: Any = list.__class_getitem__(POINT_TYPES[result.kind])

    def warn(self, message: str | None) -> None:
        if message is not None:
            self._result.warnings.append(message)
            self._observer.warn(message)

    def note(self, number: int, report: messages.Report) -> None:
        result = self._result
        if isinstance(report, messages.Described):
            self._hosts[number] = report.host
            result.hosts = [host for _, host in sorted(self._hosts.items())]
        elif isinstance(report, messages.Planned):
            if result.build.mode != "release":
                self.warn(DEBUG_WARNING.format(role="core", mode=result.build.mode))
            for warning in report.warnings:
                self.warn(warning)
            planned = self._decode(report.points)
            self._recorder.write()
            if all(point.status == "skipped" for point in planned):
                self._observer = Observer()  # one error says more than a table of skipped rows
            self._observer.planned(result, planned, self._repeats)
        elif isinstance(report, messages.Advanced):
            self._observer.advanced()
        else:
            for point in self._decode(report.points):
                result.points.append(point)
                self._observer.finished(point)
            self._recorder.changed()

    def conclude(self, ending: XferbenchError | None) -> None:
        result = self._result
        if interrupts.resumed_since(self._started_s):
            self.warn(interrupts.SUSPENSION_WARNING)
        failed = [point.reason for point in result.points if point.status == "failed"]
        if isinstance(ending, RankInterrupted):
            result.status = "interrupted"
        elif ending is not None or failed:
            result.status, result.error = "failed", interrupts.explain(str(ending or failed[0]))
        elif all(point.status == "skipped" for point in result.points):
            reasons = dict.fromkeys(str(point.reason) for point in result.points)
            result.status, result.error = "failed", f"nothing could run: {'. '.join(reasons)}"
        else:
            result.status = "ok"
        self._recorder.write()

    def _decode(self, points: bytes) -> list[Point]:
        decoded: list[Point] = msgspec.msgpack.decode(points, type=self._points_type)
        return decoded
