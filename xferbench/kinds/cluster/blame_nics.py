"""Finds a rail's NICs with steady or intermittent faults, and queues the tests that confirm them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from xferbench.judge import thresholds as t
from xferbench.judge.fleet_pairs import JudgedRun, binomial_p_value
from xferbench.kinds.cluster.rail_blame import DIRECTIONS, Culprit, NicEnd, RailBlame, ends_of, is_late, is_wrong
from xferbench.results.cluster_point import PairTest

_PARTNERS, _RUNS = int(t.BAD_PARTNERS.value), int(t.BAD_RUNS.value)
_WATCH_RUNS, _WATCH_RUNS_PER_PASS, _WATCH_PARTNERS = 24, 12, 3
_CONFIRMING_RUNS, _SMALLEST_BATCH = 2, 2
_MOST_CANDIDATES = 64  # hosts searched for a retest partner; this bounds the work in a fleet with no good ones


def blame_steady_nics(blame: RailBlame) -> None:
    """Blames each NIC that never passed in one direction, once isolated retests with healthy partners also failed."""
    ends = [*dict.fromkeys(end for run in blame.unexplained for end in ends_of(run.test) if not blame.passes(end))]
    # Hosts behind one slow uplink would pass with each other, so these hosts are first tested among themselves.
    hosts = sorted({end.host for end in ends if not blame.leaf_of.get(end.host)}, key=blame.places.__getitem__)
    ring = [blame.test_of(NicEnd(near, way), far) for near, far in itertools.pairwise(hosts) for way in DIRECTIONS]
    untried_ring = [test for test in ring if test not in blame.by_test]
    blame.pending.together += untried_ring
    found, open_ends = [], set()
    for end in ends:
        tests = _tests_with_good_partners(blame, end)
        if len(tests) < _PARTNERS:
            continue
        open_ends.add(end)
        missing = [
            test for test in tests if not any(r.stage == "retest" and r.alone for r in blame.by_test.get(test, ()))
        ]
        if not untried_ring:
            blame.pending.retests += missing
            if not missing:
                found.append(end)
    taken = blame.take(lambda test: not open_ends.isdisjoint(ends_of(test)))
    for end in found:
        runs = [run for run in blame.by_end[end] if run.fault]
        blame.culprits.append(Culprit("nic", blame.rail, [end.host], runs, end=end))
    _blame_whole_leaves(blame, found, taken)
    # A NIC with a steady fault in one direction is the likeliest cause of intermittent faults in the other.
    named = {end.host for end in found}
    blame.take(lambda test: not named.isdisjoint(test.hosts))


def _tests_with_good_partners(blame: RailBlame, end: NicEnd) -> list[PairTest]:
    """Returns retests of `end` with healthy partners. Their flows differ, so that one bad path cannot fail them all."""
    done = [run.test for run in blame.by_end[end] if run.stage == "retest" and run.alone]
    chosen = {end.partner_in(test).host: test for test in done if blame.passes(end.partner_in(test))}
    for partner in _nearest(blame, end.host):
        test = blame.test_of(end, partner, flow=len(chosen))
        if len(chosen) < _PARTNERS and blame.passes(end.partner_in(test)):
            chosen.setdefault(partner, test)
    return list(chosen.values())[:_PARTNERS]


def _blame_whole_leaves(blame: RailBlame, ends: Sequence[NicEnd], runs: Sequence[JudgedRun]) -> None:
    """Blames a leaf switch instead of its NICs if all of those are bad, since no test then shows that it works.

    The NICs stay blamed if several NICs under healthy leaves are just as slow, which points to a bad batch of NICs.
    """
    bad = {end.host for end in ends}
    leaves = {leaf: [host for host in hosts if host in blame.places] for leaf, hosts in blame.topology.leaves.items()}
    whole = {leaf: hosts for leaf, hosts in leaves.items() if hosts and bad.issuperset(hosts)}
    if not whole:
        return
    shares = {culprit.hosts[0]: _usual_share(blame, culprit.runs) for culprit in blame.culprits}
    elsewhere = [share for host, share in shares.items() if blame.topology.leaf_of.get(host) not in whole]
    for leaf, hosts in whole.items():
        own = [run for run in runs if not {*run.test.hosts}.isdisjoint(hosts)]
        share, least = _usual_share(blame, own), blame.baseline.least_share
        if sum(least * share < other < share / least for other in elsewhere) < _SMALLEST_BATCH:
            blame.culprits = [culprit for culprit in blame.culprits if culprit.hosts[0] not in hosts]
            remark = "no host under it passes, so the evidence cannot decide between the switch and their NICs"
            blame.culprits.append(Culprit("switch", blame.rail, hosts, own, remark, leaf, is_certain=False))


def _usual_share(blame: RailBlame, runs: Sequence[JudgedRun]) -> float:
    return median(blame.baseline.share(run.fault) or 0 for run in runs if run.fault)


def blame_intermittent_nics(blame: RailBlame) -> None:
    """Blames each NIC that fails intermittently more often than chance explains, once further runs confirm it."""
    trials = Counter(host for run in blame.runs if not run.fault and run.stage != "control" for host in run.test.hosts)
    nics, watched = len(blame.hosts) * len(blame.inventory.rails), set[str]()
    continued, crowded = _steps_in_one_disturbance(blame.runs), blame.crowded_steps()
    while True:
        # Latency is ignored, as other programs disturb it. Corruption with no host in common is blamed on a path later.
        unshared = [run for run in blame.unshared() if not is_late(run)]
        wrong, alone = list(filter(is_wrong, unshared)), [run for run in unshared if run.alone]
        in_all_wrong = _in_all(wrong)
        events = [run for run in unshared if not is_wrong(run) and run.stage != "retest" and run.step not in continued]
        events += wrong if in_all_wrong else []
        # Only bad flows are retested, so a flow's bad retests count as one event, and only if it has also passed.
        retests = {run.test: run for run in unshared if not is_wrong(run) and run.stage == "retest"}
        events += [run for test, run in retests.items() if blame.has_passed(test)]
        by_host = defaultdict(list)
        for run in events:
            for host in run.test.hosts:
                by_host[host].append(run)
        total = trials.total() // 2 + len(events)
        chances = {
            host: binomial_p_value(len(own), runs, len(events) - len(own), max(total - runs, len(events) - len(own)))
            for host, own in by_host.items()
            for runs in [len(own) + trials[host]]
        }
        likely = [h for h, own in by_host.items() if len(_partners(h, own)) > 1 and chances[h] < min(0.05, 1 / nics)]
        likely += _in_most(alone)
        if not (candidates := {*likely, *in_all_wrong} - watched):
            break
        host = min(candidates, key=lambda host: (chances.get(host, 1), host))
        own, bad = by_host[host], [run for run in unshared if host in run.test.hosts]
        watches = _watches(blame, host, bad)
        flaky = [run for run in bad if blame.has_passed(run.test) or is_wrong(run)]
        repeats = Counter(partner for run in flaky for partner in _partners(host, [run]))
        ends = {NicEnd(host, "send" if run.test.sender == host else "receive") for run in own}
        is_mostly_bad = all(4 * sum(not r.fault for r in blame.by_end[end]) <= len(blame.by_end[end]) for end in ends)
        has_several_partners = len(flaky) - max(repeats.values(), default=0) > 1
        # The host was picked for its bad survey runs, so unless those are many, new runs must confirm the fault.
        # Beside a faulty host's pair, a slow run may only have shared an uplink with it.
        evidence = [run for run in own if run.step not in crowded or is_wrong(run)]
        stages = Counter(run.stage for run in evidence if is_mostly_bad or not blame.baseline.is_near_miss(run))
        is_confirmed = stages["watch"] >= _CONFIRMING_RUNS or stages["survey"] >= 2 * _RUNS
        recurs = is_confirmed and len(flaky) >= _RUNS and (has_several_partners or is_mostly_bad)
        corrupts = in_all_wrong == {host} and (len(wrong) >= _RUNS or not watches)
        if corrupts or (recurs and chances[host] * nics < t.BY_CHANCE.value):
            blame.take(lambda test: host in test.hosts)  # noqa: B023
            count = sum(len(blame.by_end[NicEnd(host, direction)]) for direction in DIRECTIONS)
            remark = f"in {len(bad)} of {count} runs, with {len(_partners(host, bad))} partners"
            blame.culprits.append(Culprit("nic", blame.rail, [host], bad, remark, is_intermittent=True))
        else:
            blame.pending.watches += watches
        watched.add(host)


def _steps_in_one_disturbance(runs: Sequence[JudgedRun]) -> set[int]:
    """Returns each survey step in which no pair passed, nor in the step before, as when the whole fleet is slow."""
    good = {run.step for run in runs if not run.fault}
    steps = sorted({run.step for run in runs if run.stage == "survey"})
    return {step for earlier, step in itertools.pairwise(steps) if earlier not in good and step not in good}


def _watches(blame: RailBlame, host: str, events: Sequence[JudgedRun]) -> list[PairTest]:
    """Returns tests to repeat in order to catch an intermittent fault: the host's passed ones with near partners."""
    ends = {NicEnd(host, "send" if run.test.sender == host else "receive") for run in events}
    runs = [run for end in sorted(ends) for run in blame.by_end[end]]
    passed = list(dict.fromkeys(run.test for run in runs if not run.fault))
    # A flow that was mostly bad may be on a bad path, and would then blame the NIC for it.
    passed = [test for test in passed if blame.count_alone(test)[0] <= blame.count_alone(test)[1]] or passed
    met = {name for test in passed for name in test.hosts}
    order = {name: rank for rank, name in enumerate(_nearest(blame, host))}
    partners = sorted(met - {host}, key=lambda name: (order.get(name, len(order)), name))[:_WATCH_PARTNERS]
    tests = [test for test in passed if not {*test.hosts}.isdisjoint(partners)]
    left = _WATCH_RUNS - sum(run.stage == "watch" for run in runs)
    return list(itertools.islice(itertools.cycle(tests), max(min(left, _WATCH_RUNS_PER_PASS), 0)))


