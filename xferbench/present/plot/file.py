"""Plots as files. Importing this does not load matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xferbench import files, packages
from xferbench.errors import UsageError
from xferbench.present.plot.series import has_timeline
from xferbench.present.view import view_of
from xferbench.results.model import Result

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: Path, results: Sequence[Path]) -> None:
    """Refuse a plot that cannot be written, or that would replace one of the result files."""
    if path.suffix.lower() not in PLOT_SUFFIXES and path not in results:  # overwriting is the worse mistake
        raise UsageError(f"cannot tell the plot's format from {path}; end it in one of {', '.join(PLOT_SUFFIXES)}")
    files.check_writable(path, results, "the plot would overwrite the result file")
    packages.require("matplotlib", "a plot")


def can_plot(result: Result[Any]) -> bool:
    return any(view_of(result.kind).has_figures(point) or has_timeline(point) for point in result.points)


def save_plot(results: Sequence[Result[Any]], path: Path, names: Sequence[str] = ()) -> None:
    from xferbench.present.plot.draw import render_plot

    files.write_atomically(path, render_plot(results, path.suffix.lower().removeprefix("."), names))
