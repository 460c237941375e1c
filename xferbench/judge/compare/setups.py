"""Finds what differs between the set-ups of runs: hardware, software and environment variables."""

from collections.abc import Iterator
from typing import Any

from xferbench.judge.compare.pools import RunSet
from xferbench.results.model import Result
from xferbench.units import GIB


def differences(base: RunSet | None, new: RunSet) -> Iterator[str]:
    sides = {name: [run for _, run in side.runs] for name, side in (("BASE", base), ("NEW", new)) if side}
    hosts = [host for runs in sides.values() for run in runs for host in run.hosts]
    variables = list(dict.fromkeys(name for host in hosts for name in host.environment))
    facts = {name: [_facts(run, variables) for run in runs] for name, runs in sides.items()}
    for topic in dict.fromkeys(topic for runs in facts.values() for run in runs for topic in run):
        values = {name: sorted({run[topic] for run in runs if topic in run}) for name, runs in facts.items()}
        for name, found in values.items():
            if len(found) > 1:
                yield f"{name} pools runs that differ in {topic}: {' and '.join(found)}"
        if all(len(found) == 1 for found in values.values()) and values.get("BASE", values["NEW"]) != values["NEW"]:
            yield f"{topic} differs: {values['BASE'][0]} in BASE, {values['NEW'][0]} in NEW"


def _facts(result: Result[Any], variables: list[str]) -> dict[str, str]:
    """Returns a run's set-up by topic, without what is unknown. Any of `variables` that it lacks was unset."""
    if result.from_table:
        # nixlbench's other options are part of each point's case.
        telling = ("enable_", "use_", "progress_", "prepared_", "mode", "posix_")
        return {
            f"nixlbench --{name}": values[0]
            for name, values in result.options.items()
            if any(part in name for part in telling)
        }
    facts: dict[str, set[str]] = {"build mode": {result.build.mode}}
    for host in result.hosts:
        limit = host.limits.cpu_cores
        of_host = {
            "build mode": (host.build or result.build).mode,
            "CPU": host.cpu_model or "unknown",
            "CPU count": str(host.cpu_count),
            "CPU limit": f"{limit:g} cores" if limit else "none",
            "memory": f"{host.memory_bytes / GIB:.0f} GiB",
            "GPU": ", ".join(sorted({gpu.name for gpu in host.gpus})) or "none",
            "GPU count": str(len(host.gpus)),
            "kernel": host.kernel,
            "GPU driver": host.gpu_driver or "",
            **{f"library {name}": version for name, version in host.libraries.items()},
        }
        for topic, value in of_host.items():
            if value:
                facts.setdefault(topic, set()).add(value)
    for name in variables:
        values = set(filter(None, (host.environment.get(name) for host in result.hosts)))
        facts[f"variable {name}"] = values or {"unset"}
    if result.hosts:
        facts["number of machines"] = {str(len({host.machine for host in result.hosts}))}
    return {topic: " with ".join(sorted(values)) for topic, values in facts.items()}
