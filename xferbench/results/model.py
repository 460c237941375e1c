"""The result file's types. Field names are a contract: add to them, with a default, but never rename one."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct, field

FORMAT_VERSION = 1

RunStatus = Literal["ok", "failed", "interrupted", "running"]
PointStatus = Literal["ok", "skipped", "failed"]


class Build(Struct, kw_only=True):
    version: str
    mode: str
    commit: str | None = None
    compiler: str = ""


class PcieBridge(Struct, kw_only=True):
    """The link from a PCIe switch towards the CPU, which all devices below the switch share."""

    address: str
    generation: int  # as built
    width: int
    current_generation: int | None = None
    current_width: int | None = None


class GpuLink(Struct, kw_only=True):
    """One NVLink, or one C2C link to the CPU."""

    up: bool
    gb_s: float | None = None  # each way
    peer: str | None = None  # "switch", or the PCI address of a GPU


class Gpu(Struct, kw_only=True):
    index: int
    name: str
    uuid: str
    pci_address: str = ""
    memory_bytes: int = 0
    l2_bytes: int = 0
    numa_node: int | None = None
    pcie_generation: int | None = None
    pcie_max_generation: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    peers: list[int] = []  # indices of the GPUs that this one can address directly
    pcie_card_generation: int | None = None  # the card's own, where `pcie_max_*` is that of card and slot together
    pcie_card_width: int | None = None
    pcie_bridges: list[PcieBridge] = []
    nvlinks: list[GpuLink] = []
    c2c_links: list[GpuLink] = []
    memory_clock_mhz: float | None = None
    memory_bus_bits: int | None = None
    other_processes: int | None = None  # that computed on it before the run
    busy_percent: int | None = None  # before the run


class Port(Struct, kw_only=True):
    """A network interface, or one port of an RDMA device. Virtual ones have no rates."""

    name: str  # "eth0" or "mlx5_0:1"
    kind: str  # "ethernet" for any IP interface, or "rdma"
    state: str = ""  # "up", or the kernel's word for what it is instead
    link_layer: str = ""  # "Ethernet" or "InfiniBand"
    gbit_s: float | None = None  # as negotiated now
    built_gbit_s: float | None = None
    numa_node: int | None = None
    pci_address: str = ""
    board: str = ""  # an RDMA device's model
    netdev: str | None = None  # an RDMA port's IP interface
    members: list[str] = []  # the interfaces that a bond, a VLAN or software RDMA sends through

    @property
    def is_up(self) -> bool:
        return self.state == "up"


class Limits(Struct, kw_only=True):
    """What the container or the login allows; None is unlimited or unknown."""

    memory_bytes: int | None = None
    cpu_cores: float | None = None
    locked_memory_bytes: int | None = None
    dev_shm_bytes: int | None = None


class Host(Struct, kw_only=True):
    role: str
    pid: int
    worker_pid: int | None = None  # the target's child that holds its memory
    hostname: str = ""
    machine: str = ""  # equal for two processes under one running kernel
    kernel: str = ""
    architecture: str = ""
    cpu_model: str = ""
    cpu_count: int = 0
    cpus: list[int] = []  # where the process may run
    cache_bytes: dict[str, int] = {}  # one instance of each level
    last_level_caches: int = 1
    numa_nodes: dict[int, list[int]] = {}
    memory_bytes: int = 0
    gpus: list[Gpu] = []
    gpu_driver: str | None = None
    gpu_absence: str | None = None  # why `gpus` is empty
    rdma_devices: list[str] = []
    ports: list[Port] = []
    libraries: dict[str, str] = {}
    limits: Limits = field(default_factory=Limits)
    environment: dict[str, str] = {}
    build: Build | None = None


class Latency(Struct, kw_only=True):
    """Microseconds. A percentile without enough samples behind it is None."""

    samples: int
    mean: float
    p50: float | None = None
    p99: float | None = None
    max: float | None = None


class Mismatch(Struct, kw_only=True):
    """The first wrong byte at the destination."""

    block: int  # index in the batch
    offset: int  # from that block's start; outside the block for a stray write
    expected: int
    found: int
    slot: int
    stray: bool


class Share(Struct, kw_only=True):
    """One device pair's or one direction's part of a point, over the point's wall time, so that the parts add up."""

    op: str
    initiator_device: int
    target_device: int
    bytes: int
    bandwidth_gb_s: float
    active_gb_s: float | None = None  # over the time until this part was done, so that a slow pair shows


class GpuState(Struct, kw_only=True):
    """A GPU that took part in a point."""

    index: int
    pcie_generation: int | None = None  # right after the pass, before the link could slow down to save power
    pcie_width: int | None = None
    resting_pcie_gb_s: float | None = None  # what crossed its link while both sides rested, before the route's points


class Placement(Struct, kw_only=True):
    """Where one side ran during the bandwidth pass."""

    cpu_cores: float | None = None  # CPU seconds per second
    cpus: list[int] = []  # where its measuring threads were seen
    memory_node: int | None = None
    throttled: list[str] = []
    interface: str | None = None  # the network interface or RDMA port that carried the data; "a,b" for several
    bound_to: str | None = None  # the NUMA node that an unpinned side kept to, and why: "node 1 (GPU 4)"
    counters: dict[str, int] = {}  # the error counters that rose during the point, and by how much
    gpus: list[GpuState] = []


class Moment(Struct, kw_only=True):
    """A window of a soak."""

    seconds: float  # when it ended, from the soak's start
    gb_s: float


class Point(Struct, kw_only=True):
    """What every kind of point has."""

    status: PointStatus = "ok"
    reason: str | None = None
    verified: bool = False
    shared_gpu: bool = False
    warnings: list[str] = []


class SweepPoint(Point, kw_only=True):
    backend: str
    path: str | None = None
    engine: str | None = None  # as asked for; None when the fastest was taken, which `path` names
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
    transfers: int = 0
    bytes: int = 0
    seconds: float = 0.0
    bandwidth_gb_s: float | None = None
    repeats_gb_s: list[float] = []
    crosses_network: bool | None = None  # also between namespaces of one machine; None in older files
    limit_gb_s: float | None = None  # what the narrowest link on the path could carry, as built
    limit_path: str | None = None  # that link
    limit_kind: str | None = None  # "pcie", "nvlink", "c2c", "vram", "ethernet", "rdma" or "given"
    ceiling_gb_s: float | None = None
    ceiling_is_own: bool | None = None  # it came from the point's own engine; None in files from before this field
    repeats_ceiling_gb_s: list[float] = []
    ceiling_path: str | None = None
    windows: int = 0
    worst_window_gb_s: float | None = None
    spread_percent: float | None = None
    timeline: list[Moment] = []
    latency_us: Latency | None = None
    round_trip_us: Latency | None = None
    prepare_us: float | None = None
    post_us: float | None = None
    phases_us: dict[str, Latency] = {}
    pool_bytes: int = 0
    shares: list[Share] = []
    placement: dict[str, Placement] = {}
    mismatch: Mismatch | None = None


P = TypeVar("P", bound=Point)


class Result(Struct, Generic[P], kw_only=True):
    format: int = FORMAT_VERSION
    kind: str
    status: RunStatus = "running"
    error: str | None = None
    command: list[str] = []
    started: str
    label: str | None = None
    ci_url: str | None = None
    seed: int | None = None
    build: Build
    hosts: list[Host] = []
    warnings: list[str] = []
    points: list[P] = []
