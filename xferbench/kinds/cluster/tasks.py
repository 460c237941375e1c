"""Turns pair tests into the tasks that a `Fleet` measures."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import structs

from xferbench.control.messages import Message
from xferbench.judge.fleet_setup import Broadcasts
from xferbench.kinds.cluster.inventory import Inventory
from xferbench.kinds.cluster.messages import CheckDone, MeasurePair, PairDone
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.results.cluster_point import LEAST_BANDWIDTH_BYTES, ClusterPoint, PairTest, Stage


class ProbePlan(NamedTuple):
    interface: str | None
    target_interface: str | None
    with_hops: bool


class Task(NamedTuple):
    initiator: str
    target: str
    request: MeasurePair
    rail: str | None = None
    target_nic: str | None = None
    flow: int = 0
    probe: ProbePlan | None = None  # how to probe the flow before it is measured

    @property
    def is_tcp(self) -> bool:
        return self.request.backends == ("tcp",)

    @property
    def ends(self) -> list[tuple[str, str | None, str]]:
        """Returns each end's host, rail and role. The role matters, as a firewall fails a host only as the target."""
        rail = self.rail
        return [] if self.request.is_own else [(self.initiator, rail, "initiator"), (self.target, rail, "target")]


class Fleet(Protocol):
    lost: dict[str, str]  # why each lost host was lost, by its name

    def measure(self, tasks: Sequence[Task]) -> list[PairDone | None]: ...

    def points_so_far(self, initiator: str) -> list[ClusterPoint]:
        """Returns the points that an initiator has verified, or found to be wrong data, in the latest `measure`."""

    def check_hosts(self, names: Sequence[str]) -> dict[str, CheckDone]: ...

    def check_cables(self, interfaces: Mapping[str, dict[str, str]]) -> Broadcasts:
        """Has the hosts broadcast on their IP interfaces, which are given by host and rail."""

    def link_drops(self, nics: Mapping[str, list[str]]) -> dict[str, dict[str, dict[str, int]]]:
        """Returns the counters of lost links, by host, NIC and name."""

    def ask(self, requests: Mapping[str, Message], within_s: float = ...) -> dict[str, Message]: ...


class TaskMaker:
    def __init__(self, options: ClusterOptions, fleet: Fleet, inventory: Inventory, request: MeasurePair) -> None:
        self._options, self._fleet, self.inventory = options, fleet, inventory
        self.request = request  # the template for all tests between hosts

    def can_run(self, test: PairTest) -> bool:
        return all(host not in self._fleet.lost and self.inventory.has(host, test.rail) for host in test.hosts)

    def task(self, test: PairTest, op: Any, stage: Stage) -> Task:
        if test.gpus is not None:
            sizes = (max(*self.request.sizes, LEAST_BANDWIDTH_BYTES),)
            request = MeasurePair(backends=("tcp",), op="write", segs=("dram", "dram"), sizes=sizes, is_own=True)
            return Task(test.sender, test.receiver, request)
        inventory, rail = self.inventory, test.rail
        initiator, target = test.hosts if op == "write" else test.hosts[::-1]
        named = self._options.initiator_device, self._options.target_device
        initiator_gpu, target_gpu = (
            inventory.gpu_for(host, rail) if gpu is None else gpu
            for host, gpu in zip((initiator, target), named, strict=True)
        )
        nic = inventory.nic(initiator, rail)
        request = structs.replace(self.request, op=op, nic=nic, gpus=(initiator_gpu, target_gpu))
        task = Task(initiator, target, request, rail, inventory.nic(target, rail), test.flow)
        if stage == "load":
            return task
        if "verbs" in request.backends and inventory.is_roce(initiator, rail):
            request.flow_label = 1 + test.flow
        if not (task.is_tcp or stage == "retest"):
            return task
        # Each probe of the hops costs the routers an ICMP error, of which they send few, so only retests have one.
        plan = ProbePlan(inventory.interface(initiator, rail), inventory.interface(target, rail), stage == "retest")
        return task._replace(probe=plan if task.is_tcp or (plan.interface and plan.target_interface) else None)

    def blank_point(self, task: Task) -> ClusterPoint:
        request, options = task.request, self._options
        segs = request.segs or ((*options.initiator_seg_type, "dram")[0], (*options.target_seg_type, "dram")[0])
        return ClusterPoint(
            backend=request.backends[0],
            op=request.op,
            initiator_seg=segs[0],
            target_seg=segs[1],
            initiator_device=request.gpus[0],
            target_device=request.gpus[1],
            block_bytes=max(request.sizes),
            batch=1,
            initiator_host=task.initiator,
            target_host=task.target,
            initiator_nic=request.nic,
            target_nic=task.target_nic,
            rail=task.rail,
        )
