"""Times and verifies one collective at one size, on one rank."""

import os
from functools import partial
from statistics import fmean, median

import torch
from msgspec import structs

from xferbench.control.launchers import MAX_GLOO_RANKS
from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.kinds.collective import nccl_log
from xferbench.kinds.collective.buffers import CollectiveBuffers
from xferbench.kinds.collective.libraries import GlooCollectives, NcclCollectives, load_nccl
from xferbench.kinds.collective.limits import BusLimit, gpu_limit, network_limit
from xferbench.kinds.collective.operations import DATATYPES, bus_factor, parts_of
from xferbench.kinds.collective.options import Collective
from xferbench.ranks.case_loop import RankCase
from xferbench.ranks.group import Group
from xferbench.ranks.timing import again_if_suspended
from xferbench.results.model import CollectivePoint
from xferbench.system import network
from xferbench.units import format_size

_MAX_SLOTS = 256
_SMALLER = "lower -e"
_SLOWDOWN_ALLOWED = 4  # a series of calls stalls once it takes this many times what its first call predicts


def plan(group: Group, options: Collective) -> list["CollectiveCase"]:
    method = vendor_info_of(group.host).collectives.lower() if group.on_gpu else "gloo"
    points = [
        CollectivePoint(
            method=method, device=group.device.type, ranks=group.size, op=op, datatype=datatype, size_bytes=size_bytes,
            count=size_bytes // parts_of(op, group.size) // DATATYPES[datatype].element_bytes,
            reason=f"gloo has no {datatype}" if datatype.startswith("f8") and not group.on_gpu else None,
        )
        for op, datatype, size_bytes in options.shapes(group.size, group.on_gpu)
    ]  # fmt: skip
    largest_bytes = max(point.size_bytes for point in points)
    is_large = group.size > MAX_GLOO_RANKS  # then the group server stands in for gloo's barrier, until NCCL can
    if is_large:
        group.cpu_barrier = partial(group.group_client.gather, None, None)
    group.check_fits(_need_bytes(largest_bytes, 1), _SMALLER)
    library, transports, nics = _connect_nccl(group, points) if group.on_gpu else _connect_gloo(group)
    if is_large:
        smallest = structs.replace(points[0], op="all-reduce", datatype="float", size_bytes=4, count=1)
        buffers = CollectiveBuffers(smallest, group.rank, group.device, slots=1, seed=0)
        group.cpu_barrier = partial(library.run, buffers, calls=1)
    used = group.group_client.gather((transports, nics), tuple[set[str], set[str]])
    transports = set().union(*(transports for transports, _ in used))
    nics = set().union(*(used[rank][1] for rank in group.local_ranks))
    limits = {op: _limit(group, op, transports, nics, options.link_gbit_s) for op in options.op}
    for point in points:
        point.transports, point.path = sorted(transports), " + ".join(sorted(transports))
        if limit := limits[point.op]:
            point.limit_gb_s, point.limit_path, point.limit_kind = limit
    return [CollectiveCase(group, point, options, library, largest_bytes) for point in points]


def _connect_gloo(group: Group) -> tuple[GlooCollectives, set[str], set[str]]:
    """Returns the library, and this rank's transports and NICs."""
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").replace(",", " ").split()
    # gloo sends each call through one interface, so only one counts for the limit.
    nics = (
        set() if group.one_host else set(named[:1] or filter(None, [network.interface_of(group.group_client.own_ip)]))
    )
    return GlooCollectives(group), {"TCP"}, nics


def _connect_nccl(group: Group, points: list[CollectivePoint]) -> tuple[NcclCollectives, set[str], set[str]]:
    """Returns NCCL, its transports and its NICs. Each collective runs once with the log on, to record its algorithm."""
    if not (reread_settings := getattr(load_nccl(), "ncclResetDebugInit", None)):
        group.warnings.append("this NCCL cannot turn its log off again, which adds a few us to each call")
    with nccl_log.captured_log(reread_settings or (lambda: None)) as read_log:
        library, logs = NcclCollectives(group), []
        for point in points:
            library.run(CollectiveBuffers(point, group.rank, group.device, slots=1, seed=0), calls=1)
            logs.append(read_log())
            point.algorithm, point.protocol = nccl_log.algorithm_in(logs[-1])
            torch.cuda.empty_cache()
    return library, nccl_log.transports_in("".join(logs)), nccl_log.nics_in("".join(logs))


