"""Runs `xferbench check` on the hosts that have GPUs, before any of their GPUs is used for a pair."""

from collections.abc import Callable, Collection
from itertools import zip_longest
from typing import Any

from msgspec import structs

from xferbench.judge.fleet_checks import slower_than_the_fleet
from xferbench.kinds.cluster.tasks import Fleet
from xferbench.results.grouping import grouped
from xferbench.results.model import CheckPoint, Result


def run_checks(fleet: Fleet, result: Result[Any], names: Collection[str], warn: Callable[[str], None]) -> None:
    """Adds the named hosts' checks to the result. A host that is slower than the fleet is checked a second time."""
    _check_once(fleet, result, names, warn)
    slow = {(host, point.test, point.subject) for host, point, _ in slower_than_the_fleet(result)}
    _check_once(fleet, result, {host for host, _, _ in slow}, warn)
    for host, point, usual in slower_than_the_fleet(result):
        if (host, point.test, point.subject) in slow:
            point.like_speed = usual


def _check_once(fleet: Fleet, result: Result[Any], names: Collection[str], warn: Callable[[str], None]) -> None:
    wanted = [host for host in result.hosts if host.gpus and host.hostname in names]
    by_machine = grouped(wanted, lambda host: host.machine)
    described = {}
    for turn in zip_longest(*by_machine.values()):  # containers on one machine may share its GPUs, so they take turns
        for name, done in fleet.check_hosts([host.hostname for host in turn if host]).items():
            result.checks[name] = [*filter(_shows_a_fault, result.checks.get(name, ())), *done.points]
            if done.host:
                described[name] = structs.replace(done.host, hostname=name, role="member")
            if done.error:
                warn(f"the check of {name} failed: {done.error}")
    result.hosts = [described.get(host.hostname, host) for host in result.hosts]


def _shows_a_fault(point: CheckPoint) -> bool:
    """Returns whether the point shows an error. It is kept after a second check, which can clear only a low speed."""
    has_errors = point.test == "counters" and any(side.counters for side in point.placement.values())
    return bool(point.fault or point.wrong_elements or has_errors)
