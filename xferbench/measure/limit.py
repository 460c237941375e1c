"""The limit of a point that has just been measured: what the narrowest link on its path could carry, as built."""

import functools
from collections.abc import Sequence

from xferbench.backends.support.data_address import NO_EFFECT
from xferbench.measure import network
from xferbench.results import wires
from xferbench.results.model import SweepPoint
from xferbench.sweep.case import Case
from xferbench.system.facts import Host


def set_limit(point: SweepPoint, case: Case, hosts: Sequence[Host], link_gbit_s: float | None = None) -> None:
    pairs = [(flow.initiator_device, flow.target_device, flow.block_bytes or case.block_bytes) for flow in case.flows]
    in_step = any(flow.block_bytes for flow in case.flows)  # a traffic matrix moves in rounds
    ports = functools.partial(network.port_wires, point, len(case.flows) * case.lanes_per_flow, link_gbit_s)
    streams = wires.streams_of(point, hosts, pairs)
    if point.crosses_network and hosts[0].machine == hosts[-1].machine and not all(map(ports, streams)):
        streams = []  # a virtual link between containers may be narrower than any GPU's
    wires.set_limit(point, streams, ports, in_step)
    if link_gbit_s and not network.takes_given_rate(point):
        point.warnings.append(f"--link-gbit-s {NO_EFFECT}")
