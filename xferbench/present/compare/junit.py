"""Writes a comparison as JUnit XML, with a test case for each point, series and floor check, and for the gate."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from xferbench.judge.compare.changes import Change
from xferbench.judge.compare.gate import GateResult
from xferbench.present.compare import sections
from xferbench.present.text import format_number, printable


class _Test(NamedTuple):
    suite: str
    name: str
    outcome: str | None  # It is "failure", "error" or "skipped", or None for a pass.
    message: str


def format_junit(comparison: GateResult) -> str:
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
