"""Judges NICs by their ports, their own PCIe links and their settings, and finds rails that are missing."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xferbench.judge import thresholds as t
from xferbench.judge.gpu_links import slow_uplink
from xferbench.judge.missing_rails import MISSING_CARD_REMEDY, check_missing
from xferbench.judge.parts import host_part, nic_part
from xferbench.judge.result_index import ROLES, ResultIndex
from xferbench.judge.verdict import Evidence, Finding, Status
from xferbench.results.link_limits import find_port, hardware_under, interfaces_of
from xferbench.results.model import SweepPoint
from xferbench.results.rails import card_of, rail_ports_of, shares_switch
from xferbench.system.facts import Host, Port
from xferbench.system.pcie import as_it_runs, link_gb_s, link_name

GONE = "gone"  # the state of a port that a check's closing description lacks
_DOWN_STATES = {"down": "down", "lowerlayerdown": "down", "init": "stuck in INIT", "armed": "stuck in ARMED"}
_DOWN_STATES[GONE] = "gone, though it was up when the run began"
_PORT_RATE = "port-rate", "a network port is below its rate"
_NIC_PCIE = "nic-pcie-link", "a NIC's PCIe link is below its rate"
_RDMA_TRANSPORT = re.compile(r"\b(ib|rc|dc|ud|srd)(_\w+)?\b")  # in UCX_TLS
_OBSTACLES = {  # what it means, and the remedy
    "no access": (
        "this process cannot open its file in /dev/infiniband",
        "load the ib_uverbs module and let this user read and write /dev/infiniband/uverbs*; "
        "give a container --device /dev/infiniband",
    ),
    "no provider": (
        "libibverbs is missing or has no provider for it",
        "install ibverbs-providers (Debian, Ubuntu) or libibverbs (Red Hat); `ibv_devices` must list the device",
    ),
}


def check_host(host: Host, hosts: Sequence[Host]) -> Iterator[Evidence]:
    """Judges each NIC by the host's description. None passes here, since only a measured transfer can pass a NIC."""
    rail_ports = rail_ports_of(host)
    alike = (other for other in hosts if other.machine != host.machine and _model(other) == _model(host))
    like_rails = [rail_ports_of(other) for other in itertools.islice(alike, t.MOST_LIKE_HOSTS.value)]
    peers = [*rail_ports, *itertools.chain(*like_rails)]
    rail_parts = {nic_part(host, port) for port in rail_ports}
    for port in host.ports:
        part = nic_part(host, port)
        if port.is_management:
            yield Evidence(part, "untested", "is a management port, which carries no data")
        elif port.kind == "rdma":
            is_rail = port in rail_ports
            is_needed = port.state == GONE or (is_rail and _is_needed(host, port, rail_ports, peers))
            yield from _check_state(host, port, is_needed)
            yield from _check_rate(host, port, peers if is_rail else [])
            yield from _check_pcie(host, port, peers if is_rail else [])
            if is_rail:
                yield from _check_settings(host, port, rail_ports)
        elif port.is_up and part not in rail_parts and part.name == port.name:
            yield from _check_pcie(host, port, [])
    yield from check_missing(host, rail_ports, like_rails)
    yield from _check_gpudirect(host)


def check_run(index: ResultIndex) -> Iterator[Evidence]:
    """Judges the negotiated rate of each port that the run used, unless the user gave the network's rate."""
    points = [point for point in index.transfers if point.crosses_network and point.limit_kind != "given"]
    for role, host in zip(ROLES, index.result.hosts, strict=False):
        names = {name for point in points for name in interfaces_of(point.placement.get(role))}
        for port in (port for name in sorted(names) for port in hardware_under(host, name)):
            if port.built_gbit_s and port.state == "down":
                yield Evidence(nic_part(host, port), "fail", "port is down", _port_down_remedy(port), *_PORT_RATE)
            elif 0 < (port.gbit_s or 0) < (port.built_gbit_s or 0) and not any(_check_rate(host, port, [])):
                yield _slow_port(host, port, "warn", port.built_gbit_s or 0)


def _model(host: Host) -> tuple[str, ...]:
    return host.cpu_model, *(gpu.name for gpu in host.gpus)


def _is_needed(host: Host, port: Port, rail_ports: list[Port], peers: list[Port]) -> bool:
    """Returns whether a rail is surely meant to be connected. A small machine's only card may just be unused."""
    if port.state in ("init", "armed") or any(peer.is_up and peer.name == port.name for peer in peers):
        return True
    is_gpu_server = len(host.gpus) > 1 and len(set(map(card_of, rail_ports))) > 1
    # Rails come in even numbers, so a ninth card may be a spare.
    return is_gpu_server or (len(rail_ports) % 2 == 0 and 2 * sum(rail.is_up for rail in rail_ports) > len(rail_ports))


