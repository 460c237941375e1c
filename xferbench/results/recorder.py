"""Collects the points of a run of any kind, reports them to its observer, and writes its result file."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from xferbench import files, interrupts, redaction
from xferbench.errors import RunError
from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.results import store
from xferbench.results.host import describe_build
from xferbench.results.kinds import Invocation
from xferbench.results.model import Point, Result, SweepPoint
from xferbench.results.observer import Observer
from xferbench.system.facts import Build

# Rewriting the file after every point would make a long sweep quadratic. Past this many points, writes are spaced
# so that they take at most this share of the run's time.
_PROMPT_POINTS, _TIME_SHARE = 100, 0.05


class Recorder:
    """Builds and saves one run's result. It is thread-safe, and drops points that come after `conclude`.

    An earlier file at `output` is replaced only once the run has something to keep. A write that fails does not stop
    the run. If the last one fails, the result's `error` says so, while its `status` still describes the measuring.
    """

    def __init__(self, result: Result[Any], output: Path | None = None, observer: Observer | None = None) -> None:
        if output is not None:
            files.check_writable(output)
        store.redact(result)
        self.result = result
        self._output, self._observer = output, observer or Observer()
        self._lock = threading.RLock()
        self._started_s = time.monotonic()
        self._planned: tuple[Sequence[Point], int] = ([], 1)
        self._is_shown = self._is_stale = False
        self._unshown_steps = self._final_points = self._shown_points = 0
        self._next_write_s = 0.0
        self._has_written, self._found_a_file = False, output is not None and output.exists()
        self._write_error: str | None = None

    @classmethod
    def start(
        cls,
        kind: str,
        command: list[str],
        invocation: Invocation,
        options: Mapping[str, list[str]],
        seed: int | None = None,
    ) -> "Recorder":
        result: Result[Any] = Result(
            kind=kind,
            command=command,
            options=dict(options),
            started=datetime.now(UTC).isoformat(timespec="milliseconds"),
            build=describe_build(),
            label=invocation.label,
            ci_url=_ci_url(),
            seed=seed,
        )
        return cls(result, invocation.output, invocation.observer)

    def warn(self, message: str) -> None:
        message = redaction.redact(message)
        with self._lock:
            if message not in self.result.warnings:
                self.result.warnings.append(message)
                self._observer.warn(message)

    def warn_of_build(self, role: str, build: Build | None) -> None:
        if build is not None and build.mode != "release":
            self.warn(
                f"the {role} is a {build.mode} build, so its numbers are low; use a release build for real figures"
            )

    def plan(self, points: Sequence[Point], repeats: int) -> None:
        self._planned = (points, repeats)

    def advance(self) -> None:
        """Counts one more finished repeat of a point, for the progress display."""
        with self._lock:
            if self.result.status == "running":
                self._unshown_steps += 1
                if self._is_shown:
                    self.show()

    def record(self, point: Point, index: int | None = None, is_final: bool = True) -> None:
        """Appends a point, or replaces the one that an earlier repeat recorded at `index`."""
        with self._lock:
            if self.result.status != "running":
                return
            if not self.result.points and (caveat := vendor_info_of(*self.result.hosts).caveat):
                self.warn(caveat)
            index = len(self.result.points) if index is None else index
            self.result.points[index : index + 1] = [point]
            self._observer.recorded(index, point)
            self._final_points = index + 1 if is_final else self._final_points
            self._is_stale = True
            self.catch_up()
            # If nothing at all can run, one message says more than a table of skipped rows.
            if self._is_shown or point.status == "ok":
                self.show()

    def show(self) -> None:
        """Sends the observer the events that were held back. They are held until this call or the first good point."""
        with self._lock:
            if not self._is_shown:
                self._observer.planned(self.result, *self._planned)
            for _ in range(self._unshown_steps):
                self._observer.advanced()
            for point in self.result.points[self._shown_points : self._final_points]:
                self._observer.finished(point)
            self._is_shown, self._unshown_steps, self._shown_points = True, 0, self._final_points

    def conclude(self, error: str | None = None, interrupted: bool = False) -> None:
        with self._lock:
            result = self.result
            if interrupts.resumed_since(self._started_s):
                self.warn(interrupts.SUSPENSION_WARNING)
            result.error = None if interrupted else error or _error_of(result.points)
            result.status = "interrupted" if interrupted else "failed" if result.error else "ok"
            self._final_points = len(result.points)
            if self._is_shown:
                self.show()
            self.write()
            if self._write_error is not None:
                result.error = "; ".join(filter(None, [result.error, self._write_error]))

    def discard(self) -> None:
        """Takes back the file of a run that was refused before it measured anything."""
        with self._lock, contextlib.suppress(OSError):
            output, self._output = self._output, None
            if output is not None and self._has_written and not self.result.points and output.is_file():
                if self._found_a_file:
                    output.write_bytes(b"")  # it was empty, or it would not have been written
                else:
                    output.resolve().unlink()

    def catch_up(self) -> None:
        """Writes the file if it lacks recorded points and the next write is due."""
        with self._lock:
            if self._is_stale and (len(self.result.points) < _PROMPT_POINTS or time.monotonic() >= self._next_write_s):
                self.write()

    def write(self) -> None:
        with self._lock:
            started_s, self._is_stale = time.monotonic(), False
            store.redact(self.result)
            store.tell_hosts_apart(self.result)
            if self._output is not None:
                self._save(self._output)
            self._next_write_s = started_s + (time.monotonic() - started_s) / _TIME_SHARE

    def _save(self, path: Path) -> None:
        if not self._has_written and files.has_content(path) and not _has_something_to_keep(self.result):
            return
        try:
            store.save(self.result, path)
        except RunError as error:
            if self._write_error is None and self.result.status == "running":
                self._observer.warn(f"{error}; the run goes on, and will try again")
            self._write_error = str(error)
        else:
            self._has_written, self._write_error = True, None


def _has_something_to_keep(result: Result[Any]) -> bool:
    """Whether the run measured anything or found a fault. A failure to reach a peer or to start is neither."""
    return any(suspect.kind != "unreachable" for suspect in result.suspects) or any(
        point.status == "ok" or (isinstance(point, SweepPoint) and (point.timeline or point.mismatch))
        for point in result.points
    )


def _error_of(points: Sequence[Point]) -> str | None:
    if failed := [point.reason for point in points if point.status == "failed"]:
        return interrupts.explain(str(failed[0]))
    if all(point.status == "skipped" for point in points):
        return f"nothing could run: {'. '.join(dict.fromkeys(str(point.reason) for point in points))}"
    return None


def _ci_url() -> str | None:
    github = [os.environ.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "RUN_ID")]
    return "{}/{}/actions/runs/{}".format(*github) if all(github) else os.environ.get("CI_JOB_URL")
