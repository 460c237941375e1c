"""Reads floors, which are least rates and longest latencies, from a TOML file, and checks points against them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from xferbench import files, settings
from xferbench.errors import UsageError, prefixed, suggestion
from xferbench.judge.compare import selectors
from xferbench.judge.compare.matching import field_name
from xferbench.judge.compare.pools import PooledCase
from xferbench.judge.view import View
from xferbench.results.model import SweepPoint

_MAX_FLOORS = 1000

_Readings = dict[str, float | None]
"""It holds a point's values of one quantity by title, such as dispatch and combine. A floor checks the worst."""


def _rates(unit: str) -> Callable[[View[Any], Any], _Readings]:
    return lambda view, point: {figure.title: figure.value(point) for figure in view.figures if figure.unit == unit}


def _percent(part: float | None, whole: float | None) -> float | None:
    return part * (100 / whole) if part is not None and whole else None


def _of_reference(view: View[Any], point: Any) -> _Readings:
    # If the point beat its reference copy, only the copy's repeats are stored, so their mean stands in.
    return {
        figure.title: _percent(
            figure.value(point), figure.ceiling(point) or fmean(figure.repeat_ceilings(point) or [0])
        )
        for figure in view.figures
        if figure.unit in ("GB/s", "TFLOPS")
    }


def _of_limit(view: View[Any], point: Any) -> _Readings:
    if isinstance(point, SweepPoint):
        return {"": _percent(point.bandwidth_gb_s, point.limit_gb_s)}
    return {"": _percent(view.headline.value(point), view.headline.limit(point))}


def _latencies(percentile: str) -> Callable[[View[Any], Any], _Readings]:
    return lambda view, point: {title: getattr(us, percentile, None) for title, us in view.latencies(point).items()}


@dataclass(frozen=True)
class Quantity:
    unit: str
    read: Callable[[View[Any], Any], _Readings]
    unavailable_reason: str  # This note is shown for a point that lacks the quantity.
    suffixes: tuple[str, ...]  # These units may follow the number in a floors file.
    is_most: bool = False


_QUANTITIES = {
    "min_gb_s": Quantity("GB/s", _rates("GB/s"), "it has no GB/s", ("GB/s",)),
    "min_tflops": Quantity("TFLOPS", _rates("TFLOPS"), "it has no TFLOPS", ("TFLOPS",)),
    "min_share_percent": Quantity("% of ceiling", _of_reference, "it has no ceiling", ("%",)),
    "min_limit_percent": Quantity("% of limit", _of_limit, "its limit is unknown; see --link-gbit-s", ("%",)),
    "max_p50_us": Quantity("us, p50", _latencies("p50"), "it has too few samples for a p50", ("us", "µs"), True),
    "max_p99_us": Quantity("us, p99", _latencies("p99"), "it has too few samples for a p99", ("us", "µs"), True),
}


@dataclass(frozen=True)
class Floor:
    name: str
    origin: str  # It names the file and the floor, for error messages.
    selectors: list[selectors.Selector]
    bounds: dict[Quantity, float]
    optional: bool


@dataclass(frozen=True)
class FloorCheck:
    floor: Floor
    quantity: Quantity
    case: PooledCase | None  # It is None if the floor selects no point.
    value: float | None
    note: str = ""

    @property
    def bound(self) -> float:
        return self.floor.bounds[self.quantity]

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "skipped" if self.floor.optional else "unmeasured"
        if self.quantity.is_most:
            return "met" if self.value <= self.bound else "above"
        return "met" if self.value >= self.bound else "below"

    @property
    def fails(self) -> bool:
        return self.verdict not in ("met", "skipped")


def check_floor(floor: Floor, cases: Sequence[PooledCase]) -> Iterator[FloorCheck]:
    with prefixed(f"{floor.origin}: "):
        selected = selectors.select(floor.selectors, cases, floor.optional)
    for quantity in floor.bounds:
        made = [_check(floor, quantity, case) for case in selected if quantity.read(case.view, case.points[0])]
        yield from made or [FloorCheck(floor, quantity, None, None, f"it selects no point that has {quantity.unit}")]


def _check(floor: Floor, quantity: Quantity, case: PooledCase) -> FloorCheck:
    if not case.measured:
        return FloorCheck(floor, quantity, case, None, case.why_unmeasured)
    if not case.from_table and any(isinstance(point, SweepPoint) and not point.verified for point in case.measured):
        return FloorCheck(floor, quantity, case, None, "it moved no verified data")
    runs = [quantity.read(case.view, point) for point in case.measured]
    values = {title: [value for run in runs if (value := run[title]) is not None] for title in runs[0]}
    if not all(values.values()):
        return FloorCheck(floor, quantity, case, None, quantity.unavailable_reason)
    value, title = (max if quantity.is_most else min)((fmean(found), title) for title, found in values.items())
    return FloorCheck(floor, quantity, case, value, title if len(values) > 1 else "")


def read_floors(path: Path) -> list[Floor]:
    document = files.read_toml(path, "floors file")
    if stray := [key for key in document if settings.word(key) not in ("floor", "floors")]:
        raise UsageError(f"floors file {path}: {stray[0]!r} stands outside a floor; start each with a line [[floor]]")
    entries = [entry for value in document.values() for entry in (value if isinstance(value, list) else [value])]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"floors file {path} holds no floor; start each with a line [[floor]]")
    if len(entries) > _MAX_FLOORS:
        raise UsageError(f"floors file {path} is over the limit of {_MAX_FLOORS} floors")
    floors = []
    for number, entry in enumerate(entries, 1):
        origin = f"floors file {path}, floor {number}"
        with prefixed(f"{origin}: "):
            floors.append(_floor(entry, f"floor {number}", origin))
    return floors


def _floor(entry: dict[str, Any], name: str, origin: str) -> Floor:
    chosen, bounds, optional = [], {}, False
    known, seen = ["name", "optional", *_QUANTITIES, *selectors.fields()], set()
    for key, value in entry.items():
        if (field := field_name(key)) not in known:
            raise UsageError(f"unknown key {key!r}{suggestion(field, known)}")
        if field in seen:
            raise UsageError(f"{field} is set twice")
        seen.add(field)
        with prefixed(f"{key}: "):
            if field == "name":
                name = settings.text(value)
            elif field == "optional":
                optional = settings.flag(value)
            elif field in _QUANTITIES:
                bounds[_QUANTITIES[field]] = _bound(value, _QUANTITIES[field])
            else:
                chosen.append(selectors.parse(field, value))
    if not bounds:
        raise UsageError(f"it needs one of {', '.join(_QUANTITIES)}")
    return Floor(name, origin, chosen, bounds, optional)


def _bound(value: Any, quantity: Quantity) -> float:
    text = digits = str(value).strip()
    for suffix in quantity.suffixes:
        digits = text[: -len(suffix)] if text.endswith(suffix) else digits
    try:
        number = float(digits)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"expected a number above 0, not {value!r}")
    if "%" in quantity.suffixes and number < 1 and not text.endswith("%"):
        raise UsageError(f'it is in percent; write {100 * number:g}, or "{number:g}%" if so little is meant')
    return number
