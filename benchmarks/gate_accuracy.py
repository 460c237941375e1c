"""Counts how often `xferbench compare` cries wolf, and how often it catches a real slowdown.

`record FOLDER` measures, and keeps the runs that are already there. It needs cmake, and root for the shaped link.
`judge FOLDER` compares those runs and prints the counts.
"""

import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import click

from xferbench.present.compare import gate
from xferbench.present.compare.pools import RunSet
from xferbench.results.collect import collect

ROOT = Path(__file__).resolve().parents[1]
XFERBENCH = (sys.executable, "-P", "-m", "xferbench")
EXTRA_PERCENT = 43  # meant to cost 30% of the bandwidth; the output gives the measured loss
LINK_MBIT_S = 1000
_TARGET = "192.0.2.2:5555"

_EVERY_RUN = "--repeats 3 --no-ceiling --total-buffer-size 32M"
_LARGE = "run --backend wasteful-shm --engine memcpy --block-size 512K,2M --measure-time 15ms"
_SMALL = "run --backend shm --op-type write --block-size 64,1K,4K --measure-time 10ms"
_TCP = "run --backend tcp --op-type write --block-size 64K,1M --measure-time 15ms"
_LINK = f"initiator --target {_TARGET} --backend tcp --op-type write --block-size 256K --measure-time 50ms"

# Of each side, taken in turns. A shaped link does not drift, and a loss of 30% is the nearest to the noise.
_RUNS = {"shm": 5, "tcp": 3, "release": 3, "debug": 3, "link": 1}
SCENARIOS = {
    "shm, unchanged": ("shm", "shm-again"),
    "tcp, unchanged": ("tcp", "tcp-again"),
    f"shm, {EXTRA_PERCENT}% more copying": ("shm", "shm-wasteful"),
    "shm, small blocks, debug against release": ("release", "debug"),
    "tcp, link at half its rate": ("link", "link-half"),
}
"""The folders of BASE and NEW within a round."""

Measure = Callable[[Path], None]


def plugin_environment(folder: Path) -> dict[str, str]:
    """Makes gate_backend.py look installed."""
    package = folder / "gate_backend-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: gate-backend\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[xferbench.backends]\nwasteful-shm = gate_backend:WastefulShm\n")
    paths = [str(folder), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def call(*command: str | Path, variables: dict[str, str] | None = None) -> None:
    done = subprocess.run(command, env=os.environ | (variables or {}), capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{' '.join(map(str, command))} failed: {done.stderr}")


def measure(sweep: str, variables: dict[str, str], output: Path, prefix: tuple[str, ...] = ()) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f".{output.name}")  # an interrupted run must not count as made
    call(*prefix, *XFERBENCH, *sweep.split(), *_EVERY_RUN.split(), "-o", draft, variables=variables)
    draft.rename(output)


def debug_environment(folder: Path) -> dict[str, str]:
    call("cmake", "-S", ROOT / "xferbench/core", "-B", folder, "-DCMAKE_BUILD_TYPE=Debug")
    call("cmake", "--build", folder)
    return {"XFERBENCH_CORE_LIBRARY": str(folder / "libxferbench.so")}


@contextmanager
def shaped_link() -> Iterator[Callable[[int, Path], None]]:
    """Two network namespaces with a target in the second. Yields a function that measures at a rate in Mbit/s."""
    near, far = names = [f"gate-{os.getpid()}-{number}" for number in (1, 2)]
    token = {"XFERBENCH_TOKEN": secrets.token_hex()}

    def measure_at(rate_mbit_s: int, output: Path) -> None:
        call(*f"tc -n {near} qdisc replace dev eth0 root tbf rate {rate_mbit_s}mbit burst 256k latency 50ms".split())
        measure(_LINK, token, output, ("ip", "netns", "exec", near))

    with ExitStack() as cleanup:
        for name in names:
            call("ip", "netns", "add", name)
            cleanup.callback(call, "ip", "netns", "delete", name)
        call(*f"ip -n {near} link add eth0 type veth peer name eth0 netns {far}".split())
        for number, name in enumerate(names, 1):
            call(*f"ip -n {name} address add 192.0.2.{number}/24 dev eth0".split())
            for link in ("lo", "eth0"):
                call("ip", "-n", name, "link", "set", link, "up")
        serve = ["ip", "netns", "exec", far, *XFERBENCH, "target", "--listen", _TARGET]
        target = subprocess.Popen(serve, env=os.environ | token, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        cleanup.enter_context(target)
        cleanup.callback(target.terminate)
        yield measure_at


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=20, show_default=True)
def record(folder: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, shaped_link() as measure_at:
        plugin = plugin_environment(Path(scratch))
        sides: dict[str, Measure] = {
            "shm-again": partial(measure, _LARGE, plugin),
            "shm": partial(measure, _LARGE, plugin),
            "shm-wasteful": partial(measure, _LARGE, plugin | {"GATE_EXTRA_PERCENT": str(EXTRA_PERCENT)}),
            "release": partial(measure, _SMALL, {}),
            "debug": partial(measure, _SMALL, debug_environment(Path(scratch, "debug"))),
            "tcp": partial(measure, _TCP, {}),
            "tcp-again": partial(measure, _TCP, {}),
            "link": partial(measure_at, LINK_MBIT_S),
            "link-half": partial(measure_at, LINK_MBIT_S // 2),
        }
        for number in range(rounds):
            for run in range(max(_RUNS.values())):
                for side, measure_side in sides.items():
                    path = folder / f"{number:02}" / side / f"{run}.json"
                    if not path.exists() and run < _RUNS[side.partition("-")[0]]:
                        measure_side(path)


def summarise(pairs: list[tuple[Path, Path]]) -> str:
    comparisons = [gate.compare(RunSet(collect([base])), RunSet(collect([new]))) for base, new in pairs]
    changes = [change for comparison in comparisons for change in comparison.changes]
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(c.verdict for c in changes).most_common())
    percents = [change.change_percent or 0 for change in changes]
    return (
        f"{sum(bool(comparison.failures) for comparison in comparisons)} of {len(pairs)} comparisons failed; "
        f"points: {verdicts}; change: median {statistics.median(percents):+.1f}%, "
        f"from {min(percents):+.1f}% to {max(percents):+.1f}%"
    )


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def judge(folder: Path) -> None:
    for title, (base, new) in SCENARIOS.items():
        rounds = [each for each in sorted(folder.iterdir()) if all(any(each.glob(f"{s}/[!.]*")) for s in (base, new))]
        if not rounds:
            raise click.ClickException(f"{folder} holds no round of '{title}'; record first")
        away = len(rounds) // 2  # the machine drifts more between runs that lie further apart
        ways = {
            "in turns": [(each / base, each / new) for each in rounds],
            f"base {away} rounds away": [(rounds[n - away] / base, each / new) for n, each in enumerate(rounds)],
            "first runs alone": [(each / base / "0.json", each / new / "0.json") for each in rounds],
        }
        click.echo("\n".join([title, *(f"  {way}: {summarise(pairs)}" for way, pairs in ways.items())]))


if __name__ == "__main__":
    main()
