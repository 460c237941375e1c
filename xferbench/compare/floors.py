"""Least figures that points must reach, from a TOML file."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from msgspec import structs

from xferbench import files, settings
from xferbench.compare.matching import field_name
from xferbench.compare.side import Case
from xferbench.errors import UsageError, suggestion
from xferbench.results.kinds import POINT_TYPES
from xferbench.units import parse_size
from xferbench.views.kinds import view_of
from xferbench.views.view import Figure

_SHARE = "% of ceiling"
_UNITS = {"min_gb_s": "GB/s", "min_tflops": "TFLOPS", "min_share_percent": _SHARE}
_MAX_FLOORS = 1000

Selector = Callable[[Any], bool]


@dataclass(frozen=True)
class Floor:
    name: str
    selectors: dict[str, Selector]  # by field
    minimums: dict[str, float]  # by unit
    optional: bool

    def selects(self, identity: dict[str, Any]) -> bool:
        return all(field in identity and accepts(identity[field]) for field, accepts in self.selectors.items())


@dataclass(frozen=True)
class Check:
    floor: Floor
    unit: str
    case: Case | None  # None if the floor selects nothing
    value: float | None
    note: str = ""

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "skipped" if self.floor.optional else "unmeasured"
        return "met" if self.value >= self.floor.minimums[self.unit] else "below"


def check_floors(floors: Sequence[Floor], cases: Sequence[Case]) -> list[Check]:
    identities = [case.identity | {"kind": case.kind} for case in cases]
    checks: list[Check] = []
    for floor in floors:
        selected = [case for case, identity in zip(cases, identities, strict=True) if floor.selects(identity)]
        for unit in floor.minimums:
            made = [_check(floor, unit, case, figures) for case in selected if (figures := _figures(case, unit))]
            checks += made or [Check(floor, unit, None, None, f"it selects no point that has {unit}")]
    return checks


def _figures(case: Case, unit: str) -> list[Figure[Any]]:
    units = _UNITS.values() if unit == _SHARE else [unit]
    return [figure for figure in case.view.figures if figure.unit in units]


def _check(floor: Floor, unit: str, case: Case, figures: list[Figure[Any]]) -> Check:
    """A point with several figures in one unit, like dispatch and combine, is as good as its lowest."""
    if not case.measured:
        return Check(floor, unit, case, None, case.why_unmeasured)
    values = {figure.title: list(_values(figure, case, unit)) for figure in figures}
    if not all(values.values()):
        return Check(floor, unit, case, None, "it has no ceiling" if unit == _SHARE else f"it has no {unit}")
    value, title = min((fmean(each), title) for title, each in values.items())
    return Check(floor, unit, case, value, title if len(figures) > 1 else "")


def _values(figure: Figure[Any], case: Case, unit: str) -> Iterator[float]:
    for point in case.measured:
        value, whole = figure.value(point), figure.ceiling(point) if unit == _SHARE else 100
        if value is not None and whole:
            yield value * (100 / whole)


def read_floors(path: Path) -> list[Floor]:
    document = files.read_toml(path, "floors file")
    if stray := [key for key in document if settings.word(key) not in ("floor", "floors")]:
        raise UsageError(f"floors file {path}: {stray[0]!r} stands outside a floor; start each with a line [[floor]]")
    entries = [entry for value in document.values() for entry in (value if isinstance(value, list) else [value])]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"floors file {path} holds no floor; start each with a line [[floor]]")
    if len(entries) > _MAX_FLOORS:
        raise UsageError(f"floors file {path} is over the limit of {_MAX_FLOORS} floors")
    floors, numeric_by_field = [], _selectable_fields()
    for number, entry in enumerate(entries, 1):
        try:
            floors.append(_floor(entry, f"floor {number}", numeric_by_field))
        except UsageError as error:
            raise UsageError(f"floors file {path}, floor {number}: {error}") from None
    return floors


def _selectable_fields() -> dict[str, bool]:
    """Whether each is a number."""
    return {"kind": False} | {
        field.name: int in (field.type, *get_args(field.type))
        for kind, point_type in POINT_TYPES.items()
        for field in structs.fields(point_type)
        if field.name in view_of(kind).identity
    }


def _floor(entry: dict[str, Any], name: str, numeric_by_field: dict[str, bool]) -> Floor:
    selectors: dict[str, Selector] = {}
    minimums: dict[str, float] = {}
    optional = False
    known, seen = ["name", "optional", *_UNITS, *numeric_by_field], set()
    for key, value in entry.items():
        if (field := field_name(key)) not in known:
            raise UsageError(f"unknown key {key!r}{suggestion(field, known)}")
        if field in seen:
            raise UsageError(f"{field} is set twice")
        seen.add(field)
        try:
            if field == "name":
                name = settings.text(value)
            elif field == "optional":
                optional = settings.flag(value)
            elif field in _UNITS:
                minimums[_UNITS[field]] = _minimum(value, _UNITS[field])
            else:
                selectors[field] = _selector(field, value, numeric_by_field[field])
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from None
    if not minimums:
        raise UsageError(f"it needs one of {', '.join(_UNITS)}")
    return Floor(name, selectors, minimums, optional)


def _minimum(value: Any, unit: str) -> float:
    try:
        number = float(str(value).removesuffix("%" if unit == _SHARE else unit))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"expected a number above 0, not {value!r}")
    if unit == _SHARE and number < 1 and not str(value).endswith("%"):
        raise UsageError(f'it is in percent; write {100 * number:g}, or "{number:g}%" if so little is meant')
    return number


def _selector(field: str, value: Any, is_number: bool) -> Selector:
    if isinstance(value, dict):
        bounds = {settings.word(key): bound for key, bound in value.items()}
        if not is_number or not bounds or not bounds.keys() <= {"min", "max"}:
            raise UsageError("a range is for numbers, and is written like { min = 4, max = 64 }")
        lowest, highest = parse_size(bounds.get("min", 0)), parse_size(bounds["max"]) if "max" in bounds else math.inf
        if lowest > highest:
            raise UsageError("min is above max")
        return lambda found: found is not None and lowest <= found <= highest
    if is_number:
        return settings.many(parse_size)(value).__contains__
    words = settings.many(settings.choice("kind", *POINT_TYPES) if field == "kind" else settings.word)(value)
    return lambda found: settings.word(found) in words
