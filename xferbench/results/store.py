"""Reading and writing result files."""

import itertools
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from xferbench import files, redaction
from xferbench.errors import UsageError
from xferbench.results.kinds import KINDS
from xferbench.results.link_limits import find_port
from xferbench.results.model import FORMAT_VERSION, CheckPoint, CollectivePoint, RanksPoint, Result, SweepPoint
from xferbench.results.upgrade import upgrade
from xferbench.system.facts import Host
from xferbench.units import MIB

MAX_RESULT_BYTES = 512 * MIB
RUNS_FOLDER = Path("results/runs")


def default_output() -> Path:
    return RUNS_FOLDER / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.json"


def encode(result: object) -> bytes:
    try:
        compact = msgspec.json.encode(result)
    except UnicodeEncodeError:  # msgspec refuses a file name that is not UTF-8, but Python's encoder takes it
        compact = redaction.as_utf8(json.dumps(msgspec.to_builtins(result), ensure_ascii=False)).encode()
    return msgspec.json.format(compact, indent=1) + b"\n"


def tell_hosts_apart(result: Result[Any]) -> None:
    """Numbers the second and later machines that have one hostname, as containers and "localhost" do."""
    machines: dict[str, list[str]] = {}
    for host in (host for host in result.hosts if host.hostname and host.machine):
        if host.machine not in (alike := machines.setdefault(host.hostname, [])):
            alike.append(host.machine)
        if earlier := alike.index(host.machine):
            host.hostname += f"#{earlier + 1}"


def redact(result: Result[Any]) -> None:
    """Take passwords and tokens out of every field that holds or quotes what the user gave."""
    result.command = redaction.redact_command(result.command)
    result.options = {
        name: [redaction.redact_option(name, text) for text in texts] for name, texts in result.options.items()
    }
    for host in result.hosts:
        host.environment = redaction.redact_environment(host.environment)
    _redact_fields(result, "error", "label", "ci_url", "warnings")
    for suspect in result.suspects:
        _redact_fields(suspect, "evidence")
    for point in itertools.chain(result.points, result.groups, *result.checks.values()):
        _redact_fields(point, "reason", "cause", "remedy", "warnings", "path")


def _redact_fields(record: object, *names: str) -> None:
    for name in names:
        if value := getattr(record, name, None):
            is_list = isinstance(value, list)
            setattr(record, name, list(map(redaction.redact, value)) if is_list else redaction.redact(value))


def save(result: Result[Any], path: str | os.PathLike[str]) -> None:
    """Write a result file, which `load` reads."""
    files.write_atomically(Path(path), encode(result))


def load(path: str | os.PathLike[str]) -> Result[Any]:
    """Returns the result stored at `path`. A cut-off, foreign or newer file is a UsageError that says which."""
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
    if contradiction := next(_contradictions(result), None):
        raise UsageError(f"{name} is not a valid result file: {contradiction}")
    upgrade(result, document.get("points", ()))
    redact(result)  # files from earlier releases may hold secrets
    tell_hosts_apart(result)
    return result


def _contradictions(result: Result[Any]) -> Iterator[str]:
    """Yields what no run can have written, though each field by itself is valid."""
    for point in (*result.points, *result.groups):
        if isinstance(point, SweepPoint) and point.bandwidth_gb_s and min(point.block_bytes, point.batch) < 1:
            yield "a point has a bandwidth, but its transfers have no bytes"
        if isinstance(point, RanksPoint) and point.ranks < 1:
            yield f"a point has {point.ranks} ranks"
        if isinstance(point, CollectivePoint) and bool(point.limit_kind) != bool(point.limit_gb_s):
            yield "a point has only one of limit_kind and limit_gb_s"
        if isinstance(point, CollectivePoint) and bool(point.time_us) != bool(point.bus_gb_s):
            yield "a point has only one of time_us and bus_gb_s"
    for host in result.hosts:
        for point in result.checks.get(host.hostname, result.points if result.kind == "check" else ()):
            yield from _unknown_parts(host, point)


def _unknown_parts(host: Host, point: CheckPoint) -> Iterator[str]:
    absent = [f"GPU {index}" for index in point.gpus if not any(gpu.index == index for gpu in host.gpus)]
    if absent := absent + [nic for nic in point.nics if not find_port(host, nic)]:
        yield f"the test {point.test} names {absent[0]}, which the host's description lacks"
    needs_nic = point.test in ("NIC loopback", "GPUDirect", "NIC to NIC")
    needs_gpu = point.test not in ("NIC loopback", "NIC to NIC", "DRAM", "counters")
    if (needs_gpu, needs_nic) != (bool(point.gpus), bool(point.nics)):
        yield f"the test {point.test} names other kinds of parts than it tests"
