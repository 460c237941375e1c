"""Findings about the conditions of a run: its build, throttling, and unstable rates."""

import statistics
from collections.abc import Iterator, Sequence

from xferbench.judge import thresholds as t
from xferbench.judge.result_index import ResultIndex, rate_gb_s, uses_vram
from xferbench.judge.verdict import Finding
from xferbench.results.grouping import grouped
from xferbench.results.model import SweepPoint
from xferbench.system.facts import THROTTLED_BY_CPU_QUOTA, THROTTLED_BY_POWER_CAP, Build, Host
from xferbench.wording import format_number


def find_debug_build(hosts: Sequence[Host], usual: Build | None = None) -> Iterator[Finding]:
    """Yields a finding if any host ran a debug build. `usual` stands in for a host that recorded no build."""
    builds = {f"the {host.role}": host.build or usual for host in hosts} or {"xferbench": usual}
    modes = {user: build.mode for user, build in builds.items() if build and build.mode.startswith("debug")}
    if users := grouped(modes, modes.__getitem__):
        evidence = "; ".join(f"{' and '.join(names)} ran a {mode} build" for mode, names in users.items())
        remedy = "install again without XFERBENCH_BUILD_MODE, or use the release image"
        yield Finding("debug-build", "this is not a release build", evidence, remedy)


def find_throttling(index: ResultIndex) -> Iterator[Finding]:
    points = index.most_of_a_series(_is_throttled)
    roles: dict[str, dict[str, None]] = {}
    for point in points:
        for role, placement in point.placement.items():
            for reason in sorted(set(placement.throttled) - {THROTTLED_BY_POWER_CAP}):
                roles.setdefault(reason, {})[role] = None
    if not roles:
        return
    causes = "; ".join(f"{reason} on the {' and the '.join(names)}" for reason, names in roles.items())
    remedies = []
    if THROTTLED_BY_CPU_QUOTA in roles:
        remedies.append("raise the CPU limit (docker --cpus, or the pod's) above two cores a thread")
    if by_gpu := bool(roles.keys() - {THROTTLED_BY_CPU_QUOTA}):
        remedies.append(f"check cooling and the power limit with {index.vendor.show_throttling}")
    evidence = f"{causes} ({index.extent(points)})"
    yield Finding("throttled", "the run was throttled", evidence, "; ".join(remedies), about_hardware=by_gpu)


def find_busy_machine(index: ResultIndex) -> Iterator[Finding]:
    points = index.most_of_a_series(
        lambda point: _is_starved(point) and not _is_throttled(point), t.FEWEST_DISTURBED_POINTS.value
    )
    if points:
        cores = statistics.median((point.placement["initiator"].cpu_cores or 0) / point.threads for point in points)
        yield Finding(
            "busy-machine",
            "other work took the CPU",
            f"a measuring thread that never rests got {cores:.0%} of a core ({index.extent(points)})",
            "stop other load, pin to idle CPUs with --initiator-cpus, and use no more threads than cores",
        )


def is_disturbed(point: SweepPoint) -> bool:
    """Whether the rate says more about the machine's state than about the path."""
    return _is_starved(point) or _is_throttled(point) or bool(_instability(point))


def _is_throttled(point: SweepPoint) -> bool:
    """Whether either side was throttled. The power cap does not count, as a healthy GPU reaches it under any GEMM."""
    return any(set(side.throttled) - {THROTTLED_BY_POWER_CAP} for side in point.placement.values())


def _is_starved(point: SweepPoint) -> bool:
    """Whether the measuring threads got too little CPU time."""
    # Only a CPU copy is sure never to sleep, and in a short pass the control messages distort the CPU time.
    cores = point.placement["initiator"].cpu_cores if "initiator" in point.placement else None
    is_cpu_copy = point.traits.direct and not uses_vram(point)
    is_usable = is_cpu_copy and point.traffic == "stream" and _pass_s(point) >= t.SHORTEST_PASS_S.value
    return is_usable and cores is not None and cores < t.STARVED_SHARE.value * point.threads


def find_unstable_rate(index: ResultIndex) -> Iterator[Finding]:
    """Yields a finding if many short passes or one long pass were unstable. A few short ones are on any busy host."""
    points = index.most_of_a_series(_instability, t.FEWEST_DISTURBED_POINTS.value)
    if len(points) < len(index.series) / 2:  # a matrix has one point in each series, so half of all must agree
        points = []
    points = points or [point for point in index.transfers if _is_long(point) and _instability(point)]
    if points:
        worst = max(points, key=lambda point: point.spread_percent or 0)
        isolate = "also on the network" if worst.crosses_network else "pin with --initiator-cpus and --target-cpus"
        check = "when it dips with `xferbench plot`" if worst.timeline else "if it lasts with --duration 10"
        evidence = f"{index.name(worst)} {_instability(worst)} ({index.extent(points)})"
        yield Finding("unstable", "the rate is unstable", evidence, f"stop other load, {isolate}, and see {check}")


def _is_long(point: SweepPoint) -> bool:
    return _pass_s(point) >= t.LONG_PASS_S.value


def _pass_s(point: SweepPoint) -> float:
    return point.seconds / max(1, len(point.repeats_gb_s))


def _instability(point: SweepPoint) -> str | None:
    mean, worst = format_number(point.bandwidth_gb_s), format_number(point.worst_window_gb_s)
    if point.unstable:
        return f"averages {mean} GB/s, but varies by {point.spread_percent or 0:.0f}% and falls to {worst}"
    if _is_long(point) and 0 < (point.worst_window_gb_s or 0) < t.STALLED_SHARE.value * rate_gb_s(point):
        return f"averages {mean} GB/s, but stalls to {worst}"
    rates, quarter = sorted(point.repeats_gb_s), len(point.repeats_gb_s) // 4
    if rates and rates[-1 - quarter] > t.UNSTABLE_RATIO.value * rates[quarter]:
        return f"ranges from {format_number(rates[0])} to {format_number(rates[-1])} GB/s over {len(rates)} repeats"
    return None
