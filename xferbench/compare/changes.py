"""A verdict for each pair of cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from xferbench.compare import statistics
from xferbench.compare.matching import Pair
from xferbench.compare.side import Case

VERDICTS = ("failed", "slower", "missing", "unclear", "faster", "same", "new")
"""Worst first."""


@dataclass
class Change:
    base: Case | None
    new: Case | None
    verdict: str = "unclear"
    margin_percent: float | None = None  # None if there were too few repeats for a test
    note: str = ""

    @property
    def case(self) -> Case:
        case = self.new or self.base
        assert case is not None
        return case

    @property
    def change_percent(self) -> float | None:
        """Of speed, so that negative is worse for a time too."""
        if self.base is None or self.new is None or self.verdict in ("failed", "missing", "new"):
            return None
        return 100 * (statistics.mean_speed(self.new.speeds) / statistics.mean_speed(self.base.speeds) - 1)

    @property
    def ceiling_change_percent(self) -> float | None:
        before, after = (
            list(filter(None, map(case.view.headline.ceiling, case.measured))) if case else []
            for case in (self.base, self.new)
        )
        return 100 * (fmean(after) / fmean(before) - 1) if before and after else None


def figure_of(case: Case | None) -> float | None:
    if case is None or not (speeds := case.speeds):
        return None
    speed = statistics.mean_speed(speeds)
    return speed if case.view.headline.higher_is_better else 1 / speed


def repeats_of(case: Case | None) -> int:
    return sum(map(len, case.speeds)) if case else 0


def find_changes(pairs: Sequence[Pair], threshold_percent: float) -> list[Change]:
    changes, tested = [], []
    for base, new in pairs:
        if new is not None and new.failure:
            changes.append(Change(base, new, "failed", note=new.failure))
        elif base is not None and base.measured and new is not None and new.measured:
            changes.append(Change(base, new))
            if min(repeats_of(base), repeats_of(new)) >= statistics.FEWEST_REPEATS:
                tested.append((changes[-1], base, new))
        elif base is not None and base.measured:
            changes.append(Change(base, new, "missing", note=new.why_unmeasured if new else ""))
        elif new is not None and new.measured:
            changes.append(Change(base, new, "new", note=f"base {base.why_unmeasured}" if base else ""))
    judgements = statistics.judge(
        [(base.speeds, new.speeds) for _, base, new in tested],
        threshold_percent / 100,
        [(base.shares, new.shares) if base.shares and new.shares else None for _, base, new in tested],
    )
    for (change, base, new), judgement in zip(tested, judgements, strict=True):
        change.verdict, change.margin_percent = judgement.verdict, 100 * judgement.margin
        if abs(change.change_percent or 0) > threshold_percent:
            change.note = "; ".join(_clues(change, base, new, threshold_percent))
    return changes


def _clues(change: Change, base: Case, new: Case, threshold_percent: float) -> list[str]:
    """What else moved, to tell a change in the code from one in the machine."""
    clues = []
    if change.verdict != "unclear":
        paths = [" or ".join(sorted({point.path for point in case.measured if point.path})) for case in (base, new)]
        if all(paths) and paths[0] != paths[1]:
            clues.append(f"path was {paths[0]}; is {paths[1]}")
        if base.shares and new.shares:
            before, after = (statistics.mean_speed(case.shares) for case in (base, new))
            clues.append(f"share of the ceiling was {before:.0%}; is {after:.0%}")
    if abs(percent := change.ceiling_change_percent or 0) > 2 * threshold_percent:
        clues.append(f"ceiling {percent:+.0f}%")
    return clues
