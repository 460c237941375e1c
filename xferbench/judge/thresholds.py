"""Every threshold that decides a part's status, each with its source."""

from typing import Generic, Literal, NamedTuple, TypeVar

from xferbench.units import GIB, KIB, MIB

Number = TypeVar("Number", int, float)


class Threshold(NamedTuple, Generic[Number]):
    value: Number
    meaning: str  # what the value is, with its unit
    source: str


# GPUs
LINKS_PER_BRIDGE = Threshold(4, "NVLinks that one bridge between two cards carries", "an A100 PCIe has 12 on three")
FEWEST_BASEBOARD_LINKS = Threshold(6, "NVLinks from which a GPU may be a module", "a V100 SXM2 has six")
HARDWARE_XIDS = frozenset({48, 56, 57, 58, 62, 63, 64, 65, 68, 69, 73, 74, 79, 80, 81, 92, 119, 120})
"""The Xids that Azure's health checks fail. Others, such as 13, 31, 43 and 45, mostly come from programs."""
TENSOR_FLOP_PER_SM_CLOCK = {
    "sm_80": 2048,
    "sm_90": 4096,
    "sm_100": 8192,
    "sm_103": 8192,
    **dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 512),
    "gfx90a": 1024,
    "gfx942": 2048,
    "gfx950": 4096,
}
"""Dense 16-bit operations with fp32 sums: the vendors' peak rates over SMs and clock, for an architecture's slowest."""
CUT_DOWN_HOPPER_SMS = Threshold(
    78, "sm_90 GPUs with at most this many SMs are held to a quarter of the rate", "H20: 148 TFLOPS from 78 SMs"
)
GEMM_PASS_SHARE = Threshold(
    0.4, "share of its rated speed at which a large GEMM passes", "measured: H100 and H200 give 0.61 to 0.64"
)
GEMM_FAIL_SHARE = Threshold(0.3, "share under which it fails", "half of healthy; a faulty H200 gave 0.14")
MEMORY_GEMM_PASS_SHARE = Threshold(
    0.5, "share of the memory's rate at which a decode GEMM passes", "measured: an H200 gives 0.73 to 0.76"
)
MEMORY_GEMM_FAIL_SHARE = Threshold(0.4, "share under which it fails", "just over half of healthy")
OWN_GEMM_FLOP_PER_SM_CLOCK = Threshold(
    2048, "the most that our own GEMM is held to", "A100's rated speed; on an H200 the kernel gave 2,450"
)
OWN_GEMM_PASS_SHARE = Threshold(0.7, "share of that at which our own GEMM passes", "allows for a power-capped clock")
OWN_GEMM_FAIL_SHARE = Threshold(0.5, "share under which it fails", "half of an A100's rated speed")
FULL_PCIE_LINK_SHARE = Threshold(
    0.6, "share of a PCIe link's rate from which a copy counts as filling it", "a copy gives 0.8, and half a link 0.4"
)
OUTDATED_PCIE_GENERATION = Threshold(
    3, "a slot of this generation or less warns if the card is newer", "Gen5 cards are sold in Gen4 servers, not Gen3"
)
FOREIGN_PCIE_GB_S = Threshold(
    1.0, "GB/s on a GPU's link while we rest that show another program", "measured: an idle link carries a few MB/s"
)
FOREIGN_WAIT_US = Threshold(
    700, "microseconds that a resting GPU keeps us waiting that show another program", "a time slice is about 2,000"
)
FOREIGN_BUSY_PERCENT = Threshold(10, "utilization before a run that shows another program", "an idle GPU reads 0")

# NICs
MOST_LIKE_HOSTS = Threshold(7, "hosts of its model that a host is held against", "keeps a fleet's judging linear")
MOST_MISSING_RAILS = Threshold(2, "rails short of an even layout, past which it is another design", "our estimate")
WHOLE_SERVER_GPUS = Threshold(8, "GPUs from which no container is taken to hide some", "an HGX baseboard has eight")

# Collectives
ALL_REDUCE_PLATEAU_BYTES = Threshold(
    1 << 30, "bytes from which an all-reduce's speed is judged", "nccl-tests' published runs level off there"
)
ALL_REDUCE_NVLINK_SHARE = Threshold(
    0.6,
    "share of a GPU's NVLinks that an all-reduce's bus bandwidth must reach",
    "healthy rings on 8 A100, H200 and B200 reach 235, 367 and 682 GB/s, which is 0.7 to 0.8",
)
ALL_REDUCE_NETWORK_SHARE = Threshold(
    0.85,
    "share of a host's RDMA ports that an all-reduce's bus bandwidth must reach",
    "healthy clusters reach 24 GB/s for each 200 Gbit/s NIC, which is 0.96",
)
ALL_REDUCE_FLEET_SHARE = Threshold(
    0.7,
    "share of its largest groups' bus bandwidth that a whole fleet must reach",
    "our choice: a ring's bus bandwidth does not depend on its size, and the rest allows for latency",
)

