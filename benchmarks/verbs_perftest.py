"""Compares the verbs backend with perftest, in turns, over soft-RoCE in the qemu guest of `make test-system`.

Run it as `python -m benchmarks.verbs_perftest`. The cards are emulated, so only the ratios mean anything. The guest's
clock counts instructions, since by the wall clock one program's rate differs by a quarter from turn to turn.
"""

import contextlib
import json
import shlex
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import click

from tests.fixtures.guest import LIMIT_S, Guest
from tests.fixtures.harness import ROOT
from xferbench.units import format_size

LEAST_BANDWIDTH_RATIO, MOST_LATENCY_RATIO = 0.97, 1.05

# RoCE needs a network that drops nothing, or the ack timeout is what gets measured. qemu's e1000 holds a frame back
# while it has no receive buffer, but drops one that needs two and finds one, so each frame must fit in 4 KiB.
# A real card does not compete with the program that polls it, so the kernel's packet work comes first, on CPU 0.
PREPARATION = """
for card in eth0 eth1; do
    ip link set $card mtu 2200
    tc qdisc replace dev $card root pfifo limit 20000
    echo 0 > /proc/irq/$(cat /sys/class/net/$card/device/irq)/smp_affinity_list
done
chrt --fifo --pid 1 $(pgrep -x ksoftirqd/0)
echo -1 > /proc/sys/kernel/sched_rt_runtime_us
until [ $(cat /sys/class/net/eth[01]/operstate | grep -c up) = 2 ]; do sleep 0.2; done
while grep -qv ACTIVE /sys/class/infiniband/*/ports/1/state; do sleep 0.2; done
"""


def take_turns(rounds: int, wall_clock: bool) -> list[dict]:
    python = f"OPENBLAS_NUM_THREADS=1 taskset -c $(($(nproc) - 1)) {shlex.quote(sys.executable)}"
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Guest(Path(folder), not wall_clock)) as guest:
        guest.shell(PREPARATION)
        job = guest.start(f"cd {shlex.quote(str(ROOT))}; {python} -m benchmarks.verbs_turns {rounds}")
        outcome = guest.finish(job, limit_s=LIMIT_S * rounds)
        if outcome.status:
            raise click.ClickException(outcome.stderr)
        return list(map(json.loads, outcome.stdout.splitlines()))


@click.command(help=__doc__)
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--wall-clock", is_flag=True, help="Give the guest two CPUs and this machine's clock.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Store each turn's figures here.")
def main(rounds: int, wall_clock: bool, output: Path | None) -> None:
    turns, measured, retries = take_turns(rounds, wall_clock), defaultdict(lambda: defaultdict(list)), Counter()
    for turn in turns:
        retries[turn["by"]] += turn["retries"]
        for program, figure in turn["figures"].items():
            measured[program, turn["size_bytes"]][turn["by"]].append(round(figure, 2))
    rows = [{"peer": peer, "size_bytes": size_bytes, **both} for (peer, size_bytes), both in sorted(measured.items())]
    if output:
        setting = f"MB/s and us over emulated soft-RoCE, by {'the wall clock' if wall_clock else 'instruction counts'}."
        output.write_text(json.dumps({"setting": setting, "retries": retries, "rows": rows}) + "\n")
    click.echo("| Peer | Size | Ours | Theirs | Ratio (range) | Met |\n" + "|---" * 6 + "|")
    all_met = True
    for row in rows:
        ratios = [own / peer for own, peer in zip(row["ours"], row["theirs"], strict=True)]
        ratio, is_latency = statistics.median(ratios), row["peer"].endswith("lat")
        is_met = ratio <= MOST_LATENCY_RATIO if is_latency else ratio >= LEAST_BANDWIDTH_RATIO
        all_met &= is_met
        medians = [f"{statistics.median(row[by]):.1f} {'us' if is_latency else 'MB/s'}" for by in ("ours", "theirs")]
        spread = f"{ratio:.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        cells = [row["peer"], format_size(row["size_bytes"]), *medians, spread, "yes" if is_met else "**no**"]
        click.echo(f"| {' | '.join(cells)} |")
    click.echo(f"Retries: {retries['ours']} of ours, and {retries['theirs']} of theirs.")
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
