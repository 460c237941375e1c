"""Plans as a table, JSON or CSV."""

from collections.abc import Callable

from msgspec import structs

from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.plan import KvPlan
from xferbench.kinds.kv.planner import read_plans
from xferbench.present.spreadsheet import format_rows
from xferbench.present.text import counted
from xferbench.results import store
from xferbench.units import format_size


def describe_plans(options: KvOptions, data_format: str, warn: Callable[[str], None]) -> str:
    plans = read_plans(options, warn)
    if data_format == "json":
        return store.encode(plans if len(plans) > 1 else plans[0]).decode()
    if data_format == "csv":
        return format_rows(KvPlan.__struct_fields__, [structs.asdict(plan) for plan in plans])
    rows = [_cells(plan) for plan in plans]
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    titles = {title: title for title in widths}
    lines = ["  ".join(row[title].rjust(width) for title, width in widths.items()) for row in [titles, *rows]]
    first = plans[0]
    scope = "All ranks' cache, by kvbench's formulas" if first.access_pattern else "The cache of the fullest rank"
    return "\n".join([f"{first.model}: {counted(first.layers, 'layer')}, {first.attention}", scope, "", *lines, ""])


def _cells(plan: KvPlan) -> dict[str, str]:
    cells = {
        "dtype": plan.kv_dtype,
        "access": plan.access_pattern,
        "tp": plan.tp,
        "pp": plan.pp,
        "requests": plan.requests,
        "tokens": plan.tokens,
        "page": plan.page_size,
        "block bytes": plan.block_bytes,
        "batch": plan.batch,
        "total": format_size(plan.total_bytes, exact=False),
    }
    return {title: str(value) for title, value in cells.items() if value is not None}
