"""CPU lists, NUMA nodes and pinning."""

import os
import re
from pathlib import Path

from xferbench.errors import UsageError
from xferbench.system.limits import read_text

_MAX_CPU = 8191


def parse_cpu_list(text: str) -> list[int]:
    """The kernel's form: `0-3,8`."""
    cpus: list[int] = []
    for part in filter(None, re.split(r"[,\s]+", text)):
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part)
        if match is None or not int(match[1]) <= int(match[2] or match[1]) <= _MAX_CPU:
            raise UsageError(f"{text!r} is not a CPU list; write it like 0-3,8, or node1 for a NUMA node")
        cpus += range(int(match[1]), int(match[2] or match[1]) + 1)
    return list(dict.fromkeys(cpus))


def numa_nodes() -> dict[int, list[int]]:
    folders = Path("/sys/devices/system/node").glob("node[0-9]*")
    return dict(sorted((int(each.name[4:]), parse_cpu_list(read_text(each / "cpulist"))) for each in folders))


def pin(text: str | None, role: str) -> list[int]:
    """Keep the calling thread, and those it starts, to the CPUs that `0-3,8` or `node1` mean, and give them."""
    if text is None:
        return []
    allowed = os.sched_getaffinity(0)
    if match := re.fullmatch(r"(?:node|numa):?([0-9]{1,4})", text):
        cpus = [cpu for cpu in numa_nodes().get(int(match[1]), []) if cpu in allowed]
    else:
        cpus = parse_cpu_list(text)
    if not cpus or not allowed.issuperset(cpus):
        raise UsageError(f"--{role}-cpus {text}: the {role} may run only on CPUs {format_cpu_list(sorted(allowed))}")
    os.sched_setaffinity(0, cpus)
    return cpus


def format_cpu_list(cpus: list[int]) -> str:
    runs: list[list[int]] = []
    for cpu in cpus:
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
