"""Blames the switches of a rail whose hosts pass with each other and fail with all other hosts."""

from collections.abc import Sequence

from xferbench.judge import thresholds as t
from xferbench.kinds.cluster.rail_blame import DIRECTIONS, Culprit, NicEnd, RailBlame, islands_of
from xferbench.results.cluster_point import PairTest

_FLOWS = int(t.BAD_FLOWS.value)


def blame_switches(blame: RailBlame) -> None:
    """Blames each set of leaf switches whose hosts pass with each other, and fail with other hosts on every flow."""
    sound = {
        host: leaf for host, leaf in blame.leaf_of.items() if all(blame.passes(NicEnd(host, d)) for d in DIRECTIONS)
    }
    islands = islands_of(sound, blame.runs)

    def size(island: list[str]) -> tuple[int, int]:
        leaves = len({sound[host] for host in island})
        return leaves, 0 if blame.topology.leaves and len(islands) == 2 else len(island)

    main, *others = sorted(islands, key=size, reverse=True) or [[]]
    for number, island in enumerate(others):
        inside, rest = set(island), set(main)
        with_main = [r for r in blame.runs if inside & {*r.test.hosts} and rest & {*r.test.hosts}]
        bad_ways = {True, False} - {run.test.sender in inside for run in with_main if not run.fault}
        tests = [test for test in _tests_between(blame, island, main, 2) if (test.sender in inside) in bad_ways]
        if len(others) > 1 and size(main)[0] == 1:  # the largest may be the one that is bad
            tests += _tests_between(blame, island, others[number - 1], 1)
        missing = [test for test in tests if not any(run.alone for run in blame.by_test.get(test, ()))]
        blame.pending.retests += missing
        runs = blame.take(lambda test: (test.sender in inside) != (test.receiver in inside))  # noqa: B023
        if missing or not (runs := [r for r in with_main if r.fault and r.alone] or runs):
            continue
        is_certain = len(others) > 1 or size(main) > size(island)
        hosts = island if is_certain else [host for host in blame.hosts if host in inside | rest]
        remark = "its hosts pass with each other, and on no flow with the others"
        if not is_certain:
            remark = "each of the two leaves passes within itself, so the evidence cannot decide between their uplinks"
        name = blame.topology.switch_over(island) if is_certain else ",".join(blame.topology.leaves) or None
        blame.culprits.append(Culprit("switch", blame.rail, hosts, runs, remark, name, is_certain))


def _tests_between(blame: RailBlame, near: Sequence[str], far: Sequence[str], pairs: int) -> list[PairTest]:
    """Returns tests on several flows, both ways, for `pairs` pairs of a host in `near` and a host in `far`."""
    offset = blame.places[near[0]] * 7
    return [
        blame.test_of(NicEnd(near[n % len(near)], way), far[(offset + n) % len(far)], n * _FLOWS // 2 + flow)
        for n in range(pairs)
        for flow in range(_FLOWS // 2)
        for way in DIRECTIONS
    ]