def _nearest(blame: RailBlame, host: str) -> list[str]:
    """Returns other hosts, beginning with those of its leaf, and then with its neighbours in the fleet's order."""
    place, count = blame.places[host], len(blame.hosts)
    steps = (way * step for step in range(1, min(count, _MOST_CANDIDATES // 2)) for way in (1, -1))
    leaf = blame.topology.leaves.get(blame.topology.leaf_of.get(host, ""), [])
    near = dict.fromkeys([*leaf[:_MOST_CANDIDATES], *(blame.hosts[(place + step) % count] for step in steps)])
    return [other for other in near if other != host and other in blame.places]


def _in_all(runs: Sequence[JudgedRun]) -> set[str]:
    return {*runs[0].test.hosts}.intersection(*(run.test.hosts for run in runs)) if runs else set()


def _in_most(runs: Sequence[JudgedRun]) -> list[str]:
    """Returns the hosts that are in two thirds of the runs, with several partners. The rest may be noise."""
    counts = Counter(host for run in runs for host in run.test.hosts)
    frequent = (host for host, count in counts.items() if 3 * count >= 2 * len(runs))
    return [host for host in frequent if len(_partners(host, [run for run in runs if host in run.test.hosts])) > 1]


def _partners(host: str, runs: Iterable[JudgedRun]) -> set[str]:
    return {name for run in runs for name in run.test.hosts} - {host}
