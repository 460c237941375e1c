"""A report for the terminal."""

from xferbench.present.report.content import Report
from xferbench.present.report.runs import RecordedRun
from xferbench.present.table import format_table


def format_text(report: Report) -> str:
    parts = [overview.lines()] if (overview := report.overview()) else []
    parts += [lines for run in report.in_full for lines in _run_parts(run)]
    parts += [[f"== Trend: {each.title}", each.scope, "", *each.sheet().lines()] for each in report.histories]
    return "\n\n".join("\n".join(lines) for lines in (*parts, report.notes) if lines) + "\n"


def _run_parts(run: RecordedRun) -> list[list[str]]:
    facts = run.facts() | ({"command": run.command} if run.command else {})
    return [
        [f"== {run.result.kind}: {run.name}", *(f"{title:<9} {text}" for title, text in facts.items())],
        run.verdict.lines(),
        format_table(run.result).splitlines() if run.result.points else [],
    ]
