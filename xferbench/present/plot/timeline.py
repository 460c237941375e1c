"""Draws the rate of long runs (soak tests) over time."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import FigureBase

from xferbench.present.text import printable
from xferbench.results.model import SweepPoint
from xferbench.results.yardsticks import limit_path

_INCHES = 3.2
_NAME_CHARACTERS = 60


def _steadiness(point: SweepPoint) -> float:
    """Returns the slowest window's rate over the fastest window's."""
    rates = [window.gb_s for window in point.timeline]
    return min(rates) / (max(rates) or 1)


def draw_timelines(area: FigureBase, soaks: Sequence[tuple[str, SweepPoint]], colours: Sequence[str]) -> float:
    """Draws the timelines, or the least steady ones if the colours are too few. Returns the height in inches."""
    if len(soaks) > len(colours):
        soaks = sorted(soaks, key=lambda soak: _steadiness(soak[1]))[: len(colours)]
    panel = area.add_subplot()
    for (name, point), colour in zip(soaks, colours, strict=False):
        edges_s = [0, *(window.seconds for window in point.timeline)]
        panel.stairs([window.gb_s for window in point.timeline], edges_s, baseline=None, color=colour, linewidth=1.3)
        panel.patches[-1].set_label(f" {textwrap.fill(name, _NAME_CHARACTERS)}")  # a leading "_" would hide it
    for gb_s, path in {limit: limit_path(point) for _, point in soaks if (limit := point.limit_gb_s)}.items():
        panel.axhline(gb_s, color="black", linestyle="--", linewidth=1, label=f" limit: {printable(path)}")
    panel.set_title("Bandwidth over time (GB/s)", loc="left", fontsize=11)
    panel.set_xlim(left=0)
    panel.set_ylim(0, 1.05 * panel.dataLim.ymax or 1)
    panel.set_xlabel("seconds")
    panel.set_ylabel("GB/s")
    panel.grid()
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return _INCHES
