"""What a point's rate may be held against: the hardware's limit, or a reference copy made by other code."""

from xferbench.results.model import SweepPoint

_LINE_RATE = "line rate"  # a ceiling that was read from the port, not measured
_ROUNDING = 1.005  # shown as 100%
_FILLING_S = 15e-6  # a transfer that takes less on the wire shows mostly the cost of starting it


def limit_gb_s(point: SweepPoint) -> float | None:
    return point.limit_gb_s or (point.ceiling_gb_s if _has_old_line_rate(point) else None)


def limit_path(point: SweepPoint) -> str:
    return point.limit_path or (_LINE_RATE if _has_old_line_rate(point) else "an unnamed link")


def _has_old_line_rate(point: SweepPoint) -> bool:
    """Before points had limits, the port's rate was kept as the ceiling."""
    return point.ceiling_is_own is None and point.ceiling_path == _LINE_RATE


def exceeds(rate: float | None, yardstick: float) -> bool:
    return (rate or 0) > _ROUNDING * yardstick


def fills_limit(point: SweepPoint) -> bool:
    """Whether the transfers are large enough that the limit says what to expect of them."""
    limit = limit_gb_s(point)
    return bool(limit and point.block_bytes * point.batch >= _FILLING_S * limit * 1e9)


def reference_gb_s(point: SweepPoint) -> float | None:
    """The measured ceiling, where it says something about the point."""
    if ceiling_is_own(point) or point.ceiling_path == _LINE_RATE or point.crosses_network:
        return None
    return unbeaten(point.ceiling_gb_s, point.bandwidth_gb_s)


def unbeaten(reference: float | None, rate: float | None) -> float | None:
    """A reference that loses to what it should judge was disturbed, or is no better way."""
    return reference if reference and not exceeds(rate, reference) else None


def ceiling_is_own(point: SweepPoint) -> bool:
    if point.ceiling_is_own is not None:
        return point.ceiling_is_own
    # Files from before that field. These two backends shared their engines with the ceiling.
    if point.backend not in ("shm", "cuda-ipc") or not point.ceiling_path:
        return False
    had_the_same_choice = point.engine is None and point.batch == 1
    return had_the_same_choice or point.ceiling_path.partition(": ")[2] == (point.path or "").partition(",")[0]


def interfaces(point: SweepPoint) -> list[str]:
    """Those that carried the data, the initiator's first."""
    return list(dict.fromkeys(side.interface for side in point.placement.values() if side.interface))
