"""Puts a comparison into words and tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from xferbench.judge.compare.changes import VERDICTS, Change, Judged, SeriesChange, repeats_of
from xferbench.judge.compare.fleet_parts import PART_VERDICTS, PartChange, ends_of
from xferbench.judge.compare.floors import FloorCheck
from xferbench.judge.compare.gate import GateResult
from xferbench.judge.compare.pools import PooledCase, RunSet
from xferbench.judge.compare.statistics import Interval
from xferbench.judge.parts import name_in_fleet
from xferbench.present.hardware import describe_setup
from xferbench.present.text import MISSING, TextTable, counted, format_number
from xferbench.present.view import Option, view_of
from xferbench.results.grouping import grouped

_CHECK_VERDICTS = ("below", "above", "unmeasured", "skipped", "met")
_NAMED_FILES = 3
_FLEET_ROWS = 40
_WIDEST_PERCENT = 10_000  # An interval that reaches further above its change is printed as open-ended.
_WHERE = "where and how"


@dataclass(frozen=True)
class Section:
    title: str
    table: TextTable
    ranks: list[int]  # Each row has a rank, which is lower for a worse verdict.


def describe_sides(comparison: GateResult) -> list[str]:
    sides = (("BASE", comparison.base), ("NEW", comparison.new))
    return [f"{name}: {_describe(side)}" for name, side in sides if side]


def _describe(side: RunSet) -> str:
    names = list(dict.fromkeys(f"{path} ({run.label})" if run.label else str(path) for path, run in side.runs))
    more = f" and {len(names) - _NAMED_FILES} more" if names[_NAMED_FILES:] else ""
    last = max((run for _, run in side.runs), key=lambda run: run.started)
    setup = ["nixlbench table"] if last.from_table else describe_setup(last)
    return "; ".join([", ".join(names[:_NAMED_FILES]) + more, *setup])


def summary_lines(comparison: GateResult) -> list[str]:
    def tally(items: Sequence[Change | FloorCheck | PartChange], order: Sequence[str]) -> str:
        counts = Counter(item.verdict for item in items)
        return ", ".join(f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict])

    lines = []
    if parts := comparison.parts:
        lines.append(f"{counted(len(parts), 'part')}: {tally(parts, PART_VERDICTS)}")
    if changes := comparison.changes:
        threshold = f" (threshold {comparison.threshold_percent:g}%)" if comparison.base else ""
        lines.append(f"{counted(len(changes), 'point')}: {tally(changes, VERDICTS)}{threshold}")
    if checks := comparison.checks:
        lines.append(f"{counted(len(checks), 'floor check')}: {tally(checks, _CHECK_VERDICTS)}")
    if hosts := comparison.absent_hosts:
        lines.append(f"{counted(len(hosts), 'host')} of BASE took no part in NEW: {', '.join(hosts)}")
    if comparison.passed and (sensitivity := describe_sensitivity(comparison)):
        lines.append(sensitivity)
    return lines


def describe_sensitivity(comparison: GateResult) -> str:
    """Returns a sentence on the smallest loss of speed that would have shown through the noise."""

    def losses(items: Sequence[Judged]) -> list[float]:
        return [item.interval.detectable_loss(comparison.threshold_percent) for item in items if item.interval]

    if not (points := losses(comparison.changes)):
        return ""
    text = f"The smallest loss that would have shown is {median(points):.0f}% in a typical point"
    if len(points) > 1:
        text += f", {max(points):.0f}% in the noisiest"
    return text + (f" and {median(series):.0f}% across a series." if (series := losses(comparison.series)) else ".")


def outcome(comparison: GateResult) -> str:
    if reason := comparison.why_inconclusive:
        return f"INCONCLUSIVE: {reason}"
    return "PASSED" if comparison.passed else "FAILED"


def sections(comparison: GateResult) -> Iterator[Section]:
    if changed := [change for change in comparison.parts if change.verdict != "same"]:
        yield _part_section(changed)
    for kind, changes in grouped(comparison.changes, lambda change: change.case.kind).items():
        if comparison.parts and view_of(kind).fleet:
            changes = _pairs_to_show(comparison, changes, changed)
        if changes:
            yield change_section(kind, changes)
    if comparison.series:
        yield _series_section(comparison.series, comparison.new.cases)
    if comparison.checks:
        yield _floor_section(comparison.checks, comparison.new.cases)


def _part_section(changes: Sequence[PartChange]) -> Section:
    shown = changes[:_FLEET_ROWS]
    rows = [
        [
            name_in_fleet(change.part),
            change.direction or MISSING,
            format_number(change.base_gb_s),
            format_number(change.new_gb_s),
            MISSING if change.change_percent is None else f"{change.change_percent:+z.1f}%",
            _upper_if_failing(change.verdict),
            change.note,
        ]
        for change in shown
    ]
    titles = ("part", "direction", "base GB/s", "new GB/s", "speed", "verdict", "note")
    table = TextTable(titles, rows, left={"part", "direction", "verdict", "note"}, under={"note"})
    ranks = [PART_VERDICTS.index(change.verdict) for change in shown]
    return Section(f"parts that changed{_describe_cut(len(changes))}", table, ranks)


def _pairs_to_show(comparison: GateResult, changes: Sequence[Change], parts: Sequence[PartChange]) -> list[Change]:
    """Returns the changed pairs that no changed part explains. Latency probes count only if no large transfer does."""
    ends, explaining = ends_of(comparison.new), {change.part.key for change in parts}
    telling = {*comparison.failing_verdicts, "faster"}
    left = [
        change
        for change in changes
        if change.verdict in telling and explaining.isdisjoint(part.key for part, _ in ends.get(change.case, ()))
    ]
    large = [change for change in left if not change.case.points[0].is_for_latency]
    return large or [change for change in left if change.verdict != "faster"]


def change_section(kind: str, changes: Sequence[Change]) -> Section:
    view = view_of(kind)
    points = [case.points[0] for change in changes for case in (change.base, change.new) if case]
    options = [option for option in view.options if option.always_column or len(option.values(points)) > 1]
    unit, cut = view.headline.unit, ""
    if view.fleet:
        cut = _describe_cut(len(changes))
        changes = sorted(changes, key=lambda change: (VERDICTS.index(change.verdict), change.change_percent or 0))
        changes = changes[:_FLEET_ROWS]
    names = CaseNames([case for change in changes for case in (change.base, change.new) if case])
    rows = [
        {option.title: _option_cell(option, change) for option in options}
        | {_WHERE: names.conditions(change.case)}
        | _figures(change, unit)
        for change in changes
    ]
    is_common = len({row[_WHERE] for row in rows}) == 1
    is_needed = {_WHERE: not is_common, "latency": any(change.latency for change in changes)}
    titles = [title for title in rows[0] if is_needed.get(title, True)]
    left = {_WHERE, "verdict", "note", *(option.title for option in options if option.number is None)}
    table = TextTable(titles, [[row[title] for title in titles] for row in rows], left, under={"note"})
    constants = ", ".join(filter(None, [view.constants(points, without=options), rows[0][_WHERE] if is_common else ""]))
    title = ": ".join(filter(None, [kind, constants]))
    return Section(title + cut, table, [VERDICTS.index(change.verdict) for change in changes])


def _describe_cut(rows: int) -> str:
    return f" (the worst {_FLEET_ROWS} of {rows}; JSON has them all)" if rows > _FLEET_ROWS else ""


def _option_cell(option: Option[Any], change: Change) -> str:
    return " vs ".join(option.values([case.points[0] for case in (change.base, change.new) if case]))


def describe_interval(interval: Interval | None) -> str:
    if interval is None:
        return MISSING
    is_open = interval.high > _WIDEST_PERCENT + max(interval.change, 0)
    return f"{interval.low:+z.1f}% " + ("or more" if is_open else f"to {interval.high:+z.1f}%")


def _upper_if_failing(verdict: str) -> str:
    return verdict.upper() if verdict in ("failed", "slower", "below", "above", "unmeasured") else verdict


def describe_latency(judged: Judged) -> str:
    """Returns NEW's latency as a multiple of BASE's, with its interval."""
    if (latency := judged.latency) is None:
        return MISSING
    least, most = (100 / max(100 + percent, 1e-9) for percent in (latency.interval.high, latency.interval.low))
    return f"{latency.new_us / latency.base_us:.2f}x ({least:.2f} to {most:.2f})"


def _verdict(judged: Judged) -> str:
    titles = [] if judged.rate_verdict == "slower" else judged.slower_figures
    return _upper_if_failing(judged.verdict) + (f" in {', '.join(titles)}" if titles else "")


def _figures(change: Change, unit: str) -> dict[str, str]:
    percent = change.change_percent
    return {
        f"base {unit}": format_number(change.base.figure if change.base else None),
        f"new {unit}": format_number(change.new.figure if change.new else None),
        "speed": MISSING if percent is None else f"{percent:+z.1f}%",
        "interval": describe_interval(change.interval),
        "latency": describe_latency(change),
        "repeats": f"{repeats_of(change.base)}/{repeats_of(change.new)}",
        "verdict": _verdict(change),
        "note": change.note,
    }


def _series_section(changes: Sequence[SeriesChange], cases: Sequence[PooledCase]) -> Section:
    names = CaseNames(cases)
    rows = [
        [
            names.series(series),
            str(len(series.cases)),
            f"{series.interval.change:+z.1f}%" if series.interval else MISSING,
            describe_interval(series.interval),
            describe_latency(series),
            _verdict(series),
        ]
        for series in changes
    ]
    table = TextTable(("series", "points", "speed", "interval", "latency", "verdict"), rows, left={"series", "verdict"})
    return Section("points together", table, [VERDICTS.index(series.verdict) for series in changes])


def _floor_section(checks: Sequence[FloorCheck], cases: Sequence[PooledCase]) -> Section:
    names, cut = CaseNames(cases), ""
    if any(case.view.fleet for case in cases):
        cut = _describe_cut(len(checks))
        checks = sorted(checks, key=lambda check: _CHECK_VERDICTS.index(check.verdict))[:_FLEET_ROWS]
    rows = [
        [
            check.floor.name,
            names.case(check.case) if check.case else MISSING,
            f"{'<=' if check.quantity.is_most else '>='} {check.bound:g}",
            format_number(check.value),
            check.quantity.unit,
            _upper_if_failing(check.verdict),
            check.note,
        ]
        for check in checks
    ]
    titles = ("floor", "point", "bound", "found", "unit", "verdict", "note")
    table = TextTable(titles, rows, left=set(titles) - {"bound", "found"}, under={"note"})
    return Section(f"floors{cut}", table, [_CHECK_VERDICTS.index(check.verdict) for check in checks])


class CaseNames:
    """Names each of some cases by what sets it apart from the others of its kind."""

    def __init__(self, cases: Sequence[PooledCase]) -> None:
        self._varying: dict[str, list[Option[Any]]] = {}
        self._conditions: dict[tuple[str, object], str] = {}
        for kind, alike in grouped(cases, lambda case: case.kind).items():
            self._varying[kind] = view_of(kind).varying([case.points[0] for case in alike])
            distinct = list({case.conditions.key: case.conditions for case in alike}.values())
            self._conditions |= {(kind, own.key): ", ".join(own.apart_from(distinct)) for own in distinct}

    def conditions(self, case: PooledCase) -> str:
        """Names the hosts and the run's options in which the case differs."""
        return self._conditions[case.kind, case.conditions.key]

    def case(self, case: PooledCase) -> str:
        parts = [option.phrase.format(option.text(case.points[0])) for option in self._varying[case.kind]]
        parts += filter(None, [self.conditions(case)])
        return ", ".join(parts if parts and len(self._varying) == 1 else [case.kind, *parts])

    def series(self, series: SeriesChange) -> str:
        first = series.cases[0]
        return ", ".join(filter(None, [first.kind, *series.fields.values(), self.conditions(first)]))