def _check_state(host: Host, port: Port, is_needed: bool) -> Iterator[Evidence]:
    members = hardware_under(host, port.name) if port.is_up and port.pci_address else [port]
    for wire in (wire for wire in members if wire.state in _DOWN_STATES):
        seen = f"port is {_DOWN_STATES[wire.state]}" + ("" if wire is port else f", in the bond {port.nic}")
        status: Status = "fail" if is_needed else "warn"
        remedy = ("" if is_needed else "if it is meant to be connected, ") + _port_down_remedy(wire)
        yield Evidence(nic_part(host, wire), status, seen, remedy, "rdma-port-down", "an RDMA port is not active")
    if port.obstacle in _OBSTACLES:
        yield Evidence(nic_part(host, port), "untested", *_OBSTACLES[port.obstacle])


def unusable_rdma_ports(host: Host, who: str) -> Iterator[Finding]:
    """Yields a finding for the RDMA devices that this process cannot use, for lack of permission or of a provider."""
    for obstacle, (meaning, remedy) in _OBSTACLES.items():
        if names := [port.name for port in host.ports if port.obstacle == obstacle and not port.is_management]:
            evidence = f"{who} has {', '.join(names)}, but {meaning}"
            yield Finding(f"rdma-{obstacle.replace(' ', '-')}", "an RDMA device cannot be used", evidence, remedy)


def _port_down_remedy(port: Port) -> str:
    if port.state == GONE:
        return MISSING_CARD_REMEDY
    if port.link_layer == "InfiniBand" and port.state in ("init", "armed"):
        return "start a subnet manager, such as opensm, since the link itself is there"
    bring_up = f"run `ip link set {port.netdev} up`, and " if port.netdev and port.link_layer == "Ethernet" else ""
    return f"{bring_up}check the cable and the switch port"


def _check_rate(host: Host, port: Port, rails: list[Port]) -> Iterator[Evidence]:
    """Compares a rail's rate with the other rails', and any other port's with the host's cards of the same model."""
    alike = rails or [other for other in host.ports if port.board and other.board == port.board]
    rates = [other.gbit_s for other in alike if other.gbit_s and other.link_layer == port.link_layer]
    if not port.gbit_s:
        return
    usual_gbit_s = statistics.median_high(rates or [port.gbit_s])
    if port.link_layer == "InfiniBand" and (port.built_gbit_s or 0) > max(rates, default=port.gbit_s):
        usual_gbit_s = port.built_gbit_s or 0  # the port runs on one lane
    if port.gbit_s < usual_gbit_s:
        yield _slow_port(host, port, "fail" if rails else "warn", port.built_gbit_s or 0, usual_gbit_s)


def _slow_port(host: Host, port: Port, status: Status, *healthy_gbit_s: float) -> Evidence:
    command = "ibstat" if port.link_layer == "InfiniBand" else f"ethtool {port.netdev or port.name}"
    if port.link_layer == "InfiniBand" and port.kind == "rdma":
        command += f" {port.name.replace(':', ' ')}"
    remedy = f"reseat or replace the cable, and check the speed set on the switch; `{command}` shows the link"
    if status == "warn":
        remedy += ". If the network was built slower than its cards, state its rate with --link-gbit-s"
    seen = f"port runs at {port.gbit_s:g} of {max(healthy_gbit_s):g} Gbit/s"
    return Evidence(nic_part(host, port), status, seen, remedy, *_PORT_RATE)


def _check_pcie(host: Host, port: Port, rails: list[Port]) -> Iterator[Evidence]:
    """Compares a NIC's PCIe link with what card and slot support, or with the other rails' if the slot is hidden."""
    if (link := port.pcie_link) is None:
        return
    part, now, built = nic_part(host, port), as_it_runs(link), (link.generation, link.width)
    remedy = "reseat the card or its riser"
    if link.current_width is None:
        alike = [as_it_runs(rail.pcie_link) for rail in rails if rail.pcie_link and rail.board == port.board]
        built = statistics.median_high(alike or [now])
        remedy = "have the machine's owner reseat the card or its riser"
    holds_port_back = 8 * link_gb_s(*now) < (port.gbit_s or 0)
    if link_gb_s(*now) < link_gb_s(*built):
        seen = f"PCIe link is {link_name(*now)} of {link_name(*built)}"
        is_fault = bool(rails) or (port.kind == "rdma" and holds_port_back)
        yield Evidence(part, "fail" if is_fault else "warn", seen, remedy, *_NIC_PCIE)
    elif holds_port_back and link_gb_s(*now) < link_gb_s(port.pcie_card_generation, port.pcie_card_width):
        seen = f"its slot gives {link_name(*now)}, which is too little for {port.gbit_s:g} Gbit/s"
        yield Evidence(part, "warn", seen, "move the card to a faster slot, if there is one", *_NIC_PCIE)
    above_gpus = {bridge.address for gpu in host.gpus for bridge in gpu.pcie_bridges}  # these are judged with the GPU
    for bridge in port.pcie_bridges:
        if bridge.address not in above_gpus and as_it_runs(bridge)[1] < bridge.width:
            runs_at = f"x{bridge.current_width} of x{bridge.width}"
            yield slow_uplink(host, bridge.address, runs_at, "fail" if rails else "warn")


