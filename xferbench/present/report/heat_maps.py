"""The heat maps of a run: as its kind declares them."""

import math
from collections.abc import Sequence

from xferbench.present.report.runs import RecordedRun
from xferbench.present.view import LOG_SCALE_RATIO, Grid

_MAX_MAPS = 16
_MAX_CELLS = 4096


def grids_of(run: RecordedRun) -> tuple[list[Grid], int]:
    """Those to show, and how many were left out."""
    view = run.view
    grids: Sequence[Grid] = []
    if view.grids is not None:
        grids = view.grids(run.measured)
    elif (axes := view.map_axes) and all(axis.varies(run.measured) for axis in axes):
        groups = view.groups(run.measured, axes)
        grids = [Grid.of(points, *axes, view.headline, name) for name, points in groups.items()]
    shown = [grid for grid in grids if len(grid.rows) * len(grid.columns) <= _MAX_CELLS][:_MAX_MAPS]
    return shown, len(grids) - len(shown)


class Scale:
    """One for all maps of a run that have one unit, so that a colour means the same in each."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        values = [value for grid in grids for value in grid.cells.values() if value and value > 0]
        self.high = max(values, default=1.0)
        self.is_log = self.high > LOG_SCALE_RATIO * min(values, default=1.0)
        self.low = min(values) if self.is_log else 0.0

    def place(self, value: float) -> float:
        """From 0 to 1."""
        if value <= self.low:
            return 0.0
        return math.log(value / self.low) / math.log(self.high / self.low) if self.is_log else value / self.high
