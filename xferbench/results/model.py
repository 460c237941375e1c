"""The result file's types. Field names are a contract: add to them, with a default, but never rename one."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from msgspec import Struct, field

from xferbench.system.facts import Build, GpuState, Host
from xferbench.traits import Traits

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 1

RunStatus = Literal["ok", "failed", "interrupted", "running"]
PointStatus = Literal["ok", "skipped", "failed"]


def _shown_by(function: str, value: object) -> Any:
    """Calls a function of `present.notebook`, which is imported late because it is slow and in a higher layer."""
    return resolve_name(f"xferbench.present.notebook:{function}")(value)


class Latency(Struct, kw_only=True):
    """Latency statistics, in the unit that the holding field names. A percentile with too few samples is None."""

    samples: int
    mean: float
    p50: float | None = None
    p99: float | None = None
    max: float | None = None


class Stream(Struct, kw_only=True):
    """The figures of a stream of requests that arrive at a set rate."""

    offered_per_s: float
    completed_per_s: float
    capacity_per_s: float  # the rate of the same requests sent back to back; above it the queue grows
    requests: int
    load_percent: float  # the time with a request in flight, as a share of the time over which requests arrived
    saturated: bool  # the queue grew, so the latencies would rise with the length of the run
    latency_ms: Latency  # from when a request was due until all of it had arrived
    missed_per_s: float | None = None  # the lowest rate at which a search saw the bound on p99 missed


class Mismatch(Struct, kw_only=True):
    """The first wrong byte at the destination."""

    block: int  # index in the batch
    offset: int  # in bytes from that block's start; it lies outside the block for a stray write
    expected: int
    found: int
    slot: int
    stray: bool


class Share(Struct, kw_only=True):
    """One device pair's or direction's part of a point. Its bandwidth is over the point's time, so parts add up."""

    op: str
    initiator_device: int
    target_device: int
    bytes: int
    bandwidth_gb_s: float
    active_gb_s: float | None = None  # the bytes over this part's own time, which reveals a slow pair


class Placement(Struct, kw_only=True):
    """Where one side ran during the bandwidth pass."""

    cpu_cores: float | None = None  # CPU seconds per second
    cpus: list[int] = []  # the CPUs on which its measuring threads were seen
    memory_node: int | None = None
    throttled: list[str] = []
    interface: str | None = None  # the network interface or RDMA port that carried the data; "a,b" for several
    bound_to: str | None = None  # the NUMA node that an unpinned side kept to, and why: "node 1 (GPU 4)"
    counters: dict[str, int] = {}  # the error counters that rose during the point, and by how much
    gpus: list[GpuState] = []


class TimelineWindow(Struct, kw_only=True):
    """The rate during one time window of a long run (--duration)."""

    seconds: float  # when the window ended, counted from the start of the point
    gb_s: float


class BesideTrial(Struct, kw_only=True):
    """A brief run of one engine beside the GEMM, made to choose among them. Its data is not verified."""

    engine: str
    max_sms: int | None = None
    pace_gb_s: float | None = None  # the rate that the kernel was held to
    gb_s: float
    kept_percent: float  # the GEMM's speed meanwhile, as a share of its speed alone
    is_chosen: bool = False


class Beside(Struct, kw_only=True):
    """A GEMM that ran on the GPU during a point's transfers. The point's own figures are from that time."""

    workload: str
    kept_percent: float  # the GEMM's speed during the timed transfers, as a share of its speed alone
    alone_tflop_s: float
    transfer_kept_percent: float
    transfer_alone_gb_s: float
    trials: list[BesideTrial] = []


class Point(Struct, kw_only=True):
    """The fields that the points of every kind of run have."""

    status: PointStatus = "ok"
    reason: str | None = None
    cause: str | None = None  # This is why a point was skipped: its `reason` without the remedy.
    remedy: str | None = None  # how to make a skipped point run; its `reason` also ends with this text
    verified: bool = False
    shared_gpu: bool = False
    warnings: list[str] = []

    def __repr__(self) -> str:
        return str(_shown_by("describe_point", self))


