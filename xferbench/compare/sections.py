"""A comparison in words and cells, which the terminal and Markdown formats lay out."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xferbench.compare.changes import VERDICTS, Change, figure_of, repeats_of
from xferbench.compare.floors import Check
from xferbench.compare.gate import Comparison
from xferbench.compare.side import Case, Side
from xferbench.results import nixlbench_table
from xferbench.views.hardware import describe_setup
from xferbench.views.kinds import view_of
from xferbench.views.sheet import Sheet
from xferbench.views.text import MISSING, counted, format_number
from xferbench.views.view import Option

_CHECK_VERDICTS = ("below", "unmeasured", "skipped", "met")
_NAMED_FILES = 3


@dataclass(frozen=True)
class Section:
    title: str
    sheet: Sheet
    ranks: list[int]  # of each row, lowest for the worst


def describe_sides(comparison: Comparison) -> list[str]:
    sides = (("BASE", comparison.base), ("NEW", comparison.new))
    return [f"{name}: {_describe(side)}" for name, side in sides if side]


def _describe(side: Side) -> str:
    names = list(dict.fromkeys(f"{path} ({run.label})" if run.label else str(path) for path, run in side.runs))
    more = f" and {len(names) - _NAMED_FILES} more" if names[_NAMED_FILES:] else ""
    last = max((run for _, run in side.runs), key=lambda run: run.started)
    setup = ["nixlbench table"] if nixlbench_table.is_table(last) else describe_setup(last)
    return "; ".join([", ".join(names[:_NAMED_FILES]) + more, *setup])


def tallies(comparison: Comparison) -> list[str]:
    def tally(items: Sequence[Change | Check], order: Sequence[str]) -> str:
        counts = Counter(item.verdict for item in items)
        return ", ".join(f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict])

    lines = []
    if changes := comparison.changes:
        threshold = f" (threshold {comparison.threshold_percent:g}%)" if comparison.base else ""
        lines.append(f"{counted(len(changes), 'point')}: {tally(changes, VERDICTS)}{threshold}")
    if checks := comparison.checks:
        lines.append(f"{counted(len(checks), 'floor check')}: {tally(checks, _CHECK_VERDICTS)}")
    return lines


def outcome(comparison: Comparison) -> str:
    if comparison.failures:
        return "FAILED"
    compared = [change for change in comparison.changes if change.change_percent is not None]
    if compared and all(change.verdict == "unclear" for change in compared):
        return "PASSED, but no point could be called faster, slower or the same"
    return "PASSED"


def sections(comparison: Comparison) -> Iterator[Section]:
    for kind in dict.fromkeys(change.case.kind for change in comparison.changes):
        yield _change_section(kind, [change for change in comparison.changes if change.case.kind == kind])
    if comparison.checks:
        yield _floor_section(comparison.checks, comparison.new.cases)


def _change_section(kind: str, changes: Sequence[Change]) -> Section:
    view = view_of(kind)
    points = [case.points[0] for change in changes for case in (change.base, change.new) if case]
    options = [option for option in view.options if option.always_column or len(option.values(points)) > 1]
    unit = view.headline.unit
    figures = (f"base {unit}", f"new {unit}", "speed", "margin", "repeats", "verdict", "note")
    sheet = Sheet(
        [*(option.title for option in options), *figures],
        [[*(_option_cell(option, change) for option in options), *_figures(change)] for change in changes],
        left=frozenset({"verdict", "note", *(option.title for option in options if option.number is None)}),
    )
    title = ": ".join(filter(None, [kind, view.constants(points, without=options)]))
    return Section(title, sheet, [VERDICTS.index(change.verdict) for change in changes])


def _option_cell(option: Option[Any], change: Change) -> str:
    return " vs ".join(option.values([case.points[0] for case in (change.base, change.new) if case]))


def _figures(change: Change) -> list[str]:
    percent, margin = change.change_percent, change.margin_percent
    return [
        format_number(figure_of(change.base)),
        format_number(figure_of(change.new)),
        MISSING if percent is None else f"{percent:+z.1f}%",
        MISSING if margin is None else f"{margin:.1f}%",
        f"{repeats_of(change.base)}/{repeats_of(change.new)}",
        change.verdict.upper() if change.verdict in ("failed", "slower") else change.verdict,
        change.note,
    ]


def _floor_section(checks: Sequence[Check], cases: Sequence[Case]) -> Section:
    name_of = _case_namer(cases)
    rows = [
        [
            check.floor.name,
            name_of(check.case) if check.case else MISSING,
            f"{check.floor.minimums[check.unit]:g}",
            format_number(check.value),
            check.unit,
            check.verdict.upper() if check.verdict in ("below", "unmeasured") else check.verdict,
            check.note,
        ]
        for check in checks
    ]
    titles = ("floor", "point", "least", "found", "unit", "verdict", "note")
    sheet = Sheet(titles, rows, left=frozenset(titles) - {"least", "found"})
    return Section("floors", sheet, [_CHECK_VERDICTS.index(check.verdict) for check in checks])


def _case_namer(cases: Sequence[Case]) -> Callable[[Case], str]:
    """Names a case by what sets it apart from the others of its kind."""
    kinds = dict.fromkeys(case.kind for case in cases)
    varying = {kind: view_of(kind).varying([case.points[0] for case in cases if case.kind == kind]) for kind in kinds}

    def name_of(case: Case) -> str:
        parts = [option.phrase.format(option.text(case.points[0])) for option in varying[case.kind]]
        return ", ".join(parts if parts and len(kinds) == 1 else [case.kind, *parts])

    return name_of
