"""`xferbench compare`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from xferbench import files, settings
from xferbench.cli.options import PATH, format_option
from xferbench.cli.output import print_text
from xferbench.errors import RunError, UsageError
from xferbench.present.compare import gate
from xferbench.present.compare.floors import read_floors
from xferbench.present.compare.formats import FORMATS, SUFFIXES
from xferbench.present.compare.pools import RunSet
from xferbench.present.text import printable
from xferbench.results.collect import collect


def _percent(value: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(value.strip().removesuffix("%"))) < 100:
            return percent
    raise UsageError(f"expected a percentage from 0 to below 100, not {value!r}")


def _list_of(parse: settings.Parser[str]) -> Callable[[str], tuple[str, ...]]:
    """click makes a ValueError, which a UsageError is, into its message about the option."""
    return lambda value: settings.many(parse)(value)


@click.command()
@click.argument("paths", metavar="[BASE] NEW", nargs=-1, required=True, type=PATH)
@click.option("--threshold", type=_percent, default="5", show_default=True, metavar="PERCENT",
              help="The least change of speed that counts.")  # fmt: skip
@click.option("--floors", "floors_path", type=PATH, metavar="FILE.toml",
              help="Least rates and longest latencies for NEW. With these, BASE may be left out.")  # fmt: skip
@click.option("--ignore", type=_list_of(settings.word), multiple=True, metavar="FIELD,...",
              help="Match points even if they differ in these, such as backend.")  # fmt: skip
@click.option("--fail-on", type=_list_of(settings.choice("verdict", "missing", "unclear")), multiple=True,
              metavar="VERDICT,...", help="Also fail on points that are missing or unclear.")  # fmt: skip
@format_option(FORMATS)
@click.option("-o", "--output", "outputs", type=PATH, multiple=True, metavar="FILE",
              help="Also write the comparison as .md, .json, .txt or .xml (JUnit). May be repeated.")  # fmt: skip
def compare(
    paths: tuple[Path, ...],
    threshold: float,
    floors_path: Path | None,
    ignore: tuple[tuple[str, ...], ...],
    fail_on: tuple[tuple[str, ...], ...],
    data_format: str,
    outputs: tuple[Path, ...],
) -> None:
    """Call each point faster, slower, same or unclear.

    BASE and NEW are result files, saved nixlbench output, or folders of them. Measure both with --repeats 5.
    Exits 1 if a point or a route is slower, a point failed, a floor is not met, or nothing matches.
    """
    if len(paths) > 2:
        raise UsageError(f"compare takes BASE and NEW, not {len(paths)} paths; put a side's several runs in a folder")
    if len(paths) == 1 and floors_path is None:
        raise UsageError("give BASE and NEW, or NEW and --floors FILE.toml")
    floors = read_floors(floors_path) if floors_path else []
    runs = [collect([path], tables=True) for path in paths]
    inputs = [*(path for side in runs for path, _ in side), *filter(None, [floors_path])]
    for output in outputs:
        if output.suffix.lower() not in SUFFIXES:
            raise UsageError(f"cannot tell the format from {output}; end it in one of {', '.join(SUFFIXES)}")
        files.check_writable(output, inputs, "the comparison would overwrite its input")
    new = RunSet(runs[-1])
    base = RunSet(runs[0], without=runs[1]) if len(runs) == 2 else None
    comparison = gate.compare(base, new, floors, threshold, _joined(ignore), _joined(fail_on))
    for output in outputs:
        files.write_atomically(output, FORMATS[SUFFIXES[output.suffix.lower()]](comparison).encode())
    for warning in comparison.warnings:
        click.echo(printable(f"warning: {warning}"), err=True)
    print_text(FORMATS[data_format](comparison))
    if comparison.failures:
        raise RunError(printable("; ".join(comparison.failures)))


def _joined(lists: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(word for words in lists for word in words))