# A server's check
LIKE_PARTS = Threshold(0.85, "share of its like's speed under which a part is slow", "healthy GPUs differ by up to 10%")
FOREIGN_RDMA_GB_S = Threshold(0.5, "GB/s on a port while we rest that show another program", "1% of 400 Gbit/s")
LIKE_AT_ONCE = Threshold(0.7, "the same while all GPUs draw on the host's memory", "our estimate")
LIKE_DRAM = Threshold(0.6, "the same for the DRAM of a NUMA node, which other programs share", "our estimate")
LIKE_MEMORY = Threshold(0.98, "share of a good server's DRAM that must be there", "one DIMM of 32 is 3%")

# Fleets
FLEET_TOLERANCE = Threshold(10, "percent below the fleet's rate at which a pair is slow", "ClusterKit takes 7")
FLEET_LATENCY = Threshold(3, "times the fleet's latency at which a pair is slow", "ClusterKit takes 2.1, within a leaf")
FASTEST_PAIRS = Threshold(0.02, "share of the pairs, and at least two, that show the healthy speed", "our estimate")
LOST_SEGMENTS = Threshold(0.001, "share of TCP segments that a pair may lose", "a tenth of the loss that we plant")
LOST_SEGMENTS_RATIO = Threshold(5, "times the fleet's median loss that a pair may lose", "our estimate")
NARROW_UPLINKS = Threshold(0.6, "share of a NIC that one flow gets between two leaves by design", "over half a link")
BAD_PARTNERS = Threshold(2, "healthy partners with which a NIC must be bad alone", "one cannot tell it from the link")
BAD_RUNS = Threshold(3, "bad runs alone that confirm a flow, or a fault that comes and goes", "our blind trials")
BAD_FLOWS = Threshold(6, "bad flows, with no good one, that rule out a single path", "1 chance in 64 on two paths")
BY_CHANCE = Threshold(0.01, "chance that any healthy NIC would have as many bad runs", "our blind trials")
LOOPBACK_HEADROOM = Threshold(10, "times a slow rate, under which a slow loopback blames the CPU", "our estimate")

# Explanations of a slow series
MOST_OVERLAP = Threshold(4, "transfers in flight that hide each other's start", "posting cannot overlap")
GAP_SHARE = Threshold(0.5, "share of its yardstick under which a cause is looked for", "our estimate")
FAR_BELOW_SHARE = Threshold(0.25, "share under which it is reported with no cause known", "our estimate")
BEYOND_NOISE_SHARE = Threshold(0.05, "share under which other load cannot explain it", "our estimate")
JUDGED_SIZES = Threshold(3, "largest sizes whose median is judged", "one point may have met a hiccup")
LARGE_BLOCK_BYTES = Threshold(256 * KIB, "bytes from which fixed costs no longer hide the bytes' cost", "our estimate")
FEWEST_DESCRIPTORS = Threshold(16, "blocks in a batch from which their cost is looked at", "our estimate")
TELLING_SIZE_RATIO = Threshold(4, "times smaller a batch, or larger a block, must be to compare with", "our estimate")
SATURATED_CORES = Threshold(0.9, "cores from which one thread is saturated", "our estimate")
BUSY_POST_SHARE = Threshold(0.8, "share of a transfer spent posting that shows the CPU moves the bytes", "our estimate")

# The two directions of a link
DIRECTIONS_ALONE = Threshold(1.7, "times apart that writes and reads may be", "healthy ones differ by up to a third")
DIRECTIONS_TOGETHER = Threshold(3, "the same while both run", "each also carries the other's acknowledgements")
DIRECTIONS_COMPETING = Threshold(4, "the same where they cross no link", "our estimate")
BANDWIDTH_BYTES = Threshold(4 * MIB, "bytes from which a transfer shows bandwidth and not latency", "our estimate")
BANDWIDTH_S = Threshold(1e-3, "seconds from which a smaller transfer does so", "our estimate")

# The conditions of a run
FEWEST_DISTURBED_POINTS = Threshold(3, "short points that must agree", "any machine disturbs one or two")
SHORTEST_PASS_S = Threshold(0.02, "seconds from which a pass shows its CPU time", "our estimate")
STARVED_SHARE = Threshold(0.7, "share of a core under which a copying thread was starved", "our estimate")
LONG_PASS_S = Threshold(1.0, "seconds from which one unstable pass is reported", "our estimate")
UNSTABLE_RATIO = Threshold(1.5, "times apart that the quartiles of repeats may be", "our estimate")
STALLED_SHARE = Threshold(0.25, "share of the mean rate under which a window is a stall", "our estimate")

# A container's limits
FEWEST_CORES = Threshold(2, "cores that a run needs", "one for the initiator and one for the target")
LEAST_MEMORY_BYTES = Threshold(GIB, "bytes of memory, locked memory and /dev/shm that a run needs", "our estimate")

# Measured speed and counters