class SweepPoint(Point, kw_only=True):
    """One case of a sweep with its figures, which are valid only if `status` is "ok"."""

    backend: str
    path: str | None = None  # the way that the bytes took, as display text; programs read `traits`
    traits: Traits = Traits()
    moves_data: bool = True
    passed_over: list[str] = []  # the backends that `auto` tried first and could not use
    engine: str | None = None  # the engine that the user named; if None, the fastest ran and `path` names it
    op: str
    initiator_seg: str
    target_seg: str
    initiator_device: int = 0
    target_device: int = 0
    scheme: str | None = None
    block_bytes: int
    batch: int
    layout: str = "contiguous"
    cache: str = "cold"
    threads: int = 1
    depth: int = 1
    traffic: str = "stream"
    renew: str | None = None  # "prepare" or "register" when that was done anew inside every timed transfer
    max_sms: int | None = None
    beside_workload: str | None = None
    beside: Beside | None = None
    transfers: int = 0
    bytes: int = 0
    seconds: float = 0.0
    bandwidth_gb_s: float | None = None
    repeats_gb_s: list[float] = []
    crosses_network: bool | None = None  # also true between namespaces of one machine; older files may have None
    limit_gb_s: float | None = None  # what the narrowest link on the path could carry, as built
    limit_path: str | None = None  # the name of the link that sets the limit
    limit_kind: str | None = None  # "pcie", "nvlink", "c2c", "vram", "ethernet", "rdma" or "given"
    ceiling_gb_s: float | None = None  # the reference copy's rate
    ceiling_is_own: bool | None = None  # the reference copy used the same engine as the point
    repeats_ceiling_gb_s: list[float] = []
    ceiling_path: str | None = None
    windows: int = 0
    worst_window_gb_s: float | None = None
    spread_percent: float | None = None
    unstable: bool = False  # the rate changed by more than half during a pass
    timeline: list[TimelineWindow] = []
    latency_us: Latency | None = None
    latency_clock: Literal["host", "gpu"] = "host"
    round_trip_us: Latency | None = None
    prepare_us: float | None = None
    post_us: float | None = None
    phases_us: dict[str, Latency] = {}
    pool_bytes: int = 0
    shares: list[Share] = []
    placement: dict[str, Placement] = {}
    context_switches: int | None = None  # how often the initiator's timed threads left a CPU in the bandwidth passes
    preemptions: int | None = None  # how many of those switches were involuntary
    mismatch: Mismatch | None = None


SuspectCause = Literal["measured", "intermittent", "unusable", "mtu", "cables", "address", "cpu", "inspected"]


CheckTest = Literal[
    "GEMM", "H2D", "D2H", "GPU memory", "H2D at once", "D2H at once", "P2P",
    "NIC loopback", "GPUDirect", "NIC to NIC", "DRAM", "counters",
]  # fmt: skip
Fault = Literal["wrong bytes", "hang", "error"]


class CheckPoint(SweepPoint, kw_only=True):
    """Holds one test of one part, or of one pair of parts. The initiator's device is the one that moves the bytes."""

    test: CheckTest
    nic: str | None = None
    target_nic: str | None = None
    numa_node: int | None = None  # set in the DRAM test
    attempts: int = 1  # more than one means that it was slow or failed, and was then measured alone
    is_alone: bool = True  # no other part was being tested meanwhile
    is_busy: bool = False  # it was skipped, since another program was using its GPU or NIC
    fault: Fault | None = None  # how a device failed it; None if the cause of a failure need not be a device
    tflop_s: float | None = None
    wrong_elements: int = 0  # in the GEMM's results
    like_speed: float | None = None  # the `speed` of a good server: the one that --like names, or the fleet's

    @property
    def gpus(self) -> tuple[int, ...]:
        ends = (self.initiator_seg, self.initiator_device), (self.target_seg, self.target_device)
        return tuple(dict.fromkeys(device for seg, device in ends if seg == "vram"))

    @property
    def nics(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.nic, self.target_nic))))

    @property
    def speed(self) -> float:
        """The rate in TFLOPS for a GEMM and otherwise in GB/s, or 0 if none was measured."""
        return (self.tflop_s or self.bandwidth_gb_s or 0.0) if self.status == "ok" else 0.0

    @property
    def subject(self) -> str:
        """Names what was tested, such as "GPU 0 to GPU 3" or "GPU 2 to mlx5_2"."""
        node = [] if self.numa_node is None else [f"node {self.numa_node}"]
        return " to ".join([*(f"GPU {index}" for index in self.gpus), *self.nics, *node]) or "host"


class Suspect(Struct, kw_only=True):
    """A part of a cluster that seems faulty. Fields that do not apply to its kind are None."""

    kind: Literal["host", "nic", "link", "gpu", "unreachable", "switch", "path"]
    host: str | None = None  # None for a switch, a path, or a link that is slow in the whole fleet
    nic: str | None = None
    gpu: int | None = None
    peer: str | None = None  # the host at a link's other end
    direction: Literal["send", "receive", "both"] | None = None  # as `host` sees it
    evidence: str  # a sentence for the user that names the part and what was measured
    hosts: list[str] = []  # the hosts behind a switch or a path
    name: str | None = None  # a switch's name, or the address of a path's hop
    cause: SuspectCause = "measured"  # "inspected" if the host's description or its counters show the fault
    is_certain: bool = True  # False if the evidence leaves another cause open, so that no host is excluded for it


