"""Dataclass fields that are also command-line options and configuration keys, so that each is declared once."""

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, Self, TypeVar

from xferbench import files, redaction
from xferbench.errors import UsageError, prefixed, suggestion, unknown_choice
from xferbench.units import parse_size

T = TypeVar("T")
Parser = Callable[[Any], T]

COMMON = "Common options"
_SMALLEST_NUMBER = 1e-9  # dividing by a much smaller one overflows

Changes = Literal["case", "place", "nothing"]


def setting(
    default: T,
    parse: Parser[Any],
    metavar: str,
    help_text: str,
    *,
    changes: Changes | None = None,
    held_in: str = "",
    group: str = "",
    secret: bool = False,
    repeatable: bool = False,
) -> T:
    """Declares a field that is also a command-line option and a config key.

    Its value is part of a case's identity, unless it `changes` only the place, or nothing that is measured.

    One that sweeps over a list needs a field of the point: that of its own name, or the one that it is `held_in`.
    The value of a `secret` one is never recorded. A `repeatable` one may be given several times.
    The help lists it under the title `group`, or else under its class's `help_title`.
    """
    metadata = {"parse": parse, "metavar": metavar, "help": help_text, "changes": changes, "held_in": held_in}
    return dataclasses.field(
        default=default, metadata=metadata | {"group": group, "secret": secret, "repeatable": repeatable}
    )


def option_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A set of options, each of which takes command-line text (`"4K,1M"`) or a Python value (`[4096, 1 << 20]`)."""

    help_title: ClassVar[str] = COMMON  # The help's heading for this class's own options. It is not inherited.
    common_options: ClassVar[tuple[str, ...]] = ()  # The help lists these options first, whatever their group.

    def __init_subclass__(cls) -> None:
        if "__repr__" not in vars(cls):  # else `dataclass` writes one with every field, secrets included
            cls.__repr__ = Settings.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        given = (f"{name}={texts[0] if len(texts) == 1 else texts!r}" for name, texts in self.texts().items())
        return f"{type(self).__name__}({', '.join(given)})"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            with prefixed(f"{option_name(field.name)}: "):
                parsed = field.default if value is None or _is_default(value, field) else field.metadata["parse"](value)
            object.__setattr__(self, field.name, parsed)

    @classmethod
    def fields(cls) -> list["dataclasses.Field[Any]"]:
        """Returns the fields in display order: `backend`, this class's own, and then the inherited ones."""
        names = ["backend", *(name for base in cls.__mro__ for name in inspect.get_annotations(base))]
        return sorted(dataclasses.fields(cls), key=lambda field: names.index(field.name))

    @classmethod
    def mark(cls, name: str, key: Literal["changes", "held_in", "group"]) -> str | None:
        """Returns an option's metadata under `key`, taking it from a base class if a redeclaration left it out."""
        declared = (getattr(base, "__dataclass_fields__", {}).get(name) for base in cls.__mro__)
        return next(filter(None, (field.metadata.get(key) for field in declared if field)), None)

    @classmethod
    def group_of(cls, name: str) -> str:
        """Returns the heading under which the help lists an option."""
        if name in cls.common_options:
            return COMMON
        home = next(base for base in reversed(cls.__mro__) if name in vars(base).get("__dataclass_fields__", ()))
        return cls.mark(name, "group") or str(vars(home).get("help_title", COMMON))

    def changed(self) -> dict[str, Any]:
        """Returns the values that differ from their defaults, by field name."""
        fields = self.fields()
        return {field.name: getattr(self, field.name) for field in fields if getattr(self, field.name) != field.default}

    def texts(self) -> dict[str, list[str]]:
        """Returns the non-default values as command-line text, with secrets hidden."""
        return {name: _texts(value, self.__dataclass_fields__[name]) for name, value in self.changed().items()}

    def arguments(self) -> list[str]:
        """Returns the command-line arguments that reproduce these settings, with secrets hidden."""
        words: list[str] = []
        for name, texts in self.texts().items():
            for value in texts:
                words += [option_name(name)] if getattr(self, name) is True else [option_name(name), value]
        return words

    def part(self, kind: type[T]) -> T:
        """Returns an instance of `kind` with the values of the fields that both have, and defaults for the rest."""
        values = vars(self)
        return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values})  # type: ignore[arg-type]

    def input_paths(self) -> list[str]:
        """Returns the files that these settings name for reading, which no output may replace."""
        paths: list[str] = []
        for name, value in self.changed().items():
            metavar = self.__dataclass_fields__[name].metadata["metavar"]
            if metavar.startswith(("FILE", "MODEL")):
                paths += map(str, value if isinstance(value, tuple) else [value])
            elif metavar == "COMMAND":  # as in: ssh -F config -i key
                paths += filter(os.path.isfile, map(os.path.expanduser, re.split(r"""[\s='"]""", value)))
        return paths

    @classmethod
    def accepting(cls, names: Iterable[str] | None = None) -> type[Self]:
        """Returns this class, or a subclass with the backends' options if `names` is None or has one that it lacks."""
        return cls


def _texts(value: Any, field: "dataclasses.Field[Any]") -> list[str]:
    if field.metadata["secret"]:
        return [redaction.HIDDEN]
    if field.metadata["parse"] is key_values:
        return [redaction.redact_parameter(pair) for pair in value]
    joined = ",".join(map(str, value)) if isinstance(value, tuple) else "true" if value is True else str(value)
    return [redaction.redact_option(field.name, joined)]


