"""Runs the steps in a worker process, measures slow or failed parts again alone, and records the result."""

import contextlib
import select
import statistics
import time
from typing import Any

from msgspec import structs

from xferbench import interrupts
from xferbench.control.children import Child, can_fork
from xferbench.errors import Unavailable, UsageError
from xferbench.judge import nics, server
from xferbench.kinds.check import worker
from xferbench.kinds.check.options import CheckOptions
from xferbench.kinds.check.steps import Step, counters_point, steps_for
from xferbench.results import store
from xferbench.results.kinds import Invocation
from xferbench.results.model import CheckPoint, Placement, Result
from xferbench.results.rails import rails_of
from xferbench.results.recorder import Recorder
from xferbench.system.facts import Host, UnusableGpu

_START_TIMEOUTS = 3  # a new process gets this many timeouts to start the driver, which is slow with many GPUs
_MOST_ATTEMPTS = 3
_POLL_S = 0.05
_RESET = "look for the driver's lines in `dmesg`, and reset the GPUs or reboot"


class _WorkerLost(Exception):
    def __init__(self, cause: str, has_hung: bool = False) -> None:
        super().__init__(cause)
        self.has_hung = has_hung


class _WorkerProcess:
    """Sends requests to the worker process, and starts a new one if the last has been ended."""

    def __init__(self, may_fork: bool, start_limit_s: float) -> None:
        self._may_fork, self.start_limit_s = may_fork, start_limit_s
        self._child: Child | None = None
        self.has_driver_hung = False  # from then on, workers do not see the GPUs, so that the NICs are still tested

    def ask(self, request: object, host: Host | None, limit_s: float) -> Any:
        while self._child is None:
            self._child = Child(worker.__name__, fork=self._may_fork and can_fork())
            try:
                self._exchange(self._child, self.has_driver_hung, self.start_limit_s)
            except _WorkerLost as lost:
                if self.has_driver_hung or not lost.has_hung:
                    raise _WorkerLost(f"the test's process did not start: {lost}") from None
                self.has_driver_hung = True
        return self._exchange(self._child, (request, host), limit_s)

    def _exchange(self, child: Child, request: object, limit_s: float) -> Any:
        child.pipe.send(request)
        for _ in range(round(limit_s / _POLL_S)):  # polls are counted, so that a suspension is no hang
            if interrupts.pending():
                raise KeyboardInterrupt
            if select.select([child.pipe], [], [], _POLL_S)[0]:
                with contextlib.suppress(OSError):
                    return child.pipe.receive(object)
                self.end(grace_s=1)
                raise _WorkerLost(f"the test's process {child.describe_end(child.poll() or 0)}")
        self.end()
        raise _WorkerLost(f"it hung: no end within {limit_s:g} s", has_hung=True)

    def end(self, grace_s: float = 0) -> None:
        if self._child is not None:
            self._child.end(grace_s)
        self._child = None


def run(options: CheckOptions, invocation: Invocation) -> Result[CheckPoint]:
    like = _load_like(options.like) if options.like else None
    with interrupts.held():
        recorder = Recorder.start("check", ["xferbench", "check", *options.arguments()], invocation, options.texts())
        process, error = _WorkerProcess(invocation.may_fork, _START_TIMEOUTS * options.timeout), None
        try:
            _ServerCheck(options, recorder, process, like).run()
        except _WorkerLost as lost:
            error = f"the server could not be described: {lost}"
        except KeyboardInterrupt:
            pass
        finally:
            process.end()
        recorder.conclude(error, interrupts.take())
        return recorder.result


def _load_like(path: str) -> Result[CheckPoint]:
    like = store.load(path)
    if like.kind != "check" or not like.hosts:
        raise UsageError(f"--like {path}: it holds no result of `xferbench check`")
    if like.verdict.outcome != "pass":
        raise UsageError(f"--like {path}: that server did not pass its own check; name a good one")
    return like


