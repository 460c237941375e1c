"""Lists the tests for a server. A step is a list of points, still without figures, that are measured at once."""

from collections.abc import Iterator, Sequence
from typing import Any

from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.results.model import CheckPoint, CheckTest
from xferbench.results.rails import other_nics, rails_of
from xferbench.system.facts import Gpu, Host
from xferbench.units import MIB, round_up

Step = list[CheckPoint]

# Each size keeps the fastest link of its kind busy for over ten times as long as a transfer takes to start.
_HOST_BYTES, _C2C_BYTES, _PEER_BYTES, _NIC_BYTES, _DRAM_BYTES = 16 * MIB, 64 * MIB, 64 * MIB, 2 * MIB, 16 * MIB
_HOST_DEPTH = 2  # with the next copy queued, the link does not rest while the CPU wakes and posts it
_NIC_DEPTH, _MOST_DRAM_THREADS = 8, 8
_ROUNDS, _QUICK_ROUNDS = 7, 2  # seven rounds join every pair of eight GPUs, and two tell a GPU from a link


def steps_for(host: Host, quick: bool) -> list[Step]:
    return [*_gpu_steps(host, quick), *_nic_steps(host, quick), *([] if quick else _dram_steps(host))]


def counters_point(seconds: float) -> CheckPoint:
    """Returns the point that holds how far the error counters rose over the whole check."""
    return _point("counters", "null", None, None, 0, moves_data=False, seconds=seconds)


def _point(
    test: CheckTest, backend: str, near: int | None, far: int | None, size_bytes: int, **more: Any
) -> CheckPoint:
    """Returns a test of writes between two GPUs, given by index. None stands for DRAM."""
    near_seg, far_seg = ("dram" if gpu is None else "vram" for gpu in (near, far))
    ends = {"initiator_seg": near_seg, "target_seg": far_seg, "initiator_device": near or 0, "target_device": far or 0}
    fields: dict[str, Any] = {"op": "write", **ends, **more}
    return CheckPoint(test=test, backend=backend, block_bytes=size_bytes, batch=1, **fields)


def _gpu_steps(host: Host, quick: bool) -> Iterator[Step]:
    backend = vendor_info_of(host).ipc_backend

    def with_host(test: CheckTest, op: str, gpu: Gpu) -> CheckPoint:
        size_bytes = _C2C_BYTES if gpu.c2c_links else _HOST_BYTES
        return _point(test, backend, gpu.index, None, size_bytes, op=op, engine="copy", depth=_HOST_DEPTH)

    for gpu in host.gpus:
        beyond_cache_bytes = round_up(max(_PEER_BYTES, 4 * gpu.l2_bytes), MIB)
        yield [_point("GEMM", backend, gpu.index, gpu.index, 0, moves_data=False)]
        yield [with_host("H2D", "read", gpu)]
        yield [with_host("D2H", "write", gpu)]
        yield [_point("GPU memory", backend, gpu.index, gpu.index, beyond_cache_bytes, engine="copy")]
    if len(host.gpus) > 1 and not quick:
        yield [with_host("H2D at once", "read", gpu) for gpu in host.gpus]
        yield [with_host("D2H at once", "write", gpu) for gpu in host.gpus]
    for pairs in _rounds(host.gpus)[: _QUICK_ROUNDS if quick else _ROUNDS]:
        for ends in (pairs, [pair[::-1] for pair in pairs]):
            yield [_point("P2P", backend, near.index, far.index, _PEER_BYTES, engine="copy") for near, far in ends]


def _rounds(gpus: Sequence[Gpu]) -> list[list[tuple[Gpu, Gpu]]]:
    """Returns rounds of disjoint pairs that have peer access. Neighbours come first, as bridges join those."""
    count = len(gpus)
    rounds = (
        [(gpus[near], gpus[near ^ mask]) for near in range(count) if near < near ^ mask < count]
        for mask in range(1, 2 * count)
    )
    return list(filter(None, ([(near, far) for near, far in pairs if far.index in near.peers] for pairs in rounds)))


def _nic_steps(host: Host, quick: bool) -> Iterator[Step]:
    def over(test: CheckTest, nic: str, target_nic: str, gpu: int | None = None) -> Step:
        return [_point(test, "verbs", gpu, gpu, _NIC_BYTES, depth=_NIC_DEPTH, nic=nic, target_nic=target_nic)]

    usable = {port.nic for port in host.ports if port.kind == "rdma" and port.is_usable}
    rails = {nic: gpu for nic, gpu in rails_of(host).items() if nic in usable}
    for nic in (*rails, *other_nics(host)):
        yield over("NIC loopback", nic, nic)
        if (gpu := rails.get(nic)) is not None:
            yield over("GPUDirect", nic, nic, gpu)
    if len(ring := list(rails)) > 1 and not quick:
        yield from (over("NIC to NIC", nic, after) for nic, after in zip(ring, [*ring[1:], ring[0]], strict=True))


def _dram_steps(host: Host) -> Iterator[Step]:
    allowed = {node: len(set(cpus) & set(host.cpus)) for node, cpus in host.numa_nodes.items()}
    nodes = [node for node, cpu_count in allowed.items() if cpu_count]
    threads = min([_MOST_DRAM_THREADS, *(allowed[node] for node in nodes)])
    for node in nodes or [None]:  # type: ignore[list-item]
        yield [_point("DRAM", "shm", None, None, _DRAM_BYTES, numa_node=node, threads=threads if nodes[1:] else 1)]
