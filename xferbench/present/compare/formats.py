"""Writes a comparison as a table for the terminal, or as Markdown, JSON or JUnit XML."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from xml.etree import ElementTree

from xferbench.judge.compare.changes import Change, FigureChange, LatencyChange, SeriesChange, repeats_of
from xferbench.judge.compare.fleet_parts import PartChange
from xferbench.judge.compare.floors import FloorCheck
from xferbench.judge.compare.gate import GateResult
from xferbench.judge.compare.pools import PooledCase, RunSet
from xferbench.judge.compare.statistics import Interval
from xferbench.present.blocks import Block, Heading, Lines, TableBlock
from xferbench.present.compare import sections
from xferbench.present.markdown import render_markdown
from xferbench.present.terminal import render_text
from xferbench.present.text import format_number, printable, wrapped

# GitHub refuses a job summary over 1 MiB.
_MAX_MARKDOWN_ROWS = 500


class Comparison(GateResult):
    """What `compare` found: see `outcome`, `failures` and `warnings`. `str()` gives the table."""

    def __repr__(self) -> str:
        verdicts = Counter(change.verdict for change in self.changes)
        parts = self.failures or [
            "passed" if self.passed else self.outcome,
            *(f"{count} {verdict}" for verdict, count in verdicts.items()),
        ]
        return printable(f"<Comparison: {'; '.join(parts)}>")

    def __str__(self) -> str:
        return format_table(self)


def format_table(comparison: GateResult) -> str:
    """Returns the tables and then the outcome, since a terminal shows the end."""
    blocks: list[Block] = [Lines([line for side in sections.describe_sides(comparison) for line in wrapped(side)])]
    for section in sections.sections(comparison):
        blocks += [Heading(section.title), TableBlock(section.table)]
    return render_text([*blocks, Lines([*sections.summary_lines(comparison), sections.outcome(comparison)])])


def format_markdown(comparison: GateResult) -> str:
    """Returns the outcome and then the worst rows, since a CI summary is read from the top."""
    lines = [f"Failure: {failure}" for failure in comparison.failures]
    lines += sections.summary_lines(comparison) + sections.describe_sides(comparison)
    lines += [f"Warning: {warning}" for warning in comparison.warnings]
    blocks: list[Block] = [Heading(f"xferbench compare: {sections.outcome(comparison)}", 2), Lines(lines)]
    for section in sections.sections(comparison):
        blocks += [Heading(section.title), _worst_rows(section)]
    return render_markdown(blocks)


def _worst_rows(section: sections.Section) -> TableBlock:
    rows = [row for _, row in sorted(zip(section.ranks, section.table.rows, strict=True), key=lambda pair: pair[0])]
    note = f"These are the worst {_MAX_MARKDOWN_ROWS} of {len(rows)} rows; JSON has them all."
    shown = rows[:_MAX_MARKDOWN_ROWS]
    return TableBlock(replace(section.table, rows=shown), [note] if len(shown) < len(rows) else [])


def format_json(comparison: GateResult) -> str:
    # No key may be named "format", since that key marks a JSON file as a result file.
    document = {
        "comparison_format": 1,
        "outcome": comparison.outcome,
        "passed": comparison.passed,
        "why_inconclusive": comparison.why_inconclusive,
        "absent_hosts": comparison.absent_hosts,
        "failures": comparison.failures,
        "warnings": comparison.warnings,
        "threshold_percent": comparison.threshold_percent,
        "base_files": _files(comparison.base),
        "new_files": _files(comparison.new),
        "parts": list(map(_part_fields, comparison.parts)),
        "points": [_change_fields(change, comparison.threshold_percent) for change in comparison.changes],
        "routes": [_series_fields(series, comparison.threshold_percent) for series in comparison.series],
        "floors": list(map(_check_fields, comparison.checks)),
    }
    return json.dumps(document, indent=1) + "\n"


def _files(side: RunSet | None) -> list[str]:
    return list(dict.fromkeys(str(path) for path, _ in side.runs)) if side else []


def _interval_fields(interval: Interval | None) -> dict[str, Any]:
    return {"low_percent": interval and interval.low, "high_percent": interval and interval.high}


def _hostnames(case: PooledCase | None) -> list[str]:
    return list(case.hostnames) if case else []


def _part_fields(change: PartChange) -> dict[str, Any]:
    part = {name: getattr(change.part, name) for name in ("host", "kind", "name")}
    names = "verdict", "direction", "base_gb_s", "new_gb_s", "change_percent", "note"
    return part | {name: getattr(change, name) for name in names}


def _series_fields(series: SeriesChange, threshold_percent: float) -> dict[str, Any]:
    return {
        "kind": series.cases[0].kind,
        "route": series.fields,
        "hostnames": _hostnames(series.cases[0]),
        "points": len(series.cases),
        "verdict": series.verdict,
        "change_percent": series.interval and series.interval.change,
        **_interval_fields(series.interval),
        "detectable_loss_percent": series.interval and series.interval.detectable_loss(threshold_percent),
        "latency": series.latency and _latency_fields(series.latency),
    }


def _latency_fields(latency: LatencyChange) -> dict[str, Any]:
    figures = {"statistic": latency.statistic, "base_us": latency.base_us, "new_us": latency.new_us}
    return figures | {"verdict": latency.verdict} | _interval_fields(latency.interval)


def _figure_fields(figure: FigureChange) -> dict[str, Any]:
    fields = {name: getattr(figure, name) for name in ("title", "unit", "base", "new", "verdict")}
    return fields | _interval_fields(figure.interval)


def _change_fields(change: Change, threshold_percent: float) -> dict[str, Any]:
    return {
        "kind": change.case.kind,
        "base_case": change.base.identity if change.base else None,
        "new_case": change.new.identity if change.new else None,
        "verdict": change.verdict,
        "unit": change.case.view.headline.unit,
        "base": change.base and change.base.figure,
        "new": change.new and change.new.figure,
        "change_percent": change.change_percent,
        "margin_percent": change.interval and change.interval.margin(threshold_percent),
        **_interval_fields(change.interval),
        "detectable_loss_percent": change.interval and change.interval.detectable_loss(threshold_percent),
        "latency": change.latency and _latency_fields(change.latency),
        "figures": list(map(_figure_fields, change.figures)),
        "base_hostnames": _hostnames(change.base),
        "new_hostnames": _hostnames(change.new),
        "base_repeats": repeats_of(change.base),
        "new_repeats": repeats_of(change.new),
        "note": change.note or None,
    }


def _check_fields(check: FloorCheck) -> dict[str, Any]:
    return {
        "floor": check.floor.name,
        "kind": check.case.kind if check.case else None,
        "case": check.case.identity if check.case else None,
        "verdict": check.verdict,
        "hostnames": _hostnames(check.case),
        "unit": check.quantity.unit,
        "least": None if check.quantity.is_most else check.bound,
        "most": check.bound if check.quantity.is_most else None,
        "found": check.value,
        "note": check.note or None,
    }


class _Test(NamedTuple):
    suite: str
    name: str
    outcome: str | None  # It is "failure", "error" or "skipped", or None for a pass.
    message: str


def format_junit(comparison: GateResult) -> str:
    """Returns a test case for each point, series and floor check, and one for the gate."""
    root = ElementTree.Element("testsuites", name="xferbench compare")
    suites: dict[str, ElementTree.Element] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for test in _tests(comparison):
        if test.suite not in suites:
            suites[test.suite] = ElementTree.SubElement(root, "testsuite", name=test.suite)
        seen[test.suite, test.name] += 1  # Viewers merge tests of one name, so repeats are numbered.
        name = test.name if (count := seen[test.suite, test.name]) == 1 else f"{test.name} ({count})"
        case = ElementTree.SubElement(
            suites[test.suite], "testcase", classname=f"xferbench.{test.suite}", name=printable(name)
        )
        attributes = {"message": printable(test.message)} if test.outcome else {}
        ElementTree.SubElement(case, test.outcome or "system-out", attributes).text = printable(test.message)
    for element in (root, *suites.values()):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(total, str(len(element.findall(f".//{tag}"))))
    for suite in suites.values():  # junit-10.xsd forbids the `skipped` attribute on the root.
        suite.set("skipped", str(len(suite.findall(".//skipped"))))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True)
    return document.decode() + "\n"


def _tests(comparison: GateResult) -> Iterator[_Test]:
    def outcome(fails: bool, is_judged: bool) -> str | None:
        return "failure" if fails else None if is_judged else "skipped"

    names = sections.CaseNames([*comparison.new.cases, *(change.case for change in comparison.changes)])
    for change in comparison.changes:
        fails = change.verdict in comparison.failing_verdicts
        yield _Test("points", names.case(change.case), outcome(fails, change.is_judged), _describe(change))
    for series in comparison.series:
        message = f"{series.verdict}: speed {sections.describe_interval(series.interval)}; "
        message += f"latency {sections.describe_latency(series)}"
        yield _Test("routes", names.series(series), outcome(series.verdict == "slower", series.is_judged), message)
    for check in comparison.checks:
        unit = check.quantity.unit
        name = ": ".join(filter(None, [f"{check.floor.name} ({unit})", names.case(check.case) if check.case else ""]))
        found = f"{check.verdict}: {format_number(check.value)} against {check.bound:g} {unit}"
        message = "; ".join(filter(None, [found, check.note]))
        yield _Test("floors", name, outcome(check.fails, check.value is not None), message)
    remarks = [sections.outcome(comparison), *comparison.failures, *sections.summary_lines(comparison)]
    remarks += [f"warning: {warning}" for warning in comparison.warnings]
    # An inconclusive comparison is an error, because viewers show a run of skipped tests as green.
    tag = {"pass": None, "fail": "failure", "inconclusive": "error"}[comparison.outcome]
    yield _Test("gate", "gate", tag, "; ".join(remarks))


def _describe(change: Change) -> str:
    before, after = (format_number(case.figure if case else None) for case in (change.base, change.new))
    figures = f"{change.verdict}: {before} to {after} {change.case.view.headline.unit}"
    interval = f"speed {sections.describe_interval(change.interval)}" if change.interval else ""
    return "; ".join(filter(None, [figures, interval, change.note]))


FORMATS: dict[str, Callable[[GateResult], str]] = {
    "table": format_table,
    "json": format_json,
    "markdown": format_markdown,
    "junit": format_junit,
}
SUFFIXES = {".txt": "table", ".json": "json", ".md": "markdown", ".xml": "junit"}
