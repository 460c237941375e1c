"""Blind trials of `xferbench cluster` on 8 namespace hosts with 2 shaped NICs each. It needs root.

Run it as `python -m benchmarks.cluster_trials --output FILE`; it goes on where FILE ends. Nothing here is imported from
xferbench: a seed plants the faults, the command is told nothing of them, and its result file is read as plain JSON.
"""

import json
import random
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks.cluster_fabric import Fabric

HOSTS, RAILS, MBIT_S = 8, 2, 40
# Slow links and short passes, so that two cores can run several trials at once without being what is measured.
# A small transfer's latency would be that of the scheduler, so there is none.
OPTIONS = "--backend tcp --engine send --device-list eth0,eth1 --block-size 64K --cache hot --measure-time 0.08"
TIMEOUT_S, LONGEST_S = 8, 240
KINDS = ("sender", "receiver", "nic", "link", "dead", "frozen")
FIRST_SEED = 1000  # those below were used while the blaming was written
_PAIRS = HOSTS * (HOSTS - 1) * RAILS

Name = tuple[str, tuple[str, ...], str | None, str | None]  # kind, hosts, NIC, direction


@dataclass(frozen=True)
class Fault:
    kind: str
    host: int
    peer: int  # of a link
    nic: str
    share: float
    moment: float  # the part of the survey after which a host dies or freezes; 0 is never to start

    def plant(self, fabric: Fabric) -> None:
        for nic in fabric.nics:
            if self.kind == "sender" or (self.kind, self.nic) == ("nic", nic):
                fabric.slow_sending(self.host, nic, self.share)
            if self.kind == "receiver" or (self.kind, self.nic) == ("nic", nic):
                fabric.slow_receiving(self.host, nic, self.share)
        if self.kind == "link":
            fabric.slow_link(self.host, self.peer, self.nic, self.share)
            fabric.slow_link(self.peer, self.host, self.nic, self.share)

    def name(self) -> Name:
        host, both = (f"node{self.host}",), tuple(sorted(f"node{n}" for n in (self.host, self.peer)))
        if self.kind == "dead" and not self.moment:  # torchrun's variables name no host, so it has only its rank
            host = (f"rank {self.host}",)
        return {
            "sender": ("host", host, None, "send"),
            "receiver": ("host", host, None, "receive"),
            "nic": ("nic", host, self.nic, "both"),
            "link": ("link", both, self.nic, "both"),
        }.get(self.kind, ("unreachable", host, None, None))


def faults_of(seed: int) -> list[Fault]:
    """Each kind in turn, and two at once in every other turn of the kinds. Host 0 coordinates, so it stays alive."""
    chance, faults = random.Random(seed), []
    free = chance.sample(range(HOSTS), HOSTS)
    for kind in [KINDS[seed % len(KINDS)], chance.choice(KINDS)][: 1 + seed // len(KINDS) % 2]:
        free.remove(host := next(n for n in free if n or kind not in ("dead", "frozen")))
        moment = 0 if kind == "dead" and chance.random() < 0.5 else chance.uniform(0.1, 0.6)
        faults.append(Fault(kind, host, free.pop(), f"eth{chance.randrange(RAILS)}", chance.choice([0.5, 0.8]), moment))
    return faults


def _read(folder: Path) -> dict[str, Any]:
    path = folder / "result.json"
    return json.loads(path.read_text()) if path.exists() else {"points": [], "suspects": [], "status": "absent"}


def run_trial(faults: list[Fault], options: str = f"{OPTIONS} --timeout {TIMEOUT_S}") -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, Fabric(HOSTS, RAILS, MBIT_S) as fabric:
        for fault in faults:
            fault.plant(fabric)
        folder, started_s = Path(name), time.monotonic()
        stops = [fault for fault in faults if fault.kind in ("dead", "frozen")]
        fabric.start(options.split(), folder, without=[fault.host for fault in stops if not fault.moment])
        while fabric.processes[0].poll() is None and time.monotonic() < started_s + LONGEST_S:
            time.sleep(0.3)
            done = len(_read(folder)["points"]) / _PAIRS if stops else 0
            for fault in [each for each in stops if done >= each.moment]:
                fabric.signal(fault.host, signal.SIGKILL if fault.kind == "dead" else signal.SIGSTOP)
                stops.remove(fault)
        result, status = _read(folder), fabric.processes[0].poll()
        named = [
            (each["kind"], tuple(sorted(filter(None, [each["host"], each["peer"]]))), each["nic"], each["direction"])
            for each in result["suspects"]
        ]
        return {
            "planted": list(map(asdict, faults)),
            "suspects": result["suspects"],
            "is_exact": sorted(named, key=str) == sorted((fault.name() for fault in faults), key=str)
            and (result["status"], status) in (("ok", int(bool(faults))), ("failed", 1 if faults else None)),
            "exit_status": status,
            "error": result.get("error"),
            "rounds": max((point["round"] for point in result["points"]), default=0),
            "seconds": round(time.monotonic() - started_s, 1),
        }


def time_all_pairs(mbit_s: int) -> dict[str, Any]:
    """One rail and no options, from starting the processes until the coordinator has ended."""
    with tempfile.TemporaryDirectory() as name, Fabric(HOSTS, 1, mbit_s) as fabric:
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
@click.option("--faulty", default=40, show_default=True)
@click.option("--healthy", default=20, show_default=True)
@click.option("--first-seed", default=FIRST_SEED, show_default=True)
@click.option("--at-once", default=3, show_default=True, help="Trials that run side by side.")
@click.option(
    "--timed-mbit-s", default=200, show_default=True, help="Links of the run that is timed alone; 0 for none."
)
def main(output: Path, faulty: int, healthy: int, first_seed: int, at_once: int, timed_mbit_s: int) -> None:
    record = json.loads(output.read_text()) if output.exists() else {"options": OPTIONS, "mbit_s": MBIT_S, "trials": {}}
    trials = record["trials"]
    if timed_mbit_s and "all_pairs" not in record:
        record["all_pairs"] = time_all_pairs(timed_mbit_s)
    plans = {f"seed {seed}": faults_of(seed) for seed in range(first_seed, first_seed + faulty)}
    plans |= {f"healthy {number}": [] for number in range(healthy)}
    with ThreadPoolExecutor(at_once) as pool:
        running = {pool.submit(run_trial, faults): name for name, faults in plans.items() if name not in trials}
        try:
            for future in as_completed(running):
                trials[running[future]] = trial = future.result()
                output.write_text(json.dumps(record, indent=1) + "\n")
                evidence = " | ".join(suspect["evidence"] for suspect in trial["suspects"])
                click.echo(
                    f"{running[future]}: {'exact' if trial['is_exact'] else 'WRONG'}, {trial['seconds']} s: {evidence}"
                )
        finally:
            pool.shutdown(cancel_futures=True)
    output.write_text(json.dumps(record, indent=1) + "\n")
    exact = sum(trials[name]["is_exact"] for name, faults in plans.items() if faults)
    alarms = sum(not trials[name]["is_exact"] for name, faults in plans.items() if not faults)
    click.echo(f"all pairs on one rail: {record.get('all_pairs')}")
    click.echo(
        f"{exact} of {faulty} trials named exactly what was planted; {alarms} of {healthy} healthy runs did not pass"
    )
    is_quick = record.get("all_pairs", {}).get("seconds", 0) <= 45
    raise SystemExit(0 if exact >= 0.95 * faulty and alarms <= 0.05 * healthy and is_quick else 1)


if __name__ == "__main__":
    main()
