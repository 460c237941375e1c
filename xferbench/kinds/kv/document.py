"""Reads a model's JSON or YAML file key by key, with errors that name the file and the key."""

import json
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xferbench import files
from xferbench.errors import UsageError, prefixed
from xferbench.settings import Parser, T, flag, integer
from xferbench.units import MIB

MAX_JSON_BYTES = 64 * MIB  # large, because a quantised model's config lists every module
MAX_YAML_BYTES = MIB
MAX_COUNT = 1 << 30


class Document:
    """Holds a config's keys, which match in any case and with dashes or underscores. A null counts as absent."""

    def __init__(self, values: Mapping[Any, Any], where: str) -> None:
        self.values = {str(key).strip().lower().replace("-", "_"): value for key, value in values.items()}
        self.where = where

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: {problem}")

    def unsupported(self, why: str) -> UsageError:
        return self.error(f"{self.family or 'this model'} is not supported: {why}; give --bytes-per-token to go on")

    @property
    def family(self) -> str:
        return (self.get(str, "model_type") or "").strip().lower()

    def changed(self, values: Mapping[str, Any]) -> "Document":
        return Document({**self.values, **values}, self.where)

    def find(self, *keys: str) -> str | None:
        """Returns the first of `keys` that has a value."""
        return next((key for key in keys if self.values.get(key) is not None), None)

    def get(self, parse: Parser[T], *keys: str) -> T | None:
        if (key := self.find(*keys)) is None:
            return None
        value = self.values[key]
        if isinstance(value, list | dict):
            raise self.error(f"{key} must be a single value, not {reprlib.repr(value)}")
        with prefixed(f"{self.where}: {key}: "):
            return parse(value)

    def need(self, parse: Parser[T], *keys: str) -> T:
        if (value := self.get(parse, *keys)) is None:
            raise self.error(f"{keys[0]} is missing" + (f" (and so are {', '.join(keys[1:])})" if keys[1:] else ""))
        return value

    def entries(self, parse: Parser[T], key: str) -> list[T]:
        """Returns the parsed items of the list under `key`. A string there counts as a list of its characters."""
        values = self.values.get(key)
        if not isinstance(values, list | str):
            raise self.error(f"{key} is missing" if values is None else f"{key} must be a list")
        with prefixed(f"{self.where}: {key}: "):
            return list(map(parse, values))

    def item(self, key: str, index: int) -> "Document":
        values = self.values.get(key)
        if not (isinstance(values, list) and index < len(values) and isinstance(values[index], dict)):
            raise self.error(f"{key} must list keys and values for each layer, and does not for layer {index}")
        return Document(values[index], f"{self.where}, {key}[{index}]")

    def section(self, key: str) -> "Document":
        """Returns the mapping under `key`, which is empty if the key is absent."""
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.error(f"{key} must hold keys and values, not {reprlib.repr(values)}")
        return Document(values, f"{self.where}, {key}")


def integer_between(lowest: int, highest: int) -> Parser[int]:
    """Returns a parser for integers in this range. It also accepts 80.0, which some tools write for 80."""
    return lambda value: integer(lowest, highest)(_without_zero_fraction(value))


def boolean(value: Any) -> bool:
    return flag(_without_zero_fraction(value))


def _without_zero_fraction(value: Any) -> str:
    return re.sub(r"\.0{1,2}$", "", str(value))


count, count_or_zero = integer_between(1, MAX_COUNT), integer_between(0, MAX_COUNT)


def read_json(path: Path, what: str) -> Document:
    text = files.read_text(path, what, MAX_JSON_BYTES)
    try:
        content = json.loads(text) if text.strip() else None
    except RecursionError:
        raise UsageError(f"{what} {path} is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{what} {path} is not valid JSON: {error}") from None
    return _document(content, f"{what} {path}")


def read_yaml(path: Path, what: str) -> Document:
    import yaml

    # YAML has no use for tabs or no-break spaces, but editors and web pages leave them.
    text = files.read_text(path, what, MAX_YAML_BYTES).expandtabs(2).replace("\xa0", " ")
    try:
        content = yaml.safe_load(text)
    except RecursionError:
        raise UsageError(f"{what} {path} is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            cause = f"{error.problem} in line {error.problem_mark.line + 1}"
        raise UsageError(f"{what} {path} is not valid YAML: {cause}") from None
    return _document(content, f"{what} {path}")


def _document(content: Any, where: str) -> Document:
    if not isinstance(content, dict):
        raise UsageError(f"{where} is empty" if content is None else f"{where} does not hold keys and values")
    return Document(content, where)
