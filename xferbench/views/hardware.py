"""The hardware and the build behind a result, in words."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from xferbench.results.model import Build, Host, Result
from xferbench.units import format_size
from xferbench.views.text import counted, printable

SHARED_GPU = "The processes share one GPU: copies between their VRAM measure that card's memory, not a link."


def describe_setup(result: Result[Any]) -> list[str]:
    """One line for each machine, then one for the build."""
    machines = _roles_by(result.hosts, [(host.machine, _hardware(host)) for host in result.hosts])
    lines = [f"{roles} on {text}" if len(machines) > 1 else text for (_, text), roles in machines.items()]
    builds = _roles_by(result.hosts, [_build(host.build or result.build) for host in result.hosts])
    if len(builds) > 1:
        lines.append("; ".join(f"{roles}: {text}" for text, roles in builds.items()))
    else:
        lines.append(next(iter(builds), _build(result.build)))
    return [printable(line) for line in lines]


def _roles_by(hosts: list[Host], keys: Iterable[Any]) -> dict[Any, str]:
    roles: dict[Any, list[str]] = {}
    for host, key in zip(hosts, keys, strict=True):
        roles.setdefault(key, []).append(host.role)
    return {key: ", ".join(names) for key, names in roles.items()}


def _hardware(host: Host) -> str:
    parts = [
        host.cpu_model,
        counted(host.cpu_count, "CPU") if host.cpu_count else "",
        format_size(host.memory_bytes, exact=False) if host.memory_bytes else "",
        *(f"{count} x {name}" for name, count in Counter(gpu.name for gpu in host.gpus).items()),
    ]
    return ": ".join(filter(None, [host.hostname, ", ".join(filter(None, parts))])) or "unknown hardware"


def _build(build: Build) -> str:
    if not build.version:  # a table that another tool printed
        return "unknown build"
    return f"xferbench {build.version}, {build.mode} build" + (f", commit {build.commit}" if build.commit else "")
