from itertools import chain
from pathlib import Path
from typing import Any

import click

from xferbench.api import compare as api
from xferbench.cli.help import epilog
from xferbench.cli.options import PATH, format_option
from xferbench.cli.output import print_text
from xferbench.errors import Inconclusive, RunError, UsageError
from xferbench.present.compare.formats import FORMATS
from xferbench.present.console import Console

_EXAMPLES = {
    "Find what has become slower": "base.json new.json",
    "Gate a CI job on folders of runs, and write JUnit": "base/ new/ --threshold 10 -o gate.xml",
    "Hold one run to least rates": "new.json --floors floors.toml",
}


@click.command(epilog=epilog("compare", _EXAMPLES))
@click.argument("paths", metavar="[BASE] NEW", nargs=-1, required=True, type=PATH)
@click.option("--threshold", "threshold_percent", type=api.percentage, default="5", show_default=True,
              metavar="PERCENT", help="The least change of speed that counts.")  # fmt: skip
@click.option("--floors", type=PATH, metavar="FILE.toml",
              help="Least rates and longest latencies for NEW. With these, BASE may be left out.")  # fmt: skip
@click.option("--ignore", type=api.field_names, multiple=True, metavar="FIELD,...",
              help="Match points even if they differ in these, such as backend.")  # fmt: skip
@click.option("--fail-on", type=api.failing_verdicts, multiple=True,
              metavar="VERDICT,...", help="Also fail on points that are unclear.")  # fmt: skip
@click.option("--allow-missing", is_flag=True, help="Let NEW measure only a part of BASE's points.")
@format_option(FORMATS)
@click.option("-o", "--output", type=PATH, multiple=True, metavar="FILE",
              help="Also write the comparison as .md, .json, .txt or .xml (JUnit). May be repeated.")  # fmt: skip
def compare(paths: tuple[Path, ...], data_format: str, **options: Any) -> None:
    """Call each point faster, slower, same or unclear.

    BASE and NEW are result files, saved nixlbench output, or folders of them.
    Exits 1 if a point or a series is slower, a point failed or is missing, or a floor is not met. Exits 3 if there
    is nothing to judge by.
    """
    if len(paths) > 2:
        raise UsageError(f"compare takes BASE and NEW, not {len(paths)} paths; put a side's several runs in a folder")
    if len(paths) == 1 and options["floors"] is None:
        raise UsageError("give BASE and NEW, or NEW and --floors FILE.toml")
    for name in ("ignore", "fail_on"):  # each may be repeated, and holds a list each time
        options[name] = list(chain(*options[name]))
    comparison = api.compare(paths[0] if len(paths) == 2 else None, paths[-1], **options)
    for warning in comparison.warnings:
        Console().warn(warning)
    print_text(FORMATS[data_format](comparison))
    if comparison.failures:
        raise RunError("; ".join(comparison.failures))
    if reason := comparison.why_inconclusive:
        raise Inconclusive(f"inconclusive: {reason}")
