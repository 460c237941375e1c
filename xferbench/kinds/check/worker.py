"""The child process that touches the devices. It is killed and replaced if one of them hangs or fails."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from xferbench.backends.options import BackendOptions
from xferbench.control import children
from xferbench.control.children import Pipe
from xferbench.errors import RunError, Unavailable, UsageError, XferbenchError, describe
from xferbench.gpu import driver, gpudirect, management
from xferbench.gpu.tensor_gemm import measure_gemm
from xferbench.judge.gpus import other_programs
from xferbench.judge.thresholds import FOREIGN_RDMA_GB_S
from xferbench.kinds.check.steps import Step
from xferbench.measure.limit import set_limit
from xferbench.measure.pair import Pair
from xferbench.measure.passes import DataError
from xferbench.measure.peer import InProcessPeer
from xferbench.measure.plan import check_fits, group_cases
from xferbench.measure.point import Measurement
from xferbench.measure.reference_copy import ReferenceCopies
from xferbench.measure.side import Side, measure_capacity
from xferbench.measure.watchdog import Watchdog
from xferbench.results.host import describe_host
from xferbench.results.model import CheckPoint, Placement
from xferbench.sweep.case import Case, Flow, Pool, Schedule
from xferbench.system import cpus, traffic
from xferbench.system.facts import Host
from xferbench.units import MIB

_BUSY = "another program is using it"
_NIC_WATCH_S = 0.02
_MEASURE_S, _GEMM_S = 0.05, 0.25
_BUSY_SAMPLES = 3  # a GPU counts as busy only if this many samples in a row show another program
_NOT_FAULTS = (2, 46)  # the driver's errors for too little memory, and for a GPU that another process has to itself
_DRAM_POOL_BYTES = 128 * MIB, 512 * MIB  # the least and the most


@dataclass(frozen=True)
class Describe:
    """Asks for the host's description and its error counters."""

    gpudirect_probes: Sequence[tuple[str, int]] = ()  # the NICs that should try to register VRAM, each with a GPU


def main(parent: Pipe) -> None:
    children.die_with_parent()
    with contextlib.suppress(ConnectionError):  # the parent closed the pipe
        # The first request starts the driver, so that its time is no test's. It says whether to hide the GPUs.
        if parent.receive(bool):
            os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        parent.send(driver.device_count())
        while True:
            request, host = parent.receive(tuple)
            parent.send(_describe(request) if isinstance(request, Describe) else _run_step(request, host))


def _describe(request: Describe) -> tuple[Host, dict[str, int]]:
    host, counters = describe_host("initiator"), dict[str, int]()
    for gpu in host.gpus:
        counters |= management.error_counters(gpu.index)
    for port in host.ports:
        if port.kind == "rdma" and not port.is_management:
            counters |= traffic.port_error_counters(port.name, is_rdma=True)
        if (gpu_index := dict(request.gpudirect_probes).get(port.nic)) is not None:
            with contextlib.suppress(XferbenchError):  # the GPU or the NIC does not even open
                port.gpudirect = gpudirect.probe(port.name.partition(":")[0], gpu_index)
    return host, counters


def _run_step(step: Step, host: Host) -> Step:
    """Returns the step's points with their figures, or as skipped or failed."""
    try:
        renumbered, host = _as_numbered_here(step, host)
        if _is_in_use(renumbered[0], host):
            return left_alone(step)
        measured = [_run_gemm(renumbered[0], host)] if step[0].test == "GEMM" else _run_transfers(renumbered, host)
    except Unavailable as error:
        return skipped(step, error)
    except Exception as error:
        if isinstance(error, UsageError) or (isinstance(error, driver.GpuError) and error.status in _NOT_FAULTS):
            return skipped(step, Unavailable(str(error)))
        mismatch = error.mismatch if isinstance(error, DataError) else None
        fault = "wrong bytes" if mismatch else "error" if isinstance(error, RunError) else None
        return [
            structs.replace(p, status="failed", reason=describe(error), fault=fault, mismatch=mismatch) for p in step
        ]
    return [
        structs.replace(point, initiator_device=planned.initiator_device, target_device=planned.target_device)
        for point, planned in zip(measured, step, strict=True)
    ]


def skipped(step: Step, why: Unavailable) -> Step:
    return [structs.replace(p, status="skipped", reason=str(why), cause=why.cause, remedy=why.remedy) for p in step]


def left_alone(step: Step) -> Step:
    return [structs.replace(point, is_busy=True) for point in skipped(step, Unavailable(_BUSY))]


