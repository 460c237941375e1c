"""What differs between runs, apart from their figures."""

from collections.abc import Iterator
from typing import Any

from xferbench.present.compare.pools import RunSet
from xferbench.results.model import Result
from xferbench.units import GIB

_Facts = dict[str, str]
_VARIABLE = "variable "


def differences(base: RunSet | None, new: RunSet) -> Iterator[str]:
    sides = {name: [_facts(run) for _, run in side.runs] for name, side in (("BASE", base), ("NEW", new)) if side}
    for topic in dict.fromkeys(topic for runs in sides.values() for facts in runs for topic in facts):
        values = {name: _values(runs, topic) for name, runs in sides.items()}
        for name, each in values.items():
            if len(each) > 1:
                yield f"{name} pools runs that differ in {topic}: {' and '.join(each)}"
        if all(len(each) == 1 for each in values.values()) and values.get("BASE", values["NEW"]) != values["NEW"]:
            yield f"{topic} differs: {values['BASE'][0]} in BASE, {values['NEW'][0]} in NEW"


def _values(runs: list[_Facts], topic: str) -> list[str]:
    """A variable that a run lacks was unset. Anything else that it lacks is merely unknown."""
    if topic.startswith(_VARIABLE):
        return sorted({facts.get(topic, "unset") for facts in runs if "build mode" in facts})
    return sorted({facts[topic] for facts in runs if topic in facts})


def _facts(result: Result[Any]) -> _Facts:
    if result.from_table:
        # The others are part of each point's case.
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
            **{_VARIABLE + name: value for name, value in host.environment.items()},
        }
        for topic, value in of_host.items():
            if value:
                facts.setdefault(topic, set()).add(value)
    if result.hosts:
        facts["number of machines"] = {str(len({host.machine for host in result.hosts}))}
    return {topic: " with ".join(sorted(values)) for topic, values in facts.items()}
