"""Renders blocks as plain text, with control characters spelled out. Plots, maps and columns are left out."""

from collections.abc import Iterable, Iterator

from xferbench.present.blocks import Block, Facts, Heading, Lines, Paragraph, TableBlock, VerdictBlock
from xferbench.present.text import printable


def render_text(blocks: Iterable[Block]) -> str:
    text = ""
    for block in blocks:
        if lines := list(map(printable, _lines(block))):
            introduces_next = isinstance(block, Heading) or (isinstance(block, Paragraph) and block.style == "summary")
            text += "\n".join(lines) + ("\n" if introduces_next else "\n\n")
    return text.rstrip("\n") + "\n"


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Heading(text, level=2):
            yield f"== {text}"
        case Heading(text, level=3) | Paragraph(text):
            yield text
        case Lines(items):
            yield from items
        case Facts(texts_by_topic):
            width = max(map(len, texts_by_topic), default=0)
            for topic, texts in texts_by_topic.items():
                yield from (f"  {'' if index else topic:<{width}}  {text}" for index, text in enumerate(texts))
        case TableBlock(table, notes):
            yield from (*table.lines(), *notes)
        case VerdictBlock(verdict):
            yield from verdict.lines()