class _ServerCheck:
    def __init__(
        self, options: CheckOptions, recorder: Recorder, process: _WorkerProcess, like: Result[CheckPoint] | None
    ) -> None:
        self._options, self._recorder, self._process, self._like = options, recorder, process, like
        self._points: list[CheckPoint] = recorder.result.points
        self._host, self._first_counters = self._describe(worker.Describe())
        self._busy_gpus = {gpu.index for gpu in self._host.gpus if gpu.other_processes}
        self._rails = rails_of(self._host)

    def run(self) -> None:
        recorder, started_s = self._recorder, time.monotonic()
        steps = steps_for(self._host, self._options.quick)
        planned = [point for step in steps for point in step]
        recorder.result.hosts = [self._host]
        recorder.result.like = self._like.hosts[0] if self._like else None
        recorder.warn_of_build("check", self._host.build)
        recorder.plan(planned, 1)
        recorder.show()
        for step in steps:
            for point in self._run_step(step):
                recorder.record(point, is_final=False)
                recorder.advance()
        for _ in range(_MOST_ATTEMPTS - 1):
            for index in server.worth_repeating(self._host, self._points):
                earlier = self._points[index]
                later = self._repeat_alone(planned[index], earlier)
                # Other load only ever slows a part down, so its best rate counts.
                if later.status == "ok" and later.speed < earlier.speed and not later.wrong_elements:
                    later = structs.replace(earlier, attempts=later.attempts, is_alone=True)
                recorder.record(later, index, is_final=False)
        self._describe_last(time.monotonic() - started_s)

    def _run_step(self, step: Step) -> Step:
        """Measures the points whose parts can still be tested. A failure must recur alone, in a new process."""
        skips = [self._skipped(point) for point in step]
        runnable = [point for point, skip in zip(step, skips, strict=True) if skip is None]
        measured, points = iter(self._measure(runnable) if runnable else ()), []
        for planned, skip in zip(step, skips, strict=True):
            point = skip or next(measured)
            if point.status == "failed" and (len(runnable) > 1 or not point.mismatch):
                point = self._repeat_alone(planned, point)
            if point.is_busy and point.test == "GEMM":
                self._busy_gpus.add(point.initiator_device)
            points.append(point)
        # All points of a step fail together. If one fails the same way alone, it was the cause for the others.
        recurred = {point.fault for point in points if point.status == "failed"}
        for point in points:
            if point.status != "failed" and point.fault in recurred:
                point.fault, point.mismatch = None, None
        return points

    def _skipped(self, point: CheckPoint) -> CheckPoint | None:
        """Returns the point as skipped if a part of it is broken or busy. A GPU's job may use its rail at any time."""
        if self._busy_gpus.intersection((*point.gpus, *map(self._rails.get, point.nics))):
            return worker.left_alone([point])[0]
        if server.broken_devices(self._points).intersection((*point.gpus, *point.nics)):
            return worker.skipped([point], Unavailable("a part has already failed"))[0]
        return None

    def _repeat_alone(self, planned: CheckPoint, earlier: CheckPoint) -> CheckPoint:
        (point,) = self._measure([structs.replace(planned, attempts=earlier.attempts + 1)])
        if earlier.status == "failed" and point.status == "skipped" and earlier.is_alone:
            return earlier  # a GPU that hangs may take the driver with it
        if earlier.status == "failed" and point.status != "failed":  # the verdict must still show that it failed once
            point.fault, point.mismatch = earlier.fault, earlier.mismatch
            point.warnings = [*point.warnings, f"the first attempt failed: {earlier.reason}"]
        return point

    def _measure(self, step: Step) -> Step:
        try:
            points = self._process.ask(step, self._host, self._options.timeout * max(1, len(step) / 4))
        except _WorkerLost as lost:
            fault: Any = "hang" if lost.has_hung else None
            points = [structs.replace(point, status="failed", reason=str(lost), fault=fault) for point in step]
        if points[0].status == "failed":
            self._process.end()
        for point in points:
            point.is_alone = len(step) == 1
            point.like_speed = self._like_speed(point, self._like) if self._like else None
        return list(points)

    def _like_speed(self, point: CheckPoint, like: Result[CheckPoint]) -> float | None:
        """Returns the good server's median speed in the same test, on GPUs of the same model."""
        models = server.gpu_models(self._host, point)
        alike = [p for p in like.points if p.speed and server.are_alike(p, point)]
        speeds = [p.speed for p in alike if server.gpu_models(like.hosts[0], p) == models]
        return statistics.median(speeds) if speeds else None

    def _describe(self, request: worker.Describe) -> tuple[Host, dict[str, int]]:
        try:
            host, counters = self._process.ask(request, None, self._process.start_limit_s)
        except _WorkerLost as lost:
            if self._process.has_driver_hung or not lost.has_hung:
                raise
            self._process.has_driver_hung = True
            return self._describe(request)
        return host, counters

    def _describe_last(self, seconds: float) -> None:
        """Adds to the description what has gone wrong during the run, and records how far the counters rose."""
        host, whole = self._host, counters_point(seconds)
        broken = server.broken_devices(self._points)
        probes = [
            (point.nics[0], point.initiator_device)
            for point in self._points
            if point.test == "GPUDirect" and point.status != "failed" and not (point.is_busy or self._skipped(point))
        ]
        try:
            after, counters = self._describe(worker.Describe(gpudirect_probes=probes))
        except _WorkerLost as lost:
            whole.status, whole.reason = "skipped" if broken else "failed", str(lost)
        else:
            _add_later_faults(host, after, self._process.has_driver_hung)
            risen = {name: counters.get(name, 0) - count for name, count in self._first_counters.items()}
            whole.placement = {"initiator": Placement(counters={name: n for name, n in risen.items() if n > 0})}
        if self._process.has_driver_hung and not broken:
            host.unusable_gpus.append(UnusableGpu(pci_address="", cause="the driver does not answer", remedy=_RESET))
        self._recorder.record(whole)


def _add_later_faults(host: Host, after: Host, were_gpus_hidden: bool) -> None:
    gpus, ports = {gpu.uuid: gpu for gpu in after.gpus}, {port.name: port for port in after.ports}
    host.unusable_gpus += [gpu for gpu in after.unusable_gpus if gpu not in host.unusable_gpus]
    named = {gpu.pci_address for gpu in after.unusable_gpus}  # an empty address stands for all GPUs
    for gpu in host.gpus:
        if later := gpus.get(gpu.uuid):
            gpu.health = later.health
            gpu.nvlinks = min(gpu.nvlinks, later.nvlinks or gpu.nvlinks, key=lambda own: sum(link.up for link in own))
        elif not were_gpus_hidden and named.isdisjoint(("", gpu.pci_address)):
            cause = "the driver stopped listing it during the check"
            host.unusable_gpus.append(UnusableGpu(pci_address=gpu.pci_address, cause=cause, remedy=_RESET))
    host.ports = [
        ports.get(port.name, structs.replace(port, state=nics.GONE)) if port.is_up else port for port in host.ports
    ]