def _is_in_use(point: CheckPoint, host: Host) -> bool:
    """Looks for programs that no list of processes shows: on a NIC before each test, and on a GPU before its first."""
    if point.test != "GEMM":
        ports = (port for port in host.ports if port.kind == "rdma" and port.nic in point.nics)
        return any(traffic.rdma_gb_s(port.name, _NIC_WATCH_S) > FOREIGN_RDMA_GB_S.value for port in ports)
    gpu = host.gpus[point.initiator_device]
    samples = (management.sample_at_rest(gpu.index) for _ in range(_BUSY_SAMPLES))
    return all(other_programs(gpu, [sample]) for sample in samples)


def _as_numbered_here(step: Step, host: Host) -> tuple[Step, Host]:
    """Returns the step and the host as this process numbers the GPUs, which differs once one has left the bus."""
    if not step[0].gpus or driver.device_count() == len(host.gpus):
        return step, host

    def index_of(seg: str, index: int) -> int:
        if seg != "vram":
            return index
        if not driver.device_count():
            raise Unavailable("the driver has stopped working")
        if (device := driver.device_with_uuid(host.gpus[index].uuid)) is None:
            raise RunError("the driver no longer lists it")
        return device.index

    ends = [(index_of(p.initiator_seg, p.initiator_device), index_of(p.target_seg, p.target_device)) for p in step]
    points = zip(step, ends, strict=True)
    return [structs.replace(p, initiator_device=near, target_device=far) for p, (near, far) in points], _host_now()


@functools.cache
def _host_now() -> Host:
    return describe_host("initiator")


def _run_gemm(point: CheckPoint, host: Host) -> CheckPoint:
    gpu = host.gpus[point.initiator_device]
    point.tflop_s, point.wrong_elements = measure_gemm(driver.device(gpu.index), _GEMM_S)
    throttled, state = management.throttle_reasons(gpu.index), management.sample_at_rest(gpu.index)
    point.placement, point.verified = {"initiator": Placement(throttled=throttled, gpus=[state])}, True
    return point


def _run_transfers(step: Step, host: Host) -> Step:
    """Measures the step as one case, with both sides in this process, and returns a point for each of its flows."""
    first, hosts, allowed_cpus = step[0], (host, host), os.sched_getaffinity(0)
    near, far = (BackendOptions(device_list=(nic,) if nic else ()) for nic in (first.nic, first.target_nic))
    case = _case_of(step, host)
    (group,) = group_cases([case], hosts, near)
    if group.unavailable:
        raise group.unavailable
    capacity = measure_capacity()
    check_fits(group, hosts, (capacity, capacity), True, "end the programs that hold it")
    pinned = cpus.pin(None if first.numa_node is None else f"node{first.numa_node}", "initiator")
    target = InProcessPeer(Side("target", host, far))
    pair = Pair(Side("initiator", host, near, cpus=pinned), target, hosts, Watchdog(0), group.candidates[0])
    whole = structs.replace(first, warnings=[])
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.sched_setaffinity, 0, allowed_cpus)
        # After any other error the pair is left open, since this process is then replaced.
        cleanup.push(lambda kind, *_: pair.close() if kind in (None, Unavailable) else None)
        pair.open(group)
        Measurement(case).repeat(pair, ReferenceCopies(pair), whole)
    if not whole.shares:
        return [whole]
    points = []
    for share, flow in zip(whole.shares, case.flows, strict=True):
        point = structs.replace(whole, initiator_device=flow.initiator_device, target_device=flow.target_device)
        point.shares, point.repeats_gb_s = [], []
        point.bandwidth_gb_s, point.bytes = share.active_gb_s, share.bytes
        point.transfers, point.worst_window_gb_s = whole.transfers // len(step), None
        point.placement = {
            role: structs.replace(side, gpus=[state for state in side.gpus if state.index in point.gpus])
            for role, side in whole.placement.items()
        }
        set_limit(point, replace(case, flows=(flow,)), hosts)
        points.append(point)
    return points


def _case_of(step: Step, host: Host) -> Case:
    first = step[0]
    pool_bytes = first.block_bytes * (first.depth if first.nics else 1)  # a GPU's queued copies run one after another
    if first.test == "DRAM":
        caches_bytes = max(host.cache_bytes.values(), default=0) * min(first.threads, host.last_level_caches)
        pool_bytes = min(max(_DRAM_POOL_BYTES[0], 2 * caches_bytes), _DRAM_POOL_BYTES[1])
    names = ("backend", "engine", "op", "initiator_seg", "target_seg", "block_bytes", "threads", "depth")
    return Case(
        **{name: getattr(first, name) for name in names},
        flows=tuple(Flow(point.initiator_device, point.target_device) for point in step),
        pool=Pool(pool_bytes),
        seed=1,
        schedule=Schedule(_MEASURE_S * first.attempts),
        wants_reference=False,
    )