class LinkShares(NamedTuple):
    """What a kind of link carries, as shares of its limit."""

    healthy: float  # what healthy links reach
    marginal: float  # under this, the link is in doubt
    slow: float  # under this, it fails
    source: str


LINK_SHARES = {
    "pcie": LinkShares(0.73, 0.73, 0.55, "nvbandwidth gives 0.76 to 0.88, busy VMs gave us 0.61, half a link is 0.5"),
    "nvlink": LinkShares(0.74, 0.68, 0.68, "Azure's floor is 335 of 450 GB/s; published rates are 0.8 or more"),
    "c2c": LinkShares(0.65, 0.55, 0.3, "nvbandwidth gives 0.66 to 0.9; the host's memory held one GH200 to 0.38"),
    "vram": LinkShares(0.74, 0.6, 0.6, "p2pBandwidthLatencyTest gives 0.74 on an H100, nvbandwidth 0.82 on a GB200"),
    "rdma": LinkShares(0.9, 0.8, 0.65, "Azure wants 0.9; one queue pair gave 0.71 (nccl issue 2409), and ACS 0.56"),
    "ethernet": LinkShares(0.93, 0.8, 0.8, "TCP's payload is 0.94 of the wire at an MTU of 1500"),
    "given": LinkShares(0.9, 0.8, 0.8, "as for Ethernet, with room for a rounded --link-gbit-s"),
}
BOTH_WAYS = Threshold(0.8, "factor on the shares when both directions run", "nvbandwidth on H800: 0.69 against 0.88")
BOTH_WAYS_C2C = Threshold(0.6, "the same over C2C, where the host's memory is the bound", "nvbandwidth on GH200: 0.41")
SM_COPIES = Threshold(0.8, "factor for copies by SMs", "nvbandwidth on H800: 38 GB/s against the copy engines' 55")
SEVERAL_PAIRS = Threshold(0.7, "factor for several GPUs that draw on one host's memory", "our estimate")
PCIE_PEERS = Threshold(0.6, "factor between two GPUs over PCIe", "published healthy pairs give 0.63 to 0.84")
LIKE_PAIRS = Threshold(0.5, "share of the median of like pairs, under which a pair is in doubt", "half a link")
FEWEST_LIKE_PARTS = Threshold(3, "parts needed to hold one against the others", "two have no majority")
GPU_START_S = Threshold(15e-6, "seconds that a GPU copy may take to start", "measured on H100 and H200: 5 to 10 us")
RDMA_START_S = Threshold(30e-6, "seconds that an RDMA block may take to start", "our estimate")
SOCKET_START_S = Threshold(500e-6, "seconds that a TCP transfer may take to start", "our estimate")
SOCKET_GB_S = Threshold(1.25, "GB/s that one TCP stream is sure to fill", "our estimate")
BUSY_CORES = Threshold(0.85, "cores for each thread, from which the CPU is the bound", "our estimate")


class CounterLimit(NamedTuple):
    """The most that an error counter may rise in `period_s`, and the status of a part whose counter rises faster."""

    allowed: float
    period_s: float
    status: Literal["warn", "fail"]
    source: str


_NEVER = CounterLimit(0, 1, "fail", "NVSentinel")
_RECEIVE_ERRORS = CounterLimit(10, 1, "warn", "NVSentinel's port_rcv_errors")
_NVLINK_ERRORS = CounterLimit(100, 1, "fail", "DCGM's limit for CRC errors")
COUNTER_LIMITS = {
    "PCIe replays": CounterLimit(31, 60, "fail", "DCGM allows 1.92 a minute for each of 16 Gen5 lanes"),
    "NVLink CRC errors": _NVLINK_ERRORS,
    "NVLink receive errors": _NVLINK_ERRORS,
    "NVLink replays": _NVLINK_ERRORS,
    "NVLink recoveries": CounterLimit(0, 1, "fail", "the link went down and trained again, as with link_downed"),
    "link_downed": _NEVER,
    "carrier_down_count": CounterLimit(0, 1, "fail", "Ethernet's link_downed"),
    "excessive_buffer_overrun_errors": _NEVER,
    "local_link_integrity_errors": _NEVER,
    "rnr_nak_retry_err": _NEVER,
    "symbol_error": CounterLimit(2, 60, "fail", "NVSentinel allows 120 an hour"),
    "link_error_recovery": CounterLimit(5, 60, "warn", "NVSentinel"),
    "port_rcv_errors": _RECEIVE_ERRORS,
    "port_rcv_remote_physical_errors": _RECEIVE_ERRORS,
    "rx_errors": _RECEIVE_ERRORS,
    "tx_errors": _RECEIVE_ERRORS,
    "TCP retransmissions": CounterLimit(0, 1, "warn", "only passes that lost over 2% of their segments are counted"),
}
CONGESTION = CounterLimit(100, 1, "warn", "NVSentinel's port_xmit_discards, taken for every other counter")
