"""Findings about the conditions of a run: its build, throttling, and rates that would not hold still."""

from collections.abc import Iterator

from xferbench.analysis.subject import Finding, Subject, rate_gb_s
from xferbench.results.model import Result, SweepPoint
from xferbench.views.text import format_number

_FEWEST_JITTERY_POINTS = 3
_LONG_PASS_S = 1.0
_UNSTABLE_RATIO = 1.5
_STALLED_SHARE = 0.25
_CPU_QUOTA = "CPU quota"


def find_debug_build(subject: Subject) -> Iterator[Finding]:
    if evidence := _debug_builds(subject.result):
        remedy = "install again without XFERBENCH_BUILD_MODE, or use the release image"
        yield Finding("debug-build", "this is not a release build", evidence, remedy)


def _debug_builds(result: Result[SweepPoint]) -> str:
    builds = {f"the {host.role}": host.build or result.build for host in result.hosts} or {"xferbench": result.build}
    roles: dict[str, list[str]] = {}
    for role, build in builds.items():
        if build.mode.startswith("debug"):
            roles.setdefault(build.mode, []).append(role)
    return "; ".join(f"{' and '.join(names)} ran a {mode} build" for mode, names in roles.items())


def find_throttling(subject: Subject) -> Iterator[Finding]:
    points = subject.most_of_a_route(lambda point: any(side.throttled for side in point.placement.values()))
    roles: dict[str, dict[str, None]] = {}
    for point in points:
        for role, placement in point.placement.items():
            for reason in placement.throttled:
                roles.setdefault(reason, {})[role] = None
    if not roles:
        return
    causes = "; ".join(f"{reason} on the {' and the '.join(names)}" for reason, names in roles.items())
    remedies = ["raise the CPU limit (docker --cpus, or the pod's) above two cores a thread"] * (_CPU_QUOTA in roles)
    if roles.keys() - {_CPU_QUOTA}:
        remedies.append("check cooling and the power limit with `nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE`")
    yield Finding("throttled", "the run was throttled", f"{causes} ({subject.extent(points)})", "; ".join(remedies))


def find_unstable_rate(subject: Subject) -> Iterator[Finding]:
    """A busy machine disturbs a few short passes, so it takes many of those, or one long one."""
    points = subject.most_of_a_route(_instability, _FEWEST_JITTERY_POINTS)
    if len(points) < len(subject.routes) / 2:  # routes of one point each, as in a matrix
        points = []
    points = points or [point for point in subject.transfers if _is_long(point) and _instability(point)]
    if points:
        worst = max(points, key=lambda point: point.spread_percent or 0)
        yield Finding(
            "unstable",
            "the rate is unstable",
            f"{subject.name(worst)} {_instability(worst)} ({subject.extent(points)})",
            "stop other load, pin with --initiator-cpus and --target-cpus, and see if it lasts with --duration 10",
        )


def _is_long(point: SweepPoint) -> bool:
    return point.seconds >= _LONG_PASS_S * max(1, len(point.repeats_gb_s))


def _instability(point: SweepPoint) -> str | None:
    mean, worst = format_number(point.bandwidth_gb_s), format_number(point.worst_window_gb_s)
    if any(warning.startswith("unstable") for warning in point.warnings):
        return f"averages {mean} GB/s, but varies by {point.spread_percent or 0:.0f}% and falls to {worst}"
    if _is_long(point) and 0 < (point.worst_window_gb_s or 0) < _STALLED_SHARE * rate_gb_s(point):
        return f"averages {mean} GB/s, but stalls to {worst}"
    rates, quarter = sorted(point.repeats_gb_s), len(point.repeats_gb_s) // 4
    if rates and rates[-1 - quarter] > _UNSTABLE_RATIO * rates[quarter]:
        return f"ranges from {format_number(rates[0])} to {format_number(rates[-1])} GB/s over {len(rates)} repeats"
    return None
