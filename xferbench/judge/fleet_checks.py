"""Judges the checks that a cluster run made of its hosts, and compares each host's speeds with the fleet's."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from xferbench.judge import gpus, nics, server
from xferbench.judge import thresholds as t
from xferbench.judge.fleet_pairs import host_model, least_share_of
from xferbench.judge.result_index import ResultIndex
from xferbench.judge.verdict import Evidence
from xferbench.results.model import CheckPoint, Result


def host_checks(result: Result[Any]) -> dict[str, ResultIndex]:
    """Returns each checked host's part of a cluster result, as if `xferbench check` had recorded it."""
    return {
        host.hostname: ResultIndex(
            Result(kind="check", started=result.started, build=result.build, hosts=[host], points=points)
        )
        for host in result.hosts
        if (points := result.checks.get(host.hostname))
    }


def check_server(index: ResultIndex, known: Sequence[Evidence]) -> list[Evidence]:
    """Judges one server's check. `known` is the evidence from its description."""
    evidence = [*gpus.check_run(index), *nics.check_run(index)]
    return [*evidence, *server.check_run(index, [*known, *evidence])]


def slower_than_the_fleet(result: Result[Any]) -> Iterator[tuple[str, CheckPoint, float]]:
    """Yields each host's points that are far below the same test on most hosts of its model, with their median."""
    alike: dict[Hashable, list[tuple[str, CheckPoint]]] = defaultdict(list)
    for host in result.hosts:
        for point in result.checks.get(host.hostname, ()):
            if point.speed and point.gpus and server.are_alike(point, point):
                key = host_model(host), server.gpu_models(host, point), point.test, point.limit_path
                alike[key].append((host.hostname, point))
    least_share = min(t.LIKE_PARTS.value, least_share_of(result))
    for points in alike.values():
        if len({host for host, _ in points}) >= t.FEWEST_LIKE_PARTS.value:
            usual = statistics.median_high(point.speed for _, point in points)
            yield from ((host, point, usual) for host, point in points if point.speed < least_share * usual)


def shares_of_slow_gpus(result: Result[Any]) -> dict[tuple[str, int | None], float]:
    """Maps each GPU with slow H2D or D2H copies to its share of the fleet's rate, and each broken GPU to 0."""
    shares: dict[tuple[str, int | None], float] = {}
    for host, points in result.checks.items():
        shares |= {(host, gpu): 0 for gpu in server.broken_devices(points) if isinstance(gpu, int)}
        for point in points:
            if point.test in ("H2D", "D2H") and point.like_speed:
                end = host, point.initiator_device
                shares[end] = min(shares.get(end, 1), point.speed / point.like_speed)
    return shares
