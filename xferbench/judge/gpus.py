"""Judges GPUs by their descriptions and by what was read of them during a run, and finds other programs on them."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field

from msgspec import structs

from xferbench.gpu.gemm import FLOP_PER_BYTE
from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.judge import gpu_links
from xferbench.judge import thresholds as t
from xferbench.judge.gpu_compute import check_gemm
from xferbench.judge.parts import gpu_part, host_name
from xferbench.judge.result_index import ResultIndex
from xferbench.judge.verdict import Evidence, Part, Status
from xferbench.results.link_limits import recorded_crossings
from xferbench.results.model import Point, RanksPoint, SweepPoint
from xferbench.system.facts import Gpu, GpuState, Host
from xferbench.wording import format_number

_HEALTH_FINDING = ("gpu-health", "the driver reports a fault of a GPU")
_RESET = "reset the GPU or reboot, and have it replaced if that returns"
# The power cap is not among these, as a healthy GPU reaches it under any GEMM.
_THROTTLING: dict[str, Status] = {"GPU hardware slowdown": "fail", "GPU power brake": "fail", "GPU temperature": "warn"}


@dataclass
class UsedGpu:
    """A GPU that took part in a run."""

    host: Host
    gpu: Gpu
    own_pids: set[int | None]  # the run's own processes
    points: list[SweepPoint] = field(default_factory=list)
    states: list[tuple[Point, GpuState]] = field(default_factory=list)

    @property
    def others(self) -> str | None:
        return other_programs(self.gpu, [state for _, state in self.states], self.own_pids)


def used_gpus(index: ResultIndex) -> list[UsedGpu]:
    used: dict[str, UsedGpu] = {}
    hosts = index.result.hosts
    own_pids = {pid for host in hosts for pid in (host.pid, host.worker_pid)}
    for point in index.transfers:
        ends = (end for stream in recorded_crossings(point, hosts) for end in (stream.source, stream.destination))
        for end, gpu in {(end.role, gpu.uuid): (end, gpu) for end in ends if (gpu := end.gpu)}.values():
            entry = used.setdefault(gpu.uuid, UsedGpu(end.host, gpu, own_pids))
            entry.points.append(point)
            states = point.placement[end.role].gpus if end.role in point.placement else []
            entry.states += [(point, state) for state in states if state.index == gpu.index]
    described = {gpu.uuid: UsedGpu(host, gpu, own_pids) for host in reversed(hosts) for gpu in host.gpus}
    for point in index.measured:
        for rank, uuid in enumerate(point.gpus if isinstance(point, RanksPoint) else ()):
            if uuid in described:
                used.setdefault(uuid, described[uuid]).states += [(point, s) for s in point.gpu_states[rank : rank + 1]]
    return list(used.values())


def hosts_under_load(index: ResultIndex) -> list[Host]:
    """Returns the run's hosts, with full PCIe widths where the rates prove them. Some GPUs narrow an idle link."""
    resting = {
        (used.gpu.name, used.gpu.pcie_width)
        for used in used_gpus(index)
        if gpu_links.outruns_its_width(used.gpu, used.points)
    }

    def under_load(gpu: Gpu) -> Gpu:
        return structs.replace(gpu, pcie_width=gpu.pcie_max_width) if (gpu.name, gpu.pcie_width) in resting else gpu

    return [structs.replace(host, gpus=list(map(under_load, host.gpus))) for host in index.result.hosts]


def other_programs(gpu: Gpu, samples: Sequence[GpuState], own_pids: Set[int | None] = frozenset()) -> str | None:
    """Describes other programs' work on the GPU or its link, if any. Merely holding memory does not count."""
    signs = []
    resting_gb_s = max((state.resting_pcie_gb_s or 0 for state in samples), default=0)
    if resting_gb_s >= t.FOREIGN_PCIE_GB_S.value:
        signs.append(f"moved {format_number(resting_gb_s)} GB/s over its PCIe link while xferbench rested")
    wait_us = max((state.resting_wait_us or 0 for state in samples), default=0)
    if wait_us >= t.FOREIGN_WAIT_US.value:
        signs.append(f"kept new work waiting for {format_number(wait_us / 1000)} ms while xferbench rested")
    if gpu.other_processes and (gpu.busy_percent or 0) >= t.FOREIGN_BUSY_PERCENT.value:
        others = "another process" if gpu.other_processes == 1 else f"{gpu.other_processes} other processes"
        signs.append(f"was {gpu.busy_percent}% busy with {others} before the run")
    pids = {pid for state in samples for pid in state.process_ids}
    # In a container the driver lists the host's ids, so ours cannot be told from the others.
    if signs and pids & own_pids and (foreign := sorted(pids - own_pids)):
        signs[-1] += f" (pid {', '.join(map(str, foreign))})"
    return " and ".join(signs) or None


