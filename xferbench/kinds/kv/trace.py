"""Reads when requests came and how long their prompts were, from a trace in JSON Lines or CSV."""

import array
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
import numpy as np
from numpy.typing import NDArray

from xferbench import files
from xferbench.errors import UsageError
from xferbench.units import GIB

MAX_TRACE_BYTES = 2 * GIB
MAX_PROMPT_TOKENS = 1 << 30
_MAX_TIME_S = 1e18  # room for a clock in nanoseconds, whose trace --rate can stretch
_MAX_TITLE_LINES = 20
UNITS_PER_S = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# These name the columns of time and length in the traces of Azure, Mooncake, BurstGPT and Vidur.
_COLUMNS = (
    ("timestamp", "contexttokens"),
    ("timestamp", "inputlength"),
    ("timestamp", "requesttokens"),
    ("arrivedat", "numprefilltokens"),
)
_NAMES_OF_TRACES_IN_SECONDS = {"parentchatid", "requesttokens", "arrivedat"}  # Qwen-Bailian, BurstGPT and Vidur
_FORMATS = (
    "expected Mooncake's JSON Lines, with timestamp and input_length, or a CSV with those columns, or with "
    "TIMESTAMP and ContextTokens, Timestamp and Request tokens, or arrived_at and num_prefill_tokens"
)

Clock = Callable[[float], float]  # turns a line's time into seconds
Rows = Iterator[tuple[float, float]]  # each request's time in seconds and prompt tokens


@dataclass(frozen=True, eq=False)
class Trace:
    seconds: NDArray[np.float64]  # each request's arrival time, ascending from 0
    tokens: NDArray[np.int64]

    @property
    def per_s(self) -> float:
        return (len(self.seconds) - 1) / float(self.seconds[-1])


class _JsonRequest(msgspec.Struct):
    timestamp: float
    input_length: float


def read_trace(path: str, time_unit: str | None = None, warn: Callable[[str], None] = warnings.warn) -> Trace:
    text = files.read_text(path, "trace", MAX_TRACE_BYTES)
    number = 0  # of the line that was read last, which is the one that an error is about

    def lines() -> Iterator[str]:
        nonlocal number
        for match in re.finditer(r".*\n|.+", text):
            number += 1
            if match[0].strip():
                yield match[0]

    all_seconds, all_tokens = array.array("d"), array.array("q")
    try:
        for seconds, tokens in _rows(lines(), time_unit, warn):
            if not (0 <= tokens <= MAX_PROMPT_TOKENS and tokens % 1 == 0):
                raise UsageError(f"a prompt has from 0 to {MAX_PROMPT_TOKENS} whole tokens, not {tokens:g}")
            if not abs(seconds) <= _MAX_TIME_S:
                raise UsageError(f"{seconds:g} is no time; times lie within {_MAX_TIME_S:g} seconds of 0")
            if tokens:  # an empty prompt has no cache to move
                all_seconds.append(seconds)
                all_tokens.append(int(tokens))
    except UsageError as error:
        raise UsageError(f"trace {path}, line {number}: {str(error)[:200]}") from None
    if not all_seconds:
        raise UsageError(f"trace {path} holds no requests; {_FORMATS}")
    order = np.argsort(all_seconds, kind="stable")
    # Times are rounded to nanoseconds, because a tinier gap could make the rate overflow.
    ascending = np.round(np.asarray(all_seconds)[order] - all_seconds[order[0]], 9)
    if not ascending[-1]:
        raise UsageError(f"trace {path} has no rate, since all its requests come at the same time")
    return Trace(ascending, np.asarray(all_tokens)[order])


def _rows(lines: Iterator[str], given_unit: str | None, warn: Callable[[str], None]) -> Rows:
    """Detects the trace's format and returns its requests. Lines above the first request or the header are skipped."""
    for line in itertools.islice(lines, _MAX_TITLE_LINES):
        if line.lstrip().startswith(("{", "[{")):
            names = [_letters(key) for key in re.findall(r'"(\w+)"\s*:', line)]
            return _json_rows(itertools.chain([line], lines), _clock(names, given_unit, warn))
        for separator in files.separators_in(line):
            names = [_letters(cell) for cell in files.split_cells(line, separator)]
            for time_name, length_name in _COLUMNS:
                if time_name in names and length_name in names:
                    columns = names.index(time_name), names.index(length_name)
                    return _table_rows(lines, separator, len(names), columns, _clock(names, given_unit, warn))
    return iter(())


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _clock(names: list[str], given_unit: str | None, warn: Callable[[str], None]) -> Clock:
    """Returns the function that turns a time into seconds, by the given unit or else by the trace's field names."""
    if unit := given_unit or ("s" if _NAMES_OF_TRACES_IN_SECONDS & {*names} else None):
        return lambda time: time / UNITS_PER_S[unit]
    is_mooncake = "inputlength" in names
    if is_mooncake and "hashids" not in names:
        warn("the trace's times, unless dates, are read as milliseconds, like Mooncake's; see --trace-time-unit")

    def from_mooncake(time: float) -> float:
        # Mooncake counts whole milliseconds. Other traces borrow its names, with seconds or a Unix clock.
        if not is_mooncake or time % 1 > 0 or 1e9 <= time < 1e10 or time >= 1e14:
            raise UsageError(f"the time {time:g} has no known unit; give --trace-time-unit s, ms, us or ns")
        return time / UNITS_PER_S["ms"]

    return from_mooncake


def _json_rows(lines: Iterator[str], clock: Clock) -> Rows:
    decode = msgspec.json.Decoder(_JsonRequest, strict=False).decode
    for line in lines:
        try:
            request = decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"each line must be one object with timestamp and input_length ({error})") from None
        yield clock(request.timestamp), request.input_length


def _table_rows(lines: Iterator[str], separator: str, width: int, columns: tuple[int, int], clock: Clock) -> Rows:
    for line in lines:
        cells = files.split_cells(line, separator)
        if not any(cells):
            continue
        if len(cells) <= max(columns) or any(cells[width:]):
            raise UsageError(f"it has {len(cells)} cells, and the header has {width}")
        time, length = (cells[column] for column in columns)
        if not re.fullmatch(r"\d{1,18}([.,]0{1,2})?", length):  # 1.000 might be a thousand
            raise UsageError(f"{length!r} is no count of tokens; write plain digits")
        if separator == ";" and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", time):
            raise UsageError(f"the point in {time!r} may separate thousands; write plain digits")
        is_date = re.match(r"\d{4}-", time)
        try:
            value = _date_seconds(time) if is_date else float(time)
        except ValueError:
            examples = "27482.5 or 2023-11-16 18:15:46.68; a spreadsheet may have changed it"
            raise UsageError(f"{time!r} is no time like {examples}") from None
        yield value if is_date else clock(value), float(length.replace(",", "."))


def _date_seconds(text: str) -> float:
    """Returns an ISO date as Unix time. One without a zone counts as UTC, so that summer time cannot distort it."""
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
