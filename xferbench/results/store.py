"""Reading and writing result files."""

import os
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from xferbench import files
from xferbench.errors import UsageError
from xferbench.results.kinds import KINDS
from xferbench.results.model import FORMAT_VERSION, Result
from xferbench.results.upgrade import upgrade
from xferbench.system.facts import Build
from xferbench.units import MIB

MAX_RESULT_BYTES = 512 * MIB
RUNS_FOLDER = Path("results/runs")


def start_result(kind: str, command: list[str], build: Build, label: str | None = None) -> Result[Any]:
    started = datetime.now(UTC).isoformat(timespec="milliseconds")
    command = [os.fsencode(word).decode(errors="replace") for word in command]  # JSON holds UTF-8 alone
    return Result(kind=kind, command=command, started=started, build=build, label=label, ci_url=_ci_url())


def default_output() -> Path:
    return RUNS_FOLDER / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.json"


def encode(result: Result[Any]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n"


def save(result: Result[Any], path: str | os.PathLike[str]) -> None:
    files.write_atomically(Path(path), encode(result))


def load(path: str | os.PathLike[str]) -> Result[Any]:
    """The result stored at `path`. A cut-off, foreign or newer file is a UsageError that says which."""
    return decode(files.read_text(path, "result file", MAX_RESULT_BYTES), str(path))


def decode(text: str, name: str) -> Result[Any]:
    if not text.strip():
        raise UsageError(f"{name} is empty")
    if not text.lstrip().startswith("{"):
        raise UsageError(f"{name} is not an xferbench result file: it is not a JSON object")
    try:
        document = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise UsageError(f"{name} is cut off or damaged: {error}") from None
    except RecursionError:
        raise UsageError(f"{name} is not an xferbench result file: it is nested too deeply") from None
    version, kind = document.get("format"), document.get("kind")
    if type(version) is not int or version < 1:
        raise UsageError(f"{name} is not an xferbench result file: it has no format number")
    if version > FORMAT_VERSION:
        raise UsageError(f"{name} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade xferbench")
    if not isinstance(kind, str) or kind not in KINDS:
        raise UsageError(f"{name} holds the unknown result kind {kind!r}; upgrade xferbench if a newer one wrote it")
    result_type: Any = Result.__class_getitem__(KINDS[kind].point)  # type: ignore[attr-defined]
    try:
        result: Result[Any] = msgspec.convert(document, result_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise UsageError(f"{name} is not a valid result file: {error}") from None
    upgrade(result, document.get("points", ()))
    return result


class Recorder:
    """Keeps a result's file current while points arrive."""

    # Rewriting after every point would make a long sweep quadratic, so writes may take this share of the time.
    _TIME_SHARE = 0.05

    def __init__(self, result: Result[Any], path: Path | None) -> None:
        self._result = result
        self._path = path
        self._next_write_s = 0.0
        self._stale = False
        if path is not None:
            files.check_writable(path)

    def spare_existing_file(self) -> None:
        """For a run that is refused outright: its record is not worth an earlier result."""
        if self._path is not None and self._path.is_file():
            self._path = None

    def changed(self) -> None:
        self._stale = True
        self.catch_up()

    def catch_up(self) -> None:
        if self._stale and (len(self._result.points) < 100 or time.monotonic() >= self._next_write_s):
            self.write()

    def write(self) -> None:
        started_s = time.monotonic()
        self._stale = False
        if self._path is not None:
            save(self._result, self._path)
        self._next_write_s = started_s + (time.monotonic() - started_s) / self._TIME_SHARE


def _ci_url() -> str | None:
    github = [os.environ.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "RUN_ID")]
    return "{}/{}/actions/runs/{}".format(*github) if all(github) else os.environ.get("CI_JOB_URL")