def _limit(group: Group, op: str, transports: set[str], nics: set[str], given_gbit_s: float | None) -> BusLimit | None:
    """Returns the lowest limit of any rank, or None if a link that carries data has no known rate."""
    limits, is_networked = [], any(name not in ("P2P", "SHM") for name in transports)
    if group.on_gpu:
        own = next((gpu for gpu in group.host.gpus if gpu.uuid == group.gpus[group.rank]), None)
        addresses = group.group_client.gather(own and own.pci_address, str | None)
        peers = [addresses[rank] for rank in group.local_ranks if rank != group.rank and addresses[rank]]
        limits.append(own and gpu_limit(own, peers, transports))
    if is_networked:
        limits.append(network_limit(op, group.host, nics, len(group.local_ranks), group.size, given_gbit_s))
    everyones = [limit for own in group.group_client.gather(limits, list[BusLimit | None]) for limit in own]
    return min(everyones) if everyones and all(everyones) and not group.shared_gpu else None


def _need_bytes(size_bytes: int, slots: int) -> int:
    return (2 * slots + 2) * size_bytes  # the inputs, the outputs, the expected output and its comparison


class CollectiveCase(RankCase[CollectivePoint]):
    smaller, has_barriers = _SMALLER, False

    def __init__(
        self,
        group: Group,
        point: CollectivePoint,
        options: Collective,
        library: GlooCollectives | NcclCollectives,
        largest_bytes: int,
    ) -> None:
        super().__init__(group, [point])
        self._options, self._library = options, library
        # As in nccl-tests, successive calls move through buffers of the largest size, so that caches help less.
        self._slots = min(largest_bytes // point.size_bytes, options.num_iter, _MAX_SLOTS)
        self.name = f"{point.op} of {format_size(point.size_bytes)}"
        self.need_bytes = _need_bytes(point.size_bytes, self._slots)
        self._repeats: list[list[tuple[float, float | None]]] = []  # what `run` returned, by repeat and then by rank

    def measure(self, point: CollectivePoint) -> None:
        group, group_client, options = self.group, self.group.group_client, self._options
        with self.setting_up():
            buffers = CollectiveBuffers(point, group.rank, group.device, self._slots, options.seed)
            group.barrier()
        call_s, _ = self._library.run(buffers, 1)
        calls = max(options.num_iter, options.warmup_iter) if group.on_gpu else 0  # gloo's calls each count as progress
        with group_client.doing(group_client.activity, _SLOWDOWN_ALLOWED * call_s * calls):
            self._library.run(buffers, options.warmup_iter)
            times_s = again_if_suspended(group, lambda: self._time_calls(buffers))
            self._repeats.append(group_client.gather(times_s, tuple[float, float | None]))
        with self.setting_up():
            self.judge(buffers.first_error())

    def _time_calls(self, buffers: CollectiveBuffers) -> tuple[float, float | None]:
        buffers.outputs.zero_()  # so that the check is of what the timed calls wrote
        self.group.barrier()
        return self._library.run(buffers, self._options.num_iter)

    def conclude(self, point: CollectivePoint) -> float:
        to_us, factor = 1e6 / self._options.num_iter, bus_factor(point.op, point.ranks)
        point.repeats_us = [to_us * fmean(done_s for done_s, _ in ranks) for ranks in self._repeats]
        point.repeats_gb_s = [factor * point.size_bytes / time_us / 1e3 for time_us in point.repeats_us]
        point.time_us = median(point.repeats_us)
        point.algorithm_gb_s = point.size_bytes / point.time_us / 1e3
        point.bus_gb_s = factor * point.algorithm_gb_s
        ranks_us = [to_us * median(ranks[rank][0] for ranks in self._repeats) for rank in range(point.ranks)]
        point.slowest_us, point.slowest_rank = max(ranks_us), ranks_us.index(max(ranks_us))
        if self.group.on_gpu:
            point.enqueue_us = to_us * median(fmean(seconds or 0 for _, seconds in ranks) for ranks in self._repeats)
        return point.time_us
