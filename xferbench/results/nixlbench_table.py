"""Reads what nixlbench printed, with any log lines around it, as sweep results."""

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Any

from xferbench.errors import UsageError
from xferbench.results.model import Latency, Result, SweepPoint
from xferbench.system.facts import Build
from xferbench.traits import Traits

TOOL = "nixlbench"
UNKNOWN = "unknown"  # stands for a point's op and memory types when the table has no banner

_BLOCK, _BATCH, _RATE, _TOTAL_RATE = "block size (b)", "batch size", "b/w (gb/sec)", "aggregate b/w (gb/sec)"
_HEADER = re.compile(r"block\s+size\s+\(b\)[\s|]+batch\s+size", re.IGNORECASE)
_TITLE = re.compile(r"batch size|\w[^()|]{0,40}\([^()]{1,20}\)")
_OPTION = re.compile(r"\(--(\w{1,40})=[^()]{0,200}\)\s*:\s*(\S{1,100})")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_NUMBER = re.compile(r"\d{1,20}(\.\d*)?(e[-+]?\d{1,2})?", re.IGNORECASE | re.ASCII)
# These backends write to storage, although nixlbench's banner still names a target memory type.
_STORAGE_BACKENDS = ("posix", "gds", "gds_mt", "hf3fs", "obj", "gusli", "azure_blob", "infinia", "file")
_LAYOUTS = {"blockaligned": "scattered", "bytealigned": "unaligned"}
# The banner also prints storage keys and addresses, so only these are kept.
_KEPT_OPTIONS = (
    "worker_type", "backend", "enable_pt", "progress_threads", "enable_vmm", "recreate_xfer", "reregister_mem",
    "prepared_xfer", "pipeline_depth", "use_hugepages", "initiator_seg_type", "target_seg_type", "scheme", "mode",
    "op_type", "total_buffer_size", "num_initiator_dev", "num_target_dev", "start_block_size", "max_block_size",
    "start_batch_size", "max_batch_size", "num_iter", "warmup_iter", "num_threads", "use_device_api",
    "storage_enable_direct", "posix_api_type", "num_files", "device_list", "randomize_location_mode",
)  # fmt: skip


class _Prefix:
    """The text that a launcher puts before each line, such as a rank. It is counted in words, as its width varies."""

    def __init__(self, text: str) -> None:
        self._separator = text[-1] if text and not text[-1].isalnum() else " "  # as in "[1,0]<stdout>:4096"
        self._words = self.split(text)
        self.trailing_numbers = len(list(itertools.takewhile(_is_number, reversed(self._words))))
        del self._words[len(self._words) - self.trailing_numbers :]

    def split(self, line: str) -> list[str]:
        return line.replace("|", " ").replace(self._separator, " ").split()

    def fits(self, words: list[str]) -> bool:
        """Whether a line's words before its numbers can be such a prefix. Padding, as in "[ 9.5]", may add a word."""
        if not words or not self._words:
            return not words
        extra = abs(len(words) - len(self._words))
        return extra == 0 or (extra == 1 and words[-1][-1] == self._words[-1][-1])


@dataclass
class _PrintedTable:
    options: dict[str, str]
    titles: list[str]
    prefix: _Prefix
    points: list[SweepPoint] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None

    def count(self, option: str) -> int:
        value = self.options.get(option, "")
        return int(value) if value.isdecimal() else 1


def holds_table(text: str) -> bool:
    return _HEADER.search(text) is not None


def parse(text: str, name: str) -> list[Result[Any]]:
    """Returns one result for each table in `text`. `name` is the file's name, for error messages."""
    tables: list[_PrintedTable] = []
    options: dict[str, str] = {}
    for number, line in enumerate(_COLOUR.sub("", text).split("\n"), 1):
        if header := _HEADER.search(line):
            titles = _TITLE.findall(" ".join(line[header.start() :].lower().split()))
            if _RATE not in titles:
                raise UsageError(f"{name}, line {number}: this nixlbench table has no column 'B/W (GB/Sec)'")
            tables.append(_PrintedTable(options, titles, _Prefix(line[: header.start()])))
            options = {}
        elif option := _OPTION.search(line):
            if option[1].lower() in _KEPT_OPTIONS:
                options[option[1].lower()] = option[2]
        elif tables and "consistency check failed" in line.lower():
            tables[-1].error = f"nixlbench's consistency check failed (line {number})"
        elif tables:
            _read_row(tables[-1], line, number)
    if not any(table.points for table in tables):
        raise UsageError(f"{name} has the heading of a nixlbench table, but no row that can be read")
    return [_result(table) for table in tables]


