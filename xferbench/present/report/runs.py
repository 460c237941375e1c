"""Recorded runs: their order in time, and which of them are alike."""

import functools
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from xferbench.present.hardware import describe_hardware
from xferbench.present.text import printable
from xferbench.present.verdict.assess import Verdict, assess
from xferbench.present.view import view_of
from xferbench.results.model import Result

_UNDATED = datetime.min.replace(tzinfo=UTC)


class RecordedRun:
    """Its texts are printable, but not yet escaped for any format."""

    def __init__(self, path: Path, result: Result[Any]) -> None:
        self.path = path
        self.result = result
        self.view = view_of(result.kind)
        self.measured: list[Any] = list(filter(self.view.has_figures, result.points))
        self.started = _parse_time(result.started)
        self.hardware = describe_hardware(result)
        self.conditions = self.view.conditions(result)
        self.name = printable(result.label or path.name)

    @functools.cached_property
    def verdict(self) -> Verdict:
        return assess(self.result)

    @property
    def date(self) -> str:
        return "an unknown date" if self.started == _UNDATED else f"{self.started:%Y-%m-%d %H:%M} UTC"

    @property
    def commit(self) -> str:
        return printable(self.result.build.commit or "unknown")

    @property
    def command(self) -> str:
        return printable(shlex.join(self.result.command))

    @property
    def ci_link(self) -> str | None:
        """Only a web address is made a link."""
        url = self.result.ci_url or ""
        return url if url.startswith(("https://", "http://")) and url.isprintable() else None

    @functools.cached_property
    def build_mode(self) -> str:
        modes = {(host.build or self.result.build).mode for host in self.result.hosts} or {self.result.build.mode}
        return printable(" and ".join(sorted(modes)))

    @property
    def setup(self) -> tuple[object, ...]:
        """Two runs repeat each other only if this is equal."""
        return self.result.kind, self.hardware, self.build_mode, self.conditions.key

    def facts(self) -> dict[str, str]:
        facts = {
            "recorded": f"on {self.date}; not measured now",
            "commit": self.commit,
            "hardware": self.hardware,
            "build": self.build_mode,
            "shape": self.view.constants(self.measured or self.result.points),
            "file": str(self.path),
            "CI": self.result.ci_url,
            "error": self.result.error,
            "warnings": "; ".join(self.result.warnings),
        }
        return {title: printable(text) for title, text in facts.items() if text}

    def digest(self) -> dict[str, Any]:
        """For scripts. The figures themselves are in the result file."""
        return {
            "file": printable(str(self.path)),
            "started": self.result.started,
            "status": self.result.status,
            "sound": self.verdict.is_sound,
            "verdict": self.verdict.summary,
            "findings": self.verdict.findings,
        }


def _parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return _UNDATED


def newest_first(runs: Sequence[RecordedRun]) -> list[RecordedRun]:
    return sorted(runs, key=lambda run: run.started, reverse=True)
