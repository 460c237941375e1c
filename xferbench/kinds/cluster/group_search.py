"""Finds the hosts that slow an all-reduce down, by running disjoint groups at once and regrouping them.

Bus bandwidth changes with a group's size, so a group is held only against groups of its own size.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

Hosts = tuple[str, ...]
Measure = Callable[[Sequence[Hosts], str], list[float]]
"""Runs the groups at once, for the purpose named. Returns each one's bus bandwidth, or 0 if it hung or failed."""

_GROWTH = 4  # each size of group is this many times the last
_MOST_PASSES = 3  # a very slow host can hide a less slow one
_MOST_REGROUPINGS = 8


@dataclass
class SlowHost:
    host: str
    gb_s: float  # what a group of cleared hosts reached with it
    healthy_gb_s: float  # what other groups of that size reached
    passed_with: set[str]  # the hosts with which it was in a fast group


@dataclass
class GroupSearch:
    """Searches for the hosts that slow an all-reduce. `hosts` should list those under one switch next to each other."""

    hosts: Sequence[str]
    measure: Measure
    tolerance: float  # a group is slow if it falls short of the other groups of its size by more than this share
    lost: Collection[str] = ()  # `measure` adds the hosts that die or freeze
    most_hosts: int = 1 << 20  # a larger fleet runs as several groups at once, and the slowest counts

    culprits: list[SlowHost] = field(default_factory=list)  # the hosts whose removal made the fleet faster
    fleet_gb_s: float = 0.0
    without_gb_s: float = 0.0  # the fleet's rate without the culprits
    parts_gb_s: float = 0.0  # the rate of healthy groups of the largest size that was tried
    _passed_with: dict[str, set[str]] = field(default_factory=dict)

    def run(self) -> None:
        self.fleet_gb_s = self.without_gb_s = self._whole("fleet", [])
        found: list[SlowHost] = []
        for _ in range(_MOST_PASSES):
            if not (more := self._find(self._remaining(found))):
                break
            found += more
            gb_s = self._whole("confirm", found)
            if self._is_slow(self.without_gb_s, gb_s):
                self.culprits, self.without_gb_s = list(found), gb_s
            if not self._is_slow(gb_s, self.parts_gb_s):
                break

    def _remaining(self, without: Sequence[SlowHost]) -> list[str]:
        excluded = {*self.lost, *(culprit.host for culprit in without)}
        return [host for host in self.hosts if host not in excluded]

    def _whole(self, purpose: str, without: Sequence[SlowHost]) -> float:
        """Returns the rate of an all-reduce of all hosts but `without`. It runs again if a host is lost meanwhile."""
        while len(hosts := self._remaining(without)) > 1:
            gb_s = min(self.measure(_split(hosts, -(-len(hosts) // self.most_hosts)), purpose))
            if hosts == self._remaining(without):
                return gb_s
        return 0.0

    def _is_slow(self, gb_s: float, healthy_gb_s: float) -> bool:
        return gb_s < (1 - self.tolerance) * healthy_gb_s

    def _find(self, hosts: list[str]) -> list[SlowHost]:
        """Tries ever larger groups, until some host is at fault or the groups are no faster than the fleet."""
        for planned in self._groupings(hosts):
            rates = self._rates(planned, "search")
            ordered = sorted(gb_s for gb_s in rates.values() if gb_s)
            if not ordered:
                continue
            self.parts_gb_s = ordered[len(ordered) * 3 // 4]  # the upper quartile, as a switch can slow most groups
            slow = [group for group, gb_s in rates.items() if self._is_slow(gb_s, self.parts_gb_s)]
            fast = [group for group in rates if group not in slow]
            for group in fast:
                for host in group:
                    self._passed_with.setdefault(host, set()).update(group)
            if culprits := self._isolate(slow, [host for group in fast for host in group], min(map(len, planned))):
                return culprits
            if not self._is_slow(self.without_gb_s, self.parts_gb_s):
                break
        return []

    def _groupings(self, hosts: list[str]) -> Iterator[list[Hosts]]:
        if (half := len(hosts) // 2) < 2:
            return
        yield _split(hosts, half)  # neighbours, which test the hosts
        yield [tuple(hosts[first::half]) for first in range(half)]  # distant hosts, which also test the uplinks
        size = 2
        while size < (largest := min(half, self.most_hosts // 2)):
            size = min(size * _GROWTH, largest)
            yield _split(hosts, len(hosts) // size)

    def _isolate(self, suspects: list[Hosts], cleared: list[str], size: int) -> list[SlowHost]:
        """Splits the suspects, and fills each part up to `size` with cleared hosts, until single hosts are left.

        A host is a culprit once it has slowed two such groups by itself.
        """
        culprits, slow_once = [], set()
        for _ in range(_MOST_REGROUPINGS):
            cleared.reverse()  # so that a suspect gets other partners than last time
            spare = [host for host in cleared if host not in self.lost]
            ways = max(2, len(spare) // max(1, len(suspects) * (size - 1)))
            parts = [part for group in suspects for part in _split(group, min(ways, len(group)))]
            groups, suspects = {}, []
            for part in parts:
                if (missing := size - len(part)) > len(spare):
                    suspects.append(part)  # it waits for the next round
                else:
                    groups[(*part, *spare[len(spare) - missing :])] = part
                    del spare[len(spare) - missing :]
            if not groups:
                break
            for group, gb_s in self._rates([*groups], "isolate").items():
                part = groups[group]
                if not self._is_slow(gb_s, self.parts_gb_s):
                    cleared += part
                elif len(part) > 1 or part not in slow_once:
                    slow_once.add(part)
                    suspects.append(part)
                else:
                    culprits.append(SlowHost(part[0], gb_s, self.parts_gb_s, self._passed_with.get(part[0], set())))
        return culprits

    def _rates(self, groups: list[Hosts], purpose: str) -> dict[Hosts, float]:
        """Returns the rates of the groups that lost no host, since the others show nothing about their hosts."""
        groups = [group for group in groups if not any(host in self.lost for host in group)]
        rates = zip(groups, self.measure(groups, purpose), strict=True)
        return {group: gb_s for group, gb_s in rates if not any(host in self.lost for host in group)}


def _split(hosts: Sequence[str], count: int) -> list[Hosts]:
    """Splits the hosts, in order, into `count` groups whose sizes differ by one at most."""
    return [tuple(hosts[len(hosts) * part // count : len(hosts) * (part + 1) // count]) for part in range(count)]
