"""Checks a fleet's set-up (missing NICs, MTUs, addresses, cables and link flaps), and collects the suspects."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from xferbench.judge import fleet_setup
from xferbench.kinds.cluster.inventory import Inventory
from xferbench.kinds.cluster.tasks import Fleet
from xferbench.results.model import Suspect


class SetupChecks:
    def __init__(self, inventory: Inventory, fleet: Fleet) -> None:
        self._inventory, self._fleet = inventory, fleet
        self.suspects: list[Suspect] = []
        self.faulty: set[tuple[str | None, str | None]] = set()  # the host and rail of each
        self._rails = [rail for rail in inventory.rails if rail]
        self._nics = {host: inventory.nics_of(host) for host in inventory.hosts}
        self._started_s, self._first_drops = time.monotonic(), self._link_drops()
        for rail in self._rails:
            usable = [host for host in inventory.hosts if rail in self._nics[host]]
            for host, expected in inventory.expected.items():
                if rail in expected and not inventory.has(host, rail):
                    nic, port = inventory.nic(host, rail) or rail, inventory.port(host, rail)
                    self._add(rail, [fleet_setup.unusable_rail(host, nic, port, len(usable), len(inventory.hosts))])
            self._add(
                rail, fleet_setup.odd_mtus({host: port for host in usable if (port := inventory.port(host, rail))})
            )
            addresses = {host: inventory.address(host, rail) for host in usable}
            nics = {host: (self._nics[host][rail], ip) for host, ip in addresses.items() if ip}
            self._add(rail, fleet_setup.shared_addresses(inventory.hosts, nics))
        self.suspects += fleet_setup.missing_gpus(inventory.hosts)
        interfaces = {
            host: {rail: name for rail in nics if (name := inventory.interface(host, rail))}
            for host, nics in self._nics.items()
        }
        if any(len(own) > 1 for own in interfaces.values()):
            for suspect in fleet_setup.swapped_cables(fleet.check_cables(interfaces)):
                self._add(suspect.nic, [replace(suspect, nic=inventory.nic(suspect.host or "", suspect.nic))])

    def renamed_nics(self) -> Iterator[str]:
        for rail in self._rails:
            nics = (self._inventory.nic(host, rail) for host in self._inventory.hosts)
            if names := Counter(nic for nic in nics if nic != rail):
                yield f"{names.total()} host(s) call the NIC of rail {rail} {' or '.join(map(str, names))}"

    def look_for_flaps(self) -> None:
        """Names each NIC that has lost its link since the start, also between its tests."""
        seconds = time.monotonic() - self._started_s
        for name, by_nic in self._link_drops().items():
            for rail, nic in self._nics[name].items():
                first = self._first_drops.get(name, {}).get(nic, {})
                risen = Counter({counter: by_nic.get(nic, {}).get(counter, 0) - n for counter, n in first.items()})
                self._add(rail, fleet_setup.flapping_port(name, self._inventory.hosts[name], nic, +risen, seconds))

    def _link_drops(self) -> dict[str, dict[str, dict[str, int]]]:
        return self._fleet.link_drops({host: [*nics.values()] for host, nics in self._nics.items()})

    def _add(self, rail: str | None, suspects: Iterable[Suspect]) -> None:
        for suspect in suspects:
            if (suspect.host, rail) not in self.faulty:
                self.faulty.add((suspect.host, rail))
                self.suspects.append(suspect)
