"""The initiator's measuring thread: it plans the cases, pairs up for each group of them, and measures."""

import contextlib
import itertools
import math
from dataclasses import dataclass, field, replace

from xferbench import backends
from xferbench.backends.contract import Backend
from xferbench.errors import Unavailable
from xferbench.measure.capacity import check_fits
from xferbench.measure.ceiling import Ceilings
from xferbench.measure.ledger import Ledger
from xferbench.measure.messages import Capacity
from xferbench.measure.pairing import Pairing
from xferbench.measure.peer import InProcessPeer, Peer
from xferbench.measure.point import PointMeasurement
from xferbench.measure.session import Surroundings
from xferbench.measure.watchdog import Watchdog
from xferbench.results.model import SweepPoint
from xferbench.settings import option_name
from xferbench.sweep.case import Case, region_sizes
from xferbench.sweep.study import Hosts, Study
from xferbench.units import format_size

MAX_TRANSFER_S = 2.0  # a point takes a dozen transfers at least


@dataclass
class _Group:
    """Consecutive cases that share regions and links."""

    cases: list[tuple[int, Case]]
    region_bytes: dict[int, int] = field(default_factory=dict)
    candidates: list[Backend] = field(default_factory=list)
    obstacle: Unavailable | None = None
    passed_over: dict[str, Unavailable] = field(default_factory=dict)
    transfer_s: dict[int, float] = field(default_factory=dict)  # by index: as first measured, or as foreseen


