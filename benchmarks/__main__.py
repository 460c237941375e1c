"""Runs the contenders in turns, and prints the ratios with their spread."""

import json
import statistics
from collections import defaultdict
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

Round = dict[tuple[Contender, Shape], Figures]


def _run_round(chosen: list[Contest], backwards: bool) -> Round:
    """Every other round runs backwards, so that a drifting machine favours nobody."""
    work: dict[Contender, dict[Shape, None]] = defaultdict(dict)
    for contest in chosen:
        work[contest.contender][contest.shape] = None
        for peer in contest.peers:
            work[peer][contest.peer_shape or contest.shape] = None
    measured = {}
    for contender, shapes in reversed(work.items()) if backwards else work.items():
        figures = contender(list(shapes))
        measured |= {(contender, shape): each for shape, each in zip(shapes, figures, strict=True)}
    return measured


def _judge(contest: Contest, rounds: list[Round]) -> dict[str, Any]:
    ours = [each[contest.contender, contest.shape][contest.figure] for each in rounds]
    shape, figure = contest.peer_shape or contest.shape, contest.peer_figure or contest.figure
    by_peer = [[each[peer, shape][figure] for each in rounds] for peer in contest.peers]
    theirs = (max if contest.higher_is_better else min)(by_peer, key=statistics.median, default=[])
    scores = [mine / other for mine, other in zip(ours, theirs, strict=True)] if theirs else ours
    score, target = statistics.median(scores), contest.target
    return {
        "contest": contest.title,
        "shape": "" if contest.shape == NO_SHAPE else str(contest.shape),
        "unit": _UNITS.get(contest.figure, "s"),
        "ours": ours,
        "peer": theirs,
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
@click.option(
    "--only", metavar="GROUP,...", help="cpu, gpu, or groups from benchmarks/contests.py. Default: all that can run."
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Save every round's figures as JSON.")
def main(rounds: int, only: str | None, output: Path | None) -> None:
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
    measured = []
    for number in range(rounds):
        click.echo(f"round {number + 1} of {rounds}", err=True)
        measured.append(_run_round(chosen, backwards=number % 2 == 1))
    rows = [_judge(contest, measured) for contest in chosen]
    if output is not None:
        document = {"host": msgspec.to_builtins(host), "rounds": rounds, "contests": rows}
        files.write_atomically(output, json.dumps(document, indent=1).encode())
    click.echo(format_rows(rows))


if __name__ == "__main__":
    main()
