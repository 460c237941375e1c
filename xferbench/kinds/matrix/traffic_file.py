"""Reads a traffic matrix: kvbench's text form, or CSV as spreadsheets and scripts write it."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from xferbench import files
from xferbench.errors import UsageError
from xferbench.sweep.bounds import MAX_CONNECTIONS
from xferbench.units import MAX_SIZE_BYTES, MIB, format_size, parse_size

MAX_FILE_BYTES = 32 * MIB
MAX_RANKS = 2048

_UNIT = r"[KMGT]I?B?|B"
_PLAIN_NUMBER = re.compile(r"\d{1,20}(?:\.\d{1,20})?(?:E[+-]?\d{1,2})?", re.IGNORECASE)
_SIZE = re.compile(rf"({_PLAIN_NUMBER.pattern}|\d{{1,20}},\d{{1,20}})\s*({_UNIT})?", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:(?:[,'_\xa0\u202f]\d{3}){1,6}|(?:\.\d{3}){2,6})")
_WORDS = re.compile(rf"[^ \t]+(?: (?:{_UNIT})(?![^ \t]))?", re.IGNORECASE)  # keeps "1 MiB" as one word
_SECTION = re.compile(r"\s*\[\s*(rdma|read|write)\s*\][\s,;]*", re.IGNORECASE)
_COMMENT = re.compile(r"^\s*#.*|\s#\s.*")
_NAMED_UNIT = re.compile(
    r"(?<![a-z\d])([KMGT]i?B(?:ytes?)?|(?:kilo|mega|giga|tera|kibi|mebi|gibi|tebi)bytes?|(?<=\bin )[KMGT])(?![a-z\d])",
    re.IGNORECASE,
)
# A comment such as "2 GB in all" does not give the cells' unit, so such amounts are dropped before the search for one.
# An amount after "of" stays, since "in units of 1 GB" does give it.
_AMOUNT = re.compile(r"(?<!of )\b\d[\d.]{0,20} ?[a-z]+", re.IGNORECASE)


@dataclass(frozen=True)
class Cell:
    sender: int
    receiver: int
    size_bytes: int


@dataclass(frozen=True)
class TrafficMatrix:
    ranks: int
    cells: tuple[Cell, ...]  # only the cells above zero, row by row

    @property
    def total_bytes(self) -> int:
        return sum(cell.size_bytes for cell in self.cells)


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]


def read_traffic(path: Path, warn: Callable[[str], None] = warnings.warn) -> TrafficMatrix:
    text = files.read_text(path, "matrix file", MAX_FILE_BYTES)
    if re.search(r"^traffic_patterns?:", text, re.MULTILINE):
        raise UsageError(f"{path} is kvbench's test description; give the matrix_file that it names")
    numbered = enumerate((_COMMENT.sub("", line) for line in text.split("\n")), 1)
    comments = " ; ".join(_AMOUNT.sub("", found) for line in text.split("\n") for found in _COMMENT.findall(line))
    lines = [(number, line) for number, line in numbered if line.strip() and not line.lower().startswith("sep=")]
    lines = _rdma_section(lines, path, warn)
    errors = []
    for separator in _separators([line for _, line in lines]):
        try:
            return _traffic([_Row(number, _split(line, separator)) for number, line in lines], comments)
        except UsageError as error:
            errors.append(error)
    raise UsageError(f"matrix file {path}: {errors[0]}")


def _rdma_section(lines: list[tuple[int, str]], path: Path, warn: Callable[[str], None]) -> list[tuple[int, str]]:
    """Returns the matrix's numbered lines. kvbench's .tp files put them under [rdma], beside traffic to storage."""
    sections: dict[str, list[tuple[int, str]]] = {}
    current = untitled = list[tuple[int, str]]()
    for number, line in lines:
        if not (heading := _SECTION.fullmatch(line)):
            current.append((number, line))
        elif heading[1].lower() in sections:
            raise UsageError(f"matrix file {path}: line {number} starts a second [{heading[1]}]; keep one in a file")
        else:
            current = sections[heading[1].lower()] = []
    matrix = sections.pop("rdma", untitled)
    if storage := " and ".join(f"[{name}]" for name in sections):
        if not matrix:
            raise UsageError(f"matrix file {path} has no [rdma] flows, only traffic to storage under {storage}")
        warn(f"{path}: the traffic to storage under {storage} is left out; only the flows between ranks are measured")
    return matrix


def _separators(lines: list[str]) -> list[str | None]:
    """Returns the separators to try, in order. None stands for any run of blanks."""
    separator = next(iter(files.separators_in(lines[-1], ";\t|,")), None) if lines else None
    # Tabs may merely line cells up, and commas may group digits.
    return [separator, None] if separator in ("\t", ",") else [separator]


def _split(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return [word.strip('"') for word in _WORDS.findall(line)]
    return files.split_cells(line, separator)


def _without_margins(rows: list[_Row]) -> list[_Row]:
    """Drops empty rows and columns, and the empty cells that end a row."""
    filled = [row for row in rows if any(row.cells)]
    columns = {place for row in filled for place, cell in enumerate(row.cells) if cell}
    shifts_ranks = filled != rows[: len(filled)] or columns != set(range(len(columns)))
    is_square = all(len(row.cells) == len(rows) for row in rows)
    if shifts_ranks and is_square and not any(_is_label(cell) for row in filled for cell in row.cells):
        raise UsageError("an empty row or column could be a margin or an idle rank; remove it, or fill it with 0")
    trimmed = [_Row(row.line, [cell for place, cell in enumerate(row.cells) if place in columns]) for row in filled]
    for row in trimmed:
        while not row.cells[-1]:
            row.cells.pop()
    return trimmed


def _traffic(table: list[_Row], comments: str) -> TrafficMatrix:
    rows = _without_labels(_without_margins(table))
    _refuse_unit("a comment", comments, rows)
    ranks = len(rows)
    if not 2 <= ranks <= MAX_RANKS:
        raise UsageError(f"it has {ranks} row(s) of sizes, and needs one for each of 2 to {MAX_RANKS} ranks")
    cells = []
    for sender, row in enumerate(rows):
        lacks_last_diagonal = sender == ranks - 1 and len(row.cells) == ranks - 1
        texts = [*row.cells, ""] if lacks_last_diagonal else row.cells
        if len(texts) != ranks:
            raise UsageError(
                f"line {row.line} has {len(texts)} cell(s), but there are {ranks} rows; "
                "the matrix must be square, with 0 for no traffic"
            )
        for receiver, text in enumerate(texts):
            try:
                size_bytes = 0 if text in ("0", "-") or (sender == receiver and not text) else _size(text)
            except UsageError as error:
                raise UsageError(f"line {row.line}, from rank {sender} to {receiver}: {error}") from None
            if size_bytes:
                cells.append(Cell(sender, receiver, size_bytes))
        if len(cells) > MAX_CONNECTIONS:
            raise UsageError(
                f"it has over {MAX_CONNECTIONS} cells above zero, the most that two processes can run at once; "
                "keep the ranks of the hosts that you measure, or use `xferbench alltoall` under a launcher"
            )
    if not cells:
        raise UsageError("it has no cell above zero")
    return TrafficMatrix(ranks, tuple(cells))


def _is_number(text: str) -> bool:
    """Returns whether the text starts like a number, so that a malformed size is not taken for a label."""
    return bool(re.match(r"[-+.(]?\d|-$", text))


def _is_label(text: str) -> bool:
    return bool(text) and not text.isdecimal() and not _is_number(text)


def _rank_numbers(texts: list[str]) -> list[int]:
    """Returns the texts as integers, or an empty list unless they are whole numbers that all differ."""
    numbers = [int(float(text)) for text in texts if _PLAIN_NUMBER.fullmatch(text) and float(text).is_integer()]
    return numbers if len(set(numbers)) == len(texts) else []


def _is_consecutive(numbers: list[int]) -> bool:
    return bool(numbers) and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _without_labels(rows: list[_Row]) -> list[_Row]:
    """Drops titles, a header, a first column of names, and totals."""
    headings: list[_Row] = []
    for row in rows[:-1]:
        names = [cell for cell in row.cells if cell]
        is_title = _is_label(names[0]) and abs(len(row.cells) - len(rows[-1].cells)) > 1
        if not (is_title or all(map(_is_label, names))):
            break
        headings.append(row)
    body = rows[len(headings) :]
    if len(body) > 2 and _is_numbered_header(body):
        headings.append(body.pop(0))
    header = headings[-1].cells if headings else []
    _refuse_misleading(" ".join(cell for row in headings for cell in row.cells), body)
    names = [row.cells[0] for row in body]
    is_numbered = bool(header and body) and len(body[0].cells) == len(body) + 1 and bool(_rank_numbers(names))
    if not body or not (is_numbered or all(map(_is_label, names))):
        return body
    columns = header[-len(names) :]
    if is_numbered and _rank_numbers(columns):
        columns, names = (list(map(str, _rank_numbers(labels))) for labels in (columns, names))
        if set(columns) != set(names):
            raise UsageError(
                "its first row and column look like labels, but name different ranks; "
                "give each rank a row and a column, or write 0 in the corner if they are sizes"
            )
    if columns != names and sorted(columns) == sorted(names):
        raise UsageError("its rows and its columns name the ranks in different orders")
    return [_Row(row.line, row.cells[1:]) for row in body]


def _is_numbered_header(body: list[_Row]) -> bool:
    """Returns whether the first row holds rank numbers: it is one row too many, or its corner cell is no size."""
    first, down = body[0].cells, _rank_numbers([row.cells[0] for row in body[1:]])
    if len(first) == len(body) - 1:
        across = _rank_numbers(first)
        return _is_consecutive(across) or (bool(across) and across == down)
    across = _rank_numbers(first[1:])
    if _is_number(first[0]) or not across:
        return False
    if first[0] or any(any(row.cells[place : place + 1]) for place, row in enumerate(body)):
        return _is_consecutive(across) or bool(down)
    # The empty corner may be the start of an empty diagonal.
    is_from_start = _is_consecutive(across) and across[0] <= 1
    if not is_from_start and across == down and max(across) < MAX_RANKS:
        raise UsageError("its first row and column could be ranks or sizes; fill the diagonal with 0")
    return is_from_start


def _refuse_misleading(heading: str, body: list[_Row]) -> None:
    """Refuses a list of flows, a row of totals or a unit in the heading, which would each be read as wrong sizes."""
    if re.search(r"\b(src|source|from|sender)\W+(dst|dest\w*|to|receiver|target)\W+(bytes|size)$", heading, re.I):
        raise UsageError("it is a list of flows; write a square matrix, with a row for each sender")
    if body and re.fullmatch(r"(grand )?(totals?|sum|all)", body[-1].cells[0], re.IGNORECASE):
        raise UsageError(f"line {body[-1].line} holds totals; remove them")
    _refuse_unit("its heading", heading, body)


def _refuse_unit(place: str, words: str, body: list[_Row]) -> None:
    unit = _NAMED_UNIT.search(words)
    if unit and not any(re.search(r"\d\s*[KMGT]", cell, re.IGNORECASE) for row in body for cell in row.cells):
        raise UsageError(f"{place} says {unit[0]}, but plain numbers are bytes; put the unit in each cell, like 4M")


def _size(text: str) -> int:
    if not text:
        raise UsageError("the cell is empty; write 0 for no traffic")
    match = _SIZE.fullmatch(re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text)
    if match is None:
        raise UsageError(f"{text[:40]!r} is not a size; write it like 4096, 4K or 1.5M")
    number, unit_bytes = match[1], parse_size(f"1{match[2] or ''}")
    if re.fullmatch(r"[1-9]\d{0,2}" + ("," if unit_bytes > 1 else "[.]") + r"\d{3}", number):
        raise UsageError(f"{text!r} could be thousands or a fraction; write it without the separator")
    size_bytes = Decimal(number.replace(",", ".")) * unit_bytes
    if size_bytes > MAX_SIZE_BYTES:
        raise UsageError(f"{text!r} is over the limit of {format_size(MAX_SIZE_BYTES)}")
    if size_bytes % 1 and (unit_bytes == 1 or size_bytes < 1):  # 1.37G is rounded down
        raise UsageError(f"{text!r} is not a whole number of bytes")
    return int(size_bytes)
