"""Finds the results in files and folders."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from xferbench import files
from xferbench.errors import UsageError
from xferbench.results import store
from xferbench.results.model import Result

_RESULT_START = '{"format":1,"kind":'
_RESULT_MARKS = (re.compile(r'"format"\s*:\s*\d'), re.compile(r'"kind"\s*:'))


def _refuse(error: UsageError) -> NoReturn:
    raise error


def collect(
    paths: Iterable[str | os.PathLike[str]], on_damaged: Callable[[UsageError], object] = _refuse
) -> list[tuple[Path, Result[Any]]]:
    """Each result once, in the order of `paths`; folders are searched to any depth, by name.

    A named file that is not a result is a UsageError, and so is a folder that holds none. In a folder, hidden and
    foreign files are passed over, and a result that cannot be read goes to `on_damaged`, which raises by default.
    """
    found: dict[str, tuple[Path, Result[Any]]] = {}
    for path in map(Path, paths):
        results = list(_search(path, on_damaged)) if os.path.isdir(path) else [(path, store.load(path))]
        if not results:
            raise UsageError(f"the folder {path} holds no result file")
        for file, result in results:
            found.setdefault(os.path.realpath(file), (file, result))
    return list(found.values())


def _search(folder: Path, on_damaged: Callable[[UsageError], object]) -> Iterator[tuple[Path, Result[Any]]]:
    def unreadable(error: OSError) -> None:
        on_damaged(UsageError(f"cannot read the folder {error.filename}: {error.strerror}"))

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = _visible(folders)
        for path in (Path(parent, name) for name in _visible(names)):
            try:
                if os.path.isfile(path) and (result := _load_unless_foreign(path)) is not None:
                    yield path, result
            except UsageError as error:
                on_damaged(error)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _load_unless_foreign(path: Path) -> Result[Any] | None:
    if path.suffix.lower() != ".json":
        return None
    text = files.read_text(path, "result file", store.MAX_RESULT_BYTES)
    cut_in_first_lines = _RESULT_START.startswith("".join(text[:200].split()))
    if cut_in_first_lines or all(mark.search(text) for mark in _RESULT_MARKS):
        return store.decode(text, str(path))
    return None
