import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xferbench.errors import UsageError
from xferbench.present.plot.file import can_plot, check_plot_path, save_plot
from xferbench.present.text import printable
from xferbench.results.collect import Sources, collect
from xferbench.results.model import Result


def plot(results: Sources, output: str | os.PathLike[str], *, warn: Callable[[str], None] = warnings.warn) -> None:
    """Draw results, result files, saved nixlbench output or folders as .png, .svg or .pdf. Several are overlaid."""
    output = Path(output)
    found = collect(results)
    check_plot_path(output, [path for path, _ in found])
    drawn = [(path, result) for path, result in found if can_plot(result)]
    problems = [_why_empty(path, result) for path, result in found if not can_plot(result)]
    if not drawn:
        raise UsageError(printable(f"nothing to plot: {'; '.join(problems)}"))
    problems += [f"{path}: {text}" for path, result in drawn if result.from_table for text in result.warnings]
    for problem in problems:
        warn(problem)
    stems_differ = len({path.stem for path, _ in drawn}) == len({path for path, _ in drawn})
    save_plot([result for _, result in drawn], output, [path.stem if stems_differ else str(path) for path, _ in drawn])


def _why_empty(path: Path, result: Result[Any]) -> str:
    reason = result.error or next((point.reason for point in result.points if point.reason), None)
    return f"{path} has no measured point" + (f" ({reason})" if reason else "")
