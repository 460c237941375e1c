"""Blames a rail's paths and host-to-host links for the bad runs that no NIC or switch explains."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from xferbench.judge import thresholds as t
from xferbench.judge.fleet_pairs import JudgedRun
from xferbench.judge.result_index import rate_gb_s
from xferbench.kinds.cluster.rail_blame import Culprit, NicEnd, RailBlame, ends_of, is_late, is_wrong
from xferbench.results.cluster_point import PairTest

_RUNS, _FLOWS = int(t.BAD_RUNS.value), int(t.BAD_FLOWS.value)
_PAIRS_PER_PASS = 4
_MOST_CROWDED_RETESTS = 128  # if more concurrent tests than this were slow, only a sample is retested alone
_MOST_LINKS = 2  # more bad links than this on one rail are taken for one fault in the fabric


def blame_paths_and_links(blame: RailBlame) -> None:
    """Queues retests of bad pairs on several flows. It blames the link if all flows are bad, and a path if some are."""
    paths, links, waiting = list[PairTest](), list[PairTest](), {}
    for test in _open_tests(blame):
        bad, others = blame.count_alone(test)[0], [flow for flow in blame.flows[test.hosts] if flow != test]
        has_good_flow = any(map(blame.has_passed, others))
        if bad >= _RUNS and (has_good_flow or len(others) >= _FLOWS - 1):
            (paths if has_good_flow else links).append(test)
            continue
        fresh = [new for flow in range(2 * _FLOWS) if (new := test._replace(flow=flow)) not in blame.flows[test.hosts]]
        fresh = fresh[: 0 if has_good_flow else min(_FLOWS - 1 - len(others), _RUNS)]
        # The bad flow runs between the others, so that a fault which comes and goes is not taken for a path.
        turns = itertools.zip_longest(fresh, [test] * (_RUNS - bad))
        is_new = not any(run.stage == "retest" for run in blame.by_test[test])
        waiting[test] = [test] if is_new else list(filter(None, itertools.chain(*turns)))
    # Each test of an unreachable pair costs a timeout, so only one such pair is retested on every flow.
    cut_off = _cut_off_together(blame, [*links, *waiting])
    if any(test in cut_off for test in links):
        links, waiting = list(dict.fromkeys([*links, *cut_off])), {}
    elif cut_off:
        waiting = {test: tests for test, tests in waiting.items() if test not in cut_off[1:]}
    watched = {host for test in blame.pending.watches if test.rail == blame.rail for host in test.hosts}
    if len({frozenset(test.hosts) for test in paths}) <= _MOST_LINKS:
        _ask_for(blame, waiting)
    if watched and (paths or links):
        return
    in_fabric = [
        test
        for test in links
        if not (leaf := blame.topology.leaf_of.get(test.sender)) or leaf != blame.topology.leaf_of[test.receiver]
    ]
    if paths or len({frozenset(test.hosts) for test in in_fabric}) > _MOST_LINKS:
        paths, links = paths + in_fabric, [test for test in links if test not in in_fabric]
    blame.culprits += _links(blame, links)
    if paths:
        blame.culprits.append(_path(blame, paths))
    if not watched and (wrong := [run for run in blame.unexplained if is_wrong(run)]):
        hosts = list(dict.fromkeys(host for run in wrong for host in run.test.hosts))
        remark = "it did not recur with one part, so the evidence cannot decide between these hosts and the switches"
        blame.culprits.append(
            Culprit("link" if len(hosts) == 2 else "path", blame.rail, hosts, wrong, remark, None, False)
        )


def _open_tests(blame: RailBlame) -> list[PairTest]:
    """Returns one bad test for each pair and direction that is still unexplained, the most certain faults first."""
    unshared = {run.test for run in blame.unshared()}
    crowded = len({run.test for run in blame.unexplained if not run.alone}) * len(blame.inventory.rails)
    is_shared = crowded > _MOST_CROWDED_RETESTS and _has_shared_links(blame)
    tests: dict[tuple[str, str], PairTest] = {}
    for run in sorted(
        blame.unexplained,
        key=lambda r: (
            -len(blame.by_test[r.test]),
            r.test not in unshared,
            r.fault and blame.baseline.severity_key(r.fault),
        ),
    ):
        is_sure = any(blame.count_alone(run.test)) or (run.test in unshared and not is_late(run))
        if (is_sure or not is_shared) and not blame.has_recovered(run.test):
            tests.setdefault(run.test.hosts, run.test)
    return list(tests.values())


def _cut_off_together(blame: RailBlame, tests: Sequence[PairTest]) -> list[PairTest]:
    """Returns the tests of pairs that never moved data, if there are many such pairs and no host is in all of them."""

    def has_worked(pair: tuple[str, str]) -> bool:
        runs = (run for flow in blame.flows[pair] for run in blame.by_test[flow])
        return any(point.status == "ok" or point.mismatch for run in runs for point in run.points)

    dead = [test for test in tests if not has_worked(test.hosts)]
    pairs = {frozenset(test.hosts) for test in dead}
    return dead if len(pairs) > _MOST_LINKS and not frozenset.intersection(*pairs) else []


def _has_shared_links(blame: RailBlame) -> bool:
    return len({frozenset(run.test.hosts) for run in blame.recovered()}) >= _PAIRS_PER_PASS


def _ask_for(blame: RailBlame, waiting: Mapping[PairTest, list[PairTest]]) -> None:
    """Queues the retests of a few pairs, as one cause may explain the rest. Where uplinks are shared, all get one."""
    most = _PAIRS_PER_PASS + (len(blame.hosts) // 8 if blame.topology.leaves else 0)
    pairs = list(dict.fromkeys(frozenset(test.hosts) for test in waiting))[:most]
    is_shared = _has_shared_links(blame)
    for test, tests in waiting.items():
        if frozenset(test.hosts) in pairs or (is_shared and not any(blame.count_alone(test))):
            blame.pending.retests += tests


def _links(blame: RailBlame, tests: Sequence[PairTest]) -> Iterator[Culprit]:
    for pair in dict.fromkeys(frozenset(test.hosts) for test in tests):
        own = [test for test in tests if pair == {*test.hosts}]
        hosts = sorted(pair, key=lambda host: (all(test.sender != host for test in own), blame.places[host]))
        runs = blame.take(lambda test: any(test.hosts == bad.hosts for bad in own))  # noqa: B023
        is_certain = all(_is_cleared(blame, end, runs) for test in own for end in ends_of(test))
        remark = f"with {hosts[1]} alone and on every flow, as both pass with other partners"
        if not is_certain:
            remark = f"with {hosts[1]}; the evidence cannot decide between the two and their link, for want of "
            remark += "a third host that passes"
        yield Culprit("link", blame.rail, hosts, runs, remark, is_certain=is_certain)


def _is_cleared(blame: RailBlame, end: NicEnd, bad_runs: Sequence[JudgedRun]) -> bool:
    """Returns whether the NIC passed at a rate clearly above `bad_runs`. With few like pairs, any rate may pass."""
    faults = [run.fault for run in bad_runs if run.fault and not run.fault.is_for_latency]
    if not (slow := [p for p in faults if p.status == "ok" and blame.baseline.is_behind_the_fleet(p)]):
        return blame.passes(end)
    typical = sorted(slow, key=rate_gb_s)[len(slow) // 2]
    good = [p for run in blame.by_end[end] if not run.fault for p in run.points if p.case == typical.case]
    least_gb_s = rate_gb_s(typical) * 2 / (1 + blame.baseline.least_share)
    return blame.passes(end) and any(rate_gb_s(point) > least_gb_s for point in good)


def _path(blame: RailBlame, tests: Sequence[PairTest]) -> Culprit:
    """Returns the bad flows as one faulty path, named after the first router that their pairs' good flows avoid."""
    hops: Counter[str] = Counter()
    for test in tests:
        good = [r for flow in blame.flows[test.hosts] if blame.has_recovered(flow) for r in blame.by_test[flow]]
        cleared = {hop for run in good for hop in run.points[0].hops}
        taken = itertools.chain(*zip(*filter(None, (run.points[0].hops for run in blame.by_test[test])), strict=False))
        hops.update(itertools.islice((hop for hop in taken if hop and cleared and hop not in cleared), 1))
    first = blame.by_test[tests[0]][-1].points[0]
    runs = [run for test in tests for run in blame.by_test[test] if run.fault]
    remarks = [f"such as {first.sender} to {first.receiver}"]
    if first.flow_ports:
        remarks[0] += " from port {} to port {}".format(*first.flow_ports)
    elif first.traits.flow_labels:
        remarks[0] += f" with flow label {first.traits.flow_labels[0]}"
    has_good_flow = any(blame.has_passed(flow) for test in tests for flow in blame.flows[test.hosts])
    remarks.append(f"while {'other flows of the same hosts pass' if has_good_flow else 'they pass with other hosts'}")
    if hops:
        remarks.append(f"only the bad flows go through {', '.join(hops)}")
    if leaves := blame.topology.leaf_of and set.intersection(
        *({blame.leaf_of[h] for h in test.hosts} for test in tests)
    ):
        remarks.append(f"all of them cross {' and '.join(sorted(leaves))}")
    blame.take(lambda test: True)
    hosts = sorted({host for test in tests for host in test.hosts}, key=blame.places.__getitem__)
    return Culprit("path", blame.rail, hosts, runs, "; ".join(remarks), max(hops, key=hops.__getitem__, default=None))
