"""Summarises a point's windows in bounded memory, because a month-long soak has millions of them."""

import math
from operator import attrgetter

from xferbench.results.model import TimelineWindow

MAX_TIMELINE_WINDOWS = 1000
_MAX_SAMPLES = 4096


class RateSample:
    """Keeps an evenly spaced sample of the rates that are added, which is all of them while there are few."""

    def __init__(self) -> None:
        self.rates_gb_s: list[float] = []
        self._seen, self._stride = 0, 1

    def add(self, rate_gb_s: float) -> None:
        if self._seen % self._stride == 0:
            self.rates_gb_s.append(rate_gb_s)
        self._seen += 1
        if len(self.rates_gb_s) > _MAX_SAMPLES:
            self.rates_gb_s, self._stride = self.rates_gb_s[::2], 2 * self._stride


class WindowSummary:
    """Keeps exact statistics of all windows, and the slowest and fastest window of each stretch of time."""

    def __init__(self) -> None:
        self.count = 0
        self._mean_gb_s = self._squared_deviations = 0.0
        self._stretches: list[list[TimelineWindow]] = []
        self._windows_per_stretch = 2

    def add(self, window: TimelineWindow) -> None:
        if self.count % self._windows_per_stretch == 0:
            if 2 * len(self._stretches) == MAX_TIMELINE_WINDOWS:
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches = [_extremes(first + second) for first, second in pairs]
                self._windows_per_stretch *= 2
            self._stretches.append([])
        self._stretches[-1] = _extremes([*self._stretches[-1], window])
        self.count += 1
        # Welford's method updates the mean and variance without keeping the samples.
        deviation = window.gb_s - self._mean_gb_s
        self._mean_gb_s += deviation / self.count
        self._squared_deviations += deviation * (window.gb_s - self._mean_gb_s)

    @property
    def timeline(self) -> list[TimelineWindow]:
        return [window for stretch in self._stretches for window in stretch]

    @property
    def worst_gb_s(self) -> float:
        return min(window.gb_s for window in self.timeline)

    @property
    def spread_percent(self) -> float | None:
        """Returns the rates' standard deviation as a percentage of their mean, or None for a single window."""
        if self.count < 2:
            return None
        return round(100 * math.sqrt(self._squared_deviations / (self.count - 1)) / self._mean_gb_s, 2)


def _extremes(windows: list[TimelineWindow]) -> list[TimelineWindow]:
    ordered = sorted(windows, key=attrgetter("gb_s"))
    return windows if len(windows) <= 2 else sorted((ordered[0], ordered[-1]), key=attrgetter("seconds"))
