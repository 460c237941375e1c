"""Finds backends and kinds by name, and imports each on first use. Plug-ins add theirs through entry points."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pkgutil import resolve_name
from typing import Any, TypeVar

from xferbench.errors import UsageError, describe
from xferbench.settings import word

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Maps names to lazily imported objects. A built-in name skips the slow scan of installed packages."""

    def __init__(self, what: str, built_in: dict[str, str], make: Callable[[str, Any], T]) -> None:
        """`make` turns a name and its imported object into the value. The entry-point group is `xferbench.<what>s`."""
        self._what, self._built_in, self._make = what, built_in, make
        self._loaded: dict[str, T] = {}

    @functools.cached_property
    def _plugins(self) -> dict[str, str]:
        from importlib import metadata

        return {word(entry.name): entry.value for entry in metadata.entry_points(group=f"xferbench.{self._what}s")}

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            dotted_name = self._built_in.get(name) or self._plugins[name]
            try:
                self._loaded[name] = self._make(name, resolve_name(dotted_name))
            except Exception as error:
                raise UsageError(f"{self._what} {name!r} is installed but does not load: {describe(error)}") from error
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._built_in or name in self._plugins

    def __iter__(self) -> Iterator[str]:
        return iter(self._built_in | self._plugins)

    def __len__(self) -> int:
        return len(self._built_in | self._plugins)

    def loadable(self) -> dict[str, T]:
        """Imports every entry, and returns those that load, so a broken plug-in fails only commands that name it."""
        for name in self:
            with contextlib.suppress(UsageError):
                self[name]
        return {name: self._loaded[name] for name in self if name in self._loaded}
