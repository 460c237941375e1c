"""Keeps a side that the user has not pinned on the NUMA node of its GPU or NIC."""

import os
from dataclasses import dataclass

from xferbench.backends.contract import Backend, Setup
from xferbench.backends.support.data_address import devices_for
from xferbench.results.link_limits import hardware_under
from xferbench.sweep.area import Lane
from xferbench.system import network
from xferbench.system.facts import Host


@dataclass(frozen=True)
class Locality:
    """The NUMA node on which a side should run, and the name of the GPU or NIC that is attached to it."""

    node: int
    device: str


def locality_of(host: Host, setup: Setup, backend: Backend, peer_gpu: str | None) -> Locality | None:
    """Returns the NUMA node of the side's GPU, else of the peer's GPU on this machine, else of the NIC if known."""
    own_gpus = host.gpus[setup.device : setup.device + 1] if setup.seg == "vram" else []
    gpu = own_gpus[0] if own_gpus else next((gpu for gpu in host.gpus if gpu.uuid == peer_gpu), None)
    if gpu is not None:
        return None if gpu.numa_node is None else Locality(gpu.numa_node, f"GPU {gpu.index}")
    names = list(devices_for(setup))
    if not names and (backend.follows_ip_route or not host.rdma_devices):
        named = setup.options.data_address and network.interface_of(setup.options.data_address)
        names = [named or network.route_interface(setup.peer_address) or ""]
    nodes = {port.numa_node for name in names for port in hardware_under(host, name)}
    node = nodes.pop() if len(nodes) == 1 else None
    return None if node is None else Locality(node, ",".join(names))


class Affinity:
    """Sets the CPUs of the thread that allocates and measures. Threads that it starts afterwards inherit them."""

    def __init__(self, host: Host, role: str) -> None:
        self._role = role
        self._allowed = os.sched_getaffinity(0)
        self._cpus = {node: sorted(self._allowed.intersection(cpus)) for node, cpus in host.numa_nodes.items()}
        self._localities: dict[int, Locality] = {}  # keyed by connection

    def move(self, connection: int, locality: Locality | None, lanes: int) -> None:
        """Binds this thread to the NUMA node, if that has a CPU for each lane of both sides, as their threads may spin.

        Call it before the connection's memory is first touched, which decides where that memory lies.
        """
        sharing = 1 + sum(locality is not None and other.node == locality.node for other in self._localities.values())
        if locality and len(self._cpus.get(locality.node, ())) >= 2 * lanes * sharing:
            self._localities[connection] = locality
            os.sched_setaffinity(0, self._cpus[locality.node])
        elif self._localities:
            os.sched_setaffinity(0, self._allowed)

    def cpus_of(self, lanes: list[Lane]) -> list[int]:
        """Returns a CPU for each lane if the lanes are on different nodes, and otherwise an empty list."""
        localities = [self._localities[lane.connection] for lane in lanes if lane.connection in self._localities]
        if len(localities) < len(lanes) or len({locality.node for locality in localities}) < 2:
            return []
        # The two roles count from opposite ends of a node, so that they do not share a CPU.
        free = {node: iter(cpus if self._role == "initiator" else cpus[::-1]) for node, cpus in self._cpus.items()}
        return [next(free[locality.node], self._cpus[locality.node][0]) for locality in localities]

    def describe(self) -> str | None:
        devices: dict[int, dict[str, None]] = {}
        for locality in self._localities.values():
            devices.setdefault(locality.node, {})[locality.device] = None
        return ", ".join(f"node {node} ({', '.join(names)})" for node, names in sorted(devices.items())) or None

    def release(self) -> None:
        if self._localities:
            os.sched_setaffinity(0, self._allowed)
        self._localities.clear()
