"""Finds the results in files and folders."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from xferbench import files
from xferbench.errors import UsageError
from xferbench.results import nixlbench_table, store
from xferbench.results.model import Result

Source = str | os.PathLike[str] | Result[Any]
Sources = Source | Sequence[Source]
_OnDamaged = Callable[[Path, UsageError], object]

_RESULT_START = '{"format":1,"kind":'
_RESULT_MARKS = (re.compile(r'"format"\s*:\s*\d'), re.compile(r'"kind"\s*:'))
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_LOG_NAME = re.compile(rf"[^.]*|.*\.(txt|log|out)(\.\d+)?({'|'.join(map(re.escape, _COMPRESSED))})?", re.IGNORECASE)


def _refuse(_path: Path, error: UsageError) -> NoReturn:
    raise error


def listed(sources: Sources) -> list[Source]:
    given: list[Source] = [sources] if isinstance(sources, str | os.PathLike | Result) else list(sources)
    if not given:
        raise UsageError("the list of results is empty")
    return given


def collect(sources: Sources, on_damaged: _OnDamaged = _refuse, name: str = "result") -> list[tuple[Path, Result[Any]]]:
    """Returns each result once with its path, in the order given. Folders are searched to any depth, by name.

    A named file that is not a result is a UsageError, and so is a folder that holds none. In a folder, hidden and
    unrelated files are skipped, and a result or log that cannot be read goes to `on_damaged`, which by default
    raises. Saved nixlbench output counts too, and one file can hold several results.
    A Result object gets `name` and its number in place of a path.
    """
    found: dict[str, list[tuple[Path, Result[Any]]]] = {}
    for number, source in enumerate(listed(sources), 1):
        if isinstance(source, Result):
            found.setdefault(str(id(source)), [(Path(f"{name} {number}"), source)])
            continue
        path = Path(source)
        by_file = dict(_search(path, on_damaged)) if os.path.isdir(path) else {path: _load(path)}
        if not by_file:
            raise UsageError(f"the folder {path} holds no result file")
        for file, results in by_file.items():
            found.setdefault(os.path.realpath(file), [(file, result) for result in results])
    return [entry for entries in found.values() for entry in entries]


def _load(path: Path) -> list[Result[Any]]:
    text = files.read_text(path, "result file", store.MAX_RESULT_BYTES)
    if text.strip() and not _looks_like_result(text):
        if nixlbench_table.holds_table(text):
            return _parse_log(text, path)
        if not text.lstrip().startswith("{"):
            raise UsageError(f"{path} is not an xferbench result file, and holds no nixlbench table")
    return [store.decode(text, str(path))]


def _parse_log(text: str, path: Path) -> list[Result[Any]]:
    results = nixlbench_table.parse(text, str(path))
    for result in results:
        store.redact(result)  # nixlbench prints storage access keys above the table
    return results


def _search(folder: Path, on_damaged: _OnDamaged) -> Iterator[tuple[Path, list[Result[Any]]]]:
    def unreadable(error: OSError) -> None:
        on_damaged(Path(error.filename), UsageError(f"cannot read the folder {error.filename}: {error.strerror}"))

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = _visible(folders)
        for path in (Path(parent, name) for name in _visible(names)):
            try:
                is_broken_link = path.suffix and not os.path.exists(path)
                if (os.path.isfile(path) or is_broken_link) and (results := _load_unless_foreign(path)):
                    yield path, results
            except UsageError as error:
                on_damaged(path, error)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _load_unless_foreign(path: Path) -> list[Result[Any]]:
    """Returns the results in a file that was found in a folder, or none if it is some other kind of file."""
    if path.suffix.lower() == ".json":
        text = files.read_text(path, "result file", store.MAX_RESULT_BYTES)
        return [store.decode(text, str(path))] if _looks_like_result(text) else []
    if not _LOG_NAME.fullmatch(path.name):
        return []
    try:
        text = files.read_text(path, "log")
    except UsageError:
        if _may_hold_table(path):
            raise
        return []
    return _parse_log(text, path) if nixlbench_table.holds_table(text) else []


def _may_hold_table(path: Path) -> bool:
    """Whether a file that failed to load as text might hold a nixlbench table. Only binary data is ruled out."""
    try:
        with path.open("rb") as file:
            start = file.read(files.MAX_TEXT_BYTES)
    except OSError:
        return True
    is_text = b"\0" not in start
    return is_text or path.suffix.lower() in _COMPRESSED or nixlbench_table.holds_table(start.decode("latin-1"))


def _looks_like_result(text: str) -> bool:
    cut_in_first_lines = _RESULT_START.startswith("".join(text.lstrip()[:200].split()))
    return cut_in_first_lines or all(mark.search(text) for mark in _RESULT_MARKS)
