"""Compares a `tcp` sweep with what iperf3 sustains, between two network namespaces on shaped links. It needs root.

Run it as `python -m benchmarks.shaped_links`.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

from xferbench.kinds.sweep.plateau import plateau_of
from xferbench.results import store

XFERBENCH = (sys.executable, "-P", "-m", "xferbench")
NEAR_IP, FAR_IP = "192.0.2.1", "192.0.2.2"
SHAPERS = {
    "tbf-1m": ["qdisc add dev eth0 root tbf rate {rate} burst 1m latency 50ms"],
    "tbf-256k": ["qdisc add dev eth0 root tbf rate {rate} burst 256k latency 50ms"],
    "tbf-8m": ["qdisc add dev eth0 root tbf rate {rate} burst 8m latency 50ms"],
    "htb-2m": [
        "qdisc add dev eth0 root handle 1: htb default 1",
        "class add dev eth0 parent 1: classid 1:1 htb rate {rate} burst 2m cburst 2m quantum 60000",
    ],
}
TOLERANCE = 0.03

Prefix = tuple[str, ...]


@contextlib.contextmanager
def shaped_hosts(shaper: str, mbit_s: int) -> Iterator[list[Prefix]]:
    """What to put before a command to run it on either host."""
    names = [f"xb{os.urandom(3).hex()}{number}" for number in (1, 2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        commands = [f"ip -n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}"]
        for name, ip in zip(names, (NEAR_IP, FAR_IP), strict=True):
            commands += [f"ip -n {name} address add {ip}/24 dev eth0"]
            commands += [f"ip -n {name} link set {link} up" for link in ("lo", "eth0")]
            commands += [f"tc -n {name} {rule.format(rate=f'{mbit_s}mbit')}" for rule in SHAPERS[shaper]]
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield [("ip", "netns", "exec", name) for name in names]


@contextlib.contextmanager
def serving(*command: str) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(0.5)  # iperf3's client does not wait for its server
            yield
        finally:
            server.terminate()


def iperf_gb_s(near: Prefix, far: Prefix) -> float:
    with serving(*far, "iperf3", "--server", "--bind", FAR_IP):
        report = subprocess.check_output([*near, "iperf3", "--client", FAR_IP, "--time", "10", "--json"])
    return float(json.loads(report)["end"]["sum_received"]["bits_per_second"]) / 8e9


def sweep_gb_s(near: Prefix, far: Prefix, options: str) -> tuple[float, float]:
    """The plateau and the highest point."""
    with tempfile.TemporaryDirectory() as folder, serving(*far, *XFERBENCH, "target", "--listen", f"{FAR_IP}:5555"):
        output = Path(folder, "result.json")
        sweep = f"initiator --target {FAR_IP}:5555 --backend tcp --op-type write {options} -o".split()
        subprocess.run([*near, *XFERBENCH, *sweep, output], check=True, stdout=subprocess.DEVNULL)
        points = [point for point in store.load(output).points if point.status == "ok"]
    return plateau_of(points)[0].bandwidth_gb_s or 0.0, max(point.bandwidth_gb_s for point in points)


@click.command(help=__doc__)
@click.option("--shaper", "shapers", multiple=True, type=click.Choice(list(SHAPERS)), default=list(SHAPERS))
@click.option("--mbit-s", "rates_mbit_s", multiple=True, type=int, default=(100, 1000))
@click.option("--options", default="--max-block-size 4M", help="More options for the sweep.")
def main(shapers: tuple[str, ...], rates_mbit_s: tuple[int, ...], options: str) -> None:
    os.environ["XFERBENCH_TOKEN"] = os.urandom(16).hex()
    click.echo("shaper    Mbit/s  iperf3 GB/s  plateau/iperf3  highest/iperf3")
    all_met = True
    for shaper in shapers:
        for mbit_s in rates_mbit_s:
            with shaped_hosts(shaper, mbit_s) as (near, far):
                sustained_gb_s = iperf_gb_s(near, far)
                plateau, highest = (gb_s / sustained_gb_s for gb_s in sweep_gb_s(near, far, options))
            click.echo(f"{shaper:9} {mbit_s:6} {sustained_gb_s:12.5f} {plateau:15.3f} {highest:15.3f}")
            all_met &= abs(plateau - 1) <= TOLERANCE and highest <= 1 + TOLERANCE
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
