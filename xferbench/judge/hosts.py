"""Finds settings and faults of a machine that will slow a run down, and that show before any run."""

from collections.abc import Iterator, Sequence

from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.judge import thresholds as t
from xferbench.judge.conditions import find_debug_build
from xferbench.judge.nics import unusable_rdma_ports
from xferbench.judge.topology import no_peer_access_finding
from xferbench.judge.verdict import Finding
from xferbench.system.facts import Host
from xferbench.units import format_size


def advise(hosts: Sequence[Host]) -> list[Finding]:
    is_one_machine = len({host.machine for host in hosts}) == 1
    findings = list(find_debug_build(hosts))
    for host in hosts:
        findings += _advise_on(host, "this machine" if is_one_machine else f"the {host.role}")
    return list(dict.fromkeys(findings))


def _advise_on(host: Host, who: str) -> Iterator[Finding]:
    limits, vendor = host.limits, vendor_info_of(host)
    if vendor.caveat:
        yield Finding("untried-gpu", "this kind of GPU is untried", f"{who} has {host.gpus[0].name}", vendor.caveat)
    if alone := [str(gpu.index) for gpu in host.gpus if len(gpu.peers) < len(host.gpus) - 1]:
        evidence = f"on {who}, GPU {', '.join(alone)} cannot address every other GPU"
        yield no_peer_access_finding(evidence, vendor)
    if limits.cpu_cores is not None and limits.cpu_cores < t.FEWEST_CORES.value:
        evidence = f"{who} may use {limits.cpu_cores:g} cores, so runs will be throttled"
        remedy = "raise it (docker --cpus, or the pod's) to 2 or more"
        yield Finding("cpu-limit", "the CPU limit is low", evidence, remedy)
    if size := _if_too_little(limits.memory_bytes):
        remedy = "raise it, or lower --total-buffer-size"
        yield Finding("memory-limit", "the memory limit is low", f"{who} may use {size}", remedy)
    yield from unusable_rdma_ports(host, who)
    if host.rdma_devices and (size := _if_too_little(limits.locked_memory_bytes)):
        evidence = f"{who} has RDMA devices, but may lock only {size}"
        remedy = "use `ulimit -l unlimited`, or docker's --ulimit memlock=-1"
        yield Finding("locked-memory-limit", "RDMA cannot register much memory", evidence, remedy)
    if host.gpus and (size := _if_too_little(limits.dev_shm_bytes)):
        evidence = f"{who} has {size} there, which {vendor.collectives} and UCX use"
        yield Finding("small-dev-shm", "/dev/shm is small", evidence, "use docker's --ipc host, or --shm-size 1g")


def _if_too_little(limit_bytes: int | None) -> str:
    """Returns the limit as text if it is too low for a run, and else an empty string."""
    is_low = limit_bytes is not None and limit_bytes < t.LEAST_MEMORY_BYTES.value
    return format_size(limit_bytes or 0, exact=False) if is_low else ""
