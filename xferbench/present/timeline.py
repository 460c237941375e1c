"""A soak's rate over time: a strip of digits for text, and a panel for plots."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from xferbench.present.text import format_number, printable
from xferbench.results.model import Moment, SweepPoint
from xferbench.results.yardsticks import limit_gb_s, limit_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRIP_DIGITS = 60
_NAME_CHARACTERS = 60


def _spans(timeline: Sequence[Moment]) -> list[tuple[float, float, float]]:
    """Each window's start, end and rate."""
    starts_s = [0.0, *(moment.seconds for moment in timeline)]
    return [(start_s, moment.seconds, moment.gb_s) for start_s, moment in zip(starts_s, timeline, strict=False)]


def strip(timeline: Sequence[Moment]) -> str:
    """Each digit is an equal stretch of time, and shows its slowest window, so that no dip is averaged away."""
    spans, count = _spans(timeline), min(_STRIP_DIGITS, len(timeline))
    best_gb_s, step_s = max(moment.gb_s for moment in timeline), timeline[-1].seconds / count
    digits = ""
    for step in range(count):
        rates = [gb_s for start_s, end_s, gb_s in spans if start_s < (step + 1) * step_s and end_s > step * step_s]
        digits += str(min(9, int(10 * min(rates, default=0) / (best_gb_s or 1))))
    return f"over time, in tenths of {format_number(best_gb_s)} GB/s: {digits}"


def steadiness(point: SweepPoint) -> float:
    rates = [moment.gb_s for moment in point.timeline]
    return min(rates) / (max(rates) or 1)


def draw_timelines(panel: "Axes", soaks: Sequence[tuple[str, SweepPoint]], colours: Sequence[str]) -> None:
    for (name, point), colour in zip(soaks, colours, strict=False):
        edges_s = [0, *(moment.seconds for moment in point.timeline)]
        panel.stairs([moment.gb_s for moment in point.timeline], edges_s, baseline=None, color=colour, linewidth=1.3)
        panel.patches[-1].set_label(f" {textwrap.fill(name, _NAME_CHARACTERS)}")  # a leading "_" would hide it
    for gb_s, path in {limit: limit_path(point) for _, point in soaks if (limit := limit_gb_s(point))}.items():
        panel.axhline(gb_s, color="black", linestyle="--", linewidth=1, label=f" limit: {printable(path)}")
    panel.set_title("Bandwidth over time (GB/s)", loc="left", fontsize=11)
    panel.set_xlim(left=0)
    panel.set_ylim(0, 1.05 * panel.dataLim.ymax or 1)
    panel.set_xlabel("seconds")
    panel.set_ylabel("GB/s")
    panel.grid()
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
