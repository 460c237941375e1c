"""Results as CSV: one row a point, with every field."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import msgspec.inspect

from xferbench.present.text import printable
from xferbench.results.kinds import KINDS
from xferbench.results.model import Point, Result

_FORMULA_STARTS = ("=", "+", "-", "@")


def format_csv(results: Sequence[Result[Any]]) -> str:
    return format_rows(*tabulate(results))


def tabulate(results: Sequence[Result[Any]]) -> tuple[list[str], list[dict[str, Any]]]:
    """Returns the columns' names, and one row for each point."""
    names: dict[str, None] = {}
    rows = []
    for result in results:
        run = _run_fields(result)
        rows += [dict(_flatten(_point_fields(point))) | run for point in (*result.points, *result.groups)]
        # The columns come from the point's type, so that they do not depend on what was measured.
        names |= dict.fromkeys([*_declared(msgspec.inspect.type_info(KINDS[result.kind].point)), *run])
    names |= dict.fromkeys(name for row in rows for name in row)
    return list(names), rows


def format_rows(names: Sequence[str], rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _point_fields(point: Point) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(point)
    if timeline := fields.get("timeline"):  # two columns, not two for each window
        fields["timeline"] = {name: [window[name] for window in timeline] for name in timeline[0]}
    return fields


def _run_fields(result: Result[Any]) -> dict[str, Any]:
    return {
        **{f"run.{name}": getattr(result, name) for name in ("kind", "status", "error", "started", "label", "seed")},
        **{f"run.build.{name}": value for name, value in msgspec.structs.asdict(result.build).items()},
        "run.hostnames": [host.hostname for host in result.hosts],
    }


def _declared(info: msgspec.inspect.Type, name: str = "") -> Iterator[str]:
    """Yields a type's column names, except for dictionaries and lists of structs, where they depend on the content."""
    if isinstance(info, msgspec.inspect.UnionType):
        info = next(member for member in info.types if not isinstance(member, msgspec.inspect.NoneType))
    if isinstance(info, msgspec.inspect.StructType):
        for field in info.fields:
            yield from _declared(field.type, _join(name, field.encode_name))
    elif isinstance(info, msgspec.inspect.ListType):
        if not isinstance(info.item_type, msgspec.inspect.StructType):
            yield name
    elif not isinstance(info, msgspec.inspect.DictType):
        yield name


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, _join(name, key))
    elif value is not None:
        yield name, value


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return printable(msgspec.json.encode(value).decode())
    # Spreadsheets run such text as a formula unless an apostrophe comes first.
    return printable(f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value)
