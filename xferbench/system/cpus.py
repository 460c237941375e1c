"""Parses CPU lists, reads NUMA nodes, and pins threads to CPUs."""

import contextlib
import functools
import os
import re
from pathlib import Path

from xferbench.errors import UsageError
from xferbench.system.limits import read_text


def parse_cpu_list(text: str) -> list[int]:
    """Returns the CPU numbers of a list such as `0-3,8`, in the order given and without repeats."""
    from ClusterShell.RangeSet import RangeSet, RangeSetException

    if not re.search(r"[^0-9,\s-]|[0-9]{5}", text):  # RangeSet would expand a huge range, and allows steps
        with contextlib.suppress(RangeSetException):
            # A RangeSet sorts what it holds, so each range gets its own.
            ranges = map(RangeSet, text.replace(",", " ").split())
            return list(dict.fromkeys(cpu for cpus in ranges for cpu in cpus.intiter()))
    raise UsageError(f"{text!r} is not a CPU list; write it like 0-3,8, or node1 for a NUMA node")


def numa_nodes() -> dict[int, list[int]]:
    folders = Path("/sys/devices/system/node").glob("node[0-9]*")
    return dict(sorted((int(node.name[4:]), parse_cpu_list(read_text(node / "cpulist"))) for node in folders))


def with_siblings(cpus: set[int]) -> set[int]:
    """Returns the CPUs, and the other hardware threads of their cores."""
    return cpus.union(*map(_siblings, cpus))


@functools.cache
def _siblings(cpu: int) -> list[int]:
    return parse_cpu_list(read_text(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))


def pin(text: str | None, role: str) -> list[int]:
    """Pins the calling thread and its future threads to the CPUs in `text` (`0-3,8` or `node1`), and returns them."""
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
    from ClusterShell.RangeSet import RangeSet

    return str(RangeSet.fromlist(map(str, cpus)))
