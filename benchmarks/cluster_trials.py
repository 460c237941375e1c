"""Blind trials of `xferbench cluster` on namespace hosts with shaped NICs. It needs root.

Run it as `python -m benchmarks.cluster_trials --output FILE`; it goes on where FILE ends. Nothing here is imported from
xferbench: a seed plants the faults, the command is told nothing of them, and its result file is read as plain JSON.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks.cluster_fabric import Fabric

MBIT_S = 40
# Slow links and short passes, so that two cores can run several trials at once without being what is measured.
# A small transfer's latency would be that of the scheduler, so there is none. A block is larger than a shaper's burst.
OPTIONS = "--backend tcp --engine send --device-list eth0,eth1 --block-size 128K --measure-time 0.08"
OPTIONS += " --cache hot --hot-slots 8"
TIMEOUT_S, LONGEST_S = 20, 900
FLAT_KINDS = ("sender", "receiver", "nic", "link", "dead", "frozen")
KINDS = (
    *FLAT_KINDS, "uplink", "cut-off", "slow-path", "lossy-path", "flap", "at-times", "slow-batch", "loss", "corruption",
    "black-hole", "mtu", "cables", "renamed", "fleet-slows",
)  # fmt: skip
HELD_OUT_KINDS = ("same-address", "no-route")  # these were first planted after the others had been met
FIRST_SEED = 4000  # those below were used while the blaming was written
_LOSS = "numgen random mod 1000 < {}"
_CYCLES_S = {"flap": (2, 10), "at-times": (4, 12)}  # how long the fault lasts, and how often it returns

Name = tuple[str, tuple[str, ...], str | None, str | None]  # kind, hosts, NIC, and direction or cause


@dataclass(frozen=True)
class Shape:
    hosts: int = 8
    rails: int = 2
    leaves: int = 1
    spines: int = 0
    uplink_nics: float = 1
    has_topology: bool = False


@dataclass(frozen=True)
class Fault:
    kind: str
    host: int
    peer: int  # of a link
    nic: str
    share: float
    moment: float  # the part of the survey after which a host dies or freezes, or the fleet slows; 0 is never to start
    batch: tuple[int, ...] = ()  # the hosts of a slow batch

    def plant(self, fabric: Fabric, shape: Shape) -> None:
        host, nic, leaf = self.host, self.nic, fabric.leaf_of(self.host)
        for each in fabric.nics:
            if self.kind == "sender" or (self.kind, nic) == ("nic", each):
                fabric.slow_sending(host, each, self.share)
            if self.kind == "receiver" or (self.kind, nic) == ("nic", each):
                fabric.slow_receiving(host, each, self.share)
        match self.kind:
            case "link":
                fabric.slow_link(host, self.peer, nic, self.share)
                fabric.slow_link(self.peer, host, nic, self.share)
            case "uplink":
                for spine in range(shape.spines):
                    fabric.slow_uplink(leaf, spine, 0.25)
            case "cut-off":
                for spine in range(shape.spines):
                    fabric.filter_spine(spine, f'iifname "down{leaf}" drop; oifname "down{leaf}" drop')
            case "slow-path":
                for each_leaf in range(shape.leaves) if self.share > 0.5 else [leaf]:
                    fabric.slow_uplink(each_leaf, 1, 0.25)
            case "lossy-path":
                fabric.filter_spine(1, f"{_LOSS.format(20)} drop")
            case "slow-batch":
                for each_host in self.batch:
                    fabric.slow_sending(each_host, nic, 0.5)
                    fabric.slow_receiving(each_host, nic, 0.5)
            case "loss":
                fabric.filter_port(host, nic, f"{_LOSS.format(10)} drop")
            case "corruption":
                fabric.filter_port(host, nic, f"meta length > 1500 {_LOSS.format(1)} @th,4096,16 set 0xdead")
            case "black-hole":
                fabric.filter_port(host, nic, "meta length > 1500 drop")
            case "mtu":
                fabric.run_on(host, "ip", "link", "set", nic, "mtu", "1500")
            case "cables":
                fabric.set_port(host, "eth0", "master br-eth1")
                fabric.set_port(host, "eth1", "master br-eth0")
            case "renamed":
                fabric.rename(host, nic, "ens5")
            case "same-address":
                fabric.copy_address(host, fabric.neighbour_of(host), nic)
            case "no-route":
                fabric.drop_route(leaf, (leaf + 1) % shape.leaves, nic)

    def switch(self, fabric: Fabric, is_on: bool) -> None:
        """Starts or ends a fault that is not there from the start."""
        if self.kind == "flap":
            fabric.set_port(self.host, self.nic, "down" if is_on else "up")
        elif self.kind == "at-times":
            fabric.slow_sending(self.host, self.nic, 0.5 if is_on else 1)
            fabric.slow_receiving(self.host, self.nic, 0.5 if is_on else 1)
        elif self.kind == "fleet-slows":
            for host in range(len(fabric.names)):
                fabric.slow_sending(host, self.nic, 0.75)
        elif self.kind in ("dead", "frozen") and self.moment:
            fabric.signal(self.host, signal.SIGKILL if self.kind == "dead" else signal.SIGSTOP)

    def names(self, fabric: Fabric) -> list[Name]:
        """The suspects that are exactly right. With one rail, a host's NIC is all that it has."""
        host, both = (f"node{self.host}",), tuple(sorted(f"node{n}" for n in (self.host, self.peer)))
        leaf = tuple(sorted(n for k, n in enumerate(fabric.names) if fabric.leaf_of(k) == fabric.leaf_of(self.host)))
        kind, nic = ("host", None) if len(fabric.nics) > 1 else ("nic", self.nic)
        if self.kind == "dead" and not self.moment:  # torchrun's variables name no host, so it has only its rank
            host = (f"rank {self.host}",)
        names: dict[str, list[Name]] = {
            "sender": [(kind, host, nic, "send")],
            "receiver": [(kind, host, nic, "receive")],
            "nic": [("nic", host, self.nic, "both")],
            "link": [("link", both, self.nic, "both")],
            "slow-batch": [("nic", (f"node{n}",), self.nic, "both") for n in self.batch],
            "cables": [("nic", host, each, "cables") for each in fabric.nics],
            "dead frozen": [("unreachable", host, None, None)],
            "uplink cut-off": [("switch", leaf, nic, None)],
            "same-address": [
                ("nic", (f"node{n}",), self.nic, None) for n in (self.host, fabric.neighbour_of(self.host))
            ],
            "slow-path lossy-path no-route": [("path", (), nic, None)],
            "flap at-times loss corruption": [("nic", host, self.nic, None)],
            "black-hole mtu": [("nic", host, self.nic, "mtu")],
            "renamed fleet-slows": [],
        }
        return next(right for kinds, right in names.items() if self.kind in kinds.split())


