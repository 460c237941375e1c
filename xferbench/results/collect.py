"""Finds the results in files and folders."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from xferbench import files
from xferbench.errors import UsageError
from xferbench.results import nixlbench_table, store
from xferbench.results.model import Result

Source = str | os.PathLike[str] | Result[Any]
Sources = Source | Sequence[Source]

_RESULT_START = '{"format":1,"kind":'
_RESULT_MARKS = (re.compile(r'"format"\s*:\s*\d'), re.compile(r'"kind"\s*:'))
_LOG_SUFFIXES = ("", ".txt", ".log", ".out")


def _refuse(error: UsageError) -> NoReturn:
    raise error


def listed(sources: Sources) -> list[Source]:
    given: list[Source] = [sources] if isinstance(sources, str | os.PathLike | Result) else list(sources)
    if not given:
        raise UsageError("the list of results is empty")
    return given


def collect(
    paths: Iterable[Source],
    on_damaged: Callable[[UsageError], object] = _refuse,
    *,
    tables: bool = False,
    name: str = "result",
) -> list[tuple[Path, Result[Any]]]:
    """Each result once, in the order of `paths`; folders are searched to any depth, by name.

    A named file that is not a result is a UsageError, and so is a folder that holds none. In a folder, hidden and
    foreign files are passed over, and a result that cannot be read goes to `on_damaged`, which raises by default.
    With `tables`, saved nixlbench output counts too, and one file can hold several results.
    A result that is given as such gets `name` and its number in place of a path.
    """
    found: dict[str, list[tuple[Path, Result[Any]]]] = {}
    for number, source in enumerate(paths, 1):
        if isinstance(source, Result):
            found.setdefault(str(id(source)), [(Path(f"{name} {number}"), source)])
            continue
        path = Path(source)
        by_file = dict(_search(path, on_damaged, tables)) if os.path.isdir(path) else {path: _load(path, tables)}
        if not by_file:
            raise UsageError(f"the folder {path} holds no result file")
        for file, results in by_file.items():
            found.setdefault(os.path.realpath(file), [(file, result) for result in results])
    return [entry for entries in found.values() for entry in entries]


def _load(path: Path, tables: bool) -> list[Result[Any]]:
    text = files.read_text(path, "result file", store.MAX_RESULT_BYTES)
    if tables and text.strip() and not _looks_like_result(text):
        if nixlbench_table.holds_table(text):
            return nixlbench_table.parse(text, str(path))
        if not text.lstrip().startswith("{"):
            raise UsageError(f"{path} is not an xferbench result file, and holds no nixlbench table")
    return [store.decode(text, str(path))]


def _search(
    folder: Path, on_damaged: Callable[[UsageError], object], tables: bool
) -> Iterator[tuple[Path, list[Result[Any]]]]:
    def unreadable(error: OSError) -> None:
        on_damaged(UsageError(f"cannot read the folder {error.filename}: {error.strerror}"))

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = _visible(folders)
        for path in (Path(parent, name) for name in _visible(names)):
            try:
                if os.path.isfile(path) and (results := _load_unless_foreign(path, tables)):
                    yield path, results
            except UsageError as error:
                on_damaged(error)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _load_unless_foreign(path: Path, tables: bool) -> list[Result[Any]]:
    text = ""
    if path.suffix.lower() == ".json":
        text = files.read_text(path, "result file", store.MAX_RESULT_BYTES)
        return [store.decode(text, str(path))] if _looks_like_result(text) else []
    if tables and path.suffix.lower() in _LOG_SUFFIXES:
        with contextlib.suppress(UsageError):  # a program, or too large to be worth searching
            text = files.read_text(path, "log")
    return nixlbench_table.parse(text, str(path)) if nixlbench_table.holds_table(text) else []


def _looks_like_result(text: str) -> bool:
    cut_in_first_lines = _RESULT_START.startswith("".join(text.lstrip()[:200].split()))
    return cut_in_first_lines or all(mark.search(text) for mark in _RESULT_MARKS)
