"""A comparison as a table for the terminal, as Markdown or as JSON."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xferbench.compare import sections
from xferbench.compare.changes import Change, figure_of, repeats_of
from xferbench.compare.floors import Check
from xferbench.compare.gate import Comparison
from xferbench.compare.side import Side
from xferbench.views import markdown
from xferbench.views.text import printable

# GitHub refuses a job summary over 1 MiB.
_MAX_MARKDOWN_ROWS = 500


def format_table(comparison: Comparison) -> str:
    lines = sections.describe_sides(comparison)
    for section in sections.sections(comparison):
        lines += ["", section.title, *section.sheet.lines()]
    lines += ["", *sections.tallies(comparison), sections.outcome(comparison), ""]
    return "\n".join(map(printable, lines))


def format_markdown(comparison: Comparison) -> str:
    lines = [f"## xferbench compare: {sections.outcome(comparison)}", ""]
    lines += [f"- Failure: {markdown.escape(failure)}" for failure in comparison.failures]
    warnings = [f"Warning: {warning}" for warning in comparison.warnings]
    lines += [
        f"- {markdown.escape(line)}"
        for line in (*sections.tallies(comparison), *sections.describe_sides(comparison), *warnings)
    ]
    for section in sections.sections(comparison):
        sheet = section.sheet
        worst_first = [row for _, row in sorted(zip(section.ranks, sheet.rows, strict=True), key=lambda each: each[0])]
        lines += ["", f"### {markdown.escape(section.title)}", ""]
        lines += markdown.table(replace(sheet, rows=worst_first[:_MAX_MARKDOWN_ROWS]))
        if worst_first[_MAX_MARKDOWN_ROWS:]:
            lines += ["", f"These are the worst {_MAX_MARKDOWN_ROWS} of {len(worst_first)} rows; JSON has them all."]
    return "\n".join([*lines, ""])


def format_json(comparison: Comparison) -> str:
    # No key is named "format": by that, a result file is told from others in its folder.
    document = {
        "comparison_format": 1,
        "passed": not comparison.failures,
        "failures": comparison.failures,
        "warnings": comparison.warnings,
        "threshold_percent": comparison.threshold_percent,
        "base_files": _files(comparison.base),
        "new_files": _files(comparison.new),
        "points": list(map(_change_fields, comparison.changes)),
        "floors": list(map(_check_fields, comparison.checks)),
    }
    return json.dumps(document, indent=1) + "\n"


def _files(side: Side | None) -> list[str]:
    return list(dict.fromkeys(str(path) for path, _ in side.runs)) if side else []


def _change_fields(change: Change) -> dict[str, Any]:
    return {
        "kind": change.case.kind,
        "base_case": change.base.identity if change.base else None,
        "new_case": change.new.identity if change.new else None,
        "verdict": change.verdict,
        "unit": change.case.view.headline.unit,
        "base": figure_of(change.base),
        "new": figure_of(change.new),
        "change_percent": change.change_percent,
        "margin_percent": change.margin_percent,
        "base_repeats": repeats_of(change.base),
        "new_repeats": repeats_of(change.new),
        "note": change.note or None,
    }


def _check_fields(check: Check) -> dict[str, Any]:
    return {
        "floor": check.floor.name,
        "kind": check.case.kind if check.case else None,
        "case": check.case.identity if check.case else None,
        "verdict": check.verdict,
        "unit": check.unit,
        "least": check.floor.minimums[check.unit],
        "found": check.value,
        "note": check.note or None,
    }


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "table": format_table,
    "json": format_json,
    "markdown": format_markdown,
}
SUFFIXES = {".txt": "table", ".json": "json", ".md": "markdown"}
