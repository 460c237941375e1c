"""The fleet's rails: which NIC and which GPU each host has on each of them."""

import ipaddress
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec import field

from xferbench.control.messages import Message
from xferbench.errors import UsageError
from xferbench.judge.fleet_pairs import host_model
from xferbench.results.grouping import grouped
from xferbench.results.link_limits import find_port
from xferbench.results.rails import nearest_gpus, rails_of
from xferbench.system.facts import Host, Port

_SAME_NETWORK_BITS, _FAR = 16, 128


class HostInventory(Message):
    """A host's hardware and addresses, as its member reports them."""

    host: Host
    addresses: dict[str, str] = field(default_factory=dict)  # the IP address of each interface
    switches: list[str] = field(default_factory=list)  # those that Slurm names above the host, its leaf first


class Inventory:
    def __init__(self, inventories: Mapping[str, HostInventory], device_list: Sequence[str], over_rdma: bool) -> None:
        self.hosts = {name: inventory.host for name, inventory in inventories.items()}
        self._inventories, self._over_rdma = inventories, over_rdma
        self._usable = {name: _usable_nics(inventory, over_rdma) for name, inventory in inventories.items()}
        self._own_rails = {name: self._rails_and_gpus(name) for name in inventories}
        self._aliases: dict[tuple[str, str], str] = {}  # a host's own name for a rail's NIC, where it differs
        self.expected: dict[str, Sequence[str]] = {}  # the rails that each host should have
        for names in grouped(self.hosts, lambda name: host_model(self.hosts[name])).values():
            self.expected |= dict.fromkeys(names, self._find_rails(names) if "all" in device_list else device_list)
        nics = sorted(set().union(*self.expected.values()), key=lambda nic: (len(nic), nic))
        if absent := [nic for nic in device_list if nic != "all" and not self._is_known(nic)]:
            known = ", ".join(sorted(set().union(*self._usable.values()))) or "none"
            raise UsageError(f"--device-list: no host can use {', '.join(absent)} with this backend; they have {known}")
        if device_list and not nics:
            raise UsageError("--device-list all: the hosts share no NIC that is up; name some, or drop the option")
        self.rails: Sequence[str | None] = (nics if "all" in device_list else device_list) or [None]
        for name, rails in self.expected.items():
            for rail in rails:
                if not self.port(name, rail) and (alias := self._nic_on_the_network_of(name, rail)):
                    self._aliases[name, rail] = alias
        self._gpus = {name: self._assign_gpus(name) for name in inventories}

    def nic(self, host: str, rail: str | None) -> str | None:
        return self._aliases.get((host, rail or ""), rail)

    def port(self, host: str, rail: str | None) -> Port | None:
        return find_port(self.hosts[host], nic) if (nic := self.nic(host, rail)) else None

    def interface(self, host: str, rail: str | None) -> str | None:
        """Returns the rail's IP interface on the host, if it has one with an address."""
        port = self.port(host, rail)
        name = port and (port.netdev or port.name)
        return name if name in self._inventories[host].addresses else None

    def address(self, host: str, rail: str | None) -> str | None:
        return self._inventories[host].addresses.get(self.interface(host, rail) or "")

    def is_roce(self, host: str, rail: str | None) -> bool:
        ports = [self.port(host, rail)] if rail else [port for port in self.hosts[host].ports if port.kind == "rdma"]
        return all(port and port.link_layer == "Ethernet" for port in ports)

    def has(self, host: str, rail: str | None) -> bool:
        return rail is None or self.nic(host, rail) in self._usable[host]

    def nics_of(self, host: str) -> dict[str, str]:
        """Returns the rails that the host can use, each with the host's own name for its NIC."""
        return {rail: self.nic(host, rail) or rail for rail in self.rails if rail and self.has(host, rail)}

    def gpu_for(self, host: str, rail: str | None) -> int:
        return self._gpus[host][rail]

    def _is_known(self, nic: str) -> bool:
        """Returns whether some host can use the NIC, or could if it were up."""
        ports = ((host, self.port(host, nic)) for host in self.hosts)
        return any(self.has(host, nic) or (port and port.state == "down") for host, port in ports)

    def _rails_and_gpus(self, name: str) -> dict[str, int | None]:
        """Returns the host's own RDMA rails, under the names that the backend takes, each with its GPU."""
        host = self.hosts[name]
        if self._over_rdma:
            return rails_of(host)
        ports = ((find_port(host, nic), gpu) for nic, gpu in rails_of(host).items())
        addressed = self._inventories[name].addresses
        return {p.netdev: gpu for p, gpu in ports if p and p.netdev and (p.netdev in addressed or not p.is_up)}

    def _find_rails(self, names: Sequence[str]) -> list[str]:
        """Returns the rails that these like hosts should have: those of the one with most, as others may lack some."""
        counts = Counter(tuple(self._own_rails[name]) for name in names)
        rails = max(counts, key=lambda rails: (len(rails), counts[rails]))
        for name in names:
            own = self._own_rails[name]
            # A spare card shifts the names of the others, so such a host's rails go by the order of their GPUs.
            if len(own) == len(rails) and own.keys() != set(rails):
                self._aliases |= {(name, rail): nic for rail, nic in zip(rails, own, strict=True)}
        return list(rails) or self._shared_interfaces(names)

    def _shared_interfaces(self, names: Sequence[str]) -> list[str]:
        """Returns the interfaces with an address on at least half of these hosts: cards, or else virtual ones."""
        found: dict[bool, list[str]] = defaultdict(list)
        for nic, count in Counter(nic for name in names for nic in self._inventories[name].addresses).items():
            ports = [port for name in self.hosts if (port := self.port(name, nic))]
            addresses = [found.addresses[nic] for found in self._inventories.values() if nic in found.addresses]
            is_private = len(addresses) > 1 and len(set(addresses)) == 1  # docker0 has one address on all hosts
            is_used = any(self.has(name, nic) for name in names)
            if 2 * count >= len(names) and len(ports) > 1 and is_used and not is_private:
                found[bool(ports[0].pci_address or ports[0].members)].append(nic)
        return found[True] or found[False]

    def _nic_on_the_network_of(self, host: str, rail: str) -> str | None:
        """Returns the host's NIC that is on the rail's IP subnet, by the longest prefix shared with other hosts."""
        others = [item for name, found in self._inventories.items() if name != host for item in found.addresses.items()]
        for nic, address in self._inventories[host].addresses.items():
            if not any(self.port(other, nic) and find_port(self.hosts[other], rail) for other in self.hosts):
                distances = [(_distance(address, other), name) for name, other in others if name != nic]
                nearest = min(distances, default=(_FAR, ""))[0]
                if nearest <= _SAME_NETWORK_BITS and {name for bits, name in distances if bits == nearest} == {rail}:
                    return nic
        return None

    def _assign_gpus(self, name: str) -> dict[str | None, int]:
        """Returns the nearest GPU for each rail. Ties are taken in turn, so by default rail k has GPU k."""
        host, taken, gpus = self.hosts[name], Counter[tuple[int, ...]](), {}
        for rail in self.rails:
            port = self.port(name, rail)
            nearest = (nearest_gpus(port, host.gpus) if port else tuple(range(len(host.gpus)))) or (0,)
            own = self._own_rails[name].get(self.nic(name, rail) or "")
            gpus[rail] = nearest[taken[nearest] % len(nearest)] if own is None else own
            taken[nearest] += 1
        return gpus


def _distance(address: str, other: str) -> int:
    """Returns how many bits of two addresses follow their common prefix, without IPv6's 64-bit interface ID."""
    near, far = ipaddress.ip_address(address), ipaddress.ip_address(other)
    interface_bits = 64 if near.version == 6 else 0
    return (int(near) ^ int(far)).bit_length() - interface_bits if near.version == far.version else _FAR


def _usable_nics(inventory: HostInventory, over_rdma: bool) -> set[str]:
    """Returns the names of the NICs that are up and usable. An RDMA port such as mlx5_0:1 is also listed as mlx5_0."""
    ports = [port for port in inventory.host.ports if port.state in ("up", "unknown")]
    rdma = {port.name for port in ports if port.kind == "rdma" and over_rdma}
    with_address = {port.name for port in ports if port.name in inventory.addresses}
    return with_address | rdma | {name.removesuffix(":1") for name in rdma}
