"""The messages between the coordinator and the members."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from xferbench.control.launchers import MAX_RANKS
from xferbench.control.messages import Bye, Failure, Message, Name
from xferbench.kinds.cluster.inventory import HostInventory
from xferbench.kinds.cluster.schedule import MAX_FAN_IN
from xferbench.results.cluster_point import Blockage, ClusterPoint
from xferbench.results.model import CheckPoint, CollectivePoint
from xferbench.system.facts import Host

INTERRUPTED = "was interrupted"  # the failure that a member's Bye carries after a signal

Seg = Literal["dram", "vram"]
_RankCount = Annotated[int, Meta(ge=1, le=MAX_RANKS)]


def ping_interval_s(timeout_s: float) -> float:
    """Returns the time between pings. It is longer than a pair's, because the coordinator hears from every host."""
    return min(timeout_s / 8, 4.0)


class ForeignJoin(Struct):
    """The part of a request to join that every version of the control protocol has."""

    rank: int
    name: Name
    settings: dict[Name, str]


class VersionRefusal(Message, tag="Dismiss"):
    """Refuses a member of another protocol version. The tag is the one under which 0.1.0 reads a refusal."""

    refusal: str


class JoinCluster(Message):
    rank: int
    size: int
    name: Name
    settings: dict[Name, str]  # the release and a digest of each option's value, which must match the coordinator's


class GetInventory(Message):
    """Asks a member to describe its host. It is the first request that every member gets."""

    public_ip: Name | None  # the address to listen on, if the member reached the coordinator over loopback


class CheckHost(Message):
    pass


class CheckDone(Message):
    host: Host | None
    points: list[CheckPoint]
    error: str | None = None  # set if the check could not run; a part that fails is no error


class StartTargets(Message):
    """Asks a member to act as the target of `count` initiators."""

    nic: Name | None
    count: Annotated[int, Meta(ge=1, le=MAX_FAN_IN)]
    pins_port: bool = False  # tcp takes data on the port that `OpenPort` was answered with


class OpenPort(Message):
    """Asks a member to let probes connect to its data port, until it is next asked to be a target."""

    nic: Name | None
    interface: Name | None  # that of the NIC; without one, the address for control is used


class PortOpen(Message):
    ip: Name
    port: Annotated[int, Meta(ge=1, le=65535)]


class ProbeFlow(Message):
    target: PortOpen
    interface: Name | None
    flow: Annotated[int, Meta(ge=0, le=32)]
    flow_label: int | None
    with_hops: bool


class FlowReport(Message):
    ports: tuple[int, int]  # the initiator's and the target's
    blocked: Blockage | None = None
    error: str | None = None
    hops: tuple[str | None, ...] = ()


class ListenOnRails(Message):
    """Starts the check of the cables. `SendBroadcasts` and `GetBroadcasts` follow, once all members have answered."""

    host: Name
    interfaces: dict[Name, Name]  # by rail
    port: Annotated[int, Meta(ge=1, le=65535)]
    nonce: Name


class SendBroadcasts(Message):
    """Asks a member to send a broadcast on each of its rails."""


class GetBroadcasts(Message):
    """Asks a member which other hosts' broadcasts arrived on each of its rails."""


class BroadcastsReport(Message):
    by_rail: dict[str, list[tuple[str, str]]]  # the hosts and rails whose broadcasts arrived


class GetLinkDrops(Message):
    nics: list[Name]


class LinkDrops(Message):
    by_nic: dict[str, dict[str, int]]


class TargetsStarted(Message):
    addresses: list[Name]


class MeasurePair(Message, kw_only=True):
    """Asks a member to measure as the initiator. An empty field takes its value from the run's options."""

    target: Name = ""
    nic: Name | None = None
    backends: tuple[Name, ...]
    op: Literal["write", "read"]
    segs: tuple[Seg, Seg] | None = None
    gpus: tuple[int, int] = (0, 0)
    sizes: tuple[int, ...] = ()
    source_port: int | None = None  # with the target's port, this keeps a tcp flow on one path
    flow_label: int | None = None  # this does the same for verbs
    count: int | None = None  # the number of timed transfers
    is_own: bool = False  # the test is within one host, so the network's options do not apply
    in_step: bool = False  # the initiator sends AtBarrier and awaits BarrierOpen before and after each timed pass


class AtBarrier(Message):
    pass


class BarrierOpen(Message):
    pass


class PointsReport(Message):
    """Carries the points of the current MeasurePair, by index. Each replaces any earlier point with that index."""

    points: dict[int, ClusterPoint]


class PointsAck(Message):
    """The answer to a PointsReport. A member waits for it before it sends another, so no queue can overflow."""


class PairDone(Message):
    points: list[ClusterPoint]  # empty when sent: the coordinator fills in those that came as PointsReport
    error: str | None = None
    warnings: tuple[str, ...] = ()
    probed: FlowReport | None = None  # the coordinator fills this in

    @property
    def is_all_skipped(self) -> bool:
        return bool(self.points) and all(point.status == "skipped" for point in self.points)


class OpenGroup(Message):
    """Asks the first host of an all-reduce's group to listen for its ranks."""

    ranks: _RankCount


class JoinGroup(Message, kw_only=True):
    size_bytes: int
    device: Literal["cpu", "cuda"]
    nics: tuple[Name, ...] = ()  # by this host's own names
    ip: Name = ""
    port: int = 0
    ranks: _RankCount = 1
    first_rank: int = 0  # that of this host
    local_ranks: _RankCount = 1


class CheckAlive(Message):
    """Asks a member for an empty GroupReply, to show that it is not frozen."""


class GroupReply(Message):
    address: tuple[Name, int] | None = None  # the answer to OpenGroup
    point: CollectivePoint | None = None
    error: str | None = None


class Shutdown(Message):
    refusal: str | None = None


_Measuring = JoinCluster | HostInventory | TargetsStarted | AtBarrier | PointsReport | PairDone | Failure | Bye
Report = _Measuring | PortOpen | FlowReport | BroadcastsReport | LinkDrops | GroupReply | CheckDone
_Probing = OpenPort | ProbeFlow | ListenOnRails | SendBroadcasts | GetBroadcasts | GetLinkDrops
_Pairing = StartTargets | MeasurePair | BarrierOpen | PointsAck
Command = GetInventory | CheckHost | Shutdown | OpenGroup | JoinGroup | CheckAlive | _Pairing | _Probing
