"""Decides a comparison: the changes, the floor checks, the warnings, and whether the regression gate passes."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

from xferbench.judge.assess import judge_result
from xferbench.judge.compare import setups
from xferbench.judge.compare.changes import Change, SeriesChange, find_changes
from xferbench.judge.compare.fleet_parts import PartChange, find_part_changes
from xferbench.judge.compare.floors import Floor, FloorCheck, check_floor
from xferbench.judge.compare.matching import Pair, match, without_absent_hosts
from xferbench.judge.compare.pools import RunSet
from xferbench.judge.compare.statistics import FEWEST_REPEATS
from xferbench.judge.identity import describe
from xferbench.judge.verdict import Part
from xferbench.results.model import Result
from xferbench.wording import counted

_TABLE_WARNING = (
    "a nixlbench table is one unverified repeat from a hot cache, on hardware that it does not name; "
    "for a fair verdict, take it from the same machine, and give xferbench --cache hot"
)


@dataclass(frozen=True)
class GateResult:
    """The verdicts on all points and floors, and whether the regression gate passes."""

    base: RunSet | None
    new: RunSet
    threshold_percent: float
    changes: list[Change]
    series: list[SeriesChange]
    checks: list[FloorCheck]
    warnings: list[str]
    failures: list[str]  # Each is a reason why the gate fails.
    failing_verdicts: tuple[str, ...]
    absent_hosts: list[str]  # These hosts of BASE took no part in NEW.
    parts: list[PartChange]  # Only a comparison of two fleets has these.

    @property
    def outcome(self) -> Literal["pass", "fail", "inconclusive"]:
        return "fail" if self.failures else "inconclusive" if self.why_inconclusive else "pass"

    @property
    def passed(self) -> bool:
        return self.outcome == "pass"

    @property
    def why_inconclusive(self) -> str | None:
        """The reason why nothing could be judged. It is None if something was judged, or if the gate fails."""
        is_judged = any(change.is_judged for change in self.changes)
        is_judged = is_judged or any(change.verdict in ("mended", "faster") for change in self.parts)
        if self.failures or is_judged or any(check.value is not None for check in self.checks):
            return None
        if self.base is None:
            return "no floor selects a measured point"
        if not any(change.change_percent is not None for change in self.changes):
            return "BASE has no measured point"
        return f"the points have no spread to judge by; give {FEWEST_REPEATS} repeats or runs on each side"


def compare(
    base: RunSet | None,
    new: RunSet,
    floors: Sequence[Floor] = (),
    threshold_percent: float = 5.0,
    ignore: Collection[str] = (),
    fail_on: Collection[str] = (),
    allow_missing: bool = False,
) -> GateResult:
    """Judges `new` against `base` and the floors. `fail_on` adds to the verdicts that fail the gate."""
    failed_cases: list[Pair] = [(None, case) for case in new.cases if case.failure]
    matched = match(base.cases, new.cases, ignore) if base else failed_cases
    pairs, absent_hosts = without_absent_hosts(matched, new.hostnames)
    if all("retest" in result.options for _, result in new.runs):  # It leaves out most pairs on purpose.
        pairs = [(before, after) for before, after in pairs if after]
    parts = find_part_changes(base, new, threshold_percent) if base else []
    changes, series = find_changes(pairs, threshold_percent)
    checks = [check for floor in floors for check in check_floor(floor, new.cases)]
    verdicts = Counter(change.verdict for change in changes)
    failing = tuple(dict.fromkeys(["failed", "slower", *([] if allow_missing else ["missing"]), *fail_on]))
    failures = [f"{counted(verdicts[verdict], 'point')} {verdict}" for verdict in failing if verdicts[verdict]]
    if not verdicts["slower"] and (slower := [change for change in series if change.verdict == "slower"]):
        failures.append(f"{sum(len(change.cases) for change in slower)} points slower together")
    if slower_parts := sum(change.verdict == "slower" for change in parts):
        failures.append(f"{counted(slower_parts, 'part')} slower")
    is_matched = verdicts.keys() - {"missing", "new"} or any(change.change_percent is not None for change in parts)
    if base and any(case.measured for case in base.cases) and not is_matched:
        failures.append(f"nothing matches: {_why_nothing_matches(base, new)}")
    failures += _floor_failures(checks)
    known = {part.key for _, result in (base.runs if base else ()) for part in _failed_parts(result)}
    for path, result in new.runs:
        if result.suspects:
            failures.append(f"the run in {path} has {counted(len(result.suspects), 'suspect')}")
        elif result.status != "ok" and not any(point.status == "failed" for point in result.points):
            state = "failed" if result.status == "failed" else "did not finish"
            failures.append(f"the run in {path} {state}" + (f": {result.error}" if result.error else ""))
        elif broken := [part for part in _failed_parts(result) if part.key not in known]:
            failures += [f"{part.name} failed in {path}: {part.reason}" for part in broken]
    warnings = [*setups.differences(base, new), *_run_warnings(base, new)]
    warnings += _change_warnings(changes, threshold_percent)
    return GateResult(
        base, new, threshold_percent, changes, series, checks, warnings, failures, failing, absent_hosts, parts
    )


def _failed_parts(result: Result[Any]) -> list[Part]:
    return [part for part in judge_result(result).parts if part.status == "fail"]


def _why_nothing_matches(base: RunSet, new: RunSet) -> str:
    base_cases, new_cases = ([case for case in side.cases if case.measured] for side in (base, new))
    if not new_cases:
        return "NEW has no measured point"
    base_kinds, new_kinds = (sorted({case.kind for case in cases}) for cases in (base_cases, new_cases))
    if not set(base_kinds) & set(new_kinds):
        return f"BASE holds {', '.join(base_kinds)} and NEW holds {', '.join(new_kinds)}"
    first = next(case for case in new_cases if case.kind in base_kinds)
    other, identities = first.identity, [case.identity for case in base_cases if case.kind == first.kind]
    # A plug-in's option is there only where it was given.
    fields = min(([name for name in other | ours if other.get(name) != ours.get(name)] for ours in identities), key=len)
    return f"the nearest points differ in {', '.join(fields)}; --ignore {','.join(fields)} matches them even so"


def _floor_failures(checks: Sequence[FloorCheck]) -> Iterator[str]:
    for verdict, phrase in (("below", "not reached"), ("above", "exceeded"), ("unmeasured", "not measured")):
        if names := {check.floor.name for check in checks if check.verdict == verdict}:
            yield f"{counted(len(names), 'floor')} {phrase}"


def _run_warnings(base: RunSet | None, new: RunSet) -> Iterator[str]:
    sides = {name: side for name, side in (("BASE", base), ("NEW", new)) if side}
    tables = [run for side in sides.values() for run in side.runs if run[1].from_table]
    if tables:
        yield _TABLE_WARNING
        yield from (f"{path}: {warning}" for path, table in tables for warning in table.warnings)
    for name, side in sides.items():
        own = [case for case in side.cases if not case.from_table]
        if unverified := sum(not all(point.verified for point in case.measured) for case in own):
            yield f"{name} has {counted(unverified, 'point')} whose data was not verified"
    for path, result in base.runs if base else ():
        if result.status != "ok":
            yield f"the base run in {path} did not end well; only its good points count"


def _change_warnings(changes: Sequence[Change], threshold_percent: float) -> Iterator[str]:
    if few := sum(change.verdict == "unclear" and change.interval is None for change in changes):
        yield f"{counted(few, 'point')} cannot be judged, having neither windows nor {FEWEST_REPEATS} repeats"
    pairs = [(change.base, change.new) for change in changes if change.base and change.new]
    measured = [(a.measured[0], b.measured[0]) for a, b in pairs if a.measured and b.measured and not b.failure]
    if moved := sum(base.shared_gpu != new.shared_gpu for base, new in measured):
        yield f"for {counted(moved, 'point')} the processes shared a GPU on one side only"
    moves = Counter(
        (describe(name, before or "unset"), describe(name, after or "unset"))
        for base, new in pairs
        if not (base.from_table or new.from_table)
        for name, after in new.conditions.place.items()
        if (before := base.conditions.place.get(name)) != after
    )
    for (before, after), count in moves.items():
        yield f"{counted(count, 'point')} measured elsewhere: {before} in BASE, {after} in NEW"
    percents = [percent for change in changes if (percent := change.reference_change_percent) is not None]
    if percents and (fall_percent := -median(percents)) > 2 * threshold_percent:
        yield (
            f"the reference copies fell by {fall_percent:.0f}% at the median: if the machine is busier now, "
            "measure BASE and NEW in turns, several runs of each"
        )
