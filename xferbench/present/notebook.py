"""Shows results in Python and Jupyter. `Result` and `Point`, being in a lower layer, load these by name."""

import html
from collections import Counter
from typing import TYPE_CHECKING, Any

from xferbench.errors import Unavailable
from xferbench.present.spreadsheet import tabulate
from xferbench.present.table import format_table
from xferbench.present.text import counted, format_number, printable
from xferbench.present.verdict import word_verdict
from xferbench.present.view import view_of
from xferbench.results.kinds import KINDS
from xferbench.results.model import Point, Result

if TYPE_CHECKING:
    import pandas

_MAX_QUOTED_CHARACTERS = 120
_MAX_TABLE_LINES = 300


def describe_result(result: Result[Any]) -> str:
    label = f" {_quoted(result.label)}" if result.label else ""
    parts = [result.status, counted(len(result.points), "point")]
    parts += [f"{count} {state}" for state, count in Counter(p.status for p in result.points).items() if state != "ok"]
    parts += [counted(len(result.suspects), "suspect")] if result.suspects else []
    parts += [_quoted(result.error)] if result.error else []
    return printable(f"<Result {result.kind}{label}: {', '.join(parts)}>")


def describe_point(point: Point) -> str:
    name = type(point).__name__
    kind = next((name for name, kind in KINDS.loadable().items() if kind.point is type(point)), None)
    if kind is None:
        return f"<{name}: {point.status}>"
    view = view_of(kind)
    if point.status != "ok":
        outcome = point.status + (f", {_quoted(point.reason)}" if point.reason else "")
    elif (value := view.headline.value(point)) is None:
        outcome = "not measured"
    else:
        outcome = f"{format_number(value)} {view.headline.unit}" + ("" if point.verified else ", not verified")
    return printable(f"<{name} {view.constants([point])}: {outcome}>")


def format_html(result: Result[Any]) -> str:
    """Returns as HTML what the command prints: the table with its notes, and the verdict."""
    lines = format_table(result).splitlines() if result.points else []
    if hidden := len(lines[_MAX_TABLE_LINES:]):
        lines[_MAX_TABLE_LINES:] = [f"and {counted(hidden, 'more line')}; to_dataframe() has every point"]
    lines += ["", *word_verdict(result).lines(with_headlines=False)]
    lines += [printable(f"warning: {warning}") for warning in result.warnings]
    lines += [printable(f"error: {result.error}")] if result.error else []
    text = html.escape("\n".join(lines))
    # Jupyter typesets what stands between dollar signs, except within `pre`.
    return f'<pre style="white-space: pre; overflow-x: auto">{text}</pre>'


def to_dataframe(result: Result[Any]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise Unavailable(f"a DataFrame needs pandas ({error}); run `pip install pandas`") from error
    names, rows = tabulate([result])
    return pandas.DataFrame(rows, columns=names)


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _MAX_QUOTED_CHARACTERS else text[:_MAX_QUOTED_CHARACTERS] + "...")
