"""The group of ranks as one rank sees it: their devices, the memory they can share, and their barriers."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct

from xferbench.control.group_client import GroupClient
from xferbench.errors import Unavailable, UsageError
from xferbench.gpu import driver
from xferbench.ranks.distributed import ProcessGroups
from xferbench.ranks.options import GroupOptions, RankOptions
from xferbench.ranks.sharing import SharedBarrier, try_vram_handles
from xferbench.results.host import describe_host
from xferbench.system import limits
from xferbench.system.facts import Host
from xferbench.units import format_size

# Either makes NCCL accept two ranks on one GPU.
_NCCL_SHARING_VARIABLES = ("NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE")


class _RankPlacement(Struct):
    machine: str
    network: int  # the network namespace's inode; shared memory is passed over sockets that stay inside one
    cpus: list[int]
    gpu: str | None
    no_gpu_reason: str | None


def recorded_results_hint(kind: str) -> str:
    return f"for figures recorded on a GPU, run `xferbench report results/ --latest --kind {kind}`"


class Group:
    """One rank's handle on the group. Its methods are collective: all ranks must call them in the same order."""

    def __init__(self, group_client: GroupClient, local_rank: int, options: GroupOptions) -> None:
        group_client.begin()
        self.group_client, self._local_rank = group_client, local_rank
        self.rank, self.size = group_client.rank, group_client.size
        self.process_groups = ProcessGroups(group_client)
        self.host = describe_host(f"rank {self.rank}")
        self.warnings: list[str] = []
        self._placements: list[_RankPlacement] = group_client.gather(
            self._own_placement(self.host, options.device), _RankPlacement
        )
        self.device = self._choose_device(options)
        self.gpus = [str(place.gpu) for place in self._placements] if self.on_gpu else []
        self.shared_gpu = len(set(self.gpus)) < len(self.gpus)
        hosts = [(place.machine, place.network) for place in self._placements]
        self.local_ranks = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        self.one_host = len(self.local_ranks) == self.size
        self.cores_per_rank = self._cores_per_rank()
        self._barrier = SharedBarrier(group_client, may_spin=self.cores_per_rank >= 1) if self.one_host else None
        self.cpu_barrier: Callable[[], Any] = self._barrier.wait if self._barrier else self._gloo_barrier
        """Waits for the other ranks' CPUs, and returns the release time in ns, which on one host is equal for all."""
        self.heap_unavailable_reason = self.first_problem(self._heap_unavailable_reason())
        self.collectives = self._choose_collectives(options.collectives if isinstance(options, RankOptions) else "auto")

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def barrier(self) -> None:
        """Waits until every rank has arrived here and finished the work queued on its GPU."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
        self.cpu_barrier()

    def first_problem(self, problem: str | None) -> str | None:
        """Gathers every rank's `problem`, and returns that of the lowest rank which has one, or None."""
        return next(filter(None, self.group_client.gather(problem, str | None)), None)

    def peers(self) -> list[int]:
        """Returns all ranks, starting with this one, so that the ranks do not all address the same peer at once."""
        return [(self.rank + step) % self.size for step in range(self.size)]

    def check_fits(self, need_bytes: int, remedy: str) -> None:
        """Raises UsageError unless each rank can have `need_bytes` on its device."""
        if self.on_gpu:
            self.barrier()  # after this, every rank's GPU context has taken its memory
            what, free_bytes = f"VRAM on GPU {self.device.index}", torch.cuda.mem_get_info(self.device)[0]
            sharers = self.gpus.count(self.gpus[self.rank])
        else:
            what, free_bytes = "DRAM", limits.free_dram_bytes()
            sharers = sum(place.machine == self.host.machine for place in self._placements)
        problem = (
            f"this shape needs {format_size(need_bytes * sharers, exact=False)} of {what} for {sharers} of the ranks, "
            f"but only {format_size(free_bytes, exact=False)} is free on {self.host.hostname}; {remedy}"
        )
        if refusal := self.first_problem(problem if need_bytes * sharers > free_bytes else None):
            raise UsageError(refusal)

    def close(self) -> None:
        self.cpu_barrier = _raise_closed
        self.process_groups.close()
        if self._barrier is not None:
            self._barrier.close()

    def _gpu_index(self) -> int:
        return self._local_rank % torch.cuda.device_count()

    def _own_placement(self, host: Host, device: str) -> _RankPlacement:
        place = _RankPlacement(host.machine, os.stat("/proc/self/ns/net").st_ino, host.cpus, None, None)
        if device != "cpu" and torch.cuda.is_available():
            place.gpu = f"GPU-{torch.cuda.get_device_properties(self._gpu_index()).uuid}"
        else:
            place.no_gpu_reason = host.gpu_absence or f"torch {torch.__version__} cannot use the GPU"
        return place

    def _choose_device(self, options: GroupOptions) -> torch.device:
        lacking = [rank for rank, place in enumerate(self._placements) if place.gpu is None]
        if not lacking:
            torch.cuda.set_device(self._gpu_index())
            return torch.device("cuda", self._gpu_index())
        cause = f"rank {lacking[0]} has none: {self._placements[lacking[0]].no_gpu_reason}"
        if options.device == "cuda":
            remedy = recorded_results_hint(options.kind) if options.kind else ""
            raise Unavailable(f"--device cuda needs a GPU, and {cause}", remedy)
        if options.device == "auto" and self.host.gpus:
            self.warnings.append(f"the ranks run on CPUs, since each would need a GPU and {cause}")
        return torch.device("cpu")

    def _cores_per_rank(self) -> float:
        neighbours = [place for place in self._placements if place.machine == self.host.machine]
        own_cpus = set(self.host.cpus)
        rivals = sum(not own_cpus.isdisjoint(place.cpus) for place in neighbours)
        quota = self.host.limits.cpu_cores
        return min(len(own_cpus) / rivals, quota / len(neighbours) if quota else len(own_cpus))

    def _gloo_barrier(self) -> int:
        gloo = self.process_groups.get("gloo")
        self.group_client.steps += 1
        gloo.barrier().wait()
        return time.monotonic_ns()

    def _heap_unavailable_reason(self) -> str | None:
        if not self.one_host:
            return "the ranks are on several hosts or network namespaces, so they cannot share a heap"
        if not self.on_gpu:
            return None
        gpus, vendor = [driver.device_with_uuid(uuid) for uuid in self.gpus], driver.vendor_info()
        own, reason = gpus[self.rank], None
        if own is None:
            cause = driver.unavailable_reason() or "the driver does not list the GPU of torch"
            reason = f"the heap needs {vendor.runtime} IPC, and {cause}"
        elif other := next((gpu for gpu in gpus if gpu and not own.can_address(gpu)), None):
            reason = f"GPU {own.index} has no peer access to GPU {other.index}; see {vendor.show_peers}"
        if reason := self.first_problem(reason):
            return reason
        if not any(self.group_client.gather(None in gpus, bool)):  # every rank's driver lists every GPU
            return None
        assert own is not None
        return try_vram_handles(self.group_client, own)

    def _choose_collectives(self, wanted: str) -> str:
        nccl_reason = None
        if not self.on_gpu:
            nccl_reason = "the ranks run on CPUs"
        elif not torch.distributed.is_nccl_available():
            nccl_reason = f"this build of torch has no {driver.vendor_info().collectives}"
        elif self.shared_gpu and not any(map(os.environ.get, _NCCL_SHARING_VARIABLES)):
            nccl_reason = f"{driver.vendor_info().collectives} refuses ranks that share a GPU"
        reasons = {"nccl": self.first_problem(nccl_reason), "heap": self.heap_unavailable_reason, "gloo": None}
        if wanted == "auto":
            return next(name for name, reason in reasons.items() if reason is None)
        if reasons[wanted]:
            raise Unavailable(f"--collectives {wanted} cannot run here: {reasons[wanted]}")
        return wanted


def _raise_closed() -> int:
    raise UsageError("the group is closed; use the group inside its `with` block")
