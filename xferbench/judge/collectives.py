"""Judges a run of collectives: the transports that NCCL took, and the all-reduce's speed against its limit."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from statistics import median
from typing import Any

from msgspec import structs

from xferbench.judge import thresholds as t
from xferbench.judge.parts import gpu_part, host_name, host_part
from xferbench.judge.result_index import ResultIndex
from xferbench.judge.verdict import Evidence, Finding, Part
from xferbench.results.grouping import grouped
from xferbench.results.model import GroupRun, Result
from xferbench.system.facts import NVSWITCH, Gpu, Host
from xferbench.units import format_size
from xferbench.wording import format_number, format_share

_RDMA_REMEDY = (
    "unset NCCL_IB_DISABLE and NCCL_NET, check NCCL_IB_HCA, and give the job libibverbs and /dev/infiniband (on EFA, "
    "the aws-ofi-nccl plugin); with NCCL_DEBUG=INFO, NCCL says why it passed over RDMA"
)
_NVLINK_REMEDY = (
    "unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, run a host's ranks in one container that sees all its GPUs, and check "
    "that the fabric manager runs"
)
_GPUDIRECT_REMEDY = "load nvidia-peermem or use the open driver's DMA-BUF, and unset NCCL_NET_GDR_LEVEL"


def find_slow_transports(index: ResultIndex) -> Iterator[Finding]:
    if points := [point for point in index.measured if point.gpus and not point.shared_gpu]:
        yield from transport_findings(index.result.hosts, points[0].gpus, points[0].transports)


def transport_findings(hosts: Sequence[Host], uuids: Sequence[str], transports: Sequence[str]) -> Iterator[Finding]:
    """Yields a finding for each transport that is slower than what the hosts have. `uuids` are the GPUs that ran."""
    took, used = f"NCCL took {' and '.join(transports)}", _used_gpus(hosts, set(uuids))
    is_one_host = len({host.machine for host in hosts}) == 1
    has_rdma = all(any(port.kind == "rdma" and port.is_up for port in host.ports) for host in hosts)
    if "NET/Socket" in transports and has_rdma and not is_one_host:
        evidence = f"{took}, though every host has an RDMA port that is up"
        yield Finding("rdma-unused", "RDMA was expected, but the data took TCP", evidence, _RDMA_REMEDY)
    if "NET/IB" in transports and "NET/IB/GDRDMA" not in transports:
        title = "RDMA went through host memory"
        yield Finding("gpudirect-unused", title, f"{took}, without GPUDirect RDMA", _GPUDIRECT_REMEDY)
    is_linked = all(map(_are_all_linked, used.values())) and any(len(gpus) > 1 for gpus in used.values())
    if is_linked and transports and ("SHM" in transports or "P2P" not in transports):
        evidence = f"{took}, though NVLink joins all the GPUs that each host used"
        yield Finding("nvlink-unused", "NVLink was expected, but the data went around it", evidence, _NVLINK_REMEDY)


def healthy_share(limit_kind: str | None, size_bytes: int) -> float | None:
    """Returns the share of its limit that a healthy all-reduce reaches, or None if no such share is known."""
    if size_bytes < t.ALL_REDUCE_PLATEAU_BYTES.value:
        return None
    network = t.ALL_REDUCE_NETWORK_SHARE.value
    return {"nvlink": t.ALL_REDUCE_NVLINK_SHARE.value, "rdma": network, "given": network}.get(limit_kind or "")


def check_speed(index: ResultIndex) -> Iterator[Evidence]:
    """Passes the parts that a fast all-reduce used. A slow one fails none, as it does not show which part is slow."""
    points = [p for p in index.measured if p.op == "all-reduce" and healthy_share(p.limit_kind, p.size_bytes)]
    if not points:
        return
    best: Any = max(points, key=lambda point: point.bus_gb_s)
    healthy_gb_s = best.limit_gb_s * healthy_share(best.limit_kind, best.size_bytes)
    seen = (
        f"all-reduce of {format_size(best.size_bytes)} reaches {format_number(best.bus_gb_s)} GB/s, "
        f"{format_share(best.bus_gb_s, best.limit_gb_s)} of {best.limit_path}"
    )
    hosts = index.result.hosts
    if best.bus_gb_s < healthy_gb_s:
        command = "check" if len({host.machine for host in hosts}) == 1 else "cluster --pattern allreduce"
        seen += f"; healthy is {format_number(healthy_gb_s)} or more"
        remedy = f"run `xferbench {command}` to find the part"
        yield Evidence(host_part(hosts[0]), "untested", f"{seen}; {remedy}", blocks_pass=True)
        return
    if best.limit_kind != "nvlink":
        yield from (Evidence(host_part(host), "pass", seen) for host in hosts)
    if "NET/Socket" not in best.transports:  # a socket is too slow to test a GPU's links
        uuids = set(best.gpus)
        yield from (Evidence(gpu_part(h, gpu), "pass", seen) for h in hosts for gpu in h.gpus if gpu.uuid in uuids)


def _used_gpus(hosts: Sequence[Host], uuids: set[str]) -> dict[str, list[Gpu]]:
    by_host: dict[str, dict[str, Gpu]] = {}
    for host in hosts:
        by_host.setdefault(host_name(host), {}).update({gpu.uuid: gpu for gpu in host.gpus if gpu.uuid in uuids})
    return {name: list(gpus.values()) for name, gpus in by_host.items()}


def _are_all_linked(gpus: Sequence[Gpu]) -> bool:
    return all(
        any(link.up and link.peer in (NVSWITCH, far.pci_address) for link in near.nvlinks)
        for near, far in permutations(gpus, 2)
    )


def fleet_runs(result: Result[Any]) -> list[GroupRun]:
    """Returns the slowest group of each round in which a cluster run had all its hosts, or all but the suspects."""
    rounds = grouped((run for run in result.groups if run.purpose in ("fleet", "confirm")), lambda run: run.round)
    return [min(runs, key=lambda run: run.bus_gb_s or 0) for runs in rounds.values()]


def as_collective(result: Result[Any]) -> list[Result[Any]]:
    """Converts a cluster's whole-fleet all-reduce into a `collective` result. The list is empty if there was none."""
    runs = [run for run in fleet_runs(result) if run.purpose == "fleet"]
    return [structs.replace(result, kind="collective", points=runs[-1:])] if runs else []


