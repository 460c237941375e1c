"""Progress with the time left: a one-line bar for a terminal, or words for a log."""

import time
from typing import TextIO

from rich.console import Console
from rich.progress_bar import ProgressBar

_BAR_WIDTH = 40


class Progress:
    """Formats progress as text. rich's live display is avoided, as a killed run would leave the cursor hidden."""

    def __init__(self, total_steps: int, terminal: TextIO) -> None:
        self.done_steps = 0
        self._total_steps = total_steps
        self._started_s = time.monotonic()
        self._console = Console(file=terminal)

    def words(self) -> str:
        spent_s, left = time.monotonic() - self._started_s, ""
        if 0 < self.done_steps < self._total_steps:
            left = f", about {_duration(spent_s * (self._total_steps / self.done_steps - 1))} left"
        return f"{self.done_steps}/{self._total_steps}  {_duration(spent_s)}{left}"

    def line(self) -> str:
        count = f" {self.words()}"
        # A line that wraps cannot be erased.
        room = self._console.width - 1
        with self._console.capture() as bar:
            if room > len(count):
                width = min(_BAR_WIDTH, room - len(count))
                self._console.print(ProgressBar(self._total_steps, self.done_steps, width), end="")
        return bar.get().rstrip("\n") + count[:room]


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
