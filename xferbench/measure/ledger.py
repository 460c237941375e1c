"""The growing result, shared by the measuring thread and the main thread that may have to end it."""

import threading
from pathlib import Path
from typing import Any

from msgspec import structs

from xferbench.errors import PeerLost, XferbenchError
from xferbench.measure.passes import DataError
from xferbench.measure.watchdog import Stopped
from xferbench.results.model import Result, SweepPoint
from xferbench.results.observer import Observer
from xferbench.results.store import Recorder
from xferbench.system.facts import Host

DEBUG_WARNING = "the {role} is a {mode} build, so its numbers are low; use a release build for real figures"


class Ledger:
    def __init__(self, result: Result[Any], output: Path | None, observer: Observer) -> None:
        self.result = result
        self.failure: tuple[BaseException, str] | None = None  # the first, with where it happened
        self._recorder = Recorder(result, output)
        self._observer = observer
        self._lock = threading.RLock()
        self._planned: tuple[list[SweepPoint], int] = ([], 1)
        self._steps = self._shown_steps = 0
        self._final_points = self._shown_points = 0
        self._current: tuple[int, SweepPoint] | None = None
        self._verified_part: SweepPoint | None = None  # of the current point, if that is a soak

    def set_hosts(self, hosts: list[Host]) -> None:
        with self._lock:
            self.result.hosts = hosts
            for host in hosts:
                if host.build is not None and host.build.mode != "release":
                    self.warn(DEBUG_WARNING.format(role=host.role, mode=host.build.mode))

    def warn(self, message: str) -> None:
        with self._lock:
            self.result.warnings.append(message)
            self._observer.warn(message)

    def add_libraries(self, libraries: list[dict[str, str]]) -> None:
        for host, versions in zip(self.result.hosts, libraries, strict=False):
            host.libraries = host.libraries | versions

    def plan(self, points: list[SweepPoint], repeats: int, is_hopeless: bool) -> None:
        self._planned = (points, repeats)
        if is_hopeless:
            self._recorder.spare_existing_file()

    def begin(self, index: int, point: SweepPoint) -> None:
        with self._lock:
            self._check_open()
            if self._current is None and not self.result.points:
                self._recorder.write()
            self._current, self._verified_part = (index, point), None

    def keep(self, verified_part: SweepPoint) -> None:
        """What the result will hold if the current point is cut short."""
        with self._lock:
            self._verified_part = verified_part

    def record(self, index: int, point: SweepPoint, is_final: bool) -> None:
        with self._lock:
            self._check_open()
            self._current = None
            self.result.points[index : index + 1] = [point]
            self._steps += 1
            self._final_points = index + 1 if is_final else 0
            self._recorder.changed()
            # If nothing at all can run, one message says more than a table of skipped rows.
            if point.status != "skipped" or self._shown_steps:
                self._show()

    def _show(self) -> None:
        if not self._shown_steps:
            self._observer.planned(self.result, *self._planned)
        for _ in range(self._shown_steps, self._steps):
            self._observer.advanced()
        for point in self.result.points[self._shown_points : self._final_points]:
            self._observer.finished(point)
        self._shown_steps, self._shown_points = self._steps, self._final_points

    def note_failure(self, error: BaseException, where: str) -> None:
        with self._lock:
            # A lost peer explains the broken socket that was noticed before it.
            if self.failure is None or (isinstance(error, PeerLost) and not isinstance(self.failure[0], PeerLost)):
                self.failure = (error, where)

    def conclude(self, interrupted: bool) -> None:
        """Nothing changes the result after this."""
        with self._lock:
            result = self.result
            if interrupted and self._current is not None and self._verified_part is not None:
                index = self._current[0]
                result.points[index : index + 1] = [self._verified_part]
                self._steps += 1
            has_run = any(point.status == "ok" for point in result.points)
            if interrupted:
                result.status = "interrupted"
            elif self.failure is not None:
                result.status, result.error = "failed", self._record_failure(*self.failure)
            elif not has_run:
                reasons = dict.fromkeys(str(point.reason) for point in result.points)
                result.status, result.error = "failed", f"nothing could run: {'. '.join(reasons)}"
            else:
                result.status = "ok"
            self._final_points = len(result.points)
            if has_run:
                self._show()
            self._recorder.write()

    def _record_failure(self, error: BaseException, where: str) -> str:
        cause = str(error) if isinstance(error, XferbenchError) else f"{type(error).__name__}: {error}"
        if self._current is None:
            return cause
        index, point = self._current
        # A copy, as an abandoned thread may still hold the point; and without figures, as they are not to be trusted.
        failed = structs.replace(self._planned[0][index], backend=point.backend, path=point.path)
        failed.status, failed.reason = "failed", f"{cause} ({where})"
        failed.timeline = self._verified_part.timeline if self._verified_part else []
        failed.mismatch = error.mismatch if isinstance(error, DataError) else None
        self.result.points[index : index + 1] = [failed]
        return failed.reason

    def catch_up(self) -> None:
        """Write points that a long sweep has held back."""
        with self._lock:
            self._recorder.catch_up()

    def _check_open(self) -> None:
        if self.result.status != "running":
            raise Stopped
