"""Schedules the pair tests. A round is a list of steps, and a step is a list of tests that run at once."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from xferbench.kinds.cluster.topology import Topology
from xferbench.results.cluster_point import PairTest
from xferbench.results.grouping import grouped

MAX_HOSTS_FOR_ALL = 32
MAX_FAN_IN = 32  # the receiver runs a process for each sender
QUICK_FLOWS = 4  # how many flows a quick run gives each pair between leaves
_QUICK_ROUNDS = 3  # two partners tell a bad host from a bad link, and a third is there in case one is itself bad

HostPair = tuple[str, str]
Step = list[PairTest]
Round = list[Step]


def pair_rounds(hosts: Sequence[str], is_quick: bool) -> list[list[HostPair]]:
    """Returns the host pairs of each round. Within a pair the earlier host comes first, which loads uplinks most.

    A quick run pairs each host with its two neighbours, which mostly share its leaf, and with one far away.
    """
    if is_quick and len(hosts) > 4:
        rounds = [list(zip(hosts[first::2], hosts[first + 1 :: 2], strict=False)) for first in (0, 1)]
        rounds[1] += [(hosts[0], hosts[-1])] if len(hosts) % 2 == 0 else []
        return [*rounds, list(zip(hosts[: len(hosts) // 2], hosts[-(len(hosts) // 2) :], strict=True))]
    size = len(hosts) - 1 + len(hosts) % 2  # of the round robin's circle; with an odd number of hosts, one idles
    return [
        [
            *((hosts[min(ends)], hosts[max(ends)]) for ends in _opposites(centre, size)),
            *((hosts[centre], last) for last in hosts[size:]),
        ]
        for centre in range(size)
    ]


def _opposites(centre: int, size: int) -> list[tuple[int, int]]:
    return [((centre + k) % size, (centre - k) % size) for k in range(1, size // 2 + 1)]


def leaf_rounds(topology: Topology, is_quick: bool) -> tuple[list[list[HostPair]], list[list[HostPair]]]:
    """Returns the rounds within leaves, and those between leaves. No two pairs of a round share a link."""
    leaves = list(topology.leaves.values())
    each_leaf = (pair_rounds(leaf, is_quick) for leaf in leaves)
    within = [[*itertools.chain(*pairs)] for pairs in itertools.zip_longest(*each_leaf, fillvalue=[])]
    across = []
    for distance in (1, 2)[: len(leaves) - 1] if is_quick else range(1, len(leaves)):
        ring = list(zip(leaves, leaves[distance:] + leaves[:distance], strict=True))
        if is_quick:
            across += [(near[(distance - 1) % len(near)], far[-distance % len(far)]) for near, far in ring]
        elif 2 * distance <= len(leaves):
            for near, far in ring:
                # Half way round the ring, two leaves meet twice. Each sends first in half of their pairs.
                pairs = itertools.product(enumerate(near), enumerate(far))
                is_twice, parity = 2 * distance == len(leaves), near[0] < far[0]
                across += [(a, b) for (i, a), (j, b) in pairs if not is_twice or (i + j) % 2 == parity]
    return within, _pack(across, lambda pair: topology.links_of(*pair))


def _pack(pairs: Iterable[HostPair], links_of: Callable[[HostPair], set[Hashable]]) -> list[list[HostPair]]:
    """Puts each pair into the first round in which none of its links is taken."""
    rounds: list[tuple[list[HostPair], set[Hashable]]] = []
    for pair in pairs:
        links = links_of(pair)
        if (free := next((round_ for round_ in rounds if round_[1].isdisjoint(links)), None)) is None:
            rounds.append(free := ([], set()))
        free[0].append(pair)
        free[1].update(links)
    return [members for members, _ in rounds]


def round_of(pairs: Sequence[HostPair], rails: Sequence[str | None], flows: int = 1) -> Round:
    """Returns a step for each rail, flow and direction, so that a host's NICs and directions never compete."""
    steps = itertools.product(rails, range(flows), (0, 1))
    return [[PairTest(pair[way], pair[1 - way], rail, flow=flow) for pair in pairs] for rail, flow, way in steps]


def retest_rounds(tests: Iterable[PairTest], topology: Topology | None) -> list[Round]:
    """Gives each pair of hosts a round, which only pairs with no link in common share. Without a `topology`, pairs
    with no host in common do. Tests within hosts run one at a time while they are few, as hosts may share a CPU.
    """
    queues = grouped(tests, lambda test: (min(test.hosts), max(test.hosts)))
    are_few = sum(near == far for near, far in queues) <= MAX_HOSTS_FOR_ALL // 2

    def links_of(pair: HostPair) -> set[Hashable]:
        if topology is None:
            return {*pair}
        if pair[0] == pair[1] and are_few:
            return {*pair, ()}
        return topology.links_of(*pair) | topology.links_of(*pair[::-1])

    rounds = (itertools.zip_longest(*(queues[pair] for pair in pairs)) for pairs in _pack(queues, links_of))
    return [[[test for test in step if test] for step in steps] for steps in rounds]


def is_alone(step: Step, topology: Topology) -> bool:
    return max(Counter(link for test in step for link in topology.links_of(*test.hosts)).values(), default=1) == 1


def uplink_step(topology: Topology, rail: str | None, able: set[str]) -> Step:
    """Returns flows from the hosts of every second leaf to those of the next, which fill those leaves' uplinks."""
    leaves = [hosts for leaf in topology.leaves.values() if (hosts := [host for host in leaf if host in able])]
    halves = zip(leaves[::2], leaves[1::2], strict=False)
    return [PairTest(*pair, rail) for near, far in halves for pair in zip(near, far, strict=False)]


def load_steps(pattern: str, hosts: Sequence[str], rail: str | None, is_quick: bool) -> list[Step]:
    if pattern == "bisection":
        half = len(hosts) // 2
        return round_of(list(zip(hosts[:half], hosts[half:], strict=False)), [rail])
    count = -(-len(hosts) // (MAX_FAN_IN + 1))
    groups = [hosts[number::count] for number in range(count)]
    turns = min([*map(len, groups), _QUICK_ROUNDS if is_quick else len(hosts)])
    return [
        [PairTest(sender, group[turn], rail) for group in groups for sender in group if sender != group[turn]]
        for turn in range(turns)
    ]