def check_host(host: Host, known: Sequence[tuple[Host, Gpu]]) -> Iterator[Evidence]:
    """Judges each GPU by the host's description, and against those of its model among the `known` ones."""
    for unusable in host.unusable_gpus:
        name = f"GPU at {unusable.pci_address}" if unusable.pci_address else "GPUs"
        part = Part(host_name(host), "gpu", name, address=unusable.pci_address)
        seen = f"cannot be used: {unusable.cause}"
        yield Evidence(part, "fail", seen, unusable.remedy, "gpu-unusable", "a GPU is present and cannot be used")
    for gpu in host.gpus:
        likes = gpu_links.like_gpus(host, gpu, known)
        yield from gpu_links.check_pcie(host, gpu, likes)
        yield from gpu_links.check_nvlinks(host, gpu, likes)
        yield from _check_health(host, gpu)


def _check_health(host: Host, gpu: Gpu) -> Iterator[Evidence]:
    part, health = gpu_part(host, gpu), gpu.health
    faults = []
    if health.uncorrectable_sram_errors:
        faults.append((f"has had {health.uncorrectable_sram_errors} uncorrectable SRAM errors", _RESET))
    elif health.uncorrectable_ecc_errors:
        faults.append((f"has had {health.uncorrectable_ecc_errors} uncorrectable ECC errors", _RESET))
    if health.remap_failed:
        faults.append(("could not remap faulty memory", "have the GPU replaced"))
    if health.remap_pending:
        faults.append(("has faulty memory that waits to be remapped", _RESET))
    if health.recovery_action not in (None, "none"):
        faults.append((f"the driver asks for a {health.recovery_action}", "do so, and test again"))
    if health.fabric_state not in (None, "none", "ready") and len(host.gpus) > 1:
        remedy = "on the host, see the log of nvidia-fabricmanager, and start or restart it"
        faults.append((f"its registration with the NVLink fabric is {health.fabric_state}", remedy))
    yield from (Evidence(part, "fail", seen, remedy, *_HEALTH_FINDING) for seen, remedy in faults)
    yield from _check_xids(part, health.logged_xids or [], "in the last hours")
    readings: dict[str, object] = {"ECC": health.uncorrectable_ecc_errors, "remapped memory": health.remap_pending}
    if gpu.vendor != "amd":
        readings["recovery action"] = health.recovery_action
        if health.logged_xids is None:
            yield Evidence(part, "untested", "earlier Xids (the kernel's log was not read; it may need root)")
    if unread := [name for name, value in readings.items() if value is None]:
        yield Evidence(part, "untested", f"{', '.join(unread)} (the driver gave no answer)")


def _check_xids(part: Part, xids: Sequence[int], when: str) -> Iterator[Evidence]:
    if of_hardware := sorted(t.HARDWARE_XIDS.intersection(xids)):
        seen = f"had Xid {', '.join(map(str, of_hardware))} {when}"
        yield Evidence(part, "fail", seen, f"look it up in NVIDIA's Xid catalog; {_RESET}", *_HEALTH_FINDING)


def check_run(index: ResultIndex) -> Iterator[Evidence]:
    """Judges each GPU that took part by what was read of it during the run, and by the GEMMs of --beside."""
    for used in used_gpus(index):
        host, gpu = used.host, used.gpu
        swept = [(point, state) for point, state in used.states if isinstance(point, SweepPoint)]
        yield from gpu_links.check_busy_pcie(host, gpu, used.points, swept)
        xids = [xid for _, state in used.states for xid in state.xids or ()]
        yield from _check_xids(gpu_part(host, gpu), xids, "during the run")
        yield from _check_throttling(used)
        best_tflop_s: dict[str, float] = {}
        for point in used.points:
            if point.beside and next((end.gpu.uuid for end in index.sides(point) if end.gpu), None) == gpu.uuid:
                workload = point.beside.workload
                best_tflop_s[workload] = max(best_tflop_s.get(workload, 0), point.beside.alone_tflop_s)
        for workload, tflop_s in best_tflop_s.items():
            yield check_gemm(host, gpu, tflop_s, used.others, FLOP_PER_BYTE.get(workload, 0))


def _check_throttling(used: UsedGpu) -> Iterator[Evidence]:
    """Reports a slowdown that lasted through half of the points in which this was its side's only GPU."""
    own = {id(state) for _, state in used.states}
    sides = [side for point in used.points for side in point.placement.values() if len(side.gpus) == 1]
    sides = [side for side in sides if id(side.gpus[0]) in own]
    remedy = f"check its cooling and its power supply with {vendor_info_of(used.host).show_throttling}"
    for reason, status in _THROTTLING.items():
        if sides and 2 * sum(reason in side.throttled for side in sides) >= len(sides):
            yield Evidence(gpu_part(used.host, used.gpu), status, f"was throttled: {reason}", remedy)
