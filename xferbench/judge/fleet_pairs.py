"""Decides whether each run of a pair test was bad, by comparing it with the healthy speed of the same hardware."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from xferbench.judge import rates
from xferbench.judge import thresholds as t
from xferbench.results.cluster_point import ClusterPoint, PairTest, Stage
from xferbench.results.grouping import grouped
from xferbench.results.link_limits import find_port, hardware_under, interfaces_of
from xferbench.results.model import Result
from xferbench.system import ports
from xferbench.system.facts import THROTTLED_BY_CPU_QUOTA, Host

_SAME_RATE = 0.04  # two rates this close, as a share of either, have the same bottleneck


class JudgedRun(NamedTuple):
    """One run of a pair test, over all its sizes and operations."""

    test: PairTest
    points: list[ClusterPoint]
    fault: ClusterPoint | None  # its worst bad point, or None if it passed
    stage: Stage
    step: int
    alone: bool
    is_capped: bool  # narrow uplinks held it below a NIC's rate, so passing does not clear its NICs


def least_share_of(result: Result[Any]) -> float:
    """Returns the share of the fleet's rate under which a pair is slow, by the run's --tolerance."""
    return 1 - float(next(iter(result.options.get("tolerance", [])), t.FLEET_TOLERANCE.value)) / 100


def host_model(host: Host) -> str:
    return f"{host.cpu_model} {host.gpus[0].name if host.gpus else ''}"


def carried_by(point: ClusterPoint, role: str, host: Host, nic: str) -> bool:
    """Returns whether that side's bytes were seen on `nic` and on no other."""
    names = {nic, f"{nic}:1", *ports.rdma_ports_under([nic], host.ports)} if host.rdma_devices else {nic}
    carriers = interfaces_of(point.placement.get(role))
    return bool(carriers) and names.issuperset(carriers)


def is_cpu_bound(point: ClusterPoint) -> bool:
    return point.traits.over_sockets and any(
        (side.cpu_cores or 0) >= t.BUSY_CORES.value * point.threads or THROTTLED_BY_CPU_QUOTA in side.throttled
        for side in point.placement.values()
    )


def is_under_its_limit(point: ClusterPoint) -> bool:
    """Returns whether the point is too slow for its link. TCP may not fill a fast link, but has a floor of its own."""
    if point.traits.fills_link != "ip" or point.is_for_latency or rates.tests_its_link(point):
        return rates.judge_point(point) == "fail"
    floor_gb_s = min(point.limit_gb_s or 0, t.SOCKET_GB_S.value) / 2
    transfer_s = point.block_bytes * point.batch / 1e9 / (point.bandwidth_gb_s or math.inf)
    is_long = transfer_s > 2 * t.SOCKET_START_S.value
    return is_long and (point.bandwidth_gb_s or 0) < floor_gb_s and not is_cpu_bound(point)


def binomial_p_value(bad: int, runs: int, others_bad: int, others_runs: int) -> float:
    """Returns the chance that a part as healthy as the others has `bad` or more bad runs among `runs`."""
    rate = (others_bad + 1) / (others_runs + 20)  # a few runs without a bad one do not prove that there are none
    logs = (math.log(math.comb(runs, n)) + n * math.log(rate) + (runs - n) * math.log1p(-rate) for n in range(bad))
    return 1 - sum(map(math.exp, logs))


def _speed(point: ClusterPoint) -> float | None:
    if point.status != "ok":
        return None
    if point.is_for_latency and (latency := point.latency_us):
        return 1 / (latency.p50 or latency.mean)
    return point.bandwidth_gb_s


def _loss(point: ClusterPoint) -> float:
    return point.lost_segments / (point.segments or 1)


