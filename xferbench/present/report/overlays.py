"""Runs that measured the same cases, and how the newest differs from the others. No two runs are pooled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from xferbench.judge.compare.gate import GateResult, compare
from xferbench.judge.compare.matching import match
from xferbench.judge.compare.pools import RunSet
from xferbench.present.report.runs import RecordedRun, newest_first
from xferbench.present.text import printable

_MAX_EARLIER_RUNS = 3  # A plot has four markers, and the newest run takes one.


@dataclass(frozen=True, eq=False)
class Overlay:
    runs: list[RecordedRun]  # The oldest comes first.
    names: list[str]
    comparisons: list[GateResult]  # Each compares the newest run with one of the others.
    left_out: int


class _OverlaidRun:
    def __init__(self, run: RecordedRun) -> None:
        self.run = run
        self.run_set = RunSet([(run.path, run.result)])
        self.cases = [case for case in self.run_set.cases if case.measured and case.kind == run.result.kind]
        self.keys = {(case.kind, *case.identity.items()) for case in self.cases}

    def shares_a_case(self, other: "_OverlaidRun") -> bool:
        if self.run.result.from_table or other.run.result.from_table:  # nixlbench tables omit some options.
            return any(base and new for base, new in match(self.cases, other.cases))
        return not self.keys.isdisjoint(other.keys)


def find_overlays(runs: Sequence[RecordedRun], named: Collection[Path]) -> list[Overlay]:
    """Groups each run with the newest one that shares a case. Of equally old runs, the one given last is newer."""
    earlier_by_newest: dict[_OverlaidRun, list[_OverlaidRun]] = {}
    for side in map(_OverlaidRun, newest_first(runs[::-1]) if len(runs) > 1 else ()):
        if newest := next(filter(side.shares_a_case, earlier_by_newest), None):
            earlier_by_newest[newest].append(side)
        else:
            earlier_by_newest[side] = []
    return [_overlay(newest, earlier, named) for newest, earlier in earlier_by_newest.items() if earlier]


def _overlay(newest: _OverlaidRun, earlier: list[_OverlaidRun], named: Collection[Path]) -> Overlay:
    chosen = sorted(earlier, key=lambda side: side.run.path not in named)[:_MAX_EARLIER_RUNS]
    bases = [side for side in reversed(earlier) if side in chosen]
    runs = [side.run for side in (*bases, newest)]
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        names = [printable(str(run.path)) for run in runs]
    return Overlay(runs, names, [compare(base.run_set, newest.run_set) for base in bases], len(earlier) - len(bases))