def _is_default(value: Any, field: "dataclasses.Field[Any]") -> bool:
    return type(value) is type(field.default) and bool(value == field.default)


def read_config(
    path: str | os.PathLike[str], known: Iterable[str], more: Callable[[], Iterable[str]] = tuple
) -> dict[str, Any]:
    """Reads a flat TOML file whose keys are option names, with dashes or underscores, in any case.

    `more` gives names that are slow to find, so it is called only for a key that is not `known`.
    """
    names, values = list(known), {}
    for key, value in files.read_toml(path, "config file").items():
        name = key.strip().lstrip("-").lower().replace("-", "_")
        if name not in names:
            names += more()
        if isinstance(value, dict) and name not in names:
            raise UsageError(f"config file {path}: keys belong at the top, not under [{key}]")
        if name not in names:
            raise UsageError(f"config file {path}: unknown key {key!r}{suggestion(name, names)}")
        if name in values:
            raise UsageError(f"config file {path}: {name} is set twice")
        values[name] = value
    return values


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise UsageError(f"expected some text, not {value!r}")
    return str(value)


def network_name(value: Any) -> str:
    """Parses the name of a host or a network device. Unlike that of a file, it must be UTF-8."""
    if (given := text(value)) != redaction.as_utf8(given):
        raise UsageError(f"{given!r} is not UTF-8")
    return given


def word(value: Any) -> str:
    """Normalises a name to lower case, with dashes for underscores."""
    return str(value).strip().lower().replace("_", "-")


def flag(value: Any) -> bool:
    if word(value) not in ("true", "false", "1", "0", "yes", "no", "on", "off"):
        raise UsageError(f"expected true or false, not {value!r}")
    return word(value) in ("true", "1", "yes", "on")


def choice(what: str, *choices: str) -> Parser[str]:
    """Returns a parser that accepts a choice in any letter case, and returns it as `choices` spells it."""
    spellings = {word(spelling): spelling for spelling in choices}

    def parse(value: Any) -> str:
        if word(value) not in spellings:
            raise unknown_choice(what, str(value), choices)
        return spellings[word(value)]

    return parse


def integer(lowest: int, highest: int) -> Parser[int]:
    def parse(value: Any) -> int:
        digits = str(value).strip().lower()
        try:
            number = int(digits, 16 if digits.startswith("0x") else 10)
        except ValueError:
            raise UsageError(f"{value!r} is not a whole number") from None
        if not lowest <= number <= highest:
            raise UsageError(f"must be from {lowest} to {highest}, not {number}")
        return number

    return parse


def positive_number(highest: float) -> Parser[float]:
    def parse(value: Any) -> float:
        try:
            number = float(str(value))
        except ValueError:
            raise UsageError(f"{value!r} is not a number") from None
        if not 0 < number <= highest:
            raise UsageError(f"must be above 0 and at most {highest:g}, not {number:g}")
        if number < _SMALLEST_NUMBER:
            raise UsageError(f"must be at least {_SMALLEST_NUMBER:g}, not {number:g}")
        return number

    return parse


def seconds(lowest: float, highest: float) -> Parser[float]:
    def parse(value: Any) -> float:
        match = re.fullmatch(r"(.*?)\s*(ms|s|m|min|h)?", str(value).strip().lower(), re.DOTALL)
        assert match is not None
        try:
            number = float(match[1]) * {"ms": 1e-3, "m": 60, "min": 60, "h": 3600}.get(match[2], 1)
        except ValueError:
            raise UsageError(f"{value!r} is not a time; write it like 30, 500ms or 10min") from None
        if not lowest <= number <= highest:
            raise UsageError(f"must be from {lowest:g} to {highest:g} seconds, not {number:g}")
        return number

    return parse


def size(value: Any) -> int:
    if (size_bytes := parse_size(value)) == 0:
        raise UsageError("a size must be at least 1 byte, not 0")
    return size_bytes


def many(parse: Parser[T]) -> Parser[tuple[T, ...]]:
    """Returns a parser of one value, a comma list or a Python sequence, which drops repeated values."""

    def parse_all(value: Any) -> tuple[T, ...]:
        if isinstance(value, str):
            if grouped := re.search(r"(?<![\w.])[0-9]{1,3},0[0-9]{2}(?![\w.])", value):
                raise UsageError(f"{grouped[0]!r} may be one number or two; drop the comma, or the zero after it")
            if re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", value) and int(value.replace(",", "")).bit_count() == 1:
                raise UsageError(f"{value!r} may be one number or two; drop the comma, or put a space after it")
            items: Iterable[Any] = [item.strip() for item in value.split(",") if item.strip()]
        else:
            items = value if isinstance(value, Iterable) and not isinstance(value, dict) else [value]
        if not (parsed := tuple(dict.fromkeys(map(parse, items)))):
            raise UsageError("the list is empty")
        return parsed

    return parse_all


def key_values(value: Any) -> tuple[str, ...]:
    """Parses one KEY=VALUE text, a list of them or a dict. The values may hold commas."""
    if isinstance(value, dict):
        # NIXL's plugins spell a boolean as TOML does, and some take "True" for false.
        return tuple(f"{key}={str(item).lower() if isinstance(item, bool) else item}" for key, item in value.items())
    pairs = tuple(map(text, value if isinstance(value, list | tuple) else [value]))
    if not all(re.match(r"[^=]+=", pair) for pair in pairs):
        raise UsageError("expected KEY=VALUE")
    return pairs
