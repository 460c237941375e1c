"""A member's child process, which acts as the initiator for each request that it is sent."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xferbench.control import children
from xferbench.control.children import Pipe
from xferbench.control.messages import Message
from xferbench.errors import describe
from xferbench.kinds.check import runner as check
from xferbench.kinds.check.options import CheckOptions
from xferbench.kinds.cluster import messages as m
from xferbench.kinds.cluster.inventory import HostInventory
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.probes import probe_flow
from xferbench.kinds.cluster.topology import slurm_switches
from xferbench.measure.initiator import run_study
from xferbench.results.cluster_point import LEAST_BANDWIDTH_BYTES, ClusterPoint
from xferbench.results.host import describe_host
from xferbench.results.kinds import Invocation
from xferbench.results.model import Point
from xferbench.results.observer import Observer
from xferbench.sweep.case import Case, Schedule
from xferbench.sweep.options import Sweep
from xferbench.sweep.routes import Hosts
from xferbench.sweep.study import SweepStudy
from xferbench.system import network
from xferbench.system.traffic import Traffic
from xferbench.units import MIB

_LATENCY_SCHEDULE = Schedule(timed_count=100, warm_up_count=10)  # 100 samples are the fewest that give a p99
_SLOW_NETWORK_BYTES = MIB  # a default size below this means a slow network, where a cold pool only wastes time
_SLOW_NETWORK_SLOTS = 16  # with one slot, only a pass's last transfer would be checked, and rare corruption missed


@dataclass(frozen=True, kw_only=True)
class _ClusterCase(Case):
    barrier: Callable[[], None]

    def blank_point(self) -> ClusterPoint:
        return ClusterPoint(**self.point_fields(), initiator_host="", target_host="")  # the coordinator fills these in

    def agree_on_seconds(self, seconds: float) -> float:
        return 0.0  # a member writes no result file, so it need not split a pass to save progress

    def before_timing(self) -> None:
        self.barrier()

    def after_timing(self) -> None:
        self.barrier()


class _RequestStudy(SweepStudy):
    unreachable_advice = "check any firewall, as the hosts must reach each other on any port"

    def __init__(self, options: ClusterOptions, request: m.MeasurePair, barrier: Callable[[], None]) -> None:
        sweep = Sweep(seed=options.seed, timeout=options.timeout) if request.is_own else options.part(Sweep)
        if request.is_own:
            sweep = replace(sweep, measure_time=options.measure_time, total_buffer_size=options.total_buffer_size)
        if request.segs:
            sweep = replace(sweep, initiator_seg_type=request.segs[:1], target_seg_type=request.segs[1:])
        sweep = replace(sweep, block_size=request.sizes, start_block_size=None, max_block_size=None)
        if request.count:
            sweep = replace(sweep, num_iter=request.count, duration=None, repeats=1)
        sweep = replace(sweep, initiator_device=request.gpus[0], target_device=request.gpus[1], no_ceiling=True)
        flow: dict[str, Any] = {
            "source_port": request.source_port,
            "flow_label": request.flow_label and (request.flow_label,),
        }
        sweep = Sweep(**sweep.changed() | {name: value for name, value in flow.items() if value})
        nics = (request.nic,) if request.nic else ()
        super().__init__(replace(sweep, backend=request.backends, op_type=(request.op,), device_list=nics))
        self._barrier = barrier if request.in_step else lambda: None
        self._may_be_hot, self._has_sizes = "cache" not in options.changed(), options.has_sizes

    def unused_options(self, cases: Sequence[Case]) -> dict[str, str]:
        """Reports no unused options, since a request is only part of the run and sets options that the user did not."""
        return {}

    def cases(self, hosts: Hosts) -> list[Case]:
        return [self._adapt_to_size(_ClusterCase(**vars(case), barrier=self._barrier)) for case in super().cases(hosts)]

    def _adapt_to_size(self, case: Case) -> Case:
        size_bytes = case.block_bytes * case.batch
        if self._may_be_hot and size_bytes < (LEAST_BANDWIDTH_BYTES if self._has_sizes else _SLOW_NETWORK_BYTES):
            slots = _SLOW_NETWORK_SLOTS if size_bytes >= LEAST_BANDWIDTH_BYTES else 1
            case = replace(case, cache="hot", pool=replace(case.pool, hot_slots=slots))
        if size_bytes < LEAST_BANDWIDTH_BYTES and case.schedule.timed_count is None:
            case = replace(case, schedule=_LATENCY_SCHEDULE)
        return case


class _Forwarder(Observer):
    def __init__(self, member: Pipe) -> None:
        self._member, self._traffic = member, Traffic()
        self._segments = 0, 0

    def recorded(self, index: int, point: Point) -> None:
        assert isinstance(point, ClusterPoint)
        (sent, lost), self._segments = self._segments, self._traffic.tcp_segments()
        point.segments, point.lost_segments = max(self._segments[0] - sent, 0), max(self._segments[1] - lost, 0)
        self._member.send(m.PointsReport({index: point}))


def _collect_inventory() -> HostInventory:
    host = describe_host("member")
    addresses = {port.name: address for port in host.ports if (address := network.address_of(port.name))}
    return HostInventory(host, addresses, slurm_switches(os.environ))


def _check_host(options: ClusterOptions) -> m.CheckDone:
    result = check.run(CheckOptions(timeout=options.timeout), Invocation())
    return m.CheckDone(next(iter(result.hosts), None), result.points, None if result.points else result.error)


def main(member: Pipe) -> None:
    def barrier() -> None:
        member.send(m.AtBarrier())
        member.receive(m.BarrierOpen)

    children.die_with_parent()
    with contextlib.suppress(ConnectionError):  # the member closed the pipe
        options, token = member.receive(tuple)
        while True:
            if not isinstance(request := member.receive(Message), m.MeasurePair | m.ProbeFlow):
                is_check = isinstance(request, m.CheckHost)
                member.send(_check_host(options) if is_check else _collect_inventory())
                continue
            try:
                if isinstance(request, m.ProbeFlow):
                    member.send(probe_flow(request, options.timeout))
                    continue
                invocation = Invocation(target=request.target, token=token, observer=_Forwarder(member))
                result = run_study(_RequestStudy(options, request, barrier), invocation)
                member.send(m.PairDone(result.points, result.error, tuple(result.warnings)))
            except Exception as error:
                member.send(m.PairDone([], describe(error)))
