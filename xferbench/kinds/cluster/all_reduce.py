"""Implements `--pattern allreduce`: runs all-reduces on the groups that GroupSearch picks, and names the suspects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import structs

from xferbench.control.launchers import MAX_GLOO_RANKS, MAX_RANKS
from xferbench.control.messages import Message
from xferbench.errors import RunError
from xferbench.judge.collectives import fleet_runs
from xferbench.kinds.cluster import messages as m
from xferbench.kinds.cluster.blame import list_hosts
from xferbench.kinds.cluster.group_search import GroupSearch, Hosts
from xferbench.kinds.cluster.inventory import Inventory
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.tasks import Fleet
from xferbench.present.headlines import of_limit
from xferbench.present.view import Rows
from xferbench.results.grouping import grouped
from xferbench.results.model import CollectivePoint, GroupRun, Result, Suspect
from xferbench.wording import counted, format_number

_GPU_SIZE_FACTOR = 16  # on GPUs the default size is this many times that of the pairs: 1 GiB on a fast network


class FleetAllReduce:
    def __init__(
        self,
        fleet: Fleet,
        result: Result[Any],
        options: ClusterOptions,
        pairs: m.MeasurePair,
        inventory: Inventory,
        switches: Mapping[str, str],
    ) -> None:
        """Takes the memory type and size from the pair tests' request. `switches` maps hosts to leaves, if known."""
        self._fleet, self._runs, self._switches, self._timeout_s = fleet, result.groups, switches, options.timeout
        on_gpus = "vram" in (pairs.segs or options.initiator_seg_type + options.target_seg_type)
        self._template = m.JoinGroup(
            size_bytes=max(pairs.sizes) * (_GPU_SIZE_FACTOR if on_gpus and not options.has_sizes else 1),
            device="cuda" if on_gpus else "cpu",
        )
        self._nics = {host: tuple(inventory.nics_of(host).values()) for host in inventory.hosts}
        with_gpus = {host.hostname: len(host.gpus) for host in result.hosts if host.gpus}
        self._ranks = with_gpus if on_gpus and with_gpus else dict.fromkeys(inventory.hosts, 1)
        hosts, most_hosts = [*self._ranks], (MAX_RANKS if on_gpus else MAX_GLOO_RANKS) // max(self._ranks.values())
        self._wrong_results: dict[Hosts, str] = {}  # what was wrong, by group
        hosts.sort(key=lambda host: switches.get(host, ""))
        self._search = GroupSearch(hosts, self._measure, options.tolerance / 100, fleet.lost, most_hosts)

    def run(self, warn: Callable[[str], None]) -> None:
        search = self._search
        if len(search.hosts) > search.most_hosts:
            warn(f"the fleet runs as groups of at most {search.most_hosts} hosts at once, and the slowest counts")
        search.run()
        if not search.without_gb_s:
            cause = next((run.reason for run in self._runs if run.reason), "fewer than two hosts are left")
            raise RunError(f"the all-reduce failed, and no host was found to be the cause: {cause}")
        culprits = {culprit.host for culprit in search.culprits}
        for hosts, reason in self._wrong_results.items():
            if culprits.isdisjoint(hosts):
                raise RunError(f"an all-reduce of {list_hosts(hosts)} had a {reason}; no one host was the cause")

    def add_suspects(self, suspects: Sequence[Suspect]) -> list[Suspect]:
        """Returns `suspects` plus the all-reduce's. A part that is already a suspect only gets the evidence added."""
        merged = list(suspects)
        for own in suspects_of(self._search, self._switches):
            hosts = {own.host} if own.host else set(own.hosts)
            named = [
                n
                for n, other in enumerate(merged)
                if other.is_certain and not other.peer and hosts <= {other.host, *other.hosts}
            ]
            for n in named:
                merged[n] = structs.replace(merged[n], evidence=f"{merged[n].evidence}; {own.evidence}")
            merged += [] if named else [own]
        return merged

    def _measure(self, groups: Sequence[Hosts], purpose: str) -> list[float]:
        fleet, sizes = self._fleet, {group[0]: sum(map(self._ranks.__getitem__, group)) for group in groups}
        replies = fleet.ask({host: m.OpenGroup(size) for host, size in sizes.items()}, self._timeout_s)
        requests = {}
        for group in groups:
            if isinstance(opened := replies.get(group[0]), m.GroupReply) and opened.address:
                (ip, port), first_rank = opened.address, 0
                for host in group:
                    ranks = {"ranks": sizes[group[0]], "first_rank": first_rank, "local_ranks": self._ranks[host]}
                    requests[host] = structs.replace(self._template, ip=ip, port=port, nics=self._nics[host], **ranks)
                    first_rank += self._ranks[host]
        replies = fleet.ask(requests)
        number = self._runs[-1].round + 1 if self._runs else 1
        runs = [self._run_of(group, number, purpose, replies.get(group[0])) for group in groups]
        # A group may notice a frozen host before the coordinator does, so the hosts of a failed one must answer.
        fleet.ask({host: m.CheckAlive() for run in runs if run.reason for host in run.hosts}, self._timeout_s)
        self._runs += runs
        return [run.bus_gb_s or 0.0 for run in runs]

    def _run_of(self, group: Hosts, number: int, purpose: str, reply: Message | None) -> GroupRun:
        reply = reply if isinstance(reply, m.GroupReply) else m.GroupReply(error=f"{group[0]} was lost")
        point, join = reply.point, self._template
        if point and point.reason and point.status == "failed":
            self._wrong_results[group] = point.reason
        if reply.error or point is None:
            point = CollectivePoint(
                status="failed", reason=reply.error, method="", device=join.device, op="all-reduce", datatype="float",
                ranks=sum(self._ranks[host] for host in group), size_bytes=join.size_bytes, count=0,
            )  # fmt: skip
        # The per-rank fields are dropped, as they would make the result file too large.
        fields: dict[str, Any] = structs.asdict(point) | {"gpus": [], "gpu_states": []}
        return GroupRun(**fields, hosts=list(group), round=number, purpose=purpose)


