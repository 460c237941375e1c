"""Finds how much memory and CPU this process may use, including a container's limits."""

import contextlib
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from xferbench.system.facts import Limits

_CGROUP_ROOT = Path("/sys/fs/cgroup")

# Timeouts assume at least this rate for touching memory, which even a loaded virtual machine reaches.
SLOWEST_MEMORY_BYTES_S = 100e6


def read_text(path: str | Path) -> str:
    """Returns a kernel file's stripped text, or "" if the file cannot be read."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def read_counters(path: str | Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in read_text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def describe_limits() -> Limits:
    locked_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    dev_shm_bytes = None
    with contextlib.suppress(OSError):
        dev_shm_bytes = shutil.disk_usage("/dev/shm").total
    return Limits(
        memory_bytes=min((limit for limit, _ in _memory_limits_and_use()), default=None),
        cpu_cores=min(_cpu_quotas(), default=None),
        locked_memory_bytes=None if locked_bytes == resource.RLIM_INFINITY else locked_bytes,
        dev_shm_bytes=dev_shm_bytes,
    )


def free_dram_bytes() -> int:
    counters = read_counters("/proc/meminfo")
    machine_bytes = counters.get("MemAvailable", counters.get("MemFree", 0)) * 1024
    machine_bytes += counters.get("HugePages_Free", 0) * counters.get("Hugepagesize", 0) * 1024
    return max(0, min([machine_bytes, *(limit - used for limit, used in _memory_limits_and_use())]))


def throttled_periods() -> int:
    """Returns how many times the CPU quota has paused this process's cgroups."""
    return sum(read_counters(folder / "cpu.stat").get("nr_throttled", 0) for folder in _cgroups("cpu"))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, under cgroup v1 or v2."""
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / group for group in (relative, *relative.parents))


def _memory_limits_and_use() -> Iterator[tuple[int, int]]:
    for folder in _cgroups("memory"):
        limit = read_text(folder / "memory.max") or read_text(folder / "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < 1 << 60:
            used = read_text(folder / "memory.current") or read_text(folder / "memory.usage_in_bytes")
            counters = read_counters(folder / "memory.stat")
            yield int(limit), int(used or 0) - counters.get("inactive_file", 0) - counters.get("active_file", 0)


def _cpu_quotas() -> Iterator[float]:
    for folder in _cgroups("cpu"):
        words = read_text(folder / "cpu.max").split() or [
            read_text(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if all(word.isdigit() for word in words):
            yield int(words[0]) / int(words[1])