@dataclass(frozen=True)
class Trial:
    shape: Shape
    faults: list[Fault] = field(default_factory=list)


def flat_trial(seed: int) -> Trial:
    """Each kind in turn, and two at once in every other turn of the kinds. Host 0 coordinates, so it stays alive."""
    chance, faults, shape = random.Random(seed), [], Shape()
    free = chance.sample(range(shape.hosts), shape.hosts)
    for kind in [FLAT_KINDS[seed % len(FLAT_KINDS)], chance.choice(FLAT_KINDS)][: 1 + seed // len(FLAT_KINDS) % 2]:
        free.remove(host := next(n for n in free if n or kind not in ("dead", "frozen")))
        moment = 0 if kind == "dead" and chance.random() < 0.5 else chance.uniform(0.1, 0.6)
        nic = f"eth{chance.randrange(shape.rails)}"
        faults.append(Fault(kind, host, free.pop(), nic, chance.choice([0.5, 0.8]), moment))
    return Trial(shape, faults)


def fabric_trial(seed: int, is_healthy: bool = False, kinds: Sequence[str] = KINDS) -> Trial:
    """Each kind in turn, under leaves and spines that are oversubscribed by up to 4:1. Every other has a topology."""
    chance, kind = random.Random(seed), "" if is_healthy else kinds[seed % len(kinds)]
    hosts, leaves = chance.choice([(6, 3), (8, 4), (9, 3), (9, 3), (12, 3)])
    spines = 2 if kind.endswith("path") else chance.choice([1, 2])
    rails = 2 if kind in ("cables", "renamed") else 1
    uplink_nics = chance.choice([1, hosts // leaves])
    shape = Shape(hosts, rails, leaves, spines, uplink_nics, (seed + seed // len(kinds)) % 2 == 0)
    host, peer = chance.sample(range(1, hosts), 2)
    moment = 0 if kind == "dead" and chance.random() < 0.5 else chance.uniform(0.2, 0.6)
    batch = tuple(sorted(chance.sample(range(hosts), hosts // 2 + chance.randrange(2)))) * (kind == "slow-batch")
    fault = Fault(kind, host, peer, f"eth{rails - 1}", chance.choice([0.5, 0.8]), moment, batch)
    return Trial(shape, [] if is_healthy else [fault])


def _read(folder: Path) -> dict[str, Any]:
    path = folder / "result.json"
    return json.loads(path.read_text()) if path.exists() else {"points": [], "suspects": [], "status": "absent"}


def _matches(name: Name, suspect: dict[str, Any]) -> bool:
    hosts = () if suspect["kind"] == "path" else filter(None, [suspect["host"], suspect["peer"], *suspect["hosts"]])
    is_the_part = name[:3] == (suspect["kind"], tuple(sorted(hosts)), suspect["nic"])
    return is_the_part and name[3] in (None, suspect["direction"], suspect["cause"])


def _drive(fabric: Fabric, trial: Trial, folder: Path) -> None:
    """Waits for the coordinator, and meanwhile starts and ends the faults that depend on time."""
    started_s, shape = time.monotonic(), trial.shape
    are_on = dict.fromkeys(trial.faults, False)
    while fabric.processes[0].poll() is None and (now_s := time.monotonic() - started_s) < LONGEST_S:
        time.sleep(0.2)
        for fault, was_on in are_on.items():
            if fault.kind in _CYCLES_S:
                are_on[fault] = now_s % _CYCLES_S[fault.kind][1] >= _CYCLES_S[fault.kind][1] - _CYCLES_S[fault.kind][0]
            elif fault.kind in ("dead", "frozen", "fleet-slows") and not was_on:
                are_on[fault] = (
                    len(_read(folder)["points"]) >= fault.moment * shape.hosts * (shape.hosts - 1) * shape.rails
                )
            if are_on[fault] != was_on:
                fault.switch(fabric, are_on[fault])


def run_trial(trial: Trial, keep: Path | None = None, mbit_s: int = MBIT_S) -> dict[str, Any]:
    shape, faults = trial.shape, trial.faults
    fabric = Fabric(shape.hosts, shape.rails, mbit_s, shape.leaves, shape.spines, shape.uplink_nics)
    with tempfile.TemporaryDirectory() as name, fabric:
        folder, started_s = Path(name), time.monotonic()
        options = [*OPTIONS.split(), "--timeout", str(TIMEOUT_S), "--device-list", ",".join(fabric.nics)]
        if shape.has_topology:
            (folder / "topology").write_text(fabric.topology())
            options += ["--topology", "topology"]
        for fault in faults:
            fault.plant(fabric, shape)
        fabric.start(options, folder, without=[f.host for f in faults if f.kind == "dead" and not f.moment])
        _drive(fabric, trial, folder)
        result, status, seconds = _read(folder), fabric.processes[0].poll(), time.monotonic() - started_s
        report = [sys.executable, "-P", "-m", "xferbench", "report", "result.json", "--format", "exclude"]
        excluded = subprocess.run(report, cwd=folder, capture_output=True, text=True, check=False).stdout.strip()
        if keep:
            keep.write_text(json.dumps(result))
        names, suspects = [name for fault in faults for name in fault.names(fabric)], result["suspects"]
        faulty = {host for name in names if name[0] not in ("switch", "path") for host in name[1]}
        is_named = len(names) == len(suspects) and all(any(_matches(n, each) for each in suspects) for n in names)
        return {
            "shape": asdict(shape),
            "planted": list(map(asdict, faults)),
            "suspects": suspects,
            "is_exact": is_named and status == int(bool(names)),
            "healthy_hosts_excluded": sorted({*filter(None, excluded.split(","))} - faulty),
            "oversubscription": (result.get("fabric") or {}).get("oversubscription"),
            "exit_status": status,
            "error": result.get("error"),
            "rounds": max((point["round"] for point in result["points"]), default=0),
            "seconds": round(seconds, 1),
            "load_average": round(os.getloadavg()[0], 1),
        }


def time_all_pairs(mbit_s: int) -> dict[str, Any]:
    """Eight hosts, one flat rail and no options, from starting the processes until the coordinator has ended."""
    with tempfile.TemporaryDirectory() as name, Fabric(8, 1, mbit_s) as fabric:
        started_s = time.monotonic()
        fabric.start(["--device-list", "eth0"], Path(name))
        status, result = fabric.processes[0].wait(LONGEST_S), _read(Path(name))
        return {
            "mbit_s": mbit_s,
            "seconds": round(time.monotonic() - started_s, 1),
            "exit_status": status,
            "pairs": len({(p["initiator_host"], p["target_host"]) for p in result["points"] if p["verified"]}),
            "block_bytes": sorted({point["block_bytes"] for point in result["points"]}),
            "suspects": result["suspects"],
        }


@click.command(help=__doc__)
@click.option("--output", type=click.Path(path_type=Path), required=True)
@click.option("--flat", is_flag=True, help="8 hosts with 2 rails on one switch, in place of leaves and spines.")
@click.option("--held-out", is_flag=True, help="Plant the kinds that the blaming was not written for.")
@click.option("--faulty", type=int, help="Trials with faults. Default: 60, or 40 with --flat.")
@click.option("--healthy", default=20, show_default=True)
@click.option("--first-seed", default=FIRST_SEED, show_default=True)
@click.option("--at-once", default=6, show_default=True, help="Trials that run side by side.")
@click.option("--mbit-s", default=20, show_default=True, help="Slower links bear more of the trials' own load.")
@click.option("--timed-mbit-s", default=200, show_default=True, help="Links of the run that is timed; 0 for none.")
@click.option("--keep", type=click.Path(path_type=Path, file_okay=False, exists=True), help="A folder for the results.")
def main(
    output: Path,
    flat: bool,
    held_out: bool,
    faulty: int | None,
    healthy: int,
    first_seed: int,
    at_once: int,
    mbit_s: int,
    timed_mbit_s: int,
    keep: Path | None,
) -> None:
    record = json.loads(output.read_text()) if output.exists() else {"options": OPTIONS, "mbit_s": mbit_s, "trials": {}}
    trials, prefix = record["trials"], "flat " if flat else "held-out " if held_out else ""
    if faulty is None:
        faulty = 40 if flat else 60
    if timed_mbit_s and "all_pairs" not in record:
        record["all_pairs"] = time_all_pairs(timed_mbit_s)
    plan_of = flat_trial if flat else partial(fabric_trial, kinds=HELD_OUT_KINDS if held_out else KINDS)
    plans = {f"{prefix}seed {seed}": plan_of(seed) for seed in range(first_seed, first_seed + faulty)}
    for seed in range(first_seed, first_seed + healthy):
        plans[f"{prefix}healthy {seed}"] = Trial(Shape()) if flat else fabric_trial(seed, is_healthy=True)
    with ThreadPoolExecutor(at_once) as pool:
        running = {
            pool.submit(run_trial, plan, keep and keep / f"{name}.json", mbit_s): name
            for name, plan in plans.items()
            if name not in trials
        }
        try:
            for future in as_completed(running):
                trials[name := running[future]] = trial = future.result()
                output.write_text(json.dumps(record, indent=1) + "\n")
                planted = "+".join(fault.kind for fault in plans[name].faults)
                evidence = " | ".join(suspect["evidence"] for suspect in trial["suspects"])
                click.echo(
                    f"{name} {planted}: {'exact' if trial['is_exact'] else 'WRONG'}, {trial['seconds']} s: {evidence}"
                )
        finally:
            pool.shutdown(cancel_futures=True)
    output.write_text(json.dumps(record, indent=1) + "\n")
    exact = sum(trials[name]["is_exact"] for name, plan in plans.items() if plan.faults)
    unjust = sum(bool(trials[name]["healthy_hosts_excluded"]) for name, plan in plans.items() if plan.faults)
    alarms = sum(not trials[name]["is_exact"] for name, plan in plans.items() if not plan.faults)
    click.echo(f"all pairs on one rail: {record.get('all_pairs')}")
    click.echo(f"{exact} of {faulty} trials named exactly what was planted, and {unjust} excluded a healthy host")
    click.echo(f"{alarms} of {healthy} healthy runs did not pass")
    is_quick = record.get("all_pairs", {}).get("seconds", 0) <= 45
    raise SystemExit(0 if exact >= (0.95 if flat else 0.9) * faulty and unjust <= 1 and alarms <= 1 and is_quick else 1)


if __name__ == "__main__":
    main()
