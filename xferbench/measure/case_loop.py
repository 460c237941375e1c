"""Runs the measuring thread's outer loops: over the repeats, the groups of cases, and each group's cases."""

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from xferbench import backends, interrupts
from xferbench.backends.contract import Backend
from xferbench.errors import Unavailable, describe
from xferbench.measure.pair import Pair
from xferbench.measure.passes import DataError
from xferbench.measure.plan import CaseGroup
from xferbench.measure.point import Measurement
from xferbench.measure.reference_copy import ReferenceCopies
from xferbench.measure.watchdog import Watchdog
from xferbench.results.model import SweepPoint
from xferbench.results.recorder import Recorder
from xferbench.sweep.case import Case
from xferbench.units import format_size

MAX_TRANSFER_S = 2.0  # default sizes with a slower transfer are skipped, as a point takes a dozen transfers or more


class CaseLoop:
    """Measures and records every case. The main thread may call `conclude` while the measuring thread is in `run`."""

    def __init__(self, recorder: Recorder, watchdog: Watchdog) -> None:
        self._recorder, self._watchdog = recorder, watchdog
        self._measurements: dict[tuple[int, bool], Measurement] = {}  # keyed by (case index, is the reference case)
        self._transfer_s: dict[int, float] = {}  # one transfer's measured or predicted time, by case index
        self._is_last_repeat = False
        self._lock = threading.Lock()
        self._current: tuple[CaseGroup, int, SweepPoint] | None = None
        # What is checked so far of the current point, if it runs in parts.
        self._verified_part: SweepPoint | None = None
        self._verified_point: SweepPoint | None = None  # the current point, once only its extras remain

    def run(self, groups: list[CaseGroup], repeats: int, new_pair: Callable[[Backend], Pair]) -> None:
        # Each repeat is a whole sweep, so that a point's repeats see the machine at different times.
        for repeat in range(repeats):
            self._is_last_repeat = repeat + 1 == repeats
            for group in groups:
                # Only the first backend that connects is kept, so that later repeats use the same one.
                while group.candidates and not self._run_group(group, new_pair(group.candidates[0])):
                    del group.candidates[0]
                del group.candidates[1:]
                if not group.candidates:
                    assert group.unavailable is not None
                    for index, case in group.cases.items():
                        self._record(index, _skipped(group.blank_point(case), group.unavailable))

    def _run_group(self, group: CaseGroup, pair: Pair) -> bool:
        """Measures the group's cases. Returns False, having measured none, if the pair's backend does not connect."""
        references = ReferenceCopies(pair)
        try:
            if is_open := self._open(group, pair):
                for index in group.cases:
                    self._run_case(group, index, pair, references)
        except BaseException as error:
            self._watchdog.note_failure(error)  # noted first, because cleaning up may hang
            with contextlib.suppress(Exception):
                references.close()
                pair.abandon()
            raise
        references.close()
        pair.close()
        return is_open

    def _open(self, group: CaseGroup, pair: Pair) -> bool:
        self._begin(group, min(group.cases), group.first, pair.backend)
        try:
            pair.open(group)
        except Unavailable as unavailable:
            group.unavailable = group.passed_over[pair.backend.name] = unavailable
            return False
        for host, versions in zip(self._recorder.result.hosts, pair.libraries, strict=False):
            host.libraries = host.libraries | versions
        return True

    def _run_case(self, group: CaseGroup, index: int, pair: Pair, references: ReferenceCopies) -> None:
        case = group.cases[index]

        def measure(measured_case: Case, verified: SweepPoint | None = None, is_retry: bool = False) -> SweepPoint:
            started_s = time.monotonic()
            point = self._begin(group, index, measured_case, pair.backend, verified)
            key = (index, measured_case is not case)
            measurement = self._measurements.pop(key, None) or Measurement(measured_case)
            if not self._is_last_repeat:
                self._measurements[key] = measurement
            try:
                callbacks = (self._save_partial, self._keep) if measured_case is case else ()
                measurement.repeat(pair, references, point, *callbacks)
            except Unavailable as unavailable:
                pair.release()
                return _skipped(point, unavailable)
            if interrupts.resumed_since(started_s):
                self._measurements.pop(key, None)  # its samples include the pause
                is_long = self._verified_part is not None or case.schedule.duration_s is not None
                if not (is_retry or is_long or case.runs_in_step):
                    return measure(measured_case, verified, is_retry=True)
                point.unstable = True  # so that no part is failed for its rate
                point.warnings.append(interrupts.SUSPENSION_WARNING)
            return point

        if (predicted_s := self._predicted_transfer_s(group, index)) > MAX_TRANSFER_S:
            self._transfer_s[index] = predicted_s
            unavailable = Unavailable(
                f"one transfer would take about {predicted_s:.1f} s, and default sizes stop at {MAX_TRANSFER_S:g} s",
                "ask for it with --block-size or --max-block-size",
            )
            self._record(index, _skipped(self._begin(group, index, case, pair.backend), unavailable))
            return
        reference_case = case.reference()
        reference = None if reference_case is None else measure(reference_case)
        point = measure(case)
        if point.status == "ok":
            point.passed_over = list(group.passed_over)
            point.warnings += [f"{backends.AUTO} passed over {name}: {why}" for name, why in group.passed_over.items()]
            if case.cache != "hot" and point.verified and point.pool_bytes < case.cache_bytes:
                pool = format_size(point.pool_bytes, exact=False)
                point.warnings.append(f"not really cold: a pool of {pool} fits in the cache; raise --total-buffer-size")
            if point.latency_us is not None:
                self._transfer_s.setdefault(index, point.latency_us.mean / 1e6)
            if reference_case is not None and reference is not None:
                is_beaten = (reference.bandwidth_gb_s or math.inf) < (point.bandwidth_gb_s or 0)
                if is_beaten and self._is_last_repeat and case.schedule.duration_s is None:
                    reference = measure(reference_case, verified=point)
                case.add_reference(point, reference)
        self._record(index, point)

    def _predicted_transfer_s(self, group: CaseGroup, index: int) -> float:
        """Returns twice the transfer time of the previous, half-sized case, or 0 if the user chose the sizes."""
        case = group.cases[index]
        is_doubled = group.cases.get(index - 1) == replace(case, block_bytes=case.block_bytes // 2)
        return 2 * self._transfer_s.get(index - 1, 0.0) if case.is_default_size and is_doubled else 0.0

    def _begin(
        self, group: CaseGroup, index: int, case: Case, backend: Backend, verified: SweepPoint | None = None
    ) -> SweepPoint:
        """Returns the case's blank point. If the run ends before that is measured, `verified` is recorded instead."""
        point = group.blank_point(case)
        point.backend = backend.name
        self._watchdog.point_description = case.describe(backend.name)
        with self._lock:
            self._watchdog.check_stop()
            if self._current is None and not self._recorder.result.points:
                self._recorder.write()
            self._current, self._verified_part, self._verified_point = (group, index, point), None, verified
        return point

    def _save_partial(self, verified_part: SweepPoint) -> None:
        """Writes the checked part of the current point to the result file, in case the point is cut short."""
        with self._lock:
            assert self._current is not None
            self._verified_part = verified_part
            self._recorder.record(verified_part, self._current[1], is_final=False)
            self._recorder.write()  # written here, or the main thread might write during a timed pass

    def _keep(self, verified_point: SweepPoint) -> None:
        self._verified_point = verified_point

    def _record(self, index: int, point: SweepPoint) -> None:
        with self._lock:
            self._current = None
            if point.status == "skipped" and (earlier := self._earlier_repeats(index)):
                earlier.warnings.append(f"a later repeat was skipped: {point.reason}")
                point = earlier
            self._recorder.advance()
            self._recorder.record(point, index, self._is_last_repeat)

    def _earlier_repeats(self, index: int) -> SweepPoint | None:
        """Returns the point at `index` if earlier repeats have given it figures."""
        return next((point for point in self._recorder.result.points[index : index + 1] if point.status == "ok"), None)

    def conclude(self, failure: tuple[BaseException, str] | None, interrupted: bool) -> None:
        """Ends the result, and records a point that was under way as whole, cut short or failed."""
        with self._lock:
            cause = None if failure is None else describe(failure[0])
            if self._current is not None:
                group, index, begun = self._current
                if kept := self._verified_point or (self._verified_part if interrupted else None):
                    self._recorder.advance()
                    self._recorder.record(kept, index)
                    cause = failure and f"{cause} ({failure[1]})"
                elif failure is not None and not interrupted:
                    # Start from a blank point, as the abandoned measuring thread may still be changing the old one.
                    failed, (error, where) = group.blank_point(group.cases[index]), failure
                    saved = self._verified_part or self._earlier_repeats(index)
                    if saved is not None and not isinstance(error, DataError):
                        failed = copy.copy(saved)  # a lost target must not undo what was saved
                        failed.verified = False
                    failed.backend, failed.path, failed.status = begun.backend, begun.path, "failed"
                    failed.reason = cause = f"{cause} ({where})"
                    failed.timeline = self._verified_part.timeline if self._verified_part else []
                    failed.mismatch = error.mismatch if isinstance(error, DataError) else None
                    self._recorder.record(failed, index)
            self._recorder.conclude(cause, interrupted)


def _skipped(point: SweepPoint, unavailable: Unavailable) -> SweepPoint:
    point.status, point.reason = "skipped", str(unavailable)
    point.cause, point.remedy = unavailable.cause, unavailable.remedy
    return point