def suspects_of(search: GroupSearch, switches: Mapping[str, str]) -> list[Suspect]:
    """Returns a suspect for each slow host, or for a switch if all its hosts are slow or they are fast together."""
    culprits = {culprit.host: culprit for culprit in search.culprits}
    whose = "without it" if len(culprits) == 1 else f"without {counted(len(culprits), 'suspect host')}"
    fleet = f"{whose} the fleet's all-reduce goes from {_rate(search.fleet_gb_s)} to {_rate(search.without_gb_s)}"
    placed = [host for host in search.hosts if host in switches and host not in search.lost]
    behind = grouped(placed, lambda host: switches[host])
    blocks: dict[str | None, list[str]] = {
        name: hosts for name, hosts in behind.items() if len(hosts) > 1 and culprits.keys() >= {*hosts}
    }
    rest = [host for host in culprits if not any(host in hosts for hosts in blocks.values())]
    if together := [host for host in rest if (culprits[host].passed_with - {host}) & {*rest}]:
        blocks[None] = together
    suspects = []
    for name, hosts in blocks.items():
        evidence = f"each of {list_hosts(hosts)} slows an all-reduce with hosts elsewhere; {fleet}"
        suspects.append(Suspect(kind="switch", name=name, hosts=hosts, evidence=evidence))
    for host in rest:
        if host not in together:
            rates = f"{_rate(culprits[host].gb_s)}, where other groups reach {_rate(culprits[host].healthy_gb_s)}"
            suspects.append(
                Suspect(kind="host", host=host, evidence=f"an all-reduce with {host} gives {rates}; {fleet}")
            )
    return suspects


def _rate(gb_s: float) -> str:
    return f"{format_number(gb_s)} GB/s" if gb_s else "no result"


def headline_rows(result: Result[Any]) -> Rows:
    rows = []
    for run in fleet_runs(result):
        hosts = counted(len(run.hosts), "host") + (" without the suspects" if run.purpose == "confirm" else "")
        path = " + ".join(run.transports) + (f", {run.algorithm}" if run.algorithm else "")
        share = f" ({of_limit(run.bus_gb_s, run.limit_gb_s)})" if run.limit_gb_s else ""
        case = ", ".join(filter(None, ["all-reduce busbw", hosts, path]))
        rows.append({"case": case, "total": _rate(run.bus_gb_s or 0) + share})
    return rows