def _read_row(table: _PrintedTable, line: str, number: int) -> None:
    words = table.prefix.split(line)
    is_like_a_row, start = False, 0
    for is_number, group in itertools.groupby(words, _is_number):
        run = list(group)
        if is_number:
            cells = run[table.prefix.trailing_numbers :]
            is_in_place = table.prefix.fits(words[:start])
            if is_in_place and (row := _numbers(cells, table.titles)) is not None:
                table.points.append(_point(table, row))
                return
            is_like_a_row |= len(cells) >= (2 if is_in_place else len(table.titles) - 1)
        start += len(run)
    if is_like_a_row:
        table.warnings.append(f"line {number} is left out: it starts like a row, but is cut off or garbled")


def _is_number(word: str) -> bool:
    return _NUMBER.fullmatch(word) is not None


def _numbers(cells: list[str], titles: list[str]) -> dict[str, float] | None:
    # Another process's log line may follow on the same line, but a further number means that columns have slipped.
    if len(cells) != len(titles) or not (cells[0] + cells[1]).isdecimal():
        return None
    row = dict(zip(titles, map(float, cells), strict=False))
    # In the older layout the rate comes last, where a cut would shorten it unnoticed.
    gib_per_s = row.get("b/w (gib/sec)")
    is_whole = gib_per_s is None or math.isclose(gib_per_s * 2**30 / 1e9, row[_RATE], rel_tol=0.01)
    return row if is_whole and row[_BLOCK] and row[_BATCH] else None


def _point(table: _PrintedTable, row: dict[str, float]) -> SweepPoint:
    options = {name: value.lower() for name, value in table.options.items()}
    backend = table.options.get("backend") or table.options.get("worker_type", "")
    is_storage = backend.lower() in _STORAGE_BACKENDS
    several_devices = table.count("num_initiator_dev") * table.count("num_target_dev") > 1
    renewals = {"reregister_mem": "register", "recreate_xfer": "prepare"}
    return SweepPoint(
        backend=f"{TOOL} {backend}".strip(),
        traits=Traits(over_rdma=backend.lower() == "libfabric"),
        op=options.get("op_type", UNKNOWN),
        initiator_seg=options.get("initiator_seg_type", UNKNOWN),
        target_seg="file" if is_storage else options.get("target_seg_type", UNKNOWN),
        scheme=options.get("scheme") if several_devices and not is_storage else None,
        block_bytes=int(row[_BLOCK]),
        batch=int(row[_BATCH]),
        layout=_LAYOUTS.get(options.get("randomize_location_mode", ""), "contiguous"),
        cache="hot",  # nixlbench moves the same blocks every time
        threads=table.count("num_threads") * (table.count("num_initiator_dev") if is_storage else 1),
        depth=table.count("pipeline_depth"),
        renew=next((renew for option, renew in renewals.items() if options.get(option) == "1"), None),
        bandwidth_gb_s=row.get(_TOTAL_RATE, row[_RATE]),
        latency_us=_latency(row),
        prepare_us=row.get("avg prep (us)"),
        post_us=row.get("avg post (us)"),
    )


def _latency(row: dict[str, float]) -> Latency | None:
    """Returns one transfer's mean latency: its post plus its wait, or else `Avg Lat.` (per block) times the batch."""
    if "avg post (us)" in row and "avg tx (us)" in row:
        mean_us = row["avg post (us)"] + row["avg tx (us)"]
    else:
        mean_us = row.get("avg lat. (us)", 0.0) * row[_BATCH]
    return Latency(samples=0, mean=mean_us) if mean_us else None


def _result(table: _PrintedTable) -> Result[Any]:
    last = table.points[-1] if table.points else None
    sizes = {"max_block_size": last.block_bytes, "max_batch_size": last.batch} if last else {}
    if last is None or any(2 * size <= table.count(option) for option, size in sizes.items()):
        table.warnings.append("the table ends before its sweep does")
    if not table.options:
        table.warnings.append("the table has no banner, so its backend, operation and memory types are unknown")
    if table.error:
        for point in table.points:  # the message does not say which row it is about
            point.status, point.reason = "failed", table.error
    return Result(
        kind="sweep",
        status="failed" if table.error else "ok",
        error=table.error,
        command=[TOOL, *(f"--{name}={value}" for name, value in table.options.items())],
        options=as_sweep_options({name: [value] for name, value in table.options.items()}),
        started="undated",
        build=Build(version="", mode=UNKNOWN),
        warnings=table.warnings,
        points=table.points,
        from_table=True,
    )


def as_sweep_options(flags: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns nixlbench's flags as a result records them, under the sweep's names."""
    options = dict(flags)
    options.pop("total_buffer_size", None)  # in nixlbench it only reserves memory, and changes no figure
    if vmm := options.pop("enable_vmm", None):
        options["vram_allocator"] = ["vmm" if vmm[-1].lower() in ("1", "true") else "plain"]
    return options