class Campaign:
    def __init__(
        self,
        study: Study,
        hosts: Hosts,
        peer: Peer | None,
        surroundings: Surroundings,
        watchdog: Watchdog,
        ledger: Ledger,
    ) -> None:
        self._study, self._hosts, self._peer = study, hosts, peer
        self._surroundings, self._watchdog, self._ledger = surroundings, watchdog, ledger
        self._groups: list[_Group] = []
        self._measurements: dict[tuple[int, bool], PointMeasurement] = {}  # by index, and if its reference

    def plan(self, capacities: tuple[Capacity, Capacity], share_dram: bool) -> None:
        """Find every fault that can be found before measuring."""
        self._watchdog.enter("planning", allowance_s=60)
        study, hosts = self._study, self._hosts
        cases = study.cases(hosts)
        for _, members in itertools.groupby(enumerate(cases), key=lambda member: member[1].connection_key):
            group = _Group(list(members))
            self._groups.append(group)
            for _, case in group.cases:
                for each in filter(None, (case, study.reference(case))):
                    for connection, size_bytes in region_sizes(study.lanes(each, hosts)).items():
                        group.region_bytes[connection] = max(size_bytes, group.region_bytes.get(connection, 0))
            try:
                group.candidates = study.candidates(case, hosts)
                check_fits(case, group.region_bytes, hosts, capacities, share_dram, study.size_advice)
            except Unavailable as obstacle:
                group.obstacle = obstacle
        self._warn_of_idle_options()
        is_hopeless = not any(group.candidates for group in self._groups)
        self._ledger.plan([self._blank_point(case) for case in cases], study.sweep.repeats, is_hopeless)

    def _warn_of_idle_options(self) -> None:
        used = {group.candidates[0].name for group in self._groups if group.candidates}
        if used and used <= backends.BUILT_IN.keys():  # a plug-in may read any of them
            for name in self._study.sweep.changed():
                if (owner := backends.OPTION_OWNERS.get(name)) and owner not in used:
                    self._ledger.warn(f"{option_name(name)} has no effect: it is for --backend {owner}")

    def run(self) -> None:
        # Whole sweeps in turn, so that a point's repeats see the machine at different times.
        for repeat in range(self._study.sweep.repeats):
            for group in self._groups:
                self._run_group(group, is_last_repeat=repeat + 1 == self._study.sweep.repeats)

    def _run_group(self, group: _Group, is_last_repeat: bool) -> None:
        pairing = self._pair_up(group)
        if pairing is None:
            for index, case in group.cases:
                self._skip(index, self._blank_point(case), str(group.obstacle), is_last_repeat)
            return
        ceilings = Ceilings(pairing, self._study.routes(group.cases[0][1], self._hosts))
        try:
            for index, case in group.cases:
                self._run_case(index, case, group, pairing, ceilings, is_last_repeat)
        except BaseException as error:
            self._ledger.note_failure(error, self._watchdog.where)
            self._abandon(pairing, ceilings)
            raise
        ceilings.close()
        pairing.close()

    @staticmethod
    def _abandon(pairing: Pairing, *others: Ceilings) -> None:
        with contextlib.suppress(Exception):
            for other in others:
                other.close()
            pairing.close(tell_target=isinstance(pairing.peer, InProcessPeer))

    def _pair_up(self, group: _Group) -> Pairing | None:
        """The first candidate that really connects. Later repeats keep to it."""
        index, case = group.cases[0]
        while group.candidates:
            backend = group.candidates[0]
            self._begin(index, case, backend)
            peer = InProcessPeer(replace(self._surroundings, role="target")) if backend.own_target_seg else self._peer
            assert peer is not None
            pairing = Pairing(backend, case, peer, self._surroundings, self._watchdog)
            try:
                pairing.open(group.region_bytes)
            except Unavailable as obstacle:
                pairing.close()
                group.obstacle = obstacle
                group.passed_over[group.candidates.pop(0).name] = obstacle
            except BaseException as error:
                self._ledger.note_failure(error, self._watchdog.where)
                self._abandon(pairing)
                raise
            else:
                del group.candidates[1:]
                self._ledger.add_libraries(pairing.libraries)
                return pairing
        return None

    def _blank_point(self, case: Case) -> SweepPoint:
        point = self._study.blank_point(case)
        point.shared_gpu = self._shares_a_gpu(case)
        return point

    def _begin(self, index: int, case: Case, backend: Backend) -> SweepPoint:
        point = self._blank_point(case)
        point.backend = backend.name
        self._watchdog.subject = case.describe(backend.name)
        self._ledger.begin(index, point)
        return point

    def _run_case(
        self, index: int, case: Case, group: _Group, pairing: Pairing, ceilings: Ceilings, is_last_repeat: bool
    ) -> None:
        def measure(each: Case) -> SweepPoint:
            point, key = self._begin(index, each, pairing.backend), (index, each is not case)
            if key not in self._measurements:
                self._measurements[key] = PointMeasurement(
                    self._study, each, self._study.lanes(each, self._hosts), self._hosts
                )
            measurement = self._measurements.pop(key) if is_last_repeat else self._measurements[key]
            try:
                measurement.repeat(pairing, ceilings, point, self._ledger.keep if each is case else lambda _: None)
            except Unavailable as obstacle:
                point.status, point.reason = "skipped", str(obstacle)
            return point

        if (foreseen_s := self._foreseen_s(index, case, group)) > MAX_TRANSFER_S:
            group.transfer_s[index] = foreseen_s
            reason = (
                f"one transfer would take about {foreseen_s:.1f} s, and default sizes stop at {MAX_TRANSFER_S:g} s; "
                "ask for it with --block-size or --max-block-size"
            )
            self._skip(index, self._begin(index, case, pairing.backend), reason, is_last_repeat)
            return
        reference_case = self._study.reference(case)
        reference = None if reference_case is None else measure(reference_case)
        point = measure(case)
        if point.status == "ok":
            point.passed_over = list(group.passed_over)
            point.warnings += (f"{backends.AUTO} passed over {name}: {why}" for name, why in group.passed_over.items())
            point.warnings += self._cache_warnings(case, point)
            if point.latency_us is not None:
                group.transfer_s.setdefault(index, point.latency_us.mean / 1e6)
            if reference_case is not None and reference is not None:
                is_beaten = (reference.bandwidth_gb_s or math.inf) < (point.bandwidth_gb_s or 0)
                if is_beaten and is_last_repeat and self._study.sweep.duration is None:
                    reference = measure(reference_case)
                self._study.add_reference(point, reference)
        self._ledger.record(index, point, is_last_repeat)

    def _foreseen_s(self, index: int, case: Case, group: _Group) -> float:
        """One transfer's time, from that of half the size. 0 for a size that the user asked for."""
        sweep, position = self._study.sweep, index - group.cases[0][0]
        if sweep.block_size or sweep.max_block_size or position == 0:
            return 0.0
        is_doubled = group.cases[position - 1][1] == replace(case, block_bytes=case.block_bytes // 2)
        return 2 * group.transfer_s.get(index - 1, 0.0) if is_doubled else 0.0

    def _skip(self, index: int, point: SweepPoint, reason: str, is_last_repeat: bool) -> None:
        point.status, point.reason = "skipped", reason
        self._ledger.record(index, point, is_last_repeat)

    def _shares_a_gpu(self, case: Case) -> bool:
        """Whether two of the devices that the case stands for are one card."""
        routes, sweep = self._study.routes(case, self._hosts), self._study.sweep
        near = {route.initiator.gpu.uuid for route in routes if route.initiator.gpu}
        far = {route.target.gpu.uuid for route in routes if route.target.gpu}
        too_few = 0 < len(near) < sweep.num_initiator_dev or 0 < len(far) < sweep.num_target_dev
        return too_few or any(route.shared_gpu for route in routes)

    def _cache_warnings(self, case: Case, point: SweepPoint) -> list[str]:
        if case.cache == "hot" or not point.verified or point.pool_bytes >= self._study.cache_bytes(case, self._hosts):
            return []
        pool = format_size(point.pool_bytes, exact=False)
        return [f"not really cold: a pool of {pool} fits in the cache; raise --total-buffer-size"]
