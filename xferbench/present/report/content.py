"""Chooses what a report holds: the runs to show in full, their differences and their trends."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from xferbench import packages
from xferbench.errors import RunError
from xferbench.present.report.overlays import Overlay, find_overlays
from xferbench.present.report.runs import RecordedRun, newest_first
from xferbench.present.report.trends import History, find_histories
from xferbench.present.text import counted


@dataclass(frozen=True)
class Report:
    runs: list[RecordedRun]  # The newest comes first.
    in_full: list[RecordedRun]
    histories: list[History]
    notes: list[str]
    overlays: Sequence[Overlay] = ()


def report_all(runs: Sequence[RecordedRun], named: Collection[Path]) -> Report:
    """Returns a report on all runs. It shows in full the `named` files, and the newest of runs that are alike."""
    lack = packages.why_missing("scipy", "Comparing these runs") if len(runs) > 1 else None
    overlays = [] if lack else find_overlays(runs, named)
    in_full: list[RecordedRun] = []
    seen: set[object] = set()
    for run in (runs := newest_first(runs)):
        key = (run.setup, run.conditions.key, frozenset(map(run.view.key, run.result.points)))
        went_well = run.result.status == "ok"
        # A failed run does not displace an earlier good one.
        if run.path in named or not seen & {(key, True), (key, went_well)}:
            in_full.append(run)
        seen.add((key, went_well))
    older = len(runs) - len(in_full)
    notes = [f"Not shown in full: {counted(older, 'older run')} of the same points. Name a file to see it."]
    notes = (notes if older else []) + ([f"{lack}."] if lack else [])
    return Report(runs, in_full, find_histories(runs), notes, overlays)


def report_latest(runs: Sequence[RecordedRun]) -> Report:
    """Returns a report on the newest successful run of each kind."""
    newest_by_hardware: dict[tuple[str, str], RecordedRun] = {}
    for run in newest_first(runs):
        if run.result.status == "ok" and any(point.verified for point in run.measured):
            newest_by_hardware.setdefault((run.result.kind, run.hardware), run)
    if not newest_by_hardware:
        raise RunError(f"no successful run among the {counted(len(runs), 'recorded run')}")
    latest: dict[str, RecordedRun] = {}
    notes = []
    for (kind, hardware), run in newest_by_hardware.items():
        if latest.setdefault(kind, run) is not run:
            notes.append(f"An older {kind} run was recorded on {hardware}: {run.path}")
    return Report(list(latest.values()), list(latest.values()), [], notes)
