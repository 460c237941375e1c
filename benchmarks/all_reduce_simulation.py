"""The group search of `cluster --pattern allreduce` on simulated measurements.

Run it as `python -m benchmarks.all_reduce_simulation`. A ring runs at the pace of its slowest link, larger groups are
a little slower, and two hosts beat the wire, as they do under NCCL.
"""

import math
import random
from collections.abc import Sequence

import click

from xferbench.kinds.cluster.all_reduce import suspects_of
from xferbench.kinds.cluster.group_search import GroupSearch, Hosts

FAULTS = ("none", "slow host", "hung host", "host slow in large groups", "uplink", "two hosts")
_HEALTHY_GB_S, _NOISE, _LEAF_HOSTS, _MOST_ROUNDS = 380.0, 0.015, 16, 12


def run_trial(count: int, fault: str, seed: int, most_hosts: int, has_topology: bool = True) -> tuple[bool, int, int]:
    """Returns whether exactly the planted parts were named, the round that confirmed them, and all rounds."""
    chance, hosts = random.Random(seed), [f"node{number}" for number in range(count)]
    leaves = {host: f"leaf{number // _LEAF_HOSTS}" for number, host in enumerate(hosts)}
    (bad, other), share = chance.sample(hosts, 2), chance.uniform(0.3, 0.75)
    purposes = []

    def rate_gb_s(group: Hosts) -> float:
        inside = sum(leaves[host] == leaves[bad] for host in group)
        kept = {
            "slow host": share if bad in group else 1,
            "hung host": 0 if bad in group else 1,
            "host slow in large groups": share if bad in group and len(group) >= 8 else 1,
            "uplink": share if 0 < inside < len(group) else 1,
            "two hosts": share / 2 if bad in group else share if other in group else 1,
        }.get(fault, 1)
        by_size = 1.2 if len(group) == 2 else 1 - 0.008 * math.log2(len(group))
        return _HEALTHY_GB_S * kept * by_size * chance.gauss(1, _NOISE)

    def measure(groups: Sequence[Hosts], purpose: str) -> list[float]:
        assert len({host for group in groups for host in group}) == sum(map(len, groups)), "the groups overlap"
        purposes.append(purpose)
        return list(map(rate_gb_s, groups))

    search = GroupSearch(hosts, measure, tolerance=0.1, most_hosts=most_hosts)
    search.run()
    named = {(s.kind, frozenset(s.hosts or [s.host])) for s in suspects_of(search, leaves if has_topology else {})}
    planted = {
        "none": set(),
        "uplink": {("switch", frozenset(host for host in hosts if leaves[host] == leaves[bad]))},
        "two hosts": {("host", frozenset([bad])), ("host", frozenset([other]))},
    }.get(fault, {("host", frozenset([bad]))})
    confirmed = max((number for number, purpose in enumerate(purposes, 1) if purpose == "confirm"), default=0)
    return named == planted, confirmed, len(purposes)


@click.command(help=__doc__)
@click.option("--hosts", default=1024, show_default=True)
@click.option("--trials", default=20, show_default=True, help="For each kind of fault.")
@click.option("--most-hosts", default=128, show_default=True, help="In one group, which has 1,024 ranks at most.")
def main(hosts: int, trials: int, most_hosts: int) -> None:
    is_met = True
    for fault in FAULTS:
        outcomes = [run_trial(hosts, fault, seed, most_hosts, has_topology=seed % 2 == 0) for seed in range(trials)]
        exact, confirmed, rounds = zip(*outcomes, strict=True)
        click.echo(f"{fault}: {sum(exact)} of {trials} exact, confirmed by round {max(confirmed)} of {max(rounds)}")
        is_met &= all(exact) and max(confirmed) <= _MOST_ROUNDS
    raise SystemExit(0 if is_met else 1)


if __name__ == "__main__":
    main()