def find_fleet_transports(result: Result[Any]) -> Iterator[Finding]:
    uuids = [gpu.uuid for host in result.hosts for gpu in host.gpus]
    transports = sorted({name for run in fleet_runs(result) for name in run.transports} - {"TCP"})
    if len(set(uuids)) == len(uuids):  # else hosts share a GPU, which takes a socket
        yield from transport_findings(result.hosts, uuids, transports)


def check_fleet_speed(result: Result[Any]) -> Iterator[Evidence]:
    """Keeps a cluster run from passing if its all-reduce was slow and no part was found to be the cause."""
    if result.suspects or not (runs := fleet_runs(result)):
        return
    run = runs[0]
    by_limit_gb_s = (run.limit_gb_s or 0) * (healthy_share(run.limit_kind, run.size_bytes) or 0)
    # The bus bandwidth of two hosts can exceed the link's rate, so only larger groups show what the fleet should reach.
    parts = [part for part in result.groups if part.purpose == "search" and len(part.hosts) > 3]
    parts_gb_s = median([part.bus_gb_s or 0 for part in parts if part.round == parts[-1].round] or [0])
    healthy_gb_s = max(by_limit_gb_s, parts_gb_s * t.ALL_REDUCE_FLEET_SHARE.value)
    if (run.bus_gb_s or 0) < healthy_gb_s:
        seen = (
            f"the all-reduce reaches {format_number(run.bus_gb_s)} GB/s, and healthy is {format_number(healthy_gb_s)} "
            "or more; no host is the cause, so look at the upper switches and NCCL's settings"
        )
        yield Evidence(Part("", "link", "the whole fleet"), "untested", seen, blocks_pass=True)
