"""Lays a report out as a list of blocks."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec import structs

from xferbench.judge.fleet import suspect_part
from xferbench.judge.fleet_retest import hosts_of, may_pass_through
from xferbench.judge.parts import host_name, name_in_fleet
from xferbench.present import blocks
from xferbench.present.blocks import Block, Facts, Heading, Lines, Paragraph, RichCell, TableBlock
from xferbench.present.compare import sections
from xferbench.present.hardware import describe_machines, describe_nic
from xferbench.present.markdown import render_markdown
from xferbench.present.report.content import Report
from xferbench.present.report.overlays import Overlay
from xferbench.present.report.plots import Plots, draw_plots
from xferbench.present.report.runs import RecordedRun
from xferbench.present.table import Table, format_table
from xferbench.present.terminal import render_text
from xferbench.present.text import TextTable, counted
from xferbench.present.topology import topology_blocks
from xferbench.present.view import Grid
from xferbench.results.link_limits import find_port

_OVERVIEW_TITLES = ("recorded", "kind", "name", "commit", "hardware", "verdict")
_MAX_SUSPECTS = 6
_MAX_DRAWN_HOSTS = 4
_MAX_HEAT_MAPS = 16
_MAX_HEAT_MAP_CELLS = 4096
_MAX_UNFOLDED_ROWS = 32
_MAX_UNFOLDED_ROWS_OF_ONLY_RUN = 200


def format_text(report: Report) -> str:
    return render_text(_blocks(report, {}, is_brief=True))


def format_markdown(report: Report) -> str:
    return render_markdown(_blocks(report, {}))


def format_page(report: Report) -> str:
    from xferbench.present.page import render_html

    return render_html(_blocks(report, draw_plots(report)))


def _blocks(report: Report, plots: Plots, is_brief: bool = False) -> Iterator[Block]:
    """Yields the report's blocks. A brief one has no heat maps or machines, and the points as `run` prints them."""
    has_several = len(report.runs) > 1
    anchors = {run: f"run{number}" for number, run in enumerate(report.in_full)}
    title = counted(len(report.runs), "recorded run") if has_several else report.runs[0].title
    yield Heading(f"xferbench report: {title}", 1)
    if has_several:
        yield _overview(report.runs, anchors)
    yield from map(Paragraph, report.notes)
    if report.histories:
        yield blocks.Anchor("Trends over these runs", "trend0")
    for overlay in report.overlays:
        yield from _differences(overlay, plots)
    for run in report.in_full:
        if has_several or is_brief:
            yield Heading(run.title, 2, anchors[run])
        recorded = f"Recorded on {run.date}, on {run.hardware}; not measured now."
        verdict = blocks.VerdictBlock(run.verdict, list(filter(None, [run.result.error, recorded])))
        if is_brief:
            yield from (_facts(run), verdict, Lines(format_table(run.result).splitlines() if run.result.points else []))
            continue
        yield from (verdict, *_suspects(run), *_topologies(run), *plots.get(run, ()), *_heat_maps(run))
        yield from _points(run, _MAX_UNFOLDED_ROWS if has_several else _MAX_UNFOLDED_ROWS_OF_ONLY_RUN)
        yield from (Heading("The run"), _facts(run))
        machines = describe_machines(run.result.hosts)
        yield blocks.Columns([[Heading(f"Machine: {roles}"), Facts(facts)] for roles, facts in machines.items()])
    for number, history in enumerate(report.histories):
        yield from (Heading(f"Trend: {history.title}", 2, f"trend{number}"), Paragraph(history.scope), history.trends)


def _overview(runs: Sequence[RecordedRun], anchors: dict[RecordedRun, str]) -> TableBlock:
    rows, rich_cells = [], {}
    for index, run in enumerate(runs):
        rows.append([run.date, run.result.kind, run.name, run.commit, run.hardware, run.verdict.summary])
        rich_cells[index, _OVERVIEW_TITLES.index("name")] = RichCell(run.name, anchors.get(run, ""))
        rich_cells[index, _OVERVIEW_TITLES.index("verdict")] = RichCell(run.verdict.summary, verdict=run.verdict)
    table = TextTable(_OVERVIEW_TITLES, rows, left=_OVERVIEW_TITLES, under={"hardware", "verdict"})
    return TableBlock(table, rich_cells=rich_cells)


