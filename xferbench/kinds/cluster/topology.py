"""Which switches lie above each host, from `--topology` or from Slurm's variables."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from xferbench import files
from xferbench.control import hosts
from xferbench.errors import UsageError, prefixed
from xferbench.results.grouping import grouped
from xferbench.units import MIB

_MAX_SWITCHES = 2 * hosts.MAX_HOSTS
_MAX_TIERS = 8
_SETTING = re.compile(r"""(\w+)\s*=\s*"?([^\s"]*)""")
_SLURM_LINE = re.compile(r"(switch|block)name\s*=", re.IGNORECASE)
_HOST_TITLE = re.compile(r"(host|node|server)s?([_-]?name)?|name", re.IGNORECASE)
_SWITCH_TITLE = re.compile(r"(leaf|switch|tor|rack|spine|core|pod|block)(e?s|[_-]?(name|id|switch))?", re.IGNORECASE)

Switches = Mapping[str, Sequence[str]]
"""Each host's switches. Its leaf comes first, and those above the leaf follow in any order."""


class Topology:
    """Holds a fleet's leaf switches. A single one counts as unknown, as many sites declare one switch for all hosts."""

    def __init__(self, switches: Switches) -> None:
        is_known = all(switches.values()) and len({above[0] for above in switches.values()}) > 1
        self._switches = {host: frozenset(above) for host, above in switches.items()}
        self.leaf_of = {host: above[0] for host, above in switches.items()} if is_known else {}
        order = sorted(self.leaf_of, key=lambda host: sorted(switches[host][1:]))
        self.leaves = grouped(order, self.leaf_of.__getitem__)  # those under the same switches are next to each other

    def links_of(self, sender: str, receiver: str) -> set[Hashable]:
        """Returns keys for the links that a flow uses. With no known leaves, all flows count as sharing one link."""
        if sender == receiver or not self.leaves:
            return {sender} if sender == receiver else {sender, receiver, ()}
        near, far = self._switches[sender], self._switches[receiver]
        return {sender, receiver, *((name, "up") for name in near - far), *((name, "down") for name in far - near)}

    def switch_over(self, names: Collection[str]) -> str | None:
        """Returns the name of the leaf or higher switch that has these hosts below it, or else of their leaves."""
        if not self.leaves:
            return None
        leaves = list(dict.fromkeys(self.leaf_of[host] for host in names))
        shared = frozenset.intersection(*(self._switches[host] for host in names))
        own = shared.difference(*(above for host, above in self._switches.items() if host not in names))
        return ",".join(sorted(own) if own and len(leaves) > 1 else leaves)


def slurm_switches(variables: Mapping[str, str]) -> list[str]:
    """Returns the switches that srun names for this host, its leaf first."""
    tiers = variables.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").split(".")[:-1]
    return variables.get("SLURM_TOPOLOGY_ADDR", "").split(".")[: len(tiers)][::-1]


def match_hosts(listed: Switches, names: Collection[str], path: str) -> Switches:
    """Returns the switches of the hosts in `names`. Letter case and domains may differ from the file's."""
    by_short_name, found = grouped(listed, _short_name), {}
    for name in names:
        matches = [name] if name in listed else by_short_name.get(_short_name(name), [])
        if len(matches) == 1:
            found[name] = listed[matches[0]]
    if absent := [name for name in names if name not in found]:
        raise UsageError(f"topology {path} does not list {len(absent)} of the hosts, such as {absent[0]}")
    return found


def _short_name(host: str) -> str:
    return host if host[:1].isdigit() else re.split("[.#]", host)[0].lower()


def read_topology(path: str) -> Switches:
    """Reads Slurm's topology.conf, or lines that each have hosts, their leaf, and any switches above it."""
    text = files.read_text(path, "topology", max_bytes=4 * MIB).replace("\\\n", " ")
    lines = [(number, line.partition("#")[0].strip()) for number, line in enumerate(text.split("\n"), 1)]
    is_slurm = any(_SLURM_LINE.match(line) for _, line in lines)
    leaf_of: dict[str, str] = {}
    parents: dict[str, set[str]] = defaultdict(set)
    for number, line in lines:
        with prefixed(f"topology {path}, line {number}: "):
            for is_host, child, switch in _slurm_links(line) if is_slurm else _table_links(line):
                if not is_host:
                    parents[child].add(switch)
                elif leaf_of.setdefault(child, switch) != switch and not is_slurm:  # Slurm allows a leaf for each NIC
                    raise UsageError(f"{child} is already under {leaf_of[child]}")
            if len(parents) > _MAX_SWITCHES or len(leaf_of) > 16 * hosts.MAX_HOSTS:
                raise UsageError(f"over the limit of {_MAX_SWITCHES} switches or {16 * hosts.MAX_HOSTS} hosts")
    if not leaf_of:
        raise UsageError(f"topology {path} names no host; give Slurm's topology.conf, or lines of HOST SWITCH")
    above = {leaf: _switches_above(leaf, parents, path) for leaf in set(leaf_of.values())}
    return {host: [leaf, *above[leaf]] for host, leaf in leaf_of.items()}


def _switches_above(leaf: str, parents: Mapping[str, set[str]], path: str) -> list[str]:
    above, tier = set[str](), {leaf}
    for _ in range(_MAX_TIERS):
        if not (tier := {parent for switch in tier for parent in parents.get(switch, ())}):
            return sorted(above)
        above |= tier
    raise UsageError(f"topology {path} has a loop, or over {_MAX_TIERS} tiers, above {leaf}")


def _slurm_links(line: str) -> Iterator[tuple[bool, str, str]]:
    """Yields whether a child is a host, the child, and the switch that it is connected to."""
    settings = {key.lower(): value for key, value in _SETTING.findall(line)}
    if name := settings.get("switchname") or settings.get("blockname"):
        for key in ("nodes", "switches"):
            yield from ((key == "nodes", child, name) for child in hosts.expand(settings.get(key, "")))
    elif line and "blocksizes" not in settings:
        raise UsageError(f"expected SwitchName=, not {line[:40]!r}")


def _table_links(line: str) -> Iterator[tuple[bool, str, str]]:
    cells = [cell.removesuffix(":") for cell in hosts.split_list(re.sub("[\"'|]", " ", line))]
    if not cells or re.fullmatch(r"sep=.|[-|: ]+", line):
        return
    if any(map(_HOST_TITLE.fullmatch, cells)) and any(map(_SWITCH_TITLE.fullmatch, cells)):
        if not _HOST_TITLE.fullmatch(cells[0]):
            raise UsageError("the hosts must be in the first column, and their switch in the second")
        if others := [cell for cell in cells if not (_HOST_TITLE.fullmatch(cell) or _SWITCH_TITLE.fullmatch(cell))]:
            raise UsageError(f"the column {others[0][:40]!r} would be read as switches; remove it, or title it switch")
        return
    if not 2 <= len(cells) <= _MAX_TIERS or line.startswith("-"):
        raise UsageError(f"expected HOST SWITCH or Slurm's SwitchName=, not {line[:40]!r}")
    yield from ((True, host, cells[1]) for host in hosts.expand(cells[0]))
    yield from ((False, child, switch) for child, switch in itertools.pairwise(cells[1:]))
