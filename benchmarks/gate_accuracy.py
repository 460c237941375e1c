"""Counts how often `xferbench compare` cries wolf, and how often it catches a real slowdown.

Each round is three runs of one sweep: a base, the same again, and one that copies extra bytes in every transfer.
Runs are kept in FOLDER, and those already there are not made again.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click

XFERBENCH = (sys.executable, "-P", "-m", "xferbench")
SWEEP = "--backend wasteful-shm --repeats 5"
EXTRA_PERCENT = 43  # meant to cost 30% of the bandwidth; the output gives the measured loss


def plugin_environment(folder: Path) -> dict[str, str]:
    """Makes gate_backend.py look installed."""
    package = folder / "gate_backend-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: gate-backend\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[xferbench.backends]\nwasteful-shm = gate_backend:WastefulShm\n")
    paths = [str(folder), str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def measure(output: Path, extra_percent: float, environment: dict[str, str], options: str = "") -> None:
    draft = output.with_name(f".{output.name}")  # an interrupted run must not count as made
    variables = environment | {"GATE_EXTRA_PERCENT": str(extra_percent)}
    run = subprocess.run(
        [*XFERBENCH, "run", *SWEEP.split(), *options.split(), "-o", draft],
        env=variables,
        capture_output=True,
        text=True,
    )
    if run.returncode:
        raise click.ClickException(f"the run for {output} failed: {run.stderr}")
    draft.rename(output)


def compare(base: Path, new: Path) -> tuple[bool, list[dict[str, Any]]]:
    """Whether the gate failed, and its points."""
    gate = subprocess.run([*XFERBENCH, "compare", base, new, "--format", "json"], capture_output=True, text=True)
    if gate.returncode not in (0, 1) or not gate.stdout:
        raise click.ClickException(f"comparing {base} and {new} failed: {gate.stderr}")
    return gate.returncode == 1, json.loads(gate.stdout)["points"]


def summarise(outcomes: list[tuple[bool, list[dict[str, Any]]]]) -> str:
    points = [point for _, each in outcomes for point in each]
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(p["verdict"] for p in points).most_common())
    changes = [point["change_percent"] for point in points]
    return (
        f"{sum(failed for failed, _ in outcomes)} of {len(outcomes)} comparisons raised a regression; "
        f"points: {verdicts}; change: median {statistics.median(changes):+.1f}%, "
        f"from {min(changes):+.1f}% to {max(changes):+.1f}%"
    )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=20, show_default=True)
@click.option("--extra", type=click.FloatRange(1, 100), default=EXTRA_PERCENT, help="Needless bytes, in % of a block.")
@click.option("--options", default="", metavar="TEXT", help="More options for every run. Default: the default sweep.")
@click.option("--seconds", type=click.FloatRange(0), help="Measure for about this long, and count nothing.")
def main(folder: Path, rounds: int, extra: float, options: str, seconds: float | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    started_s = time.monotonic()
    extras = {"base": 0.0, "same": 0.0, "slow": extra}
    runs = [{name: folder / f"{number:02}-{name}.json" for name in extras} for number in range(rounds)]
    wanted = [(path, extras[name]) for paths in runs for name, path in paths.items() if not path.exists()]
    with tempfile.TemporaryDirectory() as plugins:
        environment = plugin_environment(Path(plugins))
        while wanted and (seconds is None or time.monotonic() - started_s < seconds):
            measure(*wanted.pop(0), environment, options)
    if seconds is not None:
        click.echo(f"{len(wanted)} runs are left to make")
        return
    for title, name in (("same build", "same"), (f"{extra:g}% more copying", "slow")):
        click.echo(f"{title}: {summarise([compare(paths['base'], paths[name]) for paths in runs])}")
        # The machine drifts more between runs that lie further apart.
        far = [compare(runs[number - rounds // 2]["base"], paths[name]) for number, paths in enumerate(runs)]
        click.echo(f"{title}, against the base {rounds // 2} rounds away: {summarise(far)}")


if __name__ == "__main__":
    main()
