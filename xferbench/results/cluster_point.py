"""The point of `xferbench cluster`, and the pair test that it belongs to."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from xferbench.results.model import SweepPoint
from xferbench.units import KIB

# "survey" tests the planned pairs, and "retest" a bad pair again. "watch" repeats a passed test to catch intermittent
# faults. "control" tests a healthy pair, and "load" runs many flows at once. Older files have GPUs' links as "own".
Stage = Literal["own", "survey", "retest", "watch", "control", "load"]
Blockage = Literal["all packets", "large frames"]

LEAST_BANDWIDTH_BYTES = 64 * KIB  # a smaller transfer is judged by its latency


class PairTest(NamedTuple):
    """One flow in one direction of one rail between two hosts, or one link within a host."""

    sender: str
    receiver: str
    rail: str | None = None
    gpus: tuple[int | None, int | None] | None = None  # source and destination GPU within a host; None is DRAM
    flow: int = 0  # flows of one pair differ in their port or label, so that switches hash them to other paths

    @classmethod
    def loopback(cls, host: str) -> "PairTest":
        """Returns the test of TCP within one host, which only its CPU limits."""
        return cls(host, host, gpus=(None, None))

    @property
    def hosts(self) -> tuple[str, str]:
        return self.sender, self.receiver


class ClusterPoint(SweepPoint, kw_only=True):
    initiator_host: str
    target_host: str  # equals `initiator_host` for a test within one host
    initiator_nic: str | None = None  # None without --device-list
    target_nic: str | None = None
    rail: str | None = None  # the name that most hosts have for those NICs
    stage: Stage = "survey"
    round: int = 0  # the round in which it was measured, counted from 1
    step: int = 0  # equal for the tests that ran at once
    alone: bool = False  # no other test can have shared a link with it
    of_fleet: float | None = None  # its speed over that of healthy like hardware: below 1 is worse, for latency too
    of_earlier: float | None = None  # under --retest, its bandwidth over what was healthy in the earlier run
    flow: int = 0
    flow_ports: tuple[int, int] | None = None  # the initiator's and the target's TCP port; `traits` has RoCE's label
    hops: tuple[str | None, ...] = ()  # the routers on the flow's path; None for one that did not answer
    blocked: Blockage | None = None  # what a probe could not get through, so that nothing was measured
    segments: int = 0  # the TCP segments that the initiator sent
    lost_segments: int = 0
    # The rest describe a load as a whole, so they are equal on all of its flows.
    pattern: str = "pairs"
    flows: int = 1
    total_gb_s: float | None = None  # all flows' bytes, over the time until the last was done
    fairness: float | None = None  # Jain's index of the flows' rates: 1 if they are equal

    def __post_init__(self) -> None:
        self.rail = self.rail or self.initiator_nic

    @property
    def sender(self) -> str:
        return self.initiator_host if self.op == "write" else self.target_host

    @property
    def receiver(self) -> str:
        return self.target_host if self.op == "write" else self.initiator_host

    @property
    def is_own(self) -> bool:
        return self.initiator_host == self.target_host

    @property
    def ends(self) -> tuple[tuple[str, str, str | None], ...]:
        """Returns the role, the host and the NIC of each end."""
        return ("initiator", self.initiator_host, self.initiator_nic), ("target", self.target_host, self.target_nic)

    @property
    def gpus(self) -> tuple[int | None, int | None]:
        """Returns the index of the initiator's GPU and of the target's, with None for an end in DRAM."""
        return (
            self.initiator_device if self.initiator_seg == "vram" else None,
            self.target_device if self.target_seg == "vram" else None,
        )

    @property
    def test(self) -> PairTest:
        return PairTest(self.sender, self.receiver, self.rail, self.gpus if self.is_own else None, self.flow)

    @property
    def case(self) -> Hashable:
        """Returns a key for the engine, memory and shape of the transfer, without its hosts, backend and operation."""
        shape = self.block_bytes, self.batch, self.layout, self.cache, self.threads, self.depth
        return self.engine, self.initiator_seg, self.target_seg, shape

    @property
    def is_for_latency(self) -> bool:
        return self.block_bytes * self.batch < LEAST_BANDWIDTH_BYTES