def _differences(overlay: Overlay, plots: Plots) -> Iterator[Block]:
    """Yields the overlay's plot, and what `compare` finds in the cases that the newest run shares with each other."""
    kind = overlay.runs[0].result.kind
    yield Heading(f"Difference: {kind}, {counted(len(overlay.runs), 'run')} of the same cases", 2)
    if overlay.left_out:
        yield Paragraph(f"Left out: {counted(overlay.left_out, 'more run')} of these cases.")
    yield from plots.get(overlay, ())
    for name, comparison in zip(overlay.names, overlay.comparisons, strict=False):
        in_both = [change for change in comparison.changes if change.base and change.new and change.case.kind == kind]
        section = sections.change_section(kind, in_both)
        warnings = [f"compare warns: {warning}" for warning in comparison.warnings]
        rows = len(section.table.rows)
        yield Heading(f"{overlay.names[-1]} against {name}")
        yield Paragraph(sections.summary_lines(comparison)[0], "summary")
        yield Lines([*sections.describe_sides(comparison), *warnings, section.title])
        yield TableBlock(section.table, summary=f"{rows} in the table", is_folded=rows > _MAX_UNFOLDED_ROWS)


def _facts(run: RecordedRun) -> Facts:
    facts = {
        "recorded": f"on {run.date}; not measured now",
        "commit": run.commit,
        "hardware": run.hardware,
        "build": run.build_mode,
        "shape": run.view.constants(run.measured or run.result.points),
        "file": str(run.path),
        "CI": run.result.ci_url,
        "error": run.result.error,
        "warnings": "; ".join(run.result.warnings),
        "command": shlex.join(run.result.command),
    }
    texts = {topic: [text] for topic, text in facts.items() if text}
    url = run.result.ci_url or ""
    is_link = url.startswith(("https://", "http://")) and url.isprintable()  # `javascript:` must not become a link.
    return Facts(texts, {"command": "code", "CI": "link"} if is_link else {"command": "code"})


def _suspects(run: RecordedRun) -> Iterator[Block]:
    """Yields for each suspect the description of its host, or the hosts behind it, and then its slowest points."""
    result, hosts = run.result, {host.hostname: host for host in run.result.hosts}
    for suspect in result.suspects[:_MAX_SUSPECTS]:
        facts = {} if suspect.host else {"hosts": [", ".join(hosts_of(suspect)) or "all"]}
        if host := hosts.get(suspect.host or ""):
            if port := find_port(host, suspect.nic) if suspect.nic else None:
                facts["NIC"] = [describe_nic(port)]
            facts |= next(iter(describe_machines([host]).values()))
        points = [point for point in result.points if may_pass_through(point, suspect)]
        yield from (Heading(f"Suspect: {name_in_fleet(suspect_part(suspect, hosts))}"), Facts(facts))
        if points:
            yield TableBlock(Table.of(structs.replace(result, points=points)).sheet())
    if left_out := len(result.suspects[_MAX_SUSPECTS:]):
        yield Paragraph(f"The verdict above also names the other {left_out}.")


def _topologies(run: RecordedRun) -> Iterator[Block]:
    """Yields the parts of each host that has a failed one, or of the only host if the run set out to test them all."""
    verdict = run.verdict.verdict
    hosts = {host_name(host): host for host in reversed(run.result.hosts)}
    failed = {part.host for part in verdict.parts if part.status == "fail"}
    shown = [name for name in hosts if name in failed or run.result.kind == "check"]
    for name in sorted(shown)[:_MAX_DRAWN_HOSTS]:
        yield from topology_blocks(hosts[name], verdict)


def _heat_maps(run: RecordedRun) -> Iterator[Block]:
    view = run.view
    grids = view.grids_of(run.result)
    if not grids and (axes := view.map_axes) and all(axis.varies(run.measured) for axis in axes):
        groups = view.groups(run.measured, axes)
        grids = [Grid.of(points, *axes, view.headline, name) for name, points in groups.items()]
    shown = [grid for grid in grids if len(grid.rows) * len(grid.columns) <= _MAX_HEAT_MAP_CELLS][:_MAX_HEAT_MAPS]
    if grids:
        yield Heading("Heat maps")
    for unit in sorted({grid.unit for grid in shown}):
        yield blocks.HeatMaps([grid for grid in shown if grid.unit == unit])
    if left_out := len(grids) - len(shown):
        yield Paragraph(f"{left_out} more are too many or too large to show. The table has their figures.")


def _points(run: RecordedRun, max_unfolded_rows: int) -> Iterator[Block]:
    points = Table.of(run.result)
    yield Heading("Points")
    if rows := len((table := points.sheet()).rows):
        summary = ": ".join(filter(None, [f"{rows} in the table", points.constants]))
        yield TableBlock(table, summary=summary, is_folded=rows > max_unfolded_rows)
    yield from map(Paragraph, points.notes())
    yield Lines([f"{cases}: {reason}" for cases, reason in points.skips()])
