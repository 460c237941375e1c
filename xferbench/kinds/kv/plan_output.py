"""Formats the output of `xferbench kv --plan` as a table, JSON or CSV."""

import itertools
import math
from collections.abc import Callable

from msgspec import structs

from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.plan import KvPlan, LoadPlan
from xferbench.kinds.kv.planner import plan_kv
from xferbench.present.spreadsheet import format_rows
from xferbench.present.text import TextTable, counted, format_number
from xferbench.results import store
from xferbench.units import format_size

_CSV_FIELDS = tuple(name for name in KvPlan.__struct_fields__ if name not in ("groups", "loads"))


def describe_plans(options: KvOptions, data_format: str, warn: Callable[[str], None]) -> str:
    plans = plan_kv(options, warn=warn)
    if data_format == "json":
        return store.encode(plans if len(plans) > 1 else plans[0]).decode()
    if data_format == "csv":
        rows = [
            {name: getattr(plan, name) for name in _CSV_FIELDS} | load
            for plan in plans
            for load in [*map(structs.asdict, plan.loads)] or [{}]
        ]
        return format_rows(tuple(rows[0]), rows)
    by_model = itertools.groupby(plans, lambda plan: plan.model)
    return "\n".join(_describe_model(list(group), options.link_gbit_s) for _, group in by_model)


def _describe_model(plans: list[KvPlan], link_gbit_s: float | None) -> str:
    first, rows = plans[0], [_cells(plan) for plan in plans]
    titles = list(dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row))
    heading, *row_lines = TextTable(titles, [[row.get(title, "") for title in titles] for row in rows]).lines()
    scope = "All ranks' cache" if first.access_pattern else "What the fullest decode rank gets"
    scope += f", following {first.follows}"
    lines = [f"{first.model}: {counted(first.layers, 'layer')}, {first.attention}", scope, "", heading]
    for plan, row_line in zip(plans, row_lines, strict=True):
        lines.append(row_line)
        for group in plan.groups:
            holder, piece = ("layer group", "row") if group.is_packed else ("layer", "page")
            lines.append(
                f"    {group.name}: {counted(group.layers, holder)} x {counted(group.pages, piece)} x "
                f"{group.page_bytes} B = {format_size(group.total_bytes, exact=False)}"
            )
            lines.append(f"        a {piece} is {group.arithmetic}")
        if link_gbit_s:
            least_ms = format_number(plan.total_bytes * 8 / link_gbit_s / 1e6)
            lines.append(f"    at {link_gbit_s:g} Gbit/s this transfer takes at least {least_ms} ms")
        lines += [line for load in plan.loads for line in _describe_load(load, link_gbit_s)]
    return "\n".join([*lines, ""])


def _describe_load(load: LoadPlan, link_gbit_s: float | None) -> list[str]:
    rank, all_ranks = (
        f"{format_number(gb_s)} GB/s ({format_number(8 * gb_s)} Gbit/s)"
        for gb_s in (load.rank_gb_s, load.all_ranks_gb_s)
    )
    lines = [f"    {load.requests_per_s:g} requests/s need {rank} for this rank, and {all_ranks} for all"]
    if link_gbit_s:
        share, ports = 8 * load.rank_gb_s / link_gbit_s, math.ceil(8 * load.all_ranks_gb_s / link_gbit_s)
        fit = f"{share:.1%} of one port" + (", so its queue would grow" if share >= 1 else "")
        lines.append(f"        this rank needs {fit}; all ranks need at least {counted(ports, 'port')}")
    return lines


def _cells(plan: KvPlan) -> dict[str, str]:
    is_mean = len({group.page_bytes for group in plan.groups}) > 1
    cells = {
        "dtype": plan.kv_dtype,
        "access": plan.access_pattern,
        "tp": f"{plan.prefill_tp} to {plan.decode_tp}" if plan.decode_tp else plan.tp,
        "order": plan.kv_layout,
        "pp": plan.pp,
        "requests": plan.requests,
        "tokens": plan.tokens,
        "page": plan.page_size,
        "block bytes": f"mean {plan.block_bytes}" if is_mean else plan.block_bytes,
        "batch": plan.batch,
        "total": format_size(plan.total_bytes, exact=False),
        "request, all ranks": format_size(plan.request_bytes, exact=False),
    }
    return {title: str(value) for title, value in cells.items() if value is not None}
