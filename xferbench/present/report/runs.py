"""Recorded runs: their order in time, and which of them are alike."""

import functools
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from xferbench.present.hardware import describe_hardware
from xferbench.present.text import printable
from xferbench.present.verdict import VerdictText, word_verdict
from xferbench.present.view import view_of
from xferbench.results.model import Result

_UNDATED = datetime.min.replace(tzinfo=UTC)


class RecordedRun:
    """A result with the file that it came from, and the facts that a report states about it."""

    def __init__(self, path: Path, result: Result[Any]) -> None:
        self.path = path
        self.result = result
        self.view = view_of(result.kind)
        self.measured: list[Any] = list(filter(self.view.has_figures, result.points))
        self.started = _parse_time(result.started)
        self.hardware = describe_hardware(result)
        self.conditions = self.view.conditions(result)
        self.name = printable(result.label or path.name)
        self.title = f"{result.kind}: {self.name}"
        self.commit = result.build.commit or "unknown"
        modes = {(host.build or result.build).mode for host in result.hosts} or {result.build.mode}
        self.build_mode = " and ".join(sorted(modes))
        self.setup = result.kind, self.hardware, self.build_mode  # Only runs of one set-up can repeat each other.

    @functools.cached_property
    def verdict(self) -> VerdictText:
        return word_verdict(self.result)

    @property
    def date(self) -> str:
        return "an unknown date" if self.started == _UNDATED else f"{self.started:%Y-%m-%d %H:%M} UTC"

    def digest(self) -> dict[str, Any]:
        """Returns the run's verdict for `--format json`. The figures themselves are in the result file."""
        verdict = self.verdict.verdict
        return {
            "file": printable(str(self.path)),
            "started": self.result.started,
            "status": self.result.status,
            "sound": verdict.is_sound,
            "outcome": verdict.outcome,
            "verdict": self.verdict.summary,
            "parts": verdict.parts,
            "findings": verdict.findings,
        }


def _parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return _UNDATED


def newest_first(runs: Sequence[RecordedRun]) -> list[RecordedRun]:
    return sorted(runs, key=lambda run: run.started, reverse=True)
