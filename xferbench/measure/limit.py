"""The limit of a point that has just been measured: what the narrowest link on its path could carry, as built."""

from collections.abc import Sequence

from xferbench.results import wires
from xferbench.results.model import Host, SweepPoint
from xferbench.sweep.case import Case


def set_limit(
    point: SweepPoint, case: Case, hosts: Sequence[Host], network: wires.NetworkWires = lambda _: []
) -> None:
    """`network` gives the ports that a stream crosses. Between machines there is no limit without them."""
    pairs = [(flow.initiator_device, flow.target_device, flow.block_bytes or case.block_bytes) for flow in case.flows]
    in_step = any(flow.block_bytes for flow in case.flows)  # a traffic matrix moves in rounds
    wires.set_limit(point, wires.streams_of(point, hosts, pairs), network, in_step)
