"""Findings about where the memory lies and how the devices are connected."""

from collections.abc import Iterator

from xferbench.gpu.vendor_info import VendorInfo
from xferbench.judge.result_index import ResultIndex, more_cases
from xferbench.judge.verdict import Finding
from xferbench.results.end import End
from xferbench.results.model import SweepPoint


def no_peer_access_finding(evidence: str, vendor: VendorInfo) -> Finding:
    remedy = f"choose GPUs that {vendor.show_peers} shows as OK; if the cards should have it, check ACS and the IOMMU"
    return Finding("no-peer-access", "no peer access", evidence, remedy)


def find_shared_gpu(index: ResultIndex) -> Iterator[Finding]:
    if points := index.view.lacking_own_gpu(index.measured):
        remedy = f"give each process a GPU of its own: {index.view.own_gpu_remedy}"
        if len({gpu.uuid for host in index.result.hosts for gpu in host.gpus}) == 1:
            remedy = "this run sees one GPU; a link between GPUs takes a machine with more, or a second host"
        yield Finding(
            "shared-gpu",
            "the processes share a GPU",
            f"{index.extent(points)} ran within one card, so they show its memory and time slicing, not a link",
            remedy,
        )


def find_no_peer_access(index: ResultIndex) -> Iterator[Finding]:
    """Reports GPU pairs that lack peer access. Skipped points count too, as this is often why they were skipped."""
    pairs: dict[tuple[int, int], None] = {}
    for point in index.result.points if index.one_machine else ():
        if isinstance(point, SweepPoint) and point.initiator_seg == point.target_seg == "vram":
            near, far = (host.gpus for host in (index.result.hosts[0], index.result.hosts[-1]))
            for part in point.shares or (point,):
                own = next((gpu for gpu in near if gpu.index == part.initiator_device), None)
                uuid = next((gpu.uuid for gpu in far if gpu.index == part.target_device), None)
                other = next((gpu for gpu in near if gpu.uuid == uuid), None)  # as the initiator numbers it
                if own and other and other is not own and other.index not in own.peers:
                    pairs[own.index, other.index] = None
    if pairs:
        (first, second), *rest = pairs
        evidence = f"GPU {first} cannot address GPU {second}, so transfers are skipped or go through the host"
        yield no_peer_access_finding(evidence + more_cases(len(rest)), index.vendor)


def find_remote_numa(index: ResultIndex) -> Iterator[Finding]:
    if not any(len(host.numa_nodes) > 1 for host in index.result.hosts):
        return
    if points := index.most_of_a_series(lambda point: numa_crossing(index, point)):
        evidence, flags = numa_crossing(index, points[-1])
        remedy = f"pin with {flags}; memory follows the CPUs"
        yield Finding("remote-numa", "memory is on a remote NUMA node", f"{evidence} ({index.extent(points)})", remedy)


def numa_crossing(index: ResultIndex, point: SweepPoint) -> tuple[str, ...]:
    """If a side's DRAM is on a remote NUMA node, returns the evidence and the flags that mend it, and else nothing."""
    sides = index.sides(point)
    for side in sides:
        placement = point.placement.get(side.role)
        if side.seg != "dram" or placement is None or placement.memory_node is None:
            continue
        neighbours = sides if index.one_machine else [side]
        user, nodes = _user_of_dram(point, neighbours)
        if nodes and placement.memory_node not in nodes:
            evidence = f"the {side.role}'s DRAM is on node {placement.memory_node}, but {user} on node {nodes[0]}"
            roles = [end.role for end in neighbours if end.seg in ("dram", "vram")]
            return evidence, " ".join(f"--{role}-cpus node{nodes[0]}" for role in roles)
    return ()


def _user_of_dram(point: SweepPoint, sides: list[End]) -> tuple[str, list[int]]:
    """Returns a phrase for what accesses the DRAM (a GPU if one takes part, else the CPU), and its NUMA nodes."""
    if gpu := next((side.gpu for side in sides if side.gpu), None):
        return f"GPU {gpu.index} is", [] if gpu.numa_node is None or point.shares else [gpu.numa_node]
    side = sides[0]
    cpus = set(point.placement[side.role].cpus) if side.role in point.placement else set()
    nodes = [node for node, members in side.host.numa_nodes.items() if cpus.intersection(members)]
    return f"the {side.role} ran", nodes
