"""The hardware and the build behind a result, in words."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from xferbench.present.text import counted, printable
from xferbench.results.grouping import grouped
from xferbench.results.link_limits import hardware_under
from xferbench.results.model import Result
from xferbench.system.cpus import format_cpu_list
from xferbench.system.facts import Build, Gpu, Host, Limits, Port
from xferbench.units import format_size

SHARED_GPU = "The processes share one GPU: copies between their VRAM measure that card's memory, not a link."
_UNKNOWN = "unknown hardware"
_MAX_MACHINES = 2  # beyond these, machines that are alike are described once
_MAX_MODELS = 4


def describe_setup(result: Result[Any]) -> list[str]:
    """Returns one line for each machine, then one for the build."""
    machines = grouped(result.hosts, lambda host: (host.machine, _hardware(host)))
    lines = [f"{_roles(hosts)} on {text}" if len(machines) > 1 else text for (_, text), hosts in machines.items()]
    if len(machines) > _MAX_MACHINES:
        lines = [describe_hardware(result)]
    builds = grouped(result.hosts, lambda host: _build(host.build or result.build))
    if len(builds) > 1:
        lines.append("; ".join(f"{_roles(hosts)}: {text}" for text, hosts in builds.items()))
    else:
        lines.append(next(iter(builds), _build(result.build)))
    return [printable(line) for line in lines]


def _roles(hosts: Sequence[Host]) -> str:
    counts = Counter(host.role for host in hosts)
    return ", ".join(role if count == 1 else counted(count, role) for role, count in counts.items())


def describe_hardware(result: Result[Any]) -> str:
    """Describes the CPUs and GPUs, without host names or memory sizes, so that like machines give the same text."""
    machines = {host.machine: _model(host) for host in result.hosts}
    alike = Counter(machines.values())
    texts = (text if count == 1 else f"{count} machines with {text}" for text, count in alike.items())
    return printable(" and ".join(filter(None, texts))) or _UNKNOWN


def describe_machines(hosts: Sequence[Host]) -> dict[str, dict[str, list[str]]]:
    """Returns all facts about the hosts, by role and topic. Processes that differ only in libraries share an entry."""
    groups = grouped(hosts, lambda host: (host.machine, str(_facts(host)))).values()
    if len(groups) > _MAX_MACHINES:
        return _describe_models(hosts)
    machines: dict[str, dict[str, list[str]]] = {}
    is_ambiguous = len(set(map(_roles, groups))) < len(groups)
    for alike in groups:
        libraries = dict.fromkeys(f"{name} {version}" for host in alike for name, version in host.libraries.items())
        facts = _facts(alike[0]) | ({"libraries": [", ".join(libraries)]} if libraries else {})
        machines[f"{_roles(alike)} {alike[0].hostname}" if is_ambiguous else _roles(alike)] = facts
    return machines


def _describe_models(hosts: Sequence[Host]) -> dict[str, dict[str, list[str]]]:
    """Groups the hosts by their CPUs and GPUs, and describes the first host of each of the largest groups."""
    commonest = sorted(grouped(hosts, _model).values(), key=len, reverse=True)[:_MAX_MODELS]
    return {f"{alike[0].hostname}, one of {len(alike)} alike": _facts(alike[0]) for alike in commonest}


def _facts(host: Host) -> dict[str, list[str]]:
    caches = (f"{level} {format_size(size_bytes, exact=False)}" for level, size_bytes in host.cache_bytes.items())
    allowed = f"may use {format_cpu_list(host.cpus)}" if 0 < len(host.cpus) < host.cpu_count else ""
    facts = {
        "host": [_listed(host.hostname, host.kernel and f"Linux {host.kernel}", host.architecture)],
        "CPU": [_listed(_parts(structs.replace(host, gpus=[], memory_bytes=0)), allowed, *caches)],
        "memory": [format_size(host.memory_bytes, exact=False) if host.memory_bytes else ""],
        "NUMA": [f"node {node}: CPUs {format_cpu_list(cpus) or 'none'}" for node, cpus in host.numa_nodes.items()],
        "GPU": [_gpu(gpu, len(host.gpus) > 1) for gpu in host.gpus]
        or [f"none: {host.gpu_absence or 'none was found'}"],
        "GPU driver": [host.gpu_driver or ""],
        "RDMA": [_rdma_port(host, port) for port in host.ports if port.kind == "rdma"]
        or [", ".join(host.rdma_devices) or "none"],
        "limits": [_limits(host.limits)],
        "variables": [f"{name}={value}" for name, value in host.environment.items()],
        "build": [_listed(_build(host.build), host.build.compiler) if host.build else ""],
    }
    return {topic: texts for topic, texts in facts.items() if any(texts)}


def describe_nic(port: Port) -> str:
    rate = f"{port.gbit_s:g} of {port.built_gbit_s or port.gbit_s:g} Gbit/s" if port.gbit_s else ""
    mtu, firmware = f"MTU {port.mtu_bytes}" if port.mtu_bytes else "", port.firmware and f"firmware {port.firmware}"
    return _listed(port.name, port.state, rate, mtu, port.pci_address, port.board, firmware)


def _rdma_port(host: Host, port: Port) -> str:
    rate_gbit_s = sum(member.gbit_s or 0 for member in hardware_under(host, port.name))
    layer = f"RoCE on {port.netdev or 'Ethernet'}" if port.link_layer == "Ethernet" else port.link_layer
    return _listed(port.name, layer, f"{rate_gbit_s:g} Gbit/s" if rate_gbit_s else "", port.state, port.obstacle or "")


def _gpu(gpu: Gpu, has_others: bool) -> str:
    link = f"PCIe Gen{gpu.pcie_generation} x{gpu.pcie_width} at rest"
    if gpu.pcie_max_generation and gpu.pcie_max_width:
        link += f" (at most Gen{gpu.pcie_max_generation} x{gpu.pcie_max_width})"
    return _listed(
        f"{gpu.index}: {gpu.name}",
        format_size(gpu.memory_bytes, exact=False) if gpu.memory_bytes else "",
        link if gpu.pcie_generation and gpu.pcie_width else "",
        "" if gpu.numa_node is None else f"node {gpu.numa_node}",
        f"peers {format_cpu_list(gpu.peers) or 'none'}" if has_others else "",
        gpu.pci_address,
        gpu.uuid,
    )


def _limits(limits: Limits) -> str:
    sizes = {
        "memory": limits.memory_bytes,
        "locked memory": limits.locked_memory_bytes,
        "/dev/shm": limits.dev_shm_bytes,
    }
    texts = (f"{name} {format_size(size, exact=False)}" for name, size in sizes.items() if size is not None)
    return _listed(f"{limits.cpu_cores:g} cores" if limits.cpu_cores else "", *texts) or "none"


def _hardware(host: Host) -> str:
    return ": ".join(filter(None, [host.hostname, _parts(host)])) or _UNKNOWN


def _model(host: Host) -> str:
    return _parts(structs.replace(host, memory_bytes=0))


def _parts(host: Host) -> str:
    return _listed(
        host.cpu_model,
        counted(host.cpu_count, "CPU") if host.cpu_count else "",
        format_size(host.memory_bytes, exact=False) if host.memory_bytes else "",
        *(f"{count} x {name}" for name, count in Counter(gpu.name for gpu in host.gpus).items()),
    )


def _listed(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _build(build: Build) -> str:
    if not build.version:  # a table that another tool printed
        return "unknown build"
    return f"xferbench {build.version}, {build.mode} build" + (f", commit {build.commit}" if build.commit else "")