def _check_settings(host: Host, port: Port, rails: list[Port]) -> Iterator[Evidence]:
    part = nic_part(host, port)
    if any(shares_switch(port, gpu) for gpu in host.gpus):
        if port.acs_bridges is None:
            yield Evidence(part, "untested", "ACS (only root can read it)")
        elif port.acs_bridges:
            seen = f"ACS on {', '.join(port.acs_bridges)} sends its GPUDirect traffic through the CPU"
            remedy = "turn ACS off in the BIOS or with setpci, unless virtual machines need it here"
            yield Evidence(part, "warn", seen, remedy, "acs", "ACS is on between a NIC and its GPU")
    for what, field in (("firmware", "firmware"), ("MTU", "mtu_bytes")):
        values = [value for rail in rails if rail.board == port.board and (value := getattr(rail, field))]
        if (own := getattr(port, field)) and values.count(own) < values.count(usual := statistics.mode(values)):
            seen, remedy = f"{what} is {own}, and {usual} on the other rails", f"give all rails the same {what}"
            yield Evidence(part, "warn", seen, remedy, "rails-differ", "a rail is set up unlike the others")


def _check_gpudirect(host: Host) -> Iterator[Evidence]:
    """Blames each NIC that could not register its GPU's VRAM. If none could, it blames the host's software instead."""
    tried = [(port, port.gpudirect) for port in host.ports if port.gpudirect]
    refused = [(port, attempt) for port, attempt in tried if not attempt.method]
    have_all_refused = len(refused) == len(tried)
    for port, attempt in refused[:1] if have_all_refused else refused:
        # Only a NIC on its GPU's PCIe switch was surely built for it, and GeForce cards never support it.
        gpus = [gpu for gpu in host.gpus if gpu.index == attempt.gpu and "GeForce" not in gpu.name]
        status: Status = "fail" if any(shares_switch(port, gpu) for gpu in gpus) else "warn"
        part = host_part(host) if have_all_refused else nic_part(host, port)
        yield Evidence(part, status, attempt.cause, attempt.remedy, "no-gpudirect", "GPUDirect RDMA does not work")


def find_rdma_unused(index: ResultIndex) -> Iterator[Finding]:
    hosts = index.result.hosts
    if not (points := [point for point in index.transfers if missed_rdma(index, point)]):
        return
    causes = [
        replace(cause, seen=f"on the {host.role}, {cause.part.name}: {cause.seen}")
        for host in hosts
        if not any(port.kind == "rdma" and port.is_usable for port in host.ports)
        for port in host.ports
        if port.kind == "rdma"
        for cause in _check_state(host, port, is_needed=True)
    ]
    mixed = ", at least in part" if any(point.traits.over_rdma for point in points) else ""  # UCX can use both
    evidence = [f"{index.extent(points)} went over TCP{mixed}", *(cause.seen for cause in causes)]
    evidence += [f"the {host.role} has no RDMA device" for host in hosts if not host.rdma_devices]
    remedy = "; ".join(dict.fromkeys(cause.remedy for cause in causes)) or (
        "check with `ib_write_bw` that the two sides reach each other over RDMA, and name their devices with "
        "--device-list; with UCX_TLS=rc, UCX fails and says why"
    )
    title, is_down = "RDMA was expected, but the data took TCP", any(cause.status == "fail" for cause in causes)
    yield Finding("rdma-unused", title, "; ".join(evidence), remedy, about_hardware=is_down)


def missed_rdma(index: ResultIndex, point: SweepPoint) -> bool:
    """Whether the point used TCP although RDMA was asked for, or both machines have RDMA and TCP was not asked for."""
    hosts, options = index.result.hosts, index.result.options
    was_named = point.backend in options.get("backend", ())
    if not (hosts and point.traits.over_sockets) or (was_named and point.traits.fills_link != "rdma"):
        return False
    choices = [choice for host in hosts for choice in _chooses_rdma(host, options.get("device_list", []))]
    if choices:
        return all(choices) and point.traits.fills_link == "rdma"
    return not index.one_machine and all(host.rdma_devices for host in hosts)


def _chooses_rdma(host: Host, device_list: list[str]) -> Iterator[bool]:
    """Yields True for each setting that selects RDMA, and False for each that selects TCP."""
    if "MC_FORCE_TCP" in host.environment:
        yield False
    if (transports := host.environment.get("UCX_TLS", "all")) != "all":
        names_rdma = bool(_RDMA_TRANSPORT.search(transports))
        if not transports.startswith("^"):
            yield names_rdma
        elif names_rdma:
            yield False
    names = host.environment.get("UCX_NET_DEVICES", "").split(",")
    if host.role == "initiator":
        names += device_list
    if named := [port for name in names if (port := find_port(host, name))]:
        yield any(port.kind == "rdma" for port in named)
