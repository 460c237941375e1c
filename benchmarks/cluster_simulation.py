"""`xferbench cluster` on simulated measurements: its own scheduling, blaming, saving and report, with no network.

Run it as `python -m benchmarks.cluster_simulation`. It sets 1,024 hosts with 8 rails, under leaves and spines, against
an eighth of that. One NIC and one leaf's uplinks are slow.
"""

import itertools
import json
import random
import resource
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from xferbench.cli.report import report
from xferbench.kinds.check.steps import steps_for
from xferbench.kinds.cluster.inventory import HostInventory
from xferbench.kinds.cluster.messages import CheckDone, FlowReport, PairDone
from xferbench.kinds.cluster.options import ClusterOptions
from xferbench.kinds.cluster.retest import RetestScheduler, read_earlier
from xferbench.kinds.cluster.scheduler import ClusterScheduler
from xferbench.kinds.cluster.tasks import Task
from xferbench.results.cluster_point import ClusterPoint
from xferbench.results.kinds import Invocation
from xferbench.results.model import CheckPoint, Latency, Placement, Result
from xferbench.results.recorder import Recorder
from xferbench.system.facts import Gpu, Host, Port
from xferbench.traits import Traits

_LIMIT_GB_S, _HEALTHY_GB_S, _LATENCY_US = 50.0, 47.0, 3.0
_LEAF_SIZE, _SPINES = 32, 8  # each uplink has a NIC's rate, so the leaves are oversubscribed 4:1
_NOISE = 0.015  # the standard deviation of a healthy figure


def stocks_of(hosts: int, rails: int, gpus: int = 0) -> dict[str, HostInventory]:
    def host(name: str) -> Host:
        ports = [Port(name=f"mlx5_{k}:1", kind="rdma", state="up", gbit_s=400, built_gbit_s=400) for k in range(rails)]
        cards = [Gpu(index=k, name="simulated", uuid=f"GPU-{k}") for k in range(gpus)]
        devices = [port.name[:-2] for port in ports]
        return Host(role="member", pid=0, machine=name, ports=ports, rdma_devices=devices, gpus=cards)

    return {f"node{number}": HostInventory(host(f"node{number}")) for number in range(hosts)}


@dataclass
class LeafSpine:
    """Host n is under leaf n // `leaf_size`. Each leaf has a link to each spine, which carries `uplink_nics` NICs."""

    leaf_size: int
    spines: int = 1
    uplink_nics: float = 1000.0
    slow: dict[tuple[int, int], float] = field(default_factory=dict)  # the share of that, by leaf and spine

    def leaf(self, host: str) -> int:
        return int(host.removeprefix("node")) // self.leaf_size

    def switches(self, hosts: Sequence[str]) -> dict[str, list[str]]:
        return {host: [f"leaf{self.leaf(host)}", "spines"] for host in hosts}

    def links(self, task: Task) -> list[tuple[int, int, str]]:
        """The leaf, spine and direction of each link that a flow takes. Its hosts and its number choose the spine."""
        near, far = self.leaf(task.initiator), self.leaf(task.target)
        spine = random.Random(zlib.crc32(f"{task[:2]} {task.rail} {task.flow}".encode())).randrange(self.spines)
        return [] if near == far else [(near, spine, "up"), (far, spine, "down")]

    def shares(self, tasks: Sequence[Task]) -> list[float]:
        """Each flow's share of a NIC's rate, when all flows on a link get equal parts of it."""
        paths = list(map(self.links, tasks))
        flows = Counter(link for path in paths for link in path)
        return [
            min([1, *(self.uplink_nics * self.slow.get(link[:2], 1) / flows[link] for link in path)]) for path in paths
        ]


class SimulatedFleet:
    """`spoil` changes a healthy point into what a fault would make of it."""

    def __init__(self, spoil: Callable[[ClusterPoint], None], seed: int, fabric: LeafSpine | None = None) -> None:
        self.lost: dict[str, str] = {}
        self.steps = 0
        self.hosts: dict[str, Host] = {}
        self.gpu_share: Callable[[str, int], float] = lambda host, gpu: 1  # of a healthy GPU's rate with its host
        self._spoil, self._chance, self._fabric = spoil, random.Random(seed), fabric or LeafSpine(1 << 20)

    def measure(self, tasks: Sequence[Task]) -> list[PairDone | None]:
        self.steps += 1
        outcomes: list[PairDone | None] = []
        for task, share in zip(tasks, self._fabric.shares(tasks), strict=True):
            points = [self._point(task, size_bytes, share) for size_bytes in task.request.sizes]
            outcomes.append(done := PairDone(points, next((p.reason for p in points if p.reason), None)))
            if links := self._fabric.links(task):
                hops = f"leaf{links[0][0]}", f"spine{links[0][1]}", f"leaf{links[1][0]}"
                done.probed = FlowReport((task.flow, 0), hops=hops)
        return outcomes

    def check_cables(self, interfaces: Mapping[str, dict[str, str]]) -> dict[str, Any]:
        return {}

    def link_drops(self, nics: Mapping[str, list[str]]) -> dict[str, Any]:
        return {}

    def check_hosts(self, names: Sequence[str]) -> dict[str, CheckDone]:
        return {name: CheckDone(None, list(self._check_points(name))) for name in names}

    def _check_points(self, name: str) -> Iterator[CheckPoint]:
        for point in itertools.chain(*steps_for(self.hosts[name], quick=True)):
            if point.test in ("H2D", "D2H"):
                point.limit_gb_s, point.limit_kind, point.limit_path = 63.0, "pcie", "PCIe 5.0 x16"
                point.bandwidth_gb_s = 55 * self._chance.gauss(1, _NOISE) * self.gpu_share(name, point.initiator_device)
                point.verified, point.traits = True, Traits(fills_link="gpu")
                yield point

    def points_so_far(self, initiator: str) -> list[ClusterPoint]:
        return []

    def _point(self, task: Task, size_bytes: int, share: float) -> ClusterPoint:
        request, noise = task.request, self._chance.gauss(1, _NOISE)
        rate_gb_s, latency_us = _HEALTHY_GB_S * noise * (share or 1), _LATENCY_US / noise
        segs, count = request.segs or ("dram", "dram"), request.count or 100
        nics = {"initiator": request.nic, "target": task.target_nic}
        point = ClusterPoint(
            backend=request.backends[0], op=request.op, initiator_seg=segs[0], target_seg=segs[1], batch=1,
            initiator_device=request.gpus[0], target_device=request.gpus[1], block_bytes=size_bytes, verified=True,
            initiator_host=task.initiator, target_host=task.target, initiator_nic=request.nic,
            target_nic=task.target_nic, rail=task.rail, flow=task.flow, step=self.steps,
            transfers=count, bytes=count * size_bytes, seconds=count * size_bytes / rate_gb_s / 1e9,
            bandwidth_gb_s=rate_gb_s, repeats_gb_s=[rate_gb_s], path="simulated", traits=Traits(fills_link="rdma"),
            limit_gb_s=_LIMIT_GB_S, limit_kind="rdma", limit_path="400 Gbit/s", crosses_network=not request.is_own,
            latency_us=Latency(samples=count, mean=latency_us, p50=latency_us, p99=2 * latency_us, max=3 * latency_us),
            placement={role: Placement(cpu_cores=1, cpus=[0], interface=nic) for role, nic in nics.items()},
        )  # fmt: skip
        self._spoil(point)
        if not share:
            point.status, point.reason = "failed", "no route"
        return point