class FabricFacts(Struct, kw_only=True):
    """What a cluster run showed about the network, besides its faults."""

    leaves: dict[str, list[str]] = {}  # the hosts under each leaf
    is_inferred: bool = True  # no topology was given, so the leaves and the oversubscription come from the rates
    oversubscription: float | None = None  # a NIC's rate over what a flow between leaves gets beside many others
    one_flow_share: float | None = None  # the share of a NIC's rate that one flow between leaves gets, if less
    slowed_to: float | None = None  # the share of their earlier rate that good pairs had at the end, if less
    unresolved_hosts: list[str] = []  # those of the bad pairs whose cause was still open when the run ended


class RanksPoint(Point, kw_only=True):
    """A point measured by several ranks. Its times run from barrier to barrier, so they are the slowest rank's."""

    method: str
    device: str
    ranks: int
    path: str | None = None
    gpus: list[str] = field(default_factory=list)  # the UUID of each rank's GPU
    gpu_states: list[GpuState] = field(default_factory=list)  # each rank's GPU, sampled at rest between the repeats
    barrier_us: float | None = None  # the time of a step with no work; the other times include it
    speedup: float | None = None  # how many times faster it is than the run's best torch method for this case


class CollectivePoint(RanksPoint, kw_only=True):
    """One operation at one size. Its `method` is the library, and its time is the mean over the ranks."""

    op: str
    datatype: str
    size_bytes: int  # the larger of a rank's input and output, after rounding
    count: int  # the elements in one rank's part of the array, or in all of it if it has no parts
    time_us: float | None = None
    repeats_us: list[float] = field(default_factory=list)
    algorithm_gb_s: float | None = None
    bus_gb_s: float | None = None
    repeats_gb_s: list[float] = field(default_factory=list)  # the bus bandwidth of each repeat
    slowest_rank: int | None = None
    slowest_us: float | None = None
    enqueue_us: float | None = None  # the host's time in one call to NCCL, which nccl-tests calls cputime
    algorithm: str | None = None  # as NCCL logged it, such as RING or NVLS; it logs none for sends and receives
    protocol: str | None = None
    transports: list[str] = field(default_factory=list)  # of the whole run, such as P2P or NET/IB/GDRDMA
    limit_gb_s: float | None = None  # the bus bandwidth at which a ring would fill the narrowest link
    limit_path: str | None = None
    limit_kind: str | None = None


class GroupRun(CollectivePoint, kw_only=True):
    """One all-reduce among some hosts of a cluster. The groups of one round ran at once."""

    hosts: list[str]
    round: int
    purpose: str  # "fleet", "search", "isolate", or "confirm", which is the fleet without the suspects


P = TypeVar("P", bound=Point)


class Result(Struct, Generic[P], kw_only=True):
    """One run, as its file holds it: how it ended, its hosts and its `points`."""

    format: int = FORMAT_VERSION
    kind: str
    status: RunStatus = "running"
    error: str | None = None
    ended_early: bool = False  # an error, other than a point's own, stopped a cluster run before its last test
    command: list[str] = []
    options: dict[str, list[str]] = {}  # the options that differ from their defaults, by field name
    from_table: bool = False  # the result was parsed from a table that nixlbench printed
    started: str
    label: str | None = None
    ci_url: str | None = None
    seed: int | None = None
    build: Build
    hosts: list[Host] = []
    like: Host | None = None  # the good server that `check --like` named
    warnings: list[str] = []
    suspects: list[Suspect] = []
    earlier_suspects: list[Suspect] = []  # those that `cluster --retest` set out to measure again
    groups: list[GroupRun] = []  # the all-reduces of `cluster --pattern allreduce`
    fabric: FabricFacts | None = None
    checks: dict[str, list[CheckPoint]] = {}  # in a cluster result, the check of each host that has GPUs
    points: list[P] = []

    @property
    def verdict(self) -> Any:
        """The judge's verdict, with its `outcome`, `parts` and `findings`. It is worked out anew each time."""
        return resolve_name("xferbench.judge.assess:judge_result")(self)

    def to_dataframe(self) -> "pandas.DataFrame":
        """Returns one row for each point, with the columns of the CSV. It needs pandas."""
        return _shown_by("to_dataframe", self)

    def __repr__(self) -> str:
        return str(_shown_by("describe_result", self))

    def _repr_html_(self) -> str:
        return str(_shown_by("format_html", self))
