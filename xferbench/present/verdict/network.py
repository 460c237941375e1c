"""Findings about network ports."""

from collections.abc import Iterator

from xferbench.present.verdict.subject import ROLES, Finding, Subject
from xferbench.results.wires import hardware_under, interfaces_of
from xferbench.system.facts import Host, Port


def find_slow_port(subject: Subject) -> Iterator[Finding]:
    """Of the ports that carried no data, only an RDMA port that lags its siblings: others are often slow by design."""
    slow: dict[tuple[str, str], tuple[Host, Port]] = {}
    for role, host in zip(ROLES, subject.result.hosts, strict=False):
        points = [point for point in subject.transfers if point.crosses_network and point.limit_kind != "given"]
        names = dict.fromkeys(name for point in points for name in interfaces_of(point.placement.get(role)))
        used = [port for name in names for port in hardware_under(host, name)]
        for port in [*filter(_is_below_its_rate, used), *(each for each in host.ports if _lags_siblings(host, each))]:
            slow[host.machine, port.name] = host, port
    if slow:
        evidence = "; ".join(_describe(host, port) for host, port in slow.values())
        checks = dict.fromkeys(f"`{_command(port)}`" for _, port in slow.values())
        yield Finding(
            "port-rate",
            "a network port is below its rate",
            evidence,
            f"reseat or replace the cable, and check the speed set on the switch; {' and '.join(checks)} shows the "
            "link. If the network was built slower than its cards, state its rate with --link-gbit-s",
        )


def _is_below_its_rate(port: Port) -> bool:
    return port.built_gbit_s is not None and (port.state == "down" or 0 < (port.gbit_s or 0) < port.built_gbit_s)


def _lags_siblings(host: Host, port: Port) -> bool:
    siblings = [each for each in host.ports if (each.board, each.link_layer) == (port.board, port.link_layer)]
    faster = sum((each.gbit_s or 0) > (port.gbit_s or 0) for each in siblings)
    return bool(port.board and port.gbit_s) and faster >= sum(each.gbit_s == port.gbit_s for each in siblings)


def _describe(host: Host, port: Port) -> str:
    now = f"runs at {port.gbit_s:g} Gbit/s" if port.gbit_s else f"is {port.state}"
    return f"{port.name} on {host.hostname or 'the ' + host.role} {now}, and was built for {port.built_gbit_s or 0:g}"


def _command(port: Port) -> str:
    if port.link_layer == "InfiniBand" and port.kind == "rdma":
        return f"ibstat {port.name.replace(':', ' ')}"
    return "ibstat" if port.link_layer == "InfiniBand" else f"ethtool {port.netdev or port.name}"
