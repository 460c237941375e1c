"""Renders blocks as GitHub-flavoured Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from xferbench.judge.verdict import Finding
from xferbench.present.blocks import (
    Block,
    Columns,
    Facts,
    Heading,
    HeatMaps,
    Lines,
    Paragraph,
    TableBlock,
    VerdictBlock,
)
from xferbench.present.text import TextTable, format_number, printable

# This matches emphasis, links, HTML, tables and maths, and what GitHub turns into a link, a mention or an emoji.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def render_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, _paragraphs(blocks))) + "\n"


def _paragraphs(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Heading(text, level):
                yield f"{'#' * level} {_escape(text)}"
            case Paragraph(text, style):
                yield f"**{_escape(text)}**" if style == "summary" else _escape(text)
            case Lines(items):
                yield "\n".join(f"- {_escape(item)}" for item in items)
            case Facts(texts, styles):
                facts = [(topic, _styled(text, styles.get(topic))) for topic in texts for text in texts[topic]]
                yield "\n".join(f"- {_escape(topic)}: {text}" for topic, text in facts)
            case TableBlock(table, notes):
                yield from (_table(table), *map(_escape, notes))
            case VerdictBlock(verdict):
                yield f"**Verdict: {_escape(verdict.summary)}**"
                yield "\n".join(map(_escape, verdict.fault_lines(bullet="- ")))
                yield from (*map(_escape, verdict.scope), _table(verdict.headlines))
                yield from _paragraphs(verdict.further_findings)
            case Finding(title=title, evidence=evidence, remedy=remedy):
                yield f"**Finding: {_escape(title)}**"
                yield f"- Evidence: {_escape(evidence)}\n- Remedy: {_escape(remedy)}"
            case HeatMaps(grids=grids):
                for grid in grids:
                    rows = [[y, *(format_number(grid.cells.get((y, x))) for x in grid.columns)] for y in grid.rows]
                    yield f"**Map: {_escape(grid.title)} ({_escape(grid.unit)})**"
                    yield _table(TextTable([f"{grid.row_title} \\ {grid.column_title}", *grid.columns], rows))
            case Columns(columns):
                yield from _paragraphs(part for column in columns for part in column)


def _escape(text: str) -> str:
    """Escapes text for use within a line. At a line's start, `-` or `1.` would still begin a list."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _styled(text: str, style: str | None) -> str:
    if style == "link":
        return f"<{quote(text, safe=':/?&=#%@')}>"
    if style == "code":
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
        return f"\n  {fence}\n  {printable(text)}\n  {fence}"
    return _escape(text)


def _table(table: TextTable) -> str:
    header, *rows = (f"| {' | '.join(map(_escape, row))} |" for row in (table.titles, *table.rows))
    rule = "|" + "".join("---|" if title in table.left else "--:|" for title in table.titles)
    return "\n".join([header, rule, *rows]) if rows else ""