class FleetBaseline:
    """The healthy speed of each class of points. It is that of the fastest group, as most hosts may be slow."""

    def __init__(self, points: Iterable[ClusterPoint], hosts: Mapping[str, Host], tolerance_percent: float) -> None:
        self._hosts, self.least_share = hosts, 1 - tolerance_percent / 100
        self._least_for_latency = min(1 / t.FLEET_LATENCY.value, self.least_share)
        self._hardware: dict[tuple[str, str | None], str] = {}
        self._points = [point for point in points if point.stage != "load" and self._kept_to_its_rail(point)]
        self._classes: dict[int, Hashable] = {}
        self._classes = {id(point): self._class_of(point) for point in self._points}
        # Peers are points that should be equally fast.
        self.peers = grouped(filter(_speed, self._points), lambda point: self._classes[id(point)])
        self._usual = {key: self._usual_speed(alike) for key, alike in self.peers.items()}
        self._usual_loss = {key: median(map(_loss, alike)) for key, alike in self.peers.items()}
        self.slowed_to: dict[str | None, float] = {}  # the rails whose latest controls were slow, and how slow
        self.crossing_shares: dict[str | None, float] = {}  # the rails whose uplinks are narrower than a NIC
        self._caps: dict[int, float] = {}  # by the id of a point, as is the next
        self._levels: dict[int, tuple[float, float]] = {}  # the lower and higher share of the controls around it
        self._by_rail = grouped((point for point in self._points if not point.is_own), lambda point: point.rail)
        worked = [point for point in self._points if point.status == "ok" and not point.is_own]
        self._working_rails = {point.rail for point in worked}
        has_skips = any(point.status == "skipped" for point in self._points)
        self._able = {(host, p.backend, p.op, p.case) for p in worked if has_skips for _, host, _ in p.ends}
        for rail, on_rail in self._by_rail.items():
            self._apply_controls(rail, [point for point in on_rail if not point.is_for_latency])

    def hardware(self, host: str, nic: str | None) -> str:
        """Returns a key that is equal for hosts and NICs of the same model, which should be equally fast."""
        if (host, nic) not in self._hardware:
            port = find_port(self._hosts[host], nic) if nic else None
            cards = hardware_under(self._hosts[host], port.name) if port else []
            # The board is preferred, since a degraded InfiniBand port reports its lower speed as its maximum.
            models = [card.board or card.built_gbit_s for card in cards]
            self._hardware[host, nic] = f"{host_model(self._hosts[host])} {models}"
        return self._hardware[host, nic]

    def share(self, point: ClusterPoint) -> float | None:
        """Returns the point's speed over what a healthy pair gave on such a path at that time."""
        share, key = self.plain_share(point), id(point)
        return share and share / (min(self._caps.get(key, 1), self._levels.get(key, (1, 1))[0]) or 1)

    def is_behind_the_fleet(self, point: ClusterPoint) -> bool:
        if point.status != "ok":
            return point.status == "failed" or self._should_have_run(point)
        return (self.share(point) or 1) < (self._least_for_latency if point.is_for_latency else self.least_share)

    def is_at_full_speed(self, point: ClusterPoint) -> bool:
        """Returns whether the point kept up with the fleet, with no allowance for narrow uplinks or slow controls."""
        return (self.plain_share(point) or 0) >= (1 + self.least_share) / 2

    def is_bad(self, point: ClusterPoint) -> bool:
        return self.is_behind_the_fleet(point) or self._is_lossy(point)

    def is_near_miss(self, run: JudgedRun) -> bool:
        """Returns whether the run's only fault is a rate within twice the tolerance, as happens on a busy host."""
        bad = filter(self.is_bad, run.points)
        return all((self.share(point) or 0) > 2 * self.least_share - 1 and not self._is_lossy(point) for point in bad)

    def runs(self, rail: str | None) -> list[JudgedRun]:
        """Returns a rail's runs between hosts, without those that a change in the fleet's speed makes ambiguous."""
        by_run = grouped(self._by_rail.get(rail, []), lambda point: (point.test, point.step))
        return [
            JudgedRun(
                test,
                run,
                min(filter(self.is_bad, run), key=self.severity_key, default=None),
                run[0].stage,
                step,
                run[0].alone,
                any(self._caps.get(id(point), 1) < self.least_share for point in run),
            )
            for (test, step), run in by_run.items()
            if not any(map(self._is_ambiguous, run)) and any(p.status == "ok" or self.is_bad(p) for p in run)
        ]

    def allow_for_uplinks(self, rail: str | None, leaf_of: Mapping[str, str], is_given: bool) -> None:
        """Lowers the rate expected of pairs between leaf switches, if the uplinks are narrower than a NIC by design."""
        sizes = sorted(Counter(leaf_of.values()).values())
        large = [point for point in self._by_rail.get(rail, []) if point.status == "ok" and not point.is_for_latency]
        crossing = [p for p in large if leaf_of.get(p.sender, "") != leaf_of.get(p.receiver, "")]
        placed = {id(point) for point in crossing if point.sender in leaf_of and point.receiver in leaf_of}
        shares = [self.share(point) or 1 for point in crossing if point.alone and id(point) in placed]
        # An inferred leaf that is much larger than the others is really several leaves with wide uplinks.
        if not shares or not (is_given or sizes[-1] < 2 * sizes[-2]):
            return
        cap = self._fastest_group(shares)
        if cap < 1 - _SAME_RATE and (len(sizes) > 2 or cap >= t.NARROW_UPLINKS.value):
            self.crossing_shares[rail] = cap
            for point in crossing:
                if id(point) in placed or abs((self.share(point) or 1) / cap - 1) < _SAME_RATE:
                    self._caps[id(point)] = cap

    def is_short_of_cpu(
        self, host: str, faults: Sequence[ClusterPoint], loopbacks_gb_s: Mapping[str, float]
    ) -> str | None:
        """Returns the evidence that the host's CPU, and not its NIC, made these points slow over TCP, or else None."""
        sides = [point.placement.get(role) for point in faults for role, name, _ in point.ends if name == host]
        if 2 * sum(bool(side and THROTTLED_BY_CPU_QUOTA in side.throttled) for side in sides) > len(sides):
            return "its CPU quota throttled it"
        own_gb_s, best_gb_s = loopbacks_gb_s.get(host, math.inf), max(loopbacks_gb_s.values(), default=0)
        slow_gb_s = max(point.bandwidth_gb_s or 0 for point in faults)
        if 0 < own_gb_s < min(self.least_share * best_gb_s, t.LOOPBACK_HEADROOM.value * slow_gb_s):
            return f"TCP within the host, which uses no NIC, runs at {own_gb_s / best_gb_s:.2f} of another host's"
        return None

    def describe(self, faults: Sequence[ClusterPoint], verb: str) -> str:
        """Describes the worst of these faults, as in "sends at 0.50 of the fleet", where `verb` is "sends"."""
        worst = min(faults, key=self.severity_key)
        if worst.status != "ok":
            return f"{verb} wrong data ({worst.reason})" if worst.mismatch else f"{verb} nothing ({worst.reason})"
        slow = [point for point in faults if point.status == "ok" and self.is_behind_the_fleet(point)]
        if 2 * sum(map(self._is_lossy, faults)) > len(faults) or not slow:
            lost = sum(point.lost_segments for point in faults) / (sum(point.segments for point in faults) or 1)
            return f"{verb} at {median(self.share(p) or 0 for p in faults):.2f} of the fleet and loses {lost:.1%}"
        share = median(self.share(p) or 1 for p in [point for point in slow if not point.is_for_latency] or slow)
        if all(point.is_for_latency for point in slow):
            return f"{verb} with {1 / share:.1f} times the fleet's latency"
        return f"{verb} at {share:.2f} of the fleet"

    def severity_key(self, point: ClusterPoint) -> tuple[bool, bool, bool, float]:
        return point.mismatch is None, point.status == "ok", point.is_for_latency, self.share(point) or 0

    def _should_have_run(self, point: ClusterPoint) -> bool:
        """Returns whether a skipped point is a fault, as ports that cannot reach each other are skipped too.

        It is a fault if hosts of the same models, or its own two in other tests, ran its case, or if its rail is dead.
        """
        are_able = all((host, point.backend, point.op, point.case) in self._able for _, host, _ in point.ends)
        return self._class_of(point) in self._usual or are_able or point.rail not in self._working_rails

    def _kept_to_its_rail(self, point: ClusterPoint) -> bool:
        """Returns False if the bytes took another NIC than the rail's. A target may not see which NIC they took."""
        return point.status != "ok" or all(
            carried_by(point, role, self._hosts[host], nic)
            for role, host, nic in point.ends
            if nic and (role == "initiator" or interfaces_of(point.placement.get(role)))
        )

    def _class_of(self, p: ClusterPoint) -> Hashable:
        if (known := self._classes.get(id(p))) is not None:
            return known
        ends = self.hardware(p.initiator_host, p.initiator_nic), self.hardware(p.target_host, p.target_nic)
        return p.gpus if p.is_own else (p.backend, p.rail), *ends, p.op, p.case

    def plain_share(self, point: ClusterPoint) -> float | None:
        measured, usual = _speed(point), self._usual.get(self._class_of(point))
        return measured / usual if measured and usual else None

    def _usual_speed(self, alike: Sequence[ClusterPoint]) -> float:
        speeds = [_speed(point) or 0 for point in alike]
        if not alike[0].is_for_latency:
            return self._fastest_group(speeds)
        # Latency grows with each switch on the way, so the fastest pairs are no yardstick for the others.
        by_host = defaultdict(list)
        for point, measured in zip(alike, speeds, strict=True):
            if point.stage == "survey":
                by_host[point.sender].append(measured)
        least = self._least_for_latency * median(map(max, by_host.values() or [speeds]))
        return median(measured for measured in speeds if measured >= least)

    def _fastest_group(self, speeds: Sequence[float]) -> float:
        """Returns the median of the fastest speeds that lie within the tolerance of each other."""
        ranked = sorted(speeds, reverse=True)
        usual, earlier = ranked[max(1, int(t.FASTEST_PAIRS.value * len(ranked))) if len(ranked) > 3 else 0], math.inf
        while usual < earlier:
            usual, earlier = median(speed for speed in ranked if speed >= self.least_share * usual), usual
        return earlier

    def _is_lossy(self, point: ClusterPoint) -> bool:
        if not point.lost_segments or point.is_for_latency or id(point) in self._caps:  # a bottleneck drops packets
            return False
        usual = self._usual_loss.get(self._class_of(point), 0)
        return _loss(point) > max(t.LOST_SEGMENTS.value, t.LOST_SEGMENTS_RATIO.value * usual)

    def _apply_controls(self, rail: str | None, points: Sequence[ClusterPoint]) -> None:
        """Records, for each point, how slow the healthy control pairs before and after it ran, if they were slow."""
        stretches: list[list[ClusterPoint]] = [[]]  # the points before each set of controls, and after the last
        levels: list[float] = []
        for point in points:
            if point.stage != "control":
                stretches[-1].append(point)
                continue
            if stretches[-1] or not levels:
                stretches.append([])
                levels.append(0)
            levels[-1] = max(levels[-1], 1 if self.is_at_full_speed(point) else self.plain_share(point) or 0)
        if not levels:
            return
        if levels[-1] < self.least_share:
            self.slowed_to[rail] = levels[-1]
        # The survey has no controls. The fleet can have slowed only after the last pair that ran at full speed.
        last_fast_step = max((point.step for point in stretches[0] if self.is_at_full_speed(point)), default=0)
        stretches[0] = [point for point in stretches[0] if point.step > last_fast_step]
        for stretch, *around in zip(stretches, [levels[0], *levels], [*levels, levels[-1]], strict=True):
            if min(around) < 1:
                self._levels |= dict.fromkeys(map(id, stretch), (min(around), max(around)))

    def _is_ambiguous(self, point: ClusterPoint) -> bool:
        """Returns whether a slow point cannot be judged, as the controls before and after it disagree or one failed."""
        if (levels := self._levels.get(id(point))) is None or point.mismatch:
            return False
        least_share = self.least_share * min(self._caps.get(id(point), 1), levels[1])
        is_slow = (self.plain_share(point) or 0) < (least_share or self.least_share)
        return is_slow and not (levels[0] and self.is_behind_the_fleet(point))


def share_of_limit(point: ClusterPoint) -> str:
    return f"{(point.bandwidth_gb_s or 0) / (point.limit_gb_s or 1):.2f} of the limit ({point.limit_path})"


def risen_counters(points: Iterable[ClusterPoint], hosts: Sequence[str]) -> list[str]:
    """Returns a list with one clause that names the error counters that rose on `hosts`, or an empty list."""
    sides = (point.placement.get(role) for point in points for role, host, _ in point.ends if host in hosts)
    names = {name: None for side in sides if side for name in side.counters}
    return [f"{', '.join(names)} rose"] if names else []
