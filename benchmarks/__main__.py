"""Runs the contenders in turns, and prints the ratios with their spread.

A shared machine's speed changes within a second. So in each round, a contest's programs are started once and then take
short turns, and each of our turns is divided by the peer's next to it. The round's score is the median of those ratios.
"""

import contextlib
import json
import operator
import signal
import statistics
import time
from pathlib import Path
from typing import Any

import click
import msgspec

from benchmarks import contenders, contests
from benchmarks.contests import NO_SHAPE, Contest
from benchmarks.shapes import Contender, Figures, Shape
from xferbench import files
from xferbench.results.host import describe_host

_UNITS = {"gb_s": "GB/s", "latency_us": "us", "turn_us": "us", "turn_ns": "ns", "peak_mib": "MiB"}

Entry = tuple[Contender, Shape]
Round = list[dict[Entry, Figures]]  # every entry's figures in each turn


def _entries(contest: Contest) -> tuple[Entry, ...]:
    """Returns ours, and then the peers."""
    return (contest.contender, contest.shape), *((peer, contest.peer_shape or contest.shape) for peer in contest.peers)


def _run_round(entries: tuple[Entry, ...], seconds: float, backwards: bool) -> Round:
    """Takes turns for `seconds`, and at least one. Every other turn runs backwards, so that a drift favours nobody."""
    order, turns = entries[::-1] if backwards else entries, Round()
    with contextlib.ExitStack() as cleanup:
        started = {entry: cleanup.enter_context(contextlib.closing(entry[0](entry[1]))) for entry in entries}
        deadline_s = time.monotonic() + seconds
        while not turns or time.monotonic() < deadline_s:
            turns.append({entry: next(started[entry]) for entry in order})
            order = order[::-1]
    return turns


def _judge(contest: Contest, rounds: list[Round]) -> dict[str, Any]:
    def figures(entry: Entry, name: str) -> list[list[float]]:
        return [[turn[entry][name] for turn in turns] for turns in rounds]

    def medians(by_round: list[list[float]]) -> list[float]:
        return list(map(statistics.median, by_round))

    own, *peers = _entries(contest)
    ours, by_peer = (
        figures(own, contest.figure),
        [figures(each, contest.peer_figure or contest.figure) for each in peers],
    )
    best = max if contest.higher_is_better else min
    theirs = best(by_peer, key=lambda by_round: statistics.median(medians(by_round)), default=[])
    ratios = [list(map(operator.truediv, mine, other)) for mine, other in zip(ours, theirs, strict=False)]
    scores = medians(ratios or ours)
    score, target = statistics.median(scores), contest.target
    return {
        "contest": contest.title,
        "shape": "" if contest.shape == NO_SHAPE else str(contest.shape),
        "unit": _UNITS.get(contest.figure, "s"),
        "turns": sum(map(len, rounds)),
        "ours": medians(ours),
        "peer": medians(theirs),
        "scores": scores,
        "target": "" if target is None else f"{'at least' if contest.higher_is_better else 'at most'} {target:g}",
        "met": None if target is None else score >= target if contest.higher_is_better else score <= target,
    }


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def format_rows(rows: list[dict[str, Any]]) -> str:
    lines = ["| Contest | Shape | Ours | Peer | Ratio (range) | Target | Met |", "|---" * 7 + "|"]
    for row in rows:
        ours, peer = (
            f"{_number(statistics.median(row[side]))} {row['unit']}" if row[side] else "" for side in ("ours", "peer")
        )
        spread = f"({_number(min(row['scores']))} to {_number(max(row['scores']))})"
        ours, ratio = (
            (ours, f"{_number(statistics.median(row['scores']))} {spread}") if peer else (f"{ours} {spread}", "")
        )
        met = {True: "yes", False: "**no**", None: ""}[row["met"]]
        lines.append(f"| {' | '.join((row['contest'], row['shape'], ours, peer, ratio, row['target'], met))} |")
    return "\n".join(lines)


@click.command()
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--seconds", default=3.0, show_default=True, help="How long each contest takes turns in a round.")
@click.option(
    "--only", metavar="GROUP,...", help="cpu, gpu, or groups from benchmarks/contests.py. Default: all that can run."
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Save every round's figures as JSON.")
def main(rounds: int, seconds: float, only: str | None, output: Path | None) -> None:
    host = describe_host("benchmark")
    everything = [("cpu", each) for each in contests.on_cpu()] + [
        ("gpu", each) for each in contests.on_gpu() if host.gpus
    ]
    chosen = [each for place, each in everything if not only or {place, each.group} & set(only.split(","))]
    if not chosen:
        raise click.UsageError(f"no contest that can run here matches {only}")
    if output is not None:
        files.check_writable(output)
    contenders.BUILD.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stopped contenders must be resumed, so that they end
    # Contests that differ only in the figure that they read share their turns.
    measured: dict[tuple[Entry, ...], list[Round]] = {_entries(contest): [] for contest in chosen}
    with contenders.shared_file(contests.COLD_FILE_BYTES):
        for number in range(rounds):
            click.echo(f"round {number + 1} of {rounds}", err=True)
            for entries, rounds_so_far in measured.items():
                rounds_so_far.append(_run_round(entries, seconds, backwards=number % 2 == 1))
    rows = [_judge(contest, measured[_entries(contest)]) for contest in chosen]
    if output is not None:
        document = {"host": msgspec.to_builtins(host), "rounds": rounds, "contests": rows}
        files.write_atomically(output, json.dumps(document, indent=1).encode())
    click.echo(format_rows(rows))


if __name__ == "__main__":
    main()