def simulate(
    host_inventories: dict[str, HostInventory],
    fleet: SimulatedFleet,
    output: Path | None = None,
    switches: dict[str, list[str]] | None = None,
    **options: Any,
) -> tuple[Result[ClusterPoint], int]:
    """The result, and the rounds that it took."""
    settings = ClusterOptions(**{"device_list": "all", "backend": "nixl"} | options)
    earlier, settings = read_earlier(settings) if settings.retest else (None, settings)
    recorder = Recorder.start("cluster", ["xferbench", "cluster"], Invocation(output=output), settings.texts())
    fleet.hosts = {name: stock.host for name, stock in host_inventories.items()}
    arguments = settings, fleet, recorder
    scheduler = ClusterScheduler(*arguments) if earlier is None else RetestScheduler(*arguments, earlier)
    scheduler.run(host_inventories, switches)
    scheduler.conclude()
    return recorder.result, scheduler.rounds


def _find_two_faults(hosts: int, rails: int, seed: int, has_topology: bool) -> dict[str, Any]:
    chance = random.Random(seed)
    bad_host, bad_nic = f"node{chance.randrange(hosts)}", f"mlx5_{chance.randrange(rails)}"
    bad_leaf = chance.randrange(hosts // _LEAF_SIZE)
    fabric = LeafSpine(_LEAF_SIZE, _SPINES, 1, {(bad_leaf, spine): 0.25 for spine in range(_SPINES)})
    stocks = stocks_of(hosts, rails)
    behind = [host for host in stocks if fabric.leaf(host) == bad_leaf]

    def spoil(point: ClusterPoint) -> None:
        if point.initiator_nic == bad_nic and bad_host in (point.sender, point.receiver):
            point.bandwidth_gb_s = (point.bandwidth_gb_s or 0) / 2

    with tempfile.TemporaryDirectory() as folder:
        started_s, path = time.monotonic(), Path(folder, "result.json")
        switches, fleet = fabric.switches([*stocks]) if has_topology else None, SimulatedFleet(spoil, seed, fabric)
        result, rounds = simulate(stocks, fleet, path, switches, pairs="quick")
        named = sorted((each.kind, each.host or each.hosts, each.nic) for each in result.suspects)
        run_s = time.monotonic() - started_s
        report.main([str(path), "-o", f"{folder}/report.html"], standalone_mode=False)
        return {
            "hosts": hosts,
            "points": len(result.points),
            "rounds": rounds,
            "steps": fleet.steps,
            "is_found": named == [("nic", bad_host, bad_nic), ("switch", behind, None)],
            "run_s": round(run_s, 2),
            "with_report_s": round(time.monotonic() - started_s, 2),
            "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
            "file_mib": round(path.stat().st_size / (1 << 20), 1),
        }


@click.command(help=__doc__)
@click.option("--hosts", default=1024, show_default=True)
@click.option("--rails", default=8, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--topology/--no-topology", default=True, show_default=True)
def main(hosts: int, rails: int, seed: int, topology: bool) -> None:
    runs = []
    for count in (hosts // 8, hosts):
        with ProcessPoolExecutor(1) as process:  # so that each has a peak of its own
            runs.append(process.submit(_find_two_faults, count, rails, seed, topology).result())
    part, whole = runs
    growth = {name: round(whole[name] / part[name], 1) for name in ("points", "run_s", "with_report_s", "peak_mib")}
    click.echo(json.dumps({"simulated": True, "runs": runs, "growth": growth}, indent=1))
    is_met = whole["is_found"] and whole["rounds"] <= 16 and whole["with_report_s"] < 60 and whole["peak_mib"] < 2048
    raise SystemExit(0 if is_met else 1)


if __name__ == "__main__":
    main()
