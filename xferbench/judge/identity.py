"""What makes two points the same case. It follows from the options' declarations."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

from msgspec import structs

from xferbench import settings
from xferbench.errors import UsageError
from xferbench.results.model import Point, Result
from xferbench.settings import Settings

_Function = TypeVar("_Function", bound=Callable[..., Any])

HOSTS = "hostname"
# These nixlbench values mean the same as leaving our option unset.
_NIXLBENCH_DEFAULTS = {"device_list": "all", "num_files": "1"}
# mypy does not accept a dataclass's type as hashable, so the cache must keep the function's signature.
_cached: Callable[[_Function], _Function] = functools.cache  # type: ignore[assignment]


@_cached
def point_fields(options: type[Settings], point_type: type[Point]) -> dict[str, str]:
    """Maps each option that defines a case and is stored in the point to the point's field for it."""
    plain = {f.name for f in structs.fields(point_type) if {f.type, *get_args(f.type)} & {str, int, float, bool}}
    fields = {
        option.name: options.mark(option.name, "held_in") or option.name for option in dataclasses.fields(options)
    }
    return {name: field for name, field in fields.items() if field in plain and _changes(options, name) == "case"}


def run_options(options: type[Settings], point_type: type[Point], changes: settings.Changes) -> tuple[str, ...]:
    """Names the options marked with `changes` that are stored once for the run, rather than in each point."""
    others = (option.name for option in dataclasses.fields(options))
    held = point_fields(options, point_type)
    return tuple(name for name in others if name not in held and _changes(options, name) == changes)


def _changes(options: type[Settings], name: str) -> str:
    return options.mark(name, "changes") or "case"


@dataclasses.dataclass(frozen=True)
class Conditions:
    """The settings that all points of a run share. Points of two runs are pooled only if these are equal."""

    case: dict[str, Any]  # the values of run-wide options that change what is measured
    place: dict[str, Any]  # hosts, folders and addresses; the same case can be measured elsewhere
    unstated: frozenset[str]  # the options of which a nixlbench table says nothing
    hostnames: tuple[str, ...]

    @classmethod
    def of(cls, result: Result[Any], options: type[Settings], point_type: type[Point]) -> "Conditions":
        given = dict(result.options)
        options = options.accepting()
        tuning: dict[str, Any] = {}
        if result.from_table:  # tables that are tuned differently can be compared
            own = options.__dataclass_fields__.keys() - {"enable_pt"}
            tuning = {name: ",".join(given.pop(name)) for name in list(given) if name not in own}
        case, place = (
            {name: _value(options, name, given.get(name)) for name in run_options(options, point_type, changes)}
            for changes in ("case", "place")
        )
        hostnames = tuple(dict.fromkeys(host.hostname for host in result.hosts))
        unstated = frozenset(case.keys() - given.keys() if result.from_table else ())
        return cls(case, {HOSTS: " and ".join(hostnames) or None} | place | tuning, unstated, hostnames)

    @functools.cached_property
    def key(self) -> tuple[object, ...]:
        return (*self.case.items(), *self.place.items())

    def apart_from(self, others: Sequence["Conditions"]) -> list[str]:
        """Returns a phrase for each of these settings that differs in at least one of `others`."""
        theirs = [other.place | other.case for other in others]
        return [
            describe(name, value)
            for name, value in (self.place | self.case).items()
            if value not in (None, False) and any(values.get(name) != value for values in theirs)
        ]


def describe(name: str, value: object) -> str:
    if name == HOSTS:
        return f"on {value}"
    return settings.option_name(name) + ("" if value is True else f" {value}")


def _value(options: type[Settings], name: str, texts: list[str] | None) -> Any:
    """Returns an option's parsed value or its default, so that two spellings of one value compare equal."""
    option = options.__dataclass_fields__[name]
    value: Any = option.default
    if texts and texts != [_NIXLBENCH_DEFAULTS.get(name)]:
        value = texts[0] if len(texts) == 1 else tuple(sorted(texts))
        with contextlib.suppress(UsageError):  # another release may have allowed it
            value = option.metadata["parse"](value)
    return (",".join(map(str, value)) or None) if isinstance(value, tuple) else value
